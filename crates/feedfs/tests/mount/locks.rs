//! `flock`, on one mount and between two.

use std::fs::{self, File, TryLockError};

use feedfs_sim::{Faults, Link, Object};
use rustix::process::Signal;

use crate::harness::{Machine, bytes, deny_writes, end_job, eventually, names, simulated, status, succeeds};

fn open(machine: &Machine, key: &str) -> File {
    File::options().read(true).write(true).create(true).truncate(false).open(machine.path(key)).unwrap()
}

fn is_refused(outcome: Result<(), TryLockError>) -> bool {
    matches!(outcome, Err(TryLockError::WouldBlock))
}

#[test]
fn an_exclusive_lock_excludes_other_machines_and_leaves_nothing_behind() {
    let (sim, one) = simulated(&[]);
    let other = Machine::new(sim.endpoint());
    let _daemons = [one.daemon("s3://sim DIR"), other.daemon("s3://sim DIR")];
    let (first, second, third) = (open(&one, "a.lock"), open(&other, "a.lock"), open(&one, "a.lock"));
    first.try_lock().unwrap();
    assert!(is_refused(second.try_lock()) && is_refused(third.try_lock_shared()));
    assert_eq!(names(&other.path("")), ["a.lock"]);
    first.unlock().unwrap();
    second.try_lock().unwrap();
    assert!(is_refused(first.try_lock()));
    drop(second);
    first.lock().unwrap();
    drop((first, third));
    eventually("only the file is left", || sim.bucket.keys() == ["a.lock"]);
    assert!(status(&one)["lock_problem"].is_null() && one.kept().is_empty() && other.kept().is_empty());

    let readers = [open(&one, "a.lock"), open(&one, "a.lock")];
    sim.take_counters();
    readers.iter().for_each(|reader| reader.try_lock_shared().unwrap());
    assert!(is_refused(readers[0].try_lock()));
    assert_eq!(sim.take_counters(), Default::default());
}

#[test]
fn each_holder_sees_what_the_last_one_wrote_though_it_opened_the_file_earlier() {
    let (sim, one) = simulated(&[]);
    let other = Machine::new(sim.endpoint());
    let _daemons = [one.daemon("s3://sim DIR"), other.daemon("s3://sim DIR")];
    let script = r#"
import fcntl, os
for turn in range(10):
    with open("count", "a+") as count:
        fcntl.flock(count, fcntl.LOCK_EX)
        count.seek(0)
        number = int(count.read() or 0) + 1
        count.truncate(0)
        count.write(str(number))
    with open("lines", "a") as lines:
        fcntl.flock(lines, fcntl.LOCK_EX)
        lines.write(f"{number}\n")
        lines.flush()
        fcntl.flock(lines, fcntl.LOCK_UN)
    with open("pid", "w") as pid:
        fcntl.flock(pid, fcntl.LOCK_EX)
        pid.write(f"{os.getpid():9}")
    with open("count") as count:
        fcntl.flock(count, fcntl.LOCK_EX)
        assert int(count.read()) >= number
"#;
    std::thread::scope(|scope| {
        for machine in [&one, &one, &other, &other] {
            scope.spawn(|| machine.run("python3", script));
        }
    });
    assert_eq!(bytes(&sim, "count"), b"40");
    let lines = String::from_utf8(bytes(&sim, "lines")).unwrap();
    let mut numbers: Vec<u32> = lines.lines().map(|line| line.parse().unwrap()).collect();
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(1..=40));
}

#[test]
fn a_file_that_another_machine_replaces_all_the_time_can_be_opened_for_writing() {
    let (sim, machine) = simulated(&["count=10"]);
    sim.set_link(Link { latency_ms: 10.0, ..Link::default() });
    let _daemon = machine.daemon("s3://sim DIR");
    std::thread::scope(|scope| {
        let opener = scope.spawn(|| machine.run("python3", "for _ in range(20): open('count', 'a').close()"));
        for count in (0u64..).take_while(|_| !opener.is_finished()) {
            sim.bucket.put("count", Object::new(count.to_string()));
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    });
}

#[test]
fn a_lock_ends_with_its_program_or_its_daemon_and_a_signal_ends_a_wait() {
    let (sim, one) = simulated(&["d/f=10"]);
    let other = Machine::new(sim.endpoint());
    let (daemon, _other) = (one.daemon("s3://sim DIR"), other.daemon("s3://sim DIR"));
    let hold = "exec 3< d/f; flock 3; echo held; read";
    let holder = one.paused("bash", hold);
    assert_eq!(other.run("bash", "flock -w 0.5 d/f true; echo $?"), "1\n");
    end_job(holder, Signal::KILL);
    other.run("bash", "flock -w 10 d/f true");

    let holder = one.paused("bash", hold);
    daemon.signal(Signal::KILL);
    assert_eq!(other.run("bash", "flock -n d/f true; echo $?"), "1\n");
    other.run("bash", "flock -w 60 d/f true");
    end_job(holder, Signal::KILL);
    eventually("the dead daemon's lock is gone", || sim.bucket.keys().iter().all(|key| key == "d/f"));
}

#[test]
fn removing_a_folder_clears_a_dead_daemons_lock_away() {
    let (sim, one) = simulated(&[]);
    let other = Machine::new(sim.endpoint());
    let (daemon, _other) = (one.daemon("s3://sim DIR"), other.daemon("s3://sim DIR"));
    let holder = one.paused("bash", "mkdir d; touch d/f; exec 3< d/f; flock 3; echo held; read");
    daemon.signal(Signal::KILL);
    end_job(holder, Signal::KILL);
    fs::remove_dir_all(other.path("d")).unwrap();
    assert_eq!(sim.bucket.keys(), [""; 0]);
}

#[test]
fn a_store_that_cannot_give_locks_is_named() {
    let (sim, machine) = simulated(&["f=10"]);
    let _daemon = machine.daemon("s3://sim DIR");
    deny_writes(&sim, true);
    machine.run("bash", "flock f true");
    assert!(succeeds(&mut machine.feedfs("status DIR")).contains("the store refuses the hidden object"));
    sim.set_link(Link { faults: Faults { ignore_conditions: true, ..Faults::default() }, ..Link::default() });
    machine.run("bash", "flock f true");
    assert!(status(&machine)["lock_problem"].as_str().unwrap().contains("ignores If-None-Match"));
    assert!(machine.log().contains("flock may not exclude other machines"));
}

#[test]
fn the_release_of_one_lock_does_not_end_the_next() {
    let (sim, machine) = simulated(&["{2}=10"]);
    sim.set_link(feedfs_sim::Link { latency_ms: 3.0, ..Default::default() });
    let _daemon = machine.daemon("s3://sim DIR --ttl -1");
    let script = r#"
import fcntl, os
for turn in range(20):
    first = os.open("0", os.O_RDONLY)
    fcntl.flock(first, fcntl.LOCK_EX)
    os.close(first)
    with open("1") as second:
        fcntl.flock(second, fcntl.LOCK_EX)
        with open("1") as rival:
            try:
                fcntl.flock(rival, fcntl.LOCK_EX | fcntl.LOCK_NB)
                raise SystemExit(f"two hold one lock in turn {turn}")
            except BlockingIOError:
                pass
"#;
    machine.run("python3", script);
    crate::harness::eventually("no lock is left", || sim.bucket.keys().len() == 2);
}
