//! The Hub's limits on requests.

use std::time::{Duration, Instant};

use super::mock::{Files, Hub, Window, content};
use super::{holds_just, unmount};
use crate::harness::{Daemon, Machine, eventually, files_below, status, succeeds};

/// A dataset of small files, in a window that has this many requests used already.
fn limited(count: u64, limit: u64, used: u64, seconds: u64) -> (Hub, Machine, Files) {
    let files: Files = (0..count).map(|n| (format!("train/{n:04}.txt"), content(n, 100))).collect();
    let (hub, machine) = Hub::start("datasets/org/name", &files);
    hub.state.lock().window = Some(Window { limit, used, ends: Instant::now() + Duration::from_secs(seconds) });
    (hub, machine, files)
}

fn used(hub: &Hub) -> u64 {
    hub.state.lock().window.as_ref().unwrap().used
}

/// How many requests have been used once they have stopped coming.
fn settled(hub: &Hub) -> u64 {
    loop {
        let before = used(hub);
        std::thread::sleep(Duration::from_secs(2));
        if used(hub) == before {
            return before;
        }
    }
}

#[test]
fn guesses_leave_half_of_a_window_and_warming_leaves_a_tenth() {
    let (hub, machine, files) = limited(1000, 400, 0, 300);
    let _daemon = machine.daemon("hf://datasets/org/name DIR");
    let read = |n: u64| {
        let path = format!("train/{n:04}.txt");
        assert_eq!(std::fs::read_to_string(machine.path(&path)).unwrap(), files[&path]);
    };
    let mut order: Vec<_> = (0..1000).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    for n in &order[..60] {
        read(*n);
        std::thread::sleep(Duration::from_millis(20));
    }
    // Half of the window, the reads that came after it had gone, and a few second tries of slow ones.
    let guessed = settled(&hub);
    assert!((100..=280).contains(&guessed), "{guessed}");

    let _warming = Daemon(machine.feedfs("warm DIR").spawn().unwrap());
    eventually("the log says that it waits", || machine.log().contains("nearly used up"));
    let warmed = settled(&hub);
    assert!((350..=375).contains(&warmed), "{warmed}");
    (990..1000).for_each(read);
    assert_eq!(hub.state.lock().refusals, 0);
}

#[test]
fn staging_goes_on_in_the_next_window_and_is_never_refused() {
    let (hub, machine, files) = limited(150, 100, 0, 6);
    succeeds(&mut machine.feedfs("stage hf://datasets/org/name copy"));
    holds_just(&machine.home.path().join("copy"), &files);
    assert_eq!(hub.state.lock().refusals, 0);
}

#[test]
fn a_read_waits_out_a_window_that_others_have_used_up() {
    let (hub, machine, files) = limited(1, 100, 100, 300);
    succeeds(&mut machine.feedfs("mount hf://datasets/org/name DIR"));
    hub.state.lock().window.as_mut().unwrap().ends = Instant::now() + Duration::from_secs(4);
    std::thread::scope(|scope| {
        scope.spawn(|| holds_just(&machine.path(""), &files));
        eventually("status says why", || status(&machine)["store_failure"].to_string().contains("limit on requests"));
    });
    // The request, and on a busy machine its second try.
    assert!((1..=2).contains(&hub.state.lock().refusals));
    assert!(machine.log().contains("with a token it is higher"));
    unmount(&machine);
}

#[test]
fn many_small_folders_take_far_fewer_listings_than_there_are_folders() {
    let files: Files = (0..3000).map(|n| (format!("train/{}/{n}.txt", n % 600), String::new())).collect();
    let mut scattered: Vec<_> = files.keys().collect();
    fastrand::Rng::with_seed(1).shuffle(&mut scattered);
    let walk = |machine: &Machine| assert_eq!(files_below(&machine.path("")).len(), files.len());
    let look_up = |machine: &Machine| assert!(scattered.iter().all(|path| machine.path(path).exists()));
    for visit in [&walk as &dyn Fn(&Machine), &look_up] {
        let (hub, machine) = Hub::start("datasets/org/name", &files);
        hub.state.lock().page_size = 200;
        succeeds(&mut machine.feedfs("mount hf://datasets/org/name DIR"));
        visit(&machine);
        unmount(&machine);
        assert!(hub.asked("/tree/") < 200, "{}", hub.asked("/tree/"));
    }
}
