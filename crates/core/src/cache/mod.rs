//! Bytes on local disk: one plain file per object version, sparse while partial.
//!
//! Nothing here is synced. Every byte has a checksum that is checked before the first use in each mount, so whatever a
//! crash, a power cut or another program leaves behind costs a download and never a wrong byte. For the same reason no
//! failure of the cache is an error for a reader. `docs/cache.md` describes the format.

mod blob;
mod disk;
mod journal;
mod keeper;
mod limit;
mod sums;
mod table;
mod volume;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use feedfs_store::Meta;

pub use blob::Blob;
pub use disk::{Disk, Load, Urgency};
pub use sums::{Extent, Sums};

use self::volume::Volume;
use crate::{CacheFilter, CacheSize, Settings, Time};

/// Names one version of one key, as fetched by one identity from one bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id {
    /// The same for every version of the key, so that a new version finds the old ones.
    key: u64,
    version: u64,
}

impl Id {
    /// The `key` of an object that is kept out of the cache. Its `version` still tells it from all others.
    const UNCACHED: u64 = 0;
}

/// What a cache folder holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub files: u64,
    pub bytes: u64,
}

/// Counts this user's entries in a folder. With `clear`, it first evicts all that no mount has open.
pub fn inspect(folder: &Path, clear: bool) -> io::Result<Usage> {
    Volume::inspect(folder, clear)
}

/// What may be evicted to make room: entries last used before this time.
#[derive(Clone, Copy, Debug)]
pub struct Room(pub Time);

impl Room {
    pub const ANY: Self = Self(Time(u64::MAX));
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    Absent,
    /// It has room and is being written, and no other mount knows of it.
    Reserved,
    Partial,
    Complete,
    /// Complete, and written or checked by this mount.
    Verified,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Eviction {
    Done,
    Absent,
    /// Some mount has it open.
    Busy,
}

pub struct Cache {
    scope: [u8; 32],
    filter: CacheFilter,
    volumes: Vec<Arc<Volume>>,
}

impl Cache {
    /// `scope` names the identity, endpoint and bucket. With no folders or a size of 0, nothing is ever cached.
    pub fn open(scope: &str, settings: &Settings) -> io::Result<Self> {
        let size = settings.cache_size;
        let folders = if size == CacheSize::Bytes(0) { &[][..] } else { &settings.cache_dirs };
        let share = match size {
            CacheSize::Bytes(bytes) => CacheSize::Bytes(bytes / folders.len().max(1) as u64),
            CacheSize::Auto => CacheSize::Auto,
        };
        let open = |folder: &PathBuf| {
            let disk = Disk::new(settings.limits.backlog() / folders.len() as u64, &settings.limits);
            Volume::open(folder, share, settings.keep_free, disk).map_err(|error| {
                let advice = "pass another --cache-dir, or --cache-size 0";
                io::Error::new(
                    error.kind(),
                    format!("cannot use the cache folder {}: {error}; {advice}", folder.display()),
                )
            })
        };
        Ok(Self {
            scope: blake3::hash(scope.as_bytes()).into(),
            filter: settings.cache_filter.clone(),
            volumes: folders.iter().map(open).collect::<io::Result<_>>()?,
        })
    }

    pub fn id(&self, key: &str, meta: &Meta) -> Id {
        if !self.filter.accepts(key) {
            return Id { key: Id::UNCACHED, ..self.hash(key, meta) };
        }
        self.hash(key, meta)
    }

    fn hash(&self, key: &str, meta: &Meta) -> Id {
        let word = |hash: blake3::Hash| u64::from_le_bytes(std::array::from_fn(|at| hash.as_bytes()[at]));
        let key = blake3::keyed_hash(&self.scope, key.as_bytes());
        let version = [&meta.size.to_le_bytes(), meta.version.0.as_bytes()].concat();
        Id { key: word(key), version: word(blake3::keyed_hash(key.as_bytes(), &version)) }
    }

    /// Adding or removing a folder moves only that folder's share of the entries.
    fn volume(&self, id: Id) -> Option<&Arc<Volume>> {
        let volumes = self.volumes.iter().filter(|_| id.key != Id::UNCACHED);
        volumes.max_by_key(|volume| (id.key ^ volume.tag).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    pub fn capacity(&self) -> u64 {
        self.volumes.iter().map(|volume| volume.capacity()).sum()
    }

    pub fn usage(&self) -> Usage {
        let add = |sum: Usage, own: Usage| Usage { files: sum.files + own.files, bytes: sum.bytes + own.bytes };
        self.volumes.iter().map(|volume| volume.usage()).fold(Usage::default(), add)
    }

    pub fn can_hold(&self, id: Id, size: u64) -> bool {
        self.volume(id).is_some_and(|volume| blob::full_charge(size) < volume.capacity())
    }

    /// The one that the entry is on, or would be.
    pub fn disk(&self, id: Id) -> Option<&Arc<Disk>> {
        self.volume(id).map(|volume| &volume.disk)
    }

    pub fn is_writing(&self) -> bool {
        self.volumes.iter().any(|volume| !volume.disk.is_idle())
    }

    /// Whether it has something that other mounts cannot know of yet.
    pub fn has_news(&self) -> bool {
        self.volumes.iter().any(|volume| !volume.news.lock().is_empty() || volume.journal.is_locked())
    }

    pub fn presence(&self, id: Id) -> Presence {
        self.volume(id).map_or(Presence::Absent, |volume| volume.presence(id))
    }

    pub fn touch(&self, id: Id) {
        self.volume(id).inspect(|volume| volume.touch(id));
    }

    /// Opens an entry, which keeps every mount from evicting it.
    pub fn find(&self, id: Id, size: u64) -> Option<Blob> {
        Blob::open(self.volume(id)?, id, size)
    }

    /// Opens or creates an entry, with space reserved for `bytes` more of it.
    pub fn reserve(&self, id: Id, size: u64, bytes: u64, room: Room) -> Option<Blob> {
        match self.find(id, size) {
            Some(blob) => blob.reserve(bytes, room).then_some(blob),
            None => Blob::create(self.volume(id)?, id, size, bytes, room),
        }
    }

    /// Takes in a whole file that holds this object's bytes, if there is room.
    pub fn adopt(&self, id: Id, from: &Path, sums: &Sums) {
        if let Some(Err(error)) = self.volume(id).map(|volume| Blob::adopt(volume, id, from, sums)) {
            tracing::debug!("cannot cache {}: {error}", from.display());
        }
    }

    pub fn evict(&self, id: Id) -> Eviction {
        self.volume(id).map_or(Eviction::Absent, |volume| volume.evict(id))
    }

    /// Evicts to make room for writes on a disk, and stays that small for a while. Returns whether it freed anything.
    pub fn give_way(&self, device: u64) -> bool {
        self.volumes.iter().filter(|volume| volume.device == device).any(|volume| volume.give_way())
    }

    /// What it has on a disk, and so could give up.
    pub fn bytes_on(&self, device: u64) -> u64 {
        self.volumes.iter().filter(|volume| volume.device == device).map(|volume| volume.usage().bytes).sum()
    }

    /// The object is gone, so its bytes go too, as soon as they are closed.
    pub fn condemn(&self, id: Id) {
        self.volume(id).inspect(|volume| volume.condemn(id));
    }

    /// Tells other mounts and later ones all that this one has cached. This waits for the disk.
    pub fn flush(&self) {
        self.volumes.iter().for_each(|volume| volume.flush());
    }

    /// To be called about once a second.
    pub fn maintain(&self) {
        self.volumes.iter().for_each(|volume| volume.maintain());
    }
}
