//! Against a real server, which checks signatures and regions. s5cmd fills it.

use std::fs;
use std::net::TcpListener;
use std::process::{Command, Stdio};

use feedfs_sim::Bucket;

use crate::harness::{Daemon, KEY, Machine, SECRET, eventually, fails, succeeds};

const REGION: &str = "eu-north-1";

pub struct Minio {
    _server: Daemon,
    pub machine: Machine,
}

impl Minio {
    pub fn start() -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let machine = Machine::new(format!("http://{address}"));
        let server = machine
            .command("minio")
            .args(["server", "minio-data", "--quiet", "--address", &address.to_string()])
            .envs([("MINIO_ROOT_USER", KEY), ("MINIO_ROOT_PASSWORD", SECRET), ("MINIO_SITE_REGION", REGION)])
            .envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_CALLHOME_ENABLE", "off")])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        let minio = Self { _server: Daemon(server.expect("minio is not on PATH; run scripts/test")), machine };
        eventually("MinIO is up", || minio.s5cmd(&["mb", "s3://data"]).output().unwrap().status.success());
        minio
    }

    pub fn s5cmd(&self, arguments: &[&str]) -> Command {
        let mut command = self.machine.command("s5cmd");
        command.args(["--retry-count", "0", "--endpoint-url", &self.machine.endpoint]).args(arguments);
        command.env("AWS_REGION", REGION);
        command
    }
}

#[test]
fn minio_reads_back_what_another_client_stored() {
    let minio = Minio::start();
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
