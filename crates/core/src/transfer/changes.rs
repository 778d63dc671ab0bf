//! Requests that change the bucket. Each is conditional, and one whose reply was lost recognises its own result.

use std::ops::Range;
use std::time::Duration;

use feedfs_store::{Error, Guard, Original, Part, Payload, Progress, Result, Stored, Target, Upload, Version};
use tokio::time::{Instant, sleep};

use super::health::Purpose;
use super::{Permit, Priority, Transfers, unanswered};
use crate::MIB;

/// Copying or joining parts can keep the store silent for a long time.
const SILENCE: Duration = Duration::from_secs(60);

impl Transfers {
    async fn change<T, F>(&self, payload: Option<&Payload>, send: impl Fn() -> F + Sync) -> Result<T>
    where
        T: Send,
        F: Future<Output = Result<T>> + Send,
    {
        let length = payload.map_or(0, Payload::length);
        let permit = self.admit(Priority::Upload, length.min(MIB)).await;
        let began = Instant::now();
        let reply = self.retry(Purpose::Writing, &mut || self.send_once(payload, send())).await?;
        // A copy or a commit takes as long as the store needs, which says nothing of the link.
        if payload.is_some() {
            permit.report_upload(length, began.elapsed());
        }
        Ok(reply)
    }

    /// One attempt, which lasts for as long as the payload keeps leaving or replies keep coming.
    pub(super) async fn send_once<T>(
        &self,
        payload: Option<&Payload>,
        sending: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let progress = Progress::default();
        let signs_of_life = || (payload.map(Payload::sent), progress.count());
        let stalled = async {
            loop {
                let before = signs_of_life();
                sleep(SILENCE.min(self.patience)).await;
                if signs_of_life() == before {
                    break;
                }
            }
        };
        let reply = tokio::select! {
            biased;
            outcome = progress.watch(self.traffic.writes.counting(sending)) => outcome?,
            () = stalled => return Err(unanswered()),
        };
        self.traffic.bytes_out.add(payload.map_or(0, Payload::length));
        Ok(reply)
    }

    /// Fails with [`Error::Conflict`] unless the key has that version.
    pub async fn expect(&self, key: &str, expected: Option<&Version>) -> Result<()> {
        let found = self.head(key).await?.map(|head| head.meta.version);
        if found.as_ref() == expected { Ok(()) } else { Err(Error::Conflict) }
    }

    /// Makes a conditional request, after a look at its key unless the store is known to enforce the condition.
    async fn guarded<T, F>(
        &self,
        guard: Guard,
        key: &str,
        expected: Option<&Version>,
        send: impl Fn() -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.after_promises(key).await?;
        if Box::pin(self.is_left_to_store(guard, key)).await {
            match send().await {
                Err(Error::Replan(_)) if !self.store.capabilities().enforces(guard) => {}
                outcome => return outcome,
            }
        }
        self.expect(key, expected).await?;
        send().await
    }

    async fn publish<F>(&self, guard: Guard, target: &Target, write: impl Fn() -> F) -> Result<Stored>
    where
        F: Future<Output = Result<Stored>>,
    {
        match self.guarded(guard, &target.key, target.replaces.as_ref(), write).await {
            Err(Error::Conflict) => match self.head(&target.key).await? {
                Some(head) if head.write_id.as_ref() == Some(&target.write_id) => {
                    Ok(Stored { version: head.meta.version, modified: head.meta.modified })
                }
                _ => Err(Error::Conflict),
            },
            outcome => {
                outcome.inspect(|stored| self.descriptions.note(&target.key, &stored.version, &target.properties))
            }
        }
    }

    pub async fn put(&self, target: &Target, payload: &Payload, link: Option<&str>) -> Result<Stored> {
        let write = || self.change(Some(payload), || self.store.put(target, payload, link));
        self.publish(Guard::of_put(target), target, write).await
    }

    pub async fn copy(&self, original: &Original, target: &Target) -> Result<Stored> {
        self.publish(Guard::of_copy(target), target, || self.change(None, || self.store.copy(original, target))).await
    }

    /// For a caller that looks at both keys before each attempt, within [`Transfers::repeat`].
    pub async fn copy_once(&self, original: &Original, target: &Target) -> Result<Stored> {
        let _permit = self.admit(Priority::Upload, 0).await;
        self.send_once(None, self.store.copy(original, target)).await
    }

    /// The same for a deletion. The caller has its permit already, so that no queue comes between its look and this.
    pub async fn delete_once(&self, _: &Permit, key: &str, version: Option<&Version>) -> Result<()> {
        if key.ends_with('/') && version.is_none() {
            return self.delete_markers(key).await;
        }
        self.send_once(None, self.store.delete(key, version)).await
    }

    pub async fn as_parts(&self, original: &Original) -> Result<Option<Vec<Part>>> {
        self.change(None, || self.store.as_parts(original)).await
    }

    pub async fn begin(&self, target: &Target, like: Option<&Original>) -> Result<Upload> {
        self.change(None, || self.store.begin(target, like)).await
    }

    pub async fn put_part(&self, upload: &Upload, number: u32, payload: &Payload) -> Result<Part> {
        self.change(Some(payload), || self.store.put_part(upload, number, payload)).await
    }

    pub async fn copy_part(
        &self,
        upload: &Upload,
        number: u32,
        original: &Original,
        range: &Range<u64>,
    ) -> Result<Part> {
        self.change(None, || self.store.copy_part(upload, number, original, range.clone())).await
    }

    pub async fn commit(&self, upload: &Upload, parts: &[Part], target: &Target) -> Result<Stored> {
        let write = || self.change(None, || self.store.commit(upload, parts, target));
        self.publish(Guard::of_commit(target), target, write).await
    }

    pub async fn abort(&self, upload: &Upload) -> Result<()> {
        self.change(None, || self.store.abort(upload)).await
    }

    pub(super) async fn send_deletion(&self, key: &str, version: Option<&Version>) -> Result<()> {
        let permit = self.admit(Priority::Upload, 0).await;
        self.retry(Purpose::Deleting, &mut || self.delete_once(&permit, key, version)).await
    }

    /// With a version, another one that has taken its place is left alone.
    pub async fn delete(&self, key: &str, version: Option<&Version>) -> Result<()> {
        self.after_promises(key).await?;
        let send = || self.send_deletion(key, version);
        let outcome =
            if version.is_some() { self.guarded(Guard::Delete, key, version, send).await } else { send().await };
        match outcome {
            Err(Error::Conflict) => Ok(()),
            outcome => outcome,
        }
    }
}
