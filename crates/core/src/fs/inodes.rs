//! The inode table. It owns the numbers, the kernel's lookup counts, what is open and in which mode, and the attributes
//! that the bucket does not store. All that a new daemon would need in order to take over a mount changes here alone.
//!
//! Inodes are counted by block, so a million of them take a thousand entries. The table's lock is taken last, and is
//! never held across I/O or while anything that takes other locks is dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use hashbrown::HashMap;
use parking_lot::Mutex;

use super::paging::Paging;
use super::passthrough::Passed;
use crate::namespace::{self, BLOCK_FILES, Entry, File, Ino};
use crate::policy::draft::OpenId;
use crate::policy::follow::Follower;
use crate::read::Handle;
use crate::write::{Draft, Stat};
use crate::{Error, Result, Time};

/// What `chmod`, `chown`, `utime` and changes to a folder have set. It lasts as long as the inode.
#[derive(Clone, Copy, Debug, Default)]
pub struct Overrides {
    pub mode: Option<u16>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub accessed: Option<SystemTime>,
    pub modified: Option<SystemTime>,
    pub changed: Option<SystemTime>,
    /// Its size has changed without the kernel's doing, which may not have asked for it since.
    pub has_caught_up: bool,
}

#[derive(Default)]
struct Block {
    /// The lookups of the whole block that the kernel has yet to forget, and one for each of its inodes that is open.
    references: u64,
    /// Any one entry of the block.
    native: Option<Entry>,
    /// Inodes that have come to stand for another name or version.
    moved: HashMap<Ino, Entry>,
    overrides: HashMap<Ino, Overrides>,
}

/// How the kernel reads an inode. It fails an open that mixes passthrough with anything else, so the first open
/// chooses for all that overlap it. Only direct I/O may give way, to the page cache.
#[derive(Clone, Default)]
pub enum Mode {
    #[default]
    Cached,
    Direct,
    Passthrough(Arc<Passed>),
}

/// An inode that is open, or has a draft.
#[derive(Default)]
pub struct Open {
    readers: usize,
    /// Each with whether it can read too.
    writers: Vec<(OpenId, bool)>,
    pub mode: Mode,
    /// Made at the first read, since most opens of a warm file are followed by none.
    pub handle: Option<Arc<Handle>>,
    /// The prefetcher has been told that it was read, or should not be.
    pub is_reported: bool,
    pub draft: Option<Arc<Draft>>,
    /// The draft has lost its name, and stays only to serve these opens.
    draft_has_ended: bool,
    /// Its object is being deleted or replaced. An open that began now could not be promised its bytes.
    is_doomed: bool,
    pub follower: Follower,
    pub paging: Paging,
}

impl Open {
    fn is_unused(&self) -> bool {
        self.readers == 0 && self.writers.is_empty()
    }

    pub fn passed(&self) -> Option<&Arc<Passed>> {
        if let Mode::Passthrough(passed) = &self.mode { Some(passed) } else { None }
    }
}

pub enum Admission {
    Admitted(Mode),
    /// Wait for this draft's turn, and then look the name up again.
    Doomed(Arc<Draft>),
}

/// What an inode's attributes are made from.
pub struct Particulars {
    pub overrides: Overrides,
    pub draft: Option<Arc<Draft>>,
    pub is_followed: bool,
}

#[derive(Default)]
struct Table {
    blocks: HashMap<u64, Block>,
    open: HashMap<Ino, Open>,
}

pub struct Inodes {
    next: AtomicU64,
    table: Mutex<Table>,
}

impl Default for Inodes {
    fn default() -> Self {
        Self { next: AtomicU64::new(BLOCK_FILES as u64), table: Mutex::default() }
    }
}

impl namespace::Inodes for Inodes {
    fn reserve(&self) -> Ino {
        Ino(self.next.fetch_add(BLOCK_FILES as u64, Relaxed))
    }

    fn moved(&self, entry: &Entry) {
        if let Some(block) = self.table.lock().blocks.get_mut(&entry.ino().block()) {
            block.moved.insert(entry.ino(), entry.clone());
        }
    }

    fn is_open(&self, ino: Ino) -> bool {
        self.table.lock().open.contains_key(&ino)
    }
}

impl Table {
    fn remember(&mut self, entry: &Entry) {
        let block = self.blocks.entry(entry.ino().block()).or_default();
        block.references += 1;
        if !entry.has_moved() {
            block.native.get_or_insert_with(|| entry.clone());
        } else if block.moved.get(&entry.ino()).is_none_or(|known| known.is_gone() && !entry.is_gone()) {
            block.moved.insert(entry.ino(), entry.clone());
        }
    }

    fn forget(&mut self, ino: Ino, references: u64) {
        // The root's block also holds the numbers that the adapter shows by itself, which were never counted here.
        if ino.block() == Ino::ROOT.block() {
            return;
        }
        if let Some(block) = self.blocks.get_mut(&ino.block()) {
            block.references = block.references.saturating_sub(references);
            if block.references == 0 {
                self.blocks.remove(&ino.block());
            }
        }
    }

    fn get(&self, ino: Ino) -> Option<Entry> {
        let block = self.blocks.get(&ino.block())?;
        if let Some(moved) = block.moved.get(&ino) {
            return Some(moved.clone());
        }
        match block.native.as_ref()? {
            Entry::File(file) => file.sibling(ino).map(Entry::File),
            folder => (folder.ino() == ino).then(|| folder.clone()),
        }
    }

    fn stands_for(&self, file: &File) -> bool {
        self.get(file.ino()).is_none_or(|current| matches!(current, Entry::File(current) if current.is(file)))
    }

    fn enter(&mut self, file: &File) -> &mut Open {
        if !self.open.contains_key(&file.ino()) {
            self.remember(&Entry::File(file.clone()));
        }
        self.open.entry(file.ino()).or_default()
    }

    /// Returns what is no longer needed, for the caller to drop.
    fn tidy(&mut self, ino: Ino) -> Option<Open> {
        let open = self.open.get_mut(&ino).filter(|open| open.is_unused())?;
        if open.draft.is_some() && !open.draft_has_ended {
            let draft = open.draft.take();
            return Some(std::mem::replace(open, Open { draft, is_doomed: open.is_doomed, ..Open::default() }));
        }
        self.forget(ino, 1);
        self.open.remove(&ino)
    }
}

impl Inodes {
    /// What is open refers to the index, and that to this table, so neither would be freed otherwise.
    pub fn clear(&self) {
        let table = std::mem::take(&mut *self.table.lock());
        drop(table);
    }

    /// The entry resolves until it is forgotten as often as it was remembered. Returns what its inode stands for now.
    pub fn remember(&self, entry: &Entry) -> Entry {
        let mut table = self.table.lock();
        table.remember(entry);
        let moved = table.blocks.get(&entry.ino().block()).and_then(|block| block.moved.get(&entry.ino()));
        moved.unwrap_or(entry).clone()
    }

    pub fn forget(&self, ino: Ino, lookups: u64) {
        self.table.lock().forget(ino, lookups);
    }

    pub fn entry(&self, ino: Ino) -> Result<Entry> {
        self.table.lock().get(ino).ok_or(Error::Stale)
    }

    /// How many blocks of inodes are known, and how many inodes are open or have drafts.
    pub fn counts(&self) -> (usize, usize) {
        let table = self.table.lock();
        (table.blocks.len(), table.open.len())
    }

    pub fn particulars(&self, ino: Ino) -> Particulars {
        let table = self.table.lock();
        let overrides = table.blocks.get(&ino.block()).and_then(|block| block.overrides.get(&ino));
        let open = table.open.get(&ino);
        Particulars {
            overrides: overrides.copied().unwrap_or_default(),
            draft: open.and_then(|open| open.draft.clone()),
            is_followed: open.is_some_and(|open| open.follower.is_watching()),
        }
    }

    pub fn override_attributes(&self, ino: Ino, change: impl FnOnce(&mut Overrides)) {
        if let Some(block) = self.table.lock().blocks.get_mut(&ino.block()) {
            let overrides = block.overrides.entry(ino).or_default();
            overrides.changed = Some(Time::now().as_system_time());
            change(overrides);
        }
    }

    /// `visit` must not wait, or take any lock but a reader's.
    pub fn with_open<T>(&self, ino: Ino, visit: impl FnOnce(&mut Open) -> T) -> Option<T> {
        self.table.lock().open.get_mut(&ino).map(visit)
    }

    /// The open inodes that pass a test, in order.
    pub fn select_open(&self, mut test: impl FnMut(&mut Open) -> bool) -> Vec<Ino> {
        let mut table = self.table.lock();
        let mut selected: Vec<_> = table.open.iter_mut().filter_map(|(ino, open)| test(open).then_some(*ino)).collect();
        selected.sort_unstable();
        selected
    }

    /// `wanted` is the mode if it is the first to open the inode. That is only passthrough if it has no draft, and is
    /// still the version that was asked about.
    pub fn add_reader(&self, file: &File, wanted: &Mode) -> Admission {
        let mut table = self.table.lock();
        let may_pass_through = matches!(wanted, Mode::Passthrough(_)) && table.stands_for(file);
        let open = table.enter(file);
        if let Some(draft) = open.draft.as_ref().filter(|_| open.is_doomed) {
            return Admission::Doomed(draft.clone());
        }
        if open.is_unused() {
            open.mode = match wanted {
                Mode::Passthrough(_) if !may_pass_through || open.draft.is_some() => Mode::Cached,
                wanted => wanted.clone(),
            };
            open.follower = Follower::opened(Time::now());
        }
        if matches!(open.mode, Mode::Direct) && file.is_paged() && open.writers.is_empty() && open.draft.is_none() {
            open.mode = Mode::Cached;
        }
        open.readers += 1;
        Admission::Admitted(open.mode.clone())
    }

    pub fn add_writer(&self, file: &File, id: OpenId, reads: bool) -> Admission {
        let mut table = self.table.lock();
        let open = table.enter(file);
        if let Some(draft) = open.draft.as_ref().filter(|_| open.is_doomed) {
            return Admission::Doomed(draft.clone());
        }
        open.is_reported |= open.is_unused();
        open.writers.push((id, reads));
        Admission::Admitted(open.mode.clone())
    }

    /// Ends one open, which is a writer's if it has an id. After the last, this returns what they had shared.
    pub fn remove_open(&self, ino: Ino, writer: Option<OpenId>) -> Option<Open> {
        let mut table = self.table.lock();
        let open = table.open.get_mut(&ino)?;
        match writer {
            Some(id) => open.writers.retain(|(own, _)| *own != id),
            None => open.readers = open.readers.saturating_sub(1),
        }
        open.paging.released(open.readers);
        table.tidy(ino)
    }

    /// The kernel will report no more releases. Returns what was open, for the caller to drop.
    pub fn remove_all_opens(&self) -> Vec<Open> {
        let mut table = self.table.lock();
        let open = std::mem::take(&mut table.open);
        open.keys().for_each(|ino| table.forget(*ino, 1));
        open.into_values().collect()
    }

    pub fn draft(&self, ino: Ino) -> Option<Arc<Draft>> {
        self.table.lock().open.get(&ino)?.draft.clone()
    }

    /// The draft of a file that is about to be written to, which counts for more than an earlier `utime`.
    pub fn draft_to_edit(&self, ino: Ino) -> Option<Arc<Draft>> {
        let mut table = self.table.lock();
        if let Some(overrides) = table.blocks.get_mut(&ino.block())?.overrides.get_mut(&ino) {
            overrides.modified = None;
            overrides.changed = None;
        }
        table.open.get(&ino)?.draft.clone()
    }

    /// How many opens it has for reading only, and how many for writing.
    pub fn opens(&self, ino: Ino) -> (usize, usize) {
        self.with_open(ino, |open| (open.readers, open.writers.len())).unwrap_or_default()
    }

    /// In the order of their inodes.
    pub fn drafts(&self) -> Vec<Arc<Draft>> {
        self.select_open(|open| open.draft.is_some()).into_iter().filter_map(|ino| self.draft(ino)).collect()
    }

    /// Fails if the inode has a draft, or no longer stands for the file that this one was made from.
    pub fn add_draft(&self, file: &File, draft: &Arc<Draft>) -> bool {
        let mut table = self.table.lock();
        if !table.stands_for(file) || table.open.get(&file.ino()).is_some_and(|open| open.draft.is_some()) {
            return false;
        }
        table.enter(file).draft = Some(draft.clone());
        true
    }

    /// With `is_retired`, the cache and the bucket serve the inode from now on.
    pub fn end_draft(&self, ino: Ino, draft: &Arc<Draft>, is_retired: bool) {
        let Stat { written, has_caught_up, .. } = draft.stat();
        let mut table = self.table.lock();
        let Some(open) = table.open.get_mut(&ino) else { return };
        if !open.draft.as_ref().is_some_and(|own| Arc::ptr_eq(own, draft)) {
            return;
        }
        if is_retired {
            open.draft = None;
            // The object's time is later and coarser, and editors take a new time for another program's change.
            if let Some(block) = table.blocks.get_mut(&ino.block()).filter(|_| written.is_some() || has_caught_up) {
                let overrides = block.overrides.entry(ino).or_default();
                overrides.modified = overrides.modified.or(written);
                overrides.changed = overrides.changed.or(written);
                overrides.has_caught_up |= has_caught_up;
            }
        } else {
            open.draft_has_ended = true;
        }
        let unneeded = table.tidy(ino);
        drop(table);
        drop(unneeded);
    }

    /// Holds back new opens, or lets them in again. Returns whether any open may read through the daemon.
    pub fn set_doomed(&self, ino: Ino, is_doomed: bool) -> bool {
        let doom = |open: &mut Open| {
            open.is_doomed = is_doomed;
            open.writers.iter().any(|(_, reads)| *reads) || (open.readers > 0 && open.passed().is_none())
        };
        self.with_open(ino, doom).unwrap_or(false)
    }

    /// The inode comes to stand for a later version of `file`, unless it has moved on or is being written to.
    pub fn continue_with(&self, file: &File, sequel: &File) -> bool {
        let mut table = self.table.lock();
        let is_busy = |open: &Open| open.draft.is_some() || !open.writers.is_empty() || open.passed().is_some();
        if !table.stands_for(file) || table.open.get(&file.ino()).is_some_and(is_busy) {
            return false;
        }
        let Some(block) = table.blocks.get_mut(&file.ino().block()) else { return false };
        block.moved.insert(file.ino(), Entry::File(sequel.clone()));
        true
    }
}
