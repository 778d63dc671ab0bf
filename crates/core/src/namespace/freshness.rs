//! Answers a program's lookups, opens and listings as freshly as [`crate::policy::trust`] asks for. With a TTL that the
//! user gave, everything rests on that.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;

use super::entry::{Entry, File, Folder};
use super::{Entries, Namespace, is_name};
use crate::policy::detect::Detector;
use crate::policy::trust::{Answered, Askers, Listed, NameId, Reading, Rest, Sort, is_checkpoint_folder};
use crate::{Error, Result, Time};

/// A folder of so many names takes seconds to list, and every rank lists it. Its listing rests on the TTL.
const LARGE_FOLDER: usize = 2000;
/// However far away the bucket is from here, another machine may be close to it.
const LONGEST_GRACE: Duration = Duration::from_millis(10);

/// Its locks are held alone.
#[derive(Default)]
pub struct Trust {
    askers: Mutex<Askers>,
    detector: Mutex<Detector>,
}

/// What a name leads to, and for how long the kernel may keep that.
pub struct Sighting {
    pub entry: Option<Entry>,
    pub lease: Duration,
}

fn id_of(folder: &Folder, name: &str) -> NameId {
    NameId::new(folder.ino.0, name)
}

/// Visits the dataset that the folder's files belong to.
fn with_reading<T>(folder: &Arc<Folder>, visit: impl FnOnce(&mut Reading) -> T) -> Option<T> {
    for (level, above) in folder.ancestors().enumerate() {
        if let Some(reading) = above.reading.get() {
            let reading = &mut *reading.lock();
            if reading.deep || level == 0 {
                return Some(visit(reading));
            }
        }
    }
    None
}

fn sort_of(file: &File) -> Sort<'_> {
    Sort::of(&file.folder().prefix, file.name())
}

impl Namespace {
    /// Whether the file is one of a dataset that is being read, and so rests on the TTL. This counts as a use.
    fn is_trusted(&self, file: &File, is_open: bool) -> bool {
        let folder = file.folder();
        let now = Time::now();
        let used = with_reading(folder, |reading| {
            let sort = sort_of(file);
            if is_open {
                reading.opened(sort, id_of(folder, file.name()));
            }
            reading.used(sort, self.transfers.round_trip(), now)
        });
        if used.is_none() && is_open {
            self.look_for_dataset(file);
        }
        let is_trusted = used == Some(true) && !file.is_volatile();
        if is_trusted {
            folder.ancestors().for_each(|above| above.dataset_used.advance(now));
        }
        is_trusted
    }

    fn look_for_dataset(&self, file: &File) {
        let path: Vec<_> = file.folder().ancestors().collect();
        let inos: Vec<_> = path.iter().map(|folder| folder.ino.0).collect();
        let id = id_of(file.folder(), file.name());
        let Some(found) = self.trust.detector.lock().read(id.0, file.size(), &inos, None, Time::now()) else { return };
        let new = || Box::new(Mutex::new(Reading::new(found.deep, sort_of(file), Time::now())));
        path[found.level].reading.get_or_init(new).lock().deep |= found.deep;
    }

    /// Whether the folder is part of a dataset that is being read, or on the way to one. In bulk mode any will do, since
    /// `tar` and `rm` look at each folder again, and would otherwise wait longer for that than for its files.
    fn is_trusted_folder(&self, folder: &Arc<Folder>) -> bool {
        self.is_bulk || self.ttl.covers(folder.dataset_used.get()) || self.is_inside_dataset(folder)
    }

    fn is_inside_dataset(&self, folder: &Folder) -> bool {
        let is_in_use = |reading: &mut Reading| reading.deep && reading.is_in_use(self.ttl.0, Time::now());
        folder.parent.as_ref().and_then(|parent| with_reading(parent, is_in_use)) == Some(true)
            && !is_checkpoint_folder(&folder.prefix)
    }

    /// For an open that has rested. A kernel that is told of no more opens could not be kept from a rewritten checkpoint.
    pub fn is_surely_data(&self, file: &File) -> bool {
        let is_trusted = || with_reading(file.folder(), |reading| reading.trusts(sort_of(file))) == Some(true);
        !self.is_close_to_open || (is_trusted() && (sort_of(file).is_surely_data() || file.was_consumed()))
    }

    /// How long the kernel may keep an entry that no lookup asked for. `scan_lease` is that of a listing.
    pub fn lease(&self, entry: &Entry, scan_lease: Duration) -> Duration {
        let valid_for = self.valid_for(entry);
        // The kernel passes through a folder for every name below it. Whether it is there is asked at its `stat`.
        let Entry::File(file) = entry else { return valid_for };
        if !self.is_close_to_open {
            return valid_for;
        }
        let sort = sort_of(file);
        match with_reading(file.folder(), |reading| reading.trusts(sort)) {
            _ if file.is_volatile() => Duration::ZERO,
            Some(true) => valid_for,
            _ if sort == Sort::Checkpoint => Duration::ZERO,
            _ => valid_for.min(scan_lease),
        }
    }

    /// A thread looks a name up.
    pub async fn sight(
        self: &Arc<Self>,
        parent: &Arc<Folder>,
        name: &str,
        thread: u32,
        is_renaming: impl Fn() -> bool,
    ) -> Result<Sighting> {
        if !self.is_close_to_open || !is_name(name) {
            return self.sighting(parent, name, self.lookup(parent, name).await, Duration::ZERO);
        }
        let known = self.index.get(parent, name);
        let valid = known.clone().filter(|entry| entry.has_changes() || !self.valid_for(entry).is_zero());
        let is_trusted = match &valid {
            Some(Entry::File(file)) => file.has_changes() || self.is_trusted(file, false),
            Some(Entry::Folder(folder)) => self.is_trusted_folder(folder),
            None => false,
        };
        let id = id_of(parent, name);
        let mut rest = Rest::Once;
        if !is_trusted {
            let is_folder = matches!(known, Some(Entry::Folder(_)));
            let is_steady = |entry: &Entry| !matches!(entry, Entry::File(file) if file.is_volatile());
            let may_scan = valid.as_ref().is_some_and(is_steady) && Sort::of(&parent.prefix, name) != Sort::Checkpoint;
            rest = self.trust.askers.lock().look_up(thread, id, is_folder, may_scan, Time::now());
        }
        // The index may have forgotten what an earlier call found, which is no proof that the name is free.
        if valid.is_none() && (known.is_some() || !self.absences.lock().has(parent.ino, name)) {
            rest = Rest::No;
        }
        // A rename looks at both of its keys anyway, and the kernel holds the whole folder for as long as this takes.
        if rest == Rest::No && matches!(&valid, Some(own @ Entry::File(_)) if own.has_moved()) && is_renaming() {
            rest = Rest::Once;
        }
        let outcome = match rest {
            Rest::No => {
                let (outcome, answered) = Box::pin(self.verify(parent, name, known, Some(thread))).await;
                self.trust.askers.lock().give_pass(thread, id, answered, Time::now());
                if let (None, Ok(entry)) = (&valid, &outcome) {
                    self.note_check(parent, matches!(entry, Entry::Folder(_)));
                }
                outcome
            }
            _ => valid.ok_or(Error::NotFound),
        };
        if let Ok(Entry::File(_)) = &outcome {
            self.note_use(parent);
        }
        self.sighting(parent, name, outcome, self.keep_looping(rest, parent, name))
    }

    fn sighting(&self, parent: &Folder, name: &str, outcome: Result<Entry>, loop_lease: Duration) -> Result<Sighting> {
        match outcome {
            Ok(entry) => Ok(Sighting { lease: loop_lease.max(self.lease(&entry, Duration::ZERO)), entry: Some(entry) }),
            Err(Error::NotFound) => {
                Ok(Sighting { entry: None, lease: loop_lease.max(self.note_absence(parent, name)) })
            }
            Err(error) => Err(error),
        }
    }

    /// Returns a loop's lease, and checks its name in the background when that is due.
    fn keep_looping(self: &Arc<Self>, rest: Rest, parent: &Arc<Folder>, name: &str) -> Duration {
        let Rest::Loop { lease, needs_refresh } = rest else { return Duration::ZERO };
        if needs_refresh {
            let (namespace, parent, name) = (self.clone(), parent.clone(), name.to_owned());
            tokio::spawn(async move {
                let known = namespace.index.get(&parent, &name);
                drop(namespace.verify(&parent, &name, known, None).await);
            });
        }
        lease
    }

    /// Asks the bucket, and takes note of whether the name had changed.
    async fn verify(
        &self,
        parent: &Arc<Folder>,
        name: &str,
        known: Option<Entry>,
        thread: Option<u32>,
    ) -> (Result<Entry>, Answered) {
        self.transfers.traffic.renewal_heads.add(matches!(known, Some(Entry::File(_))).into());
        let outcome = self.check(parent, name, known.clone()).await;
        let answered = match (&known, &outcome) {
            (Some(Entry::File(old)), Ok(_)) if old.is_unexamined() => Answered::New,
            (Some(old), Ok(new)) if old.ino() == new.ino() => Answered::Unchanged,
            (None, Err(Error::NotFound)) => Answered::Unchanged,
            (None, Ok(_)) => Answered::New,
            (Some(_), Ok(_) | Err(Error::NotFound)) => Answered::Changed,
            (_, Err(_)) => return (outcome, Answered::New),
        };
        let id = id_of(parent, name);
        self.trust.askers.lock().checked(thread, id, answered, Time::now());
        // A folder in which other machines keep changing things is where they leave messages.
        if answered == Answered::Changed {
            self.trust.detector.lock().discount(parent.ino.0);
        }
        let sort = Sort::of(&parent.prefix, name);
        with_reading(parent, |reading| match (answered, &outcome) {
            (Answered::Changed, _) => reading.changed(sort, id, Time::now()),
            (Answered::Unchanged, Ok(Entry::File(_))) => reading.found_unchanged(sort, Time::now()),
            _ => {}
        });
        if let Ok(Entry::File(file)) = &outcome {
            let is_young = Time::now().seconds() - file.meta().modified < self.ttl.0.as_secs() as i64;
            file.set_volatile(answered == Answered::Changed || (file.is_volatile() && is_young));
        }
        (outcome, answered)
    }

    /// A thread opens a file, or asks whether a folder is there. Fails with `Stale` if the name has moved on.
    pub async fn reach(self: &Arc<Self>, entry: &Entry, thread: u32) -> Result<()> {
        let Some(parent) = entry.parent().filter(|_| self.is_close_to_open) else { return Ok(()) };
        let is_trusted = match entry {
            Entry::File(file) => file.has_changes() || file.is_gone() || self.is_trusted(file, true),
            // A program may still have it open, or work in it.
            Entry::Folder(folder) if folder.is_gone() => {
                return if parent.is_gone() || self.index.was_deleted(parent, entry) {
                    Ok(())
                } else {
                    Err(Error::Stale)
                };
            }
            Entry::Folder(folder) => self.is_trusted_folder(folder),
        };
        if is_trusted {
            return Ok(());
        }
        let name = entry.name();
        let is_folder = matches!(entry, Entry::Folder(_));
        let rest = self.trust.askers.lock().reach(thread, id_of(parent, name), is_folder, Time::now());
        if rest != Rest::No {
            self.keep_looping(rest, parent, name);
            return Ok(());
        }
        match Box::pin(self.verify(parent, name, Some(entry.clone()), Some(thread))).await.0 {
            // The index may have forgotten the entry, and given its version another number.
            Ok(Entry::File(found)) if matches!(entry, Entry::File(own) if own.is_version(&found.meta())) => Ok(()),
            Ok(found) if found.ino() == entry.ino() => Ok(()),
            Ok(_) | Err(Error::NotFound) => Err(Error::Stale),
            Err(error) => Err(error),
        }
    }

    /// Whether the kernel has to ask before it says that the folder is there.
    pub fn doubts(&self, folder: &Arc<Folder>) -> bool {
        self.is_close_to_open && folder.parent.is_some() && !self.is_trusted_folder(folder)
    }

    /// The C library asks for a folder's attributes as it opens it, when the open has just made sure of it.
    pub fn note_opening(&self, folder: &Folder, thread: u32) {
        if let Some(parent) = folder.parent.as_ref().filter(|_| self.is_close_to_open) {
            self.trust.askers.lock().give_pass(thread, id_of(parent, folder.name()), Answered::Unchanged, Time::now());
        }
    }

    /// The entries that a thread is shown as it begins to read a folder.
    pub async fn entries(self: &Arc<Self>, folder: &Arc<Folder>, thread: u32) -> Entries {
        let within_ttl = self.fresh_since(folder);
        if !self.is_close_to_open {
            return self.entries_since(folder, within_ttl);
        }
        let now = Time::now();
        let listed = self.trust.askers.lock().list(thread, folder.ino.0, now);
        let is_large = || self.index.snapshot(folder).0.len() >= LARGE_FOLDER;
        let since = match listed {
            _ if folder.written.load(Relaxed) || is_checkpoint_folder(&folder.prefix) => Time(now.0 + 1),
            Listed::Since(since) if !self.is_inside_dataset(folder) && !is_large() => {
                // Ranks list their dataset at the same moment, and should share one listing if it turns out large.
                if self.is_being_listed_at_length(folder, LARGE_FOLDER).await { within_ttl } else { Time(since.0 + 1) }
            }
            _ => within_ttl,
        };
        self.entries_since(folder, since.max(within_ttl))
    }

    /// A thread is being shown this many entries. Returns the lease for those that are no dataset's.
    pub fn scan_lease(&self, thread: u32, entries: usize) -> Duration {
        if self.is_close_to_open { self.trust.askers.lock().show(thread, entries, Time::now()) } else { Duration::ZERO }
    }

    /// This mount has changed what the bucket holds under the name, and the index has yet to hear.
    pub(super) fn note_own_change(&self, folder: &Arc<Folder>, name: &str, is_deletion: bool) {
        if !self.is_close_to_open {
            return;
        }
        let id = id_of(folder, name);
        // A free name can be taken without a look at it first.
        let grace = if is_deletion { Duration::ZERO } else { LONGEST_GRACE.min(self.transfers.round_trip() / 2) };
        self.trust.askers.lock().wrote(id, grace, Time::now());
        if matches!(self.known(folder, name), Some(Entry::File(old)) if !old.meta().version.0.is_empty()) {
            with_reading(folder, |reading| reading.changed(Sort::of(&folder.prefix, name), id, Time::now()));
        }
    }

    /// A program has taken a lock, and no loop or scan may hide what its last holder wrote.
    pub fn note_locking(&self) {
        self.trust.askers.lock().start_afresh();
    }
}
