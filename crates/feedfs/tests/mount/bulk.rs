//! `--write-back '*'`, and `feedfs sync`.

use std::fs;

use feedfs_sim::{Link, Object, Sim};
use rustix::process::Signal;

use crate::harness::{FEEDFS, Machine, deny_writes, eventually, fails, holds, names, simulated, status, succeeds};

const BULK: &str = "s3://sim DIR --write-back *";

fn slow_down(sim: &Sim, latency_ms: f64) {
    sim.set_link(Link { latency_ms, ..Link::default() });
}

/// `names` is a Python list of the files that were closed before the daemon was killed.
fn crashed_with_unsent(names: &str) -> (Sim, Machine) {
    let (sim, machine) = simulated(&[]);
    let daemon = machine.daemon(BULK);
    deny_writes(&sim, true);
    machine.run("python3", &format!("for name in {names}: open(name, 'wb').write(b'\\0x')"));
    daemon.signal(Signal::KILL);
    drop(daemon);
    deny_writes(&sim, false);
    (sim, machine)
}

#[test]
fn more_files_than_descriptors_are_stored_and_deleted() {
    let (sim, machine) = simulated(&[]);
    let mount = "ulimit -n 256; exec \"$0\" mount s3://sim 'my data' --write-back '*'";
    succeeds(machine.command("sh").args(["-c", mount, FEEDFS]));
    slow_down(&sim, 20.0);
    machine
        .run("sh", "for d in a b; do mkdir -p t/$d; for f in $(seq 300); do echo $f > t/$d/$f; done; done; mkdir t/c");
    succeeds(&mut machine.feedfs("sync DIR/t"));
    assert!((1..=300).all(|file| holds(&sim, &format!("t/b/{file}"), format!("{file}\n"))) && holds(&sim, "t/c/", ""));

    // The same bytes under the same name have the same version, which the deletion must not meet.
    machine.run("sh", "rm -r t/b t/c t/a/*; echo 7 > t/a/7; sync .");
    assert!(holds(&sim, "t/a/7", "7\n"));
    assert!(["t/a/8", "t/b/300", "t/b/", "t/c/"].iter().all(|key| sim.bucket.get(key).is_none()));
    assert_eq!(names(&machine.path("t")), ["a"]);
    succeeds(&mut machine.feedfs("unmount DIR"));
}

#[test]
fn a_crash_loses_no_deletion_and_spares_a_newer_object() {
    let (sim, machine) = simulated(&["old/{3}=10"]);
    let daemon = machine.daemon(&format!("{BULK} --ttl -1"));
    machine.run("sh", "ls -l old");
    // No request gets through before the kill.
    slow_down(&sim, 60_000.0);
    for key in ["old/0", "old/1"] {
        fs::remove_file(machine.path(key)).unwrap();
    }
    assert_eq!(status(&machine)["pending_names"], 2);
    daemon.signal(Signal::KILL);
    drop(daemon);
    slow_down(&sim, 0.0);
    sim.bucket.put("old/1", Object::new("newer"));

    let _daemon = machine.daemon("s3://sim DIR");
    assert_eq!(names(&machine.path("old")), ["1", "2"]);
    assert!(sim.bucket.get("old/0").is_none() && holds(&sim, "old/1", "newer"));
}

#[test]
fn closes_that_a_crash_left_unsent_follow_it_with_their_marker_last() {
    let (sim, machine) = crashed_with_unsent("[*map(str, range(20)), '_SUCCESS']");
    let _daemon = machine.daemon(BULK);
    let stored_at = |key: &str| sim.bucket.get(key).unwrap().modified;
    assert!((0..20).all(|file| stored_at(&file.to_string()) <= stored_at("_SUCCESS")));
}

#[test]
fn a_close_that_cannot_follow_a_crash_fails_the_sync_and_holds_back_its_marker() {
    let (sim, machine) = crashed_with_unsent("['part', '_SUCCESS']");
    sim.bucket.put("part", Object::new("theirs"));
    let _daemon = machine.daemon(BULK);
    fails(&mut machine.feedfs("sync DIR"), "\"part\":");
    fails(&mut machine.feedfs("recover DIR --publish all"), "that its folder is complete");
    assert_eq!(sim.bucket.keys(), ["part"]);
    succeeds(&mut machine.feedfs("recover DIR --publish all --force"));
    succeeds(&mut machine.feedfs("sync DIR"));
    assert!(holds(&sim, "part", "\0x") && holds(&sim, "_SUCCESS", "\0x"));
}

#[test]
fn no_marker_follows_a_refused_deletion() {
    let (sim, machine) = simulated(&["out/stale=10"]);
    let _daemon = machine.daemon(BULK);
    deny_writes(&sim, true);
    machine.run("sh", "rm out/stale");
    eventually("it has failed", || status(&machine)["failed_names"] != 0);
    deny_writes(&sim, false);
    fs::write(machine.path("out/_SUCCESS"), b"\0").unwrap();
    fails(&mut machine.feedfs("sync DIR"), "\"out/stale\", which was removed");
    fails(&mut machine.feedfs("sync DIR"), "\"out/stale\", which was removed");
    assert!(sim.bucket.get("out/_SUCCESS").is_none());
    machine.run("sh", "rm out/stale; sync .");
    assert!(holds(&sim, "out/_SUCCESS", "\0"));
}

#[test]
fn a_marker_and_a_rename_follow_the_files_before_them() {
    let (sim, machine) = simulated(&[]);
    let _daemon = machine.daemon(BULK);
    sim.set_link(Link { latency_ms: 5.0, connection_mbps: 4.0, ..Link::default() });
    let large = "head -c 2000000 /dev/zero";
    machine.run("sh", &format!("{large} > a; echo > _SUCCESS; sync .; {large} > b; echo > tmp; mv tmp ready"));
    let stored_at = |key: &str| sim.bucket.get(key).unwrap().modified;
    assert!(stored_at("a") <= stored_at("_SUCCESS") && sim.bucket.get("b").is_some());
}

#[test]
fn sync_names_what_the_bucket_has_refused_and_no_marker_hides_that() {
    let (sim, machine) = simulated(&["old=10"]);
    let _daemon = machine.daemon(BULK);
    deny_writes(&sim, true);
    machine.run("sh", "rm old; mkdir folder");
    eventually("both have failed", || status(&machine)["failed_names"] == 2);
    fs::write(machine.path("part"), b"\0ours").unwrap();
    sim.bucket.put("part", Object::new("theirs"));
    deny_writes(&sim, false);
    fs::write(machine.path("_SUCCESS"), b"\0").unwrap();
    let output = machine.feedfs("sync DIR").output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    let named = ["\"old\": it was not deleted", "\"folder/\": it was not made", "\"part\":", "\"_SUCCESS\":"];
    assert!(!output.status.success() && named.iter().all(|name| said.contains(name)), "{said}");
    assert!(sim.bucket.get("_SUCCESS").is_none() && holds(&sim, "part", "theirs") && machine.path("old").exists());
    fails(&mut machine.feedfs("sync /"), "not in a feedfs mount");
}
