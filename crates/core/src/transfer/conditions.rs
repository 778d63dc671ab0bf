//! Finds out whether the store enforces the conditions of writes. Until it is known to, a look at the key precedes each.
//!
//! A trial breaks a condition on purpose, on a hidden object beside the file, where writing is known to be allowed.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use feedfs_store::{Enforcement, Error, Guard, HIDDEN, Payload, Result, Target, Version, folder_of, new_id, retry};

use super::Transfers;

/// A mount that writes only so few files is better off looking first.
const LOOKS_BEFORE_TRIAL: u32 = 4;
/// A trial that could not be finished is made again after this many more.
const LOOKS_BETWEEN_TRIALS: u32 = 1000;
/// Enough for the store to learn what to leave out, and far less than an outage takes.
const TRIAL_PATIENCE: Duration = Duration::from_millis(300);

#[derive(Default)]
pub struct Looks {
    /// For each guard, how many requests have had to look first.
    counts: [AtomicU32; Guard::COUNT],
    are_waived: AtomicBool,
}

/// How the names of objects begin that stand for nothing once their folder has no files.
pub fn fleeting_prefix(folder: &str) -> String {
    format!("{folder}{HIDDEN}lock-")
}

/// A write whose condition does not hold, if an object is there.
fn breach(guard: Guard, key: &str) -> Target {
    // Every store takes this for a version, and none has it.
    let wrong = (!matches!(guard, Guard::PutNew | Guard::CommitNew)).then(|| Version("1".into()));
    Target::new(key, wrong, new_id())
}

async fn briefly<T, F: Future<Output = Result<T>> + Send>(mut send: impl Fn() -> F) -> Result<T> {
    retry(TRIAL_PATIENCE, &mut send, |_| {}).await
}

impl Transfers {
    /// For a caller that means to replace whatever is there, and so loses nothing if a condition is ignored.
    pub fn waive_looks(&self) {
        self.looks.are_waived.store(true, Relaxed);
    }

    /// Whether a request for this key can go without a look at it.
    pub(super) async fn is_left_to_store(&self, guard: Guard, key: &str) -> bool {
        if self.looks.are_waived.load(Relaxed) {
            return true;
        }
        let capabilities = self.store.capabilities();
        let has_trial = !matches!(guard, Guard::CopyNew | Guard::CopyOver | Guard::PartSource);
        // A marker's folder may be the very one that is being made or removed.
        if capabilities.enforcement(guard) == Enforcement::Untested && has_trial && !key.ends_with('/') {
            let looks = &self.looks.counts[guard as usize];
            if looks.fetch_add(1, Relaxed) % LOOKS_BETWEEN_TRIALS == LOOKS_BEFORE_TRIAL {
                match self.try_condition(guard, folder_of(key)).await {
                    Ok(_) => looks.store(0, Relaxed),
                    Err(error) => tracing::debug!("cannot find out whether {guard:?} is enforced: {error}"),
                }
            }
        }
        capabilities.enforces(guard)
    }

    /// Makes a trial in this folder, and returns what is known afterwards.
    pub async fn try_condition(&self, guard: Guard, folder: &str) -> Result<Enforcement> {
        let [key, absent] = [new_id(), new_id()].map(|id| format!("{}{id}", fleeting_prefix(folder)));
        // Credentials that cannot delete would leave the object behind.
        briefly(|| self.send_once(None, self.store.delete(&key, None))).await?;
        let mut found = Enforcement::Ignored;
        if self.clearing(&key, self.holds(guard, &key)).await? {
            found = Enforcement::Enforced;
            let is_over = matches!(guard, Guard::PutOver | Guard::CommitOver);
            if is_over && !self.clearing(&absent, self.is_refused(guard, &breach(guard, &absent))).await? {
                found = Enforcement::WhileThere;
            }
        }
        let capabilities = self.store.capabilities();
        capabilities.tested(guard, found);
        tracing::debug!("the store's conditions on {guard:?}: {:?}", capabilities.enforcement(guard));
        Ok(capabilities.enforcement(guard))
    }

    async fn clearing(&self, key: &str, work: impl Future<Output = Result<bool>>) -> Result<bool> {
        let outcome = work.await;
        let _ = self.send_deletion(key, None).await;
        outcome
    }

    async fn holds(&self, guard: Guard, key: &str) -> Result<bool> {
        let first = Target::new(key, None, new_id());
        if self.is_refused(Guard::PutNew, &first).await? {
            return Err(Error::Transient("a reply was lost".into()));
        }
        if !self.is_refused(guard, &breach(guard, key)).await? {
            return Ok(false);
        }
        // A repeated request is also refused when its first attempt went through.
        let found = briefly(|| self.send_head(key)).await?;
        Ok(found.is_some_and(|head| head.write_id.is_none_or(|id| id == first.write_id)))
    }

    async fn is_refused(&self, guard: Guard, target: &Target) -> Result<bool> {
        let payload = Payload::of(target.write_id.clone().into());
        let store = &self.store;
        let outcome = match guard {
            Guard::Delete => {
                briefly(|| self.send_once(None, store.delete(&target.key, target.replaces.as_ref()))).await
            }
            Guard::CommitNew | Guard::CommitOver => {
                let upload = briefly(|| self.send_once(None, store.begin(target, None))).await?;
                let committed = async {
                    let parts = [briefly(|| self.send_once(None, store.put_part(&upload, 1, &payload))).await?];
                    briefly(|| self.send_once(None, store.commit(&upload, &parts, target))).await
                };
                let outcome = committed.await.map(drop);
                let _ = self.abort(&upload).await;
                outcome
            }
            _ => briefly(|| self.send_once(None, store.put(target, &payload, None))).await.map(drop),
        };
        match outcome {
            Err(Error::Conflict) => Ok(true),
            outcome => outcome.map(|()| false),
        }
    }
}
