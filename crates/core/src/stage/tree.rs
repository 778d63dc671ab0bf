//! The folder that is staged to or from. Every path is opened one name at a time without following links, so nothing
//! that a bucket, an earlier run or another program put there can lead a read or a write outside it.

use std::collections::HashMap;
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use bytesize::ByteSize;
use parking_lot::Mutex;
use rustix::fs::{
    AtFlags, Dir, Mode, OFlags, Stat, mkdirat, openat, readlinkat, renameat, statat, symlinkat, unlinkat,
};
use rustix::io::Errno;

use crate::namespace::is_name;
use crate::{Error, Limits, MIB, Result};

/// How the names of the manifest and of unfinished files begin.
pub const OWN: &str = ".feedfs-stage";
const OPEN_FOLDERS: usize = 128;
const SAFELY: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC).union(OFlags::NONBLOCK);

pub fn check(path: &str) -> Result<()> {
    let is_fine = path.split('/').all(|name| is_name(name) && !name.starts_with(OWN));
    if is_fine { Ok(()) } else { Err(Error::Local("no file can have this path".into())) }
}

/// Whether this is the name of a manifest or of an unfinished file.
pub fn is_own(name: &str) -> bool {
    let is_hash = |text: &str| text.len() >= 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    name.strip_prefix(OWN).is_some_and(|rest| rest.is_empty() || rest.strip_prefix('-').is_some_and(is_hash))
}

pub fn unusable(folder: &Path, error: &io::Error) -> Error {
    Error::Local(format!("cannot use {}: {error}", folder.display()))
}

pub fn read_through(file: &File, range: Range<u64>, mut take: impl FnMut(&[u8])) -> io::Result<()> {
    const STEP: u64 = MIB / 4;
    let mut buffer = vec![0; STEP.min(range.end - range.start) as usize];
    for offset in range.clone().step_by(STEP as usize) {
        let bytes = &mut buffer[..STEP.min(range.end - offset) as usize];
        file.read_exact_at(bytes, offset)?;
        take(bytes);
    }
    Ok(())
}

pub struct Tree {
    /// None in a dry run for a folder that does not exist yet.
    root: Option<Arc<OwnedFd>>,
    folders: Mutex<HashMap<String, Arc<OwnedFd>>>,
    free: rustix::fs::StatVfs,
}

/// The disk's free space when the run began, and what has been promised of it.
pub struct Room {
    block: u64,
    free: u64,
    claimed: u64,
}

impl Room {
    /// `present` bytes of it are there already, or will be freed by it.
    pub fn claim(&mut self, size: u64, present: u64) -> Result<()> {
        self.claimed += size.saturating_sub(present).next_multiple_of(self.block);
        let [needed, free] = [self.claimed, self.free].map(|bytes| ByteSize(bytes).display().si());
        let advice = "make room, choose another folder, or leave files out with --exclude";
        match self.claimed <= self.free {
            true => Ok(()),
            false => {
                Err(Error::Local(format!("the files take at least {needed}, and the disk has {free} free; {advice}")))
            }
        }
    }
}

/// A file's name, and the hidden one that it is written under.
pub struct Place {
    folder: Arc<OwnedFd>,
    name: String,
}

impl Tree {
    pub fn open(path: &Path, create: bool) -> io::Result<Self> {
        if create {
            std::fs::create_dir_all(path)?;
        }
        let open = || rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).map(Arc::new);
        let root = path.try_exists()?.then(open).transpose()?;
        let free = std::path::absolute(path)?.ancestors().find_map(|path| rustix::fs::statvfs(path).ok());
        Ok(Self { root, folders: Mutex::default(), free: free.ok_or(io::ErrorKind::NotFound)? })
    }

    pub fn room(&self) -> Room {
        // A file system that reports no size, as some network ones do, is tried anyway.
        let free =
            if self.free.f_blocks == 0 { u64::MAX } else { self.free.f_bavail.saturating_mul(self.free.f_frsize) };
        Room { block: self.free.f_frsize.clamp(1, 4096), free, claimed: 0 }
    }

    fn folder(&self, path: &str, create: bool) -> io::Result<Arc<OwnedFd>> {
        if path.is_empty() {
            return Ok(self.root.clone().ok_or(io::ErrorKind::NotFound)?);
        }
        if let Some(folder) = self.folders.lock().get(path) {
            return Ok(folder.clone());
        }
        let (above, name) = path.rsplit_once('/').unwrap_or(("", path));
        let parent = self.folder(above, create)?;
        if create {
            mkdirat(&parent, name, Mode::from(0o777))
                .or_else(|error| if error == Errno::EXIST { Ok(()) } else { Err(error) })?;
        }
        let folder = match openat(&parent, name, SAFELY | OFlags::DIRECTORY, Mode::empty()) {
            Err(Errno::NOTDIR | Errno::LOOP) => {
                return Err(io::Error::other(format!("{path:?} is a file or a link, not a folder")));
            }
            opened => Arc::new(opened?),
        };
        let mut folders = self.folders.lock();
        if folders.len() >= Limits::default().within_descriptors(OPEN_FOLDERS) {
            folders.clear();
        }
        folders.insert(path.into(), folder.clone());
        Ok(folder)
    }

    fn locate(&self, path: &str, create: bool) -> io::Result<Place> {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        Ok(Place { folder: self.folder(folder, create)?, name: name.into() })
    }

    /// Makes the folders on the way.
    pub fn place(&self, path: &str) -> io::Result<Place> {
        self.locate(path, true)
    }

    /// Makes nothing.
    pub fn reach(&self, path: &str) -> io::Result<Place> {
        self.locate(path, false)
    }

    pub fn find(&self, path: &str) -> Option<Place> {
        self.reach(path).ok()
    }

    /// The names in a folder, sorted.
    pub fn names(&self, folder: &str) -> io::Result<Vec<CString>> {
        let mut names = Vec::new();
        for entry in Dir::read_from(self.folder(folder, false)?)? {
            names.push(entry?.file_name().to_owned());
        }
        names.retain(|name| !matches!(name.to_bytes(), b"." | b".."));
        names.sort_unstable();
        Ok(names)
    }

    pub fn make_link(&self, path: &str, target: &str) -> io::Result<Place> {
        let place = self.place(path)?;
        place.discard();
        symlinkat(target, &place.folder, place.hidden())?;
        Ok(place)
    }
}

impl Place {
    fn hidden(&self) -> String {
        format!("{OWN}-{:032x}", super::manifest::name(&self.name))
    }

    fn open(&self, name: &str, flags: OFlags) -> io::Result<File> {
        Ok(openat(&self.folder, name, SAFELY | flags, Mode::from(0o666))?.into())
    }

    /// Always a new file, since one that is there might be a hard link to another.
    pub fn create(&self) -> io::Result<File> {
        let create = || self.open(&self.hidden(), OFlags::RDWR | OFlags::CREATE | OFlags::EXCL);
        create().or_else(|_| {
            self.discard();
            create()
        })
    }

    pub fn reopen(&self) -> io::Result<File> {
        self.open(&self.hidden(), OFlags::RDWR)
    }

    pub fn open_published(&self, flags: OFlags) -> io::Result<File> {
        self.open(&self.name, flags)
    }

    pub fn look(&self) -> io::Result<Stat> {
        Ok(statat(&self.folder, &self.name, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    pub fn stat(&self) -> Option<Stat> {
        self.look().ok()
    }

    pub fn read_link(&self) -> io::Result<CString> {
        Ok(readlinkat(&self.folder, &self.name, Vec::new())?)
    }

    pub fn hidden_stat(&self) -> Option<Stat> {
        statat(&self.folder, self.hidden(), AtFlags::SYMLINK_NOFOLLOW).ok()
    }

    pub fn publish(&self) -> io::Result<()> {
        Ok(renameat(&self.folder, self.hidden(), &self.folder, &self.name)?)
    }

    pub fn discard(&self) {
        let _ = unlinkat(&self.folder, self.hidden(), AtFlags::empty());
    }
}
