//! Counts that are kept while a mount works. Only a call that has to wait takes a lock here.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use crate::{Time, status};

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Counts a request that is about to be sent.
    pub fn counting<T>(&self, request: T) -> T {
        self.add(1);
        request
    }
}

/// Every attempt counts, as it does on the bill.
#[derive(Default)]
pub struct Traffic {
    pub lists: Counter,
    pub heads: Counter,
    pub gets: Counter,
    pub writes: Counter,
    pub retries: Counter,
    pub bytes_in: Counter,
    pub bytes_out: Counter,
    /// The lists and heads that only confirmed what was already known, because its TTL had run out.
    pub renewal_lists: Counter,
    pub renewal_heads: Counter,
}

impl Traffic {
    pub fn status(&self) -> status::Requests {
        status::Requests {
            lists: self.lists.get(),
            heads: self.heads.get(),
            gets: self.gets.get(),
            writes: self.writes.get(),
            retries: self.retries.get(),
            bytes_in: self.bytes_in.get(),
            bytes_out: self.bytes_out.get(),
            renewal_lists: self.renewal_lists.get(),
            renewal_heads: self.renewal_heads.get(),
        }
    }
}

/// The time that calls of one kind have spent waiting.
#[derive(Default)]
pub struct Waits(Mutex<Waited>);

#[derive(Default)]
struct Waited {
    calls: u64,
    waiting: u32,
    updated: Time,
    summed: Duration,
    blocked: Duration,
}

impl Waits {
    fn update(&self) -> parking_lot::MutexGuard<'_, Waited> {
        let mut waited = self.0.lock();
        let (now, waiting) = (Time::now(), waited.waiting);
        let span = now - std::mem::replace(&mut waited.updated, now);
        waited.summed += span * waiting;
        waited.blocked += span * waiting.min(1);
        waited
    }

    /// The wait lasts until the result is dropped.
    pub fn begin(&self) -> Waiting<'_> {
        let mut waited = self.update();
        (waited.calls, waited.waiting) = (waited.calls + 1, waited.waiting + 1);
        Waiting(self)
    }

    pub fn status(&self) -> status::Waits {
        let waited = self.update();
        status::Waits {
            calls: waited.calls,
            seconds: waited.summed.as_secs_f64(),
            blocked_seconds: waited.blocked.as_secs_f64(),
        }
    }
}

pub struct Waiting<'a>(&'a Waits);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.update().waiting -= 1;
    }
}

/// What programs have asked of the daemon.
#[derive(Default)]
pub struct Demand {
    pub reads: Counter,
    pub bytes: Counter,
    pub oversized_reads: Counter,
    pub for_bytes: Waits,
    pub for_names: Waits,
    pub for_writes: Waits,
    pub failures: Counter,
    pub last_failure: Mutex<Option<String>>,
}
