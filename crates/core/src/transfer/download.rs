//! One range of one version, which resumes where it broke off.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use feedfs_store::{Body, Checksum, Error, Meta, Repeatable, Result};
use futures::StreamExt;
use tokio::time::{Instant, timeout};

use super::gate::Arrival;
use super::health::Purpose;
use super::pace::Kind;
use super::tier::{Tier, entry_range};
use super::{Permit, Transfers};

const TRIES_AT_INTACT_BYTES: u32 = 3;

pub struct Download<'a> {
    origin: Origin<'a>,
    /// What has yet to be handed on, or put in `surplus`.
    wanted: Range<u64>,
    /// Arrived, and not yet handed on.
    surplus: Bytes,
    /// The tier has lacked one entry, and so probably lacks the rest.
    missed: bool,
    unshared: Vec<Unshared>,
    permit: Permit,
}

/// An entry that came from the bucket while the shared cache's backlog was full.
pub struct Unshared {
    pub name: String,
    pub range: Range<u64>,
}

impl Drop for Download<'_> {
    fn drop(&mut self) {
        if let Some(arrival) = self.origin.arrival {
            self.permit.report(arrival, self.origin.began.elapsed());
        }
    }
}

/// A range from the bucket itself.
struct Origin<'a> {
    transfers: &'a Transfers,
    key: &'a str,
    meta: &'a Meta,
    /// What has yet to arrive.
    missing: Range<u64>,
    length: u64,
    body: Option<Body>,
    checksum: Option<Checksum>,
    surplus: Bytes,
    began: Instant,
    longest_gap: Duration,
    stalled_after: Duration,
    arrival: Option<Arrival>,
}

impl Transfers {
    pub fn download<'a>(&'a self, permit: Permit, key: &'a str, meta: &'a Meta, range: Range<u64>) -> Download<'a> {
        let origin = Origin::new(self, key, meta, range.clone());
        Download { origin, wanted: range, surplus: Bytes::new(), missed: false, unshared: Vec::new(), permit }
    }
}

impl Download<'_> {
    /// The next `length` bytes of the range.
    pub async fn take(&mut self, length: u64) -> Result<Bytes> {
        let Some(tier) = &self.origin.transfers.tier else { return self.origin.take(length).await };
        let mut buffer = self.origin.transfers.buffers.take(length);
        while !buffer.is_full() {
            if self.surplus.is_empty() {
                self.surplus = self.next_entry(tier).await?;
            }
            buffer.top_up(&mut self.surplus);
        }
        Ok(buffer.freeze())
    }

    /// Of the whole object, if the store has sent one.
    pub fn checksum(&self) -> Option<&Checksum> {
        self.origin.checksum.as_ref()
    }

    pub fn take_unshared(&mut self) -> Vec<Unshared> {
        std::mem::take(&mut self.unshared)
    }

    /// The wanted part of the tier's next entry, from the tier or else from the bucket.
    async fn next_entry(&mut self, tier: &std::sync::Arc<Tier>) -> Result<Bytes> {
        let Origin { transfers, key, meta, began, .. } = self.origin;
        let range = entry_range(meta.size, self.wanted.start);
        let name = tier.name(&transfers.store.connection().location, key, meta, range.start);
        let found = if self.missed { None } else { tier.get(&name, range.end - range.start).await };
        let entry = match found {
            Some(entry) => {
                if range.end >= self.wanted.end {
                    self.origin.arrival =
                        Some(Arrival { bytes: self.origin.length, is_shared: true, took: began.elapsed() });
                }
                entry
            }
            None => {
                if !std::mem::replace(&mut self.missed, true) {
                    let end = entry_range(meta.size, self.wanted.end - 1).end;
                    self.origin = Origin::new(transfers, key, meta, range.start..end);
                }
                let entry = self.origin.take(range.end - range.start).await?;
                if !tier.offer(&name, &entry) {
                    self.unshared.push(Unshared { name, range: range.clone() });
                }
                entry
            }
        };
        let part = self.wanted.start..self.wanted.end.min(range.end);
        self.wanted.start = part.end;
        Ok(entry.slice((part.start - range.start) as usize..(part.end - range.start) as usize))
    }
}

impl<'a> Origin<'a> {
    fn new(transfers: &'a Transfers, key: &'a str, meta: &'a Meta, missing: Range<u64>) -> Self {
        Self {
            transfers,
            key,
            meta,
            length: missing.end - missing.start,
            missing,
            body: None,
            checksum: None,
            surplus: Bytes::new(),
            began: Instant::now(),
            longest_gap: Duration::ZERO,
            stalled_after: transfers.pace.lock().stalled_after(),
            arrival: None,
        }
    }

    /// A whole object is compared with the store's checksum, if a dependable one came with it.
    async fn take(&mut self, length: u64) -> Result<Bytes> {
        for _ in 0..TRIES_AT_INTACT_BYTES {
            let bytes = self.receive(length).await?;
            let expected =
                self.checksum.as_ref().filter(|checksum| checksum.is_dependable() && length == self.meta.size);
            if expected.is_none_or(|expected| expected.matches(&bytes)) {
                return Ok(bytes);
            }
            tracing::warn!("{:?} arrived with other bytes than the store's checksum is of", self.key);
            self.transfers.traffic.retries.add(1);
            *self = Self::new(self.transfers, self.key, self.meta, 0..length);
        }
        Err(Error::Refused("its bytes do not match the store's checksum".into()))
    }

    async fn receive(&mut self, length: u64) -> Result<Bytes> {
        let transfers = self.transfers;
        // Most of a request's life can be its wait for the first byte, which needs no buffer.
        if length > 0 && self.surplus.is_empty() {
            self.surplus = transfers.retry(Purpose::Reading, self).await?;
        }
        let mut buffer = transfers.buffers.take(length);
        buffer.top_up(&mut self.surplus);
        while !buffer.is_full() {
            self.surplus = transfers.retry(Purpose::Reading, self).await?;
            buffer.top_up(&mut self.surplus);
        }
        Ok(buffer.freeze())
    }

    fn arrived(&mut self, bytes: u64, gap: Duration) {
        self.missing.start += bytes;
        self.transfers.traffic.bytes_in.add(bytes);
        self.longest_gap = self.longest_gap.max(gap);
        if self.missing.is_empty() {
            self.transfers.pace.lock().paused(self.longest_gap);
            self.arrival = Some(Arrival { bytes: self.length, is_shared: false, took: self.began.elapsed() });
        }
    }
}

/// Receives the next chunk. After a failure, it asks for the rest again.
impl Repeatable<Bytes> for Origin<'_> {
    async fn attempt(&mut self, failures: u32) -> Result<Bytes> {
        let Self { transfers, key, meta, .. } = *self;
        let mut body = match self.body.take() {
            Some(body) => body,
            None => {
                let range = &self.missing;
                let send = || transfers.traffic.gets.counting(transfers.store.get(key, meta, range.clone()));
                transfers.ask(Kind::Object, &send).await?
            }
        };
        if self.checksum.is_none() {
            self.checksum = body.checksum.take();
        }
        // A link that has become slower than usual must still get through.
        let limit = self.stalled_after * 2u32.pow(failures.min(5));
        let waiting = Instant::now();
        match timeout(limit.min(transfers.patience), body.chunks.next()).await {
            Ok(Some(Ok(chunk))) if chunk.len() as u64 <= self.missing.end - self.missing.start => {
                self.arrived(chunk.len() as u64, waiting.elapsed());
                self.body = Some(body);
                Ok(chunk)
            }
            Ok(Some(Ok(_))) => Err(Error::Refused("the store sent more than was asked for".into())),
            Ok(Some(Err(error))) => Err(error),
            Ok(None) => Err(Error::Transient("the reply ended early".into())),
            Err(_) => Err(Error::Transient("the reply stalled".into())),
        }
    }
}
