//! Opening a file for reading, and the choice of how the kernel reads it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use super::Fs;
use super::inodes::{Admission, Mode};
use super::passthrough::{Backing, Passed};
use crate::cache::Blob;
use crate::meters::Counter;
use crate::namespace::{Entry, File, Ino};
use crate::policy::kernel_path::{Facts, Kernel};
use crate::policy::text::Name;
use crate::status::KernelPaths;
use crate::write::Draft;
use crate::{Error, Result, SMALL_FILE};

pub enum Opened {
    /// Through the page cache, which keeps its pages between opens.
    Cached,
    /// Past the page cache, since the cache file has one of its own. Reads then arrive as the program made them.
    Direct,
    /// The kernel reads the cache file itself.
    Passthrough(Backing),
    /// Reads and writes come to the daemon, and only a mapping goes to that file.
    DirectOverPassthrough(Backing),
}

pub enum Opening {
    Opened(Opened),
    /// From now on the kernel should not ask about opens at all.
    Unneeded,
    /// It has not been opened. The name is about to lead elsewhere.
    Replaced(Replacement),
}

pub struct Replacement(pub(super) Arc<Draft>);

impl Replacement {
    /// Once this has the error for the open, looking the name up again finds what is there now.
    pub async fn finished(self) -> Error {
        drop(self.0.turn.lock().await);
        Error::Stale
    }
}

#[derive(Default)]
pub struct Paths {
    kernel: OnceLock<Kernel>,
    is_no_open: AtomicBool,
    /// Why the kernel refused a file for passthrough.
    refusal: OnceLock<String>,
    passing_through: Arc<AtomicU64>,
    /// Opens for reading.
    cached: Counter,
    direct: Counter,
    passed: Counter,
}

impl Paths {
    /// The kernel offers passthrough to any daemon, and refuses it only when an ordinary user's tries it.
    pub fn may_pass_through(&self) -> bool {
        self.kernel().passthrough && self.refusal.get().is_none() && rustix::process::geteuid().is_root()
    }

    pub fn kernel(&self) -> Kernel {
        self.kernel.get().copied().unwrap_or_default()
    }
}

impl Fs {
    pub fn set_kernel(&self, kernel: Kernel) {
        let _ = self.paths.kernel.set(kernel);
    }

    pub(super) fn kernel_paths(&self) -> KernelPaths {
        let Paths { is_no_open, refusal, cached, direct, passed, .. } = &self.paths;
        let (path, reason) = match refusal.get() {
            _ if is_no_open.load(Relaxed) => ("no-open", "every file is small, and they all fit in RAM".into()),
            Some(refusal) => ("page cache", format!("passthrough needs CAP_SYS_ADMIN ({refusal})")),
            None if !self.paths.kernel().passthrough => ("page cache", "passthrough needs Linux 6.9".into()),
            None if self.census.exceeds_ram(&self.settings) => {
                ("passthrough", "the data is larger than half of RAM".into())
            }
            None if passed.get() + direct.get() > cached.get() => ("passthrough", "most files are large".into()),
            None if !self.settings.read_only => ("page cache", "the faster no-open path needs --read-only".into()),
            None => ("page cache", "no-open waits until a listing shows only small files that fit in RAM".into()),
        };
        KernelPaths {
            path: path.into(),
            reason,
            page_cache_opens: cached.get(),
            direct_opens: direct.get(),
            passthrough_opens: passed.get(),
        }
    }

    /// To be called before each [`Fs::open`]. It asks the bucket whether the inode is still what its name leads to,
    /// unless that is known well enough.
    pub async fn prepare_open(&self, ino: Ino, thread: u32) -> Result<()> {
        let file = self.file(ino)?;
        self.reader.expect_open(&file);
        self.namespace.reach(&Entry::File(file.clone()), thread).await?;
        if file.size() > SMALL_FILE {
            self.inodes.with_open(ino, |open| open.paging.opened_by(thread));
        }
        self.secure_bytes(&file).await
    }

    /// Whether [`Fs::prepare_open`] is going to fetch the file.
    pub fn opens_cold(&self, ino: Ino) -> bool {
        self.file(ino).is_ok_and(|file| self.lacks_bytes(&file))
    }

    fn lacks_bytes(&self, file: &File) -> bool {
        // One that has been read, or written here, may be in the kernel's pages.
        let is_unread = !file.was_consumed() && !Entry::File(file.clone()).has_moved() && !file.has_changes();
        self.settings.is_close_to_open && is_unread && file.size() <= SMALL_FILE && !self.reader.has(file)
    }

    /// Fetches a small file before its first read would. If its version is gone, a read could only fail, whereas the
    /// kernel repeats an open with the new one.
    pub(super) async fn secure_bytes(&self, file: &File) -> Result<()> {
        if !self.lacks_bytes(file) {
            return Ok(());
        }
        match self.reader.open(file, false).read(0..1).await {
            Err(error) if matches!(error, Error::Stale) || error.may_pass() => Err(error),
            // The read reports a refusal.
            _ => Ok(()),
        }
    }

    /// An error of `Stale` makes the kernel look the name up again. `register` hands the kernel a file for passthrough.
    pub fn open(&self, ino: Ino, register: impl FnOnce(BorrowedFd) -> io::Result<Backing>) -> Result<Opening> {
        let file = self.file(ino)?;
        if file.is_gone() {
            return Err(Error::Stale);
        }
        self.namespace.note_use(file.folder());
        if self.takes_no_opens(&file) {
            return Ok(Opening::Unneeded);
        }
        let mode = match self.inodes.add_reader(&file, &self.choose_mode(&file, register)) {
            Admission::Admitted(mode) => mode,
            Admission::Doomed(draft) => return Ok(Opening::Replaced(Replacement(draft))),
        };
        if !self.is_still_named(&file) {
            self.inodes.remove_open(ino, None);
            return Err(Error::Stale);
        }
        let (opened, count) = match mode {
            Mode::Cached => (Opened::Cached, &self.paths.cached),
            Mode::Direct => (Opened::Direct, &self.paths.direct),
            Mode::Passthrough(passed) => (Opened::Passthrough(passed.backing.clone()), &self.paths.passed),
        };
        count.add(1);
        Ok(Opening::Opened(opened))
    }

    /// For an inode that has just been counted as open.
    pub(super) fn is_still_named(&self, file: &File) -> bool {
        // This mount may have published or renamed it a moment ago.
        self.namespace.confirm(file) || self.file(file.ino()).is_ok_and(|now| self.namespace.confirm(&now))
    }

    fn takes_no_opens(&self, file: &File) -> bool {
        let paths = &self.paths;
        if paths.is_no_open.load(Relaxed) {
            return true;
        }
        if !paths.kernel().no_open || !self.census.allows_no_open() || paths.passing_through.load(Relaxed) > 0 {
            return false;
        }
        if !self.namespace.is_surely_data(file) {
            return false;
        }
        if paths.is_no_open.swap(true, SeqCst) {
            return true;
        }
        tracing::info!("kernel path: no-open, since every file is small and they all fit in RAM");
        self.inodes.remove_all_opens();
        true
    }

    fn choose_mode(&self, file: &File, register: impl FnOnce(BorrowedFd) -> io::Result<Backing>) -> Mode {
        let is_beyond_ram = self.census.exceeds_ram(&self.settings);
        let mut facts =
            Facts { is_large: file.size() > SMALL_FILE, is_beyond_ram, is_cached: false, is_paged: file.is_paged() };
        if facts.suit_passthrough()
            && let Some(blob) = self.reader.verified_blob(file)
        {
            facts.is_cached = true;
            if let Some(passed) = self.pass_through(file, blob, register) {
                return Mode::Passthrough(Arc::new(passed));
            }
        }
        if facts.suit_direct_io(self.paths.kernel()) { Mode::Direct } else { Mode::Cached }
    }

    fn pass_through(
        &self,
        file: &File,
        blob: Blob,
        register: impl FnOnce(BorrowedFd) -> io::Result<Backing>,
    ) -> Option<Passed> {
        let paths = &self.paths;
        let is_writable = !self.settings.read_only;
        let lacks_descriptors =
            is_writable && paths.passing_through.load(Relaxed) >= self.settings.limits.descriptors / 4;
        // Its readers could not follow a log as it grows.
        let is_log = Name::of(file.name()) == Name::Log;
        // Nor can passthrough be mixed with no-open, which another thread may be switching to.
        let is_ruled_out = paths.refusal.get().is_some() || self.census.allows_no_open();
        if !paths.kernel().passthrough || is_ruled_out || lacks_descriptors || is_log {
            return None;
        }
        match register(blob.as_fd()) {
            Ok(backing) => Some(Passed::new(backing, is_writable.then_some(blob), &paths.passing_through)),
            Err(error) => {
                if is_lasting(&error) && paths.refusal.set(error.to_string()).is_ok() {
                    tracing::info!("kernel path: the page cache, since passthrough is not allowed ({error})");
                }
                None
            }
        }
    }
}

/// Passthrough needs privileges, and a cache on a file system that is not stacked too deep.
fn is_lasting(error: &io::Error) -> bool {
    !matches!(rustix::io::Errno::from_io_error(error), Some(rustix::io::Errno::NOMEM | rustix::io::Errno::NOSPC))
}
