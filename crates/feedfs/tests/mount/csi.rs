//! The CSI driver's mounter, asked as its plugin would ask it. `scripts/test-kubernetes` has the rest, on a real kubelet.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::harness::{Daemon, Machine, eventually, is_root, names, simulated};

const SOCKET: &str = "kubelet/plugins/csi.feedfs/mounter.sock";

pub fn start_mounter(machine: &Machine) -> Daemon {
    let home = machine.home.path();
    let mut command = machine.feedfs("csi --mounter --kubelet-dir kubelet --state-dir");
    let mounter = Daemon(command.arg(home.join("state")).stderr(Stdio::null()).spawn().unwrap());
    eventually("it listens", || home.join(SOCKET).exists());
    mounter
}

/// For the volume on the machine's folder to mount on.
pub fn order(machine: &Machine, action: Value) -> Value {
    let home = machine.home.path();
    let mut stream = UnixStream::connect(home.join(SOCKET)).unwrap();
    stream.write_all(json!({"target": home.join("my data"), "action": action}).to_string().as_bytes()).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    let reply: Value = serde_json::from_reader(stream).unwrap();
    assert!(reply["Ok"].is_object(), "{reply}");
    reply["Ok"].clone()
}

#[test]
fn a_volume_whose_daemon_died_stays_unhealthy_until_it_is_unpublished() {
    if !is_root() {
        return;
    }
    let (sim, machine) = simulated(&["{2}=10"]);
    sim.set_profile(feedfs_sim::Profile::Minimal);
    let mounter = start_mounter(&machine);
    let ask = |action| order(&machine, action);
    let publish = |flag: &str| {
        let flags = ["--no-sign-request", "--endpoint-url", &machine.endpoint, flag];
        ask(json!({"Mount": {
            "namespace": "team", "pod": "job", "source": "s3://sim", "flags": flags, "is_cached": false,
            "variables": {"AWS_EC2_METADATA_DISABLED": "true"}, "files": {},
        }}))
    };
    let health = || ask(json!("Check"));

    assert_eq!(health()["mismatch"], "NotPublished");
    publish("--read-only");
    assert_eq!((&health()["problem"], &health()["mismatch"]), (&Value::Null, &Value::Null));
    assert_eq!(publish("--noexec")["mismatch"], "OtherAccess");

    let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", mounter.0.id())).unwrap();
    kill_process(Pid::from_raw(children.trim().parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    let problem = || health()["problem"].as_str().unwrap_or("").to_owned();
    eventually("the death is noticed", || problem().contains("has ended"));
    publish("--read-only");
    assert!(names(&machine.path("")).len() == 2 && problem().contains("restart the pod"));

    ask(json!("Unmount"));
    assert_eq!(health()["mismatch"], "NotPublished");
}
