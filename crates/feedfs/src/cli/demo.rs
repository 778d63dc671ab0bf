//! `feedfs demo`: a few shuffled epochs from local disk, from a plain mount and from a default one.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use feedfs_sim::{Access, BUCKET, Bucket, Link, Sim};
use rustix::process::{Pid, Signal, kill_process};
use tokio::signal::unix::{SignalKind, signal};

use crate::fuse::Mountpoint;

const CLASSES: u32 = 10;
const WORKERS: usize = 8;
const EPOCHS: u64 = 3;

#[derive(clap::Args)]
pub struct Demo {
    /// The size of the dataset. Each file takes 110 KB, twice, of temporary disk space
    #[arg(long, default_value_t = 4000, value_parser = clap::value_parser!(u32).range(10..=100_000))]
    files: u32,
}

impl Demo {
    pub fn run(self) -> anyhow::Result<()> {
        let interrupted = Arc::new(AtomicBool::new(false));
        let _signals = watch_signals(interrupted.clone())?;
        let dataset = format!("train/class{{{CLASSES}}}/{{{}}}.jpg=110KB", self.files / CLASSES).parse()?;
        let sim = Sim::start(Bucket::new(vec![dataset]), Link::cloud(), Access::Anonymous)?;
        let job = Job { keys: sim.bucket.generated_keys().collect(), bucket: &sim.bucket, interrupted: &interrupted };
        println!("The bucket is simulated, on this machine: 30 ms a request and 90 MB/s a connection.");
        println!("{WORKERS} workers read {} files of 110 KB, in a new order each epoch.\n", job.keys.len());

        let scratch = tempfile::Builder::new().prefix("feedfs-demo-").tempdir()?;
        let local = scratch.path().join("local");
        sim.bucket.copy_to(&local).context("cannot write the local copy; set TMPDIR to a folder with more room")?;
        println!("{:32}{:>10}{:>10}{:>10}", "", "epoch 1", "epoch 2", "epoch 3");
        job.run("local disk (already copied)", &local)?;
        let mut first_epochs = Vec::new();
        for (label, prefetch) in [("feedfs", "auto"), ("feedfs --prefetch off", "off")] {
            let mount = DemoMount::start(&sim, scratch.path(), prefetch)?;
            first_epochs.push(job.run(label, &mount.path)?);
        }
        let gain = first_epochs[1].div_duration_f64(first_epochs[0]);
        println!("\nEvery byte was checked. Fetching ahead made the first epoch {gain:.1} times as fast.");
        println!("Try your own bucket:  feedfs mount s3://bucket/prefix DIR");
        Ok(())
    }
}

/// A signal ends the demo through an error, so that it still cleans up.
fn watch_signals(interrupted: Arc<AtomicBool>) -> anyhow::Result<tokio::runtime::Runtime> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        let (mut signals, interrupted) = (runtime.block_on(async { signal(kind) })?, interrupted.clone());
        runtime.spawn(async move { interrupted.store(signals.recv().await.is_some(), Relaxed) });
    }
    Ok(runtime)
}

struct Job<'a> {
    keys: Vec<String>,
    bucket: &'a Bucket,
    interrupted: &'a AtomicBool,
}

impl Job<'_> {
    /// Prints one row, and returns the first epoch's time.
    fn run(&self, label: &str, root: &Path) -> anyhow::Result<Duration> {
        print!("{label:32}");
        let mut times = Vec::new();
        for seed in 0..EPOCHS {
            std::io::stdout().flush()?;
            let time = self.epoch(root, seed).inspect_err(|_| println!())?;
            print!("{:>8.2} s", time.as_secs_f64());
            times.push(time);
        }
        println!();
        Ok(times[0])
    }

    fn epoch(&self, root: &Path, seed: u64) -> anyhow::Result<Duration> {
        let mut order: Vec<_> = self.keys.iter().collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut order);
        let (next, began) = (AtomicUsize::new(0), Instant::now());
        let work = || {
            while let Some(key) = order.get(next.fetch_add(1, Relaxed)) {
                let bytes = std::fs::read(root.join(key));
                ensure!(!self.interrupted.load(Relaxed), "interrupted");
                let expected = self.bucket.get(key).map(|object| object.bytes(0..object.size));
                ensure!(
                    Some(bytes.with_context(|| format!("cannot read {key}"))?) == expected,
                    "{key} has wrong bytes"
                );
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let workers: Vec<_> = (0..WORKERS).map(|_| scope.spawn(work)).collect();
            workers
                .into_iter()
                .try_for_each(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
        Ok(began.elapsed())
    }
}

/// A daemon with an empty cache, which ends when this is dropped.
struct DemoMount {
    path: PathBuf,
    daemon: Child,
    _cache: tempfile::TempDir,
}

impl DemoMount {
    fn start(sim: &Sim, scratch: &Path, prefetch: &str) -> anyhow::Result<Self> {
        let (path, cache) = (scratch.join(prefetch), tempfile::tempdir_in(scratch)?);
        std::fs::create_dir(&path)?;
        let daemon = Command::new(std::env::current_exe()?)
            .args(["mount", &format!("s3://{BUCKET}")])
            .arg(&path)
            .args(["--foreground", "--read-only", "--no-sign-request", "--prefetch", prefetch])
            .args(["--endpoint-url", &sim.endpoint(), "--cache-dir"])
            .arg(cache.path())
            // The user's own AWS settings and proxy have nothing to do with this bucket.
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .envs([
                ("FEEDFS_LOG", "error"),
                ("AWS_CONFIG_FILE", "/dev/null"),
                ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
            ])
            .spawn()?;
        let mut mount = Self { path, daemon, _cache: cache };
        while !Mountpoint::new(&mount.path)?.is_feedfs()? {
            if mount.daemon.try_wait()?.is_some() {
                bail!("the demo could not mount its bucket");
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(mount)
    }
}

impl Drop for DemoMount {
    fn drop(&mut self) {
        if let Ok(None) = self.daemon.try_wait() {
            let _ = kill_process(Pid::from_child(&self.daemon), Signal::TERM);
            let _ = self.daemon.wait();
        }
    }
}
