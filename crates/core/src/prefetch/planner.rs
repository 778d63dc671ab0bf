//! Gives each read to the order or the dataset that it belongs to, and lets them take turns at fetching.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::dataset::{Candidate, Dataset, covers};
use super::driver::Step;
use super::foreseen::Foreseen;
use super::guesser::Guesser;
use super::order::Announced;
use super::windows::Windows;
use crate::cache::Room;
use crate::namespace::{File, Folder, Ino, Namespace};
use crate::policy::detect::{Detector, Found};
use crate::policy::trust::is_ranks_shard;
use crate::read::Reader;
use crate::{Settings, Time, status};

/// The reads that revealed a dataset are among the last few.
const REMEMBERED_READS: usize = 256;
/// Long enough for a validation pass or a slow start, during which the training set is not read.
const FORGET_AFTER: Duration = Duration::from_secs(1800);
const MOST_FORESEEN: usize = 32;
const MOST_ORDERS: usize = 256;
const MOST_RANGE_ORDERS: usize = 32;
/// Files that are named like a rank's part of a checkpoint are a dataset all the same, once so many have been read.
const MOST_SHARDS: u32 = 256;
const SHARD_PAUSE: Duration = Duration::from_secs(60);
/// New reads are looked at again after this long.
const TURN: Duration = Duration::from_millis(5);

pub struct Planner {
    namespace: Arc<Namespace>,
    reader: Arc<Reader>,
    detector: Detector,
    recent: VecDeque<(Time, File)>,
    candidates: Vec<Candidate>,
    datasets: BTreeMap<Ino, Dataset>,
    /// The latest first.
    orders: VecDeque<Announced>,
    windows: VecDeque<Windows>,
    guesser: Guesser,
    foreseen: Vec<Foreseen>,
    /// How many such files have been read without a long pause, and when the last was.
    shards: (u32, Time),
    fetches: bool,
    protects: bool,
    limit: u64,
}

impl Planner {
    pub fn new(namespace: Arc<Namespace>, reader: Arc<Reader>, settings: &Settings) -> Self {
        Self {
            namespace,
            reader,
            detector: Detector::default(),
            recent: VecDeque::new(),
            candidates: Vec::new(),
            datasets: BTreeMap::new(),
            orders: VecDeque::new(),
            windows: VecDeque::new(),
            guesser: Guesser::default(),
            foreseen: Vec::new(),
            shards: (0, Time::NEVER),
            fetches: settings.prefetch,
            protects: settings.epoch_eviction,
            limit: settings.prefetch_limit,
        }
    }

    pub fn expect(&mut self, files: Vec<File>) {
        self.orders.truncate(MOST_ORDERS - 1);
        self.orders.push_front(Announced::new(files, &self.reader));
    }

    pub fn expect_ranges(&mut self, ranges: Vec<(File, Range<u64>)>) {
        self.windows.truncate(MOST_RANGE_ORDERS - 1);
        self.windows.push_front(Windows::new(ranges, &self.reader));
    }

    /// The first is being loaded.
    pub fn expect_shards(&mut self, shards: Vec<File>) {
        let [loading, next, ..] = &shards[..] else { return };
        if !self.orders.iter().any(|order| order.expects(loading) || order.expects(next)) {
            self.orders.truncate(MOST_ORDERS - 1);
            self.orders.push_front(Announced::of_shards(shards, &self.reader));
        }
    }

    /// Only one order gets it, or one that was abandoned would go on by chance.
    pub fn read_range(&mut self, ino: Ino, read: &Range<u64>, is_paged: bool) {
        if !self.windows.iter_mut().any(|windows| windows.read(ino, read, is_paged)) {
            self.windows.iter_mut().for_each(|windows| windows.stray(ino, read));
        }
    }

    pub fn status(&self) -> status::Prefetch {
        let root = &self.namespace.root.prefix;
        let is_foreseen = |dataset: &Dataset| self.foreseen.iter().any(|foreseen| foreseen.covers(&dataset.root));
        let guessed =
            self.datasets.values().filter(|dataset| !is_foreseen(dataset)).map(|dataset| dataset.status(root));
        let mut datasets: Vec<_> = guessed.chain(self.foreseen.iter().map(|foreseen| foreseen.status(root))).collect();
        datasets.sort_by(|a, b| a.path.cmp(&b.path));
        let orders = (self.orders.len() + self.windows.len()) as u64;
        status::Prefetch { datasets, orders, unread_bytes: self.unread_bytes() }
    }

    fn unread_bytes(&self) -> u64 {
        let announced: u64 = self.orders.iter().map(Announced::unread_bytes).sum();
        let foreseen: u64 = self.foreseen.iter().map(Foreseen::unread_bytes).sum();
        let ranges: u64 = self.windows.iter().map(Windows::unread_bytes).sum();
        announced + ranges + foreseen + self.datasets.values().map(Dataset::unread_bytes).sum::<u64>()
    }

    /// Other machines load the other shards, so fetching those would be pure cost.
    fn is_shard(&mut self, file: &File) -> bool {
        if !is_ranks_shard(&file.folder().prefix, file.name()) {
            return false;
        }
        let (count, last) = self.shards;
        let count = if last.elapsed() > SHARD_PAUSE { 1 } else { count.saturating_add(1) };
        self.shards = (count, Time::now());
        count <= MOST_SHARDS
    }

    /// Returns whether an order that has been worked out was waiting for the read.
    fn foresee(&mut self, file: &File, from_ram: bool) -> bool {
        if let Some(foreseen) = self.foreseen.iter_mut().find(|foreseen| foreseen.expects(file)) {
            foreseen.read(file, from_ram);
            return true;
        }
        for foreseen in &mut self.foreseen {
            foreseen.read(file, from_ram);
        }
        for wrong in self.foreseen.extract_if(.., |foreseen| foreseen.is_wrong()) {
            self.guesser.try_again(wrong);
        }
        // No order expects the first read of a batch, and a search among those would find the same order again.
        let is_accounted_for = self.foreseen.iter().any(|foreseen| foreseen.is_sure_of(file));
        // What the kernel holds needs no fetching.
        if self.fetches && !from_ram && !is_accounted_for {
            self.guesser.read(file);
        }
        false
    }

    pub fn read(&mut self, file: File, from_ram: bool) {
        self.reader.cache.touch(self.reader.id(&file));
        // An order says exactly what this machine will read, so nothing more should be guessed from its reads.
        let announced = self.orders.iter_mut().fold(false, |announced, order| order.read(&file) | announced);
        if announced || !(self.fetches || self.protects) || self.reader.cache.capacity() == 0 {
            return;
        }
        if self.is_shard(&file) {
            return;
        }
        let was_foreseen = self.foresee(&file, from_ram);
        let now = Time::now();
        let path: Vec<_> = file.folder().ancestors().cloned().collect();
        let mut covered = None;
        for (level, folder) in path.iter().enumerate() {
            if let Some(dataset) = self.datasets.get_mut(&folder.ino).filter(|dataset| dataset.deep || level == 0) {
                self.reader.transfers.file_was_read(dataset.read(file.clone(), from_ram, was_foreseen));
                covered = Some(Found { level, deep: dataset.deep });
            }
            for candidate in self.candidates.iter_mut().filter(|c| c.root.ino == folder.ino && (c.deep || level == 0)) {
                candidate.reads.push(file.clone());
                covered = Some(Found { level, deep: candidate.deep });
            }
        }
        let inos: Vec<_> = path.iter().map(|folder| folder.ino.0).collect();
        let found = self.detector.read(file.ino().0, file.size(), &inos, covered, now);
        if self.recent.len() == REMEMBERED_READS {
            self.recent.pop_front();
        }
        self.recent.push_back((now, file));
        if let Some(Found { level, deep }) = found {
            self.propose(&path[level], deep);
        }
    }

    fn propose(&mut self, root: &Arc<Folder>, deep: bool) {
        let evidence: Vec<_> = self.recent.iter().filter(|(_, file)| covers(root, deep, file.folder())).collect();
        let began = evidence.first().map_or_else(Time::now, |(time, _)| *time);
        let reads = evidence.into_iter().map(|(_, file)| file.clone()).collect();
        self.candidates.push(Candidate::new(&self.namespace, root.clone(), deep, reads, began));
    }

    fn adopt(&mut self, candidate: Candidate) {
        let inside_another = |other: &Dataset| other.deep && covers(&other.root, true, &candidate.root);
        if self.datasets.values().any(inside_another) {
            return;
        }
        self.drop_datasets(|other| covers(&candidate.root, candidate.deep, &other.root));
        let dataset = Dataset::new(candidate, &self.namespace, &self.reader, self.protects);
        self.guesser.found_dataset(dataset.root.ino);
        self.datasets.insert(dataset.root.ino, dataset);
    }

    fn work_out_orders(&mut self) {
        let roots = self.datasets.values().map(|dataset| (&dataset.root, dataset.deep));
        for foreseen in self.guesser.step(roots, &self.namespace, &self.reader) {
            self.datasets
                .values_mut()
                .filter(|dataset| foreseen.covers(&dataset.root))
                .for_each(Dataset::stop_guessing);
            self.foreseen.push(foreseen);
        }
        self.foreseen.drain(..self.foreseen.len().saturating_sub(MOST_FORESEEN));
        self.foreseen.retain(|foreseen| foreseen.last_read.elapsed() < FORGET_AFTER);
    }

    fn drop_datasets(&mut self, doomed: impl Fn(&Dataset) -> bool) -> Vec<Dataset> {
        let dropped: Vec<_> =
            self.datasets.extract_if(.., |_, dataset| doomed(dataset)).map(|(_, dataset)| dataset).collect();
        dropped.iter().for_each(|dataset| self.reader.set_room(dataset.root.ino, None));
        dropped
    }

    /// Starts what can be started. Returns whether there may be more to do before the next read.
    pub fn step(&mut self) -> bool {
        let ready: Vec<_> = self.candidates.extract_if(.., |candidate| candidate.is_ready()).collect();
        ready.into_iter().for_each(|candidate| self.adopt(candidate));
        for outdated in self.drop_datasets(Dataset::is_outdated) {
            self.propose(&outdated.root, outdated.deep);
        }
        self.drop_datasets(|dataset| dataset.last_read.elapsed() > FORGET_AFTER);
        self.orders.retain(|order| !order.is_finished() && order.last_read.elapsed() < FORGET_AFTER);
        self.windows.retain(|windows| !windows.is_finished() && windows.last_read.elapsed() < FORGET_AFTER);
        for at in 0..self.windows.len() {
            let allowance = self.limit.saturating_sub(self.unread_bytes());
            self.windows[at].step(&self.reader, allowance);
        }
        for dataset in self.datasets.values().filter(|_| self.protects) {
            self.reader.set_room(dataset.root.ino, Some(Room(dataset.plan.horizon())));
        }

        let is_postponed =
            !self.guesser.is_early() && self.datasets.values().any(|dataset| dataset.is_nearly_fetched(&self.reader));
        if !is_postponed {
            self.work_out_orders();
        }

        let began = Time::now();
        loop {
            let mut allowance = self.limit.saturating_sub(self.unread_bytes());
            let mut furthest = Step::Idle;
            for order in &mut self.orders {
                let before = order.unread_bytes();
                furthest = furthest.max(order.step(&self.reader, allowance));
                allowance = allowance.saturating_sub(order.unread_bytes() - before);
            }
            for foreseen in &mut self.foreseen {
                let before = foreseen.unread_bytes();
                furthest = furthest.max(foreseen.step(&self.reader, allowance, self.protects));
                allowance = allowance.saturating_sub(foreseen.unread_bytes().saturating_sub(before));
            }
            for dataset in self.datasets.values_mut().filter(|_| self.fetches && !self.guesser.is_about_to_know()) {
                let before = dataset.unread_bytes();
                furthest = furthest.max(dataset.step(&self.reader, allowance));
                allowance = allowance.saturating_sub(dataset.unread_bytes() - before);
            }
            if furthest != Step::Moved || began.elapsed() > TURN {
                return furthest != Step::Idle
                    || !self.candidates.is_empty()
                    || self.guesser.is_searching()
                    || is_postponed;
            }
        }
    }
}
