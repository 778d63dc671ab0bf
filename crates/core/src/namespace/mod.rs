//! What exists: folders inferred from keys, and files no staler than the TTL.

mod contents;
mod entry;
mod index;
mod inodes;
mod listing;
mod survey;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use feedfs_store::{ListFrom, ListRequest};

pub use contents::Snapshot;
pub use entry::{Entry, File, Folder, Ino};
pub use index::{Event, Listener};
pub use inodes::Inodes;
pub use listing::{Listing, Tally};

use self::index::Index;
use self::listing::{Waiter, is_name};
use crate::transfer::Transfers;
use crate::{Error, Result, Time, Ttl};

/// With a TTL of 0, checking each folder of a path would add nothing to checking the file at its end.
const SHORTEST_FOLDER_TTL: Ttl = Ttl(Duration::from_secs(1));

pub struct Namespace {
    pub root: Arc<Folder>,
    index: Index,
    transfers: Arc<Transfers>,
    ttl: Ttl,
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
    pub fn new(transfers: Arc<Transfers>, prefix: &str, ttl: Ttl, index_size: u64, listener: Listener) -> Arc<Self> {
        let root = Folder::new(prefix, None, Time::now());
        Arc::new(Self { root, index: Index::new(index_size, listener), transfers, ttl })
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
            Entry::File(_) => self.ttl.left(entry.checked().get()),
            Entry::Folder(_) => self.ttl.max(SHORTEST_FOLDER_TTL).left(entry.checked().get()),
        }
    }

    pub async fn lookup(self: &Arc<Self>, parent: &Arc<Folder>, name: &str) -> Result<Entry> {
        if !is_name(name) {
            return Err(Error::NotFound);
        }
        let entry = match self.index.get(parent, name) {
            Some(entry) if !self.valid_for(&entry).is_zero() => entry,
            known => {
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
        let mut entry = Entry::Folder(self.root.clone());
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
            Some(Entry::Folder(_)) => (self.transfers.head(&key).await, false),
            None => {
                let (object, is_folder) = tokio::join!(self.transfers.head(&key), self.has_keys_below(&key));
                (object, is_folder?)
            }
        };
        let held = self.index.hold(parent);
        let entry = if is_folder {
            if let Ok(Some(_)) = object {
                self.index.hide(&key, "has the name of a folder");
            }
            Entry::Folder(self.index.add_folder(&held, name, asked))
        } else {
            let object = object?;
            if let Some(old) = known.filter(|old| object.is_none() || matches!(old, Entry::Folder(_))) {
                self.index.remove(parent, &old, asked);
            }
            let mut shown = Vec::new();
            self.index.add_files(&held, &[(name, &object.ok_or(Error::NotFound)?)], asked, &mut shown);
            shown.pop().or_else(|| self.index.get(parent, name)).ok_or(Error::NotFound)?
        };
        parent.ancestors().for_each(|folder| folder.checked.advance(asked));
        self.index.trim();
        Ok(entry)
    }

    async fn has_keys_below(&self, key: &str) -> Result<bool> {
        let mut request = ListRequest { prefix: format!("{key}/"), deep: false, from: ListFrom::Start, limit: 1 };
        loop {
            let page = self.transfers.list(&request).await?;
            match page.next.filter(|_| page.items.is_empty()) {
                Some(token) => request.from = ListFrom::Token(token),
                None => return Ok(!page.items.is_empty()),
            }
        }
    }

    pub fn entries(self: &Arc<Self>, folder: &Arc<Folder>) -> Entries {
        self.entries_since(folder, Time(Time::now().0.saturating_sub(self.ttl.0.as_micros() as u64)))
    }

    /// The entries, as a listing that began no earlier than `since` shows them.
    pub fn entries_since(self: &Arc<Self>, folder: &Arc<Folder>, since: Time) -> Entries {
        let known = (self.index.listed(folder) >= Some(since)).then(|| self.index.snapshot(folder));
        let entries = match known.filter(|(_, listed)| *listed >= Some(since)) {
            Some((snapshot, _)) => Entries::Listed(snapshot),
            None => Entries::Arriving(self.survey(folder, false).waiter()),
        };
        self.note_walk(folder, matches!(entries, Entries::Arriving(_)));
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
