//! The mounter: one `feedfs mount` for each published volume, within the node's budgets for cache and memory.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytesize::ByteSize;
use feedfs_core::{Limits, is_in_ram, private_file};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;

use super::orders::{self, Action, Health, Mismatch, Order, Volume};
use crate::control::Client;
use crate::fuse::{Mountpoint, When};
use crate::settings::Size;

/// A daemon would take its share of the whole mounter's memory, which other volumes need too.
const TRANSFER_BYTES: u64 = 400 << 20;
const INDEX_BYTES: u64 = 256 << 20;
/// The rest of the mounter's environment is kept from the daemons.
const INHERITED: [&str; 15] = [
    "PATH",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "SSL_CERT_FILE",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_STS_REGIONAL_ENDPOINTS",
    "AWS_USE_FIPS_ENDPOINT",
    "AWS_USE_DUALSTACK_ENDPOINT",
    "AWS_REQUEST_CHECKSUM_CALCULATION",
    "AWS_EC2_METADATA_DISABLED",
    "AWS_ENDPOINT_URL_STS",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AZURE_AUTHORITY_HOST",
];

#[derive(clap::Args)]
#[command(next_help_heading = "Mounter")]
pub struct Storage {
    /// A folder on the node's boot disk, for unsent writes and by default for the cache
    #[arg(long, value_name = "DIR", default_value = "/var/lib/feedfs")]
    state_dir: PathBuf,
    /// Cache on the disks that are mounted on the folders that match, if there are any. Repeat it for more
    #[arg(long, value_name = "GLOB")]
    cache_disks: Vec<String>,
    /// For all of the node's volumes together
    #[arg(long, value_name = "SIZE", default_value = "-1", allow_hyphen_values = true)]
    cache_size: Size,
    /// More flags for every mount
    #[arg(last = true)]
    flags: Vec<String>,
}

impl Storage {
    fn cache_folders(&self) -> anyhow::Result<Vec<PathBuf>> {
        let device = |path: &Path| path.metadata().map(|found| found.dev()).ok();
        let mut folders = Vec::new();
        for pattern in &self.cache_disks {
            let disks =
                glob::glob(pattern)?.flatten().filter(|path| path.is_dir() && device(path) != device(&path.join("..")));
            folders.extend(disks.map(|disk| disk.join("feedfs")));
        }
        Ok(if folders.is_empty() { vec![self.state_dir.join("cache")] } else { folders })
    }
}

struct Daemon {
    child: Child,
    /// Holds its credentials.
    folder: TempDir,
    is_read_only: bool,
    _memory: OwnedSemaphorePermit,
}

type Slot = Arc<tokio::sync::Mutex<Option<Daemon>>>;

struct Mounter {
    storage: Storage,
    caches: Vec<PathBuf>,
    /// In MiB.
    memory: Arc<Semaphore>,
    slots: Mutex<HashMap<PathBuf, Slot>>,
    /// The volumes whose daemon has died. Their pods' containers keep the dead mount, whatever is mounted afterwards.
    died: Mutex<HashSet<PathBuf>>,
}

pub async fn serve(storage: Storage, socket: &Path) -> anyhow::Result<()> {
    let (caches, memory) = (storage.cache_folders()?, feedfs_core::memory());
    let in_ram =
        if caches.iter().any(|folder| is_in_ram(folder)) { storage.cache_size.0.unwrap_or(memory / 4) } else { 0 };
    let for_daemons = memory.saturating_sub(in_ram);
    tracing::info!("caching in {caches:?}; {} of memory is for mounts", ByteSize(for_daemons));
    let memory = Arc::new(Semaphore::new((for_daemons >> 20) as usize));
    let mounter = Arc::new(Mounter { storage, caches, memory, slots: Mutex::default(), died: Mutex::default() });
    let (listener, mut terminate) = (orders::listen(socket)?, signal(SignalKind::terminate())?);
    loop {
        tokio::select! {
            accepted = listener.accept() => drop(tokio::spawn(mounter.clone().converse(accepted?.0))),
            _ = terminate.recv() => break,
        }
    }
    let slots: Vec<_> = mounter.slots.lock().values().cloned().collect();
    futures::future::join_all(slots.iter().map(async |slot| stop(slot.lock().await.take()).await)).await;
    Ok(())
}

/// On this signal a daemon unmounts, and finishes its uploads.
async fn stop(daemon: Option<Daemon>) {
    let Some(mut daemon) = daemon else { return };
    if let Some(pid) = daemon.child.id().and_then(|id| Pid::from_raw(id as i32)) {
        let _ = kill_process(pid, Signal::TERM);
    }
    let _ = daemon.child.wait().await;
}

fn write_files(folder: &Path, volume: &Volume) -> std::io::Result<()> {
    volume.files.iter().try_for_each(|(name, text)| {
        private_file().create(true).truncate(true).open(folder.join("new"))?.write_all(text.as_bytes())?;
        std::fs::rename(folder.join("new"), folder.join(name))
    })
}

impl Mounter {
    /// An order is carried out to its end, even if the plugin has gone meanwhile.
    async fn converse(self: Arc<Self>, mut stream: UnixStream) -> anyhow::Result<()> {
        let outcome = async { self.carry_out(orders::receive(&mut stream).await?).await }.await;
        orders::send(&mut stream, &outcome.map_err(|error| format!("{error:#}"))).await
    }

    async fn carry_out(&self, Order { target, action }: Order) -> anyhow::Result<Health> {
        let slot = {
            let mut slots = self.slots.lock();
            slots.retain(|_, slot| Arc::strong_count(slot) > 1 || slot.try_lock().is_ok_and(|daemon| daemon.is_some()));
            slots.entry(target.clone()).or_default().clone()
        };
        let mut daemon = slot.lock().await;
        daemon.take_if(|daemon| !matches!(daemon.child.try_wait(), Ok(None)));
        // The mount that it has left is the evidence, also for a mounter that has been restarted since.
        if daemon.is_none() && Mountpoint::new(&target).is_ok_and(|at| at.is_feedfs().unwrap_or(false)) {
            self.died.lock().insert(target.clone());
        }
        let has_died = self.died.lock().contains(&target);
        match (action, &*daemon) {
            (Action::Mount(volume), Some(running)) if running.is_read_only != volume.is_read_only() => {
                return Ok(Health { mismatch: Some(Mismatch::OtherAccess), ..Health::default() });
            }
            (Action::Mount(volume), Some(running)) => write_files(running.folder.path(), &volume)?,
            (Action::Mount(volume), None) => *daemon = Some(self.mount(&target, volume).await?),
            (Action::Check, Some(_)) if has_died => {
                let problem =
                    "its daemon has ended and been replaced; restart the pod, whose containers have the old mount";
                return Ok(Health { problem: Some(problem.into()), ..Health::default() });
            }
            (Action::Check, Some(_)) => return Ok(spawn_blocking(move || check(&target)).await?),
            (Action::Check, None) if !has_died => {
                return Ok(Health { mismatch: Some(Mismatch::NotPublished), ..Health::default() });
            }
            (Action::Check, None) => {
                return Ok(Health { problem: Some("its daemon has ended".into()), ..Health::default() });
            }
            (Action::Unmount, _) => {
                stop(daemon.take()).await;
                remove(&target)?;
                self.died.lock().remove(&target);
            }
        }
        Ok(Health::default())
    }

    async fn mount(&self, target: &Path, volume: Volume) -> anyhow::Result<Daemon> {
        let index = volume.index_bytes.unwrap_or(INDEX_BYTES);
        let limits = Limits::default().with_transfer_memory(volume.transfer_bytes.unwrap_or(TRANSFER_BYTES));
        let needed = u32::try_from((limits.daemon_memory() >> 20) + (index >> 20)).unwrap_or(u32::MAX);
        let memory = self.memory.clone().try_acquire_many_owned(needed).ok().with_context(|| {
            format!(
                "this volume takes {needed} MiB, and the node's mounter has {} left; raise the chart's memory",
                self.memory.available_permits()
            )
        })?;
        let is_read_only = volume.is_read_only();
        remove(target)?;
        std::fs::create_dir(target)?;
        let folder = TempDir::new()?;
        write_files(folder.path(), &volume)?;

        let cache_size = if volume.is_cached {
            self.storage.cache_size.0.map_or("-1".into(), |size| size.to_string())
        } else {
            "0".into()
        };
        let mut command = Command::new(std::env::current_exe()?);
        command.args([
            "mount",
            "--foreground",
            &format!("--cache-size={cache_size}"),
            &format!("--index-size={index}"),
            &format!("--transfer-memory={}", limits.transfer_memory),
        ]);
        // A later mount finishes what a crashed one left, so no namespace may find another's.
        command.arg("--staging-dir").arg(self.storage.state_dir.join("unsent").join(&volume.namespace));
        command.args(self.caches.iter().flat_map(|cache| ["--cache-dir".as_ref(), cache.as_os_str()]));
        command.args(&self.storage.flags).args(&volume.flags).args(["--", &volume.source]).arg(target);
        command.env_clear().envs(std::env::vars().filter(|(name, _)| INHERITED.contains(&name.as_str())));
        command.envs(&volume.variables).env("HOME", folder.path()).current_dir(folder.path());
        let mut child = command.stdin(Stdio::null()).stderr(Stdio::piped()).spawn()?;

        let mut lines = BufReader::new(child.stderr.take().context("the daemon has no log")?).lines();
        let log = tokio::spawn(async move {
            let mut last = String::new();
            while let Ok(Some(line)) = lines.next_line().await {
                eprintln!("{}/{} {line}", volume.namespace, volume.pod);
                last = line;
            }
            last
        });
        while !Mountpoint::new(target)?.is_feedfs()? {
            if child.try_wait()?.is_some() {
                bail!(log.await?);
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(Daemon { child, folder, is_read_only, _memory: memory })
    }
}

/// Detaches whatever is left on the folder, such as the mount of a daemon that died, and removes it.
fn remove(target: &Path) -> anyhow::Result<()> {
    let Ok(at) = Mountpoint::new(target) else { return Ok(()) };
    while at.is_feedfs()? {
        at.unmount(When::Now)?;
    }
    let removed = std::fs::remove_dir(target);
    ensure!(removed.is_ok() || !target.exists(), "cannot remove {}: {removed:?}", target.display());
    Ok(())
}

fn check(target: &Path) -> Health {
    let report = match Client::connect(target).and_then(|daemon| daemon.status()) {
        Ok(report) => report,
        // The kubelet only logs an error, and shows a problem on the pod.
        Err(error) => return Health { problem: Some(format!("{error:#}")), ..Health::default() },
    };
    let problem = report.store_is_failing.then(|| "the store is failing or throttling".into());
    Health {
        problem,
        cached_bytes: report.status.cached_bytes,
        cache_capacity_bytes: report.status.cache_capacity_bytes,
        mismatch: None,
    }
}
