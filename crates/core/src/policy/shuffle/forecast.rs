//! Follows a job whose shuffle is known: says what it reads next, and notices when that is no longer so.

use std::collections::VecDeque;

use super::generator::{Shuffle, inverse};
use super::numbering::Numbering;
use super::share::{Share, fit};
use crate::policy::{BUDGET, Ledger, Schedule};

/// Each read in order adds one, up to this, and each other takes one. At 0 the forecast is wrong.
const FULL_CONFIDENCE: u32 = 24;
/// Below this, nothing more is fetched.
const DOUBT: u32 = 16;
const RECENT_READS: usize = 512;
/// The front is found among this many reads, and one that is there by chance does not move it.
const FRONT_READS: usize = 16;
/// A read is at the front if it is within so many samples of it, and within this part of the epoch, which chance seldom is.
const MOST_WORKERS: usize = 256;
const FRONT_PART: usize = 64;
/// The share is fitted again after this many reads that are in order and not in it, and as the first reads double.
const STRAYS_BEFORE_FIT: u32 = 4;
/// Enough for every worker of a large machine to have read whole batches.
const READS_TO_FIT: usize = 1 << 16;
const READS_TO_BEGIN_EPOCH: u32 = 4;
/// Twice what can be in flight. It grows with the reads, so a job that stops early has wasted little.
const SAMPLES_AHEAD: usize = 1024;
/// Large samples still get one fetch per loader worker.
const LEAST_AHEAD: usize = 8;

struct Epoch {
    shuffle: Shuffle,
    order: Vec<u32>,
    positions: Vec<u32>,
    /// For each position, the number of the read that took it, from 1.
    read_at: Vec<u32>,
    /// The next position to fetch, and the next of that sample's files.
    fetcher: (usize, usize),
}

impl Epoch {
    fn new(shuffle: Shuffle, samples: usize) -> Self {
        let order = shuffle.order(samples);
        Self { shuffle, positions: inverse(&order), order, read_at: vec![0; samples], fetcher: (0, 0) }
    }

    fn was_read_since(&self, position: usize, read: u32) -> bool {
        self.read_at.get(position).is_some_and(|at| *at > read)
    }

    /// Whether a position beside the sample's own, for one rank or for the next, has been read since that read.
    fn has_reached(&self, sample: usize, share: Share, since: u32) -> bool {
        let position = self.positions[sample] as usize;
        let beside = [1, share.period()].into_iter().flat_map(|step| [position + step, position.wrapping_sub(step)]);
        self.read_at[position] == 0 && beside.into_iter().any(|other| self.was_read_since(other, since))
    }

    /// Moves the fetcher to the next sample that this machine has yet to read. Returns it, unless that is past `end`.
    fn next_unread(&mut self, share: Share, end: usize) -> Option<usize> {
        loop {
            let position = share.next_from(self.fetcher.0);
            if position >= end {
                return None;
            }
            if position != self.fetcher.0 {
                self.fetcher = (position, 0);
            }
            if self.fetcher.1 > 0 || !self.was_read_since(position, 0) {
                // The last round is filled up from the start of the order.
                return Some(self.order[position % self.order.len()] as usize);
            }
            self.fetcher = (position + 1, 0);
        }
    }
}

pub struct Forecast {
    numbering: Numbering,
    ledger: Ledger,
    now: Epoch,
    /// Made when the fetcher reaches the end of this epoch.
    next: Option<Epoch>,
    epochs_begun: u64,
    share: Share,
    is_early: bool,
    /// The positions of the latest reads.
    recent: VecDeque<u32>,
    /// Where this machine began to read, and about where it is.
    start: usize,
    front: usize,
    /// The furthest position that this epoch has surely read, and where the job has stopped its epochs before.
    furthest: usize,
    usual_end: Option<usize>,
    reads: u32,
    reads_in_order: u32,
    read_bytes: u64,
    fetched_bytes: u64,
    strays: u32,
    reads_of_next: u32,
    confidence: u32,
    /// How many samples take as much room as may be fetched ahead.
    window: usize,
    /// Files that were read, oldest first. After those, each file is considered for eviction once an epoch.
    spent: VecDeque<u32>,
    is_spent: Vec<bool>,
    sweep: usize,
}

impl Forecast {
    /// `reads` are the files by which the shuffle was found. `window` is how many bytes to stay ahead at most.
    pub fn new(shuffle: Shuffle, numbering: Numbering, sizes: Vec<u64>, reads: &[u32], window: u64) -> Self {
        let samples = numbering.samples();
        let counted = (0..sizes.len()).filter(|file| numbering.sample_of(*file).is_some());
        let sample_size = counted.map(|file| sizes[file]).sum::<u64>() / samples as u64;
        let mut forecast = Self {
            now: Epoch::new(shuffle, samples),
            next: None,
            epochs_begun: 1,
            share: Share::ALL,
            is_early: false,
            recent: VecDeque::new(),
            start: 0,
            front: 0,
            furthest: 0,
            usual_end: None,
            reads: 0,
            reads_in_order: 0,
            read_bytes: 0,
            fetched_bytes: 0,
            strays: 0,
            reads_of_next: 0,
            confidence: FULL_CONFIDENCE,
            window: LEAST_AHEAD.max((window / sample_size.max(1)) as usize),
            spent: VecDeque::new(),
            is_spent: vec![false; sizes.len()],
            sweep: 0,
            ledger: Ledger::new(sizes),
            numbering,
        };
        for file in reads.iter().map(|file| *file as usize) {
            let Some(sample) = forecast.numbering.sample_of(file) else { continue };
            forecast.consume(file);
            if !forecast.now.was_read_since(forecast.now.positions[sample] as usize, 0) {
                forecast.reads += 1;
                forecast.mark_in_order(sample);
            }
        }
        forecast.fit_share();
        forecast
    }

    pub fn is_wrong(&self) -> bool {
        self.confidence == 0
    }

    pub fn is_sure(&self) -> bool {
        self.confidence >= DOUBT
    }

    pub fn has_file(&self, file: usize) -> bool {
        self.numbering.sample_of(file).is_some()
    }

    pub fn epochs_begun(&self) -> u64 {
        self.epochs_begun
    }

    /// The part of each epoch that this machine reads.
    pub fn share(&self) -> f64 {
        self.share.width() as f64 / self.share.period() as f64
    }

    pub fn total_bytes(&self) -> u64 {
        self.ledger.sizes.iter().sum()
    }

    pub fn fetched_bytes(&self) -> u64 {
        self.fetched_bytes
    }

    /// Where the job has left this epoch, if it is wrong now.
    pub fn stopped_at(&self) -> usize {
        self.furthest + 1
    }

    /// The job ends its epochs early, as with Lightning's `limit_train_batches`.
    pub fn expect_end_at(&mut self, position: usize) {
        self.usual_end = Some(position);
    }

    /// What the job may have gone on to, once this is wrong.
    pub fn successors(&self) -> Vec<Shuffle> {
        self.now.shuffle.successors(self.numbering.samples())
    }

    /// In a small dataset fewer reads count as recent, or any position would be beside one.
    fn recently(&self) -> u32 {
        self.reads.saturating_sub((self.numbering.samples() / 16).clamp(16, RECENT_READS) as u32)
    }

    /// Another file of a sample that has just been read, or the same one again.
    fn is_echo(&self, sample: usize) -> bool {
        self.now.was_read_since(self.now.positions[sample] as usize, self.recently())
    }

    fn begins_next(&self, sample: usize) -> bool {
        self.next.as_ref().is_some_and(|next| next.has_reached(sample, self.share, self.recently()))
    }

    /// Whether reading this file now would bear the forecast out.
    pub fn expects(&self, file: usize) -> bool {
        self.numbering.sample_of(file).is_some_and(|sample| {
            self.is_echo(sample)
                || self.now.has_reached(sample, self.share, self.recently())
                || self.begins_next(sample)
        })
    }

    pub fn read(&mut self, file: usize) {
        let Some(sample) = self.numbering.sample_of(file) else { return };
        self.consume(file);
        if self.is_echo(sample) {
            return;
        }
        let is_in_order = self.now.has_reached(sample, self.share, self.recently()) || self.is_at_front(sample);
        let begins_next = !is_in_order && self.begins_next(sample);
        self.reads += 1;
        if is_in_order {
            self.reads_of_next = self.reads_of_next.saturating_sub(1);
            return self.advance(sample);
        }
        if begins_next {
            self.reads_of_next += 1;
        } else {
            self.confidence = self.confidence.saturating_sub(1);
        }
        // It may be the first of a batch, in either epoch, and then the one after it will be in order.
        for epoch in std::iter::once(&mut self.now).chain(&mut self.next) {
            let read_at = &mut epoch.read_at[epoch.positions[sample] as usize];
            if *read_at == 0 {
                *read_at = self.reads;
            }
        }
        self.remember(self.now.positions[sample]);
        if self.reads_of_next == READS_TO_BEGIN_EPOCH {
            self.begin_epoch();
        }
    }

    /// Many workers with batches of one finish in any order, so that no neighbour need have been read.
    fn is_at_front(&self, sample: usize) -> bool {
        let position = self.now.positions[sample] as usize;
        let reach = (MOST_WORKERS * self.share.period()).min(self.now.order.len() / FRONT_PART);
        self.now.read_at[position] == 0 && self.share.has(position) && position.abs_diff(self.front) < reach
    }

    fn consume(&mut self, file: usize) {
        self.read_bytes += self.ledger.sizes[file];
        self.ledger.set_unread(file, false);
        self.spare(file);
    }

    fn mark_in_order(&mut self, sample: usize) {
        let position = self.now.positions[sample];
        self.now.read_at[position as usize] = self.reads;
        self.reads_in_order += 1;
        self.remember(position);
    }

    fn remember(&mut self, position: u32) {
        if self.recent.len() == READS_TO_FIT {
            self.recent.pop_front();
        }
        self.recent.push_back(position);
    }

    fn advance(&mut self, sample: usize) {
        self.mark_in_order(sample);
        if self.confidence == FULL_CONFIDENCE {
            self.furthest = self.furthest.max(self.now.positions[sample] as usize);
        }
        self.confidence = FULL_CONFIDENCE.min(self.confidence + 1);
        self.strays += u32::from(!self.share.has(self.now.positions[sample] as usize));
        // An epoch's first reads say less than the whole of the epoch before.
        let is_learning = self.epochs_begun == 1 || self.is_early;
        let is_due =
            is_learning && self.reads_in_order.is_power_of_two() && self.reads_in_order as usize <= READS_TO_FIT;
        if is_due || self.strays >= STRAYS_BEFORE_FIT + self.recent.len() as u32 / 64 {
            self.fit_share();
        }
        self.find_front();
    }

    fn find_front(&mut self) {
        let own = self.recent.iter().rev().take(FRONT_READS).filter(|position| self.share.has(**position as usize));
        let mut latest: Vec<_> = own.copied().collect();
        latest.sort_unstable();
        self.front = latest.get(latest.len() * 3 / 4).map_or(self.start, |position| *position as usize);
    }

    fn fit_share(&mut self) {
        self.strays = 0;
        let Some(fit) = fit(self.recent.make_contiguous()) else { return };
        self.is_early = fit.is_early;
        if fit.share != self.share || self.now.fetcher == (0, 0) {
            self.share = fit.share;
            self.start = fit.start;
            self.now.fetcher = (fit.start, 0);
        }
        self.find_front();
    }

    fn begin_epoch(&mut self) {
        self.now = self.next.take().expect("reads of the next epoch were seen");
        self.epochs_begun += 1;
        self.confidence = FULL_CONFIDENCE;
        self.reads_of_next = 0;
        self.recent.clear();
        self.start = 0;
        self.front = 0;
        self.furthest = 0;
        self.sweep = 0;
    }

    /// The position at which fetching stops for now. It counts on into the next epoch.
    fn horizon(&self) -> usize {
        if self.is_early {
            return self.front + self.share.period();
        }
        let ahead = self.window.min(SAMPLES_AHEAD + self.reads_in_order as usize / 4);
        self.front + self.share.spread(ahead)
    }

    fn epoch_to_fetch(&mut self) -> Option<(&mut Epoch, usize)> {
        let samples = self.numbering.samples();
        let usual_end = self.usual_end.filter(|end| self.front < *end + self.share.period());
        let end = usual_end.unwrap_or(samples).min(samples).next_multiple_of(self.share.period());
        let horizon = self.horizon();
        if let Some(sample) = self.now.next_unread(self.share, end.min(horizon)) {
            return Some((&mut self.now, sample));
        }
        // This epoch may be the last, so only a little of the next is fetched before it begins.
        let beyond = horizon.checked_sub(end)?.min(end / 8);
        let next = self.next.get_or_insert_with(|| Epoch::new(self.now.shuffle.next(samples), samples));
        let sample = next.next_unread(self.share, beyond)?;
        Some((next, sample))
    }

    fn is_due(&self, file: usize) -> bool {
        let Some(sample) = self.numbering.sample_of(file) else { return true };
        let position = self.now.positions[sample] as usize;
        let is_due_now = position >= self.start && self.share.has(position) && self.now.read_at[position] == 0;
        let is_due_next = self.next.as_ref().is_some_and(|next| {
            let position = next.positions[sample] as usize;
            self.share.has(position) && position <= next.fetcher.0
        });
        is_due_now || is_due_next
    }
}

impl Schedule for Forecast {
    fn candidate(&mut self) -> Option<usize> {
        if !self.is_sure() {
            return None;
        }
        let (epoch, sample) = self.epoch_to_fetch()?;
        let part = epoch.fetcher.1;
        Some(self.numbering.files_of(sample)[part] as usize)
    }

    fn settle(&mut self, fetched: bool) {
        let file = self.candidate().expect("only a candidate is settled");
        if fetched {
            self.ledger.set_unread(file, true);
            self.fetched_bytes += self.ledger.sizes[file];
        }
        let sample = self.numbering.sample_of(file).expect("a candidate is in a sample");
        let parts = self.numbering.files_of(sample).len();
        let (epoch, _) = self.epoch_to_fetch().expect("it has a candidate");
        let (position, part) = epoch.fetcher;
        epoch.fetcher = if part + 1 < parts { (position, part + 1) } else { (position + 1, 0) };
    }

    fn affords(&self, bytes: u64) -> bool {
        self.ledger.unread_bytes + bytes <= self.read_bytes.saturating_mul(BUDGET)
    }

    fn victim(&mut self) -> Option<usize> {
        loop {
            let file = match self.spent.pop_front() {
                Some(file) => file as usize,
                None if self.sweep < self.is_spent.len() => {
                    self.sweep += 1;
                    self.sweep - 1
                }
                None => return None,
            };
            self.is_spent[file] = false;
            if !self.is_due(file) {
                self.ledger.set_unread(file, false);
                return Some(file);
            }
        }
    }

    fn spare(&mut self, file: usize) {
        if !std::mem::replace(&mut self.is_spent[file], true) {
            self.spent.push_back(file as u32);
        }
    }

    fn unread_bytes(&self) -> u64 {
        self.ledger.unread_bytes
    }
}
