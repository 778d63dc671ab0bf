//! What to fetch and evict when the reading order is known: fetch just ahead of the reader, evict what is needed last.

use std::collections::{BTreeSet, VecDeque};

use super::{Ledger, Schedule};

const NEVER: u32 = u32::MAX;
/// The reader is where the earliest of its last few reads was, so one stray read does not move it.
const RECENT: usize = 8;
/// Large files still get one fetch per loader worker.
const LEAST_FILES_AHEAD: usize = 8;

pub struct Order {
    /// The file at each place in the order, the place where it comes up again, and the bytes before that place.
    sequence: Vec<u32>,
    again_at: Vec<u32>,
    bytes_before: Vec<u64>,
    /// For each file, the next place where it is read.
    due_at: Vec<u32>,
    /// Files that may be cached, by `due_at`.
    by_due: BTreeSet<(u32, u32)>,
    ledger: Ledger,
    recent: VecDeque<usize>,
    reader_at: usize,
    fetcher_at: usize,
    reads_left: usize,
    window: u64,
    least_ahead: usize,
}

impl Order {
    /// `sequence` holds indexes into `sizes`, and may repeat them. `window` is how many bytes to stay ahead.
    pub fn new(sequence: Vec<u32>, sizes: Vec<u64>, window: u64) -> Self {
        let (mut due_at, mut again_at) = (vec![NEVER; sizes.len()], vec![NEVER; sequence.len()]);
        for (place, file) in sequence.iter().enumerate().rev() {
            again_at[place] = std::mem::replace(&mut due_at[*file as usize], place as u32);
        }
        let running = |sum: &mut u64, file: &u32| Some(std::mem::replace(sum, *sum + sizes[*file as usize]));
        Self {
            bytes_before: sequence.iter().scan(0, running).collect(),
            by_due: due_at.iter().copied().zip(0..).collect(),
            reads_left: sequence.len(),
            sequence,
            again_at,
            due_at,
            ledger: Ledger::new(sizes),
            recent: VecDeque::new(),
            reader_at: 0,
            fetcher_at: 0,
            window,
            least_ahead: LEAST_FILES_AHEAD,
        }
    }

    /// It stays so many files ahead, however large they are.
    pub fn with_least_ahead(self, least_ahead: usize) -> Self {
        Self { least_ahead, ..self }
    }

    pub fn expects(&self, file: usize) -> bool {
        self.due_at[file] != NEVER
    }

    /// The next place that has not been considered for fetching.
    pub fn fetcher_at(&self) -> usize {
        self.fetcher_at
    }

    /// Fetching begins again where the reader is, which is no earlier than `place`.
    pub fn start_again_from(&mut self, place: usize) {
        self.reader_at = self.reader_at.max(place);
        self.fetcher_at = self.reader_at;
    }

    /// It was fetched, and has been given up unread.
    pub fn pass_over(&mut self, file: usize) {
        self.ledger.set_unread(file, false);
    }

    pub fn is_finished(&self) -> bool {
        self.reads_left == 0
    }

    /// Returns false when the order did not expect this read.
    pub fn read(&mut self, file: usize) -> bool {
        let place = self.due_at[file];
        let Some(&again) = self.again_at.get(place as usize) else { return false };
        self.by_due.remove(&(place, file as u32));
        self.due_at[file] = again;
        self.spare(file);
        self.ledger.set_unread(file, false);
        self.reads_left -= 1;
        self.recent.truncate(RECENT - 1);
        self.recent.push_front(place as usize);
        let counted = self.sequence.len() - self.reads_left;
        let seen = self.recent.iter().min().filter(|_| self.recent.len() == RECENT);
        self.reader_at = self.reader_at.max(counted).max(seen.map_or(0, |place| *place));
        true
    }
}

impl Schedule for Order {
    fn candidate(&mut self) -> Option<usize> {
        self.fetcher_at = self.fetcher_at.max(self.reader_at);
        let ahead = self.bytes_before.get(self.fetcher_at)? - self.bytes_before[self.reader_at];
        let near = ahead < self.window || self.fetcher_at < self.reader_at + self.least_ahead;
        near.then(|| self.sequence[self.fetcher_at] as usize)
    }

    fn settle(&mut self, fetched: bool) {
        let file = self.sequence[self.fetcher_at] as usize;
        if fetched {
            self.ledger.set_unread(file, true);
            self.spare(file);
        }
        self.fetcher_at += 1;
    }

    fn affords(&self, _bytes: u64) -> bool {
        true
    }

    fn victim(&mut self) -> Option<usize> {
        self.by_due.last().filter(|(due, _)| *due as usize > self.fetcher_at)?;
        self.by_due.pop_last().map(|(_, file)| file as usize)
    }

    fn spare(&mut self, file: usize) {
        self.by_due.insert((self.due_at[file], file as u32));
    }

    fn unread_bytes(&self) -> u64 {
        self.ledger.unread_bytes
    }
}
