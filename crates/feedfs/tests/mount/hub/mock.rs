//! A Hugging Face Hub on loopback with one repository, and the second host that serves its large files.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use sha1::{Digest, Sha1};
use sha2::Sha256;

use crate::harness::Machine;
use crate::mock::Mock;

pub const TOKEN: &str = "hf_madeUpToken";
pub const SIGNATURE: &str = "made-up-signature";

pub type Files = BTreeMap<String, String>;
type Answer = (u16, String);

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Access {
    #[default]
    Public,
    Gated,
    Private,
}

/// What the second host does wrong.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    IgnoresRanges,
    ShiftsRanges,
    ChangesBytes,
    RefusesAll,
}

/// The limit on requests for files.
pub struct Window {
    pub limit: u64,
    pub used: u64,
    pub ends: Instant,
}

#[derive(Default)]
pub struct State {
    /// Such as `org/model` or `datasets/org/name`.
    repository: String,
    commits: BTreeMap<String, Files>,
    refs: BTreeMap<String, String>,
    pub page_size: usize,
    pub access: Access,
    pub token: String,
    pub fault: Option<Fault>,
    pub window: Option<Window>,
    /// How many requests got a 429.
    pub refusals: u64,
    /// Addresses that were signed at another count have expired.
    pub signing: u64,
}

pub struct Hub {
    pub site: Mock,
    pub cdn: Mock,
    pub state: Arc<Mutex<State>>,
}

/// Text in which no two ranges are the same.
pub fn content(seed: u64, length: usize) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    std::iter::repeat_with(|| random.alphanumeric()).take(length).collect()
}

fn is_large(path: &str) -> bool {
    path.ends_with(".bin")
}

fn header<'a>(request: &'a str, name: &str) -> Option<&'a str> {
    request.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
}

/// The path and the query.
fn target(request: &str) -> (&str, &str) {
    let target = request.split(' ').nth(1).unwrap();
    target.split_once('?').unwrap_or((target, ""))
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8().unwrap().into()
}

fn refusal(status: u16, code: &str) -> Answer {
    (status, format!("x-error-code: {code}\r\n\r\n"))
}

fn redirect(status: u16, to: &str) -> Answer {
    (status, format!("location: {to}\r\n\r\n"))
}

fn serve(request: &str, bytes: &str, fault: Option<Fault>) -> Answer {
    let bytes = if fault == Some(Fault::ChangesBytes) { &bytes.to_uppercase() } else { bytes };
    let range = header(request, "range").filter(|_| fault != Some(Fault::IgnoresRanges));
    let Some((first, last)) = range.and_then(|range| range.strip_prefix("bytes=")?.split_once('-')) else {
        return (200, format!("server: mock\r\n\r\n{bytes}"));
    };
    let shift = usize::from(fault == Some(Fault::ShiftsRanges));
    let [first, last] = [first, last].map(|at| at.parse::<usize>().unwrap().saturating_sub(shift));
    (206, format!("content-range: bytes {first}-{last}/{}\r\n\r\n{}", bytes.len(), &bytes[first..=last]))
}

fn entry(path: &str, bytes: &str) -> Value {
    let size = bytes.len();
    if is_large(path) {
        let lfs = json!({"oid": hex::encode(Sha256::digest(bytes)), "size": size, "pointerSize": 133});
        return json!({"type": "file", "path": path, "oid": "1".repeat(40), "size": 133, "lfs": lfs});
    }
    let oid = hex::encode(Sha1::digest(format!("blob {size}\0{bytes}")));
    json!({"type": "file", "path": path, "oid": oid, "size": size})
}

impl State {
    fn answer(&mut self, request: &str, cdn: &str) -> Answer {
        let (path, query) = target(request);
        if path.contains("/org/old-name/") {
            return redirect(307, &format!("{}?{query}", path.replace("old-name", "model")));
        }
        let is_known = header(request, "authorization") == Some(&format!("Bearer {}", self.token));
        if self.access == Access::Private && !is_known {
            return refusal(401, "RepoNotFound");
        }
        let is_barred = self.access == Access::Gated && !is_known;
        let kind = if self.repository.matches('/').count() == 1 { "models/" } else { "" };
        if let Some(rest) = path.strip_prefix(&format!("/api/{kind}{}/", self.repository)) {
            return match rest.split_once('/') {
                Some(("revision", name)) if !name.contains('/') => self.revision(&decoded(name)),
                Some(("tree", rest)) => self.tree(rest, query, &format!("{cdn}{path}")),
                None if rest == "auth-check" && is_barred => refusal(401, "GatedRepo"),
                None if rest == "auth-check" => (200, "OK".into()),
                _ => (400, String::new()),
            };
        }
        if is_barred {
            return refusal(401, "GatedRepo");
        }
        if let Some(rest) = path.strip_prefix("/api/resolve-cache/") {
            return serve(request, self.file(rest), None);
        }
        let Some(rest) = path.strip_prefix(&format!("/{}/resolve/", self.repository)) else {
            return refusal(401, "RepoNotFound");
        };
        let signed = format!("{cdn}/{rest}?{SIGNATURE}={}", self.signing);
        let cached = format!("/api/resolve-cache/{rest}");
        self.counted(if is_large(rest) { redirect(302, &signed) } else { redirect(307, &cached) })
    }

    fn counted(&mut self, (status, rest): Answer) -> Answer {
        let Some(window) = &mut self.window else { return (status, rest) };
        if window.ends <= Instant::now() {
            window.used = 0;
            window.ends = Instant::now() + Duration::from_secs(300);
        }
        window.used += 1;
        let limit = window.limit;
        let left = limit.saturating_sub(window.used);
        let seconds = (window.ends - Instant::now()).as_secs();
        let told = format!(
            "ratelimit: \"resolvers\";r={left};t={seconds}\r\n\
             ratelimit-policy: \"fixed window\";\"resolvers\";q={limit};w=300\r\n"
        );
        if window.used > limit {
            self.refusals += 1;
            return (429, told + "\r\n");
        }
        (status, told + &rest)
    }

    fn revision(&self, name: &str) -> Answer {
        let Some(sha) = self.refs.get(name) else { return refusal(404, "RevisionNotFound") };
        let gated = if self.access == Access::Gated { json!("manual") } else { json!(false) };
        let id = self.repository.trim_start_matches("datasets/").trim_start_matches("spaces/");
        (200, json!({"id": id, "sha": sha, "gated": gated, "lastModified": "2024-05-06T07:08:09.000Z"}).to_string())
    }

    /// As on the Hub, folders come before files. As on a mirror, the next page's address names another host.
    fn tree(&self, rest: &str, query: &str, elsewhere: &str) -> Answer {
        let (sha, folder) =
            rest.split_once('/').map_or((rest, String::new()), |(sha, path)| (sha, decoded(path) + "/"));
        let deep = query.contains("recursive=true");
        let is_shown = |path: &str| path.strip_prefix(&folder).is_some_and(|rest| deep || !rest.contains('/'));
        let files = &self.commits[sha];
        let mut folders: Vec<_> =
            files.keys().flat_map(|path| path.match_indices('/').map(|(at, _)| &path[..at])).collect();
        folders.sort();
        folders.dedup();
        let folders = folders.into_iter().filter(|path| is_shown(path));
        let mut entries: Vec<_> = folders.map(|path| json!({"type": "directory", "path": path, "size": 0})).collect();
        entries.extend(files.iter().filter(|(path, _)| is_shown(path)).map(|(path, bytes)| entry(path, bytes)));
        if entries.is_empty() {
            return refusal(404, "EntryNotFound");
        }
        let start = query.split_once("cursor=").map_or(0, |(_, cursor)| cursor.parse().unwrap());
        let end = entries.len().min(start + self.page_size);
        let page = json!(entries[start..end]);
        if end == entries.len() {
            return (200, page.to_string());
        }
        (200, format!("link: <{elsewhere}?recursive={deep}&cursor={end}>; rel=\"next\"\r\n\r\n{page}"))
    }

    /// By `COMMIT/PATH`. A branch's name would panic here.
    fn file(&self, name: &str) -> &str {
        let (sha, path) = name.split_once('/').unwrap();
        &self.commits[sha][&decoded(path)]
    }

    fn answer_as_cdn(&self, request: &str) -> Answer {
        let (path, query) = target(request);
        if query != format!("{SIGNATURE}={}", self.signing) || self.fault == Some(Fault::RefusesAll) {
            return (403, format!("{path}?{query} has expired"));
        }
        serve(request, self.file(&path[1..]), self.fault)
    }
}

impl Hub {
    /// `files` are its main branch. Those named `*.bin` are large files.
    pub fn start(repository: &str, files: &Files) -> (Self, Machine) {
        let state = State { repository: repository.into(), page_size: 1000, token: TOKEN.into(), ..State::default() };
        let state = Arc::new(Mutex::new(state));
        let shared = state.clone();
        let cdn = Mock::start(move |request| shared.lock().answer_as_cdn(request));
        let shared = state.clone();
        let elsewhere = cdn.url.clone();
        let site = Mock::start(move |request| shared.lock().answer(request, &elsewhere));
        let mut machine = Machine::new(site.url.clone());
        machine.variables.push(("HF_ENDPOINT", site.url.clone()));
        let hub = Self { site, cdn, state };
        hub.push("main", files);
        (hub, machine)
    }

    /// Returns the new commit.
    pub fn push(&self, branch: &str, files: &Files) -> String {
        let mut state = self.state.lock();
        let sha = hex::encode(Sha1::digest(state.commits.len().to_string()));
        state.commits.insert(sha.clone(), files.clone());
        state.refs.extend([(branch.into(), sha.clone()), (sha.clone(), sha.clone())]);
        sha
    }

    /// How many requests to the Hub itself have had this in them.
    pub fn asked(&self, text: &str) -> usize {
        self.site.requests.lock().iter().filter(|request| request.contains(text)).count()
    }
}
