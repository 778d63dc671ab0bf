//! The life of a mount's process: connect, mount, serve, and unmount on a signal.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use feedfs_core::Settings;
use feedfs_core::fs::Fs;
use feedfs_store::{S3Options, Source};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use crate::control::Server;
use crate::fuse::{self, Mountpoint, Proc, When};

/// Threads that write to the cache disk.
const DISK_THREADS: usize = 16;

pub struct Mount {
    pub source: Source,
    pub s3: S3Options,
    pub settings: Settings,
    pub at: Mountpoint,
}

impl Mount {
    /// Calls `ready` once the folder is usable, and returns once it is unmounted.
    pub fn run(self, ready: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        let threads = DISK_THREADS.max(std::thread::available_parallelism().map_or(0, usize::from));
        let runtime = tokio::runtime::Builder::new_multi_thread().max_blocking_threads(threads).enable_all().build()?;
        let outcome = runtime.block_on(self.serve(ready));
        // The control socket must stay open until the process is gone, since `feedfs unmount` waits for it to close.
        std::mem::forget(runtime);
        outcome
    }

    async fn serve(self, ready: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
        self.refuse_loops()?;
        let Self { source, s3, mut settings, at } = self;
        settings.mountpoint = Some(at.path.clone());
        at.claim()?;
        let store = feedfs_store::connect(&source, &s3).await.with_context(|| format!("cannot mount {source}"))?;
        let (fs, forgotten) = Fs::new(store, source.prefix(), settings, Arc::new(Proc)).await?;
        let control = Server::bind().context("cannot open the control socket")?;
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut hangup = signal(SignalKind::hangup())?;

        let mounted = fuse::mount(fs.clone(), forgotten, &source.to_string(), &at.path, &control.name)?;
        tokio::spawn(control.serve(fs.clone()));
        ready()?;
        tracing::info!("mounted {source} on {}", at.path.display());
        let served = tokio::task::spawn_blocking(|| mounted.serve());
        let signalled = futures::future::select_all([terminate.recv(), interrupt.recv(), hangup.recv()].map(Box::pin));
        let outcome = tokio::select! {
            outcome = served => outcome?,
            _ = signalled => at.unmount(When::Now),
        };
        fs.close().await;
        tracing::info!("unmounted; hidden keys: {}", fs.namespace.hidden_keys());
        outcome
    }

    /// A daemon that reads or writes through its own mount would wait for itself.
    fn refuse_loops(&self) -> anyhow::Result<()> {
        let at = &self.at.path;
        let caches = self.settings.cache_dirs.iter().map(|folder| (folder, "--cache-dir"));
        let staging = (!self.settings.read_only).then_some((&self.settings.staging_dir, "--staging-dir"));
        for (folder, flag) in caches.chain(staging) {
            let existing = folder.ancestors().find_map(|path| path.canonicalize().ok());
            let inside = existing.is_some_and(|path| path.starts_with(at));
            ensure!(!inside, "{} is inside the folder to mount on; pass another {flag}", folder.display());
        }
        if let Source::File { prefix } = &self.source {
            let source = Path::new("/").join(prefix);
            let nested = at.starts_with(&source) || source.starts_with(at);
            ensure!(!nested, "{} and {} hold one another; mount on another folder", source.display(), at.display());
        }
        Ok(())
    }
}
