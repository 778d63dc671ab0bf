//! Carries out a [`Schedule`], one file at a time.

use std::sync::Arc;

use crate::cache::{Eviction, Room};
use crate::namespace::File;
use crate::policy::Schedule;
use crate::read::{Fill, Reader, request_memory};
use crate::transfer::Priority;

/// Files that are still open, which are tried before giving up for now.
const BUSY_VICTIMS: usize = 8;

#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
pub enum Step {
    /// Only a read can change anything.
    Idle,
    /// It may be able to go on in a moment.
    Blocked,
    Moved,
}

pub struct Driver<'a, S> {
    pub reader: &'a Arc<Reader>,
    pub schedule: &'a mut S,
    pub files: &'a [File],
    pub room: Room,
    pub priority: Priority,
    /// How many more bytes may be fetched and left unread.
    pub allowance: u64,
}

impl<S: Schedule> Driver<'_, S> {
    pub fn step(self, wanted: impl FnOnce(&S, &File) -> bool) -> Step {
        let Self { reader, schedule, files, room, priority, allowance } = self;
        let Some(file) = schedule.candidate().map(|index| &files[index]) else { return Step::Idle };
        let size = file.size();
        let id = reader.id(file);
        let useless = || reader.has(file) || !reader.cache.can_hold(id, size);
        if file.is_gone() || !wanted(schedule, file) || useless() {
            schedule.settle(false);
            return Step::Moved;
        }
        if size > allowance || !schedule.affords(size) {
            return Step::Idle;
        }
        if reader.is_disk_behind(id) {
            return Step::Blocked;
        }
        let Some(mut permit) = reader.transfers.try_admit(priority, request_memory(size)) else {
            return Step::Blocked;
        };
        let mut busy = Vec::new();
        let step = loop {
            match reader.fill(file, room, permit) {
                Fill::NoRoom(unused) => permit = unused,
                fill => {
                    schedule.settle(!matches!(fill, Fill::Present(_)));
                    // A large file goes on to queue for permits of its own, and should get them before the next does.
                    break if matches!(fill, Fill::Queued(_)) { Step::Blocked } else { Step::Moved };
                }
            }
            let mut victims = std::iter::from_fn(|| schedule.victim());
            let evicted = victims.find_map(|victim| match reader.cache.evict(reader.id(&files[victim])) {
                Eviction::Done => Some(true),
                Eviction::Absent => None,
                Eviction::Busy => {
                    busy.push(victim);
                    (busy.len() >= BUSY_VICTIMS).then_some(false)
                }
            });
            if evicted != Some(true) {
                break if busy.is_empty() { Step::Idle } else { Step::Blocked };
            }
        };
        busy.into_iter().for_each(|victim| schedule.spare(victim));
        step
    }
}
