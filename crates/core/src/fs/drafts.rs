//! Gives an inode its draft, and keeps that in being.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Fs;
use crate::namespace::{Entry, File, Ino};
use crate::policy::draft::{Access, OpenId};
use crate::write::{Afterlife, Draft};
use crate::{Result, SMALL_FILE};

/// The kernel reports a last close a moment after it has returned.
pub const RELEASE_LAG: Duration = Duration::from_millis(20);

/// The mount's own open of a file whose name it is changing. The draft's turn then orders that change with uploads.
pub struct Pin {
    pub draft: Arc<Draft>,
    id: OpenId,
    key: String,
}

impl Pin {
    /// Whether the file still has the name that it was found by. It may have been given up while its turn was awaited,
    /// or moved by a rename whose caller was killed, since the kernel then stops holding others back.
    pub fn is_in_place(&self) -> bool {
        self.draft.has_name() && self.draft.entry().key() == self.key
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.draft.release(self.id, || {});
    }
}

/// A file whose object is about to be deleted or replaced. New opens wait until this is dropped.
pub struct Doom<'a> {
    fs: &'a Fs,
    ino: Ino,
    draft: &'a Draft,
    afterlife: Afterlife,
}

impl Doom<'_> {
    pub fn fulfil(mut self) {
        self.draft.unlinked(std::mem::replace(&mut self.afterlife, Afterlife::Unread));
    }
}

impl Drop for Doom<'_> {
    fn drop(&mut self) {
        self.fs.inodes.set_doomed(self.ino, false);
    }
}

impl Fs {
    pub(super) fn new_open_id(&self) -> OpenId {
        OpenId(self.next_handle.fetch_add(1, Relaxed))
    }

    /// Opens the inode's draft, if it has one that has not retired.
    pub(super) async fn join_draft(
        &self,
        ino: Ino,
        id: OpenId,
        access: Access,
        thread: u32,
    ) -> Result<Option<Arc<Draft>>> {
        while let Some(draft) = self.inodes.draft(ino) {
            if draft.open(id, access, thread)? {
                return Ok(Some(draft));
            }
            // It is moving into the cache.
            draft.ended().await;
            self.inodes.end_draft(ino, &draft, true);
        }
        Ok(None)
    }

    /// The same, but makes one if need be. The caller has begun a change.
    pub(super) async fn open_draft(&self, file: &File, id: OpenId, access: Access, thread: u32) -> Result<Arc<Draft>> {
        let ino = file.ino();
        loop {
            if let Some(draft) = self.join_draft(ino, id, access, thread).await? {
                return Ok(draft);
            }
            let current = if let Ok(Entry::File(current)) = self.inodes.entry(ino) { current } else { file.clone() };
            let passed_through = self.inodes.with_open(ino, |open| open.passed().is_some()) == Some(true);
            let draft = Arc::new(Draft::new(self.writer()?, current.clone(), passed_through));
            draft.open(id, access, thread)?;
            if self.start_draft(&current, &draft) {
                return Ok(draft);
            }
        }
    }

    /// Fails if the inode has another draft, or has moved on.
    pub(super) fn start_draft(&self, file: &File, draft: &Arc<Draft>) -> bool {
        if !self.inodes.add_draft(file, draft) {
            return false;
        }
        let (ino, draft, inodes) = (file.ino(), draft.clone(), self.inodes.clone());
        tokio::spawn(async move {
            draft.tend().await;
            inodes.end_draft(ino, &draft, draft.has_name());
        });
        true
    }

    pub(super) async fn pin(&self, file: &File) -> Result<Pin> {
        // The kernel forgets the name if its caller is killed, and the table then forgets where the inode has moved.
        // An entry from before the move can bring the old name back, so the table is told again.
        self.inodes.remember(&Entry::File(file.clone()));
        self.inodes.forget(file.ino(), 1);
        let id = self.new_open_id();
        let pin = Pin { draft: self.open_draft(file, id, Access::Name, 0).await?, id, key: file.key() };
        self.namespace.confirm(file);
        Ok(pin)
    }

    /// The caller has the draft's turn, and keeps it for longer than the result.
    pub(super) async fn doom<'a>(&'a self, draft: &'a Draft) -> Result<Doom<'a>> {
        draft.settle_doubt().await?;
        let file = draft.entry();
        let mut doom = Doom { fs: self, ino: file.ino(), draft, afterlife: Afterlife::Unread };
        if self.inodes.set_doomed(doom.ino, true) && file.size() > SMALL_FILE {
            // Not having to copy a large file is worth the wait.
            tokio::time::sleep(RELEASE_LAG).await;
        }
        if self.inodes.set_doomed(doom.ino, true) {
            doom.afterlife = draft.prepare_afterlife().await?;
        }
        Ok(doom)
    }
}
