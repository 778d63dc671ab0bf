//! A mount's state at one moment. Counts run from the mount's start. `feedfs status --json` shows these fields, so they
//! may be added to but never renamed.

use serde::{Deserialize, Serialize};

use crate::prices::Prices;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Status {
    /// The reads that reached the daemon. Those that the kernel serves by itself are not seen.
    pub reads: u64,
    pub read_bytes: u64,
    /// Those of the reads whose file the cache cannot hold.
    pub oversized_reads: u64,
    pub waits_for_bytes: Waits,
    pub waits_for_names: Waits,
    pub waits_for_writes: Waits,
    pub prefetch: Prefetch,
    /// Names or bytes are being fetched, or will be without another read.
    pub is_fetching: bool,
    pub cached_files: u64,
    pub cached_bytes: u64,
    pub cache_capacity_bytes: u64,
    pub index_bytes: u64,
    /// Blocks of up to 1,024 inodes that the kernel knows, and inodes that are open or being written.
    pub inode_blocks: u64,
    pub open_inodes: u64,
    pub pending_uploads: u64,
    pub pending_upload_bytes: u64,
    /// In bulk mode, deletions and new folders that the bucket has yet to take, and those that no sync has reported failed.
    pub pending_names: u64,
    pub failed_names: u64,
    /// How many new files and folders have just been made in a row, each waiting for the bucket.
    pub waited_names_in_a_row: u64,
    /// Those of the pending uploads whose latest attempt failed.
    pub failing_uploads: u64,
    /// Kept files that a program may take for stored.
    pub abandoned_uploads: u64,
    pub kept_files: u64,
    pub kept_bytes: u64,
    /// Kept files that had to give way to later writes.
    pub dropped_files: u64,
    /// Closes by processes in another PID namespace, each of which published its file.
    pub unseen_closes: u64,
    /// Why an exclusive `flock` may not have held against other machines, if it may not.
    pub lock_problem: Option<String>,
    /// Calls that ended in an error through no fault of their program, and the cause of the latest.
    pub failed_calls: u64,
    pub last_failed_call: Option<String>,
    /// Set while the store's latest answer to some kind of request is a failure.
    pub store_failure: Option<String>,
    pub hidden_keys: u64,
    pub kernel: KernelPaths,
    pub requests: Requests,
    pub shared_cache: Option<SharedCache>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Waits {
    pub calls: u64,
    /// Added up over all calls.
    pub seconds: f64,
    /// The time during which at least one call was waiting.
    pub blocked_seconds: f64,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Prefetch {
    pub datasets: Vec<Dataset>,
    /// Announced orders that are being followed.
    pub orders: u64,
    /// Fetched ahead and not read since. What is left when a job ends was wasted.
    pub unread_bytes: u64,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Dataset {
    pub path: String,
    pub files: u64,
    pub bytes: u64,
    /// None when the reads are a sample of the dataset, in which epochs cannot be told apart.
    pub epoch: Option<u64>,
    /// In this epoch.
    pub files_read: Option<u64>,
    pub prefetched_bytes: u64,
    pub unread_bytes: u64,
    /// Set once its reading order has been worked out: the part of each epoch that this machine reads.
    #[serde(default)]
    pub known_share: Option<f64>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct KernelPaths {
    /// The one that most warm reads take.
    pub path: String,
    pub reason: String,
    pub page_cache_opens: u64,
    pub direct_opens: u64,
    pub passthrough_opens: u64,
}

impl KernelPaths {
    pub fn opens(&self) -> u64 {
        self.page_cache_opens + self.direct_opens + self.passthrough_opens
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Requests {
    pub lists: u64,
    pub heads: u64,
    pub gets: u64,
    pub writes: u64,
    pub retries: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
    /// Those of the lists and heads that renewed a TTL.
    pub renewal_lists: u64,
    pub renewal_heads: u64,
}

impl Requests {
    pub fn total(&self) -> u64 {
        self.lists + self.heads + self.gets + self.writes
    }

    pub fn cost(&self, prices: &Prices) -> f64 {
        prices.of_requests(self.heads + self.gets, self.lists + self.writes)
    }

    pub fn renewal_cost(&self, prices: &Prices) -> f64 {
        prices.of_requests(self.renewal_heads, self.renewal_lists)
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct SharedCache {
    pub hits: u64,
    pub misses: u64,
    pub failures: u64,
    pub stored: u64,
}
