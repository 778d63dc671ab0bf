//! The one scheduler for requests to the bucket: who goes first, how much memory they may hold, and when to try again.

mod buffers;
mod changes;
mod conditions;
mod descriptions;
mod download;
mod gate;
mod health;
pub mod listing;
mod markers;
mod pace;
mod pending;
mod quota;
mod retry;
pub mod tier;

use std::sync::Arc;
use std::time::Duration;

use feedfs_store::{Error, Head, ListRequest, Page, Result, Store};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

pub use buffers::PIECE;
pub use conditions::fleeting_prefix;
pub use download::{Download, Unshared};
pub use gate::{Permit, Priority};
pub use health::Purpose;

use self::buffers::Buffers;
use self::conditions::Looks;
use self::descriptions::Descriptions;
use self::gate::Gate;
use self::health::Health;
use self::pace::{Kind, Pace};
use self::pending::Pending;
use self::quota::Reserve;
use self::tier::Tier;
use crate::Limits;
use crate::meters::Traffic;

const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
const QUOTA_POLL: Duration = Duration::from_millis(500);
/// A page of XML and its parsed form.
const PAGE_MEMORY: u64 = 512 << 10;

pub struct Transfers {
    pub store: Arc<dyn Store>,
    pub traffic: Traffic,
    pub tier: Option<Arc<Tier>>,
    pub pending: Arc<Pending>,
    gate: Arc<Gate>,
    buffers: Arc<Buffers>,
    health: Health,
    looks: Looks,
    descriptions: Descriptions,
    pace: Mutex<Pace>,
    reserve: Reserve,
    patience: Duration,
}

impl Transfers {
    pub fn new(store: Arc<dyn Store>, tier: Option<Arc<Tier>>, patience: Duration, limits: Limits) -> Arc<Self> {
        Arc::new(Self {
            store,
            traffic: Traffic::default(),
            tier,
            pending: Arc::default(),
            gate: Gate::new(&limits),
            buffers: Arc::default(),
            health: Health::default(),
            looks: Looks::default(),
            descriptions: Descriptions::default(),
            pace: Mutex::default(),
            reserve: Reserve::default(),
            patience,
        })
    }

    /// What is wrong with the store, if its latest answer to some kind of request was a failure.
    pub fn failure(&self) -> Option<String> {
        self.health.failure()
    }

    /// Waits for a turn to make one request that holds up to `memory` bytes at a time.
    pub async fn admit(&self, priority: Priority, memory: u64) -> Permit {
        loop {
            let permit = self.gate.admit(priority, memory).await;
            // Only now, since the quota may have gone while this was in the queue.
            if self.is_within_quota(priority) {
                return permit;
            }
            drop(permit);
            // Thousands may wait here at once.
            sleep(QUOTA_POLL.mul_f64(0.5 + fastrand::f64())).await;
        }
    }

    pub fn try_admit(&self, priority: Priority, memory: u64) -> Option<Permit> {
        if !self.is_within_quota(priority) {
            return None;
        }
        self.gate.try_admit(priority, memory)
    }

    fn is_within_quota(&self, priority: Priority) -> bool {
        self.store.quota().is_none_or(|quota| self.reserve.allows(priority, quota, self.gate.reads()))
    }

    /// Whether a request of this priority waits for its turn.
    pub fn is_waiting(&self, priority: Priority) -> bool {
        self.gate.is_waiting(priority)
    }

    pub fn memory_in_flight(&self) -> u64 {
        self.gate.memory()
    }

    /// Gives back the memory that has not been needed since the last call.
    pub fn trim(&self) {
        self.buffers.trim();
    }

    /// A program has read a file of a dataset. One that had been fetched on a guess earns more guesses.
    pub fn file_was_read(&self, was_guessed: bool) {
        self.gate.file_was_read(was_guessed);
    }

    /// How long the bucket usually takes to answer.
    pub fn round_trip(&self) -> Duration {
        self.pace.lock().usual(Kind::Object)
    }

    /// How long this many bytes would take with all of the link.
    pub fn time_for(&self, bytes: u64) -> Duration {
        self.gate.time_for(bytes)
    }

    pub async fn head(&self, key: &str) -> Result<Option<Head>> {
        self.after_promises(key).await?;
        let _permit = self.admit(Priority::Demand, 0).await;
        let found = self.retry(Purpose::Naming, &mut || self.send_head(key)).await?;
        if let Some(head) = &found {
            self.descriptions.note(key, &head.meta.version, &head.properties);
        }
        Ok(found)
    }

    async fn send_head(&self, key: &str) -> Result<Option<Head>> {
        self.ask(Kind::Object, &|| self.traffic.heads.counting(self.store.head(key))).await
    }

    pub async fn head_with_checksum(&self, key: &str) -> Result<Option<Head>> {
        let _permit = self.admit(Priority::Demand, 0).await;
        let send = || self.traffic.heads.counting(self.store.head_with_checksum(key));
        self.retry(Purpose::Naming, &mut || self.ask(Kind::Object, &send)).await
    }

    pub fn page_size(&self) -> usize {
        self.store.capabilities().page_size
    }

    /// Listings limit their own concurrency, and readers wait for them, so they count as demand.
    pub async fn list(&self, request: &ListRequest) -> Result<Page> {
        self.after_promises(&request.prefix).await?;
        let (kind, memory) = if request.limit > 2 { (Kind::Page, PAGE_MEMORY) } else { (Kind::Probe, 0) };
        let _permit = self.admit(Priority::Demand, memory).await;
        let send = || self.traffic.lists.counting(self.store.list(request));
        let mut page = self.retry(Purpose::Naming, &mut || self.ask(kind, &send)).await?;
        self.sort_out_markers(&mut page);
        Ok(page)
    }

    /// One attempt at a request that changes nothing.
    async fn ask<T, F>(&self, kind: Kind, send: &impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let outcome = timeout(REPLY_TIMEOUT.min(self.patience), self.hedge(kind, send)).await;
        outcome.unwrap_or_else(|_| Err(unanswered()))
    }

    /// Sends a second copy of a request that is unusually slow, and takes whichever reply comes first.
    async fn hedge<T, F>(&self, kind: Kind, send: &impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let (sent, late_after) = (Instant::now(), self.pace.lock().late_after(kind));
        let second = async {
            sleep(late_after).await;
            while !self.pace.lock().may_hedge() {
                sleep(late_after).await;
            }
            send().await
        };
        let reply = tokio::select! {
            biased;
            reply = send() => reply,
            Ok(reply) = second => Ok(reply),
        }?;
        self.pace.lock().answered(kind, sent.elapsed());
        Ok(reply)
    }
}

fn unanswered() -> Error {
    Error::Transient("the store did not answer in time".into())
}
