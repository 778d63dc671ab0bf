//! Answers "is storage why my GPU is idle?" from what happened between two moments.
//!
//! The daemon sees readers wait, and not the GPU. A loader reads ahead, so a little waiting does no harm.

use feedfs_core::status::{Status, Waits};

const HARMLESS: f64 = 0.1;
const HARMFUL: f64 = 0.6;
const MANY_FILES: u64 = 100;

/// Whether its latest answer to some kind of request was a failure, or more than a fifth had to be repeated.
pub fn is_store_failing(before: &Status, now: &Status) -> bool {
    let is_retried =
        5 * (now.requests.retries - before.requests.retries) > now.requests.total() - before.requests.total();
    is_retried || now.store_failure.is_some()
}

/// What is wrong with the mount, if anything is.
pub fn problem(before: &Status, now: &Status) -> Option<String> {
    let failed_calls = now.failed_calls - before.failed_calls;
    let unstored = now.failing_uploads + now.abandoned_uploads;
    match (&now.last_failed_call, &now.store_failure) {
        (Some(cause), _) if failed_calls > 0 => {
            Some(format!("calls are ending in errors ({failed_calls} lately): {cause}"))
        }
        (_, Some(failure)) => Some(failure.clone()),
        _ if unstored > 0 => Some(format!("written files could not be stored ({unstored}); the log says why")),
        _ if now.failed_names > 0 => {
            Some(format!("deletions or new folders have failed ({}); `feedfs sync` names them", now.failed_names))
        }
        _ if is_store_failing(before, now) => Some("the store is failing or throttling".into()),
        _ => None,
    }
}

pub fn judge(before: &Status, now: &Status, seconds: f64) -> String {
    if let Some(problem) = problem(before, now) {
        return format!("The mount is failing: {problem}.");
    }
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
        () if worst == writes && now.waited_names_in_a_row >= MANY_FILES => {
            "each of many new files waits for its upload, which a mount with `--write-back '*'` does not"
        }
        () if worst == writes => "uploads are slower than the writer",
        () if worst == names => "names are being listed or checked, which a longer --ttl makes rarer",
        () if now.cache_capacity_bytes == 0 => "the mount has no cache",
        () if datasets.iter().map(|dataset| dataset.bytes).sum::<u64>() > now.cache_capacity_bytes => {
            "the dataset is larger than the cache"
        }
        () if !datasets.is_empty() => "the cache is still filling",
        () if now.prefetch.orders > 0 => "the reads leave the announced order, or outrun the link",
        () if now.oversized_reads > before.oversized_reads => {
            "the cache cannot hold the files; `feedfs warm --order` takes the byte ranges that will be read"
        }
        () => "the files are not cached yet, which `feedfs warm` can change",
    };
    let answer = if worst < HARMFUL { "Possibly" } else { "Probably" };
    format!("{answer}: programs waited for the bucket during {:.0}% of {lately}, because {cause}.", 100.0 * worst)
}
