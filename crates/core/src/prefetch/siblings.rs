//! The files that a layout points to: the other shards of a model, and the same columns of the next tables.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use futures::future::join_all;
use parking_lot::Mutex;

use crate::namespace::{Entry, File, Folder, Ino, Namespace};
use crate::policy::detect::kind;
use crate::policy::layout::{self, MOST_BYTES};
use crate::policy::succession::Succession;
use crate::read::Reader;
use crate::{MIB, SMALL_FILE, Time};

/// Smaller files of tensors are samples as often as shards, unless their names say so.
const LEAST_SHARD: u64 = 128 * MIB;
/// How much of a folder is listed. A model's has few entries.
const MODEL_ENTRIES: usize = 1000;
const TABLE_ENTRIES: usize = 50_000;
const MOST_INDEXES: usize = 4;
const MOST_FOLDERS: usize = 64;
/// Of each table that is not open yet. Its reader's own window takes over from there.
const TABLE_WINDOW: u64 = 32 * MIB;

pub struct Siblings {
    namespace: Arc<Namespace>,
    reader: Arc<Reader>,
    folders: Mutex<HashMap<Ino, Tables>>,
}

/// A folder in which tables are being read.
struct Tables {
    /// The latest that was begun, and what has been read of it.
    latest: (File, BTreeSet<u32>),
    /// In name order. They are listed when a second one is begun.
    files: Option<Arc<[File]>>,
    succession: Succession,
}

impl Siblings {
    pub fn new(namespace: Arc<Namespace>, reader: Arc<Reader>) -> Arc<Self> {
        Arc::new(Self { namespace, reader, folders: Mutex::default() })
    }

    /// A listing of any age will do for a guess.
    async fn first_files(&self, folder: &Arc<Folder>, count: usize) -> Vec<File> {
        let entries = self.namespace.entries_since(folder, Time::NEVER);
        let mut listed = Vec::new();
        while let Ok(batch) = entries.from(listed.len(), count - listed.len()).await {
            let is_over = batch.is_empty();
            listed.extend(batch);
            if is_over || listed.len() >= count {
                break;
            }
        }
        let as_file = |entry| if let Entry::File(file) = entry { Some(file) } else { None };
        listed.into_iter().filter_map(as_file).collect()
    }

    /// The shards of a model from this one on, and then those before it.
    pub async fn shards(&self, shard: &File) -> Vec<File> {
        let mut names = layout::numbered_shards(shard.name());
        if names.is_empty() && shard.size() < LEAST_SHARD {
            return Vec::new();
        }
        let mut files = self.first_files(shard.folder(), MODEL_ENTRIES).await;
        let indexes = files.iter().filter(|file| layout::is_index(file.name()) && file.size() <= MOST_BYTES);
        for index in indexes.take(MOST_INDEXES).collect::<Vec<_>>() {
            let Ok(json) = self.reader.object(index).peek(0..index.size()).await else { continue };
            let listed = layout::shards_of_index(&json);
            if listed.iter().any(|name| name == shard.name()) {
                names = listed;
                break;
            }
        }
        let names: BTreeSet<_> = names.into_iter().collect();
        files.retain(|file| names.contains(file.name()) && !file.is_surcharged());
        // `layer-10` comes after `layer-9`.
        files.sort_by(|a, b| (a.name().len(), a.name()).cmp(&(b.name().len(), b.name())));
        let Some(own) = files.iter().position(|file| file.name() == shard.name()) else { return Vec::new() };
        files.rotate_left(own);
        files
    }

    /// These columns of a table are being read.
    pub async fn follow_columns(&self, table: &File, columns: BTreeSet<u32>) {
        let Some((before, earlier_columns)) = self.note_columns(table, columns.clone()) else { return };
        let folder = table.folder();
        let known = self.folders.lock().get(&folder.ino).and_then(|tables| tables.files.clone());
        let files = match known {
            Some(files) => files,
            None => {
                let listed = self.first_files(folder, TABLE_ENTRIES).await;
                listed.into_iter().filter(|file| kind(file.name()) == kind(table.name())).collect()
            }
        };
        let place_of = |table: &File| files.binary_search_by(|file| file.name().cmp(table.name())).ok();
        let next = {
            let mut folders = self.folders.lock();
            let (Some(tables), Some(place)) = (folders.get_mut(&folder.ino), place_of(table)) else {
                // The folder has changed since it was listed.
                folders.remove(&folder.ino);
                return;
            };
            if tables.files.replace(files.clone()).is_none()
                && let Some(first) = place_of(&before)
            {
                tables.succession.read(first);
            }
            tables.succession.read(place)
        };
        // This table has only just been begun, so the one before it tells more.
        let columns = &columns | &earlier_columns;
        let room = TABLE_WINDOW.min(self.reader.cache.capacity() / 64);
        let wanted = files.iter().take(next.end).skip(next.start).filter(|file| !file.is_surcharged());
        let large = wanted.filter(|file| file.size() > SMALL_FILE && !self.reader.has(file));
        let objects: Vec<_> = large.map(|file| self.reader.object(file)).collect();
        join_all(objects.iter().map(|object| object.fetch_columns(&columns, room))).await;
    }

    /// If this table has just been begun, this returns the one before it.
    fn note_columns(&self, table: &File, columns: BTreeSet<u32>) -> Option<(File, BTreeSet<u32>)> {
        let mut folders = self.folders.lock();
        let latest = (table.clone(), columns);
        let Some(tables) = folders.get_mut(&table.folder().ino) else {
            if folders.len() == MOST_FOLDERS {
                folders.clear();
            }
            folders.insert(table.folder().ino, Tables { latest, files: None, succession: Succession::default() });
            return None;
        };
        let before = std::mem::replace(&mut tables.latest, latest);
        (before.0.name() != table.name()).then_some(before)
    }
}
