//! Which of the kernel's paths a mount chooses, and that each keeps the promises.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use feedfs_sim::{Object, Sim};

use crate::harness::{Machine, bytes, check, eventually, is_root, names, simulated};

fn read_everything(sim: &Sim, machine: &Machine) {
    sim.bucket.generated_keys().for_each(|key| check(sim, machine, &key));
}

fn forget_pages(file: &File) {
    rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
}

#[test]
fn small_files_on_a_read_only_mount_need_no_daemon() {
    let (sim, machine) = simulated(&["{4}/{50}=10KB"]);
    let daemon = machine.daemon("s3://sim DIR --read-only --ttl 6");
    eventually("opens are no longer answered", || {
        read_everything(&sim, &machine);
        machine.log().contains("no-open")
    });
    eventually("the kernel reads alone", || {
        read_everything(&sim, &machine);
        daemon.is_bypassed_by(|| read_everything(&sim, &machine))
    });
    sim.bucket.put("1/01", Object::new("changed"));
    eventually("the TTL still holds", || fs::read(machine.path("1/01")).unwrap() == b"changed");
}

#[test]
fn one_large_file_keeps_opens_and_passes_through() {
    let (sim, machine) = simulated(&["small/{200}=10KB", "weights/model=20MB"]);
    let daemon = machine.daemon("s3://sim DIR --read-only --ttl -1");
    (0..2).for_each(|_| read_everything(&sim, &machine));
    let mut small = File::open(machine.path("small/000")).unwrap();
    assert!(daemon.is_bypassed_by(|| small.read_exact(&mut [0; 10_000]).unwrap()), "the pages were kept");
    assert!(!machine.log().contains("no-open"));
    if is_root() {
        eventually("it passes through", || {
            let large = File::open(machine.path("weights/model")).unwrap();
            let mut read = vec![0; 20_000_000];
            forget_pages(&large);
            daemon.is_bypassed_by(|| large.read_exact_at(&mut read, 0).unwrap()) && read == bytes(&sim, "weights/model")
        });
    }
}

#[test]
fn overlapping_opens_never_clash_over_their_mode() {
    let (sim, machine) = simulated(&["{6}=5MB"]);
    let _daemon = machine.daemon("s3://sim DIR");
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..6).for_each(|_| read_everything(&sim, &machine)));
        }
    });
}

#[test]
fn a_replaced_file_is_stale_to_its_reader_and_new_to_the_next() {
    let (sim, machine) = simulated(&["f=50MB"]);
    let _daemon = machine.daemon("s3://sim DIR --ttl -1");
    let file = File::open(machine.path("f")).unwrap();
    file.read_exact_at(&mut [0; 10], 0).unwrap();
    sim.bucket.put("f", Object::new("new"));
    assert_eq!(file.read_exact_at(&mut [0; 10], 40_000_000).unwrap_err().kind(), ErrorKind::StaleNetworkFileHandle);
    assert_eq!(file.metadata().unwrap().len(), 50_000_000);
    check(&sim, &machine, "f");
}

#[test]
fn ttl_0_sees_every_change_at_once() {
    let (sim, machine) = simulated(&[]);
    let _daemon = machine.daemon("s3://sim DIR --read-only --ttl 0");
    assert!(!machine.path("d/f").exists());
    for text in ["one", "two", "three"] {
        sim.bucket.put("d/f", Object::new(text));
        check(&sim, &machine, "d/f");
    }
    sim.bucket.delete("d/f");
    assert!(!machine.path("d/f").exists());
}

#[test]
fn an_absence_is_remembered_briefly() {
    let (sim, machine) = simulated(&[]);
    let _daemon = machine.daemon("s3://sim DIR --ttl -1");
    assert!(names(&machine.path("")).is_empty() && !machine.path("late").exists());
    sim.take_counters();
    assert!(!machine.path("late").exists() && sim.take_counters().heads == 0);
    sim.bucket.put("late", Object::new("here"));
    std::thread::sleep(Duration::from_millis(5200));
    check(&sim, &machine, "late");
}

#[test]
fn a_long_listing_makes_no_request_per_file() {
    let (sim, machine) = simulated(&["{20000}.jpg=1..1MB"]);
    let _daemon = machine.daemon("s3://sim DIR");
    let listed = names(&machine.path(""));
    assert!(listed.iter().cloned().eq(sim.bucket.generated_keys()));
    for name in &listed {
        assert_eq!(machine.path(name).metadata().unwrap().len(), sim.bucket.get(name).unwrap().size);
    }
    assert_eq!(sim.take_counters().heads, 0);
}
