//! Ranges of large files that a program has announced. They wait in memory, since the files may not fit the cache.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use crate::namespace::{File, Ino};
use crate::policy::Schedule;
use crate::policy::order::Order;
use crate::read::{Object, READ_AROUND, Reader};
use crate::{MIB, Time};

/// A longer range is several windows.
const LONGEST: u64 = MIB;
const MOST_AHEAD: u64 = 128 * MIB;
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
            last_read: Time::now(),
        }
    }

    pub fn read(&mut self, ino: Ino, read: &Range<u64>) {
        let near = (ino, read.start.saturating_sub(LONGEST), 0)..(ino, read.end, 0);
        for ((_, _, place), _) in self.unread.extract_if(near, |_, end| *end > read.start) {
            self.order.read(place);
            self.last_read = Time::now();
        }
    }

    pub fn is_finished(&self) -> bool {
        self.order.is_finished()
    }

    /// A window that the page cache holds is read unseen, so the last may seem to be left.
    pub fn is_fetched(&self) -> bool {
        self.fetched.back().is_none_or(|last| last.place + 1 == self.windows.len())
    }

    pub fn unread_bytes(&self) -> u64 {
        self.order.unread_bytes()
    }

    /// `allowance` is how many more bytes may be fetched and left unread.
    pub fn step(&mut self, reader: &Arc<Reader>, mut allowance: u64) {
        while let Some(place) = self.order.candidate() {
            let (file, range) = &self.windows[place];
            let Some(left) = allowance.checked_sub(weight(range)) else { break };
            allowance = left;
            let object = reader.object(file);
            self.fetched.push_back(Fetched { place, range: object.fetch_announced(range), object });
            self.fetched_weight += weight(range);
            self.unread.insert((file.ino(), range.start, place), range.end);
            self.order.settle(true);
        }
        while self.fetched_weight > self.most_weight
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
