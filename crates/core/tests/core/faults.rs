use std::time::Duration;

use feedfs_core::Error;
use feedfs_sim::{Faults, Link};

use crate::harness::World;

fn faulty(faults: Faults) -> Link {
    Link { faults, ..Link::default() }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unreliable_store_gives_no_error_and_no_wrong_byte() {
    let world = World::new(&["{3}/{100}=1..300KB", "large{3}=20MB"]);
    let mount = world.mount_with(|settings| settings.prefetch = true).await;
    world.sim.set_link(faulty(Faults { throttle: 0.1, cut: 0.2, stall: 0.02, wrong_range: 0.2, ..Faults::default() }));
    assert_eq!(mount.walk("").await, world.keys(""));
    world.epoch(&mount, &world.keys("")).await;
    assert!(world.sim.take_counters().faults > 50);
}

#[tokio::test]
async fn a_cut_body_resumes_at_its_offset() {
    let world = World::new(&["f=1MB"]);
    let mount = world.mount().await;
    world.sim.set_link(faulty(Faults { cut: 0.9, ..Faults::default() }));
    world.check(&mount, "f").await;
    let counters = world.sim.take_counters();
    assert!(counters.gets > 1 && counters.bytes < 1_500_000, "{counters:?}");
}

#[tokio::test]
async fn an_outage_ends_in_an_error_and_spares_cached_files() {
    let world = World::new(&["{2}=1KB"]);
    let mount = world.mount_with(|settings| settings.patience = Duration::from_millis(500)).await;
    mount.list("").await;
    world.check(&mount, "0").await;
    world.sim.set_link(faulty(Faults { throttle: 1.0, ..Faults::default() }));
    assert!(matches!(mount.read_all("1").await, Err(Error::Store(_))));
    world.check(&mount, "0").await;
    world.sim.set_link(Link::default());
    world.check(&mount, "1").await;
}

#[tokio::test]
async fn a_slow_request_gets_a_second_try() {
    let world = World::new(&["{200}=1KB"]);
    let mount = world.mount().await;
    mount.list("").await;
    // An hour: only a second try, or the 30 s timeout and a third, can get past it.
    world.sim.set_link(Link { tail_share: 0.03, tail_ms: 3.6e6, ..Link::default() });
    tokio::time::timeout(Duration::from_secs(25), world.epoch(&mount, &world.keys(""))).await.unwrap();
    assert!(world.sim.take_counters().gets > 200);
}
