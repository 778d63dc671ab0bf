//! The folder that a bucket is mounted on, as the kernel's mount table shows it.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

/// A pager, or a child that was forked a moment ago, lets go of its files a little after the job has.
const BUSY_PATIENCE: Duration = Duration::from_millis(500);
const KIND: &str = "fuse.feedfs";

pub struct Mountpoint {
    pub path: PathBuf,
}

#[derive(Clone, Copy, PartialEq)]
pub enum When {
    Unused,
    /// Programs that have files open keep them until the daemon ends.
    Now,
}

struct Listed {
    path: PathBuf,
    kind: String,
    options: String,
}

fn mount_table() -> anyhow::Result<Vec<Listed>> {
    let table = std::fs::read("/proc/self/mounts").context("cannot read the mount table")?;
    let parse = |line: &[u8]| {
        let mut fields = line.split(|byte| *byte == b' ').skip(1);
        // A backslash is always followed by three octal digits.
        let mut pieces = fields.next()?.split(|byte| *byte == b'\\');
        let mut path = pieces.next()?.to_vec();
        for piece in pieces {
            let (digits, rest) = piece.split_at_checked(3)?;
            path.push(u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok()?);
            path.extend(rest);
        }
        let mut text = || Some(String::from_utf8_lossy(fields.next()?).into_owned());
        Some(Listed { path: OsString::from_vec(path).into(), kind: text()?, options: text()? })
    };
    Ok(table.split(|byte| *byte == b'\n').filter_map(parse).collect())
}

impl Mountpoint {
    pub fn new(folder: &Path) -> anyhow::Result<Self> {
        // Without a trailing slash, resolving the path asks nothing of a daemon that may be dead.
        let path = folder.components().collect::<PathBuf>().canonicalize();
        Ok(Self { path: path.with_context(|| format!("cannot use the folder {}", folder.display()))? })
    }

    /// The topmost file system that is mounted here.
    fn listed(&self) -> anyhow::Result<Option<Listed>> {
        Ok(mount_table()?.into_iter().rfind(|listed| listed.path == self.path))
    }

    fn kind(&self) -> anyhow::Result<Option<String>> {
        Ok(self.listed()?.map(|listed| listed.kind))
    }

    /// Whether this user mounted it, or is root.
    pub fn is_ours(&self) -> anyhow::Result<bool> {
        let user = rustix::process::getuid();
        let is_own =
            |listed: Listed| listed.options.split(',').any(|option| option == format!("user_id={}", user.as_raw()));
        Ok(user.is_root() || self.listed()?.is_none_or(is_own))
    }

    /// Every feedfs mount that this process can see.
    pub fn all() -> anyhow::Result<Vec<Self>> {
        Ok(mount_table()?
            .into_iter()
            .filter(|listed| listed.kind == KIND)
            .map(|listed| Self { path: listed.path })
            .collect())
    }

    pub fn is_feedfs(&self) -> anyhow::Result<bool> {
        Ok(self.kind()?.as_deref() == Some(KIND))
    }

    pub fn is_dead(&self) -> bool {
        matches!(rustix::fs::statfs(&self.path), Err(Errno::NOTCONN))
    }

    /// Makes sure that the folder can be mounted on, and detaches a mount whose daemon has died.
    pub fn claim(&self) -> anyhow::Result<()> {
        let path = self.path.display();
        while let Some(kind) = self.kind()?.filter(|kind| kind.starts_with("fuse")) {
            let remedy = if kind == KIND { "feedfs unmount" } else { "fusermount3 -u" };
            ensure!(
                self.is_dead(),
                "{path} is busy: it is already a mount ({kind}); run `{remedy}` on it, or choose another folder"
            );
            tracing::warn!("detaching the dead mount on {path}");
            self.unmount(When::Now)?;
        }
        if self.path.read_dir().with_context(|| format!("cannot mount on {path}"))?.next().is_some() {
            tracing::warn!("{path} is not empty; its files are hidden until it is unmounted");
        }
        Ok(())
    }

    pub fn unmount(&self, when: When) -> anyhow::Result<()> {
        let path = self.path.display();
        let began = Instant::now();
        while let Some(complaint) = self.try_to_unmount(when)? {
            ensure!(complaint.contains("busy"), "cannot unmount {path}: {complaint}");
            ensure!(
                began.elapsed() < BUSY_PATIENCE,
                "{path} is busy; close the files in it and leave it (`fuser -vm` shows who is there), then try again"
            );
            std::thread::sleep(BUSY_PATIENCE / 10);
        }
        Ok(())
    }

    /// Returns what went wrong, if anything did.
    fn try_to_unmount(&self, when: When) -> anyhow::Result<Option<String>> {
        let (flags, option) =
            if when == When::Now { (UnmountFlags::DETACH, "-uz") } else { (UnmountFlags::empty(), "-u") };
        match rustix::mount::unmount(&self.path, flags) {
            Err(Errno::PERM) => {
                let helper =
                    Command::new("fusermount3").args([option, "--"]).arg(&self.path).env("LC_ALL", "C").output();
                let output = helper.context("cannot run fusermount3, which is in the package fuse3")?;
                Ok((!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).trim().to_owned()))
            }
            outcome => Ok(outcome.err().map(|error| error.to_string())),
        }
    }
}
