//! The one scheduler for requests to the bucket: who goes first, how much memory they may hold, and when to try again.

mod changes;
mod download;
mod gate;
pub mod listing;
mod pace;
pub mod tier;

use std::sync::Arc;
use std::time::Duration;

use feedfs_store::{Error, Head, ListRequest, Page, Result, Store};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

pub use download::Download;
pub use gate::{Permit, Priority};

use self::gate::Gate;
use self::pace::{Kind, Pace};
use self::tier::Tier;
use crate::meters::Traffic;

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
/// A page of XML and its parsed form.
const PAGE_MEMORY: u64 = 512 << 10;

pub struct Transfers {
    pub store: Arc<dyn Store>,
    pub traffic: Traffic,
    pub tier: Option<Arc<Tier>>,
    gate: Arc<Gate>,
    pace: Mutex<Pace>,
    patience: Duration,
}

impl Transfers {
    pub fn new(store: Arc<dyn Store>, tier: Option<Arc<Tier>>, patience: Duration) -> Arc<Self> {
        let (traffic, gate, pace) = Default::default();
        Arc::new(Self { store, traffic, tier, gate, pace, patience })
    }

    /// Waits for a turn to make one request that holds up to `memory` bytes at a time.
    pub async fn admit(&self, priority: Priority, memory: u64) -> Permit {
        self.gate.admit(priority, memory).await
    }

    pub fn try_admit(&self, priority: Priority, memory: u64) -> Option<Permit> {
        self.gate.try_admit(priority, memory)
    }

    pub async fn head(&self, key: &str) -> Result<Option<Head>> {
        let _permit = self.admit(Priority::Demand, 0).await;
        self.persist(&mut Attempts::new(), Kind::Object, || self.traffic.heads.counting(self.store.head(key))).await
    }

    /// Listings limit their own concurrency, and readers wait for them, so they count as demand.
    pub async fn list(&self, request: &ListRequest) -> Result<Page> {
        let (kind, memory) = if request.limit > 2 { (Kind::Page, PAGE_MEMORY) } else { (Kind::Probe, 0) };
        let _permit = self.admit(Priority::Demand, memory).await;
        self.persist(&mut Attempts::new(), kind, || self.traffic.lists.counting(self.store.list(request))).await
    }

    /// Repeats a request that is safe to repeat until it is answered, or patience runs out.
    async fn persist<T, F>(&self, attempts: &mut Attempts, kind: Kind, send: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        loop {
            let outcome = timeout(REPLY_TIMEOUT.min(self.patience), self.hedge(kind, &send)).await;
            match outcome.unwrap_or_else(|_| Err(Error::Transient("the store did not answer in time".into()))) {
                Ok(reply) => return Ok(reply),
                Err(error) => self.back_off(attempts, error).await?,
            }
        }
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

    /// Waits before the next attempt, or gives the error back when there will be none.
    async fn back_off(&self, attempts: &mut Attempts, error: Error) -> Result<()> {
        if matches!(error, Error::Throttled(_)) {
            self.gate.adapt(|concurrency| concurrency.throttled());
        }
        if !error.is_retryable() || attempts.latest - attempts.progressed >= self.patience {
            return Err(error);
        }
        tracing::debug!("trying again: {error}");
        self.traffic.retries.add(1);
        let pause = LONGEST_BACKOFF.min(FIRST_BACKOFF * 2u32.pow(attempts.failures.min(10)));
        attempts.failures += 1;
        sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        attempts.latest = Instant::now();
        Ok(())
    }
}

/// The failures since the last progress.
struct Attempts {
    failures: u32,
    progressed: Instant,
    /// When the latest one began. Only one that began after patience ran out proves that the store is still away.
    latest: Instant,
}

impl Attempts {
    fn new() -> Self {
        Self { failures: 0, progressed: Instant::now(), latest: Instant::now() }
    }
}
