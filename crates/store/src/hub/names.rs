//! What listings have shown of a commit. It never changes, so nothing is asked twice and no name expires.
//!
//! The Hub lists in an order of its own and cannot look up one name. So a folder is listed to its end, and then its
//! lookups and its pages, in byte order, are answered from here.

use std::collections::{BTreeMap, HashSet};
use std::ops::Bound;

use crate::{Algorithm, Checksum, Item, Link, ListFrom, ListRequest, Meta, Page, Version, folder_of};

/// A file's content.
#[derive(Clone, Copy, Debug)]
pub struct Blob {
    pub size: u64,
    pub hash: Hash,
}

#[derive(Clone, Copy, Debug)]
pub enum Hash {
    /// Of a file that is in git itself.
    Git([u8; 20]),
    /// The SHA-256 of a file that is kept beside git, and is served from another host.
    Large([u8; 32]),
}

impl Blob {
    fn digest(&self) -> (Algorithm, &[u8]) {
        match &self.hash {
            Hash::Git(digest) => (Algorithm::GitBlob(self.size), digest),
            Hash::Large(digest) => (Algorithm::Sha256, digest),
        }
    }

    pub fn checksum(&self) -> Option<Checksum> {
        let (algorithm, digest) = self.digest();
        Checksum::new(algorithm, digest.into())
    }

    /// The version is the hash, so every revision that has these bytes finds them in the cache.
    pub fn meta(&self, modified: i64) -> Meta {
        let version = Version(hex::encode(self.digest().1));
        Meta { size: self.size, modified, version, surcharged: false, link: Link::No }
    }
}

/// What one listing covers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scope {
    /// Empty, or ending in `/`.
    pub folder: String,
    pub deep: bool,
}

#[derive(Default)]
pub struct Names {
    /// A folder's key ends in `/`, and it has no blob.
    entries: BTreeMap<Box<str>, Option<Blob>>,
    complete: HashSet<Scope>,
}

fn parent(folder: &str) -> Option<&str> {
    folder.strip_suffix('/').map(folder_of)
}

impl Names {
    pub fn add(&mut self, key: &str, blob: Option<Blob>) {
        assert_eq!(key.ends_with('/'), blob.is_none(), "only a folder's key ends in a slash");
        self.entries.insert(key.into(), blob);
        // A deep listing need not name the folders.
        let mut above = Some(folder_of(key.trim_end_matches('/')));
        while let Some(folder) = above.filter(|folder| !folder.is_empty() && !self.entries.contains_key(*folder)) {
            self.entries.insert(folder.into(), None);
            above = parent(folder);
        }
    }

    pub fn complete(&mut self, scope: Scope) {
        self.complete.insert(scope);
    }

    pub fn file(&self, key: &str) -> Option<Blob> {
        self.entries.get(key).copied().flatten()
    }

    pub fn has_folder(&self, folder: &str) -> bool {
        self.entries.contains_key(folder)
    }

    /// Whether a listing of this would show nothing new.
    pub fn knows(&self, Scope { folder, deep }: &Scope) -> bool {
        let is_complete = |folder: &str, deep| self.complete.contains(&Scope { folder: folder.into(), deep });
        let is_absent =
            |folder: &str| !self.has_folder(folder) && parent(folder).is_some_and(|up| is_complete(up, false));
        let mut upwards = std::iter::successors(Some(folder.as_str()), |folder| parent(folder));
        is_complete(folder, *deep) || upwards.any(|folder| is_complete(folder, true) || is_absent(folder))
    }

    /// A page of a listing that it knows. A token is the last key of the page before.
    pub fn page(&self, request: &ListRequest, modified: i64) -> Page {
        let after = match &request.from {
            ListFrom::Start => &request.prefix,
            ListFrom::After(key) | ListFrom::Token(key) => key.max(&request.prefix),
        };
        let mut keys = std::iter::successors(self.next(request, after), |(key, _)| self.next(request, key));
        let item =
            |(key, blob): (&str, Option<Blob>)| Item { key: key.into(), meta: blob.map(|blob| blob.meta(modified)) };
        let items: Vec<_> = keys.by_ref().take(request.limit.max(1)).map(item).collect();
        let next = keys.next().and(items.last()).map(|last| last.key.clone());
        Page { items, next, ..Page::default() }
    }

    fn next(&self, request: &ListRequest, after: &str) -> Option<(&str, Option<Blob>)> {
        // "0" is the character after "/", so this is the first key that is not in the folder.
        let past =
            after.strip_suffix('/').filter(|_| !request.deep && after != request.prefix).map(|name| format!("{name}0"));
        let start = past.as_deref().map_or(Bound::Excluded(after), Bound::Included);
        let later = self.entries.range::<str, _>((start, Bound::Unbounded)).map(|(key, blob)| (&**key, *blob));
        later.take_while(|(key, _)| key.starts_with(&request.prefix)).find(|(_, blob)| blob.is_some() || !request.deep)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names() -> Names {
        let mut names = Names::default();
        for key in ["d/z", "d/a0", "d/a/x/1", "d/a.txt", "d/a/2", "e", "c"] {
            names.add(key, Some(Blob { size: 1, hash: Hash::Git([0; 20]) }));
        }
        names
    }

    fn listed(prefix: &str, deep: bool, limit: usize) -> String {
        let mut request = ListRequest { prefix: prefix.into(), deep, from: ListFrom::Start, limit };
        let mut keys = Vec::new();
        loop {
            let page = names().page(&request, 0);
            keys.extend(page.items.into_iter().map(|item| item.key));
            let Some(token) = page.next else { return keys.join(" ") };
            request.from = ListFrom::Token(token);
        }
    }

    #[test]
    fn pages_of_any_length_add_up_to_the_listing_in_byte_order() {
        for limit in [1, 2, 1000] {
            assert_eq!(listed("", false, limit), "c d/ e");
            assert_eq!(listed("d/", false, limit), "d/a.txt d/a/ d/a0 d/z");
            assert_eq!(listed("d/", true, limit), "d/a.txt d/a/2 d/a/x/1 d/a0 d/z");
            assert_eq!(listed("e/", true, limit), "");
        }
    }

    #[test]
    fn a_listing_answers_for_what_it_covers_and_for_the_folders_that_it_lacks() {
        let scope = |folder: &str, deep| Scope { folder: folder.into(), deep };
        let mut names = names();
        names.complete(scope("", false));
        assert!(
            names.knows(&scope("", false)) && names.knows(&scope("e/", false)) && names.knows(&scope("f/g/", true))
        );
        assert!(!names.knows(&scope("", true)) && !names.knows(&scope("d/", false)));
        names.complete(scope("d/", true));
        assert!(names.knows(&scope("d/", false)) && names.knows(&scope("d/a/x/", true)));
    }
}
