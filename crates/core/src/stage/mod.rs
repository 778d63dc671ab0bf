//! Copies a bucket's objects to plain files. It lists and copies at once, through the mount's lister and scheduler.
//! [`Upload`] copies the other way.

mod copy;
mod manifest;
mod run;
mod tree;
mod upload;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use feedfs_store::{Item, Link, Meta};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};

use self::manifest::Manifest;
use self::run::{LARGE_FILES_AT_ONCE, work_off};
pub use self::run::{Outcome, Selection};
use self::tree::Tree;
pub use self::upload::{Order, Upload};
use crate::filter::Filter;
use crate::prefetch::Progress;
use crate::transfer::Transfers;
use crate::{Error, Limits, Result};

const HEADS_AT_ONCE: usize = 256;

/// An object that the folder lacks.
pub struct Wanted {
    /// Below the source.
    pub path: String,
    pub meta: Meta,
}

pub struct Stage {
    transfers: Arc<Transfers>,
    prefix: String,
    tree: Tree,
    manifest: Manifest,
    verifies: bool,
    large_files: Semaphore,
    outcome: Mutex<Outcome>,
}

impl Stage {
    /// A `dry_run` changes nothing on disk.
    pub fn open(
        transfers: Arc<Transfers>,
        prefix: &str,
        folder: &Path,
        verifies: bool,
        dry_run: bool,
    ) -> Result<Arc<Self>> {
        let unusable = |error| tree::unusable(folder, &error);
        let tree = Tree::open(folder, !dry_run).map_err(unusable)?;
        let manifest =
            Manifest::open(&tree, &transfers.store.connection().location, prefix, dry_run).map_err(unusable)?;
        let (large_files, outcome) =
            (Semaphore::new(Limits::default().within_descriptors(LARGE_FILES_AT_ONCE)), Mutex::default());
        Ok(Arc::new(Self { transfers, prefix: prefix.into(), tree, manifest, verifies, large_files, outcome }))
    }

    /// Passes each object that would be copied to `show`.
    pub async fn rehearse(self: Arc<Self>, selection: Selection, mut show: impl FnMut(&Wanted)) -> Result<Outcome> {
        let (sender, mut batches) = mpsc::unbounded_channel();
        let finding = tokio::spawn(self.clone().find(selection, sender));
        while let Some(batch) = batches.recv().await {
            batch.iter().for_each(&mut show);
        }
        finding.await??;
        Ok(std::mem::take(&mut self.outcome.lock()))
    }

    pub async fn run(self: Arc<Self>, selection: Selection, mut report: impl FnMut(&Progress)) -> Result<Outcome> {
        let (sender, batches) = mpsc::unbounded_channel();
        let finding = self.clone().find(selection, sender);
        let copy = |wanted| self.clone().copy(wanted);
        let tick = || report(&self.outcome.lock().progress);
        work_off(finding, batches, Limits::default().ahead(), copy, tick).await?;
        Ok(std::mem::take(&mut self.outcome.lock()))
    }

    /// Sends what has to be copied, in batches. It fails as soon as that is more than the disk can hold.
    async fn find(self: Arc<Self>, selection: Selection, wanted: mpsc::UnboundedSender<Vec<Wanted>>) -> Result<()> {
        let (sender, mut pages) = mpsc::unbounded_channel();
        let (stage, Selection { filter, paths }) = (self.clone(), selection);
        let sifting = tokio::task::spawn_blocking(move || {
            let (mut seen, mut room) = (HashSet::new(), stage.tree.room());
            while let Some(items) = pages.blocking_recv() {
                let _ = wanted.send(stage.sift(items, &filter, &mut seen, &mut room)?);
            }
            Ok(())
        });
        let listing = async move {
            match paths {
                None => self.transfers.list_tree(&self.prefix, |items| sender.send(items).is_ok()).await,
                Some(paths) => {
                    let mut found = stream::iter(paths).map(|path| self.look_up(path)).buffered(HEADS_AT_ONCE);
                    while found.next().await.is_some_and(|items| sender.send(items).is_ok()) {}
                    Ok(())
                }
            }
        };
        let (listed, sifted): (_, Result<Result<()>, _>) = tokio::join!(listing, sifting);
        sifted?.and(listed)
    }

    async fn look_up(&self, path: String) -> Vec<Item> {
        let found = match self.item(&path).await {
            // Spaces at the ends count only where a name really has them.
            Err(Error::NotFound) if path.trim() != path => self.item(path.trim()).await,
            found => found,
        };
        found.map_err(|error| self.fail(path, &error)).into_iter().collect()
    }

    async fn item(&self, path: &str) -> Result<Item> {
        tree::check(path)?;
        let key = format!("{}{path}", self.prefix);
        let head = self.transfers.head(&key).await?.ok_or(Error::NotFound)?;
        Ok(Item { key, meta: Some(head.meta) })
    }

    fn sift(
        &self,
        items: Vec<Item>,
        filter: &Filter,
        seen: &mut HashSet<u128>,
        room: &mut tree::Room,
    ) -> Result<Vec<Wanted>> {
        let mut batch = Vec::new();
        for Item { key, meta } in items {
            // A folder's marker is not a file, as in the AWS CLI.
            let Some(meta) = meta.filter(|meta| meta.size > 0 || !key.ends_with('/')) else { continue };
            let Some(path) = key.strip_prefix(&self.prefix).filter(|path| seen.insert(manifest::name(path))) else {
                continue;
            };
            self.outcome.lock().found += 1;
            if !filter.accepts(path) {
                continue;
            }
            let wanted = Wanted { path: path.into(), meta };
            if let Err(error) = tree::check(path) {
                self.fail(wanted.path, &error);
            } else if self.manifest.has(&self.tree, &wanted) {
                self.outcome.lock().up_to_date += 1;
            } else {
                room.claim(wanted.meta.size, self.manifest.on_disk(&self.tree, &wanted))?;
                let progress = &mut self.outcome.lock().progress;
                (progress.files, progress.bytes) = (progress.files + 1, progress.bytes + wanted.meta.size);
                batch.push(wanted);
            }
        }
        Ok(batch)
    }

    /// Only a full disk ends the run. Any other failure is noted against its object.
    async fn copy(self: Arc<Self>, mut wanted: Wanted) -> Result<()> {
        let mut outcome = self.copy_version(&wanted).await;
        if let Err(Error::Stale | Error::Corrupt) = outcome {
            outcome = async {
                let now = self.transfers.head(&self.key(&wanted)).await?.ok_or(Error::Stale)?.meta;
                wanted.meta = Meta { link: if now.size > 0 { Link::No } else { now.link }, ..now };
                self.copy_version(&wanted).await
            }
            .await;
        }
        match outcome {
            Ok(()) => self.outcome.lock().progress.files_done += 1,
            Err(Error::DiskFull) => {
                return Err(Error::Local("the disk is full; make room, and run this again to go on".into()));
            }
            Err(error) => self.fail(wanted.path, &error),
        }
        Ok(())
    }

    fn key(&self, wanted: &Wanted) -> String {
        format!("{}{}", self.prefix, wanted.path)
    }

    fn fail(&self, path: String, error: &Error) {
        self.outcome.lock().progress.failures.push((path, error.to_string()));
    }
}
