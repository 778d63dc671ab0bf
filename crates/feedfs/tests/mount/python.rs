//! The Python module.

use std::path::Path;

use crate::harness::{FEEDFS, Machine, is_root, simulated, succeeds, tool};

pub fn run(machine: &Machine, script: &str) {
    let here = env!("CARGO_MANIFEST_DIR");
    let path = format!("{}:{}", Path::new(FEEDFS).parent().unwrap().display(), std::env::var("PATH").unwrap());
    let mut python = machine.command(&tool("python/bin/python"));
    python
        .arg(format!("{here}/tests/mount/{script}"))
        .env("PATH", path)
        .env("PYTHONPATH", format!("{here}/../../python"));
    succeeds(python.env("PYTHONDONTWRITEBYTECODE", "1"));
}

#[test]
fn a_distributed_loader_with_the_wrapper_fetches_only_its_share() {
    let (sim, machine) = simulated(&["train/{4}/{200}.bin=10KB"]);
    run(&machine, "loader.py");
    // On a busy machine a few slow requests get a second try. Guessing would fetch all 8 MB.
    let fetched = sim.take_counters().bytes;
    assert!((2_000_000..2_400_000).contains(&fetched), "{fetched}");
    assert!(!machine.is_mounted());
}

#[test]
fn ranks_share_one_mount_and_reach_it_from_a_container() {
    if !is_root() {
        return;
    }
    let (_sim, machine) = simulated(&["train/{4}/{20}.bin=1KB"]);
    run(&machine, "ranks.py");
    succeeds(&mut machine.feedfs("unmount DIR"));
}
