//! The part of an [`Object`] that learns its layout, and fetches the parts that a layout or a program names.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::pieces::Place;
use super::{Object, Reader};
use crate::namespace::File;
use crate::policy::guide::aligned;
use crate::policy::layout::{self, End, Puzzle};
use crate::policy::readahead::FIRST_FETCH;
use crate::threads::on_disk_thread;
use crate::{KIB, SMALL_FILE};

/// Most footers are shorter.
const FIRST_TAIL: u64 = 64 * KIB;
/// With a fault, the kernel reads so much on either side.
pub const READ_AROUND: u64 = 64 * KIB;
const LONGEST_FAULT: u64 = 4 * READ_AROUND;

/// What an object has to tell of itself to those who look beyond it.
pub struct Signs {
    pub fits_cache: bool,
    pub is_announced: bool,
    pub is_read_in_bulk: bool,
    pub is_loading_model: bool,
    pub news: Option<News>,
}

pub enum News {
    Model,
    /// All that are being read of a table, which are more than before.
    Columns(BTreeSet<u32>),
}

#[derive(Default)]
pub(super) struct Studies {
    /// For each end.
    has_begun: [bool; 2],
    has_told_of_model: bool,
    columns_told: usize,
}

impl Reader {
    /// A table's reader begins with its footer, which can come while its open is being checked.
    pub fn expect_open(self: &Arc<Self>, file: &File) {
        if file.size() > SMALL_FILE && End::of(file.name()) == Some(End::Tail) && !self.has(file) {
            let handle = self.open(file, false);
            tokio::spawn(async move { handle.peek(End::Tail.range(FIRST_TAIL, handle.meta.size)).await });
        }
    }
}

impl Object {
    /// Some first reads would mislead without the layout. One in the middle has had its header from the page cache or from
    /// an earlier open. And the fault on a model's header is as long as the first read of a copy.
    pub(super) async fn study_by_name(self: &Arc<Self>, read: &Range<u64>) {
        let Some(end) = End::of(self.file.name()) else { return };
        if self.state.lock().guide.streams.served() > 0 {
            return;
        }
        let is_in_middle = read.start > 0 && read.end < self.meta.size;
        let may_be_header = end == End::Head && read.end <= LONGEST_FAULT && !self.reader.habit.lock().reads_through();
        if is_in_middle || may_be_header {
            self.study(end, None).await;
        }
    }

    /// The program needs the rest of the header or footer too, so it loses nothing by waiting for this.
    pub(super) async fn study_what_was_read(self: &Arc<Self>, read: &Range<u64>, parts: &[Bytes]) {
        if read.start == 0 {
            self.study(End::Head, parts.first().cloned()).await;
        }
        if read.end == self.meta.size && self.state.lock().guide.streams.served() < self.meta.size / 2 {
            self.study(End::Tail, parts.last().cloned()).await;
        }
    }

    async fn study(self: &Arc<Self>, end: End, at_hand: Option<Bytes>) {
        if at_hand.as_ref().is_some_and(|bytes| !layout::is_promising(end, bytes)) {
            return;
        }
        {
            let state = &mut *self.state.lock();
            self.load(state);
            let is_too_late = end == End::Tail && state.pieces.is_all_on_disk(self.meta.size);
            let has_begun = std::mem::replace(&mut state.studies.has_begun[end as usize], true);
            if has_begun || is_too_late || state.guide.has_layout() {
                return;
            }
        }
        let size = self.meta.size;
        let mut bytes = at_hand;
        let mut length = if end == End::Head { FIRST_FETCH } else { FIRST_TAIL };
        loop {
            let given = match bytes.take() {
                Some(given) => given,
                None => match self.peek(end.range(length, size)).await {
                    Ok(fetched) => fetched,
                    // The program's own read will tell of it.
                    Err(_) => return,
                },
            };
            match on_disk_thread(move || layout::study(end, &given, size)).await {
                Ok(Ok(layout)) => return self.state.lock().guide.learn(layout),
                Ok(Err(Puzzle::Needs(more))) => length = more,
                Ok(Err(Puzzle::Unknown)) | Err(_) => return,
            }
        }
    }

    pub fn signs(&self) -> Signs {
        let state = &mut *self.state.lock();
        let guide = &state.guide;
        let mut news = None;
        if guide.is_loading_model() && !std::mem::replace(&mut state.studies.has_told_of_model, true) {
            news = Some(News::Model);
        }
        if let Some(columns) = guide.columns().filter(|columns| columns.len() > state.studies.columns_told) {
            state.studies.columns_told = columns.len();
            news = Some(News::Columns(columns.clone()));
        }
        Signs {
            fits_cache: self.reader.cache.can_hold(self.id, self.meta.size),
            is_announced: guide.is_announced(),
            is_read_in_bulk: guide.is_read_in_bulk(),
            is_loading_model: guide.is_loading_model(),
            news,
        }
    }

    /// Until the file is closed.
    pub fn expect_pager(&self) {
        self.state.lock().guide.is_paged_in = true;
    }

    /// Caches the first `room` bytes of these columns of a table that nobody has opened yet.
    pub async fn fetch_columns(self: &Arc<Self>, columns: &BTreeSet<u32>, room: u64) {
        self.study(End::Tail, None).await;
        let state = &mut *self.state.lock();
        if let Some(table) = state.guide.table().filter(|_| state.handles == 0) {
            state.parts = table.parts_of(columns, room).iter().map(|part| aligned(part, self.meta.size)).collect();
            self.start_pump(state);
        }
    }

    /// The program has said that it will read this. Returns what is fetched, with `spill` on either side.
    pub fn fetch_announced(self: &Arc<Self>, range: &Range<u64>, spill: u64) -> Range<u64> {
        let state = &mut *self.state.lock();
        self.load(state);
        state.guide.announce();
        let fetched = aligned(&(range.start.saturating_sub(spill)..range.end + spill), self.meta.size);
        state.parts.push_back(fetched.clone());
        self.start_pump(state);
        fetched
    }

    /// The reader has gone past this, so memory need not hold it.
    pub fn pass(&self, range: &Range<u64>) {
        let state = &mut *self.state.lock();
        state.pieces.clear_within(range, |place| matches!(place, Place::Memory(_)));
        if state.parts.front() == Some(range) {
            state.parts.pop_front();
        }
    }
}
