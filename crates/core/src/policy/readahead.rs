//! What to fetch within one large file.
//!
//! Reads are grouped into streams, because several threads or the faults of a mapping can share a file. A stream earns
//! a window as long as what it has read, and a new one is expected to run as far as the last few did. So scattered
//! reads fetch at most three times themselves. The whole file is wanted once it is being read from its start, or once
//! enough of it has been read in several places.

use std::ops::Range;

use crate::{KIB, MIB};

/// All the workers of a large machine may read one file.
pub const STREAMS: usize = 128;
/// The kernel's requests arrive a little out of order.
const SLACK: u64 = 256 * KIB;
/// Fetches begin and end on disk blocks, which is how their space is counted.
pub const ALIGNMENT: u64 = 4 * KIB;
pub const FIRST_FETCH: u64 = MIB;
/// A first read that is shorter than this is after a header.
const BULK_READ: u64 = 128 * KIB;
const BULK_WINDOW: u64 = 8 * MIB;
/// Reading 1/DENSE of a file is taken to mean that the rest will follow, unless it is in too few places, as a rank's own
/// slice and its header are.
const DENSE: u64 = 64;
const DENSE_PLACES: u64 = 4;
/// Bytes that may be fetched for each byte read, once the whole file is wanted.
const FILL_RATIO: u64 = 64;

/// After so many files in a row that were read through, the next is expected to be, from its first bulk read on.
const HABIT_FILES: u32 = 2;
const HABIT_WINDOW: u64 = 256 * MIB;

/// What a mount's programs do with the large files that they begin to read in bulk.
#[derive(Default)]
pub struct Habit {
    read_through: u32,
}

impl Habit {
    pub fn closed(&mut self, file: &Readahead) {
        if file.began_in_bulk {
            self.read_through = if file.served >= file.size / 2 { self.read_through.saturating_add(1) } else { 0 };
        }
    }

    pub fn reads_through(&self) -> bool {
        self.read_through >= HABIT_FILES
    }
}

pub struct Readahead {
    size: u64,
    /// The latest is last.
    streams: Vec<Range<u64>>,
    served: u64,
    /// Reads that began a stream, and whether the latest did.
    jumps: u64,
    has_jumped: bool,
    whole: bool,
    began_in_bulk: bool,
    /// The files before it were read through.
    pub is_habit: bool,
}

#[derive(Debug, PartialEq)]
pub struct Advice {
    /// What to fetch at once, if any of the read itself is missing. It holds the read.
    pub now: Range<u64>,
    pub soon: Range<u64>,
}

fn is_long(stream: &Range<u64>) -> bool {
    stream.end - stream.start > FIRST_FETCH
}

impl Readahead {
    pub fn new(size: u64) -> Self {
        Self {
            size,
            streams: Vec::new(),
            served: 0,
            jumps: 0,
            has_jumped: false,
            whole: false,
            began_in_bulk: false,
            is_habit: false,
        }
    }

    pub fn served(&self) -> u64 {
        self.served
    }

    /// Whether the latest read was part of one.
    pub fn is_in_long_run(&self) -> bool {
        self.streams.last().is_some_and(is_long)
    }

    pub fn has_jumped(&self) -> bool {
        self.has_jumped
    }

    pub fn has_long_runs(&self) -> bool {
        self.served / self.jumps.max(1) >= FIRST_FETCH
    }

    /// How much of the file may be fetched in all, wherever the reader is.
    pub fn fill_allowance(&self) -> u64 {
        if self.whole { self.served.saturating_mul(FILL_RATIO) } else { 0 }
    }

    /// `room` is how many bytes all streams together may be ahead.
    pub fn read(&mut self, read: &Range<u64>, room: u64) -> Advice {
        let length = read.end - read.start;
        self.began_in_bulk |= self.served == 0 && read.start == 0 && length >= BULK_READ;
        self.served += length;
        let slack = SLACK.min(4 * length);
        // A read far inside a stream begins another, such as the next epoch's.
        let lateness = SLACK.max(4 * length);
        let follows = |stream: &Range<u64>| {
            let touches = read.end + slack >= stream.start && read.start <= stream.end + slack;
            touches && (read.end + lateness >= stream.end || read.start <= stream.start + slack)
        };
        let found = self.streams.iter().rposition(follows);
        // Streams that take turns have not ended, so their lengths say nothing of where this one will.
        let (goes_on, alternates) = (found.is_some(), found.is_some_and(|at| at + 1 < self.streams.len()));
        let taking_turns = found.map_or(1, |at| self.streams.len() - at);
        let stream = found.map(|at| self.streams.remove(at));
        // memmove copies large blocks from their end, and so faults a mapping in backwards.
        let backwards = stream.as_ref().is_some_and(|old| read.start < old.start);
        let stream = stream.map_or(read.clone(), |old| old.start.min(read.start)..old.end.max(read.end));
        let run = (stream.end - stream.start).min(self.served);
        let usual_run = self.streams.iter().rev().take(2).map(|other| other.end - other.start).min().unwrap_or(0);
        self.has_jumped = !goes_on;
        self.jumps += u64::from(self.has_jumped);
        let is_dense = self.served > FIRST_FETCH.max(self.size / DENSE) && self.jumps >= DENSE_PLACES;
        self.whole |= (stream.start == 0 && run > FIRST_FETCH) || is_dense || self.served >= self.size / 2;

        let window = match run {
            _ if self.whole && run > FIRST_FETCH.max(usual_run) => (4 * run).max(BULK_WINDOW),
            _ if stream.start == 0 && length >= BULK_READ => BULK_WINDOW.saturating_sub(run),
            _ if stream.start == 0 => FIRST_FETCH.saturating_sub(run),
            _ if goes_on && (run > usual_run || alternates) => 2 * run,
            _ => usual_run.saturating_sub(run),
        };
        let is_habit = self.is_habit && self.began_in_bulk && stream.start == 0;
        let window = if is_habit { window.max(HABIT_WINDOW) } else { window };
        if self.streams.len() == STREAMS {
            self.streams.remove(0);
        }
        self.streams.push(stream.clone());
        let long_streams = self.streams.iter().rev().take(taking_turns.max(4)).filter(|other| is_long(other));
        let window = window.min(room / long_streams.count().max(1) as u64);

        let align = |start: u64, end: u64| start - start % ALIGNMENT..end.next_multiple_of(ALIGNMENT).min(self.size);
        if backwards {
            let from = stream.start.saturating_sub(window.min(BULK_WINDOW));
            let now = align(from.max(read.end.saturating_sub(FIRST_FETCH)).min(read.start), read.end);
            return Advice {
                now,
                soon: align(if window > FIRST_FETCH { from - from % FIRST_FETCH } else { from }, stream.start),
            };
        }
        let now = align(read.start, read.end.max(read.start + FIRST_FETCH.min(length + window)));
        Advice { now, soon: align(stream.end, stream.end + window) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: u64 = 2048 * MIB;

    /// Reads `count` places, each in `steps` reads of `length`. Returns the bytes fetched and the reads that waited.
    fn scatter(file: &mut Readahead, count: u64, steps: u64, length: u64) -> (u64, u64) {
        let (mut fetched, mut waits) = (0, 0);
        for place in (0..count).map(|place| (count - place) * (SIZE / (count + 1) / ALIGNMENT * ALIGNMENT)) {
            let mut have = place;
            for start in (0..steps).map(|step| place + step * length) {
                let advice = file.read(&(start..start + length), u64::MAX);
                waits += u64::from(start + length > have);
                have = have.max(advice.soon.end).max(advice.now.end);
            }
            fetched += have - place;
        }
        (fetched, waits)
    }

    #[test]
    fn a_header_starts_nothing_large() {
        let mut file = Readahead::new(SIZE);
        let advice = file.read(&(0..512), u64::MAX);
        assert_eq!((advice.now, advice.soon.end, file.fill_allowance()), (0..MIB, MIB, 0));
    }

    #[test]
    fn reading_on_from_the_start_wants_the_whole_file() {
        let mut file = Readahead::new(SIZE);
        assert_eq!(file.read(&(0..MIB), u64::MAX).soon.end, 8 * MIB);
        for step in 1..32 {
            file.read(&(step * MIB..(step + 1) * MIB), u64::MAX);
        }
        assert!(file.fill_allowance() >= SIZE);
    }

    #[test]
    fn reading_one_percent_fetches_at_most_three_however_it_is_cut() {
        for (steps, length) in [(1, 4 * KIB), (1, 100 * KIB), (2, 64 * KIB), (50, 4 * KIB), (3, MIB), (160, 128 * KIB)]
        {
            let (mut file, count) = (Readahead::new(SIZE), SIZE / 100 / (steps * length));
            let (fetched, waits) = scatter(&mut file, count, steps, length);
            assert!(fetched <= SIZE * 3 / 100 && file.fill_allowance() == 0, "{steps} x {length}: {fetched}");
            assert!(waits <= count + 3, "{steps} x {length}: {waits} waits in {count} places");
        }
    }

    #[test]
    fn a_habit_of_reading_through_opens_the_window_at_once_until_it_is_broken() {
        let mut habit = Habit::default();
        let mut open = |length: u64| {
            let mut file = Readahead::new(SIZE);
            file.is_habit = habit.reads_through();
            let first = file.read(&(0..length.min(MIB)), u64::MAX).soon.end;
            file.served = length;
            habit.closed(&file);
            first / MIB
        };
        assert_eq!([SIZE, SIZE, SIZE, 512, MIB, MIB].map(&mut open), [8, 8, 257, 1, 257, 8]);
    }

    #[test]
    fn a_second_pass_earns_a_window_of_its_own() {
        let mut file = Readahead::new(SIZE);
        for step in (0..SIZE / MIB).chain(0..8) {
            let soon = file.read(&(step * MIB..(step + 1) * MIB), u64::MAX).soon;
            assert!(step != 7 || (soon.start == 8 * MIB && soon.end >= 16 * MIB), "{soon:?}");
        }
    }

    #[test]
    fn a_stream_may_run_backwards() {
        let (mut file, mut have, mut waits) = (Readahead::new(SIZE), 100 * MIB, 0);
        for start in (1..=128).map(|step| 100 * MIB - step * 64 * KIB) {
            let advice = file.read(&(start..start + 64 * KIB), u64::MAX);
            waits += u32::from(start < have);
            have = have.min(advice.soon.start).min(advice.now.start);
        }
        assert_eq!(waits, 2);
    }

    #[test]
    fn dense_reads_want_the_whole_file() {
        let mut file = Readahead::new(SIZE);
        scatter(&mut file, 40, 1, MIB);
        assert!(file.fill_allowance() >= SIZE);
    }

    #[test]
    fn one_slice_does_not() {
        let mut file = Readahead::new(SIZE);
        file.read(&(0..512), u64::MAX);
        scatter(&mut file, 1, SIZE / 8 / MIB, MIB);
        assert_eq!(file.fill_allowance(), 0);
    }

    #[test]
    fn interleaved_streams_each_earn_a_window() {
        let mut file = Readahead::new(100 * SIZE);
        for step in 0..32 {
            for start in (1..5).map(|stream| stream * SIZE + step * 128 * KIB) {
                let soon = file.read(&(start..start + 128 * KIB), u64::MAX).soon;
                assert!(step < 2 || soon.end - soon.start >= step * 128 * KIB, "{step}: {soon:?}");
            }
        }
    }
}
