//! Admission: every request holds a permit, which stands for one connection and the memory that it may fill.
//!
//! Demand has a lane of its own, so it never queues behind speculation. So have uploads. The other three priorities
//! share a lane, and a guess also waits unless the link has room to spare. All but demand's lane adapt to the link.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::limits::Width;
use crate::policy::concurrency::{Concurrency, pace};
use crate::policy::spare::{Load, Spare};
use crate::policy::throughput::Throughput;
use crate::{KIB, Limits, Time};

/// The windows that the lanes begin with, and the least that they shrink to. A checkpoint may be over within a few
/// round trips, so uploads begin wide.
const AHEAD_WINDOW: [usize; 2] = [32, 4];
const UPLOAD_WINDOW: [usize; 2] = [128, 64];
/// What a connection holds besides the caller's buffer.
const CONNECTION_MEMORY: u64 = 128 * KIB;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Priority {
    /// A program is waiting for it.
    Demand,
    /// More of a file that is being read.
    Ahead,
    /// A file that nobody has opened, and that is known to be wanted.
    Planned,
    /// A file that may never be read.
    Speculative,
    /// Any request that changes the bucket.
    Upload,
}

impl Priority {
    const ALL: [Self; 5] = [Self::Demand, Self::Ahead, Self::Planned, Self::Speculative, Self::Upload];

    fn lane(self) -> usize {
        match self {
            Self::Demand => 0,
            Self::Ahead | Self::Planned | Self::Speculative => 1,
            Self::Upload => 2,
        }
    }
}

pub struct Permit {
    gate: Arc<Gate>,
    pub priority: Priority,
    memory: u64,
}

struct Lane {
    width: Width,
    concurrency: Option<Concurrency>,
    requests: usize,
    memory: u64,
}

impl Lane {
    fn new(width: Width, window: Option<[usize; 2]>) -> Self {
        let concurrency = window.map(|[first, least]| Concurrency::new(first, least, width.requests));
        Self { width, concurrency, requests: 0, memory: 0 }
    }

    /// `taken` is the memory that counts against its limit.
    fn enter(&mut self, memory: u64, taken: u64) -> bool {
        let window = self.concurrency.as_ref().map_or(self.width.requests, Concurrency::window);
        let fits = self.requests == 0 || (self.requests < window && taken + memory <= self.width.memory);
        if fits {
            self.requests += 1;
            self.memory += memory;
        } else if let Some(concurrency) = &mut self.concurrency {
            concurrency.filled(self.requests);
        }
        fits
    }
}

struct State {
    lanes: [Lane; 3],
    queues: [VecDeque<(u64, oneshot::Sender<Permit>)>; 5],
    spare: Spare,
    guesses: usize,
    throughput: Throughput,
}

impl State {
    fn memory(&self) -> u64 {
        self.lanes.iter().map(|lane| lane.memory).sum()
    }

    fn load(&self) -> Load {
        Load { all: self.lanes[0].requests + self.lanes[1].requests, guesses: self.guesses }
    }

    /// Demand has no window of its own, and tells of the link that it shares with fetching ahead.
    fn concurrency(&mut self, priority: Priority) -> &mut Concurrency {
        let lane = priority.lane().max(Priority::Ahead.lane());
        self.lanes[lane].concurrency.as_mut().expect("these lanes adapt")
    }

    fn note_move(&mut self, priority: Priority) {
        if !matches!(priority, Priority::Speculative | Priority::Upload) {
            self.spare.moved(self.load(), Time::now());
        }
    }

    /// Takes a place in the lane if it has one.
    fn enter(&mut self, priority: Priority, memory: u64) -> bool {
        let is_guess = priority == Priority::Speculative;
        if is_guess && !self.spare.admits(self.load()) {
            return false;
        }
        let is_ahead = priority.lane() == Priority::Ahead.lane();
        let taken = if is_ahead { self.memory() } else { self.lanes[priority.lane()].memory };
        let fits = self.lanes[priority.lane()].enter(memory, taken);
        if fits {
            self.guesses += usize::from(is_guess);
            self.note_move(priority);
        }
        fits
    }

    fn is_behind_others(&self, priority: Priority) -> bool {
        let before = Priority::ALL[..=priority as usize].iter().filter(|other| other.lane() == priority.lane());
        before.into_iter().any(|other| !self.queues[*other as usize].is_empty())
    }
}

pub struct Gate(Mutex<State>);

impl Gate {
    pub fn new(limits: &Limits) -> Arc<Self> {
        let lanes = [
            Lane::new(limits.demand(), None),
            Lane::new(limits.ahead(), Some(AHEAD_WINDOW)),
            Lane::new(limits.uploads(), Some(UPLOAD_WINDOW)),
        ];
        let state = State {
            lanes,
            queues: Default::default(),
            spare: Spare::default(),
            guesses: 0,
            throughput: Throughput::default(),
        };
        Arc::new(Self(Mutex::new(state)))
    }

    pub fn time_for(&self, bytes: u64) -> Duration {
        self.0.lock().throughput.time_for(bytes)
    }

    pub fn is_waiting(&self, priority: Priority) -> bool {
        !self.0.lock().queues[priority as usize].is_empty()
    }

    /// The permits that are held, other than those of uploads.
    pub fn reads(&self) -> usize {
        self.0.lock().load().all
    }

    /// What all permits stand for.
    pub fn memory(&self) -> u64 {
        self.0.lock().memory()
    }

    pub fn try_admit(self: &Arc<Self>, priority: Priority, memory: u64) -> Option<Permit> {
        let (state, memory) = (&mut *self.0.lock(), memory + CONNECTION_MEMORY);
        let admitted = !state.is_behind_others(priority) && state.enter(priority, memory);
        admitted.then(|| Permit { gate: self.clone(), priority, memory })
    }

    pub async fn admit(self: &Arc<Self>, priority: Priority, memory: u64) -> Permit {
        loop {
            if let Some(permit) = self.try_admit(priority, memory) {
                return permit;
            }
            let (sender, receiver) = oneshot::channel();
            self.0.lock().queues[priority as usize].push_back((memory + CONNECTION_MEMORY, sender));
            self.dispatch();
            if let Ok(permit) = receiver.await {
                return permit;
            }
        }
    }

    pub fn throttled(&self, priority: Priority) {
        let mut state = self.0.lock();
        state.concurrency(priority).throttled();
        state.spare.throttled();
    }

    pub fn file_was_read(&self, was_guessed: bool) {
        self.0.lock().spare.file_was_read(was_guessed, Time::now());
    }

    fn dispatch(self: &Arc<Self>) {
        let mut admitted = Vec::new();
        let mut state = self.0.lock();
        for priority in Priority::ALL {
            let outranked = match priority {
                Priority::Planned => state.is_behind_others(Priority::Ahead),
                Priority::Speculative => state.is_behind_others(Priority::Planned),
                _ => false,
            };
            while let Some((memory, _)) = state.queues[priority as usize].front().filter(|_| !outranked) {
                let memory = *memory;
                if !state.enter(priority, memory) {
                    break;
                }
                let waiter = state.queues[priority as usize].pop_front();
                admitted.extend(waiter.map(|(_, sender)| (sender, Permit { gate: self.clone(), priority, memory })));
            }
        }
        // A permit whose waiter has left is dropped here, which takes the lock again.
        drop(state);
        admitted.into_iter().for_each(|(sender, permit)| drop(sender.send(permit)));
    }
}

/// A download that has arrived whole.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub bytes: u64,
    /// It came from the shared cache.
    pub is_shared: bool,
    pub took: Duration,
}

impl Permit {
    pub(super) fn report_upload(&self, bytes: u64, took: Duration) {
        self.gate.0.lock().concurrency(self.priority).finished(bytes, false, pace(bytes, took), Time::now());
    }

    /// `held` also counts the time that its taker then spent on it, which is how a slow disk shows.
    pub(super) fn report(&self, Arrival { bytes, is_shared, took }: Arrival, held: Duration) {
        let state = &mut *self.gate.0.lock();
        let queueing = state.concurrency(self.priority).finished(bytes, is_shared, pace(bytes, took), Time::now());
        state.throughput.finished(bytes, queueing, Time::now());
        state.spare.finished(bytes, is_shared, pace(bytes, held), queueing, state.load(), Time::now());
        if self.priority == Priority::Demand {
            state.spare.count_read(false);
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        {
            let state = &mut *self.gate.0.lock();
            state.guesses -= usize::from(self.priority == Priority::Speculative);
            let lane = &mut state.lanes[self.priority.lane()];
            lane.requests -= 1;
            lane.memory -= self.memory;
            state.note_move(self.priority);
        }
        self.gate.dispatch();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use crate::MIB;

    #[test]
    fn demand_passes_a_full_lane_and_readahead_outranks_other_files() {
        let gate = Gate::new(&Limits { transfer_memory: 128 * MIB, ..Limits::new(1 << 30, 4096) });
        let mut held: Vec<_> = std::iter::from_fn(|| gate.try_admit(Priority::Planned, 10 * MIB)).collect();
        assert_eq!(held.len(), 9, "the lane's memory is the limit");
        assert!(gate.try_admit(Priority::Demand, 10 * MIB).is_some());

        let mut planned = gate.admit(Priority::Planned, 10 * MIB).boxed();
        let mut ahead = gate.admit(Priority::Ahead, 10 * MIB).boxed();
        assert!((&mut planned).now_or_never().is_none() && (&mut ahead).now_or_never().is_none());
        held.pop();
        assert!((&mut planned).now_or_never().is_none());
        assert!(ahead.now_or_never().is_some());
        assert!(planned.now_or_never().is_some());
    }
}
