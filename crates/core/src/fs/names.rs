//! Operations that make and remove names. Each returns once the bucket has the change, or in bulk mode once the journal has.

use std::path::Path;
use std::sync::Arc;

use feedfs_store::{Feature, LONGEST_KEY, Link, Meta, Payload, Stored, Target, new_id};
use tokio::sync::oneshot;

use super::attributes::{Maker, Node};
use super::lookup::LONGEST_NEW_NAME;
use super::{Fs, Notice};
use crate::namespace::{Entry, Folder, Ino};
use crate::policy::links::stays_inside;
use crate::threads::detached;
use crate::write::Errand;
use crate::{Error, Result, Time};

/// S3 allows 2 KB of metadata, and a target may have to be encoded.
const LONGEST_LINK: usize = 1024;

#[derive(PartialEq)]
pub(super) enum Emptiness {
    Bare,
    HasHiddenObjects,
}

/// Holds lookups of some names back. One could otherwise find an object that is about to be deleted.
struct Orphaned<'a> {
    fs: &'a Fs,
    names: &'a [(Ino, String)],
}

impl<'a> Orphaned<'a> {
    fn new(fs: &'a Fs, names: &'a [(Ino, String)]) -> Self {
        fs.orphaned.send_modify(|all| all.extend_from_slice(names));
        Self { fs, names }
    }
}

impl Drop for Orphaned<'_> {
    fn drop(&mut self) {
        self.fs.orphaned.send_modify(|all| {
            for name in self.names {
                let at = all.iter().position(|other| other == name).expect("it was added");
                all.swap_remove(at);
            }
        });
    }
}

impl Fs {
    pub(super) async fn wait_for_orphaned_change(&self, folder: Ino, name: &str) {
        let is_settled = |all: &Vec<(Ino, String)>| !all.iter().any(|other| other.0 == folder && other.1 == name);
        if !is_settled(&self.orphaned.borrow()) {
            drop(self.orphaned.subscribe().wait_for(is_settled).await);
        }
    }

    pub(super) fn ensure_may_delete(&self) -> Result<()> {
        if self.settings.may_delete { Ok(()) } else { Err(Error::Forbidden("--no-delete")) }
    }

    /// For a claim. A folder that is not known fails the call afterwards.
    pub(super) fn key_in(&self, folder: Ino, name: &str) -> String {
        self.folder(folder).map_or(name.into(), |folder| format!("{}{name}", folder.prefix))
    }

    fn change_folder(&self, folder: &Folder, name: &str) {
        self.namespace.note_writing(folder, name);
        self.inodes.override_attributes(folder.ino, |set| set.modified = set.changed);
    }

    /// The folder, if this name can be made in it.
    pub(super) fn folder_to_write(&self, parent: Ino, name: &str) -> Result<Arc<Folder>> {
        let folder = self.folder(parent)?;
        if name.len() > LONGEST_NEW_NAME || folder.prefix.len() + name.len() >= LONGEST_KEY {
            return Err(Error::NameTooLong);
        }
        if name.contains('\\') && self.reader.transfers.store.capabilities().has(Feature::FoldsBackslashes) {
            return Err(Error::Invalid);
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

    /// Runs a change of these names to its end. If its caller is killed meanwhile, the kernel takes it to have failed,
    /// and so is told to forget them.
    pub(super) async fn change_names(
        self: &Arc<Self>,
        names: Vec<(Ino, String)>,
        change: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Result<()> {
        let (mut reply, outcome) = oneshot::channel();
        let (confirm, heard) = oneshot::channel();
        let fs = self.clone();
        tokio::spawn(async move {
            let mut change = Box::pin(change);
            let outcome = tokio::select! {
                biased;
                outcome = &mut change => outcome,
                () = reply.closed() => {
                    let _orphaned = Orphaned::new(&fs, &names);
                    change.await
                }
            };
            let _ = reply.send(outcome);
            if heard.await.is_err() {
                for (folder, name) in names {
                    fs.notify(Notice::Names(folder, Box::new(std::iter::once(name))));
                }
            }
        });
        let outcome = outcome.await.map_err(|_| Error::Local("the change crashed".into()))?;
        let _ = confirm.send(());
        outcome
    }

    fn outlasts(&self, folder: &Arc<Folder>, leaving: &Entry) -> bool {
        let is_stored = |entry: &Entry| !matches!(entry, Entry::File(file) if file.has_changes());
        folder.parent.is_none()
            || self.namespace.any_entry(folder, |entry| entry.ino() != leaving.ino() && is_stored(entry))
    }

    /// A folder exists only through its keys. Before the last one is removed, a marker takes its place.
    pub(super) async fn keep_folder(&self, folder: &Arc<Folder>, leaving: &Entry) -> Result<()> {
        if !self.outlasts(folder, leaving) && self.namespace.first_keys(&folder.prefix, 2).await?.keys.len() < 2 {
            self.writer()?.mark_folder(&folder.prefix).await?;
        }
        Ok(())
    }

    /// Returns false if the caller has to remove the entry itself.
    async fn defer_removal(&self, folder: &Arc<Folder>, leaving: &Entry, removal: Errand) -> Result<bool> {
        let writer = self.writer()?;
        if !writer.defer(removal) {
            return Ok(false);
        }
        if !self.outlasts(folder, leaving) && !writer.defer(Errand::KeepFolder { key: folder.prefix.to_string() }) {
            // The removal stands whatever becomes of this.
            drop(writer.mark_folder(&folder.prefix).await);
        }
        Ok(true)
    }

    pub async fn unlink(self: &Arc<Self>, parent: Ino, name: String) -> Result<()> {
        let fs = self.clone();
        self.change_names(vec![(parent, name.clone())], async move {
            let _moves = fs.writer()?.begin_change(|| fs.key_in(parent, &name)).await?;
            let folder = fs.folder(parent)?;
            fs.ensure_may_delete()?;
            let outcome = fs.delete_file(&folder, &name).await;
            if !matches!(outcome, Ok(()) | Err(Error::NotFound)) {
                return outcome;
            }
            let was_kept = fs.discard_kept_for(&format!("{}{name}", folder.prefix)).await?;
            if was_kept { Ok(()) } else { outcome }
        })
        .await
    }

    async fn delete_file(&self, folder: &Arc<Folder>, name: &str) -> Result<()> {
        loop {
            let Entry::File(file) = self.existing(folder, name).await? else { return Err(Error::IsFolder) };
            let pin = self.pin(&file).await?;
            let _turn = pin.draft.turn.lock().await;
            let doom = self.doom(&pin.draft).await?;
            if !pin.is_in_place() {
                continue;
            }
            if let Some(stored) = pin.draft.stored() {
                let Meta { version, modified, .. } = stored.meta();
                let removal = Errand::Delete { key: stored.key(), version: version.0, modified };
                let entry = Entry::File(stored.clone());
                if !self.defer_removal(folder, &entry, removal).await? {
                    self.keep_folder(folder, &entry).await?;
                    self.reader.transfers.delete(&stored.key(), None).await?;
                }
            }
            doom.fulfil();
            self.namespace.deleted(folder, name);
            return Ok(());
        }
    }

    pub async fn make_folder(self: &Arc<Self>, parent: Ino, name: String, maker: Maker) -> Result<Node> {
        let fs = self.clone();
        let made = detached(async move {
            let _moves = fs.writer()?.begin_change(|| fs.key_in(parent, &name)).await?;
            let folder = fs.folder_to_write(parent, &name)?;
            if fs.namespace.known(&folder, &name).is_some() {
                return Err(Error::Stale);
            }
            let began = Time::now();
            let key = format!("{}{name}/", folder.prefix);
            if !fs.writer()?.defer(Errand::MakeFolder { key: key.clone() }) && !fs.writer()?.mark_folder(&key).await? {
                // Another machine was first. Looking again finds its folder, also where listings lag behind.
                fs.namespace.expect_folder(&folder, &name);
                return Err(Error::Stale);
            }
            let made = fs.namespace.record_folder(&folder, &name, None);
            fs.namespace.note_empty(&made, began);
            Ok(made)
        });
        // Only here, since a caller that has stopped waiting will not count it.
        Ok(self.new_node(&Entry::Folder(made.await?), maker))
    }

    pub(super) fn has_unpublished_files(&self, folder: &Folder) -> bool {
        let mut files = self.inodes.drafts().into_iter().map(|draft| draft.entry());
        files.any(|file| file.has_changes() && !file.is_gone() && file.key().starts_with(&*folder.prefix))
    }

    pub(super) async fn ensure_empty(&self, folder: &Arc<Folder>) -> Result<Emptiness> {
        if self.has_unpublished_files(folder) {
            return Err(Error::NotEmpty);
        }
        let first = self.namespace.first_keys(&folder.prefix, 2).await?;
        if first.keys.iter().any(|key| **key != *folder.prefix) {
            return Err(Error::NotEmpty);
        }
        Ok(if first.has_hidden { Emptiness::HasHiddenObjects } else { Emptiness::Bare })
    }

    pub async fn remove_folder(self: &Arc<Self>, parent: Ino, name: String) -> Result<()> {
        let fs = self.clone();
        self.change_names(vec![(parent, name.clone())], async move {
            let _moves = fs.writer()?.begin_change(|| fs.key_in(parent, &name)).await?;
            fs.ensure_may_delete()?;
            let parent = fs.folder(parent)?;
            let entry = fs.existing(&parent, &name).await?;
            let Entry::Folder(folder) = &entry else { return Err(Error::NotFolder) };
            let removal = Errand::RemoveFolder { key: folder.prefix.to_string() };
            let seems_empty = fs.namespace.was_just_empty(folder) && !fs.has_unpublished_files(folder);
            if !seems_empty || !fs.defer_removal(&parent, &entry, removal).await? {
                if fs.ensure_empty(folder).await? == Emptiness::HasHiddenObjects {
                    fs.writer()?.leases.clear(&folder.prefix).await?;
                }
                fs.keep_folder(&parent, &entry).await?;
                fs.reader.transfers.delete(&folder.prefix, None).await?;
            }
            fs.namespace.deleted(&parent, &name);
            fs.discard_kept_below(&folder.prefix).await
        })
        .await
    }

    pub async fn make_link(self: &Arc<Self>, parent: Ino, name: String, to: String) -> Result<Node> {
        let fs = self.clone();
        let made = detached(async move {
            let _moves = fs.writer()?.begin_change(|| fs.key_in(parent, &name)).await?;
            let folder = fs.folder_to_write(parent, &name)?;
            if to.len() > LONGEST_LINK {
                return Err(Error::NameTooLong);
            }
            fs.check_link(&folder, &to)?;
            let target = Target::new(format!("{}{name}", folder.prefix), None, new_id());
            let stored = fs.reader.transfers.put(&target, &Payload::empty(), Some(&to)).await;
            let Stored { version, modified } = stored.map_err(|error| Error::from(error).conflict_as(Error::Exists))?;
            let meta = Meta { size: 0, modified, version, surcharged: false, link: Link::To(to) };
            Ok(fs.namespace.record(&folder, &name, &meta, None, false))
        });
        Ok(self.node(&Entry::File(made.await?)))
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
