//! The control socket, over which commands talk to a mount's daemon. Each message is one line of JSON.
//!
//! The socket has a random name, which the mount shows as a link. It serves only the mount's owner and root.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use feedfs_core::Kept;
use feedfs_core::filter::{Filter, Rule};
use feedfs_core::fs::{Expected, Fs, Ino, Publication};
use feedfs_core::prefetch::Progress;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixListener;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::watch;

use crate::fuse::CONTROL_LINK;
use crate::monitor::{Monitor, Report};

pub const LONGEST_REQUEST: u64 = 2 << 30;
const OTHER_VERSION: &str = "the mount runs another version of feedfs";
const REPORT_EVERY: Duration = Duration::from_millis(100);

/// Paths are below the mount's root.
#[derive(Deserialize, Serialize)]
pub enum Request {
    Warm { paths: Vec<String>, rules: Vec<Rule> },
    Order { paths: Vec<String> },
    Ranges(Vec<Expected>),
    Drain,
    Status,
    ListKept,
    PublishKept { id: String, how: Publication },
    DiscardKept { id: String },
}

#[derive(Deserialize, Serialize)]
pub enum Reply {
    Working(Progress),
    Done(Progress),
    Status(Box<Report>),
    Kept(Vec<Kept>),
    /// The path in the mount.
    Published(String),
    Failed(String),
}

pub struct Server {
    pub name: String,
    listener: UnixListener,
}

impl Server {
    pub fn bind() -> std::io::Result<Self> {
        let name = format!("feedfs-{:032x}", fastrand::u128(..));
        Ok(Self { listener: UnixListener::bind(format!("\0{name}"))?, name })
    }

    pub async fn serve(self, monitor: Arc<Monitor>) {
        let owner = rustix::process::getuid().as_raw();
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) if stream.peer_cred().is_ok_and(|peer| [0, owner].contains(&peer.uid())) => {
                    tokio::spawn(converse(stream, monitor.clone()));
                }
                Ok(_) => {}
                Err(_) => tokio::time::sleep(REPORT_EVERY).await,
            }
        }
    }
}

async fn converse(stream: tokio::net::UnixStream, monitor: Arc<Monitor>) -> anyhow::Result<()> {
    let (reader, mut writer) = stream.into_split();
    let (mut reader, mut line) = (tokio::io::BufReader::new(reader.take(LONGEST_REQUEST)), String::new());
    reader.read_line(&mut line).await?;
    let (report, mut progress) = watch::channel(None);
    let reporting = async {
        while progress.changed().await.is_ok() {
            let latest = progress.borrow_and_update().clone();
            send(&mut writer, &Reply::Working(latest.unwrap_or_default())).await?;
            tokio::time::sleep(REPORT_EVERY).await;
        }
        anyhow::Ok(())
    };
    let outcome = tokio::select! {
        outcome = carry_out(&monitor, line, &report) => outcome,
        ended = reporting => return ended,
        // The command was interrupted, so its work stops too.
        _ = reader.fill_buf() => return Ok(()),
    };
    send(&mut writer, &outcome.unwrap_or_else(|error| Reply::Failed(format!("{error:#}")))).await
}

async fn send(writer: &mut OwnedWriteHalf, reply: &Reply) -> anyhow::Result<()> {
    Ok(writer.write_all((serde_json::to_string(reply)? + "\n").as_bytes()).await?)
}

async fn carry_out(monitor: &Monitor, line: String, report: &watch::Sender<Option<Progress>>) -> anyhow::Result<Reply> {
    let fs = &monitor.fs;
    let request = serde_json::from_str(&line).context(OTHER_VERSION)?;
    drop(line);
    Ok(Reply::Done(match request {
        Request::Status => return Ok(Reply::Status(Box::new(monitor.report().await))),
        Request::Warm { paths, rules } => {
            let (filter, mut files) = (Filter::new(&rules)?, Vec::new());
            for path in paths {
                files.extend(fs.select(&path, &filter).await.with_context(|| format!("cannot list {path:?}"))?);
            }
            let brief = |progress: &Progress| Progress { failures: Vec::new(), ..*progress };
            fs.warm(files, |progress| drop(report.send_replace(Some(brief(progress))))).await
        }
        Request::ListKept => return Ok(Reply::Kept(fs.kept())),
        Request::PublishKept { id, how } => return Ok(Reply::Published(fs.publish_kept(&id, how).await?)),
        Request::DiscardKept { id } => fs.discard_kept(&id).await.map(|()| Progress::default())?,
        Request::Drain => Progress { failures: fs.drain().await, ..Progress::default() },
        Request::Order { paths } => announce(fs, paths.into_iter().map(Expected::from).collect()).await?,
        Request::Ranges(order) => announce(fs, order).await?,
    }))
}

async fn announce(fs: &Fs, order: Vec<Expected>) -> anyhow::Result<Progress> {
    let files = order.len() as u64;
    let failures = fs.announce(Ino::ROOT, order).await?;
    Ok(Progress { files, files_done: files - failures.len() as u64, failures, ..Progress::default() })
}

pub struct Client(BufReader<UnixStream>);

fn link(root: &Path) -> std::io::Result<PathBuf> {
    root.join(OsStr::from_bytes(CONTROL_LINK)).read_link()
}

/// The root of the feedfs mount that holds a real path.
pub fn mount_root(path: &Path) -> Option<&Path> {
    path.ancestors().find(|folder| link(folder).is_ok())
}

impl Client {
    pub fn connect(root: &Path) -> anyhow::Result<Self> {
        let connect = || UnixStream::connect_addr(&SocketAddr::from_abstract_name(link(root)?.as_os_str().as_bytes())?);
        let unreachable =
            || format!("cannot reach the daemon of {}; run this where it was mounted, as its owner", root.display());
        Ok(Self(BufReader::new(connect().with_context(unreachable)?)))
    }

    pub fn ask(self, request: &Request, report: impl FnMut(&Progress)) -> anyhow::Result<Progress> {
        let Reply::Done(done) = self.exchange(request, report)? else { bail!(OTHER_VERSION) };
        Ok(done)
    }

    pub fn status(self) -> anyhow::Result<Report> {
        let Reply::Status(report) = self.exchange(&Request::Status, |_| {})? else { bail!(OTHER_VERSION) };
        Ok(*report)
    }

    pub fn kept(self) -> anyhow::Result<Vec<Kept>> {
        let Reply::Kept(kept) = self.exchange(&Request::ListKept, |_| {})? else { bail!(OTHER_VERSION) };
        Ok(kept)
    }

    pub fn publish_kept(self, id: &str, how: Publication) -> anyhow::Result<String> {
        let request = Request::PublishKept { id: id.into(), how };
        let Reply::Published(path) = self.exchange(&request, |_| {})? else { bail!(OTHER_VERSION) };
        Ok(path)
    }

    fn exchange(mut self, request: &Request, mut report: impl FnMut(&Progress)) -> anyhow::Result<Reply> {
        let line = serde_json::to_string(request)? + "\n";
        ensure!(line.len() as u64 <= LONGEST_REQUEST, "the list of paths is longer than {} GiB", LONGEST_REQUEST >> 30);
        self.0.get_mut().write_all(line.as_bytes())?;
        for line in self.0.lines() {
            match serde_json::from_str(&line?)? {
                Reply::Working(progress) => report(&progress),
                Reply::Failed(reason) => bail!(reason),
                last => return Ok(last),
            }
        }
        bail!("the mount ended before it had finished")
    }

    /// Returns when the daemon has exited, or after `patience`.
    pub fn wait_for_exit(mut self, patience: Duration) {
        let _ = self.0.get_ref().set_read_timeout(Some(patience));
        let _ = self.0.fill_buf();
    }
}
