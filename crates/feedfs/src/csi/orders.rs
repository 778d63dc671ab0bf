//! What the plugin asks of the mounter, as one JSON document each way on a socket that only root can open.
//!
//! A new plugin meets an old mounter until its node is drained, so fields may be added here but not changed.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

const LONGEST_DOCUMENT: u64 = 8 << 20;

#[derive(Deserialize, Serialize)]
pub struct Order {
    pub target: PathBuf,
    pub action: Action,
}

#[derive(Deserialize, Serialize)]
pub enum Action {
    /// If it is mounted already, only its files are brought up to date.
    Mount(Volume),
    Unmount,
    Check,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Volume {
    pub namespace: String,
    pub pod: String,
    pub source: String,
    pub flags: Vec<String>,
    pub is_cached: bool,
    /// None leaves it to the mounter.
    pub index_bytes: Option<u64>,
    pub transfer_bytes: Option<u64>,
    pub variables: BTreeMap<String, String>,
    /// These are put in the daemon's working folder.
    pub files: BTreeMap<String, String>,
}

impl Volume {
    pub fn is_read_only(&self) -> bool {
        self.flags.iter().any(|flag| flag == "--read-only")
    }
}

/// How an order does not fit what is on its target.
#[derive(Deserialize, Serialize)]
pub enum Mismatch {
    NotPublished,
    /// It is published already, and is read-only or not in the other way.
    OtherAccess,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Health {
    #[serde(default)]
    pub mismatch: Option<Mismatch>,
    pub problem: Option<String>,
    pub cached_bytes: u64,
    pub cache_capacity_bytes: u64,
}

/// A socket that an earlier process left would block its name.
pub fn listen(path: &Path) -> anyhow::Result<UnixListener> {
    let listen = || {
        std::fs::create_dir_all(path.with_file_name(""))?;
        let _ = std::fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o600)).map(|()| listener)
    };
    listen().with_context(|| format!("cannot listen on {}", path.display()))
}

pub async fn send(stream: &mut UnixStream, document: &impl Serialize) -> anyhow::Result<()> {
    stream.write_all(&serde_json::to_vec(document)?).await?;
    Ok(stream.shutdown().await?)
}

pub async fn receive<T: DeserializeOwned>(stream: &mut UnixStream) -> anyhow::Result<T> {
    let mut text = Vec::new();
    stream.take(LONGEST_DOCUMENT).read_to_end(&mut text).await?;
    // The parser's own error may quote a secret.
    serde_json::from_slice(&text).ok().context("the plugin and the mounter do not understand each other")
}

pub async fn ask(socket: &Path, order: Order) -> anyhow::Result<Health> {
    let mut stream = UnixStream::connect(socket).await.context("the feedfs mounter is not running on this node")?;
    send(&mut stream, &order).await?;
    receive::<Result<Health, String>>(&mut stream).await?.map_err(anyhow::Error::msg)
}
