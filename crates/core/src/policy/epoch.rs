//! Tells where epochs begin, and whether they cover the dataset, from the order of reads alone.
//!
//! Within an epoch no file is read twice, so a burst of repeats starts the next one. If repeats come when much is still
//! unread, the reader takes a sample (one node of many) or several jobs are out of step, and "unread in this epoch"
//! predicts nothing.

use std::collections::VecDeque;

/// Repeats count as a burst when they fall within this many reads.
const BURST_SPAN: u64 = 256;
const FULL_COVERAGE: f64 = 0.8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pattern {
    FirstEpoch,
    FullEpochs,
    Sampling,
}

#[derive(Debug, PartialEq)]
pub enum Read {
    /// The same sample was opened twice.
    Echo,
    Counted,
    BeganEpoch,
}

pub struct Epochs {
    /// For each file, the number of its latest read. Reads count from 1.
    last_read: Vec<u64>,
    reads: u64,
    began_at: u64,
    repeats: VecDeque<u64>,
    files_now: u64,
    files_ever: u64,
    pattern: Pattern,
    begun: u64,
}

impl Epochs {
    pub fn new(files: usize) -> Self {
        let (last_read, repeats) = (vec![0; files], VecDeque::new());
        Self {
            last_read,
            reads: 0,
            began_at: 1,
            repeats,
            files_now: 0,
            files_ever: 0,
            pattern: Pattern::FirstEpoch,
            begun: 1,
        }
    }

    pub fn add_file(&mut self) {
        self.last_read.push(0);
    }

    pub fn pattern(&self) -> Pattern {
        self.pattern
    }

    pub fn reads(&self) -> u64 {
        self.reads
    }

    /// The number of this epoch, from 1, and how many files it has read.
    pub fn progress(&self) -> (u64, u64) {
        (self.begun, self.files_now)
    }

    pub fn was_ever_read(&self, file: usize) -> bool {
        self.last_read[file] > 0
    }

    pub fn was_read_this_epoch(&self, file: usize) -> bool {
        self.last_read[file] >= self.began_at
    }

    pub fn was_read_within(&self, file: usize, reads: u64) -> bool {
        self.was_ever_read(file) && self.reads - self.last_read[file] < reads
    }

    pub fn read(&mut self, file: usize) -> Read {
        if self.was_read_within(file, (self.files_ever / 8).clamp(1, 64)) {
            return Read::Echo;
        }
        self.reads += 1;
        self.files_ever += u64::from(!self.was_ever_read(file));
        let repeat = self.was_read_this_epoch(file);
        self.last_read[file] = self.reads;
        if !repeat {
            self.files_now += 1;
            return Read::Counted;
        }
        self.repeats.push_back(self.reads);
        self.repeats.retain(|read| self.reads - read < BURST_SPAN);
        if (self.repeats.len() as u64) < (self.files_ever / 32).clamp(2, 8) {
            return Read::Counted;
        }
        let full = self.files_now as f64 >= FULL_COVERAGE * self.files_ever as f64;
        self.pattern = if full { Pattern::FullEpochs } else { Pattern::Sampling };
        // A stray repeat from well before the burst is not part of it.
        self.began_at = self.reads + 1 - self.repeats.len() as u64;
        self.files_now = self.repeats.len() as u64;
        self.repeats.clear();
        self.begun += 1;
        Read::BeganEpoch
    }
}
