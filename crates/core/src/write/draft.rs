//! A file that is open for writing. This drives its [`Life`]: it reports what happens, and carries out the answers.
//!
//! Locks are taken in the order `turn`, `disk`, `state`.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use feedfs_store::{Head, Meta, new_id};
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};

use super::backlog::Ticket;
use super::catching_up::Locking;
use super::content::Content;
use super::mapped::Watch;
use super::notes::{DraftNote, Note};
use super::parked::Parked;
use super::parts::Parts;
use super::writer::Writer;
use crate::machine::boot_id;
use crate::namespace::{File, Folder};
use crate::policy::draft::{Access, Answer, Cause, Chore, Closer, Edit, Event, Life, OpenId, Worth};
use crate::policy::write_id::Lineage;
use crate::{Error, Result, Time};

/// Of a deleted file that is still open, up to this many parts are downloaded. More are copied within the store.
const PARTS_TO_DOWNLOAD: u64 = 4;

pub struct Draft {
    pub(super) writer: Arc<Writer>,
    pub(super) id: String,
    pub(super) content: Content,
    /// It will have no staged file that a later mount could find, so none of its closes can be deferred.
    pub(super) is_passed_through: bool,
    /// Held while it is changed, published, renamed or retired. Only appends to a log go on meanwhile.
    pub turn: tokio::sync::Mutex<()>,
    /// Held while the staged file or its note is written, so that the state never has to wait for the disk.
    pub(super) disk: Mutex<OnDisk>,
    pub(super) state: Mutex<State>,
    pub(super) has_chore: Notify,
    pub(super) ended: SetOnce<()>,
}

#[derive(Default)]
pub(super) struct OnDisk {
    pub watch: Option<Watch>,
    /// It has moved to the recovery folder, or is listed there, and so is no longer this draft's to delete.
    pub is_kept: bool,
}

pub(super) struct State {
    pub life: Life,
    /// Its name. If `is_stored`, also the object that the bucket holds under that name.
    pub entry: File,
    pub is_stored: bool,
    pub written: Option<SystemTime>,
    pub sending: Sending,
    /// Why the latest write or upload failed.
    pub error: Option<Error>,
    /// What the note says, and of which generation of the content.
    pub noted: Option<(Worth, u64)>,
    pub chore: Chore,
    /// Which process each writing thread belongs to.
    pub processes: HashMap<u32, u32>,
    /// The staged file came from the cache, and has no path.
    pub is_taken_over: bool,
    pub parked: Option<Parked>,
    pub locking: Locking,
    /// Its place in the backlog.
    pub ticket: Option<Ticket>,
}

#[derive(Default)]
pub(super) struct Sending {
    /// Those that were sent while the file was written.
    pub parts: Option<Parts>,
    pub attempts: u64,
    /// An attempt that failed may have landed all the same.
    pub is_in_doubt: bool,
    /// No attempt up to this one can be newer than the stored object.
    pub settled: u64,
    /// That of the stored object, if it is known.
    pub lineage: Option<Lineage>,
}

pub struct Stat {
    pub size: u64,
    /// When it was last changed, if it has been.
    pub written: Option<SystemTime>,
    pub has_name: bool,
    /// It has taken on another machine's version.
    pub has_caught_up: bool,
}

/// How the bytes of an open file outlast its object.
pub enum Afterlife {
    /// The staged file or the cache has them all.
    Local,
    Parked(Parked, File),
    /// Nobody can read it.
    Unread,
}

impl Draft {
    /// For a file that the bucket holds.
    pub fn new(writer: &Arc<Writer>, entry: File, is_passed_through: bool) -> Self {
        let id = new_id();
        let state = State {
            life: Life::new(entry.name(), entry.size(), writer.is_write_back(&entry) && !is_passed_through),
            entry: entry.clone(),
            is_stored: true,
            written: None,
            sending: Sending::default(),
            error: None,
            noted: None,
            chore: Chore::Rest,
            processes: HashMap::new(),
            is_taken_over: false,
            parked: None,
            locking: Locking::default(),
            ticket: None,
        };
        Self {
            content: Content::new(writer, &id, entry),
            writer: writer.clone(),
            id,
            is_passed_through,
            turn: tokio::sync::Mutex::default(),
            disk: Mutex::default(),
            state: Mutex::new(state),
            has_chore: Notify::new(),
            ended: SetOnce::new(),
        }
    }

    /// For a new name, and already open. It counts as changed, so that it is published even if it stays empty.
    pub fn create(writer: &Arc<Writer>, entry: File, id: OpenId, access: Access, thread: u32) -> Result<Self> {
        let mut draft = Self::new(writer, entry, false);
        let process = draft.process_of(thread)?;
        let state = draft.state.get_mut();
        state.is_stored = false;
        state.written = Some(Time::now().as_system_time());
        state.life.on(Event::Opened(id, access, process), Time::now());
        draft.tell(Event::Edited(Some(id), None, Edit::Create));
        Ok(draft)
    }

    /// The way that the life changes. Whatever else depends on its stage follows here.
    pub(super) fn apply(&self, state: &mut State, event: Event) -> Answer {
        let now = Time::now();
        let had_name = state.life.has_name();
        let answer = state.life.on(event, now);
        state.entry.set_changed(state.life.has_changes());
        if had_name && let Some(worth) = state.life.giving_up() {
            // Both before any call returns: the next open must find the stored object, and a deletion these bytes.
            self.writer.namespace.disown(&state.entry);
            state.sending.parts = None;
            if !state.life.is_blank() || worth == Worth::Promised {
                let note = Note::Draft(self.note(state, worth));
                self.writer.recovered.announce(&self.writer.unsent.own, &self.id, Some(note), self.content.size());
            }
        }
        if let Some(ticket) = state.ticket.take_if(|_| !state.life.is_deferred()) {
            self.writer.backlog.leave(ticket);
        }
        let chore = state.life.chore(now);
        if std::mem::replace(&mut state.chore, chore) != chore {
            self.has_chore.notify_one();
        }
        answer
    }

    pub(super) fn tell(&self, event: Event) -> Answer {
        self.apply(&mut self.state.lock(), event)
    }

    pub(super) fn refusal(&self, cause: Cause) -> Error {
        match cause {
            Cause::Killed => Error::WriterKilled,
            Cause::Unmounted => Error::Unmounting,
            Cause::WriteFailed | Cause::UploadFailed => self.state.lock().error.clone().unwrap_or(Error::Abandoned),
        }
    }

    fn note(&self, state: &State, worth: Worth) -> DraftNote {
        DraftNote {
            key: state.entry.key(),
            replaces: state.is_stored.then(|| state.entry.meta().version.0),
            unchanged: self.content.unchanged(),
            resumable_in_boot: if worth == Worth::Promised { boot_id() } else { None },
            location: Some(self.writer.location().into()),
            worth,
            written: Time::now().0,
            dropped: false,
        }
    }

    /// Records, for after a crash, what the staged file is worth. `worth` overrides what the life says.
    pub(super) fn write_note(&self, disk: &mut OnDisk, worth: Option<Worth>) -> Result<()> {
        let (wanted, note) = {
            let state = self.state.lock();
            let wanted = self.wanted_note(&state, worth);
            if wanted == state.noted {
                return Ok(());
            }
            (wanted, wanted.map(|(worth, _)| self.note(&state, worth)))
        };
        match note {
            _ if disk.is_kept => {}
            Some(note) => {
                self.content.stage()?;
                self.writer.unsent.own.note(&self.id, &Note::Draft(note))?;
            }
            None => self.writer.unsent.own.drop_note(&self.id),
        }
        self.state.lock().noted = wanted;
        Ok(())
    }

    fn wanted_note(&self, state: &State, worth: Option<Worth>) -> Option<(Worth, u64)> {
        let worth = worth.or_else(|| state.life.worth(Time::now()))?;
        Some((worth, self.content.generation()))
    }

    pub(super) fn update_note(&self) -> Result<()> {
        let is_current = {
            let state = self.state.lock();
            self.wanted_note(&state, None) == state.noted
        };
        if is_current { Ok(()) } else { self.write_note(&mut self.disk.lock(), None) }
    }

    pub fn entry(&self) -> File {
        self.state.lock().entry.clone()
    }

    /// The object that the bucket holds under its name.
    pub fn stored(&self) -> Option<File> {
        let state = self.state.lock();
        state.is_stored.then(|| state.entry.clone())
    }

    pub fn stat(&self) -> Stat {
        let state = self.state.lock();
        Stat {
            size: self.content.size(),
            written: state.written,
            has_name: state.life.has_name(),
            has_caught_up: state.locking.has_caught_up,
        }
    }

    pub fn has_name(&self) -> bool {
        self.state.lock().life.has_name()
    }

    pub fn is_unlinked(&self) -> bool {
        self.state.lock().life.is_unlinked()
    }

    pub fn is_failing(&self) -> bool {
        self.state.lock().life.is_failing()
    }

    /// Returns false if it has just retired. An open that succeeds is followed by [`Draft::release`].
    pub fn open(&self, id: OpenId, access: Access, thread: u32) -> Result<bool> {
        let process = match access {
            Access::Name => None,
            _ => self.process_of(thread)?,
        };
        let mut state = self.state.lock();
        if state.life.is_retired() {
            return Ok(false);
        }
        match self.apply(&mut state, Event::Opened(id, access, process)) {
            Answer::Refuse(_) => Err(Error::Unmounting),
            _ => Ok(true),
        }
    }

    /// None for a thread in another PID namespace.
    pub(super) fn process_of(&self, thread: u32) -> Result<Option<u32>> {
        if let Some(process) = self.state.lock().processes.get(&thread) {
            return Ok(Some(*process));
        }
        match self.writer.surroundings.processes.inspect(thread) {
            Closer::Seen { process, .. } => Ok(Some(*self.state.lock().processes.entry(thread).or_insert(process))),
            Closer::Unseen => Ok(None),
            Closer::Unknown => Err(Error::Local("/proc cannot be read, so its writer cannot be known".into())),
        }
    }

    /// The bucket has just said this of its name.
    pub fn learn(&self, head: &Head) {
        let state = &mut *self.state.lock();
        if state.is_stored && state.entry.is_version(&head.meta) {
            state.sending.lineage = Some(Lineage::of(&state.entry.key(), head));
        }
    }

    pub async fn read(&self, range: Range<u64>) -> Result<Vec<Bytes>> {
        match self.content.read(range.clone()).await {
            // This mount has replaced the base meanwhile. With the turn, it cannot do so again.
            Err(Error::Stale) => {
                let _turn = self.turn.lock().await;
                self.settle_doubt().await?;
                self.content.read(range).await
            }
            outcome => outcome,
        }
    }

    /// Makes its bytes independent of the stored object, which is about to go. The caller has the turn.
    pub async fn prepare_afterlife(&self) -> Result<Afterlife> {
        let lacking: u64 = self.content.unchanged().iter().map(|(start, end)| end - start).sum();
        if lacking == 0 || self.content.base_reader().pin() {
            return Ok(Afterlife::Local);
        }
        let park = async || {
            let (parked, copy) = Parked::copy(&self.writer, &self.entry()).await?;
            Ok(Afterlife::Parked(parked, copy))
        };
        let download = async || self.fill(&(0..u64::MAX)).await.map(|()| Afterlife::Local);
        let is_large = lacking > PARTS_TO_DOWNLOAD * self.writer.part_size;
        let outcome = match if is_large { park().await } else { download().await } {
            Err(error) if !error.may_pass() && is_large => download().await,
            Err(Error::DiskFull) => park().await,
            outcome => outcome,
        };
        match outcome {
            // Its readers had lost it already.
            Err(Error::Stale) => Ok(Afterlife::Local),
            outcome => outcome,
        }
    }

    /// It has lost its name, and will never be published. The caller has the turn.
    pub fn unlinked(&self, afterlife: Afterlife) {
        {
            let state = &mut *self.state.lock();
            match afterlife {
                Afterlife::Local => {}
                Afterlife::Unread => self.content.forget_base(),
                Afterlife::Parked(parked, copy) => {
                    self.content.rebase(copy);
                    state.parked = Some(parked);
                }
            }
            state.sending.parts = None;
            self.apply(state, Event::Unlinked);
        }
        let _ = self.update_note();
    }

    /// Gives it a new name, under which the bucket holds `stored`. That is a copy of its own object if it had one, and
    /// otherwise what it will replace. The caller has the turn.
    pub fn rename(&self, folder: &Arc<Folder>, name: &str, stored: Option<&Meta>) {
        {
            let state = &mut *self.state.lock();
            if !state.life.has_name() {
                return;
            }
            let over = if state.is_stored { None } else { stored.map(|meta| meta.size) };
            let meta = stored.cloned().unwrap_or_else(|| state.entry.meta());
            self.move_entry(state, folder, name, &meta);
            self.content.rebase(state.entry.clone());
            state.is_stored = stored.is_some();
            let attempts = state.sending.attempts;
            state.sending = Sending { attempts, settled: attempts, ..Sending::default() };
            let is_write_back = self.writer.is_write_back(&state.entry) && !self.is_passed_through;
            self.apply(state, Event::Renamed { name, over, is_write_back });
        }
        let _ = self.update_note();
    }

    /// The inode comes to stand for this name and version.
    pub(super) fn move_entry(&self, state: &mut State, folder: &Arc<Folder>, name: &str, meta: &Meta) {
        state.entry = self.writer.namespace.record(folder, name, meta, Some(&state.entry), state.life.has_changes());
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // A file that was written to after it lost its name may have been staged after its last chore.
        if !self.disk.get_mut().is_kept && self.ended.initialized() && self.content.staged().is_some() {
            self.writer.unsent.own.drop_all(&self.id);
        }
    }
}
