//! How many requests may be in flight before a guess has to wait, so that guessing never costs a job time.
//!
//! A guess may be wasted, so it may use only what the job leaves of the link, the store and the disk. That is found by
//! trying: if half as many requests again make each one slower than it was without guesses, something is full, and the
//! throughput of that moment says how many it carries. The limit then stays just under that for a while.
//!
//! A job that comes in bursts may fill the link during each, and guesses then use the gaps between them.
//!
//! Guesses that are read do save time. When half of the reads are served by them, the other half may take twice as long.

use std::time::Duration;

use super::concurrency::{SIZE_CLASSES, median, size_class};
use crate::Time;

const SHORTEST_ROUND: usize = 16;
/// Halfway between no slowdown and that of a full link under `CAREFUL_GROWTH`, and so well clear of noise.
const CONGESTED: f64 = 1.22;
const CAREFUL_GROWTH: f64 = 1.5;
/// Requests that take this many times their best already wait in a queue, so there is no need to try.
const QUEUED: f64 = 2.0;
const HEADROOM: f64 = 0.9;
/// Less than this many times the job's own requests is within the error of a try.
const LEAST_ROOM: f64 = 1.15;
/// Rounds to wait after a try that found the limit. One that found no room at all was pure cost, and waits much longer.
const REST: u32 = 8;
const RESTS_WHEN_FULL: [u32; 2] = [64, 512];
/// More than the end of an epoch takes.
const LIGHT_ROUNDS: u32 = 4;
/// A job has gaps if none of its requests is in flight for this share of the time, or for this long while it reads.
const GAP_SHARE: f64 = 0.25;
const LONG_GAP: Duration = Duration::from_millis(50);
const GUESSES_IN_A_GAP: f64 = 8.0;
const MOST_TOLERANCE: f64 = 4.0;
/// A hiccup of the machine slows a whole round. So the link is taken to carry the most that it did in so many.
const REMEMBERED_ROUNDS: usize = 3;
/// Some throttling is background noise on any store.
const THROTTLED_SHARE: f64 = 0.1;

/// What was in flight when a request ended, with that request.
#[derive(Clone, Copy)]
pub struct Load {
    pub all: usize,
    pub guesses: usize,
}

/// The logarithm of a request's usual pace without guesses.
#[derive(Clone, Copy, Default)]
struct Quiet {
    pace: f64,
    samples: u32,
}

#[derive(Default)]
struct Round {
    /// Against the pace without guesses, and against the best pace.
    slowdowns: Vec<f64>,
    queueing: Vec<f64>,
    all: usize,
    guesses: usize,
    throttled: usize,
    held_back: bool,
    began: Time,
    idle: Duration,
}

#[derive(Clone, Copy)]
enum Stage {
    /// Counts the rounds of growth in a row.
    Growing(u32),
    Resting {
        rounds: u32,
        capacity: f64,
    },
    /// The job fills the link by itself. `light` counts the rounds in a row in which it did not come close.
    Full {
        rounds: u32,
        capacity: f64,
        light: u32,
    },
}

pub struct Spare {
    limit: f64,
    /// How many of the job's own requests were in flight in the last round. A moment with fewer leaves no room.
    own: f64,
    /// Set while none is.
    idle_since: Option<Time>,
    has_gaps: bool,
    stage: Stage,
    rest_when_full: u32,
    /// From the bucket, and from the shared cache.
    quiet: [[Quiet; SIZE_CLASSES]; 2],
    round: Round,
    /// How many requests' worth of throughput the latest rounds had.
    carried: [f64; REMEMBERED_ROUNDS],
    /// Of the reads that needed a download, the share that found it done.
    hit_share: f64,
}

impl Default for Spare {
    fn default() -> Self {
        Self {
            limit: 4.0,
            own: 0.0,
            idle_since: None,
            has_gaps: false,
            stage: Stage::Growing(0),
            rest_when_full: RESTS_WHEN_FULL[0],
            quiet: Default::default(),
            round: Round::default(),
            carried: [0.0; REMEMBERED_ROUNDS],
            hit_share: 0.0,
        }
    }
}

impl Spare {
    /// Whether a guess may join these requests.
    pub fn admits(&mut self, load: Load) -> bool {
        let own = self.own.max((load.all - load.guesses) as f64);
        let is_full = matches!(self.stage, Stage::Full { .. });
        let admits = !is_full && own + (load.guesses + 1) as f64 <= self.limit.max(1.0);
        self.round.held_back |= !admits;
        let fits_gap =
            self.has_gaps && load.all == load.guesses && (load.all as f64) < self.limit.max(GUESSES_IN_A_GAP);
        admits || fits_gap
    }

    /// One of the job's own requests has begun or ended.
    pub fn moved(&mut self, load: Load, now: Time) {
        if load.all == load.guesses {
            self.idle_since = Some(now);
        } else if let Some(since) = self.idle_since.take() {
            self.round.idle += now - since.max(self.round.began);
        }
    }

    /// A program has read a file of a dataset.
    pub fn file_was_read(&mut self, was_guessed: bool, now: Time) {
        self.has_gaps |= self.idle_since.is_some_and(|since| now - since >= LONG_GAP);
        if was_guessed {
            self.count_read(true);
        }
    }

    /// Those that the cache had anyway do not count.
    pub fn count_read(&mut self, was_guessed: bool) {
        self.hit_share += (f64::from(u8::from(was_guessed)) - self.hit_share) / 128.0;
    }

    pub fn throttled(&mut self) {
        self.round.throttled += 1;
    }

    /// `pace` includes writing it to the cache. `queueing` is its pace ÷ the best of its size.
    pub fn finished(&mut self, bytes: u64, is_shared: bool, pace: f64, queueing: f64, load: Load, now: Time) {
        let quiet = &mut self.quiet[usize::from(is_shared)][size_class(bytes)];
        if quiet.samples == 0 {
            quiet.pace = pace.ln();
        }
        let slowdown = pace.ln() - quiet.pace;
        // The first requests also had to connect, so a much faster one corrects them even among guesses.
        if load.guesses == 0 || quiet.samples == 0 || slowdown < -0.7 {
            quiet.samples += 1;
            quiet.pace += slowdown.min(0.5) / f64::from(quiet.samples.min(32));
        }
        let round = &mut self.round;
        round.slowdowns.push(slowdown.exp());
        round.queueing.push(queueing);
        round.all += load.all;
        round.guesses += load.guesses;
        if round.slowdowns.len() >= SHORTEST_ROUND.max(load.all) {
            self.end_round(now);
        }
    }

    fn end_round(&mut self, now: Time) {
        let mut round = std::mem::replace(&mut self.round, Round { began: now, ..Round::default() });
        // The silence after a job's last read is no gap.
        if self.idle_since.is_none() {
            self.has_gaps = round.began != Time::NEVER && round.idle.div_duration_f64(now - round.began) >= GAP_SHARE;
        }
        let requests = round.slowdowns.len() as f64;
        let in_flight = round.all as f64 / requests;
        self.own = (round.all - round.guesses) as f64 / requests;
        let tolerance = MOST_TOLERANCE.min(1.0 / (1.0 - self.hit_share));
        let is_throttled = round.throttled as f64 > THROTTLED_SHARE * requests;
        let slowdown = if is_throttled { 2.0 * tolerance } else { median(&mut round.slowdowns) };
        if is_throttled {
            self.carried.fill(0.0);
        }
        self.carried.rotate_left(1);
        self.carried[0] = in_flight / slowdown.max(1.0);
        if round.guesses > 0 && slowdown > CONGESTED * tolerance {
            self.found_capacity(in_flight / slowdown, tolerance);
        }
        match self.stage {
            Stage::Resting { rounds, capacity } => {
                self.limit = HEADROOM * capacity * tolerance;
                self.stage =
                    if rounds > 0 { Stage::Resting { rounds: rounds - 1, capacity } } else { Stage::Growing(0) };
            }
            Stage::Full { rounds, capacity, light } => {
                let light = if 2.0 * self.own < capacity * tolerance { light + 1 } else { 0 };
                self.limit = HEADROOM * capacity;
                let is_over = rounds == 0 || light == LIGHT_ROUNDS;
                self.stage =
                    if is_over { Stage::Growing(0) } else { Stage::Full { rounds: rounds - 1, capacity, light } };
            }
            Stage::Growing(rounds) if round.held_back && median(&mut round.queueing) <= QUEUED * tolerance => {
                let growth = if rounds < 2 { CAREFUL_GROWTH } else { 2.0 };
                self.limit = self.limit.max((in_flight * growth).ceil());
                self.stage = Stage::Growing(rounds + 1);
            }
            Stage::Growing(_) => {}
        }
    }

    fn found_capacity(&mut self, capacity: f64, tolerance: f64) {
        // These are the last requests of the same try.
        if matches!(self.stage, Stage::Full { .. }) {
            return;
        }
        if HEADROOM * capacity * tolerance >= self.own * LEAST_ROOM {
            self.rest_when_full = RESTS_WHEN_FULL[0];
            // Only here, since a job that fills the link has rounds in which more of its own requests queue.
            self.stage = Stage::Resting { rounds: REST, capacity: self.carried.into_iter().fold(capacity, f64::max) };
        } else {
            self.stage = Stage::Full { rounds: self.rest_when_full, capacity, light: 0 };
            self.rest_when_full = RESTS_WHEN_FULL[1].min(2 * self.rest_when_full);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs readers over a link that this many requests fill. Returns their time ÷ that without guesses, and the mean
    /// number of guesses in flight.
    fn run(readers: usize, capacity: f64, noise: f64, hit_share: f64) -> (f64, f64) {
        let mut spare = Spare::default();
        let mut random = fastrand::Rng::with_seed(1);
        let alone = (readers as f64 / capacity).max(1.0);
        let (mut time, mut guessed) = (0.0, 0);
        for step in 0..2000 {
            let guesses = (0..512)
                .take_while(|guesses| step >= 2 && spare.admits(Load { all: readers + guesses, guesses: *guesses }))
                .count();
            let all = readers + guesses;
            let pace = (all as f64 / capacity).max(1.0);
            for _ in 0..all {
                let jitter = (noise * (random.f64() + random.f64() - 1.0)).exp();
                spare.finished(100_000, false, pace * jitter, 1.0, Load { all, guesses }, Time(1));
                spare.count_read(random.f64() < hit_share);
            }
            time += pace / alone / 2000.0;
            guessed += guesses;
        }
        (time, guessed as f64 / 2000.0)
    }

    #[test]
    fn a_full_link_is_left_alone() {
        for (readers, capacity) in [(8, 8.0), (8, 2.0), (1, 1.0), (64, 20.0)] {
            for noise in [0.0, 0.8] {
                let (time, _) = run(readers, capacity, noise, 0.0);
                assert!(time < 1.04, "{readers} on {capacity}, {noise}: {time}");
            }
        }
    }

    #[test]
    fn what_is_left_of_a_link_is_used_however_noisy_it_is() {
        for noise in [0.0, 0.8] {
            let (time, guesses) = run(8, 100.0, noise, 0.0);
            assert!(time < 1.1 && guesses > 60.0, "{noise}: {time}, {guesses}");
        }
    }

    #[test]
    fn the_gaps_between_bursts_are_used_though_each_burst_fills_the_link() {
        let (burst, gap) = (Load { all: 8, guesses: 0 }, Load { all: 0, guesses: 0 });
        for (pause, expected) in [(1, false), (100, true)] {
            let mut spare = Spare::default();
            let mut now = Time(1 << 40);
            for _ in 0..10 {
                now = now + Duration::from_millis(pause);
                spare.moved(burst, now);
                now = now + Duration::from_millis(100);
                (0..8).for_each(|_| spare.finished(100_000, false, 3.0, 3.0, burst, now));
                spare.moved(gap, now);
            }
            assert_eq!((spare.admits(burst), spare.admits(gap)), (false, expected));
        }
    }

    #[test]
    fn guesses_that_are_read_earn_more() {
        assert!(run(8, 100.0, 0.0, 0.5).1 > 150.0);
    }
}
