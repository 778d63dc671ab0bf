//! The staging folder: the bytes that are not in the bucket yet, and their notes.
//!
//! Each mount has a subfolder that it keeps locked. One that is not locked was left by a crash.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use feedfs_store::new_id;
use parking_lot::Mutex;

use super::notes::{Note, root};
use super::surroundings::Disk;
use crate::private::{private_file, private_folder};

/// A draft's note is padded to this size and then changed in place, which works on a full disk too. That is just when
/// it matters what the file is worth. A kill cannot split the write of one page.
const NOTE_PAGE: usize = 4096;

pub struct Unsent {
    root: PathBuf,
    /// How the names of this bucket's subfolders begin.
    bucket: String,
    pub device: u64,
    pub own: Session,
}

/// One mount's subfolder, locked.
pub struct Session {
    folder: PathBuf,
    lock: Mutex<File>,
    disk: Arc<dyn Disk>,
}

fn make_locked(folder: &Path) -> io::Result<File> {
    // Under its first name, no other mount takes it for a leftover before it is locked.
    let unlocked = folder.with_file_name(new_id());
    private_folder(unlocked.parent().unwrap_or(folder))?;
    private_folder(&unlocked)?;
    let lock = File::open(&unlocked)?;
    lock.lock()?;
    fs::rename(unlocked, folder)?;
    Ok(lock)
}

impl Unsent {
    pub fn open(staging: &Path, location: &str, disk: Arc<dyn Disk>) -> io::Result<Self> {
        let root = root(staging);
        let bucket = blake3::hash(location.as_bytes()).to_hex()[..16].to_owned();
        let folder = root.join(format!("{bucket}-{}", new_id()));
        let lock = make_locked(&folder).map_err(|error| {
            let advice = "pass another --staging-dir, or --read-only";
            io::Error::new(error.kind(), format!("cannot stage writes in {}: {error}; {advice}", staging.display()))
        })?;
        let device = lock.metadata()?.dev();
        Ok(Self { root, bucket, device, own: Session { folder, lock: Mutex::new(lock), disk } })
    }

    /// The disk's free bytes, and its size.
    pub fn space(&self) -> (u64, u64) {
        let disk = rustix::fs::fstatvfs(&*self.own.lock.lock());
        disk.map_or((0, 0), |disk| (disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize))
    }

    /// The subfolders that crashed mounts of this bucket left.
    pub fn leftovers(&self) -> io::Result<Vec<Session>> {
        let mut leftovers = Vec::new();
        for entry in fs::read_dir(&self.root)? {
            let entry = entry?;
            if entry.file_name().as_encoded_bytes().starts_with(format!("{}-", self.bucket).as_bytes())
                && let Ok(lock) = File::open(entry.path())
                && lock.try_lock().is_ok()
            {
                leftovers.push(Session { folder: entry.path(), lock: Mutex::new(lock), disk: self.own.disk.clone() });
            }
        }
        leftovers.sort_by(|a, b| a.folder.cmp(&b.folder));
        Ok(leftovers)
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

    pub fn note_path(&self, id: &str) -> PathBuf {
        self.folder.join(format!("{id}.json"))
    }

    pub fn journal_path(&self) -> PathBuf {
        self.folder.join("names.journal")
    }

    pub fn create_journal(&self) -> io::Result<File> {
        self.create_at(&self.journal_path())
    }

    pub fn write(&self, file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.disk.write(file, bytes, offset)
    }

    /// The staging folder is often inside the cache's, which users may delete at any time.
    fn create_at(&self, path: &Path) -> io::Result<File> {
        let create = || private_file().create(true).truncate(true).open(path);
        match create() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let mut lock = self.lock.lock();
                if !self.folder.exists() {
                    *lock = make_locked(&self.folder)?;
                }
                create()
            }
            outcome => outcome,
        }
    }

    pub fn create(&self, id: &str) -> io::Result<File> {
        self.create_at(&self.data_path(id))
    }

    /// A crash leaves either the old note or the new one.
    pub fn note(&self, id: &str, note: &Note) -> io::Result<()> {
        let mut text = serde_json::to_vec(note)?;
        if matches!(note, Note::Draft(_)) && text.len() <= NOTE_PAGE {
            text.resize(NOTE_PAGE, b' ');
            if let Ok(old) = private_file().open(self.note_path(id))
                && old.metadata()?.len() == NOTE_PAGE as u64
            {
                return self.disk.write(&old, &text, 0);
            }
        }
        let unfinished = self.folder.join(format!("{id}.new"));
        let write = || {
            let file = self.create_at(&unfinished)?;
            self.disk.write(&file, &text, 0)?;
            if matches!(note, Note::Rename(_)) {
                file.sync_all()?;
            }
            fs::rename(&unfinished, self.note_path(id))
        };
        write().inspect_err(|_| drop(fs::remove_file(&unfinished)))
    }

    pub fn drop_note(&self, id: &str) {
        let _ = fs::remove_file(self.note_path(id));
    }

    pub fn drop_all(&self, id: &str) {
        self.drop_note(id);
        let _ = fs::remove_file(self.data_path(id));
    }

    /// Each note by its id, in the order of those.
    pub fn notes(&self) -> io::Result<Vec<(String, Option<Note>)>> {
        let mut notes = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let path = entry?.path();
            if let Some(id) = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".json")) {
                notes.push((id.to_owned(), Note::read(&path)));
            }
        }
        notes.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(notes)
    }

    /// Staged files without a note had no unpublished changes.
    pub fn remove(self) -> io::Result<()> {
        if self.notes()?.is_empty() { fs::remove_dir_all(&self.folder) } else { Ok(()) }
    }
}
