//! What earlier runs sent from one folder to one destination, and which of their uploads in parts have not ended.
//!
//! It lies outside the folder, which may be read-only. A record is written only after the store has answered, and
//! counts only while both the file and the object are as they were. So losing one costs no more than an upload.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use feedfs_store::{Link, Meta, Stored, Upload, Version};

use super::local::Local;
use crate::stage::manifest::{Manifest, Record};
use crate::stage::tree::{self, OWN, Tree};
use crate::{Result, private_folder};

pub struct Ledger {
    folder: PathBuf,
    /// Its lock keeps other runs out of the whole folder.
    manifest: Manifest,
}

fn record(local: &Local, version: &Version, stored_at: i64) -> Record {
    Record::new(&local.path, &format!("{}\0{version}", local.kind.state()), stored_at)
}

impl Ledger {
    /// `source` is the real path of the folder that is sent.
    pub fn open(ledgers: &Path, source: &Path, location: &str, prefix: &str, dry_run: bool) -> Result<Self> {
        let route = [source.as_os_str().as_bytes(), location.as_bytes(), prefix.as_bytes()].join(&0);
        let folder = ledgers.join(&blake3::hash(&route).to_hex()[..32]);
        let open = || {
            if !dry_run {
                private_folder(&folder)?;
            }
            Manifest::open(&Tree::open(&folder, false)?, location, prefix, dry_run)
        };
        let manifest = open().map_err(|error| tree::unusable(&folder, &error))?;
        Ok(Self { folder, manifest })
    }

    /// Whether `object` was made from `local` as it is now.
    pub fn has(&self, local: &Local, object: &Meta) -> bool {
        let Some(earlier) = self.manifest.earlier_like(record(local, &object.version, 0)) else { return false };
        // On S3 all links and empty files have one version, and only the time tells that one was replaced. The noted
        // time is that of the reply, whose clock may be a second behind.
        object.link != Link::Unknown || object.modified <= earlier.modified + 1
    }

    pub fn note_sent(&self, local: &Local, stored: &Stored) -> io::Result<()> {
        self.manifest.note(&record(local, &stored.version, stored.modified))
    }

    /// Such a name is never uploaded, should the ledger lie in the folder that is sent.
    fn note_path(&self, id: &str) -> PathBuf {
        self.folder.join(format!("{OWN}-{id}"))
    }

    pub fn note_upload(&self, id: &str, upload: &Upload) -> io::Result<()> {
        fs::write(self.note_path(id), serde_json::to_vec(&(id, &upload.key, &upload.id))?)
    }

    pub fn drop_note(&self, id: &str) {
        let _ = fs::remove_file(self.note_path(id));
    }

    /// The uploads that are noted, each with the id of its note.
    pub fn unfinished_uploads(&self) -> Vec<(String, Upload)> {
        let read = |entry: fs::DirEntry| {
            let (note, key, id) = serde_json::from_slice(&fs::read(entry.path()).ok()?).ok()?;
            Some((note, Upload { key, id, ..Upload::default() }))
        };
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries.filter(|entry| entry.file_name() != OWN).filter_map(read).collect()
    }
}
