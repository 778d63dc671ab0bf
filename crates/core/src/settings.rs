//! What a mount can be told.

use std::path::PathBuf;
use std::time::Duration;

use regex::Regex;

use crate::{Limits, MIB, Ttl};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheSize {
    /// A share of the disk's free space, which shrinks when others need the room.
    Auto,
    Bytes(u64),
}

/// Which objects are kept on disk. As in gcsfuse, the patterns see `bucket/key`.
#[derive(Clone, Debug, Default)]
pub struct CacheFilter {
    pub bucket: String,
    pub include: Option<Regex>,
    pub exclude: Option<Regex>,
}

impl CacheFilter {
    pub(crate) fn accepts(&self, key: &str) -> bool {
        let matches = |pattern: &Regex| pattern.is_match(&format!("{}/{key}", self.bucket));
        self.include.as_ref().is_none_or(matches) && !self.exclude.as_ref().is_some_and(matches)
    }
}

/// Who owns the files, and with which modes.
#[derive(Clone, Copy, Debug)]
pub struct Ownership {
    pub uid: u32,
    pub gid: u32,
    pub file_mode: u16,
    pub folder_mode: u16,
    /// Other users can get in, so the kernel checks the modes.
    pub is_enforced: bool,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub cache_dirs: Vec<PathBuf>,
    pub cache_size: CacheSize,
    /// What the cache leaves free on each of its disks.
    pub keep_free: u64,
    pub cache_file_for_range_read: bool,
    pub cache_filter: CacheFilter,
    /// Mounts share cached bytes only if this is the same, as well as their identity.
    pub cache_scope: String,
    /// How long a missing name is remembered, if the user has said so and the TTL is no shorter.
    pub absence_ttl: Option<Duration>,
    pub ttl: Ttl,
    /// Only datasets and tight loops rest on the TTL. Every other call sees what any machine has closed.
    pub is_close_to_open: bool,
    pub read_only: bool,
    /// A rename deletes too.
    pub may_delete: bool,
    pub may_overwrite: bool,
    /// Where written bytes wait until the bucket has them.
    pub staging_dir: PathBuf,
    /// Patterns for the files whose close does not wait for the upload.
    pub write_back: Vec<String>,
    /// The size of an upload's first parts, and the unit in which a staged file is filled from the object that it changes.
    pub part_size: u64,
    pub ownership: Ownership,
    /// Links to an absolute path below this stay inside the mount.
    pub mountpoint: Option<PathBuf>,
    pub allow_outside_links: bool,
    /// Fetch other files of a dataset before they are asked for.
    pub prefetch: bool,
    pub prefetch_limit: u64,
    /// Evict by what an epoch still needs, and not only by age.
    pub epoch_eviction: bool,
    pub index_size: u64,
    pub limits: Limits,
    /// How long a request is retried without progress before its reader gets an error.
    pub patience: Duration,
}

impl Settings {
    /// Whether everything is written back.
    pub fn is_bulk(&self) -> bool {
        !self.read_only && self.write_back.iter().any(|pattern| pattern == "*")
    }
}

impl Default for Settings {
    fn default() -> Self {
        let limits = Limits::default();
        Self {
            cache_dirs: Vec::new(),
            cache_size: CacheSize::Auto,
            keep_free: 0,
            cache_file_for_range_read: false,
            cache_filter: CacheFilter::default(),
            cache_scope: String::new(),
            absence_ttl: None,
            is_close_to_open: true,
            ttl: Ttl(Duration::from_secs(60)),
            read_only: false,
            may_delete: true,
            may_overwrite: true,
            staging_dir: std::env::temp_dir(),
            write_back: vec!["events.out.tfevents.*".into()],
            part_size: 8 * MIB,
            ownership: Ownership { uid: 0, gid: 0, file_mode: 0o644, folder_mode: 0o755, is_enforced: false },
            mountpoint: None,
            allow_outside_links: false,
            prefetch: true,
            prefetch_limit: u64::MAX,
            epoch_eviction: true,
            index_size: limits.memory / 8,
            limits,
            patience: Duration::from_secs(150),
        }
    }
}
