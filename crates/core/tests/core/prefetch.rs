use feedfs_core::filter::{Filter, Rule};
use feedfs_core::fs::Ino;
use feedfs_core::policy::shuffle::Shuffle;
use feedfs_core::{CacheSize, Settings};
use feedfs_sim::Object;

use crate::harness::{MIB, Mount, World, shuffled};

fn ahead(settings: &mut Settings) {
    settings.prefetch = true;
}

/// How many of these files a read would still have to fetch.
async fn missing(world: &World, keys: &[String]) -> u64 {
    let other = world.mount().await;
    other.select("", &Filter::default()).await.unwrap();
    let mut missing = 0;
    for key in keys {
        world.check(&other, key).await;
        missing += u64::from(world.sim.take_counters().gets > 0);
    }
    missing
}

async fn read_slowly(world: &World, mount: &Mount, keys: &[String]) {
    for batch in keys.chunks(8) {
        world.epoch(mount, batch).await;
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn some_reads_fetch_the_rest_of_the_dataset_and_nothing_beside_it() {
    for (shape, listed) in [("{1200}", false), ("{2}/{600}", true), ("{40}/{30}", false), ("{6}/{10}/{#20}", true)] {
        let world = World::new(&[&format!("train/{shape}.jpg=5KB"), &format!("test/{shape}.jpg=5KB")]);
        let (mount, keys) = (world.mount_with(ahead).await, shuffled(&world.keys("train/"), 1));
        if listed {
            mount.walk("").await;
        }
        read_slowly(&world, &mount, &keys[..400]).await;
        let bytes = world.settled().await.bytes;
        assert!(bytes <= 1200 * 5000 * 105 / 100, "{shape}: {bytes}");
        let missing = missing(&world, &keys).await;
        assert!(missing <= 20, "{shape}: {missing} files are missing");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn images_and_labels_are_both_fetched_but_not_kinds_that_nobody_reads() {
    let trees = ["images/train/{500}.jpg=9KB", "labels/train/{500}.json=1KB"];
    let world = World::new(&[trees[0], trees[1], "images/train/{500}.npy=90KB", "images/val/{500}.jpg=90KB"]);
    let mount = world.mount_with(ahead).await;
    let pair = |key: &String| [key.replace("labels", "images").replace("json", "jpg"), key.clone()];
    let keys: Vec<_> = shuffled(&world.keys("labels"), 1).iter().flat_map(pair).collect();
    read_slowly(&world, &mount, &keys[..200]).await;
    assert!(world.settled().await.bytes <= 5_250_000);
    assert_eq!(missing(&world, &keys).await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn shards_in_name_order_fetch_the_next_ones() {
    let world = World::new(&["shards/{2000}.tar=100KB"]);
    let settings =
        |settings: &mut Settings| (settings.prefetch, settings.cache_size) = (true, CacheSize::Bytes(30 * MIB));
    let (mount, keys) = (world.mount_with(settings).await, world.keys(""));
    read_slowly(&world, &mount, &keys[500..1000]).await;
    let bytes = world.settled().await.bytes;
    assert!(bytes < 60_000_000, "{bytes}");
    assert_eq!(missing(&world, &keys[1000..1020]).await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn speculation_is_bounded_by_what_was_read() {
    for (reads, limit, most) in [(10, u64::MAX, 11), (50, u64::MAX, 21 * 50), (50, 100_000, 50 + 100 + 10)] {
        let world = World::new(&["train/{5000}.jpg=1KB"]);
        let mount = world.mount_with(|settings| (settings.prefetch, settings.prefetch_limit) = (true, limit)).await;
        read_slowly(&world, &mount, &shuffled(&world.keys(""), 1)[..reads]).await;
        let files = world.settled().await.bytes / 1000;
        assert!((most * 3 / 4..=most).contains(&files), "{files} files fetched for {reads} read");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn objects_with_a_retrieval_fee_are_not_fetched_ahead() {
    let world = World::new(&[]);
    let keys: Vec<_> = (0..300).map(|file| format!("{file:03}.jpg")).collect();
    for (seed, key) in (0..).zip(&keys) {
        let mut object = Object::generated(seed, 1000);
        object.storage_class = "STANDARD_IA";
        world.sim.bucket.put(key, object);
    }
    let mount = world.mount_with(ahead).await;
    read_slowly(&world, &mount, &shuffled(&keys, 1)[..100]).await;
    assert!(world.settled().await.bytes <= 110_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dataset_twice_the_cache_is_half_refetched_and_then_gives_way() {
    let world = World::new(&["old/{800}=20KiB", "new/{300}=20KiB"]);
    let size = CacheSize::Bytes(400 * (20 * 1024 + 256));
    let mount = world.mount_with(|settings| (settings.prefetch, settings.cache_size) = (true, size)).await;
    for seed in 0..3 {
        world.sim.take_counters();
        read_slowly(&world, &mount, &shuffled(&world.keys("old"), seed)).await;
    }
    let gets = world.settled().await.gets;
    assert!(gets <= 460, "{gets}");
    for seed in 0..2 {
        world.settled().await;
        read_slowly(&world, &mount, &shuffled(&world.keys("new"), seed)).await;
    }
    assert_eq!(world.settled().await.gets, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_announced_order_fetches_its_own_share_and_no_more() {
    let world = World::new(&["train/{20}/{100}.jpg=2KB"]);
    let (mount, share) = (world.mount_with(ahead).await, shuffled(&world.keys(""), 1)[..250].to_vec());
    let order = [share.clone(), vec!["train/none".into(), "train".into()]].concat();
    let failures = mount.announce(Ino::ROOT, order.into_iter().map(Into::into).collect()).await.unwrap();
    assert_eq!(failures.iter().map(|(path, _)| path).collect::<Vec<_>>(), ["train/none", "train"]);
    assert!(world.settled().await.bytes >= 250 * 2000);
    read_slowly(&world, &mount, &share).await;
    assert_eq!(world.settled().await.gets, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn one_node_of_many_fetches_its_own_share_of_each_epoch() {
    // Three class folders are each a dataset to the detector, and one to the job.
    for shape in ["{40}/{300}", "{3}/{4000}"] {
        let world = World::new(&[&format!("images/{shape}.jpg=2KB"), &format!("labels/{shape}.json=1KB")]);
        let size = CacheSize::Bytes(3000 * (4096 + 256));
        let mount = world.mount_with(|settings| (settings.prefetch, settings.cache_size) = (true, size)).await;
        mount.walk("").await;
        let (images, labels) = (world.keys("images"), world.keys("labels"));
        let mut read = Vec::new();
        for epoch in 0..3 {
            let share = Shuffle::seeded(42 + epoch).order(images.len()).into_iter().skip(3).step_by(16);
            read.extend(share.flat_map(|index| [images[index as usize].clone(), labels[index as usize].clone()]));
        }
        read_slowly(&world, &mount, &read[..400]).await;
        let mut gets = world.settled().await.gets;
        for batch in read[400..].chunks(100) {
            world.epoch(&mount, batch).await;
            gets += world.settled().await.gets;
        }
        let datasets = mount.status().await.prefetch.datasets;
        let shown: Vec<_> =
            datasets.iter().map(|known| (known.path.as_str(), known.known_share, known.epoch)).collect();
        assert_eq!(shown, [("images/", Some(0.0625), Some(3)), ("labels/", Some(0.0625), Some(3))], "{shape}");
        let ahead: u64 = datasets.iter().map(|known| known.prefetched_bytes).sum();
        assert!(gets <= 4500 * 13 / 10 && ahead >= 5_000_000, "{shape}: {gets} requests, {ahead} bytes ahead");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_fetches_only_its_own_shards_of_a_checkpoint() {
    let world = World::new(&["run/__{96}_0.distcp=10KB"]);
    let mount = world.mount_with(ahead).await;
    read_slowly(&world, &mount, &world.keys("")[32..64]).await;
    // On a busy machine a few slow requests get a second try.
    assert!(world.settled().await.bytes < 40 * 10_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn warming_follows_the_filter_and_stops_when_the_cache_is_full() {
    let world = World::new(&["d/{3}/{50}.jpg=10KB", "d/{3}/big.bin=9MB", "e/x.jpg=1KB"]);
    let mount = world.mount_with(|settings| settings.cache_size = CacheSize::Bytes(21 * MIB)).await;
    let filter = Filter::new(&[Rule::Exclude("*".into()), Rule::Include("1/*".into())]).unwrap();
    let done = mount.warm(mount.select("d", &filter).await.unwrap(), |_| {}).await;
    assert_eq!((done.files, done.files_done, done.bytes_done), (51, 51, 9_500_000));
    assert_eq!(missing(&world, &world.keys("d/1/")).await, 0);
    let done = mount.warm(mount.select("d", &Filter::default()).await.unwrap(), |_| {}).await;
    assert_eq!((done.files_done, done.without_room, done.failures.len()), (152, 1, 0));
}
