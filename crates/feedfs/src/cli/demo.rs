//! `feedfs demo`: a few shuffled epochs from local disk, from a plain mount and from a default one.

use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use feedfs_sim::{Access, BUCKET, Bucket, Link, Sim};

use super::child::{OwnMount, interruption};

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
        let interrupted = interruption()?;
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
            let mount = mount(&sim, scratch.path(), prefetch)?;
            first_epochs.push(job.run(label, &mount.path)?);
        }
        let gain = first_epochs[1].div_duration_f64(first_epochs[0]);
        println!("\nEvery byte was checked. Fetching ahead made the first epoch {gain:.1} times as fast.");
        println!("Try your own bucket:  feedfs mount s3://bucket/prefix DIR");
        Ok(())
    }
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

fn mount(sim: &Sim, scratch: &Path, prefetch: &str) -> anyhow::Result<OwnMount> {
    let mut command = OwnMount::command(&format!("s3://{BUCKET}"))?;
    command.args(["--read-only", "--no-sign-request", "--prefetch", prefetch, "--endpoint-url", &sim.endpoint()]);
    // The user's own AWS settings and proxy have nothing to do with this bucket.
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.envs([("AWS_CONFIG_FILE", "/dev/null"), ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null")]);
    OwnMount::start(command, scratch)
}
