//! `feedfs sync`.

use std::path::PathBuf;

use anyhow::{Context, ensure};

use crate::control::{Client, Request, mount_root};

#[derive(clap::Args)]
pub struct Sync {
    /// A feedfs mount, or any folder in it
    pub dir: PathBuf,
}

impl Sync {
    pub fn run(self) -> anyhow::Result<()> {
        let real = self.dir.canonicalize().with_context(|| format!("cannot open {}", self.dir.display()))?;
        let root =
            mount_root(&real).with_context(|| format!("{} is not in a feedfs mount of yours", real.display()))?;
        let failures = Client::connect(root)?.ask(&Request::Drain, |_| {})?.failures;
        for (key, reason) in &failures {
            eprintln!("{key:?}: {reason}");
        }
        ensure!(failures.is_empty(), "the bucket lacks these changes; `feedfs recover` lists the files that are kept");
        Ok(())
    }
}
