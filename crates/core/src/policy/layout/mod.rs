//! What a file's header or footer says about the reads that will follow.
//!
//! These bytes come from the bucket. So no parser asks for more than [`MOST_BYTES`] or keeps more than [`MOST_PARTS`],
//! and anything odd means that the file has no layout. A layout only chooses what is fetched early, never what is read.

mod archive;
mod model;
mod table;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub use archive::Archive;
pub use model::{Model, is_index, numbered_shards, shards_of_index};
pub use table::Table;

use crate::MIB;

pub const MOST_BYTES: u64 = 32 * MIB;
const MOST_PARTS: usize = 1 << 19;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Head,
    Tail,
}

impl End {
    /// Where a file of this name is expected to describe itself.
    pub fn of(name: &str) -> Option<Self> {
        match name.rsplit_once('.')?.1 {
            "safetensors" | "gguf" => Some(Self::Head),
            "parquet" | "parq" | "pq" => Some(Self::Tail),
            _ => None,
        }
    }

    pub fn range(self, length: u64, size: u64) -> Range<u64> {
        match self {
            Self::Head => 0..length.min(size),
            Self::Tail => size.saturating_sub(length)..size,
        }
    }
}

#[derive(Debug)]
pub enum Layout {
    Model(Model),
    Table(Table),
    Archive(Archive),
}

#[derive(Debug, PartialEq)]
pub enum Puzzle {
    /// It takes this many bytes from that end, which is more than were given.
    Needs(u64),
    Unknown,
}

/// What a read says about those to come.
#[derive(Debug, PartialEq)]
pub enum Guidance {
    /// No more than in any file.
    Usual,
    /// These ranges, in this order, and nothing else.
    Parts(Vec<Range<u64>>),
    /// It goes on from here, and says nothing of the rest of the file.
    Onward,
    Whole,
}

/// `bytes` are those at one end of a file of this size.
pub fn study(end: End, bytes: &[u8], size: u64) -> Result<Layout, Puzzle> {
    let found = match end {
        End::Head => model::parse(bytes, size).map(Layout::Model),
        End::Tail if bytes.ends_with(table::MAGIC) => table::parse(bytes, size).map(Layout::Table),
        End::Tail => archive::parse(bytes, size),
    };
    match found {
        Err(Puzzle::Needs(length)) if length <= bytes.len() as u64 || length > MOST_BYTES.min(size) => {
            Err(Puzzle::Unknown)
        }
        found => found,
    }
}

/// Whether [`study`] could find anything. This takes next to no time.
pub fn is_promising(end: End, bytes: &[u8]) -> bool {
    match end {
        End::Head => model::has_magic(bytes),
        End::Tail => bytes.ends_with(table::MAGIC) || archive::has_magic(bytes),
    }
}

impl Layout {
    /// The parts add up to about `room` bytes at most.
    pub fn read(&mut self, read: &Range<u64>, room: u64) -> Guidance {
        match self {
            Self::Model(model) => model.read(read),
            Self::Table(table) => table.read(read, room),
            Self::Archive(archive) => archive.read(read, room),
        }
    }
}
