//! Copies a folder to a bucket. It walks the folder while it lists the destination, and sends what differs.
//!
//! It deletes no object and writes nothing in the folder. A file that fits in one part costs one request.

mod holdings;
mod ledger;
mod local;
mod send;
mod walk;

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use feedfs_store::{Feature, Meta, Stored};
use futures::future::join_all;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;

use self::holdings::Holdings;
use self::ledger::Ledger;
use self::local::{Kind, Local};
use self::send::{Sender, Wanted};
use self::walk::{Finding, Walk};
use super::manifest::Manifest;
use super::run::{Outcome, Selection, work_off};
use super::tree::{self, Tree};
use crate::prefetch::Progress;
use crate::transfer::Transfers;
use crate::{Error, Limits, Result};

/// How many findings go from one thread to the next at a time.
const BATCH: usize = 256;
/// How long the end of a run waits for uploads to be aborted. The next run aborts any that remain.
const CLEARING: Duration = Duration::from_secs(20);

pub struct Order<'a> {
    pub folder: &'a Path,
    pub prefix: &'a str,
    /// The folder in which runs note what they have sent.
    pub ledgers: &'a Path,
    /// Nothing is changed, in the bucket or on disk.
    pub dry_run: bool,
}

pub struct Upload {
    sender: Arc<Sender>,
    /// Resolves once the sender has been dropped.
    cleared: oneshot::Receiver<()>,
}

impl Upload {
    pub fn open(transfers: Arc<Transfers>, order: &Order) -> Result<Self> {
        let unusable = |error| tree::unusable(order.folder, &error);
        let folder = order.folder.canonicalize().map_err(unusable)?;
        let tree = Tree::open(&folder, false).map_err(unusable)?;
        let location = &transfers.store.connection().location;
        let ledger = Ledger::open(order.ledgers, &folder, location, order.prefix, order.dry_run)?;
        transfers.waive_looks();
        let (alive, cleared) = oneshot::channel();
        Ok(Self { sender: Arc::new(Sender::new(transfers, order.prefix, tree, ledger, alive)), cleared })
    }

    /// Passes each path that would be sent to `show`. That of a folder ends in `/`.
    pub async fn rehearse(self, selection: Selection, mut show: impl FnMut(&str)) -> Result<Outcome> {
        let (wanted, mut batches) = mpsc::unbounded_channel();
        let finding = tokio::spawn(find(self.sender.clone(), selection, wanted));
        while let Some(batch) = batches.recv().await {
            for Wanted { local: Local { path, kind }, .. } in batch {
                show(&if matches!(kind, Kind::Folder) { format!("{path}/") } else { path });
            }
        }
        finding.await??;
        Ok(std::mem::take(&mut self.sender.outcome.lock()))
    }

    /// It may be dropped at any time. Either way, [`Upload::finish`] comes next.
    pub async fn run(&self, selection: Selection, mut report: impl FnMut(&Progress)) -> Result<()> {
        self.abort_leftovers().await;
        let (wanted, batches) = mpsc::unbounded_channel();
        let finding = find(self.sender.clone(), selection, wanted);
        let send = |wanted| {
            let sender = self.sender.clone();
            async move {
                sender.send(wanted).await;
                Ok(())
            }
        };
        let tick = || report(&self.sender.outcome.lock().progress);
        work_off(finding, batches, Limits::default().uploads(), send, tick).await
    }

    /// Waits until the uploads in parts that were not committed have been aborted.
    pub async fn finish(self) -> Outcome {
        // Tasks that have not yet noticed the end may still count on the totals, so those stay.
        let outcome = self.sender.outcome.lock().clone();
        drop(self.sender);
        if tokio::time::timeout(CLEARING, self.cleared).await.is_err() {
            tracing::warn!("unfinished uploads may be left in the bucket; the next run aborts them");
        }
        outcome
    }

    /// Those of a run that was killed.
    async fn abort_leftovers(&self) {
        let Sender { transfers, ledger, .. } = &*self.sender;
        let abort = async |(note, upload): (String, feedfs_store::Upload)| match transfers.abort(&upload).await {
            Ok(()) => ledger.drop_note(&note),
            Err(error) => tracing::warn!("cannot abort an earlier run's upload of {:?}: {error}", upload.key),
        };
        join_all(ledger.unfinished_uploads().into_iter().map(abort)).await;
    }
}

/// Sends what has to be uploaded, in batches.
async fn find(sender: Arc<Sender>, selection: Selection, wanted: mpsc::UnboundedSender<Vec<Wanted>>) -> Result<()> {
    let selection = Arc::new(selection);
    let (found, mut findings) = mpsc::unbounded_channel();
    let walking = spawn_blocking({
        let sender = sender.clone();
        let selection = selection.clone();
        move || walk(&sender, &selection, &found)
    });
    let holdings = Holdings::of(&sender.transfers, &sender.prefix, selection.paths.as_deref()).await;
    let holdings = holdings.map_err(|error| Error::Local(format!("cannot list the destination: {error}")))?;
    let sifting = spawn_blocking(move || {
        // Opened as for a dry run, it is only read.
        let downloads =
            Manifest::open(&sender.tree, &sender.transfers.store.connection().location, &sender.prefix, true);
        let sieve = Sieve { sender: &sender, holdings, downloads: downloads.ok() };
        while let Some(batch) = findings.blocking_recv() {
            let going_on = batch.into_iter().take_while(|_| !wanted.is_closed());
            if wanted.send(going_on.filter_map(|finding| sieve.sift(finding)).collect()).is_err() {
                break;
            }
        }
    });
    walking.await?;
    Ok(sifting.await?)
}

fn walk(sender: &Sender, selection: &Selection, found: &mpsc::UnboundedSender<Vec<Finding>>) {
    let mut batch = Vec::new();
    let tell = |finding| {
        batch.push(finding);
        if batch.len() == BATCH && found.send(std::mem::take(&mut batch)).is_err() {
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(())
    };
    let folds_backslashes = sender.transfers.store.capabilities().has(Feature::FoldsBackslashes);
    let mut walk =
        Walk { tree: &sender.tree, filter: &selection.filter, prefix: &sender.prefix, folds_backslashes, tell };
    let _ = match &selection.paths {
        Some(paths) => walk.list(paths),
        None => walk.folder(""),
    };
    let _ = found.send(batch);
}

/// Decides what has to be sent, and counts all that was found.
struct Sieve<'a> {
    sender: &'a Sender,
    holdings: Holdings,
    /// The folder's own manifest, which knows the files that were staged from the destination.
    downloads: Option<Manifest>,
}

impl Sieve<'_> {
    fn sift(&self, finding: Finding) -> Option<Wanted> {
        self.sender.outcome.lock().found += 1;
        let local = match finding {
            Finding::Chosen(local) => local,
            Finding::Excluded => return None,
            Finding::Unfit(path, error) => {
                self.sender.fail(path, &error);
                return None;
            }
        };
        if let Some(clash) = self.holdings.clash(&local.path, matches!(local.kind, Kind::Folder)) {
            self.sender.fail(local.path, &clash);
            return None;
        }
        let object = self.holdings.object(&local.path);
        let is_there = match local.kind {
            Kind::Folder => self.holdings.has_folder(&local.path),
            _ => object.is_some_and(|object| self.sender.ledger.has(&local, object) || self.came_from(&local, object)),
        };
        let mut outcome = self.sender.outcome.lock();
        if is_there {
            outcome.up_to_date += 1;
            return None;
        }
        outcome.progress.files += 1;
        outcome.progress.bytes += local.kind.size();
        Some(Wanted { replaces: object.map(|object| object.version.clone()), local })
    }

    /// Whether the file is an unchanged download of the object. If so, the next run need not read it again.
    fn came_from(&self, local: &Local, object: &Meta) -> bool {
        let (Some(downloads), Kind::File(stamp)) = (&self.downloads, &local.kind) else { return false };
        let can_be_noted = stamp.blind_time().is_zero();
        let download = super::Wanted { path: local.path.clone(), meta: object.clone() };
        let open = || local::open(&self.sender.tree, &local.path, stamp).ok().flatten();
        let is_same = downloads.vouches_for(&download, open);
        if is_same && can_be_noted {
            self.sender.remember(local, &Stored { version: object.version.clone(), modified: object.modified });
        }
        is_same
    }
}
