//! A folder or a bucket to run on. A bucket gets a new mount with an empty cache for every run.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::ArgMatches;
use feedfs_bench::Control;
use feedfs_bench::dataset::Dataset;
use feedfs_bench::job::{Job, PageCache};
use feedfs_bench::ranks::Rank;
use feedfs_bench::results::{Bucket, Metric, Run};
use feedfs_bench::workload::Workload;
use feedfs_store::Source;

use super::{Bench, PageCacheMode};
use crate::cli::child::OwnMount;
use crate::control::{Client, mount_root};
use crate::settings::{BucketOptions, default_cache_folder};

const FUSE: i64 = 0x6573_5546;

pub struct Target<'a> {
    pub label: String,
    bench: &'a Bench,
    place: Place,
}

enum Place {
    Folder(PathBuf),
    Bucket { source: String, flags: Vec<String> },
}

pub struct Setting<'a> {
    pub workload: &'a Workload,
    pub dataset: &'a Dataset,
    pub rank: Rank,
    pub accelerators: u64,
    pub workers: u64,
}

fn is_mount(folder: &Path) -> bool {
    rustix::fs::statfs(folder).is_ok_and(|found| found.f_type == FUSE)
}

impl<'a> Target<'a> {
    pub fn new(bench: &'a Bench, matches: &ArgMatches, text: &str, label: &str) -> anyhow::Result<Self> {
        let place = if text.contains("://") {
            let options = bench.options.iter().map(|options| format!("-o{options}"));
            Place::Bucket {
                source: text.into(),
                flags: BucketOptions::as_typed(matches).into_iter().chain(options).collect(),
            }
        } else {
            let folder = Path::new(text).canonicalize().with_context(|| format!("cannot open {text}"))?;
            ensure!(folder.is_dir(), "{text} is not a folder");
            Place::Folder(folder)
        };
        Ok(Self { label: label.into(), bench, place })
    }

    /// The target's folder, which lasts as long as the mount that comes with it.
    fn open(&self, more_flags: &[&str]) -> anyhow::Result<(PathBuf, Option<OwnMount>)> {
        match &self.place {
            Place::Folder(folder) => Ok((folder.clone(), None)),
            Place::Bucket { source, flags } => {
                let (mut command, scratch) =
                    (OwnMount::command(source)?, self.bench.cache_dir.clone().map_or_else(default_cache_folder, Ok)?);
                command.args(flags).args(more_flags);
                std::fs::create_dir_all(&scratch)?;
                OwnMount::start(command, &scratch).map(|mount| (mount.path.clone(), Some(mount)))
            }
        }
    }

    pub fn prepare(&self, workload: &Workload, rank: Rank, control: &Control) -> anyhow::Result<Dataset> {
        if let Place::Bucket { source, .. } = &self.place
            && source.parse().is_ok_and(|source: Source| source.scheme.is_immutable())
        {
            let only_reads = self.bench.existing && workload.checkpoints.is_none();
            ensure!(only_reads, "{source} is read-only; pass --existing, with a workload that writes no checkpoints");
        }
        let (root, _mount) = self.open(&["--cache-size=0", "--ttl=60"])?;
        if self.bench.existing && !workload.only_writes() {
            let mut dataset = Dataset::existing(&root, workload.shape.samples_per_file)?;
            dataset.files.truncate((dataset.files.len() as f64 * workload.scale).ceil() as usize);
            return Ok(dataset);
        }
        let dataset = Dataset::generated(&workload.shape);
        dataset.generate(&root, rank, is_mount(&root), control).map(|()| dataset)
    }

    fn page_cache(&self, root: &Path, bytes: u64, has_own_mount: bool) -> (PageCache, &'static str) {
        let may_drop = || std::fs::File::options().write(true).open("/proc/sys/vm/drop_caches").is_ok();
        let (mode, is_mount) = (self.bench.page_cache, is_mount(root));
        match mode {
            PageCacheMode::Keep => (PageCache::Keep, "kept, so RAM may have served the reads"),
            PageCacheMode::Auto if bytes >= 5 * feedfs_core::memory() => {
                (PageCache::Keep, "kept, as the dataset is at least 5 times RAM")
            }
            _ if mode == PageCacheMode::Drop || (mode == PageCacheMode::Auto && is_mount && may_drop()) => {
                (PageCache::DropAll, "dropped before each epoch")
            }
            _ if is_mount && !has_own_mount => {
                (PageCache::EvictFiles, "the dataset was evicted before each epoch, but not the files behind the mount")
            }
            _ => (PageCache::EvictFiles, "the dataset was evicted before each epoch"),
        }
    }

    pub fn run(&self, setting: &Setting, control: &Control) -> anyhow::Result<Run> {
        let Setting { workload, dataset, rank, accelerators, workers } = *setting;
        let (root, mount) = self.open(if workload.checkpoints.is_none() { &["--read-only"] } else { &[] })?;
        let bucket = || {
            let report = Client::connect(mount_root(&root)?).ok()?.status().ok()?;
            let sent = report.status.requests;
            Some(Bucket {
                requests: sent.total(),
                bytes_in: sent.bytes_in,
                cost_usd: sent.cost(&self.bench.prices.of(&report.source)),
            })
        };
        let cache = mount.as_ref().map(OwnMount::cache);
        let (page_cache, said) = self.page_cache(&root, dataset.bytes() / rank.ranks, cache.is_some());
        let disk = cache.as_ref().and_then(|cache| cache.parent()).unwrap_or(&root);
        let job = Job {
            workload,
            dataset,
            root: &root,
            disk,
            cache: cache.as_deref(),
            rank,
            accelerators,
            workers,
            page_cache,
            bucket: &bucket,
            control,
        };
        let (epochs, device) = job.run()?;
        let (target, metric) = (self.label.clone(), Metric::of(&epochs, workload));
        Ok(Run {
            target,
            rank,
            num_accelerators: accelerators,
            workers,
            page_cache: said.into(),
            metric,
            epochs,
            device,
        })
    }
}
