//! The name index: what the bucket has said about each folder, within a memory limit. It sends no requests.
//!
//! Replies arrive in any order, so every fact carries the time that its request was sent, and an older one never undoes
//! a newer one.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use feedfs_store::Meta;
use parking_lot::{Mutex, RwLock};

use super::contents::{Contents, Snapshot};
use super::entry::{BLOCK_FILES, Block, Entry, File, Folder, Ino, Number};
use super::inodes::Inodes;
use crate::Time;

/// Past this many, hidden keys are no longer told apart.
const MOST_HIDDEN: usize = 100_000;

pub enum Event {
    /// The bucket no longer holds this version.
    Gone(File),
    /// The index has dropped these to save memory. What the kernel holds of them keeps that memory in use.
    Forgotten(Ino, Snapshot),
    /// What the kernel remembers of this name in this folder is wrong.
    Outdated(Ino, String),
    /// What it remembers of this file's size and bytes is wrong.
    Rewritten(Ino),
}

pub type Listener = Box<dyn Fn(Event) + Send + Sync>;

/// A folder and its contents. Holding one keeps the index from replacing those contents unnoticed.
#[derive(Clone)]
pub struct Held {
    pub folder: Arc<Folder>,
    contents: Arc<Mutex<Contents>>,
}

pub struct Index {
    /// Apart from the folders, because files point to their folder and would otherwise keep each other alive.
    contents: RwLock<HashMap<Ino, Arc<Mutex<Contents>>>>,
    weight: AtomicI64,
    pub limit: u64,
    trimming: Mutex<()>,
    hidden: Mutex<HashSet<Box<str>>>,
    pub inodes: Arc<dyn Inodes>,
    listener: Listener,
}

impl Index {
    pub fn new(limit: u64, inodes: Arc<dyn Inodes>, listener: Listener) -> Self {
        Self {
            contents: RwLock::default(),
            weight: AtomicI64::new(0),
            limit,
            trimming: Mutex::default(),
            hidden: Mutex::default(),
            inodes,
            listener,
        }
    }

    /// A file with a number of its own, which is not in the index yet.
    pub fn new_file(&self, folder: &Arc<Folder>, name: &str, meta: &Meta, checked: Time) -> File {
        Block::single(Number::New(self.inodes.reserve()), folder, name, meta, checked)
    }

    pub fn weight(&self) -> u64 {
        self.weight.load(Relaxed).max(0) as u64
    }

    pub fn hidden_keys(&self) -> usize {
        self.hidden.lock().len()
    }

    pub fn hide(&self, key: &str, reason: &str) {
        let mut hidden = self.hidden.lock();
        if hidden.len() < MOST_HIDDEN && hidden.insert(key.into()) {
            tracing::warn!("hidden: the key {key:?} {reason}");
        }
    }

    pub fn hold(&self, folder: &Arc<Folder>) -> Held {
        if folder.gone.load(Relaxed) {
            // Its inode may belong to a renamed folder by now, whose contents a late reply must not reach.
            return Held { folder: folder.clone(), contents: Arc::default() };
        }
        let known = self.contents.read().get(&folder.ino).cloned();
        let contents = known.unwrap_or_else(|| self.contents.write().entry(folder.ino).or_default().clone());
        Held { folder: folder.clone(), contents }
    }

    fn change<T>(&self, contents: &Mutex<Contents>, change: impl FnOnce(&mut Contents) -> T) -> T {
        let mut contents = contents.lock();
        let before = contents.weight;
        let outcome = change(&mut contents);
        if contents.weight != before {
            self.weight.fetch_add(contents.weight as i64 - before as i64, Relaxed);
        }
        outcome
    }

    fn visit<T>(&self, held: &Held, change: impl FnOnce(&mut Contents) -> T) -> T {
        self.change(&held.contents, |contents| {
            contents.used = Time::now();
            change(contents)
        })
    }

    pub fn get(&self, folder: &Arc<Folder>, name: &str) -> Option<Entry> {
        self.visit(&self.hold(folder), |contents| contents.get(name).cloned())
    }

    /// Whether this mount has deleted or renamed it.
    pub fn was_deleted(&self, parent: &Arc<Folder>, entry: &Entry) -> bool {
        self.visit(&self.hold(parent), |contents| contents.was_deleted_since(entry.name(), Time::NEVER))
    }

    /// The same, but only since this version was seen.
    pub fn was_deleted_since(&self, file: &File) -> bool {
        self.visit(&self.hold(file.folder()), |contents| contents.was_deleted_since(file.name(), file.checked()))
    }

    pub fn listed(&self, folder: &Folder) -> Option<Time> {
        let contents = self.contents.read().get(&folder.ino).cloned();
        contents?.lock().listed
    }

    /// What is known of a folder, and when the listing that makes it complete began.
    pub fn snapshot(&self, folder: &Arc<Folder>) -> (Snapshot, Option<Time>) {
        self.visit(&self.hold(folder), |contents| (contents.snapshot(), contents.listed))
    }

    /// The bucket has keys below `name`. A folder hides an object of the same name.
    pub fn add_folder(&self, parent: &Held, name: &str, asked: Time) -> Option<Arc<Folder>> {
        self.visit(parent, |contents| {
            match contents.get(name).cloned() {
                Some(Entry::Folder(folder)) => {
                    folder.checked.advance(asked);
                    return Some(folder);
                }
                Some(old) if old.has_changes() => return None,
                _ if contents.was_deleted_since(name, asked) => return None,
                Some(Entry::File(file)) => {
                    self.drop_entry(contents, &Entry::File(file.clone()));
                    contents.shadowed.push(self.new_file(&parent.folder, name, &file.meta(), file.checked()));
                }
                None => {}
            }
            let prefix = format!("{}{name}/", parent.folder.prefix);
            let folder = Arc::new(Folder::new(self.inodes.reserve(), &prefix, Some(parent.folder.clone()), asked));
            contents.insert(Entry::Folder(folder.clone()));
            Some(folder)
        })
    }

    /// The bucket has these objects. Those that are not hidden are added to `shown`, in no particular order.
    pub fn add_files(&self, held: &Held, files: &[(&str, &Meta)], asked: Time, shown: &mut Vec<Entry>) {
        self.visit(held, |contents| {
            let mut new = Vec::new();
            for &(name, meta) in files {
                match contents.get(name).cloned() {
                    None if contents.was_deleted_since(name, asked) => {}
                    Some(old) if old.has_changes() => shown.push(old),
                    Some(Entry::Folder(folder)) if meta.size == 0 && folder.has_plain_marker.load(Relaxed) => {
                        folder.checked.advance(asked);
                    }
                    Some(Entry::Folder(_)) => {
                        contents.shadowed.retain(|file| file.name() != name);
                        contents.shadowed.push(self.new_file(&held.folder, name, meta, asked));
                    }
                    Some(old)
                        if (old.checked().get() > asked && !matches!(&old, Entry::File(f) if f.is_unexamined()))
                            || matches!(&old, Entry::File(f) if f.is_version(meta)) =>
                    {
                        old.checked().advance(asked);
                        shown.push(old);
                    }
                    old => {
                        old.inspect(|old| self.drop_entry(contents, old));
                        new.push((name, meta));
                    }
                }
            }
            let pack = |new| Block::pack(self.inodes.reserve(), &held.folder, new, asked);
            for entry in new.chunks(BLOCK_FILES).flat_map(pack).map(Entry::File) {
                contents.insert(entry.clone());
                shown.push(entry);
            }
            contents.tidy();
        });
    }

    /// A request that was sent at `asked` found that the entry is not there.
    pub fn remove(&self, parent: &Arc<Folder>, entry: &Entry, asked: Time) {
        if entry.checked().get() <= asked && !self.shelters_changes(entry) {
            self.visit(&self.hold(parent), |contents| self.drop_entry(contents, entry));
        }
    }

    pub fn tell(&self, event: Event) {
        (self.listener)(event);
    }

    pub fn any(&self, folder: &Arc<Folder>, test: impl Fn(&Entry) -> bool) -> bool {
        self.visit(&self.hold(folder), |contents| contents.any(test))
    }

    /// This mount has put the entry in place of whatever had its name.
    pub fn install(&self, parent: &Arc<Folder>, entry: Entry) {
        self.visit(&self.hold(parent), |contents| {
            match (contents.get(entry.name()).cloned(), &entry) {
                // The cached bytes of the same version stay.
                (Some(Entry::File(old)), Entry::File(new)) if old.is_version(&new.meta()) => {
                    contents.has_gone_entries |= Entry::File(old).set_gone();
                }
                (old, _) => old.iter().for_each(|old| self.drop_entry(contents, old)),
            }
            contents.insert(entry);
            contents.tidy();
        });
    }

    /// This mount has deleted the entry, or made `successor` of it.
    pub fn replaced(&self, parent: &Arc<Folder>, entry: &Entry, successor: Option<&File>) {
        self.visit(&self.hold(parent), |contents| {
            self.drop_entry(contents, entry);
            if successor.is_none_or(|file| file.folder().ino != parent.ino || file.name() != entry.name()) {
                self.clear_name(contents, entry.name());
            }
        });
    }

    /// This mount has deleted what the bucket had under the name.
    pub fn deleted(&self, parent: &Arc<Folder>, name: &str) {
        self.visit(&self.hold(parent), |contents| self.clear_name(contents, name));
    }

    /// A listing may have put another entry there while the request was under way.
    fn clear_name(&self, contents: &mut Contents, name: &str) {
        if let Some(entry) = contents.get(name).cloned() {
            self.drop_entry(contents, &entry);
        }
        contents.note_deleted(name);
    }

    /// The inode no longer stands for its name. Its version may still be in the bucket, so its cached bytes stay.
    pub fn withdraw(&self, file: &File) {
        self.visit(&self.hold(file.folder()), |contents| {
            contents.has_gone_entries |= Entry::File(file.clone()).set_gone();
            contents.note_incomplete();
        });
    }

    pub fn doubt(&self, folder: &Arc<Folder>, name: &str) {
        self.visit(&self.hold(folder), |contents| {
            contents.forget_deletion(name);
            contents.note_incomplete();
        });
    }

    /// Takes back a forgotten file that has been opened, so that its name keeps leading to its inode. Returns false if
    /// the name has moved on.
    pub fn readopt(&self, file: &File) -> bool {
        self.visit(&self.hold(file.folder()), |contents| {
            if !file.is_forgotten() {
                return true;
            }
            if file.folder().is_gone() || contents.was_deleted_since(file.name(), file.checked()) {
                return false;
            }
            match contents.get(file.name()).cloned() {
                None => {}
                Some(Entry::File(twin)) if twin.is_version(&file.meta()) && !self.inodes.is_open(twin.ino()) => {
                    contents.has_gone_entries |= Entry::File(twin).set_gone();
                }
                Some(_) => return false,
            }
            file.set_forgotten(false);
            contents.insert(Entry::File(file.clone()));
            true
        })
    }

    /// The folder has been renamed. Its entries are left to the caller, who is moving them too.
    pub fn vacate(&self, parent: &Arc<Folder>, folder: &Arc<Folder>) {
        self.visit(&self.hold(parent), |contents| {
            contents.has_gone_entries |= Entry::Folder(folder.clone()).set_gone();
            contents.note_deleted(folder.name());
        });
        let old = self.contents.write().remove(&folder.ino);
        old.inspect(|old| self.change(old, |contents| contents.forget(|_| false)));
    }

    fn drop_entry(&self, contents: &mut Contents, entry: &Entry) {
        contents.has_gone_entries = true;
        match entry {
            _ if !entry.set_gone() => {}
            Entry::File(file) => self.tell(Event::Gone(file.clone())),
            Entry::Folder(folder) => {
                let inner = self.contents.write().remove(&folder.ino).unwrap_or_default();
                self.change(&inner, |inner| {
                    inner.snapshot().iter().for_each(|entry| self.drop_entry(inner, entry));
                    inner.forget(|_| false);
                });
            }
        }
    }

    /// Whether a file with unpublished changes is somewhere below it, which keeps it in being.
    pub fn shelters_changes(&self, entry: &Entry) -> bool {
        match entry {
            Entry::File(file) => file.has_changes(),
            Entry::Folder(folder) => self.any(folder, |inner| self.shelters_changes(inner)),
        }
    }

    /// A listing that began at `began` has passed the whole folder. What it did not show is gone.
    pub fn complete(&self, held: &Held, began: Time) -> Snapshot {
        self.visit(held, |contents| {
            let unseen: Vec<_> = contents
                .entries()
                .filter(|entry| entry.checked().get() < began && !self.shelters_changes(entry))
                .cloned()
                .collect();
            unseen.iter().for_each(|entry| self.drop_entry(contents, entry));
            for file in std::mem::take(&mut contents.shadowed) {
                match contents.get(file.name()) {
                    _ if file.checked() < began => {}
                    // It has no bytes to hide, and is most likely the folder's marker.
                    Some(Entry::Folder(_)) if file.size() == 0 => {}
                    Some(Entry::Folder(_)) => self.hide(&file.key(), "has the name of a folder"),
                    Some(Entry::File(_)) => {}
                    None => contents.insert(Entry::File(file)),
                }
            }
            if contents.forgotten < began {
                contents.listed = contents.listed.max(Some(began));
            }
            contents.snapshot()
        })
    }

    /// Past the limit, forgets the folders that were used longest ago.
    pub fn trim(&self) {
        let Some(_turn) = self.trimming.try_lock().filter(|_| self.weight() > self.limit) else { return };
        let all: Vec<_> = self.contents.read().iter().map(|(ino, contents)| (*ino, contents.clone())).collect();
        let mut by_age: Vec<_> =
            all.into_iter().map(|(ino, contents)| (contents.clone().lock().used, ino, contents)).collect();
        by_age.sort_unstable_by_key(|(used, ino, _)| (*used, *ino));
        for (_, ino, contents) in by_age {
            if self.weight() <= self.limit / 4 * 3 {
                break;
            }
            let forgotten = self.change(&contents, |contents| {
                let all = contents.snapshot();
                // A subfolder in use keeps its inode. It may be some process's working directory.
                contents.forget(|entry| match entry {
                    Entry::Folder(folder) => Arc::strong_count(folder) > 1,
                    Entry::File(file) => {
                        // An open first enters the table and then reads this flag, so one of us sees the other.
                        file.set_forgotten(true);
                        let is_needed = file.has_changes() || self.inodes.is_open(file.ino());
                        file.set_forgotten(!is_needed);
                        is_needed
                    }
                });
                all
            });
            self.tell(Event::Forgotten(ino, forgotten));
        }
        // This locks in the reverse of the usual order. It cannot wait, since nobody else has the contents that it locks.
        self.contents.write().retain(|_, contents| Arc::strong_count(contents) > 1 || !contents.lock().is_empty());
    }
}
