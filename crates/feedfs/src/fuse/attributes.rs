//! What the kernel is told about an inode.

use std::time::{Duration, SystemTime};

use feedfs_core::Ttl;
use feedfs_core::fs::Fs;
use feedfs_core::namespace::Entry;
use fuser::{FileAttr, FileType, INodeNo, Owner, SessionACL};

/// An inode is one version, so only this mount changes its attributes, and the kernel knows when it does.
pub const ATTRIBUTES_TTL: Duration = Ttl::FOREVER.0;

/// Who owns the files, and who else may use them.
#[derive(Clone, Copy)]
pub struct Access {
    pub uid: u32,
    pub gid: u32,
    pub file_mode: u16,
    pub folder_mode: u16,
    pub users: SessionACL,
    pub may_execute: bool,
}

/// What all inodes' attributes are made from.
#[derive(Clone, Copy)]
pub struct Template {
    pub root: FileAttr,
    file_mode: u16,
    is_enforced: bool,
}

impl Template {
    pub fn new(access: &Access) -> Self {
        let now = SystemTime::now();
        let root = FileAttr {
            ino: INodeNo::ROOT,
            size: 0,
            blocks: 0,
            atime: now,
            mtime: now,
            ctime: now,
            crtime: now,
            kind: FileType::Directory,
            perm: access.folder_mode,
            // 1 tells `find` that the number of subfolders is not known.
            nlink: 1,
            uid: access.uid,
            gid: access.gid,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        };
        Self { root, file_mode: access.file_mode, is_enforced: access.users == SessionACL::All }
    }

    /// Shows the mode that a new entry was made with. One made with the usual umask looks like all the others.
    /// Where the kernel enforces modes, its maker must also own it, or could neither open it again nor change its mode.
    pub fn created(&self, fs: &Fs, entry: &Entry, mode: u32, Owner { uid, gid, .. }: Owner) {
        let usual = if let Entry::File(_) = entry { 0o644 } else { 0o755 };
        let mode = Some(mode as u16 & 0o7777).filter(|mode| *mode != usual);
        let owner = Some((uid, gid)).filter(|_| self.is_enforced && uid != self.root.uid && uid != 0);
        if mode.is_some() || owner.is_some() {
            fs.namespace
                .inodes
                .change_cosmetics(entry.ino(), |set| (set.mode, (set.uid, set.gid)) = (mode, owner.unzip()));
        }
    }

    pub fn of(&self, fs: &Fs, entry: &Entry) -> FileAttr {
        let mut shown = FileAttr { ino: INodeNo(entry.ino().0), ..self.root };
        if let Entry::File(file) = entry {
            let stat = fs.stat(file);
            (shown.kind, shown.perm) =
                if file.is_link() { (FileType::Symlink, 0o777) } else { (FileType::RegularFile, self.file_mode) };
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
