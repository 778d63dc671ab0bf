//! The checksums of a cache entry's ranges, and the file beside a large entry that holds them.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut};

use super::Id;
use crate::private::private_file;
use crate::{MIB, SMALL_FILE};

const RECORD: usize = 20;

/// Bytes that some mount wrote, and that this one has yet to check.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    pub range: Range<u64>,
    pub(super) checksum: u64,
}

impl Extent {
    pub(super) fn of(offset: u64, bytes: &[u8]) -> Self {
        Self { range: offset..offset + bytes.len() as u64, checksum: crc_fast::crc64_nvme(bytes) ^ offset }
    }

    /// Ties the checksum to a name, or unties it again. The right bytes in the wrong place then do not pass.
    pub(super) fn toggled(&self, id: Id) -> Self {
        Self { range: self.range.clone(), checksum: self.checksum ^ id.version }
    }
}

/// The checksums of a whole file that is not in the cache yet.
pub struct Sums {
    pub(super) size: u64,
    /// Not yet tied to a name.
    pub(super) extents: Vec<Extent>,
}

impl Sums {
    pub fn of(file: &File, size: u64) -> io::Result<Self> {
        let step = if size <= SMALL_FILE { SMALL_FILE } else { MIB };
        let mut buffer = vec![0; step.min(size) as usize];
        let extent = |start: u64| {
            let bytes = &mut buffer[..step.min(size - start) as usize];
            file.read_exact_at(bytes, start)?;
            Ok(Extent::of(start, bytes))
        };
        Ok(Self { size, extents: (0..size).step_by(step as usize).map(extent).collect::<io::Result<_>>()? })
    }
}

pub fn path(data: &Path) -> PathBuf {
    data.with_extension("sums")
}

/// Those of an entry of this size. They may overlap.
pub fn read(data: &Path, size: u64) -> Vec<Extent> {
    let parse = |mut fields: &[u8]| {
        let start = fields.get_u64_le();
        let length = u64::from(fields.get_u32_le());
        let end = start.checked_add(length).filter(|end| *end <= size && (1..=SMALL_FILE).contains(&length))?;
        Some(Extent { range: start..end, checksum: fields.get_u64_le() })
    };
    let records = std::fs::read(path(data)).unwrap_or_default();
    records.as_chunks::<RECORD>().0.iter().filter_map(|record| parse(record)).collect()
}

pub fn append(data: &Path, extents: &[Extent]) -> io::Result<()> {
    let mut file = private_file().append(true).create(true).open(path(data))?;
    // After a record that was cut short, every later one would be misread.
    let length = file.metadata()?.len();
    if length % RECORD as u64 != 0 {
        file.set_len(length - length % RECORD as u64)?;
    }
    let mut records = Vec::with_capacity(extents.len() * RECORD);
    for Extent { range, checksum } in extents {
        records.put_u64_le(range.start);
        records.put_u32_le((range.end - range.start) as u32);
        records.put_u64_le(*checksum);
    }
    file.write_all(&records)
}
