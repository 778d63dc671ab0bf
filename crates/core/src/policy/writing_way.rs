//! Whether a large file's bytes go to the cache disk directly, or through the page cache.
//!
//! A direct write takes a fraction of the CPU, but its bytes must be read back from the disk. So it is for a fast disk
//! that keeps up. Before a slow one, the page cache takes in as much as RAM allows, and serves it again.

use std::time::Duration;

use crate::{MIB, Time};

/// In bytes a second. Local SSDs are faster, and clouds' boot disks and hard disks are slower.
const FAST_DISK: f64 = 400e6;
const SAMPLE: u64 = 32 * MIB;
/// A disk that was slow, or that refused, is tried again after this long.
const REST: Duration = Duration::from_secs(60);
/// A few slow samples in a row may be a busy moment of the disk or the CPU.
const SLOW_SAMPLES: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Direct,
    Buffered,
}

/// Measures direct writes, over the time in which any is under way.
#[derive(Default)]
pub struct Speedometer {
    under_way: usize,
    counted_until: Time,
    busy: Duration,
    bytes: u64,
    slow_samples: u32,
    rests_until: Time,
}

impl Speedometer {
    pub fn way(&self, has_backlog: bool, now: Time) -> Way {
        if has_backlog || now < self.rests_until { Way::Buffered } else { Way::Direct }
    }

    pub fn began(&mut self, now: Time) {
        if self.under_way == 0 {
            self.counted_until = now;
        }
        self.under_way += 1;
    }

    /// `written` is None if it failed.
    pub fn ended(&mut self, written: Option<u64>, now: Time) {
        self.under_way -= 1;
        self.busy += now - std::mem::replace(&mut self.counted_until, now);
        self.bytes += written.unwrap_or(0);
        if self.bytes >= SAMPLE {
            let bytes = std::mem::take(&mut self.bytes) as f64;
            let is_slow = bytes < FAST_DISK * std::mem::take(&mut self.busy).as_secs_f64();
            self.slow_samples = if is_slow { self.slow_samples + 1 } else { 0 };
        }
        if written.is_none() || self.slow_samples == SLOW_SAMPLES {
            self.slow_samples = 0;
            self.rests_until = now + REST;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fast_disk_is_written_directly_however_long_its_pauses() {
        for (micros_a_write, expected) in [(500, Way::Direct), (8000, Way::Buffered)] {
            let mut meter = Speedometer::default();
            let mut now = Time(1 << 40);
            for _ in 0..256 {
                now = now + Duration::from_millis(100);
                meter.began(now);
                now = now + Duration::from_micros(micros_a_write);
                meter.ended(Some(MIB), now);
            }
            assert_eq!((meter.way(false, now), meter.way(true, now)), (expected, Way::Buffered));
            assert_eq!(meter.way(false, now + REST), Way::Direct);
        }
    }
}
