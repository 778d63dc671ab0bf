//! File operations, in terms of inodes. They need no kernel, so most tests need no mount.

mod census;
mod open;
mod paths;

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use feedfs_store::Store;
use parking_lot::Mutex;

pub use open::{Backing, Kernel, Opened};

use self::census::Census;
use self::open::OpenFiles;
use crate::cache::Cache;
use crate::namespace::{Entries, Entry, Event, File, Folder, Ino, Inodes, Namespace, Snapshot};
use crate::prefetch::Prefetcher;
use crate::read::Reader;
use crate::transfer::Transfers;
use crate::{Error, Result, Settings};

/// Other machines write to the bucket, so a missing name is soon checked again whatever the TTL.
const LONGEST_ABSENCE: Duration = Duration::from_secs(5);

/// Entries of one folder that the index has forgotten. The kernel should forget them too.
pub type Forgotten = mpsc::Receiver<(Ino, Snapshot)>;

pub struct Fs {
    pub namespace: Arc<Namespace>,
    pub inodes: Inodes,
    reader: Arc<Reader>,
    prefetcher: Prefetcher,
    settings: Settings,
    files: Mutex<OpenFiles>,
    census: Census,
    folders: Mutex<HashMap<u64, Arc<Entries>>>,
    next_handle: AtomicU64,
}

impl Fs {
    /// Must be called within a Tokio runtime, as must the operations.
    pub fn new(store: Arc<dyn Store>, prefix: &str, settings: Settings) -> io::Result<(Arc<Self>, Forgotten)> {
        let transfers = Transfers::new(store, settings.patience);
        let cache = Arc::new(Cache::open(transfers.scope(), &settings.cache_dirs, settings.cache_size)?);
        let ((forget, forgotten), evictor) = (mpsc::channel(), cache.clone());
        let listener = Box::new(move |event| match event {
            Event::Gone(file) => evictor.condemn(evictor.id(&file.key(), &file.meta())),
            Event::Forgotten(folder, entries) => drop(forget.send((folder, entries))),
        });
        let namespace = Namespace::new(transfers.clone(), prefix, settings.ttl, settings.index_size, listener);
        let reader = Reader::new(cache, transfers, namespace.clone(), &settings);
        let fs = Self {
            inodes: Inodes::new(namespace.root.clone()),
            prefetcher: Prefetcher::start(namespace.clone(), reader.clone(), &settings)?,
            namespace,
            reader,
            settings,
            files: Mutex::default(),
            census: Census::default(),
            folders: Mutex::default(),
            next_handle: AtomicU64::new(1),
        };
        Ok((Arc::new(fs), forgotten))
    }

    /// Saves what later mounts can use.
    pub fn close(&self) {
        self.reader.cache.maintain();
    }

    pub fn entry(&self, ino: Ino) -> Result<Entry> {
        self.inodes.get(ino).ok_or(Error::Stale)
    }

    pub fn folder(&self, ino: Ino) -> Result<Arc<Folder>> {
        match self.entry(ino)? {
            Entry::Folder(folder) => Ok(folder),
            Entry::File(_) => Err(Error::NotFolder),
        }
    }

    pub fn file(&self, ino: Ino) -> Result<File> {
        match self.entry(ino)? {
            Entry::File(file) => Ok(file),
            Entry::Folder(_) => Err(Error::IsFolder),
        }
    }

    /// The entry resolves until it is forgotten as often as it was looked up.
    pub async fn lookup(&self, parent: Ino, name: &str) -> Result<Entry> {
        let entry = self.namespace.lookup(&self.folder(parent)?, name).await?;
        self.inodes.remember(&entry);
        Ok(entry)
    }

    /// How long a name may be remembered as missing.
    pub fn absent_for(&self) -> Duration {
        LONGEST_ABSENCE.min(self.settings.ttl.0)
    }

    /// Opening lists nothing, since programs open folders for other reasons too.
    pub fn open_folder(&self) -> u64 {
        self.next_handle.fetch_add(1, Relaxed)
    }

    /// The handle's snapshot of the folder. Reading from the start takes a new one, as `rewinddir` must.
    pub fn folder_entries(&self, ino: Ino, handle: u64, from_start: bool) -> Result<Arc<Entries>> {
        if let Some(entries) = self.folders.lock().get(&handle).filter(|_| !from_start) {
            return Ok(entries.clone());
        }
        let entries = Arc::new(self.namespace.entries(&self.folder(ino)?));
        self.folders.lock().insert(handle, entries.clone());
        Ok(entries)
    }

    pub fn release_folder(&self, handle: u64) {
        self.folders.lock().remove(&handle);
    }
}
