//! What a run has in either direction: a choice of files, a queue of copies, and a tally.

use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::Result;
use crate::filter::Filter;
use crate::limits::Width;
use crate::prefetch::Progress;

pub const LARGE_FILES_AT_ONCE: usize = 128;
pub const REPORT_EVERY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Selection {
    pub filter: Filter,
    /// These paths below the source, in place of a listing.
    pub paths: Option<Vec<String>>,
}

#[derive(Clone, Default)]
pub struct Outcome {
    /// Of the files that had to be copied.
    pub progress: Progress,
    pub up_to_date: u64,
    /// How many files there were, before the filter.
    pub found: u64,
}

/// Copies what `finding` sends, while it goes on. The first error of either ends the run, and so does dropping it.
pub async fn work_off<T, F>(
    finding: impl Future<Output = Result<()>> + Send + 'static,
    mut batches: mpsc::UnboundedReceiver<Vec<T>>,
    lane: Width,
    copy: impl Fn(T) -> F,
    mut tick: impl FnMut(),
) -> Result<()>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let mut tasks = JoinSet::new();
    tasks.spawn(finding);
    let mut in_hand = Vec::new().into_iter();
    let mut is_finding = true;
    // More than the scheduler ever admits, so that it is never left waiting for work.
    let most_in_hand = 2 * lane.requests;
    let mut ticks = tokio::time::interval(REPORT_EVERY);
    while is_finding || !tasks.is_empty() {
        for wanted in in_hand.by_ref().take(most_in_hand - tasks.len()) {
            tasks.spawn(copy(wanted));
        }
        tokio::select! {
            batch = batches.recv(), if is_finding && in_hand.len() == 0 => match batch {
                Some(batch) => in_hand = batch.into_iter(),
                None => is_finding = false,
            },
            Some(ended) = tasks.join_next() => ended??,
            _ = ticks.tick() => tick(),
        }
    }
    Ok(())
}
