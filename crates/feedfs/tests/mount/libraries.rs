//! The libraries that training jobs write with, through a mount of MinIO. Another client fetches what they wrote.

use crate::harness::{succeeds, tool};
use crate::servers::Server;

#[test]
fn real_libraries_write_what_another_client_reads_back() {
    let python = tool("python/bin/python");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mount/libraries.py");
    let minio = Server::minio();
    let machine = &minio.machine;
    let _daemon = machine.daemon("s3://data DIR");
    succeeds(machine.command(&python).args([script, "write", "my data"]));
    succeeds(machine.command(&python).args([script, "check", "my data"]));
    succeeds(machine.command("cp").args(["-r", "my data", "through the mount"]));
    succeeds(&mut machine.feedfs("unmount DIR"));

    succeeds(&mut minio.s5cmd(&["cp", "--exclude", "*snapshots*", "s3://data/*", "fetched/"]));
    succeeds(machine.command("diff").args(["-r", "-x", "snapshots", "through the mount", "fetched"]));
    succeeds(&mut machine.feedfs("mount s3://data DIR --cache-size 0"));
    succeeds(machine.command(&python).args([script, "check", "my data"]));
}
