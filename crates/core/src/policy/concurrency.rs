//! How many requests to keep in flight, ahead of the readers or as uploads.
//!
//! Once the link or the CPU is full, more requests only make each one slower, the reader's included. So the window
//! grows while requests take about as long as they did at their best, and shrinks when they take twice that.

use std::time::Duration;

use crate::Time;

const GROW_BELOW: f64 = 1.5;
const SHRINK_ABOVE: f64 = 2.0;
/// Some throttling is background noise on any store.
const THROTTLED_SHARE: f64 = 0.1;
const BATCH: usize = 9;
pub(super) const SIZE_CLASSES: usize = 8;
/// The best pace is that of this period and the one before, since a link changes.
const PERIOD: Duration = Duration::from_secs(10);
/// A queue that the window itself keeps up would pass for the link's best. So when the best is about to rise by more
/// than this, the window is narrowed for two rounds, to let the queue drain.
const SUSPICIOUS_RISE: f64 = 1.15;
const DRAIN_ROUNDS: u32 = 2;

pub(super) fn size_class(bytes: u64) -> usize {
    ((bytes >> 15).max(1).ilog2() as usize / 2).min(SIZE_CLASSES - 1)
}

/// Dividing by a typical cloud's time evens out the sizes within a class. Only ratios of paces are used.
pub fn pace(bytes: u64, took: Duration) -> f64 {
    took.as_secs_f64().max(1e-6) / (0.03 + bytes as f64 / 90e6)
}

/// Requests of about one size. Their best pace is the lowest median of a batch, which a latency tail does not move.
#[derive(Default)]
struct SizeClass {
    batch: Vec<f64>,
    best_before: Option<f64>,
    best_now: Option<f64>,
    period_began: Time,
}

impl SizeClass {
    fn best(&self) -> Option<f64> {
        self.best_before.into_iter().chain(self.best_now).reduce(f64::min)
    }

    /// Returns whether the best has risen suspiciously.
    fn add(&mut self, pace: f64, now: Time) -> bool {
        self.batch.push(pace);
        if self.batch.len() < BATCH {
            return false;
        }
        let old_best = self.best();
        if now - self.period_began >= PERIOD {
            self.best_before = self.best_now.take();
            self.period_began = now;
        }
        let median = median(&mut self.batch);
        self.batch.clear();
        self.best_now = Some(self.best_now.map_or(median, |best| best.min(median)));
        old_best.zip(self.best()).is_some_and(|(old, new)| new > SUSPICIOUS_RISE * old)
    }
}

pub struct Concurrency {
    window: f64,
    least: f64,
    widest: f64,
    /// From the bucket, and from the shared cache, which is many times faster.
    classes: [[SizeClass; SIZE_CLASSES]; 2],
    rounds_to_drain: u32,
    slowdowns: Vec<f64>,
    throttled: usize,
    /// The most that were in flight, in this round, when another had to wait.
    fullest: usize,
    found_limit: bool,
}

impl Concurrency {
    pub fn new(first: usize, least: usize, widest: usize) -> Self {
        Self {
            window: first.min(widest) as f64,
            least: least.min(widest) as f64,
            widest: widest as f64,
            classes: Default::default(),
            rounds_to_drain: 0,
            slowdowns: Vec::new(),
            throttled: 0,
            fullest: 0,
            found_limit: false,
        }
    }

    pub fn window(&self) -> usize {
        let window = if self.rounds_to_drain > 0 { self.least.max(self.window / 3.0) } else { self.window };
        window as usize
    }

    /// A request had to wait, for the window or for memory. A window that is never full has no reason to grow.
    pub fn filled(&mut self, in_flight: usize) {
        self.fullest = self.fullest.max(in_flight);
    }

    pub fn throttled(&mut self) {
        self.throttled += 1;
        self.end_round();
    }

    /// Returns its pace ÷ the best of its size.
    pub fn finished(&mut self, bytes: u64, is_shared: bool, pace: f64, now: Time) -> f64 {
        let class = &mut self.classes[usize::from(is_shared)][size_class(bytes)];
        if class.add(pace, now) {
            self.rounds_to_drain = DRAIN_ROUNDS;
        }
        let slowdown = class.best().map_or(1.0, |best| pace / best);
        self.slowdowns.push(slowdown);
        self.end_round();
        slowdown
    }

    fn end_round(&mut self) {
        let requests = self.slowdowns.len() + self.throttled;
        if requests < self.window().max(16) {
            return;
        }
        let factor = if self.throttled as f64 > THROTTLED_SHARE * requests as f64 {
            0.5
        } else if self.rounds_to_drain > 0 {
            self.rounds_to_drain -= 1;
            1.0
        } else {
            match median(&mut self.slowdowns) {
                _ if self.fullest == 0 => 1.0,
                slowdown if slowdown > SHRINK_ABOVE => (SHRINK_ABOVE / slowdown).clamp(0.5, 0.9),
                slowdown if slowdown > GROW_BELOW || self.fullest < self.window() => 1.0,
                _ if self.found_limit => 1.2,
                _ => 2.0,
            }
        };
        self.found_limit |= factor < 1.0;
        if factor < 1.0 && self.fullest > 0 {
            self.window = self.window.min(self.fullest as f64);
        }
        self.window = (self.window * factor).clamp(self.least, self.widest);
        self.slowdowns.clear();
        (self.throttled, self.fullest) = (0, 0);
    }
}

pub(super) fn median(values: &mut [f64]) -> f64 {
    *values.select_nth_unstable_by(values.len() / 2, f64::total_cmp).1
}

#[cfg(test)]
mod tests {
    use super::*;

    const WIDEST: usize = 512;

    /// The window that a link settles on, when `capacity` requests fill it and it throttles those past `allowed`.
    /// There is memory for `room` of them.
    fn settle(capacity: f64, allowed: f64, room: usize) -> f64 {
        let (mut control, mut random) = (Concurrency::new(32, 4, WIDEST), fastrand::Rng::with_seed(1));
        let mut windows = Vec::new();
        let mut now = Time(1 << 40);
        for request in 0..40_000 {
            let in_flight = if request < 20 { 1.0 } else { control.window().min(room) as f64 };
            let tail = if random.f64() < 0.05 { 10.0 } else { 1.0 };
            control.filled(in_flight as usize);
            if random.f64() > allowed / in_flight {
                control.throttled();
            } else {
                let took = 0.03 * (in_flight / capacity).max(1.0);
                now = now + Duration::from_secs_f64(took / in_flight);
                control.finished(110_000, false, took * tail, now);
            }
            windows.push(control.window() as f64);
        }
        windows[20_000..].iter().sum::<f64>() / 20_000.0
    }

    #[test]
    fn the_window_fills_the_link_and_little_more() {
        for (capacity, room) in [(5.0, WIDEST), (5.0, 25), (40.0, WIDEST), (200.0, WIDEST)] {
            let window = settle(capacity, f64::MAX, room);
            assert!((capacity..=2.2 * capacity).contains(&window), "{capacity}: {window}");
        }
    }

    /// The window after 40 s on a link that is never full, whose pace at each request is given with its origin.
    fn window_after(link: impl Fn(u64) -> (bool, f64)) -> usize {
        let mut control = Concurrency::new(32, 4, WIDEST);
        for request in 0..20_000 {
            let (is_shared, pace) = link(request);
            control.filled(control.window());
            control.finished(110_000, is_shared, pace, Time((1 << 40) + 2000 * request));
        }
        control.window()
    }

    #[test]
    fn neither_a_shared_cache_nor_a_fast_moment_holds_the_window_down() {
        assert_eq!(window_after(|request| if request % 90 < 18 { (true, 0.07) } else { (false, 1.0) }), WIDEST);
        assert_eq!(window_after(|request| (false, if request < 20 { 0.07 } else { 1.0 })), WIDEST);
    }

    #[test]
    fn throttling_holds_the_window_down() {
        let window = settle(500.0, 50.0, WIDEST);
        assert!((25.0..=65.0).contains(&window), "{window}");
    }
}
