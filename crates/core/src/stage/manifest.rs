//! The manifest, which says what version each staged file is. `docs/staging.md` describes the format.
//!
//! Nothing is synced. Instead each record names the boot that it was written in, and after a restart a file is read and
//! checked once before it is trusted again.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::MetadataExt;

use bytes::{Buf, BufMut};
use crc_fast::CrcAlgorithm;
use parking_lot::Mutex;
use rustix::fs::{FileType, OFlags};

use super::Wanted;
use super::tree::{OWN, Place, Tree, read_through};
use crate::machine::boot_id;

const HEADER: &[u8; 16] = b"feedfs-stage-v1\n";
const RECORD: usize = 72;

pub fn name(text: &str) -> u128 {
    let hash = blake3::hash(text.as_bytes());
    u128::from_le_bytes(std::array::from_fn(|at| hash.as_bytes()[at]))
}

pub struct Digest(crc_fast::Digest);

impl Default for Digest {
    fn default() -> Self {
        Self(crc_fast::Digest::new(CrcAlgorithm::Crc64Nvme))
    }
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        let mut digest = Self::default();
        digest.update(bytes);
        digest
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }
}

#[derive(Clone, Copy)]
pub struct Record {
    path: u128,
    /// A hash of the object's version and size. In the file, the source is mixed in.
    version: u128,
    pub modified: i64,
    /// How many bytes there are, and their checksum.
    pub length: u64,
    checksum: u64,
    boot: u64,
    /// It is under its name. Otherwise it is still hidden.
    pub is_whole: bool,
}

impl Record {
    /// With no bytes yet.
    pub fn of(Wanted { path, meta }: &Wanted) -> Self {
        Self::new(path, &format!("{} {}", meta.size, meta.version), meta.modified.max(0))
    }

    pub fn new(path: &str, version: &str, modified: i64) -> Self {
        Self { path: name(path), version: name(version), modified, length: 0, checksum: 0, boot: 0, is_whole: false }
    }

    pub fn extend(&mut self, Digest(more): Digest) {
        self.checksum = match self.length {
            0 => more.finalize(),
            _ => crc_fast::checksum_combine(CrcAlgorithm::Crc64Nvme, self.checksum, more.finalize(), more.get_amount()),
        };
        self.length += more.get_amount();
    }

    pub fn matches(&self, file: &File) -> bool {
        let mut digest = Digest::default();
        read_through(file, 0..self.length, |bytes| digest.update(bytes)).is_ok() && digest.0.finalize() == self.checksum
    }

    fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(RECORD);
        [self.path, self.version].into_iter().for_each(|hash| bytes.put_u128_le(hash));
        [self.modified as u64, self.length, self.checksum, self.boot]
            .into_iter()
            .for_each(|word| bytes.put_u64_le(word));
        bytes.put_u32_le(self.is_whole.into());
        bytes.put_u32_le(crc_fast::crc32_iscsi(&bytes));
        bytes
    }

    fn decode(bytes: &[u8; RECORD]) -> Option<Self> {
        let (mut fields, check) = bytes.split_at(RECORD - 4);
        (check == crc_fast::crc32_iscsi(fields).to_le_bytes()).then(|| Self {
            path: fields.get_u128_le(),
            version: fields.get_u128_le(),
            modified: fields.get_i64_le(),
            length: fields.get_u64_le(),
            checksum: fields.get_u64_le(),
            boot: fields.get_u64_le(),
            is_whole: fields.get_u32_le() == 1,
        })
    }
}

pub struct Manifest {
    source: u128,
    boot: u64,
    /// As the run found them.
    earlier: HashMap<u128, Record>,
    /// None in a dry run.
    file: Option<Mutex<File>>,
}

impl Manifest {
    pub fn open(tree: &Tree, location: &str, prefix: &str, dry_run: bool) -> io::Result<Self> {
        // Without a boot id, no record is ever taken to be from this boot.
        let boot = boot_id().map_or_else(|| fastrand::u64(..), |id| name(&id) as u64);
        let mut manifest =
            Self { source: name(&format!("{location}\n{prefix}")), boot, earlier: HashMap::new(), file: None };
        let Some(place) = tree.find(OWN).filter(|place| !dry_run || place.stat().is_some()) else {
            return Ok(manifest);
        };
        let file = place.open_published(if dry_run { OFlags::RDONLY } else { OFlags::RDWR | OFlags::CREATE })?;
        if !dry_run
            && (file.try_lock().is_err_and(|error| matches!(error, std::fs::TryLockError::WouldBlock))
                || file.metadata()?.nlink() == 0)
        {
            return Err(io::Error::other("another `feedfs stage` is writing to it"));
        }
        let (mut reader, mut header, mut bytes) = (BufReader::new(&file), [0; HEADER.len()], [0; RECORD]);
        if reader.read_exact(&mut header).is_ok() && header == *HEADER {
            while reader.read_exact(&mut bytes).is_ok() {
                manifest.earlier.extend(Record::decode(&bytes).map(|record| (record.path, record)));
            }
        }
        if !dry_run {
            manifest.file = Some(manifest.rewrite(&place)?.into());
        }
        Ok(manifest)
    }

    /// Leaves out records that later ones replaced, and any that were cut short.
    fn rewrite(&self, place: &Place) -> io::Result<File> {
        let mut writer = BufWriter::new(place.create()?);
        let _ = writer.get_ref().try_lock();
        writer.write_all(HEADER)?;
        self.earlier.values().try_for_each(|record| writer.write_all(&record.encode()))?;
        let file = writer.into_inner()?;
        place.publish().map(|()| file)
    }

    fn record(&self, wanted: &Wanted) -> Option<Record> {
        self.earlier_like(Record::of(wanted))
    }

    /// What an earlier run noted for the same path and version.
    pub fn earlier_like(&self, Record { path, version, .. }: Record) -> Option<Record> {
        self.earlier
            .get(&path)
            .filter(|found| found.version == version ^ self.source)
            .map(|found| Record { version, ..*found })
    }

    /// Whether this version is there, as it was left.
    pub fn has(&self, tree: &Tree, wanted: &Wanted) -> bool {
        let check = || {
            let (record, place) = (self.record(wanted).filter(|record| record.is_whole)?, tree.find(&wanted.path)?);
            let found = place.stat()?;
            if FileType::from_raw_mode(found.st_mode).is_symlink() {
                return Some(wanted.meta.size == 0 && record.modified == wanted.meta.modified);
            }
            let is_untouched =
                (found.st_size as u64, found.st_mtime, found.st_mtime_nsec) == (record.length, record.modified, 0);
            let is_intact =
                || record.matches(&place.open_published(OFlags::RDONLY).ok()?).then(|| self.note(&record).is_ok());
            Some(is_untouched && (record.boot == self.boot || is_intact()?))
        };
        check().unwrap_or(false)
    }

    /// Whether this file was staged from that very object, and still has the same bytes. It reads them to find out.
    pub fn vouches_for(&self, object: &Wanted, open: impl FnOnce() -> Option<File>) -> bool {
        let Some(record) = self.record(object).filter(|record| record.is_whole) else { return false };
        let Some(file) = open() else { return false };
        // On S3, only its time tells an empty file from a link that has taken its place.
        let is_untouched = |found: Metadata| found.len() == record.length && found.mtime() == object.meta.modified;
        file.metadata().is_ok_and(is_untouched) && record.matches(&file)
    }

    pub fn partial(&self, wanted: &Wanted) -> Option<Record> {
        self.record(wanted).filter(|record| !record.is_whole)
    }

    /// The bytes that an earlier run left for this path.
    pub fn on_disk(&self, tree: &Tree, wanted: &Wanted) -> u64 {
        let Some(place) = tree.find(&wanted.path) else { return 0 };
        [place.stat(), place.hidden_stat()].iter().flatten().map(|found| found.st_blocks as u64 * 512).sum()
    }

    /// The file under this record's name is about to be replaced.
    pub fn withdraw(&self, record: &Record) -> io::Result<()> {
        if self.earlier.contains_key(&record.path) { self.note(&Record { is_whole: false, ..*record }) } else { Ok(()) }
    }

    pub fn note(&self, record: &Record) -> io::Result<()> {
        let bytes = Record { version: record.version ^ self.source, boot: self.boot, ..*record }.encode();
        self.file.as_ref().map_or(Ok(()), |file| file.lock().write_all(&bytes))
    }
}
