//! Emulated accelerators. Each takes batches in turn from its readers, sleeps for a step, and waits for the others.

use std::fs::{self, File};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Barrier, mpsc};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use hdrhistogram::Histogram;
use rustix::fs::{Advice, fadvise};
use rustix::time::{ClockId, clock_gettime};

use crate::dataset::{Dataset, write_noise};
use crate::ranks::Rank;
use crate::reader::{Reader, histogram};
use crate::results::{Bucket, Device, Epoch, Latency};
use crate::workload::{Checkpoints, Workload};
use crate::{Control, device, in_parallel};

const MOST_THREADS: u64 = 4096;

/// What keeps RAM from passing for storage.
#[derive(Clone, Copy, PartialEq)]
pub enum PageCache {
    Keep,
    EvictFiles,
    /// The whole machine's, which takes root. Only this reaches the files behind another tool's mount.
    DropAll,
}

pub struct Job<'a> {
    pub workload: &'a Workload,
    pub dataset: &'a Dataset,
    pub root: &'a Path,
    /// A folder on the device to watch.
    pub disk: &'a Path,
    /// For a mount that is cold to begin with, its cache.
    pub cache: Option<&'a Path>,
    pub rank: Rank,
    /// On this machine.
    pub accelerators: u64,
    pub workers: u64,
    pub page_cache: PageCache,
    /// The totals so far, if a bucket is in sight.
    pub bucket: &'a (dyn Fn() -> Option<Bucket> + Sync),
    pub control: &'a Control,
}

/// What one accelerator went through in an epoch.
struct Lane {
    utilization: f64,
    checkpoints: Vec<f64>,
    bytes: u64,
    latencies: Histogram<u64>,
}

struct Shared {
    order: Vec<u32>,
    steps: u64,
    /// The steps of earlier epochs.
    earlier: u64,
    barrier: Barrier,
    failed: AtomicBool,
}

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

impl Job<'_> {
    pub fn steps(&self) -> u64 {
        let steps = self.dataset.samples() / self.workload.batch.saturating_mul(self.accelerators * self.rank.ranks);
        steps.min(self.workload.most_steps.unwrap_or(u64::MAX))
    }

    pub fn run(&self) -> anyhow::Result<(Vec<Epoch>, Option<Device>)> {
        let (steps, accelerators) = (self.steps(), self.accelerators * self.rank.ranks);
        let fewest = self.workload.fewest_steps(self.workers);
        ensure!(
            steps >= fewest || self.workload.only_writes(),
            "with {accelerators} accelerators an epoch has {steps} steps, and it needs {fewest}; raise --scale, or lower --workers"
        );
        ensure!(self.accelerators * self.workers <= MOST_THREADS, "one machine can run up to {MOST_THREADS} readers");
        let (running, ended) = mpsc::channel();
        std::thread::scope(|scope| {
            let watcher = scope.spawn(|| device::watch(self.disk, ended));
            let epochs: anyhow::Result<_> = (1..=self.workload.epochs).map(|number| self.epoch(number)).collect();
            drop(running);
            Ok((epochs?, watcher.join().unwrap_or_default()))
        })
    }

    fn evict(&self) -> anyhow::Result<()> {
        let forget = |path: &Path| {
            let file = File::open(path)?;
            // Pages that are still dirty would stay.
            let _ = file.sync_data();
            anyhow::Ok(fadvise(file, 0, None, Advice::DontNeed)?)
        };
        match self.page_cache {
            PageCache::Keep => Ok(()),
            PageCache::DropAll => {
                rustix::fs::sync();
                fs::write("/proc/sys/vm/drop_caches", "1").context("cannot drop the page cache, which takes root")
            }
            PageCache::EvictFiles => {
                let cached = self.cache.into_iter().flat_map(walkdir::WalkDir::new).flatten();
                cached.filter(|entry| entry.file_type().is_file()).for_each(|entry| drop(forget(entry.path())));
                let evict = |(path, _)| forget(&self.root.join(&path)).with_context(|| format!("cannot open {path}"));
                in_parallel(16, |lane| self.dataset.all_files().skip(lane as usize).step_by(16).try_for_each(evict))
                    .map(drop)
            }
        }
    }

    fn epoch(&self, number: u64) -> anyhow::Result<Epoch> {
        let Self { workload, dataset, control, .. } = self;
        if number > 1 || self.cache.is_none() {
            control.begin("emptying the page cache".into(), 0);
            self.evict()?;
        }
        let (mut order, steps): (Vec<u32>, _) = ((0..dataset.files.len() as u32).collect(), self.steps());
        if workload.shuffles {
            fastrand::Rng::with_seed(number).shuffle(&mut order);
        }
        let samples = steps * workload.batch * self.accelerators;
        let share = samples as f64 / dataset.samples() as f64;
        control.begin(format!("epoch {number} of {}", workload.epochs), (dataset.bytes() as f64 * share) as u64);
        let (barrier, failed) = (Barrier::new(self.accelerators as usize), AtomicBool::new(false));
        let shared = Shared { order, steps, earlier: (number - 1) * steps, barrier, failed };

        let (before, cpu, began) = ((self.bucket)(), cpu_seconds(), Instant::now());
        if let Some(index) = dataset.index.as_ref().filter(|_| number == 1) {
            Reader::new(self.root, dataset, workload.piece_bytes, control)?.whole(index)?;
        }
        let lanes = in_parallel(self.accelerators, |accelerator| self.accelerate(accelerator, &shared))?;
        let (mut checkpoints, cpu_seconds) = (lanes[0].checkpoints.clone(), cpu_seconds() - cpu);
        let seconds = began.elapsed().as_secs_f64() - checkpoints.iter().sum::<f64>();
        let is_due = |due: &&Checkpoints| {
            due.every_steps.is_none()
                && number.checked_sub(due.first_epoch).is_some_and(|since| since % due.every_epochs == 0)
        };
        checkpoints.extend(workload.checkpoints.as_ref().filter(is_due).map(|due| self.checkpoint(due)).transpose()?);

        let mut latencies = histogram()?;
        lanes.iter().try_for_each(|lane| latencies.add(&lane.latencies))?;
        let [p50, p90, p99, max] = [0.5, 0.9, 0.99, 1.0].map(|share| latencies.value_at_quantile(share) as f64 / 1e3);
        Ok(Epoch {
            seconds,
            steps,
            samples,
            bytes: lanes.iter().map(|lane| lane.bytes).sum(),
            au_percentage: 100.0 * lanes.iter().map(|lane| lane.utilization).sum::<f64>() / lanes.len() as f64,
            latency_ms: Latency { p50, p90, p99, max },
            checkpoint_seconds: checkpoints,
            cpu_seconds,
            bucket: (self.bucket)().zip(before).map(|(after, before)| after.since(&before)),
        })
    }

    /// The first sample of a step's batch.
    fn batch_at(&self, accelerator: u64, step: u64, steps: u64) -> u64 {
        let (own, all) = (self.rank.rank * self.accelerators + accelerator, self.rank.ranks * self.accelerators);
        // A reader of record files goes straight through a stretch of them.
        let (worker, turn) = (step % self.workers, step / self.workers);
        let stretch = worker * (steps / self.workers) + worker.min(steps % self.workers);
        self.workload.batch
            * if self.dataset.samples_per_file > 1 { own * steps + stretch + turn } else { step * all + own }
    }

    fn read(
        &self,
        accelerator: u64,
        worker: u64,
        shared: &Shared,
        ready: mpsc::SyncSender<()>,
    ) -> anyhow::Result<Reader<'_>> {
        let Workload { batch, piece_bytes, preprocess_seconds, .. } = *self.workload;
        let mut reader = Reader::new(self.root, self.dataset, piece_bytes, self.control)?;
        for step in (worker..shared.steps).step_by(self.workers as usize) {
            let first = self.batch_at(accelerator, step, shared.steps);
            reader.batch(&shared.order, first..first + batch)?;
            sleep(Duration::from_secs_f64(preprocess_seconds * batch as f64));
            if ready.send(()).is_err() {
                break;
            }
        }
        Ok(reader)
    }

    fn accelerate(&self, accelerator: u64, shared: &Shared) -> anyhow::Result<Lane> {
        std::thread::scope(|scope| {
            let start = |worker| {
                // With the one that it is holding, a reader is two batches ahead.
                let (ready, batches) = mpsc::sync_channel(1);
                (scope.spawn(move || self.read(accelerator, worker, shared, ready)), batches)
            };
            let (readers, queues): (Vec<_>, Vec<_>) = (0..self.workers).map(start).unzip();
            let mut lane = self.train(accelerator, shared, queues);
            for reader in readers {
                let reader = reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                if let Ok(lane) = &mut lane {
                    lane.bytes += reader.bytes;
                    lane.latencies.add(&reader.latencies)?;
                }
            }
            lane
        })
    }

    /// After a failure anywhere, all accelerators stop at the same step, since one that went on would wait for ever.
    fn train(&self, accelerator: u64, shared: &Shared, queues: Vec<mpsc::Receiver<()>>) -> anyhow::Result<Lane> {
        let (mut computing, mut counted_from, mut checkpoints) =
            (Duration::ZERO, Instant::now(), anyhow::Ok(Vec::new()));
        let together = |succeeded: bool| {
            shared.failed.fetch_or(!succeeded, Relaxed);
            shared.barrier.wait();
            let failed = shared.failed.load(Relaxed);
            shared.barrier.wait();
            !failed
        };
        for (step, queue) in (0..shared.steps).zip(queues.iter().cycle()) {
            let (arrived, began) = (queue.recv().is_ok(), Instant::now());
            sleep(Duration::from_secs_f64(self.workload.step_seconds));
            computing += began.elapsed();
            if !together(arrived) {
                break;
            }
            if step == 0 {
                (computing, counted_from) = (Duration::ZERO, Instant::now());
            }
            let is_due = |due: &&Checkpoints| {
                due.every_steps.is_some_and(|steps| (shared.earlier + step + 1).is_multiple_of(steps))
            };
            if let Some(due) = self.workload.checkpoints.as_ref().filter(is_due) {
                let began = Instant::now();
                if accelerator == 0 {
                    checkpoints =
                        checkpoints.and_then(|earlier: Vec<f64>| Ok([earlier, vec![self.checkpoint(due)?]].concat()));
                }
                if !together(checkpoints.is_ok()) {
                    break;
                }
                counted_from += began.elapsed();
            }
        }
        let utilization = computing.div_duration_f64(counted_from.elapsed().max(Duration::from_nanos(1)));
        Ok(Lane { utilization, checkpoints: checkpoints?, bytes: 0, latencies: histogram()? })
    }

    /// The seconds until this rank's share is synced. It is deleted afterwards.
    fn checkpoint(&self, due: &Checkpoints) -> anyhow::Result<f64> {
        let folder = self.root.join(format!("feedfs-bench-checkpoint-{:016x}", fastrand::u64(..)));
        fs::create_dir(&folder).with_context(|| {
            format!("cannot write a checkpoint to {}; --checkpoint-size 0 writes none", self.root.display())
        })?;
        let (Rank { rank, ranks }, began) = (self.rank, Instant::now());
        let quiet = Control { stop: self.control.stop.clone(), ..Control::default() };
        if self.workload.only_writes() {
            self.control.begin("writing a checkpoint".into(), due.bytes / ranks);
        }
        let control = if self.workload.only_writes() { self.control } else { &quiet };
        let written = in_parallel((due.writers + ranks - 1 - rank) / ranks, |writer| {
            Ok(write_noise(&folder.join(format!("{writer}.pt")), due.bytes / due.writers, control)?.sync_all()?)
        });
        let seconds = began.elapsed().as_secs_f64();
        let removed = fs::remove_dir_all(&folder);
        written.and(removed.map_err(Into::into)).map(|()| seconds)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_and_readers_share_every_batch_out_once() {
        for samples_per_file in [1, 7] {
            let workload = Workload::new("test", [66, samples_per_file, 10, 0], 1, 4, 0.0);
            let (dataset, control, root) = (Dataset::generated(&workload.shape), Control::default(), Path::new(""));
            let mut firsts = Vec::new();
            for rank in (0..2).map(|rank| Rank { rank, ranks: 2 }) {
                let (page_cache, bucket) = (PageCache::Keep, &|| None);
                let job = Job {
                    workload: &workload,
                    dataset: &dataset,
                    root,
                    disk: root,
                    cache: None,
                    rank,
                    accelerators: 3,
                    workers: 4,
                    page_cache,
                    bucket,
                    control: &control,
                };
                firsts.extend((0..3 * job.steps()).map(|at| job.batch_at(at % 3, at / 3, job.steps())));
            }
            firsts.sort_unstable();
            assert_eq!(firsts, (0..66 * samples_per_file).collect::<Vec<_>>());
        }
    }
}
