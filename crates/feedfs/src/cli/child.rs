//! A mount that a command makes for its own use, and takes away again whatever happens.

use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::ensure;
use rustix::process::{Pid, Signal, kill_process};
use tokio::signal::unix::{SignalKind, signal};

use crate::fuse::Mountpoint;

/// A daemon with an empty cache, which ends when this is dropped.
pub struct OwnMount {
    pub path: PathBuf,
    daemon: Child,
    _folder: tempfile::TempDir,
}

impl OwnMount {
    /// More flags may be added to it.
    pub fn command(source: &str) -> anyhow::Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["mount", source, "--foreground", "--log-level", "warn"]);
        Ok(command)
    }

    pub fn cache(&self) -> PathBuf {
        self.path.with_file_name("cache")
    }

    /// The mountpoint and the cache go in a new folder in `scratch`.
    pub fn start(mut command: Command, scratch: &Path) -> anyhow::Result<Self> {
        let folder = tempfile::Builder::new().prefix("feedfs-").tempdir_in(scratch)?;
        let path = folder.path().join("mount");
        std::fs::create_dir(&path)?;
        let daemon = command.arg(&path).arg("--cache-dir").arg(folder.path().join("cache")).spawn()?;
        let mut mount = Self { path, daemon, _folder: folder };
        while !Mountpoint::new(&mount.path)?.is_feedfs()? {
            ensure!(mount.daemon.try_wait()?.is_none(), "the bucket could not be mounted");
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(mount)
    }
}

impl Drop for OwnMount {
    fn drop(&mut self) {
        if let Ok(None) = self.daemon.try_wait() {
            let _ = kill_process(Pid::from_child(&self.daemon), Signal::TERM);
            let _ = self.daemon.wait();
        }
        // The folder is about to be deleted, with whatever can be reached through it.
        let _ = Mountpoint::new(&self.path).and_then(|at| at.claim());
    }
}

/// From now on a signal only sets this flag, so that the command can end through an error and clean up.
pub fn interruption() -> anyhow::Result<Arc<AtomicBool>> {
    let (flag, runtime) =
        (Arc::new(AtomicBool::new(false)), tokio::runtime::Builder::new_current_thread().enable_all().build()?);
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        let (mut signals, flag) = (runtime.block_on(async { signal(kind) })?, flag.clone());
        runtime.spawn(async move { flag.store(signals.recv().await.is_some(), Relaxed) });
    }
    std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    Ok(flag)
}
