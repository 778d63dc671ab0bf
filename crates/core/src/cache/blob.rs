//! One open cache entry. A new one is only a reservation, and gets its file at its first write.
//!
//! An entry's content is fixed by its name, so any number of mounts may write to it at once: they write the same bytes.
//!
//! A direct write has the kernel drop the pages of its range, and that fails for pages that share a folio with another
//! write's. Their zeros would then be read as data. So no page of a range that is yet to be written may be in the page
//! cache: direct writes cover whole pages, and the kernel does not read ahead in an unfinished entry.

use std::fs::File;
use std::io::{self, IoSlice};
use std::num::NonZero;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::Mutex;
use rustix::fs::{Advice, OFlags, fadvise};

use super::sums::{self, Extent, Sums};
use super::table::{BLOCK, Record};
use super::volume::{Volume, unlink};
use super::{Cache, Id, Presence, Room};
use crate::policy::writing_way::Way;
use crate::private::private_file;
use crate::{KIB, SMALL_FILE};

/// The largest page, and the largest block of a file system.
const DIRECT_GRAIN: u64 = 64 * KIB;

pub struct Blob {
    volume: Arc<Volume>,
    /// As it was when the entry was opened.
    record: Record,
    file: OnceLock<File>,
    size: u64,
    fully_reserved: AtomicBool,
    /// It has reserved the entry, and has yet to give it anything that others could use.
    is_blank: AtomicBool,
    /// The kernel lets one thread write to a file at a time, and the others would spin.
    writing: Mutex<()>,
}

/// The blocks that `bytes` of a file take. A large file also pays for its checksums.
fn charge(size: u64, bytes: u64) -> u32 {
    let sums = if size > SMALL_FILE { bytes / 200 + BLOCK } else { 0 };
    (bytes + sums).div_ceil(BLOCK).try_into().unwrap_or(u32::MAX)
}

pub fn full_charge(size: u64) -> u64 {
    u64::from(charge(size, size)) * BLOCK
}

fn write_all(file: &File, mut offset: u64, pieces: &[&[u8]]) -> io::Result<()> {
    let mut slices: Vec<_> = pieces.iter().map(|piece| IoSlice::new(piece)).collect();
    let mut left = &mut slices[..];
    while !left.is_empty() {
        let written = rustix::io::pwritev(file, left, offset)?;
        IoSlice::advance_slices(&mut left, written);
        offset += written as u64;
    }
    Ok(())
}

impl Blob {
    fn new(volume: &Arc<Volume>, record: Record, file: OnceLock<File>, size: u64) -> Self {
        Self {
            volume: volume.clone(),
            record,
            file,
            size,
            fully_reserved: AtomicBool::new(record.blocks >= charge(size, size)),
            is_blank: AtomicBool::new(record.presence == Presence::Reserved),
            writing: Mutex::default(),
        }
    }

    pub(super) fn open(volume: &Arc<Volume>, id: Id, size: u64) -> Option<Self> {
        let record = volume.record(id).filter(|record| record.presence != Presence::Reserved)?;
        let file = match private_file().open(volume.path(&record)) {
            Ok(file) => file,
            Err(error) => {
                if error.kind() == io::ErrorKind::NotFound {
                    volume.discard(&record);
                }
                return None;
            }
        };
        file.try_lock_shared().ok()?;
        // Read directly by the kernel, a file of another length would look like the object.
        let length = file.metadata().ok()?.len();
        if length > size || (length < size && record.presence >= Presence::Complete) {
            tracing::warn!("the cache file {} has the wrong length; fetching it again", volume.path(&record).display());
            volume.discard(&record);
            return None;
        }
        if size > SMALL_FILE && record.presence == Presence::Partial {
            fadvise(&file, 0, None, Advice::Random).ok()?;
        }
        volume.touch(id);
        Some(Self::new(volume, record, file.into(), size))
    }

    pub(super) fn create(volume: &Arc<Volume>, id: Id, size: u64, bytes: u64, room: Room) -> Option<Self> {
        let record = Record::reserved(id, charge(size, bytes));
        volume.add(record, room).then(|| Self::new(volume, record, OnceLock::new(), size))
    }

    fn path(&self) -> PathBuf {
        self.volume.path(&self.record)
    }

    fn file(&self) -> io::Result<&File> {
        self.file.get().ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    /// The caller has the turn to write.
    fn file_to_write(&self) -> io::Result<&File> {
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        let path = self.path();
        let create = || private_file().create_new(true).open(&path);
        let file = create().or_else(|_| self.volume.prepare(&path).and_then(|()| create()))?;
        let file = self.file.get_or_init(|| file);
        file.try_lock_shared()?;
        if self.size > SMALL_FILE {
            file.set_len(self.size)?;
            fadvise(file, 0, None, Advice::Random)?;
            // The file comes before its record, so that no mount finds a record without a file.
            self.enter(|record| record.presence = Presence::Partial)?;
        }
        Ok(file)
    }

    fn enter(&self, update: impl FnOnce(&mut Record)) -> io::Result<()> {
        if !self.volume.update(&self.record, update) {
            return Err(io::Error::new(io::ErrorKind::AlreadyExists, "another mount has made the same entry"));
        }
        self.is_blank.store(false, Relaxed);
        Ok(())
    }

    /// Makes an entry of a whole file that will never be written to again. It is linked if it is on the same disk.
    pub(super) fn adopt(volume: &Arc<Volume>, id: Id, from: &Path, sums: &Sums) -> io::Result<()> {
        let Some(blob) = Self::create(volume, id, sums.size, sums.size, Room::ANY) else { return Ok(()) };
        let extents: Vec<_> = sums.extents.iter().map(|extent| extent.toggled(id)).collect();
        let path = blob.path();
        let add = || {
            volume.prepare(&path)?;
            std::fs::hard_link(from, &path).or_else(|_| std::fs::copy(from, &path).map(drop))?;
            if sums.size > SMALL_FILE {
                sums::append(&path, &extents)?;
            }
            blob.seal(extents.first().map_or(0, |extent| extent.checksum))
        };
        add().inspect_err(|_| unlink(&path))
    }

    fn seal(&self, checksum: u64) -> io::Result<()> {
        self.enter(|record| {
            record.checksum = checksum;
            record.presence = Presence::Verified;
        })
    }

    /// The object has been renamed, so its bytes, which must be verified, become those of another entry.
    pub fn move_to(&self, cache: &Cache, id: Id) {
        // A rename would wait for a copy to another disk.
        if cache.volume(id).is_some_and(|volume| volume.device == self.volume.device) {
            let extents = self.extents().iter().map(|extent| extent.toggled(self.record.id)).collect();
            cache.adopt(id, &self.path(), &Sums { size: self.size, extents });
        }
        // At once, even if it is open: a file with two entries could not be taken over.
        self.volume.discard(&self.record);
    }

    /// Takes the file out of the cache so that it can be written to, unless anyone else has it open. `id` is that of
    /// the object's present name.
    pub fn take_over(&self, cache: &Cache, id: Id) -> io::Result<Option<File>> {
        let file = self.file()?;
        if file.try_lock().is_err() {
            // A refusal also drops the lock that was held. If that is refused too, the file is being evicted.
            let _ = file.try_lock_shared();
            return Ok(None);
        }
        if let Some(volume) = cache.volume(id)
            && let Some(record) = volume.record(id)
        {
            volume.discard(&record);
        }
        // Another name for it would give others our bytes as the object's.
        if file.metadata()?.nlink() > 0 {
            let _ = file.try_lock_shared();
            return Ok(None);
        }
        file.try_clone().map(Some)
    }

    pub fn is_verified(&self) -> bool {
        self.record.presence == Presence::Verified
    }

    /// Whether the cache no longer has this file for the entry.
    pub fn is_displaced(&self) -> bool {
        self.volume.table.get(self.record.id).is_none_or(|record| record.salt != self.record.salt)
    }

    pub fn is_fully_reserved(&self) -> bool {
        self.fully_reserved.load(Relaxed)
    }

    /// Reserves space for `bytes` more, up to the whole file.
    pub fn reserve(&self, bytes: u64, room: Room) -> bool {
        if self.is_fully_reserved() {
            return true;
        }
        let most = charge(self.size, self.size);
        let Some(blocks) = self.volume.grow(&self.record, charge(self.size, bytes), most, room) else { return false };
        self.fully_reserved.fetch_or(blocks == most, Relaxed);
        true
    }

    /// What the file is said to hold. Extents may overlap.
    pub fn extents(&self) -> Vec<Extent> {
        if self.size > SMALL_FILE {
            return sums::read(&self.path(), self.size);
        }
        let whole = Extent { range: 0..self.size, checksum: self.record.checksum };
        (self.record.presence >= Presence::Complete).then_some(whole).into_iter().collect()
    }

    /// Writes pieces that follow each other into reserved space. A small file is one piece, and none is longer.
    pub fn write(&self, offset: u64, pieces: &[&[u8]]) -> io::Result<()> {
        let mut extents: Vec<Extent> = Vec::new();
        for piece in pieces {
            let start = extents.last().map_or(offset, |last| last.range.end);
            extents.push(Extent::of(start, piece).toggled(self.record.id));
        }
        let _turn = self.writing.lock();
        let file = self.file_to_write()?;
        let is_direct = self.may_write_directly(offset, pieces) && self.write_directly(offset, pieces).is_ok();
        if !is_direct {
            write_all(file, offset, pieces)?;
        }
        if self.size <= SMALL_FILE { self.seal(extents[0].checksum) } else { sums::append(&self.path(), &extents) }
    }

    fn may_write_directly(&self, offset: u64, pieces: &[&[u8]]) -> bool {
        // The holes of a damaged entry, or of another mount's, may have been read into the page cache.
        let is_own = self.size > SMALL_FILE && self.record.presence == Presence::Reserved;
        let is_aligned = |piece: &&[u8]| {
            (piece.len() as u64).is_multiple_of(DIRECT_GRAIN) && piece.as_ptr().addr().is_multiple_of(BLOCK as usize)
        };
        let are_aligned = offset.is_multiple_of(DIRECT_GRAIN) && pieces.iter().all(is_aligned);
        is_own && are_aligned && self.volume.disk.way() == Way::Direct
    }

    fn write_directly(&self, offset: u64, pieces: &[&[u8]]) -> io::Result<()> {
        let file = private_file().custom_flags(OFlags::DIRECT.bits() as i32).open(self.path())?;
        let bytes = pieces.iter().map(|piece| piece.len() as u64).sum();
        self.volume.disk.direct(bytes, || write_all(&file, offset, pieces))
    }

    /// These bytes, which it holds, are about to be read.
    pub fn expect(&self, range: &Range<u64>) {
        let is_left_to_kernel = self.record.presence >= Presence::Complete;
        if let (Some(file), Some(length)) = (self.file.get(), NonZero::new(range.end.saturating_sub(range.start)))
            && !is_left_to_kernel
        {
            let _ = fadvise(file, range.start, Some(length), Advice::WillNeed);
        }
    }

    /// The page cache need not hold these bytes for this file.
    pub fn forget_pages(&self, range: &Range<u64>) {
        if let (Some(file), Some(length)) = (self.file.get(), NonZero::new(range.end - range.start)) {
            let _ = fadvise(file, range.start, Some(length), Advice::DontNeed);
        }
    }

    /// Reads bytes that this mount has written or checked.
    pub fn read(&self, range: &Range<u64>) -> io::Result<Bytes> {
        let file = self.file()?;
        let length = (range.end - range.start) as usize;
        let mut bytes = Vec::with_capacity(length);
        feedfs_store::read_onto(file, range.start, length, &mut bytes)?;
        Ok(bytes.into())
    }

    pub fn read_and_check(&self, extent: &Extent) -> io::Result<Bytes> {
        let bytes = self.read(&extent.range)?;
        let is_intact = Extent::of(extent.range.start, &bytes).toggled(self.record.id) == *extent;
        if is_intact { Ok(bytes) } else { Err(io::Error::other("its checksum does not match")) }
    }

    /// This mount has now written or checked every byte.
    pub fn mark_verified(&self) {
        self.volume.update(&self.record, |record| record.presence = Presence::Verified);
    }

    /// Some of it could not be read, so it must not be handed to the kernel.
    pub fn mark_damaged(&self) {
        self.volume.update(&self.record, |record| record.presence = Presence::Partial);
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        match (*self.is_blank.get_mut(), self.file.get()) {
            (true, Some(_)) => self.volume.discard(&self.record),
            (true, None) => self.volume.forget(&self.record),
            (false, _) => {}
        }
    }
}

impl AsFd for Blob {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.get().expect("only a verified entry is handed to the kernel").as_fd()
    }
}
