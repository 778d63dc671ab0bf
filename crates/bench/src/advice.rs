//! Predicts a job's time and traffic from a few measurements. `docs/advice.md` explains the model.

use serde::Serialize;

/// Bytes that a mount may fetch ahead for each byte read, and the reads that it takes to notice a dataset.
const PREFETCH_BUDGET: f64 = 19.0;
const READS_TO_NOTICE: f64 = 16.0;
/// A large file is read through this many connections at once.
const CONNECTIONS_PER_FILE: f64 = 8.0;
const SMALL_FILE: f64 = 4.0 * 1024.0 * 1024.0;
const SLICES: u32 = 2000;
const WORKER_COUNTS: [u64; 8] = [1, 2, 4, 8, 12, 16, 32, 64];

/// Rates are in files a second.
#[derive(Clone, Copy, Serialize)]
pub struct Situation {
    pub files: f64,
    pub bytes: f64,
    pub epochs: f64,
    /// What the job would read if storage took no time.
    pub job_rate: f64,
    pub listing_seconds: f64,
    pub first_byte_seconds: f64,
    pub connection_bytes_per_second: f64,
    /// With as many connections as help.
    pub link_rate: f64,
    pub disk_write_rate: f64,
    /// From RAM if the working set fits there, and otherwise from the disk.
    pub local_read_rate: f64,
    /// What the cache may take.
    pub cache_bytes: f64,
}

#[derive(Clone, Copy, Serialize)]
pub struct Prediction {
    /// Before the job can start.
    pub copy_seconds: f64,
    pub first_epoch_seconds: f64,
    pub later_epoch_seconds: f64,
    pub total_seconds: f64,
    /// How many times over the working set leaves the bucket.
    pub downloads: f64,
}

impl Situation {
    fn prediction(&self, copy_seconds: f64, first: f64, later: f64, later_downloads: f64) -> Prediction {
        let (total_seconds, downloads) =
            (copy_seconds + first + (self.epochs - 1.0) * later, 1.0 + (self.epochs - 1.0) * later_downloads);
        Prediction { copy_seconds, first_epoch_seconds: first, later_epoch_seconds: later, total_seconds, downloads }
    }

    /// How long a reader waits for a file that is not cached.
    fn miss_seconds(&self) -> f64 {
        let size = self.bytes / self.files;
        let connections = (size / SMALL_FILE).clamp(1.0, CONNECTIONS_PER_FILE);
        self.first_byte_seconds + size / (connections * self.connection_bytes_per_second)
    }

    fn local_rate(&self) -> f64 {
        self.job_rate.min(self.local_read_rate)
    }

    /// Follows an epoch in thin slices. `cached` files are there at its start, and fetching ahead can keep up to `room`
    /// unread ones. For `blind` seconds after a dataset is noticed, nothing is known of its other files.
    fn epoch(&self, workers: u64, mut cached: f64, room: f64, mut blind: Option<f64>) -> f64 {
        let (slice, fetch_rate) = (self.files / f64::from(SLICES), self.link_rate.min(self.disk_write_rate));
        let (mut seconds, mut fetched) = (0.0, 0.0);
        for read in (0..SLICES).map(|done| f64::from(done) * slice) {
            let misses = (1.0 - cached / (self.files - read)).max(0.0);
            // A file that no listing has shown takes a request for its name first.
            let wait = self.miss_seconds() + blind.map_or(0.0, |_| self.first_byte_seconds);
            let took = slice * (1.0 / self.local_rate()).max(misses * wait / workers as f64).max(misses / fetch_rate);
            seconds += took;
            cached -= slice * (1.0 - misses);
            blind =
                blind.map(|left| if read < READS_TO_NOTICE { left } else { left - took }).filter(|left| *left > 0.0);
            let wanted = (self.files - read - slice).min(room) - cached;
            let ahead =
                (fetch_rate * took - slice * misses).min(wanted).min((PREFETCH_BUDGET + 1.0) * read - fetched).max(0.0);
            if blind.is_none() {
                (cached, fetched) = (cached + ahead, fetched + ahead);
            }
        }
        seconds
    }

    pub fn mounted(&self, workers: u64) -> Prediction {
        let share = (self.cache_bytes / self.bytes).min(1.0);
        let room = share * self.files;
        let first = self.epoch(workers, 0.0, room, Some(self.listing_seconds));
        self.prediction(0.0, first, self.epoch(workers, room, room, None), 1.0 - share)
    }

    /// A mount that neither caches nor fetches ahead.
    pub fn uncached(&self, workers: u64) -> Prediction {
        let epoch = self.files / self.local_rate().min(self.link_rate).min(workers as f64 / self.miss_seconds());
        self.prediction(self.listing_seconds, epoch, epoch, 1.0)
    }

    pub fn staged(&self) -> Prediction {
        let (copying, epoch) = (self.files / self.link_rate.min(self.disk_write_rate), self.files / self.local_rate());
        self.prediction(copying.max(self.listing_seconds), epoch, epoch, 0.0)
    }

    /// At its best: filled at the link's speed, and then never waited for.
    pub fn lustre(&self) -> Prediction {
        self.prediction(self.files / self.link_rate, self.files / self.job_rate, self.files / self.job_rate, 0.0)
    }

    /// The fewest that come within 2% of the best time.
    pub fn enough_workers(&self) -> u64 {
        let total = |workers| self.mounted(workers).total_seconds;
        let most = WORKER_COUNTS[WORKER_COUNTS.len() - 1];
        WORKER_COUNTS.into_iter().find(|workers| total(*workers) <= 1.02 * total(most)).unwrap_or(most)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IMAGES: Situation = Situation {
        files: 100_000.0,
        bytes: 1.1e10,
        epochs: 3.0,
        job_rate: 400.0,
        listing_seconds: 1.0,
        first_byte_seconds: 0.03,
        connection_bytes_per_second: 9e7,
        link_rate: 4000.0,
        disk_write_rate: 1e4,
        local_read_rate: 1e4,
        cache_bytes: 1e12,
    };

    #[track_caller]
    fn assert_near(predicted: f64, expected: f64) {
        assert!((predicted / expected - 1.0).abs() < 0.03, "{predicted}");
    }

    #[test]
    fn whichever_is_slowest_sets_the_time() {
        assert_near(IMAGES.mounted(16).first_epoch_seconds, 250.0);
        assert_near(IMAGES.staged().total_seconds, 25.0 + 750.0);
        assert_near(IMAGES.uncached(8).later_epoch_seconds, 100_000.0 * 0.0312 / 8.0);
        let starved = Situation { link_rate: 100.0, cache_bytes: 5.5e9, ..IMAGES }.mounted(16);
        assert_near(starved.first_epoch_seconds, 1000.0);
        assert_near(starved.later_epoch_seconds, 500.0);
        assert_near(starved.downloads, 2.0);
    }
}
