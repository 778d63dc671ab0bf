//! `hf://`: names, revisions and bytes, against a mock of the Hub.

mod access;
mod limits;
mod mock;
mod real;

use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};

use feedfs_store::{Error, Options};

use self::mock::{Fault, Files, Hub, SIGNATURE, content};
use crate::harness::{Machine, fails, files_below, names, status, succeeds};

const LARGE: usize = 20 << 20;

fn files(sizes: &[(&str, usize)]) -> Files {
    sizes.iter().zip(0..).map(|((path, size), seed)| (path.to_string(), content(seed, *size))).collect()
}

fn model() -> Files {
    files(&[("config.json", 600), ("empty", 0), ("onnx/a b#?%é@.bin", 5000), ("weights.bin", LARGE)])
}

#[track_caller]
fn holds_just(folder: &std::path::Path, expected: &Files) {
    let mut found = files_below(folder);
    found.retain(|path| !path.starts_with(".feedfs"));
    assert_eq!(found, expected.keys().cloned().collect::<Vec<_>>());
    for (path, bytes) in expected {
        assert!(std::fs::read_to_string(folder.join(path)).unwrap() == *bytes, "{path} has wrong bytes");
    }
}

fn unmount(machine: &Machine) {
    succeeds(&mut machine.feedfs("unmount DIR"));
}

#[test]
fn a_mount_is_read_only_and_stays_at_its_commit() {
    let (hub, machine) = Hub::start("org/model", &Files::new());
    let commit = hub.push("main", &model());
    succeeds(&mut machine.feedfs("mount hf://org/model DIR --ttl 0"));
    hub.push("main", &files(&[("config.json", 7), ("new", 7)]));

    holds_just(&machine.path(""), &model());
    assert!(!machine.path("new").exists() && !machine.path("onnx/new/deeper").exists());
    assert_eq!(machine.path("config.json").metadata().unwrap().mtime(), 1_714_979_289);
    assert_eq!(std::fs::write(machine.path("mine"), "").unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem);
    assert_eq!((hub.asked("/revision/"), hub.asked("/tree/")), (1, 1));

    let pinned = format!("hf://org/model@{commit}/");
    let report = status(&machine);
    assert!(report["source"] == pinned && report["ttl_seconds"].is_null(), "{report}");
    assert!(machine.log().contains(&pinned));
    unmount(&machine);
}

#[test]
fn revisions_share_the_files_that_they_have_in_common() {
    let (hub, machine) = Hub::start("org/model", &model());
    let mut changed = model();
    changed.insert("config.json".into(), content(99, 600));
    hub.push("refs/pr/1", &changed);
    succeeds(&mut machine.feedfs("mount hf://org/model DIR"));
    succeeds(&mut machine.feedfs("warm DIR"));
    unmount(&machine);

    succeeds(&mut machine.feedfs("mount hf://org/model@refs/pr/1 DIR"));
    holds_just(&machine.path(""), &changed);
    assert_eq!(status(&machine)["requests"]["bytes_in"], 600);
    unmount(&machine);
}

#[test]
fn a_datasets_folder_is_listed_in_pages_from_the_endpoint_alone() {
    let paths = (0..60).map(|n| format!("{}/{n}.txt", ["a", "a.b", "a/deep", "z"][n % 4])).chain(["a-1".into()]);
    let inner: Files = paths.zip(0..).map(|(path, seed)| (path, content(seed, 50))).collect();
    let mut all: Files = inner.iter().map(|(path, bytes)| (format!("en/train/{path}"), bytes.clone())).collect();
    all.insert("en/train.txt".into(), "outside".into());
    let (hub, machine) = Hub::start("datasets/org/name", &Files::new());
    hub.push("team/v2", &all);
    hub.state.lock().page_size = 7;
    let source = "hf://datasets/org/name@team%2Fv2/en/train";

    succeeds(&mut machine.feedfs(&format!("mount {source} DIR")));
    assert_eq!(std::fs::read_to_string(machine.path("z/59.txt")).unwrap(), inner["z/59.txt"]);
    assert!(!machine.path("z/60.txt").exists());
    holds_just(&machine.path(""), &inner);
    unmount(&machine);

    succeeds(&mut machine.feedfs(&format!("stage {source} copy")));
    holds_just(&machine.home.path().join("copy"), &inner);
    assert!(succeeds(&mut machine.feedfs(&format!("check {source}"))).contains("61 keys"));
    assert!(hub.asked("cursor=") > 0 && hub.cdn.requests.lock().is_empty());
}

#[test]
fn a_space_and_a_renamed_model_are_found() {
    let small = files(&[("app.py", 10)]);
    for (repository, source) in [("spaces/org/app", "spaces/org/app"), ("org/model", "models/org/old-name")] {
        let (hub, machine) = Hub::start(repository, &small);
        succeeds(&mut machine.feedfs(&format!("mount hf://{source} DIR")));
        holds_just(&machine.path(""), &small);
        assert!(hub.asked("old-name") <= 1);
        unmount(&machine);
    }
}

#[test]
fn one_signed_address_serves_all_ranges_until_it_is_refused() {
    let model = model();
    let (hub, machine) = Hub::start("org/model", &model);
    succeeds(&mut machine.feedfs("mount hf://org/model DIR --cache-size 0 --log-level debug"));
    let file = std::fs::File::open(machine.path("weights.bin")).unwrap();
    let read = |at: usize| {
        let mut bytes = [0; 100];
        file.read_exact_at(&mut bytes, at as u64)
            .map(|()| assert_eq!(bytes, model["weights.bin"].as_bytes()[at..at + 100]))
    };
    for at in [18 << 20, 15 << 20, 12 << 20] {
        read(at).unwrap();
    }
    assert!(hub.asked("weights.bin") == 1 && hub.cdn.requests.lock().len() >= 3);

    hub.state.lock().signing += 1;
    read(9 << 20).unwrap();
    read(6 << 20).unwrap();
    assert_eq!(hub.asked("weights.bin"), 2);

    hub.state.lock().fault = Some(Fault::RefusesAll);
    assert!(read(3 << 20).is_err());
    let said = machine.log() + &status(&machine).to_string();
    assert!(said.contains("refuses the address that the Hub gave") && !said.contains(SIGNATURE), "{said}");
    drop(file);
    unmount(&machine);
}

#[tokio::test]
async fn another_range_than_was_asked_for_is_refused() {
    let (hub, _machine) = Hub::start("org/model", &files(&[("a.bin", 100)]));
    let options = Options { endpoint_url: Some(hub.site.url.clone()), anonymous: true, ..Options::default() };
    let store = feedfs_store::connect(&"hf://org/model".parse().unwrap(), &options).await.unwrap();
    let meta = store.head("a.bin").await.unwrap().unwrap().meta;
    assert!(store.get("a.bin", &meta, 10..20).await.is_ok());
    for fault in [Fault::IgnoresRanges, Fault::ShiftsRanges] {
        hub.state.lock().fault = Some(fault);
        let outcome = store.get("a.bin", &meta, 10..20).await;
        assert!(matches!(outcome, Err(Error::Transient(said)) if said.contains("another range")));
    }
}

#[test]
fn staging_checks_every_file_and_copies_only_what_a_revision_changes() {
    let (hub, machine) = Hub::start("org/model", &model());
    let copy = machine.home.path().join("copy");
    hub.state.lock().fault = Some(Fault::ChangesBytes);
    fails(&mut machine.feedfs("stage hf://org/model copy"), "do not match the store's checksum");
    assert!(files_below(&copy).iter().all(|path| !path.ends_with(".bin")), "{:?}", names(&copy));

    hub.state.lock().fault = None;
    succeeds(&mut machine.feedfs("stage hf://org/model copy"));
    holds_just(&copy, &model());

    let mut changed = model();
    changed.insert("config.json".into(), content(99, 600));
    let commit = hub.push("main", &changed);
    let said = succeeds(&mut machine.feedfs("stage hf://org/model copy"));
    assert!(said.contains(&commit) && said.contains("3 were up to date"), "{said}");
    holds_just(&copy, &changed);
}

#[test]
fn the_other_commands_work_or_say_why_not() {
    let (_hub, machine) = Hub::start("org/model", &files(&[("a.bin", 5000), ("b.bin", 5000), ("c.txt", 5000)]));
    let said = succeeds(&mut machine.feedfs("check hf://org/model"));
    assert!(said.contains(", commit ") && said.contains("pinned to one version"), "{said}");
    assert!(said.contains("skipped  latency"), "{said}");
    let refusals = [
        ("check hf://org/model --write", "leave --write out"),
        ("advise hf://org/model --samples-per-second 1", "limit on requests"),
        ("bench unet3d hf://org/model", "pass --existing"),
        ("mount hf://org/model DIR --shared-cache hf://org/model", "cannot be the shared cache"),
        ("mount hf://gpt2 DIR", "write hf://org/model"),
        ("mount hf://org/model/a.bin DIR", "no folder \"a.bin\""),
        ("mount hf://org/model@nope DIR", "no such revision"),
        ("mount hf://org/absent DIR", "does not exist, or is private"),
    ];
    for (words, expected) in refusals {
        fails(&mut machine.feedfs(words), expected);
    }
}
