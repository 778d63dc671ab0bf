//! How a file has been written, and whether that makes it a log.
//!
//! Any part of a log is worth having, so it is published while it grows and however its writer ends. Part of anything
//! else is worse than the object that it would replace. A log is anything appended, or slowly growing lines of text.

use std::time::Duration;

use crate::policy::text::{Name, Shape, Text};
use crate::{KIB, MIB, Time};

/// Text that comes faster than this burst and this pace is data being exported, unless it has the name of a log.
const BURST: u64 = 256 * KIB;
const BYTES_PER_SECOND: u64 = MIB;
/// A table that has been open for this long is being added to, and not rewritten in one go.
const TABLE_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub enum Edit<'a> {
    Create,
    Write {
        offset: u64,
        bytes: &'a [u8],
        /// Its descriptor has `O_APPEND`.
        appends: bool,
    },
    /// The kernel wrote back pages of a shared mapping.
    Mapped {
        offset: u64,
        length: u64,
    },
    Resize(u64),
}

/// Each is less orderly than the one before.
#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
enum Manner {
    Appended,
    InOrder,
    /// Over its own new bytes, as when output and errors are each sent to it with `>`.
    Overlapping,
    Scattered,
    Mapped,
}

#[derive(Clone)]
pub struct Growth {
    name: Name,
    size: u64,
    stored_size: u64,
    /// An upload of some bytes has failed in a way that leaves open whether it landed.
    pub may_be_stored: bool,
    /// All of its bytes were written during this life.
    began_empty: bool,
    was_appended_to: bool,
    // These four describe the changes that the bucket lacks.
    manner: Manner,
    replaces: bool,
    is_blank: bool,
    is_rewrite: bool,
    // These describe all that was written since the file was last empty.
    text: Text,
    written: u64,
    first_write: Time,
    last_write: Time,
}

impl Growth {
    pub fn new(name: &str, stored_size: u64) -> Self {
        Self {
            name: Name::of(name),
            size: stored_size,
            stored_size,
            began_empty: stored_size == 0,
            was_appended_to: false,
            manner: Manner::Appended,
            may_be_stored: false,
            replaces: false,
            is_blank: true,
            is_rewrite: false,
            text: Text::default(),
            written: 0,
            first_write: Time::NEVER,
            last_write: Time::NEVER,
        }
    }

    /// The same file, once it stands for another object.
    pub fn start_from(&self, stored_size: u64) -> Self {
        Self { name: self.name, ..Self::new("", stored_size) }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Whether publishing it would destroy bytes that the bucket holds.
    pub fn replaces(&self) -> bool {
        self.replaces
    }

    /// Whether it has only been made, emptied or given a size, with nothing put in it yet.
    pub fn is_blank(&self) -> bool {
        self.is_blank
    }

    /// Whether its writer is likely to open it again soon.
    pub fn is_revisited(&self) -> bool {
        self.was_appended_to || matches!(self.name, Name::Log | Name::Events)
    }

    pub fn is_new_and_empty(&self) -> bool {
        self.size == 0 && self.stored_size == 0
    }

    /// Whether it is being written from nothing, as a checkpoint is, and not changed in place, as a database is.
    pub fn is_rewrite(&self) -> bool {
        self.is_rewrite || self.stored_size == 0
    }

    pub fn edit(&mut self, edit: Edit, now: Time) {
        match edit {
            Edit::Create => {}
            Edit::Write { offset, bytes, appends } => {
                let manner = match (offset == self.size, appends) {
                    (true, true) => Manner::Appended,
                    (true, false) => Manner::InOrder,
                    (false, _) if offset < self.size && self.began_empty => Manner::Overlapping,
                    (false, _) => Manner::Scattered,
                };
                self.cover(offset, bytes.len() as u64, manner);
                self.was_appended_to |= appends;
                // One zero is how numpy and `posix_fallocate` give a file its size.
                self.is_blank &= bytes == [0];
                self.text.add(bytes);
                if self.written == 0 {
                    self.first_write = now;
                }
                self.written += bytes.len() as u64;
                self.last_write = now;
            }
            Edit::Mapped { offset, length } => {
                self.cover(offset, length, Manner::Mapped);
                self.is_blank = false;
            }
            Edit::Resize(0) => {
                self.replaces |= self.stored_size > 0 || self.may_be_stored;
                self.manner = if self.replaces { Manner::InOrder } else { Manner::Appended };
                self.size = 0;
                self.is_blank = true;
                self.is_rewrite = true;
                self.began_empty = true;
                self.text = Text::default();
                self.written = 0;
            }
            Edit::Resize(size) => {
                self.cover(size, 0, Manner::Scattered);
                self.size = size;
            }
        }
    }

    fn cover(&mut self, offset: u64, length: u64, manner: Manner) {
        self.manner = self.manner.max(manner);
        self.replaces |= offset < self.stored_size;
        self.size = self.size.max(offset + length);
    }

    /// The bucket now holds the first `size` bytes. Any after those were added in order while they were sent.
    pub fn stored(&mut self, size: u64) {
        self.stored_size = size;
        self.may_be_stored = false;
        self.replaces = false;
        self.is_rewrite = false;
        if size == self.size {
            self.manner = Manner::Appended;
            self.is_blank = true;
        }
    }

    /// With `over`, it was never published, and will take the place of an object of that size.
    pub fn renamed(&mut self, name: &str, over: Option<u64>) {
        self.name = Name::of(name);
        if let Some(size @ 1..) = over {
            self.stored_size = size;
            self.replaces = true;
            self.manner = self.manner.max(Manner::InOrder);
        }
    }

    /// Whether the changes that the bucket lacks are part of a log.
    pub fn is_log(&self, now: Time) -> bool {
        if self.written == 0 || self.manner == Manner::Mapped {
            return false;
        }
        match self.name {
            _ if self.manner == Manner::Appended => true,
            Name::Log => self.text.may_be_text(),
            Name::Other if self.manner == Manner::Overlapping => self.text.is_lines() && self.is_slow(),
            _ if self.manner != Manner::InOrder => false,
            Name::Events => true,
            _ if !self.text.is_lines() || !self.is_slow() => false,
            Name::Document => self.text.shape() == Shape::Values,
            Name::Table => !self.replaces || now - self.first_write >= TABLE_PATIENCE,
            Name::Other => true,
        }
    }

    fn is_slow(&self) -> bool {
        let seconds = (self.last_write - self.first_write).as_secs_f64();
        self.written <= BURST + (seconds * BYTES_PER_SECOND as f64) as u64
    }

    /// Whether the edit adds to the end of a log. It then touches nothing that an upload is reading.
    pub fn extends_log(&self, edit: Edit, now: Time) -> bool {
        let Edit::Write { offset, appends, .. } = edit else { return false };
        let is_appended = appends && self.manner == Manner::Appended;
        offset == self.size && (is_appended || self.is_log(now))
    }

    /// Whether the edit extends a log, and leaves it one.
    pub fn is_log_after(&self, edit: Edit, now: Time) -> bool {
        let mut after = self.clone();
        after.edit(edit, now);
        self.extends_log(edit, now) && after.is_log(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Empties an object of 100 bytes, writes the pieces a second apart, and asks at the last one.
    fn is_log(name: &str, pieces: &[&[u8]]) -> bool {
        let mut growth = Growth::new(name, 100);
        let mut now = Time(1);
        growth.edit(Edit::Resize(0), now);
        for bytes in pieces {
            now = now + Duration::from_secs(1);
            growth.edit(Edit::Write { offset: growth.size(), bytes, appends: false }, now);
        }
        growth.is_log(now)
    }

    #[test]
    fn logs_are_told_from_documents() {
        let export = b"1,2,3\n".repeat(1 << 20);
        let cases: [(&str, &[&[u8]], bool); 25] = [
            ("run", &[b"step 1\n"], true),
            ("run", &[b"\x1b[32m 10%|\xe2\x96\x88   |\r"], true),
            ("run", &[b"[2027-01-02 10:00] started\n"], true),
            ("run", &[b"[rank0]: \"started\n"], true),
            ("run", &[b"{'loss': 0.5}\n"], true),
            ("run", &[b"{\n \"lr\": 1\n}\n", b"step 1\n"], true),
            ("slurm-7.out", &[b"no line end yet"], true),
            ("train.log", &[&export], true),
            ("train.log", &[b"bad \0\n"], true),
            ("events.out.tfevents.1.host", &[b"\x18\0\0\0"], true),
            ("metrics.json", &[b"{\"step\": 1}\n", b"{\"step\": 2}\n"], true),
            ("metrics.csv", &[b"step,loss\n", b"1,0.5\n", b"2,0.4\n"], true),
            ("metrics.csv", &[b"step,loss\n"], false),
            ("run", &[], false),
            ("run", &[b"half"], false),
            ("run", &[&export], false),
            ("model", &[b"PK\x03\x04\0\0\n"], false),
            ("model", &[b"version 1\n", &[0; 100]], false),
            ("a.out", &[b"\x7fELF\x02\x01\x01\0"], false),
            ("model.pt", &[b"text\n"], false),
            ("config.yaml", &[b"a: 1\n", b"b: 2\n", b"c: 3\n"], false),
            ("state", &[b"{\n", b" \"a}\\\"\": [NaN],\n"], false),
            ("state", &[b"\xef\xbb\xbf[\n", b" {\"a\": 1},\n"], false),
            ("state", &[b"{\n", b" \"a\": 1\n}\n"], false),
            ("state.json", &[b"{\"a\": 1}\n"], false),
        ];
        for (row, (name, pieces, expected)) in cases.into_iter().enumerate() {
            assert_eq!(is_log(name, pieces), expected, "row {row}: {name}");
        }
    }

    #[test]
    fn appending_makes_a_log_only_while_it_destroys_nothing() {
        let append = |growth: &mut Growth| {
            growth.edit(Edit::Write { offset: growth.size(), bytes: &[0; 9], appends: true }, Time(1));
            growth.is_log(Time(1))
        };
        let mut growth = Growth::new("model.pt", 100);
        assert!(append(&mut growth));
        growth.edit(Edit::Resize(0), Time(1));
        assert!(!append(&mut growth));
        growth.stored(9);
        assert!(append(&mut growth));
        growth.renamed("best.pt", Some(100));
        assert!(!append(&mut growth));
    }
}
