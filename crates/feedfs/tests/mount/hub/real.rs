//! A small public model on the real Hub, read with no token.

use super::unmount;
use crate::harness::{Machine, files_below, succeeds};
use crate::python;

const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";
/// How this machine reaches the internet.
const NETWORK: [&str; 7] =
    ["SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"];
const DOWNLOADS: [&str; 3] = ["HF_HUB_DISABLE_XET", "HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"];

fn online() -> Machine {
    let mut machine = Machine::new("http://127.0.0.1:1".into());
    let inherited = NETWORK.into_iter().chain(DOWNLOADS).filter_map(|name| Some((name, std::env::var(name).ok()?)));
    machine.variables.extend(inherited);
    machine.variables.push(("HF_HUB_DISABLE_TELEMETRY", "1".into()));
    machine
}

#[test]
fn a_mount_shows_the_bytes_that_staging_has_checked_against_the_hubs_hashes() {
    let machine = online();
    let wanted = "--exclude * --include *.json --include model.safetensors";
    succeeds(&mut machine.feedfs(&format!("stage hf://{MODEL} copy {wanted}")));
    succeeds(&mut machine.feedfs(&format!("mount hf://{MODEL} DIR")));
    let copy = machine.home.path().join("copy");
    let mut paths = files_below(&copy);
    paths.retain(|path| !path.starts_with(".feedfs"));
    assert!(["model.safetensors", "1_Pooling/config.json"].iter().all(|path| paths.contains(&path.to_string())));
    for path in paths {
        assert!(std::fs::read(machine.path(&path)).unwrap() == std::fs::read(copy.join(&path)).unwrap(), "{path}");
    }
    unmount(&machine);
}

#[test]
fn from_pretrained_loads_the_same_model_from_a_mount_as_from_the_hub() {
    let machine = online();
    python::run(&machine, "hub/pretrained.py");
    assert!(!machine.is_mounted());
}
