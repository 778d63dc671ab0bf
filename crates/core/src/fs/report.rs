//! Keeps and gathers a mount's [`Status`].

use super::Fs;
use crate::status::Status;
use crate::write::KeptState;
use crate::{Error, Ttl};

/// What a call waits for.
#[derive(Clone, Copy)]
pub enum Wait {
    Bytes,
    Names,
    Writes,
}

impl Fs {
    /// The wait lasts until the result is dropped.
    pub fn begin_wait(&self, wait: Wait) -> impl Send + '_ {
        match wait {
            Wait::Bytes => self.demand.for_bytes.begin(),
            Wait::Names => self.demand.for_names.begin(),
            Wait::Writes => self.demand.for_writes.begin(),
        }
    }

    /// A program's call has ended in this error.
    pub fn note_error(&self, error: &Error) {
        if error.is_failure() {
            *self.demand.last_failure.lock() = Some(error.to_string());
            self.demand.failures.add(1);
        }
    }

    pub fn ttl(&self) -> Ttl {
        self.settings.ttl
    }

    pub async fn status(&self) -> Status {
        // In the order in which each can set the next to work.
        let (prefetch, is_planning) = self.prefetcher.status().await;
        let is_fetching =
            is_planning || self.namespace.is_listing() || self.reader.is_fetching() || self.reader.cache.has_news();
        let (cache, transfers) = (&self.reader.cache, &self.reader.transfers);
        let usage = cache.usage();
        let pending: Vec<_> = self.inodes.drafts().into_iter().filter(|draft| draft.entry().has_changes()).collect();
        let kept = self.kept();
        let dropped_files = kept.iter().filter(|kept| kept.state == KeptState::Dropped).count() as u64;
        let (inode_blocks, open_inodes) = self.inodes.counts();
        Status {
            prefetch,
            is_fetching,
            reads: self.demand.reads.get(),
            read_bytes: self.demand.bytes.get(),
            oversized_reads: self.demand.oversized_reads.get(),
            waits_for_bytes: self.demand.for_bytes.status(),
            waits_for_names: self.demand.for_names.status(),
            waits_for_writes: self.demand.for_writes.status(),
            cached_files: usage.files,
            cached_bytes: usage.bytes,
            cache_capacity_bytes: cache.capacity(),
            index_bytes: self.namespace.index_bytes(),
            inode_blocks: inode_blocks as u64,
            open_inodes: open_inodes as u64,
            pending_uploads: pending.len() as u64,
            pending_upload_bytes: pending.iter().map(|draft| draft.stat().size).sum(),
            pending_names: transfers.pending.count() as u64,
            failed_names: self.writer.as_ref().map_or(0, |writer| writer.errands.failure_count() as u64),
            waited_names_in_a_row: match &self.writer {
                Some(writer) if !writer.is_bulk => self.namespace.names_in_a_row().into(),
                _ => 0,
            },
            failing_uploads: pending.iter().filter(|draft| draft.is_failing()).count() as u64,
            kept_files: kept.len() as u64 - dropped_files,
            kept_bytes: kept.iter().map(|kept| kept.bytes).sum(),
            dropped_files,
            abandoned_uploads: self.writer.as_ref().map_or(0, |writer| writer.broken_promises().len() as u64),
            unseen_closes: self.writer.as_ref().map_or(0, |writer| writer.unseen_closes.get()),
            lock_problem: self.writer.as_ref().and_then(|writer| writer.leases.problem()),
            failed_calls: self.demand.failures.get(),
            last_failed_call: self.demand.last_failure.lock().clone(),
            store_failure: transfers.failure(),
            hidden_keys: self.namespace.hidden_keys() as u64,
            kernel: self.kernel_paths(),
            requests: transfers.traffic.status(),
            shared_cache: transfers.tier.as_ref().map(|tier| tier.status()),
        }
    }
}
