//! The life of a mount's process: connect, mount, serve, and unmount on a signal.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use feedfs_core::Settings;
use feedfs_core::fs::{Fs, LocalDisk, Surroundings};
use feedfs_core::transfer::tier::Tier;
use feedfs_store::{ListFrom, ListRequest, Options, Scheme, Source, Store};
use futures::future::OptionFuture;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

use crate::control::Server;
use crate::fuse::{self, Access, Mountpoint, Proc, When};
use crate::logging;
use crate::monitor::{Monitor, metrics};

/// Threads that write to the local disk.
const DISK_THREADS: usize = 16;

const COLLECT_EVERY: Duration = Duration::from_secs(1);
/// For a request that only serves a warning.
const REMARK_PATIENCE: Duration = Duration::from_secs(2);

/// For a process that moves a lot of data.
pub fn runtime() -> std::io::Result<Runtime> {
    let threads = DISK_THREADS.max(std::thread::available_parallelism().map_or(0, usize::from));
    tokio::runtime::Builder::new_multi_thread()
        .thread_name("runtime")
        .max_blocking_threads(threads)
        .enable_all()
        .build()
}

/// The allocator gives memory back only while it is being called, and each thread only its own.
async fn give_memory_back() {
    let workers = tokio::runtime::Handle::current().metrics().num_workers();
    let mut ticks = tokio::time::interval(COLLECT_EVERY);
    loop {
        ticks.tick().await;
        for _ in 0..workers {
            tokio::spawn(async { mimalloc::collect(false) });
        }
    }
}

/// The tools that feedfs replaces take these for rotating their log or for diagnostics, so scripts send them.
fn outlast_harmless_signals() -> std::io::Result<()> {
    for kind in [SignalKind::hangup(), SignalKind::user_defined1(), SignalKind::user_defined2()] {
        let mut signals = signal(kind)?;
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                logging::reopen();
            }
        });
    }
    Ok(())
}

async fn remark_on_bucket(store: &dyn Store, source: &Source, settings: &Settings) {
    if let Some(caveat) = store.connection().caveat.as_ref().filter(|_| !settings.read_only) {
        tracing::warn!("{caveat}");
    }
    if source.prefix.is_empty() {
        return;
    }
    let request = ListRequest { prefix: source.prefix.clone(), deep: false, from: ListFrom::Start, limit: 1 };
    if let Ok(Ok(page)) = tokio::time::timeout(REMARK_PATIENCE, store.list(&request)).await
        && page.items.is_empty()
        && page.marked.is_empty()
        && page.next.is_none()
    {
        tracing::warn!("there is nothing below {source}; check its spelling, unless it is new");
    }
}

pub struct Mount {
    pub source: Source,
    /// For the mount table.
    pub name: String,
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
        outlast_harmless_signals()?;
        let Self { source, name, store, shared_cache, mut settings, access, metrics_address, at } = self;
        settings.mountpoint = Some(at.path.clone());
        at.claim()?;
        let store = feedfs_store::connect(&source, &store).await.with_context(|| format!("cannot mount {source}"))?;
        let source = source.as_pinned_by(store.connection());
        remark_on_bucket(&*store, &source, &settings).await;
        let tier = shared_cache.map(|(source, options)| Tier::connect(source, options, &settings.cache_scope));
        let tier = OptionFuture::from(tier).await.transpose().context("cannot use the shared cache")?;
        let scrapes = OptionFuture::from(metrics_address.map(TcpListener::bind)).await;
        let scrapes = scrapes.transpose().context("cannot listen on --metrics-address")?;
        let processes = Arc::new(Proc::new());
        let surroundings = Surroundings { processes: processes.clone(), disk: Arc::new(LocalDisk) };
        let backing: Vec<_> = settings.cache_dirs.iter().chain([&settings.staging_dir]).cloned().collect();
        let fs = Fs::new(store, tier, &source.prefix, settings, surroundings).await?;
        let control = Server::bind().context("cannot open the control socket")?;
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);

        let mounted = fuse::mount(fs.clone(), &name, &at.path, &control.name, &access, &backing)?;
        processes.mounted_on(&at.path).context("cannot find the new mount")?;
        let monitor = Monitor::start(fs.clone(), &source, &at.path);
        tokio::spawn(OptionFuture::from(scrapes.map(|listener| metrics::serve(listener, monitor.clone()))));
        tokio::spawn(control.serve(monitor));
        tokio::spawn(give_memory_back());
        ready()?;
        tracing::info!("mounted {source} on {}", at.path.display());
        let (ended, served) = tokio::sync::oneshot::channel();
        std::thread::Builder::new().name("serve".into()).spawn(|| drop(ended.send(mounted.serve())))?;
        let signalled = futures::future::select_all([terminate.recv(), interrupt.recv()].map(Box::pin));
        let (outcome, is_in_use) = tokio::select! {
            outcome = served => (outcome.context("the threads that serve the kernel have failed").flatten(), false),
            _ = signalled => (at.unmount(When::Now), true),
        };
        fs.close(is_in_use).await;
        tracing::info!("unmounted; hidden keys: {}", fs.status().await.hidden_keys);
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
