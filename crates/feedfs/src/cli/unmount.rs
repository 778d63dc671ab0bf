//! `feedfs unmount`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;

use crate::control::Client;
use crate::fuse::{Mountpoint, When};

/// A daemon lives on while its folder is also mounted elsewhere, as in a container.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Unmount {
    /// The folder that was mounted on
    pub dir: PathBuf,
}

impl Unmount {
    pub fn run(self) -> anyhow::Result<()> {
        let at = Mountpoint::new(&self.dir)?;
        ensure!(at.is_feedfs()?, "{} is not a feedfs mount", at.path.display());
        let daemon = Client::connect(&at.path);
        at.unmount(if at.is_dead() { When::Now } else { When::Unused })?;
        daemon.into_iter().for_each(|daemon| daemon.wait_for_exit(PATIENCE));
        Ok(())
    }
}
