//! `feedfs advise`.

mod probe;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::ArgMatches;
use feedfs_bench::Control;
use feedfs_bench::advice::{Prediction, Situation};
use feedfs_core::prices::{AS_OF, Prices};
use feedfs_core::transfer::Transfers;
use feedfs_core::{Limits, Settings};
use feedfs_store::{Scheme, Source};
use indicatif::{FormattedDuration, HumanCount};
use serde::Serialize;

use self::probe::Census;
use super::{size, table};
use crate::settings::{BucketOptions, PriceOptions, Size, default_cache_folder};

/// The most that a mount's index takes for a file that it has listed and cached.
const INDEX_BYTES_PER_FILE: u64 = 250;
const SECONDS_PER_MONTH: f64 = 730.0 * 3600.0;
/// A copy has to be kept up to date and deleted, so it must be this much faster to be worth it.
const STAGING_GAIN: f64 = 1.05;

#[derive(clap::Args)]
pub struct Advise {
    /// The dataset: s3://bucket/prefix, gs://bucket/prefix, az://container/prefix or file:///folder
    source: Source,
    /// What the job on this machine would take if storage took no time
    #[arg(long, value_name = "RATE")]
    samples_per_second: f64,
    /// More than 1 for shards
    #[arg(long, value_name = "COUNT", default_value_t = 1.0)]
    samples_per_file: f64,
    #[arg(long, value_name = "COUNT", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    epochs: u32,
    /// How much of the dataset the job reads in each epoch [default: all]
    #[arg(long, value_name = "SIZE")]
    working_set: Option<Size>,
    /// The loader's workers on this machine [default: as many as help]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    workers: Option<u64>,
    /// A folder on the disk that would hold the cache or the copy [default: ~/.cache/feedfs]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// The most that either may take [default: 90% of the free space]
    #[arg(long, value_name = "SIZE")]
    cache_size: Option<Size>,
    /// Print the advice as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    bucket: BucketOptions,
    #[command(flatten)]
    prices: PriceOptions,
    /// This machine is outside the bucket's region, so every byte is billed
    #[arg(long)]
    egress: bool,
    /// Of a GB that leaves the region. Implies --egress
    #[arg(long, value_name = "USD")]
    egress_price: Option<f64>,
    /// Of a GB of managed Lustre for a month
    #[arg(long, value_name = "USD")]
    lustre_price: Option<f64>,
    /// Of this machine's accelerators for an hour
    #[arg(long, value_name = "USD", default_value_t = 3.0)]
    accelerator_price: f64,
}

#[derive(Serialize)]
struct Way {
    name: &'static str,
    #[serde(flatten)]
    times: Prediction,
    requests_usd: f64,
    egress_usd: f64,
    accelerators_usd: f64,
    storage_usd: f64,
}

#[derive(Serialize)]
struct Advice {
    recommended: &'static str,
    command: String,
    workers: u64,
    cache_bytes: u64,
    ttl_seconds: i64,
    index_bytes: u64,
    measured: Situation,
    ways: Vec<Way>,
}

fn quoted(word: &str) -> String {
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:=".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

impl Advise {
    pub fn run(self, matches: &ArgMatches) -> anyhow::Result<()> {
        ensure!(
            self.source.scheme != Scheme::Hub,
            "probing would use up the Hub's limit on requests; mount a repository of large files, and stage one of \
             many small files"
        );
        let job_rate = self.samples_per_second / self.samples_per_file;
        ensure!(job_rate > 0.0 && job_rate.is_finite(), "--samples-per-second and --samples-per-file must be above 0");
        ensure!(self.working_set.is_none_or(|size| size.0 != Some(0)), "--working-set must be above 0");
        let (census, situation) = self.measure(job_rate)?;
        let advice = self.decide(&census, situation, matches);
        if self.json {
            println!("{}", serde_json::to_string(&advice)?)
        } else {
            self.print(&census, &advice)
        }
        Ok(())
    }

    fn measure(&self, job_rate: f64) -> anyhow::Result<(Census, Situation)> {
        let (source, folder) = (&self.source, self.cache_dir.clone().map_or_else(default_cache_folder, Ok)?);
        std::fs::create_dir_all(&folder).with_context(|| format!("cannot use {}", folder.display()))?;
        eprintln!("Listing the dataset, then probing the link and the disk for a few seconds each.");
        let measuring = async {
            let store = feedfs_store::connect(source, &self.bucket.store()?).await?;
            let transfers = Transfers::new(store, None, Settings::default().patience, Limits::default());
            let census = probe::list(&transfers, &source.prefix).await?;
            anyhow::Ok((probe::link(&transfers, &census).await?, census))
        };
        let (link, census) =
            crate::daemon::runtime()?.block_on(measuring).with_context(|| format!("cannot probe {source}"))?;
        let file_bytes = census.bytes as f64 / census.files as f64;
        let control = Control { stop: super::child::interruption()?, ..Control::default() };
        let disk = probe::disk(&folder, file_bytes as u64, &control)
            .context("cannot probe the disk; pass another --cache-dir")?;

        let limited =
            |most: u64, limit: Option<Size>| limit.and_then(|size| size.0).map_or(most, |limit| limit.min(most));
        let (bytes, space) = (limited(census.bytes, self.working_set), rustix::fs::statvfs(&folder)?);
        let fits_ram = bytes < feedfs_core::memory() / 2;
        let situation = Situation {
            files: (bytes as f64 / file_bytes).max(1.0),
            bytes: bytes as f64,
            epochs: self.epochs.into(),
            job_rate,
            listing_seconds: census.seconds,
            first_byte_seconds: link.first_byte_seconds,
            connection_bytes_per_second: link.connection_bytes_per_second,
            link_rate: link.bytes_per_second / file_bytes,
            disk_write_rate: disk.write_bytes_per_second / file_bytes,
            local_read_rate: if fits_ram { disk.ram_bytes_per_second } else { disk.read_bytes_per_second } / file_bytes,
            cache_bytes: limited(space.f_bavail * space.f_frsize / 10 * 9, self.cache_size) as f64,
        };
        Ok((census, situation))
    }

    fn way(&self, name: &'static str, times: Prediction, census: &Census, situation: &Situation) -> Way {
        let prices: Prices = self.prices.of(&self.source.to_string());
        let (gets, gb) = (census.gets as f64 * situation.bytes / census.bytes as f64, situation.bytes / 1e9);
        let lustre = if name == "lustre" { self.lustre_price.unwrap_or(prices.lustre_gb_month) } else { 0.0 };
        Way {
            name,
            times,
            // A parallel listing takes about twice the requests of a serial one.
            requests_usd: prices.of_requests((gets * times.downloads) as u64, 2 * census.files.div_ceil(1000)),
            egress_usd: gb
                * times.downloads
                * self.egress_price.unwrap_or(if self.egress { prices.egress_gb } else { 0.0 }),
            accelerators_usd: times.total_seconds / 3600.0 * self.accelerator_price,
            storage_usd: gb * lustre * times.total_seconds / SECONDS_PER_MONTH,
        }
    }

    fn decide(&self, census: &Census, measured: Situation, matches: &ArgMatches) -> Advice {
        let workers = self.workers.unwrap_or_else(|| measured.enough_workers());
        let mounted = measured.mounted(workers);
        let staged = (measured.bytes <= measured.cache_bytes).then(|| measured.staged());
        let all = [
            ("mount", Some(mounted)),
            ("stage", staged),
            ("uncached", Some(measured.uncached(workers))),
            ("lustre", Some(measured.lustre())),
        ];
        let ways =
            all.into_iter().filter_map(|(name, times)| Some(self.way(name, times?, census, &measured))).collect();
        let stages = staged.is_some_and(|staged| STAGING_GAIN * staged.total_seconds < mounted.total_seconds);

        // Each file takes whole blocks of the disk.
        let cache_bytes = (1.02 * measured.bytes + 4352.0 * measured.files).min(measured.cache_bytes) as u64;
        let (index_bytes, mb) = (census.files * INDEX_BYTES_PER_FILE, |bytes: u64| bytes.div_ceil(1_000_000));
        let mut words =
            vec!["feedfs".into(), if stages { "stage" } else { "mount" }.into(), self.source.to_string(), "DIR".into()];
        words.extend(BucketOptions::as_typed(matches));
        if !stages {
            words.extend(["--read-only".into(), "--ttl=-1".into(), format!("--cache-size={}MB", mb(cache_bytes))]);
            words.extend(self.cache_dir.iter().map(|folder| format!("--cache-dir={}", folder.display())));
            words.extend(
                (index_bytes > Settings::default().index_size).then(|| format!("--index-size={}MB", mb(index_bytes))),
            );
        }
        let command = words.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" ");
        let recommended = if stages { "stage" } else { "mount" };
        Advice { recommended, command, workers, cache_bytes, ttl_seconds: -1, index_bytes, measured, ways }
    }

    fn print(&self, census: &Census, advice: &Advice) {
        let (Advice { measured, workers, .. }, file_bytes) = (advice, advice.measured.bytes / advice.measured.files);
        let rate = |files: f64| format!("{}/s", size((files * file_bytes) as u64));
        println!(
            "\nDataset  {} files, {}; the job asks for {}",
            HumanCount(census.files),
            size(census.bytes),
            rate(measured.job_rate)
        );
        println!(
            "Link     {}, {:.0} ms to the first byte",
            rate(measured.link_rate),
            1e3 * measured.first_byte_seconds
        );
        let room = size(measured.cache_bytes as u64);
        println!(
            "Disk     writes {}, rereads {}, has room for {room}\n",
            rate(measured.disk_write_rate),
            rate(measured.local_read_rate)
        );

        let time = |seconds: f64| {
            FormattedDuration(Duration::try_from_secs_f64(seconds.round()).unwrap_or(Duration::MAX)).to_string()
        };
        let headings = [
            "",
            "Copying",
            "First epoch",
            "Later epoch",
            "Total",
            "Requests",
            "Egress",
            "Accelerators",
            "Lustre",
            "All",
        ];
        let mut rows = vec![headings.map(String::from).to_vec()];
        for Way { name, times, requests_usd, egress_usd, accelerators_usd, storage_usd } in &advice.ways {
            let costs = [*requests_usd, *egress_usd, *accelerators_usd, *storage_usd];
            let times = [times.copy_seconds, times.first_epoch_seconds, times.later_epoch_seconds, times.total_seconds]
                .map(time);
            let costs = costs.into_iter().chain([costs.iter().sum()]).map(|usd| format!("${usd:.2}"));
            rows.push([name.to_string()].into_iter().chain(times).chain(costs).collect());
        }
        println!("{}", table(&rows));
        println!(
            "These are predictions for {} epochs and {workers} loader workers. \"uncached\" is a mount with no cache.",
            self.epochs
        );
        println!("Lustre is taken never to keep the job waiting, and to be paid for only while it runs.");
        println!(
            "Prices are the list prices of {AS_OF} and ${:.2} an hour for accelerators, unless you gave others.\n",
            self.accelerator_price
        );
        if advice.recommended == "stage" {
            println!("Stage it to that disk, which takes {}:", size(advice.cache_bytes));
        } else {
            let (cache, index) = (size(advice.cache_bytes), size(advice.index_bytes));
            println!("Mount it, with {workers} workers, a cache of {cache}, and up to {index} of memory for names.");
            println!("A TTL of -1 is free; if the dataset changes while the job runs, leave --ttl out.");
        }
        println!("\n  {}", advice.command);
    }
}
