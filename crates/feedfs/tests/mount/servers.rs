//! Real servers, each on loopback with one empty bucket named `data`, made-up credentials and no telemetry.

use std::process::{Command, Stdio};

use crate::harness::{Daemon, KEY, Machine, SECRET, eventually, free_port, succeeds, tool};

pub const REGION: &str = "eu-north-1";
pub const AZURE_ACCOUNT: &str = "madeup";
/// "made-up-secret" in base64.
pub const AZURE_KEY: &str = "bWFkZS11cC1zZWNyZXQ=";

pub struct Server {
    _server: Daemon,
    pub machine: Machine,
}

impl Server {
    fn start(machine: Machine, command: &mut Command, prepare: impl Fn(&Self) -> Command) -> Self {
        let child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let server = Self { _server: Daemon(child.expect("a server is missing; run scripts/test")), machine };
        eventually("the server is up", || prepare(&server).output().unwrap().status.success());
        server
    }

    pub fn s5cmd(&self, arguments: &[&str]) -> Command {
        let mut command = self.machine.command("s5cmd");
        command
            .args(["--retry-count", "0", "--no-verify-ssl", "--endpoint-url", &self.machine.endpoint])
            .args(arguments);
        command.env("AWS_REGION", REGION);
        command
    }

    pub fn minio() -> Self {
        Self::minio_on(Machine::new(format!("http://127.0.0.1:{}", free_port())))
    }

    pub fn minio_with_tls() -> Self {
        let machine = Machine::new(format!("https://127.0.0.1:{}", free_port()));
        let script = "mkdir certs && openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test \
                      -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false \
                      -keyout certs/private.key -out certs/public.crt";
        succeeds(machine.command("sh").args(["-c", script]));
        Self::minio_on(machine)
    }

    fn minio_on(machine: Machine) -> Self {
        let mut command = machine.command("minio");
        command
            .args([
                "server",
                "minio-data",
                "--quiet",
                "--certs-dir",
                "certs",
                "--address",
                machine.endpoint.rsplit('/').next().unwrap(),
            ])
            .envs([("MINIO_ROOT_USER", KEY), ("MINIO_ROOT_PASSWORD", SECRET), ("MINIO_SITE_REGION", REGION)])
            .envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_CALLHOME_ENABLE", "off")]);
        Self::start(machine, &mut command, |server| server.s5cmd(&["mb", "s3://data"]))
    }

    pub fn seaweedfs() -> Self {
        let port = free_port();
        let machine = Machine::new(format!("http://127.0.0.1:{port}"));
        let mut command = machine.command("weed");
        command.args([
            "server",
            "-dir=.",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-volume.max=100",
        ]);
        command.args(["-s3", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0", &format!("-s3.port={port}")]);
        let others = [
            "master.port",
            "master.port.grpc",
            "volume.port",
            "volume.port.grpc",
            "filer.port",
            "filer.port.grpc",
            "s3.port.grpc",
        ];
        command.args(others.map(|flag| format!("-{flag}={}", free_port())));
        Self::start(machine, &mut command, |server| server.s5cmd(&["mb", "s3://data"]))
    }

    pub fn azurite() -> Self {
        let port = free_port().to_string();
        let mut machine = Machine::new(format!("http://127.0.0.1:{port}/{AZURE_ACCOUNT}"));
        let connection =
            format!("AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY};BlobEndpoint={}", machine.endpoint);
        machine.variables.push(("AZURE_STORAGE_CONNECTION_STRING", connection));
        let mut command = machine.command("azurite-blob");
        command.args([
            "--blobHost",
            "127.0.0.1",
            "--blobPort",
            &port,
            "--disableTelemetry",
            "--skipApiVersionCheck",
            "--silent",
        ]);
        command.env("AZURITE_ACCOUNTS", format!("{AZURE_ACCOUNT}:{AZURE_KEY}"));
        Self::start(machine, &mut command, |server| server.azure_python("container.create_container()"))
    }

    /// Runs a line of Python with Microsoft's own client.
    pub fn azure_python(&self, line: &str) -> Command {
        let opening = "import os; from azure.storage.blob import *; container = ContainerClient.from_connection_string(\
                       os.environ['AZURE_STORAGE_CONNECTION_STRING'], 'data', retry_total=0)";
        let mut command = self.machine.command(&tool("clients/bin/python"));
        command.args(["-c", &format!("{opening}\n{line}")]);
        command
    }

    pub fn gcs_emulator() -> Self {
        let port = free_port().to_string();
        let machine = Machine::new(format!("http://127.0.0.1:{port}"));
        let mut command = machine.command(&tool("clients/bin/gcp-storage-emulator"));
        command.args(["start", "--host", "127.0.0.1", "--port", &port, "--in-memory", "--default-bucket", "data"]);
        Self::start(machine, &mut command, |server| {
            let mut command = server.machine.command(&tool("clients/bin/python"));
            command.args(["-c", &format!("import socket; socket.create_connection(('127.0.0.1', {port}))")]);
            command
        })
    }
}
