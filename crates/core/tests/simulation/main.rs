//! A deterministic simulation of core: two or three mounts of a bucket in memory, many processes, and every fault that
//! can be thought of, in virtual time. `ARCHITECTURE.md` lists what is checked.
//!
//! `FEEDFS_SEEDS=100000` runs more seeds, and `FEEDFS_SEEDS=17..18` with `--nocapture` tells the story of one.

mod calls;
mod host;
mod jobs;
mod kernel;
mod ledger;
mod machine;
mod ranks;
mod records;
mod run;
mod store;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::run::Run;

const USUAL_SEEDS: u64 = 3000;
const MOST_FAILURES: usize = 20;

thread_local! {
    /// The runtime catches a task's panic, so it would go unseen.
    static PANICS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

struct Outcome {
    violations: Vec<String>,
    fingerprint: u64,
    tally: BTreeMap<&'static str, u64>,
}

fn simulate(seed: u64, is_verbose: bool) -> Outcome {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANICS.with_borrow_mut(|panics| panics.push(panic.to_string()));
            usual(panic);
        }));
    });
    // In RAM where there is room, since nothing here needs a real disk.
    let home = tempfile::tempdir_in("/dev/shm")
        .ok()
        .filter(|home| has_room(home.path()))
        .unwrap_or_else(|| tempfile::tempdir().unwrap());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    fastrand::seed(seed);
    let _daemons_log =
        is_verbose.then(|| tracing::subscriber::set_default(tracing_subscriber::fmt().without_time().finish()));
    let ledger = tokio::task::LocalSet::new().block_on(&runtime, async {
        let run = Run::new(home.path(), is_verbose);
        run.go().await;
        run.ledger()
    });
    let mut ledger = ledger.lock();
    ledger.violations.extend(PANICS.take());
    Outcome { violations: ledger.violations.clone(), fingerprint: ledger.fingerprint(), tally: ledger.tally.clone() }
}

fn has_room(folder: &std::path::Path) -> bool {
    rustix::fs::statvfs(folder).is_ok_and(|disk| disk.f_bavail * disk.f_frsize > 4 << 30)
}

fn seeds() -> Range<u64> {
    let Ok(asked) = std::env::var("FEEDFS_SEEDS") else { return 0..USUAL_SEEDS };
    let (first, end) = asked.split_once("..").unwrap_or(("0", &asked));
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn a_killed_callers_late_rename_spares_a_newer_save() {
    assert_eq!(simulate(56490, false).violations, Vec::<String>::new());
}

#[test]
fn a_name_is_one_inode_after_a_folder_has_replaced_its_own() {
    for seed in [28308, 42021] {
        assert_eq!(simulate(seed, false).violations, Vec::<String>::new());
    }
}

#[test]
fn a_rename_moves_the_inode_that_was_opened_while_it_looked_at_its_target() {
    assert_eq!(simulate(3356, false).violations, Vec::<String>::new());
}

#[test]
fn no_seed_breaks_a_promise() {
    let seeds = seeds();
    let next = AtomicU64::new(seeds.start);
    let (failures, tally) = (Mutex::new(BTreeMap::new()), Mutex::new(BTreeMap::new()));
    let work = || {
        for seed in std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
            .take_while(|seed| *seed < seeds.end && failures.lock().len() < MOST_FAILURES)
        {
            let Ok(outcome) = std::panic::catch_unwind(|| simulate(seed, seeds.end - seeds.start == 1)) else {
                failures.lock().insert(seed, PANICS.take().join("; "));
                continue;
            };
            for (what, count) in outcome.tally {
                *tally.lock().entry(what).or_insert(0) += count;
            }
            if let Some(first) = outcome.violations.into_iter().next() {
                // A long run shows it at once.
                eprintln!("seed {seed}: {first}");
                failures.lock().insert(seed, first);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(work);
        }
    });
    let (failures, tally) = (failures.into_inner(), tally.into_inner());
    println!("seeds {seeds:?}: {tally:#?}");
    assert!(failures.is_empty(), "{failures:#?}");
    // A simulation in which little happens proves little.
    let runs = seeds.end - seeds.start;
    let usual = ["checks that bytes are stored", "checks of whole reads", "jobs killed", "daemons lost", "files kept"];
    assert!(
        runs < 2000
            || ["writers over passthrough", "deletions in bulk mode"].iter().all(|what| tally[what] > runs / 200),
        "{tally:?}"
    );
    assert!(
        runs < 2000 || ["turns under a lock", "looks after a barrier"].iter().all(|what| tally[what] > runs / 2),
        "{tally:?}"
    );
    assert!(runs < 500 || usual.iter().all(|what| tally[what] > runs / 2), "{tally:?}");
}

#[test]
fn a_deletion_that_waited_for_its_folders_rename_ends() {
    for seed in [20048, 48672] {
        assert_eq!(simulate(seed, false).violations, Vec::<String>::new());
    }
}

#[test]
fn a_seed_repeats_its_run_exactly() {
    let fingerprints = || (0..100).map(|seed| simulate(seed, false).fingerprint).collect::<Vec<_>>();
    let first = fingerprints();
    let second = std::thread::spawn(fingerprints).join().unwrap();
    assert_eq!((0..first.len()).filter(|seed| first[*seed] != second[*seed]).collect::<Vec<_>>(), [0; 0]);
    assert_eq!(first.iter().collect::<std::collections::BTreeSet<_>>().len(), first.len());
}
