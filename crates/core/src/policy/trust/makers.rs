//! Threads that make one new name after another, as `tar -x` does.
//!
//! The kernel holds a folder while it asks whether a new name is free, so a round trip for each would limit all of the
//! folder's writers together. Such a thread is answered from a recent listing. If another machine has taken the name
//! since, the conditional upload fails and nothing is lost.

use std::collections::HashMap;
use std::time::Duration;

use crate::Time;

/// New names, by all threads together.
const BURST: u32 = 4;
/// From one new name to the next, with the upload between them.
const GAP: Duration = Duration::from_millis(500);
pub const OLDEST_LISTING: Duration = Duration::from_secs(5);

struct Maker {
    began: Time,
    last: Time,
}

#[derive(Default)]
pub struct Makers {
    threads: HashMap<u32, Maker>,
    names: u32,
    last: Time,
}

/// What a listing has to be, for a name that it lacks to be taken for free.
#[derive(Debug, PartialEq)]
pub struct Terms {
    /// When the thread's burst began. So it sees whatever was stored before then.
    pub began: Time,
    pub oldest: Time,
    /// A listing that is older than this should be renewed.
    pub aging: Time,
}

impl Makers {
    /// The thread has found free a name that it is about to make.
    pub fn found_free(&mut self, thread: u32, now: Time) {
        self.threads.retain(|_, maker| now - maker.last <= GAP);
        self.threads.entry(thread).or_insert(Maker { began: now, last: now }).last = now;
        self.names = if now - self.last <= GAP { self.names.saturating_add(1) } else { 1 };
        self.last = now;
    }

    pub fn names_in_a_row(&self, now: Time) -> u32 {
        if now - self.last <= GAP { self.names } else { 0 }
    }

    /// None unless the thread is in a burst. No listing may be older than `ttl`.
    pub fn terms(&self, thread: u32, ttl: Duration, now: Time) -> Option<Terms> {
        let maker = self.threads.get(&thread).filter(|maker| now - maker.last <= GAP && self.names >= BURST)?;
        let age = OLDEST_LISTING.min(ttl).as_micros() as u64;
        let before = |age: u64| Time(now.0.saturating_sub(age)).max(maker.began);
        (age > 0).then(|| Terms { began: maker.began, oldest: before(age), aging: before(age / 2) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_thread_in_a_burst_rests_and_never_on_what_was_listed_before_that() {
        let at = |millis: u64| Time(1_000_000_000 + 1000 * millis);
        let mut makers = Makers::default();
        let oldest = |makers: &Makers, thread, now| Some(makers.terms(thread, Duration::MAX, at(now))?.oldest);
        for now in [0, 100, 200, 300] {
            assert_eq!(oldest(&makers, 1, now), None);
            makers.found_free(1, at(now));
        }
        assert_eq!([oldest(&makers, 1, 400), oldest(&makers, 2, 400)], [Some(at(0)), None]);
        assert_eq!(makers.terms(1, Duration::ZERO, at(400)), None);
        (4..90).for_each(|step| makers.found_free(1, at(100 * step)));
        assert_eq!([oldest(&makers, 1, 9000), oldest(&makers, 1, 9500)], [Some(at(4000)), None]);
    }
}
