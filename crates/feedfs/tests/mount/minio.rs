//! Against a real server, which checks signatures and regions. s5cmd fills it.

use std::fs;

use feedfs_sim::Bucket;

use crate::harness::{fails, succeeds};
use crate::servers::{REGION, Server};

#[test]
fn minio_reads_back_what_another_client_stored() {
    let minio = Server::minio();
    let (machine, local) = (&minio.machine, minio.machine.home.path().join("local"));
    let datasets = ["flat/{#2500}=0..2KB", "deep/{3}/{4}/{5}=1KB", "large=60MB"];
    Bucket::new(datasets.map(|text| text.parse().unwrap()).into()).copy_to(&local).unwrap();
    for name in ["a b", "a+b", "a%20b", "a#1", "é&<>", "end ", "Icon\r", "~=!'()"] {
        fs::write(local.join(name), name).unwrap();
    }
    succeeds(&mut minio.s5cmd(&["cp", "local/", "s3://data/my set/"]));

    let mount = || {
        let mut command = machine.feedfs("mount");
        command.args(["s3://data/my set", "my data", "--ttl", "0"]);
        command
    };
    fails(mount().args(["--region", "us-west-2"]), &format!("pass --region {REGION}"));
    fails(mount().env("AWS_SECRET_ACCESS_KEY", "wrong").env("AWS_REGION", REGION), "credentials were rejected");
    fails(mount().arg("--no-sign-request"), "access denied");
    fails(&mut machine.feedfs("mount s3://absent DIR"), "does not exist");
    succeeds(&mut mount());
    succeeds(machine.command("diff").args(["-r", "local", "my data"]));

    fs::write(local.join("large"), "replaced").unwrap();
    succeeds(&mut minio.s5cmd(&["cp", "local/large", "s3://data/my set/large"]));
    assert_eq!(fs::read(machine.path("large")).unwrap(), b"replaced");
}

#[test]
fn tls_takes_a_trusted_certificate() {
    let minio = Server::minio_with_tls();
    let machine = &minio.machine;
    fails(&mut machine.feedfs("mount s3://data DIR"), "--ca-bundle");
    fails(&mut machine.feedfs("mount s3://data DIR --ca-bundle certs/private.key"), "no PEM certificate");
    let _daemon = machine.daemon("s3://data DIR --ca-bundle certs/public.crt");
    fs::write(machine.path("f"), "over TLS").unwrap();
    succeeds(machine.feedfs("stage s3://data copy").env("AWS_CA_BUNDLE", "certs/public.crt"));
    assert_eq!(fs::read(machine.home.path().join("copy/f")).unwrap(), b"over TLS");
}
