//! Finding names, one at a time or a folder's worth.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Fs;
use super::attributes::Node;
use crate::namespace::{Entry, Folder, Ino, Sighting};
use crate::{Error, KIB, Result, Time};

pub const LONGEST_NEW_NAME: usize = 255;
/// A file that is this small and this young may be a status file that another machine keeps replacing.
const NOTE_SIZE: u64 = 64 * KIB;
const YOUNG_SECONDS: i64 = 5;
const MOST_VERSIONS_LOST: u32 = 8;
/// "." and "..".
const DOTS: u64 = 2;

pub enum Found {
    Node(Node),
    /// That may be remembered for this long.
    Absent(Duration),
}

/// Part of an open folder. An empty one is its end.
pub struct Page {
    fs: Arc<Fs>,
    folder: Arc<Folder>,
    offset: u64,
    /// Each with its place in the snapshot.
    entries: Vec<(usize, Entry)>,
    scan_lease: Duration,
}

impl Page {
    /// Offers each name, with the offset that follows it, until `take` refuses one. Those that it takes count as
    /// lookups, apart from the dots.
    pub fn hand_over(self, mut take: impl FnMut(&str, u64, &Node) -> bool) {
        let Self { fs, folder, offset, entries, scan_lease } = self;
        let dots = [(".", folder.clone()), ("..", folder.parent.clone().unwrap_or(folder))];
        for (next, (name, folder)) in (1..).zip(dots).skip(offset as usize) {
            take(name, next, &Node { attributes: fs.attributes_of(&Entry::Folder(folder)), valid_for: Duration::ZERO });
        }
        for (index, entry) in entries {
            if !take(
                entry.name(),
                DOTS + index as u64 + 1,
                &fs.leased_node(&entry, fs.namespace.lease(&entry, scan_lease)),
            ) {
                return fs.forget(entry.ino(), 1);
            }
        }
    }
}

impl Fs {
    /// The kernel may still hold a folder that another has replaced, as after a rename whose caller was killed. Names
    /// are then found in the new one, so that each is one inode by either way.
    async fn present_folder(&self, ino: Ino) -> Result<Arc<Folder>> {
        let folder = self.folder(ino)?;
        if !folder.is_gone() {
            return Ok(folder);
        }
        let path = &folder.prefix[self.namespace.root.prefix.len()..];
        match Box::pin(self.namespace.resolve(path)).await {
            Ok(Entry::Folder(present)) => Ok(present),
            Ok(Entry::File(_)) | Err(Error::NotFound | Error::NotFolder) => Ok(folder),
            Err(error) => Err(error),
        }
    }

    async fn is_making(&self, folder: &Arc<Folder>, name: &str, thread: u32) -> bool {
        let Some(writer) = &self.writer else { return false };
        self.namespace.known(folder, name).is_none() && writer.surroundings.processes.is_making(thread, name).await
    }

    pub async fn lookup(&self, parent: Ino, name: &str, thread: u32) -> Result<Found> {
        self.wait_for_orphaned_change(parent, name).await;
        let mut versions_lost = 0;
        loop {
            let folder = self.present_folder(parent).await?;
            let is_renaming =
                || self.writer.as_ref().is_some_and(|writer| writer.surroundings.processes.is_renaming(thread));
            let is_making = self.is_making(&folder, name, thread).await;
            let outcome = if is_making && self.namespace.presume_free(&folder, name, thread) {
                Ok(Sighting { entry: None, lease: Duration::ZERO })
            } else {
                self.namespace.sight(&folder, name, thread, is_renaming).await
            };
            if is_making && matches!(outcome, Ok(Sighting { entry: None, .. })) {
                self.namespace.found_free(thread);
            }
            // It has been renamed or replaced meanwhile, so the index has not taken the answer in.
            if folder.is_gone() && !Arc::ptr_eq(&folder, &self.present_folder(parent).await?) {
                continue;
            }
            let Sighting { entry, lease } = outcome?;
            // The kernel repeats an open only once, which is not enough for a file that is replaced all the time.
            if let Some(Entry::File(file)) = &entry
                && versions_lost < MOST_VERSIONS_LOST
                && file.size() <= NOTE_SIZE
                && Time::now().seconds() - file.meta().modified < YOUNG_SECONDS
                && matches!(self.secure_bytes(file).await, Err(Error::Stale))
            {
                versions_lost += 1;
                continue;
            }
            return match entry {
                Some(entry) => Ok(Found::Node(self.leased_node(&entry, lease))),
                None if name.len() > LONGEST_NEW_NAME => Err(Error::NameTooLong),
                None => Ok(self.find_kept(&folder, name, thread).unwrap_or(Found::Absent(lease))),
            };
        }
    }

    pub fn forget(&self, ino: Ino, lookups: u64) {
        self.inodes.forget(ino, lookups);
    }

    /// Opening lists nothing, since programs open folders for other reasons too.
    pub async fn open_folder(&self, ino: Ino, thread: u32) -> Result<u64> {
        let folder = self.folder(ino)?;
        self.namespace.reach(&Entry::Folder(folder.clone()), thread).await?;
        self.namespace.note_opening(&folder, thread);
        Ok(self.next_handle.fetch_add(1, Relaxed))
    }

    /// Up to `count` entries of the handle's snapshot from `offset` on. An offset of 0 takes a new snapshot.
    pub async fn read_folder(
        self: &Arc<Self>,
        ino: Ino,
        handle: u64,
        offset: u64,
        count: usize,
        thread: u32,
    ) -> Result<Page> {
        let folder = self.present_folder(ino).await?;
        let earlier = if offset == 0 { None } else { self.folders.lock().get(&handle).cloned() };
        let snapshot = match earlier {
            Some(snapshot) => snapshot,
            None => Arc::new(self.namespace.entries(&folder, thread).await),
        };
        self.folders.lock().insert(handle, snapshot.clone());
        let mut first = offset.saturating_sub(DOTS) as usize;
        loop {
            let batch = snapshot.from(first, count).await?;
            let folder = self.present_folder(ino).await?;
            let batch = self.namespace.current(&folder, batch).await?;
            let length = batch.len();
            let entries: Vec<_> = (first..).zip(batch).filter_map(|(index, entry)| Some((index, entry?))).collect();
            if length == 0 || !entries.is_empty() {
                let scan_lease = self.namespace.scan_lease(thread, entries.len());
                return Ok(Page { fs: self.clone(), folder, offset, entries, scan_lease });
            }
            first += length;
        }
    }

    pub fn release_folder(&self, handle: u64) {
        self.folders.lock().remove(&handle);
    }
}
