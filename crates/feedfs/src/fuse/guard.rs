//! Keeps a panic in one request from ending the thread that serves the kernel, and with it the mount.
//!
//! A reply that is dropped unsent answers `EIO`, so that is what the caller sees.

use std::ffi::OsStr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use fuser::{
    AccessFlags, FileHandle, FileType, Filesystem, INodeNo, IoctlFlags, KernelConfig, LockOwner, LockType, Mode,
    OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry,
    ReplyIoctl, ReplyOpen, ReplyStatfs, ReplyWrite, Request, SecurityContext, SetAttr, WriteFlags,
};

pub struct Guarded<F>(pub F);

macro_rules! pass_on {
    ($($operation:ident($($name:ident: $kind:ty),*);)*) => {$(
        fn $operation(&self, request: &Request, ino: INodeNo, $($name: $kind),*) {
            let _ = catch_unwind(AssertUnwindSafe(|| self.0.$operation(request, ino, $($name),*)));
        }
    )*};
}

/// An operation that is not listed here never reaches the inner file system.
impl<F: Filesystem> Filesystem for Guarded<F> {
    fn init(&mut self, request: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        self.0.init(request, config)
    }

    fn interrupt(&self, request: &Request, interrupted: fuser::RequestId) -> Result<(), fuser::Errno> {
        self.0.interrupt(request, interrupted)
    }

    pass_on! {
        lookup(name: &OsStr, reply: ReplyEntry);
        forget(lookups: u64);
        getattr(handle: Option<FileHandle>, reply: ReplyAttr);
        setattr(changes: SetAttr, handle: Option<FileHandle>, demotes: bool, reply: ReplyAttr);
        access(wanted: AccessFlags, reply: ReplyEmpty);
        readlink(reply: ReplyData);
        symlink(name: &OsStr, target: &Path, maker: Owner, labels: &[SecurityContext], reply: ReplyEntry);
        mknod(
            name: &OsStr, kind: FileType, mode: Mode, umask: Mode, device: u32, maker: Owner,
            labels: &[SecurityContext], reply: ReplyEntry
        );
        mkdir(name: &OsStr, mode: Mode, umask: Mode, maker: Owner, labels: &[SecurityContext], reply: ReplyEntry);
        unlink(name: &OsStr, reply: ReplyEmpty);
        rmdir(name: &OsStr, reply: ReplyEmpty);
        rename(name: &OsStr, to: INodeNo, new_name: &OsStr, flags: RenameFlags, maker: Option<Owner>, reply: ReplyEmpty);
        create(
            name: &OsStr, mode: Mode, umask: Mode, flags: OpenFlags, demotes: bool, maker: Owner,
            labels: &[SecurityContext], reply: ReplyCreate
        );
        open(flags: OpenFlags, demotes: bool, reply: ReplyOpen);
        read(handle: FileHandle, offset: u64, size: u32, flags: OpenFlags, lock: Option<LockOwner>, reply: ReplyData);
        write(
            handle: FileHandle, offset: u64, bytes: &[u8], kind: WriteFlags, flags: OpenFlags, lock: Option<LockOwner>,
            reply: ReplyWrite
        );
        flush(handle: FileHandle, lock: LockOwner, reply: ReplyEmpty);
        fsync(handle: FileHandle, only_data: bool, reply: ReplyEmpty);
        fsyncdir(handle: FileHandle, only_data: bool, reply: ReplyEmpty);
        release(handle: FileHandle, flags: OpenFlags, lock: Option<LockOwner>, flushes: bool, reply: ReplyEmpty);
        flock(handle: FileHandle, owner: LockOwner, kind: LockType, process: u32, waits: bool, reply: ReplyEmpty);
        ioctl(handle: FileHandle, flags: IoctlFlags, command: u32, input: &[u8], room: u32, reply: ReplyIoctl);
        opendir(flags: OpenFlags, reply: ReplyOpen);
        readdirplus(handle: FileHandle, offset: u64, reply: ReplyDirectoryPlus);
        releasedir(handle: FileHandle, flags: OpenFlags, reply: ReplyEmpty);
        statfs(reply: ReplyStatfs);
    }
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;

    struct Fragile;

    impl Filesystem for Fragile {
        fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
            assert_ne!(name, "bomb");
            reply.error(fuser::Errno::ENOENT);
        }
    }

    #[test]
    fn a_panic_fails_only_its_own_request() {
        let folder = tempfile::tempdir().unwrap();
        let _mounted =
            fuser::Session::new(Guarded(Fragile), folder.path(), &Default::default()).unwrap().spawn().unwrap();
        let errors = ["bomb", "bomb", "other"].map(|name| rustix::fs::stat(folder.path().join(name)).unwrap_err());
        assert_eq!(errors, [Errno::IO, Errno::IO, Errno::NOENT]);
    }
}
