//! Each of the kernel's operations, as a call to [`Fs`].

use std::ffi::OsStr;
use std::io::{self, IoSlice};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, UNIX_EPOCH};

use feedfs_core::fs::{Backing, Fs, Kernel, Opened};
use feedfs_core::namespace::{Entry, Ino};
use feedfs_core::{Error, Ttl};
use fuser::{
    BackingId, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, InitFlags,
    IoctlFlags, KernelConfig, LockOwner, Notifier, OpenFlags, ReplyAttr, ReplyData, ReplyDirectoryPlus, ReplyEmpty,
    ReplyEntry, ReplyIoctl, ReplyOpen, ReplyStatfs, Request,
};
use tokio::runtime::Handle;

use super::request::{answer, errno};

/// An unlisted link in the mount's root that names the control socket. No key can have this name, as it is not UTF-8.
pub const CONTROL_LINK: &[u8] = b"\xfffeedfs";
const CONTROL_INO: INodeNo = INodeNo(2);
/// An inode is one version, so its attributes never change.
const ATTRIBUTES_TTL: Duration = Ttl::FOREVER.0;
/// "." and "..".
const DOTS: u64 = 2;
/// The least that an entry takes in a READDIRPLUS reply.
const ENTRY_BYTES: usize = 160;

pub struct Adapter {
    fs: Arc<Fs>,
    runtime: Handle,
    notifier: Arc<OnceLock<Notifier>>,
    control: String,
    /// The attributes of the root, from which all others differ little.
    template: FileAttr,
}

impl Adapter {
    pub fn new(fs: Arc<Fs>, control: &str, notifier: Arc<OnceLock<Notifier>>) -> Self {
        let now = std::time::SystemTime::now();
        let template = FileAttr {
            ino: INodeNo::ROOT,
            size: 0,
            blocks: 0,
            atime: now,
            mtime: now,
            ctime: now,
            crtime: now,
            kind: FileType::Directory,
            perm: 0o755,
            // 1 tells `find` that the number of subfolders is not known.
            nlink: 1,
            uid: rustix::process::getuid().as_raw(),
            gid: rustix::process::getgid().as_raw(),
            rdev: 0,
            blksize: 4096,
            flags: 0,
        };
        Self { fs, runtime: Handle::current(), notifier, control: control.into(), template }
    }

    fn control_attributes(&self) -> FileAttr {
        FileAttr { ino: CONTROL_INO, kind: FileType::Symlink, size: self.control.len() as u64, ..self.template }
    }
}

fn attributes(template: &FileAttr, entry: &Entry) -> FileAttr {
    let ino = INodeNo(entry.ino().0);
    let Entry::File(file) = entry else { return FileAttr { ino, ..*template } };
    let (size, time) = (file.size(), UNIX_EPOCH + Duration::from_secs(file.modified().into()));
    let (kind, blocks) = (FileType::RegularFile, size.div_ceil(512));
    FileAttr { ino, size, blocks, atime: time, mtime: time, ctime: time, crtime: time, kind, perm: 0o644, ..*template }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        config
            .add_capabilities(InitFlags::FUSE_DO_READDIRPLUS)
            .map_err(|_| io::Error::other("the kernel is too old"))?;
        let _ = config.add_capabilities(InitFlags::FUSE_PARALLEL_DIROPS);
        // Readahead counts as background work, and by default only 12 such requests may wait for the bucket.
        let _ = config.set_max_background(1024);
        let _ = config.set_max_write(1 << 20);
        // A depth of 2 allows a cache on overlayfs, as in a container.
        let passthrough =
            config.add_capabilities(InitFlags::FUSE_PASSTHROUGH).is_ok() && config.set_max_stack_depth(2).is_ok();
        self.fs.set_kernel(Kernel {
            passthrough,
            no_open: config.capabilities().contains(InitFlags::FUSE_NO_OPEN_SUPPORT),
            direct_mmap: config.add_capabilities(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP).is_ok(),
        });
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        if parent == INodeNo::ROOT && name.as_encoded_bytes() == CONTROL_LINK {
            return reply.entry(&ATTRIBUTES_TTL, &self.control_attributes(), Generation(0));
        }
        let Some(name) = name.to_str().map(String::from) else { return reply.error(Errno::ENOENT) };
        let (fs, template) = (self.fs.clone(), self.template);
        let work = async move {
            match fs.lookup(Ino(parent.0), &name).await {
                Ok(entry) => Ok((attributes(&template, &entry), fs.namespace.valid_for(&entry))),
                // Inode 0 has the kernel remember the absence.
                Err(Error::NotFound) => Ok((FileAttr { ino: INodeNo(0), ..template }, fs.absent_for())),
                Err(error) => {
                    tracing::warn!("cannot look up {name:?}: {error}");
                    Err(error)
                }
            }
        };
        answer(&self.runtime, request, work, |outcome| match outcome {
            Ok((attributes, ttl)) => reply.entry_with_ttls(&ATTRIBUTES_TTL, &ttl, &attributes, Generation(0)),
            Err(errno) => reply.error(errno),
        });
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        self.fs.inodes.forget(Ino(ino.0), lookups);
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.fs.entry(Ino(ino.0)) {
            Ok(entry) => reply.attr(&ATTRIBUTES_TTL, &attributes(&self.template, &entry)),
            Err(_) if ino == CONTROL_INO => reply.attr(&ATTRIBUTES_TTL, &self.control_attributes()),
            Err(error) => reply.error(errno(&error)),
        }
    }

    fn readlink(&self, _: &Request, ino: INodeNo, reply: ReplyData) {
        if ino == CONTROL_INO { reply.data(self.control.as_bytes()) } else { reply.error(Errno::EINVAL) }
    }

    fn open(&self, _: &Request, ino: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let opened = self.fs.open(Ino(ino.0), |file| Ok(Arc::new(reply.open_backing(file)?) as Backing));
        let (handle, flags) = (FileHandle(0), FopenFlags::FOPEN_NOFLUSH);
        match opened {
            Ok(Opened::Cached) => reply.opened(handle, flags | FopenFlags::FOPEN_KEEP_CACHE),
            Ok(Opened::Direct) => reply.opened(handle, flags | FopenFlags::FOPEN_DIRECT_IO),
            Ok(Opened::Passthrough(backing)) => match backing.downcast_ref::<BackingId>() {
                Some(backing) => reply.opened_passthrough(handle, flags, backing),
                None => reply.error(Errno::EIO),
            },
            Ok(Opened::NeverAgain) => reply.error(Errno::ENOSYS),
            Err(error) => reply.error(errno(&error)),
        }
    }

    fn read(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let (fs, notifier) = (self.fs.clone(), self.notifier.clone());
        let work = async move {
            let outcome = fs.read(Ino(ino.0), offset..offset + u64::from(size)).await;
            if let (Err(Error::Stale), Ok(file), Some(kernel)) =
                (&outcome, fs.file(Ino(ino.0)), notifier.get().cloned())
            {
                // A program that opens the name again must get the new version, however long the TTL.
                let forget = move || kernel.inval_entry(INodeNo(file.folder().ino.0), file.name().as_ref());
                let _ = tokio::task::spawn_blocking(forget).await;
            }
            outcome
        };
        answer(&self.runtime, request, work, |outcome| match outcome {
            Ok(parts) => reply.data_vectored(&parts.iter().map(|part| IoSlice::new(part)).collect::<Vec<_>>()),
            Err(errno) => reply.error(errno),
        });
    }

    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.error(Errno::ENOSYS);
    }

    fn release(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let _entered = self.runtime.enter();
        self.fs.release(Ino(ino.0));
        reply.ok();
    }

    /// Python asks every file that it opens whether it is a terminal.
    fn ioctl(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        _: u32,
        _: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        reply.error(Errno::ENOTTY);
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.opened(FileHandle(self.fs.open_folder()), FopenFlags::empty());
    }

    fn readdirplus(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let (fs, template, room) = (self.fs.clone(), self.template, reply.remaining_capacity() / ENTRY_BYTES + 1);
        let work = async move {
            let (folder, entries) = (fs.folder(Ino(ino.0))?, fs.folder_entries(Ino(ino.0), handle.0, offset == 0)?);
            let batch = entries.from(offset.saturating_sub(DOTS) as usize, room).await;
            let batch = batch.inspect_err(|error| tracing::warn!("cannot list {:?}: {error}", folder.prefix))?;
            Ok((fs, folder, batch))
        };
        answer(&self.runtime, request, work, move |outcome| {
            let (fs, folder, batch) = match outcome {
                Ok(listed) => listed,
                Err(errno) => return reply.error(errno),
            };
            let dots = [(".", folder.clone()), ("..", folder.parent.clone().unwrap_or(folder))];
            for (next, (name, folder)) in (1..).zip(dots).skip(offset as usize) {
                let attributes = attributes(&template, &Entry::Folder(folder));
                let _ = reply.add(attributes.ino, next, name, &Duration::ZERO, &attributes, Generation(0));
            }
            for (next, entry) in (offset.max(DOTS) + 1..).zip(&batch) {
                let (attributes, ttl) = (attributes(&template, entry), fs.namespace.valid_for(entry));
                if reply.add_with_ttls(
                    attributes.ino,
                    next,
                    entry.name(),
                    &ATTRIBUTES_TTL,
                    &ttl,
                    &attributes,
                    Generation(0),
                ) {
                    break;
                }
                fs.inodes.remember(entry);
            }
            reply.ok();
        });
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.fs.release_folder(handle.0);
        reply.ok();
    }

    /// A bucket has no size. This shows an exbibyte, all of it free.
    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let (blocks, files) = (1 << 48, 1 << 48);
        reply.statfs(blocks, blocks, blocks, files, files, 4096, 1024, 4096);
    }
}
