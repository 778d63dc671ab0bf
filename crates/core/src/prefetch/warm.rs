//! Fills the cache with files that the user names.

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};

use crate::cache::Room;
use crate::namespace::File;
use crate::read::{DISK_POLL, Fill, Reader, request_memory};
use crate::threads::on_disk_thread;
use crate::transfer::Priority;
use crate::{Error, Result, Time};

/// A reader's pieces are left out while the disk is far behind, and another mount may make the same entry first.
const TRIES: u32 = 16;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Progress {
    pub files: u64,
    pub bytes: u64,
    pub files_done: u64,
    pub bytes_done: u64,
    /// Files that were left out because the cache is full of the others.
    pub without_room: u64,
    /// Keys that could not be read, with the reason.
    pub failures: Vec<(String, String)>,
}

pub async fn warm(reader: &Arc<Reader>, files: Vec<File>, mut report: impl FnMut(&Progress)) -> Progress {
    let mut progress =
        Progress { files: files.len() as u64, bytes: files.iter().map(File::size).sum(), ..Progress::default() };
    // Anything else may be evicted for these files, but they do not evict each other.
    let room = Room(Time::now());
    files.iter().for_each(|file| reader.cache.touch(reader.id(file)));
    let (mut files, mut running) = (files.into_iter(), FuturesUnordered::new());
    // More than the scheduler ever admits, so that it is never left waiting for work.
    let in_hand = 2 * reader.limits.ahead().requests;
    loop {
        let more = files.by_ref().take(in_hand - running.len());
        running.extend(more.map(|file| async move { (fetch(reader, &file, room).await, file) }));
        report(&progress);
        let Some((outcome, file)) = running.next().await else { return progress };
        match outcome {
            Ok(()) => {
                (progress.files_done, progress.bytes_done) =
                    (progress.files_done + 1, progress.bytes_done + file.size())
            }
            Err(Error::NoRoom) => progress.without_room += 1,
            Err(error) => progress.failures.push((file.key(), error.to_string())),
        }
    }
}

async fn fetch(reader: &Arc<Reader>, file: &File, room: Room) -> Result<()> {
    for _ in 0..TRIES {
        if reader.has(file) || try_to_fetch(reader, file, room).await? {
            return Ok(());
        }
    }
    Err(Error::Local("the cache disk is too busy with what is being read".into()))
}

async fn try_to_fetch(reader: &Arc<Reader>, file: &File, room: Room) -> Result<bool> {
    let permit = loop {
        let permit = reader.transfers.admit(Priority::Planned, request_memory(file.size())).await;
        if !reader.is_disk_behind(reader.id(file)) {
            break permit;
        }
        // Readers may need its place meanwhile.
        drop(permit);
        while reader.is_disk_behind(reader.id(file)) {
            // Thousands wait here at once.
            tokio::time::sleep(DISK_POLL.mul_f64(1.0 + 20.0 * fastrand::f64())).await;
        }
    };
    let (reader, file) = (reader.clone(), file.clone());
    let fill = move || {
        reader.insist(&file);
        reader.fill(&file, room, permit)
    };
    match on_disk_thread(fill).await? {
        Fill::Started(object) | Fill::Queued(object) | Fill::Present(object) => object.settled().await,
        Fill::NoRoom(_) => Err(Error::NoRoom),
    }
}
