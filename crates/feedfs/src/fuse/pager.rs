//! Has the kernel read a file into its page cache, ahead of a program's faults.
//!
//! A process of its own does that, by opening the file and advising the kernel, which takes no privileges. The daemon
//! must neither use its own mount nor push pages with `FUSE_NOTIFY_STORE`. Both wait for answers that only the daemon can
//! give, so if it were killed meanwhile it could never end, and its mount would hang.

use std::fs::File;
use std::num::NonZero;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{io, thread};

use anyhow::ensure;
use feedfs_core::fs::PageIn;
use rustix::fs::{Advice, OFlags, fadvise};
use tokio::process::Command;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

const AT_ONCE: usize = 8;
/// The most that the kernel reads for one piece of advice, in a file that is read in order.
const STEP: NonZero<u64> = NonZero::new(256 << 10).unwrap();
/// How many steps may be under way.
const AHEAD: u64 = 128;
const MOST_THREADS: usize = 4;

#[derive(clap::Args)]
pub struct Pager {
    path: PathBuf,
    ino: u64,
    from: u64,
}

impl Pager {
    pub fn run(self) -> anyhow::Result<()> {
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let file = File::options().read(true).custom_flags(flags.bits() as i32).open(&self.path)?;
        let found = file.metadata()?;
        ensure!(found.ino() == self.ino, "its name leads to another file now");
        fadvise(&file, 0, None, Advice::Sequential)?;
        let steps = found.len().div_ceil(STEP.get());
        let offset_of = |step: u64| (self.from / STEP + step) % steps * STEP.get();
        let next = AtomicU64::new(0);
        let advise = || -> io::Result<()> {
            loop {
                let step = next.fetch_add(1, Relaxed);
                if step >= steps {
                    return Ok(());
                }
                if step >= AHEAD {
                    file.read_at(&mut [0], offset_of(step - AHEAD))?;
                }
                fadvise(&file, offset_of(step), Some(STEP), Advice::WillNeed)?;
            }
        };
        // The thread that advises also gets the pages, which is most of the work.
        let threads = thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
        thread::scope(|scope| {
            for _ in 1..threads {
                scope.spawn(advise);
            }
            Ok(advise()?)
        })
    }
}

/// Returns what starts a pager for a file of the mount at `root`.
pub fn starter(root: &Path) -> impl Fn(PageIn) + use<> {
    let root = root.to_owned();
    let runtime = Handle::current();
    let turns = Arc::new(Semaphore::new(AT_ONCE));
    move |PageIn { path, ino, from, process, is_wanted }| {
        // Unlike its path, this still leads to the same program after an upgrade.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("feedfs").arg("page-in").arg(root.join(&path)).args([ino.0.to_string(), from.to_string()]);
        command.env_clear().stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
        let turns = turns.clone();
        let page_in = async move {
            let _turn = turns.acquire().await;
            let outcome = match command.spawn() {
                Ok(mut child) => {
                    child.id().inspect(|id| _ = process.set(*id));
                    child.wait().await
                }
                Err(error) => Err(error),
            };
            tracing::debug!("reading {path:?} into the page cache has ended: {outcome:?}");
        };
        runtime.spawn(async move {
            tokio::select! {
                () = page_in => {}
                _ = is_wanted => {}
            }
        });
    }
}
