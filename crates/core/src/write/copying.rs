//! Copies an object in the best way that the store has: whole, in parts, or through this machine.

use std::ops::Range;
use std::sync::Arc;

use feedfs_store::{Feature, Original, Payload, Stored, Target};
use tokio::sync::SemaphorePermit;

use super::parts::{Parts, Source};
use super::writer::{RELAYED_PARTS, Writer};
use crate::transfer::Priority;
use crate::{MIB, Result};

/// Above this many parts, copying in parts is worth its extra requests.
const PARTS_COPIED_WHOLE: u64 = 4;
const LARGEST_USUAL_COPY: u64 = 5 << 30;

impl Writer {
    /// None means that one request to copy all of it is best. With `needs_parts`, that has been refused.
    pub(super) async fn copy_piecewise(
        self: &Arc<Self>,
        original: &Original,
        target: &Target,
        needs_parts: bool,
    ) -> Option<Result<Stored>> {
        let has = |feature| self.transfers.store.capabilities().has(feature);
        let size = original.meta.size;
        let can_copy_whole = has(Feature::Copies)
            && (size <= LARGEST_USUAL_COPY || has(Feature::LargeCopies))
            && (!target.properties.has_key() || has(Feature::KeyedCopies));
        let prefers_parts = needs_parts || !can_copy_whole || size > PARTS_COPIED_WHOLE * self.part_size;
        let source = if prefers_parts && size > 0 && has(Feature::PartCopies) {
            Source::Copy
        } else if can_copy_whole {
            return None;
        } else if size <= self.part_size {
            return Some(self.relay_whole(original, target).await);
        } else {
            Source::Relayed(self.clone())
        };
        let layout = self.layout(size);
        let mut parts = Parts::begin(self, target.clone(), Some(original.clone()), layout);
        for (number, range) in layout.parts(size) {
            parts.send(number, range, source.clone());
        }
        Some(parts.commit(Vec::new()).await)
    }

    async fn relay_whole(&self, original: &Original, target: &Target) -> Result<Stored> {
        let (payload, _room) = self.fetch_to_relay(original, 0..original.meta.size).await?;
        Ok(self.transfers.put(target, &payload, None).await?)
    }

    /// The permit stands for the payload's memory.
    pub(super) async fn fetch_to_relay(
        &self,
        original: &Original,
        range: Range<u64>,
    ) -> Result<(Payload, SemaphorePermit<'_>)> {
        let length = range.end - range.start;
        let parts = length.div_ceil(self.part_size).min(RELAYED_PARTS as u64);
        let room = self.relays.acquire_many(parts as u32).await.expect("it is never closed");
        let permit = self.transfers.admit(Priority::Upload, length.min(MIB)).await;
        match self.transfers.download(permit, &original.key, &original.meta, range).take(length).await {
            // As when the store copies.
            Err(feedfs_store::Error::Gone) => Err(feedfs_store::Error::Conflict.into()),
            bytes => Ok((Payload::of(bytes?), room)),
        }
    }
}
