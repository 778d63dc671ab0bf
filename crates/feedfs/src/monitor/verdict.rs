//! Answers "is storage why my GPU is idle?" from what happened between two moments.
//!
//! The daemon sees readers wait, and not the GPU. A loader reads ahead, so a little waiting does no harm.

use feedfs_core::status::{Status, Waits};

const HARMLESS: f64 = 0.1;
const HARMFUL: f64 = 0.6;

/// Whether more than a fifth of the requests had to be repeated.
pub fn is_failing(before: &Status, now: &Status) -> bool {
    5 * (now.requests.retries - before.requests.retries) > now.requests.total() - before.requests.total()
}

pub fn judge(before: &Status, now: &Status, seconds: f64) -> String {
    let share =
        |of: fn(&Status) -> Waits| ((of(now).blocked_seconds - of(before).blocked_seconds) / seconds).clamp(0.0, 1.0);
    let (bytes, names) = (share(|status| status.waits_for_bytes), share(|status| status.waits_for_names));
    let writes = share(|status| status.waits_for_writes);
    let (worst, lately) = (bytes.max(names).max(writes), format!("the last {:.0} s", seconds.max(1.0)));
    if worst < HARMLESS {
        return match (now.reads, now.kernel.opens()) == (before.reads, before.kernel.opens()) && worst == 0.0 {
            true => format!("Not the bucket: nothing has waited for it, or asked the daemon for a file, in {lately}."),
            false => format!("Not the bucket: programs waited for it during {:.0}% of {lately}.", 100.0 * worst),
        };
    }
    let datasets = &now.prefetch.datasets;
    let cause = match () {
        () if is_failing(before, now) => "the store is failing or throttling",
        () if worst == writes => "uploads are slower than the writer",
        () if worst == names => "names are being listed or checked, which a longer --ttl makes rarer",
        () if datasets.iter().map(|dataset| dataset.bytes).sum::<u64>() > now.cache_capacity_bytes => {
            "the dataset is larger than the cache"
        }
        () if !datasets.is_empty() => "the cache is still filling",
        () => "the files are not cached yet, which `feedfs warm` can change",
    };
    let answer = if worst < HARMFUL { "Possibly" } else { "Probably" };
    format!("{answer}: programs waited for the bucket during {:.0}% of {lately}, because {cause}.", 100.0 * worst)
}
