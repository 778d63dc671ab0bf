//! What exists: folders inferred from keys, and files as fresh as they have to be.

mod absences;
mod changes;
mod contents;
mod entry;
mod freshness;
mod index;
mod inodes;
mod listing;
mod making;
mod survey;

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use feedfs_store::{Head, ListFrom, ListRequest};
use parking_lot::Mutex;

pub use contents::Snapshot;
pub use entry::{BLOCK_FILES, Entry, File, Folder, Ino};
pub use freshness::Sighting;
pub use index::{Event, Listener};
pub use inodes::Inodes;
pub use listing::{Listing, Tally};

use self::absences::Absences;
use self::freshness::Trust;
use self::index::Index;
use self::listing::Waiter;
pub(crate) use self::listing::is_name;
use crate::policy::survey::SurveyId;
use crate::policy::trust::Makers;
use crate::transfer::Transfers;
use crate::{Error, Result, Settings, Time, Ttl};

/// With a TTL of 0, checking each folder of a path would add nothing to checking the file at its end.
pub const SHORTEST_FOLDER_TTL: Ttl = Ttl(Duration::from_secs(1));

pub struct Namespace {
    pub root: Arc<Folder>,
    absences: Mutex<Absences>,
    surveys: Mutex<HashMap<SurveyId, Arc<Listing>>>,
    next_survey: AtomicU64,
    index: Index,
    transfers: Arc<Transfers>,
    ttl: Ttl,
    absence_ttl: Option<Duration>,
    is_close_to_open: bool,
    is_bulk: bool,
    trust: Trust,
    makers: Mutex<Makers>,
}

#[derive(Default)]
pub struct FirstKeys {
    pub keys: Vec<String>,
    /// Some of feedfs's own objects came before or between them.
    pub has_hidden: bool,
}

/// The entries of an open folder. An offset always gives the same entry.
pub enum Entries {
    Listed(Snapshot),
    Arriving(Waiter),
}

impl Entries {
    /// Up to `count` entries from `offset` on. None means the end.
    pub async fn from(&self, offset: usize, count: usize) -> Result<Vec<Entry>> {
        match self {
            Self::Listed(snapshot) => Ok(snapshot.iter().skip(offset).take(count).cloned().collect()),
            Self::Arriving(waiter) => waiter.entries(offset, count).await,
        }
    }
}

impl Namespace {
    pub fn new(
        transfers: Arc<Transfers>,
        prefix: &str,
        settings: &Settings,
        inodes: Arc<dyn Inodes>,
        listener: Listener,
    ) -> Arc<Self> {
        Arc::new(Self {
            root: Arc::new(Folder::new(Ino::ROOT, prefix, None, Time::now())),
            absences: Mutex::default(),
            surveys: Mutex::default(),
            next_survey: AtomicU64::new(0),
            index: Index::new(settings.index_size, inodes, listener),
            transfers,
            ttl: settings.ttl,
            absence_ttl: settings.absence_ttl,
            is_close_to_open: settings.is_close_to_open,
            is_bulk: settings.is_bulk(),
            trust: Trust::default(),
            makers: Mutex::default(),
        })
    }

    pub fn hidden_keys(&self) -> usize {
        self.index.hidden_keys()
    }

    pub fn index_bytes(&self) -> u64 {
        self.index.weight()
    }

    /// How much longer the entry may be used without asking again.
    pub fn valid_for(&self, entry: &Entry) -> Duration {
        match entry {
            _ if entry.is_gone() => Duration::ZERO,
            Entry::File(file) if file.is_unexamined() => Duration::ZERO,
            Entry::File(_) => self.ttl.left(entry.checked().get()),
            Entry::Folder(_) => self.ttl.max(SHORTEST_FOLDER_TTL).left(entry.checked().get()),
        }
    }

    /// This rests on the TTL. A program's own calls come through [`Namespace::sight`].
    pub async fn lookup(self: &Arc<Self>, parent: &Arc<Folder>, name: &str) -> Result<Entry> {
        if !is_name(name) {
            return Err(Error::NotFound);
        }
        let entry = match self.index.get(parent, name) {
            Some(entry) if entry.has_changes() || !self.valid_for(&entry).is_zero() => entry,
            known => {
                self.transfers.traffic.renewal_heads.add(matches!(known, Some(Entry::File(_))).into());
                let entry = Box::pin(self.check(parent, name, known)).await?;
                self.note_check(parent, matches!(entry, Entry::Folder(_)));
                entry
            }
        };
        if let Entry::File(_) = entry {
            self.note_use(parent);
        }
        Ok(entry)
    }

    /// Follows a path from the root.
    pub async fn resolve(self: &Arc<Self>, path: &str) -> Result<Entry> {
        self.resolve_from(Entry::Folder(self.root.clone()), path).await
    }

    pub async fn resolve_from(self: &Arc<Self>, mut entry: Entry, path: &str) -> Result<Entry> {
        for name in path.split('/').filter(|name| !name.is_empty()) {
            let Entry::Folder(folder) = &entry else { return Err(Error::NotFolder) };
            entry = self.lookup(folder, name).await?;
        }
        Ok(entry)
    }

    /// Asks the bucket about one name. One request is enough when it is still the kind of thing that it was.
    async fn check(&self, parent: &Arc<Folder>, name: &str, known: Option<Entry>) -> Result<Entry> {
        let (key, asked) = (format!("{}{name}", parent.prefix), Time::now());
        let (object, is_folder) = match &known {
            Some(Entry::File(_)) => match self.transfers.head(&key).await {
                Ok(None) => (Ok(None), self.has_keys_below(&key).await?),
                object => (object, false),
            },
            Some(Entry::Folder(_)) if self.has_keys_below(&key).await? => (Ok(None), true),
            Some(Entry::Folder(_)) => {
                // Ceph may list a new marker only after it has refused a second one.
                let marker = format!("{key}/");
                let (object, marker) = tokio::join!(self.transfers.head(&key), self.transfers.head(&marker));
                (object, marker.is_ok_and(|marker| marker.is_some()))
            }
            None => {
                let (object, is_folder) = tokio::join!(self.transfers.head(&key), self.has_keys_below(&key));
                (object, is_folder?)
            }
        };
        self.enter(parent, name, known, object, is_folder, asked)
    }

    /// Takes in what the bucket said of one name.
    fn enter(
        &self,
        parent: &Arc<Folder>,
        name: &str,
        known: Option<Entry>,
        object: feedfs_store::Result<Option<Head>>,
        is_folder: bool,
        asked: Time,
    ) -> Result<Entry> {
        let held = self.index.hold(parent);
        let is_marker = matches!(&object, Ok(Some(head)) if head.marks_folder());
        let entry = if is_folder || is_marker {
            if matches!(object, Ok(Some(_))) && !is_marker {
                self.index.hide(&format!("{}{name}", parent.prefix), "has the name of a folder");
            }
            self.index
                .add_folder(&held, name, asked)
                .inspect(|folder| _ = folder.has_plain_marker.fetch_or(is_marker, Relaxed))
                .map(Entry::Folder)
                .or_else(|| self.index.get(parent, name))
                .ok_or(Error::NotFound)?
        } else {
            let object = object?;
            if let Some(old) = known.filter(|old| object.is_none() || matches!(old, Entry::Folder(_))) {
                self.index.remove(parent, &old, asked);
            }
            let mut shown = Vec::new();
            object.inspect(|head| self.index.add_files(&held, &[(name, &head.meta)], asked, &mut shown));
            shown.pop().or_else(|| self.index.get(parent, name)).ok_or(Error::NotFound)?
        };
        parent.ancestors().for_each(|folder| folder.checked.advance(asked));
        // If the index forgets the entry, an earlier absence must not speak for the name.
        self.absences.lock().take(parent.ino, name);
        self.index.trim();
        Ok(entry)
    }

    async fn has_keys_below(&self, key: &str) -> Result<bool> {
        let prefix = format!("{key}/");
        let (first, is_marked) = tokio::join!(self.first_keys(&prefix, 1), self.transfers.has_hadoop_marker(key));
        Ok(!first?.keys.is_empty() || is_marked?)
    }

    /// At least `count` of the keys and prefixes that the bucket has directly below `prefix`, if it has as many.
    pub async fn first_keys(&self, prefix: &str, count: usize) -> Result<FirstKeys> {
        let mut request = ListRequest { prefix: prefix.into(), deep: false, from: ListFrom::Start, limit: count };
        let mut first = FirstKeys::default();
        loop {
            let page = self.transfers.list(&request).await?;
            first.has_hidden |= !page.hidden.is_empty();
            first.keys.extend(page.items.into_iter().map(|item| item.key).chain(page.marked));
            first.keys.sort();
            first.keys.dedup();
            match page.next.filter(|_| first.keys.len() < count) {
                Some(token) => request.from = ListFrom::Token(token),
                None => return Ok(first),
            }
        }
    }

    /// Checks the version now, whatever the TTL. If it has changed, the file is marked gone and this gives None.
    pub async fn refresh(&self, file: &File) -> Result<Option<Head>> {
        let asked = Time::now();
        let head = self.transfers.head(&file.key()).await?;
        // It fails only if the name is gone, and the next lookup finds out whether a folder has it now.
        let _ = self.enter(file.folder(), file.name(), Some(Entry::File(file.clone())), Ok(head.clone()), false, asked);
        Ok(head.filter(|head| file.is_version(&head.meta)))
    }

    /// What to show for entries of a snapshot: each one's successor if it has been replaced, and None if it has been
    /// deleted. Empty objects are examined first, since they may be links.
    pub async fn current(&self, folder: &Arc<Folder>, entries: Vec<Entry>) -> Result<Vec<Option<Entry>>> {
        // The folder itself may have been renamed since the snapshot.
        let is_here = |entry: &Entry| entry.parent().is_some_and(|parent| Arc::ptr_eq(parent, folder));
        let successor = |entry: Entry| match (entry.is_gone(), is_here(&entry)) {
            // A draft that was given up has hidden what the bucket holds, so only a deletion proves the name free.
            (true, _) if self.index.was_deleted(folder, &entry) => self.index.get(folder, entry.name()),
            (false, true) if !matches!(&entry, Entry::File(file) if file.is_forgotten()) => Some(entry),
            _ => self.index.get(folder, entry.name()).or(Some(entry)),
        };
        let mut entries: Vec<_> = entries.into_iter().map(successor).collect();
        let is_known = |entry: &Entry| is_here(entry) && !entry.is_gone();
        let is_unsure = |entry: &Entry| !is_known(entry) || matches!(entry, Entry::File(file) if file.is_unexamined());
        let examine = async |slot: &mut Option<Entry>| {
            let Some(entry) = slot.take() else { return Ok(()) };
            let known = is_known(&entry).then(|| entry.clone());
            *slot = match self.check(folder, entry.name(), known.clone()).await {
                Ok(found) => Some(found),
                Err(Error::NotFound) => None,
                Err(error) if error.may_pass() => return Err(error),
                // The refusal is about this one object. It shows as a file, and using it fails.
                Err(_) => known,
            };
            Ok(())
        };
        let unsure = entries.iter_mut().filter(|entry| entry.as_ref().is_some_and(is_unsure));
        futures::future::try_join_all(unsure.map(examine).collect::<Vec<_>>()).await?;
        Ok(entries)
    }

    /// A listing of the folder that began before this is too old to show.
    fn fresh_since(&self, folder: &Folder) -> Time {
        let ttl = if folder.written.load(Relaxed) { Ttl::ZERO } else { self.ttl };
        Time((Time::now().0 + 1).saturating_sub(ttl.0.as_micros() as u64))
    }

    /// The entries, as a listing that began no earlier than `since` shows them.
    pub fn entries_since(self: &Arc<Self>, folder: &Arc<Folder>, since: Time) -> Entries {
        let known = (self.index.listed(folder) >= Some(since)).then(|| self.index.snapshot(folder));
        let entries = match known.filter(|(_, listed)| *listed >= Some(since)) {
            Some((snapshot, _)) => Entries::Listed(snapshot),
            None => Entries::Arriving(self.survey_since(folder, false, since).waiter()),
        };
        self.note_walk(folder, if let Entries::Listed(snapshot) = &entries { Some(snapshot.len()) } else { None });
        entries
    }

    /// A read found that this version is gone.
    pub fn report_gone(&self, file: &File) {
        self.index.remove(file.folder(), &Entry::File(file.clone()), Time::now());
    }

    /// Visits the files that the index knows in or below a folder, in key order. Returns whether those are all of them,
    /// as of some listing, however old.
    pub fn known_files(
        &self,
        folder: &Arc<Folder>,
        deep: bool,
        visit: &mut impl FnMut(&File) -> ControlFlow<()>,
    ) -> ControlFlow<(), bool> {
        let (snapshot, listed) = self.index.snapshot(folder);
        let mut complete = listed.is_some();
        for entry in snapshot.iter() {
            match entry {
                Entry::File(file) => visit(file)?,
                Entry::Folder(inner) if deep => complete &= self.known_files(inner, true, visit)?,
                Entry::Folder(_) => {}
            }
        }
        ControlFlow::Continue(complete)
    }
}
