//! One range of one version, which resumes where it broke off.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use feedfs_store::{Body, Error, Meta, Result};
use futures::StreamExt;
use tokio::time::{Instant, timeout};

use super::pace::Kind;
use super::{Attempts, Permit, Transfers};

pub struct Download<'a> {
    transfers: &'a Transfers,
    key: &'a str,
    meta: &'a Meta,
    /// What has yet to arrive.
    missing: Range<u64>,
    length: u64,
    body: Option<Body>,
    /// Arrived, and not yet handed on.
    surplus: Bytes,
    began: Instant,
    longest_gap: Duration,
    _permit: Permit,
}

impl Transfers {
    pub fn download<'a>(&'a self, permit: Permit, key: &'a str, meta: &'a Meta, range: Range<u64>) -> Download<'a> {
        Download {
            transfers: self,
            key,
            meta,
            length: range.end - range.start,
            missing: range,
            body: None,
            surplus: Bytes::new(),
            began: Instant::now(),
            longest_gap: Duration::ZERO,
            _permit: permit,
        }
    }
}

impl Download<'_> {
    /// The next `length` bytes of the range.
    pub async fn take(&mut self, length: u64) -> Result<Bytes> {
        let length = length as usize;
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            if self.surplus.is_empty() {
                // Letting go of the last chunk lets the connection use its buffer again.
                self.surplus = Bytes::new();
                self.surplus = self.receive().await?;
            }
            bytes.extend_from_slice(&self.surplus.split_to(self.surplus.len().min(length - bytes.len())));
        }
        Ok(bytes.into())
    }

    async fn receive(&mut self) -> Result<Bytes> {
        let Self { transfers, key, meta, .. } = *self;
        let mut attempts = Attempts::new();
        loop {
            let body = match &mut self.body {
                Some(body) => body,
                None => {
                    let range = &self.missing;
                    let send = || transfers.store.get(key, meta, range.clone());
                    self.body.insert(transfers.persist(&mut attempts, Kind::Object, send).await?)
                }
            };
            // A link that has become slower than usual must still get through.
            let limit = transfers.pace.lock().stalled_after() * 2u32.pow(attempts.failures.min(5));
            let waiting = Instant::now();
            let error = match timeout(limit.min(transfers.patience), body.next()).await {
                Ok(Some(Ok(chunk))) if chunk.len() as u64 <= self.missing.end - self.missing.start => {
                    self.arrived(chunk.len() as u64, waiting.elapsed());
                    return Ok(chunk);
                }
                Ok(Some(Ok(_))) => return Err(Error::Refused("the store sent more than was asked for".into())),
                Ok(Some(Err(error))) => error,
                Ok(None) => Error::Transient("the reply ended early".into()),
                Err(_) => Error::Transient("the reply stalled".into()),
            };
            self.body = None;
            transfers.back_off(&mut attempts, error).await?;
        }
    }

    fn arrived(&mut self, bytes: u64, gap: Duration) {
        self.missing.start += bytes;
        self.longest_gap = self.longest_gap.max(gap);
        if self.missing.is_empty() {
            self.transfers.pace.lock().paused(self.longest_gap);
            self.transfers.gate.adapt(|concurrency| concurrency.finished(self.length, self.began.elapsed()));
        }
    }
}
