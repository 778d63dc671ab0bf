//! Bytes out. A file that is being written is a [`Draft`] on local disk, which is published as a whole new object.

mod copy;
mod draft;
mod parts;
mod publish;
mod recovery;
mod unsent;

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub use feedfs_store::new_id;
use parking_lot::Mutex;
use tokio::sync::RwLock;

pub use copy::FolderMove;
pub use draft::{Author, Draft};
pub use unsent::{Kept, kept_files};

use self::unsent::Unsent;
use crate::filter::Filter;
use crate::namespace::{File, Ino, Namespace};
use crate::read::Reader;
use crate::transfer::Transfers;
use crate::{Result, Settings};

const TICK: Duration = Duration::from_millis(500);

pub struct Writer {
    transfers: Arc<Transfers>,
    namespace: Arc<Namespace>,
    reader: Arc<Reader>,
    unsent: Unsent,
    drafts: Mutex<HashMap<Ino, Arc<Draft>>>,
    /// Renaming a folder holds this alone. Every other change shares it, and takes it before any draft's turn.
    pub moves: RwLock<()>,
    write_back: Filter,
    log_interval: Duration,
}

impl Writer {
    pub fn new(namespace: Arc<Namespace>, reader: Arc<Reader>, settings: &Settings) -> io::Result<Arc<Self>> {
        let writer = Arc::new(Self {
            unsent: Unsent::open(&settings.staging_dir, reader.transfers.store.location())?,
            transfers: reader.transfers.clone(),
            namespace,
            reader,
            drafts: Mutex::default(),
            moves: RwLock::default(),
            write_back: Filter::only(&settings.write_back).map_err(io::Error::other)?,
            log_interval: settings.log_interval,
        });
        tokio::spawn(tick(Arc::downgrade(&writer)));
        Ok(writer)
    }

    pub fn draft(&self, ino: Ino) -> Option<Arc<Draft>> {
        self.drafts.lock().get(&ino).cloned()
    }

    pub fn drafts(&self) -> Vec<Arc<Draft>> {
        self.drafts.lock().values().cloned().collect()
    }

    /// The file's draft, which is made if there is none. It lasts at least until [`Draft::leave`].
    /// `is_stored` is false for a name that the bucket does not hold yet.
    pub async fn join(self: &Arc<Self>, file: &File, is_stored: bool) -> Result<Arc<Draft>> {
        loop {
            let draft = {
                let mut drafts = self.drafts.lock();
                match drafts.get(&file.ino()) {
                    Some(draft) => draft.clone(),
                    None => {
                        let current = self.namespace.inodes.file(file.ino()).unwrap_or_else(|| file.clone());
                        let draft = Arc::new(Draft::new(self.clone(), current, is_stored)?);
                        drafts.entry(file.ino()).or_insert(draft).clone()
                    }
                }
            };
            if draft.enter() {
                return Ok(draft);
            }
            // It is moving into the cache.
            drop(draft.turn.lock().await);
        }
    }

    fn is_write_back(&self, file: &File) -> bool {
        let key = file.key();
        self.write_back.accepts(file.name()) || self.write_back.accepts(&key[self.namespace.root.prefix.len()..])
    }

    /// Free bytes on the staging disk.
    pub fn room(&self) -> u64 {
        self.unsent.room()
    }

    /// How many files have changes that the bucket lacks, and their size.
    pub fn pending(&self) -> (u64, u64) {
        let changed = self.drafts().into_iter().filter(|draft| draft.entry().has_changes());
        changed.fold((0, 0), |(files, bytes), draft| (files + 1, bytes + draft.stat().0))
    }

    /// Publishes whatever is whole and not yet in the bucket. Returns the keys that could not be, with the reason.
    pub async fn drain(&self) -> Vec<(String, String)> {
        let drain = |draft: Arc<Draft>| async move {
            draft.drain().await.err().map(|error| (draft.entry().key(), error.to_string()))
        };
        futures::future::join_all(self.drafts().into_iter().map(drain)).await.into_iter().flatten().collect()
    }

    /// The mount has ended. What cannot be published is kept for recovery.
    pub async fn close(&self) {
        self.drain().await;
        futures::future::join_all(self.drafts().iter().map(Draft::finish)).await;
        self.unsent.close().await;
    }
}

async fn tick(writer: Weak<Writer>) {
    while let Some(drafts) = writer.upgrade().map(|writer| writer.drafts()) {
        drafts.into_iter().for_each(Draft::tick);
        tokio::time::sleep(TICK).await;
    }
}
