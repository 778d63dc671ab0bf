//! The Python module, with a real `DataLoader`.

use std::path::Path;

use crate::harness::{FEEDFS, simulated, succeeds, tool};

#[test]
fn a_distributed_loader_with_the_wrapper_fetches_only_its_share() {
    let (sim, machine) = simulated(&["train/{4}/{200}.bin=10KB"]);
    let here = env!("CARGO_MANIFEST_DIR");
    let path = format!("{}:{}", Path::new(FEEDFS).parent().unwrap().display(), std::env::var("PATH").unwrap());
    let mut python = machine.command(&tool("python/bin/python"));
    python
        .arg(format!("{here}/tests/mount/loader.py"))
        .env("PATH", path)
        .env("PYTHONPATH", format!("{here}/../../python"));
    succeeds(python.env("PYTHONDONTWRITEBYTECODE", "1"));
    // On a busy machine a few slow requests get a second try. Guessing would fetch all 8 MB.
    let fetched = sim.take_counters().bytes;
    assert!((2_000_000..2_400_000).contains(&fetched), "{fetched}");
    assert!(!machine.is_mounted());
}
