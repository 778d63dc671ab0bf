//! Parquet. Whoever reads some columns of a row group will read the same columns of the next.
//!
//! Only the places of the column chunks are taken from the footer:
//! <https://github.com/apache/parquet-format/blob/master/src/main/thrift/parquet.thrift>

use std::collections::BTreeSet;
use std::ops::Range;

use thrift::protocol::{TCompactInputProtocol, TInputProtocol, TType};

use super::{Guidance, MOST_PARTS, Puzzle};
use crate::{KIB, MIB};

pub(super) const MAGIC: &[u8] = b"PAR1";
/// The footer's length and the magic.
const TRAILER: usize = 8;
/// A read through the page cache begins up to so far before what is wanted.
const PAGE: u64 = 4 * KIB;
const FIRST_WINDOW: u64 = 4 * MIB;
/// Bytes that are fetched ahead for each byte read.
const GROWTH: u64 = 8;
/// A request costs about as much as this many bytes, so shorter row groups are not worth cutting up.
const REQUEST_WORTH: u64 = 256 * KIB;
/// How many chunks one read looks ahead, wanted or not.
const HORIZON: usize = 1 << 14;

#[derive(Debug)]
pub(super) struct Chunk {
    pub range: Range<u64>,
    pub column: u32,
    served: u32,
}

#[derive(Debug)]
pub struct Table {
    /// In order, and apart.
    pub(super) chunks: Vec<Chunk>,
    footer_start: u64,
    column_bytes: Vec<u64>,
    wanted: BTreeSet<u32>,
    wanted_bytes: u64,
    served: u64,
    /// A wanted column has been begun in a second row group, so the first has shown which are wanted.
    is_settled: bool,
}

impl Table {
    /// Those that are being read, unless that is nearly all of the file.
    pub fn columns(&self) -> Option<&BTreeSet<u32>> {
        (self.wanted_bytes < self.footer_start / 10 * 9).then_some(&self.wanted)
    }

    /// The first chunks of these columns, as another file's reader wants them.
    pub fn parts_of(&self, columns: &BTreeSet<u32>, room: u64) -> Vec<Range<u64>> {
        parts(&self.chunks, columns, 0, room)
    }

    pub(super) fn read(&mut self, read: &Range<u64>, room: u64) -> Guidance {
        // A reader that guesses at the footer's length gets the last chunks with it.
        if read.end > self.footer_start + PAGE {
            return Guidance::Parts(Vec::new());
        }
        let first = self.chunks.partition_point(|chunk| chunk.range.end <= read.start);
        let mut is_in_wanted = false;
        for chunk in self.chunks[first..].iter_mut().take_while(|chunk| chunk.range.start < read.end) {
            let overlap = read.end.min(chunk.range.end) - read.start.max(chunk.range.start);
            self.is_settled |= chunk.served == 0 && self.wanted.contains(&chunk.column);
            chunk.served = chunk.served.saturating_add(overlap.try_into().unwrap_or(u32::MAX));
            // The faults of a mapping spill into the neighbours, so to touch a chunk is not enough.
            // So does the last page of a chunk.
            let begins_there = (read.start..read.start + PAGE).contains(&chunk.range.start) && overlap > PAGE;
            let is_half_read = 2 * u64::from(chunk.served) > chunk.range.end - chunk.range.start;
            if (begins_there || is_half_read) && self.wanted.insert(chunk.column) {
                self.wanted_bytes += self.column_bytes[chunk.column as usize];
            }
            is_in_wanted |= self.wanted.contains(&chunk.column);
        }
        self.served += read.end - read.start;
        if self.columns().is_none() {
            return Guidance::Usual;
        }
        // A window of short chunks takes many requests, and would again for each column that turns out to be wanted.
        let is_short = self.chunks.get(first).is_some_and(|chunk| chunk.range.end - chunk.range.start < REQUEST_WORTH);
        if !is_in_wanted || (is_short && !self.is_settled) {
            return Guidance::Onward;
        }
        let least = if is_short { REQUEST_WORTH } else { FIRST_WINDOW };
        let window = least.max(GROWTH * self.served).min(room);
        Guidance::Parts(parts(&self.chunks[first..], &self.wanted, read.start, window))
    }
}

fn parts(chunks: &[Chunk], columns: &BTreeSet<u32>, from: u64, mut room: u64) -> Vec<Range<u64>> {
    let mut parts: Vec<Range<u64>> = Vec::new();
    for chunk in chunks.iter().take(HORIZON).filter(|chunk| columns.contains(&chunk.column)) {
        if room == 0 {
            break;
        }
        let start = chunk.range.start.max(from);
        // A chunk is cut only if it is long, since its rest would take another request.
        let end = chunk.range.end.min(start + room.max(MIB));
        room = room.saturating_sub(end - start);
        match parts.last_mut() {
            Some(last) if last.end + PAGE >= start => last.end = end,
            _ => parts.push(start..end),
        }
    }
    parts
}

pub(super) fn parse(tail: &[u8], size: u64) -> Result<Table, Puzzle> {
    let (before, trailer) = tail.split_last_chunk::<TRAILER>().ok_or(Puzzle::Needs(TRAILER as u64))?;
    let length = u32::from_le_bytes([trailer[0], trailer[1], trailer[2], trailer[3]]) as usize;
    let needed = (length + TRAILER) as u64;
    let start = before.len().checked_sub(length).ok_or(Puzzle::Needs(needed))?;
    let mut chunks = read_chunks(&before[start..]).ok_or(Puzzle::Unknown)?;
    chunks.sort_unstable_by_key(|chunk| chunk.range.start);
    let footer_start = size - needed;
    let are_apart = chunks.windows(2).all(|pair| pair[0].range.end <= pair[1].range.start);
    if !are_apart || chunks.last().is_none_or(|last| last.range.end > footer_start) {
        return Err(Puzzle::Unknown);
    }
    let groups = chunks.iter().filter(|chunk| chunk.column == 0).count() as u64;
    if footer_start < groups * REQUEST_WORTH {
        return Err(Puzzle::Unknown);
    }
    let mut column_bytes = Vec::new();
    for chunk in &chunks {
        let column = chunk.column as usize;
        column_bytes.resize(column_bytes.len().max(column + 1), 0);
        column_bytes[column] += chunk.range.end - chunk.range.start;
    }
    Ok(Table {
        chunks,
        footer_start,
        column_bytes,
        wanted: BTreeSet::new(),
        wanted_bytes: 0,
        served: 0,
        is_settled: false,
    })
}

type Input<'a> = TCompactInputProtocol<&'a [u8]>;

/// Visits those fields of a struct that are in `wanted`, by number and type.
fn read_struct(
    input: &mut Input,
    wanted: &[(i16, TType)],
    mut visit: impl FnMut(&mut Input, i16) -> Option<()>,
) -> Option<()> {
    input.read_struct_begin().ok()?;
    loop {
        let field = input.read_field_begin().ok()?;
        let Some(id) = field.id else { return input.read_struct_end().ok() };
        if wanted.contains(&(id, field.field_type)) {
            visit(input, id)?;
        } else {
            input.skip(field.field_type).ok()?;
        }
    }
}

/// Visits each element of the list of structs that is one field of a struct.
fn read_list(input: &mut Input, field: i16, mut visit: impl FnMut(&mut Input, u32) -> Option<()>) -> Option<()> {
    read_struct(input, &[(field, TType::List)], |input, _| {
        let list = input.read_list_begin().ok()?;
        let count = u32::try_from(list.size).ok().filter(|count| *count as usize <= MOST_PARTS)?;
        (0..count).try_for_each(|at| visit(input, at))
    })
}

fn read_chunks(footer: &[u8]) -> Option<Vec<Chunk>> {
    const ROW_GROUPS: i16 = 4;
    const COLUMNS: i16 = 1;
    const METADATA: i16 = 3;
    let mut chunks = Vec::new();
    read_list(&mut Input::new(footer), ROW_GROUPS, |input, _| {
        read_list(input, COLUMNS, |input, column| {
            read_struct(input, &[(METADATA, TType::Struct)], |input, _| {
                let range = read_range(input)?;
                if !range.is_empty() {
                    chunks.push(Chunk { range, column, served: 0 });
                }
                (chunks.len() <= MOST_PARTS).then_some(())
            })
        })
    })?;
    Some(chunks)
}

fn read_range(input: &mut Input) -> Option<Range<u64>> {
    const LENGTH: i16 = 7;
    const DATA_PAGE: i16 = 9;
    const DICTIONARY_PAGE: i16 = 11;
    let mut length = 0;
    let mut start = None;
    read_struct(input, &[LENGTH, DATA_PAGE, DICTIONARY_PAGE].map(|id| (id, TType::I64)), |input, id| {
        let value = u64::try_from(input.read_i64().ok()?).ok()?;
        if id == LENGTH {
            length = value;
        } else if value > 0 {
            // Some writers put 0 for a page that is not there.
            start = Some(value.min(start.unwrap_or(value)));
        }
        Some(())
    })?;
    Some(start.map_or(0..0, |start| start..start + length))
}
