//! Many new files in a row.

use feedfs_sim::Object;

use crate::harness::{holds, is_root, simulated, succeeds};

#[test]
fn unpacking_and_copying_ask_for_few_names() {
    let (sim, machine) = simulated(&[]);
    let _daemon = machine.daemon("s3://sim DIR");
    let make = "for d in $(seq 10); do mkdir -p tree/$d; for f in $(seq 20); do echo $f > tree/$d/$f.bin; done; done";
    succeeds(machine.command("sh").args(["-c", &format!("{make}; tar cf tree.tar tree")]));
    for (script, key) in [("tar xf ../tree.tar", "tree/3/7.bin"), ("cp -r ../tree copy", "copy/9/7.bin")] {
        sim.take_counters();
        machine.run("sh", script);
        let counters = sim.take_counters();
        assert!(holds(&sim, key, "7\n"));
        // Asking takes two for each of the 200 files.
        assert!(counters.heads + counters.lists < 200, "{script}: {counters:?}");
    }
}

#[test]
fn a_burst_still_sees_what_it_reads_or_joins_and_overwrites_nothing_unseen() {
    if !is_root() {
        return;
    }
    let (sim, machine) = simulated(&[]);
    let _daemon = machine.daemon("s3://sim DIR");
    let script = r#"
import itertools, os, select, sys
print(flush=True)
for count in itertools.count():
    open(f"{count}.bin", "wb").close()
    if select.select([sys.stdin], [], [], 0)[0]:
        break
assert open("read").read() == "theirs" and os.path.exists("checked")
with open("log", "a") as log:
    log.write(" and ours")
open("folder/ours", "w").close()
try:
    with open("taken", "x") as taken:
        taken.write("ours")
except OSError:
    sys.exit(0)
sys.exit("it has made a file that was there")
"#;
    let mut job = machine.paused("python3", script);
    crate::harness::eventually("it is in a burst", || sim.bucket.get("50.bin").is_some());
    for key in ["read", "checked", "log", "folder/theirs", "taken"] {
        sim.bucket.put(key, Object::new("theirs"));
    }
    assert!(job.wait().unwrap().success());
    assert!(holds(&sim, "log", "theirs and ours") && holds(&sim, "taken", "theirs") && holds(&sim, "folder/ours", ""));
}
