//! The journal, through which the mounts that share a cache folder agree on what it holds.
//!
//! It is a file of fixed-size records, the last one for an entry being its state. A mount locks the file, reads what
//! others have appended, and appends. Damaged records are skipped, and their files are swept away later.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut};

use super::table::{Record, Table};
use super::{Id, Presence};
use crate::Time;
use crate::private::{private_file, private_folder};

const RECORD: usize = 48;
const READ_BATCH: u64 = 4096 * RECORD as u64;

pub struct Journal {
    folder: PathBuf,
    file: File,
    /// How much of the file the table reflects.
    length: u64,
    pub table: Table,
}

impl Journal {
    pub fn open(folder: &Path) -> io::Result<Self> {
        private_folder(folder)?;
        let file = private_file().create(true).open(folder.join("journal"))?;
        Ok(Self { folder: folder.into(), file, length: 0, table: Table::default() })
    }

    /// Runs `work` with the table up to date and every other mount locked out.
    pub fn locked<T>(&mut self, work: impl FnOnce(&mut Self) -> io::Result<T>) -> io::Result<T> {
        let outcome = self.catch_up().and_then(|()| work(self));
        self.file.unlock()?;
        outcome
    }

    fn catch_up(&mut self) -> io::Result<()> {
        let mut earlier = None;
        let end = loop {
            self.file.lock()?;
            let found = self.file.metadata()?;
            if found.nlink() > 0 && found.len() >= self.length {
                break found.len() - found.len() % RECORD as u64;
            }
            // Another mount compacted it, or someone emptied the folder.
            let replaced = std::mem::replace(self, Self::open(&self.folder)?);
            earlier.get_or_insert(replaced.table);
        };
        while self.length < end {
            let mut batch = vec![0; READ_BATCH.min(end - self.length) as usize];
            self.file.read_exact_at(&mut batch, self.length)?;
            self.length += batch.len() as u64;
            let now = Time::now();
            batch.chunks(RECORD).filter_map(|bytes| decode(bytes, now)).for_each(|record| self.table.apply(record));
        }
        for old in earlier.iter().flat_map(Table::records) {
            if let Some(mut record) = self.table.get(old.id) {
                record.inherit(old);
                self.table.apply(record);
            }
        }
        Ok(())
    }

    /// Only within `locked`.
    pub fn append(&mut self, records: &[Record]) -> io::Result<()> {
        let bytes: Vec<u8> = records.iter().flat_map(encode).collect();
        self.file.write_all_at(&bytes, self.length)?;
        self.length += bytes.len() as u64;
        records.iter().for_each(|record| self.table.apply(*record));
        Ok(())
    }

    pub fn is_bloated(&self) -> bool {
        self.length as usize > (4 * self.table.count() + 1024) * RECORD
    }

    /// Only within `locked`.
    pub fn compact(&mut self) -> io::Result<()> {
        let draft = self.folder.join("journal.new");
        let mut writer = BufWriter::new(private_file().create(true).truncate(true).open(&draft)?);
        self.table.records().try_for_each(|record| writer.write_all(&encode(record)))?;
        let file = writer.into_inner()?;
        file.lock()?;
        fs::rename(draft, self.folder.join("journal"))?;
        (self.file, self.length) = (file, (self.table.count() * RECORD) as u64);
        Ok(())
    }
}

fn encode(record: &Record) -> [u8; RECORD] {
    let mut bytes = [0; RECORD];
    let mut fields = &mut bytes[4..];
    fields.put_u32_le(match record.presence {
        Presence::Absent => 1,
        Presence::Partial => 2,
        Presence::Complete | Presence::Verified => 3,
    });
    fields.put_u64_le(record.id.key);
    fields.put_u64_le(record.id.version);
    fields.put_u32_le(record.salt);
    fields.put_u32_le(record.blocks);
    fields.put_u64_le(record.used.0);
    fields.put_u64_le(record.checksum);
    let check = crc_fast::crc32_iscsi(&bytes[4..]);
    bytes[..4].copy_from_slice(&check.to_le_bytes());
    bytes
}

fn decode(mut bytes: &[u8], now: Time) -> Option<Record> {
    if bytes.get_u32_le() != crc_fast::crc32_iscsi(bytes) {
        return None;
    }
    Some(Record {
        presence: *[Presence::Absent, Presence::Partial, Presence::Complete]
            .get(bytes.get_u32_le().wrapping_sub(1) as usize)?,
        id: Id { key: bytes.get_u64_le(), version: bytes.get_u64_le() },
        salt: bytes.get_u32_le(),
        blocks: bytes.get_u32_le(),
        // A time in the future, from a clock that was wrong, would keep the entry for ever.
        used: Time(bytes.get_u64_le()).min(now),
        checksum: bytes.get_u64_le(),
    })
}
