//! The staging folder: the bytes that are not in the bucket yet, and notes on what is under way.
//!
//! Each mount has a subfolder that it keeps locked. One that is not locked was left by a crash. `docs/writing.md`
//! describes the format.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::new_id;
use crate::private::{private_file, private_folder};

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Note {
    /// A staged file with changes that the bucket does not have.
    Draft(DraftNote),
    Upload {
        key: String,
        id: String,
    },
    Rename(RenameNote),
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct DraftNote {
    pub key: String,
    /// The version that it was to replace.
    pub replaces: Option<String>,
    /// Byte ranges that were not changed, and so are in that version and not in the file.
    pub unchanged: Vec<(u64, u64)>,
    /// Set while the file is fit to be published. Nothing is synced, so that holds only until the machine restarts.
    pub resumable_in_boot: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct RenameNote {
    pub from: String,
    pub to: String,
    pub objects: Vec<Listed>,
    pub all_copied: bool,
}

/// A key below the folder, its version and its size.
pub type Listed = (String, String, u64);

fn root(folder: &Path) -> PathBuf {
    folder.join(format!("feedfs-unsent-v{FORMAT}-user{}", rustix::process::geteuid().as_raw()))
}

/// A file that was kept for recovery, or the note on a rename that was not finished.
pub struct Kept {
    pub path: PathBuf,
    pub bytes: u64,
    /// What it was meant for, if its note can be read.
    pub key: Option<String>,
}

pub fn kept_files(staging: &Path) -> io::Result<Vec<Kept>> {
    let folder = root(staging).join("recovered");
    let mut kept = Vec::new();
    for entry in folder.try_exists()?.then(|| fs::read_dir(&folder)).transpose()?.into_iter().flatten() {
        let entry = entry?.path();
        let note = fs::read(entry.with_extension("json")).ok().and_then(|text| serde_json::from_slice(&text).ok());
        let (path, key) = match (entry.is_dir(), note) {
            (true, note) => {
                let key = if let Some(Note::Draft(draft)) = note { Some(draft.key) } else { None };
                (fs::read_dir(&entry)?.flatten().next().map(|file| file.path()), key)
            }
            (false, Some(Note::Rename(rename))) => (Some(entry), Some(rename.to)),
            (false, _) => continue,
        };
        if let Some(path) = path {
            kept.push(Kept { bytes: path.metadata()?.len(), path, key });
        }
    }
    kept.sort_by(|a, b| a.key.cmp(&b.key));
    Ok(kept)
}

pub struct Unsent {
    root: PathBuf,
    /// How the names of this bucket's subfolders begin.
    bucket: String,
    pub own: Session,
}

/// One mount's subfolder, locked.
pub struct Session {
    folder: PathBuf,
    _lock: File,
}

impl Unsent {
    pub fn open(folder: &Path, location: &str) -> io::Result<Self> {
        let root = root(folder);
        let bucket = blake3::hash(location.as_bytes()).to_hex()[..16].to_owned();
        let open = || {
            private_folder(&root)?;
            // Under its first name, no other mount takes it for a leftover before it is locked.
            let (unlocked, folder) = (root.join(new_id()), root.join(format!("{bucket}-{}", new_id())));
            private_folder(&unlocked)?;
            let lock = File::open(&unlocked)?;
            lock.lock()?;
            fs::rename(unlocked, &folder)?;
            Ok(Session { folder, _lock: lock })
        };
        let own = open().map_err(|error: io::Error| {
            let advice = "pass another --staging-dir, or --read-only";
            io::Error::new(error.kind(), format!("cannot stage writes in {}: {error}; {advice}", folder.display()))
        })?;
        Ok(Self { root, bucket, own })
    }

    pub fn room(&self) -> u64 {
        rustix::fs::statvfs(&self.root).map_or(0, |disk| disk.f_bavail * disk.f_frsize)
    }

    /// The subfolders that crashed mounts of this bucket left.
    pub fn leftovers(&self) -> io::Result<Vec<Session>> {
        let mut leftovers = Vec::new();
        for entry in fs::read_dir(&self.root)? {
            let (name, folder) = entry.map(|entry| (entry.file_name(), entry.path()))?;
            if name.as_encoded_bytes().starts_with(format!("{}-", self.bucket).as_bytes()) {
                let lock = File::open(&folder).ok().filter(|lock| lock.try_lock().is_ok());
                leftovers.extend(lock.map(|lock| Session { folder, _lock: lock }));
            }
        }
        Ok(leftovers)
    }

    /// Moves a note, and its staged file if it has one, to where only the user will delete them.
    pub fn keep(&self, session: &Session, id: &str, key: &str) -> io::Result<PathBuf> {
        let folder = self.root.join("recovered").join(id);
        private_folder(&folder)?;
        let name = key.rsplit('/').find(|name| !name.is_empty()).unwrap_or("data");
        let kept = folder.join(&name[name.ceil_char_boundary(name.len().saturating_sub(255))..]);
        let has_data = session.data_path(id).exists();
        if has_data {
            fs::rename(session.data_path(id), &kept)?;
            File::open(&kept)?.sync_all()?;
        }
        // On a full disk the note may be missing.
        let _ = fs::rename(session.note_path(id), folder.with_extension("json"));
        if has_data { Ok(kept) } else { fs::remove_dir(&folder).map(|()| folder.with_extension("json")) }
    }

    /// Gives uploads that are being aborted a moment. The next mount aborts any that remain.
    pub async fn close(&self) {
        for _ in 0..250 {
            if fs::remove_dir(&self.own.folder).is_ok() || !self.own.folder.exists() {
                return;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

impl Session {
    pub fn data_path(&self, id: &str) -> PathBuf {
        self.folder.join(format!("{id}.data"))
    }

    fn note_path(&self, id: &str) -> PathBuf {
        self.folder.join(format!("{id}.json"))
    }

    pub fn create(&self, id: &str) -> io::Result<File> {
        let create = || private_file().create_new(true).open(self.data_path(id));
        create().or_else(|_| private_folder(&self.folder).and_then(|()| create()))
    }

    pub fn note(&self, id: &str, note: &Note) -> io::Result<()> {
        let unfinished = self.folder.join(format!("{id}.new"));
        let mut file = private_file().create(true).truncate(true).open(&unfinished)?;
        file.write_all(&serde_json::to_vec(note)?)?;
        if matches!(note, Note::Rename(_)) {
            file.sync_all()?;
        }
        fs::rename(unfinished, self.note_path(id))
    }

    pub fn drop_note(&self, id: &str) {
        let _ = fs::remove_file(self.note_path(id));
    }

    pub fn drop_all(&self, id: &str) {
        self.drop_note(id);
        let _ = fs::remove_file(self.data_path(id));
        let _ = fs::remove_file(self.folder.join(format!("{id}.new")));
    }

    /// Each note by its id. A power cut can leave one that cannot be read.
    pub fn notes(&self) -> io::Result<Vec<(String, Option<Note>)>> {
        let mut notes = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let path = entry?.path();
            if let Some(id) = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".json")) {
                notes.push((id.to_owned(), serde_json::from_slice(&fs::read(&path)?).ok()));
            }
        }
        Ok(notes)
    }

    /// Staged files without a note had no unpublished changes.
    pub fn remove(self) -> io::Result<()> {
        if self.notes()?.is_empty() { fs::remove_dir_all(&self.folder) } else { Ok(()) }
    }
}
