//! What the kernel is told about an inode.

use std::time::{Duration, SystemTime};

use feedfs_core::Ttl;
use feedfs_core::fs::Fs;
use feedfs_core::namespace::Entry;
use fuser::{FileAttr, FileType, INodeNo};

/// An inode is one version, so only this mount changes its attributes, and the kernel knows when it does.
pub const ATTRIBUTES_TTL: Duration = Ttl::FOREVER.0;
pub const FILE_MODE: u16 = 0o644;
pub const FOLDER_MODE: u16 = 0o755;

/// The attributes of the root, from which all others differ little.
#[derive(Clone, Copy)]
pub struct Template(pub FileAttr);

impl Template {
    pub fn new() -> Self {
        let now = SystemTime::now();
        Self(FileAttr {
            ino: INodeNo::ROOT,
            size: 0,
            blocks: 0,
            atime: now,
            mtime: now,
            ctime: now,
            crtime: now,
            kind: FileType::Directory,
            perm: FOLDER_MODE,
            // 1 tells `find` that the number of subfolders is not known.
            nlink: 1,
            uid: rustix::process::getuid().as_raw(),
            gid: rustix::process::getgid().as_raw(),
            rdev: 0,
            blksize: 4096,
            flags: 0,
        })
    }

    pub fn of(&self, fs: &Fs, entry: &Entry) -> FileAttr {
        let mut shown = FileAttr { ino: INodeNo(entry.ino().0), ..self.0 };
        if let Entry::File(file) = entry {
            let stat = fs.stat(file);
            (shown.kind, shown.perm) =
                if file.is_link() { (FileType::Symlink, 0o777) } else { (FileType::RegularFile, FILE_MODE) };
            (shown.size, shown.blocks, shown.nlink) = (stat.size, stat.size.div_ceil(512), stat.is_linked.into());
            [shown.atime, shown.mtime, shown.ctime, shown.crtime] = [stat.modified; 4];
        }
        let set = fs.namespace.inodes.cosmetics(entry.ino());
        FileAttr {
            perm: set.mode.unwrap_or(shown.perm),
            uid: set.uid.unwrap_or(shown.uid),
            gid: set.gid.unwrap_or(shown.gid),
            atime: set.accessed.unwrap_or(shown.atime),
            mtime: set.modified.unwrap_or(shown.mtime),
            ctime: set.changed.unwrap_or(shown.ctime),
            ..shown
        }
    }
}
