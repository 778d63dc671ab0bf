//! `feedfs stage`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, ensure};
use clap::ArgMatches;
use feedfs_core::filter::Filter;
use feedfs_core::stage::{self, Selection};
use feedfs_core::transfer::Transfers;
use feedfs_core::{Limits, Settings};
use feedfs_store::{Scheme, Source};

use super::progress::{Meter, report_failures};
use super::rules::Rules;
use super::size;
use crate::settings::{BucketOptions, read_list};

#[derive(clap::Args)]
pub struct Stage {
    /// s3://bucket/prefix, gs://bucket/prefix, az://container/prefix, hf://org/model or file:///folder
    source: Source,
    /// The folder to copy into. It is made if it is missing
    dir: PathBuf,
    #[command(flatten)]
    rules: Rules,
    /// Copy only these paths below SOURCE, one a line, or - for standard input
    #[arg(long, value_name = "FILE")]
    files_from: Option<PathBuf>,
    /// Print what would be copied, and change nothing
    #[arg(long, alias = "dryrun")]
    dry_run: bool,
    /// Skip the store's checksums, for a store whose ETags only look like MD5s
    #[arg(long)]
    no_checksum: bool,
    #[command(flatten)]
    bucket: BucketOptions,
}

impl Stage {
    pub fn run(self, matches: &ArgMatches) -> anyhow::Result<()> {
        crate::logging::to_terminal(tracing::level_filters::LevelFilter::WARN);
        let selection = Selection { filter: Filter::new(&self.rules.in_order(matches))?, paths: self.listed_paths()? };
        let runtime = crate::daemon::runtime()?;
        let outcome = runtime.block_on(self.copy(selection));
        runtime.shutdown_background();
        outcome
    }

    fn listed_paths(&self) -> anyhow::Result<Option<Vec<String>>> {
        let Some(lines) = self.files_from.as_deref().map(read_list).transpose()? else { return Ok(None) };
        let source = self.source.to_string();
        let below = |line: &str| line.strip_prefix(&source).unwrap_or(line).trim_start_matches("./").to_owned();
        Ok(Some(lines.iter().map(|(_, line)| below(line)).collect()))
    }

    async fn copy(&self, selection: Selection) -> anyhow::Result<()> {
        let (Self { source, dir, .. }, began) = (self, Instant::now());
        let existing =
            std::path::absolute(dir)?.ancestors().find_map(|path| path.canonicalize().ok()).unwrap_or_default();
        let is_inside = source.scheme == Scheme::File && existing.starts_with(format!("/{}", source.prefix));
        ensure!(!is_inside, "{} is inside {source}; choose another folder", dir.display());
        let store = feedfs_store::connect(source, &self.bucket.store()?).await;
        let store = store.with_context(|| format!("cannot read {source}"))?;
        if store.connection().commit.is_some() {
            eprintln!("reading {}", source.as_pinned_by(store.connection()));
        }
        let transfers = Transfers::new(store, None, Settings::default().patience, Limits::default());
        let stage = stage::Stage::open(transfers, &source.prefix, dir, !self.no_checksum, self.dry_run)?;
        let outcome = if self.dry_run {
            stage.rehearse(selection, |wanted| println!("{}", wanted.path.replace(char::is_control, "?"))).await?
        } else {
            let mut meter = Meter::new()?;
            stage.run(selection, |progress| meter.show(progress)).await?
        };
        let (done, seconds) = (&outcome.progress, began.elapsed().as_secs_f64());
        let skipped =
            if outcome.up_to_date > 0 { format!("; {} were up to date", outcome.up_to_date) } else { String::new() };
        if self.dry_run {
            eprintln!("{} files ({}) would be copied{skipped}", done.files, size(done.bytes));
        } else {
            println!(
                "{} files ({}) copied in {seconds:.1} s{skipped}",
                done.files_done,
                size(done.bytes_done.min(done.bytes))
            );
        }
        report_failures(done, "copied")?;
        ensure!(outcome.found > 0, "there is nothing to copy below {source}; for single objects, use --files-from");
        Ok(())
    }
}
