//! Operations on the contents of files that are open for writing.

use std::sync::Arc;
use std::time::Duration;

use feedfs_store::{Link, Meta, Version};

use super::Fs;
use super::attributes::{Maker, Node};
use super::drafts::RELEASE_LAG;
use super::inodes::{Admission, Mode};
use super::open::{Opened, Replacement};
use super::passthrough::Passed;
use crate::namespace::{Entry, File, Ino};
use crate::policy::draft::{Access, Edit, OpenId};
use crate::threads::detached;
use crate::write::{Change, Draft};
use crate::{Error, Result, Time};

/// A version that was seen longer ago is checked before it is written over. Otherwise a change that another machine
/// made within the TTL would fail the close, although nobody was writing at the same time.
const FRESH_ENOUGH: Duration = Duration::from_millis(100);
/// How long to wait for another mount to let go of a cache file that a writer needs.
const TAKE_OVER_PATIENCE: Duration = Duration::from_secs(1);

/// What an open for writing asks for.
#[derive(Clone, Copy)]
pub struct Intent {
    pub thread: u32,
    pub access: Access,
    pub truncates: bool,
    pub appends: bool,
}

/// Where the bytes of a write come from.
#[derive(Clone, Copy)]
pub enum Origin {
    Descriptor { open: OpenId, thread: u32, appends: bool },
    Mapping,
}

/// An open for writing that is taken back unless it is handed out.
struct Tentative {
    fs: Arc<Fs>,
    ino: Ino,
    id: Option<OpenId>,
}

impl Drop for Tentative {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.fs.release_writer(self.ino, id);
        }
    }
}

fn change_of(origin: Origin, offset: u64, bytes: &[u8]) -> Change<'_> {
    match origin {
        Origin::Descriptor { open, thread, appends } => {
            Change { open: Some(open), thread: Some(thread), edit: Edit::Write { offset, bytes, appends }, bytes }
        }
        Origin::Mapping => {
            Change { open: None, thread: None, edit: Edit::Mapped { offset, length: bytes.len() as u64 }, bytes }
        }
    }
}

fn resizing(open: OpenId, thread: Option<u32>, size: u64) -> Change<'static> {
    Change { open: Some(open), thread, edit: Edit::Resize(size), bytes: &[] }
}

impl Fs {
    /// Makes a file and opens it. It appears in the bucket when it is first published.
    pub async fn create(
        &self,
        parent: Ino,
        name: &str,
        intent: Intent,
        maker: Maker,
    ) -> Result<(Node, OpenId, Opened)> {
        let writer = self.writer()?;
        let _moves = writer.begin_change(|| self.key_in(parent, name)).await?;
        let folder = self.folder_to_write(parent, name)?;
        if self.namespace.known(&folder, name).is_some() {
            // The kernel remembered it as absent. It answers this by looking again.
            self.refusals.note(intent.thread, format!("{}{name}", folder.prefix));
            return Err(Error::Stale);
        }
        let modified = Time::now().seconds();
        let meta = Meta { size: 0, modified, version: Version(String::new()), surcharged: false, link: Link::No };
        let file = self.namespace.record(&folder, name, &meta, None, true);
        let id = self.new_open_id();
        let draft = Draft::create(writer, file.clone(), id, intent.access, intent.thread);
        let draft = Arc::new(draft.inspect_err(|_| self.namespace.disown(&file))?);
        self.inodes.add_writer(&file, id, intent.access != Access::Write);
        assert!(self.start_draft(&file, &draft), "a new inode had a draft");
        Ok((self.new_node(&Entry::File(file), maker), id, self.writer_mode(intent, &Mode::Cached)))
    }

    /// Makes an empty file without opening it.
    pub async fn make_file(self: &Arc<Self>, parent: Ino, name: &str, thread: u32, maker: Maker) -> Result<Node> {
        let intent = Intent { thread, access: Access::Read, truncates: false, appends: false };
        let (node, id, _) = self.create(parent, name, intent, maker).await?;
        let ino = node.attributes.ino;
        // The open keeps the inode until it is counted again.
        let _open = Tentative { fs: self.clone(), ino, id: Some(id) };
        self.forget(ino, 1);
        self.sync(ino).await.map_err(|error| error.conflict_as(Error::Exists))?;
        Ok(self.node(&self.inodes.entry(ino)?))
    }

    fn writer_mode(&self, intent: Intent, shared: &Mode) -> Opened {
        match shared {
            Mode::Passthrough(passed) => Opened::DirectOverPassthrough(passed.backing.clone()),
            // Older kernels do not drop the pages that a direct write makes wrong.
            _ if self.paths.kernel().direct_mmap && intent.access == Access::Write => Opened::Direct,
            _ => Opened::Cached,
        }
    }

    /// Every open that succeeds is followed by a `release_writer`.
    pub async fn open_to_write(self: &Arc<Self>, ino: Ino, intent: Intent) -> Result<(OpenId, Opened)> {
        let file = self.file(ino)?;
        let is_second_try = self.refusals.is_second_try(intent.thread, &file);
        let outcome = self.try_to_open(ino, intent, is_second_try).await;
        if matches!(outcome, Err(Error::Stale)) && !is_second_try {
            self.refusals.note(intent.thread, file.key());
        }
        outcome
    }

    async fn try_to_open(self: &Arc<Self>, ino: Ino, intent: Intent, is_second_try: bool) -> Result<(OpenId, Opened)> {
        let writer = self.writer()?;
        // A file that is still being made may have several writers.
        if !self.settings.may_overwrite && !self.file(ino)?.has_changes() {
            return Err(Error::Forbidden("--no-overwrite"));
        }
        if self.inodes.with_open(ino, |open| open.passed().is_some()) == Some(true) {
            // Writing is simpler without passthrough, and its last reader may have gone already.
            tokio::time::sleep(RELEASE_LAG).await;
        }
        let file = self.file(ino)?;
        let id = self.new_open_id();
        let mode = match self.inodes.add_writer(&file, id, intent.access != Access::Write) {
            Admission::Admitted(mode) => mode,
            Admission::Doomed(draft) => return Err(Replacement(draft).finished().await),
        };
        let mut open = Tentative { fs: self.clone(), ino, id: Some(id) };
        let may_be_outdated = |file: &File| is_second_try && !self.namespace.was_deleted(file);
        if !self.is_still_named(&file) && !may_be_outdated(&file) {
            return Err(Error::Stale);
        }
        // Appending carries on the object's lineage, which only a look at it gives.
        let must_look =
            file.checked().elapsed() > FRESH_ENOUGH || (intent.appends && !intent.truncates && file.size() > 0);
        let head =
            if must_look && self.inodes.draft(ino).is_none() { self.namespace.refresh(&file).await? } else { None };
        let draft = match self.join_draft(ino, id, intent.access, intent.thread).await? {
            Some(draft) => draft,
            None => {
                let _moves =
                    writer.begin_change(|| self.file(ino).map_or_else(|_| file.key(), |now| now.key())).await?;
                self.open_draft(&file, id, intent.access, intent.thread).await?
            }
        };
        let file = draft.entry();
        if (file.is_gone() && !may_be_outdated(&file)) || !draft.has_name() {
            return Err(Error::Stale);
        }
        self.namespace.note_writing(file.folder(), file.name());
        if let Some(head) = &head {
            draft.learn(head);
        }
        if let Mode::Passthrough(passed) = &mode {
            self.take_over(&draft, &file, passed, intent).await?;
        }
        if intent.truncates {
            let outcome = self.edit(ino, resizing(id, None, 0)).await;
            // What an earlier writer left has just been given up. A second try finds the stored object.
            outcome.map_err(|error| {
                if draft.has_name() || error.may_pass() || matches!(error, Error::DiskFull) {
                    error
                } else {
                    Error::Stale
                }
            })?;
        }
        open.id = None;
        Ok((id, self.writer_mode(intent, &mode)))
    }

    async fn take_over(&self, draft: &Arc<Draft>, file: &File, passed: &Passed, intent: Intent) -> Result<()> {
        let began = Time::now();
        while began.elapsed() < TAKE_OVER_PATIENCE {
            self.reader.let_go(self.reader.id(file));
            if let Some(staged) = passed.take_over(&self.reader.cache, self.reader.id(&draft.entry()))? {
                return draft.take_over(staged, intent.access == Access::ReadWrite).await;
            }
            tokio::time::sleep(RELEASE_LAG).await;
        }
        if !intent.truncates {
            tracing::warn!("cannot open {:?} for writing: {}", file.key(), Error::Shared);
            return Err(Error::Shared);
        }
        // As if a new file were renamed over it: the writer gets another inode, and the readers keep what they have.
        self.namespace.disown(&draft.entry());
        Err(Error::Stale)
    }

    /// The kernel appends at the size that it last knew, even if taking a lock has brought in more since.
    fn true_offset(&self, ino: Ino, offset: u64, origin: Origin) -> u64 {
        let Origin::Descriptor { appends: true, .. } = origin else { return offset };
        let particulars = self.inodes.particulars(ino);
        let stat = particulars.draft.map(|draft| draft.stat());
        stat.filter(|stat| stat.has_caught_up || particulars.overrides.has_caught_up).map_or(offset, |stat| stat.size)
    }

    /// Returns None when the write has to wait. `write` then does it.
    pub fn write_now(&self, ino: Ino, offset: u64, bytes: &[u8], origin: Origin) -> Option<Result<()>> {
        let draft = self.inodes.draft_to_edit(ino)?;
        if self.true_offset(ino, offset, origin) != offset {
            return None;
        }
        draft.edit_now(change_of(origin, offset, bytes))
    }

    pub async fn write(&self, ino: Ino, offset: u64, bytes: &[u8], origin: Origin) -> Result<()> {
        let place = self.true_offset(ino, offset, origin);
        self.edit(ino, change_of(origin, place, bytes)).await?;
        if place != offset {
            // The kernel has put the bytes in the wrong pages. It holds those until this returns.
            self.namespace.rewritten(&self.file(ino)?);
        }
        Ok(())
    }

    async fn edit(&self, ino: Ino, change: Change<'_>) -> Result<()> {
        // Only the end of the mount takes the draft from a file that is open for writing.
        self.inodes.draft_to_edit(ino).ok_or(Error::Unmounting)?.edit(change).await
    }

    /// Through a descriptor that is open for writing.
    pub async fn truncate_open(&self, ino: Ino, open: OpenId, thread: u32, size: u64) -> Result<()> {
        self.edit(ino, resizing(open, Some(thread), size)).await
    }

    /// By name. No close will follow, so this publishes, unless someone else is in the middle of writing the file.
    pub async fn truncate(self: &Arc<Self>, ino: Ino, thread: u32, size: u64) -> Result<()> {
        let fs = self.clone();
        detached(async move {
            let intent = Intent { thread, access: Access::Write, truncates: false, appends: false };
            let (id, _) = fs.open_to_write(ino, intent).await?;
            let _open = Tentative { fs: fs.clone(), ino, id: Some(id) };
            let was_clean = !fs.file(ino)?.has_changes();
            fs.truncate_open(ino, id, thread, size).await?;
            if was_clean { fs.sync(ino).await } else { Ok(()) }
        })
        .await
    }

    /// A thread has closed one descriptor of an open for writing.
    pub async fn flush(&self, ino: Ino, open: OpenId, thread: u32) -> Result<()> {
        // It may have retired, which it does only once the bucket has everything.
        let Some(draft) = self.inodes.draft(ino) else { return Ok(()) };
        let (readers, writers) = self.inodes.opens(ino);
        draft.close(open, thread, readers > 0 || (writers > 1 && draft.is_lock_file())).await
    }

    pub async fn sync(&self, ino: Ino) -> Result<()> {
        match self.inodes.draft(ino) {
            Some(draft) => draft.sync().await,
            None => Ok(()),
        }
    }

    pub fn release_writer(self: &Arc<Self>, ino: Ino, open: OpenId) {
        let fs = self.clone();
        let remove = move || fs.remove_open(ino, Some(open));
        match self.inodes.draft(ino) {
            Some(draft) => draft.release(open, remove),
            None => remove(),
        }
    }
}
