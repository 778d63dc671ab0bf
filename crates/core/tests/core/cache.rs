use std::fs::{self, OpenOptions};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use feedfs_core::cache::{Cache, Presence, Room};
use feedfs_core::{CacheSize, Settings};
use feedfs_store::{Link, Meta, Version};

use crate::harness::{MIB, World, eventually, files_below, shuffled};

fn limit(bytes: u64) -> impl Fn(&mut Settings) {
    move |settings| (settings.cache_size, settings.epoch_eviction) = (CacheSize::Bytes(bytes), false)
}

fn disk_use(world: &World) -> u64 {
    world.cache_files().iter().filter_map(|path| path.metadata().ok()).map(|found| found.blocks() * 512).sum()
}

fn flip(path: &Path, offset: u64) {
    let (file, mut byte) = (OpenOptions::new().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 1], offset).unwrap();
}

fn resize(path: &Path, length: impl Fn(u64) -> u64) {
    let file = OpenOptions::new().write(true).open(path).unwrap();
    file.set_len(length(file.metadata().unwrap().len())).unwrap();
}

#[tokio::test]
async fn a_remount_fetches_only_what_changed() {
    let world = World::new(&["{20}=1KB..9MB"]);
    let first = world.mount().await;
    world.epoch(&first, &world.keys("")).await;
    world.settled().await;
    drop(first);
    world.put("07", "changed");
    let second = world.mount().await;
    world.epoch(&second, &world.keys("")).await;
    assert_eq!(world.settled().await.bytes, 7);
    assert_eq!(world.data_files().len(), 20, "the old version is dropped");
}

#[tokio::test]
async fn damage_between_mounts_costs_time_only() {
    type Damage = (&'static str, fn(&Path));
    let data: [Damage; 6] = [
        ("altered", |path| flip(path, path.metadata().unwrap().len() - 1)),
        ("cut", |path| resize(path, |length| length / 2)),
        ("lengthened", |path| resize(path, |length| length + 1)),
        ("emptied", |path| resize(path, |_| 0)),
        ("deleted", |path| fs::remove_file(path).unwrap()),
        ("zeroed by a power cut", |path| fs::write(path, vec![0; path.metadata().unwrap().len() as usize]).unwrap()),
    ];
    for (what, damage) in data {
        for target in ["data", "sums", "journal"] {
            let world = World::new(&["small{2}=100KB", "large=5MB"]);
            world.epoch(&world.mount().await, &world.keys("")).await;
            let victims = match target {
                "data" => world.data_files(),
                _ => world.cache_files().into_iter().filter(|path| path.to_str().unwrap().ends_with(target)).collect(),
            };
            assert!(!victims.is_empty());
            victims.iter().for_each(|path| damage(path));
            world.epoch(&world.mount().await, &world.keys("")).await;
            assert!(target != "data" || world.sim.take_counters().gets >= 3, "{target} {what}");
            world.epoch(&world.mount().await, &world.keys("")).await;
            assert_eq!(world.sim.take_counters().gets, 0, "{target} {what} was not repaired");
        }
    }
}

#[tokio::test]
async fn swapped_files_are_noticed() {
    let world = World::new(&["{2}=100KB"]);
    world.epoch(&world.mount().await, &world.keys("")).await;
    let paths = world.data_files();
    let contents = [fs::read(&paths[1]).unwrap(), fs::read(&paths[0]).unwrap()];
    paths.iter().zip(contents).for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
    world.epoch(&world.mount().await, &world.keys("")).await;
}

#[tokio::test]
async fn files_that_the_journal_lost_are_swept_away() {
    let world = World::new(&["{5}=5MB"]);
    world.epoch(&world.mount().await, &world.keys("")).await;
    fs::remove_file(world.cache_files().iter().find(|path| path.ends_with("journal")).unwrap()).unwrap();
    let _mount = world.mount().await;
    eventually("only the journal is left", || world.cache_files().len() == 1).await;
}

#[tokio::test]
async fn the_folder_may_be_emptied_under_a_mount() {
    let world = World::new(&["{4}=1MB..6MB"]);
    let mount = world.mount().await;
    world.epoch(&mount, &world.keys("")).await;
    while fs::remove_dir_all(world.cache.path()).is_err() {}
    world.epoch(&mount, &world.keys("")).await;
    world.epoch(&mount, &world.keys("")).await;
    assert_eq!(world.data_files().len(), 4);
}

#[tokio::test]
async fn lru_evicts_the_oldest_and_spares_open_files() {
    let world = World::new(&["{6}=1MB"]);
    let mount = world.mount_with(limit(3 * MIB + 100_000)).await;
    let open = mount.open_path("0").await.unwrap();
    open.read(0..1).await.unwrap();
    for key in ["1", "2", "1", "3"] {
        world.check(&mount, key).await;
        world.settled().await;
    }
    for (key, gets) in [("0", 0), ("1", 0), ("3", 0), ("2", 1)] {
        world.check(&mount, key).await;
        assert_eq!(world.sim.take_counters().gets, gets, "{key}");
    }
}

#[tokio::test]
async fn a_file_larger_than_the_cache_is_read_once() {
    let world = World::new(&["big=200MB"]);
    let mount = world.mount_with(limit(20 * MIB)).await;
    world.check(&mount, "big").await;
    assert!(disk_use(&world) <= 20 * MIB);
    assert!(world.settled().await.bytes <= 220_000_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn mounts_share_one_folder_and_one_limit() {
    let world = World::new(&["{150}=1KB..600KB", "large{3}=5MB"]);
    let (one, two) = (world.mount_with(limit(16 * MIB)).await, world.mount_with(limit(16 * MIB)).await);
    world.check(&one, "large0").await;
    world.settled().await;
    world.check(&two, "large0").await;
    assert_eq!(world.sim.take_counters().gets, 0);
    for seed in 0..6 {
        let orders = [shuffled(&world.keys(""), seed), shuffled(&world.keys(""), seed + seed % 2)];
        tokio::join!(world.epoch(&one, &orders[0]), world.epoch(&two, &orders[1]));
        world.settled().await;
        eventually("they keep to the limit", || disk_use(&world) <= 16 * MIB + 300_000).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_neighbour_that_keeps_the_journal_locked_stalls_nobody() {
    let world = World::new(&["{40}=100KB", "large=9MB"]);
    drop(world.mount().await);
    let journal = fs::File::open(world.cache_files().iter().find(|path| path.ends_with("journal")).unwrap()).unwrap();
    journal.lock().unwrap();
    let mount = world.mount_with(limit(12 * MIB)).await;
    world.epoch(&mount, &world.keys("")).await;
    eventually("it caches and evicts", || (8 * MIB..=12 * MIB).contains(&disk_use(&world))).await;
    assert_eq!(journal.metadata().unwrap().len(), 0);
    journal.unlock().unwrap();
    world.settled().await;
    let usage = feedfs_core::cache::inspect(world.cache.path(), false).unwrap();
    assert_eq!(usage.files, world.data_files().len() as u64);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_smaller_cache_serves_while_it_shrinks() {
    let world = World::new(&["{500}=10KB"]);
    let first = world.mount().await;
    world.epoch(&first, &world.keys("")).await;
    first.close(false).await;
    drop(first);
    let second = world.mount_with(limit(MIB)).await;
    world.epoch(&second, &world.keys("0")).await;
    eventually("it has shrunk", || (40..=83).contains(&world.data_files().len())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn little_memory_for_many_streams_costs_no_wrong_byte() {
    let world = World::new(&["large{8}=30MB..40MB", "small{100}=1KB..4MB"]);
    for cache_size in [0, 100 * MIB, 1000 * MIB] {
        let mount = world
            .mount_with(|settings| {
                settings.cache_size = CacheSize::Bytes(cache_size);
                settings.limits = settings.limits.with_transfer_memory(0);
                settings.prefetch = true;
            })
            .await;
        for _ in 0..2 {
            world.epoch(&mount, &world.keys("")).await;
            assert!(world.settled().await.bytes < 1000 * MIB, "{cache_size}");
        }
        mount.close(false).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn mounts_that_race_for_an_entry_come_to_share_it_while_they_keep_it_open() {
    let world = World::new(&["large=30MB"]);
    let small_memory = |settings: &mut Settings| settings.limits = settings.limits.with_transfer_memory(0);
    let (one, two) = (world.mount_with(small_memory).await, world.mount_with(small_memory).await);
    let journal = fs::File::open(world.cache_files().iter().find(|path| path.ends_with("journal")).unwrap()).unwrap();
    journal.lock().unwrap();
    let files = [one.open_path("large").await.unwrap(), two.open_path("large").await.unwrap()];
    for file in &files {
        file.read(0..1).await.unwrap();
    }
    eventually("each has made a file", || world.data_files().len() == 2).await;
    journal.unlock().unwrap();
    world.settled().await;
    for epoch in 0.. {
        for file in &files {
            assert!(file.read(0..30_000_000).await.unwrap() == world.bytes("large"));
        }
        if world.settled().await.gets == 0 && one.status().await.cached_files == 1 && world.data_files().len() == 1 {
            break;
        }
        assert!(epoch < 100, "the loser never takes the winner's file");
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    }
}

#[tokio::test]
async fn several_folders_share_the_files() {
    let world = World::new(&["{100}=1KB"]);
    let folders = [world.cache.path().join("a"), world.cache.path().join("b")];
    world.epoch(&world.mount_with(|settings| settings.cache_dirs = folders.to_vec()).await, &world.keys("")).await;
    assert!(folders.iter().all(|folder| files_below(folder).len() > 20));
    let reversed = folders.iter().rev().cloned().collect();
    world.epoch(&world.mount_with(|settings| settings.cache_dirs = reversed).await, &world.keys("")).await;
    assert_eq!(world.sim.take_counters().gets, 0);
}

#[tokio::test]
async fn files_are_private_and_versioned() {
    let world = World::new(&["a=1KB", "b=5MB"]);
    world.epoch(&world.mount().await, &world.keys("")).await;
    assert_eq!(world.cache_files().len(), 4);
    for path in world.cache_files() {
        assert!(path.to_str().unwrap().contains("/feedfs-v1-"));
        assert_eq!((path.metadata().unwrap().mode() | path.parent().unwrap().metadata().unwrap().mode()) & 0o077, 0);
    }
}

#[test]
fn another_identity_finds_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let settings = feedfs_core::Settings { cache_dirs: vec![folder.path().into()], ..Default::default() };
    let open = |scope| Cache::open(scope, &settings).unwrap();
    let meta = Meta { size: 2, modified: 0, version: Version("v".into()), surcharged: false, link: Link::No };
    let first = open("alice");
    first.reserve(first.id("key", &meta), 2, 2, Room::ANY).unwrap().write(0, &[b"hi"]).unwrap();
    first.flush();
    for (scope, expected) in [("alice", Presence::Complete), ("bob", Presence::Absent)] {
        let cache = open(scope);
        assert_eq!(cache.presence(cache.id("key", &meta)), expected);
    }
}

#[tokio::test]
async fn random_damage_to_the_metadata_gives_no_wrong_byte() {
    let (world, mut random) = (World::new(&["small{6}=1KB..50KB", "large=5MB"]), fastrand::Rng::with_seed(1));
    for _ in 0..60 {
        world.epoch(&world.mount().await, &world.keys("")).await;
        let data = world.data_files();
        for path in world.cache_files().iter().filter(|path| !data.contains(path)) {
            let Ok(mut bytes) = fs::read(path) else { continue };
            let (from, to) = (random.usize(..=bytes.len()), random.usize(..=bytes.len()));
            let span = from..bytes.len().min(from + random.usize(..100));
            match random.u8(..5) {
                0 => random.fill(&mut bytes[span]),
                1 => bytes[span].fill(0xff),
                2 => drop(bytes.drain(span)),
                3 => drop(bytes.splice(to..to, bytes[span].to_vec())),
                _ => bytes.extend_from_within(..to),
            }
            fs::write(path, bytes).unwrap();
        }
        // Whatever the metadata now says, it must not vouch for this.
        let victim = &data[random.usize(..data.len())];
        victim.metadata().into_iter().for_each(|found| flip(victim, random.u64(..found.len())));
    }
}
