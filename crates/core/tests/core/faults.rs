use std::time::Duration;

use feedfs_core::Error;
use feedfs_sim::{Faults, Link};

use crate::harness::{World, eventually};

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
    // An hour: only a second try gets past it in time. About 16 first tries are slow, and the second of one or two.
    world.sim.set_link(Link { tail_share: 0.08, tail_ms: 3.6e6, ..Link::default() });
    let mut late = 0;
    for key in world.keys("") {
        late += u32::from(tokio::time::timeout(Duration::from_secs(5), world.check(&mount, &key)).await.is_err());
    }
    assert!(late <= 6, "{late}");
    assert!(world.sim.take_counters().gets > 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_outlast_lost_replies_and_late_errors_on_both_faces() {
    for source in ["s3://sim", "gs://sim"] {
        let world = World::new(&["large=40MB"]);
        let (mount, large) = (world.mount_source(source, |_| {}).await, world.bytes("large"));
        world.sim.set_link(faulty(Faults { lost_reply: 0.3, late_error: 0.3, throttle: 0.1, ..Faults::default() }));
        for (name, bytes) in (0..12).map(|n| (format!("f{n}"), &large[..[5, 20_000_000][usize::from(n % 6 == 0)] + n]))
        {
            mount.save("new", bytes).await.unwrap();
            mount.rename_path("new", &name).await.unwrap();
            assert!(world.bytes(&name) == bytes, "{source} {name}");
        }
        eventually("no parts are left", || world.sim.bucket.keys().len() == 13).await;
    }
}

#[tokio::test]
async fn a_missing_key_that_looks_forbidden_is_missing() {
    let world = World::new(&["mine/file=1KB"]);
    let mount = world.mount_source("s3://sim/mine", |_| {}).await;
    world.sim.set_link(faulty(Faults { forbid_missing: true, ..Faults::default() }));
    assert!(matches!(mount.find("fil").await, Err(Error::NotFound)));
    mount.save("new", b"x").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cache_folder_that_vanishes_costs_only_downloads() {
    let world = World::new(&["{40}=1KB..6MB"]);
    let (mount, keys) = (world.mount().await, world.keys(""));
    let folder = world.cache.path().to_owned();
    let vandal = tokio::task::spawn_blocking(move || {
        for _ in 0..20 {
            std::thread::sleep(Duration::from_millis(30));
            let _ = std::fs::remove_dir_all(&folder);
        }
    });
    while !vandal.is_finished() {
        world.epoch(&mount, &keys).await;
    }
    world.epoch(&mount, &keys).await;
}

#[tokio::test]
async fn a_request_that_was_lost_in_an_outage_is_sent_again_after_it() {
    let world = World::new(&["f=1KB"]);
    let mount = world.mount_with(|settings| settings.patience = Duration::from_secs(2)).await;
    mount.list("").await;
    world.sim.set_link(Link { latency_ms: 3.6e6, ..Link::default() });
    let repair = async {
        // The first try, and the second that runs beside it.
        let gets = std::cell::Cell::new(0);
        eventually("both are lost", || {
            gets.set(gets.get() + world.sim.take_counters().gets);
            gets.get() >= 2
        })
        .await;
        world.sim.set_link(Link::default());
    };
    tokio::join!(world.check(&mount, "f"), repair);
}
