//! `feedfs unmount`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;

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
        let (at, mut failures) = (Mountpoint::new(&self.dir)?, Vec::new());
        ensure!(at.is_feedfs()?, "{} is not a feedfs mount", at.path.display());
        if let Ok(daemon) = Client::connect(&at.path) {
            // A file that fails is kept for recovery, so that is no reason to stay mounted.
            failures = daemon.ask(&Request::Drain, |_| {})?.failures;
        }
        let daemon = Client::connect(&at.path);
        let unmounted = at.unmount(if at.is_dead() { When::Now } else { When::Unused });
        if self.lazy && unmounted.is_err() {
            at.unmount(When::Now)?;
        } else {
            unmounted?;
            daemon.into_iter().for_each(|daemon| daemon.wait_for_exit(PATIENCE));
        }
        failures.iter().for_each(|(key, reason)| eprintln!("{key:?}: {reason}"));
        ensure!(
            failures.is_empty(),
            "unmounted, but these files are not in the bucket; the mount's log says where they are kept"
        );
        Ok(())
    }
}
