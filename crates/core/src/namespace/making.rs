//! Finds names free without a request, for the threads of [`crate::policy::trust::Makers`].

use std::sync::Arc;

use super::{Folder, Namespace};
use crate::Time;
use crate::policy::trust::OLDEST_LISTING;

impl Namespace {
    /// For a thread that is about to make the name. Returns whether a recent listing lacks it.
    pub fn presume_free(self: &Arc<Self>, folder: &Arc<Folder>, name: &str, thread: u32) -> bool {
        let Some(terms) = self.makers.lock().terms(thread, self.ttl.0, Time::now()) else { return false };
        // Asked before and after, since meanwhile the index may forget the name or a listing may find it.
        let is_unknown = self.index.get(folder, name).is_none();
        let listed = self.index.listed(folder);
        if listed < Some(terms.aging) {
            // A page for each new name costs no more than asking for those names would.
            self.survey_since(folder, false, terms.began).credit.add(1);
        }
        let is_free = is_unknown && listed >= Some(terms.oldest) && self.index.get(folder, name).is_none();
        if is_free {
            self.note_absence(folder, name);
        }
        is_free
    }

    /// Whether a recent listing has shown nothing that this mount has not deleted since.
    pub fn was_just_empty(&self, folder: &Arc<Folder>) -> bool {
        !self.index.any(folder, |_| true)
            && self.index.listed(folder).is_some_and(|listed| listed.elapsed() < OLDEST_LISTING)
    }

    pub fn names_in_a_row(&self) -> u32 {
        self.makers.lock().names_in_a_row(Time::now())
    }

    pub fn found_free(&self, thread: u32) {
        self.makers.lock().found_free(thread, Time::now());
    }

    /// This mount began to make the folder at that time, and the bucket had no such folder.
    pub fn note_empty(&self, folder: &Arc<Folder>, since: Time) {
        self.index.complete(&self.index.hold(folder), since);
    }
}
