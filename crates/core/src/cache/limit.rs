//! How large a cache folder may be right now.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::{CacheSize, MIB, machine};

/// NFS, SMB, CIFS, Lustre, Ceph, GPFS, BeeGFS, 9P and FUSE, by the numbers in statfs(2).
const NETWORK: [i64; 9] =
    [0x6969, 0xfe53_4d42, 0xff53_4d42, 0x0bd0_0bd0, 0x00c3_6400, 0x4750_4653, 0x1983_0326, 0x0102_1997, 0x6573_5546];
/// Left free even when the size asked for would take it, so that the journal can still be written.
const LEFT_FREE: u64 = MIB;

pub struct Limit {
    /// The part of the free and the already cached space that may be taken.
    share: f64,
    most: u64,
    keep_free: u64,
}

impl Limit {
    pub fn new(folder: &Path, size: CacheSize, keep_free: u64) -> io::Result<Self> {
        let kind = rustix::fs::statfs(folder)?.f_type;
        if NETWORK.contains(&kind) {
            tracing::warn!("the cache folder {} is on a network disk; a local one is faster", folder.display());
        }
        let (share, most) = match size {
            CacheSize::Bytes(most) => (1.0, most),
            CacheSize::Auto if machine::is_in_ram(folder) => (0.9, machine::memory() / 4),
            CacheSize::Auto if folder.metadata()?.dev() == Path::new("/").metadata()?.dev() => (0.5, u64::MAX),
            CacheSize::Auto => (0.9, u64::MAX),
        };
        Ok(Self { share, most, keep_free: keep_free.max(LEFT_FREE) })
    }

    pub fn measure(&self, folder: &Path, cached: u64) -> io::Result<u64> {
        let disk = rustix::fs::statvfs(folder)?;
        let available = (disk.f_bavail * disk.f_frsize + cached).saturating_sub(self.keep_free);
        Ok(self.most.min((available as f64 * self.share) as u64))
    }
}
