//! What follows from a draft's present stage without any call: when to publish it, when to give it up, and what it is worth.

use std::time::Duration;

use super::{Failure, Life, Stage};
use crate::policy::draft::closing::Open;
use crate::policy::draft::events::{Cause, Chore, Trouble, Worth};
use crate::{MIB, Time};

/// With the upload itself, these keep the promises of 10 s and 5 s.
const LOG_DELAY: Duration = Duration::from_secs(5);
const WRITE_BACK_DELAY: Duration = Duration::from_secs(2);
/// Where a store makes a log's old bytes travel again, its uploads are spaced so that they average no more than this.
const RESENT_BYTES_PER_SECOND: u64 = 2 * MIB;
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(20);
/// A file that its writer takes for stored outlasts refusals for this long, as while a key is rotated.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(60);
/// Enough for the rename that follows the close of a temporary file.
const RENAME_DELAY: Duration = Duration::from_millis(100);
/// For a write-back file that is likely to be opened again soon.
const WRITE_BACK_LINGER: Duration = Duration::from_secs(60);

impl Life {
    /// Whether a write-back close has returned for bytes that are still to be sent.
    pub fn is_deferred(&self) -> bool {
        self.has_changes() && (self.has_deferred() || (self.is_write_back && self.is_promised()))
    }

    pub(super) fn is_publishable(&self, now: Time) -> bool {
        matches!(self.stage, Stage::Changed { .. }) && (self.is_promised() || self.growth.is_log(now))
    }

    pub(super) fn reason_to_give_up(&self, now: Time) -> Option<(Cause, Worth)> {
        if self.upload.is_some() {
            return None;
        }
        match self.stage {
            // At once, without waiting for the kernel's release, so that the next open finds the good object.
            Stage::Spoiled(cause) if self.is_unmounting || !self.opens.values().any(Open::has_owner) => {
                Some((cause, self.worth_without_promise()))
            }
            Stage::Changed { .. } if self.is_unmounting || self.opens.is_empty() => match self.failure {
                Some(failure) if failure.told == self.edits && !self.is_promised() => {
                    Some((Cause::UploadFailed, Worth::Refused))
                }
                Some(failure) if self.is_unmounting || self.is_hopeless(failure) => {
                    Some((Cause::UploadFailed, Worth::Promised))
                }
                None if self.is_unmounting && !self.is_publishable(now) => Some((Cause::Unmounted, Worth::Unfinished)),
                _ => None,
            },
            _ => None,
        }
    }

    fn is_hopeless(&self, failure: Failure) -> bool {
        let is_final = match failure.trouble {
            Trouble::Outage => false,
            Trouble::Refusal => failure.at - failure.since >= REFUSAL_PATIENCE,
            Trouble::Conflict => true,
        };
        is_final && failure.edit == self.edits
    }

    pub fn chore(&self, now: Time) -> Chore {
        let at = |due: Time, chore| if due <= now { chore } else { Chore::WakeAt(due) };
        let is_closed = self.opens.is_empty();
        match self.stage {
            _ if self.upload.is_some() => Chore::Rest,
            Stage::Stored if self.is_unmounting => Chore::Retire,
            Stage::Stored if is_closed && self.is_write_back && self.growth.is_revisited() && self.edits > 0 => {
                at(self.last_released + WRITE_BACK_LINGER, Chore::Retire)
            }
            Stage::Stored if is_closed => Chore::Retire,
            Stage::Changed { .. } if self.is_unmounting => Chore::Publish,
            Stage::Changed { since } => self.due(since, now).map_or(Chore::Rest, |due| at(due, Chore::Publish)),
            Stage::Stored | Stage::Spoiled(_) => Chore::Rest,
            Stage::GivingUp(cause, worth) => Chore::Keep(cause, worth),
            Stage::Unlinked | Stage::GivenUp(_) | Stage::Retired => Chore::End,
        }
    }

    pub(super) fn log_delay(&self) -> Duration {
        let usual = if self.is_write_back { WRITE_BACK_DELAY } else { LOG_DELAY };
        usual.max(Duration::from_secs(self.resent_bytes / RESENT_BYTES_PER_SECOND))
    }

    /// When to publish without being asked.
    fn due(&self, since: Time, now: Time) -> Option<Time> {
        let log_due = since + self.log_delay();
        let is_whole = self.is_promised() || self.opens.is_empty();
        if !is_whole && !self.growth.is_log(log_due.max(now)) {
            return None;
        }
        match self.failure {
            Some(Failure { trouble: Trouble::Conflict, .. }) if !self.opens.is_empty() => None,
            Some(Failure { at, in_a_row, .. }) => Some(at + LONGEST_RETRY_PAUSE.min(LOG_DELAY * in_a_row)),
            None if self.opens.is_empty() && !self.is_write_back => Some(now),
            None if self.opens.is_empty() && !self.growth.is_revisited() => {
                Some(log_due.min(self.last_released + RENAME_DELAY))
            }
            None => Some(log_due),
        }
    }

    /// What the staged file would be worth after a crash at this moment. None if nobody would miss it.
    pub fn worth(&self, now: Time) -> Option<Worth> {
        // A close that is still waiting will fail if the daemon dies, so that one promises nothing yet.
        let is_unwatched = self.has_deferred() || self.failure.is_some() || self.opens.is_empty();
        match self.stage {
            Stage::Changed { .. } if self.growth.is_log(now) => Some(Worth::Promised),
            Stage::Changed { .. } if self.is_promised() && is_unwatched => Some(Worth::Promised),
            Stage::Changed { .. } | Stage::Spoiled(_) => Some(self.worth_without_promise()),
            Stage::GivingUp(_, worth) => Some(worth),
            Stage::Stored | Stage::Unlinked | Stage::GivenUp(_) | Stage::Retired => None,
        }
    }

    fn worth_without_promise(&self) -> Worth {
        let is_refused = self.failure.is_some_and(|failure| failure.told == self.edits);
        if is_refused { Worth::Refused } else { Worth::Unfinished }
    }
}
