//! An upload in parts, any of which can be sent early and sent again.
//!
//! Its owner keeps a note of it while it exists. It is aborted when it is dropped without having been committed.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use feedfs_store::{Feature, Guard, Original, Part, Payload, Stored, Target, Upload};
use futures::future::{BoxFuture, FutureExt, Shared};
use futures::stream::{FuturesUnordered, TryStreamExt};
use tokio::task::{AbortHandle, JoinHandle};

use super::layout::Layout;
use super::notes::Note;
use super::writer::Writer;
use crate::Result;
use crate::transfer::Transfers;

/// Whom an upload is made for. The upload holds on to its owner until it has been committed or aborted.
pub trait Owner: Send + Sync + 'static {
    fn transfers(&self) -> &Transfers;

    /// Whether an object keeps the properties of the one that it replaces, which may take a request.
    fn keeps_properties(&self) -> bool;

    /// Leaves a note from which the upload can be aborted after a crash. `id` is fit for a file's name.
    fn note(&self, id: &str, upload: &Upload) -> std::io::Result<()>;

    fn drop_note(&self, id: &str);
}

impl Owner for Writer {
    fn transfers(&self) -> &Transfers {
        &self.transfers
    }

    fn keeps_properties(&self) -> bool {
        true
    }

    fn note(&self, id: &str, upload: &Upload) -> std::io::Result<()> {
        self.unsent.own.note(id, &Note::Upload { key: upload.key.clone(), id: upload.id.clone() })
    }

    fn drop_note(&self, id: &str) {
        self.unsent.own.drop_note(id);
    }
}

#[derive(Clone)]
pub enum Source {
    Staged(Payload),
    /// The same range of the original.
    Copy,
    /// The same, by way of this machine.
    Relayed(Arc<Writer>),
}

type Outcome<T> = Shared<BoxFuture<'static, Result<T>>>;

fn outcome<T: Clone + Send + Sync + 'static>(task: JoinHandle<Result<T>>) -> Outcome<T> {
    async { task.await? }.boxed().shared()
}

fn has_failed<T: Clone>(outcome: &Outcome<T>) -> bool {
    matches!(outcome.clone().now_or_never(), Some(Err(_)))
}

struct Sent {
    range: Range<u64>,
    /// Its bytes have changed since.
    is_outdated: bool,
    outcome: Outcome<Part>,
}

/// What the tasks of one upload share. The last of them to end clears up.
struct Common {
    owner: Arc<dyn Owner>,
    target: Target,
    original: Option<Original>,
    upload: OnceLock<Upload>,
    is_committed: AtomicBool,
}

pub struct Parts {
    common: Arc<Common>,
    /// All parts wait for this one request, and so fail together if it does.
    begun: Outcome<(Upload, Target)>,
    /// That of the parts which are sent while their file is written.
    pub layout: Layout,
    sent: BTreeMap<u32, Sent>,
    tasks: Vec<AbortHandle>,
}

impl Parts {
    pub fn begin(owner: &Arc<impl Owner>, target: Target, original: Option<Original>, layout: Layout) -> Self {
        let common = Arc::new(Common {
            owner: owner.clone(),
            target,
            original,
            upload: OnceLock::new(),
            is_committed: AtomicBool::new(false),
        });
        // This is never cancelled, since an upload whose id is not heard cannot be aborted.
        let begun = outcome(tokio::spawn(common.clone().begin()));
        Self { common, begun, layout, sent: BTreeMap::new(), tasks: Vec::new() }
    }

    pub fn can_copy(&self) -> bool {
        self.common.original.is_some()
    }

    pub fn is_broken(&self) -> bool {
        has_failed(&self.begun)
    }

    pub fn was_ever_sent(&self, number: u32) -> bool {
        self.sent.contains_key(&number)
    }

    pub fn is_current(&self, number: u32, range: &Range<u64>) -> bool {
        self.sent
            .get(&number)
            .is_some_and(|sent| sent.range == *range && !sent.is_outdated && !has_failed(&sent.outcome))
    }

    pub fn outdate(&mut self, changed: &Range<u64>) {
        for sent in self.sent.values_mut().rev().take_while(|sent| sent.range.end > changed.start) {
            sent.is_outdated |= sent.range.start < changed.end;
        }
    }

    pub fn send(&mut self, number: u32, range: Range<u64>, source: Source) {
        let common = self.common.clone();
        let begun = self.begun.clone();
        let earlier = self.sent.remove(&number).map(|earlier| earlier.outcome).filter(|earlier| !has_failed(earlier));
        let copied = range.clone();
        let task = tokio::spawn(async move {
            // An earlier attempt must not land after this one. If it waits out an outage, this one need not.
            if let Some(earlier) = earlier
                && let Err(error) = earlier.await
                && error.may_pass()
            {
                return Err(error);
            }
            let (upload, _) = begun.await?;
            let transfers = common.owner.transfers();
            let original = || common.original.as_ref().expect("only an upload with an original copies");
            Ok(match source {
                Source::Staged(payload) => transfers.put_part(&upload, number, &payload).await?,
                Source::Copy => transfers.copy_part(&upload, number, original(), &copied).await?,
                Source::Relayed(writer) => {
                    let (payload, _room) = writer.fetch_to_relay(original(), copied).await?;
                    transfers.put_part(&upload, number, &payload).await?
                }
            })
        });
        self.tasks.push(task.abort_handle());
        self.sent.insert(number, Sent { range, is_outdated: false, outcome: outcome(task) });
    }

    /// Waits until the store has every part that was sent. It fails as soon as one of those does.
    pub async fn arrived(&self) -> Result<Vec<Part>> {
        let sending: FuturesUnordered<_> = self.sent.values().map(|sent| sent.outcome.clone()).collect();
        sending.try_collect().await
    }

    /// Joins `first` and then every part that was sent.
    pub async fn commit(self, mut first: Vec<Part>) -> Result<Stored> {
        first.extend(self.arrived().await?);
        first.sort_by_key(|part| part.number);
        let Common { owner, is_committed, .. } = &*self.common;
        let transfers = owner.transfers();
        // Unless the store pinned each part to the version, they may be of two. No part is visible yet.
        if let Some(other) = self.common.other_original()
            && !transfers.store.capabilities().enforces(Guard::PartSource)
        {
            transfers.expect(&other.key, Some(&other.meta.version)).await?;
        }
        let (upload, target) = self.begun.clone().await?;
        let stored = transfers.commit(&upload, &first, &target).await?;
        is_committed.store(true, Relaxed);
        Ok(stored)
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        self.tasks.iter().for_each(AbortHandle::abort);
    }
}

fn note_id(upload: &Upload) -> String {
    blake3::hash(upload.id.as_bytes()).to_hex().to_string()
}

impl Common {
    /// The original of a copy to another key. That of an edit is pinned by the commit's own condition.
    fn other_original(&self) -> Option<&Original> {
        self.original.as_ref().filter(|original| original.key != self.target.key)
    }

    /// Also returns the target, with its properties.
    async fn begin(self: Arc<Self>) -> Result<(Upload, Target)> {
        let transfers = self.owner.transfers();
        let inherits = self.other_original().is_none() && self.owner.keeps_properties();
        let target = if inherits { transfers.inheriting(&self.target).await? } else { self.target.clone() };
        let upload = transfers.begin(&target, self.original.as_ref()).await?;
        // Without its note, only a crash would leave it behind.
        let _ = self.owner.note(&note_id(&upload), &upload);
        Ok((self.upload.get_or_init(|| upload).clone(), target))
    }
}

impl Drop for Common {
    fn drop(&mut self) {
        let Some(upload) = self.upload.take() else { return };
        let owner = self.owner.clone();
        if *self.is_committed.get_mut() && !owner.transfers().store.capabilities().has(Feature::LastingParts) {
            owner.drop_note(&note_id(&upload));
        } else if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                match owner.transfers().abort(&upload).await {
                    Ok(()) => owner.drop_note(&note_id(&upload)),
                    Err(error) => tracing::warn!("cannot abort an upload of {:?}: {error}", upload.key),
                }
            });
        }
    }
}
