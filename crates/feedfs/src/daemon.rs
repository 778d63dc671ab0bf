//! The life of a mount's process: connect, mount, serve, and unmount on a signal.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use feedfs_core::Settings;
use feedfs_core::fs::Fs;
use feedfs_core::transfer::tier::Tier;
use feedfs_store::{Options, Scheme, Source};
use futures::future::OptionFuture;

use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

use crate::control::Server;
use crate::fuse::{self, Access, Mountpoint, Proc, When};
use crate::monitor::{Monitor, metrics};

/// Threads that write to the local disk.
const DISK_THREADS: usize = 16;

/// For a process that moves a lot of data.
pub fn runtime() -> std::io::Result<Runtime> {
    let threads = DISK_THREADS.max(std::thread::available_parallelism().map_or(0, usize::from));
    tokio::runtime::Builder::new_multi_thread().max_blocking_threads(threads).enable_all().build()
}

pub struct Mount {
    pub source: Source,
    pub store: Options,
    pub shared_cache: Option<(Source, Options)>,
    pub settings: Settings,
    pub access: Access,
    pub metrics_address: Option<SocketAddr>,
    pub at: Mountpoint,
}

impl Mount {
    /// Calls `ready` once the folder is usable, and returns once it is unmounted.
    pub fn run(self, ready: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
        let runtime = runtime()?;
        let outcome = runtime.block_on(self.serve(ready));
        // The control socket must stay open until the process is gone, since `feedfs unmount` waits for it to close.
        std::mem::forget(runtime);
        outcome
    }

    async fn serve(self, ready: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
        self.refuse_loops()?;
        let Self { source, store, shared_cache, mut settings, access, metrics_address, at } = self;
        settings.mountpoint = Some(at.path.clone());
        at.claim()?;
        let store = feedfs_store::connect(&source, &store).await.with_context(|| format!("cannot mount {source}"))?;
        let tier = shared_cache.map(|(source, options)| Tier::connect(source, options, &settings.cache_scope));
        let tier = OptionFuture::from(tier).await.transpose().context("cannot use the shared cache")?;
        let scrapes = OptionFuture::from(metrics_address.map(TcpListener::bind)).await;
        let scrapes = scrapes.transpose().context("cannot listen on --metrics-address")?;
        let (fs, forgotten) = Fs::new(store, tier, &source.prefix, settings, Arc::new(Proc)).await?;
        let control = Server::bind().context("cannot open the control socket")?;
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut hangup = signal(SignalKind::hangup())?;

        let mounted = fuse::mount(fs.clone(), forgotten, &source.to_string(), &at.path, &control.name, &access)?;
        let monitor = Monitor::start(fs.clone(), &source, &at.path);
        tokio::spawn(OptionFuture::from(scrapes.map(|listener| metrics::serve(listener, monitor.clone()))));
        tokio::spawn(control.serve(monitor));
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
        if self.source.scheme == Scheme::File {
            let source = Path::new("/").join(&self.source.prefix);
            let nested = at.starts_with(&source) || source.starts_with(at);
            ensure!(!nested, "{} and {} hold one another; mount on another folder", source.display(), at.display());
        }
        Ok(())
    }
}
