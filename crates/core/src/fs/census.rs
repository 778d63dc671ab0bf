//! How the data compares with RAM, which decides the kernel's fastest path.
//!
//! Answering no more opens is fastest for small files, but cannot be undone and would slow a later large file sixfold.
//! So it waits for a complete listing that shows nothing but small files, which fit both RAM and the cache.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::Fs;
use crate::namespace::{File, Tally};
use crate::{SMALL_FILE, Settings, Ttl};

/// The listing gets as many pages as files have been read. It is tried at this many, and at each power of 8 after.
const FIRST_TRY: u64 = 64;
/// The kernel's inode, its name and a last partial page.
const RAM_PER_FILE: u64 = 4096;

#[derive(Default)]
pub struct Census {
    files_read: AtomicU64,
    bytes_read: AtomicU64,
    all_small: AtomicBool,
}

/// The training job needs the other half.
fn ram_for_data(settings: &Settings) -> u64 {
    settings.limits.memory / 2
}

impl Census {
    pub fn allows_no_open(&self) -> bool {
        self.all_small.load(Relaxed)
    }

    pub fn exceeds_ram(&self, settings: &Settings) -> bool {
        self.bytes_read.load(Relaxed) > ram_for_data(settings)
    }
}

impl Fs {
    pub(super) fn count_first_read(self: &Arc<Self>, file: &File) {
        self.census.bytes_read.fetch_add(file.size(), Relaxed);
        let files = self.census.files_read.fetch_add(1, Relaxed) + 1;
        let due = files >= FIRST_TRY && files == 8u64.pow(files.ilog(8));
        // Without opens, nothing could be written, and a TTL of 0 could not be kept.
        if due && self.settings.read_only && self.settings.ttl != Ttl::ZERO && !self.census.allows_no_open() {
            tokio::spawn(self.clone().take_census(files));
        }
    }

    async fn take_census(self: Arc<Self>, pages: u64) {
        let room = ram_for_data(&self.settings).min(self.reader.cache.capacity());
        let too_much = |tally: &Tally| tally.largest > SMALL_FILE || tally.bytes + tally.keys * RAM_PER_FILE > room;
        let mut known = Tally::default();
        let mut count = |file: &File| {
            known.add(file.size());
            if too_much(&known) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let all_small = match self.namespace.known_files(&self.namespace.root, true, &mut count) {
            ControlFlow::Break(()) => false,
            ControlFlow::Continue(true) => true,
            ControlFlow::Continue(false) => {
                self.namespace.census(pages, too_much).await.is_ok_and(|all| !too_much(&all))
            }
        };
        self.census.all_small.fetch_or(all_small, Relaxed);
    }
}
