//! Ranges of large files that a program has announced. They wait in memory, since the files may not fit the cache.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::namespace::{File, Ino};
use crate::policy::Schedule;
use crate::policy::order::Order;
use crate::read::{Object, READ_AROUND, Reader};
use crate::{MIB, Time};

/// A longer range is several windows.
const LONGEST: u64 = MIB;
const MOST_AHEAD: u64 = 64 * MIB;
/// After this long without a read, an order lets go of its memory until it is followed again.
const PATIENCE: Duration = Duration::from_secs(20);
/// A reader has skipped ahead if all but one of so many reads are within so many places of each other.
const STRAYS: usize = 8;
const STRAY_SPAN: usize = 1024;
/// The list is searched after ever more reads that fit no order, but at least after so many.
const MOST_STRAYS: usize = 1024;
/// In one order. Each takes about 100 bytes.
pub const MOST_WINDOWS: u64 = 2_000_000;

pub fn count_windows(range: &Range<u64>) -> u64 {
    (range.end - range.start).div_ceil(LONGEST)
}

/// What a window takes if its file is mapped.
fn weight(range: &Range<u64>) -> u64 {
    range.end - range.start + 2 * READ_AROUND
}

struct Fetched {
    place: usize,
    object: Arc<Object>,
    range: Range<u64>,
}

pub struct Windows {
    windows: Vec<(File, Range<u64>)>,
    order: Order,
    /// The oldest first. They stay a while after their turn, for workers that are behind.
    fetched: VecDeque<Fetched>,
    fetched_weight: u64,
    most_weight: u64,
    /// The ends of those that have yet to be read, by file, start and place.
    unread: BTreeMap<(Ino, u64, usize), u64>,
    /// The latest reads that no order expected, and how many there have been in a row.
    strays: VecDeque<(Ino, Range<u64>)>,
    strays_in_a_row: usize,
    /// How far the kernel reads around a window. Until the first read, it is taken for a mapping's.
    spill: u64,
    is_dormant: bool,
    pub last_read: Time,
}

impl Windows {
    /// The ranges lie within their files.
    pub fn new(ranges: Vec<(File, Range<u64>)>, reader: &Reader) -> Self {
        let mut windows = Vec::new();
        for (file, range) in ranges {
            let starts = range.clone().step_by(LONGEST as usize);
            windows.extend(starts.map(|start| (file.clone(), start..range.end.min(start + LONGEST))));
        }
        let ahead = MOST_AHEAD.min(reader.limits.windows() / 4);
        let weights = windows.iter().map(|(_, range)| weight(range)).collect();
        Self {
            order: Order::new((0..windows.len() as u32).collect(), weights, ahead),
            windows,
            fetched: VecDeque::new(),
            fetched_weight: 0,
            most_weight: 2 * ahead,
            unread: BTreeMap::new(),
            strays: VecDeque::new(),
            strays_in_a_row: 0,
            spill: READ_AROUND,
            is_dormant: false,
            last_read: Time::now(),
        }
    }

    /// Returns whether it was waiting for the read.
    pub fn read(&mut self, ino: Ino, read: &Range<u64>, is_paged: bool) -> bool {
        let near = (ino, read.start.saturating_sub(LONGEST), 0)..(ino, read.end, 0);
        let mut was_expected = false;
        for ((_, _, place), _) in self.unread.extract_if(near, |_, end| *end > read.start) {
            self.order.read(place);
            was_expected = true;
        }
        if was_expected {
            self.last_read = Time::now();
            self.strays_in_a_row = 0;
            self.spill = if is_paged { READ_AROUND } else { 0 };
            if self.is_dormant {
                self.start_again_from(0);
            }
        }
        was_expected
    }

    /// No order was waiting for this read.
    pub fn stray(&mut self, ino: Ino, read: &Range<u64>) {
        if self.strays.len() == STRAYS {
            self.strays.pop_front();
        }
        self.strays.push_back((ino, read.clone()));
        self.strays_in_a_row += 1;
        let count = self.strays_in_a_row;
        let is_due = count >= STRAYS && (count.is_power_of_two() || count.is_multiple_of(MOST_STRAYS));
        if is_due && let Some(place) = self.place_of_strays() {
            self.start_again_from(place);
            self.last_read = Time::now();
            self.strays_in_a_row = 0;
        }
    }

    fn place_of_strays(&self) -> Option<usize> {
        let mut latest_places = [None; STRAYS];
        for (place, (file, range)) in self.windows.iter().enumerate().skip(self.order.fetcher_at()) {
            let holds = |(ino, read): &(Ino, Range<u64>)| {
                read.start < range.end && range.start < read.end && *ino == file.ino()
            };
            let Some(stray) = self.strays.iter().position(holds) else { continue };
            latest_places[stray] = Some(place);
            let near = latest_places.iter().flatten().filter(|other| place - **other < STRAY_SPAN);
            if near.clone().count() + 1 >= STRAYS {
                return near.min().copied();
            }
        }
        None
    }

    fn start_again_from(&mut self, place: usize) {
        self.keep_at_most(0);
        self.order.start_again_from(place);
        self.is_dormant = false;
    }

    fn let_go(&mut self) {
        for Fetched { place, object, range } in &self.fetched {
            object.pass(range);
            self.order.pass_over(*place);
        }
    }

    pub fn is_finished(&self) -> bool {
        self.order.is_finished()
    }

    pub fn unread_bytes(&self) -> u64 {
        self.order.unread_bytes()
    }

    /// `allowance` is how many more bytes may be fetched and left unread.
    pub fn step(&mut self, reader: &Arc<Reader>, mut allowance: u64) {
        if self.last_read.elapsed() > PATIENCE && !std::mem::replace(&mut self.is_dormant, true) {
            self.let_go();
        }
        if self.is_dormant {
            return;
        }
        while let Some(place) = self.order.candidate() {
            let (file, range) = &self.windows[place];
            let Some(left) = allowance.checked_sub(weight(range)) else { break };
            allowance = left;
            let object = reader.object(file);
            self.fetched.push_back(Fetched { place, range: object.fetch_announced(range, self.spill), object });
            self.fetched_weight += weight(range);
            self.unread.insert((file.ino(), range.start, place), range.end);
            self.order.settle(true);
        }
        self.keep_at_most(self.most_weight);
    }

    fn keep_at_most(&mut self, most_weight: u64) {
        while self.fetched_weight > most_weight
            && let Some(Fetched { place, object, range: passed }) = self.fetched.pop_front()
        {
            let (file, range) = &self.windows[place];
            self.fetched_weight -= weight(range);
            self.unread.remove(&(file.ino(), range.start, place));
            self.order.pass_over(place);
            object.pass(&passed);
        }
    }
}

impl Drop for Windows {
    fn drop(&mut self) {
        self.let_go();
    }
}
