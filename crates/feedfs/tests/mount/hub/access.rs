//! Where the token comes from, and where it goes.

use serde_json::json;

use super::mock::{Access, Hub, SIGNATURE, TOKEN};
use super::{files, holds_just, model, unmount};
use crate::csi::{order, start_mounter};
use crate::harness::{Machine, fails, is_root, status, succeeds};
use crate::mock::Mock;

fn write(machine: &Machine, path: &str, bytes: impl AsRef<[u8]>) {
    let path = machine.home.path().join(path);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, bytes).unwrap();
}

#[test]
fn a_gated_repository_takes_a_token_which_only_the_hub_sees() {
    let (hub, mut machine) = Hub::start("org/model", &model());
    hub.state.lock().access = Access::Gated;
    hub.state.lock().page_size = 2;
    let advice = format!("is gated; ask for access at {}/org/model, and then set HF_TOKEN", hub.site.url);
    fails(&mut machine.feedfs("mount hf://org/model DIR"), &advice);
    fails(machine.feedfs("stage hf://org/model copy").env("HF_TOKEN", "hf_other"), "the token from HF_TOKEN");

    machine.variables.push(("HF_TOKEN", TOKEN.into()));
    let mut said = succeeds(&mut machine.feedfs("mount hf://org/model DIR --log-level debug"));
    holds_just(&machine.path(""), &model());
    said += &status(&machine).to_string();
    unmount(&machine);
    said += &succeeds(&mut machine.feedfs("check hf://org/model --json"));
    said += &machine.log();
    assert!(!said.contains(TOKEN) && !said.contains(SIGNATURE), "{said}");
    let elsewhere = hub.cdn.requests.lock().concat();
    assert!(elsewhere.contains("weights.bin") && !elsewhere.contains(TOKEN) && !elsewhere.contains("authorization"));
}

#[test]
fn the_token_is_found_where_the_hubs_own_client_finds_it() {
    let (hub, mut machine) = Hub::start("org/model", &files(&[("a", 1)]));
    let sent = |machine: &Machine, flags: &str| {
        hub.site.requests.lock().clear();
        succeeds(&mut machine.feedfs(&format!("stage hf://org/model copy --dry-run {flags}")));
        hub.site.last().lines().find_map(|line| Some(line.strip_prefix("authorization: Bearer ")?.to_owned()))
    };
    assert_eq!(sent(&machine, ""), None);
    write(&machine, ".cache/huggingface/token", "usual\n");
    assert_eq!(sent(&machine, "").unwrap(), "usual");

    write(&machine, "xdg/huggingface/token", "\u{feff}xdg\r\n");
    write(&machine, "own/token", b"\xff\xfeo\0w\0n\0\r\0\n\0");
    write(&machine, "named", " named \n\n");
    let each_outranks_the_last = [
        ("XDG_CACHE_HOME", "xdg", "xdg"),
        ("HF_HOME", "~/own", "own"),
        ("HF_TOKEN_PATH", "$HOME/named", "named"),
        ("HUGGING_FACE_HUB_TOKEN", "old", "old"),
        ("HF_TOKEN", "new\n", "new"),
    ];
    for (variable, value, expected) in each_outranks_the_last {
        machine.variables.push((variable, value.into()));
        assert_eq!(sent(&machine, "").unwrap(), expected);
    }
    assert_eq!(sent(&machine, "--no-sign-request"), None);
    machine.variables.push(("HF_HUB_DISABLE_IMPLICIT_TOKEN", "true".into()));
    assert_eq!(sent(&machine, ""), None);
}

#[test]
fn a_file_with_more_than_a_token_is_refused_and_not_shown() {
    let (hub, machine) = Hub::start("org/model", &files(&[("a", 1)]));
    write(&machine, ".cache/huggingface/token", format!("export HF_TOKEN={TOKEN}\n"));
    let output = machine.feedfs("stage hf://org/model copy").output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(said.contains("huggingface/token must hold one token") && !said.contains(TOKEN), "{said}");
    assert_eq!(hub.asked(""), 0);
}

#[test]
fn a_mount_goes_on_after_a_new_login() {
    let small = files(&[("a", 10)]);
    let (hub, machine) = Hub::start("org/model", &small);
    hub.state.lock().access = Access::Private;
    write(&machine, ".cache/huggingface/token", TOKEN);
    succeeds(&mut machine.feedfs("mount hf://org/model DIR"));
    hub.state.lock().token = "hf_next".into();
    write(&machine, ".cache/huggingface/token", "hf_next");
    holds_just(&machine.path(""), &small);
    unmount(&machine);
}

#[test]
fn an_endpoint_that_points_to_another_is_not_followed() {
    let (hub, machine) = Hub::start("org/model", &files(&[("a", 1)]));
    let moved = format!("location: {}/api/models/org/model/revision/main\r\n\r\n", hub.site.url);
    let mirror = Mock::start(move |_| (308, moved.clone()));
    let mut staging = machine.feedfs(&format!("stage hf://org/model copy --endpoint-url {}", mirror.url));
    fails(staging.env("HF_TOKEN", TOKEN), &format!("points to {}; if you trust that", hub.site.url));
    assert!(mirror.last().contains(TOKEN) && hub.asked("") == 0);
}

#[test]
fn a_volume_has_its_own_token_and_never_the_nodes() {
    if !is_root() {
        return;
    }
    let small = files(&[("a", 10)]);
    let (hub, mut machine) = Hub::start("org/model", &small);
    write(&machine, ".cache/huggingface/token", "hf_ofTheNode");
    machine.variables.push(("HF_TOKEN", "hf_ofTheNode".into()));
    machine.variables.push(("HF_HOME", format!("{}/.cache/huggingface", machine.home.path().display())));
    let _mounter = start_mounter(&machine);
    for (access, variables) in [(Access::Public, json!({})), (Access::Private, json!({"HF_TOKEN": TOKEN}))] {
        hub.state.lock().access = access;
        let volume = json!({
            "namespace": "team", "pod": "job", "source": "hf://org/model/", "flags": ["--endpoint-url", hub.site.url],
            "is_cached": false, "variables": variables, "files": {},
        });
        order(&machine, json!({"Mount": volume}));
        holds_just(&machine.path(""), &small);
        order(&machine, json!("Unmount"));
    }
    assert_eq!(hub.asked("hf_ofTheNode"), 0);
}
