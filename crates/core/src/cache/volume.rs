//! One cache folder: its space, shared with other mounts, and the eviction that keeps it within its limit.
//!
//! Every change is made in the table, and reaches the journal a moment later, by way of `keeper`. No caller waits for
//! another's I/O, or for another mount.
//!
//! An open entry holds a shared `flock` on its file, and eviction needs the exclusive one. So open files are never
//! evicted, and stay counted. Files are only ever unlinked, never cut or reused, because the kernel may map them.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::disk::Disk;
use super::journal::Journal;
use super::limit::Limit;
use super::table::{Record, Standing, Table};
use super::{Eviction, Id, Presence, Room, Usage, sums};
use crate::clock::AtomicTime;
use crate::private::private_folder;
use crate::{CacheSize, MIB, Time};

const FORMAT: u32 = 1;
pub const FAN_OUT: u64 = 64;
/// Other mounts and later ones learn of an entry's use to within this many microseconds.
const USE_GRAIN: u64 = 60_000_000;
/// How much is evicted each time that a write finds the disk full, and for how long that room is left to writes.
const YIELD_STEP: u64 = 64 * MIB;
const YIELD_FOR: Duration = Duration::from_secs(10);
/// A miss looks at what other mounts have cached, but no more often than this.
const GLANCE_EVERY: Duration = Duration::from_millis(2);

pub struct Volume {
    pub tag: u64,
    pub device: u64,
    pub disk: Arc<Disk>,
    pub(super) root: PathBuf,
    pub(super) table: Table,
    /// Held across I/O, so only the keeper ever waits for it.
    pub(super) journal: Mutex<Journal>,
    pub(super) news: Mutex<News>,
    /// Not set where all is done in place.
    pub(super) keeper: OnceLock<Thread>,
    glanced: AtomicTime,
    limit: Limit,
    capacity: AtomicU64,
    /// When it last gave way to writes, and the size that it shrank to.
    yielded: Mutex<(Time, u64)>,
    pub(super) condemned: Mutex<Vec<Id>>,
}

/// What the journal has yet to be told.
#[derive(Default)]
pub(super) struct News {
    pub changed: Vec<Id>,
    pub removed: Vec<Record>,
}

impl News {
    pub fn is_empty(&self) -> bool {
        self.changed.is_empty() && self.removed.is_empty()
    }
}

/// Closing an evicted file is what frees its blocks, which is the slow part.
#[derive(Clone, Copy)]
pub(super) enum Closing {
    Now,
    Later,
}

pub fn root(folder: &Path) -> PathBuf {
    folder.join(format!("feedfs-v{FORMAT}-user{}", rustix::process::geteuid().as_raw()))
}

impl Volume {
    pub(super) fn load(folder: &Path, size: CacheSize, keep_free: u64, disk: Arc<Disk>) -> io::Result<Self> {
        let table = Table::default();
        let mut journal = Journal::open(&root(folder))?;
        journal.catch_up(&table)?;
        let root = root(folder).canonicalize()?;
        let volume = Self {
            tag: crc_fast::crc64_nvme(root.as_os_str().as_encoded_bytes()),
            device: root.metadata()?.dev(),
            disk,
            limit: Limit::new(&root, size, keep_free)?,
            root,
            table,
            journal: Mutex::new(journal),
            news: Mutex::default(),
            keeper: OnceLock::new(),
            glanced: AtomicTime::default(),
            capacity: AtomicU64::new(0),
            yielded: Mutex::default(),
            condemned: Mutex::default(),
        };
        volume.measure()?;
        Ok(volume)
    }

    pub fn usage(&self) -> Usage {
        Usage { files: self.table.count() as u64, bytes: self.table.bytes() }
    }

    pub fn capacity(&self) -> u64 {
        self.capacity.load(Relaxed)
    }

    pub(super) fn measure(&self) -> io::Result<()> {
        let measured = self.limit.measure(&self.root, self.table.bytes())?;
        let (since, ceiling) = *self.yielded.lock();
        let capacity = if since.elapsed() < YIELD_FOR { measured.min(ceiling) } else { measured };
        self.capacity.store(capacity, Relaxed);
        Ok(())
    }

    pub fn path(&self, record: &Record) -> PathBuf {
        let Record { id: Id { key, version }, salt, .. } = record;
        self.root.join(format!("{:02x}/{key:016x}{version:016x}{salt:08x}", key % FAN_OUT))
    }

    /// Makes the folder that `path` belongs in.
    pub fn prepare(&self, path: &Path) -> io::Result<()> {
        private_folder(&self.root)?;
        private_folder(path.parent().unwrap_or(&self.root))
    }

    pub fn presence(&self, id: Id) -> Presence {
        self.table.get(id).map_or(Presence::Absent, |record| record.presence)
    }

    /// The entry's record, which for an unfinished one includes what other mounts have done lately.
    pub fn record(&self, id: Id) -> Option<Record> {
        if let Some(complete) = self.table.get(id).filter(|record| record.presence >= Presence::Complete) {
            return Some(complete);
        }
        let is_due = self.keeper.get().is_none() || self.glanced.get().elapsed() >= GLANCE_EVERY;
        if is_due && let Some(mut journal) = self.journal.try_lock() {
            self.glanced.advance(Time::now());
            let _ = journal.glance(&self.table);
        }
        self.table.get(id)
    }

    /// Changes an entry if it has one, and settles a claim. `change` returns whether the journal should hear of it.
    fn change(&self, id: Id, claimed: u64, change: impl FnOnce(&mut Record) -> bool) {
        let mut is_news = false;
        self.table.change(id, claimed, |slot| {
            let Some(record) = slot else { return };
            let was_reserved = record.presence == Presence::Reserved;
            is_news = change(record) && record.presence != Presence::Reserved && !record.standing.is_news();
            if is_news {
                record.standing = if was_reserved { Standing::New } else { Standing::Changed };
            }
        });
        if is_news {
            self.tell_keeper(|news| news.changed.push(id));
        }
    }

    pub fn touch(&self, id: Id) {
        let now = Time::now();
        self.change(id, 0, |record| std::mem::replace(&mut record.used, now).0 / USE_GRAIN != now.0 / USE_GRAIN);
    }

    /// Adds an entry that has no file yet. It fails when there is no room, or when the entry exists.
    pub fn add(&self, record: Record, room: Room) -> bool {
        assert_eq!(record.presence, Presence::Reserved);
        self.condemned.lock().retain(|id| *id != record.id);
        for old in self.table.other_versions(record.id) {
            self.evict(old);
        }
        if !self.claim(record.bytes(), room) {
            return false;
        }
        self.table.change(record.id, record.bytes(), |slot| *slot = slot.or(Some(record))).is_none()
    }

    /// Changes what an entry holds. Returns false unless it is still the same file.
    pub fn update(&self, file: &Record, update: impl FnOnce(&mut Record)) -> bool {
        let mut is_same = false;
        self.change(file.id, 0, |record| {
            is_same = record.salt == file.salt;
            let old = *record;
            if is_same {
                update(record);
            }
            // That this mount has checked it is of no use to others.
            let as_journaled = |record: &Record| (record.presence.min(Presence::Complete), record.checksum);
            as_journaled(record) != as_journaled(&old)
        });
        is_same
    }

    /// Reserves up to `more` blocks for an entry, as far as `most` in all. Returns how many it has then.
    pub fn grow(&self, file: &Record, more: u32, most: u32, room: Room) -> Option<u32> {
        let grown = |record: &Record| Record { blocks: most.min(record.blocks.saturating_add(more)), ..*record };
        let old = self.table.get(file.id).filter(|old| old.salt == file.salt)?;
        let bytes = grown(&old).bytes().saturating_sub(old.bytes());
        if bytes > 0 && !self.claim(bytes, room) {
            return None;
        }
        let mut blocks = None;
        self.change(file.id, bytes, |record| {
            if record.salt == file.salt {
                *record = grown(record);
                blocks = Some(record.blocks);
            }
            blocks.is_some()
        });
        blocks
    }

    /// A cache that is over its limit is the keeper's to shrink. A caller frees only as much as it takes.
    fn claim(&self, bytes: u64, room: Room) -> bool {
        if bytes > self.capacity() {
            return false;
        }
        let before = room.0.min(Time::now());
        let mut freed = 0;
        while !self.table.claim(bytes, if freed >= bytes { u64::MAX } else { self.capacity() }) {
            let Some(more) = self.evict_oldest(before, Closing::Later) else { return false };
            freed += more;
        }
        true
    }

    /// Returns the bytes that it freed, or None if all that was last used before `before` is open.
    pub(super) fn evict_oldest(&self, before: Time, closing: Closing) -> Option<u64> {
        loop {
            let Some(record) = self.table.get(self.table.pop_oldest(before)?) else { continue };
            if self.remove(&record, closing) == Eviction::Done {
                return Some(record.bytes());
            }
            self.change(record.id, 0, |record| {
                record.used = Time::now();
                false
            });
        }
    }

    pub fn evict(&self, id: Id) -> Eviction {
        self.table.get(id).map_or(Eviction::Absent, |record| self.remove(&record, Closing::Later))
    }

    pub(super) fn remove(&self, record: &Record, closing: Closing) -> Eviction {
        if record.presence == Presence::Reserved {
            return Eviction::Busy;
        }
        let file = match File::open(self.path(record)) {
            Ok(file) if file.try_lock().is_ok() => Some(file),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            _ => return Eviction::Busy,
        };
        self.discard(record);
        if let (Some(file), Closing::Later) = (file, closing) {
            self.disk.close(file);
        }
        Eviction::Done
    }

    /// Drops an entry and its file, whoever has that open.
    pub fn discard(&self, file: &Record) {
        unlink(&self.path(file));
        self.forget(file);
    }

    /// The same for one that has no file.
    pub fn forget(&self, file: &Record) {
        let old = self.table.change(file.id, 0, |slot| *slot = slot.filter(|record| record.salt != file.salt));
        let was_journaled = |old: &Record| old.presence != Presence::Reserved && old.standing != Standing::New;
        if let Some(old) = old.filter(|old| old.salt == file.salt && was_journaled(old)) {
            self.tell_keeper(|news| news.removed.push(Record { presence: Presence::Absent, ..old }));
        }
    }

    pub fn condemn(&self, id: Id) {
        self.condemned.lock().push(id);
    }

    pub fn give_way(&self) -> bool {
        let began = Time::now();
        let ceiling = self.table.bytes().saturating_sub(YIELD_STEP);
        *self.yielded.lock() = (began, ceiling);
        self.capacity.fetch_min(ceiling, Relaxed);
        let mut has_freed = false;
        while self.table.bytes() > ceiling && self.evict_oldest(began, Closing::Now).is_some() {
            has_freed = true;
        }
        has_freed
    }
}

pub fn unlink(data: &Path) {
    let _ = fs::remove_file(data);
    let _ = fs::remove_file(sums::path(data));
}
