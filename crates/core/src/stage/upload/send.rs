//! Sends one file, link or empty folder. An object is published only with bytes that its file had all at one time.

use std::collections::HashSet;
use std::fs::File;
use std::sync::Arc;

use feedfs_store::{Feature, Payload, Stored, Target, Upload, Version, new_id};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::spawn_blocking;

use super::holdings::{file_in_the_way, folder_in_the_way, folders_above};
use super::ledger::Ledger;
use super::local::{self, Kind, Local, Stamp};
use crate::stage::run::{LARGE_FILES_AT_ONCE, Outcome, REPORT_EVERY};
use crate::stage::tree::Tree;
use crate::transfer::Transfers;
use crate::write::{Layout, Owner, Parts, Source};
use crate::{Error, KIB, Limits, Result, Settings};

/// How often a file is begun, while it or its object keeps changing.
const MOST_ATTEMPTS: u32 = 3;

/// Something that the destination lacks.
pub struct Wanted {
    pub local: Local,
    pub replaces: Option<Version>,
}

pub struct Sender {
    pub transfers: Arc<Transfers>,
    pub prefix: String,
    pub tree: Tree,
    pub ledger: Ledger,
    pub outcome: Mutex<Outcome>,
    part_size: u64,
    /// In KiB, for the files that are read whole.
    memory: Semaphore,
    large_files: Semaphore,
    /// Those that this run has made, in a store that needs them.
    folders: Mutex<HashSet<String>>,
    /// Dropped when the last upload has been committed or aborted, since each holds on to its owner.
    _alive: oneshot::Sender<()>,
}

impl Owner for Sender {
    fn transfers(&self) -> &Transfers {
        &self.transfers
    }

    fn keeps_properties(&self) -> bool {
        false
    }

    fn note(&self, id: &str, upload: &Upload) -> std::io::Result<()> {
        self.ledger.note_upload(id, upload)
    }

    fn drop_note(&self, id: &str) {
        self.ledger.drop_note(id);
    }
}

impl Sender {
    pub fn new(
        transfers: Arc<Transfers>,
        prefix: &str,
        tree: Tree,
        ledger: Ledger,
        alive: oneshot::Sender<()>,
    ) -> Self {
        let limits = Limits::default();
        let part_size = Settings::default().part_size;
        let memory = limits.uploads().memory;
        assert!(memory >= part_size, "any file that is read whole must fit");
        Self {
            transfers,
            prefix: prefix.into(),
            tree,
            ledger,
            outcome: Mutex::default(),
            part_size,
            memory: Semaphore::new((memory / KIB) as usize),
            large_files: Semaphore::new(limits.within_descriptors(LARGE_FILES_AT_ONCE)),
            folders: Mutex::default(),
            _alive: alive,
        }
    }

    pub fn fail(&self, path: String, error: &Error) {
        self.outcome.lock().progress.failures.push((path, error.to_string()));
    }

    /// The object is there whether or not this works, so a failure only makes the next run send it again.
    pub fn remember(&self, local: &Local, stored: &Stored) {
        static WARNING: std::sync::Once = std::sync::Once::new();
        if let Err(error) = self.ledger.note_sent(local, stored) {
            WARNING.call_once(|| tracing::warn!("cannot note what was sent, so a rerun will send it again: {error}"));
        }
    }

    /// A failure is noted against its path.
    pub async fn send(self: Arc<Self>, mut wanted: Wanted) {
        match self.persist(&mut wanted).await {
            Ok(()) => self.outcome.lock().progress.files_done += 1,
            Err(error) => self.fail(wanted.local.path, &error),
        }
    }

    async fn persist(self: &Arc<Self>, wanted: &mut Wanted) -> Result<()> {
        let key = format!("{}{}", self.prefix, wanted.local.path);
        if self.transfers.store.capabilities().has(Feature::NeedsFolders) {
            Box::pin(self.make_folders_for(&wanted.local.path)).await?;
        }
        let mut setback = Error::Abandoned;
        for _ in 0..MOST_ATTEMPTS {
            let target = Target::new(&key, wanted.replaces.clone(), new_id());
            let sent = match &wanted.local.kind {
                Kind::Folder => return Box::pin(self.make_folder(&format!("{key}/"))).await,
                Kind::Link(to) => self.put(&target, Payload::empty(), Some(to)).await.map(Some),
                Kind::File(stamp) => self.send_file(&wanted.local.path, *stamp, target).await,
            };
            setback = match sent {
                Ok(Some(stored)) => {
                    self.remember(&wanted.local, &stored);
                    return Ok(());
                }
                Ok(None) => {
                    self.look_again(&mut wanted.local).await?;
                    Error::Local("it kept changing while it was read".into())
                }
                // Had the other write come before the listing, it would be replaced just the same.
                Err(error) if error.is_conflict() => {
                    wanted.replaces = Box::pin(self.version_in_the_way(&key, wanted.replaces.is_none())).await?;
                    error
                }
                Err(error) if error.calls_for_new_plan() => error,
                Err(error) => return Err(error),
            };
        }
        Err(setback)
    }

    async fn look_again(self: &Arc<Self>, local: &mut Local) -> Result<()> {
        let sender = self.clone();
        let path = local.path.clone();
        let kind = spawn_blocking(move || Kind::at(&sender.tree, &path)).await??;
        if matches!(kind, Kind::Folder) {
            return Err(Error::Local("it became a folder during the run".into()));
        }
        let progress = &mut self.outcome.lock().progress;
        progress.bytes = progress.bytes - local.kind.size() + kind.size();
        local.kind = kind;
        Ok(())
    }

    /// What the key holds, after a write has found it other than expected.
    async fn version_in_the_way(&self, key: &str, was_taken_for_free: bool) -> Result<Option<Version>> {
        let head = self.transfers.head(key).await?;
        let is_folder = match &head {
            Some(head) => head.marks_folder(),
            // A local folder takes up its name, and yet is no object.
            None => was_taken_for_free && self.transfers.store.capabilities().has(Feature::NeedsFolders),
        };
        if is_folder {
            return Err(folder_in_the_way());
        }
        Ok(head.map(|head| head.meta.version))
    }

    async fn put(&self, target: &Target, payload: Payload, link: Option<&str>) -> Result<Stored> {
        // Boxed, so that the thousands of files which wait for their turn take little memory.
        Ok(Box::pin(self.transfers.put(target, &payload, link)).await?)
    }

    /// `key` ends in `/`.
    async fn make_folder(&self, key: &str) -> Result<()> {
        // In a local folder, a link of this name would be followed. On Azure, a file of this name is in the way.
        let in_the_way = || async {
            let name = key.trim_end_matches('/');
            if self.transfers.head(name).await?.is_some_and(|head| !head.marks_folder()) {
                return Err(file_in_the_way(name));
            }
            Ok(())
        };
        if self.transfers.store.capabilities().has(Feature::NeedsFolders) {
            in_the_way().await?;
        }
        if !self.transfers.mark_folder(key).await? {
            in_the_way().await?;
        }
        Ok(())
    }

    async fn make_folders_for(&self, path: &str) -> Result<()> {
        for folder in folders_above(path) {
            if !self.folders.lock().contains(folder) {
                self.make_folder(&format!("{}{folder}", self.prefix)).await?;
                self.folders.lock().insert(folder.into());
            }
        }
        Ok(())
    }

    /// None if the file no longer has this stamp. Nothing has been published then.
    async fn send_file(self: &Arc<Self>, path: &str, stamp: Stamp, target: Target) -> Result<Option<Stored>> {
        let blind_time = stamp.blind_time();
        if !blind_time.is_zero() {
            tokio::time::sleep(blind_time).await;
        }
        let sender = self.clone();
        let path = path.to_owned();
        if stamp.size > self.part_size {
            return Box::pin(sender.send_large(path, stamp, target)).await;
        }
        let _room = self.memory.acquire_many(stamp.size.div_ceil(KIB) as u32).await;
        let Some(bytes) = spawn_blocking(move || local::read(&sender.tree, &path, &stamp)).await?? else {
            return Ok(None);
        };
        let stored = self.put(&target, Payload::of(bytes.into()), None).await?;
        self.outcome.lock().progress.bytes_done += stamp.size;
        Ok(Some(stored))
    }

    async fn send_large(self: Arc<Self>, path: String, stamp: Stamp, target: Target) -> Result<Option<Stored>> {
        let _turn = self.large_files.acquire().await;
        let sender = self.clone();
        let open = move || {
            // A write through a mapping changes the stamp only if its page was clean, so this cleans them all.
            // Read-only file systems refuse, and have no such writes.
            Result::<_>::Ok(local::open(&sender.tree, &path, &stamp)?.inspect(|file| drop(file.sync_data())))
        };
        let Some(file) = spawn_blocking(open).await??.map(Arc::new) else { return Ok(None) };
        let mut shown = 0;
        let outcome = self.send_parts(file, stamp, target, &mut shown).await;
        if !matches!(outcome, Ok(Some(_))) {
            self.outcome.lock().progress.bytes_done -= shown;
        }
        outcome
    }

    /// `shown` is how many bytes it has added to the progress.
    async fn send_parts(
        self: &Arc<Self>,
        file: Arc<File>,
        stamp: Stamp,
        target: Target,
        shown: &mut u64,
    ) -> Result<Option<Stored>> {
        let layout = Layout::suiting(self.transfers.store.capabilities(), self.part_size, stamp.size);
        let mut parts = Parts::begin(self, target, None, layout);
        let mut payloads = Vec::new();
        for (number, range) in layout.parts(stamp.size) {
            let payload = Payload::new(file.clone(), range.clone());
            payloads.push(payload.clone());
            parts.send(number, range, Source::Staged(payload));
        }
        let mut show = |sent: u64| self.outcome.lock().progress.bytes_done += sent - std::mem::replace(shown, sent);
        let arrival = {
            let mut arriving = std::pin::pin!(parts.arrived());
            loop {
                match tokio::time::timeout(REPORT_EVERY, &mut arriving).await {
                    Ok(arrival) => break arrival,
                    Err(_) => show(payloads.iter().map(|payload| payload.sent().min(payload.length())).sum()),
                }
            }
        };
        // This comes first, since a change also makes parts fail: they end early, or miss their checksums.
        if !spawn_blocking(move || stamp.is_of(&file)).await?? {
            return Ok(None);
        }
        arrival?;
        show(stamp.size);
        parts.commit(Vec::new()).await.map(Some)
    }
}
