use std::fs;

use serde_json::Value;

use crate::harness::{Machine, fails, files_below, names, simulated, succeeds};

const SMALL: &str = "model: tiny\nworkflow: {checkpoint: True}\ncheckpoint: {model_size: 5000, steps_between_checkpoints: 4}\n\
                     dataset: {num_files_train: 64, record_length: 20000, record_length_stdev: 5000, num_subfolders_train: 4}\n\
                     reader: {batch_size: 4, read_threads: 2}\ntrain: {epochs: 2, computation_time: 0.002}\n";

fn json(command: &mut std::process::Command) -> Value {
    let output = command.arg("--json").output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)))
}

fn with_workload(machine: Machine) -> Machine {
    fs::write(machine.home.path().join("tiny.yaml"), format!("\u{feff}{}", SMALL.replace('\n', "\r\n"))).unwrap();
    machine
}

#[test]
fn a_folder_and_a_bucket_run_side_by_side() {
    let (sim, machine) = simulated(&[]);
    let machine = with_workload(machine);
    let mut bench =
        machine.feedfs("bench tiny.yaml DIR s3://sim/here --accelerators 1,2 --page-cache evict --report page.html");
    let results = json(bench.args(["--label", "<script>alert(1)</script>"]));
    let runs = results["runs"].as_array().unwrap();
    assert_eq!(runs.iter().map(|run| run["epochs"][0]["steps"].as_u64().unwrap()).collect::<Vec<_>>(), [16, 8, 16, 8]);
    let stored: u64 = sim.bucket.keys().iter().map(|key| sim.bucket.get(key).unwrap().size).sum();
    for epoch in runs.iter().flat_map(|run| run["epochs"].as_array().unwrap()) {
        assert_eq!((epoch["bytes"].as_u64(), epoch["samples"].as_u64()), (Some(stored), Some(64)));
        assert_eq!(epoch["checkpoint_seconds"].as_array().unwrap().len() as u64, epoch["steps"].as_u64().unwrap() / 4);
    }
    let fetched = |epoch: usize| runs[3]["epochs"][epoch]["bucket"]["bytes_in"].as_u64();
    assert_eq!((fetched(0), fetched(1)), (Some(stored), Some(0)));
    assert!(
        runs[0]["metric"]["train_au_mean_percentage"].as_f64().is_some_and(|percent| percent > 0.0 && percent <= 100.0)
    );
    let page = fs::read_to_string(machine.home.path().join("page.html")).unwrap();
    assert!(page.matches("<svg").count() >= 6 && page.contains("&lt;script&gt;") && !page.contains("<script"));
    assert_eq!(files_below(&machine.path("")).len(), 64);
}

#[test]
fn a_slow_bucket_starves_the_accelerator() {
    let (sim, machine) = simulated(&["{40}=1KB"]);
    sim.set_link(feedfs_sim::Link { latency_ms: 50.0, ..Default::default() });
    let words = "bench cosmoflow s3://sim --existing --epochs 1 --workers 1 --page-cache keep -o prefetch=off --search";
    let runs = json(&mut machine.feedfs(words))["runs"].clone();
    assert!(runs[1].is_null() && runs[0]["metric"]["train_au_meet_expectation"] == "fail", "{runs}");
    assert!(runs[0]["epochs"][0]["latency_ms"]["p50"].as_f64().unwrap() >= 50.0);
}

#[test]
fn an_epoch_that_is_all_read_ahead_cannot_pass() {
    let (sim, machine) = simulated(&["{8}=1KB"]);
    sim.set_link(feedfs_sim::Link { latency_ms: 500.0, ..Default::default() });
    let words = "bench cosmoflow s3://sim --existing --epochs 1 --page-cache keep -o prefetch=off";
    fails(&mut machine.feedfs(&format!("{words} --accelerators 2")), "has 4 steps, and it needs 8");
    let runs = json(&mut machine.feedfs(&format!("{words} --search --step-time 0.000001")))["runs"].clone();
    assert!(runs[0]["num_accelerators"] == 1 && runs[1].is_null(), "{runs}");
}

#[test]
fn generating_resumes_and_spares_other_files() {
    let machine = with_workload(simulated(&[]).1);
    succeeds(&mut machine.feedfs("bench tiny.yaml DIR"));
    let folder = machine.path(&names(&machine.path(""))[0]);
    let (cut, whole) = (folder.join("train/0000/00000001.bin"), folder.join("train/0000/00000002.bin"));
    let before = fs::read(&whole).unwrap();
    assert!(
        succeeds(machine.command("sh").args(["-c", "gzip -c \"$0\" | wc -c"]).arg(&whole))
            .trim()
            .parse::<usize>()
            .unwrap()
            > before.len()
    );
    fs::write(&cut, "cut").unwrap();
    fails(&mut machine.feedfs("bench tiny.yaml DIR --accelerators 2"), "cannot read");
    fs::remove_dir(folder.join(".complete")).unwrap();
    succeeds(&mut machine.feedfs("bench tiny.yaml DIR"));
    assert!(fs::read(&whole).unwrap() == before);

    fs::remove_dir(folder.join(".complete")).and_then(|()| fs::remove_dir_all(folder.join(".generated"))).unwrap();
    fails(&mut machine.feedfs("bench tiny.yaml DIR"), "did not make");
    fails(&mut machine.feedfs("bench tiny.yaml DIR --existing --accelerators 64"), "has 0 steps");
    fails(&mut machine.feedfs("bench unet3d DIR --scale 10000"), "shrink it with --scale");
    fails(&mut machine.feedfs("bench unet DIR"), "one of unet3d");
}

#[test]
fn every_preset_runs_when_scaled() {
    let machine = simulated(&[]).1;
    for (name, scale) in [
        ("resnet50", 2e-5),
        ("cosmoflow", 1e-5),
        ("bert", 1e-5),
        ("detection", 1e-5),
        ("imagenet", 1e-5),
        ("checkpoint", 1e-5),
    ] {
        let said = succeeds(&mut machine.feedfs(&format!(
            "bench {name} DIR --scale {scale} --epochs 1 --workers 1 --batch-size 2 --step-time 0.001"
        )));
        assert!(said.contains("Scaled to") && said.contains("MB/s"), "{said}");
    }
}

#[test]
fn ranks_share_the_work_and_merge() {
    let machine = with_workload(simulated(&[]).1);
    let launchers = [("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), ("JOB_COMPLETION_INDEX", "WORLD_SIZE")];
    let run = |rank: usize| {
        let mut bench = machine.feedfs("bench tiny.yaml DIR");
        let results = json(bench.env(launchers[rank].0, rank.to_string()).env(launchers[rank].1, "2"));
        fs::write(machine.home.path().join(format!("{rank}.json")), results.to_string()).unwrap();
    };
    std::thread::scope(|scope| (0..2).for_each(|rank| drop(scope.spawn(move || run(rank)))));
    let merged = json(&mut machine.feedfs("bench --merge 1.json 0.json"))["runs"][0].clone();
    let bytes: u64 =
        files_below(&machine.path("")).iter().map(|path| machine.path(path).metadata().unwrap().len()).sum();
    assert!(merged["num_accelerators"] == 2 && merged["epochs"][1]["bytes"] == bytes, "{merged}");
    fails(&mut machine.feedfs("bench --merge 1.json"), "each of 2 ranks");
}

#[test]
fn advice_comes_with_a_command_that_works() {
    let (sim, machine) = simulated(&["it's here/{50}=10KB"]);
    sim.set_link(feedfs_sim::Link { latency_ms: 20.0, total_mbps: 5.0, ..Default::default() });
    let mut advise =
        machine.feedfs("advise --samples-per-second 1 --epochs 4 --egress --cache-size 250KB --region eu-west-1");
    let advice = json(advise.arg("s3://sim/it's here"));
    let way = &advice["ways"][0];
    assert!(
        advice["recommended"] == "mount" && advice["ways"][1]["name"] == "uncached" && way["downloads"] == 2.5,
        "{advice}"
    );
    assert!((way["egress_usd"].as_f64().unwrap() - 2.5 * 0.0005 * 0.09).abs() < 1e-9);
    let command =
        advice["command"].as_str().unwrap().replacen("feedfs", crate::harness::FEEDFS, 1).replace("DIR", "'my data'");
    succeeds(machine.command("sh").args(["-c", &command]));
    assert_eq!(names(&machine.path("")).len(), 50);
}
