//! The keys whose change has been promised to a program and has yet to be made.
//!
//! Any other request that could see such a key waits for that. So the mount never learns anything that its own calls
//! have made untrue, and changes to one key reach the bucket in the order of those calls.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use feedfs_store::{Error, Result};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Transfers;

tokio::task_local! {
    /// Set while a promised change is being made, whose own requests must not wait for it.
    static IS_PROMISED: ();
}

#[derive(Default)]
pub struct Pending {
    /// Each with its number.
    keys: Mutex<BTreeSet<(String, u64)>>,
    next: AtomicU64,
    has_shrunk: Notify,
}

/// Others wait until it is dropped.
pub struct Promise {
    pending: Arc<Pending>,
    entry: (String, u64),
}

impl Pending {
    pub fn promise(self: &Arc<Self>, key: &str) -> Promise {
        let entry = (key.to_owned(), self.next.fetch_add(1, Relaxed));
        self.keys.lock().insert(entry.clone());
        Promise { pending: self.clone(), entry }
    }

    pub fn count(&self) -> usize {
        self.keys.lock().len()
    }

    fn has_any(&self, prefix: &str, before: u64) -> bool {
        let keys = self.keys.lock();
        let from_prefix = || keys.range((prefix.to_owned(), 0)..).take_while(|(key, _)| key.starts_with(prefix));
        !keys.is_empty() && from_prefix().any(|(_, number)| *number < before)
    }

    async fn wait(&self, prefix: &str, before: u64) {
        loop {
            let has_shrunk = self.has_shrunk.notified();
            if !self.has_any(prefix, before) {
                return;
            }
            has_shrunk.await;
        }
    }
}

impl Promise {
    pub fn number(&self) -> u64 {
        self.entry.1
    }

    /// Makes the change, after the earlier ones to its key and below it.
    pub async fn keep<T>(&self, change: impl Future<Output = T>) -> T {
        self.pending.wait(&self.entry.0, self.entry.1).await;
        IS_PROMISED.scope((), change).await
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        self.pending.keys.lock().remove(&self.entry);
        self.pending.has_shrunk.notify_waiters();
    }
}

impl Transfers {
    /// Waits for the changes that have been promised so far to keys with this prefix.
    pub async fn after_promises(&self, prefix: &str) -> Result<()> {
        let before = self.pending.next.load(Relaxed);
        if !self.pending.has_any(prefix, before) || IS_PROMISED.try_with(|()| ()).is_ok() {
            return Ok(());
        }
        let waited = tokio::time::timeout(self.patience, self.pending.wait(prefix, before)).await;
        waited.map_err(|_| Error::Transient("the store has yet to take earlier deletions and new folders".into()))
    }
}
