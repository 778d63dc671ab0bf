//! Reading open files, and following those that another mount appends to.

use std::ops::Range;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use feedfs_store::Meta;

use super::attributes::Attributes;
use super::inodes::Mode;
use super::paging::Paging;
use super::{Fs, Notice, Route};
use crate::namespace::{File, Ino};
use crate::policy::draft::OpenId;
use crate::policy::follow::WATCH_STEP;
use crate::policy::write_id::{self, Lineage};
use crate::read::Object;
use crate::{Error, Result, SMALL_FILE, Time, Ttl};

/// How often one read follows its file to a new version before it gives up.
const MOST_VERSIONS: usize = 16;

impl Fs {
    pub async fn read(self: &Arc<Self>, ino: Ino, range: Range<u64>, route: Route) -> Result<Vec<Bytes>> {
        self.demand.reads.add(1);
        for _ in 0..MOST_VERSIONS {
            let file = self.file(ino)?;
            let had_draft = self.inodes.draft(ino);
            let outcome = match &had_draft {
                Some(draft) => draft.read(range.clone()).await,
                None => self.read_stored(&file, range.clone(), route).await,
            };
            if !matches!(outcome, Err(Error::Stale)) {
                return outcome
                    .inspect(|parts| self.demand.bytes.add(parts.iter().map(|part| part.len() as u64).sum()));
            }
            // This mount may have published, renamed or deleted it meanwhile, and another may have appended to it.
            let has_moved = !self.file(ino)?.is(&file) || (had_draft.is_none() && self.inodes.draft(ino).is_some());
            if !has_moved && !self.follow(&file).await.is_ok_and(|_| self.file(ino).is_ok_and(|now| !now.is(&file))) {
                tracing::warn!("cannot read {:?}: {}", file.key(), Error::Stale);
                // A program that opens the name again must get the new version, however long the TTL.
                self.namespace.outdated(file.folder(), file.name());
                break;
            }
        }
        Err(Error::Stale)
    }

    async fn read_stored(self: &Arc<Self>, file: &File, range: Range<u64>, route: Route) -> Result<Vec<Bytes>> {
        let ino = file.ino();
        if range.start >= file.size() {
            self.poll(ino);
        }
        let is_large = file.size() > SMALL_FILE;
        let shared = self.inodes.with_open(ino, |open| {
            if is_large && route == Route::PageCache && matches!(open.mode, Mode::Direct) {
                file.set_paged();
            }
            open.handle.clone()
        });
        let handle = match shared {
            Some(Some(handle)) if handle.opened_as.is(file) => handle,
            Some(_) => {
                let handle = Arc::new(self.reader.open(file, true));
                let _replaced = self.inodes.with_open(ino, |open| open.handle.replace(handle.clone()));
                handle
            }
            None => Arc::new(self.reader.open(file, false)),
        };
        let parts = handle.read(range.clone()).await?;
        if is_large {
            self.look_beyond(file, &handle, &range, route);
        }
        if handle.is_consumed_by(&range)
            && self.inodes.with_open(ino, |open| std::mem::replace(&mut open.is_reported, true)) != Some(true)
        {
            self.consumed(file.clone(), false);
        }
        Ok(parts)
    }

    /// Acts on what a read of a large file has shown.
    fn look_beyond(&self, file: &File, object: &Object, read: &Range<u64>, route: Route) {
        let signs = object.signs();
        if route == Route::PageCache {
            object.drop_second_copy(read);
            self.consider_paging_in(file, object, &signs, read.end);
        }
        if signs.is_announced {
            self.prefetcher.read_range(file.ino(), read.clone(), route == Route::PageCache);
        }
        if !signs.fits_cache {
            self.demand.oversized_reads.add(1);
        }
        if let Some(news) = signs.news {
            self.prefetcher.follow(file.clone(), news);
        }
    }

    pub fn release(self: &Arc<Self>, ino: Ino) {
        self.remove_open(ino, None);
    }

    pub(super) fn remove_open(self: &Arc<Self>, ino: Ino, writer: Option<OpenId>) {
        let Some(open) = self.inodes.remove_open(ino, writer) else { return };
        if !matches!(open.paging, Paging::NotBegun)
            && open.draft.is_none()
            && let Ok(file) = self.file(ino)
        {
            self.drop_paged_in(&file);
        }
        // Reads that the kernel serves by itself are not seen. A file that was read before is taken to be read again.
        let passed_through = open.passed().is_some();
        if !open.is_reported
            && let Ok(file) = self.file(ino)
            && (passed_through || file.was_consumed())
        {
            self.consumed(file, !passed_through && open.handle.is_none());
        }
    }

    fn consumed(self: &Arc<Self>, file: File, from_ram: bool) {
        if file.consume() {
            self.count_first_read(&file);
        }
        self.prefetcher.read(file, from_ram);
    }

    /// Answers a program's `stat`, which is also how it waits for a file to grow.
    pub async fn stat(self: &Arc<Self>, ino: Ino, thread: u32) -> Result<Attributes> {
        let attributes = self.attributes(ino)?;
        if attributes.valid_for.is_zero() {
            let entry = self.inodes.entry(ino)?;
            self.namespace.reach(&entry, thread).await?;
        }
        if attributes.valid_for == WATCH_STEP {
            self.poll(ino);
        }
        Ok(attributes)
    }

    fn poll(self: &Arc<Self>, ino: Ino) {
        if self.inodes.with_open(ino, |open| open.draft.is_none() && open.follower.polled(Time::now())) != Some(true) {
            return;
        }
        let fs = self.clone();
        tokio::spawn(async move {
            let Ok(file) = fs.file(ino) else { return };
            let may_grow = fs.follow(&file).await.unwrap_or(true);
            fs.inodes.with_open(ino, |open| open.follower.checked(may_grow, Time::now()));
        });
    }

    /// Moves the inode on to the bucket's version if that only adds to `file`. Returns whether it may still grow.
    async fn follow(&self, file: &File) -> Result<bool> {
        let (ino, key) = (file.ino(), file.key());
        let Some(head) = self.reader.transfers.head(&key).await? else { return Ok(!self.file(ino)?.is(file)) };
        if !self.file(ino)?.is(file) {
            return Ok(true);
        }
        if !file.is_version(&head.meta) {
            let known = self.inodes.with_open(ino, |open| open.follower.lineage.clone()).flatten();
            let known = known.filter(|(version, _)| *version == file.meta().version).map(|(_, lineage)| lineage);
            if !write_id::extends(&key, &head, &file.meta(), known.as_ref()) {
                return Ok(self.inodes.draft(ino).is_some());
            }
            if !self.continue_with(file, &head.meta) {
                return Ok(true);
            }
            self.notify(Notice::Attributes(ino));
        }
        let lineage = (head.meta.version.clone(), Lineage::of(&key, &head));
        self.inodes.with_open(ino, |open| open.follower.lineage = Some(lineage));
        Ok(true)
    }

    /// Those who have the inode open get this version from now on. Returns false if they cannot.
    pub(super) fn continue_with(&self, file: &File, meta: &Meta) -> bool {
        if !self.inodes.continue_with(file, &self.namespace.sequel(file, meta)) {
            return false;
        }
        self.inodes.override_attributes(file.ino(), |set| set.modified = None);
        self.namespace.report_gone(file);
        self.namespace.outdated(file.folder(), file.name());
        true
    }

    /// Makes the attributes of files that stay open short-lived. See [`crate::policy::follow`].
    pub(super) async fn watch_open_files(fs: Weak<Self>) {
        loop {
            tokio::time::sleep(WATCH_STEP).await;
            let Some(fs) = fs.upgrade().filter(|fs| fs.settings.ttl != Ttl::FOREVER) else { return };
            let now = Time::now();
            for ino in fs.inodes.select_open(|open| open.passed().is_none() && open.follower.begin_watching(now)) {
                fs.notify(Notice::Attributes(ino));
            }
        }
    }
}
