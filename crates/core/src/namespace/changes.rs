//! Enters this mount's own changes in the index. They keep their inodes, and no older reply can undo them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use feedfs_store::Meta;

use super::Namespace;
use super::absences::LONGEST_ABSENCE;
use super::entry::{Block, Entry, File, Folder, Ino, Number};
use super::index::Event;
use crate::{Error, Result, Time};

impl Namespace {
    /// The name was not found. Returns how long that may be remembered.
    pub(super) fn note_absence(&self, folder: &Folder, name: &str) -> Duration {
        let mut absences = self.absences.lock();
        absences.add(folder.ino, name);
        if folder.written.load(Relaxed) {
            return Duration::ZERO;
        }
        let usual = if self.is_close_to_open { Duration::ZERO } else { LONGEST_ABSENCE };
        LONGEST_ABSENCE.min(self.ttl.0).min(self.absence_ttl.unwrap_or(usual))
    }

    /// Where this mount writes, other machines of the job are likely to write too. From now on the folder is always
    /// listed afresh, and remembers no absences. `name` is the one being made, which the kernel sees to itself.
    pub fn note_writing(&self, folder: &Folder, name: &str) {
        if !folder.written.swap(true, Relaxed) {
            for absent in self.absences.lock().in_folder(folder.ino).filter(|absent| *absent != name) {
                self.index.tell(Event::Outdated(folder.ino, absent.into()));
            }
        }
    }

    /// What the index has under this name, however old.
    pub fn known(&self, folder: &Arc<Folder>, name: &str) -> Option<Entry> {
        self.index.get(folder, name)
    }

    /// What has a name that the kernel has just looked up. The index may have forgotten it since.
    pub async fn occupant(self: &Arc<Self>, folder: &Arc<Folder>, name: &str) -> Result<Option<Entry>> {
        let known = self.known(folder, name);
        if known.is_some() || self.absences.lock().take(folder.ino, name) {
            return Ok(known);
        }
        match self.lookup(folder, name).await {
            Err(Error::NotFound) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Puts a file under a name, in place of whatever was there. It takes over the inode of `was`.
    pub fn record(&self, folder: &Arc<Folder>, name: &str, meta: &Meta, was: Option<&File>, has_changes: bool) -> File {
        let file = Block::single(self.number(was.map(File::ino)), folder, name, meta, Time::now());
        file.set_changed(has_changes);
        self.install(folder, Entry::File(file.clone()));
        if let Some(was) = was {
            self.index.replaced(was.folder(), &Entry::File(was.clone()), Some(&file));
        }
        file
    }

    /// Makes a folder. With `was`, it takes over that one's inode, and starts out with no entries.
    pub fn record_folder(&self, parent: &Arc<Folder>, name: &str, was: Option<&Arc<Folder>>) -> Arc<Folder> {
        let folder = Folder::own(self.number(was.map(|was| was.ino)), parent, name);
        if let Some(was) = was
            && let Some(old_parent) = &was.parent
        {
            self.index.vacate(old_parent, was);
        }
        self.install(parent, Entry::Folder(folder.clone()));
        folder
    }

    /// A write has found the folder's marker in the bucket.
    pub fn expect_folder(&self, parent: &Arc<Folder>, name: &str) {
        self.absences.lock().take(parent.ino, name);
        self.index.add_folder(&self.index.hold(parent), name, Time::now());
    }

    fn number(&self, taken_over: Option<Ino>) -> Number {
        taken_over.map_or_else(|| Number::New(self.index.inodes.reserve()), Number::TakenOver)
    }

    /// A file that no lookup or listing leads to.
    pub fn unlisted(&self, folder: &Arc<Folder>, name: &str, meta: &Meta) -> File {
        self.index.new_file(folder, name, meta, Time::now())
    }

    /// The same, but the kernel may neither remember nor open it.
    pub fn stand_in(&self, folder: &Arc<Folder>, name: &str, meta: &Meta) -> File {
        let file = self.unlisted(folder, name, meta);
        Entry::File(file.clone()).set_gone();
        file
    }

    /// A later version of a file, for those who have its inode open. New opens get an inode of their own.
    pub fn sequel(&self, file: &File, meta: &Meta) -> File {
        let sequel = Block::single(Number::TakenOver(file.ino()), file.folder(), file.name(), meta, Time::now());
        Entry::File(sequel.clone()).set_gone();
        sequel
    }

    fn install(&self, parent: &Arc<Folder>, entry: Entry) {
        self.note_own_change(parent, entry.name(), false);
        self.index.inodes.moved(&entry);
        self.absences.lock().take(parent.ino, entry.name());
        parent.ancestors().for_each(|folder| folder.checked.advance(Time::now()));
        self.index.install(parent, entry);
    }

    pub fn deleted(&self, parent: &Arc<Folder>, name: &str) {
        self.note_own_change(parent, name, true);
        self.index.deleted(parent, name);
    }

    /// Whether this mount has deleted or renamed the file, or its folder is gone.
    pub fn was_deleted(&self, file: &File) -> bool {
        file.folder().is_gone() || self.index.was_deleted_since(file)
    }

    /// The inode no longer stands for what the bucket holds under its name.
    pub fn disown(&self, file: &File) {
        self.index.withdraw(file);
        self.outdated(file.folder(), file.name());
    }

    /// The bucket may have the name although the index lacks it.
    pub fn doubt(&self, folder: &Arc<Folder>, name: &str) {
        self.index.doubt(folder, name);
        self.outdated(folder, name);
    }

    /// What the kernel remembers of this name is wrong.
    pub fn outdated(&self, folder: &Folder, name: &str) {
        self.index.tell(Event::Outdated(folder.ino, name.into()));
    }

    /// The inode has come to hold other bytes than the kernel knows.
    pub fn rewritten(&self, file: &File) {
        self.index.tell(Event::Rewritten(file.ino()));
    }

    /// For a file that the inode table has just marked as open. Returns whether its name still leads to it.
    pub fn confirm(&self, file: &File) -> bool {
        if file.is_forgotten() && !file.is_gone() && !self.index.readopt(file) {
            Entry::File(file.clone()).set_gone();
        }
        !file.is_gone()
    }

    /// Whether the index knows an entry of the folder that passes the test.
    pub fn any_entry(&self, folder: &Arc<Folder>, test: impl Fn(&Entry) -> bool) -> bool {
        self.index.any(folder, test)
    }

    pub fn known_entries(&self, folder: &Arc<Folder>) -> super::Snapshot {
        self.index.snapshot(folder).0
    }
}
