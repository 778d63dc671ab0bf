use std::fs::{self, File};
use std::io::ErrorKind;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use feedfs_sim::{Faults, Link};
use rustix::process::Signal;

use crate::harness::{FEEDFS, bytes, check, eventually, fails, is_root, names, simulated, status, succeeds};

#[test]
fn mounting_returns_when_the_folder_is_usable() {
    let (sim, machine) = simulated(&["a/{3}=1KB", "foo=1", "foo/bar=1"]);
    assert_eq!(succeeds(&mut machine.feedfs("mount s3://sim DIR --ttl -1 --cache-size -1 --read-only")), "");
    assert_eq!(names(&machine.path("")), ["a", "foo"]);
    check(&sim, &machine, "a/1");
    assert_eq!(fs::write(machine.path("a/1"), "").unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem);
    assert_eq!(fs::create_dir(machine.path("new")).unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem);
    fails(&mut machine.feedfs("mount s3://sim DIR"), "is busy");

    let open = File::open(machine.path("a/0")).unwrap();
    fails(&mut machine.feedfs("unmount DIR"), "is busy");
    drop(open);
    eventually("it can be unmounted", || machine.feedfs("unmount DIR/").output().unwrap().status.success());
    assert!(!machine.is_mounted());
    let log = machine.log();
    assert!(log.matches("\"foo\" has the name of a folder").count() == 1 && log.contains("hidden keys: 1"), "{log}");
    fails(&mut machine.feedfs("unmount DIR"), "not a feedfs mount");
}

#[test]
fn a_failed_mount_names_the_cause_and_the_remedy() {
    let (_sim, machine) = simulated(&[]);
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    fs::write(machine.home.path().join("file"), "").unwrap();
    for (words, expected) in [
        ("s3://other DIR", "\"other\" does not exist; check its name"),
        (&format!("s3://sim DIR --endpoint-url http://{closed}"), "Connection refused"),
        ("s3://sim DIR --endpoint-url localhost:9000", "must be a URL"),
        ("s3://sim DIR --profile absent", "no profile \"absent\""),
        ("s3://sim file/absent", "Not a directory"),
        ("s3://sim file", "Not a directory"),
        ("s3://sim DIR --cache-dir file/cache", "pass another --cache-dir"),
        ("s3://sim DIR --cache-dir DIR/cache", "is inside the folder"),
        ("s3://sim DIR --cache-size lots", "not a size"),
        ("s3://sim DIR --ttl -2", "not a number of seconds"),
        ("sim DIR", "s3://bucket/prefix"),
        (&format!("file://{} DIR", machine.home.path().display()), "hold one another"),
    ] {
        fails(&mut machine.feedfs(&format!("mount {words}")), expected);
    }
    fails(machine.feedfs("mount s3://sim DIR").env("AWS_SECRET_ACCESS_KEY", "wrong"), "credentials were rejected");
    fails(machine.feedfs("mount s3://sim DIR").env_remove("AWS_ACCESS_KEY_ID"), "no AWS credentials found");
    assert!(!machine.is_mounted());
}

#[test]
fn sigterm_unmounts_even_when_busy() {
    let (_sim, machine) = simulated(&["f=1"]);
    let mut daemon = machine.daemon("s3://sim DIR");
    let _open = File::open(machine.path("f")).unwrap();
    daemon.signal(Signal::TERM);
    assert!(daemon.0.wait().unwrap().success() && !machine.is_mounted());
}

#[test]
fn a_dead_mount_is_replaced_and_its_cache_reused() {
    let (sim, machine) = simulated(&["small=1KB", "large=20MB"]);
    for round in 0..2 {
        let _killed_when_dropped = machine.daemon("s3://sim DIR");
        sim.take_counters();
        ["small", "large"].iter().for_each(|key| check(&sim, &machine, key));
        assert_eq!(sim.take_counters().gets == 0, round == 1);
        eventually("the cache is written", || status(&machine)["is_fetching"] == false);
    }
    succeeds(&mut machine.feedfs("unmount DIR"));
    assert!(!machine.is_mounted());
}

#[test]
fn kills_in_the_middle_of_downloads_leave_no_wrong_byte() {
    let (sim, machine) = simulated(&["{40}=1KB..9MB"]);
    sim.set_link(Link { total_mbps: 100.0, ..Link::default() });
    let keys: Vec<_> = sim.bucket.generated_keys().collect();
    for round in 0..6 {
        let daemon = machine.daemon("s3://sim DIR --cache-size 100MB");
        std::thread::scope(|scope| {
            for share in keys.chunks(10) {
                let read = |key: &String| fs::read(machine.path(key)).is_ok_and(|read| read != bytes(&sim, key));
                scope.spawn(move || assert!(!share.iter().any(read)));
            }
            std::thread::sleep(std::time::Duration::from_millis(100 + 70 * round));
            drop(daemon);
        });
    }
    let _daemon = machine.daemon("s3://sim DIR");
    keys.iter().for_each(|key| check(&sim, &machine, key));
}

#[test]
fn a_reader_that_waits_for_a_broken_store_can_be_killed() {
    let (sim, machine) = simulated(&["known=1KB", "unknown=1KB"]);
    let _daemon = machine.daemon("s3://sim DIR");
    fs::metadata(machine.path("known")).unwrap();
    sim.set_link(Link { faults: Faults { throttle: 1.0, ..Faults::default() }, ..Link::default() });
    for key in ["unknown", "known"] {
        sim.take_counters();
        let mut reader = machine.command("cat").arg(machine.path(key)).spawn().unwrap();
        eventually("it is waiting", || sim.take_counters().faults > 0);
        reader.kill().unwrap();
        eventually("it has ended", || reader.try_wait().unwrap().is_some());
    }
}

#[test]
fn short_lived_credentials_are_renewed_and_keep_the_cache() {
    let (sim, machine) = simulated(&["{2}=1KB"]);
    let home = machine.home.path();
    let script = format!(
        r#"echo >> {0}/calls; printf '{{"Version":1,"AccessKeyId":"made-up-key","SecretAccessKey":"made-up-secret","SessionToken":"t%s","Expiration":"%s"}}' $$ $(date -u -d +22sec +%FT%TZ)"#,
        home.display()
    );
    fs::write(home.join("credentials.sh"), script).unwrap();
    fs::create_dir(home.join(".aws")).unwrap();
    fs::write(
        home.join(".aws/config"),
        format!("[profile p]\ncredential_process = sh {}/credentials.sh\n", home.display()),
    )
    .unwrap();
    let daemon = machine.daemon("s3://sim DIR --profile p --ttl 0");
    eventually("they are renewed", || {
        check(&sim, &machine, "0");
        fs::read(home.join("calls")).unwrap().len() > 1
    });
    check(&sim, &machine, "1");
    drop(daemon);
    let _daemon = machine.daemon("s3://sim DIR --profile p");
    sim.take_counters();
    check(&sim, &machine, "0");
    assert_eq!(sim.take_counters().gets, 0);
}

/// Runs a script as the user nobody, in a mount namespace of its own whose /dev/fuse has this mode.
fn as_nobody(machine: &crate::harness::Machine, fuse_mode: &str, script: &str) -> std::process::Command {
    let home = machine.home.path();
    fs::copy(FEEDFS, home.join("feedfs")).unwrap();
    fs::set_permissions(home, fs::Permissions::from_mode(0o755)).unwrap();
    let prepare = r#"set -e; chown -R 65534 .; mkdir -p dev; mount -t tmpfs dev dev; mknod -m "$1" dev/fuse c 10 229
        mount --bind dev/fuse /dev/fuse; exec setpriv --reuid 65534 --regid 65534 --clear-groups sh -ec "$2""#;
    let mut command = machine.command("unshare");
    command.args(["--mount", "sh", "-c", prepare, "sh", fuse_mode, script]);
    command
}

#[test]
fn an_ordinary_user_mounts_through_fusermount3() {
    if !is_root() {
        return;
    }
    let (sim, machine) = simulated(&["small=1KB", "large=20MB"]);
    sim.bucket.copy_to(&machine.home.path().join("expected")).unwrap();
    let script = r#"./feedfs mount s3://sim "my data"; trap './feedfs unmount "my data"' EXIT
        ./feedfs warm "my data"; diff -r expected "my data"; diff -r expected "my data""#;
    succeeds(&mut as_nobody(&machine, "666", script));
    let log = machine.log();
    assert!(log.contains("passthrough is not allowed") && log.contains("unmounted"), "{log}");
    fails(&mut as_nobody(&machine, "600", script), "may not open /dev/fuse");
}

#[test]
fn a_machine_without_fuse_is_told_so() {
    if is_root() {
        let (_sim, machine) = simulated(&[]);
        let script = r#"mount -t tmpfs dev /dev; mknod -m 666 /dev/null c 1 3; exec "$0" mount s3://sim "my data""#;
        fails(machine.command("unshare").args(["--mount", "sh", "-ec", script, FEEDFS]), "has no FUSE");
    }
}

#[test]
fn reading_goes_on_when_the_cache_disk_fills() {
    if is_root() {
        let (sim, machine) = simulated(&["{30}=1KB..9MB"]);
        sim.bucket.copy_to(&machine.home.path().join("expected")).unwrap();
        let script = r#"mkdir cache; mount -t tmpfs -o size=30m cache cache
            "$0" mount s3://sim "my data" --cache-dir cache --cache-size 1G; trap '"$0" unmount "my data"' EXIT
            cmp expected/00 "my data/00"; cat /dev/zero > cache/hog || true; diff -r expected "my data""#;
        succeeds(machine.command("unshare").args(["--mount", "sh", "-ec", script, FEEDFS]));
    }
}

#[test]
fn a_low_limit_of_open_files_costs_time_only() {
    let (sim, machine) = simulated(&["small/{600}=50KB", "large/{4}=20MB"]);
    sim.set_link(Link { latency_ms: 20.0, ..Link::default() });
    sim.bucket.copy_to(&machine.home.path().join("expected")).unwrap();
    let script = r#"(ulimit -n 64; "$0" mount s3://sim "my data"; "$0" stage s3://sim staged)
        trap '"$0" unmount "my data"' EXIT
        diff -r -x .feedfs-stage expected staged
        (cd expected; find . -type f) | xargs -P 32 -I % cmp expected/% "my data/%"
        cp -r expected/large "my data/copy"; diff -r expected/large "my data/copy""#;
    succeeds(machine.command("sh").args(["-ec", script, FEEDFS]));
}

#[test]
fn a_hangup_reopens_the_log_and_leaves_the_mount() {
    let (sim, machine) = simulated(&["f=1KB"]);
    let (daemon, log) = (machine.daemon("s3://sim DIR"), machine.home.path().join("log"));
    for signal in [Signal::HUP, Signal::USR1, Signal::USR2] {
        fs::remove_file(&log).unwrap();
        daemon.signal(signal);
        eventually("there is a new log", || log.exists());
        check(&sim, &machine, "f");
    }
}
