//! Operations that make and remove names. Each returns once the bucket has the change.

use std::path::Path;
use std::sync::Arc;

use feedfs_store::{Link, Meta, Payload, Stored, Target};

use super::{Fs, detached};
use crate::namespace::{Entry, File, Folder, Hold, Ino};
use crate::policy::links::stays_inside;
use crate::write::{Draft, new_id};
use crate::{Error, Result};

pub const LONGEST_NEW_NAME: usize = 255;
pub(super) const LONGEST_KEY: usize = 1024;
/// S3 allows 2 KB of metadata, and a target may have to be encoded.
const LONGEST_LINK: usize = 1024;

/// Keeps an open file's draft in being while its name is changed.
pub(super) struct Joined(pub Option<Arc<Draft>>);

impl Drop for Joined {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Draft::leave);
    }
}

impl Joined {
    pub async fn turn(&self) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        Some(self.0.as_ref()?.turn.lock().await)
    }

    /// The object that the bucket holds for this file, if any.
    pub fn stored(&self, file: &File) -> Option<File> {
        self.0.as_ref().map_or(Some(file.clone()), |draft| draft.is_stored().then(|| draft.entry()))
    }
}

impl Fs {
    fn change_folder(&self, folder: &Folder, name: &str) {
        self.namespace.note_writing(folder, name);
        self.namespace.inodes.change_cosmetics(folder.ino, |set| set.modified = set.changed);
    }

    /// The folder, if this name can be made in it.
    pub(super) fn folder_to_write(&self, parent: Ino, name: &str) -> Result<Arc<Folder>> {
        let folder = self.folder(parent)?;
        if name.len() > LONGEST_NEW_NAME || folder.prefix.len() + name.len() >= LONGEST_KEY {
            return Err(Error::NameTooLong);
        }
        if Entry::Folder(folder.clone()).is_gone() {
            return Err(Error::Stale);
        }
        self.change_folder(&folder, name);
        Ok(folder)
    }

    /// The kernel has just looked it up.
    pub(super) async fn existing(&self, folder: &Arc<Folder>, name: &str) -> Result<Entry> {
        self.change_folder(folder, name);
        match self.namespace.known(folder, name) {
            Some(entry) => Ok(entry),
            None => self.namespace.lookup(folder, name).await,
        }
    }

    /// Joins the file's draft if it has one. A file that is `doomed` and still open gets one, with all its bytes.
    pub(super) async fn join(&self, file: &File, doomed: bool) -> Result<Joined> {
        let writer = self.writer()?;
        let needs_bytes = doomed && self.is_read_through_daemon(file).await;
        if !needs_bytes && writer.draft(file.ino()).is_none() {
            return Ok(Joined(None));
        }
        let draft = writer.join(file, true).await?;
        let joined = Joined(Some(draft.clone()));
        self.tell_draft_of_readers(file.ino());
        match if needs_bytes { draft.fill_all().await } else { Ok(()) } {
            Ok(()) | Err(Error::Stale) => Ok(joined),
            Err(error) => Err(error),
        }
    }

    /// A folder exists only through its keys. Before the last one is removed, a marker takes its place.
    pub(super) async fn keep_folder(&self, folder: &Arc<Folder>, leaving: &Entry) -> Result<()> {
        let is_stored = |entry: &Entry| !matches!(entry, Entry::File(file) if file.has_changes());
        if folder.parent.is_none()
            || self.namespace.any_entry(folder, |entry| entry.ino() != leaving.ino() && is_stored(entry))
        {
            return Ok(());
        }
        if self.namespace.first_keys(&folder.prefix, 2).await?.len() < 2 {
            self.writer()?.mark_folder(&folder.prefix).await?;
        }
        Ok(())
    }

    pub async fn unlink(self: &Arc<Self>, parent: Ino, name: String) -> Result<()> {
        let fs = self.clone();
        detached(async move {
            let _moves = fs.writer()?.moves.read().await;
            let folder = fs.folder(parent)?;
            let Entry::File(file) = fs.existing(&folder, &name).await? else { return Err(Error::IsFolder) };
            let joined = fs.join(&file, true).await?;
            let _turn = joined.turn().await;
            let entry = Entry::File(joined.0.as_ref().map_or(file.clone(), |draft| draft.entry()));
            if joined.stored(&file).is_some() {
                fs.keep_folder(&folder, &entry).await?;
                fs.reader.transfers.delete(&file.key(), None).await?;
            }
            joined.0.iter().for_each(|draft| draft.unlinked());
            fs.namespace.deleted(&folder, &entry);
            Ok(())
        })
        .await
    }

    pub async fn make_folder(self: &Arc<Self>, parent: Ino, name: String) -> Result<Entry> {
        let fs = self.clone();
        detached(async move {
            let _moves = fs.writer()?.moves.read().await;
            let folder = fs.folder_to_write(parent, &name)?;
            if fs.namespace.known(&folder, &name).is_some() {
                return Err(Error::Stale);
            }
            if !fs.writer()?.mark_folder(&format!("{}{name}/", folder.prefix)).await? {
                // Another machine was first. Looking again finds its folder.
                return Err(Error::Stale);
            }
            let entry = Entry::Folder(fs.namespace.record_folder(&folder, &name, None));
            fs.namespace.inodes.remember(&entry);
            Ok(entry)
        })
        .await
    }

    pub(super) async fn ensure_empty(&self, folder: &Arc<Folder>) -> Result<()> {
        let unpublished = |draft: &Arc<Draft>| {
            draft.entry().has_changes() && !draft.entry().is_gone() && draft.entry().key().starts_with(&*folder.prefix)
        };
        let empty = !self.writer()?.drafts().iter().any(unpublished)
            && self.namespace.first_keys(&folder.prefix, 2).await?.iter().all(|key| **key == *folder.prefix);
        if empty { Ok(()) } else { Err(Error::NotEmpty) }
    }

    pub async fn remove_folder(self: &Arc<Self>, parent: Ino, name: String) -> Result<()> {
        let fs = self.clone();
        detached(async move {
            let _moves = fs.writer()?.moves.read().await;
            let parent = fs.folder(parent)?;
            let entry = fs.existing(&parent, &name).await?;
            let Entry::Folder(folder) = &entry else { return Err(Error::NotFolder) };
            fs.ensure_empty(folder).await?;
            fs.keep_folder(&parent, &entry).await?;
            fs.reader.transfers.delete(&folder.prefix, None).await?;
            fs.namespace.deleted(&parent, &entry);
            Ok(())
        })
        .await
    }

    pub async fn make_link(self: &Arc<Self>, parent: Ino, name: String, to: String) -> Result<Entry> {
        let fs = self.clone();
        detached(async move {
            let _moves = fs.writer()?.moves.read().await;
            let folder = fs.folder_to_write(parent, &name)?;
            if to.len() > LONGEST_LINK {
                return Err(Error::NameTooLong);
            }
            fs.check_link(&folder, &to)?;
            let target = Target { key: format!("{}{name}", folder.prefix), replaces: None, write_id: new_id() };
            let stored = fs.reader.transfers.put(&target, &Payload::empty(), Some(&to)).await;
            let Stored { version, modified } = stored.map_err(|error| Error::from(error).conflict_as(Error::Exists))?;
            let meta = Meta { size: 0, modified, version, surcharged: false, link: Link::To(to) };
            let entry = Entry::File(fs.namespace.record(&folder, &name, &meta, None, Hold::None));
            fs.namespace.inodes.remember(&entry);
            Ok(entry)
        })
        .await
    }

    pub fn read_link(&self, ino: Ino) -> Result<String> {
        let file = self.file(ino)?;
        let Link::To(to) = file.meta().link else { return Err(Error::Invalid) };
        let refused =
            |_: &Error| tracing::warn!("the link {:?} leaves the mount; --allow-outside-links follows it", file.key());
        self.check_link(file.folder(), &to).inspect_err(refused)?;
        Ok(to)
    }

    fn check_link(&self, folder: &Arc<Folder>, to: &str) -> Result<()> {
        let (depth, path) =
            match self.settings.mountpoint.as_ref().and_then(|root| Path::new(to).strip_prefix(root).ok()) {
                Some(below_root) => (0, below_root),
                None => (folder.ancestors().count() - 1, Path::new(to)),
            };
        if stays_inside(depth, path) || self.settings.allow_outside_links { Ok(()) } else { Err(Error::LeavesMount) }
    }
}
