//! How many bytes a second the link would carry, if it were asked to.

use std::time::Duration;

use crate::Time;

/// A modest cloud machine's, which holds until the link has shown otherwise.
const FIRST_GUESS: f64 = 500e6;
const PERIOD: Duration = Duration::from_millis(500);
/// Requests that take so many times their best are waiting for the link.
const CROWDED: f64 = 1.5;
const LEAST_REQUESTS: u32 = 8;

pub struct Throughput {
    rate: f64,
    period: Period,
}

#[derive(Default)]
struct Period {
    began: Time,
    bytes: u64,
    requests: u32,
    crowded: u32,
}

impl Default for Throughput {
    fn default() -> Self {
        Self { rate: FIRST_GUESS, period: Period::default() }
    }
}

impl Throughput {
    pub fn time_for(&self, bytes: u64) -> Duration {
        Duration::from_secs_f64(bytes as f64 / self.rate.max(1e3))
    }

    /// `slowdown` is the request's pace ÷ the best of its size.
    pub fn finished(&mut self, bytes: u64, slowdown: f64, now: Time) {
        let period = &mut self.period;
        let length = now - period.began;
        if length >= PERIOD {
            let rate = period.bytes as f64 / length.as_secs_f64();
            // Only a link that was busy to the period's end, and full, has shown its limit.
            let was_busy = length < 2 * PERIOD && period.requests >= LEAST_REQUESTS;
            if rate > self.rate || (was_busy && 2 * period.crowded > period.requests) {
                self.rate = rate;
            }
            *period = Period { began: now, ..Period::default() };
        }
        period.bytes += bytes;
        period.requests += 1;
        period.crowded += u32::from(slowdown > CROWDED);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_link_says_nothing_and_a_busy_one_shows_its_rate() {
        let mut link = Throughput::default();
        let mut now = 0;
        let mut seconds_for_a_gigabyte = |bytes, slowdown| {
            for _ in 0..200 {
                now += 10_000;
                link.finished(bytes, slowdown, Time(now));
            }
            link.time_for(1_000_000_000).as_millis()
        };
        assert_eq!(seconds_for_a_gigabyte(1000, 1.0), 2000);
        assert_eq!(seconds_for_a_gigabyte(40_000_000, 1.0), 250);
        assert_eq!(seconds_for_a_gigabyte(1_000_000, 3.0), 10_000);
    }
}
