//! The part of an [`Object`] that fetches.
//!
//! A range is claimed by marking it as coming, so no byte is fetched twice at once. Fetching ahead claims a range only
//! when it already holds a permit, so a reader never finds its bytes waiting in a queue of low priority.

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::Object;
use super::object::{Caching, State};
use super::pieces::Place;
use super::storing::Errand;
use crate::policy::guide::Plan;
use crate::policy::readahead::{Advice, STREAMS};
use crate::threads::on_disk_thread;
use crate::transfer::{PIECE, Permit, Priority};
use crate::{Error, MIB, Result, SMALL_FILE};

/// AWS advises ranges of 8 to 16 MB. Those near the reader are shorter, so that more connections work for it.
const LONGEST_REQUEST: u64 = 8 * MIB;
/// A guess that has waited this long for room on the link is given up.
const GUESS_PATIENCE: Duration = Duration::from_secs(5);
/// How often fetching that waits for the disk looks again.
pub const DISK_POLL: Duration = Duration::from_millis(5);

/// The memory that one request for a file of this size holds.
pub fn request_memory(size: u64) -> u64 {
    if size <= SMALL_FILE { size } else { PIECE }
}

fn request_length(distance: u64) -> u64 {
    (distance / 4).next_multiple_of(PIECE).clamp(PIECE, LONGEST_REQUEST)
}

/// The first request for a gap. It ends where a piece does, so that those after it can be written to the disk directly.
fn request(gap: Range<u64>, length: u64) -> Range<u64> {
    if gap.end - gap.start <= length {
        return gap;
    }
    gap.start..(gap.start + length) / PIECE * PIECE
}

/// A range that is marked as coming. Whatever has not arrived when it is dropped is missing again.
struct Claim {
    object: Arc<Object>,
    range: Range<u64>,
    failure: Arc<OnceLock<Error>>,
    _fetching: Arc<()>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.range.is_empty() {
            if std::thread::panicking() {
                let _ = self.failure.set(Error::Local("the download crashed".into()));
            }
            self.object.state.lock().pieces.clear(&self.range, &Place::Coming(self.failure.clone()));
            self.object.changed.notify_waiters();
        }
    }
}

impl Object {
    /// Starts whatever a read of a large file calls for. Returns whether it follows no other, and was not foreseen.
    pub(super) fn plan(self: &Arc<Self>, read: &Range<u64>) -> bool {
        let state = &mut *self.state.lock();
        self.load(state);
        self.reconsider_caching(state);
        state.is_guess = false;
        if std::mem::take(&mut state.is_pump_humble) {
            self.confirmed.notify_one();
        }
        let reader = &self.reader;
        if state.guide.streams.served() == 0 {
            state.guide.streams.is_habit = reader.habit.lock().reads_through();
        }
        let room = if state.caching == Caching::Whole { reader.longest_window() } else { self.reach(state) };
        let reach = self.reach(state).min(reader.ahead_limit);
        let Plan { advice: Advice { now, soon }, parts } = state.guide.read(read, room.min(reader.ahead_limit), reach);
        if state.pieces.is_all_on_disk(self.meta.size) {
            self.set_streaming(state, false);
            return false;
        }
        if soon.end - soon.start > PIECE || parts.len() > 1 {
            self.set_streaming(state, true);
        }
        if !reader.cache.can_hold(self.id, self.meta.size) && state.guide.streams.served() > reader.cache.capacity() / 2
        {
            // The rest would push everything else out of the cache, and then not fit.
            state.caching = Caching::Off;
        }
        state.wanted_whole |= reader.whole_files && reader.cache.can_hold(self.id, self.meta.size);
        let is_missing = state.pieces.first_gap(read).is_some();
        if is_missing {
            state.fill_from = read.end;
            self.demand(state, &now);
        }
        state.soon.retain(|earlier| earlier.end < soon.start || soon.end < earlier.start);
        state.soon.truncate(STREAMS - 1);
        state.soon.push_front(soon);
        if !parts.is_empty() {
            state.parts = parts.into();
        }
        self.start_pump(state);
        is_missing && state.guide.streams.has_jumped()
    }

    pub(super) fn demand(self: &Arc<Self>, state: &mut State, range: &Range<u64>) {
        let range = if self.is_small() { &(0..self.meta.size) } else { range };
        while let Some(gap) = state.pieces.first_gap(range) {
            // A long header or footer comes over several connections.
            let claim = self.claim(state, if self.is_small() { gap } else { request(gap, 2 * PIECE) });
            tokio::spawn(async move {
                let object = &claim.object;
                let permit = object.reader.transfers.admit(Priority::Demand, request_memory(object.meta.size)).await;
                claim.fetch(permit, Errand { is_awaited: true, has_room: false }).await;
            });
        }
    }

    /// Fetches the whole file, for which space has been reserved. Returns whether all of its requests have begun.
    pub(super) fn fill(self: &Arc<Self>, first: Permit) -> bool {
        let errand = Errand { is_awaited: false, has_room: true };
        let state = &mut *self.state.lock();
        if self.is_small() {
            if let Some(gap) = state.pieces.first_gap(&(0..self.meta.size)) {
                tokio::spawn(self.claim(state, gap).fetch(first, errand));
            }
            return true;
        }
        let priority = first.priority;
        state.wanted_whole = true;
        state.is_guess = priority == Priority::Speculative && state.handles == 0;
        if state.pumping {
            self.confirmed.notify_one();
            return false;
        }
        state.failure = None;
        let mut first = Some(first);
        while let Some(range) = self.next_ahead(state)
            && let Some(permit) = first.take().or_else(|| self.reader.transfers.try_admit(priority, PIECE))
        {
            tokio::spawn(self.claim(state, range).fetch(permit, errand));
        }
        self.start_pump(state);
        !state.pumping
    }

    fn claim(self: &Arc<Self>, state: &mut State, range: Range<u64>) -> Claim {
        let failure = Arc::new(OnceLock::new());
        state.pieces.set(range.clone(), Place::Coming(failure.clone()));
        state.fetched += range.end - range.start;
        Claim { object: self.clone(), range, failure, _fetching: self.reader.fetching.clone() }
    }

    pub(super) fn start_pump(self: &Arc<Self>, state: &mut State) {
        if !state.pumping && self.next_ahead(state).is_some() {
            (state.pumping, state.failure) = (true, None);
            let (pump, fetching) = (self.clone().pump(), self.reader.fetching.clone());
            tokio::spawn(async move {
                pump.await;
                drop(fetching);
            });
        }
    }

    /// The next range to fetch before it is asked for.
    fn next_ahead(&self, state: &mut State) -> Option<Range<u64>> {
        let (size, served) = (self.meta.size, state.guide.streams.served());
        if self.file.is_gone() {
            return None;
        }
        while let Some(part) = state.parts.front() {
            if let Some(gap) = state.pieces.first_gap(part) {
                let length = request_length(state.fetched.saturating_sub(served));
                return Some(request(gap, length));
            }
            state.parts.pop_front();
        }
        let mut nearest: Option<(u64, Range<u64>)> = None;
        let furthest = if state.caching == Caching::Whole { u64::MAX } else { self.reach(state) };
        for soon in state.soon.iter().filter(|_| state.handles > 0) {
            let Some(gap) = state.pieces.first_gap(soon) else { continue };
            let distance = gap.start - soon.start;
            let length = request_length(distance);
            // A window moves on a little at each read. Waiting for a full request's worth saves many short ones.
            let worthwhile = gap.end - gap.start >= length || gap.end < soon.end || gap.end == size || distance == 0;
            if worthwhile && distance <= furthest && nearest.as_ref().is_none_or(|(least, _)| distance < *least) {
                nearest = Some((distance, request(gap, length)));
            }
        }
        if let Some((_, range)) = nearest {
            return Some(range);
        }
        let earned = state.fetched < state.guide.fill_allowance(state.handles > 0)
            && state.fetched < served.saturating_add(self.reader.ahead_limit)
            && self.reader.cache.can_hold(self.id, size);
        if state.caching != Caching::Whole || !(state.wanted_whole || earned) {
            return None;
        }
        let gap = state.pieces.first_gap(&(state.fill_from..size)).or_else(|| state.pieces.first_gap(&(0..size)))?;
        // A request cannot be taken back, so a guess begins with short ones, in case the link turns out to be full.
        let length = if state.is_guess { request_length(state.fetched) } else { LONGEST_REQUEST };
        Some(request(gap, length))
    }

    fn must_wait_for_disk(&self, state: &State, range: &Range<u64>) -> bool {
        state.caching == Caching::Whole && self.reader.is_disk_behind(self.id) && !self.is_near(state, range)
    }

    /// Returns None if it is time to look at what is wanted again.
    async fn admit_ahead(&self) -> Option<Permit> {
        let priority = {
            let state = &mut *self.state.lock();
            let priority = match state {
                State { is_guess: true, .. } => Priority::Speculative,
                State { handles: 0, .. } => Priority::Planned,
                _ => Priority::Ahead,
            };
            state.is_pump_humble = priority != Priority::Ahead;
            priority
        };
        // On a full link, or at a store's limit, those wait for long. A reader that comes must not wait with them.
        tokio::select! {
            biased;
            permit = self.reader.transfers.admit(priority, PIECE) => Some(permit),
            () = self.confirmed.notified() => None,
            () = tokio::time::sleep(GUESS_PATIENCE), if priority == Priority::Speculative => {
                let state = &mut *self.state.lock();
                state.wanted_whole &= !std::mem::take(&mut state.is_guess);
                None
            }
        }
    }

    fn next_step(self: &Arc<Self>) -> Step {
        let state = &mut *self.state.lock();
        let Some(range) = self.next_ahead(state).filter(|_| state.failure.is_none()) else {
            state.pumping = false;
            return Step::End;
        };
        if !state.parts.is_empty() {
            let is_awaited = state.handles > 0 || state.guide.is_announced();
            return Step::Fetch(self.claim(state, range), Errand { is_awaited, has_room: false });
        }
        if self.must_wait_for_disk(state, &range) {
            return Step::Wait;
        }
        let is_in_memory = state.caching != Caching::Whole || self.is_near(state, &range);
        let claim = self.claim(state, range);
        if is_in_memory {
            Step::Fetch(claim, Errand { is_awaited: false, has_room: false })
        } else {
            Step::Reserve(claim)
        }
    }

    async fn pump(self: Arc<Self>) {
        loop {
            let Some(permit) = self.admit_ahead().await else { continue };
            match self.next_step() {
                Step::End => return self.changed.notify_waiters(),
                Step::Wait => {
                    drop(permit);
                    tokio::time::sleep(DISK_POLL).await;
                }
                Step::Fetch(claim, errand) => {
                    tokio::spawn(claim.fetch(permit, errand));
                }
                Step::Reserve(claim) => {
                    if self.reserve_ahead(claim.range.end - claim.range.start).await {
                        tokio::spawn(claim.fetch(permit, Errand { is_awaited: false, has_room: true }));
                    } else {
                        self.state.lock().caching = Caching::Off;
                    }
                }
            }
        }
    }

    async fn reserve_ahead(self: &Arc<Self>, bytes: u64) -> bool {
        if self.state.lock().blob.as_ref().is_some_and(|blob| blob.is_fully_reserved()) {
            return true;
        }
        let object = self.clone();
        on_disk_thread(move || object.reserve(bytes, object.reader.room_for(&object.file))).await.unwrap_or(false)
    }
}

enum Step {
    End,
    /// For the disk.
    Wait,
    Fetch(Claim, Errand),
    /// Memory could not hold it until it is read, so the cache must have room first.
    Reserve(Claim),
}

impl Claim {
    async fn fetch(mut self, permit: Permit, errand: Errand) {
        let object = self.object.clone();
        if let Err(error) = self.download(&object, permit, errand).await {
            let is_stale = matches!(error, Error::Stale);
            if is_stale {
                object.reader.namespace.report_gone(&object.file);
            }
            // An open may go on with the next version, and a read that cannot says so itself.
            if object.state.lock().failure.replace(error.clone()).is_none() && !is_stale {
                tracing::warn!("cannot read {:?}: {error}", object.key);
            }
            let _ = self.failure.set(error);
        }
    }

    async fn download(&mut self, object: &Arc<Object>, permit: Permit, errand: Errand) -> Result<()> {
        let mut download = object.reader.transfers.download(permit, &object.key, &object.meta, self.range.clone());
        while !self.range.is_empty() {
            let length = request_memory(object.meta.size).min(self.range.end - self.range.start);
            let bytes = download.take(length).await?;
            object.receive(self.range.start, bytes, errand);
            self.range.start += length;
            if errand.has_room && !self.wait_for_disk().await {
                self.put_off();
                break;
            }
        }
        object.reader.share_later(&object.file, download.take_unshared());
        Ok(())
    }

    fn put_off(&mut self) {
        let rest = std::mem::take(&mut self.range);
        let state = &mut *self.object.state.lock();
        state.pieces.clear(&rest, &Place::Coming(self.failure.clone()));
        state.fetched -= rest.end - rest.start;
        self.object.start_pump(state);
        self.object.changed.notify_waiters();
    }

    /// For a range that memory need not hold. Returns false if its rest is to be given up for now.
    async fn wait_for_disk(&self) -> bool {
        let object = &self.object;
        while !self.range.is_empty() {
            {
                let state = object.state.lock();
                if state.caching != Caching::Whole {
                    return object.is_near(&state, &self.range);
                }
                if !object.must_wait_for_disk(&state, &self.range) {
                    break;
                }
            }
            // A reader needs its place in the lane.
            if object.reader.transfers.is_waiting(Priority::Ahead) {
                return false;
            }
            tokio::time::sleep(DISK_POLL).await;
        }
        true
    }
}
