//! Each of the kernel's operations, as a call to [`Fs`].

use std::ffi::OsStr;
use std::io::{self, IoSlice};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use feedfs_core::Error;
use feedfs_core::fs::{Backing, Caller, Kernel, LONGEST_NEW_NAME, Opened};
use feedfs_core::namespace::{Entry, Ino};
use fuser::{
    BackingId, BsdFileFlags, Errno, FileHandle, Filesystem, FopenFlags, Generation, INodeNo, InitFlags, IoctlFlags,
    KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectoryPlus,
    ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyOpen, ReplyStatfs, ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use rustix::fs::OFlags;

use super::adapter::{Adapter, CONTROL_INO, CONTROL_LINK, Doing};
use super::attributes::ATTRIBUTES_TTL;
use super::request::errno;

/// A file's handle says only whether it was opened for writing.
const READER: FileHandle = FileHandle(0);
const WRITER: FileHandle = FileHandle(1);
/// "." and "..".
const DOTS: u64 = 2;
/// The least that an entry takes in a READDIRPLUS reply.
const ENTRY_BYTES: usize = 160;

/// A key is UTF-8, so no other name can be made.
macro_rules! utf8 {
    ($name:expr, $reply:ident) => {
        match $name.to_str() {
            Some(name) => name.to_owned(),
            None => return $reply.error(Errno::EILSEQ),
        }
    };
}

fn flags_of(flags: OpenFlags) -> OFlags {
    OFlags::from_bits_retain(flags.0 as u32)
}

fn caller(request: &Request, flags: OFlags) -> Caller {
    Caller { thread: Some(request.pid()), appends: flags.contains(OFlags::APPEND) }
}

fn open_flags(opened: &Opened) -> FopenFlags {
    match opened {
        Opened::Cached => FopenFlags::FOPEN_KEEP_CACHE,
        Opened::Direct => FopenFlags::FOPEN_DIRECT_IO,
        Opened::Passthrough(_) | Opened::NeverAgain => FopenFlags::empty(),
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        config
            .add_capabilities(InitFlags::FUSE_DO_READDIRPLUS)
            .map_err(|_| io::Error::other("the kernel is too old"))?;
        let _ = config.add_capabilities(InitFlags::FUSE_PARALLEL_DIROPS);
        // Otherwise the truncation of an open comes by itself, and would have to be published as an empty file.
        let _ = config.add_capabilities(InitFlags::FUSE_ATOMIC_O_TRUNC);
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
        let fs = self.fs.clone();
        self.answer_entry(request, Doing::Naming(format!("look up {name:?}")), reply, async move {
            match fs.lookup(Ino(parent.0), &name).await {
                Err(Error::NotFound) if name.len() > LONGEST_NEW_NAME => Err(Error::NameTooLong),
                Err(Error::NotFound) => Ok(Err(fs.namespace.note_absence(&*fs.folder(Ino(parent.0))?, &name))),
                found => found.map(Ok),
            }
        });
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        self.fs.namespace.inodes.forget(Ino(ino.0), lookups);
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.fs.entry(Ino(ino.0)) {
            Ok(entry) => reply.attr(&ATTRIBUTES_TTL, &self.template.of(&self.fs, &entry)),
            Err(_) if ino == CONTROL_INO => reply.attr(&ATTRIBUTES_TTL, &self.control_attributes()),
            Err(error) => reply.error(errno(&error)),
        }
    }

    fn setattr(
        &self,
        request: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        _: Option<SystemTime>,
        handle: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let (fs, template, ino, caller) =
            (self.fs.clone(), self.template, Ino(ino.0), caller(request, OFlags::empty()));
        let time = |time: Option<TimeOrNow>| {
            time.map(|time| if let TimeOrNow::SpecificTime(time) = time { time } else { SystemTime::now() })
        };
        let work = async move {
            match size {
                Some(size) if handle == Some(WRITER) => fs.truncate_open(ino, size, caller).await?,
                Some(size) => fs.truncate(ino, size).await?,
                None => fs.namespace.inodes.change_cosmetics(ino, |set| {
                    (set.mode, set.uid, set.gid) =
                        (mode.map(|mode| mode as u16 & 0o7777).or(set.mode), uid.or(set.uid), gid.or(set.gid));
                    (set.accessed, set.modified) = (time(accessed).or(set.accessed), time(modified).or(set.modified));
                }),
            }
            Ok(template.of(&fs, &fs.entry(ino)?))
        };
        self.answer(request, Doing::Changing(None), work, |outcome| match outcome {
            Ok(attributes) => reply.attr(&ATTRIBUTES_TTL, &attributes),
            Err(errno) => reply.error(errno),
        });
    }

    fn readlink(&self, _: &Request, ino: INodeNo, reply: ReplyData) {
        match if ino == CONTROL_INO { Ok(self.control.clone()) } else { self.fs.read_link(Ino(ino.0)) } {
            Ok(target) => reply.data(target.as_bytes()),
            Err(error) => reply.error(errno(&error)),
        }
    }

    fn symlink(&self, request: &Request, parent: INodeNo, name: &OsStr, target: &Path, _: Owner, reply: ReplyEntry) {
        let (fs, name, target) = (self.fs.clone(), utf8!(name, reply), utf8!(target, reply));
        self.answer_entry(request, Doing::Changing(Some(format!("make the link {name:?}"))), reply, async move {
            fs.make_link(Ino(parent.0), name, target).await.map(Ok)
        });
    }

    fn mknod(&self, _: &Request, _: INodeNo, _: &OsStr, _: u32, _: u32, _: u32, _: Owner, reply: ReplyEntry) {
        reply.error(Errno::EPERM);
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        maker: Owner,
        reply: ReplyEntry,
    ) {
        let (fs, template, name) = (self.fs.clone(), self.template, utf8!(name, reply));
        self.answer_entry(request, Doing::Changing(Some(format!("make the folder {name:?}"))), reply, async move {
            fs.make_folder(Ino(parent.0), name).await.inspect(|entry| template.created(&fs, entry, mode, maker)).map(Ok)
        });
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (fs, name) = (self.fs.clone(), utf8!(name, reply));
        self.answer_empty(request, Doing::Changing(Some(format!("delete {name:?}"))), reply, async move {
            fs.unlink(Ino(parent.0), name).await
        });
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (fs, name) = (self.fs.clone(), utf8!(name, reply));
        self.answer_empty(request, Doing::Changing(Some(format!("delete {name:?}"))), reply, async move {
            fs.remove_folder(Ino(parent.0), name).await
        });
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        if !RenameFlags::RENAME_NOREPLACE.contains(flags) {
            return reply.error(Errno::EINVAL);
        }
        let (from, to) = ((Ino(parent.0), utf8!(name, reply)), (Ino(new_parent.0), utf8!(new_name, reply)));
        let (fs, doing) = (self.fs.clone(), format!("rename {:?} to {:?}", from.1, to.1));
        self.answer_empty(request, Doing::Changing(Some(doing)), reply, async move {
            fs.rename(from, to, flags.is_empty()).await
        });
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        flags: i32,
        _: bool,
        maker: Owner,
        reply: ReplyCreate,
    ) {
        let (fs, template, name, flags) =
            (self.fs.clone(), self.template, utf8!(name, reply), flags_of(OpenFlags(flags)));
        let (doing, caller) = (format!("create {name:?}"), caller(request, flags));
        let work = async move {
            let (entry, opened) = fs.create(Ino(parent.0), &name, caller, !flags.contains(OFlags::WRONLY)).await?;
            template.created(&fs, &entry, mode, maker);
            Ok((template.of(&fs, &entry), fs.namespace.valid_for(&entry), open_flags(&opened)))
        };
        self.answer(request, Doing::Changing(Some(doing)), work, |outcome| match outcome {
            Ok((attributes, ttl, flags)) => {
                reply.created_with_ttls(&ATTRIBUTES_TTL, &ttl, &attributes, Generation(0), WRITER, flags)
            }
            Err(errno) => reply.error(errno),
        });
    }

    fn open(&self, request: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let (ino, flags) = (Ino(ino.0), flags_of(flags));
        if flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC) {
            let (fs, caller) = (self.fs.clone(), caller(request, flags));
            let work = async move {
                fs.open_to_write(ino, caller, !flags.contains(OFlags::WRONLY), flags.contains(OFlags::TRUNC)).await
            };
            return self.answer(request, Doing::Changing(Some("open a file for writing".into())), work, |outcome| {
                match outcome {
                    Ok(opened) => reply.opened(WRITER, open_flags(&opened)),
                    Err(errno) => reply.error(errno),
                }
            });
        }
        let _entered = self.runtime.enter();
        match self.fs.open(ino, |file| Ok(Arc::new(reply.open_backing(file)?) as Backing)) {
            Ok(Opened::Passthrough(backing)) => match backing.downcast_ref::<BackingId>() {
                Some(backing) => reply.opened_passthrough(READER, FopenFlags::FOPEN_NOFLUSH, backing),
                None => reply.error(Errno::EIO),
            },
            Ok(Opened::NeverAgain) => reply.error(Errno::ENOSYS),
            Ok(opened) => reply.opened(READER, open_flags(&opened) | FopenFlags::FOPEN_NOFLUSH),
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
            fs.demand.reads.add(1);
            outcome.inspect(|parts| fs.demand.bytes.add(parts.iter().map(|part| part.len() as u64).sum()))
        };
        self.answer(request, Doing::Reading, work, |outcome| match outcome {
            Ok(parts) => reply.data_vectored(&parts.iter().map(|part| IoSlice::new(part)).collect::<Vec<_>>()),
            Err(errno) => reply.error(errno),
        });
    }

    fn write(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: &[u8],
        kind: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let (ino, length, _entered) = (Ino(ino.0), bytes.len() as u32, self.runtime.enter());
        let caller = if kind.contains(WriteFlags::FUSE_WRITE_CACHE) {
            Caller::default()
        } else {
            caller(request, flags_of(flags))
        };
        let done = self.fs.write_now(ino, offset, bytes, caller);
        let (fs, bytes) = (self.fs.clone(), if done.is_none() { bytes.to_vec() } else { Vec::new() });
        let work =
            async move { if let Some(done) = done { done } else { fs.write(ino, offset, &bytes, caller).await } };
        self.answer(request, Doing::Changing(Some("write".into())), work, move |outcome| match outcome {
            Ok(()) => reply.written(length),
            Err(errno) => reply.error(errno),
        });
    }

    fn flush(&self, request: &Request, ino: INodeNo, handle: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        if handle != WRITER {
            // ENOSYS stops flushes for the whole mount.
            return if self.fs.settings.read_only { reply.error(Errno::ENOSYS) } else { reply.ok() };
        }
        let (fs, thread) = (self.fs.clone(), request.pid());
        self.answer_empty(request, Doing::Changing(None), reply, async move { fs.flush(Ino(ino.0), thread).await });
    }

    fn fsync(&self, request: &Request, ino: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        let fs = self.fs.clone();
        self.answer_empty(request, Doing::Changing(None), reply, async move { fs.sync(Ino(ino.0)).await });
    }

    /// Changes to a folder are in the bucket by the time that they return.
    fn fsyncdir(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply.ok();
    }

    fn release(
        &self,
        _: &Request,
        ino: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let _entered = self.runtime.enter();
        if handle == WRITER {
            self.fs.release_writer(Ino(ino.0))
        } else {
            self.fs.release(Ino(ino.0))
        }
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
            let (folder, batch) =
                fs.read_folder(Ino(ino.0), handle.0, offset == 0, offset.saturating_sub(DOTS) as usize, room).await?;
            Ok((fs, folder, batch))
        };
        self.answer(request, Doing::Naming("list a folder".into()), work, move |outcome| {
            let (fs, folder, batch) = match outcome {
                Ok(listed) => listed,
                Err(errno) => return reply.error(errno),
            };
            let dots = [(".", folder.clone()), ("..", folder.parent.clone().unwrap_or(folder))];
            for (next, (name, folder)) in (1..).zip(dots).skip(offset as usize) {
                let attributes = template.of(&fs, &Entry::Folder(folder));
                let _ = reply.add(attributes.ino, next, name, &Duration::ZERO, &attributes, Generation(0));
            }
            for (index, entry) in &batch {
                let next = DOTS + *index as u64 + 1;
                let (attributes, ttl) = (template.of(&fs, entry), fs.namespace.valid_for(entry));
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
                fs.namespace.inodes.remember(entry);
            }
            reply.ok();
        });
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.fs.release_folder(handle.0);
        reply.ok();
    }

    /// A bucket has no size. What limits a write is the staging disk, so its free space is shown.
    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let (free, files) = (self.fs.room() / 4096, 1 << 48);
        reply.statfs(free.max(1), free, free, files, files, 4096, LONGEST_NEW_NAME as u32, 4096);
    }
}
