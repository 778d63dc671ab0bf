//! Weighs all that is known of how one large file is read: its streams, its layout, and how long its readers have waited.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use super::layout::{Guidance, Layout, Table};
use super::readahead::{ALIGNMENT, Advice, FIRST_FETCH, Readahead};
use crate::{MIB, Time};

/// Fewer waits than this are a look at a file, however short it is.
const LEAST_WAITS: u32 = 8;
/// How far a reader of tensors is expected to go on from where it is.
const MODEL_WINDOW: u64 = 64 * MIB;
/// Enough for the few GB a second at which the kernel takes pages in.
const PAGER_WINDOW: u64 = 384 * MIB;

/// Whether the rest of the file is wanted.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Appetite {
    /// As far as the streams have earned it.
    Earned,
    /// The layout says no.
    Parts,
    /// The program has said which ranges it reads.
    Announced,
    /// Waiting for scattered reads has cost as much as fetching it would.
    PaidFor,
    Tensors,
}

pub struct Guide {
    pub streams: Readahead,
    size: u64,
    layout: Option<Layout>,
    appetite: Appetite,
    /// A pager reads all of it in order. What is fetched further ahead than that needs would have to be read back.
    pub is_paged_in: bool,
    waits: u32,
    /// The time in which any scattered read was waiting, up to `waited_until`.
    waited: Duration,
    waited_until: Time,
}

pub struct Plan {
    pub advice: Advice,
    /// If there are any, they take the place of those of earlier reads.
    pub parts: Vec<Range<u64>>,
}

/// Fetches begin and end on disk blocks.
pub fn aligned(range: &Range<u64>, size: u64) -> Range<u64> {
    range.start - range.start % ALIGNMENT..range.end.next_multiple_of(ALIGNMENT).min(size)
}

impl Guide {
    pub fn new(size: u64) -> Self {
        Self {
            streams: Readahead::new(size),
            size,
            layout: None,
            appetite: Appetite::Earned,
            is_paged_in: false,
            waits: 0,
            waited: Duration::ZERO,
            waited_until: Time::NEVER,
        }
    }

    pub fn learn(&mut self, layout: Layout) {
        self.layout.get_or_insert(layout);
    }

    pub fn has_layout(&self) -> bool {
        self.layout.is_some()
    }

    pub fn table(&self) -> Option<&Table> {
        if let Some(Layout::Table(table)) = &self.layout { Some(table) } else { None }
    }

    pub fn columns(&self) -> Option<&BTreeSet<u32>> {
        self.table()?.columns().filter(|columns| !columns.is_empty())
    }

    pub fn is_loading_model(&self) -> bool {
        matches!(&self.layout, Some(Layout::Model(model)) if model.is_loading())
    }

    pub fn announce(&mut self) {
        self.appetite = Appetite::Announced;
    }

    pub fn is_announced(&self) -> bool {
        self.appetite == Appetite::Announced
    }

    /// Whether all of it is expected to be read soon, and not only to be worth caching.
    pub fn is_read_in_bulk(&self) -> bool {
        match self.appetite {
            Appetite::Tensors => self.is_loading_model(),
            Appetite::Earned | Appetite::PaidFor => {
                !self.has_layout() && self.streams.fill_allowance() >= self.size && self.streams.has_long_runs()
            }
            Appetite::Parts | Appetite::Announced => false,
        }
    }

    /// How much of the file may be fetched in all, wherever the reader is.
    pub fn fill_allowance(&self, is_open: bool) -> u64 {
        // A file that was mostly read is finished after it is closed, so that the next open finds it whole.
        let goes_on = is_open || self.streams.served() >= self.size / 2;
        match self.appetite {
            _ if self.is_paged_in => 0,
            Appetite::Earned if goes_on => self.streams.fill_allowance(),
            Appetite::Tensors if goes_on => u64::MAX,
            // Such a reader may open it again for every batch.
            Appetite::PaidFor => u64::MAX,
            _ => 0,
        }
    }

    /// `room` is how many bytes all streams together may be ahead, and `reach` how many of those memory can hold.
    pub fn read(&mut self, read: &Range<u64>, room: u64, reach: u64) -> Plan {
        let room = if self.is_paged_in { room.min(reach).min(PAGER_WINDOW) } else { room };
        let mut advice = self.streams.read(read, room);
        let mut parts = Vec::new();
        let layout = self.layout.as_mut().filter(|_| self.appetite != Appetite::Announced);
        let appetite = match layout.map_or(Guidance::Usual, |layout| layout.read(read, reach)) {
            Guidance::Usual => Appetite::Earned,
            Guidance::Onward => Appetite::Parts,
            Guidance::Parts(exact) => {
                parts.extend(exact.iter().map(|part| aligned(part, self.size)));
                let own = parts.iter().find(|part| part.start < read.end);
                let end = own.map_or(0, |part| part.end.min(read.start + FIRST_FETCH));
                advice.now = aligned(&(read.start..read.end.max(end)), self.size);
                advice.soon = advice.now.end..advice.now.end;
                Appetite::Parts
            }
            Guidance::Whole => {
                // Otherwise the stream runs backwards.
                if advice.soon.start >= read.start {
                    advice.now = aligned(&(read.start..read.end.max(read.start + FIRST_FETCH)), self.size);
                    let end = advice.soon.end.max(read.end + MODEL_WINDOW.min(reach));
                    advice.soon = aligned(&(advice.soon.start..end), self.size);
                }
                Appetite::Tensors
            }
        };
        let is_settled = matches!(self.appetite, Appetite::Announced | Appetite::PaidFor);
        if !is_settled || appetite == Appetite::Tensors {
            self.appetite = appetite;
        }
        Plan { advice, parts }
    }

    /// A read that followed no other has waited for the bucket. `fetching_all` is how long the whole file would take.
    pub fn waited(&mut self, wait: Range<Time>, fetching_all: Duration) {
        self.waits = self.waits.saturating_add(1);
        self.waited += wait.end - wait.start.max(self.waited_until);
        self.waited_until = wait.end;
        // A table's other columns would never be read.
        let may_gain = matches!(self.appetite, Appetite::Earned | Appetite::Parts) && self.table().is_none();
        if may_gain && self.waits >= LEAST_WAITS && self.waited >= fetching_all {
            self.appetite = Appetite::PaidFor;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many rounds of waits of 30 ms it takes for the file to be wanted.
    fn rounds_until_wanted(guide: &mut Guide, workers: u64, fetching_all: Duration) -> Option<u64> {
        (1..1000).find(|round| {
            for _ in 0..workers {
                guide.waited(Time(round * 100_000)..Time(round * 100_000 + 30_000), fetching_all);
            }
            guide.fill_allowance(false) > 0
        })
    }

    #[test]
    fn scattered_reads_fetch_the_file_once_their_waits_have_cost_as_much() {
        let rounds =
            |workers, millis| rounds_until_wanted(&mut Guide::new(MIB), workers, Duration::from_millis(millis));
        assert_eq!(rounds(1, 3000), Some(100));
        assert_eq!(rounds(8, 3000), Some(100), "waits that overlap cost the job no more");
        assert_eq!(rounds(1, 10), Some(8), "a few reads are only a look");
    }

    #[test]
    fn announced_ranges_never_fetch_the_rest() {
        let mut guide = Guide::new(64 * MIB);
        guide.announce();
        for step in 0..30 {
            guide.read(&(2 * step * MIB..(2 * step + 1) * MIB), u64::MAX, u64::MAX);
        }
        assert_eq!(rounds_until_wanted(&mut guide, 1, Duration::ZERO), None);
    }
}
