//! How many speculative requests to keep in flight.
//!
//! Once the link or the CPU is full, more requests only make each one slower, the reader's included. So the window
//! grows while requests take about as long as they did at their best, and shrinks when they take twice that.

use std::time::Duration;

const FIRST: f64 = 32.0;
const LEAST: f64 = 4.0;
pub const WIDEST: usize = 512;
const GROW_BELOW: f64 = 1.5;
const SHRINK_ABOVE: f64 = 2.0;
/// Some throttling is background noise on any store.
const THROTTLED_SHARE: f64 = 0.1;
const BATCH: usize = 9;

/// Requests of about one size. Their best pace is the lowest median of a batch, which a latency tail does not move.
#[derive(Default)]
struct SizeClass {
    batch: Vec<f64>,
    best: Option<f64>,
}

pub struct Concurrency {
    window: f64,
    classes: [SizeClass; 8],
    slowdowns: Vec<f64>,
    throttled: usize,
    /// The most that were in flight, in this round, when another had to wait.
    fullest: usize,
    found_limit: bool,
}

impl Default for Concurrency {
    fn default() -> Self {
        let classes = Default::default();
        Self { window: FIRST, classes, slowdowns: Vec::new(), throttled: 0, fullest: 0, found_limit: false }
    }
}

impl Concurrency {
    pub fn window(&self) -> usize {
        self.window as usize
    }

    /// A request had to wait, for the window or for memory. A window that is never full has no reason to grow.
    pub fn filled(&mut self, in_flight: usize) {
        self.fullest = self.fullest.max(in_flight);
    }

    pub fn throttled(&mut self) {
        self.throttled += 1;
        self.end_round();
    }

    pub fn finished(&mut self, bytes: u64, took: Duration) {
        // Dividing by a typical cloud's time evens out the sizes within a class. Only ratios of paces are used.
        let pace = took.as_secs_f64().max(1e-6) / (0.03 + bytes as f64 / 90e6);
        let class = &mut self.classes[((bytes >> 15).max(1).ilog2() as usize / 2).min(7)];
        class.batch.push(pace);
        if class.batch.len() == BATCH {
            let median = median(&mut class.batch);
            // At the smallest window the delay is not ours, so the link itself must have become slower.
            let drift = if self.window <= LEAST { 1.1 } else { 1.0 };
            class.best = Some(class.best.map_or(median, |best| median.min(best * drift)));
            class.batch.clear();
        }
        self.slowdowns.push(class.best.map_or(1.0, |best| pace / best));
        self.end_round();
    }

    fn end_round(&mut self) {
        let requests = self.slowdowns.len() + self.throttled;
        if requests < self.window().max(16) {
            return;
        }
        let factor = if self.throttled as f64 > THROTTLED_SHARE * requests as f64 {
            0.5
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
        self.window = (self.window * factor).clamp(LEAST, WIDEST as f64);
        self.slowdowns.clear();
        (self.throttled, self.fullest) = (0, 0);
    }
}

fn median(values: &mut [f64]) -> f64 {
    *values.select_nth_unstable_by(values.len() / 2, f64::total_cmp).1
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The window that a link settles on, when `capacity` requests fill it and it throttles those past `allowed`.
    /// There is memory for `room` of them.
    fn settle(capacity: f64, allowed: f64, room: usize) -> f64 {
        let (mut control, mut random) = (Concurrency::default(), fastrand::Rng::with_seed(1));
        let mut windows = Vec::new();
        for request in 0..40_000 {
            let in_flight = if request < 20 { 1.0 } else { control.window().min(room) as f64 };
            let tail = if random.f64() < 0.05 { 10.0 } else { 1.0 };
            control.filled(in_flight as usize);
            if random.f64() > allowed / in_flight {
                control.throttled();
            } else {
                control.finished(110_000, Duration::from_secs_f64(0.03 * tail * (in_flight / capacity).max(1.0)));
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

    #[test]
    fn throttling_holds_the_window_down() {
        let window = settle(500.0, 50.0, WIDEST);
        assert!((25.0..=65.0).contains(&window), "{window}");
    }
}
