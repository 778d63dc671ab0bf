//! A [`Draft`]'s closes and syncs, and the uploads that they call for.

use std::sync::Arc;
use std::time::Duration;

use feedfs_store::{Link, Meta, Original, Target};
use tokio::time::sleep;

use super::catching_up::Way;
use super::draft::{Draft, State};
use super::moves::Manner;
use super::upload::{Upload, Uploaded};
use crate::policy::draft::{Answer, Ask, Closer, Event, Fate, OpenId, Question, Reply, Trouble};
use crate::policy::write_id::{self, Lineage};
use crate::threads::detached;
use crate::{Error, Result, Time};

/// How long a closer that cannot be inspected is looked for, and how often.
const LONGEST_DOUBT: Duration = Duration::from_secs(10);
const DOUBT_POLL: Duration = Duration::from_millis(50);
/// How often an upload begins again: a lock file's after another machine has made or emptied it, and any other after the
/// store has turned down the way in which it was made.
const MOST_COLLISIONS: u32 = 8;
const MAPPING_POLL: Duration = Duration::from_millis(500);

/// A close that has no verdict yet. It is dropped in that state when its thread is killed while it waits.
struct Closing<'a> {
    draft: &'a Draft,
    id: OpenId,
    closer: Closer,
    stage: Judging,
}

#[derive(PartialEq)]
enum Judging {
    /// The open's other closes wait meanwhile.
    Doubt,
    Questions,
    Done,
}

impl Closing<'_> {
    fn enter(&mut self, stage: Judging) {
        if self.stage == Judging::Doubt {
            self.draft.tell(Event::Judged(self.id));
        }
        if stage == Judging::Doubt {
            self.draft.tell(Event::Unjudged(self.id));
        }
        self.stage = stage;
    }
}

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        if self.stage == Judging::Done {
            return;
        }
        if let Closer::Seen { fate, .. } = &mut self.closer
            && !matches!(fate, Fate::Killed { .. })
        {
            *fate = Fate::Killed { is_fork: false, was_dismissed: false };
        }
        self.draft.tell(Event::Closed(self.id, self.closer, None));
        self.enter(Judging::Done);
    }
}

impl Draft {
    /// A thread has closed a descriptor. A kill is recorded before this returns or is dropped, and so before the kernel
    /// can send the release that would otherwise publish the file.
    pub async fn close(self: &Arc<Self>, id: OpenId, thread: u32, has_readers: bool) -> Result<()> {
        self.tell(Event::Readers(has_readers));
        let processes = &self.writer.surroundings.processes;
        let mut closing = Closing { draft: self, id, closer: processes.inspect(thread), stage: Judging::Questions };
        let mut looked = Ok(());
        if closing.closer == Closer::Unknown || self.is_watched() {
            closing.enter(Judging::Doubt);
            closing.closer = self.identify(thread, closing.closer).await;
            looked = self.find_mapped_writes().await;
            closing.enter(Judging::Questions);
        }
        let mut reply = None;
        let answer = loop {
            match self.tell(Event::Closed(id, closing.closer, reply)) {
                Answer::Ask(to) => reply = Some(Reply { to, holding: processes.holding(to, self.entry().ino()).await }),
                Answer::Wait => sleep(DOUBT_POLL).await,
                answer => break answer,
            }
        };
        closing.enter(Judging::Done);
        if closing.closer == Closer::Unseen && matches!(answer, Answer::Publish(_) | Answer::Defer(_)) {
            self.count_unseen_close();
        }
        let ask = if let Answer::Publish(ask) | Answer::Defer(ask) = answer { Some(ask) } else { None };
        let outcome = self.carry_out(answer).await;
        if let (Err(_), Some(ask)) = (&outcome, ask)
            && processes.drops_errors(thread)
        {
            self.tell(Event::Unheard(ask));
            let _ = self.update_note();
        }
        looked.and(outcome)
    }

    pub(super) async fn identify(&self, thread: u32, mut closer: Closer) -> Closer {
        let began = Time::now();
        while closer == Closer::Unknown && began.elapsed() < LONGEST_DOUBT {
            sleep(DOUBT_POLL).await;
            // By now, a thread that is not to be seen may have died.
            if let seen @ Closer::Seen { .. } = self.writer.surroundings.processes.inspect(thread) {
                closer = seen;
            }
        }
        closer
    }

    fn count_unseen_close(&self) {
        if self.writer.unseen_closes.get() == 0 {
            tracing::warn!(
                "the writer of {:?} is in a PID namespace that the daemon cannot see, so each of its closes publishes, \
                 even when it is killed",
                self.entry().key()
            );
        }
        self.writer.unseen_closes.add(1);
    }

    /// Returns once the bucket holds every change that was made before the call.
    pub async fn sync(self: &Arc<Self>) -> Result<()> {
        self.find_mapped_writes().await?;
        self.carry_out(self.tell(Event::Synced)).await
    }

    /// The same, but only for what is fit to be published.
    pub async fn drain(self: &Arc<Self>) -> Result<()> {
        self.carry_out(self.tell(Event::Drained)).await
    }

    async fn carry_out(self: &Arc<Self>, answer: Answer) -> Result<()> {
        match answer {
            Answer::Defer(_) if self.join_backlog() && self.update_note().is_ok() => Ok(()),
            Answer::Publish(ask) | Answer::Defer(ask) => self.publish(ask).await,
            Answer::Refuse(cause) => Err(self.refusal(cause)),
            _ => Ok(()),
        }
    }

    /// The last descriptor of an open is gone. With passthrough, a mapping may not be, and `done` waits for that.
    pub fn release(self: &Arc<Self>, id: OpenId, done: impl FnOnce() + Send + 'static) {
        let is_watched = self.is_watched();
        let (mapper, has_changes) = {
            let life = &self.state.lock().life;
            (life.possible_mapper(id), life.has_changes())
        };
        if !is_watched && (mapper.is_none() || !has_changes) {
            self.released(id);
            return done();
        }
        let draft = self.clone();
        tokio::spawn(async move {
            while is_watched && let Some(process) = mapper {
                let question = Question::about_mapping(process);
                let holding = draft.writer.surroundings.processes.holding(question, draft.entry().ino()).await;
                if holding.is_some_and(|holding| !holding.is_mapped) {
                    break;
                }
                sleep(MAPPING_POLL).await;
            }
            let _ = draft.find_mapped_writes().await;
            if draft.state.lock().life.has_changes() {
                draft.look_for_killed_mappers(true).await;
            }
            draft.released(id);
            done();
        });
    }

    fn released(self: &Arc<Self>, id: OpenId) {
        self.tell(Event::Released(id));
        // Its last close may not have been known for the last.
        self.join_backlog();
        let _ = self.update_note();
    }

    /// It runs to its end, even if its caller is killed and stops waiting.
    pub(super) async fn publish(self: &Arc<Self>, ask: Ask) -> Result<()> {
        let draft = self.clone();
        detached(async move { draft.send(Some(ask)).await }).await
    }

    /// Without an ask, it sends only if a chore is still due.
    pub(super) async fn send(&self, ask: Option<Ask>) -> Result<()> {
        let in_order = self.wait_if_marker().await;
        let _moves = self.writer.moves.claim(Manner::Shared, || vec![self.entry().key()]).await;
        let _turn = self.turn.lock().await;
        let (answer, size) = {
            let _disk = self.disk.lock();
            (self.tell(Event::Sending(ask)), self.content.size())
        };
        match answer {
            Answer::Proceed => {}
            Answer::Refuse(cause) => return Err(self.refusal(cause)),
            _ => return Ok(()),
        }
        let outcome = if in_order.is_ok() { self.upload_or_make_way(size).await } else { in_order };
        if let Err(error) = &outcome {
            let trouble = match error {
                Error::Stale | Error::Store(feedfs_store::Error::Conflict) => Trouble::Conflict,
                error if error.may_pass() => Trouble::Outage,
                _ => Trouble::Refusal,
            };
            let state = &mut *self.state.lock();
            tracing::warn!("cannot write {:?}: {error}", state.entry.key());
            state.error = Some(error.clone());
            state.sending.is_in_doubt = true;
            self.apply(state, Event::SendFailed(trouble));
        }
        // The bytes are where the outcome says, so a full disk is no reason to fail.
        let _ = self.update_note();
        outcome
    }

    async fn upload_or_make_way(&self, size: u64) -> Result<()> {
        for _ in 0..MOST_COLLISIONS {
            match self.upload(size).await {
                Err(error) if error.is_conflict() => match self.make_way().await? {
                    Way::None => return Err(error),
                    Way::Yielded => return Ok(()),
                    Way::Cleared => {}
                },
                Err(error) if error.calls_for_new_plan() => {}
                outcome => return outcome,
            }
        }
        self.upload(size).await
    }

    async fn upload(&self, size: u64) -> Result<()> {
        self.settle_doubt().await?;
        let (upload, early) = {
            let state = &mut *self.state.lock();
            (Upload { size, ..self.next_upload(state) }, state.sending.parts.take())
        };
        let Uploaded { stored, resent_bytes } = upload.send(early).await?;
        let meta = Meta { size, modified: stored.modified, version: stored.version, surcharged: false, link: Link::No };
        let _disk = self.disk.lock();
        let state = &mut *self.state.lock();
        tracing::debug!("published {:?}", state.entry.key());
        if state.life.has_name() {
            state.sending.lineage = self.lineage_if_extending(state);
            state.sending.is_in_doubt = false;
            state.sending.settled = state.sending.attempts;
            self.adopt_version(state, &meta);
            self.content.published(state.entry.clone());
        }
        state.processes.clear();
        self.apply(state, Event::Sent { resent_bytes });
        Ok(())
    }

    pub(super) fn adopt_version(&self, state: &mut State, meta: &Meta) {
        let entry = state.entry.clone();
        self.move_entry(state, entry.folder(), entry.name(), meta);
        state.is_stored = true;
    }

    fn lineage_if_extending(&self, state: &State) -> Option<Lineage> {
        if !state.is_stored || !self.content.extends_base() {
            return None;
        }
        Some(
            state
                .sending
                .lineage
                .clone()
                .unwrap_or_else(|| Lineage::starting_at(&state.entry.key(), &state.entry.meta())),
        )
    }

    pub(super) fn next_upload(&self, state: &mut State) -> Upload<'_> {
        state.sending.attempts += 1;
        let key = state.entry.key();
        let original = state.is_stored.then(|| Original { key: key.clone(), meta: state.entry.meta() });
        let replaces = original.as_ref().map(|original| original.meta.version.clone());
        let write_id = write_id::of_draft(&self.id, state.sending.attempts, self.lineage_if_extending(state).as_ref());
        let target = Target::new(key, replaces, write_id);
        Upload { writer: &self.writer, content: &self.content, size: self.content.size(), target, original }
    }

    /// Finds out whether an upload that failed has landed after all, and if so builds on that. The caller has the turn.
    pub async fn settle_doubt(&self) -> Result<()> {
        let key = {
            let state = self.state.lock();
            if !state.sending.is_in_doubt || !state.life.has_name() {
                return Ok(());
            }
            state.entry.key()
        };
        let Some(head) = self.writer.transfers.head(&key).await? else { return Ok(()) };
        {
            let state = &mut *self.state.lock();
            let attempt = write_id::attempt_of(&head, &self.id).unwrap_or(0);
            if attempt <= state.sending.settled || !state.life.has_name() {
                return Ok(());
            }
            state.sending.settled = attempt;
            self.adopt_version(state, &head.meta);
            self.content.rebase(state.entry.clone());
            state.sending.parts = None;
            state.sending.lineage = Some(Lineage::of(&key, &head));
        }
        let _ = self.update_note();
        Ok(())
    }
}
