//! The scheduler of one cache disk. No reader waits for it: a write that it has no time for is left out.

use std::collections::VecDeque;
use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::policy::writing_way::{Speedometer, Way};
use crate::threads::is_single_threaded;
use crate::{KIB, Limits, MIB, Time};

/// Making or closing a file takes about as long as writing this much.
const JOB_COST: u64 = 64 * KIB;
/// Another thread is called when each of those at work has this much before it.
const BACKLOG_PER_THREAD: u64 = 4 * MIB;
/// They wait for the disk, so a small machine has more of them than cores.
const THREADS: [usize; 2] = [4, 32];
/// A thread with nothing to do looks once more after this long, which costs less than being woken for every file.
const NAP: Duration = Duration::from_millis(1);
const THREAD_LIFE: Duration = Duration::from_secs(5);
const MOST_CLOSINGS: usize = 256;

/// In the order of their turns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Urgency {
    /// An evicted file, whose room has been given away.
    Closing,
    /// Bytes that a program reads.
    Read,
    /// Bytes that are fetched ahead.
    Unread,
}

type Job = Box<dyn FnOnce() + Send>;

/// Counts toward a disk's backlog until it is dropped.
pub struct Load {
    disk: Arc<Disk>,
    cost: u64,
}

impl Drop for Load {
    fn drop(&mut self) {
        self.disk.backlog.fetch_sub(self.cost, Relaxed);
    }
}

#[derive(Default)]
struct Queue {
    jobs: [VecDeque<Job>; 3],
    threads: usize,
    /// Those that have to be woken, and have not been.
    sleepers: usize,
}

pub struct Disk {
    queue: Mutex<Queue>,
    has_work: Condvar,
    backlog: AtomicU64,
    most_backlog: u64,
    most_threads: usize,
    most_closings: usize,
    speedometer: Mutex<Speedometer>,
}

impl Disk {
    pub fn new(most_backlog: u64, limits: &Limits) -> Arc<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Arc::new(Self {
            queue: Mutex::default(),
            has_work: Condvar::new(),
            backlog: AtomicU64::new(0),
            most_backlog,
            most_threads: cores.clamp(THREADS[0], THREADS[1]),
            most_closings: limits.within_descriptors(MOST_CLOSINGS),
            speedometer: Mutex::default(),
        })
    }

    pub fn is_idle(&self) -> bool {
        self.backlog.load(Relaxed) == 0
    }

    /// Fetching that nobody waits for should pause.
    pub fn is_behind(&self) -> bool {
        self.backlog.load(Relaxed) > self.most_backlog / 8
    }

    /// What a reader has been given from memory should not be written.
    pub fn is_swamped(&self) -> bool {
        self.backlog.load(Relaxed) > self.most_backlog
    }

    pub fn way(&self) -> Way {
        self.speedometer.lock().way(self.backlog.load(Relaxed) > self.most_backlog / 4 * 3, Time::now())
    }

    /// Times a write that goes past the page cache.
    pub fn direct<T>(&self, bytes: u64, write: impl FnOnce() -> std::io::Result<T>) -> std::io::Result<T> {
        self.speedometer.lock().began(Time::now());
        let outcome = write();
        self.speedometer.lock().ended(outcome.is_ok().then_some(bytes), Time::now());
        outcome
    }

    pub fn close(self: &Arc<Self>, evicted: File) {
        if self.queue.lock().jobs[Urgency::Closing as usize].len() < self.most_closings {
            let load = self.load(0);
            self.submit(Urgency::Closing, move || drop((evicted, load)));
        }
    }

    pub fn load(self: &Arc<Self>, bytes: u64) -> Load {
        let cost = bytes + JOB_COST;
        self.backlog.fetch_add(cost, Relaxed);
        Load { disk: self.clone(), cost }
    }

    pub fn submit(self: &Arc<Self>, urgency: Urgency, work: impl FnOnce() + Send + 'static) {
        if is_single_threaded() {
            return work();
        }
        let mut queue = self.queue.lock();
        queue.jobs[urgency as usize].push_back(Box::new(work));
        let at_work = (queue.threads - queue.sleepers) as u64;
        if self.backlog.load(Relaxed) < at_work * BACKLOG_PER_THREAD {
            return;
        }
        if self.has_work.notify_one() {
            queue.sleepers -= 1;
        } else if queue.sleepers == 0 && queue.threads < self.most_threads {
            queue.threads += 1;
            drop(queue);
            let disk = self.clone();
            if std::thread::Builder::new().name("cache-disk".into()).spawn(move || disk.serve(THREAD_LIFE)).is_err() {
                self.serve(Duration::ZERO);
            }
        }
    }

    fn serve(&self, life: Duration) {
        while let Some(work) = self.next_job(life) {
            // The panic is logged, and the job's own guards give up what it had claimed.
            let _ = catch_unwind(AssertUnwindSafe(work));
        }
    }

    /// None ends the thread.
    fn next_job(&self, life: Duration) -> Option<Job> {
        let take = |queue: &mut Queue| queue.jobs.iter_mut().find_map(VecDeque::pop_front);
        let mut queue = self.queue.lock();
        loop {
            if let Some(job) = take(&mut queue) {
                return Some(job);
            }
            parking_lot::MutexGuard::unlocked(&mut queue, || std::thread::sleep(NAP));
            if let Some(job) = take(&mut queue) {
                return Some(job);
            }
            queue.sleepers += 1;
            if self.has_work.wait_for(&mut queue, life).timed_out() {
                queue.sleepers -= 1;
                let last = take(&mut queue);
                queue.threads -= usize::from(last.is_none());
                return last;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn what_is_read_is_written_first_and_a_backlog_holds_guesses_back() {
        let disk = Disk::new(4 * MIB, &Limits::default());
        let (go, gate) = mpsc::channel();
        let (done, order) = mpsc::channel();
        disk.submit(Urgency::Closing, move || gate.recv().unwrap());
        for urgency in [Urgency::Unread, Urgency::Read] {
            assert!(!disk.is_behind());
            let done = done.clone();
            let load = disk.load(MIB / 4);
            disk.submit(urgency, move || done.send((urgency, load)).unwrap());
        }
        assert!(disk.is_behind() && !disk.is_swamped());
        go.send(()).unwrap();
        assert_eq!([order.recv().unwrap().0, order.recv().unwrap().0], [Urgency::Read, Urgency::Unread]);
        assert!(disk.is_idle());
    }
}
