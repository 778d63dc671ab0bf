//! Gathers a mount's [`Status`].

use super::Fs;
use crate::status::Status;

impl Fs {
    pub async fn status(&self) -> Status {
        let (cache, transfers) = (&self.reader.cache, &self.reader.transfers);
        let (usage, pending) = (cache.usage(), self.writer.as_ref().map_or((0, 0), |writer| writer.pending()));
        Status {
            prefetch: self.prefetcher.status().await,
            reads: self.demand.reads.get(),
            read_bytes: self.demand.bytes.get(),
            waits_for_bytes: self.demand.for_bytes.status(),
            waits_for_names: self.demand.for_names.status(),
            waits_for_writes: self.demand.for_writes.status(),
            cached_files: usage.files,
            cached_bytes: usage.bytes,
            cache_capacity_bytes: cache.capacity(),
            index_bytes: self.namespace.index_bytes(),
            pending_uploads: pending.0,
            pending_upload_bytes: pending.1,
            hidden_keys: self.namespace.hidden_keys() as u64,
            kernel: self.kernel_paths(),
            requests: transfers.traffic.status(),
            shared_cache: transfers.tier.as_ref().map(|tier| tier.status()),
        }
    }
}
