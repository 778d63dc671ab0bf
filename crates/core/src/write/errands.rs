//! Deletions and new folders whose calls have returned, on a mount that writes everything back.
//!
//! Each has a slot in one journal until the bucket has it, so a later mount can finish it after a crash.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use feedfs_store::{ListFrom, ListRequest, Version};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::unsent::Session;
use super::writer::Writer;
use crate::Result;
use crate::machine::boot_id;

/// It lies within one page, so a kill cannot split its write.
const SLOT: usize = 2048;
const MOST_SLOTS: u64 = 8192;
const RETRY_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Errand {
    /// Only that version, since another machine may write the key before this is done.
    Delete {
        key: String,
        version: String,
        modified: i64,
    },
    MakeFolder {
        key: String,
    },
    /// Gives the folder a marker, if nothing else is left in it.
    KeepFolder {
        key: String,
    },
    RemoveFolder {
        key: String,
    },
}

impl Errand {
    fn key(&self) -> &str {
        let (Self::Delete { key, .. }
        | Self::MakeFolder { key }
        | Self::KeepFolder { key }
        | Self::RemoveFolder { key }) = self;
        key
    }
}

#[derive(Deserialize, Serialize)]
struct Record {
    number: u64,
    /// Nothing is synced. After a restart of the machine, a record may be back although it was done.
    boot: Option<String>,
    #[serde(flatten)]
    errand: Errand,
}

#[derive(Default)]
pub struct Errands {
    journal: Mutex<Journal>,
    /// The key and the cause of each that has been given up.
    failures: Mutex<Vec<(String, String)>>,
    /// The key of each object whose deletion has been given up, and when it was modified.
    survivors: Mutex<BTreeMap<String, i64>>,
}

#[derive(Default)]
struct Journal {
    /// There is a file only while a slot is taken.
    file: Option<File>,
    slots: u64,
    free: Vec<u64>,
}

impl Journal {
    /// Returns its slot, or None if the journal or its disk is full.
    fn add(&mut self, session: &Session, record: &Record) -> Option<u64> {
        let mut text = serde_json::to_vec(record).ok().filter(|text| text.len() <= SLOT)?;
        text.resize(SLOT, b' ');
        if self.file.is_none() {
            self.file = Some(session.create_journal().ok()?);
        }
        if self.free.is_empty() && self.slots < MOST_SLOTS {
            self.free.push(self.slots);
            self.slots += 1;
        }
        let slot = self.free.pop()?;
        if session.write(self.file.as_ref()?, &text, slot * SLOT as u64).is_err() {
            self.clear(session, slot);
            return None;
        }
        Some(slot)
    }

    fn clear(&mut self, session: &Session, slot: u64) {
        // In place, which works on a full disk too.
        self.file.as_ref().inspect(|file| drop(file.write_all_at(&[0], slot * SLOT as u64)));
        self.free.push(slot);
        if self.free.len() as u64 == self.slots {
            let _ = fs::remove_file(session.journal_path());
            *self = Self::default();
        }
    }
}

impl Errands {
    /// Each is told once.
    pub fn take_failures(&self) -> Vec<(String, String)> {
        std::mem::take(&mut self.failures.lock())
    }

    pub fn failure_count(&self) -> usize {
        self.failures.lock().len()
    }
}

impl Writer {
    /// Returns false if the caller has to make the change itself.
    pub fn defer(self: &Arc<Self>, errand: Errand) -> bool {
        self.defers_names && self.start_errand(errand, false)
    }

    fn start_errand(self: &Arc<Self>, errand: Errand, is_replay: bool) -> bool {
        let promise = self.transfers.pending.promise(errand.key());
        let record = Record { number: promise.number(), boot: boot_id(), errand };
        let Some(slot) = self.errands.journal.lock().add(&self.unsent.own, &record) else { return false };
        let writer = self.clone();
        tokio::spawn(async move {
            let errand = &record.errand;
            let outcome = loop {
                match promise.keep(writer.run_errand(errand, is_replay)).await {
                    Err(error) if error.may_pass() => tokio::time::sleep(RETRY_PAUSE).await,
                    outcome => break outcome,
                }
            };
            if let Err(error) = outcome {
                writer.give_up(errand, &error.to_string());
            }
            // Before the promise ends. A later write to the key must never meet this one's replay.
            writer.errands.journal.lock().clear(&writer.unsent.own, slot);
        });
        true
    }

    fn give_up(&self, errand: &Errand, cause: &str) {
        let verb =
            if matches!(errand, Errand::Delete { .. } | Errand::RemoveFolder { .. }) { "deleted" } else { "made" };
        tracing::warn!("{:?} was not {verb} in the bucket: {cause}", errand.key());
        self.errands.failures.lock().push((errand.key().into(), format!("it was not {verb}: {cause}")));
        if let Errand::Delete { key, modified, .. } = errand {
            self.errands.survivors.lock().insert(key.clone(), *modified);
        }
    }

    /// A key with this prefix that a program takes for deleted, and that still holds its old object.
    pub(super) async fn survivor_below(&self, prefix: &str) -> Result<Option<String>> {
        loop {
            let first =
                self.errands.survivors.lock().range(prefix.to_owned()..).next().map(|(key, at)| (key.clone(), *at));
            let Some((key, modified)) = first.filter(|(key, _)| key.starts_with(prefix)) else { return Ok(None) };
            if self.is_as_old(&key, modified).await? {
                return Ok(Some(key));
            }
            self.errands.survivors.lock().remove(&key);
        }
    }

    /// On S3 the same bytes have the same version, so only the time tells that they have been written again.
    async fn is_as_old(&self, key: &str, modified: i64) -> Result<bool> {
        Ok(self.transfers.head(key).await?.is_some_and(|head| head.meta.modified <= modified + 1))
    }

    async fn run_errand(&self, errand: &Errand, is_replay: bool) -> Result<()> {
        let transfers = &self.transfers;
        match errand {
            Errand::Delete { key, version, modified } => {
                if is_replay && !self.is_as_old(key, *modified).await? {
                    return Ok(());
                }
                transfers.delete(key, Some(&Version(version.clone()))).await?;
            }
            Errand::MakeFolder { key } => drop(transfers.mark_folder(key).await?),
            Errand::KeepFolder { key } => {
                let request = ListRequest { prefix: key.clone(), deep: false, from: ListFrom::Start, limit: 1 };
                if transfers.list(&request).await?.items.is_empty() {
                    transfers.mark_folder(key).await?;
                }
            }
            Errand::RemoveFolder { key } => transfers.delete(key, None).await?,
        }
        Ok(())
    }

    /// Takes on those that a crashed mount has left.
    pub(super) async fn resume_errands(self: &Arc<Self>, session: &Session) -> io::Result<()> {
        let journal = match fs::read(session.journal_path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            outcome => outcome?,
        };
        let slots = journal.as_chunks::<SLOT>().0.iter();
        let mut records: Vec<Record> = slots.filter_map(|slot| serde_json::from_slice(slot).ok()).collect();
        records.sort_by_key(|record| record.number);
        for Record { boot, errand, .. } in records {
            if boot.is_none() || boot != boot_id() {
                self.give_up(&errand, "the machine has restarted since it was asked for");
            } else if !self.start_errand(errand.clone(), true)
                && let Err(error) =
                    self.transfers.pending.promise(errand.key()).keep(self.run_errand(&errand, true)).await
            {
                self.give_up(&errand, &error.to_string());
            }
        }
        fs::remove_file(session.journal_path())
    }
}
