//! One version of one object, shared by everyone who is reading or fetching it. This part serves reads.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use feedfs_store::Meta;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Reader;
use super::memory::Loan;
use super::pieces::{Pieces, Place};
use super::storing::{Setback, Unwritten};
use super::studying::Studies;
use crate::cache::{Blob, Id};
use crate::namespace::File;
use crate::policy::guide::Guide;
use crate::{Error, MIB, Result, SMALL_FILE, Time};

/// How far a reader is followed in memory at first. That doubles whenever it has to wait.
const FIRST_REACH: u64 = 64 * MIB;
/// How far ahead of a reader the disk is asked for what it holds.
const DISK_READAHEAD: u64 = 4 * MIB;
/// The kernel drops pages only in whole folios.
const LARGEST_FOLIO: u64 = 2 * MIB;

pub struct Object {
    pub(super) reader: Arc<Reader>,
    pub(super) file: File,
    pub(super) key: String,
    pub(super) meta: Meta,
    pub(super) id: Id,
    pub(super) reserving: Mutex<()>,
    pub(super) state: Mutex<State>,
    /// A piece has arrived, or fetching or writing has ended.
    pub(super) changed: Notify,
    /// What nobody had asked for is being read.
    pub(super) confirmed: Notify,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Caching {
    Whole,
    /// The disk has had no time for some of it.
    Partly,
    /// The cache has refused some of it.
    Off,
}

pub(super) struct State {
    pub loaded: bool,
    /// The stored pieces are those of this very file.
    pub blob: Option<Arc<Blob>>,
    pub pieces: Pieces,
    pub guide: Guide,
    pub studies: Studies,
    /// What a layout or a program has named as next, the first first.
    pub parts: VecDeque<Range<u64>>,
    /// What the streams will read next, the latest first.
    pub soon: VecDeque<Range<u64>>,
    /// Where fetching the rest of the file goes on from.
    pub fill_from: u64,
    /// The whole file is wanted, even if nobody has it open.
    pub wanted_whole: bool,
    /// That is only a guess, so far.
    pub is_guess: bool,
    pub fetched: u64,
    pub handles: usize,
    pub pumping: bool,
    /// The pump has asked for its turn as if nobody were reading.
    pub is_pump_humble: bool,
    pub caching: Caching,
    pub setback: Setback,
    /// By offset.
    pub unwritten: BTreeMap<u64, Unwritten>,
    pub is_writing: bool,
    reach: u64,
    /// It has a share of the memory for windows.
    is_streaming: bool,
    pub failure: Option<Error>,
}

struct Found {
    piece: Range<u64>,
    place: Place,
    blob: Option<Arc<Blob>>,
}

impl Object {
    pub(super) fn new(reader: Arc<Reader>, file: File, key: String, meta: Meta, id: Id) -> Self {
        let state = State {
            loaded: false,
            blob: None,
            pieces: Pieces::default(),
            guide: Guide::new(meta.size),
            studies: Studies::default(),
            parts: VecDeque::new(),
            soon: VecDeque::new(),
            fill_from: 0,
            wanted_whole: false,
            is_guess: false,
            fetched: 0,
            handles: 0,
            pumping: false,
            is_pump_humble: false,
            caching: Caching::Whole,
            setback: Setback::default(),
            unwritten: BTreeMap::new(),
            is_writing: false,
            reach: FIRST_REACH,
            is_streaming: false,
            failure: None,
        };
        let state = Mutex::new(state);
        Self {
            reader,
            file,
            key,
            meta,
            id,
            reserving: Mutex::default(),
            state,
            changed: Notify::new(),
            confirmed: Notify::new(),
        }
    }

    pub(super) fn is_small(&self) -> bool {
        self.meta.size <= SMALL_FILE
    }

    /// Learns what the cache already holds.
    pub(super) fn load(&self, state: &mut State) {
        if std::mem::replace(&mut state.loaded, true) {
            return;
        }
        let Some(blob) = self.reader.cache.find(self.id, self.meta.size) else { return };
        if blob.is_verified() {
            state.pieces.set(0..self.meta.size, Place::Disk);
        } else {
            // The latest record of a range is the one that goes with its bytes.
            for extent in blob.extents().into_iter().rev() {
                if !state.pieces.is_any_stored(&extent.range) {
                    state.pieces.set(extent.range.clone(), Place::Unchecked(extent));
                }
            }
        }
        state.blob = Some(Arc::new(blob));
    }

    /// Opens the cache's file, which then outlasts the object. Returns whether that holds every byte.
    pub fn pin(&self) -> bool {
        let state = &mut *self.state.lock();
        self.load(state);
        state.pieces.is_stored(&(0..self.meta.size))
    }

    /// Whether a program has read it, as opposed to looking at its header, given that it has just read `range`.
    pub fn is_consumed_by(&self, range: &Range<u64>) -> bool {
        let half = self.meta.size / 2;
        if self.is_small() { range.contains(&half) } else { self.state.lock().guide.streams.served() >= half }
    }

    pub async fn read(self: &Arc<Self>, range: Range<u64>) -> Result<Vec<Bytes>> {
        let range = range.start..range.end.min(self.meta.size);
        if range.is_empty() {
            return Ok(Vec::new());
        }
        if self.is_small() {
            self.load(&mut self.state.lock());
            return self.gather(&range).await;
        }
        self.study_by_name(&range).await;
        let is_scattered_miss = self.plan(&range);
        let began = Time::now();
        let parts = self.gather(&range).await?;
        if is_scattered_miss && !self.file.is_surcharged() {
            let fetching_all = self.reader.transfers.time_for(self.meta.size);
            self.state.lock().guide.waited(began..Time::now(), fetching_all);
        }
        self.study_what_was_read(&range, &parts).await;
        Ok(parts)
    }

    /// A read of feedfs's own, which says nothing of what programs want.
    pub async fn peek(self: &Arc<Self>, range: Range<u64>) -> Result<Bytes> {
        self.load(&mut self.state.lock());
        Ok(self.gather(&range).await?.concat().into())
    }

    async fn gather(self: &Arc<Self>, range: &Range<u64>) -> Result<Vec<Bytes>> {
        let mut parts = Vec::new();
        let mut at = range.start;
        let mut has_waited = false;
        while at < range.end {
            let changed = self.changed.notified();
            let found = self.find(at);
            match found {
                None => self.demand(&mut self.state.lock(), &(at..range.end)),
                Some(Found { place: Place::Coming(failure), .. }) => {
                    if !std::mem::replace(&mut has_waited, true) {
                        let state = &mut *self.state.lock();
                        state.reach = state.reach.saturating_mul(2);
                    }
                    changed.await;
                    failure.get().cloned().map_or(Ok(()), Err)?;
                }
                Some(found) => {
                    let part = self.serve(&found, at..found.piece.end.min(range.end));
                    at += part.as_ref().map_or(0, |part| part.len() as u64);
                    parts.extend(part);
                }
            }
        }
        Ok(parts)
    }

    /// The mount's own pages now hold this read, and what came before it. Those of the cache's file are a second copy.
    pub fn drop_second_copy(&self, read: &Range<u64>) {
        let boundary = read.end / LARGEST_FOLIO * LARGEST_FOLIO;
        // It stays a little behind, since reads arrive out of order.
        let Some(start) = boundary.checked_sub(2 * LARGEST_FOLIO).filter(|_| boundary > read.start) else { return };
        let blob = self.state.lock().blob.clone();
        blob.inspect(|blob| blob.forget_pages(&(start..start + LARGEST_FOLIO)));
    }

    /// The range, if that takes no request. This touches the disk.
    pub(super) fn read_cached(&self, range: Range<u64>) -> Option<Vec<u8>> {
        self.load(&mut self.state.lock());
        let mut bytes = Vec::new();
        let mut at = range.start;
        while at < range.end {
            let found = self.find(at)?;
            let part = self.serve(&found, at..found.piece.end.min(range.end))?;
            at += part.len() as u64;
            bytes.extend_from_slice(&part);
        }
        Some(bytes)
    }

    fn find(&self, offset: u64) -> Option<Found> {
        let state = self.state.lock();
        let (piece, place) = state.pieces.at(offset)?;
        Some(Found { piece, place, blob: state.blob.clone() })
    }

    /// Returns None, and forgets the piece, when its bytes are no longer there.
    fn serve(&self, Found { piece, place, blob }: &Found, wanted: Range<u64>) -> Option<Bytes> {
        let outcome = match (place, blob) {
            (Place::Memory(loan), _) => return self.serve_from_memory(piece, loan, &wanted),
            (Place::Disk, Some(blob)) => {
                if !self.is_small() && self.state.lock().guide.streams.is_in_long_run() {
                    blob.expect(&(wanted.start + DISK_READAHEAD..piece.end.min(wanted.end + DISK_READAHEAD)));
                }
                blob.read(&wanted)
            }
            (Place::Unchecked(extent), Some(blob)) => blob.read_and_check(extent).map(|bytes| {
                self.stored(&mut self.state.lock(), blob, extent.range.clone());
                cut(&bytes, extent.range.start, &wanted)
            }),
            _ => return None,
        };
        if let (Err(error), Some(blob)) = (&outcome, blob) {
            tracing::warn!("the cached copy of {:?} is damaged ({error}); fetching it again", self.key);
            blob.mark_damaged();
            let mut state = self.state.lock();
            // A disk that fails to return what this mount wrote would fail again.
            if matches!(place, Place::Disk) {
                state.caching = Caching::Off;
            }
            state.pieces.clear(piece, place);
        }
        outcome.ok()
    }

    fn serve_from_memory(&self, piece: &Range<u64>, loan: &Arc<Loan>, wanted: &Range<u64>) -> Option<Bytes> {
        let Some(bytes) = loan.bytes() else {
            // The others too, so that they are fetched ahead again.
            self.state.lock().pieces.clear_all(|place| matches!(place, Place::Memory(loan) if loan.is_repaid()));
            return None;
        };
        if loan.serve(wanted.end - wanted.start) {
            let mut state = self.state.lock();
            if state.pieces.is_stored(piece) {
                state.pieces.clear(piece, &Place::Memory(loan.clone()));
            } else {
                self.reader.memory.spend(loan);
            }
        }
        Some(cut(&bytes, loan.offset, wanted))
    }

    /// How far ahead of a reader its pieces may wait in memory.
    pub(super) fn reach(&self, state: &State) -> u64 {
        state.reach.min(self.reader.memory.share())
    }

    pub(super) fn set_streaming(&self, state: &mut State, is_streaming: bool) {
        match (std::mem::replace(&mut state.is_streaming, is_streaming), is_streaming) {
            (false, true) => self.reader.memory.streaming.fetch_add(1, Relaxed),
            (true, false) => self.reader.memory.streaming.fetch_sub(1, Relaxed),
            _ => 0,
        };
    }

    /// Waits for all fetching to end, and tells whether the cache now holds the whole file. If not, another try may do.
    pub async fn settled(&self) -> Result<bool> {
        loop {
            let changed = self.changed.notified();
            {
                let state = self.state.lock();
                if !state.pumping && !state.is_writing && !state.pieces.is_any_coming() {
                    return match &state.failure {
                        _ if state.pieces.is_stored(&(0..self.meta.size)) => Ok(true),
                        Some(failure) => Err(failure.clone()),
                        None if state.caching == Caching::Off && !state.is_displaced() => Err(Error::NoRoom),
                        None => Ok(false),
                    };
                }
            }
            changed.await;
        }
    }
}

/// The wanted range of bytes that begin at `offset`.
fn cut(bytes: &Bytes, offset: u64, wanted: &Range<u64>) -> Bytes {
    bytes.slice((wanted.start - offset) as usize..(wanted.end - offset) as usize)
}

impl Drop for Object {
    fn drop(&mut self) {
        self.reader.closed(self.id);
    }
}
