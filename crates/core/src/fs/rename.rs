//! Renames, as the index and the kernel see them.
//!
//! The inodes move over once the bucket has the copies, so that open files never lack an object. If the originals then
//! cannot be deleted, the inodes move back: the kernel keeps the old names after an error, and the two must agree.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use feedfs_store::{LONGEST_KEY, Meta, Stored, Version};
use futures::future::join_all;

use super::Fs;
use super::drafts::Pin;
use crate::namespace::{Entry, File, Folder, Ino};
use crate::policy::rename::Move;
use crate::write::{Draft, Manner, Renaming};
use crate::{Error, Result};

/// How many new versions of its target one rename outlasts.
const MOST_RIVALS: u32 = 16;

/// A folder and a name in it.
pub type Place = (Ino, String);

/// By key: the version that has a counterpart under the other name, and that counterpart.
type Counterparts = HashMap<String, (Version, Stored)>;

fn counterpart(counterparts: &Counterparts, file: &File) -> Option<Meta> {
    let meta = file.meta();
    let (_, other) = counterparts.get(&file.key()).filter(|(version, _)| *version == meta.version)?;
    Some(Meta { version: other.version.clone(), modified: other.modified, ..meta })
}

/// For moving over, and for moving back.
fn counterparts(renaming: &Renaming) -> (Counterparts, Counterparts) {
    let (mut forth, mut back) = (Counterparts::new(), Counterparts::new());
    for (plan, copy) in renaming.progress().copies() {
        forth.insert(plan.from.clone(), (plan.version.clone(), copy.clone()));
        let original = Stored { version: plan.version.clone(), modified: copy.modified };
        back.insert(plan.to.clone(), (copy.version.clone(), original));
    }
    (forth, back)
}

impl Fs {
    pub async fn rename(self: &Arc<Self>, from: Place, to: Place, may_replace: bool) -> Result<()> {
        let fs = self.clone();
        // This future is dropped when its caller is killed, while the change goes on.
        let alive = Arc::new(());
        let caller = Arc::downgrade(&alive);
        self.change_names(vec![from.clone(), to.clone()], async move {
            let writer = fs.writer()?;
            fs.ensure_may_delete()?;
            let may_replace = may_replace && fs.settings.may_overwrite;
            let source = fs.existing(&fs.folder(from.0)?, &from.1).await?;
            let is_folder = matches!(source, Entry::Folder(_));
            writer.send_before_rename(source.ino(), &fs.key_in(to.0, &to.1), &fs.key_in(from.0, &from.1)).await?;
            let keys = || vec![fs.key_in(from.0, &from.1), fs.key_in(to.0, &to.1)];
            let _moves = writer.begin_move(if is_folder { Manner::Alone } else { Manner::Shared }, keys).await?;
            let parent = fs.folder_to_write(to.0, &to.1)?;
            let name = &to.1;
            let old_parent = fs.folder(from.0)?;
            // One name can have two numbers for a moment: in a full index, or after a rename whose caller was killed.
            let is_same_name = old_parent.prefix == parent.prefix && from.1 == to.1;
            // Either may take a request, during which a full index can give the other name to an inode that is opened.
            let occupant = fs.namespace.occupant(&parent, name).await?;
            let source = fs.existing(&old_parent, &from.1).await?;
            match (source, fs.namespace.known(&parent, name).or(occupant)) {
                (_, Some(_)) if !may_replace => Err(Error::Exists),
                _ if is_same_name => Ok(()),
                (source, Some(old)) if source.ino() == old.ino() => Ok(()),
                (Entry::File(_), Some(Entry::Folder(_))) => Err(Error::IsFolder),
                (Entry::Folder(_), Some(Entry::File(_))) => Err(Error::NotFolder),
                (Entry::File(file), Some(Entry::File(old))) => {
                    fs.rename_over(&file, &parent, name, Some(old), &caller).await
                }
                (Entry::File(file), None) if may_replace => fs.rename_over(&file, &parent, name, None, &caller).await,
                (Entry::File(file), None) => fs.rename_file(&file, &parent, name, None).await,
                (Entry::Folder(_), _) if !is_folder => Err(Error::Stale),
                (Entry::Folder(folder), old) => fs.rename_folder(&folder, &parent, name, old).await,
            }
        })
        .await
    }

    /// The program has asked to replace whatever is there, so a target that another machine has just replaced is no
    /// reason to fail. The kernel would try again only once.
    async fn rename_over(
        &self,
        file: &File,
        folder: &Arc<Folder>,
        name: &str,
        mut old: Option<File>,
        caller: &Weak<()>,
    ) -> Result<()> {
        for _ in 0..MOST_RIVALS {
            // What is there now may have been saved after the caller's death, by the job that took its place.
            if caller.strong_count() == 0 {
                break;
            }
            match self.rename_file(file, folder, name, old.as_ref()).await {
                Err(Error::Stale) if !file.is_gone() => {}
                outcome => return outcome,
            }
            old = match self.namespace.occupant(folder, name).await? {
                Some(Entry::File(rival)) if old.as_ref().is_none_or(|old| old.ino() != rival.ino()) => Some(rival),
                _ => break,
            };
            if old.as_ref().is_some_and(|rival| rival.ino() == file.ino()) {
                break;
            }
        }
        Err(Error::Stale)
    }

    async fn rename_file(&self, file: &File, folder: &Arc<Folder>, name: &str, old: Option<&File>) -> Result<()> {
        let mut pins = vec![self.pin(file).await?];
        if let Some(old) = old {
            pins.push(self.pin(old).await?);
        }
        let (source, target) = (&*pins[0].draft, pins.get(1).map(|target| &*target.draft));
        let mut drafts: Vec<_> = pins.iter().map(|pin| &pin.draft).collect();
        drafts.sort_by_key(|draft| draft.entry().ino());
        let mut turns = Vec::new();
        for draft in &drafts {
            turns.push(draft.turn.lock().await);
        }
        source.settle_doubt().await?;
        let doom = if let Some(target) = target { Some(self.doom(target).await?) } else { None };
        if !pins.iter().all(Pin::is_in_place) {
            // The kernel looks both up again, and tries once more.
            return Err(Error::Stale);
        }
        self.inodes.override_attributes(file.ino(), |_| {});
        let replaced = target.and_then(Draft::stored);
        let Some(original) = source.stored() else {
            // It has never been published. When it is, it will replace what is there.
            doom.into_iter().for_each(|doom| doom.fulfil());
            source.rename(folder, name, replaced.map(|old| old.meta()).as_ref());
            return Ok(());
        };

        let mut renaming = self.copy_file(&original, folder, name, replaced.as_ref()).await?;
        let (forth, _) = counterparts(&renaming);
        doom.into_iter().for_each(|doom| doom.fulfil());
        self.move_file(&original, folder, name, counterpart(&forth, &original));
        let outcome = renaming.delete_originals().await;
        match &outcome {
            Ok(()) => self.namespace.deleted(original.folder(), original.name()),
            Err(_) => self.move_file(&source.entry(), original.folder(), original.name(), Some(original.meta())),
        }
        // The inode is not where the kernel will take it to be.
        if outcome.is_err() || !source.has_name() {
            if let Some(Entry::File(copy)) = self.namespace.known(folder, name) {
                self.namespace.disown(&copy);
            }
            self.namespace.doubt(folder, name);
        }
        outcome
    }

    async fn copy_file(
        &self,
        file: &File,
        folder: &Arc<Folder>,
        name: &str,
        old: Option<&File>,
    ) -> Result<Renaming<'_>> {
        if folder.ino != file.folder().ino {
            self.keep_folder(file.folder(), &Entry::File(file.clone())).await?;
        }
        let plan = Move {
            from: file.key(),
            to: format!("{}{name}", folder.prefix),
            version: file.meta().version,
            size: file.size(),
            replaces: old.map(|old| old.meta().version),
        };
        let mut renaming = Renaming::of_file(self.writer()?, plan);
        match renaming.copy().await.map_err(|error| error.conflict_as(Error::Stale)) {
            Err(Error::Stale) => {
                // One of the two has changed in the bucket. The kernel looks both up again, and tries once more.
                join_all(std::iter::once(file).chain(old).map(|file| self.namespace.refresh(file))).await;
                Err(Error::Stale)
            }
            outcome => outcome.map(|()| renaming),
        }
    }

    /// Gives the inode, its cached bytes and its draft another name. `stored` is its object's counterpart there.
    fn move_file(&self, file: &File, folder: &Arc<Folder>, name: &str, stored: Option<Meta>) {
        if let Some(meta) = &stored
            && let Some(blob) = self.reader.verified_blob(file)
        {
            let cache = &self.reader.cache;
            blob.move_to(cache, cache.id(&format!("{}{name}", folder.prefix), meta));
        }
        match (self.inodes.draft(file.ino()), stored) {
            (Some(draft), Some(meta)) => draft.rename(folder, name, Some(&meta)),
            (None, Some(meta)) => drop(self.namespace.record(folder, name, &meta, Some(file), false)),
            // If it had an object, that has changed, and its close will say so.
            (Some(draft), None) if file.has_changes() => {
                draft.rename(folder, name, draft.stored().map(|own| own.meta()).as_ref());
            }
            (_, None) => self.namespace.disown(file),
        }
    }

    async fn rename_folder(
        &self,
        folder: &Arc<Folder>,
        parent: &Arc<Folder>,
        name: &str,
        old: Option<Entry>,
    ) -> Result<()> {
        let to = format!("{}{name}/", parent.prefix);
        let old_parent = folder.parent.as_ref().ok_or(Error::Invalid)?;
        if to.starts_with(&*folder.prefix) || to.len() > LONGEST_KEY {
            return Err(Error::Invalid);
        }
        if let Some(Entry::Folder(old)) = &old {
            self.ensure_empty(old).await?;
        }
        let mut pins = Vec::new();
        for draft in self.inodes.drafts() {
            if draft.has_name() && draft.entry().key().starts_with(&*folder.prefix) {
                pins.push(self.pin(&draft.entry()).await?);
            }
        }
        let _turns = join_all(pins.iter().map(|pin| pin.draft.turn.lock())).await;
        for pin in &pins {
            pin.draft.settle_doubt().await?;
        }
        if old_parent.ino != parent.ino {
            self.keep_folder(old_parent, &Entry::Folder(folder.clone())).await?;
        }
        let Some(mut renaming) = Renaming::of_folder(self.writer()?, &folder.prefix, &to, old.is_some()).await? else {
            if !self.has_unpublished_files(folder) {
                self.namespace.deleted(old_parent, folder.name());
                return Err(Error::Stale);
            }
            self.move_tree(folder, parent, name, &Counterparts::new());
            return Ok(());
        };
        if let Err(error) = renaming.copy().await {
            if old.is_none() {
                // A listing may have seen the copies that have been taken back.
                self.namespace.deleted(parent, name);
            }
            // After `Stale` the kernel would try again, and move whatever another rename has left so far.
            return Err(if matches!(error, Error::Stale) {
                Error::NotFound
            } else {
                error.conflict_as(Error::NotEmpty)
            });
        }
        let (forth, mut back) = counterparts(&renaming);
        let moved = self.move_tree(folder, parent, name, &forth);
        match renaming.delete_originals().await {
            // With a conflict, someone has changed a copy already. The folder has moved, and that one's original stays.
            Ok(()) | Err(Error::Store(feedfs_store::Error::Conflict)) => {
                self.namespace.deleted(old_parent, folder.name());
                Ok(())
            }
            Err(error) => {
                renaming.progress().deleted().for_each(|plan| drop(back.remove(&plan.to)));
                self.move_tree(&moved, old_parent, folder.name(), &back);
                self.namespace.outdated(parent, name);
                Err(error)
            }
        }
    }

    fn move_tree(
        &self,
        folder: &Arc<Folder>,
        parent: &Arc<Folder>,
        name: &str,
        counterparts: &Counterparts,
    ) -> Arc<Folder> {
        let entries = self.namespace.known_entries(folder);
        let moved = self.namespace.record_folder(parent, name, Some(folder));
        for entry in entries.iter() {
            match entry {
                Entry::Folder(inner) => drop(self.move_tree(inner, &moved, inner.name(), counterparts)),
                Entry::File(file) => self.move_file(file, &moved, file.name(), counterpart(counterparts, file)),
            }
        }
        moved
    }
}
