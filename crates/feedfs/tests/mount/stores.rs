//! What other tools have left in a bucket, and what stores answer when they are not Amazon's own on a good day.

use std::fs;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use feedfs_core::Limits;
use feedfs_core::transfer::Transfers;
use feedfs_sim::{Faults, Link, Object, Profile, Sim};
use feedfs_store::{Meta, Options, Original, Target, Version};

use crate::harness::{Machine, check, fails, holds, names, simulated, status, succeeds};
use crate::mock::Mock;
use crate::servers::Server;

const MIB: u64 = 1 << 20;

fn append(machine: &Machine, key: &str, bytes: &[u8]) {
    let mut file = fs::File::options().append(true).open(machine.path(key)).unwrap();
    file.write_all(bytes).unwrap();
    file.sync_all().unwrap();
}

fn sorted_names(machine: &Machine, folder: &str) -> Vec<String> {
    let mut names = names(&machine.path(folder));
    names.sort();
    names
}

fn described(size: u64, class: &'static str) -> Object {
    let mut object = Object::new(Object::generated(size, size).bytes(0..size));
    object.content_type = Some("text/x-theirs".into());
    object.storage_class = class;
    object.encryption = Some(("aws:kms".into(), Some("theirs".into())));
    object.metadata = [("licence".into(), "cc0".into()), ("mtime".into(), "1".into())].into();
    object
}

#[test]
fn edits_and_renames_keep_the_key_the_class_the_type_and_the_metadata() {
    let cases = [
        (Profile::Aws, "s3", "STANDARD_IA"),
        (Profile::Minimal, "s3", "STANDARD_IA"),
        (Profile::Aws, "gs", "NEARLINE"),
    ];
    for (profile, scheme, class) in cases {
        let (sim, machine) = simulated(&[]);
        sim.set_profile(profile);
        let flags = if scheme == "gs" { "--no-sign-request" } else { "" };
        let _daemon = machine.daemon(&format!("{scheme}://sim DIR --endpoint-url {} {flags}", machine.endpoint));
        let kept = |key: &str| {
            let found = sim.bucket.get(key).unwrap();
            let described = (found.content_type.as_deref(), found.storage_class, found.metadata.get("licence"));
            assert_eq!(described, (Some("text/x-theirs"), class, Some(&"cc0".into())), "{key} on {profile:?}");
            assert_eq!(found.encryption.unwrap().1.unwrap(), "theirs");
            found.metadata.contains_key("mtime")
        };
        for size in [10, 33 * MIB] {
            let [old, new] = ["old", "new"].map(|name| format!("{name}-{size}.bin"));
            sim.bucket.put(&old, described(size, class));
            fs::rename(machine.path(&old), machine.path(&new)).unwrap();
            assert!(kept(&new) && holds(&sim, &new, described(size, class).bytes(0..size)));
            append(&machine, &new, b"more");
            assert!(!kept(&new));
            fs::File::options().write(true).open(machine.path(&new)).unwrap().write_all_at(b"x", 3).unwrap();
            kept(&new);
            fs::write(machine.path(&new), vec![0; size as usize]).unwrap();
            kept(&new);
        }
        fs::write(machine.path("report.tmp"), "<p>").unwrap();
        fs::rename(machine.path("report.tmp"), machine.path("report.html")).unwrap();
        assert_eq!(sim.bucket.get("report.html").unwrap().content_type.unwrap(), "text/html");
    }
}

#[test]
fn other_tools_markers_are_folders_and_go_with_them() {
    let (sim, machine) = simulated(&["old/full/{2}=10", "gone/full/{2}=10"]);
    let mut s3fs = Object::new("");
    s3fs.content_type = Some("application/x-directory; charset=UTF-8".into());
    for top in ["old", "gone"] {
        for name in ["", "/full", "/hadoop"] {
            sim.bucket.put(&format!("{top}{name}_$folder$"), Object::new(""));
        }
        for name in ["", "/full", "/s3fs"] {
            sim.bucket.put(&format!("{top}{name}"), s3fs.clone());
        }
    }
    let _daemon = machine.daemon("s3://sim DIR -o compat_dir");
    assert!(machine.path("old/hadoop").is_dir() && machine.path("old/s3fs").is_dir());
    assert_eq!(sorted_names(&machine, "gone"), ["full", "hadoop", "s3fs"]);
    machine.run("sh", "rm -r gone && mv old new");
    assert!(sim.bucket.keys().iter().all(|key| key.starts_with("new")), "{:?}", sim.bucket.keys());
    assert_eq!(machine.run("sh", "find . -type d | sort | xargs"), ". ./new ./new/full ./new/hadoop ./new/s3fs\n");
    succeeds(&mut machine.feedfs("stage s3://sim staged"));
    assert_eq!(crate::harness::files_below(&machine.home.path().join("staged/new")), ["full/0", "full/1"]);
}

/// HEADs for each file, while twenty are written after ten others.
fn looks_per_file(sim: &Sim, machine: &Machine) -> u64 {
    let write = |number| {
        let mut file = fs::File::create(machine.path(&format!("{number}.bin"))).unwrap();
        file.write_all(b"\0").unwrap();
        sim.take_counters();
        file.sync_all().unwrap();
        sim.take_counters().heads
    };
    (0..30).map(write).skip(10).sum::<u64>() / 20
}

#[test]
fn the_look_before_a_write_ends_only_where_conditions_are_enforced() {
    for (ignore_conditions, looks) in [(false, 0), (true, 1)] {
        let (sim, machine) = simulated(&[]);
        sim.set_link(Link { faults: Faults { ignore_conditions, ..Faults::default() }, ..Link::default() });
        let _daemon = machine.daemon("s3://sim DIR");
        assert_eq!(looks_per_file(&sim, &machine), looks);
        assert_eq!(sim.bucket.keys().len(), 30);
        let mut late = fs::File::create(machine.path("contested.bin")).unwrap();
        late.write_all(b"\0ours").unwrap();
        sim.bucket.put("contested.bin", Object::new("theirs"));
        assert!(late.sync_all().is_err() && holds(&sim, "contested.bin", "theirs"));
    }
}

#[test]
fn a_race_at_the_store_is_repeated() {
    let (sim, machine) = simulated(&[]);
    sim.set_link(Link { faults: Faults { race: 0.3, ..Faults::default() }, ..Link::default() });
    let _daemon = machine.daemon("s3://sim DIR");
    for (number, size) in [10, 9 * MIB].repeat(4).into_iter().enumerate() {
        let bytes = Object::generated(number as u64, size).bytes(0..size);
        let mut file = fs::File::create(machine.path("next")).unwrap();
        file.write_all(&bytes).and_then(|()| file.sync_all()).unwrap();
        drop(file);
        fs::rename(machine.path("next"), machine.path("latest")).unwrap();
        assert!(holds(&sim, "latest", bytes) && sim.bucket.get("next").is_none());
    }
    assert!(sim.take_counters().faults > 4);
}

#[test]
fn bytes_that_differ_from_the_stores_crc_never_reach_a_reader() {
    for source in ["s3://sim", "gs://sim --no-sign-request"] {
        let (sim, machine) = simulated(&[]);
        let _daemon = machine.daemon(&format!("{source} DIR --endpoint-url {} --prefetch off", machine.endpoint));
        let flipping = |flip| sim.set_link(Link { faults: Faults { flip, ..Faults::default() }, ..Link::default() });
        sim.bucket.put("file", Object::new(vec![7; 100_000]));
        flipping(1.0);
        assert!(fs::read(machine.path("file")).is_err() && machine.log().contains("checksum"));
        flipping(0.0);
        check(&sim, &machine, "file");
    }
}

#[test]
fn r2_gives_a_zipped_object_as_it_is_stored() {
    let (sim, machine) = simulated(&[]);
    sim.set_profile(Profile::R2);
    let _daemon = machine.daemon("s3://sim DIR");
    for size in [100, 9 * MIB] {
        let mut zipped = Object::generated(1, size);
        zipped.content_encoding = Some("gzip");
        sim.bucket.put(&size.to_string(), zipped);
        check(&sim, &machine, &size.to_string());
    }
}

#[test]
fn azures_folders_leases_snapshots_and_foreign_blocks() {
    let server = Server::azurite();
    let machine = &server.machine;
    let prepare = "
for name, flag in [('empty', 'Hdi_isfolder'), ('gone', 'hdi_isfolder'), ('gone/in', 'hdi_isfolder'), ('old', 'hdi_isfolder')]:
    container.upload_blob(name, b'', metadata={flag: 'true'})
for name in ['gone/in/1', 'old/1', 'old.txt', 'leased', 'saved']:
    container.upload_blob(name, b'x', metadata={'licence': 'cc0'}, content_settings=ContentSettings('text/x-theirs'))
container.get_blob_client('leased').acquire_lease()
container.get_blob_client('saved').create_snapshot()
container.get_blob_client('large').stage_block('abandoned', b'x')";
    succeeds(&mut server.azure_python(prepare));
    let _daemon = machine.daemon(&format!("az://data DIR --endpoint-url {}", machine.endpoint));
    assert!(machine.path("empty").is_dir());
    assert_eq!(sorted_names(machine, ""), ["empty", "gone", "leased", "old", "old.txt", "saved"]);
    machine.run("sh", "rm -r gone && mv old new && mv empty void && mkdir made && echo y >> new/1");
    machine.run("sh", "head -c 20000000 /dev/urandom > large && sync large");
    assert_eq!(fs::write(machine.path("new\\1"), "x").unwrap_err().kind(), std::io::ErrorKind::InvalidInput);
    assert!(fs::remove_file(machine.path("leased")).is_err() && fs::remove_file(machine.path("saved")).is_err());
    assert!(status(machine)["store_failure"].as_str().unwrap().contains("snapshots"));
    let show = "print(*(f'{blob.name}={blob.size}' for blob in container.list_blobs()))
found = container.get_blob_client('new/1').get_blob_properties()
print(found.metadata['licence'], found.content_settings.content_type)";
    let expected = "large=20000000 leased=1 made=0 new=0 new/1=3 old.txt=1 saved=1 void=0\ncc0 text/x-theirs\n";
    assert_eq!(succeeds(&mut server.azure_python(show)), expected);
}

#[test]
fn an_azure_copy_that_takes_its_time_or_fails_costs_no_file() {
    let server = Server::hierarchical_azure();
    let machine = &server.machine;
    let _daemon = machine.daemon(&format!("az://data DIR --endpoint-url {}", machine.endpoint));
    machine.run("sh", "echo a > first && mv first slow");
    assert!(fs::rename(machine.path("slow"), machine.path("doomed")).is_err());
    let show = "print(*(blob.name for blob in container.list_blobs()))";
    assert_eq!(succeeds(&mut server.azure_python(show)), "slow\n");
}

#[test]
fn check_only_reads_unless_told_and_says_what_to_do() {
    let (sim, machine) = simulated(&["train/{20}=100KB"]);
    let said = succeeds(&mut machine.feedfs("check s3://sim/train"));
    assert!(
        said.contains("AWS_ACCESS_KEY_ID in the environment") && said.contains("MB/s") && !said.contains("warning")
    );
    assert_eq!(sim.take_counters().writes, 0);

    let before = sim.bucket.keys();
    sim.set_profile(Profile::Minimal);
    let said = succeeds(&mut machine.feedfs("check s3://sim/train --write --json"));
    let report: serde_json::Value = serde_json::from_str(&said).unwrap();
    let warned = report["findings"].as_array().unwrap().iter().filter(|finding| finding["verdict"] == "warning");
    assert_eq!(warned.map(|finding| &finding["case"]).collect::<Vec<_>>(), ["conditions", "copies", "appending"]);
    assert!(!said.contains("made-up") && sim.bucket.keys() == before && sim.unfinished_uploads() == 0);

    sim.set_profile(Profile::Aws);
    crate::harness::deny_writes(&sim, true);
    fails(&mut machine.feedfs("check s3://sim/train --write"), "s3:PutObject");
    fails(machine.feedfs("check s3://sim").env("AWS_SECRET_ACCESS_KEY", "wrong"), "FAILED   bucket");
    fails(&mut machine.feedfs("check s3://sim --profile typo"), "FAILED   credentials  there is no profile \"typo\"");
    assert!(succeeds(&mut machine.feedfs("check s3://sim/Train")).contains("check its spelling"));
}

#[test]
fn a_copy_that_makes_progress_outlasts_the_patience_and_a_failed_step() {
    let steps = AtomicU32::new(0);
    let google = Mock::start(move |request| {
        if !request.contains("/rewriteTo/") {
            return (if request.contains("/o/") { 404 } else { 200 }, r#"{"kind": "storage#objects"}"#.into());
        }
        std::thread::sleep(Duration::from_millis(400));
        match steps.fetch_add(1, Relaxed) {
            3 => (503, String::new()),
            0..12 => (200, r#"{"rewriteToken": "more"}"#.into()),
            _ => (200, r#"{"resource": {"name": "new", "generation": "2"}}"#.into()),
        }
    });
    let options = Options { endpoint_url: Some(google.url.clone()), anonymous: true, ..Options::default() };
    let meta =
        Meta { size: 1, modified: 0, version: Version("1".into()), surcharged: false, link: feedfs_store::Link::No };
    let copy = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let store = feedfs_store::connect(&"gs://b".parse().unwrap(), &options).await.unwrap();
        let transfers = Transfers::new(store, None, Duration::from_secs(3), Limits::default());
        transfers.copy(&Original { key: "old".into(), meta }, &Target::new("new", None, "id".into())).await
    });
    assert_eq!(copy.unwrap().version.0, "2");
    let is_start = |request: &&String| request.contains("/rewriteTo/") && !request.contains("rewriteToken=");
    assert_eq!(google.requests.lock().iter().filter(is_start).count(), 1);
}

#[test]
fn two_machines_replace_one_name_again_and_again() {
    let (sim, one) = simulated(&[]);
    sim.set_link(Link { latency_ms: 2.0, ..Link::default() });
    let machines = [one, Machine::new(sim.endpoint())];
    let words = format!("gs://sim DIR --no-sign-request --endpoint-url {}", sim.endpoint());
    let _daemons = machines.each_ref().map(|machine| machine.daemon(&words));
    let script = "for turn in $(seq 40); do echo $turn > $$.tmp && mv $$.tmp latest || exit; done";
    std::thread::scope(|scope| machines.iter().for_each(|machine| drop(scope.spawn(|| machine.run("sh", script)))));
    assert!(holds(&sim, "latest", "40\n"));
}
