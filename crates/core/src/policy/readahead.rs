//! What to fetch within one large file.
//!
//! Reads are grouped into streams, because several threads or the faults of a mapping can share a file. A stream earns
//! a window as long as what it has read. The whole file is wanted once it is being read from its start, or once enough
//! of it has been read anywhere.

use std::ops::Range;

use crate::{KIB, MIB};

const STREAMS: usize = 16;
/// The kernel's requests arrive a little out of order.
const SLACK: u64 = 512 * KIB;
/// Below this, a run is one random read that the kernel cut into pieces.
const RUN: u64 = MIB;
const LONGEST_WINDOW: u64 = 256 * MIB;
/// The kernel asks for less than this when a program reads only a header.
const BULK_READ: u64 = 64 * KIB;
/// Reading 1/DENSE of a file is taken to mean that the rest will follow.
const DENSE: u64 = 25;
/// Bytes that may be fetched for each byte read, once the whole file is wanted.
const FILL_RATIO: u64 = 64;

pub struct Readahead {
    size: u64,
    /// The latest is last.
    streams: Vec<Range<u64>>,
    served: u64,
    whole: bool,
}

#[derive(Debug, PartialEq)]
pub struct Advice {
    /// Holds the read itself.
    pub now: Range<u64>,
    pub soon: Range<u64>,
}

impl Readahead {
    pub fn new(size: u64) -> Self {
        Self { size, streams: Vec::new(), served: 0, whole: false }
    }

    pub fn served(&self) -> u64 {
        self.served
    }

    pub fn streams(&self) -> u64 {
        self.streams.iter().filter(|stream| stream.end - stream.start >= RUN).count().max(1) as u64
    }

    /// How much of the file may be fetched in all, wherever the reader is.
    pub fn fill_allowance(&self) -> u64 {
        if self.whole { self.served.saturating_mul(FILL_RATIO) } else { 0 }
    }

    pub fn read(&mut self, read: &Range<u64>) -> Advice {
        let length = read.end - read.start;
        self.served += length;
        let follows = |stream: &Range<u64>| read.start >= stream.start && read.start.abs_diff(stream.end) <= SLACK;
        let stream = match self.streams.iter().rposition(follows).map(|at| self.streams.remove(at)) {
            Some(stream) => stream.start..stream.end.max(read.end),
            None => read.clone(),
        };
        if self.streams.len() == STREAMS {
            self.streams.remove(0);
        }
        self.streams.push(stream.clone());

        let run = (stream.end - stream.start).min(self.served);
        self.whole |= (stream.start == 0 && run >= RUN) || self.served >= RUN.max(self.size / DENSE);
        let (now, window) = match run {
            _ if self.whole => (read.end.max(read.start + RUN), (4 * run).max(8 * MIB)),
            _ if stream.start == 0 => (read.end.max(RUN), if length >= BULK_READ { 8 * MIB - stream.end } else { 0 }),
            RUN.. => (read.end, run),
            _ => (read.end, 0),
        };
        let soon = stream.end..self.size.min(stream.end + window.min(LONGEST_WINDOW));
        Advice { now: read.start..now.min(self.size), soon }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: u64 = 2048 * MIB;

    #[test]
    fn a_header_starts_nothing_large() {
        let mut file = Readahead::new(SIZE);
        let advice = file.read(&(0..16 * KIB));
        assert_eq!((advice.now, advice.soon.is_empty(), file.fill_allowance()), (0..MIB, true, 0));
    }

    #[test]
    fn reading_on_from_the_start_wants_the_whole_file() {
        let mut file = Readahead::new(SIZE);
        assert_eq!(file.read(&(0..128 * KIB)).soon.end, 8 * MIB);
        (1..256).for_each(|step| drop(file.read(&(step * 128 * KIB..(step + 1) * 128 * KIB))));
        assert!(file.fill_allowance() >= SIZE);
    }

    #[test]
    fn scattered_reads_fetch_only_themselves_until_they_are_dense() {
        let mut file = Readahead::new(SIZE);
        let read = |step: u64| (step * 2 + 1) * MIB..(step * 2 + 1) * MIB + 128 * KIB;
        for step in 0..480 {
            let advice = file.read(&read(step));
            assert!(advice.now == read(step) && advice.soon.is_empty());
        }
        (480..700).for_each(|step| drop(file.read(&read(step))));
        assert!(file.fill_allowance() >= SIZE);
    }

    #[test]
    fn interleaved_streams_each_earn_a_window() {
        let mut file = Readahead::new(100 * SIZE);
        for step in 0..32 {
            for start in (1..5).map(|stream| stream * SIZE + step * 128 * KIB) {
                let soon = file.read(&(start..start + 128 * KIB)).soon;
                assert_eq!(soon.end - soon.start, if step < 7 { 0 } else { (step + 1) * 128 * KIB });
            }
        }
    }
}
