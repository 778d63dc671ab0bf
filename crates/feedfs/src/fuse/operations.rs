//! Each of the kernel's operations, as a call to [`Fs`].

use std::ffi::OsStr;
use std::io::{self, IoSlice};
use std::path::Path;
use std::time::SystemTime;

use feedfs_core::Ttl;
use feedfs_core::fs::{Access, Found, Ino, Kernel, LONGEST_NEW_NAME, Maker, NewAttributes, OpenId, Origin, Route};
use fuser::{
    AccessFlags, Errno, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, InitFlags, IoctlFlags,
    KernelConfig, LockOwner, LockType, Mode, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyOpen, ReplyStatfs, ReplyWrite, Request, RequestId,
    SecurityContext, SetAttr, TimeOrNow, WriteFlags,
};
use rustix::fs::OFlags;

use super::adapter::{Adapter, CONTROL_INO, CONTROL_LINK, Doing};
use super::attributes::for_kernel;
use super::opening::{flags_of, intent, open_flags, reply_opened, writer};
use super::request::errno;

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

fn maker(mode: Mode, Owner { uid, gid, .. }: Owner) -> Maker {
    Maker { mode: mode.bits(), uid, gid }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        config
            .add_capabilities(InitFlags::FUSE_DO_READDIRPLUS)
            .map_err(|_| io::Error::other("the kernel is too old"))?;
        let _ = config.add_capabilities(InitFlags::FUSE_PARALLEL_DIROPS);
        // Otherwise the truncation of an open comes by itself, and would have to be published as an empty file.
        let _ = config.add_capabilities(InitFlags::FUSE_ATOMIC_O_TRUNC);
        // The parts of one long direct write would arrive in any order, and an append goes wherever the end then is.
        config.remove_capabilities(InitFlags::FUSE_ASYNC_DIO);
        // A mount that writes nothing leaves `flock` to the kernel.
        if !self.fs.is_read_only() {
            let _ = config.add_capabilities(InitFlags::FUSE_FLOCK_LOCKS);
        }
        // Readahead counts as background work, and by default only 12 such requests may wait for the bucket.
        let _ = config.set_max_background(1024);
        let _ = config.set_max_write(1 << 20);
        let passthrough = config.add_capabilities(InitFlags::FUSE_PASSTHROUGH).is_ok()
            && config.set_max_stack_depth(self.stack_depth).is_ok();
        self.fs.set_kernel(Kernel {
            passthrough,
            no_open: config.capabilities().contains(InitFlags::FUSE_NO_OPEN_SUPPORT),
            direct_mmap: config.add_capabilities(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP).is_ok(),
        });
        Ok(())
    }

    fn interrupt(&self, _: &Request, interrupted: RequestId) -> Result<(), Errno> {
        self.waiters.interrupt(interrupted);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        if parent == INodeNo::ROOT && name.as_encoded_bytes() == CONTROL_LINK {
            return reply.entry(&Ttl::FOREVER.0, &self.control_attributes(), Generation(0));
        }
        let Some(name) = name.to_str().map(String::from) else { return reply.error(Errno::ENOENT) };
        let (fs, thread) = (self.fs.clone(), request.pid());
        self.answer_entry(request, Doing::Naming(format!("look up {name:?}").into()), reply, async move {
            fs.lookup(Ino(parent.0), &name, thread).await
        });
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        self.fs.forget(Ino(ino.0), lookups);
    }

    fn getattr(&self, request: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        if ino == CONTROL_INO {
            return reply.attr(&Ttl::FOREVER.0, &self.control_attributes());
        }
        let (fs, thread) = (self.fs.clone(), request.pid());
        let work = async move { fs.stat(Ino(ino.0), thread).await };
        self.answer_attributes(request, Doing::Naming("check a folder".into()), reply, work);
    }

    /// This comes only where the kernel checks no modes itself.
    fn access(&self, request: &Request, ino: INodeNo, wanted: AccessFlags, reply: ReplyEmpty) {
        let (fs, thread) = (self.fs.clone(), request.pid());
        self.answer_empty(request, Doing::Naming("check a folder".into()), reply, async move {
            fs.stat(Ino(ino.0), thread).await?;
            if wanted.contains(AccessFlags::X_OK) { fs.check_executable(Ino(ino.0)) } else { Ok(()) }
        });
    }

    fn setattr(
        &self,
        request: &Request,
        ino: INodeNo,
        SetAttr { mode, uid, gid, size, atime, mtime, .. }: SetAttr,
        handle: Option<FileHandle>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let (fs, ino, thread) = (self.fs.clone(), Ino(ino.0), request.pid());
        let time = |time: Option<TimeOrNow>| {
            time.map(|time| if let TimeOrNow::SpecificTime(time) = time { time } else { SystemTime::now() })
        };
        let mode = mode.map(|mode| mode.bits());
        let new = NewAttributes { mode, uid, gid, accessed: time(atime), modified: time(mtime) };
        let work = async move {
            match (size, handle.and_then(writer)) {
                (Some(size), Some(open)) => fs.truncate_open(ino, open, thread, size).await?,
                (Some(size), None) => fs.truncate(ino, thread, size).await?,
                (None, _) => fs.set_attributes(ino, new),
            }
            fs.attributes(ino)
        };
        self.answer_attributes(request, Doing::Changing(None), reply, work);
    }

    fn readlink(&self, _: &Request, ino: INodeNo, reply: ReplyData) {
        match if ino == CONTROL_INO { Ok(self.control.clone()) } else { self.fs.read_link(Ino(ino.0)) } {
            Ok(target) => reply.data(target.as_bytes()),
            Err(error) => reply.error(errno(&error)),
        }
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        _: Owner,
        _: &[SecurityContext],
        reply: ReplyEntry,
    ) {
        let (fs, name, target) = (self.fs.clone(), utf8!(name, reply), utf8!(target, reply));
        self.answer_entry(request, Doing::Changing(Some(format!("make the link {name:?}"))), reply, async move {
            fs.make_link(Ino(parent.0), name, target).await.map(Found::Node)
        });
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        kind: FileType,
        mode: Mode,
        _: Mode,
        _: u32,
        owner: Owner,
        _: &[SecurityContext],
        reply: ReplyEntry,
    ) {
        if kind != FileType::RegularFile {
            return reply.error(Errno::EPERM);
        }
        let (fs, thread, name) = (self.fs.clone(), request.pid(), utf8!(name, reply));
        self.answer_entry(request, Doing::Changing(None), reply, async move {
            fs.make_file(Ino(parent.0), &name, thread, maker(mode, owner)).await.map(Found::Node)
        });
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        owner: Owner,
        _: &[SecurityContext],
        reply: ReplyEntry,
    ) {
        let (fs, name) = (self.fs.clone(), utf8!(name, reply));
        self.answer_entry(request, Doing::Changing(Some(format!("make the folder {name:?}"))), reply, async move {
            fs.make_folder(Ino(parent.0), name, maker(mode, owner)).await.map(Found::Node)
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
        mode: Mode,
        _: Mode,
        flags: OpenFlags,
        _: bool,
        owner: Owner,
        _: &[SecurityContext],
        reply: ReplyCreate,
    ) {
        let (fs, name) = (self.fs.clone(), utf8!(name, reply));
        let (doing, intent) = (format!("create {name:?}"), intent(request, flags_of(flags)));
        let work = async move { fs.create(Ino(parent.0), &name, intent, maker(mode, owner)).await };
        self.answer(request, Doing::Changing(Some(doing)), work, |outcome| match outcome {
            Ok((node, open, opened)) => reply.created_with_ttls(
                &node.attributes.valid_for,
                &node.valid_for,
                &for_kernel(&node.attributes),
                Generation(0),
                FileHandle(open.0),
                open_flags(&opened),
            ),
            Err(errno) => reply.error(errno),
        });
    }

    fn open(&self, request: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let (ino, intent) = (Ino(ino.0), intent(request, flags_of(flags)));
        if intent.access != Access::Read || intent.truncates {
            let fs = self.fs.clone();
            let work = async move { fs.open_to_write(ino, intent).await };
            let doing = Doing::Changing(Some("open a file for writing".into()));
            return self.answer(request, doing, work, |outcome| match outcome {
                Ok((open, opened)) => reply_opened(reply, FileHandle(open.0), &opened),
                Err(errno) => reply.error(errno),
            });
        }
        self.answer_open_to_read(request, ino, reply);
    }

    fn read(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        // The kernel names an owner only for direct I/O.
        let route = if owner.is_some() { Route::Direct } else { Route::PageCache };
        let fs = self.fs.clone();
        let work = async move { fs.read(Ino(ino.0), offset..offset + u64::from(size), route).await };
        self.answer(request, Doing::Reading, work, |outcome| match outcome {
            Ok(parts) => reply.data_vectored(&parts.iter().map(|part| IoSlice::new(part)).collect::<Vec<_>>()),
            Err(errno) => reply.error(errno),
        });
    }

    fn write(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        bytes: &[u8],
        kind: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let (ino, length, _entered) = (Ino(ino.0), bytes.len() as u32, self.runtime.enter());
        let origin = if kind.contains(WriteFlags::FUSE_WRITE_CACHE) {
            Origin::Mapping
        } else {
            let appends = flags_of(flags).contains(OFlags::APPEND);
            Origin::Descriptor { open: OpenId(handle.0), thread: request.pid(), appends }
        };
        let done = self.fs.write_now(ino, offset, bytes, origin);
        let (fs, bytes) = (self.fs.clone(), if done.is_none() { bytes.to_vec() } else { Vec::new() });
        let work =
            async move { if let Some(done) = done { done } else { fs.write(ino, offset, &bytes, origin).await } };
        self.answer(request, Doing::Changing(Some("write".into())), work, move |outcome| match outcome {
            Ok(()) => reply.written(length),
            Err(errno) => reply.error(errno),
        });
    }

    fn flush(&self, request: &Request, ino: INodeNo, handle: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        let Some(open) = writer(handle) else {
            // ENOSYS stops flushes for the whole mount.
            return if self.fs.is_read_only() { reply.error(Errno::ENOSYS) } else { reply.ok() };
        };
        let (fs, thread) = (self.fs.clone(), request.pid());
        self.answer_empty(
            request,
            Doing::Changing(None),
            reply,
            async move { fs.flush(Ino(ino.0), open, thread).await },
        );
    }

    fn fsync(&self, request: &Request, ino: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        let fs = self.fs.clone();
        self.answer_empty(request, Doing::Changing(None), reply, async move { fs.sync(Ino(ino.0)).await });
    }

    fn fsyncdir(&self, request: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        let fs = self.fs.clone();
        self.answer_empty(request, Doing::Changing(Some("sync".into())), reply, async move { fs.sync_folder().await });
    }

    fn release(
        &self,
        _: &Request,
        ino: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        lock: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let _entered = self.runtime.enter();
        match writer(handle) {
            Some(open) => self.fs.release_writer(Ino(ino.0), open),
            None => self.fs.release(Ino(ino.0)),
        }
        if lock.is_some() {
            self.fs.release_lock(handle.0);
        }
        reply.ok();
    }

    fn flock(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        _: LockOwner,
        kind: LockType,
        _: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        self.answer_flock(request, Ino(ino.0), handle, kind, waits, reply);
    }

    /// Python asks every file that it opens whether it is a terminal.
    fn ioctl(
        &self,
        _: &Request,
        ino: INodeNo,
        handle: FileHandle,
        flags: IoctlFlags,
        command: u32,
        input: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        if flags.contains(IoctlFlags::FUSE_IOCTL_DIR) {
            return self.answer_folder_ioctl(Ino(ino.0), handle, command, input, reply);
        }
        reply.error(Errno::ENOTTY);
    }

    fn opendir(&self, request: &Request, ino: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let (fs, thread) = (self.fs.clone(), request.pid());
        let work = async move { fs.open_folder(Ino(ino.0), thread).await };
        self.answer(request, Doing::Naming("open a folder".into()), work, |outcome| match outcome {
            Ok(handle) => reply.opened(FileHandle(handle), FopenFlags::empty()),
            Err(errno) => reply.error(errno),
        });
    }

    fn readdirplus(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let (fs, room) = (self.fs.clone(), reply.remaining_capacity() / ENTRY_BYTES + 1);
        let thread = request.pid();
        let work = async move { fs.read_folder(Ino(ino.0), handle.0, offset, room, thread).await };
        self.answer(request, Doing::Naming("list a folder".into()), work, move |outcome| {
            let page = match outcome {
                Ok(page) => page,
                Err(errno) => return reply.error(errno),
            };
            page.hand_over(|name, next, node| {
                let (shown, lasts) = (for_kernel(&node.attributes), node.attributes.valid_for);
                let is_full = reply.add_with_ttls(next, name, &lasts, &node.valid_for, &shown, Generation(0));
                !is_full
            });
            reply.ok();
        });
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.fs.release_folder(handle.0);
        self.orders.take(handle);
        reply.ok();
    }

    /// A bucket has no size. What limits a write is the staging disk, so its free space is shown.
    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        // Nothing limits a read-only mount, and showing it as full would trip alerts.
        let free = if self.fs.is_read_only() { 1 << 50 } else { self.fs.room() } / 4096;
        let files = 1 << 48;
        reply.statfs(free.max(1), free, free, files, files, 4096, LONGEST_NEW_NAME as u32, 4096);
    }
}
