//! The files whose close has returned before their upload. There are only so many, and what says that they are all
//! there does not overtake them.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use feedfs_store::folder_of;
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use parking_lot::Mutex;

use super::draft::Draft;
use super::writer::Writer;
use crate::namespace::Ino;
use crate::policy::text::{Name, is_marker};
use crate::{Error, Limits, Result};

const MOST_FILES: u64 = 2048;

#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
pub struct Ticket(u64);

/// Its lock is taken last.
pub struct Backlog {
    drafts: Mutex<BTreeMap<Ticket, Weak<Draft>>>,
    most: usize,
}

impl Backlog {
    pub fn new(limits: &Limits) -> Self {
        // Each holds a descriptor.
        Self { drafts: Mutex::default(), most: MOST_FILES.min(limits.descriptors / 4) as usize }
    }

    pub fn leave(&self, ticket: Ticket) {
        self.drafts.lock().remove(&ticket);
    }
}

impl Draft {
    /// For a close that may return at once. If the backlog is full, this returns false, and the close has to wait.
    pub(super) fn join_backlog(self: &Arc<Self>) -> bool {
        let state = &mut *self.state.lock();
        // Nothing waits for a log, which is never finished.
        let is_log = matches!(Name::of(state.entry.name()), Name::Log | Name::Events);
        if is_log || state.ticket.is_some() || !state.life.is_deferred() {
            return true;
        }
        let backlog = &self.writer.backlog;
        let mut drafts = backlog.drafts.lock();
        let has_room = drafts.len() + self.writer.retiring.load(SeqCst) < backlog.most;
        let ticket = Ticket(drafts.last_key_value().map_or(0, |(last, _)| last.0 + 1));
        drafts.insert(ticket, Arc::downgrade(self));
        state.ticket = Some(ticket);
        has_room
    }

    /// A marker is published only after the files before it. Boxed, since their uploads come here too.
    pub(super) fn wait_if_marker(&self) -> BoxFuture<'_, Result<()>> {
        async move {
            let (entry, ticket) = {
                let state = self.state.lock();
                (state.entry.clone(), state.ticket)
            };
            if !is_marker(entry.name()) {
                return Ok(());
            }
            self.writer.send_backlog(&[&entry.folder().prefix], entry.ino(), ticket).await?;
            if self.writer.defers_names {
                self.writer.transfers.after_promises(&entry.folder().prefix).await?;
            }
            // A part of an older result that is still there would be taken for one of the new.
            if let Some(key) = self.writer.survivor_below(&entry.folder().prefix).await? {
                return Err(Error::Local(format!("{key:?}, which was removed before it, is still in the bucket")));
            }
            Ok(())
        }
        .boxed()
    }
}

impl Writer {
    /// Sends the files that were closed before this rename. `ino` is what is being renamed, between these keys.
    pub async fn send_before_rename(&self, ino: Ino, to: &str, from: &str) -> Result<()> {
        self.send_backlog(&[folder_of(to), &format!("{from}/")], ino, None).await
    }

    /// Fails if a file in or below one of the folders cannot be stored.
    async fn send_backlog(&self, folders: &[&str], except: Ino, before: Option<Ticket>) -> Result<()> {
        let earlier: Vec<_> = {
            let drafts = self.backlog.drafts.lock();
            drafts.range(..before.unwrap_or(Ticket(u64::MAX))).map(|(_, draft)| draft.clone()).collect()
        };
        let others = earlier.iter().filter_map(Weak::upgrade).filter(|draft| draft.entry().ino() != except);
        let send =
            |draft: Arc<Draft>| async move { draft.drain().await.err().map(|error| (draft.entry().key(), error)) };
        let mut failures: Vec<_> = join_all(others.map(send)).await.into_iter().flatten().collect();
        if self.is_bulk && !self.broken_promises.lock().is_empty() {
            failures.extend(self.broken_promises().into_iter().map(|(key, cause)| (key, Error::Local(cause))));
        }
        match failures.into_iter().find(|(key, _)| folders.iter().any(|folder| key.starts_with(folder))) {
            Some((_, error)) if error.may_pass() => Err(error),
            Some((key, error)) => {
                Err(Error::Local(format!("{key:?}, which was closed before it, is not stored: {error}")))
            }
            None => Ok(()),
        }
    }
}
