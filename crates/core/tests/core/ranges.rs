use feedfs_core::CacheSize;
use feedfs_core::fs::{Expected, Ino};
use feedfs_sim::Link;
use futures::future::join_all;

use crate::harness::{KIB, MIB, World};

#[tokio::test(flavor = "multi_thread")]
async fn random_reads_match_the_object_with_any_cache() {
    let world = World::new(&["{12}=0..13MB", "empty=0", "edge=4MiB", "over=4194305"]);
    for (seed, size) in [(1, CacheSize::Auto), (2, CacheSize::Bytes(0)), (3, CacheSize::Bytes(9 * MIB))] {
        let mount = world.mount_with(|settings| settings.cache_size = size).await;
        let (world, mount) = (&world, &mount);
        let reader = async |worker: u64| {
            let (mut random, keys) = (fastrand::Rng::with_seed(seed * 10 + worker), world.keys(""));
            for key in std::iter::repeat_with(|| &keys[fastrand::Rng::with_seed(random.u64(..)).usize(..keys.len())])
                .take(25)
                .collect::<Vec<_>>()
            {
                let (file, object) = (mount.open_path(key).await.unwrap(), world.sim.bucket.get(key).unwrap());
                for _ in 0..4 {
                    let (start, scale) = (random.u64(..object.size + 10), random.u32(1..22));
                    let end = start + random.u64(..1 << scale);
                    let expected = object.bytes(start.min(object.size)..end.min(object.size));
                    assert!(file.read(start..end).await.unwrap() == expected, "{key} {start}..{end}");
                }
            }
        };
        join_all((0..4).map(reader)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_readers_share_one_download() {
    let world = World::new(&["big=30MB", "small=100KB"]);
    world.sim.set_link(Link { latency_ms: 5.0, ..Link::default() });
    let mount = world.mount().await;
    mount.list("").await;
    join_all(["big", "small"].repeat(6).into_iter().map(|key| world.check(&mount, key))).await;
    let bytes = world.settled().await.bytes;
    assert!((30_100_000..45_000_000).contains(&bytes), "{bytes}");
}

#[tokio::test]
async fn scattered_reads_fetch_only_their_ranges_and_keep_them() {
    let world = World::new(&["big=1GB"]);
    for expected in [50 * 64 * KIB, 0] {
        let mount = world.mount().await;
        let (file, object) = (mount.open_path("big").await.unwrap(), world.sim.bucket.get("big").unwrap());
        for range in (1..=50).map(|step| step * 10 * MIB..step * 10 * MIB + 64 * KIB) {
            assert!(file.read(range.clone()).await.unwrap() == object.bytes(range));
        }
        let bytes = world.settled().await.bytes;
        assert!((expected..=expected * 11 / 10).contains(&bytes), "{bytes}");
    }
}

#[tokio::test]
async fn one_range_read_can_fetch_the_whole_file() {
    let world = World::new(&["big=30MB"]);
    let mount = world.mount_with(|settings| settings.cache_file_for_range_read = true).await;
    mount.open_path("big").await.unwrap().read(20 * MIB..20 * MIB + 1).await.unwrap();
    assert!(world.settled().await.bytes >= 30_000_000);
    world.check(&mount, "big").await;
    assert_eq!(world.settled().await.gets, 0);
}

#[tokio::test]
async fn headers_start_nothing_large() {
    let world = World::new(&["{40}.bin=500MB", "small/{500}.jpg=200KB"]);
    let mount = world.mount_with(|settings| settings.prefetch = true).await;
    for key in &world.keys("")[..80] {
        mount.open_path(key).await.unwrap().read(0..16 * KIB).await.unwrap();
    }
    let bytes = world.settled().await.bytes;
    assert!(bytes <= 44 * MIB + 44 * 200_000, "{bytes}");
}

#[tokio::test(flavor = "multi_thread")]
async fn scattered_reads_that_go_on_end_by_fetching_a_file_that_fits_the_cache() {
    for (size, is_fetched) in [(CacheSize::Auto, true), (CacheSize::Bytes(20 * MIB), false)] {
        let world = World::new(&["big=60MB"]);
        world.sim.set_link(Link { latency_ms: 20.0, ..Link::default() });
        let mount = world.mount_with(|settings| settings.cache_size = size).await;
        for step in 1..30 {
            mount.open_path("big").await.unwrap().read(step * MIB..step * MIB + KIB).await.unwrap();
        }
        let bytes = world.settled().await.bytes;
        assert_eq!(bytes >= 60_000_000, is_fetched, "{bytes}");
        assert!(is_fetched || bytes < MIB, "{bytes}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_that_skips_ahead_in_its_announced_ranges_is_found_again() {
    let world = World::new(&["tokens=20GB"]);
    let mount = world.mount_with(|settings| settings.cache_size = CacheSize::Bytes(0)).await;
    let window = |place: u64| place * 7919 % 5000 * 4_000_000 + MIB..place * 7919 % 5000 * 4_000_000 + MIB + 2 * KIB;
    let order = (0..5000).map(|place| Expected { path: "tokens".into(), range: Some(window(place)) });
    mount.announce(Ino::ROOT, order.collect()).await.unwrap();
    let file = mount.open_path("tokens").await.unwrap();
    for place in (0..10).chain(3000..3010) {
        file.read(window(place)).await.unwrap();
    }
    world.settled().await;
    world.sim.set_link(Link { latency_ms: 600_000.0, ..Link::default() });
    for place in 3010..3200 {
        let reading = tokio::time::timeout(std::time::Duration::from_secs(30), file.read(window(place)));
        assert!(reading.await.unwrap().unwrap() == world.sim.bucket.get("tokens").unwrap().bytes(window(place)));
    }
}
