//! What the destination held when the run began.

use std::collections::{HashMap, HashSet};

use feedfs_store::{Item, Meta, folder_of};
use futures::future::join_all;

use crate::stage::manifest::name;
use crate::transfer::Transfers;
use crate::{Error, Result};

/// So few paths are asked for one by one, which takes one round trip however much else the destination holds.
const MOST_LOOKED_UP: usize = 64;

/// By the hashes of their paths.
#[derive(Default)]
pub struct Holdings {
    objects: HashMap<u128, Meta>,
    folders: HashSet<u128>,
}

/// The folders that hold a path, from the top down, each with its last `/`.
pub fn folders_above(path: &str) -> impl DoubleEndedIterator<Item = &str> {
    path.match_indices('/').map(|(slash, _)| &path[..=slash])
}

pub fn folder_in_the_way() -> Error {
    Error::Local("the destination has a folder of this name".into())
}

pub fn file_in_the_way(name: &str) -> Error {
    Error::Local(format!("the destination has a file or a link at {name:?}, not a folder"))
}

impl Holdings {
    /// With `paths`, it may know of no others.
    pub async fn of(transfers: &Transfers, prefix: &str, paths: Option<&[String]>) -> Result<Self> {
        let mut holdings = Self::default();
        if let Some(paths) = paths.filter(|paths| paths.len() <= MOST_LOOKED_UP) {
            holdings.look_up(transfers, prefix, paths).await;
            return Ok(holdings);
        }
        let take = |items: Vec<Item>| {
            items.into_iter().for_each(|item| holdings.add(prefix, item));
            true
        };
        transfers.list_tree(prefix, take).await?;
        Ok(holdings)
    }

    /// A path whose look-up fails is taken to be missing. If it is not, its upload finds out.
    async fn look_up(&mut self, transfers: &Transfers, prefix: &str, paths: &[String]) {
        let spellings: HashSet<_> = paths.iter().flat_map(|path| [path, path.trim()]).collect();
        let valid = spellings.into_iter().filter(|path| crate::stage::tree::check(path).is_ok());
        let keys: Vec<_> = valid.map(|path| format!("{prefix}{path}")).collect();
        let heads = join_all(keys.iter().map(|key| transfers.head(key))).await;
        for (key, head) in keys.into_iter().zip(heads) {
            if let Some(head) = head.ok().flatten().filter(|head| !head.marks_folder()) {
                self.objects.insert(name(&key[prefix.len()..]), head.meta);
            }
        }
    }

    fn add(&mut self, prefix: &str, Item { key, meta }: Item) {
        let Some(path) = key.strip_prefix(prefix) else { return };
        for folder in folders_above(path).rev() {
            // Those above a known folder are known too.
            if !self.folders.insert(name(folder)) {
                break;
            }
        }
        if let Some(meta) = meta.filter(|_| folder_of(path) != path) {
            self.objects.insert(name(path), meta);
        }
    }

    pub fn object(&self, path: &str) -> Option<&Meta> {
        self.objects.get(&name(path))
    }

    /// Why a new name at this path would be both a file and a folder. A mount shows only the folder.
    pub fn clash(&self, path: &str, is_folder: bool) -> Option<Error> {
        if !is_folder && self.has_folder(path) && self.object(path).is_none() {
            return Some(folder_in_the_way());
        }
        let above = folders_above(path).map(|folder| folder.trim_end_matches('/'));
        let mut new_folders = above.chain(is_folder.then_some(path)).filter(|folder| !self.has_folder(folder));
        // Some tools mark a folder with an empty object of its name.
        new_folders.find(|folder| self.object(folder).is_some_and(|object| object.size > 0)).map(file_in_the_way)
    }

    pub fn has_folder(&self, path: &str) -> bool {
        self.folders.contains(&name(&format!("{path}/")))
    }
}
