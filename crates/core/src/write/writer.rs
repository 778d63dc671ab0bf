//! What all of a mount's writes share: the staging disk, the recovery folder, and the lock that orders renames.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::backlog::Backlog;
use super::errands::Errands;
use super::layout::Layout;
use super::leases::Leases;
use super::moves::{Claim, Manner, Moves};
use super::recovered::Recovered;
use super::surroundings::Surroundings;
use super::unsent::Unsent;
use crate::filter::Filter;
use crate::meters::Counter;
use crate::namespace::{File, Namespace};
use crate::read::Reader;
use crate::threads::on_disk_thread;
use crate::transfer::Transfers;
use crate::{Error, Result, Settings};

/// So many parts' worth of bytes may be in memory on their way through this machine.
pub(super) const RELAYED_PARTS: usize = 6;
const RETIREMENT_POLL: Duration = Duration::from_millis(20);

pub struct Writer {
    pub(super) transfers: Arc<Transfers>,
    pub(super) namespace: Arc<Namespace>,
    pub(super) reader: Arc<Reader>,
    pub(super) unsent: Unsent,
    pub recovered: Recovered,
    pub surroundings: Surroundings,
    pub leases: Arc<Leases>,
    /// Every change claims its keys here, before any draft's turn.
    pub(super) moves: Moves,
    pub(super) backlog: Backlog,
    pub errands: Errands,
    /// Every file is written back.
    pub is_bulk: bool,
    /// So are deletions and new folders.
    pub defers_names: bool,
    pub(super) part_size: u64,
    /// Limits the parts that are in memory on their way from one object to another.
    pub(super) relays: Semaphore,
    write_back: Filter,
    is_unmounting: AtomicBool,
    /// Published files that are on their way from the staging folder to the cache.
    pub(super) retiring: AtomicUsize,
    pub unseen_closes: Counter,
    /// The id and the cause for each file that was given up although its writer may take it for stored.
    pub(super) broken_promises: Mutex<Vec<(String, String)>>,
}

impl Writer {
    pub fn new(
        namespace: Arc<Namespace>,
        reader: Arc<Reader>,
        settings: &Settings,
        surroundings: Surroundings,
    ) -> io::Result<Arc<Self>> {
        let location = &reader.transfers.store.connection().location;
        let is_bulk = settings.is_bulk();
        // Where a folder is more than a marker, what goes into it would have to wait for it.
        let defers_names = is_bulk && !reader.transfers.store.capabilities().has(feedfs_store::Feature::NeedsFolders);
        Ok(Arc::new(Self {
            unsent: Unsent::open(&settings.staging_dir, location, surroundings.disk.clone())?,
            recovered: Recovered::open(&settings.staging_dir)?,
            leases: Leases::new(reader.transfers.clone()),
            transfers: reader.transfers.clone(),
            namespace,
            reader,
            surroundings,
            moves: Moves::default(),
            backlog: Backlog::new(&settings.limits),
            errands: Errands::default(),
            is_bulk,
            defers_names,
            part_size: settings.part_size,
            relays: Semaphore::new(RELAYED_PARTS),
            write_back: Filter::only(&settings.write_back).map_err(io::Error::other)?,
            is_unmounting: AtomicBool::new(false),
            retiring: AtomicUsize::new(0),
            unseen_closes: Counter::default(),
            broken_promises: Mutex::default(),
        }))
    }

    pub(super) fn location(&self) -> &str {
        &self.transfers.store.connection().location
    }

    /// For an object of this size.
    pub(super) fn layout(&self, size: u64) -> Layout {
        Layout::suiting(self.transfers.store.capabilities(), self.part_size, size)
    }

    pub(super) fn is_write_back(&self, file: &File) -> bool {
        let key = file.key();
        self.write_back.accepts(file.name()) || self.write_back.accepts(&key[self.namespace.root.prefix.len()..])
    }

    /// Every change of a name, and every new draft, begins with this. `key` is asked again after a wait.
    pub async fn begin_change(&self, key: impl Fn() -> String) -> Result<Claim<'_>> {
        self.begin_move(Manner::Shared, || vec![key()]).await
    }

    /// The same for a rename, which is alone if it is a folder's.
    pub async fn begin_move(&self, manner: Manner, keys: impl Fn() -> Vec<String>) -> Result<Claim<'_>> {
        let claim = self.moves.claim(manner, keys).await;
        self.ensure_mounted().map(|()| claim)
    }

    pub fn ensure_mounted(&self) -> Result<()> {
        if self.is_unmounting.load(SeqCst) { Err(Error::Unmounting) } else { Ok(()) }
    }

    /// Returns once the changes that are under way have ended. No other will begin.
    pub async fn stop_changes(&self) {
        self.is_unmounting.store(true, SeqCst);
        drop(self.moves.claim(Manner::Alone, || vec![String::new()]).await);
    }

    pub async fn close(&self) {
        if let Err(error) = self.transfers.after_promises("").await {
            tracing::warn!("{error}; the next mount sends them");
        }
        self.leases.close().await;
        self.unsent.close().await;
    }

    /// How many bytes could be staged.
    pub fn room(&self) -> u64 {
        self.unsent.space().0 + self.reader.cache.bytes_on(self.unsent.device)
    }

    /// Frees some of the staging disk, or fails if nothing more can be freed.
    pub(super) async fn make_room(self: &Arc<Self>) -> Result<()> {
        // Read first: a file that has left staging by the time that the cache was asked may have entered it just after.
        let is_retiring = self.retiring.load(SeqCst) > 0;
        let writer = self.clone();
        let free = move || {
            let Self { reader, unsent, recovered, .. } = &*writer;
            reader.cache.give_way(unsent.device) || (!is_retiring && recovered.give_way(unsent.space().1))
        };
        if on_disk_thread(free).await? {
            return Ok(());
        }
        if !is_retiring {
            return Err(Error::DiskFull);
        }
        tokio::time::sleep(RETIREMENT_POLL).await;
        Ok(())
    }

    /// Repeats a write to the staging disk for as long as room can be made for it.
    pub(super) async fn with_room<T>(self: &Arc<Self>, write: impl Fn() -> Result<T>) -> Result<T> {
        loop {
            match write() {
                Err(Error::DiskFull) => self.make_room().await?,
                outcome => return outcome,
            }
        }
    }

    /// Stores the empty object that keeps an empty folder in being. Returns false if it was there already.
    pub async fn mark_folder(&self, prefix: &str) -> Result<bool> {
        Ok(self.transfers.mark_folder(prefix).await?)
    }
}
