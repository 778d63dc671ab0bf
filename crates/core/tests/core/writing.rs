use std::cell::Cell;
use std::time::Duration;

use feedfs_core::fs::Ino;
use feedfs_core::{Error, Ttl};
use feedfs_sim::{Faults, Link, Object};

use crate::harness::{MIB, World, eventually, files_below};

fn noise(seed: u64, size: u64) -> Vec<u8> {
    Object::generated(seed, size).bytes(0..size)
}

fn with_faults(world: &World, faults: Faults) {
    world.sim.set_link(Link { faults, ..Link::default() });
}

fn recovered(world: &World) -> Vec<Vec<u8>> {
    let kept = |path: &std::path::PathBuf| path.ancestors().nth(2).unwrap().ends_with("recovered");
    files_below(world.staging.path()).into_iter().filter(kept).map(|path| std::fs::read(path).unwrap()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn parts_leave_while_the_file_is_written_and_it_stays_cached() {
    let world = World::new(&[]);
    let (mount, mut bytes) = (world.mount().await, noise(1, 30 * MIB));
    let file = mount.open_writer("f", true).await.unwrap();
    file.write(0, &bytes).await.unwrap();
    let sent = Cell::new(0);
    eventually("three parts leave", || {
        sent.update(|sent| sent + world.sim.take_counters().bytes_written);
        sent.get() == 24 * MIB
    })
    .await;
    assert!(world.sim.bucket.keys().is_empty());
    file.write(5, b"header").await.unwrap();
    bytes[5..11].copy_from_slice(b"header");
    file.flush().await.unwrap();
    assert_eq!(world.sim.take_counters().bytes_written, 14 * MIB, "only the first part and the last are left to send");
    assert!(world.bytes("f") == bytes);
    drop(file);
    eventually("it has left the staging folder", || files_below(world.staging.path()).is_empty()).await;
    mount.rename_path("f", "g").await.unwrap();
    world.check(&mount, "g").await;
    world.check(&world.mount().await, "g").await;
    let counters = world.settled().await;
    assert_eq!((counters.gets, counters.bytes_written, world.sim.unfinished_uploads()), (0, 0, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn appending_to_a_large_object_sends_only_its_end() {
    let world = World::new(&["big=50MB"]);
    let (mount, before) = (world.mount().await, world.bytes("big"));
    let file = mount.open_writer("big", false).await.unwrap();
    for line in [b"one", b"two"] {
        file.append(line).await.unwrap();
        file.flush().await.unwrap();
        assert!(world.sim.take_counters().bytes_written == 3);
    }
    assert!(world.bytes("big") == [&before[..], b"onetwo"].concat());
}

#[tokio::test]
async fn a_file_renamed_while_open_is_one_object_under_its_final_name() {
    let world = World::new(&[]);
    world.put("final", "good");
    let mount = world.mount().await;
    let file = mount.open_writer("tmp", true).await.unwrap();
    file.write(0, b"better").await.unwrap();
    assert_eq!(mount.list("").await, ["final", "tmp"]);
    mount.rename_path("tmp", "final").await.unwrap();
    assert_eq!((world.bytes("final"), mount.read_all("final").await.unwrap()), (b"good".into(), b"better".into()));
    file.flush().await.unwrap();
    assert_eq!((world.sim.bucket.keys(), world.bytes("final")), (vec!["final".into()], b"better".into()));
    assert_eq!(world.sim.take_counters().writes, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_concurrent_writer_causes_an_error_and_loses_nothing() {
    for (size, existed, ignore_conditions) in
        [(9, true, false), (9, false, true), (9 * MIB, false, false), (9 * MIB, true, true)]
    {
        let world = World::new(if existed { &["f=10"] } else { &[] });
        with_faults(&world, Faults { ignore_conditions, ..Faults::default() });
        let mount = world.mount().await;
        let file = mount.open_writer("f", true).await.unwrap();
        file.write(0, &noise(1, size)).await.unwrap();
        world.put("f", "theirs");
        assert!(matches!(file.flush().await, Err(Error::Store(feedfs_store::Error::Conflict))));
        drop(file);
        eventually("ours is kept", || recovered(&world) == [noise(1, size)] && world.sim.unfinished_uploads() == 0)
            .await;
        assert_eq!(mount.read_all("f").await.unwrap(), b"theirs");
    }
}

#[tokio::test]
async fn a_change_made_within_the_ttl_is_no_conflict() {
    let world = World::new(&["log=10"]);
    let mount = world.mount().await;
    world.check(&mount, "log").await;
    world.put("log", "theirs,");
    tokio::time::sleep(Duration::from_millis(150)).await;
    let file = mount.open_writer("log", false).await.unwrap();
    file.append(b"ours").await.unwrap();
    file.flush().await.unwrap();
    assert_eq!(world.bytes("log"), b"theirs,ours");
}

#[tokio::test(flavor = "multi_thread")]
async fn lost_replies_are_not_mistaken_for_conflicts() {
    let world = World::new(&[]);
    let mount = world.mount().await;
    with_faults(&world, Faults { lost_reply: 0.4, throttle: 0.1, ..Faults::default() });
    for (seed, size) in (0..).zip([0, 10, 9 * MIB, 33 * MIB].repeat(3)) {
        mount.save("tmp", &noise(seed, size)).await.unwrap();
        mount.rename_path("tmp", "final").await.unwrap();
        assert!(world.sim.bucket.keys() == ["final"] && world.bytes("final") == noise(seed, size));
    }
}

#[tokio::test]
async fn a_refused_upload_fails_the_close_and_keeps_the_bytes() {
    let world = World::new(&["f=10"]);
    let mount = world.mount().await;
    with_faults(&world, Faults { deny_writes: true, ..Faults::default() });
    assert!(matches!(mount.save("f", b"precious").await, Err(Error::Store(feedfs_store::Error::Denied(_)))));
    eventually("they are kept", || recovered(&world) == [b"precious"]).await;
    world.check(&mount, "f").await;
}

#[tokio::test]
async fn an_open_file_outlives_its_name() {
    let world = World::new(&["d/{3}=20MB"]);
    let mount = world.mount().await;
    let expected = [world.bytes("d/0"), world.bytes("d/1"), world.bytes("d/2")];
    let files =
        [mount.open_path("d/0").await, mount.open_path("d/1").await, mount.open_path("d/2").await].map(Result::unwrap);
    let (folder, name) = mount.place("d/0").await.unwrap();
    mount.unlink(folder, name).await.unwrap();
    mount.rename_path("d/2", "d/1").await.unwrap();
    mount.rename_path("d", "e").await.unwrap();
    assert_eq!(world.sim.bucket.keys(), ["e/1"]);
    for (file, expected) in files.iter().zip(expected) {
        assert!(file.read(0..20_000_000).await.unwrap() == expected);
    }
    drop(files);
    eventually("nothing is left staged", || files_below(world.staging.path()).is_empty()).await;
}

#[tokio::test]
async fn a_folder_stays_when_its_last_file_goes() {
    let world = World::new(&["a/b/f=1"]);
    let mount = world.mount().await;
    let (folder, name) = mount.place("a/b/f").await.unwrap();
    assert!(matches!(mount.remove_folder(Ino::ROOT, "a".into()).await, Err(Error::NotEmpty)));
    mount.unlink(folder, name).await.unwrap();
    assert_eq!(world.sim.bucket.keys(), ["a/b/"]);
    let (folder, name) = mount.place("a/b").await.unwrap();
    mount.remove_folder(folder, name).await.unwrap();
    mount.remove_folder(Ino::ROOT, "a".into()).await.unwrap();
    assert!(world.sim.bucket.keys().is_empty() && mount.list("").await.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_folder_rename_that_fails_leaves_the_folder_as_it_was() {
    let world = World::new(&["d/{100}=10"]);
    let mut archived = Object::new("cannot be copied");
    archived.storage_class = "GLACIER";
    world.sim.bucket.put("d/50x", archived);
    let (mount, before) = (world.mount().await, world.sim.bucket.keys());
    assert!(mount.rename_path("d", "e").await.is_err());
    assert_eq!(world.sim.bucket.keys(), before);
    world.check(&mount, "d/99").await;
}

#[tokio::test]
async fn a_log_that_is_held_open_grows_in_the_bucket_but_a_checkpoint_does_not() {
    let world = World::new(&[]);
    let mount = world.mount().await;
    let (log, checkpoint) =
        (mount.open_writer("log", false).await.unwrap(), mount.open_writer("model", true).await.unwrap());
    checkpoint.write(0, b"half").await.unwrap();
    for (line, expected) in [("a", "a"), ("b", "ab")] {
        log.append(line.as_bytes()).await.unwrap();
        eventually("it grows", || world.sim.bucket.get("log").is_some() && world.bytes("log") == expected.as_bytes())
            .await;
    }
    assert_eq!(world.sim.bucket.keys(), ["log"]);
}

#[tokio::test]
async fn event_files_are_written_back() {
    let world = World::new(&[]);
    let (mount, name) = (world.mount_with(|settings| settings.ttl = Ttl::ZERO).await, "events.out.tfevents.1.host");
    for _ in 0..200 {
        let file = mount.open_writer(name, false).await.unwrap();
        file.append(b"x").await.unwrap();
        file.flush().await.unwrap();
    }
    eventually("they follow", || world.sim.bucket.get(name).is_some_and(|object| object.size == 200)).await;
    assert!(world.sim.take_counters().writes < 10);
    mount.open_writer(name, false).await.unwrap().append(b"y").await.unwrap();
    mount.close(false).await;
    assert_eq!(world.bytes(name).len(), 201);
}

#[tokio::test]
async fn links_are_stored_as_gcsfuse_does_and_may_not_leave_the_mount() {
    let world = World::new(&["d/empty=0"]);
    let mut planted = Object::new("");
    planted.metadata.insert("gcsfuse_symlink_target".into(), "/etc/passwd".into());
    world.sim.bucket.put("d/planted", planted);
    let mount = world.mount_with(|settings| settings.mountpoint = Some("/mnt/m".into())).await;
    let folder = mount.find("d").await.unwrap().ino;
    for to in ["/etc", "../../x", "a/../../..", "/mnt/m/../x", "/mnt/more"] {
        assert!(matches!(mount.make_link(folder, "l".into(), to.into()).await, Err(Error::LeavesMount)), "{to}");
    }
    mount.make_link(folder, "absolute".into(), "/mnt/m/d/empty".into()).await.unwrap();
    mount.make_link(folder, "up".into(), "../blobs/x".into()).await.unwrap();
    assert_eq!(world.sim.bucket.get("d/up").unwrap().metadata["gcsfuse_symlink_target"], "../blobs/x");

    let other = world.mount().await;
    other.list("d").await;
    let link = async |path| other.read_link(other.find(path).await.unwrap().ino);
    assert_eq!(link("d/up").await.unwrap(), "../blobs/x");
    assert!(matches!(link("d/planted").await, Err(Error::LeavesMount)));
    assert!(matches!(link("d/empty").await, Err(Error::Invalid)));
    other.rename_path("d/up", "up").await.unwrap();
    assert!(matches!(link("up").await, Err(Error::LeavesMount)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_folders_rename_holds_up_no_write_elsewhere() {
    let world = World::new(&["big/{600}=10", "other/old=10"]);
    let mount = world.mount().await;
    mount.list("other").await;
    world.sim.set_link(feedfs_sim::Link { latency_ms: 50.0, ..Default::default() });
    let save = async {
        crate::harness::eventually("the rename is copying", || world.sim.bucket.get("moved/000").is_some()).await;
        mount.save("other/new", b"\0").await.unwrap();
        world.sim.bucket.get("big/599").is_some()
    };
    let (renamed, was_before_its_end) = tokio::join!(mount.rename_path("big", "moved"), save);
    assert!(renamed.is_ok() && was_before_its_end);
}
