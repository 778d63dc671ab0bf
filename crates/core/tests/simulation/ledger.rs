//! What the jobs did and what the bucket held, and the promises that tie the two together.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use feedfs_core::Time;
use parking_lot::Mutex;

use crate::records::{Record, Records, Scale};

/// A call whose end nobody saw has had its effect within this time.
pub const LONGEST_AFTERMATH: Duration = Duration::from_secs(200);

pub type Shared = Arc<Mutex<Ledger>>;

/// One job's writing of one file.
#[derive(Default)]
pub struct Work {
    pub machine: usize,
    /// No part of it may be published before its writer has vouched for that.
    pub is_fragile: bool,
    pub began: Time,
    pub written: u32,
    pub vouched: u32,
    /// It has been vouched for with no record in it.
    pub may_be_blank: bool,
    /// Another writer's close may publish part of it.
    pub is_excused: bool,
    /// Records that have to end up in the bucket or in the recovery folder.
    pub owed: u32,
    pub was_refused: bool,
    /// The names that its file has had.
    pub keys: BTreeSet<String>,
}

/// A call that gives the file system leave to destroy what a name holds.
pub struct Leave {
    pub machine: usize,
    /// None if the name cannot be known.
    pub key: Option<String>,
    pub by: Option<u32>,
    pub from: Time,
    pub until: Time,
}

struct Tenure {
    key: String,
    bytes: Bytes,
    records: Records,
    from: Time,
    until: Time,
}

pub struct Ledger {
    pub scale: Scale,
    pub works: Vec<Work>,
    pub leaves: Vec<Leave>,
    pub unlinked_in_bulk: BTreeSet<String>,
    tenures: Vec<Tenure>,
    current: BTreeMap<String, usize>,
    committed: Records,
    pub violations: Vec<String>,
    pub tally: BTreeMap<&'static str, u64>,
    trace: DefaultHasher,
    pub is_verbose: bool,
}

impl Leave {
    fn covers(&self, key: &str, from: Time, until: Time) -> bool {
        self.key.as_ref().is_none_or(|own| own == key) && self.from <= until && from <= self.until
    }
}

impl Ledger {
    pub fn new(scale: Scale, is_verbose: bool) -> Shared {
        Arc::new(Mutex::new(Self {
            scale,
            works: Vec::new(),
            leaves: Vec::new(),
            unlinked_in_bulk: BTreeSet::new(),
            tenures: Vec::new(),
            current: BTreeMap::new(),
            committed: Records::new(),
            violations: Vec::new(),
            tally: BTreeMap::new(),
            trace: DefaultHasher::new(),
            is_verbose,
        }))
    }

    pub fn log(&mut self, event: String) {
        let now = Time::now().0;
        (now, &event).hash(&mut self.trace);
        if self.is_verbose {
            println!("{:9.3} {event}", (now % 10_000_000_000) as f64 / 1e6);
        }
    }

    pub fn fingerprint(&self) -> u64 {
        self.trace.finish()
    }

    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    pub fn violation(&mut self, what: String) {
        self.log(format!("VIOLATION: {what}"));
        self.violations.push(what);
    }

    pub fn begin_work(&mut self, machine: usize, is_fragile: bool) -> u32 {
        self.works.push(Work { machine, is_fragile, began: Time::now(), ..Work::default() });
        self.works.len() as u32 - 1
    }

    pub fn work(&mut self, work: u32) -> &mut Work {
        &mut self.works[work as usize]
    }

    pub fn decode(&mut self, bytes: &[u8], place: &str) -> Records {
        self.scale.decode(bytes).unwrap_or_else(|wrong| {
            self.violation(format!("{place} has {wrong}"));
            Records::new()
        })
    }

    /// The bucket has changed. `machine` is set if that published a file, and did not merely copy or delete one.
    pub fn changed(&mut self, key: &str, bytes: Option<&Bytes>, machine: Option<usize>) {
        let now = Time::now();
        let old = self.current.remove(key);
        if let Some(old) = old {
            self.tenures[old].until = now;
        }
        let Some(bytes) = bytes else { return };
        let records = self.decode(bytes, key);
        self.log(format!("  {key} holds {:?}", summary(&records)));
        let is_torn = |(work, index): &&Record| {
            let work = &self.works[*work as usize];
            work.is_fragile && !work.is_excused && *index >= work.vouched
        };
        if let Some((work, _)) = records.difference(&self.committed).find(is_torn) {
            self.violation(format!("{key} has part of work {work}, which its writer never finished"));
        }
        if let (Some(machine), Some(old)) = (machine, old) {
            // Whoever renames a blank file over another has asked for that.
            let may_be_blank = |work: &Work| work.may_be_blank || work.is_excused || work.keys.len() > 1;
            let was_wanted = |work: &Work| work.machine == machine && may_be_blank(work);
            if records.is_empty() && !self.tenures[old].records.is_empty() && !self.works.iter().any(was_wanted) {
                self.violation(format!("{key} was replaced by a blank file that no writer finished"));
            }
        }
        self.committed.extend(&records);
        self.current.insert(key.into(), self.tenures.len());
        self.tenures.push(Tenure { key: key.into(), bytes: bytes.clone(), records, from: now, until: Time(u64::MAX) });
    }

    /// Whether another call on the same machine has destroyed what a work wrote, or taken its file's name.
    fn is_superseded(&self, id: u32) -> bool {
        let work = &self.works[id as usize];
        let supersedes = |leave: &Leave| {
            let is_other = leave.machine == work.machine && leave.by != Some(id);
            is_other && work.keys.iter().any(|key| leave.covers(key, work.began, Time::now()))
        };
        self.leaves.iter().any(supersedes)
    }

    /// The bucket must have held all that the work has written, under one of `keys` if those are known.
    pub fn expect_stored(&mut self, id: u32, keys: Option<&[String]>, because: &str) {
        if self.is_superseded(id) {
            return;
        }
        self.count("checks that bytes are stored");
        let is_there = |record: Record| {
            let holds = |tenure: &Tenure| {
                tenure.records.contains(&record) && keys.is_none_or(|keys| keys.contains(&tenure.key))
            };
            self.tenures.iter().any(holds)
        };
        // The file may have been renamed since its first records were published.
        let written = self.works[id as usize].written;
        let is_stored = (0..written).all(|index| self.committed.contains(&(id, index)));
        if !is_stored || (written > 0 && !is_there((id, written - 1))) {
            self.violation(format!("work {id} is not in the bucket as {keys:?}, although {because}"));
        }
    }

    pub fn expect_one_version(&mut self, read: &[u8], key: &str) {
        self.count("checks of whole reads");
        if !self.tenures.iter().any(|tenure| tenure.bytes == read) {
            let records = self.decode(read, key);
            self.violation(format!("reading {key} gave {:?}, which no object ever held", summary(&records)));
        }
    }

    /// At the end: nothing that was stored has vanished without leave, and nothing that is owed is missing.
    pub fn settle_accounts(&mut self, kept: &Records) {
        let mut accounted = Records::new();
        for tenure in &self.tenures {
            let is_current = tenure.until == Time(u64::MAX);
            if is_current || self.leaves.iter().any(|leave| leave.covers(&tenure.key, tenure.from, tenure.until)) {
                accounted.extend(&tenure.records);
            }
        }
        let mut lost: Vec<_> = self.committed.difference(&accounted).copied().collect();
        // An upload can land after its file was emptied or deleted, and then be replaced.
        lost.retain(|(work, _)| !self.is_superseded(*work));
        if let Some(record) = lost.first() {
            self.violation(format!("record {record:?} was stored, and has vanished"));
        }
        for id in 0..self.works.len() as u32 {
            let is_missing = |index: u32| !self.committed.contains(&(id, index)) && !kept.contains(&(id, index));
            if (0..self.works[id as usize].owed).any(is_missing) && !self.is_superseded(id) {
                self.violation(format!("work {id} is neither in the bucket nor kept"));
            }
        }
    }
}

/// How many records of each work.
pub fn summary(records: &Records) -> BTreeMap<u32, usize> {
    let mut counts = BTreeMap::new();
    for (work, _) in records {
        *counts.entry(*work).or_default() += 1;
    }
    counts
}
