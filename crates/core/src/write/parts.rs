//! An upload in parts, any of which can be sent early and sent again.
//!
//! It is noted in the staging folder while it exists, and aborted when it is dropped without having been committed.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use feedfs_store::{Original, Part, Payload, Stored, Target, Upload};
use futures::future::{BoxFuture, FutureExt, Shared, join_all};
use tokio::sync::OnceCell;

use super::Writer;
use super::unsent::Note;
use crate::{Error, MIB, Result};

/// The size of the first parts, and the unit in which a staged file is filled from the object that it changes.
pub const BLOCK: u64 = 8 * MIB;
/// Parts double in size after each this many, so that S3's 10,000 reach past its largest object.
const PARTS_PER_SIZE: u32 = 1000;
pub const LARGEST_FILE: u64 = 5 << 40;

/// The number and the range of each part of an object.
pub fn layout(size: u64) -> impl Iterator<Item = (u32, Range<u64>)> {
    (1..).scan(0, move |start: &mut u64, number: u32| {
        let range = *start..size.min(*start + (BLOCK << ((number - 1) / PARTS_PER_SIZE)));
        *start = range.end;
        (!range.is_empty()).then_some((number, range))
    })
}

pub enum Content {
    Staged(Payload),
    /// The same range of the original.
    Copy,
}

struct Sent {
    range: Range<u64>,
    /// Its bytes have changed since.
    outdated: bool,
    task: Shared<BoxFuture<'static, Result<Part>>>,
}

struct Begun {
    writer: Arc<Writer>,
    target: Target,
    original: Option<Original>,
    upload: OnceCell<Upload>,
    committed: AtomicBool,
    dropped: AtomicBool,
}

pub struct Parts {
    begun: Arc<Begun>,
    sent: BTreeMap<u32, Sent>,
}

impl Parts {
    /// Nothing is sent until the first part is.
    pub fn new(writer: &Arc<Writer>, target: Target, original: Option<Original>) -> Self {
        let (writer, (upload, committed, dropped)) = (writer.clone(), Default::default());
        Self { begun: Arc::new(Begun { writer, target, original, upload, committed, dropped }), sent: BTreeMap::new() }
    }

    pub fn can_copy(&self) -> bool {
        self.begun.original.is_some()
    }

    pub fn was_ever_sent(&self, number: u32) -> bool {
        self.sent.contains_key(&number)
    }

    pub fn is_current(&self, number: u32, range: &Range<u64>) -> bool {
        let failed = |sent: &Sent| matches!(sent.task.clone().now_or_never(), Some(Err(_)));
        self.sent.get(&number).is_some_and(|sent| sent.range == *range && !sent.outdated && !failed(sent))
    }

    pub fn outdate(&mut self, changed: &Range<u64>) {
        let reached = self.sent.values_mut().rev().take_while(|sent| sent.range.end > changed.start);
        reached.for_each(|sent| sent.outdated |= sent.range.start < changed.end);
    }

    pub fn send(&mut self, number: u32, range: Range<u64>, content: Content) {
        let (begun, earlier, copied) = (self.begun.clone(), self.sent.remove(&number), range.clone());
        let task = tokio::spawn(async move {
            // An earlier attempt must not land after this one.
            join_all(earlier.map(|earlier| earlier.task)).await;
            let (upload, transfers) = (begun.upload().await?, &begun.writer.transfers);
            let sending = async {
                match (content, &begun.original) {
                    (Content::Staged(payload), _) => Ok(transfers.put_part(upload, number, &payload).await?),
                    (Content::Copy, Some(original)) => {
                        Ok(transfers.copy_part(upload, number, original, &copied).await?)
                    }
                    (Content::Copy, None) => Err(Error::Local("there is nothing to copy from".into())),
                }
            };
            // A part that is still in the queue when the upload is given up is not sent.
            let mut sending = std::pin::pin!(sending);
            std::future::poll_fn(|context| match begun.dropped.load(Relaxed) {
                true => std::task::Poll::Ready(Err(Error::Abandoned)),
                false => sending.as_mut().poll(context),
            })
            .await
        });
        self.sent.insert(number, Sent { range, outdated: false, task: async { task.await? }.boxed().shared() });
    }

    /// Every part of `layout(size)` must be current.
    pub async fn commit(self, size: u64) -> Result<Stored> {
        let count = layout(size).count();
        let mut outcomes = join_all(self.sent.values().map(|sent| sent.task.clone())).await;
        outcomes.truncate(count);
        let parts = outcomes.into_iter().collect::<Result<Vec<_>>>()?;
        let Begun { writer, target, committed, .. } = &*self.begun;
        let stored = writer.transfers.commit(self.begun.upload().await?, &parts, target).await?;
        committed.store(true, Relaxed);
        Ok(stored)
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        self.begun.dropped.store(true, Relaxed);
    }
}

impl Begun {
    fn note_id(upload: &Upload) -> String {
        blake3::hash(upload.id.as_bytes()).to_hex().to_string()
    }

    async fn upload(&self) -> Result<&Upload> {
        let begin = async || {
            let upload = self.writer.transfers.begin(&self.target, self.original.as_ref()).await?;
            // Without its note, only a crash would leave it behind.
            let note = Note::Upload { key: upload.key.clone(), id: upload.id.clone() };
            let _ = self.writer.unsent.own.note(&Self::note_id(&upload), &note);
            Ok(upload)
        };
        self.upload.get_or_try_init(begin).await
    }
}

impl Drop for Begun {
    fn drop(&mut self) {
        let (Some(upload), writer) = (self.upload.take(), self.writer.clone()) else { return };
        if *self.committed.get_mut() && !writer.transfers.store.keeps_parts() {
            writer.unsent.own.drop_all(&Self::note_id(&upload));
        } else if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                match writer.transfers.abort(&upload).await {
                    Ok(()) => writer.unsent.own.drop_all(&Self::note_id(&upload)),
                    Err(error) => tracing::warn!("cannot abort an upload of {:?}: {error}", upload.key),
                }
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_file_fits_the_limits_on_parts() {
        let parts: Vec<_> = layout(LARGEST_FILE).map(|(_, range)| range).collect();
        assert!(parts.len() <= 10_000 && parts.iter().all(|part| part.end - part.start <= 5 << 30));
        assert!(parts.windows(2).all(|pair| pair[0].end == pair[1].start && pair[0].end % BLOCK == 0));
        assert_eq!(parts.last().unwrap().end, LARGEST_FILE);
    }
}
