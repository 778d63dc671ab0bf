//! Copies one version of one object. It is written under a hidden name, checked, and then renamed.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use feedfs_store::{Checksum, Hasher, Link, Meta};
use futures::{StreamExt, TryStreamExt, stream};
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

/// The store's checksum, and feedfs's own for the manifest.
struct Sums {
    expected: Option<(Checksum, Hasher)>,
    own: Digest,
}

impl Sums {
    fn new(expected: Option<Checksum>) -> Self {
        Self { expected: expected.map(|sum| (sum.clone(), sum.algorithm.hasher())), own: Digest::default() }
    }

    fn update(&mut self, bytes: &[u8]) {
        self.own.update(bytes);
        self.expected.iter_mut().for_each(|(_, hasher)| hasher.update(bytes));
    }

    fn finish(self) -> Result<u64> {
        let is_intact = self.expected.is_none_or(|(expected, hasher)| hasher.finish() == expected);
        if is_intact { Ok(self.own.value()) } else { Err(Error::Corrupt) }
    }
}

impl Stage {
    pub(super) async fn copy_version(self: &Arc<Self>, wanted: &Wanted) -> Result<()> {
        let (key, meta) = (self.key(wanted), &wanted.meta);
        if meta.size > SMALL_FILE {
            return self.copy_large(wanted).await;
        }
        let link = match &meta.link {
            Link::Unknown => self.transfers.head(&key).await?.ok_or(Error::Stale)?.meta.link,
            known => known.clone(),
        };
        let (stage, path, mut record) = (self.clone(), wanted.path.clone(), Record::of(wanted));
        if let Link::To(target) = link {
            if !stays_inside(path.matches('/').count(), Path::new(&target)) {
                return Err(Error::Local(format!("it is a link to {target:?}, which is outside the folder")));
            }
            return spawn_blocking(move || stage.publish(&stage.tree.make_link(&path, &target)?, record)).await?;
        }
        let permit = self.transfers.admit(Priority::Speculative, meta.size).await;
        // The download's permit stands for the memory too, so it is held until the bytes are written.
        let mut download = self.transfers.download(permit, &key, meta, 0..meta.size);
        let bytes = download.take(meta.size).await?;
        let (mut sums, modified) = (Sums::new(download.checksum().filter(|_| self.verifies).cloned()), meta.modified);
        let write = move || {
            sums.update(&bytes);
            let (checksum, place) = (sums.finish()?, stage.tree.place(&path)?);
            let written =
                place.create().and_then(|file| file.write_all_at(&bytes, 0).and_then(|()| stamp(&file, modified)));
            written.inspect_err(|_| place.discard())?;
            record.checksum = checksum;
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
        let head = async { if self.verifies { self.transfers.head(&key).await } else { Ok(None) } };
        let opening = spawn_blocking(move || Result::<_>::Ok(resume(stage.tree.place(&path)?, partial)?));
        let (place, file, kept) = opening.await??;
        self.outcome.lock().progress.bytes_done += kept;

        let (file, mut downloads) = (Arc::new(file), JoinSet::new());
        let fetch = |start: u64| {
            let (range, (done, ended)) = (start..meta.size.min(start + RANGE), tokio::sync::oneshot::channel());
            let (stage, key, meta, file) = (self.clone(), key.clone(), meta.clone(), file.clone());
            while downloads.try_join_next().is_some() {}
            downloads
                .spawn(async move { done.send(stage.fetch(&key, &meta, file, range.clone()).await.map(|()| range)) });
            async { ended.await.unwrap_or(Err(Error::Abandoned)) }
        };
        let fetched = stream::iter((kept..meta.size).step_by(RANGE as usize)).map(fetch).buffered(RANGES_AHEAD);
        let mut fetched = std::pin::pin!(fetched.peekable());
        let (head, _) = tokio::join!(head, fetched.as_mut().peek());
        let mut sums = Sums::new(head?.filter(|head| head.meta.version == meta.version).and_then(|head| head.checksum));

        // Checksums need the bytes in order, so they are read back, from the page cache, as each range joins the rest.
        let (mut complete, mut record) = (stream::iter([Ok(0..kept)]).chain(fetched), Record::of(wanted));
        while let Some(range) = complete.try_next().await? {
            let (stage, file) = (self.clone(), file.clone());
            let sum = move || {
                read_through(&file, range.clone(), |bytes| sums.update(bytes))?;
                (record.length, record.checksum) = (range.end, sums.own.value());
                stage.manifest.note(&record).map(|()| (sums, record))
            };
            (sums, record) = spawn_blocking(sum).await??;
        }
        let (stage, file, modified) = (self.clone(), file.clone(), meta.modified);
        let finish = move || {
            sums.finish().inspect_err(|_| place.discard())?;
            stamp(&file, modified)?;
            stage.publish(&place, record)
        };
        spawn_blocking(finish).await?
    }

    async fn fetch(&self, key: &str, meta: &Meta, file: Arc<File>, range: Range<u64>) -> Result<()> {
        let permit = self.transfers.admit(Priority::Ahead, PIECE).await;
        let mut download = self.transfers.download(permit, key, meta, range.clone());
        for offset in range.clone().step_by(PIECE as usize) {
            let (bytes, file) = (download.take(PIECE.min(range.end - offset)).await?, file.clone());
            self.outcome.lock().progress.bytes_done += bytes.len() as u64;
            spawn_blocking(move || file.write_all_at(&bytes, offset)).await??;
        }
        Ok(())
    }
}

/// Opens the hidden file, and tells how much of it an earlier run left intact.
fn resume(place: Place, partial: Option<Record>) -> std::io::Result<(Place, File, u64)> {
    let kept =
        partial.and_then(|record| Some((place.reopen().ok().filter(|file| record.matches(file))?, record.length)));
    let (file, length) = kept.map_or_else(|| place.create().map(|file| (file, 0)), Ok)?;
    Ok((place, file, length))
}

fn stamp(file: &File, modified: i64) -> std::io::Result<()> {
    file.set_modified(std::time::UNIX_EPOCH + std::time::Duration::from_secs(modified.max(0) as u64))
}
