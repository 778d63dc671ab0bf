//! One thing in the folder, as it was when it was looked at, and how to read it without mixing two of its states.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{FileType, OFlags, Stat, fstat};

use crate::policy::links::stays_inside;
use crate::stage::tree::{Place, Tree};
use crate::write::LARGEST_FILE;
use crate::{Error, Result};

/// The kernel's clock for files ticks at least every 10 ms.
const TICK: Duration = Duration::from_millis(20);
/// That of file systems which keep no fractions of a second. FAT's is the longest.
const COARSE_TICK: Duration = Duration::from_secs(2);

/// What every write to a file changes. No program can set the change time back.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp {
    inode: u64,
    pub size: u64,
    /// In nanoseconds since 1970.
    modified: i128,
    changed: i128,
}

impl Stamp {
    fn of(stat: &Stat) -> Self {
        let nanoseconds = |seconds: i128, fraction: i128| seconds * 1_000_000_000 + fraction;
        Self {
            inode: stat.st_ino,
            size: stat.st_size as u64,
            modified: nanoseconds(stat.st_mtime.into(), stat.st_mtime_nsec.into()),
            changed: nanoseconds(stat.st_ctime.into(), stat.st_ctime_nsec.into()),
        }
    }

    pub fn is_of(&self, file: &File) -> io::Result<bool> {
        Ok(Self::of(&fstat(file)?) == *self)
    }

    /// For how much longer a write could leave this stamp as it is, by falling into the same tick of the clock.
    pub fn blind_time(&self) -> Duration {
        let tick = if self.changed % 1_000_000_000 == 0 { COARSE_TICK } else { TICK };
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let age = (now.as_nanos() as i128 - self.changed).clamp(0, tick.as_nanos() as i128);
        tick - Duration::from_nanos(age as u64)
    }
}

pub enum Kind {
    File(Stamp),
    /// With its target.
    Link(String),
    Folder,
}

pub struct Local {
    /// Below the source, with no `/` at its end.
    pub path: String,
    pub kind: Kind,
}

/// A missing file is no fault of the disk.
pub fn trouble(error: io::Error) -> Error {
    if error.kind() == io::ErrorKind::NotFound { Error::NotFound } else { error.into() }
}

impl Kind {
    /// Fails for what no object can stand for.
    pub fn at(tree: &Tree, path: &str) -> Result<Self> {
        let place = tree.reach(path).map_err(trouble)?;
        let stat = place.look().map_err(trouble)?;
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => Ok(Self::Folder),
            FileType::RegularFile if stat.st_size as u64 > LARGEST_FILE => Err(Error::TooLarge),
            FileType::RegularFile => Ok(Self::File(Stamp::of(&stat))),
            FileType::Symlink => link_target(&place, path).map(Self::Link),
            _ => Err(Error::Local("it is a pipe, a socket or a device, which a bucket cannot hold".into())),
        }
    }

    pub fn size(&self) -> u64 {
        if let Self::File(stamp) = self { stamp.size } else { 0 }
    }

    /// A text that differs whenever what would be sent does. Ledgers hold its hash, so it must stay as it is.
    pub fn state(&self) -> String {
        match self {
            Self::File(Stamp { inode, size, modified, changed }) => format!("file {inode} {size} {modified} {changed}"),
            Self::Link(target) => format!("link {target}"),
            Self::Folder => "folder".into(),
        }
    }
}

fn link_target(place: &Place, path: &str) -> Result<String> {
    let target = place.read_link().map_err(trouble)?.into_string();
    let target = target.map_err(|_| Error::Local("it is a link whose target is not UTF-8".into()))?;
    if !stays_inside(path.matches('/').count(), Path::new(&target)) {
        return Err(Error::Local(format!("it is a link to {target:?}, which may lead out of the folder")));
    }
    Ok(target)
}

/// None if something else is there by now.
pub fn open(tree: &Tree, path: &str, stamp: &Stamp) -> Result<Option<File>> {
    let file = match tree.reach(path).and_then(|place| place.open_published(OFlags::RDONLY)) {
        Err(error) if error.raw_os_error() == Some(rustix::io::Errno::LOOP.raw_os_error()) => return Ok(None),
        opened => opened.map_err(trouble)?,
    };
    Ok(stamp.is_of(&file)?.then_some(file))
}

/// All of a file's bytes, or None if it has changed since it had this stamp.
pub fn read(tree: &Tree, path: &str, stamp: &Stamp) -> Result<Option<Vec<u8>>> {
    let Some(file) = open(tree, path, stamp)? else { return Ok(None) };
    let mut bytes = Vec::with_capacity(stamp.size as usize);
    let read = feedfs_store::read_onto(&file, 0, stamp.size as usize, &mut bytes);
    if !stamp.is_of(&file)? {
        return Ok(None);
    }
    read?;
    Ok(Some(bytes))
}
