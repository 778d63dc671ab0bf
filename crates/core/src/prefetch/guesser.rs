//! Collects the reads that no known order explains, and searches for their shuffle within a budget of CPU.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use super::dataset::covers;
use super::foreseen::{Foreseen, Scope};
use crate::Time;
use crate::namespace::{File, Folder, Ino, Namespace};
use crate::policy::detect::kind;
use crate::policy::shuffle::{Finding, Numbering, Reach, Search, Shuffle, Trail, numberings};
use crate::read::Reader;

/// A search is made when there are so many reads, with so many million swaps. More reads make each test shorter.
const ROUNDS: [(usize, Reach, u64); 5] = [
    (24, Reach::EpochStart, 4),
    (64, Reach::Anywhere, 8),
    (256, Reach::EpochStart, 40),
    (512, Reach::Anywhere, 15),
    (2048, Reach::Anywhere, 15),
];
const MILLION: u64 = 1_000_000;
/// What all rounds take, which is about half a second. It is earned back in this time.
const FULL_CREDIT: u64 = 82 * MILLION;
const EARNING_TIME: Duration = Duration::from_secs(3600);
/// Enough for the first two rounds. A new dataset, or the end of a known order, gets as much in any case.
const FRESH_CREDIT: u64 = 12 * MILLION;
/// A few milliseconds, after which the thread turns to fetching again.
const SWAPS_PER_TURN: u64 = MILLION / 2;
/// The reads after such a pause may be another job's, or another epoch's.
const PAUSE: Duration = Duration::from_secs(3);
/// Reads in the order of their names are looked at once more when there are so many, and then left alone for a while.
const UNSHUFFLED_READS: usize = 256;
const UNSHUFFLED_REST: usize = 1024;
/// A few large class folders are each taken for a dataset, so the job's own may be this many folders further up.
const LEVELS_UP: usize = 2;

/// One way in which the job may see its dataset.
struct View {
    scope: Arc<Scope>,
    numbering: Numbering,
}

impl View {
    fn trail(&self, reads: &[File]) -> Option<Trail> {
        let files = reads.iter().filter_map(|file| self.scope.index_of(file));
        Trail::new(self.numbering.samples(), files.filter_map(|file| self.numbering.sample_of(file)))
    }
}

#[derive(Default)]
pub struct Guesser {
    reads: Vec<File>,
    began: Time,
    last_read: Time,
    to_skip: usize,
    round: usize,
    /// No round begins with fewer reads than this.
    awaited: usize,
    /// They take a while to make, so they are kept for as long as they would be made from the same folders and kinds.
    views: Vec<View>,
    made_from: (Vec<Ino>, usize),
    /// With the views that its trails belong to.
    search: Option<(Search, Vec<usize>)>,
    /// What may follow an order that has ended.
    successors: Vec<Shuffle>,
    stopped_at: usize,
    known_datasets: HashSet<Ino>,
    /// When all of the credit will have been earned back.
    in_debt_until: Time,
}

fn earning_time(swaps: u64) -> Duration {
    EARNING_TIME.mul_f64(swaps as f64 / FULL_CREDIT as f64)
}

impl Guesser {
    fn credit(&self) -> u64 {
        let debt = (self.in_debt_until - Time::now()).div_duration_f64(EARNING_TIME);
        (FULL_CREDIT as f64 * (1.0 - debt).max(0.0)) as u64
    }

    fn grant_fresh_credit(&mut self) {
        self.in_debt_until = self.in_debt_until.min(Time::now() + earning_time(FULL_CREDIT - FRESH_CREDIT));
    }

    fn start_over(&mut self) {
        self.reads.clear();
        self.search = None;
        self.round = 0;
        self.awaited = 0;
        self.to_skip = 0;
    }

    fn forget_views(&mut self) {
        self.views = Vec::new();
        self.made_from = Default::default();
    }

    pub fn read(&mut self, file: &File) {
        let pause = std::mem::replace(&mut self.last_read, Time::now()).elapsed();
        // Large samples are read slowly, and are one run all the same.
        let usual_pause = (self.last_read - self.began) / self.reads.len().max(1) as u32;
        let is_over = self.round == ROUNDS.len();
        if pause > PAUSE
            && (is_over || (self.reads.len() > 8 && pause > 4 * usual_pause))
            && self.credit() >= FRESH_CREDIT
        {
            self.start_over();
            self.forget_views();
        }
        if self.to_skip > 0 {
            self.to_skip -= 1;
        } else if self.round < ROUNDS.len() {
            if self.reads.is_empty() {
                self.began = self.last_read;
            }
            // Its dataset may take long to list, or may never be found.
            if self.reads.len() == 2 * ROUNDS[ROUNDS.len() - 1].0 {
                self.reads.drain(..self.reads.len() / 2);
            }
            self.reads.push(file.clone());
        }
    }

    pub fn found_dataset(&mut self, root: Ino) {
        if self.known_datasets.insert(root) && self.round == ROUNDS.len() {
            self.grant_fresh_credit();
            self.start_over();
        }
    }

    /// The job has left an order that was known. Its reads since then are kept, as they begin the next.
    pub fn try_again(&mut self, wrong: Foreseen) {
        tracing::info!("the reads of {:?} no longer follow the order that was worked out", wrong.root().prefix);
        self.successors = wrong.forecast.successors();
        self.stopped_at = wrong.forecast.stopped_at();
        self.grant_fresh_credit();
        let latest = self.reads.split_off(self.reads.len().saturating_sub(ROUNDS[0].0));
        self.start_over();
        self.reads = latest;
    }

    /// Whether its next round is a short one.
    pub fn is_early(&self) -> bool {
        self.round < 2
    }

    pub fn is_searching(&self) -> bool {
        self.search.is_some()
    }

    /// Most jobs are found in the first round, which is too soon for fetching at random to be worth it.
    pub fn is_about_to_know(&self) -> bool {
        let is_first_round = self.round == 0 && self.awaited == 0 && self.to_skip == 0;
        is_first_round && !self.views.is_empty() && !self.reads.is_empty()
    }

    /// Goes on for a moment. `roots` are those of the datasets, each with whether it is deep.
    pub fn step<'a>(
        &mut self,
        roots: impl Iterator<Item = (&'a Arc<Folder>, bool)>,
        namespace: &Namespace,
        reader: &Reader,
    ) -> Vec<Foreseen> {
        let mut roots = roots.peekable();
        if self.search.is_none() {
            let Some((needed, ..)) = ROUNDS.get(self.round) else { return Vec::new() };
            let is_due = self.reads.len() >= self.awaited.max(*needed);
            let lacks_views = self.made_from.0.is_empty() && self.reads.len() >= ROUNDS[0].0 / 2;
            if roots.peek().is_none() || !(is_due || lacks_views) {
                return Vec::new();
            }
            self.make_views(roots, namespace);
            return if is_due { self.begin_round(reader) } else { Vec::new() };
        }
        let Some((search, trailed)) = &mut self.search else { return Vec::new() };
        let before = search.spent();
        let finding = search.advance(SWAPS_PER_TURN);
        self.in_debt_until = self.in_debt_until.max(Time::now()) + earning_time(search.spent() - before);
        match finding {
            Finding::NotYet => Vec::new(),
            Finding::Nothing => {
                self.end_round();
                Vec::new()
            }
            Finding::Shuffle(shuffle, fitting) => {
                let fitting: Vec<_> = fitting.into_iter().map(|trail| trailed[trail]).collect();
                let is_next_epoch = search.tried() <= self.successors.len();
                let mut found = self.follow(&shuffle, &fitting, reader);
                if is_next_epoch {
                    found.iter_mut().for_each(|foreseen| foreseen.forecast.expect_end_at(self.stopped_at));
                }
                self.start_over();
                self.successors.clear();
                found
            }
        }
    }

    fn end_round(&mut self) {
        self.search = None;
        self.round += 1;
        if self.round == ROUNDS.len() {
            self.reads = Vec::new();
            self.forget_views();
        }
    }

    fn make_views<'a>(&mut self, roots: impl Iterator<Item = (&'a Arc<Folder>, bool)>, namespace: &Namespace) {
        let count = |root: &Folder, deep| self.reads.iter().filter(|file| covers(root, deep, file.folder())).count();
        let mut scopes = BTreeMap::new();
        for (root, deep) in roots {
            let mut reads = count(root, deep);
            if reads == 0 {
                continue;
            }
            scopes.insert((root.ino, deep), root.clone());
            for above in root.ancestors().skip(usize::from(deep)).take(LEVELS_UP + usize::from(!deep)) {
                // A stray read beside the dataset, such as that of its index, is no reason to look there.
                let more = count(above, true);
                if more > reads + 1 {
                    scopes.insert((above.ino, true), above.clone());
                    reads = more;
                }
            }
        }
        let kinds: HashSet<_> = self.reads.iter().map(|file| kind(file.name())).collect();
        let made_from = (scopes.keys().map(|(ino, _)| *ino).collect(), kinds.len());
        if made_from == self.made_from {
            return;
        }
        self.made_from = made_from;
        self.views.clear();
        for ((_, deep), root) in scopes {
            let Some(scope) = Scope::new(namespace, &root, deep).map(Arc::new) else { continue };
            let numberings = numberings(&scope.files, &scope.indexes_of(&self.reads));
            self.views.extend(numberings.into_iter().map(|numbering| View { scope: scope.clone(), numbering }));
        }
    }

    fn begin_round(&mut self, reader: &Reader) -> Vec<Foreseen> {
        let trails = self.views.iter().enumerate().filter_map(|(index, view)| Some((index, view.trail(&self.reads)?)));
        let (trailed, trails): (Vec<_>, Vec<_>) = trails.unzip();
        if let Some(unshuffled) = trails.iter().position(Trail::is_unshuffled) {
            return self.consider_unshuffled(trailed[unshuffled], reader);
        }
        if trails.is_empty() {
            self.end_round();
            return Vec::new();
        }
        let (_, reach, millions) = ROUNDS[self.round];
        let budget = self.credit().min(millions * MILLION);
        self.search = Some((Search::new(trails, self.successors.clone(), reach, budget), trailed));
        Vec::new()
    }

    /// A reader in name order is followed without this. It helps only a machine that reads every so manyth sample.
    fn consider_unshuffled(&mut self, view: usize, reader: &Reader) -> Vec<Foreseen> {
        let View { scope, numbering } = &self.views[view];
        if numbering.is_dealt_out(&scope.indexes_of(&self.reads)) {
            let found = self.follow(&Shuffle::none(), &[view], reader);
            self.start_over();
            return found;
        }
        if self.reads.len() < UNSHUFFLED_READS {
            self.awaited = 2 * self.reads.len();
        } else {
            self.start_over();
            self.to_skip = UNSHUFFLED_REST;
            self.awaited = UNSHUFFLED_READS;
        }
        Vec::new()
    }

    /// Of the views that fit and hold the same files, such as two numberings that hardly differ, the first is taken.
    fn follow(&mut self, shuffle: &Shuffle, fitting: &[usize], reader: &Reader) -> Vec<Foreseen> {
        let mut found: Vec<Foreseen> = Vec::new();
        for (index, View { scope, numbering }) in std::mem::take(&mut self.views).into_iter().enumerate() {
            let overlaps =
                |other: &Foreseen| other.covers(&scope.root) || covers(&scope.root, scope.deep, other.root());
            if fitting.contains(&index) && !found.iter().any(overlaps) {
                tracing::info!(
                    "the reading order of {:?} is known: {} samples",
                    scope.root.prefix,
                    numbering.samples()
                );
                found.push(Foreseen::new(scope, numbering, shuffle.clone(), &self.reads, self.began, reader));
            }
        }
        self.forget_views();
        found
    }
}
