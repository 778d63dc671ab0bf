//! What runs measured. These are the fields of `feedfs bench --json`.

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use crate::ranks::Rank;
use crate::workload::Workload;

#[derive(Deserialize, Serialize)]
pub struct Results {
    pub workload: Workload,
    /// What a reader of the figures should know.
    pub notes: Vec<String>,
    pub runs: Vec<Run>,
}

/// One target, with one count of accelerators and of workers.
#[derive(Deserialize, Serialize)]
pub struct Run {
    pub target: String,
    #[serde(flatten)]
    pub rank: Rank,
    pub num_accelerators: u64,
    pub workers: u64,
    /// What kept the page cache from flattering it.
    pub page_cache: String,
    pub metric: Metric,
    pub epochs: Vec<Epoch>,
    pub device: Option<Device>,
}

/// As in DLIO's `summary.json`, where a MB is 2²⁰ bytes.
#[derive(Deserialize, Serialize)]
pub struct Metric {
    pub train_au_percentage: Vec<f64>,
    pub train_au_mean_percentage: f64,
    pub train_au_meet_expectation: String,
    pub train_throughput_samples_per_second: Vec<f64>,
    pub train_throughput_mean_samples_per_second: f64,
    #[serde(rename = "train_io_mean_MB_per_second")]
    pub train_io_mean_mb_per_second: f64,
    pub save_checkpoint_duration_mean_seconds: Option<f64>,
}

#[derive(Deserialize, Serialize)]
pub struct Epoch {
    /// Without its checkpoints.
    pub seconds: f64,
    pub steps: u64,
    pub samples: u64,
    pub bytes: u64,
    pub au_percentage: f64,
    pub latency_ms: Latency,
    pub checkpoint_seconds: Vec<f64>,
    /// What the benchmark itself took.
    pub cpu_seconds: f64,
    pub bucket: Option<Bucket>,
}

#[derive(Deserialize, Serialize)]
pub struct Latency {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Bucket {
    pub requests: u64,
    pub bytes_in: u64,
    pub cost_usd: f64,
}

#[derive(Deserialize, Serialize)]
pub struct Device {
    pub name: String,
    pub timeline: Vec<Moment>,
}

#[derive(Deserialize, Serialize)]
pub struct Moment {
    pub seconds: f64,
    pub read_mb_per_second: f64,
    pub write_mb_per_second: f64,
    pub iops: f64,
    pub latency_ms: f64,
}

pub(crate) fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

impl Bucket {
    pub(crate) fn since(&self, earlier: &Self) -> Self {
        let (requests, bytes_in) =
            (self.requests.saturating_sub(earlier.requests), self.bytes_in.saturating_sub(earlier.bytes_in));
        Self { requests, bytes_in, cost_usd: self.cost_usd - earlier.cost_usd }
    }
}

impl Epoch {
    pub fn samples_per_second(&self) -> f64 {
        self.samples as f64 / self.seconds
    }

    pub fn mb_per_second(&self) -> f64 {
        self.bytes as f64 / 1e6 / self.seconds
    }

    /// Adds another rank's to those of `ranks` ranks. Times are the slowest rank's.
    fn absorb(&mut self, other: &Self, ranks: u64) {
        self.seconds = self.seconds.max(other.seconds);
        (self.samples, self.bytes) = (self.samples + other.samples, self.bytes + other.bytes);
        self.cpu_seconds += other.cpu_seconds;
        self.au_percentage += (other.au_percentage - self.au_percentage) / (ranks + 1) as f64;
        let (own, theirs) = (&self.latency_ms, &other.latency_ms);
        self.latency_ms = Latency {
            p50: own.p50.max(theirs.p50),
            p90: own.p90.max(theirs.p90),
            p99: own.p99.max(theirs.p99),
            max: own.max.max(theirs.max),
        };
        self.checkpoint_seconds
            .iter_mut()
            .zip(&other.checkpoint_seconds)
            .for_each(|(own, theirs)| *own = own.max(*theirs));
        self.bucket = self.bucket.zip(other.bucket).map(|(own, theirs)| Bucket {
            requests: own.requests + theirs.requests,
            bytes_in: own.bytes_in + theirs.bytes_in,
            cost_usd: own.cost_usd + theirs.cost_usd,
        });
    }
}

impl Metric {
    pub fn of(epochs: &[Epoch], workload: &Workload) -> Self {
        let each = |value: fn(&Epoch) -> f64| epochs.iter().map(value).collect::<Vec<_>>();
        let average = |value| mean(each(value)).unwrap_or(0.0);
        let utilization = average(|epoch| epoch.au_percentage);
        Self {
            train_au_percentage: each(|epoch| epoch.au_percentage),
            train_au_mean_percentage: utilization,
            train_au_meet_expectation: if utilization >= workload.pass_percent { "success" } else { "fail" }.into(),
            train_throughput_samples_per_second: each(Epoch::samples_per_second),
            train_throughput_mean_samples_per_second: average(Epoch::samples_per_second),
            train_io_mean_mb_per_second: average(Epoch::mb_per_second) * 1e6 / f64::from(1 << 20),
            save_checkpoint_duration_mean_seconds: mean(
                epochs.iter().flat_map(|epoch| epoch.checkpoint_seconds.clone()),
            ),
        }
    }

    pub fn passes(&self) -> bool {
        self.train_au_meet_expectation == "success"
    }
}

impl Results {
    /// Joins separate results of one workload. The ranks of a run become one run.
    pub fn merge(parts: Vec<Self>) -> anyhow::Result<Self> {
        let workload = parts.first().context("there are no results to merge")?.workload.clone();
        let (mut notes, mut groups) = (Vec::new(), Vec::<Vec<Run>>::new());
        for part in parts {
            ensure!(part.workload == workload, "the results are of different workloads");
            notes.extend(part.notes.into_iter().filter(|note| !notes.contains(note)).collect::<Vec<_>>());
            for run in part.runs {
                let setting = |run: &Run| (run.target.clone(), run.num_accelerators, run.workers, run.rank.ranks);
                match groups.iter_mut().find(|group| setting(&group[0]) == setting(&run)) {
                    Some(group) => group.push(run),
                    None => groups.push(vec![run]),
                }
            }
        }
        let join = |mut group: Vec<Run>| {
            group.sort_by_key(|run| run.rank.rank);
            let (found, ranks): (Vec<_>, _) = (group.iter().map(|run| run.rank.rank).collect(), group[0].rank.ranks);
            let mut run = group.remove(0);
            ensure!(
                found.iter().copied().eq(0..ranks),
                "{} needs each of {ranks} ranks once, and has {found:?}",
                run.target
            );
            for other in &group {
                run.epochs.iter_mut().zip(&other.epochs).for_each(|(own, theirs)| own.absorb(theirs, other.rank.rank));
            }
            let (metric, num_accelerators) = (Metric::of(&run.epochs, &workload), run.num_accelerators * ranks);
            Ok(Run { metric, num_accelerators, rank: Rank::ONLY, ..run })
        };
        Ok(Self { runs: groups.into_iter().map(join).collect::<anyhow::Result<_>>()?, workload, notes })
    }

    /// A row of headings, and a row for each epoch. Columns that are empty throughout are left out.
    pub fn table(&self) -> Vec<Vec<String>> {
        let headings = [
            "Target",
            "Accelerators",
            "Workers",
            "Epoch",
            "Seconds",
            "Utilization",
            "Samples/s",
            "MB/s",
            "Read p50 ms",
            "p99 ms",
            "Checkpoint s",
            "Checkpoint MB/s",
            "Requests",
            "USD",
        ];
        let mut rows = vec![headings.map(String::from).to_vec()];
        let bytes = self.workload.checkpoints.as_ref().map_or(0, |due| due.bytes) as f64;
        for (run, (number, epoch)) in
            self.runs.iter().flat_map(|run| (1..).zip(&run.epochs).map(move |epoch| (run, epoch)))
        {
            let reading = [
                format!("{:.2}", epoch.seconds),
                format!("{:.1}%", epoch.au_percentage),
                format!("{:.1}", epoch.samples_per_second()),
                format!("{:.0}", epoch.mb_per_second()),
                format!("{:.2}", epoch.latency_ms.p50),
                format!("{:.2}", epoch.latency_ms.p99),
            ];
            let saving = mean(epoch.checkpoint_seconds.clone())
                .map(|seconds| [format!("{seconds:.2}"), format!("{:.0}", bytes / 1e6 / seconds)]);
            let bucket = epoch.bucket.map(|bucket| [bucket.requests.to_string(), format!("{:.4}", bucket.cost_usd)]);
            let setting =
                [run.target.clone(), run.num_accelerators.to_string(), run.workers.to_string(), format!("{number}")];
            let reading = if epoch.steps > 0 { reading } else { Default::default() };
            rows.push([&setting[..], &reading, &saving.unwrap_or_default(), &bucket.unwrap_or_default()].concat());
        }
        let used: Vec<_> =
            (0..headings.len()).filter(|column| rows[1..].iter().any(|row| !row[*column].is_empty())).collect();
        rows.iter().map(|row| used.iter().map(|column| row[*column].clone()).collect()).collect()
    }

    /// For each target, whether it keeps the accelerators busy, and how that was measured.
    pub fn verdicts(&self) -> Vec<String> {
        let mut firsts: Vec<&Run> = Vec::new();
        self.runs
            .iter()
            .for_each(|run| firsts.extend((!firsts.iter().any(|first| first.target == run.target)).then_some(run)));
        let verdict = |first: &Run| {
            let own = || self.runs.iter().filter(|run| run.target == first.target);
            let best = own().map(|run| run.metric.train_au_mean_percentage).fold(0.0, f64::max);
            let (most, pass) = (
                own().filter(|run| run.metric.passes()).map(|run| run.num_accelerators).max(),
                self.workload.pass_percent,
            );
            let outcome = match most {
                Some(most) => format!("passes {pass}% utilization; the most accelerators that did: {most}"),
                None => format!("fails {pass}% utilization, with {best:.1}% at best"),
            };
            format!("{} {outcome}. Page cache: {}.", first.target, first.page_cache)
        };
        firsts.into_iter().filter(|_| !self.workload.only_writes()).map(verdict).collect()
    }
}
