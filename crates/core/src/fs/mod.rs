//! File operations, in terms of inodes. They need no kernel, so most tests need no mount.

mod census;
mod names;
mod open;
mod paths;
mod rename;
mod report;
mod writing;

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::SystemTime;

use feedfs_store::{Link, Store};
use futures::future::BoxFuture;
use parking_lot::Mutex;

pub use names::LONGEST_NEW_NAME;
pub use open::{Backing, Kernel, Opened};
pub use writing::Caller;

use self::census::Census;
use self::open::OpenFiles;
use crate::cache::Cache;
use crate::meters::Demand;
use crate::namespace::{Entries, Entry, Event, File, Folder, Ino, Namespace};
use crate::policy::closing::Closer;
use crate::prefetch::Prefetcher;
use crate::read::Reader;
use crate::transfer::Transfers;
use crate::transfer::tier::Tier;
use crate::write::{Draft, Writer};
use crate::{Error, Result, Settings};

/// Names that the kernel should forget.
pub type Forgotten = mpsc::Receiver<Event>;

/// What is known about the programs that use the mount.
pub trait Processes: Send + Sync {
    fn process_of(&self, thread: u32) -> u32;

    /// How a thread came to close a file. Whether it still holds the file is worked out only if one is given.
    fn inspect(&self, thread: u32, file: Option<File>) -> BoxFuture<'static, Closer>;
}

pub struct Stat {
    pub size: u64,
    pub modified: SystemTime,
    pub is_linked: bool,
}

pub struct Fs {
    pub namespace: Arc<Namespace>,
    pub settings: Settings,
    /// Kept by whoever takes the programs' calls.
    pub demand: Demand,
    reader: Arc<Reader>,
    /// None on a read-only mount.
    writer: Option<Arc<Writer>>,
    prefetcher: Prefetcher,
    processes: Arc<dyn Processes>,
    files: Mutex<OpenFiles>,
    census: Census,
    folders: Mutex<HashMap<u64, Arc<Entries>>>,
    next_handle: AtomicU64,
}

/// Runs a change to its end, even if its caller is killed and stops waiting.
async fn detached<T: Send + 'static>(change: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::spawn(change).await?
}

impl Fs {
    /// Also clears up after earlier mounts that crashed. The operations must be called within the same runtime.
    pub async fn new(
        store: Arc<dyn Store>,
        tier: Option<Arc<Tier>>,
        prefix: &str,
        settings: Settings,
        processes: Arc<dyn Processes>,
    ) -> io::Result<(Arc<Self>, Forgotten)> {
        let scope = format!("{}{}\n{}", settings.cache_scope, store.identity(), store.location());
        let cache = Arc::new(Cache::open(&scope, &settings)?);
        let transfers = Transfers::new(store, tier, settings.patience);
        let ((forget, forgotten), evictor) = (mpsc::channel(), cache.clone());
        let listener = Box::new(move |event| match event {
            Event::Gone(file) => evictor.condemn(evictor.id(&file.key(), &file.meta())),
            event => drop(forget.send(event)),
        });
        let namespace = Namespace::new(transfers.clone(), prefix, &settings, listener);
        let reader = Reader::new(cache, transfers, namespace.clone(), &settings);
        let writer =
            (!settings.read_only).then(|| Writer::new(namespace.clone(), reader.clone(), &settings)).transpose()?;
        if let Some(writer) = &writer {
            writer.recover().await?;
        }
        let fs = Self {
            prefetcher: Prefetcher::start(namespace.clone(), reader.clone(), &settings)?,
            namespace,
            settings,
            demand: Demand::default(),
            reader,
            writer,
            processes,
            files: Mutex::default(),
            census: Census::default(),
            folders: Mutex::default(),
            next_handle: AtomicU64::new(1),
        };
        Ok((Arc::new(fs), forgotten))
    }

    fn writer(&self) -> Result<&Arc<Writer>> {
        self.writer.as_ref().ok_or(Error::ReadOnly)
    }

    fn draft(&self, file: &File) -> Option<Arc<Draft>> {
        self.writer.as_ref().filter(|_| file.is_held())?.draft(file.ino())
    }

    /// Waits for the uploads that no close has waited for. Returns the keys that failed, with the reason.
    pub async fn drain(&self) -> Vec<(String, String)> {
        if let Some(writer) = &self.writer { writer.drain().await } else { Vec::new() }
    }

    /// Drains, keeps what could not be published, and saves what later mounts can use.
    pub async fn close(&self) {
        if let Some(writer) = &self.writer {
            writer.close().await;
        }
        self.reader.cache.maintain();
        if let Some(tier) = &self.reader.transfers.tier {
            tier.drain().await;
        }
    }

    /// How many bytes can be written before the bucket has taken any.
    pub fn room(&self) -> u64 {
        self.writer.as_ref().map_or(0, |writer| writer.room())
    }

    pub fn entry(&self, ino: Ino) -> Result<Entry> {
        self.namespace.inodes.get(ino).ok_or(Error::Stale)
    }

    pub fn stat(&self, file: &File) -> Stat {
        let (size, modified, is_linked) = match self.draft(file) {
            Some(draft) => draft.stat(),
            None => match file.is_link().then(|| file.meta().link) {
                Some(Link::To(target)) => (target.len() as u64, file.modified(), true),
                _ => (file.size(), file.modified(), true),
            },
        };
        Stat { size, modified, is_linked }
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
        self.namespace.inodes.remember(&entry);
        Ok(entry)
    }

    /// Opening lists nothing, since programs open folders for other reasons too.
    pub fn open_folder(&self) -> u64 {
        self.next_handle.fetch_add(1, Relaxed)
    }

    /// Up to `count` entries of the handle's snapshot from `offset` on, each with its own offset. None means the end.
    /// A `rewind` takes a new snapshot.
    pub async fn read_folder(
        &self,
        ino: Ino,
        handle: u64,
        rewind: bool,
        mut offset: usize,
        count: usize,
    ) -> Result<(Arc<Folder>, Vec<(usize, Entry)>)> {
        let (folder, kept) = (self.folder(ino)?, self.folders.lock().get(&handle).filter(|_| !rewind).cloned());
        let entries = kept.unwrap_or_else(|| Arc::new(self.namespace.entries(&folder)));
        self.folders.lock().insert(handle, entries.clone());
        loop {
            let batch = self.namespace.current(&folder, entries.from(offset, count).await?).await?;
            let (first, ended) = (offset, batch.is_empty());
            offset += batch.len();
            let shown: Vec<_> = (first..).zip(batch).filter_map(|(offset, entry)| Some((offset, entry?))).collect();
            if ended || !shown.is_empty() {
                return Ok((folder, shown));
            }
        }
    }

    pub fn release_folder(&self, handle: u64) {
        self.folders.lock().remove(&handle);
    }
}
