//! Keeps part of a store's quota for the reads that programs wait for.
//!
//! A store such as the Hub takes a few thousand requests in five minutes, and fetching ahead could send those in
//! seconds. Every reader would then stand still until the window ends. So other files are fetched only while more than
//! a share of the window is left. A file that is being read is not held back.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use feedfs_store::Quota;

use super::gate::Priority;

#[derive(Default)]
pub struct Reserve {
    /// Whether the log has said so in this window.
    is_reached: AtomicBool,
}

impl Reserve {
    /// `admitted` requests may not have been counted in the quota yet.
    pub fn allows(&self, priority: Priority, quota: Quota, admitted: usize) -> bool {
        let kept = match priority {
            Priority::Demand | Priority::Ahead | Priority::Upload => return true,
            Priority::Planned => quota.limit / 10,
            Priority::Speculative => quota.limit / 2,
        };
        if priority == Priority::Planned {
            // The one who asks is among the admitted, so the last request above the line is never sent.
            self.remark(quota, quota.left <= kept + 1);
        }
        quota.left.saturating_sub(admitted as u64) > kept
    }

    fn remark(&self, Quota { limit, renews_in, .. }: Quota, is_reached: bool) {
        let was_reached = self.is_reached.swap(is_reached, Relaxed);
        if is_reached && !was_reached {
            let seconds = renews_in.as_secs();
            tracing::warn!("the store's limit of {limit} requests is nearly used up; more files follow in {seconds} s");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn guesses_stop_first_and_readers_never() {
        let allowed = |left, admitted| {
            let quota = Quota { limit: 3000, left, renews_in: Duration::from_secs(100) };
            [Priority::Speculative, Priority::Planned, Priority::Ahead, Priority::Demand]
                .map(|priority| Reserve::default().allows(priority, quota, admitted))
        };
        assert_eq!(allowed(1501, 0), [true; 4]);
        assert_eq!(allowed(1501, 1), [false, true, true, true]);
        assert_eq!(allowed(800, 512), [false, false, true, true]);
        assert_eq!(allowed(0, 0), [false, false, true, true]);
    }
}
