//! What a cache folder holds, in memory: a record per entry, and which was used longest ago.

use std::collections::{BinaryHeap, VecDeque};

use hashbrown::HashTable;

use super::{Id, Presence};
use crate::Time;

pub const BLOCK: u64 = 4096;
/// An entry's name in its folder and its records in the journal.
const OVERHEAD: u64 = 256;
/// Growing one small table at a time avoids holding two copies of a large one.
const SHARDS: usize = 64;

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
}

impl Record {
    pub fn bytes(&self) -> u64 {
        u64::from(self.blocks) * BLOCK + OVERHEAD
    }
}

pub struct Table {
    shards: Vec<HashTable<Record>>,
    bytes: u64,
    /// The entries that were oldest at the last scan, oldest first. Those used since then are skipped.
    oldest: VecDeque<(Time, Id)>,
}

impl Default for Table {
    fn default() -> Self {
        Self { shards: vec![HashTable::new(); SHARDS], bytes: 0, oldest: VecDeque::new() }
    }
}

fn shard(id: Id) -> usize {
    (id.key >> 32) as usize % SHARDS
}

impl Table {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn count(&self) -> usize {
        self.shards.iter().map(HashTable::len).sum()
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.shards.iter().flatten()
    }

    pub fn get(&self, id: Id) -> Option<Record> {
        self.shards[shard(id)].find(id.key, |record| record.id == id).copied()
    }

    pub fn other_versions(&self, id: Id) -> Vec<Id> {
        let same_key = self.shards[shard(id)].iter_hash(id.key).map(|record| record.id);
        same_key.filter(|other| other.key == id.key && *other != id).collect()
    }

    /// Returns the time that it had.
    pub fn set_used(&mut self, id: Id, used: Time) -> Option<Time> {
        let record = self.shards[shard(id)].find_mut(id.key, |record| record.id == id)?;
        Some(std::mem::replace(&mut record.used, used))
    }

    /// Applies a record. One that is `Absent` removes the entry.
    pub fn apply(&mut self, mut record: Record) {
        let shard = &mut self.shards[shard(record.id)];
        if let Ok(found) = shard.find_entry(record.id.key, |old| old.id == record.id) {
            let (old, _) = found.remove();
            self.bytes -= old.bytes();
            record.inherit(&old);
        }
        if record.presence != Presence::Absent {
            self.bytes += record.bytes();
            shard.insert_unique(record.id.key, record, |record| record.id.key);
        }
    }

    /// Takes the least recently used entry off the queue, if it was last used before `before`.
    pub fn pop_oldest(&mut self, before: Time) -> Option<Id> {
        loop {
            if self.oldest.is_empty() {
                self.scan();
            }
            let (used, id) = *self.oldest.front().filter(|(used, _)| *used < before)?;
            self.oldest.pop_front();
            if self.get(id).is_some_and(|record| record.used == used) {
                return Some(id);
            }
        }
    }

    fn scan(&mut self) {
        let batch = (self.count() / 16).max(1024);
        let mut heap = BinaryHeap::with_capacity(batch + 1);
        for entry in self.records().map(|record| (record.used, record.id)) {
            if heap.len() < batch {
                heap.push(entry);
            } else if let Some(mut newest) = heap.peek_mut().filter(|newest| entry < **newest) {
                *newest = entry;
            }
        }
        self.oldest = heap.into_sorted_vec().into();
    }
}

impl Record {
    /// Keeps what only this mount knows about the same file.
    pub fn inherit(&mut self, old: &Self) {
        if old.salt == self.salt {
            self.used = self.used.max(old.used);
            if (old.presence, self.presence) == (Presence::Verified, Presence::Complete) {
                self.presence = Presence::Verified;
            }
        }
    }
}
