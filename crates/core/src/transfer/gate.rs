//! Admission: every request holds a permit, which stands for one connection and the memory that it may fill.
//!
//! Demand has a lane of its own, so it never queues behind speculation. So have uploads. The other two priorities share
//! a lane whose width adapts to the link.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::machine::within_descriptors;
use crate::policy::concurrency::{Concurrency, WIDEST};
use crate::{KIB, MIB};

const DEMAND_REQUESTS: usize = 256;
const UPLOAD_REQUESTS: usize = 128;
const LANE_MEMORY: u64 = 96 * MIB;
/// What a connection holds besides the caller's buffer.
const CONNECTION_MEMORY: u64 = 128 * KIB;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Priority {
    /// A program is waiting for it.
    Demand,
    /// More of a file that is being read.
    Ahead,
    /// A file that nobody has opened.
    Speculative,
    /// Any request that changes the bucket.
    Upload,
}

impl Priority {
    const ALL: [Self; 4] = [Self::Demand, Self::Ahead, Self::Speculative, Self::Upload];

    fn lane(self) -> usize {
        match self {
            Self::Demand => 0,
            Self::Ahead | Self::Speculative => 1,
            Self::Upload => 2,
        }
    }
}

pub struct Permit {
    gate: Arc<Gate>,
    priority: Priority,
    memory: u64,
}

#[derive(Default)]
struct Lane {
    requests: usize,
    memory: u64,
}

#[derive(Default)]
struct State {
    lanes: [Lane; 3],
    queues: [VecDeque<(u64, oneshot::Sender<Permit>)>; 4],
    concurrency: Concurrency,
}

impl State {
    /// Takes a place in the lane if it has one.
    fn enter(&mut self, priority: Priority, memory: u64) -> bool {
        let lane = &mut self.lanes[priority.lane()];
        let width = within_descriptors([DEMAND_REQUESTS, WIDEST, UPLOAD_REQUESTS][priority.lane()]);
        let adapts = priority.lane() == Priority::Ahead.lane();
        let width = if adapts { width.min(self.concurrency.window()) } else { width };
        let fits = lane.requests == 0 || (lane.requests < width && lane.memory + memory <= LANE_MEMORY);
        if fits {
            lane.requests += 1;
            lane.memory += memory;
        } else if adapts {
            self.concurrency.filled(lane.requests);
        }
        fits
    }

    fn is_behind_others(&self, priority: Priority) -> bool {
        let before = Priority::ALL[..=priority as usize].iter().filter(|other| other.lane() == priority.lane());
        before.into_iter().any(|other| !self.queues[*other as usize].is_empty())
    }
}

#[derive(Default)]
pub struct Gate(Mutex<State>);

impl Gate {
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

    pub fn adapt(&self, change: impl FnOnce(&mut Concurrency)) {
        change(&mut self.0.lock().concurrency);
    }

    fn dispatch(self: &Arc<Self>) {
        let mut admitted = Vec::new();
        let mut state = self.0.lock();
        for priority in Priority::ALL {
            let outranked = priority == Priority::Speculative && state.is_behind_others(Priority::Ahead);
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

impl Drop for Permit {
    fn drop(&mut self) {
        {
            let lane = &mut self.gate.0.lock().lanes[self.priority.lane()];
            lane.requests -= 1;
            lane.memory -= self.memory;
        }
        self.gate.dispatch();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn demand_passes_a_full_lane_and_readahead_outranks_speculation() {
        let gate = Arc::new(Gate::default());
        let mut held: Vec<_> = std::iter::from_fn(|| gate.try_admit(Priority::Speculative, 10 * MIB)).collect();
        assert_eq!(held.len(), 9, "the lane's memory is the limit");
        assert!(gate.try_admit(Priority::Demand, 10 * MIB).is_some());

        let mut speculative = gate.admit(Priority::Speculative, 10 * MIB).boxed();
        let mut ahead = gate.admit(Priority::Ahead, 10 * MIB).boxed();
        assert!((&mut speculative).now_or_never().is_none() && (&mut ahead).now_or_never().is_none());
        held.pop();
        assert!((&mut speculative).now_or_never().is_none());
        assert!(ahead.now_or_never().is_some());
        assert!(speculative.now_or_never().is_some());
    }
}
