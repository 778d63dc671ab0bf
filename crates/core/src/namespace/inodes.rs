//! The inodes that the kernel knows. They are counted by block, so a million of them take a thousand entries.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::entry::{Entry, Folder, Ino};

pub struct Inodes {
    root: Arc<Folder>,
    /// One entry of each block, and the lookups of the whole block that the kernel has yet to forget.
    blocks: Mutex<HashMap<u64, (Entry, u64)>>,
}

impl Inodes {
    pub fn new(root: Arc<Folder>) -> Self {
        Self { root, blocks: Mutex::default() }
    }

    pub fn remember(&self, entry: &Entry) {
        self.blocks.lock().entry(entry.ino().block()).or_insert_with(|| (entry.clone(), 0)).1 += 1;
    }

    pub fn forget(&self, ino: Ino, lookups: u64) {
        let mut blocks = self.blocks.lock();
        if let Some((_, count)) = blocks.get_mut(&ino.block()) {
            *count = count.saturating_sub(lookups);
            if *count == 0 {
                blocks.remove(&ino.block());
            }
        }
    }

    pub fn get(&self, ino: Ino) -> Option<Entry> {
        if ino == Ino::ROOT {
            return Some(Entry::Folder(self.root.clone()));
        }
        match &self.blocks.lock().get(&ino.block())?.0 {
            Entry::File(file) => file.sibling(ino).map(Entry::File),
            folder => Some(folder.clone()),
        }
    }
}
