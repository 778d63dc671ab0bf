//! Clears up after mounts of this bucket that crashed on this machine.

use std::sync::Arc;

use feedfs_store::{Payload, Target, Upload, Version};

use super::Writer;
use super::parts::{BLOCK, Content, Parts, layout};
use super::unsent::{DraftNote, Note, Session};
use crate::Result;
use crate::machine::boot_id;

impl Writer {
    pub async fn recover(self: &Arc<Self>) -> std::io::Result<()> {
        for session in self.unsent.leftovers()? {
            for (id, note) in session.notes()? {
                self.recover_note(&session, &id, note).await;
            }
            session.remove()?;
        }
        Ok(())
    }

    async fn recover_note(self: &Arc<Self>, session: &Session, id: &str, note: Option<Note>) {
        let (key, reason) = match note {
            Some(Note::Upload { key, id: upload }) => {
                match self.transfers.abort(&Upload { key: key.clone(), id: upload, copies: false }).await {
                    Ok(()) => session.drop_all(id),
                    Err(error) => tracing::warn!("cannot abort an upload of {key:?} that a crash left: {error}"),
                }
                return;
            }
            Some(Note::Rename(note)) => {
                tracing::warn!("finishing the rename of {:?} to {:?}, which a crash interrupted", note.from, note.to);
                match self.resume_move(session, id, note.clone()).await {
                    Ok(()) => session.drop_all(id),
                    Err(cause) => self.report_move(session, id, &note, &cause),
                }
                return;
            }
            Some(Note::Draft(note)) if note.resumable_in_boot.is_some() && note.resumable_in_boot == boot_id() => {
                match self.resume(session, id, &note).await {
                    Ok(()) => {
                        session.drop_all(id);
                        return;
                    }
                    Err(error) => (note.key, error.to_string()),
                }
            }
            Some(Note::Draft(note)) => (note.key, "it may be unfinished".into()),
            None => (String::new(), "its note is damaged".into()),
        };
        let kept = self.unsent.keep(session, id, &key).unwrap_or_else(|_| session.data_path(id));
        tracing::warn!("{key:?} was not published after a crash, since {reason}; it is kept in {}", kept.display());
    }

    async fn resume(self: &Arc<Self>, session: &Session, id: &str, note: &DraftNote) -> Result<()> {
        let staged = Arc::new(std::fs::File::open(session.data_path(id))?);
        let size = staged.metadata()?.len();
        // The crash may have come between an upload and the note of it.
        let head = self.transfers.head(&note.key).await?;
        let ours = head.filter(|head| head.write_id.as_ref().is_some_and(|write| write.starts_with(id)));
        let replaces = ours.map(|head| head.meta.version).or(note.replaces.clone().map(Version));
        let target = Target { key: note.key.clone(), replaces, write_id: format!("{id}-resumed") };
        if size <= BLOCK {
            return Ok(self.transfers.put(&target, &Payload::new(staged, 0..size), None).await.map(drop)?);
        }
        let mut parts = Parts::new(self, target, None);
        layout(size).for_each(|(number, range)| {
            parts.send(number, range.clone(), Content::Staged(Payload::new(staged.clone(), range)))
        });
        parts.commit(size).await.map(drop)
    }
}
