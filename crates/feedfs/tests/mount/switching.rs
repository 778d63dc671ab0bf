//! The settings that people bring from gcsfuse, s3fs and fstab, each by its effect.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixDatagram;

use feedfs_sim::Object;

use crate::harness::{FEEDFS, KEY, SECRET, check, fails, free_port, is_root, names, simulated, status, succeeds};
use crate::status::scrape;

#[test]
fn a_gcsfuse_config_file_works_as_it_is() {
    let (sim, machine) = simulated(&["set/{2}.jpg=1MB", "set/model.bin=40MB", "set/skip.jpg=1MB", "set/notes.txt=1MB"]);
    let port = free_port();
    let config = format!(
        r#"# copied from the old cluster
implicit-dirs: true
only-dir: set
cache-dir: ssd
file-cache:
  max-size-mb: "100"   # quoted
  cache-file-for-range-read: true
  enable-parallel-downloads: true
  include-regex: ^sim/set/.*(jpg|bin)$
  exclude-regex: skip
metadata-cache: {{ttl-secs: -1, negative-ttl-secs: 0, stat-cache-max-size-mb: 32}}
file-system:
  uid: 1234
  gid: -1
  file-mode: 0640
  dir-mode: "750"
  fuse-options:
    - ro
gcs-auth:
  anonymous-access: true
  key-file: ""
gcs-connection:
  custom-endpoint: {}/storage/v1/
logging: {{severity: WARNING, format: json, file-path: log}}
metrics:
  prometheus-port: {port}
write:
"#,
        machine.endpoint
    );
    fs::write(machine.home.path().join("gcsfuse.yaml"), format!("\u{feff}{}", config.replace('\n', "\r\n"))).unwrap();
    let said = succeeds(&mut machine.feedfs("--config-file=gcsfuse.yaml gs://sim DIR"));
    assert!(said.contains("no effect in feedfs: implicit-dirs, file-cache.enable-parallel-downloads"), "{said}");
    assert!(
        machine.log().lines().all(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["level"] == "WARN")
    );

    let (file, folder) = (machine.path("0.jpg").metadata().unwrap(), machine.path("").metadata().unwrap());
    assert_eq!((file.uid(), file.mode() & 0o777, folder.mode() & 0o777), (1234, 0o640, 0o750));
    assert_eq!(fs::write(machine.path("new"), "").unwrap_err().kind(), std::io::ErrorKind::ReadOnlyFilesystem);
    assert!(!machine.path("late").exists());
    sim.bucket.put("set/late", Object::new("now"));
    assert!(machine.path("late").exists());

    ["0.jpg", "skip.jpg", "notes.txt"].iter().for_each(|name| drop(fs::read(machine.path(name)).unwrap()));
    succeeds(machine.command("dd").args(["if=my data/model.bin", "of=/dev/null", "skip=50000", "count=1"]));
    crate::harness::eventually("all of it is fetched", || status(&machine)["requests"]["bytes_in"] == 43_000_000);
    let now = status(&machine);
    assert!(
        now["cached_files"] == 2 && now["cache_capacity_bytes"] == 100 << 20 && now["ttl_seconds"].is_null(),
        "{now}"
    );
    assert!(scrape(port).contains("feedfs_reads_total") && !names(&machine.home.path().join("ssd")).is_empty());
    succeeds(&mut machine.feedfs("unmount DIR"));

    fs::write(machine.home.path().join("gcsfuse.yaml"), config.replace("max-size-mb: \"", "max-sise-mb: \"")).unwrap();
    let expected = "line 6 of gcsfuse.yaml: there is no setting \"file-cache.max-sise-mb\"; the nearest is \"file-cache.max-size-mb\"";
    fails(&mut machine.feedfs("mount --config-file gcsfuse.yaml gs://sim DIR"), expected);
}

#[test]
fn s3fs_options_and_password_files_work_as_they_are() {
    let (sim, mut machine) = simulated(&["set/f=1KB"]);
    machine.variables = vec![("AWS_SECRET_ACCESS_KEY", "wrong".into())];
    let passwords = machine.home.path().join(".passwd-s3fs");
    fs::write(&passwords, format!("\u{feff}# keys\r\n\r\nother:wrong\r\nelse:a:b\r\nsim:{KEY}:{SECRET} \r\n")).unwrap();
    let options = "passwd_file=~/.passwd-s3fs,use_path_request_style,use_cache=ssd,tmpdir=spool,stat_cache_expire=900,use_sse=kmsid:k,\
                   storage_class=standard_ia,umask=0077,ensure_diskfree=999999999,multireq_max=64,endpoint=eu-west-1";
    let mut mount = machine.feedfs(&format!("s3://sim:/set DIR -o url={} -o {options}", machine.endpoint));
    fs::set_permissions(&passwords, PermissionsExt::from_mode(0o644)).unwrap();
    fails(&mut mount, "chmod 600");
    fs::set_permissions(&passwords, PermissionsExt::from_mode(0o600)).unwrap();
    succeeds(&mut mount);

    fs::write(machine.path("new"), "x").unwrap();
    let stored = sim.bucket.get("set/new").unwrap();
    assert_eq!((stored.storage_class, stored.encryption), ("STANDARD_IA", Some(("aws:kms".into(), Some("k".into())))));
    assert_eq!(machine.path("f").metadata().unwrap().mode() & 0o777, 0o700);
    let now = status(&machine);
    assert!(now["ttl_seconds"] == 900.0 && now["cache_capacity_bytes"] == 0, "{now}");
    assert!(names(&machine.home.path().join("spool"))[0].starts_with("feedfs-unsent"));
    succeeds(&mut machine.feedfs("unmount DIR"));

    succeeds(machine.feedfs("stage s3://sim copy").env_remove("AWS_ACCESS_KEY_ID"));
    fs::write(&passwords, format!("a:b:c:{SECRET}")).unwrap();
    fails(&mut mount, "line 1 is neither");
    fails(&mut machine.feedfs("s3://sim DIR -o use_sse=custom:/keys"), "cannot encrypt");
}

#[test]
fn an_fstab_line_mounts_for_other_users_as_far_as_the_modes_allow() {
    if !is_root() {
        return;
    }
    let (_sim, machine) = simulated(&["f=1KB"]);
    let home = machine.home.path();
    fs::set_permissions(home, PermissionsExt::from_mode(0o755)).unwrap();
    let options = "_netdev,nofail,x-systemd.mount-timeout=30,allow_other,noexec,uid=1001,gid=1002,file_mode=750";
    fs::write(home.join("fstab"), format!("s3://sim {}/my\\040data feedfs {options} 0 0\n", home.display())).unwrap();
    // The helper is laid over /sbin for this test alone.
    let script = r#"mkdir helpers; ln -s "$0" helpers/mount.feedfs; mount -t overlay -o "lowerdir=helpers:/sbin" helpers /sbin
        mount -T fstab -a; trap 'umount "my data"' EXIT; mount -T fstab -a
        as() { ids=$1; shift; setpriv --reuid ${ids%:*} --regid ${ids#*:} --clear-groups "$@" >/dev/null 2>&1 && printf "yes " || printf "no "; }
        as 1001:1 cat "my data/f"; as 5:1002 cat "my data/f"; as 5:5 cat "my data/f"
        as 5:1002 rm -f "my data/f"; as 1001:1 cp /bin/true "my data/true"; as 1001:1 "my data/true""#;
    assert_eq!(
        succeeds(machine.command("unshare").args(["--mount", "sh", "-ec", script, FEEDFS])),
        "yes yes no no yes no "
    );
}

#[test]
fn systemd_hears_of_readiness_and_its_journal_of_the_log() {
    let (sim, mut machine) = simulated(&["f=1KB"]);
    let path = machine.home.path().join("notify");
    let (socket, mut message) = (UnixDatagram::bind(&path).unwrap(), [0; 64]);
    machine.variables.push(("NOTIFY_SOCKET", path.display().to_string()));
    let daemon = machine.daemon("s3://sim DIR");
    socket.set_read_timeout(Some(std::time::Duration::from_secs(30))).unwrap();
    assert!(socket.recv(&mut message).is_ok() && message.starts_with(b"READY=1"));
    check(&sim, &machine, "f");
    succeeds(&mut machine.feedfs("unmount DIR"));
    drop(daemon);

    if is_root() {
        let script = r#"mount -t tmpfs run /run; mkdir -p /run/systemd/journal; exec python3 -c 'import socket, subprocess, sys
journal = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); journal.bind("/run/systemd/journal/socket"); journal.settimeout(30)
subprocess.run([sys.argv[1], "mount", "s3://sim", "my data", "--log-to-journal"], check=True)
subprocess.run([sys.argv[1], "unmount", "my data"], check=True)
print(journal.recv(4096) or journal.recv(4096))' "$0""#;
        let heard = succeeds(machine.command("unshare").args(["--mount", "sh", "-ec", script, FEEDFS]));
        assert!(heard.contains("PRIORITY") && heard.contains("mounted s3://sim"), "{heard}");
    }
}

#[test]
fn completions_and_man_pages_cover_the_flags() {
    let (_sim, machine) = simulated(&[]);
    assert!(succeeds(&mut machine.feedfs("completions bash")).contains("--cache-dir"));
    succeeds(&mut machine.feedfs("man pages"));
    assert!(fs::read_to_string(machine.home.path().join("pages/feedfs-mount.1")).unwrap().contains("cache\\-dir"));
}
