//! Files of weights. Whoever reads a tensor will read them all, so all that matters is where the tensors are.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;

use super::{Guidance, MOST_BYTES, Puzzle};
use crate::{KIB, MIB};

const GGUF: &[u8] = b"GGUF";
/// The kernel reads so far past a header that is mapped.
const MARGIN: u64 = 256 * KIB;
/// Shorter reads among the tensors may be of an archive's local headers.
const TENSOR_READ: u64 = 32 * KIB;
/// More than a look at a tensor or two.
const LOADING: u64 = 4 * MIB;
const MOST_SHARDS: usize = 10_000;

#[derive(Debug)]
pub struct Model {
    pub(super) tensors: Range<u64>,
    served: u64,
}

impl Model {
    pub(super) fn new(tensors: Range<u64>) -> Self {
        Self { tensors, served: 0 }
    }

    pub fn is_loading(&self) -> bool {
        self.served >= LOADING
    }

    pub(super) fn read(&mut self, read: &Range<u64>) -> Guidance {
        let length = read.end - read.start;
        let is_inside = read.start >= self.tensors.start + MARGIN && read.end + MARGIN <= self.tensors.end;
        if is_inside && length >= TENSOR_READ {
            self.served += length;
        }
        if self.served > 0 {
            Guidance::Whole
        } else if is_inside {
            Guidance::Onward
        } else {
            let header = read.start..self.tensors.start.min(read.start + MOST_BYTES);
            Guidance::Parts(Some(header).filter(|header| !header.is_empty()).into_iter().collect())
        }
    }
}

pub(super) fn has_magic(head: &[u8]) -> bool {
    head.starts_with(GGUF) || head.get(8) == Some(&b'{')
}

pub(super) fn parse(head: &[u8], size: u64) -> Result<Model, Puzzle> {
    if !has_magic(head) {
        return Err(Puzzle::Unknown);
    }
    let mut cursor = Cursor { head, at: 0, size };
    let header = if head.starts_with(GGUF) { cursor.skip_gguf_header()? } else { cursor.safetensors_header()? };
    if header >= size { Err(Puzzle::Unknown) } else { Ok(Model::new(header..size)) }
}

struct Cursor<'a> {
    head: &'a [u8],
    at: u64,
    size: u64,
}

impl Cursor<'_> {
    fn skip(&mut self, length: u64) -> Result<(), Puzzle> {
        self.at = self.at.saturating_add(length);
        if self.at > MOST_BYTES {
            return Err(Puzzle::Unknown);
        }
        if self.at > self.head.len() as u64 {
            // Nothing says how long the header is, so each try takes several times the last.
            return Err(Puzzle::Needs((3 * self.at).clamp(MIB, MOST_BYTES).min(self.size)));
        }
        Ok(())
    }

    /// Little-endian, of up to 8 bytes.
    fn number(&mut self, width: usize) -> Result<u64, Puzzle> {
        let start = self.at as usize;
        self.skip(width as u64)?;
        let mut bytes = [0; 8];
        bytes[..width].copy_from_slice(&self.head[start..start + width]);
        Ok(u64::from_le_bytes(bytes))
    }

    /// <https://github.com/huggingface/safetensors#format>
    fn safetensors_header(&mut self) -> Result<u64, Puzzle> {
        match self.number(8)? {
            length @ 2..=100_000_000 => Ok(8 + length),
            _ => Err(Puzzle::Unknown),
        }
    }

    /// <https://github.com/ggml-org/ggml/blob/master/docs/gguf.md>. Every loop takes bytes, so no count can spin it.
    fn skip_gguf_header(&mut self) -> Result<u64, Puzzle> {
        self.skip(GGUF.len() as u64)?;
        if !matches!(self.number(4)?, 2 | 3) {
            return Err(Puzzle::Unknown);
        }
        let tensors = self.number(8)?;
        for _ in 0..self.number(8)? {
            self.skip_string()?;
            self.skip_value()?;
        }
        for _ in 0..tensors {
            self.skip_string()?;
            let dimensions = self.number(4)?;
            // The type and the offset follow them.
            self.skip(8 * dimensions + 4 + 8)?;
        }
        Ok(self.at)
    }

    fn skip_string(&mut self) -> Result<(), Puzzle> {
        let length = self.number(8)?;
        self.skip(length)
    }

    fn skip_value(&mut self) -> Result<(), Puzzle> {
        const STRING: u64 = 8;
        const ARRAY: u64 = 9;
        let mut kind = self.number(4)?;
        let mut count = 1;
        if kind == ARRAY {
            kind = self.number(4)?;
            count = self.number(8)?;
        }
        let width: u64 = match kind {
            0 | 1 | 7 => 1,
            2 | 3 => 2,
            4..=6 => 4,
            10..=12 => 8,
            STRING => return (0..count).try_for_each(|_| self.skip_string()),
            _ => return Err(Puzzle::Unknown),
        };
        self.skip(width.saturating_mul(count))
    }
}

/// Whether a file of this name may say which shard holds each tensor.
pub fn is_index(name: &str) -> bool {
    name.ends_with(".json") && name.contains(".index.")
}

/// In name order. An index that cannot be read lists none.
pub fn shards_of_index(json: &[u8]) -> Vec<String> {
    #[derive(Deserialize)]
    struct Index<'a> {
        #[serde(borrow)]
        weight_map: BTreeMap<&'a str, &'a str>,
    }
    let Ok(index) = serde_json::from_slice::<Index>(json) else { return Vec::new() };
    let shards: BTreeSet<_> = index.weight_map.into_values().collect();
    shards.into_iter().take(MOST_SHARDS).map(String::from).collect()
}

/// All the shards that go with a name such as `model-00002-of-00004.gguf`.
pub fn numbered_shards(name: &str) -> Vec<String> {
    static NUMBERED: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("^(.*-)([0-9]+)(-of-([0-9]{1,6}).*)$").expect("the pattern is valid"));
    let Some(found) = NUMBERED.captures(name) else { return Vec::new() };
    let (_, [before, own, after, count]) = found.extract();
    let count = count.parse().ok().filter(|count| *count <= MOST_SHARDS).unwrap_or(0);
    // Some count from 0, and some from 1.
    (0..=count).map(|number| format!("{before}{number:0width$}{after}", width = own.len())).collect()
}
