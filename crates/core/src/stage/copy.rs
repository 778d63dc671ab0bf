//! Copies one version of one object. It is written under a hidden name, checked, and then renamed.

use std::fs::File;
use std::ops::Range;

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use feedfs_store::{Checksum, Hasher, Link, Meta};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::task::{JoinSet, spawn_blocking};

use super::manifest::{Digest, Record};
use super::tree::{Place, read_through};
use super::{Stage, Wanted};

use crate::policy::links::stays_inside;
use crate::transfer::Priority;
use crate::{Error, MIB, Result, SMALL_FILE};

const RANGE: u64 = 8 * MIB;
const PIECE: u64 = MIB;
/// How far downloads may run past the part of a file that is complete, and so how much an interruption can lose.
const RANGES_AHEAD: usize = 64;

/// The store's checksum of an object, and that of the bytes that have arrived.
struct Check(Checksum, Hasher);

impl Check {
    fn new(expected: Checksum) -> Self {
        let hasher = expected.algorithm.hasher();
        Self(expected, hasher)
    }

    fn finish(self) -> Result<()> {
        if self.1.finish() == self.0 { Ok(()) } else { Err(Error::Corrupt) }
    }
}

/// The hidden file of a large object.
struct Partial {
    file: File,
    /// The kernel lets one thread write to a file at a time, and the others would spin.
    writing: Mutex<()>,
}

impl Partial {
    /// A long write takes large blocks of free RAM for its pages. In a virtual machine those are the ones that the host
    /// has taken back, which are several times slower to touch.
    fn write(&self, offset: u64, bytes: &[u8]) -> std::io::Result<()> {
        const STEP: usize = 32 << 10;
        let _turn = self.writing.lock();
        (offset..).step_by(STEP).zip(bytes.chunks(STEP)).try_for_each(|(at, step)| self.file.write_all_at(step, at))
    }
}

impl Stage {
    pub(super) async fn copy_version(self: &Arc<Self>, wanted: &Wanted) -> Result<()> {
        let (key, meta) = (self.key(wanted), &wanted.meta);
        if meta.size > SMALL_FILE {
            return self.copy_large(wanted).await;
        }
        let link = match &meta.link {
            Link::Unknown => match self.transfers.head(&key).await?.ok_or(Error::Stale)? {
                head if head.marks_folder() => return Ok(()),
                head => head.meta.link,
            },
            known => known.clone(),
        };
        let (stage, path, mut record) = (self.clone(), wanted.path.clone(), Record::of(wanted));
        if let Link::To(target) = link {
            if !stays_inside(path.matches('/').count(), Path::new(&target)) {
                return Err(Error::Local(format!("it is a link to {target:?}, which is outside the folder")));
            }
            return spawn_blocking(move || stage.publish(&stage.tree.make_link(&path, &target)?, record)).await?;
        }
        let permit = self.transfers.admit(Priority::Planned, meta.size).await;
        // The download's permit stands for the memory too, so it is held until the bytes are written.
        let mut download = self.transfers.download(permit, &key, meta, 0..meta.size);
        let bytes = download.take(meta.size).await?;
        // The download has compared any other kind itself.
        let md5 = download.checksum().filter(|checksum| self.verifies && !checksum.is_dependable()).cloned();
        let modified = meta.modified;
        let write = move || {
            if md5.is_some_and(|md5| !md5.matches(&bytes)) {
                return Err(Error::Corrupt);
            }
            let place = stage.tree.place(&path)?;
            let written =
                place.create().and_then(|file| file.write_all_at(&bytes, 0).and_then(|()| stamp(&file, modified)));
            written.inspect_err(|_| place.discard())?;
            record.extend(Digest::of(&bytes));
            stage.publish(&place, record)
        };
        spawn_blocking(write).await??;
        self.outcome.lock().progress.bytes_done += meta.size;
        Ok(())
    }

    fn publish(&self, place: &Place, mut record: Record) -> Result<()> {
        // In this order, a crash can lose the note of a file but never leave a note on the wrong one.
        self.manifest.withdraw(&record)?;
        place.publish().inspect_err(|_| place.discard())?;
        record.is_whole = true;
        Ok(self.manifest.note(&record)?)
    }

    async fn copy_large(self: &Arc<Self>, wanted: &Wanted) -> Result<()> {
        let _turn = self.large_files.acquire().await;
        let (key, meta) = (Arc::<str>::from(self.key(wanted)), &wanted.meta);
        let (stage, path, partial) = (self.clone(), wanted.path.clone(), self.manifest.partial(wanted));
        let head = async { if self.verifies { self.transfers.head_with_checksum(&key).await } else { Ok(None) } };
        let blank = Record::of(wanted);
        let opening = spawn_blocking(move || Result::<_>::Ok(resume(stage.tree.place(&path)?, partial, blank)?));
        let (place, file, mut record) = opening.await??;
        let kept = record.length;
        self.outcome.lock().progress.bytes_done += kept;

        let (file, mut downloads) = (Arc::new(Partial { file, writing: Mutex::default() }), JoinSet::new());
        let fetch = |start: u64| {
            let (range, (done, ended)) = (start..meta.size.min(start + RANGE), tokio::sync::oneshot::channel());
            let (stage, key, meta, file) = (self.clone(), key.clone(), meta.clone(), file.clone());
            while downloads.try_join_next().is_some() {}
            downloads.spawn(async move { done.send(stage.fetch(&key, &meta, file, range).await) });
            async { ended.await.unwrap_or(Err(Error::Abandoned)) }
        };
        let fetched = stream::iter((kept..meta.size).step_by(RANGE as usize)).map(fetch).buffered(RANGES_AHEAD);
        let mut fetched = std::pin::pin!(fetched.peekable());
        let (head, _) = tokio::join!(head, fetched.as_mut().peek());
        let expected = head?.filter(|head| head.meta.version == meta.version).and_then(|head| head.checksum);
        let (mut check, mut checked) = (expected.map(Check::new), 0);

        let mut complete = stream::iter([Ok(Digest::default())]).chain(fetched);
        while let Some(digest) = complete.try_next().await? {
            record.extend(digest);
            let (stage, file) = (self.clone(), file.clone());
            let note = move || {
                // The store's checksum needs the bytes in order, so they are read back, from the page cache.
                if let Some(Check(_, hasher)) = &mut check {
                    read_through(&file.file, checked..record.length, |bytes| hasher.update(bytes))?;
                }
                stage.manifest.note(&record).map(|()| check)
            };
            (check, checked) = (spawn_blocking(note).await??, record.length);
        }
        let (stage, file, modified) = (self.clone(), file.clone(), meta.modified);
        let finish = move || {
            check.map_or(Ok(()), Check::finish).inspect_err(|_| place.discard())?;
            stamp(&file.file, modified)?;
            stage.publish(&place, record)
        };
        spawn_blocking(finish).await?
    }

    async fn fetch(&self, key: &str, meta: &Meta, file: Arc<Partial>, range: Range<u64>) -> Result<Digest> {
        let permit = self.transfers.admit(Priority::Ahead, PIECE).await;
        let mut download = self.transfers.download(permit, key, meta, range.clone());
        let mut digest = Digest::default();
        for offset in range.clone().step_by(PIECE as usize) {
            let (bytes, file) = (download.take(PIECE.min(range.end - offset)).await?, file.clone());
            self.outcome.lock().progress.bytes_done += bytes.len() as u64;
            digest.update(&bytes);
            spawn_blocking(move || file.write(offset, &bytes)).await??;
        }
        Ok(digest)
    }
}

/// Opens the hidden file, with the record of what an earlier run left intact in it, or else with `blank`.
fn resume(place: Place, partial: Option<Record>, blank: Record) -> std::io::Result<(Place, File, Record)> {
    let kept = partial.and_then(|record| Some((place.reopen().ok().filter(|file| record.matches(file))?, record)));
    let (file, record) = kept.map_or_else(|| place.create().map(|file| (file, blank)), Ok)?;
    Ok((place, file, record))
}

fn stamp(file: &File, modified: i64) -> std::io::Result<()> {
    file.set_modified(std::time::UNIX_EPOCH + std::time::Duration::from_secs(modified.max(0) as u64))
}
