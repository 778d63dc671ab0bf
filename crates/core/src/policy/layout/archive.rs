//! Zip files, and so `.npz` and PyTorch's. Whoever begins to read a member will read it to its end.

use std::cell::Cell;
use std::io;
use std::ops::Range;

use rawzip::{RECOMMENDED_BUFFER_SIZE, ReaderAt, ZipLocator};

use super::{Guidance, Layout, MOST_PARTS, Model, Puzzle};
use crate::{KIB, MIB};

const END_MAGIC: &[u8] = b"PK\x05\x06";
/// The record that ends an archive, without its comment.
const END_RECORD: usize = 22;
/// A longer comment hides the record.
const SEARCHED: usize = 1024;
/// Enough for the records that say where the directory is.
const LEAST_TAIL: u64 = 64 * KIB;
/// A program may want only the shape of an array, so a long member is fetched in steps.
const FIRST_WINDOW: u64 = 16 * MIB;
const LONGEST_SPILL: u64 = 128 * KIB;
const GROWTH: u64 = 8;
/// After so many steps from a member to the next, the archive is being read in order.
const STREAK: u32 = 2;

#[derive(Debug)]
pub struct Archive {
    /// Where each member begins, and then the directory.
    pub(super) starts: Vec<u64>,
    /// The members that the latest read began and ended in.
    latest: Option<(usize, usize)>,
    streak: u32,
}

impl Archive {
    /// The index of the next start.
    fn member_at(&self, offset: u64) -> usize {
        self.starts.partition_point(|start| *start <= offset)
    }

    pub(super) fn read(&mut self, read: &Range<u64>, room: u64) -> Guidance {
        let member = self.member_at(read.start);
        let (Some(&end), 1..) = (self.starts.get(member), member) else { return Guidance::Parts(Vec::new()) };
        self.streak = match self.latest {
            Some((first, _)) if member == first => self.streak,
            Some((first, last)) if (first..=last + 1).contains(&member) => self.streak.saturating_add(1),
            _ => 0,
        };
        self.latest = Some((member, self.member_at(read.end - 1)));
        if self.streak >= STREAK {
            return Guidance::Onward;
        }
        let window = FIRST_WINDOW.max(GROWTH * (read.end - self.starts[member - 1])).min(room);
        // A buffered reader's last read goes past the member's end.
        let spill = (read.end - read.start).min(LONGEST_SPILL);
        let directory = self.starts[self.starts.len() - 1];
        let rest = read.start..(end + spill).min(directory).min(read.end + window);
        Guidance::Parts(vec![rest])
    }
}

/// The end of a file, which notes how much more of it was asked for.
struct Tail<'a> {
    bytes: &'a [u8],
    size: u64,
    needed: Cell<u64>,
}

impl ReaderAt for Tail<'_> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let from_end = self.size.saturating_sub(offset);
        let Some(start) = (self.bytes.len() as u64).checked_sub(from_end) else {
            self.needed.set(self.needed.get().max(from_end));
            return Err(io::ErrorKind::UnexpectedEof.into());
        };
        io::Read::read(&mut &self.bytes[start as usize..], buffer)
    }
}

pub(super) fn has_magic(tail: &[u8]) -> bool {
    tail.windows(END_RECORD).rev().take(SEARCHED).any(|record| record.starts_with(END_MAGIC))
}

pub(super) fn parse(bytes: &[u8], size: u64) -> Result<Layout, Puzzle> {
    if !has_magic(bytes) {
        return Err(Puzzle::Unknown);
    }
    let tail = Tail { bytes, size, needed: Cell::new(0) };
    let layout = read_directory(&tail);
    match tail.needed.get() {
        0 => layout.ok_or(Puzzle::Unknown),
        needed => Err(Puzzle::Needs(needed.max(LEAST_TAIL.min(size)))),
    }
}

fn read_directory(tail: &Tail) -> Option<Layout> {
    let mut buffer = vec![0; RECOMMENDED_BUFFER_SIZE];
    let locator = ZipLocator::new().max_search_space((SEARCHED + END_RECORD) as u64);
    let archive = locator.locate_in_reader(tail, &mut buffer, tail.size).ok()?;
    let directory = archive.directory_offset();
    let mut entries = archive.entries(&mut buffer);
    let mut starts = vec![directory];
    let mut has_pickle = false;
    let mut first_tensor = directory;
    while let Some(entry) = entries.next_entry().ok()? {
        let start = entry.local_header_offset();
        if start >= directory || starts.len() > MOST_PARTS {
            return None;
        }
        starts.push(start);
        // `torch.save` writes `NAME/data.pkl`, and a member `NAME/data/KEY` for each tensor.
        let path = entry.file_path();
        let inner = path.as_bytes().splitn(2, |byte| *byte == b'/').nth(1).unwrap_or_default();
        has_pickle |= inner == b"data.pkl";
        if inner.starts_with(b"data/") {
            first_tensor = first_tensor.min(start);
        }
    }
    if has_pickle && first_tensor < directory {
        return Some(Layout::Model(Model::new(first_tensor..directory)));
    }
    starts.sort_unstable();
    (starts.len() > 1 && directory < tail.size).then_some(Layout::Archive(Archive { starts, latest: None, streak: 0 }))
}
