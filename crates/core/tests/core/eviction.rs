//! The schedules against a model cache of equal files, with bandwidth to spare.

use std::collections::HashSet;

use feedfs_core::Time;
use feedfs_core::policy::Schedule;
use feedfs_core::policy::order::Order;
use feedfs_core::policy::plan::Plan;

const FILES: usize = 6000;

#[derive(Default)]
struct Model {
    capacity: usize,
    cached: HashSet<usize>,
    reads: u32,
    waits: u32,
    fetches: u32,
}

impl Model {
    fn fetch_ahead(&mut self, schedule: &mut impl Schedule) {
        while let Some(file) = schedule.candidate() {
            if self.cached.contains(&file) {
                schedule.settle(false);
                continue;
            }
            let full = self.cached.len() == self.capacity;
            if !schedule.affords(1)
                || (full && !std::iter::from_fn(|| schedule.victim()).any(|v| self.cached.remove(&v)))
            {
                return;
            }
            self.cached.insert(file);
            self.fetches += 1;
            schedule.settle(true);
        }
    }

    fn read(&mut self, file: usize) {
        self.reads += 1;
        if !self.cached.contains(&file) {
            (self.waits, self.fetches) = (self.waits + 1, self.fetches + 1);
            if self.cached.len() < self.capacity {
                self.cached.insert(file);
            }
        }
    }

    /// The share of reads that waited, and files fetched per read, since the last call.
    fn take(&mut self) -> (f64, f64) {
        let reads = f64::from(std::mem::take(&mut self.reads));
        (f64::from(std::mem::take(&mut self.waits)) / reads, f64::from(std::mem::take(&mut self.fetches)) / reads)
    }
}

fn shuffle(seed: u64) -> Vec<usize> {
    let mut order: Vec<_> = (0..FILES).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut order);
    order
}

/// The figures of epochs 3 to 8.
fn later_epochs(capacity: usize, may_swap: bool, epoch: impl Fn(u64) -> Vec<usize>) -> (f64, f64) {
    let mut model = Model { capacity, ..Model::default() };
    let mut plan = Plan::new(vec![1; FILES], capacity as u64, may_swap, Time(1));
    for seed in 0..8 {
        for file in epoch(seed) {
            model.read(file);
            plan.read(file, false, Time(1));
            model.fetch_ahead(&mut plan);
        }
        if seed == 1 {
            model.take();
        }
    }
    model.take()
}

#[track_caller]
fn assert_near(measured: (f64, f64), waits: f64, fetches: f64) {
    assert!((measured.0 - waits).abs() < 0.025 && (measured.1 - fetches).abs() < 0.025, "{measured:?}");
}

#[test]
fn swapping_read_for_unread_takes_most_fetches_off_the_readers_path() {
    assert_near(later_epochs(FILES * 4 / 5, true, shuffle), 0.02, 0.20);
    assert_near(later_epochs(FILES / 2, true, shuffle), 0.15, 0.50);
    assert_near(later_epochs(FILES / 6, true, shuffle), 0.54, 0.83);
}

#[test]
fn without_swapping_the_cache_keeps_what_came_first() {
    assert_near(later_epochs(FILES * 4 / 5, false, shuffle), 0.20, 0.20);
    assert_near(later_epochs(FILES / 2, false, shuffle), 0.50, 0.50);
    assert_near(later_epochs(FILES / 6, false, shuffle), 0.83, 0.83);
}

#[test]
fn one_node_of_eight_does_not_swap() {
    assert_near(later_epochs(FILES / 2, true, |seed| shuffle(seed)[..FILES / 8].to_vec()), 0.50, 0.50);
}

#[test]
fn two_jobs_out_of_step_do_not_swap() {
    let late: Vec<_> = (100..110).flat_map(shuffle).skip(FILES / 2).collect();
    let both =
        |seed: u64| shuffle(seed).into_iter().zip(&late[seed as usize * FILES..]).flat_map(|(a, b)| [a, *b]).collect();
    assert_near(later_epochs(FILES / 2, true, both), 0.50, 0.50);
}

#[test]
fn dropped_batches_and_double_opens_do_not_hide_epochs() {
    let sloppy = |seed| shuffle(seed)[..FILES - 60].iter().flat_map(|file| [*file, *file]).collect();
    let (_, fetches) = later_epochs(FILES / 2, true, sloppy);
    assert!(fetches < 0.36, "{fetches}");
}

#[test]
fn a_reader_in_name_order_hardly_waits() {
    let (waits, fetches) = later_epochs(FILES / 2, true, |_| (0..FILES).collect());
    assert!(waits < 0.01 && fetches < 0.6, "{waits} {fetches}");
}

#[test]
fn a_dataset_that_the_kernel_holds_is_not_fetched_again() {
    let mut plan = Plan::new(vec![1; FILES], 100, true, Time(1));
    shuffle(0).into_iter().for_each(|file| plan.read(file, false, Time(1)));
    shuffle(1).into_iter().take(50).for_each(|file| plan.read(file, true, Time(1)));
    assert_eq!(plan.candidate(), None);
    plan.read(shuffle(1)[50], false, Time(1));
    assert!(plan.candidate().is_some());
}

#[test]
fn with_the_order_known_no_read_waits() {
    let sequence: Vec<_> = (0..4).flat_map(shuffle).collect();
    let mut order = Order::new(sequence.iter().map(|file| *file as u32).collect(), vec![1; FILES], 100);
    let mut model = Model { capacity: FILES / 2, ..Model::default() };
    for file in sequence {
        model.fetch_ahead(&mut order);
        model.read(file);
        assert!(order.read(file));
    }
    assert!(order.is_finished());
    assert_near(model.take(), 0.0, (1.0 + 3.0 * 0.5) / 4.0);
}
