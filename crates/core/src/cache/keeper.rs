//! A cache folder's upkeep, on a thread of its own: it exchanges news with the journal, shrinks the cache to its limit,
//! compacts the journal, and sweeps away what a crash has left.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use super::disk::Disk;
use super::journal::Locked;
use super::table::Standing;
use super::volume::{Closing, FAN_OUT, News, Volume, root, unlink};
use super::{Eviction, Id, Usage};
use crate::threads::{in_background, is_single_threaded};
use crate::{CacheSize, Limits, Time};

/// News is gathered for this long, and then appended at once.
const BATCH_TIME: Duration = Duration::from_millis(10);
const UPKEEP_EVERY: Duration = Duration::from_secs(1);
/// A long shrinking stops this often for the journal.
const SHRINK_SLICE: Duration = Duration::from_millis(100);
/// Longer than a running mount takes to enter a file in the journal, or holds its lock.
const NEIGHBOURS_LAG: Duration = Duration::from_millis(500);

impl Volume {
    pub fn open(folder: &Path, size: CacheSize, keep_free: u64, disk: Arc<Disk>) -> io::Result<Arc<Self>> {
        let volume = Arc::new(Self::load(folder, size, keep_free, disk)?);
        if is_single_threaded() {
            volume.maintain();
        } else {
            let kept = Arc::downgrade(&volume);
            let keeper = thread::Builder::new().name("cache-keeper".into()).spawn(move || keep(&kept))?;
            volume.keeper.get_or_init(|| keeper.thread().clone()).unpark();
        }
        let sweeper = volume.clone();
        in_background("sweep", move || sweeper.sweep())?;
        Ok(volume)
    }

    pub fn inspect(folder: &Path, clear: bool) -> io::Result<Usage> {
        if !root(folder).try_exists()? {
            return Ok(Usage::default());
        }
        let volume = Self::load(folder, CacheSize::Bytes(0), 0, Disk::new(0, &Limits::default()))?;
        if clear {
            for record in volume.table.records() {
                volume.remove(&record, Closing::Now);
            }
            volume.flush();
            volume.exchange(true)?;
            volume.sweep();
        }
        Ok(volume.usage())
    }

    pub(super) fn tell_keeper(&self, tell: impl FnOnce(&mut News)) {
        let mut news = self.news.lock();
        let is_first = news.is_empty();
        tell(&mut news);
        drop(news);
        match self.keeper.get() {
            Some(keeper) if is_first => keeper.unpark(),
            Some(_) => {}
            None => self.exchange_news(),
        }
    }

    /// Does the keeper's work where there is none.
    pub fn maintain(&self) {
        if self.keeper.get().is_none() {
            self.upkeep();
            while self.shrink() {}
        }
    }

    /// Tells the journal all that it lacks, unless another mount keeps it locked.
    pub fn flush(&self) {
        let began = std::time::Instant::now();
        self.evict_condemned();
        self.exchange_news();
        while !self.news.lock().is_empty() && began.elapsed() < NEIGHBOURS_LAG {
            thread::sleep(BATCH_TIME);
            self.exchange_news();
        }
    }

    fn evict_condemned(&self) {
        let mut condemned = std::mem::take(&mut *self.condemned.lock());
        condemned.retain(|id| self.evict(*id) == Eviction::Busy);
        self.condemned.lock().append(&mut condemned);
    }

    /// While another mount keeps the journal locked, the news must not grow with each file that comes and goes.
    fn prune_news(&self) {
        let mut changed = std::mem::take(&mut self.news.lock().changed);
        changed.retain(|id| self.table.get(*id).is_some_and(|record| record.standing.is_news()));
        changed.sort_unstable();
        changed.dedup();
        self.news.lock().changed.append(&mut changed);
    }

    fn upkeep(&self) {
        self.evict_condemned();
        let journal = self.journal.lock();
        self.prune_news();
        let is_bloated = journal.is_bloated(&self.table);
        drop(journal);
        if let Err(error) = self.exchange(is_bloated).and_then(|()| self.measure()) {
            tracing::debug!("cannot maintain {}: {error}", self.root.display());
        }
    }

    /// Returns whether it has more to evict.
    fn shrink(&self) -> bool {
        let began = Time::now();
        while self.table.bytes() > self.capacity() && self.evict_oldest(began, Closing::Now).is_some() {
            if began.elapsed() > SHRINK_SLICE {
                return true;
            }
        }
        false
    }

    fn exchange_news(&self) {
        // On a full disk the cache can still be read.
        if let Err(error) = self.exchange(false) {
            tracing::debug!("cannot use the journal in {}: {error}", self.root.display());
        }
    }

    fn exchange(&self, compacts: bool) -> io::Result<()> {
        let mut journal = self.journal.lock();
        journal.catch_up(&self.table)?;
        let has_work = compacts || !self.news.lock().is_empty();
        if has_work && let Some(mut locked) = journal.try_lock(&self.table)? {
            self.append_news(&mut locked)?;
            if compacts {
                locked.compact(&self.table)?;
            }
        }
        for loser in std::mem::take(&mut journal.displaced) {
            unlink(&self.path(&loser));
        }
        Ok(())
    }

    fn append_news(&self, journal: &mut Locked) -> io::Result<()> {
        let News { changed, removed: mut records } = std::mem::take(&mut *self.news.lock());
        // Another mount's word of a use may have brought one back.
        for removal in &records {
            self.table.apply(*removal);
        }
        for id in changed {
            self.table.change(id, 0, |slot| {
                if let Some(record) = slot.as_mut().filter(|record| record.standing.is_news()) {
                    record.standing = Standing::Journaled;
                    records.push(*record);
                }
            });
        }
        journal.append(&records)
    }

    /// Deletes files that the journal does not know, which a crash or a power cut can leave.
    fn sweep(&self) {
        let folders = (0..FAN_OUT).filter_map(|folder| fs::read_dir(self.root.join(format!("{folder:02x}"))).ok());
        let paths = folders.flatten().flatten().map(|entry| entry.path());
        let strays: Vec<PathBuf> = paths.filter(|path| self.is_stray(path)).collect();
        if strays.is_empty() {
            return;
        }
        if !is_single_threaded() {
            thread::sleep(NEIGHBOURS_LAG);
        }
        // While a paused mount has the lock, the files of all the others are missing from the journal.
        if !self.can_lock_journal() {
            return;
        }
        for path in strays {
            // A file that is open is being written.
            let is_closed = File::open(path.with_extension("")).map_or(true, |file| file.try_lock().is_ok());
            if is_closed && self.is_stray(&path) {
                let _ = fs::remove_file(path);
            }
        }
    }

    fn can_lock_journal(&self) -> bool {
        let mut journal = self.journal.lock();
        journal.catch_up(&self.table).is_ok() && journal.try_lock(&self.table).is_ok_and(|locked| locked.is_some())
    }

    fn is_stray(&self, path: &Path) -> bool {
        let name = path.file_stem().and_then(|name| name.to_str()).unwrap_or("");
        let part = |at: std::ops::Range<usize>| u64::from_str_radix(name.get(at)?, 16).ok();
        let (Some(key), Some(version), Some(salt)) = (part(0..16), part(16..32), part(32..40)) else { return false };
        let record = self.table.get(Id { key, version });
        record.is_none_or(|record| u64::from(record.salt) != salt)
    }
}

fn keep(volume: &Weak<Volume>) {
    // Until the volume knows its keeper.
    thread::park();
    let mut kept_up = Time::NEVER;
    while let Some(volume) = volume.upgrade() {
        if kept_up.elapsed() >= UPKEEP_EVERY {
            kept_up = Time::now();
            volume.upkeep();
        } else {
            volume.exchange_news();
        }
        if volume.shrink() {
            continue;
        }
        let is_idle = volume.news.lock().is_empty();
        drop(volume);
        if is_idle {
            thread::park_timeout(UPKEEP_EVERY);
        }
        thread::sleep(BATCH_TIME);
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        self.exchange_news();
    }
}
