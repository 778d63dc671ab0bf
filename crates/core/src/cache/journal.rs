//! The journal, through which the mounts that share a cache folder agree on what it holds.
//!
//! It is a file of fixed-size records, the last one for an entry being its state. Anyone may read it at any time. To
//! append, a mount locks it and first reads what the others have appended. No mount waits for that lock, since its holder
//! may have been paused. Damaged records are skipped, and their files are swept away later.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut};

use super::table::{Record, Standing, Table};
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
    /// Files whose entries the journal has given to other files. They are the caller's to delete.
    pub displaced: Vec<Record>,
}

/// The journal, read to its end, with every other mount locked out.
pub struct Locked<'a>(&'a mut Journal);

fn open_file(folder: &Path) -> io::Result<File> {
    private_folder(folder)?;
    private_file().create(true).open(folder.join("journal"))
}

impl Journal {
    pub fn open(folder: &Path) -> io::Result<Self> {
        Ok(Self { folder: folder.into(), file: open_file(folder)?, length: 0, displaced: Vec::new() })
    }

    /// None if another mount has compacted it, or someone has emptied the folder.
    fn end(&self) -> io::Result<Option<u64>> {
        let found = self.file.metadata()?;
        let is_current = found.nlink() > 0 && found.len() >= self.length;
        Ok(is_current.then(|| found.len() - found.len() % RECORD as u64))
    }

    fn read_to(&mut self, end: u64, table: &Table) -> io::Result<()> {
        while self.length < end {
            let mut batch = vec![0; READ_BATCH.min(end - self.length) as usize];
            self.file.read_exact_at(&mut batch, self.length)?;
            self.length += batch.len() as u64;
            let now = Time::now();
            for record in batch.chunks(RECORD).filter_map(|bytes| decode(bytes, now)) {
                self.displaced.extend(table.apply(record));
            }
        }
        Ok(())
    }

    /// Takes in what other mounts have appended, if that is little.
    pub fn glance(&mut self, table: &Table) -> io::Result<()> {
        match self.end()? {
            Some(end) if end - self.length <= READ_BATCH => self.read_to(end, table),
            _ => Ok(()),
        }
    }

    pub fn catch_up(&mut self, table: &Table) -> io::Result<()> {
        if let Some(end) = self.end()? {
            return self.read_to(end, table);
        }
        self.file = open_file(&self.folder)?;
        self.length = 0;
        table.doubt();
        let end = self.end()?.unwrap_or(0);
        self.read_to(end, table)?;
        table.drop_doubted();
        Ok(())
    }

    /// None while another mount has the lock.
    pub fn try_lock(&mut self, table: &Table) -> io::Result<Option<Locked<'_>>> {
        match self.file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
        }
        let locked = Locked(self);
        let Some(end) = locked.0.end()? else { return Ok(None) };
        locked.0.read_to(end, table)?;
        Ok(Some(locked))
    }

    pub fn is_bloated(&self, table: &Table) -> bool {
        self.length as usize > (4 * table.count() + 1024) * RECORD
    }
}

impl Locked<'_> {
    pub fn append(&mut self, records: &[Record]) -> io::Result<()> {
        let bytes: Vec<u8> = records.iter().flat_map(encode).collect();
        self.0.file.write_all_at(&bytes, self.0.length)?;
        self.0.length += bytes.len() as u64;
        Ok(())
    }

    pub fn compact(&mut self, table: &Table) -> io::Result<()> {
        let draft = self.0.folder.join("journal.new");
        let mut writer = BufWriter::new(private_file().create(true).truncate(true).open(&draft)?);
        let mut length = 0;
        let is_journaled = |record: &Record| record.presence != Presence::Reserved && record.standing != Standing::New;
        for record in table.records().filter(is_journaled) {
            writer.write_all(&encode(&record))?;
            length += RECORD as u64;
        }
        let file = writer.into_inner()?;
        file.try_lock()?;
        fs::rename(draft, self.0.folder.join("journal"))?;
        self.0.file = file;
        self.0.length = length;
        Ok(())
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let _ = self.0.file.unlock();
    }
}

fn encode(record: &Record) -> [u8; RECORD] {
    let mut bytes = [0; RECORD];
    let mut fields = &mut bytes[4..];
    fields.put_u32_le(match record.presence {
        Presence::Absent => 1,
        Presence::Reserved => unreachable!("the journal names only files that exist"),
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
        standing: Standing::Journaled,
    })
}
