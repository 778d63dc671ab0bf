//! Repeats requests with the mount's patience, and takes note of how they fare.

use feedfs_store::{Attempted, Error, Repeatable, Result, retry};

use super::health::Purpose;
use super::{Priority, Transfers};

impl Transfers {
    /// For work of several requests that has to start over when one gets no answer.
    pub async fn repeat<T, F>(&self, purpose: Purpose, mut work: impl Fn() -> F + Send) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send,
    {
        self.retry(purpose, &mut work).await
    }

    pub(super) async fn retry<T>(&self, purpose: Purpose, work: &mut impl Repeatable<T>) -> Result<T> {
        retry(self.patience, work, |attempted| match attempted {
            Attempted::Last(error) => self.health.note(purpose, error),
            Attempted::Again(error) => {
                self.health.note(purpose, Some(error));
                self.traffic.retries.add(1);
                if let Error::Throttled(..) = error {
                    let is_change = matches!(purpose, Purpose::Writing | Purpose::Deleting);
                    self.gate.throttled(if is_change { Priority::Upload } else { Priority::Ahead });
                }
            }
        })
        .await
    }
}
