//! `feedfs unmount`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;

use super::recover::listing;
use crate::control::{Client, Request};
use crate::fuse::{Mountpoint, When};

/// A daemon lives on while its folder is also mounted elsewhere, as in a container.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Unmount {
    /// The folder that was mounted on
    pub dir: PathBuf,
    /// Unmount even if it is in use. The daemon ends when the last open file is closed
    #[arg(long)]
    pub lazy: bool,
}

impl Unmount {
    pub fn run(self) -> anyhow::Result<()> {
        let at = Mountpoint::new(&self.dir)?;
        ensure!(at.is_feedfs()?, "{} is not a feedfs mount", at.path.display());
        let mut failures = Vec::new();
        let mut kept = Vec::new();
        if let Ok(daemon) = Client::connect(&at.path) {
            // A file that fails is kept for recovery, so that is no reason to stay mounted.
            failures = daemon.ask(&Request::Drain, |_| {})?.failures;
            kept = Client::connect(&at.path).and_then(Client::kept).unwrap_or_default();
        }
        let daemon = Client::connect(&at.path);
        let unmounted = at.unmount(if at.is_dead() { When::Now } else { When::Unused });
        if self.lazy && unmounted.is_err() {
            at.unmount(When::Now)?;
        } else {
            unmounted?;
            daemon.into_iter().for_each(|daemon| daemon.wait_for_exit(PATIENCE));
        }
        if !kept.is_empty() {
            eprint!(
                "These were not published. Mount again, and `feedfs recover` publishes or discards them.\n{}",
                listing(&kept)
            );
        }
        failures.iter().for_each(|(key, reason)| eprintln!("{key:?}: {reason}"));
        ensure!(
            failures.is_empty(),
            "unmounted, but the bucket lacks these changes; `feedfs recover` lists what is kept"
        );
        Ok(())
    }
}
