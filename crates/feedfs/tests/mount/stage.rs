use std::fs;
use std::os::unix::fs::{FileExt, symlink};
use std::process::Stdio;

use feedfs_sim::{Access, Bucket, Faults, Link, Object, Sim};

use crate::harness::{
    Daemon, FEEDFS, KEY, Machine, SECRET, bytes, eventually, fails, files_below, is_root, simulated, succeeds, tool,
};

fn staged(machine: &Machine) -> Vec<String> {
    files_below(&machine.path("")).into_iter().filter(|path| path != ".feedfs-stage").collect()
}

#[track_caller]
fn check_all(sim: &Sim, machine: &Machine) {
    assert_eq!(staged(machine), sim.bucket.keys());
    sim.bucket.keys().iter().for_each(|key| crate::harness::check(sim, machine, key));
}

fn put(sim: &Sim, key: &str, text: &str) {
    sim.bucket.put(key, Object::new(text.to_owned()));
}

#[test]
fn rules_choose_what_the_aws_cli_chooses() {
    let (sim, machine) = simulated(&[]);
    let keys = [
        "a",
        "a.jpg",
        "A.JPG",
        "x",
        "x.txt",
        "[1]",
        "{a,b}",
        "^",
        "d/x",
        "d/x.txt",
        "d/b/c.jpg",
        "train/a/b",
        "train2/x",
        "é b",
        "a\\b",
        "-",
    ];
    keys.iter().for_each(|key| put(&sim, &format!("set/{key}"), "1"));
    put(&sim, "set2/other", "1");
    let patterns = [
        "*.jpg", "d?x", "train/*", "train", "/train/*", "x.txt", "**/x", "{a,b}", "[^a]", "[!a]", "[[]1]", "[a-c]*",
        "[", "é*", "a\\b", "[z-a]", "[]-]",
    ];
    let mut cases: Vec<_> = patterns.iter().map(|pattern| vec!["--exclude", "*", "--include", pattern]).collect();
    cases.extend([vec!["--include", "*.jpg"], vec!["--exclude", "d/*", "--include", "*.txt", "--exclude", "x*"]]);
    for rules in cases {
        let mut aws = machine.command(&tool("clients/bin/aws"));
        aws.args(["s3", "cp", "--recursive", "--dryrun", "s3://sim/set", "out", "--endpoint-url", &machine.endpoint])
            .args(&rules);
        let theirs = succeeds(aws.env("LC_ALL", "C.UTF-8"));
        let theirs: Vec<_> = theirs.lines().filter_map(|line| Some(line.split_once(" to out/")?.1)).collect();
        let ours = machine.feedfs("stage s3://sim/set ours --dry-run").args(&rules).output().unwrap().stdout;
        assert_eq!(String::from_utf8(ours).unwrap().lines().collect::<Vec<_>>(), theirs, "{rules:?}");
    }
    assert!(!machine.home.path().join("ours").exists());
}

#[test]
fn a_rerun_fetches_only_what_changed_here_or_there() {
    let (sim, machine) = simulated(&["d/{3}/{400}=0..3KB", "large=30MB"]);
    put(&sim, "same size", "one");
    succeeds(&mut machine.feedfs("stage s3://sim DIR"));
    check_all(&sim, &machine);

    let mut changed = Object::new("two");
    changed.modified = sim.bucket.get("same size").unwrap().modified;
    sim.bucket.put("same size", changed);
    fs::remove_file(machine.path("d/0/007")).unwrap();
    fs::File::options().write(true).open(machine.path("d/1/007")).unwrap().write_all_at(b"!", 0).unwrap();
    sim.take_counters();
    assert!(succeeds(&mut machine.feedfs("stage s3://sim DIR")).starts_with("3 files"));
    assert!(sim.take_counters().bytes < 7000);
    check_all(&sim, &machine);
}

#[test]
fn after_a_restart_files_are_checked_before_they_are_trusted() {
    if !is_root() {
        return;
    }
    let (sim, machine) = simulated(&["{5}=1KB"]);
    succeeds(&mut machine.feedfs("stage s3://sim DIR"));
    let file = fs::File::options().write(true).open(machine.path("3")).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(&[0; 1000], 0).and_then(|()| file.set_modified(modified)).unwrap();
    let script =
        r#"echo later > boot; mount --bind boot /proc/sys/kernel/random/boot_id; exec "$0" stage s3://sim "my data""#;
    assert!(succeeds(machine.command("unshare").args(["--mount", "sh", "-ec", script, FEEDFS])).starts_with("1 files"));
    check_all(&sim, &machine);
}

#[test]
fn an_interrupted_run_resumes_inside_a_large_file() {
    let (sim, machine) = simulated(&["large=400MB"]);
    sim.set_link(Link { total_mbps: 100.0, ..Link::default() });
    let run = Daemon(machine.feedfs("stage s3://sim DIR").stdout(Stdio::null()).spawn().unwrap());
    eventually("some of it is noted", || machine.path(".feedfs-stage").metadata().is_ok_and(|found| found.len() > 500));
    fails(&mut machine.feedfs("stage s3://sim DIR"), "another `feedfs stage`");
    drop(run);
    assert!(!machine.path("large").exists());
    sim.set_link(Link::default());
    std::thread::sleep(std::time::Duration::from_millis(500));
    sim.take_counters();
    succeeds(&mut machine.feedfs("stage s3://sim DIR"));
    assert!(sim.take_counters().bytes < 380_000_000);
    check_all(&sim, &machine);
}

#[test]
fn damaged_bytes_never_get_a_name() {
    let bucket = Bucket::new(vec!["small=1KB".parse().unwrap(), "large=9MB".parse().unwrap()]).with_md5s();
    let sim = Sim::start(bucket, Link::default(), Access::Key { id: KEY.into(), secret: SECRET.into() }).unwrap();
    let machine = Machine::new(sim.endpoint());
    put(&sim, "gcs/file", "has a CRC");
    let gcs = format!("stage gs://sim/gcs DIR/gcs --no-sign-request --endpoint-url {}", machine.endpoint);
    sim.set_link(Link { faults: Faults { flip: 1.0, ..Faults::default() }, ..Link::default() });
    fails(&mut machine.feedfs("stage s3://sim DIR --exclude gcs/*"), "2 of the files cannot be copied");
    fails(&mut machine.feedfs(&gcs), "do not match");
    assert_eq!(staged(&machine), ["gcs/.feedfs-stage"]);
    sim.set_link(Link { faults: Faults { cut: 0.5, throttle: 0.2, ..Faults::default() }, ..Link::default() });
    succeeds(&mut machine.feedfs("stage s3://sim DIR --exclude gcs/*"));
    assert!(fs::read(machine.path("large")).unwrap() == bytes(&sim, "large"));
}

#[test]
fn nothing_is_written_outside_and_every_failure_is_named() {
    let (sim, machine) = simulated(&[]);
    ["a/../../x", "a//b", "out/x", "replaced", "fine", "folder/", ".feedfs-stage"]
        .iter()
        .for_each(|key| put(&sim, key, &key[..usize::from(*key != "folder/")]));
    let (mut link, mut archived) = (Object::new(""), Object::new("cold"));
    link.metadata.insert("gcsfuse_symlink_target".into(), "../outside".into());
    archived.storage_class = "GLACIER";
    sim.bucket.put("link", link);
    sim.bucket.put("archived", archived);
    let outside = machine.home.path().join("outside");
    fs::create_dir(&outside).unwrap();
    symlink(&outside, machine.path("out")).unwrap();
    symlink(outside.join("victim"), machine.path("replaced")).unwrap();

    let output = machine.feedfs("stage s3://sim DIR").output().unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    for key in ["a/../../x", "a//b", "out/x", "link", "archived", ".feedfs-stage"] {
        assert!(!output.status.success() && errors.contains(&format!("{key:?}: ")), "{key}: {errors}");
    }
    assert_eq!(staged(&machine), ["fine", "out", "replaced"]);
    assert!(files_below(&outside).is_empty() && !machine.home.path().join("x").exists());
    fails(&mut machine.feedfs("stage s3://sim/absent DIR"), "nothing to copy");
}

#[test]
fn a_list_of_files_is_read_as_people_save_it() {
    let (sim, machine) = simulated(&["set/{9}=1KB", "set/5 =1KB"]);
    let list = "\u{feff}1\r\n\r\n./2\r\ns3://sim/set/3\r\n1\r4 \t\n5 \nabsent";
    fs::write(machine.home.path().join("list"), list).unwrap();
    fails(&mut machine.feedfs("stage s3://sim/set DIR --files-from list"), "\"absent\": no such file");
    assert_eq!(staged(&machine), ["1", "2", "3", "4", "5 "]);
    assert_eq!(sim.take_counters().lists, 1);
}

#[test]
fn too_much_for_the_disk_is_refused_early() {
    let (sim, machine) = simulated(&["{1000000}=1TB"]);
    fails(&mut machine.feedfs("stage s3://sim DIR"), "the disk has");
    assert_eq!(sim.take_counters().gets, 0);
}
