//! What `flock` means for a [`Draft`]. A program opens a file before it locks it, so by the time that it has the lock,
//! the last holder may have stored another version.

use feedfs_store::Head;

use super::draft::{Draft, State};
use crate::Result;
use crate::policy::draft::Event;

/// A draft's part in locking.
#[derive(Clone, Copy, Default)]
pub(super) struct Locking {
    /// A program has tried to lock it.
    pub is_lock_file: bool,
    /// It has changed size without the kernel's knowing.
    pub has_caught_up: bool,
}

impl Draft {
    pub fn is_lock_file(&self) -> bool {
        self.state.lock().locking.is_lock_file
    }

    pub fn note_lock_attempt(&self) {
        self.state.lock().locking.is_lock_file = true;
    }

    /// Builds on the bucket's present version, unless bytes have been written to an older one.
    pub async fn catch_up(&self) -> Result<()> {
        let _moves = self.writer.begin_change(|| self.entry().key()).await?;
        let _turn = self.turn.lock().await;
        self.settle_doubt().await?;
        let Some(head) = self.writer.transfers.head(&self.entry().key()).await? else { return Ok(()) };
        {
            let _disk = self.disk.lock();
            let state = &mut *self.state.lock();
            if state.is_stored && state.entry.is_version(&head.meta) {
                return Ok(());
            }
            // One that was opened to be rewritten stays empty.
            if state.life.is_emptied() {
                self.overwrite(state, Some(&head));
            } else {
                self.start_from(state, &head)?;
            }
        }
        let _ = self.update_note();
        Ok(())
    }

    /// Its bytes will replace this object, or be stored as a new one.
    fn overwrite(&self, state: &mut State, object: Option<&Head>) {
        self.content.outgrow_base();
        state.sending.parts = None;
        state.sending.lineage = None;
        state.is_stored = object.is_some();
        if let Some(object) = object {
            self.adopt_version(state, &object.meta);
            self.content.rebase(state.entry.clone());
        }
    }

    /// The caller has the turn and the disk. Returns false if it has bytes of its own.
    fn start_from(&self, state: &mut State, head: &Head) -> Result<bool> {
        if !state.life.is_untouched() || state.is_taken_over || self.is_passed_through {
            return Ok(false);
        }
        self.content.clear_staged(head.meta.size)?;
        self.adopt_version(state, &head.meta);
        self.content.start_from(state.entry.clone());
        state.sending.parts = None;
        state.sending.lineage = None;
        state.written = None;
        state.locking.has_caught_up = true;
        self.apply(state, Event::CaughtUp { size: head.meta.size });
        self.writer.namespace.rewritten(&state.entry);
        Ok(true)
    }

    /// Every machine that wants a lock makes or empties its file first, and so they collide, with nothing to lose.
    /// For an upload that has met such a conflict, this says what to do.
    pub(super) async fn make_way(&self) -> Result<Way> {
        if !self.is_lock_file() {
            return Ok(Way::None);
        }
        let head = self.writer.transfers.head(&self.entry().key()).await?;
        let _disk = self.disk.lock();
        let state = &mut *self.state.lock();
        if let Some(head) = &head
            && self.start_from(state, head)?
        {
            return Ok(Way::Yielded);
        }
        let is_theirs_empty = head.as_ref().is_none_or(|head| head.meta.size == 0);
        if !state.life.has_name() || !is_theirs_empty || self.content.lacks(&(0..u64::MAX)) {
            return Ok(Way::None);
        }
        self.overwrite(state, head.as_ref());
        Ok(Way::Cleared)
    }
}

pub(super) enum Way {
    None,
    /// It had nothing to store, and now stands for the other machine's object.
    Yielded,
    /// The other machine's object is empty or gone, so the upload can be tried again.
    Cleared,
}
