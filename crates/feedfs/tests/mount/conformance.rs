//! One suite for every store: first the cases of `feedfs check`, then each command as a user would run it.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{FileExt, symlink};
use std::time::Duration;

use feedfs_core::Limits;
use feedfs_core::check::{Check, Finding, Scratch, Verdict};
use feedfs_core::transfer::Transfers;
use feedfs_sim::{Bucket, EXPRESS_BUCKET, Object, Profile, Sim};
use feedfs_store::{Item, Options, Payload, Source, Target, new_id};
use futures::{StreamExt, stream};

use crate::harness::{Machine, eventually, fails, files_below, simulated, status, succeeds};
use crate::servers::{AZURE_ACCOUNT, AZURE_KEY, Server};

async fn a_large_tree_is_listed_whole(transfers: &Transfers, prefix: &str, files: usize) {
    let mut keys: Vec<_> = (0..files).map(|n| format!("{prefix}{}{}{n}", n % 3, ["/", ".", "-"][n % 7 % 3])).collect();
    let payload = Payload::of("xy".into());
    let put =
        async |key: &String| drop(transfers.put(&Target::new(key, None, new_id()), &payload, None).await.unwrap());
    stream::iter(&keys).for_each_concurrent(16, put).await;
    let mut found = Vec::new();
    let take = |items: Vec<Item>| {
        found.extend(items.into_iter().filter(|item| item.meta.is_some()).map(|item| item.key));
        true
    };
    transfers.list_tree(prefix, take).await.unwrap();
    keys.sort();
    found.sort();
    found.dedup();
    assert_eq!(found, keys);
}

/// `flags` is empty or `--no-sign-request`. Returns the cases that ended in a warning.
fn conform(machine: &Machine, source: &str, flags: &str, files: usize) -> Vec<&'static str> {
    let variables = machine.command("");
    let text = |text: &std::ffi::OsStr| text.to_str().unwrap().to_owned();
    let options = Options {
        environment: variables.get_envs().map(|(name, value)| (text(name), text(value.unwrap()))).collect(),
        endpoint_url: Some(machine.endpoint.clone()).filter(|url| !url.is_empty()),
        anonymous: !flags.is_empty(),
        ..Options::default()
    };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let parsed = source.parse::<Source>().unwrap();
    let store = runtime.block_on(feedfs_store::connect(&parsed, &options)).unwrap();
    let transfers = Transfers::new(store, None, Duration::from_secs(20), Limits::default());
    let scratch = Scratch::new(transfers.clone(), &parsed.prefix);
    let mut findings = Vec::new();
    runtime.block_on(async {
        let mut report = |finding: Finding| findings.push(finding);
        let mut check = Check::new(transfers.clone(), Duration::from_secs(600), &mut report);
        check.write(&scratch).await;
        a_large_tree_is_listed_whole(&transfers, &format!("{}tree/", scratch.prefix), files).await;
        check.read(&scratch.prefix).await;
        findings.push(scratch.clear().await);
    });
    let has_passed = |finding: &Finding| matches!(finding.verdict, Verdict::Ok | Verdict::Warning);
    assert!(findings.len() == 13 && findings.iter().all(has_passed), "{findings:#?}");
    // A busy machine can make any store look far away.
    findings.retain(|finding| finding.verdict == Verdict::Warning && finding.case != "latency");
    let warnings: Vec<_> = findings.iter().map(|finding| finding.case).collect();

    let endpoint = options.endpoint_url.map_or(String::new(), |url| format!("--endpoint-url {url}"));
    commands_work(machine, &format!("{source} {endpoint} {flags}"), !warnings.contains(&"appending"));
    warnings
}

fn commands_work(machine: &Machine, source: &str, appends_in_place: bool) {
    let local = machine.home.path().join("local");
    let datasets = ["set/{2}/{5}=0..200KB", "set/large=20MB"];
    Bucket::new(datasets.map(|text| text.parse().unwrap()).into()).copy_to(&local).unwrap();
    succeeds(&mut machine.feedfs(&format!("mount {source} DIR")));
    succeeds(machine.command("cp").args(["-r", "local/set", "my data/"]));
    for root in [local.clone(), machine.path("")] {
        symlink("0/1", root.join("set/link")).unwrap();
        fs::File::options()
            .write(true)
            .open(root.join("set/large"))
            .unwrap()
            .write_all_at(b"patch", 19_999_998)
            .unwrap();
        for line in [b"one", b"two"] {
            let mut log = fs::File::options().append(true).open(root.join("set/large")).unwrap();
            log.write_all(line).unwrap();
            log.sync_all().unwrap();
        }
        for text in ["first", "second"] {
            let mut file = fs::File::create(root.join("set/0/1")).unwrap();
            file.write_all(text.as_bytes()).and_then(|()| file.sync_all()).unwrap();
        }
        fs::create_dir_all(root.join("set/empty/inner")).unwrap();
        fs::rename(root.join("set/0/0"), root.join("set/1/1")).unwrap();
        fs::remove_file(root.join("set/1/2")).unwrap();
        fs::rename(root.join("set"), root.join("moved")).unwrap();
    }
    // The large file travels once, and at most once more for its patch. Appending sends only what is new.
    let sent = status(machine)["requests"]["bytes_out"].as_u64().unwrap();
    assert!((20_000_000..45_000_000).contains(&sent) || !appends_in_place, "{sent}");
    succeeds(&mut machine.feedfs("unmount DIR"));

    succeeds(&mut machine.feedfs(&format!("mount {source} DIR --cache-dir fresh --read-only")));
    assert!(succeeds(&mut machine.feedfs("warm DIR")).contains("10 of 10 files"));
    succeeds(machine.command("diff").args(["-r", "--no-dereference", "local", "my data"]));
    succeeds(&mut machine.feedfs("unmount DIR"));
    succeeds(&mut machine.feedfs(&format!("stage {source} staged")));
    succeeds(machine.command("diff").args([
        "-r",
        "--no-dereference",
        "-x",
        ".feedfs-stage",
        "-x",
        "empty",
        "local",
        "staged",
    ]));
    assert!(succeeds(&mut machine.feedfs(&format!("stage {source} staged"))).starts_with("0 files"));

    upload_twice(machine, source);

    succeeds(&mut machine.feedfs(&format!("mount {source} DIR")));
    assert!(machine.path("moved/empty/inner").is_dir());
    succeeds(machine.command("diff").args(["-r", "--no-dereference", "outgoing/moved/up", "my data/moved/up"]));
    // Larger than what is copied in one piece, and locked and renamed as soon as it is stored.
    machine.run("sh", "cat moved/large moved/large > next && flock next true && mv next moved/large && rm -r moved");
    succeeds(&mut machine.feedfs("unmount DIR"));
    succeeds(&mut machine.feedfs(&format!("mount {source} DIR --read-only")));
    assert_eq!(machine.run("sh", "ls -A"), "");
    succeeds(&mut machine.feedfs("unmount DIR"));
}

/// Stages `outgoing/moved/up` to the bucket, and again after some changes.
fn upload_twice(machine: &Machine, destination: &str) {
    let up = machine.home.path().join("outgoing/moved/up");
    let datasets = ["{2}/{3}=1..200KB", "empty=0", "large=9MB"];
    Bucket::new(datasets.map(|text| text.parse().unwrap()).into()).copy_to(&up).unwrap();
    fs::create_dir_all(up.join("void/inner")).unwrap();
    symlink("0/1", up.join("link")).unwrap();
    let copies = |files: u32| {
        let said = succeeds(&mut machine.feedfs(&format!("stage outgoing {destination}")));
        assert!(said.starts_with(&format!("{files} files")), "{said}");
    };
    copies(10);
    copies(0);
    for name in ["0/1", "large"] {
        fs::File::options().write(true).open(up.join(name)).unwrap().write_all_at(b"patch", 0).unwrap();
    }
    copies(2);
    copies(0);
}

/// Also shows that nothing is left in the bucket.
fn conform_as(profile: Profile, source: &str, warnings: &[&str]) -> Sim {
    let (sim, machine) = simulated(&[]);
    sim.set_profile(profile);
    let flags = if source.starts_with("gs:") { "--no-sign-request" } else { "" };
    assert_eq!(conform(&machine, &format!("{source}/suite"), flags, 2100), warnings);
    eventually("nothing is left", || sim.bucket.keys().is_empty() && sim.unfinished_uploads() == 0);
    sim
}

#[test]
fn a_replay_of_aws_conforms() {
    conform_as(Profile::Aws, "s3://sim", &[]);
}

#[test]
fn a_replay_of_s3_express_conforms_in_sessions() {
    let counters = conform_as(Profile::Express, &format!("s3://{EXPRESS_BUCKET}"), &[]).take_counters();
    assert!(counters.in_session > counters.writes);
}

#[test]
fn a_replay_of_r2_conforms() {
    conform_as(Profile::R2, "s3://sim", &[]);
}

#[test]
fn a_replay_of_backblaze_conforms() {
    conform_as(Profile::Backblaze, "s3://sim", &["conditions"]);
}

#[test]
fn a_replay_of_alibaba_conforms() {
    conform_as(Profile::Alibaba, "s3://sim", &["conditions"]);
}

#[test]
fn a_replay_of_ceph_conforms() {
    conform_as(Profile::Ceph, "s3://sim", &["conditions"]);
}

#[test]
fn a_replay_of_googles_s3_protocol_conforms() {
    conform_as(Profile::GoogleXml, "s3://sim", &["conditions", "appending"]);
}

#[test]
fn a_store_with_no_optional_feature_conforms() {
    conform_as(Profile::Minimal, "s3://sim", &["conditions", "copies", "appending"]);
}

#[test]
fn a_replay_of_a_hierarchical_google_bucket_conforms() {
    assert_eq!(conform_as(Profile::GoogleHierarchical, "gs://sim", &[]).folders(), ["suite/"]);
}

#[test]
fn a_replay_of_a_flat_google_bucket_conforms() {
    let sim = conform_as(Profile::Aws, "gs://sim", &[]);
    let machine = Machine::new(sim.endpoint());
    fails(
        &mut machine.feedfs(&format!("mount gs://absent DIR --no-sign-request --endpoint-url {}", machine.endpoint)),
        "does not exist",
    );
}

#[test]
fn gcs_composes_many_parts_and_reads_gzip_as_stored() {
    let (sim, machine) = simulated(&[]);
    let mut zipped = Object::new(&b"not unzipped"[..]);
    zipped.content_encoding = Some("gzip");
    sim.bucket.put("zipped", zipped);
    let flags =
        format!("--no-sign-request --storage-class NEARLINE --sse-kms-key-id k --endpoint-url {}", machine.endpoint);
    let _daemon = machine.daemon(&format!("gs://sim DIR {flags}"));
    assert_eq!(fs::read(machine.path("zipped")).unwrap(), b"not unzipped");
    let bytes = Object::generated(1, 33 << 23).bytes(0..33 << 23);
    fs::write(machine.path("large"), &bytes).unwrap();
    let stored = sim.bucket.get("large").unwrap();
    assert!(stored.bytes(0..stored.size) == bytes);
    assert_eq!((stored.storage_class, stored.encryption.unwrap().1.unwrap().as_str()), ("NEARLINE", "k"));
    // The parts go with their composition, so none is kept and billed as a deleted object.
    assert_eq!((sim.bucket.keys().len(), sim.take_counters().soft_deleted_bytes), (2, 0));
}

#[test]
fn minio_conforms() {
    conform(&Server::minio().machine, "s3://data/suite", "", 1100);
}

#[test]
fn ceph_conforms() {
    if let Some(server) = Server::ceph() {
        conform(&server.machine, "s3://data/suite", "", 1100);
    }
}

#[test]
fn a_replay_of_hierarchical_azure_conforms() {
    let server = Server::hierarchical_azure();
    assert_eq!(conform(&server.machine, "az://data/suite", "", 60), [""; 0]);
    assert_eq!(succeeds(&mut server.azure_python("print(*(blob.name for blob in container.list_blobs()))")), "suite\n");
}

#[test]
fn seaweedfs_conforms() {
    conform(&Server::seaweedfs().machine, "s3://data/suite", "", 2100);
}

#[test]
fn the_gcs_emulator_conforms() {
    conform(&Server::gcs_emulator().machine, "gs://data/suite", "--no-sign-request", 60);
}

#[test]
fn azurite_conforms_with_a_key_and_takes_a_sas_token() {
    let mut server = Server::azurite();
    conform(&server.machine, "az://data/suite", "", 300);
    succeeds(&mut server.azure_python("container.upload_blob('theirs', b'from another client')"));
    let sas = format!(
        "print(generate_container_sas('{AZURE_ACCOUNT}', 'data', '{AZURE_KEY}', permission='racwdl', expiry='2099-01-01T00:00:00Z'))"
    );
    let sas = succeeds(&mut server.azure_python(&sas)).trim().to_owned();
    let mut read_back = server.azure_python("print(container.download_blob('ours').readall())");

    let machine = &mut server.machine;
    let source = format!("az://data --endpoint-url {}", machine.endpoint);
    machine.variables = vec![("AZURE_STORAGE_KEY", "d3Jvbmc=".into())];
    fails(&mut machine.feedfs(&format!("mount {source} DIR")), "HTTP 403");
    machine.variables = vec![("AZURE_STORAGE_SAS_TOKEN", sas.clone())];
    let _daemon = machine.daemon(&format!("{source} DIR --log-level trace"));
    fs::rename(machine.path("theirs"), machine.path("ours")).unwrap();
    assert!(succeeds(&mut read_back).contains("from another client"));
    assert_eq!(files_below(&machine.path("")), ["ours"]);
    assert!(!machine.log().contains(&sas[sas.find("sig=").unwrap()..]));
}

#[test]
#[ignore = "it needs a real bucket; see docs/clouds.md"]
fn a_real_bucket_conforms() {
    let source =
        std::env::var("FEEDFS_TEST_SOURCE").expect("set FEEDFS_TEST_SOURCE to a bucket that may be written to");
    let mut machine = Machine::new(std::env::var("FEEDFS_TEST_ENDPOINT").unwrap_or_default());
    let blank =
        ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"].map(|name| (name, String::new()));
    machine.variables = blank.into_iter().chain(std::env::vars().map(|(name, value)| (&*name.leak(), value))).collect();
    conform(&machine, &format!("{}/feedfs-test-{}", source.trim_end_matches('/'), new_id()), "", 2500);
}
