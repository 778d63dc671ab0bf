//! Files and folders, as the name index holds them.
//!
//! The files that one page of a listing adds to one folder are packed into one immutable block. A [`File`] is a place
//! in a block, and that place is also its inode number. So an inode is one key at one version, is never reused, and
//! stays readable for as long as anything holds it, whatever the index has forgotten. When this mount itself writes or
//! renames a file, a block of one takes over the number.

use std::cmp::Ordering;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use feedfs_store::{Link, Meta, Version};
use parking_lot::Mutex;

use crate::Time;
use crate::clock::AtomicTime;
use crate::policy::survey::Activity;
use crate::policy::trust::Reading;

pub const BLOCK_FILES: usize = 1024;
/// About what the index takes for a folder before it has any entries.
const EMPTY_CONTENTS: usize = 168;

const GONE: u16 = 1;
const CONSUMED: u16 = 2;
const SURCHARGED: u16 = 4;
/// The version begins with 32 hex digits, as most ETags do, and they are stored as 16 bytes.
const HEX_VERSION: u16 = 8;
/// It is empty, and only a request can tell whether it is a link.
const UNEXAMINED: u16 = 16;
/// Its target follows its version, after a zero byte.
const LINK: u16 = 32;
/// The index has dropped it to save memory. It may still be right.
const FORGOTTEN: u16 = 64;
/// Its draft has changes that the bucket lacks, so nothing that the bucket says replaces it. Only the draft sets this.
const CHANGED: u16 = 128;
/// It took the place of another version while its name was in use, so it is likely to be replaced too.
const VOLATILE: u16 = 256;
/// Although it was opened for direct I/O, some of it has been read into the page cache, as by a mapping.
const PAGED: u16 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ino(pub u64);

impl Ino {
    pub const ROOT: Self = Self(1);

    pub fn block(self) -> u64 {
        self.0 / BLOCK_FILES as u64
    }
}

#[derive(Clone, Copy)]
pub(super) enum Number {
    /// The first of a new block.
    New(Ino),
    TakenOver(Ino),
}

impl Number {
    fn ino(self) -> Ino {
        match self {
            Self::New(ino) | Self::TakenOver(ino) => ino,
        }
    }
}

pub struct Folder {
    pub ino: Ino,
    /// What every key below it begins with.
    pub prefix: Box<str>,
    pub parent: Option<Arc<Folder>>,
    pub(super) checked: AtomicTime,
    pub(super) gone: AtomicBool,
    pub(super) written: AtomicBool,
    /// The empty object of its own name is its marker, which a listing does not show.
    pub(super) has_plain_marker: AtomicBool,
    has_moved: bool,
    pub(super) activity: Mutex<Activity>,
    /// Set if programs have opened its files as they would a dataset's.
    pub(super) reading: OnceLock<Box<Mutex<Reading>>>,
    /// When a file of a dataset in or below it was last used.
    pub(super) dataset_used: AtomicTime,
}

impl Folder {
    pub(super) fn new(ino: Ino, prefix: &str, parent: Option<Arc<Self>>, checked: Time) -> Self {
        Self {
            ino,
            prefix: prefix.into(),
            parent,
            checked: AtomicTime::new(checked),
            gone: AtomicBool::new(false),
            written: AtomicBool::new(false),
            has_plain_marker: AtomicBool::new(false),
            has_moved: false,
            activity: Mutex::default(),
            reading: OnceLock::new(),
            dataset_used: AtomicTime::default(),
        }
    }

    /// One that this mount has just made or renamed.
    pub(super) fn own(number: Number, parent: &Arc<Self>, name: &str) -> Arc<Self> {
        let folder = Self::new(number.ino(), &format!("{}{name}/", parent.prefix), Some(parent.clone()), Time::now());
        Arc::new(Self { written: true.into(), has_moved: matches!(number, Number::TakenOver(_)), ..folder })
    }

    pub fn is_gone(&self) -> bool {
        self.gone.load(Relaxed)
    }

    pub fn name(&self) -> &str {
        self.parent.as_ref().map_or("", |parent| &self.prefix[parent.prefix.len()..self.prefix.len() - 1])
    }

    /// This folder, and then each one above it.
    pub fn ancestors(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        std::iter::successors(Some(self), |folder| folder.parent.as_ref())
    }
}

struct Slot {
    size: u64,
    checked: AtomicTime,
    modified: u32,
    /// Where its name and version end in the block's text. They begin where the slot before ends.
    text_end: u32,
    mark: AtomicU32,
    name_length: u16,
    flags: AtomicU16,
}

pub struct Block {
    first: Ino,
    /// Its one file has the number of a file in another block.
    has_moved: bool,
    folder: Arc<Folder>,
    slots: Box<[Slot]>,
    text: Box<[u8]>,
}

impl Block {
    /// Packs up to `BLOCK_FILES` files.
    pub(super) fn pack(
        first: Ino,
        folder: &Arc<Folder>,
        files: &[(&str, &Meta)],
        checked: Time,
    ) -> impl Iterator<Item = File> + use<> {
        let block = Self::new(Number::New(first), folder, files, checked);
        (0..files.len() as u16).map(move |index| File { block: block.clone(), index })
    }

    pub(super) fn single(number: Number, folder: &Arc<Folder>, name: &str, meta: &Meta, checked: Time) -> File {
        File { block: Self::new(number, folder, &[(name, meta)], checked), index: 0 }
    }

    fn new(number: Number, folder: &Arc<Folder>, files: &[(&str, &Meta)], checked: Time) -> Arc<Self> {
        let mut text = Vec::new();
        let slot = |(name, meta): &(&str, &Meta)| {
            let version = meta.version.0.as_bytes();
            let mut digest = [0; 16];
            let digits = version.get(..32).filter(|digits| !digits.iter().any(u8::is_ascii_uppercase));
            let is_hex = digits.is_some_and(|digits| hex::decode_to_slice(digits, &mut digest).is_ok());
            text.extend(name.as_bytes());
            text.extend(if is_hex { &digest } else { &[][..] });
            text.extend(if is_hex { &version[32..] } else { version });
            let link = match &meta.link {
                Link::No => 0,
                Link::Unknown => UNEXAMINED,
                Link::To(target) => {
                    text.extend(b"\0".iter().chain(target.as_bytes()));
                    LINK
                }
            };
            Slot {
                size: meta.size,
                checked: AtomicTime::new(checked),
                modified: meta.modified.clamp(0, u32::MAX.into()) as u32,
                text_end: text.len() as u32,
                mark: AtomicU32::new(0),
                name_length: name.len() as u16,
                flags: (link + u16::from(is_hex) * HEX_VERSION + u16::from(meta.surcharged) * SURCHARGED).into(),
            }
        };
        let slots = files.iter().map(slot).collect();
        let has_moved = matches!(number, Number::TakenOver(_));
        Arc::new(Self { first: number.ino(), has_moved, folder: folder.clone(), slots, text: text[..].into() })
    }
}

#[derive(Clone)]
pub struct File {
    block: Arc<Block>,
    index: u16,
}

impl File {
    fn slot(&self) -> &Slot {
        &self.block.slots[usize::from(self.index)]
    }

    fn text(&self) -> &[u8] {
        let start = self.index.checked_sub(1).map_or(0, |before| self.block.slots[usize::from(before)].text_end);
        &self.block.text[start as usize..self.slot().text_end as usize]
    }

    fn has(&self, flag: u16) -> bool {
        self.slot().flags.load(Relaxed) & flag != 0
    }

    /// Another file of the same block.
    pub fn sibling(&self, ino: Ino) -> Option<Self> {
        let index = ino.0.checked_sub(self.block.first.0).filter(|index| *index < self.block.slots.len() as u64)?;
        Some(Self { block: self.block.clone(), index: index as u16 })
    }

    pub fn ino(&self) -> Ino {
        Ino(self.block.first.0 + u64::from(self.index))
    }

    pub fn folder(&self) -> &Arc<Folder> {
        &self.block.folder
    }

    fn name_bytes(&self) -> &[u8] {
        &self.text()[..self.slot().name_length.into()]
    }

    pub fn name(&self) -> &str {
        std::str::from_utf8(self.name_bytes()).unwrap_or_default()
    }

    pub fn key(&self) -> String {
        [&self.folder().prefix, self.name()].concat()
    }

    pub fn size(&self) -> u64 {
        self.slot().size
    }

    pub fn modified(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(self.slot().modified.into())
    }

    /// When the bucket was last seen to hold this version.
    pub fn checked(&self) -> Time {
        self.slot().checked.get()
    }

    pub fn is_link(&self) -> bool {
        self.has(LINK)
    }

    pub(super) fn is_unexamined(&self) -> bool {
        self.has(UNEXAMINED)
    }

    fn set(&self, flag: u16, is_set: bool) {
        if is_set {
            self.slot().flags.fetch_or(flag, SeqCst);
        } else {
            self.slot().flags.fetch_and(!flag, SeqCst);
        }
    }

    pub fn has_changes(&self) -> bool {
        self.has(CHANGED)
    }

    pub fn set_changed(&self, has_changes: bool) {
        self.set(CHANGED, has_changes);
    }

    pub(super) fn is_volatile(&self) -> bool {
        self.has(VOLATILE)
    }

    pub(super) fn set_volatile(&self, is_volatile: bool) {
        self.set(VOLATILE, is_volatile);
    }

    pub fn is_paged(&self) -> bool {
        self.has(PAGED)
    }

    pub fn set_paged(&self) {
        self.set(PAGED, true);
    }

    pub fn is_forgotten(&self) -> bool {
        self.has(FORGOTTEN)
    }

    pub(super) fn set_forgotten(&self, is_forgotten: bool) {
        self.set(FORGOTTEN, is_forgotten);
    }

    /// Whether the two are the same name at the same version, and not only the same inode.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.block, &other.block) && self.index == other.index
    }

    pub fn is_surcharged(&self) -> bool {
        self.has(SURCHARGED)
    }

    pub fn meta(&self) -> Meta {
        let packed = &self.text()[self.slot().name_length.into()..];
        let (digest, rest) = packed.split_at(if self.has(HEX_VERSION) { 16 } else { 0 });
        let rest = String::from_utf8_lossy(rest);
        let (rest, link) = match rest.split_once('\0').filter(|_| self.is_link()) {
            Some((rest, target)) => (rest, Link::To(target.into())),
            None => (&*rest, if self.is_unexamined() { Link::Unknown } else { Link::No }),
        };
        let (version, modified) = (Version(hex::encode(digest) + rest), self.slot().modified.into());
        Meta { size: self.size(), modified, version, surcharged: self.is_surcharged(), link }
    }

    pub fn is_version(&self, meta: &Meta) -> bool {
        let own = self.meta();
        // All empty objects have one ETag, so in a listing only the time hints that a file has become a link. The time
        // of this mount's own write is that of the reply, which may be a moment off.
        let same_kind = match meta.link {
            Link::Unknown => !self.is_link() && meta.modified <= own.modified + 1,
            _ => meta.link == own.link,
        };
        own.size == meta.size && own.version == meta.version && same_kind
    }

    /// The bucket has been seen to hold another version, or none.
    pub fn is_gone(&self) -> bool {
        self.has(GONE)
    }

    /// Whether a program has read it, and not only its header.
    pub fn was_consumed(&self) -> bool {
        self.has(CONSUMED)
    }

    /// Returns whether this is the first time.
    pub fn consume(&self) -> bool {
        self.slot().flags.fetch_or(CONSUMED, Relaxed) & CONSUMED == 0
    }

    /// A number that the prefetcher keeps here, which saves it a map with an entry per file.
    pub fn mark(&self) -> &AtomicU32 {
        &self.slot().mark
    }
}

#[derive(Clone)]
pub enum Entry {
    File(File),
    Folder(Arc<Folder>),
}

impl Entry {
    pub fn ino(&self) -> Ino {
        match self {
            Self::File(file) => file.ino(),
            Self::Folder(folder) => folder.ino,
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::File(file) => file.name(),
            Self::Folder(folder) => folder.name(),
        }
    }

    pub fn is_gone(&self) -> bool {
        match self {
            Self::File(file) => file.is_gone(),
            Self::Folder(folder) => folder.is_gone(),
        }
    }

    pub fn parent(&self) -> Option<&Arc<Folder>> {
        match self {
            Self::File(file) => Some(file.folder()),
            Self::Folder(folder) => folder.parent.as_ref(),
        }
    }

    pub fn has_moved(&self) -> bool {
        match self {
            Self::File(file) => file.block.has_moved,
            Self::Folder(folder) => folder.has_moved,
        }
    }

    /// Whether the bucket has yet to hear of it.
    pub(super) fn has_changes(&self) -> bool {
        matches!(self, Self::File(file) if file.has_changes())
    }

    /// Returns whether this is news.
    pub(super) fn set_gone(&self) -> bool {
        match self {
            Self::File(file) => file.slot().flags.fetch_or(GONE, Relaxed) & GONE == 0,
            Self::Folder(folder) => !folder.gone.swap(true, Relaxed),
        }
    }

    /// When the request that last showed it was sent.
    pub(super) fn checked(&self) -> &AtomicTime {
        match self {
            Self::File(file) => &file.slot().checked,
            Self::Folder(folder) => &folder.checked,
        }
    }

    /// Its name, with a `/` after a folder's. Sorting by this gives the bucket's order.
    pub(super) fn sort_key(&self) -> &[u8] {
        match self {
            Self::File(file) => file.name_bytes(),
            Self::Folder(folder) => &folder.prefix.as_bytes()[folder.prefix.len() - folder.name().len() - 1..],
        }
    }

    pub(super) fn order(&self, other: &Self) -> Ordering {
        self.sort_key().cmp(other.sort_key())
    }

    /// About how much memory it takes in the index.
    pub(super) fn weight(&self) -> u64 {
        (size_of::<Self>()
            + match self {
                Self::File(file) => size_of::<Slot>() + file.text().len() + size_of::<Block>() / file.block.slots.len(),
                Self::Folder(folder) => size_of::<Folder>() + EMPTY_CONTENTS + folder.prefix.len(),
            }) as u64
    }
}
