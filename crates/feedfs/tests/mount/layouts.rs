//! What real libraries make feedfs fetch of models, tables, archives and token files.

use std::fs;

use feedfs_sim::{Object, Sim};

use crate::harness::{Daemon, Machine, eventually, fails, names, simulated, status, succeeds, tool};

const MB: u64 = 1_000_000;

struct Case {
    name: &'static str,
    _daemon: Daemon,
    sim: Sim,
    machine: Machine,
}

impl Case {
    fn new(name: &'static str, datasets: &[&str], flags: &str) -> Self {
        let (sim, machine) = simulated(datasets);
        let case = Self { name, _daemon: machine.daemon(&format!("s3://sim DIR {flags}")), sim, machine };
        if datasets.is_empty() {
            case.fetches("make");
            let made = case.machine.home.path().join("made");
            for name in names(&made) {
                case.sim.bucket.put(&name, Object::new(fs::read(made.join(&name)).unwrap()));
            }
        }
        case
    }

    fn size(&self, key: &str) -> u64 {
        self.sim.bucket.get(key).unwrap().size
    }

    /// The bytes since the last call, once fetching has ended.
    fn fetched(&self) -> u64 {
        eventually("fetching ends", || status(&self.machine)["is_fetching"] == false);
        self.sim.take_counters().bytes
    }

    fn fetches(&self, step: &str) -> u64 {
        let here = env!("CARGO_MANIFEST_DIR");
        let mut python = self.machine.command(&tool("python/bin/python"));
        python.args(["-B", &format!("{here}/tests/mount/layouts.py"), self.name, step]);
        succeeds(python.env("PYTHONPATH", format!("{here}/../../python")));
        self.fetched()
    }
}

#[track_caller]
fn is_about(fetched: u64, expected: u64) {
    assert!((expected * 9 / 10..expected * 3 / 2).contains(&fetched), "{fetched} bytes, and not {expected}");
}

#[test]
fn a_column_fetches_itself_and_then_that_of_the_next_tables() {
    let case = Case::new("tables", &[], "");
    let column = case.size("0.parquet") / 10;
    is_about(case.fetches("read0"), column);
    is_about(case.fetches("read1"), 3 * column);
}

#[test]
fn an_array_fetches_its_own_member() {
    let case = Case::new("arrays", &[], "");
    // NumPy looks at the first bytes of the file too, which fetches 1 MiB.
    is_about(case.fetches("read"), case.size("all.npz") / 10 + MB);
}

#[test]
fn headers_fetch_little_and_a_tensor_fetches_and_pages_in_the_model() {
    let case = Case::new("model", &[], "");
    let shard = case.size("other.safetensors");
    assert!(case.fetches("headers") < 4 * MB);
    let fetched = case.fetches("tensor");
    assert!((2 * shard - 3 * MB..5 * shard / 2).contains(&fetched), "{fetched}");
    is_about(case.fetches("pickle"), case.size("m.pt"));
    succeeds(&mut case.machine.feedfs("unmount DIR"));
}

#[test]
fn a_sparse_mapping_stays_sparse_and_keeps_its_pages() {
    let case = Case::new("sparse", &["tokens.bin=1GB"], "--cache-size 500MB");
    is_about(case.fetches("read"), 20 * (128 << 10));
}

#[test]
fn announced_windows_are_there_before_they_are_read() {
    let case = Case::new("windows", &["tokens.bin=1GB"], "--cache-size 100MB");
    is_about(case.fetches("announce"), 100 * (132 << 10));
    assert_eq!(case.fetches("read"), 0);
    assert!(status(&case.machine)["oversized_reads"].as_u64().unwrap() >= 100);
}

#[test]
fn an_order_names_ranges_as_people_write_them() {
    let case = Case::new("", &["my tokens.bin=1GB", "take 1 2=1MB"], "--cache-size 100MB");
    let order = |lines: &str| {
        fs::write(case.machine.home.path().join("order"), lines).unwrap();
        case.machine.feedfs("warm DIR --order order")
    };
    let lines = "my tokens.bin 10000000 1000000\r\nmy tokens.bin\t20000000\t1000000\n\"my tokens.bin\", 30000000,\"1000000\" \n,,\n";
    assert!(succeeds(&mut order(&format!("{lines}take 1 2\n"))).contains("4 ranges"));
    is_about(case.fetched(), 4 * MB);
    fails(&mut order("my tokens.bin 1e6 10"), "line 1 of order: \"1e6\" is not a whole number");
    fails(&mut order("my tokens.bin 2000000000 10"), "none at 2000000000");
    fails(&mut order(&"my tokens.bin 0 1000000000\n".repeat(3000)), "an order may have 2000000 ranges");
}
