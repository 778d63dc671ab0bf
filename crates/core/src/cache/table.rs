//! What a cache folder holds, in memory: a record per entry, and which was used longest ago.
//!
//! Each shard has a lock of its own, under which nothing else is locked and no I/O is done.

use std::collections::{BinaryHeap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hashbrown::HashTable;
use parking_lot::{Mutex, MutexGuard};

use super::{Id, Presence};
use crate::Time;

pub const BLOCK: u64 = 4096;
/// An entry's name in its folder and its records in the journal.
const OVERHEAD: u64 = 256;
const SHARDS: usize = 256;

/// Whether the journal says of an entry what the table does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    Journaled,
    /// The journal has never named it.
    New,
    Changed,
    /// The journal has been replaced, and the new one has yet to name it.
    Doubted,
}

impl Standing {
    pub fn is_news(self) -> bool {
        matches!(self, Self::New | Self::Changed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record {
    pub id: Id,
    /// Random, and part of the file's name, so that an evicted file is never confused with its successor.
    pub salt: u32,
    /// The space reserved for it.
    pub blocks: u32,
    pub used: Time,
    /// Of a small file's bytes. A large one has a file of checksums beside it.
    pub checksum: u64,
    pub presence: Presence,
    pub standing: Standing,
}

impl Record {
    /// For a file that has yet to be made.
    pub fn reserved(id: Id, blocks: u32) -> Self {
        let salt = fastrand::u32(..);
        let presence = Presence::Reserved;
        Self { id, salt, blocks, used: Time::now(), checksum: 0, presence, standing: Standing::Journaled }
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.blocks) * BLOCK + OVERHEAD
    }

    /// What this mount holds of a file, once the journal has said `theirs` of the same one.
    fn merged(self, theirs: Self) -> Self {
        let used = self.used.max(theirs.used);
        match (self.standing, self.presence, theirs.presence) {
            (Standing::New | Standing::Changed, ..) => {
                let further = if theirs.presence > self.presence { theirs } else { self };
                Self { used, blocks: self.blocks.max(theirs.blocks), standing: Standing::Changed, ..further }
            }
            (_, Presence::Verified, Presence::Complete) => Self { used, presence: Presence::Verified, ..theirs },
            _ => Self { used, ..theirs },
        }
    }
}

pub struct Table {
    shards: Vec<Mutex<HashTable<Record>>>,
    /// Of the records, and of the claims that have yet to become part of one.
    bytes: AtomicU64,
    /// The entries that were oldest at the last scan, oldest first. Those used since then are skipped.
    oldest: Mutex<VecDeque<(Time, Id)>>,
}

impl Default for Table {
    fn default() -> Self {
        let shards = (0..SHARDS).map(|_| Mutex::default()).collect();
        Self { shards, bytes: AtomicU64::new(0), oldest: Mutex::default() }
    }
}

impl Table {
    fn shard(&self, id: Id) -> MutexGuard<'_, HashTable<Record>> {
        self.shards[(id.key >> 32) as usize % SHARDS].lock()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub fn count(&self) -> usize {
        self.shards.iter().map(|shard| shard.lock().len()).sum()
    }

    /// Each shard is copied in its turn, so no lock is held between the items.
    pub fn records(&self) -> impl Iterator<Item = Record> {
        self.shards.iter().flat_map(|shard| shard.lock().iter().copied().collect::<Vec<_>>())
    }

    pub fn get(&self, id: Id) -> Option<Record> {
        self.shard(id).find(id.key, |record| record.id == id).copied()
    }

    pub fn other_versions(&self, id: Id) -> Vec<Id> {
        let shard = self.shard(id);
        let same_key = shard.iter_hash(id.key).map(|record| record.id);
        same_key.filter(|other| other.key == id.key && *other != id).collect()
    }

    /// Counts bytes as taken, if all then stay within `ceiling`. They are to be passed to [`Table::change`].
    pub fn claim(&self, bytes: u64, ceiling: u64) -> bool {
        self.bytes.try_update(Relaxed, Relaxed, |taken| Some(taken + bytes).filter(|all| *all <= ceiling)).is_ok()
    }

    /// Changes, adds or removes one entry, and settles a claim. Returns what the entry was before.
    pub fn change(&self, id: Id, claimed: u64, change: impl FnOnce(&mut Option<Record>)) -> Option<Record> {
        let mut shard = self.shard(id);
        let found = shard.find_entry(id.key, |record| record.id == id).ok();
        let old = found.as_ref().map(|found| *found.get());
        let mut new = old;
        change(&mut new);
        match (found, new) {
            (Some(mut found), Some(new)) => *found.get_mut() = new,
            (Some(found), None) => drop(found.remove()),
            (None, Some(new)) => drop(shard.insert_unique(id.key, new, |record| record.id.key)),
            (None, None) => {}
        }
        let bytes = |record: Option<Record>| record.map_or(0, |record| record.bytes());
        // In one step, since a count that is too high for a moment would have something evicted.
        let growth = bytes(new).wrapping_sub(bytes(old) + claimed);
        if growth != 0 {
            self.bytes.fetch_add(growth, Relaxed);
        }
        old
    }

    /// Takes in a record of the journal. Returns the entry that it has displaced, if that was another file.
    ///
    /// Two mounts can each make a file for one entry before they hear of the other's. The first in the journal stays.
    pub fn apply(&self, theirs: Record) -> Option<Record> {
        let old = self.change(theirs.id, 0, |slot| {
            let same_file = slot.filter(|own| own.salt == theirs.salt);
            match (same_file, theirs.presence) {
                (Some(_), Presence::Absent) => *slot = None,
                (None, Presence::Absent) => {}
                (Some(own), _) => *slot = Some(own.merged(theirs)),
                (None, _) => *slot = Some(theirs),
            }
        });
        old.filter(|old| old.salt != theirs.salt && theirs.presence != Presence::Absent)
    }

    /// The journal is about to be read from its start.
    pub fn doubt(&self) {
        for shard in &self.shards {
            for record in shard.lock().iter_mut() {
                if record.standing == Standing::Journaled && record.presence != Presence::Reserved {
                    record.standing = Standing::Doubted;
                }
            }
        }
    }

    /// It has been read to its end.
    pub fn drop_doubted(&self) {
        let is_doubted = |record: &Record| record.standing == Standing::Doubted;
        for record in self.records().filter(is_doubted) {
            self.change(record.id, 0, |slot| *slot = slot.filter(|record| !is_doubted(record)));
        }
    }

    /// Takes the least recently used entry off the queue, if it was last used before `before`.
    pub fn pop_oldest(&self, before: Time) -> Option<Id> {
        let mut oldest = self.oldest.lock();
        loop {
            if oldest.is_empty() {
                *oldest = self.scan();
            }
            let (used, id) = oldest.pop_front_if(|(used, _)| *used < before)?;
            if self.get(id).is_some_and(|record| record.used == used) {
                return Some(id);
            }
        }
    }

    fn scan(&self) -> VecDeque<(Time, Id)> {
        let batch = (self.count() / 16).max(1024);
        let mut heap = BinaryHeap::with_capacity(batch + 1);
        for record in self.records().filter(|record| record.presence != Presence::Reserved) {
            let entry = (record.used, record.id);
            if heap.len() < batch {
                heap.push(entry);
            } else if let Some(mut newest) = heap.peek_mut().filter(|newest| entry < **newest) {
                *newest = entry;
            }
        }
        heap.into_sorted_vec().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(key: u64, salt: u32, presence: Presence) -> Record {
        Record { salt, presence, ..Record::reserved(Id { key: key << 32, version: 1 }, 1) }
    }

    #[test]
    fn the_first_file_in_the_journal_stays_and_anothers_removal_spares_it() {
        let table = Table::default();
        let own = Record { standing: Standing::Changed, ..record(1, 1, Presence::Verified) };
        table.change(own.id, 0, |slot| *slot = Some(own));
        assert_eq!(table.apply(record(1, 1, Presence::Partial)), None);
        assert_eq!(table.get(own.id).unwrap().presence, Presence::Verified);
        assert_eq!(table.apply(record(1, 2, Presence::Complete)).unwrap().salt, 1);
        assert_eq!(table.apply(record(1, 1, Presence::Absent)), None);
        assert_eq!((table.get(own.id).unwrap().salt, table.bytes()), (2, own.bytes()));
    }

    #[test]
    fn many_threads_never_take_more_than_the_ceiling() {
        let table = Table::default();
        let bytes = record(0, 0, Presence::Partial).bytes();
        let churn = |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            for _ in 0..20_000 {
                let new = record(random.u64(..500), 0, Presence::Partial);
                if table.claim(bytes, 100 * bytes) {
                    table.change(new.id, bytes, |slot| *slot = Some(new));
                } else {
                    table.change(new.id, 0, |slot| *slot = None);
                }
                assert!(table.bytes() <= 100 * bytes);
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || churn(seed)))));
        assert_eq!(table.bytes(), table.count() as u64 * bytes);
    }
}
