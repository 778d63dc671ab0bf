//! The kernel adapter: replies, open modes and errno. It sees nothing of core but [`Fs`].

mod adapter;
mod attributes;
mod guard;
mod locks;
mod making;
mod mountpoint;
mod opening;
mod operations;
mod orders;
mod pager;
mod processes;
mod request;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use anyhow::{Context, anyhow};
use feedfs_core::fs::{Fs, Notice};
use fuser::{Config, INodeNo, MountOption, Notifier, Session, SessionACL};

pub use adapter::CONTROL_LINK;
pub use mountpoint::{Mountpoint, When};
pub use pager::Pager;
pub use processes::Proc;

use self::adapter::Adapter;
use self::guard::Guarded;

/// Who may use the mount, and for what.
#[derive(Clone, Copy)]
pub struct Access {
    pub users: SessionACL,
    pub may_execute: bool,
}

/// A folder that is mounted, and not yet served.
pub struct Mounted(Session<Guarded<Adapter>>);

/// Whether a folder, which may not exist yet, is on a file system that lies over another.
fn is_stacked(folder: &Path) -> bool {
    const STACKING: [u32; 3] =
        [0x794c_7630 /* overlayfs */, 0xf15f /* eCryptfs */, 0x6573_5546 /* FUSE */];
    let found = folder.ancestors().find_map(|path| rustix::fs::statfs(path).ok());
    found.is_some_and(|found| STACKING.contains(&(found.f_type as u32)))
}

/// `control` is what the control link will point to. The files that the kernel may read by itself are in `backing`.
pub fn mount(
    fs: Arc<Fs>,
    source: &str,
    at: &Path,
    control: &str,
    access: &Access,
    backing: &[PathBuf],
) -> anyhow::Result<Mounted> {
    let mut config = Config::default();
    config.mount_options = vec![
        // A comma would begin another option.
        MountOption::FSName(source.replace(',', "%2C")),
        MountOption::CUSTOM("subtype=feedfs".into()),
        if fs.is_read_only() { MountOption::RO } else { MountOption::RW },
        MountOption::NoAtime,
        if access.may_execute { MountOption::Exec } else { MountOption::NoExec },
    ];
    config.acl = access.users;
    // The daemon checks no permissions, so wherever other users get in, the kernel must.
    config.mount_options.extend((access.users == SessionACL::All).then_some(MountOption::DefaultPermissions));
    // Threads wait for the cache disk, so there are more of them than cores.
    config.n_threads = Some(std::thread::available_parallelism().map_or(8, |cores| (2 * cores.get()).clamp(8, 64)));
    let adapter = Adapter {
        fs: fs.clone(),
        runtime: tokio::runtime::Handle::current(),
        control: control.into(),
        stack_depth: if backing.iter().any(|folder| is_stacked(folder)) { 2 } else { 1 },
        waiters: Arc::default(),
        orders: Default::default(),
    };
    let session = Session::new(Guarded(adapter), at, &config).map_err(explain)?;
    pass_on_notices(&fs, session.notifier(), at)?;
    Ok(Mounted(session))
}

impl Mounted {
    /// Returns once the folder has been unmounted.
    pub fn serve(self) -> anyhow::Result<()> {
        self.0.run().context("the connection to the kernel failed")
    }
}

fn pass_on_notices(fs: &Fs, kernel: Notifier, at: &Path) -> io::Result<()> {
    let (queue, outdated) = mpsc::channel();
    let (files, changed) = mpsc::channel();
    let of_attributes = kernel.clone();
    let of_pages = kernel.clone();
    let start_pager = pager::starter(at);
    fs.on_notice(move |notice| match notice {
        Notice::Names(folder, names) => drop(queue.send((folder, names))),
        // With a negative offset the pages stay, and so this waits for nothing.
        Notice::Attributes(ino) => drop(of_attributes.inval_inode(INodeNo(ino.0), -1, 0)),
        Notice::Contents(ino, done) => drop(files.send((ino, done))),
        Notice::PageIn(request) => start_pager(request),
    });
    // This waits for the file's own reads and writes. A call waits for it, so it shares no queue with the names.
    let drop_pages = move || {
        for (ino, _done) in changed {
            let _ = of_pages.inval_inode(INodeNo(ino.0), 0, 0);
        }
    };
    std::thread::Builder::new().name("drop-pages".into()).spawn(drop_pages)?;
    // Forgetting a name waits for its folder's lock. No call ever waits for this thread, so that cannot deadlock.
    let forget = move || {
        for (folder, names) in outdated {
            for name in names {
                let _ = kernel.inval_entry(INodeNo(folder.0), name.as_ref());
            }
        }
    };
    std::thread::Builder::new().name("forget".into()).spawn(forget).map(drop)
}

fn explain(error: io::Error) -> anyhow::Error {
    let remedy = match std::fs::OpenOptions::new().read(true).write(true).open("/dev/fuse").map_err(|e| e.kind()) {
        Err(io::ErrorKind::PermissionDenied) => "this user may not open /dev/fuse; run `sudo chmod 666 /dev/fuse`",
        Err(_) => "this machine has no FUSE; run `sudo modprobe fuse`, or give the container --device /dev/fuse",
        Ok(_) if error.to_string().contains("allow_other") => "add the line user_allow_other to /etc/fuse.conf",
        Ok(_) if error.kind() == io::ErrorKind::NotFound => "install fusermount3, which is in the package fuse3",
        Ok(_) => "mounting takes a folder that you can write to, and in a container --cap-add SYS_ADMIN",
    };
    anyhow!("cannot mount ({}): {remedy}", error.to_string().trim())
}
