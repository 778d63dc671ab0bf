//! Jobs as PyTorch would run them, against the whole policy. `tests/mount/loaders.py` has the real libraries.

use std::collections::{HashSet, VecDeque};

use super::*;
use crate::policy::Schedule;

impl Named for String {
    fn folder_path(&self) -> &str {
        &self[..self.rfind('/').map_or(0, |slash| slash + 1)]
    }

    fn file_name(&self) -> &str {
        &self[self.folder_path().len()..]
    }
}

#[derive(Clone, Debug)]
struct Job {
    world: usize,
    ranks: std::ops::Range<usize>,
    workers: usize,
    batch: usize,
    deals_batches: bool,
    /// Of each rank's batches in the first epoch.
    skipped: usize,
}

const ONE_OF_16: Job = Job { world: 16, ranks: 5..6, workers: 8, batch: 32, deals_batches: false, skipped: 0 };

impl Job {
    /// One epoch's samples, with the workers a little out of step.
    fn reads(&self, order: &[u32], skipped: usize) -> Vec<u32> {
        let mut workers = vec![VecDeque::<u32>::new(); self.ranks.len() * self.workers];
        for (own, rank) in self.ranks.clone().enumerate() {
            let turn = if self.deals_batches { self.batch } else { 1 };
            let dealt: Vec<_> = order.chunks(turn).skip(rank).step_by(self.world).flatten().copied().collect();
            for (number, batch) in dealt.chunks(self.batch).skip(skipped).enumerate() {
                workers[own * self.workers + number % self.workers].extend(batch);
            }
        }
        let mut random = fastrand::Rng::with_seed(1);
        let mut reads = Vec::new();
        while workers.iter().any(|worker| !worker.is_empty()) {
            random.shuffle(&mut workers);
            reads.extend(workers.iter_mut().filter(|_| random.u8(..10) > 0).filter_map(VecDeque::pop_front));
        }
        reads
    }
}

fn names(count: usize) -> Vec<String> {
    (0..count).map(|file| format!("{:02}/{file:06}.jpg", file / 500)).collect()
}

fn find(files: &[String], reads: &[u32], reach: Reach) -> Option<Forecast> {
    let mut numberings = numberings(files, reads);
    let trail = |numbering: &Numbering| {
        Trail::new(numbering.samples(), reads.iter().filter_map(|file| numbering.sample_of(*file as usize)))
    };
    numberings.retain(|numbering| trail(numbering).is_some());
    let mut search = Search::new(numberings.iter().filter_map(trail).collect(), Vec::new(), reach, 20_000_000);
    let Finding::Shuffle(shuffle, fitting) = search.advance(u64::MAX / 2) else { return None };
    Some(Forecast::new(*shuffle, numberings.swap_remove(fitting[0]), vec![1; files.len()], reads, 4000))
}

/// Plays the reads. Returns how many had not been fetched ahead, and how many files were fetched ahead.
fn follow(forecast: &mut Forecast, reads: &[u32]) -> (usize, usize) {
    let (mut cached, mut waits, mut fetched) = (HashSet::new(), 0, 0);
    for file in reads.iter().map(|file| *file as usize) {
        while let Some(ahead) = forecast.candidate().filter(|_| forecast.affords(1)) {
            let is_new = cached.insert(ahead);
            fetched += usize::from(is_new);
            forecast.settle(is_new);
        }
        waits += usize::from(cached.insert(file));
        forecast.read(file);
    }
    (waits, fetched)
}

#[test]
fn shuffles_are_those_of_pytorch() {
    // torch.randperm(10, generator=torch.Generator().manual_seed(42))
    assert_eq!(Shuffle::seeded(42).order(10), [2, 6, 1, 8, 4, 5, 0, 9, 3, 7]);
}

#[test]
fn any_layout_of_ranks_is_followed_through_its_epochs() {
    let jobs = [
        ONE_OF_16,
        Job { workers: 1, ..ONE_OF_16 },
        Job { batch: 1, ..ONE_OF_16 },
        Job { world: 1, ranks: 0..1, ..ONE_OF_16 },
        Job { world: 64, ranks: 24..32, workers: 4, ..ONE_OF_16 },
        Job { world: 6, ranks: 3..6, workers: 2, ..ONE_OF_16 },
        Job { world: 16, ranks: 8..16, workers: 4, batch: 128, ..ONE_OF_16 },
        Job { skipped: 11, ..ONE_OF_16 },
        Job { deals_batches: true, ..ONE_OF_16 },
        Job { deals_batches: true, batch: 128, ..ONE_OF_16 },
        Job { deals_batches: true, workers: 1, ..ONE_OF_16 },
        Job { deals_batches: true, world: 32, ranks: 8..12, workers: 2, ..ONE_OF_16 },
    ];
    let files = names(60_011);
    for job in jobs {
        let epoch = |seed, skipped| job.reads(&Shuffle::seeded(seed).order(files.len()), skipped);
        let reads = [epoch(44, job.skipped), epoch(45, 0), epoch(46, 0)].concat();
        let mut forecast = find(&files, &reads[..96], Reach::Anywhere).unwrap_or_else(|| panic!("{job:?}"));
        let (waits, fetched) = follow(&mut forecast, &reads[96..]);
        let distinct = reads.iter().collect::<HashSet<_>>().len();
        assert!(forecast.is_sure() && forecast.epochs_begun() == 3, "{job:?}");
        assert!(waits * 30 <= distinct && fetched * 4 <= distinct * 5, "{job:?}: {waits}, {fetched} of {distinct}");
    }
}

#[test]
fn each_way_of_numbering_is_found() {
    type Sample = fn(usize) -> Vec<String>;
    let datasets: [Sample; 7] = [
        |index| vec![format!("{index}.npy")],
        |index| vec![format!("{}/{index}.wav", index / 100)],
        |index| {
            vec![format!("{}/{index:04}.{}", ["cat", "cat-big"][index / 1000], ["PNG", "jpg"][(index % 999).min(1)])]
        },
        |index| vec![format!("{index:04}.jpg"), format!("{index:04}.json")],
        |index| vec![format!("{index}.jpg"), format!("{index}.json")],
        |index| vec![format!("image_{index:04}.png"), format!("mask_{index:04}.png")],
        |index| vec![format!("{index:04}/left.png"), format!("{index:04}/right.png")],
    ];
    for sample in datasets {
        let mut files: Vec<_> = (0..2000).flat_map(sample).chain(["README.md".into()]).collect();
        files.sort();
        let samples = Job { world: 4, ranks: 1..2, ..ONE_OF_16 }.reads(&Shuffle::seeded(0).order(2000), 0);
        let paths = samples.iter().flat_map(|index| sample(*index as usize));
        let reads: Vec<_> = paths.map(|path| files.binary_search(&path).unwrap() as u32).collect();
        let mut forecast = find(&files, &reads[..64], Reach::EpochStart).unwrap_or_else(|| panic!("{:?}", sample(7)));
        assert_eq!(follow(&mut forecast, &reads[64..]).0, 0, "{:?}", sample(7));
    }
}

#[test]
fn another_kind_of_shuffle_is_not_mistaken_for_one() {
    for (count, reads) in [(130, 16), (1000, 100), (20_000, 24), (20_000, 2000)] {
        let mut order: Vec<_> = (0..count).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut order);
        assert!(find(&names(count as usize), &order[..reads], Reach::Anywhere).is_none(), "{count}, {reads}");
    }
}

#[test]
fn a_wrong_forecast_stops_at_once_and_knows_what_may_have_followed() {
    let files = names(20_000);
    let reads = ONE_OF_16.reads(&Shuffle::seeded(0).order(20_000), 0);
    let mut forecast = find(&files, &reads[..32], Reach::EpochStart).unwrap();
    follow(&mut forecast, &reads[32..300]);
    let other = ONE_OF_16.reads(&Shuffle::seeded(987_654).order(20_000), 0);
    follow(&mut forecast, &other[..12]);
    assert_eq!(forecast.candidate(), None);
    follow(&mut forecast, &other[12..40]);
    assert!(forecast.is_wrong());
    assert!(forecast.successors().iter().any(|shuffle| shuffle.order(50) == Shuffle::seeded(1).order(50)));
}

#[test]
fn epochs_that_are_cut_short_are_fetched_only_as_far_as_they_go() {
    let files = names(40_000);
    let epoch = |seed| ONE_OF_16.reads(&Shuffle::seeded(seed).order(40_000)[..16 * 32 * 16], 0);
    let mut first = find(&files, &epoch(0)[..32], Reach::EpochStart).unwrap();
    follow(&mut first, &[&epoch(0)[32..], &epoch(1)[..60]].concat());
    assert!(first.is_wrong());
    let mut later = find(&files, &epoch(1)[..60], Reach::EpochStart).unwrap();
    later.expect_end_at(first.stopped_at());
    let (waits, fetched) = follow(&mut later, &[&epoch(1)[60..], &epoch(2), &epoch(3)].concat());
    assert!(later.epochs_begun() == 3 && waits < 50 && fetched < 3 * 512 + 64, "{waits}, {fetched}");
}

#[test]
fn nothing_that_this_epoch_still_needs_is_evicted() {
    let reads = ONE_OF_16.reads(&Shuffle::seeded(0).order(20_000), 0);
    let mut forecast = find(&names(20_000), &reads[..32], Reach::EpochStart).unwrap();
    follow(&mut forecast, &reads[32..100]);
    let victims: Vec<_> = std::iter::from_fn(|| forecast.victim()).map(|file| file as u32).collect();
    assert_eq!(victims[..100], reads[..100]);
    assert!(victims.len() > 18_000 && !reads[100..].iter().any(|file| victims.contains(file)));
}

#[test]
fn many_workers_with_batches_of_one_do_not_shake_a_known_order() {
    let files = names(30_000);
    let order = Shuffle::seeded(0).order(files.len());
    let mut forecast = find(&files, &order[..64], Reach::EpochStart).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for wave in order[64..10_000].chunks(128) {
        let mut wave = wave.to_vec();
        random.shuffle(&mut wave);
        for file in wave {
            forecast.read(file as usize);
            assert!(!forecast.is_wrong());
        }
    }
}
