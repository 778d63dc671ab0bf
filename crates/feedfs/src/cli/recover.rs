//! `feedfs recover`.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use feedfs_core::fs::Publication;
use feedfs_core::policy::text::marked_folder;
use feedfs_core::{Kept, KeptState, Recovered, shown};

use super::size;
use crate::control::{Client, Request, mount_root};
use crate::fuse::Mountpoint;
use crate::settings::state_folder;

/// This many digits of an id are shown.
const SHORT_ID: usize = 8;

#[derive(clap::Args)]
pub struct Recover {
    /// A mount, or the --staging-dir of one [default: your mounts, and the default staging folder]
    dir: Option<PathBuf>,
    /// Publish this file through the mount DIR. "all" is every whole one
    #[arg(long, value_name = "ID", requires = "dir", conflicts_with = "discard")]
    publish: Vec<String>,
    /// Replace the object even if that has changed since, or this file is unfinished
    #[arg(long, requires = "publish")]
    force: bool,
    /// Publish it under this new path in the mount
    #[arg(long = "as", value_name = "PATH", requires = "publish", conflicts_with = "force")]
    new_path: Option<String>,
    /// Delete this file. "all" is every one
    #[arg(long, value_name = "ID")]
    discard: Vec<String>,
    /// List them as one JSON object a line
    #[arg(long, conflicts_with_all = ["publish", "discard"])]
    json: bool,
}

/// Where kept files can be reached.
enum Place {
    Mount(PathBuf),
    Folder(Recovered),
}

impl Place {
    fn kept(&self) -> anyhow::Result<Vec<Kept>> {
        match self {
            Self::Mount(root) => Client::connect(root)?.kept(),
            Self::Folder(recovered) => Ok(recovered.list()),
        }
    }
}

fn name(kept: &Kept) -> String {
    kept.key.as_ref().map_or("an unknown key".into(), |key| format!("{key:?}"))
}

pub fn listing(all: &[Kept]) -> String {
    let entry = |kept: &Kept| {
        let size = size(kept.bytes);
        let state = match kept.state {
            KeptState::Whole => format!("whole, {size}"),
            KeptState::Unfinished => format!("unfinished, {size}"),
            KeptState::Unknown => format!("perhaps unfinished, {size}"),
            KeptState::Dropped => "dropped, to make room for later writes".into(),
            KeptState::Rename => "the keys of a rename that was not finished".into(),
        };
        let holes =
            if kept.has_holes && kept.state != KeptState::Dropped { ", with holes that publishing fills" } else { "" };
        let id: String = kept.id.escape_debug().take(SHORT_ID).collect();
        format!("{id}  {}: {state}{holes}\n{:SHORT_ID$}  {}\n", name(kept), "", shown(&kept.path))
    };
    all.iter().map(entry).collect()
}

impl Recover {
    pub fn run(self) -> anyhow::Result<()> {
        let places = self.places()?;
        let mut found: Vec<(Kept, &Place)> = Vec::new();
        for place in &places {
            for kept in place.kept()? {
                if !found.iter().any(|(known, _)| known.id == kept.id) {
                    found.push((kept, place));
                }
            }
        }
        if !self.publish.is_empty() {
            return self.publish(&select(&found, &self.publish, |kept| kept.state == KeptState::Whole)?);
        }
        for (kept, place) in select(&found, &self.discard, |_| true)? {
            match place {
                Place::Mount(root) => {
                    drop(Client::connect(root)?.ask(&Request::DiscardKept { id: kept.id.clone() }, |_| {})?)
                }
                Place::Folder(recovered) => {
                    recovered.discard(&kept.id).with_context(|| format!("cannot delete {}", shown(&kept.path)))?
                }
            }
            println!("discarded {}", name(kept));
        }
        let all: Vec<_> = found.into_iter().map(|(kept, _)| kept).collect();
        if self.json {
            all.iter().try_for_each(|kept| serde_json::to_string(kept).map(|line| println!("{line}")))?;
        } else if all.is_empty() {
            println!("Nothing is kept for recovery.");
        } else if self.discard.is_empty() {
            print!("{}", listing(&all));
        }
        Ok(())
    }

    fn places(&self) -> anyhow::Result<Vec<Place>> {
        let folder = |path: PathBuf| {
            Recovered::open(&path).map(Place::Folder).with_context(|| format!("cannot read {}", path.display()))
        };
        let Some(dir) = &self.dir else {
            let mounts =
                Mountpoint::all()?.into_iter().map(|at| Place::Mount(at.path)).filter(|mount| mount.kept().is_ok());
            return mounts.map(Ok).chain(state_folder().map(folder)).collect();
        };
        let real = dir.canonicalize().with_context(|| format!("cannot open {}", dir.display()))?;
        ensure!(
            !Mountpoint { path: real.clone() }.is_dead(),
            "the daemon of {} has ended; mount it again",
            dir.display()
        );
        ensure!(real.is_dir(), "{} is not a folder", dir.display());
        let Some(root) = mount_root(&real) else {
            ensure!(
                self.publish.is_empty(),
                "{} is not a mount; mount the bucket, and name that folder",
                dir.display()
            );
            return Ok(vec![folder(real)?]);
        };
        Ok(vec![Place::Mount(root.into())])
    }

    fn publish(&self, chosen: &[&(Kept, &Place)]) -> anyhow::Result<()> {
        ensure!(!chosen.is_empty(), "no whole file is kept; an unfinished one is published only when you name it");
        ensure!(self.new_path.is_none() || chosen.len() == 1, "--as takes one file");
        let mut failures: Vec<&Kept> = Vec::new();
        let mut markers_last = chosen.to_vec();
        markers_last.sort_by_key(|(kept, _)| kept.key.as_deref().and_then(marked_folder).is_some());
        for (kept, place) in markers_last {
            let Place::Mount(root) = place else { unreachable!("only a mount is asked to publish") };
            let how = match &self.new_path {
                Some(path) => Publication::Renamed(path_in_mount(root, path)),
                None if self.force => Publication::Forced,
                None => Publication::Careful,
            };
            // Their order is not that of their writing, so the older could end up on top.
            let has_rival = chosen.iter().any(|(other, _)| other.key == kept.key && other.id != kept.id);
            let is_below =
                |folder| failures.iter().filter_map(|failed| failed.key.as_ref()).any(|key| key.starts_with(folder));
            let outcome = if kept.key.as_deref().and_then(marked_folder).is_some_and(is_below) {
                Err(anyhow::anyhow!("it would say that its folder is complete"))
            } else if has_rival {
                Err(anyhow::anyhow!("several files were meant for that key; choose one by its id"))
            } else {
                Client::connect(root)?.publish_kept(&kept.id, how)
            };
            match outcome {
                Ok(path) => println!("published {path:?}"),
                Err(error) => {
                    eprintln!("cannot publish {}: {error:#}", name(kept));
                    failures.push(kept);
                }
            }
        }
        ensure!(
            failures.is_empty(),
            "what failed is still kept; --as gives it another name, and --force replaces the object"
        );
        Ok(())
    }
}

/// Takes `./a` and `MOUNT/a` for `a`.
fn path_in_mount(root: &Path, path: &str) -> String {
    let path = Path::new(path);
    let below = path.strip_prefix(root).or_else(|_| path.strip_prefix(".")).unwrap_or(path);
    below.to_string_lossy().into()
}

/// Each word is "all", the start of an id, or a key.
fn select<'a, T>(
    found: &'a [(Kept, T)],
    words: &[String],
    is_in_all: fn(&Kept) -> bool,
) -> anyhow::Result<Vec<&'a (Kept, T)>> {
    let names =
        |kept: &Kept, word: &str| (word.len() >= 4 && kept.id.starts_with(word)) || kept.key.as_deref() == Some(word);
    for word in words.iter().filter(|word| *word != "all") {
        match found.iter().filter(|(kept, _)| names(kept, word)).count() {
            0 => bail!("nothing is kept as {word:?}; `feedfs recover` lists the ids"),
            1 => {}
            count => bail!("{word:?} could mean {count} files; give an id from `feedfs recover`"),
        }
    }
    let is_chosen =
        |kept: &Kept| words.iter().any(|word| if word == "all" { is_in_all(kept) } else { names(kept, word) });
    Ok(found.iter().filter(|(kept, _)| is_chosen(kept)).collect())
}
