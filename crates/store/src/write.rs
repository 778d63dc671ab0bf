//! What a write sends, and what it expects to find.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};

use crate::{Algorithm, Error, Hasher, Meta, Properties, Result, Version};

const CHUNK: u64 = 512 << 10;
/// Hashing this much takes about as long as handing it to another thread and back.
const HASHED_ON_THE_SPOT: usize = 64 << 10;

/// An object to be written. The write fails with [`Error::Conflict`] unless the key is as expected.
#[derive(Clone, Debug)]
pub struct Target {
    pub key: String,
    /// None means that the key must not exist.
    pub replaces: Option<Version>,
    /// Stored with the object, so that a write whose reply was lost can recognise its own result.
    pub write_id: String,
    /// The mount's flags win over these.
    pub properties: Properties,
}

impl Target {
    pub fn new(key: impl Into<String>, replaces: Option<Version>, write_id: String) -> Self {
        Self { key: key.into(), replaces, write_id, properties: Properties::default() }
    }
}

/// One version of an object, to be copied within the store.
#[derive(Clone, Debug)]
pub struct Original {
    pub key: String,
    pub meta: Meta,
}

/// An upload in parts. Nothing of it is visible until it is committed.
#[derive(Clone, Debug, Default)]
pub struct Upload {
    pub key: String,
    pub id: String,
    /// The store has been promised a CRC32C with each part.
    pub has_crc32c: bool,
    /// The object's, for stores that are told them with each part or at the commit.
    pub properties: Properties,
}

#[derive(Clone, Debug)]
pub struct Part {
    /// From 1.
    pub number: u32,
    pub tag: String,
    pub checksum: Option<String>,
}

/// What the store says of an object that it has just taken.
#[derive(Clone, Debug)]
pub struct Stored {
    pub version: Version,
    pub modified: i64,
}

/// Fills an empty buffer that has the room, without first writing zeros to it.
pub fn read_onto(file: &File, offset: u64, length: usize, buffer: &mut Vec<u8>) -> io::Result<()> {
    while buffer.len() < length {
        let at = offset + buffer.len() as u64;
        if rustix::io::pread(file, rustix::buffer::spare_capacity(buffer), at)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    buffer.truncate(length);
    Ok(())
}

#[derive(Clone, Debug)]
enum Place {
    File(Arc<File>),
    Memory(Bytes),
}

/// Bytes to be sent. Those in a local file are streamed, so a request holds little memory.
#[derive(Clone, Debug)]
pub struct Payload {
    place: Place,
    pub range: Range<u64>,
    sent: Arc<AtomicU64>,
}

impl Payload {
    pub fn new(file: Arc<File>, range: Range<u64>) -> Self {
        Self { place: Place::File(file), range, sent: Arc::default() }
    }

    pub fn of(bytes: Bytes) -> Self {
        Self { range: 0..bytes.len() as u64, place: Place::Memory(bytes), sent: Arc::default() }
    }

    pub fn empty() -> Self {
        Self::of(Bytes::new())
    }

    pub fn length(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Bytes handed to the network so far, in all attempts. While this rises, a slow upload has not stalled.
    pub fn sent(&self) -> u64 {
        self.sent.load(Relaxed)
    }

    fn offsets(&self) -> impl Iterator<Item = u64> + use<> {
        self.range.clone().step_by(CHUNK as usize)
    }

    /// The chunk at this offset. One from a file is read into `buffer`.
    fn read<'a>(&'a self, offset: u64, buffer: &'a mut Vec<u8>) -> io::Result<&'a [u8]> {
        let length = CHUNK.min(self.range.end - offset) as usize;
        match &self.place {
            Place::Memory(bytes) => Ok(&bytes[offset as usize..][..length]),
            Place::File(file) => {
                buffer.clear();
                buffer.reserve_exact(length);
                read_onto(file, offset, length, buffer)?;
                Ok(buffer)
            }
        }
    }

    /// Folds every chunk, with its offset, into `state` on a thread that may block.
    pub(crate) async fn fold<T: Send + 'static>(
        &self,
        mut state: T,
        step: impl Fn(&mut T, u64, &[u8]) -> io::Result<()> + Send + 'static,
    ) -> Result<T> {
        let (payload, mut buffer) = (self.clone(), Vec::new());
        crate::blocking(move || {
            for offset in payload.offsets() {
                let done = payload.read(offset, &mut buffer).and_then(|chunk| step(&mut state, offset, chunk));
                done.map_err(|error| Error::Refused(format!("cannot send the staged bytes: {error}")))?;
            }
            Ok(state)
        })
        .await
    }

    /// In base64, as headers carry it.
    pub(crate) async fn checksum(&self, algorithm: Algorithm) -> Result<String> {
        if let Place::Memory(bytes) = &self.place
            && bytes.len() <= HASHED_ON_THE_SPOT
        {
            let mut hasher = algorithm.hasher();
            hasher.update(bytes);
            return Ok(hasher.finish().base64());
        }
        let update = |hasher: &mut Hasher, _, bytes: &[u8]| {
            hasher.update(bytes);
            Ok(())
        };
        Ok(self.fold(algorithm.hasher(), update).await?.finish().base64())
    }

    /// The checksum pass has just brought these bytes into the page cache, so reading them here does not block.
    pub fn chunks(&self) -> impl Stream<Item = io::Result<Bytes>> + use<> {
        let payload = self.clone();
        stream::iter(self.offsets()).map(move |offset| {
            let mut buffer = Vec::new();
            let chunk = payload.read(offset, &mut buffer)?;
            payload.sent.fetch_add(chunk.len() as u64, Relaxed);
            Ok(match &payload.place {
                Place::Memory(bytes) => bytes.slice_ref(chunk),
                Place::File(_) => buffer.into(),
            })
        })
    }
}
