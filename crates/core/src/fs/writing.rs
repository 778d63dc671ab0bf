//! Operations on the contents of files that are open for writing.

use std::sync::Arc;
use std::time::Duration;

use feedfs_store::{Link, Meta, Version};

use super::{Fs, Opened, detached};
use crate::namespace::{Entry, File, Hold, Ino};
use crate::write::{Author, Draft};
use crate::{Error, Result, Time};

/// A version that was seen longer ago is checked before it is written over. Otherwise a change that another machine
/// made within the TTL would fail the close, although nobody was writing at the same time.
const FRESH_ENOUGH: Duration = Duration::from_millis(100);

/// The thread that makes a call, and whether its descriptor has `O_APPEND`.
#[derive(Clone, Copy, Default)]
pub struct Caller {
    /// None for the kernel itself.
    pub thread: Option<u32>,
    pub appends: bool,
}

impl Fs {
    fn author(&self, draft: &Draft, caller: Caller) -> Author {
        let process = caller.thread.map(|thread| draft.process(thread, |thread| self.processes.process_of(thread)));
        Author { process, appends: caller.appends }
    }

    fn open_draft(&self, ino: Ino) -> Result<Arc<Draft>> {
        self.writer()?.draft(ino).ok_or(Error::Stale)
    }

    /// Makes a file and opens it. It appears in the bucket when it is first published.
    pub async fn create(
        self: &Arc<Self>,
        parent: Ino,
        name: &str,
        caller: Caller,
        reads: bool,
    ) -> Result<(Entry, Opened)> {
        let writer = self.writer()?;
        let _moves = writer.moves.read().await;
        let folder = self.folder_to_write(parent, name)?;
        if self.namespace.known(&folder, name).is_some() {
            // The kernel remembered it as absent. It answers this by looking again.
            return Err(Error::Stale);
        }
        let modified = (Time::now().0 / 1_000_000) as i64;
        let meta = Meta { size: 0, modified, version: Version(String::new()), surcharged: false, link: Link::No };
        let file = self.namespace.record(&folder, name, &meta, None, Hold::Changed);
        let draft = writer.join(&file, false).await.inspect_err(|_| self.namespace.disown(&file))?;
        if let Err(error) = draft.created() {
            draft.unlinked();
            draft.leave();
            self.namespace.disown(&file);
            return Err(error);
        }
        let entry = Entry::File(file);
        self.namespace.inodes.remember(&entry);
        let opened = self.add_writer(entry.ino(), reads).unwrap_or(Opened::Cached);
        self.opened(draft, caller);
        Ok((entry, opened))
    }

    fn opened(&self, draft: Arc<Draft>, caller: Caller) {
        self.author(&draft, caller).process.inspect(|process| draft.opened_by(*process));
        draft.set_readers_open(true);
    }

    /// Every open that succeeds is followed by a `release_writer`.
    pub async fn open_to_write(
        self: &Arc<Self>,
        ino: Ino,
        caller: Caller,
        reads: bool,
        truncates: bool,
    ) -> Result<Opened> {
        let (writer, file) = (self.writer()?, self.file(ino)?);
        if !file.is_held() && file.checked().elapsed() > FRESH_ENOUGH {
            self.namespace.refresh(&file).await?;
        }
        let fs = self.clone();
        let _moves = if file.is_held() { None } else { Some(writer.moves.read().await) };
        let file = self.file(ino)?;
        if file.is_gone() {
            return Err(Error::Stale);
        }
        let Some(opened) = self.add_writer(ino, reads) else {
            // The kernel is reading the cache's copy directly, and cannot also pass writes to the same inode. The
            // writer gets a new one when the kernel looks the name up again, and the readers keep what they have.
            self.namespace.record(file.folder(), file.name(), &file.meta(), None, Hold::None);
            return Err(Error::Stale);
        };
        let mut undo = Undo { fs, ino, joined: false, armed: true };
        self.namespace.note_writing(file.folder(), file.name());
        let draft = writer.join(&file, true).await?;
        undo.joined = true;
        drop(_moves);
        if truncates {
            draft.truncate(0, Author { process: None, appends: false }).await?;
        }
        self.opened(draft, caller);
        undo.armed = false;
        Ok(opened)
    }

    /// Returns None when the write has to wait. `write` then does it.
    pub fn write_now(&self, ino: Ino, offset: u64, bytes: &[u8], caller: Caller) -> Option<Result<()>> {
        let draft = self.open_draft(ino).ok()?;
        draft.write_now(offset, bytes, self.author(&draft, caller))
    }

    pub async fn write(&self, ino: Ino, offset: u64, bytes: &[u8], caller: Caller) -> Result<()> {
        let draft = self.open_draft(ino)?;
        draft.write(offset, bytes, self.author(&draft, caller)).await
    }

    /// Through a descriptor that is open for writing.
    pub async fn truncate_open(&self, ino: Ino, size: u64, caller: Caller) -> Result<()> {
        let draft = self.open_draft(ino)?;
        draft.truncate(size, self.author(&draft, caller)).await
    }

    /// By name. No close will follow, so this publishes, unless someone else is in the middle of writing the file.
    pub async fn truncate(self: &Arc<Self>, ino: Ino, size: u64) -> Result<()> {
        let fs = self.clone();
        detached(async move {
            fs.open_to_write(ino, Caller::default(), false, false).await?;
            let _undo = Undo { fs: fs.clone(), ino, joined: true, armed: true };
            let draft = fs.open_draft(ino)?;
            let was_clean = !draft.entry().has_changes();
            draft.truncate(size, Author { process: None, appends: false }).await?;
            if was_clean { draft.publish().await } else { Ok(()) }
        })
        .await
    }

    /// One descriptor that is open for writing has been closed.
    pub async fn flush(self: &Arc<Self>, ino: Ino, thread: u32) -> Result<()> {
        let (draft, processes) = (self.open_draft(ino)?, self.processes.clone());
        let process = draft.process(thread, |thread| processes.process_of(thread));
        let file: File = draft.entry();
        detached(async move { draft.flush(process, |wrote| processes.inspect(thread, (!wrote).then_some(file))).await })
            .await
    }

    pub async fn sync(&self, ino: Ino) -> Result<()> {
        match self.writer.as_ref().and_then(|writer| writer.draft(ino)) {
            Some(draft) => detached(async move { draft.publish().await }).await,
            None => Ok(()),
        }
    }

    pub fn release_writer(self: &Arc<Self>, ino: Ino) {
        let draft = self.open_draft(ino);
        self.release(ino);
        draft.into_iter().for_each(Draft::leave);
    }
}

/// Takes back an open that fails or is abandoned halfway.
struct Undo {
    fs: Arc<Fs>,
    ino: Ino,
    joined: bool,
    armed: bool,
}

impl Drop for Undo {
    fn drop(&mut self) {
        match (self.armed, self.joined) {
            (true, true) => self.fs.release_writer(self.ino),
            (true, false) => self.fs.release(self.ino),
            (false, _) => {}
        }
    }
}
