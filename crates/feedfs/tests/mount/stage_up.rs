//! `feedfs stage` from a folder to a bucket. The conformance suite also runs it on every store.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use feedfs_sim::{Bucket, Faults, Link, Object, Sim};
use rustix::process::Signal;

use crate::harness::{
    Daemon, FEEDFS, Machine, check, deny_writes, eventually, fails, files_below, holds, is_root, simulated, succeeds,
};

const UP: &str = "stage DIR s3://sim";

/// An empty bucket, and these datasets in DIR.
fn prepared(datasets: &[&str]) -> (Sim, Machine) {
    let (sim, machine) = simulated(&[]);
    Bucket::new(datasets.iter().map(|text| text.parse().unwrap()).collect()).copy_to(&machine.path("")).unwrap();
    (sim, machine)
}

#[track_caller]
fn check_all(sim: &Sim, machine: &Machine) {
    assert_eq!(sim.bucket.keys(), files_below(&machine.path("")));
    sim.bucket.keys().iter().for_each(|key| check(sim, machine, key));
    assert_eq!(sim.unfinished_uploads(), 0);
}

#[track_caller]
fn copies(machine: &Machine, words: &str, files: u64) {
    let said = succeeds(&mut machine.feedfs(words));
    assert!(said.starts_with(&format!("{files} files")), "{said}");
}

/// Changes a file's first bytes, and neither its size nor its time.
fn change_quietly(path: &Path, bytes: &[u8]) {
    let file = fs::File::options().write(true).open(path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(bytes, 0).unwrap();
    file.set_modified(modified).unwrap();
}

/// Returns once an upload in parts is under way, on a link so slow that it stays so.
fn start_slowly(sim: &Sim, machine: &Machine) -> Daemon {
    sim.set_link(Link { total_mbps: 10.0, ..Link::default() });
    sim.take_counters();
    let run = Daemon(machine.feedfs(UP).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap());
    let mut arrived = 0;
    eventually("parts are arriving", || {
        arrived += sim.take_counters().bytes_written;
        arrived > 2_000_000 && sim.unfinished_uploads() > 0
    });
    run
}

/// Lets the run go on at full speed. Returns whether it succeeded, and its errors.
fn end_of(sim: &Sim, mut run: Daemon) -> (bool, String) {
    sim.set_link(Link::default());
    let errors = std::io::read_to_string(run.0.stderr.take().unwrap()).unwrap();
    (run.0.wait().unwrap().success(), errors)
}

#[test]
fn a_file_costs_one_request_and_a_rerun_sends_only_what_changed_here_or_there() {
    let (sim, machine) = prepared(&["d/{3}/{200}=10..3KB", "empty=0", "large=20MB"]);
    copies(&machine, UP, 602);
    let first = sim.take_counters();
    // The large file takes a beginning, three parts and a commit.
    assert_eq!((first.heads, first.gets, first.writes), (0, 0, 601 + 5));
    check_all(&sim, &machine);

    copies(&machine, UP, 0);
    let again = sim.take_counters();
    assert_eq!((again.heads, again.gets, again.writes, again.lists), (0, 0, 0, 2));

    change_quietly(&machine.path("d/0/007"), b"other");
    change_quietly(&machine.path("large"), b"other");
    let size = sim.bucket.get("d/1/007").unwrap().size;
    sim.bucket.put("d/1/007", Object::new(vec![0; size as usize]));
    sim.bucket.delete("d/2/007");
    fs::write(machine.path("new"), "new").unwrap();
    copies(&machine, UP, 5);
    assert_eq!(sim.take_counters().heads, 0);
    check_all(&sim, &machine);

    fs::remove_file(machine.path("new")).unwrap();
    copies(&machine, UP, 0);
    assert!(holds(&sim, "new", "new"));
    copies(&machine, "stage DIR s3://sim/elsewhere --exclude d/*", 2);
}

#[test]
fn a_link_that_took_an_empty_files_place_is_noticed() {
    let (sim, machine) = prepared(&["empty=0"]);
    copies(&machine, UP, 1);
    let mut link = Object::new("");
    link.metadata.insert("gcsfuse_symlink_target".into(), "other".into());
    link.modified += Duration::from_secs(5);
    sim.bucket.put("empty", link);
    copies(&machine, UP, 1);
    assert!(!sim.bucket.get("empty").unwrap().metadata.contains_key("gcsfuse_symlink_target"));
}

#[test]
fn what_was_downloaded_goes_back_only_if_it_was_changed() {
    let (sim, machine) = simulated(&["{5}=1KB", "large=9MB"]);
    copies(&machine, "stage s3://sim DIR", 6);
    let manifest = fs::read(machine.path(".feedfs-stage")).unwrap();
    fs::write(machine.path(&format!(".feedfs-stage-{:032x}", 7)), "half a download").unwrap();
    change_quietly(&machine.path("3"), b"other");
    copies(&machine, UP, 1);
    check(&sim, &machine, "3");
    assert_eq!(sim.bucket.keys(), ["0", "1", "2", "3", "4", "large"]);
    assert_eq!(fs::read(machine.path(".feedfs-stage")).unwrap(), manifest);
    copies(&machine, UP, 0);
    copies(&machine, "stage s3://sim DIR", 1);
}

#[test]
fn rules_lists_and_dry_runs_choose_as_in_a_download() {
    let (sim, machine) = prepared(&["{3}.jpg=10", "d/{2}.jpg=10", "d/x.txt=10", "many/{100}=10"]);
    fs::create_dir(machine.path("void")).unwrap();
    let words = format!("{UP} --exclude * --include *.jpg --exclude 1* --include void/ --dry-run");
    let shown = machine.feedfs(&words).output().unwrap().stdout;
    assert_eq!(String::from_utf8(shown).unwrap(), "0.jpg\n2.jpg\nd/0.jpg\nd/1.jpg\nvoid/\n");
    assert!(sim.take_counters().writes == 0 && !machine.home.path().join(".local").exists());

    fs::write(machine.home.path().join("secret"), "outside").unwrap();
    let list = format!("\u{feff}0.jpg\r\n./d/x.txt\n0.jpg\n1.jpg \n{}\n", machine.path("2.jpg").display());
    fs::write(machine.home.path().join("list"), &list).unwrap();
    copies(&machine, &format!("{UP} --files-from list"), 4);
    copies(&machine, &format!("{UP} --files-from list"), 0);
    for (line, cause) in [("absent", "no such file"), ("d", "is a folder"), ("../secret", "no file can have")] {
        fs::write(machine.home.path().join("list"), line).unwrap();
        fails(&mut machine.feedfs(&format!("{UP} --files-from list")), &format!("{line:?}: {cause}"));
    }
    assert_eq!(sim.bucket.keys(), ["0.jpg", "1.jpg", "2.jpg", "d/x.txt"]);

    let long: String = (0..100).map(|number| format!("many/{number:02}\n")).collect();
    fs::write(machine.home.path().join("list"), long).unwrap();
    sim.take_counters();
    copies(&machine, &format!("{UP} --files-from list"), 100);
    copies(&machine, &format!("{UP} --files-from list"), 0);
    assert_eq!(sim.take_counters().heads, 0);
}

#[test]
fn nothing_outside_is_read_and_what_cannot_be_stored_is_named() {
    let (sim, machine) = prepared(&["fine=10", ".feedfs-upload-x=10"]);
    let outside = machine.home.path().join("outside");
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("secret"), "outside").unwrap();
    symlink(&outside, machine.path("out")).unwrap();
    symlink("../outside/secret", machine.path("up")).unwrap();
    symlink("fine", machine.path("link")).unwrap();
    fs::write(machine.path("").join(OsStr::from_bytes(b"caf\xe9")), "Latin-1").unwrap();
    let deep = vec!["d".repeat(250); 4].join("/");
    fs::create_dir_all(machine.path(&deep)).unwrap();
    let long = format!("{deep}/{}", "f".repeat(30));
    fs::write(machine.path(&long), "deep").unwrap();
    machine.run("sh", "mkfifo pipe");

    let output = machine.feedfs(UP).output().unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    for path in ["out", "up", "pipe", "caf\u{fffd}", ".feedfs-upload-x", &long] {
        assert!(errors.contains(&format!("{path:?}: ")), "{path}: {errors}");
    }
    assert!(output.status.code() == Some(1) && errors.contains("6 of the files"), "{errors}");
    assert_eq!(sim.bucket.keys(), ["fine", "link"]);
    assert_eq!(sim.bucket.get("link").unwrap().metadata["gcsfuse_symlink_target"], "fine");

    fs::write(machine.home.path().join("list"), "out/secret").unwrap();
    fails(&mut machine.feedfs(&format!("{UP} --files-from list")), "not a folder");
    copies(&machine, &format!("{UP} --exclude * --include fine --include link"), 0);
}

#[test]
fn a_folder_that_is_swapped_for_a_link_during_the_run_is_not_followed() {
    // More folders than are kept open, so that the first ones are opened again for sending.
    let (sim, machine) = prepared(&["{300}/file=10"]);
    let outside = machine.home.path().join("outside");
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("file"), "outside").unwrap();
    sim.set_link(Link { latency_ms: 700.0, ..Link::default() });
    let run = Daemon(machine.feedfs(UP).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap());
    let mut lists = 0;
    eventually("it waits for its listing", || {
        lists += sim.take_counters().lists;
        lists >= 2
    });
    std::thread::sleep(Duration::from_millis(300));
    fs::rename(machine.path("007"), machine.home.path().join("moved")).unwrap();
    symlink(&outside, machine.path("007")).unwrap();
    let (succeeded, errors) = end_of(&sim, run);
    assert!(!succeeded && errors.contains("\"007"), "{errors}");
    assert!(sim.bucket.get("007/file").is_none() && sim.bucket.keys().len() == 299);
}

#[test]
fn a_file_that_changes_on_its_way_is_sent_again_and_never_torn() {
    let (sim, machine) = prepared(&["large=30MB"]);
    let run = start_slowly(&sim, &machine);
    change_quietly(&machine.path("large"), b"other");
    let (succeeded, errors) = end_of(&sim, run);
    assert!(succeeded, "{errors}");
    check_all(&sim, &machine);

    let before = crate::harness::bytes(&sim, "large");
    let script = "import mmap, os, time
pages = mmap.mmap(os.open('large', os.O_RDWR), 0)
pages[0] ^= 1
os.utime('large')
print(flush=True)
while True: pages[0] ^= 1; time.sleep(0.005)";
    let writer = Daemon(machine.paused("python3", script));
    sim.set_link(Link { latency_ms: 50.0, ..Link::default() });
    fails(&mut machine.feedfs(UP), "\"large\": it kept changing");
    drop(writer);
    assert!(holds(&sim, "large", before) && sim.unfinished_uploads() == 0);
}

#[test]
fn an_object_that_appears_during_the_run_is_replaced() {
    let (sim, machine) = prepared(&["large=30MB"]);
    let run = start_slowly(&sim, &machine);
    sim.bucket.put("large", Object::new("theirs"));
    let (succeeded, errors) = end_of(&sim, run);
    assert!(succeeded, "{errors}");
    check_all(&sim, &machine);
}

#[test]
fn an_interrupted_run_aborts_its_uploads_and_the_next_clears_up_after_a_killed_one() {
    let (sim, machine) = prepared(&["{20}=1KB", "large=60MB"]);
    for signal in [Signal::INT, Signal::TERM] {
        let run = start_slowly(&sim, &machine);
        run.signal(signal);
        let (succeeded, errors) = end_of(&sim, run);
        assert!(!succeeded && errors.contains("interrupted"), "{errors}");
        assert!(sim.unfinished_uploads() == 0 && sim.bucket.get("large").is_none());
    }
    let run = start_slowly(&sim, &machine);
    fails(&mut machine.feedfs(UP), "another `feedfs stage`");
    drop(run);
    assert_eq!(sim.unfinished_uploads(), 1);
    sim.set_link(Link::default());
    let said = succeeds(&mut machine.feedfs(UP));
    assert!(said.contains("were up to date"), "{said}");
    check_all(&sim, &machine);
}

#[test]
fn an_interrupted_run_leaves_no_parts_on_google() {
    let (sim, machine) = prepared(&["large=40MB"]);
    let words = format!("stage DIR gs://sim --no-sign-request --endpoint-url {}", machine.endpoint);
    // The last part is short, and so is stored long before the others.
    fs::File::options().write(true).open(machine.path("large")).unwrap().set_len((32 << 20) + 1).unwrap();
    sim.set_link(Link { connection_mbps: 1.0, ..Link::default() });
    let run = Daemon(machine.feedfs(&words).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap());
    eventually("a part is stored", || !sim.bucket.keys().is_empty());
    run.signal(Signal::INT);
    let (succeeded, errors) = end_of(&sim, run);
    assert!(!succeeded && sim.bucket.keys().is_empty(), "{errors}");
}

#[test]
fn a_store_that_falters_costs_no_file_and_one_that_refuses_has_each_named() {
    let (sim, machine) = prepared(&["{200}=0..3KB", "large{3}=9MB"]);
    deny_writes(&sim, true);
    fails(&mut machine.feedfs(UP), "203 of the files cannot be copied");
    let faults = Faults { throttle: 0.2, lost_reply: 0.2, race: 0.1, late_error: 0.2, ..Faults::default() };
    sim.set_link(Link { faults, ..Link::default() });
    copies(&machine, UP, 203);
    assert!(sim.take_counters().faults > 50);
    files_below(&machine.path("")).iter().for_each(|key| check(&sim, &machine, key));
    copies(&machine, UP, 0);
}

#[test]
fn a_user_who_can_only_read_the_folder_uploads_it() {
    if !is_root() {
        return;
    }
    const NOBODY: u32 = 65534;
    let (sim, machine) = prepared(&["{3}=1KB", "private/file=1KB"]);
    let home = machine.home.path();
    fs::set_permissions(home, PermissionsExt::from_mode(0o755)).unwrap();
    fs::set_permissions(machine.path("private"), PermissionsExt::from_mode(0o700)).unwrap();
    fs::copy(FEEDFS, home.join("feedfs")).unwrap();
    fs::create_dir(home.join("state")).unwrap();
    std::os::unix::fs::chown(home.join("state"), Some(NOBODY), None).unwrap();
    let upload = || {
        let mut command = machine.command("./feedfs");
        command.args(["stage", "my data", "s3://sim"]).uid(NOBODY).gid(NOBODY);
        command
    };
    let said = succeeds(upload().args(["--exclude", "private/*"]));
    assert!(said.starts_with("3 files") && said.contains("set XDG_STATE_HOME"), "{said}");
    fails(upload().env("XDG_STATE_HOME", home.join("state")), "\"private/\": on the local disk: Permission denied");
    fails(upload().env("XDG_STATE_HOME", home.join("state")), "3 were up to date");
    assert_eq!(sim.bucket.keys(), ["0", "1", "2"]);
}

#[test]
fn a_local_destination_gets_its_folders_and_is_not_written_through_a_link() {
    let (_sim, machine) = prepared(&["a/b/{3}=1KB", "large=20MB"]);
    machine.run("sh", "mkdir -p void/inner && ln -s a link && mkdir ../to");
    let to = machine.home.path().join("to");
    let words = format!("stage DIR file://{}", to.display());
    copies(&machine, &words, 6);
    succeeds(machine.command("diff").args(["-r", "--no-dereference", "my data", "to"]));
    copies(&machine, &words, 0);

    machine.run("sh", "rm link && mkdir link && echo x > link/file");
    fails(&mut machine.feedfs(&words), "not a folder");
    assert!(!to.join("a/file").exists());
    machine.run("sh", "rm -r void && echo x > void");
    fails(&mut machine.feedfs(&words), "\"void\": the destination has a folder");
    fails(&mut machine.feedfs(&format!("stage . file://{}", to.display())), "overlap");
}

#[test]
fn no_file_is_hidden_by_a_folder_of_its_name() {
    let (sim, machine) = prepared(&["was-folder=1", "was-file/inner=1", "other=1"]);
    sim.bucket.put("was-folder/old", Object::new("old"));
    sim.bucket.put("was-file", Object::new("old"));
    fails(&mut machine.feedfs(UP), "\"was-folder\": the destination has a folder");
    fails(&mut machine.feedfs(UP), "at \"was-file\", not a folder");
    assert_eq!(sim.bucket.keys(), ["other", "was-file", "was-folder/old"]);
}

#[test]
fn mistaken_ends_are_refused() {
    let (sim, machine) = prepared(&["file=1"]);
    fs::create_dir(machine.home.path().join("void")).unwrap();
    let cases = [
        ("DIR hf://org/model", "the Hub is read-only"),
        ("DIR other", "must be a bucket"),
        ("s3://sim/a s3://sim/b", "must be a local folder"),
        ("DIR s4://sim", "s3://bucket/prefix"),
        ("DIR s3://absent", "does not exist"),
        ("absent s3://sim", "cannot read absent"),
        ("DIR/file s3://sim", "not a folder"),
        ("void s3://sim", "nothing to copy"),
    ];
    // Should the refusal ever go, the Hub's requests stay on this machine.
    let command = |words| machine.feedfs(&format!("stage {words} --endpoint-url {}", machine.endpoint));
    cases.into_iter().for_each(|(words, cause)| fails(&mut command(words), cause));
    assert!(sim.bucket.keys().is_empty());
}
