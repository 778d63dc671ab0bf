//! `feedfs stage`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, anyhow, bail, ensure};
use clap::ArgMatches;
use clap::builder::{OsStringValueParser, TypedValueParser};
use feedfs_core::filter::Filter;
use feedfs_core::stage::{self, Order, Outcome, Selection, Upload};
use feedfs_core::transfer::Transfers;
use feedfs_core::{Limits, Settings, private_folder};
use feedfs_store::{Options, Scheme, Source};
use tokio::signal::unix::{SignalKind, signal};

use super::progress::{Meter, report_failures};
use super::rules::Rules;
use super::size;
use crate::settings::{BucketOptions, StorageOptions, read_list, state_folder};

#[derive(clap::Args)]
pub struct Stage {
    /// s3://bucket/prefix, gs://bucket/prefix, az://container/prefix, hf://org/model or file:///folder to download, or a
    /// folder to upload
    #[arg(value_parser = OsStringValueParser::new().try_map(End::parse))]
    source: End,
    /// The folder to download into, which is made if it is missing, or the s3://, gs://, az:// or file:// to upload to
    #[arg(value_parser = OsStringValueParser::new().try_map(End::parse))]
    destination: End,
    #[command(flatten)]
    rules: Rules,
    /// Copy only these paths below SOURCE, one a line, or - for standard input
    #[arg(long, value_name = "FILE")]
    files_from: Option<PathBuf>,
    /// Print what would be copied, and change nothing
    #[arg(long, alias = "dryrun")]
    dry_run: bool,
    /// Skip the store's checksums when downloading, for a store whose ETags only look like MD5s
    #[arg(long)]
    no_checksum: bool,
    #[command(flatten)]
    bucket: BucketOptions,
    #[command(flatten, next_help_heading = "When uploading")]
    storage: StorageOptions,
}

/// One end of a copy.
#[derive(Clone)]
enum End {
    Bucket(Source),
    Folder(PathBuf),
}

impl End {
    /// What looks like a URL is never taken for a folder, so that a mistyped scheme is an error.
    fn parse(word: OsString) -> Result<Self, String> {
        let is_url = |text: &&str| text.split_once("://").is_some_and(|(scheme, _)| !scheme.contains('/'));
        match word.to_str().filter(is_url) {
            Some(url) => url.parse().map(Self::Bucket),
            None if word.is_empty() => Err("it is empty".into()),
            None => Ok(Self::Folder(word.into())),
        }
    }
}

/// The real folder that a `file://` source stands for.
fn local_folder(source: &Source) -> Option<PathBuf> {
    (source.scheme == Scheme::File).then(|| Path::new("/").join(&source.prefix))
}

async fn connect(bucket: &Source, options: &Options) -> feedfs_store::Result<Arc<Transfers>> {
    let store = feedfs_store::connect(bucket, options).await?;
    Ok(Transfers::new(store, None, Settings::default().patience, Limits::default()))
}

fn print_path(path: &str) {
    println!("{}", path.replace(char::is_control, "?"));
}

impl Stage {
    pub fn run(self, matches: &ArgMatches) -> anyhow::Result<()> {
        crate::logging::to_terminal(tracing::level_filters::LevelFilter::WARN);
        let selection = Selection { filter: Filter::new(&self.rules.in_order(matches))?, paths: self.listed_paths()? };
        let runtime = crate::daemon::runtime()?;
        let outcome = match (&self.source, &self.destination) {
            (End::Bucket(source), End::Folder(dir)) => runtime.block_on(self.download(source, dir, selection)),
            (End::Folder(dir), End::Bucket(destination)) => runtime.block_on(self.upload(dir, destination, selection)),
            (End::Bucket(_), End::Bucket(_)) => bail!("one of the two must be a local folder, written as a plain path"),
            (End::Folder(_), End::Folder(_)) => bail!(
                "one of the two must be a bucket; write it as s3://bucket/prefix, gs://bucket/prefix, \
                 az://container/prefix, hf://org/model or file:///folder"
            ),
        };
        runtime.shutdown_background();
        outcome
    }

    fn listed_paths(&self) -> anyhow::Result<Option<Vec<String>>> {
        let Some(lines) = self.files_from.as_deref().map(read_list).transpose()? else { return Ok(None) };
        let source = match &self.source {
            End::Bucket(source) => source.to_string(),
            End::Folder(dir) => std::path::absolute(dir)?.join("").display().to_string(),
        };
        let below = |line: &str| line.strip_prefix(&source).unwrap_or(line).trim_start_matches("./").to_owned();
        Ok(Some(lines.iter().map(|(_, line)| below(line)).collect()))
    }

    async fn download(&self, source: &Source, dir: &Path, selection: Selection) -> anyhow::Result<()> {
        let began = Instant::now();
        let existing =
            std::path::absolute(dir)?.ancestors().find_map(|path| path.canonicalize().ok()).unwrap_or_default();
        let is_inside = local_folder(source).is_some_and(|folder| existing.starts_with(folder));
        ensure!(!is_inside, "{} is inside {source}; choose another folder", dir.display());
        let transfers =
            connect(source, &self.bucket.store()?).await.with_context(|| format!("cannot read {source}"))?;
        if transfers.store.connection().commit.is_some() {
            eprintln!("reading {}", source.as_pinned_by(transfers.store.connection()));
        }
        let stage = stage::Stage::open(transfers, &source.prefix, dir, !self.no_checksum, self.dry_run)?;
        let outcome = if self.dry_run {
            stage.rehearse(selection, |wanted| print_path(&wanted.path)).await?
        } else {
            let mut meter = Meter::new()?;
            stage.run(selection, |progress| meter.show(progress)).await?
        };
        self.sum_up(&outcome, began)?;
        ensure!(outcome.found > 0, "there is nothing to copy below {source}; for single objects, use --files-from");
        Ok(())
    }

    async fn upload(&self, dir: &Path, destination: &Source, selection: Selection) -> anyhow::Result<()> {
        let began = Instant::now();
        ensure!(!destination.scheme.is_immutable(), "the Hub is read-only; upload to s3://, gs://, az:// or file://");
        let real = dir.canonicalize().with_context(|| format!("cannot read {}", dir.display()))?;
        ensure!(real.is_dir(), "{} is not a folder; for single files, use --files-from", dir.display());
        let overlaps = local_folder(destination).is_some_and(|to| to.starts_with(&real) || real.starts_with(to));
        ensure!(!overlaps, "{} and {destination} overlap; choose another folder", dir.display());
        let transfers = connect(destination, &self.storage.apply(self.bucket.store()?)).await;
        let transfers = transfers.with_context(|| format!("cannot upload to {destination}"))?;
        let (ledgers, _temporary) = self.ledger_folder()?;
        let order = Order { folder: dir, prefix: &destination.prefix, ledgers: &ledgers, dry_run: self.dry_run };
        let upload = Upload::open(transfers, &order)?;
        let (outcome, ending) = if self.dry_run {
            (upload.rehearse(selection, print_path).await?, Ok(()))
        } else {
            send_until_signalled(upload, selection).await?
        };
        let summed_up = self.sum_up(&outcome, began);
        ending.and(summed_up)?;
        ensure!(outcome.found > 0, "there is nothing to copy in {}", dir.display());
        Ok(())
    }

    /// Where uploads note what they have sent. A container may have no home to write in, and then it is temporary.
    fn ledger_folder(&self) -> anyhow::Result<(PathBuf, Option<tempfile::TempDir>)> {
        let is_usable = |folder: &PathBuf| {
            let is_writable = || rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).is_ok();
            self.dry_run || (private_folder(folder).is_ok() && is_writable())
        };
        if let Some(folder) = state_folder().map(|state| state.join("sent")).filter(is_usable) {
            return Ok((folder, None));
        }
        let advice = "set XDG_STATE_HOME to a folder that can be written to";
        let temporary = tempfile::tempdir().context(advice)?;
        eprintln!("what is sent cannot be noted, so a rerun will send it all again; {advice}");
        Ok((temporary.path().into(), Some(temporary)))
    }

    /// Fails if any file did.
    fn sum_up(&self, outcome: &Outcome, began: Instant) -> anyhow::Result<()> {
        let done = &outcome.progress;
        let seconds = began.elapsed().as_secs_f64();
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
        report_failures(done, "copied")
    }
}

/// Returns what was done, and whether the run reached its end.
async fn send_until_signalled(upload: Upload, selection: Selection) -> anyhow::Result<(Outcome, anyhow::Result<()>)> {
    // SIGHUP is left alone, since a handler would undo `nohup`.
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut signalled = async || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        anyhow!("interrupted; run this again to go on")
    };
    let mut meter = Meter::new()?;
    let ending = tokio::select! {
        ended = upload.run(selection, |progress| meter.show(progress)) => ended.map_err(Into::into),
        error = signalled() => Err(error),
    };
    tokio::select! {
        outcome = upload.finish() => Ok((outcome, ending)),
        error = signalled() => Err(error),
    }
}
