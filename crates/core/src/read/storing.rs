//! What becomes of a piece that has arrived. Its reader gets it from memory, and the cache is written beside that.
//!
//! A piece is *near* if a reader is about to reach it. A near piece never waits for the disk, and stays in memory until it
//! has been read. Any other is fetched only as fast as the disk takes it, and leaves memory once it is written.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::MutexGuard;

use super::Object;
use super::memory::Loan;
use super::object::{Caching, State};
use super::pieces::Place;
use crate::Time;
use crate::cache::{Blob, Load, Room, Urgency};
use crate::transfer::PIECE;

/// In pieces.
const LONGEST_RUN: usize = 16;

/// The pauses before the cache is tried again double from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];

/// When to try again to cache all of a file. A job may keep it open for all of its epochs.
#[derive(Default)]
pub(super) struct Setback {
    until: Option<Time>,
    pause: Duration,
}

impl Setback {
    /// The first call begins a pause.
    fn is_over(&mut self) -> bool {
        if self.until.is_none() {
            self.pause = (2 * self.pause).clamp(PAUSES[0], PAUSES[1]);
            self.until = Some(Time::now() + self.pause);
        }
        self.until.is_some_and(|until| Time::now() >= until)
    }
}

impl State {
    /// Whether the cache has given the entry to another file, as when two mounts make it at once.
    pub(super) fn is_displaced(&self) -> bool {
        self.blob.as_ref().is_some_and(|blob| blob.is_displaced())
    }
}

/// How a piece came to be fetched.
#[derive(Clone, Copy)]
pub(super) struct Errand {
    /// A program waits for it, or is known to read it next.
    pub is_awaited: bool,
    pub has_room: bool,
}

/// A piece that waits for the disk.
pub(super) struct Unwritten {
    loan: Arc<Loan>,
    /// The loan may be taken back before it is written.
    bytes: Bytes,
    errand: Errand,
    urgency: Urgency,
    _load: Load,
}

impl Unwritten {
    fn range(&self) -> Range<u64> {
        self.loan.offset..self.loan.offset + self.bytes.len() as u64
    }
}

/// An object's turn at its disk. It has one at a time, since the kernel lets only one thread write to a file.
struct Turn {
    object: Arc<Object>,
    _fetching: Arc<()>,
}

impl Object {
    pub(super) fn is_near(&self, state: &State, range: &Range<u64>) -> bool {
        if state.handles == 0 || self.is_small() {
            return state.handles > 0;
        }
        let reach = self.reach(state);
        // A window begins after the read that is waiting now.
        let is_ahead_of =
            |soon: &Range<u64>| range.end + 2 * PIECE > soon.start && range.start < soon.end.min(soon.start + reach);
        state.soon.iter().any(is_ahead_of)
    }

    pub(super) fn receive(self: &Arc<Self>, offset: u64, bytes: Bytes, errand: Errand) {
        let range = offset..offset + bytes.len() as u64;
        let loan = self.reader.memory.lend(offset, bytes.clone(), self.reader.transfers.memory_in_flight());
        let mut state = self.state.lock();
        state.pieces.set(range.clone(), Place::Memory(loan.clone()));
        let urgency = if errand.is_awaited || self.is_near(&state, &range) { Urgency::Read } else { Urgency::Unread };
        let disk = match self.reader.cache.disk(self.id) {
            Some(_) if state.caching == Caching::Off => None,
            // The others have waited for the disk before they were asked for.
            Some(disk) if (urgency == Urgency::Read || !errand.has_room) && disk.is_swamped() => {
                state.caching = Caching::Partly;
                None
            }
            Some(disk) => Some(disk),
            None => {
                state.caching = Caching::Off;
                None
            }
        };
        if let Some(disk) = disk {
            let load = disk.load(bytes.len() as u64);
            state.unwritten.insert(offset, Unwritten { loan, bytes, errand, urgency, _load: load });
        }
        self.changed.notify_waiters();
        self.ask_for_turn(state);
    }

    fn ask_for_turn(self: &Arc<Self>, mut state: MutexGuard<State>) {
        let Some(disk) = self.reader.cache.disk(self.id).filter(|_| !state.is_writing) else { return };
        let Some(urgency) = state.unwritten.values().next().map(|first| first.urgency) else { return };
        state.is_writing = true;
        drop(state);
        let turn = Turn { object: self.clone(), _fetching: self.reader.fetching.clone() };
        disk.submit(urgency, move || turn.take());
    }

    /// Writes the first pieces that follow each other. A disk that falls behind so gets longer writes, and catches up.
    fn write_run(&self) {
        let run = take_run(&mut self.state.lock().unwritten);
        let lacking: u64 =
            run.iter().filter(|piece| !piece.errand.has_room).map(|piece| piece.bytes.len() as u64).sum();
        let has_room = lacking == 0 || self.reserve(lacking, self.reader.room_for(&self.file));
        let pieces: Vec<_> = run.iter().map(|piece| &piece.bytes[..]).collect();
        let blob = self.state.lock().blob.clone().filter(|_| has_room);
        let written = blob.as_ref().map(|blob| blob.write(run[0].loan.offset, &pieces));
        if let Some(Err(error)) = &written {
            self.reader.report_disk_error(error);
        }
        let state = &mut *self.state.lock();
        let (Some(blob), Some(Ok(()))) = (&blob, written) else {
            state.caching = Caching::Off;
            return;
        };
        for piece in &run {
            self.stored(state, blob, piece.range());
            if piece.loan.is_spent() || !(piece.errand.is_awaited || self.is_near(state, &piece.range())) {
                state.pieces.clear(&piece.range(), &Place::Memory(piece.loan.clone()));
            }
        }
    }

    /// This may evict, and so touch the disk.
    pub(super) fn reserve(&self, bytes: u64, room: Room) -> bool {
        // Only one entry is ever used, so that every piece is in the same file.
        let turn = self.reserving.lock();
        let known = self.state.lock().blob.clone();
        let Some(blob) = known else {
            let Some(blob) = self.reader.cache.reserve(self.id, self.meta.size, bytes, room) else { return false };
            self.state.lock().blob.get_or_insert_with(|| Arc::new(blob));
            return true;
        };
        drop(turn);
        blob.reserve(bytes, room)
    }

    /// This mount has written or checked the range.
    pub(super) fn stored(&self, state: &mut State, blob: &Arc<Blob>, range: Range<u64>) {
        if !state.blob.as_ref().is_some_and(|own| Arc::ptr_eq(own, blob)) {
            return;
        }
        state.pieces.set(range, Place::Disk);
        if state.pieces.is_all_on_disk(self.meta.size) {
            blob.mark_verified();
        }
    }

    /// Goes back to caching all of it, after a pause.
    pub(super) fn reconsider_caching(&self, state: &mut State) {
        let reader = &self.reader;
        if state.caching != Caching::Whole
            && state.setback.is_over()
            && reader.cache.can_hold(self.id, self.meta.size)
            && !reader.is_disk_behind(self.id)
        {
            self.resume_caching(state, Loan::is_spent);
        }
    }

    /// What is only in memory, and passes the test, will be fetched again.
    pub(super) fn resume_caching(&self, state: &mut State, is_dropped: impl Fn(&Loan) -> bool) {
        // A file that is whole may be all that is left of a deleted object.
        if state.is_writing || state.pieces.is_stored(&(0..self.meta.size)) {
            return;
        }
        state.caching = Caching::Whole;
        state.setback.until = None;
        state.pieces.clear_all(|place| matches!(place, Place::Memory(loan) if is_dropped(loan)));
        if state.blob.is_none() || state.is_displaced() {
            state.pieces.clear_all(|place| matches!(place, Place::Disk | Place::Unchecked(_)));
            state.blob = None;
            state.loaded = false;
            self.load(state);
        }
    }
}

fn take_run(unwritten: &mut BTreeMap<u64, Unwritten>) -> Vec<Unwritten> {
    let mut run: Vec<Unwritten> = Vec::new();
    while let Some(next) = unwritten.first_entry() {
        // A short piece cannot be written directly, and would keep the others from that.
        let follows = |last: &Unwritten| last.range().end == *next.key() && last.bytes.len() == next.get().bytes.len();
        if run.len() == LONGEST_RUN || !run.last().is_none_or(follows) {
            break;
        }
        run.push(next.remove());
    }
    run
}

impl Turn {
    fn take(self) {
        self.object.write_run();
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut state = self.object.state.lock();
        state.is_writing = false;
        if state.unwritten.is_empty() {
            self.object.changed.notify_waiters();
        }
        self.object.ask_for_turn(state);
    }
}
