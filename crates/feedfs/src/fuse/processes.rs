//! What `/proc` says about the programs that use the mount.
//!
//! Some of its files wait for a lock that a process holds while it is in `exec` or in a page fault, and that process may
//! be waiting for us. `status` never waits, and nor does `stat` once a thread has given up its memory. Those two are read
//! on the spot. All else gets a thread of its own, so that no question queues behind another, or behind the disk.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use feedfs_core::fs::{Closer, Fate, Holding, Ino, Processes, Question};
use futures::FutureExt;
use futures::future::{self, BoxFuture};
use procfs::FromRead;
use procfs::process::{MMPermissions, MemoryMaps, Stat, StatFlags, Syscall};
use rustix::fs::{AtFlags, CWD, StatxFlags};
use rustix::process::Signal;

use super::making;

const PATIENCE: Duration = Duration::from_secs(10);

/// A device's major and minor number, and an inode.
type Identity = (u32, u32, u64);

pub struct Proc {
    /// False if `/proc` is missing, or is that of another PID namespace.
    is_usable: bool,
    device: OnceLock<(u32, u32)>,
}

/// A process's name, and its files' names, need not be UTF-8.
fn read<T: FromRead>(thread: u32, file: &str) -> io::Result<T> {
    let bytes = fs::read(format!("/proc/{thread}/{file}"))?;
    T::from_read(String::from_utf8_lossy(&bytes).as_bytes()).map_err(io::Error::other)
}

/// The few lines of `status` that matter here. It is read at every close, and parsing all of it costs several times more.
struct Status {
    process: u32,
    parent: u32,
    /// The size of its program, or None once it has given up its memory.
    program_kib: Option<u64>,
    pending_signals: u64,
}

impl Status {
    fn of(thread: u32) -> io::Result<Self> {
        let bytes = fs::read(format!("/proc/{thread}/status"))?;
        let text = String::from_utf8_lossy(&bytes);
        let number = |label: &str, radix: u32| {
            let (_, rest) = text.split_once(label)?;
            u64::from_str_radix(rest.split_whitespace().next()?, radix).ok()
        };
        let id = |label: &str| number(label, 10).map(|id| id as u32).ok_or(ErrorKind::InvalidData);
        Ok(Self {
            process: id("\nTgid:")?,
            parent: id("\nPPid:")?,
            program_kib: number("\nVmSize:", 10).map(|_| number("\nVmExe:", 10).unwrap_or(0)),
            pending_signals: number("\nSigPnd:", 16).unwrap_or(0) | number("\nShdPnd:", 16).unwrap_or(0),
        })
    }

    fn is_pending(&self, signal: Signal) -> bool {
        self.pending_signals & 1 << (signal.as_raw() - 1) != 0
    }
}

fn is_hidden_or_gone(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied)
}

/// Asks the kernel alone, and never a file system's daemon.
fn identity(path: &Path) -> io::Result<Identity> {
    let found = rustix::fs::statx(CWD, path, AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT, StatxFlags::INO)?;
    Ok((found.stx_dev_major, found.stx_dev_minor, found.stx_ino))
}

impl Proc {
    pub fn new() -> Self {
        let own = std::process::id();
        let is_ours = fs::read_link("/proc/self").is_ok_and(|link| link == Path::new(&own.to_string()));
        Self { is_usable: is_ours && Status::of(own).is_ok(), device: OnceLock::new() }
    }

    /// Learns how the mount's files can be recognised.
    pub fn mounted_on(&self, folder: &Path) -> io::Result<()> {
        let (major, minor, _) = identity(folder)?;
        self.device.get_or_init(|| (major, minor));
        Ok(())
    }
}

impl Processes for Proc {
    fn inspect(&self, thread: u32) -> Closer {
        if thread == 0 || !self.is_usable {
            return Closer::Unseen;
        }
        let inspect = || {
            let status = Status::of(thread)?;
            let fate = fate(thread, &status)?;
            io::Result::Ok(Closer::Seen { process: status.process, parent: status.parent, fate })
        };
        match inspect() {
            Ok(closer) => closer,
            // A thread cannot end while its call waits, so `/proc` is hiding it.
            Err(error) if is_hidden_or_gone(&error) => Closer::Unseen,
            Err(_) => Closer::Unknown,
        }
    }

    fn holding(&self, question: Question, file: Ino) -> BoxFuture<'static, Option<Holding>> {
        let Some(&(major, minor)) = self.device.get() else { return future::ready(None).boxed() };
        on_own_thread(move || holding(question, (major, minor, file.0))).map(Option::flatten).boxed()
    }

    fn is_making(&self, thread: u32, name: &str) -> BoxFuture<'static, bool> {
        if !self.is_usable || thread == 0 {
            return future::ready(false).boxed();
        }
        if making::is_copier(thread) {
            return future::ready(true).boxed();
        }
        let path = call_and_arguments(thread).and_then(|(call, arguments)| making::new_path(call, &arguments));
        let Some(address) = path else { return future::ready(false).boxed() };
        let name = name.to_owned();
        on_own_thread(move || making::ends_with(thread, address, &name)).map(|found| found == Some(true)).boxed()
    }

    fn is_deleting(&self, thread: u32) -> bool {
        #[cfg(target_arch = "x86_64")]
        const CALLS: [libc::c_long; 2] = [libc::SYS_unlink, libc::SYS_unlinkat];
        #[cfg(not(target_arch = "x86_64"))]
        const CALLS: [libc::c_long; 1] = [libc::SYS_unlinkat];
        // `rm` looks at a file first, and which call a thread is in shows only with the right to trace it.
        let is_rm = fs::read(format!("/proc/{thread}/comm")).is_ok_and(|name| name == b"rm\n");
        self.is_usable && (is_rm || system_call(thread).is_some_and(|call| CALLS.contains(&call)))
    }

    fn is_renaming(&self, thread: u32) -> bool {
        #[cfg(target_arch = "x86_64")]
        const CALLS: [libc::c_long; 3] = [libc::SYS_rename, libc::SYS_renameat, libc::SYS_renameat2];
        #[cfg(not(target_arch = "x86_64"))]
        const CALLS: [libc::c_long; 1] = [libc::SYS_renameat2];
        self.is_usable && system_call(thread).is_some_and(|call| CALLS.contains(&call))
    }

    fn drops_errors(&self, thread: u32) -> bool {
        self.is_usable && system_call(thread).is_some_and(|call| call != libc::SYS_close)
    }
}

/// None if there is no answer in time.
fn on_own_thread<T: Send + 'static>(look: impl FnOnce() -> T + Send + 'static) -> impl Future<Output = Option<T>> {
    let (sender, answer) = tokio::sync::oneshot::channel();
    let _ = std::thread::Builder::new().name("inspect".into()).spawn(move || sender.send(look()).is_ok());
    async { tokio::time::timeout(PATIENCE, answer).await.ok()?.ok() }
}

/// The call that a thread is waiting in.
fn system_call(thread: u32) -> Option<libc::c_long> {
    Some(call_and_arguments(thread)?.0)
}

fn call_and_arguments(thread: u32) -> Option<(libc::c_long, [u64; 6])> {
    // One that is closing files in `exec` has this locked, and has no program yet.
    Status::of(thread).ok()?.program_kib.filter(|size| *size > 0)?;
    // It may not have gone to sleep yet.
    let mut calls = (0..100).map(|_| read(thread, "syscall")).skip_while(|call| matches!(call, Ok(Syscall::Running)));
    let Syscall::Blocked { syscall_number, argument_registers, .. } = calls.next()?.ok()? else { return None };
    Some((syscall_number, argument_registers))
}

/// Whether `/proc` shows us what it shows only to a debugger.
fn may_trace(thread: u32) -> bool {
    fs::read_link(format!("/proc/{thread}/cwd")).is_ok()
}

fn fate(thread: u32, status: &Status) -> io::Result<Fate> {
    // A process gives up its memory before it closes its files on exit.
    if status.program_kib.is_some() {
        return Ok(Fate::Running);
    }
    let has = |stat: &Stat, flag: StatFlags| stat.flags & flag.bits() != 0;
    let own: Stat = read(thread, "stat")?;
    let leader: Stat = read(status.process, "stat")?;
    let signal = own.exit_code.unwrap_or(0) & 0x7f;
    // Without the right to trace, every exit code reads 0. The flag is public, but when one thread ends the process, the
    // others get it too. The leader is the one that usually does so, and it outlasts them all.
    let was_signalled = || {
        let was_sent = [Signal::KILL, Signal::TERM].into_iter().any(|signal| status.is_pending(signal));
        has(&own, StatFlags::PF_SIGNALED) && (has(&leader, StatFlags::PF_SIGNALED) || was_sent) && !may_trace(thread)
    };
    if signal == 0 && !was_signalled() {
        return Ok(Fate::Exited);
    }
    let was_dismissed = signal == Signal::TERM.as_raw() || (signal == 0 && status.is_pending(Signal::TERM));
    Ok(Fate::Killed { is_fork: has(&leader, StatFlags::PF_FORKNOEXEC), was_dismissed })
}

fn holding(Question { process, is_thorough, wants_heir, .. }: Question, file: Identity) -> Option<Holding> {
    let mut holding = Holding::default();
    let status = match Status::of(process) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Some(holding),
        status => status.ok()?,
    };
    // One that is exiting holds nothing. One without a program is closing files in `exec`, and has `/proc` locked.
    if let Some(program_kib) = status.program_kib {
        if program_kib == 0 || !may_trace(process) {
            return None;
        }
        holding.descriptors = descriptors(process, file).ok()?;
        holding.is_mapped = is_thorough && holding.descriptors == 0 && is_mapped(process, file).ok()?;
    }
    if wants_heir && holding.descriptors == 0 {
        holding.heir = children(process).into_iter().find(|child| match is_thorough {
            true => descriptors(*child, file).is_ok_and(|count| count > 0),
            false => [1, 2].iter().any(|output| writes_to(Path::new(&format!("/proc/{child}/fd/{output}")), file)),
        });
    }
    Some(holding)
}

/// The link's own mode is that of the descriptor.
fn writes_to(descriptor: &Path, file: Identity) -> bool {
    identity(descriptor).is_ok_and(|found| found == file)
        && descriptor.symlink_metadata().is_ok_and(|link| link.mode() & 0o200 != 0)
}

fn descriptors(process: u32, file: Identity) -> io::Result<usize> {
    Ok(fs::read_dir(format!("/proc/{process}/fd"))?.flatten().filter(|entry| writes_to(&entry.path(), file)).count())
}

fn is_mapped(process: u32, file: Identity) -> io::Result<bool> {
    let shared_writable = MMPermissions::SHARED | MMPermissions::WRITE;
    let maps: MemoryMaps = read(process, "maps")?;
    Ok(maps
        .iter()
        .any(|map| (map.dev.0 as u32, map.dev.1 as u32, map.inode) == file && map.perms.contains(shared_writable)))
}

fn children(process: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let lists: String = threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.split_whitespace().filter_map(|child| child.parse().ok()).collect()
}

/// The kernel keeps even a killed process until its request is answered.
pub fn is_being_killed(thread: u32) -> bool {
    Status::of(thread).is_ok_and(|status| status.is_pending(Signal::KILL))
}
