//! The one door to core: file operations, in terms of inodes. They need no kernel, so most tests need no mount.

mod attributes;
mod census;
mod drafts;
mod inodes;
mod kept;
mod locking;
mod lookup;
mod names;
mod open;
mod paging;
mod passthrough;
mod paths;
mod reading;
mod refusals;
mod rename;
mod report;
mod writing;

use std::collections::HashMap;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use feedfs_store::Store;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

pub use attributes::{Attributes, Kind, Maker, NewAttributes, Node};
pub use kept::Publication;
pub use lookup::{Found, LONGEST_NEW_NAME, Page};
pub use open::{Opened, Opening, Replacement};
pub use paging::{PageIn, Route};
pub use passthrough::Backing;
pub use paths::Expected;
pub use report::Wait;
pub use writing::{Intent, Origin};

pub use crate::namespace::{File, Ino};
pub use crate::policy::draft::{Access, Closer, Fate, Holding, OpenId, Question};
pub use crate::policy::kernel_path::Kernel;
pub use crate::policy::locks::Mode as LockMode;
pub use crate::write::{Disk, LocalDisk, Processes, Surroundings};

use self::census::Census;
use self::inodes::Inodes;
use self::locking::Locking;
use self::open::Paths;
use self::refusals::Refusals;
use crate::cache::Cache;
use crate::meters::Demand;
use crate::namespace::{Entries, Entry, Event, Folder, Listener, Namespace};
use crate::prefetch::Prefetcher;
use crate::read::Reader;
use crate::transfer::Transfers;
use crate::transfer::tier::Tier;
use crate::write::{Draft, Writer};
use crate::{Error, Result, Settings, Time};

/// Something that the kernel should forget, or fetch.
pub enum Notice {
    /// Names in a folder. The kernel takes the folder's lock for this, which a call that is under way may hold.
    Names(Ino, Box<dyn Iterator<Item = String> + Send>),
    Attributes(Ino),
    /// A file's attributes and pages. The sender is dropped when they are gone, which may wait for reads of the file.
    Contents(Ino, oneshot::Sender<()>),
    PageIn(PageIn),
}

/// It is called under locks, and so must not wait.
type Notifier = Arc<OnceLock<Box<dyn Fn(Notice) + Send + Sync>>>;

pub struct Fs {
    settings: Settings,
    inodes: Arc<Inodes>,
    namespace: Arc<Namespace>,
    reader: Arc<Reader>,
    /// None on a read-only mount.
    writer: Option<Arc<Writer>>,
    prefetcher: Prefetcher,
    notifier: Notifier,
    demand: Demand,
    paths: Paths,
    census: Census,
    locking: Locking,
    refusals: Refusals,
    /// The names whose change goes on although its caller was killed. The kernel no longer holds their folders.
    orphaned: watch::Sender<Vec<(Ino, String)>>,
    /// The snapshots of open folders.
    folders: Mutex<HashMap<u64, Arc<Entries>>>,
    next_handle: AtomicU64,
    mounted: SystemTime,
}

fn listener(cache: Arc<Cache>, notifier: Notifier) -> Listener {
    Box::new(move |event| {
        let notice = match event {
            Event::Gone(file) => return cache.condemn(cache.id(&file.key(), &file.meta())),
            Event::Outdated(folder, name) => Notice::Names(folder, Box::new(std::iter::once(name))),
            Event::Rewritten(file) => Notice::Contents(file, oneshot::channel().0),
            Event::Forgotten(folder, entries) => {
                let name_at = move |at: usize| match &entries.get(at)? {
                    Entry::File(file) if file.is_forgotten() => Some(Some(file.name().to_owned())),
                    _ => Some(None),
                };
                Notice::Names(folder, Box::new((0..).map_while(name_at).flatten()))
            }
        };
        if let Some(notify) = notifier.get() {
            notify(notice);
        }
    })
}

impl Drop for Fs {
    fn drop(&mut self) {
        self.inodes.clear();
    }
}

impl Fs {
    /// Also clears up after earlier mounts that crashed. The operations must be called within the same runtime.
    pub async fn new(
        store: Arc<dyn Store>,
        tier: Option<Arc<Tier>>,
        prefix: &str,
        settings: Settings,
        surroundings: Surroundings,
    ) -> io::Result<Arc<Self>> {
        let scope = format!("{}{}\n{}", settings.cache_scope, store.connection().identity, store.connection().location);
        let cache = Arc::new(Cache::open(&scope, &settings)?);
        let transfers = Transfers::new(store, tier, settings.patience, settings.limits);
        let inodes = Arc::new(Inodes::default());
        let notifier = Notifier::default();
        let listener = listener(cache.clone(), notifier.clone());
        let namespace = Namespace::new(transfers.clone(), prefix, &settings, inodes.clone(), listener);
        inodes.remember(&Entry::Folder(namespace.root.clone()));
        let reader = Reader::new(cache, transfers, namespace.clone(), &settings);
        let mut writer = None;
        if !settings.read_only {
            writer.insert(Writer::new(namespace.clone(), reader.clone(), &settings, surroundings)?).recover().await?;
        }
        let fs = Arc::new(Self {
            prefetcher: Prefetcher::start(namespace.clone(), reader.clone(), &settings)?,
            settings,
            inodes,
            namespace,
            reader,
            writer,
            notifier,
            demand: Demand::default(),
            paths: Paths::default(),
            census: Census::default(),
            locking: Locking::default(),
            refusals: Refusals::default(),
            orphaned: watch::Sender::default(),
            folders: Mutex::default(),
            next_handle: AtomicU64::new(1),
            mounted: Time::now().as_system_time(),
        });
        tokio::spawn(Self::watch_open_files(Arc::downgrade(&fs)));
        Ok(fs)
    }

    /// `notify` is called under locks, and so must not wait.
    pub fn on_notice(&self, notify: impl Fn(Notice) + Send + Sync + 'static) {
        assert!(self.notifier.set(Box::new(notify)).is_ok(), "a mount has one kernel");
    }

    fn notify(&self, notice: Notice) {
        if let Some(notify) = self.notifier.get() {
            notify(notice);
        }
    }

    pub fn is_read_only(&self) -> bool {
        self.writer.is_none()
    }

    fn writer(&self) -> Result<&Arc<Writer>> {
        self.writer.as_ref().ok_or(Error::ReadOnly)
    }

    fn folder(&self, ino: Ino) -> Result<Arc<Folder>> {
        match self.inodes.entry(ino)? {
            Entry::Folder(folder) => Ok(folder),
            Entry::File(_) => Err(Error::NotFolder),
        }
    }

    fn file(&self, ino: Ino) -> Result<File> {
        match self.inodes.entry(ino)? {
            Entry::File(file) => Ok(file),
            Entry::Folder(_) => Err(Error::IsFolder),
        }
    }

    /// How many bytes can be written before the bucket has taken any.
    pub fn room(&self) -> u64 {
        self.writer.as_ref().map_or(0, |writer| writer.room())
    }

    /// Waits for the uploads that no close has waited for. Returns each key that a program may take for stored although
    /// it is not, with the reason.
    pub async fn drain(&self) -> Vec<(String, String)> {
        let drain = |draft: Arc<Draft>| async move {
            let error = if draft.has_name() { draft.drain().await.err()? } else { return None };
            Some((draft.entry().key(), error.to_string()))
        };
        let mut failures: Vec<_> =
            join_all(self.inodes.drafts().into_iter().map(drain)).await.into_iter().flatten().collect();
        failures.extend(self.writer.iter().flat_map(|writer| writer.broken_promises()));
        if let Err(error) = self.reader.transfers.after_promises("").await {
            failures.push((self.namespace.root.prefix.to_string(), error.to_string()));
        }
        failures.extend(self.writer.iter().flat_map(|writer| writer.errands.take_failures()));
        failures.sort();
        failures.dedup_by(|a, b| a.0 == b.0);
        failures
    }

    /// A program's `fsync` of a folder. Outside bulk mode, changes to names are in the bucket when they return.
    pub async fn sync_folder(&self) -> Result<()> {
        if !self.writer.as_ref().is_some_and(|writer| writer.is_bulk) {
            return Ok(());
        }
        match &self.drain().await[..] {
            [] => Ok(()),
            [(key, cause), others @ ..] => Err(Error::Local(format!("{key:?} and {} more: {cause}", others.len()))),
        }
    }

    /// Ends the mount: publishes what is fit for that, keeps the rest, and saves what later mounts can use.
    /// With `is_in_use`, programs still have files open, and their calls go on arriving.
    pub async fn close(&self, is_in_use: bool) {
        if let Some(writer) = &self.writer {
            writer.stop_changes().await;
            join_all(self.inodes.drafts().iter().map(|draft| draft.finish(is_in_use))).await;
            writer.close().await;
        }
        self.reader.finish_writing().await;
        self.reader.finish_sharing().await;
    }
}
