//! A file that is open for writing: a staged file on local disk, laid over the object that it will replace.
//!
//! The staged file is filled from that object a block at a time, and only where it is written to. This half reads and
//! changes it. Locks are taken in the order `turn`, `editing`, `state`.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use parking_lot::Mutex;

use super::parts::{BLOCK, LARGEST_FILE, Parts};
use super::unsent::{DraftNote, Note};
use super::{Writer, new_id};
use crate::machine::boot_id;
use crate::namespace::{File, Hold};
use crate::policy::closing::Closing;
use crate::read::Handle;
use crate::{Error, Result, Time};

pub struct Draft {
    pub(super) writer: Arc<Writer>,
    pub(super) id: String,
    pub(super) staged: Arc<std::fs::File>,
    /// Held while it is published, renamed or retired. Only appends to a log go on meanwhile.
    pub turn: tokio::sync::Mutex<()>,
    pub(super) editing: tokio::sync::Mutex<()>,
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    /// Its name. If `is_stored`, also the object that the bucket holds under that name.
    pub entry: File,
    pub is_stored: bool,
    /// False once it has been unlinked, replaced or given up.
    pub is_linked: bool,
    pub size: u64,
    pub modified: SystemTime,
    /// How much of the stored object is still part of the file.
    pub inherited: u64,
    /// Blocks whose inherited bytes are not in the staged file, and blocks that differ from the stored object.
    pub missing: BTreeSet<u64>,
    pub changed: BTreeSet<u64>,
    pub stored_reader: Option<Arc<Handle>>,
    pub parts: Option<Parts>,
    pub edits: u64,
    /// When the oldest unpublished change was made.
    pub dirty_since: Option<Time>,
    /// Since it was last published, it has only been appended to, by a program that meant to append.
    pub is_log: bool,
    pub is_write_back: bool,
    /// A write failed, so the file is not what its writer meant. Only starting over clears this.
    pub damage: Option<Error>,
    /// Why the last attempt to publish it failed.
    pub failure: Option<Error>,
    pub closing: Closing,
    /// Which process each thread belongs to.
    pub processes: HashMap<u32, u32>,
    pub users: usize,
    pub readers_open: bool,
    pub last_used: Time,
    pub attempts: u64,
    pub is_settling: bool,
    pub is_retired: bool,
    /// It was given up, but a full disk kept it from moving to the recovery folder. The next mount moves it.
    pub is_stranded: bool,
}

/// Who is making a change.
#[derive(Clone, Copy)]
pub struct Author {
    /// None for the kernel, writing back a mapping, and for the truncation in an open.
    pub process: Option<u32>,
    pub appends: bool,
}

pub(super) fn blocks(range: &Range<u64>) -> Range<u64> {
    if range.is_empty() { 0..0 } else { range.start / BLOCK..range.end.div_ceil(BLOCK) }
}

impl Draft {
    pub(super) fn new(writer: Arc<Writer>, entry: File, is_stored: bool) -> Result<Self> {
        let (id, size) = (new_id(), entry.size());
        let staged = writer.unsent.own.create(&id)?;
        staged.set_len(size)?;
        entry.hold(Hold::Open);
        let state = State {
            is_stored,
            is_linked: true,
            size,
            modified: entry.modified(),
            inherited: size,
            missing: blocks(&(0..size)).collect(),
            changed: BTreeSet::new(),
            stored_reader: None,
            parts: None,
            edits: 0,
            dirty_since: None,
            is_log: true,
            is_write_back: writer.is_write_back(&entry),
            damage: None,
            failure: None,
            closing: Closing::default(),
            processes: HashMap::new(),
            users: 0,
            readers_open: false,
            last_used: Time::now(),
            attempts: 0,
            is_settling: false,
            is_retired: false,
            is_stranded: false,
            entry,
        };
        let (turn, editing) = Default::default();
        Ok(Self { writer, id, staged: Arc::new(staged), turn, editing, state: Mutex::new(state) })
    }

    pub fn entry(&self) -> File {
        self.state.lock().entry.clone()
    }

    /// Its size, the time of its last change, and whether it still has a name.
    pub fn stat(&self) -> (u64, SystemTime, bool) {
        let state = self.state.lock();
        (state.size, state.modified, state.is_linked)
    }

    /// The process that a thread belongs to. `find` is asked once for each thread.
    pub fn process(&self, thread: u32, find: impl FnOnce(u32) -> u32) -> u32 {
        let known = self.state.lock().processes.get(&thread).copied();
        known.unwrap_or_else(|| {
            let process = find(thread);
            *self.state.lock().processes.entry(thread).or_insert(process)
        })
    }

    pub fn opened_by(&self, process: u32) {
        self.state.lock().closing.opened(process);
    }

    pub async fn read(&self, range: Range<u64>) -> Result<Vec<Bytes>> {
        let (mut parts, mut at) = (Vec::new(), range.start);
        loop {
            let (end, stored) = {
                let state = &mut *self.state.lock();
                let end = range.end.min(state.size).min((at / BLOCK + 1) * BLOCK);
                match at < state.inherited && state.missing.contains(&(at / BLOCK)) {
                    true => (end.min(state.inherited), Some(self.stored_reader(state))),
                    false => (end, None),
                }
            };
            if at >= end {
                return Ok(parts);
            }
            match stored {
                Some(stored) => parts.extend(stored.read(at..end).await?),
                None => {
                    let mut bytes = vec![0; (end - at) as usize];
                    // It comes up short only when a truncation has overtaken this read.
                    let length = self.staged.read_at(&mut bytes, at)?;
                    parts.push(Bytes::from(bytes).slice(..length));
                    if at + (length as u64) < end {
                        return Ok(parts);
                    }
                }
            }
            at = end;
        }
    }

    fn stored_reader(&self, state: &mut State) -> Arc<Handle> {
        state.stored_reader.get_or_insert_with(|| Arc::new(self.writer.reader.open(&state.entry, true))).clone()
    }

    /// Copies these blocks from the stored object. The caller holds `editing`.
    pub(super) async fn fill(&self, wanted: Range<u64>) -> Result<()> {
        let missing: Vec<_> = self.state.lock().missing.range(wanted).copied().collect();
        for block in &missing {
            let (stored, mut at, inherited) = {
                let state = &mut *self.state.lock();
                (self.stored_reader(state), block * BLOCK, state.inherited)
            };
            for part in stored.read(at..inherited.min(at + BLOCK)).await? {
                self.staged.write_all_at(&part, at)?;
                at += part.len() as u64;
            }
            self.state.lock().missing.remove(block);
        }
        let state = &mut *self.state.lock();
        if state.missing.is_empty() {
            state.stored_reader = None;
        }
        if missing.is_empty() { Ok(()) } else { self.note(state) }
    }

    /// Makes it independent of the stored object, which is about to be deleted.
    pub async fn fill_all(&self) -> Result<()> {
        let _editing = self.editing.lock().await;
        self.fill(0..u64::MAX).await
    }

    /// The blocks that must be filled before this range is written. A write-back file may have to be published by the
    /// next mount, from the staged file alone.
    fn needed(state: &State, range: &Range<u64>) -> Range<u64> {
        if state.is_write_back { 0..u64::MAX } else { blocks(range) }
    }

    fn extends_log(state: &State, offset: u64, author: Author) -> bool {
        state.is_log && offset == state.size && (author.appends || state.is_write_back)
    }

    /// Writes at once if nothing has to be waited for. That spares the caller a copy of the bytes.
    pub fn write_now(self: &Arc<Self>, offset: u64, bytes: &[u8], author: Author) -> Option<Result<()>> {
        let (turn, _editing) = (self.turn.try_lock().ok(), self.editing.try_lock().ok()?);
        let state = self.state.lock();
        let filled = state.missing.range(Self::needed(&state, &(offset..offset + bytes.len() as u64))).next().is_none();
        let ready = filled && (turn.is_some() || Self::extends_log(&state, offset, author));
        drop(state);
        ready.then(|| self.checked(self.put(offset, bytes, author, turn.is_some())))
    }

    pub async fn write(self: &Arc<Self>, offset: u64, bytes: &[u8], author: Author) -> Result<()> {
        let appends = Self::extends_log(&self.state.lock(), offset, author);
        let turn = if appends { self.turn.try_lock().ok() } else { Some(self.turn.lock().await) };
        let _editing = self.editing.lock().await;
        let needed = Self::needed(&self.state.lock(), &(offset..offset + bytes.len() as u64));
        self.checked(self.fill(needed).await.and_then(|()| self.put(offset, bytes, author, turn.is_some())))
    }

    /// A program that ignores a failed write must not go on to publish the file.
    fn checked(&self, outcome: Result<()>) -> Result<()> {
        outcome.inspect_err(|error| {
            let mut state = self.state.lock();
            state.damage = state.damage.take().or((!state.is_log).then(|| error.clone()));
        })
    }

    fn put(self: &Arc<Self>, offset: u64, bytes: &[u8], author: Author, has_turn: bool) -> Result<()> {
        let range = offset..offset + bytes.len() as u64;
        if range.end > LARGEST_FILE {
            return Err(Error::TooLarge);
        }
        {
            let state = &mut *self.state.lock();
            let still_log = Self::extends_log(state, offset, author);
            self.begin_change(state, still_log, author)?;
        }
        let written = self.staged.write_all_at(bytes, offset);
        let state = &mut *self.state.lock();
        state.changed.extend(blocks(&range));
        state.parts.iter_mut().for_each(|parts| parts.outdate(&range));
        if let Err(error) = written {
            // What did fit must not show when the file grows again.
            let _ = self.staged.set_len(state.size);
            return Err(error.into());
        }
        state.size = state.size.max(range.end);
        if has_turn && range.start / BLOCK != range.end / BLOCK {
            self.send_early(state, &range);
        }
        Ok(())
    }

    /// A new file counts as changed, so that it is published even if it stays empty.
    pub fn created(&self) -> Result<()> {
        self.begin_change(&mut self.state.lock(), true, Author { process: None, appends: false })
    }

    pub async fn truncate(&self, size: u64, author: Author) -> Result<()> {
        if size > LARGEST_FILE {
            return Err(Error::TooLarge);
        }
        let (_turn, _editing) = (self.turn.lock().await, self.editing.lock().await);
        let state = &mut *self.state.lock();
        if size == state.size {
            return Ok(());
        }
        if size == 0 {
            state.closing.start_afresh();
            (state.damage, state.failure, state.parts) = (None, None, None);
        }
        self.begin_change(state, false, author)?;
        self.staged.set_len(size)?;
        state.parts.iter_mut().for_each(|parts| parts.outdate(&(size.min(state.size)..u64::MAX)));
        (state.size, state.inherited) = (size, state.inherited.min(size));
        state.missing.split_off(&state.inherited.div_ceil(BLOCK));
        self.note(state)
    }

    /// The note comes before the change, so that a crash never leaves changed bytes without one.
    fn begin_change(&self, state: &mut State, still_log: bool, author: Author) -> Result<()> {
        let (was_clean, was_log) = (state.dirty_since.is_none(), std::mem::replace(&mut state.is_log, false));
        state.is_log = was_log && still_log;
        (state.edits, state.modified) = (state.edits + 1, SystemTime::now());
        state.dirty_since.get_or_insert_with(Time::now);
        author.process.inspect(|process| state.closing.wrote(*process));
        self.writer.namespace.inodes.forget_modified(state.entry.ino());
        if was_clean || was_log != state.is_log {
            state.entry.hold(Hold::Changed);
            self.note(state)?;
        }
        Ok(())
    }

    /// Records, for after a crash, what the staged file is.
    pub(super) fn note(&self, state: &State) -> Result<()> {
        if state.is_stranded {
            return Ok(());
        }
        if state.dirty_since.is_none() || !state.is_linked {
            self.writer.unsent.own.drop_note(&self.id);
            return Ok(());
        }
        let mut unchanged: Vec<(u64, u64)> = Vec::new();
        for (start, end) in state.missing.iter().map(|block| (block * BLOCK, state.inherited.min((block + 1) * BLOCK)))
        {
            match unchanged.last_mut().filter(|(_, last_end)| *last_end == start) {
                Some((_, last_end)) => *last_end = end,
                None => unchanged.push((start, end)),
            }
        }
        let resumable = state.is_write_back && unchanged.is_empty() && (state.is_log || state.is_whole());
        let note = DraftNote {
            key: state.entry.key(),
            replaces: state.is_stored.then(|| state.entry.meta().version.0),
            unchanged,
            resumable_in_boot: resumable.then(boot_id).flatten(),
        };
        Ok(self.writer.unsent.own.note(&self.id, &Note::Draft(note))?)
    }
}

impl State {
    /// Whether it may be published although no writer has asked for that.
    pub fn is_whole(&self) -> bool {
        let vouched = if self.users == 0 { !self.closing.is_broken_off() } else { self.is_log && self.size > 0 };
        vouched && self.damage.is_none()
    }
}
