//! Clears up after mounts of this bucket that crashed on this machine, and publishes what was kept.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use feedfs_store::{Head, Payload, Target, Upload, Version, folder_of};
use futures::{StreamExt, stream};

use super::notes::{DraftNote, Note};
use super::parts::{Parts, Source};
use super::recovered::{Item, Kept, KeptState, shown};
use super::renaming::Renaming;
use super::unsent::Session;
use super::writer::Writer;
use crate::machine::boot_id;
use crate::policy::draft::Worth;
use crate::policy::text::marked_folder;
use crate::policy::write_id;
use crate::private::private_file;
use crate::read::request_memory;
use crate::transfer::Priority;
use crate::{Error, MIB, Result};

/// Holes are fetched in pieces of this size.
const HOLE_PIECE: u64 = 8 * MIB;
const NOTES_AT_ONCE: usize = 64;

/// Where a kept file should go.
#[derive(Clone, Copy)]
pub enum Destination<'a> {
    /// Its own key, if that still holds what it was to replace.
    Own,
    /// Its own key, whatever that holds.
    Forced,
    /// A key that holds nothing.
    Other(&'a str),
}

impl Writer {
    pub async fn recover(self: &Arc<Self>) -> std::io::Result<()> {
        for session in self.unsent.leftovers()? {
            self.resume_errands(&session).await?;
            // A marker follows the files. A rename would take away the objects that the drafts build on.
            let round_of = |note: &Option<Note>| match note {
                Some(Note::Draft(draft)) if marked_folder(&draft.key).is_some() => 1,
                Some(Note::Rename(_)) => 2,
                _ => 0,
            };
            let (others, mut last): (Vec<_>, Vec<_>) =
                session.notes()?.into_iter().partition(|(_, note)| round_of(note) == 0);
            if !others.is_empty() {
                tracing::warn!("clearing up {} writes that a crash left; the mount follows that", others.len());
            }
            let leftover = &session;
            let recover =
                |(id, note): (String, Option<Note>)| async move { self.recover_note(leftover, &id, note, &[]).await };
            let missing = stream::iter(others).map(recover).buffered(NOTES_AT_ONCE).collect::<Vec<_>>().await;
            let missing: Vec<_> = missing.into_iter().flatten().collect();
            last.sort_by_key(|(_, note)| round_of(note));
            for (id, note) in last {
                self.recover_note(&session, &id, note, &missing).await;
            }
            session.remove()?;
        }
        Ok(())
    }

    /// Returns the key of a file that was fit to be published and is not. `missing` has those before it.
    async fn recover_note(
        self: &Arc<Self>,
        session: &Session,
        id: &str,
        note: Option<Note>,
        missing: &[String],
    ) -> Option<String> {
        let path = session.data_path(id);
        let mut was_promised = false;
        let (key, reason) = match &note {
            Some(Note::Upload { key, id: upload }) => {
                match self.transfers.abort(&Upload { key: key.clone(), id: upload.clone(), ..Upload::default() }).await
                {
                    Ok(()) => session.drop_note(id),
                    Err(error) => tracing::warn!("cannot abort an upload of {key:?} that a crash left: {error}"),
                }
                return None;
            }
            Some(Note::Parked { key }) => {
                self.delete_parked(session, id, key).await;
                return None;
            }
            Some(Note::Rename(note)) => {
                tracing::warn!("finishing the rename of {:?} to {:?}, which a crash interrupted", note.from, note.to);
                Renaming::resume(self, session, id, note.clone()).await;
                return None;
            }
            Some(Note::Draft(draft)) if missing.iter().any(|key| key.starts_with(folder_of(&draft.key))) => {
                was_promised = true;
                (draft.key.as_str(), "a file before it was not".to_owned())
            }
            Some(Note::Draft(draft)) if draft.resumable_in_boot.is_some() && draft.resumable_in_boot == boot_id() => {
                match self.publish_file(id, &path, draft, Destination::Own).await {
                    Ok(()) => {
                        session.drop_all(id);
                        return None;
                    }
                    Err(error) => {
                        was_promised = true;
                        (draft.key.as_str(), error.to_string())
                    }
                }
            }
            Some(Note::Draft(draft)) => (draft.key.as_str(), "it may be unfinished".into()),
            None => ("", "its note is damaged".into()),
        };
        if was_promised {
            self.broken_promises.lock().push((id.into(), reason.clone()));
        }
        self.recovered.announce(session, id, note.clone(), path.metadata().map_or(0, |found| found.len()));
        match self.recovered.move_in(session, id, None).filter(|kept| kept.exists()) {
            Some(kept) => {
                tracing::warn!(
                    "{key:?} was not published after a crash, since {reason}; it is kept in {}",
                    shown(&kept)
                );
            }
            None => {
                tracing::warn!("{key:?} was not published after a crash, and its staged file is gone");
                let _ = self.recovered.discard(id);
            }
        }
        was_promised.then(|| key.into())
    }

    /// Whether it was, or may have been, meant for this mount.
    fn is_ours(&self, item: &Item) -> bool {
        item.location().is_none_or(|location| location == self.location())
            && item.kept.key.as_ref().is_none_or(|key| key.starts_with(&*self.namespace.root.prefix))
    }

    pub fn kept(&self) -> Vec<Kept> {
        self.recovered.refresh();
        self.recovered.matching(|item| self.is_ours(item)).into_iter().map(|item| item.kept).collect()
    }

    /// The ids of the files that were surely meant for this key.
    pub fn kept_for(&self, key: &str) -> Vec<String> {
        let is_meant = |item: &Item| {
            item.draft().is_some_and(|draft| draft.key == key) && item.location() == Some(self.location())
        };
        self.recovered.matching(is_meant).into_iter().map(|item| item.kept.id).collect()
    }

    /// The id and the key of each file below the prefix whose writer was killed, or told of its failure.
    pub fn unfinished_below(&self, prefix: &str) -> Vec<(String, String)> {
        let is_below = |draft: &DraftNote| draft.key.starts_with(prefix) && draft.worth == Worth::Unfinished;
        let items = self
            .recovered
            .matching(|item| item.draft().is_some_and(is_below) && item.location() == Some(self.location()));
        items.into_iter().filter_map(|item| Some((item.kept.id, item.kept.key?))).collect()
    }

    /// The key and the cause for each file that this mount gave up unknown to its writer, and that is still kept.
    pub fn broken_promises(&self) -> Vec<(String, String)> {
        let kept = self.kept();
        let still_kept = |(id, cause): &(String, String)| {
            Some((kept.iter().find(|kept| kept.id == *id)?.key.clone()?, cause.clone()))
        };
        self.broken_promises.lock().iter().filter_map(still_kept).collect()
    }

    /// Returns the key that now holds it.
    pub async fn publish_kept(self: &Arc<Self>, id: &str, to: Destination<'_>) -> Result<String> {
        self.recovered.scan()?;
        let item =
            self.recovered.matching(|item| item.kept.id == id && self.is_ours(item)).pop().ok_or(Error::NotFound)?;
        let note = match (item.kept.state, item.draft(), to) {
            (KeptState::Dropped | KeptState::Rename, ..) => {
                return Err(Error::Local("it has no bytes to publish".into()));
            }
            (KeptState::Unfinished | KeptState::Unknown, Some(note), Destination::Own) if note.replaces.is_some() => {
                return Err(Error::Local("it may be unfinished, and would replace a good object".into()));
            }
            (_, Some(note), _) => note.clone(),
            (_, None, Destination::Other(key)) => DraftNote { key: key.into(), ..DraftNote::default() },
            (_, None, _) => return Err(Error::Local("its note is damaged, so it needs a name".into())),
        };
        let key = if let Destination::Other(key) = to { key.to_owned() } else { note.key.clone() };
        let _moves = self.begin_change(|| key.clone()).await?;
        self.publish_file(id, &item.kept.path, &note, to).await.map_err(|error| error.conflict_as(Error::Exists))?;
        self.recovered.discard(id)?;
        Ok(key)
    }

    async fn publish_file(
        self: &Arc<Self>,
        id: &str,
        path: &Path,
        note: &DraftNote,
        to: Destination<'_>,
    ) -> Result<()> {
        let file = Arc::new(private_file().open(path)?);
        let current = self.transfers.head(&note.key).await?;
        // An upload of the draft itself may have landed after its note was written. That has the same unchanged bytes.
        let is_base = match &current {
            Some(head) => write_id::is_by(head, id) || note.replaces.as_ref() == Some(&head.meta.version.0),
            None => note.replaces.is_none(),
        };
        if !is_base && matches!(to, Destination::Own) {
            return Err(Error::Local("the object has changed since this was written".into()));
        }
        if !note.unchanged.is_empty() {
            let gone = || Error::Local("the version that has its missing bytes is no longer in the bucket".into());
            self.fill_holes(&file, note, current.as_ref().filter(|_| is_base).ok_or_else(gone)?).await?;
        }
        let (key, replaces): (&str, Option<Version>) = match to {
            Destination::Other(key) => (key, None),
            Destination::Own | Destination::Forced => (&note.key, current.map(|head| head.meta.version)),
        };
        let target = Target::new(key, replaces, format!("{id}-{}", feedfs_store::new_id()));
        let size = file.metadata()?.len();
        if size <= self.part_size {
            let target = self.transfers.inheriting(&target).await?;
            return Ok(self.transfers.put(&target, &Payload::new(file, 0..size), None).await.map(drop)?);
        }
        let mut parts = Parts::begin(self, target, None, self.layout(size));
        for (number, range) in parts.layout.parts(size) {
            parts.send(number, range.clone(), Source::Staged(Payload::new(file.clone(), range)));
        }
        parts.commit(Vec::new()).await.map(drop)
    }

    async fn fill_holes(&self, file: &fs::File, note: &DraftNote, base: &Head) -> Result<()> {
        // A crash can come between a truncation and its note.
        let size = file.metadata()?.len().min(base.meta.size);
        for (start, end) in &note.unchanged {
            let hole = *start..size.min(*end);
            let permit = self.transfers.admit(Priority::Demand, request_memory(HOLE_PIECE)).await;
            let mut download =
                self.transfers.download(permit, &note.key, &base.meta, hole.start..hole.end.max(hole.start));
            for at in hole.clone().step_by(HOLE_PIECE as usize) {
                let bytes = download.take(HOLE_PIECE.min(hole.end - at)).await?;
                self.surroundings.disk.write(file, &bytes, at)?;
            }
        }
        Ok(())
    }
}
