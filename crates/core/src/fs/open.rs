//! Open files, and the choice of how the kernel reads each one.
//!
//! The kernel fails an open whose mode differs from that of another open of the same inode, so the first open chooses
//! for all that overlap it.

use std::any::Any;
use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::Fs;
use crate::namespace::{File, Ino};
use crate::read::Handle;
use crate::status::KernelPaths;
use crate::{Error, Result, SMALL_FILE};

/// The kernel's registration of a cache file. It holds the file open, and ends when dropped.
pub type Backing = Arc<dyn Any + Send + Sync>;

/// What the kernel can do.
#[derive(Clone, Copy, Default)]
pub struct Kernel {
    pub passthrough: bool,
    pub no_open: bool,
    /// A file that was opened for direct I/O can still be mapped.
    pub direct_mmap: bool,
}

#[derive(Clone)]
pub enum Opened {
    /// Through the page cache, which keeps its pages between opens.
    Cached,
    /// Past the page cache, since the cache file has one of its own. Reads then arrive as the program made them.
    Direct,
    /// The kernel reads the cache file itself.
    Passthrough(Backing),
    /// From now on the kernel should not ask about opens at all.
    NeverAgain,
}

struct OpenFile {
    opens: usize,
    mode: Opened,
    /// Made at the first read, since most opens of a warm file are followed by none.
    handle: Option<Arc<Handle>>,
    reported: bool,
}

#[derive(Default)]
pub struct OpenFiles {
    kernel: Kernel,
    open: HashMap<Ino, OpenFile>,
    passing_through: usize,
    no_open: bool,
    /// How many opens for reading were cached, direct and passed through.
    counts: [u64; 3],
    /// Why the kernel refused a file for passthrough.
    refusal: Option<String>,
}

impl OpenFiles {
    fn count(&mut self, mode: Opened) -> Opened {
        self.counts[match mode {
            Opened::Cached | Opened::NeverAgain => 0,
            Opened::Direct => 1,
            Opened::Passthrough(_) => 2,
        }] += 1;
        mode
    }
}

impl Fs {
    pub(super) fn kernel_paths(&self) -> KernelPaths {
        let files = self.files.lock();
        let [page_cache_opens, direct_opens, passthrough_opens] = files.counts;
        let (path, reason) = match &files.refusal {
            _ if files.no_open => ("no-open", "every file is small, and they all fit in RAM".into()),
            Some(refusal) => ("page cache", format!("passthrough needs CAP_SYS_ADMIN ({refusal})")),
            None if !files.kernel.passthrough => ("page cache", "passthrough needs Linux 6.9".into()),
            None if self.census.exceeds_ram(&self.settings) => {
                ("passthrough", "the data is larger than half of RAM".into())
            }
            None if passthrough_opens + direct_opens > page_cache_opens => {
                ("passthrough", "most files are large".into())
            }
            None if !self.settings.read_only => ("page cache", "the faster no-open path needs --read-only".into()),
            None => ("page cache", "no-open waits until a listing shows only small files that fit in RAM".into()),
        };
        KernelPaths { path: path.into(), reason, page_cache_opens, direct_opens, passthrough_opens }
    }

    pub fn set_kernel(&self, kernel: Kernel) {
        self.files.lock().kernel = kernel;
    }

    pub fn open(&self, ino: Ino, register: impl FnOnce(BorrowedFd) -> io::Result<Backing>) -> Result<Opened> {
        let file = self.file(ino)?;
        if file.is_gone() {
            // The kernel answers this by looking the name up again.
            return Err(Error::Stale);
        }
        self.namespace.note_use(file.folder());
        let (is_large, beyond_ram) = (file.size() > SMALL_FILE, self.census.exceeds_ram(&self.settings));
        let blob = (is_large || beyond_ram).then(|| self.reader.verified_blob(&file)).flatten();

        let files = &mut *self.files.lock();
        if files.no_open || (files.kernel.no_open && files.passing_through == 0 && self.census.allows_no_open()) {
            if !std::mem::replace(&mut files.no_open, true) {
                tracing::info!("kernel path: no-open, since every file is small and they all fit in RAM");
                files.open.clear();
            }
            return Ok(Opened::NeverAgain);
        }
        if let Some(open) = files.open.get_mut(&ino) {
            open.opens += 1;
            let mode = open.mode.clone();
            return Ok(files.count(mode));
        }
        let backing = blob
            .as_ref()
            .filter(|_| files.kernel.passthrough && !file.is_held() && !file.is_gone())
            .map(|blob| register(blob.as_fd()));
        if let Some(Err(error)) = backing.as_ref().filter(|backing| backing.as_ref().is_err_and(is_lasting)) {
            tracing::info!("kernel path: the page cache, since passthrough is not allowed ({error})");
            (files.kernel.passthrough, files.refusal) = (false, Some(error.to_string()));
        }
        let mode = match backing {
            Some(Ok(backing)) => Opened::Passthrough(backing),
            _ if files.kernel.direct_mmap && (beyond_ram || (is_large && blob.is_none())) => Opened::Direct,
            _ => Opened::Cached,
        };
        files.passing_through += usize::from(matches!(mode, Opened::Passthrough(_)));
        files.open.insert(ino, OpenFile { opens: 1, mode: mode.clone(), handle: None, reported: false });
        self.draft(&file).into_iter().for_each(|draft| draft.set_readers_open(true));
        Ok(files.count(mode))
    }

    /// Counts an open for writing. It fails while the kernel is reading the inode by passthrough.
    pub(super) fn add_writer(&self, ino: Ino, reads: bool) -> Option<Opened> {
        let files = &mut *self.files.lock();
        let open =
            files.open.entry(ino).or_insert(OpenFile { opens: 0, mode: Opened::Cached, handle: None, reported: true });
        if let Opened::Passthrough(_) = open.mode {
            return None;
        }
        open.opens += 1;
        // Older kernels do not drop the pages that a direct write makes wrong.
        Some(if files.kernel.direct_mmap && !reads { Opened::Direct } else { Opened::Cached })
    }

    pub(super) fn tell_draft_of_readers(&self, ino: Ino) {
        let files = self.files.lock();
        let draft = self.writer.as_ref().and_then(|writer| writer.draft(ino));
        draft.into_iter().for_each(|draft| draft.set_readers_open(files.open.contains_key(&ino)));
    }

    /// Whether some program has the file open, and may still need its bytes from here.
    pub(super) async fn is_read_through_daemon(&self, file: &File) -> bool {
        let is_open =
            || self.files.lock().open.get(&file.ino()).is_some_and(|open| !matches!(open.mode, Opened::Passthrough(_)));
        if is_open() && file.size() > SMALL_FILE {
            // The kernel reports a last close a moment after it has returned, and a large copy is worth the wait.
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        is_open()
    }

    pub async fn read(self: &Arc<Self>, ino: Ino, range: Range<u64>) -> Result<Vec<Bytes>> {
        let file = self.file(ino)?;
        match self.read_version(file.clone(), range.clone()).await {
            // This mount has renamed or deleted it meanwhile.
            Err(Error::Stale) if self.file(ino).is_ok_and(|now| !now.is(&file) || now.is_held()) => {
                self.read_version(self.file(ino)?, range).await
            }
            outcome => outcome,
        }
    }

    async fn read_version(self: &Arc<Self>, file: File, range: Range<u64>) -> Result<Vec<Bytes>> {
        if let Some(draft) = self.draft(&file) {
            return draft.read(range).await;
        }
        let ino = file.ino();
        let handle = match self.files.lock().open.get_mut(&ino) {
            Some(open) => {
                open.handle.take_if(|handle| !handle.opened_as.is(&file));
                open.handle.get_or_insert_with(|| Arc::new(self.reader.open(&file, true))).clone()
            }
            None => Arc::new(self.reader.open(&file, false)),
        };
        let parts = handle.read(range.clone()).await?;
        if handle.is_consumed_by(&range) {
            let reported = self.files.lock().open.get_mut(&ino).map(|open| std::mem::replace(&mut open.reported, true));
            if reported != Some(true) {
                self.consumed(file, false);
            }
        }
        Ok(parts)
    }

    pub fn release(self: &Arc<Self>, ino: Ino) {
        let mut files = self.files.lock();
        let Some(open) = files.open.get_mut(&ino) else { return };
        open.opens -= 1;
        let Some(open) = (open.opens == 0).then(|| files.open.remove(&ino)).flatten() else { return };
        let passed_through = matches!(open.mode, Opened::Passthrough(_));
        files.passing_through -= usize::from(passed_through);
        drop(files);
        self.tell_draft_of_readers(ino);
        // Reads that the kernel serves by itself are not seen. A file that was read before is taken to be read again.
        if let Some(file) = self.file(ino).ok().filter(|file| !open.reported && (passed_through || file.was_consumed()))
        {
            self.consumed(file, !passed_through && open.handle.is_none());
        }
    }

    fn consumed(self: &Arc<Self>, file: File, from_ram: bool) {
        if file.consume() {
            self.count_first_read(&file);
        }
        self.prefetcher.read(file, from_ram);
    }
}

/// Passthrough needs privileges, and a cache on a file system that is not stacked too deep.
fn is_lasting(error: &io::Error) -> bool {
    !matches!(rustix::io::Errno::from_io_error(error), Some(rustix::io::Errno::NOMEM | rustix::io::Errno::NOSPC))
}
