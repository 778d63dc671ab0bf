//! Emulates a training job on any folder, as DLIO does, and predicts one. It knows nothing of buckets or mounts.
//!
//! ```text
//! report · advice      a page of results · a prediction
//! job                  accelerators and their readers
//! dataset · device     the files · the disk under them
//! workload · results   what to run · what came of it
//! ```

pub mod advice;
mod chart;
pub mod dataset;
mod device;
mod dlio;
pub mod job;
pub mod ranks;
mod reader;
pub mod report;
pub mod results;
pub mod workload;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// How far the current piece of work has come, and a way to stop it. It is watched from another thread.
#[derive(Default)]
pub struct Control {
    pub doing: parking_lot::Mutex<String>,
    pub bytes: AtomicU64,
    pub bytes_done: AtomicU64,
    pub stop: std::sync::Arc<AtomicBool>,
}

impl Control {
    fn begin(&self, doing: String, bytes: u64) {
        *self.doing.lock() = doing;
        self.bytes.store(bytes, Relaxed);
        self.bytes_done.store(0, Relaxed);
    }

    fn advance(&self, bytes: u64) -> anyhow::Result<()> {
        self.bytes_done.fetch_add(bytes, Relaxed);
        anyhow::ensure!(!self.stop.load(Relaxed), "interrupted");
        Ok(())
    }
}

/// Runs `work` with each number below `count`, each on a thread of its own.
fn in_parallel<T: Send>(count: u64, work: impl Fn(u64) -> anyhow::Result<T> + Sync) -> anyhow::Result<Vec<T>> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|number| scope.spawn(move || work(number))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
