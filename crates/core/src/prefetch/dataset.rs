//! A folder that is being read as a dataset: its files, and which of them the job seems to want.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::driver::{Driver, Step};
use crate::cache::Room;
use crate::namespace::{File, Folder, Ino, Listing, Namespace};
use crate::policy::epoch::Pattern;
use crate::policy::plan::Plan;
use crate::policy::{Schedule, detect};
use crate::read::Reader;
use crate::transfer::Priority;
use crate::{Time, status};

const FIRST_PAGES: u64 = 64;
/// Fetching stops when no file has been read for this long, or for a few of the reader's usual pauses.
const SHORTEST_SILENCE: Duration = Duration::from_secs(2);
const LONGEST_SILENCE: Duration = Duration::from_secs(120);
const SOON: Duration = Duration::from_secs(20);
const LULL: Duration = Duration::from_millis(300);

/// A dataset whose files are still being listed.
pub struct Candidate {
    pub root: Arc<Folder>,
    pub deep: bool,
    pub reads: Vec<File>,
    listing: Option<Arc<Listing>>,
    pub began: Time,
}

pub fn covers(root: &Folder, deep: bool, folder: &Arc<Folder>) -> bool {
    folder.ancestors().take(if deep { usize::MAX } else { 1 }).any(|above| above.ino == root.ino)
}

impl Candidate {
    pub fn new(namespace: &Arc<Namespace>, root: Arc<Folder>, deep: bool, reads: Vec<File>, began: Time) -> Self {
        let known = namespace.known_files(&root, deep, &mut |_| ControlFlow::Continue(()));
        let listing = (known != ControlFlow::Continue(true)).then(|| namespace.survey(&root, deep));
        listing.iter().for_each(|listing| listing.credit.add(FIRST_PAGES));
        Self { root, deep, reads, listing, began }
    }

    /// A listing that failed or was cut short still leaves the files that it found.
    pub fn is_ready(&self) -> bool {
        self.listing.as_ref().is_none_or(|listing| listing.outcome().is_some())
    }
}

#[derive(Default)]
struct Subfolder {
    files: u64,
    was_read: bool,
    read_subfolders: u32,
}

/// Where the reads have fallen.
#[derive(Default)]
struct Interest {
    folders: HashMap<Ino, Subfolder>,
    kinds: HashSet<String>,
    /// Some file was left out for lack of interest since the last pass began.
    passed_over: bool,
}

pub struct Dataset {
    pub root: Arc<Folder>,
    pub deep: bool,
    files: Vec<File>,
    /// Files that reads have added since it was made. They come last, whatever their names.
    additions: usize,
    pub plan: Plan,
    interest: Interest,
    began: Time,
    last_fetch: Time,
    pub last_read: Time,
    usual_pause: Duration,
    /// The share of the latest reads that a known order had foreseen.
    foreseen: f64,
}

impl Dataset {
    pub fn new(candidate: Candidate, namespace: &Namespace, reader: &Reader, may_swap: bool) -> Self {
        let Candidate { root, deep, reads, began, .. } = candidate;
        let (mut files, mut interest) = (Vec::new(), Interest::default());
        let _ = namespace.known_files(&root, deep, &mut |file| {
            file.mark().store(files.len() as u32, Relaxed);
            files.push(file.clone());
            // What an earlier mount cached of it is not stale data to be evicted.
            reader.cache.touch(reader.id(file));
            ControlFlow::Continue(())
        });
        files.shrink_to_fit();
        for run in files.chunk_by(|a, b| a.folder().ino == b.folder().ino) {
            for folder in run[0].folder().ancestors() {
                interest.folders.entry(folder.ino).or_default().files += run.len() as u64;
            }
        }
        let mut plan = Plan::new(files.iter().map(File::size).collect(), reader.cache.capacity(), may_swap, began);
        if reader.transfers.tier.is_some() {
            plan.scatter(fastrand::u64(..));
        }
        let (last_read, usual_pause) = (Time::now(), began.elapsed() / reads.len().max(1) as u32);
        let mut dataset = Self {
            root,
            deep,
            files,
            additions: 0,
            plan,
            interest,
            began,
            last_fetch: Time::NEVER,
            last_read,
            usual_pause,
            foreseen: 0.0,
        };
        for file in reads.into_iter().filter(|file| !file.is_gone()) {
            dataset.count(file, false);
        }
        // The same reads would found its successor. If they could outdate it, that would go on for ever.
        dataset.additions = 0;
        tracing::info!("dataset: {} files in {:?}", dataset.files.len(), dataset.root.prefix);
        dataset
    }

    /// So much has changed in the bucket, or in the index, that it should be listed afresh.
    pub fn is_outdated(&self) -> bool {
        self.additions > 64.max(self.files.len() / 2)
    }

    /// Returns whether it had been fetched on a guess.
    pub fn read(&mut self, file: File, from_ram: bool, was_foreseen: bool) -> bool {
        self.foreseen += (f64::from(u8::from(was_foreseen)) - self.foreseen) / 16.0;
        let pause = std::mem::replace(&mut self.last_read, Time::now()).elapsed();
        self.usual_pause = pause.min(LONGEST_SILENCE).max(self.usual_pause.mul_f64(0.9));
        self.count(file, from_ram)
    }

    /// Its order has just been worked out.
    pub fn stop_guessing(&mut self) {
        self.foreseen = 1.0;
    }

    fn count(&mut self, file: File, from_ram: bool) -> bool {
        let Interest { folders, kinds, passed_over } = &mut self.interest;
        let mut news = !kinds.contains(detect::kind(file.name())) && kinds.insert(detect::kind(file.name()).into());
        let mut new_child = false;
        for folder in file.folder().ancestors() {
            let known = folders.entry(folder.ino).or_default();
            known.read_subfolders += u32::from(new_child);
            new_child = !std::mem::replace(&mut known.was_read, true);
            news |= new_child;
            if !new_child {
                break;
            }
        }
        if news && std::mem::take(passed_over) {
            self.plan.rescan();
        }
        let mut index = file.mark().load(Relaxed) as usize;
        if self.files.get(index).is_none_or(|member| member.ino() != file.ino()) {
            index = self.files.len();
            file.mark().store(index as u32, Relaxed);
            self.plan.add_file(file.size());
            self.files.push(file);
            self.additions += 1;
        }
        let was_guessed = self.plan.is_unread(index);
        self.plan.read(index, from_ram, self.last_read);
        was_guessed
    }

    /// Whether guessing is under way, and about to have cached all of it. A long search would only slow that.
    pub fn is_nearly_fetched(&self, reader: &Reader) -> bool {
        let total = self.plan.total_bytes();
        let rate = self.plan.fetched_bytes() as f64 / self.began.elapsed().as_secs_f64();
        self.last_fetch.elapsed() < LULL && total < reader.cache.capacity() && total as f64 <= rate * SOON.as_secs_f64()
    }

    pub fn step(&mut self, reader: &Arc<Reader>, allowance: u64) -> Step {
        let is_silent = self.last_read.elapsed() > (self.usual_pause * 3).clamp(SHORTEST_SILENCE, LONGEST_SILENCE);
        if is_silent || self.foreseen > 0.25 {
            return Step::Idle;
        }
        let Self { plan, files, interest, .. } = self;
        let room = Room(if plan.may_displace() { plan.horizon() } else { Time::NEVER });
        let fetched = plan.fetched_bytes();
        let step = Driver { reader, schedule: plan, files, room, priority: Priority::Speculative, allowance }.step(
            |plan, file| {
                let wanted = interest.wants(file, plan, files.len());
                interest.passed_over |= !wanted;
                wanted && !file.is_surcharged()
            },
        );
        if self.plan.fetched_bytes() > fetched {
            self.last_fetch = Time::now();
        }
        step
    }

    /// `root` is the mount's prefix.
    pub fn status(&self, root: &str) -> status::Dataset {
        let (epochs, path) = (self.plan.epochs(), self.root.prefix[root.len()..].into());
        let ((epoch, files_read), is_sampled) = (epochs.progress(), epochs.pattern() == Pattern::Sampling);
        status::Dataset {
            path,
            files: self.files.len() as u64,
            bytes: self.plan.total_bytes(),
            epoch: (!is_sampled).then_some(epoch),
            files_read: (!is_sampled).then_some(files_read),
            prefetched_bytes: self.plan.fetched_bytes(),
            unread_bytes: self.plan.unread_bytes(),
            known_share: None,
        }
    }

    pub fn unread_bytes(&self) -> u64 {
        self.plan.unread_bytes()
    }
}

impl Interest {
    fn wants(&self, file: &File, plan: &Plan, files: usize) -> bool {
        let tally = |folder: &Folder| self.folders.get(&folder.ino);
        let unread = file.folder().ancestors().take_while(|folder| tally(folder).is_some_and(|known| !known.was_read));
        let belongs = unread.last().is_none_or(|folder| {
            let expected = plan.reads() as f64 * tally(folder).map_or(0, |known| known.files) as f64 / files as f64;
            let siblings = folder.parent.as_ref().and_then(|parent| tally(parent));
            detect::unread_folder_belongs(expected, siblings.map_or(0, |known| known.read_subfolders))
        });
        (belongs || plan.is_following()) && self.kinds.contains(detect::kind(file.name()))
    }
}
