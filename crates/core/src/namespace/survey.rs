//! Lists what nobody has asked for yet, when that is cheaper than answering each question by itself.
//!
//! Three things start a survey: a walk that opens folder after folder, many lookups that each need a request, and a TTL
//! that runs out while the folder is in use. A survey gets a few pages of credit for each such use, so it stops when
//! they do, and an idle mount sends nothing.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use super::Namespace;
use super::entry::Folder;
use super::listing::{Intake, Listing, Tally};
use crate::{Result, Time, Ttl};

const CHECKS: u64 = 16;
const CHECK_WINDOW: Duration = Duration::from_secs(10);
/// A page of a listing costs about as much time as this many single checks.
const CHECKS_PER_PAGE: u64 = 4;
const PAGES_PER_USE: u64 = 4;
const WALK: u64 = 3;
const WALK_WINDOW: Duration = Duration::from_secs(3);
/// If the walk still waits after this many more folders, the survey is busy elsewhere, and one starts a level down.
const WALK_PER_LEVEL: u64 = 24;
const PAGES_PER_FOLDER: u64 = 32;
const OPENED_LATELY: Duration = Duration::from_secs(30);

/// Counts events that follow each other closely.
#[derive(Default)]
struct Burst {
    count: u64,
    began: Time,
    last: Time,
}

impl Burst {
    fn add(&mut self, now: Time, longest_gap: Duration) -> u64 {
        if now - self.last > longest_gap {
            *self = Self { count: 0, began: now, last: now };
        }
        (self.count, self.last) = (self.count + 1, now);
        self.count
    }
}

#[derive(Default)]
pub struct Activity {
    /// The listing of this folder alone, and the deep one.
    running: [Option<Arc<Listing>>; 2],
    opened: Time,
    cold_folders: Burst,
    checks: Burst,
    checks_are_deep: bool,
    uses: Burst,
    /// Of the last survey that ran to its end.
    pages: u64,
    deep_listed: Option<Time>,
    /// The latest deep survey is due to be repeated.
    renews: bool,
    /// Everything below does not fit in the index.
    too_large: bool,
}

impl Activity {
    fn is_renewing(&self) -> bool {
        self.renews && self.running[1].is_some()
    }

    fn checks_worth_a_listing(&self) -> u64 {
        CHECKS.max(self.pages * CHECKS_PER_PAGE)
    }
}

impl Namespace {
    /// Joins a listing that is running and fresh, or starts one. It has no credit of its own.
    pub fn survey(self: &Arc<Self>, folder: &Arc<Folder>, deep: bool) -> Arc<Listing> {
        let running = &mut folder.activity.lock().running[usize::from(deep)];
        if let Some(listing) = running.as_ref().filter(|listing| deep || listing.began >= self.fresh_since(folder)) {
            return listing.clone();
        }
        let listing = running.insert(Listing::new(deep)).clone();
        tokio::spawn(self.clone().run(folder.clone(), listing.clone()));
        listing
    }

    /// Lists everything, unless that takes more than `pages` or `enough` says so. Nothing else shares this listing.
    pub async fn census(&self, pages: u64, enough: impl Fn(&Tally) -> bool + Sync) -> Result<Tally> {
        let listing = Listing::new(true);
        listing.credit.add(pages);
        self.list(&self.root, &listing, &enough).await
    }

    async fn list(
        &self,
        folder: &Arc<Folder>,
        listing: &Listing,
        enough: &(dyn Fn(&Tally) -> bool + Sync),
    ) -> Result<Tally> {
        let enough = |tally: &Tally| {
            let too_large = listing.deep && tally.weight > self.index.limit * 3 / 4;
            folder.activity.lock().too_large |= too_large;
            too_large || enough(tally)
        };
        let mut intake = Intake::new(&self.index, listing, folder, &enough);
        let landmarks = self.landmarks(folder, listing.deep);
        self.transfers.list_all(&folder.prefix, listing.deep, landmarks, &listing.credit, &mut intake).await?;
        Ok(intake.finish())
    }

    /// Known keys at which to split a listing. Its pages must overlap, even after a few more files have come.
    fn landmarks(&self, folder: &Arc<Folder>, deep: bool) -> Vec<String> {
        let (spacing, mut files, mut landmarks) = ((self.transfers.store.page_size() * 63 / 64).max(1), 0, Vec::new());
        let _ = self.known_files(folder, deep, &mut |file| {
            files += 1;
            landmarks.extend((files % spacing == 0).then(|| file.key()));
            ControlFlow::Continue(())
        });
        landmarks
    }

    async fn run(self: Arc<Self>, folder: Arc<Folder>, listing: Arc<Listing>) {
        let (deep, began) = (listing.deep, listing.began);
        let outcome = self.list(&folder, &listing, &|_| false).await;
        {
            let mut activity = folder.activity.lock();
            activity.running[usize::from(deep)].take_if(|running| Arc::ptr_eq(running, &listing));
            if let Ok(tally) = &outcome {
                let pages = tally.keys.div_ceil(self.transfers.store.page_size() as u64);
                let is_renewal = std::mem::replace(&mut activity.pages, pages) > 0;
                self.transfers.traffic.renewal_lists.add(if is_renewal { pages } else { 0 });
                activity.deep_listed = activity.deep_listed.max(deep.then_some(began));
                activity.renews |= deep;
            }
        }
        let keys = outcome.as_ref().map_or(0, |tally| tally.keys);
        listing.end(outcome.map(drop));
        drop(listing);
        if keys >= CHECKS && self.ttl != Ttl::ZERO && self.ttl != Ttl::FOREVER {
            tokio::time::sleep(self.ttl.left(began)).await;
            self.renew(&folder, deep, began);
        }
    }

    fn renew(self: &Arc<Self>, folder: &Arc<Folder>, deep: bool, last_began: Time) {
        let renewed_above = folder.ancestors().skip(usize::from(deep)).any(|above| above.activity.lock().renews);
        let mut activity = folder.activity.lock();
        let in_use = activity.uses.last.elapsed() < self.idle_after();
        let worthwhile = in_use && std::mem::take(&mut activity.uses.count) >= activity.checks_worth_a_listing();
        let superseded = if deep { activity.deep_listed } else { self.index.listed(folder) } > Some(last_began);
        if deep && !superseded {
            activity.renews = worthwhile && !renewed_above;
        }
        let pages = activity.pages;
        drop(activity);
        if worthwhile && !renewed_above && !superseded {
            self.survey(folder, deep).credit.add(3 * pages + CHECKS);
        }
    }

    fn idle_after(&self) -> Duration {
        (self.ttl.0 / 4).min(CHECK_WINDOW)
    }

    /// A file in this folder was looked up or opened.
    pub fn note_use(&self, folder: &Arc<Folder>) {
        let (now, mut pages) = (Time::now(), PAGES_PER_USE);
        for (level, above) in folder.ancestors().enumerate() {
            let mut activity = above.activity.lock();
            activity.uses.add(now, self.ttl.0);
            let [shallow, deep] = &activity.running;
            // Only the nearest survey earns it.
            if let Some(listing) = shallow.as_ref().filter(|_| level == 0).or(deep.as_ref()).filter(|_| pages > 0) {
                listing.credit.add(std::mem::take(&mut pages));
            }
        }
    }

    /// A name in this folder took a request to find.
    pub(super) fn note_check(self: &Arc<Self>, folder: &Arc<Folder>, found_folder: bool) {
        if self.ttl == Ttl::ZERO || folder.ancestors().any(|above| above.activity.lock().is_renewing()) {
            return;
        }
        let now = Time::now();
        for (level, above) in folder.ancestors().enumerate() {
            let listed = self.index.listed(above);
            let mut activity = above.activity.lock();
            let is_deep = level > 0 || found_folder;
            if activity.running[1].is_some() || (!is_deep && activity.running[0].is_some()) {
                return;
            }
            let checks = activity.checks.add(now, CHECK_WINDOW);
            activity.checks_are_deep = is_deep || (activity.checks_are_deep && checks > 1);
            let deep = activity.checks_are_deep;
            let per_ttl = checks as f64 * self.ttl.0.div_duration_f64(now - activity.checks.began);
            let fresh = if deep { activity.deep_listed } else { listed }.is_some_and(|began| self.ttl.covers(began));
            let cheaper = checks >= CHECKS && per_ttl >= activity.checks_worth_a_listing() as f64;
            if cheaper && !fresh && !(deep && activity.too_large) {
                drop(activity);
                above.ancestors().for_each(|above| above.activity.lock().checks = Burst::default());
                return self.survey(above, deep).credit.add(checks * PAGES_PER_USE);
            }
        }
    }

    /// This folder's entries are being read, and if `cold` that takes a request.
    pub(super) fn note_walk(self: &Arc<Self>, folder: &Arc<Folder>, cold: bool) {
        let now = Time::now();
        folder.activity.lock().opened = now;
        let walked =
            |(level, above): &(usize, &Arc<Folder>)| *level == 0 || now - above.activity.lock().opened < OPENED_LATELY;
        let chain: Vec<_> = folder.ancestors().skip(1).enumerate().take_while(walked).map(|(_, above)| above).collect();
        let mut threshold = WALK;
        for above in chain.into_iter().rev().filter(|_| cold && self.ttl != Ttl::ZERO) {
            let mut activity = above.activity.lock();
            let fresh = activity.deep_listed.is_some_and(|began| self.ttl.covers(began));
            if activity.too_large
                || (fresh && activity.running[1].is_none() && self.index.weight() < self.index.limit / 2)
            {
                continue;
            }
            if activity.cold_folders.add(now, WALK_WINDOW) == threshold {
                drop(activity);
                self.survey(above, true).credit.add(PAGES_PER_FOLDER);
            }
            threshold += WALK_PER_LEVEL;
        }
        if let Some(listing) = folder.ancestors().find_map(|above| above.activity.lock().running[1].clone()) {
            listing.credit.add(PAGES_PER_FOLDER);
        }
    }
}
