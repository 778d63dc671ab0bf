//! `feedfs check`.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use feedfs_core::Limits;
use feedfs_core::check::{Check as Cases, Finding, Scratch, Verdict};
use feedfs_core::transfer::Transfers;
use feedfs_store::{Options, Source, Store};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, timeout};

use crate::settings::{BucketOptions, StorageOptions};

/// The first is part of the second, and with the third that is under a minute.
const CONNECTING: Duration = Duration::from_secs(25);
const ALL_CASES: Duration = Duration::from_secs(39);
const CLEARING: Duration = Duration::from_secs(19);

#[derive(clap::Args)]
pub struct Check {
    /// s3://bucket/prefix, gs://bucket/prefix, az://container/prefix, hf://org/model or file:///folder
    source: Source,
    /// Also try writing, below a new prefix in SOURCE that is removed afterwards
    #[arg(long)]
    write: bool,
    /// Print one JSON document, for a bug report. It holds no secret
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    bucket: BucketOptions,
    #[command(flatten, next_help_heading = "With --write")]
    storage: StorageOptions,
}

fn line(Finding { case, verdict, detail }: &Finding) -> String {
    let word = match verdict {
        Verdict::Ok => "ok",
        Verdict::Warning => "warning",
        Verdict::Failed => "FAILED",
        Verdict::Skipped => "skipped",
    };
    format!("{word:<8} {case:<12} {}", detail.replace(char::is_control, "?"))
}

impl Check {
    pub fn run(self) -> anyhow::Result<()> {
        crate::logging::to_terminal(tracing::level_filters::LevelFilter::WARN);
        let is_writable = !self.source.scheme.is_immutable();
        ensure!(is_writable || !self.write, "{} is read-only; leave --write out", self.source);
        let options = self.storage.apply(self.bucket.store()?);
        let mut findings = Vec::new();
        let mut report = |finding: Finding| {
            if !self.json {
                // A reader that has gone, as `head` does, must not keep this from clearing up.
                let _ = writeln!(std::io::stdout(), "{}", line(&finding));
            }
            findings.push(finding);
        };
        let runtime = crate::daemon::runtime()?;
        let outcome = runtime.block_on(self.try_all(&options, &mut report));
        runtime.shutdown_background();
        if self.json {
            let source = self.source.to_string();
            let version = env!("CARGO_PKG_VERSION");
            writeln!(
                std::io::stdout(),
                "{:#}",
                serde_json::json!({"version": version, "source": source, "findings": findings})
            )?;
        }
        outcome?;
        let failed = findings.iter().filter(|finding| finding.verdict == Verdict::Failed).count();
        ensure!(failed == 0, "{failed} of {} checks failed", findings.len());
        Ok(())
    }

    async fn connect(&self, options: &Options, report: &mut impl FnMut(Finding)) -> Option<Arc<dyn Store>> {
        let mut say = |case, verdict, detail| report(Finding { case, verdict, detail });
        let mut origin = None;
        let connecting =
            feedfs_store::connect_and_tell(&self.source, options, |connection| origin = Some(connection.clone()));
        let connected = timeout(CONNECTING, connecting).await;
        let connected = connected.map_err(|_| "no answer came; check --endpoint-url and the network".to_owned());
        let connected = connected.and_then(|outcome| outcome.map_err(|error| error.to_string()));
        let connection = connected.as_ref().ok().map(|store| store.connection().clone()).or(origin);
        let Some(connection) = connection else {
            say("credentials", Verdict::Failed, connected.err()?);
            return None;
        };
        say("credentials", Verdict::Ok, connection.origin);
        let region = connection.region.map_or(String::new(), |region| format!(", region {region}"));
        let commit = connection.commit.map_or(String::new(), |commit| format!(", commit {commit}"));
        match &connected {
            Ok(_) => say("bucket", Verdict::Ok, format!("{}{region}{commit}", connection.url)),
            Err(cause) => say("bucket", Verdict::Failed, format!("{}{region}: {cause}", connection.url)),
        }
        if let Some(caveat) = connection.caveat {
            say("kind", Verdict::Warning, caveat);
        }
        connected.ok()
    }

    async fn try_all(&self, options: &Options, report: &mut (impl FnMut(Finding) + Send)) -> anyhow::Result<()> {
        let began = Instant::now();
        let Some(store) = self.connect(options, report).await else { return Ok(()) };
        let transfers = Transfers::new(store, None, CLEARING, Limits::default());
        let mut cases = Cases::new(transfers.clone(), ALL_CASES.saturating_sub(began.elapsed()), report);
        cases.read(&self.source.prefix).await;
        if !self.write {
            let detail = if self.source.scheme.is_immutable() { "it is read-only" } else { "pass --write to try it" };
            report(Finding { case: "writing", verdict: Verdict::Skipped, detail: detail.into() });
            return Ok(());
        }
        let scratch = Scratch::new(transfers, &self.source.prefix);
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut hangup = signal(SignalKind::hangup())?;
        let is_finished = tokio::select! {
            () = cases.write(&scratch) => true,
            _ = interrupt.recv() => false,
            _ = terminate.recv() => false,
            _ = hangup.recv() => false,
        };
        let detail = format!("the time ran out; delete {:?} yourself", scratch.prefix);
        let late = Finding { case: "clearing up", verdict: Verdict::Failed, detail };
        report(timeout(CLEARING, scratch.clear()).await.unwrap_or(late));
        ensure!(is_finished, "interrupted");
        Ok(())
    }
}
