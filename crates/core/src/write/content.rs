//! A draft's bytes: a staged file on local disk, laid over the object that it will replace, which is its *base*.
//!
//! The staged file is made at the first change. It is filled from the base a block at a time, and only where bytes of
//! the base are written over, so appending fetches nothing.

use std::collections::BTreeSet;
use std::fs;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use feedfs_store::Payload;
use parking_lot::Mutex;

use super::writer::Writer;
use crate::Result;
use crate::namespace::File;
use crate::read::Handle;

pub struct Content {
    writer: Arc<Writer>,
    id: String,
    layers: Mutex<Layers>,
}

struct Layers {
    staged: Option<Arc<fs::File>>,
    size: u64,
    base: File,
    base_reader: Option<Arc<Handle>>,
    /// Up to here, a block that is not `filled` has its bytes in the base.
    inherited: u64,
    /// Up to here, every byte is as in the base.
    intact: u64,
    filled: BTreeSet<u64>,
    /// Blocks in which some inherited byte differs from the base.
    changed: BTreeSet<u64>,
    /// Rises whenever the answer of `unchanged` may have changed.
    generation: u64,
}

impl Content {
    pub fn new(writer: &Arc<Writer>, id: &str, base: File) -> Self {
        let size = base.size();
        let layers = Layers {
            staged: None,
            size,
            base,
            base_reader: None,
            inherited: size,
            intact: size,
            filled: BTreeSet::new(),
            changed: BTreeSet::new(),
            generation: 0,
        };
        Self { writer: writer.clone(), id: id.into(), layers: Mutex::new(layers) }
    }

    fn blocks(&self, range: &Range<u64>) -> Range<u64> {
        let block = self.writer.part_size;
        if range.is_empty() { 0..0 } else { range.start / block..range.end.div_ceil(block) }
    }

    /// The blocks of a range that are only in the base.
    fn missing<'a>(&self, layers: &'a Layers, range: &Range<u64>) -> impl Iterator<Item = u64> + use<'a> {
        self.blocks(&(range.start..range.end.min(layers.inherited))).filter(|block| !layers.filled.contains(block))
    }

    fn inherited_part(&self, layers: &Layers, block: u64) -> Range<u64> {
        block * self.writer.part_size..layers.inherited.min((block + 1) * self.writer.part_size)
    }

    pub fn size(&self) -> u64 {
        self.layers.lock().size
    }

    pub fn generation(&self) -> u64 {
        self.layers.lock().generation
    }

    pub fn staged(&self) -> Option<Arc<fs::File>> {
        self.layers.lock().staged.clone()
    }

    /// Whether any of the range is only in the base.
    pub fn lacks(&self, range: &Range<u64>) -> bool {
        self.missing(&self.layers.lock(), range).next().is_some()
    }

    /// Whether the base reaches as far as the range, and has not been cut off before its end.
    pub fn inherits(&self, range: &Range<u64>) -> bool {
        range.end <= self.layers.lock().inherited
    }

    /// Whether all of the range is as in the base.
    pub fn is_unchanged(&self, range: &Range<u64>) -> bool {
        let layers = self.layers.lock();
        range.end <= layers.inherited && layers.changed.range(self.blocks(range)).next().is_none()
    }

    /// Whether it begins with the whole of the base.
    pub fn extends_base(&self) -> bool {
        let layers = self.layers.lock();
        layers.intact == layers.base.size()
    }

    /// The ranges that are only in the base.
    pub fn unchanged(&self) -> Vec<(u64, u64)> {
        let layers = self.layers.lock();
        let mut ranges: Vec<(u64, u64)> = Vec::new();
        for block in self.missing(&layers, &(0..u64::MAX)) {
            let Range { start, end } = self.inherited_part(&layers, block);
            match ranges.last_mut() {
                Some((_, last_end)) if *last_end == start => *last_end = end,
                _ => ranges.push((start, end)),
            }
        }
        ranges
    }

    /// Makes the staged file if there is none. The caller keeps others from doing the same.
    pub fn stage(&self) -> Result<Arc<fs::File>> {
        if let Some(staged) = self.staged() {
            return Ok(staged);
        }
        let staged = self.writer.unsent.own.create(&self.id)?;
        // ext4 writes a file out at its close if it has ever been cut to nothing.
        if self.size() > 0 {
            staged.set_len(self.size())?;
        }
        Ok(self.layers.lock().staged.insert(Arc::new(staged)).clone())
    }

    /// Uses a file that holds all of the base as the staged file. Nothing may have been changed yet.
    pub fn stage_in(&self, whole: Arc<fs::File>) {
        let layers = &mut *self.layers.lock();
        assert!(layers.intact == layers.size, "a changed draft was given another staged file");
        layers.filled = self.blocks(&(0..layers.size)).collect();
        layers.staged = Some(whole);
        layers.base_reader = None;
        layers.generation += 1;
    }

    pub fn base_reader(&self) -> Arc<Handle> {
        let layers = &mut *self.layers.lock();
        layers.base_reader.get_or_insert_with(|| Arc::new(self.writer.reader.open(&layers.base, true))).clone()
    }

    pub async fn read(&self, range: Range<u64>) -> Result<Vec<Bytes>> {
        let mut parts = Vec::new();
        let mut at = range.start;
        loop {
            let (end, staged) = {
                let layers = self.layers.lock();
                let block = at / self.writer.part_size;
                let end = range.end.min(layers.size).min((block + 1) * self.writer.part_size);
                if self.missing(&layers, &(at..end)).next().is_some() {
                    (end.min(layers.inherited), None)
                } else {
                    (end, layers.staged.clone())
                }
            };
            if at >= end {
                return Ok(parts);
            }
            let Some(staged) = staged else {
                parts.extend(self.base_reader().read(at..end).await?);
                at = end;
                continue;
            };
            let mut bytes = vec![0; (end - at) as usize];
            let length = staged.read_at(&mut bytes, at)?;
            parts.push(Bytes::from(bytes).slice(..length));
            // It comes up short only when a truncation has overtaken this read.
            if at + (length as u64) < end {
                return Ok(parts);
            }
            at = end;
        }
    }

    /// Copies what the range lacks from the base into the staged file, which must exist. The caller has the turn.
    pub async fn fill(&self, range: &Range<u64>) -> Result<()> {
        let wanted: Vec<_> = {
            let layers = self.layers.lock();
            self.missing(&layers, range).map(|block| (block, self.inherited_part(&layers, block))).collect()
        };
        for (block, part) in wanted {
            let staged = self.staged().expect("only a staged file is filled");
            let mut at = part.start;
            for bytes in self.base_reader().read(part).await? {
                self.writer.with_room(|| Ok(self.writer.surroundings.disk.write(&staged, &bytes, at)?)).await?;
                at += bytes.len() as u64;
            }
            let layers = &mut *self.layers.lock();
            layers.filled.insert(block);
            layers.generation += 1;
        }
        Ok(())
    }

    /// The range must lack nothing.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let staged = self.stage()?;
        let range = offset..offset + bytes.len() as u64;
        // Even a write that fails may have changed some bytes.
        self.note_change(&range);
        if let Err(error) = self.writer.surroundings.disk.write(&staged, bytes, offset) {
            // What did fit must not show when the file grows again.
            let _ = staged.set_len(self.size());
            return Err(error.into());
        }
        let layers = &mut *self.layers.lock();
        layers.size = layers.size.max(range.end);
        Ok(())
    }

    pub fn note_change(&self, range: &Range<u64>) {
        let layers = &mut *self.layers.lock();
        assert!(self.missing(layers, range).next().is_none(), "a block was changed before it was filled");
        layers.intact = layers.intact.min(range.start);
        let overwritten = self.blocks(&(range.start..range.end.min(layers.inherited)));
        layers.changed.extend(overwritten);
    }

    pub fn resize(&self, size: u64) -> Result<()> {
        self.stage()?.set_len(size)?;
        let layers = &mut *self.layers.lock();
        layers.size = size;
        layers.inherited = layers.inherited.min(size);
        layers.intact = layers.intact.min(size);
        layers.generation += 1;
        Ok(())
    }

    pub fn payload(&self, range: Range<u64>) -> Payload {
        assert!(!self.lacks(&range), "a hole was about to be sent");
        if range.is_empty() {
            return Payload::empty();
        }
        Payload::new(self.staged().expect("only a changed draft is sent"), range)
    }

    /// The bucket now holds the file's first bytes as `base`. Any after those were appended meanwhile.
    pub fn published(&self, base: File) {
        let layers = &mut *self.layers.lock();
        let newly_inherited = layers.inherited.div_ceil(self.writer.part_size)..self.blocks(&(0..base.size())).end;
        layers.filled.extend(newly_inherited);
        layers.inherited = base.size();
        layers.intact = base.size();
        layers.changed.clear();
        self.rebase_locked(layers, base);
    }

    /// Another object holds the same inherited bytes.
    pub fn rebase(&self, base: File) {
        self.rebase_locked(&mut self.layers.lock(), base);
    }

    fn rebase_locked(&self, layers: &mut Layers, base: File) {
        assert!(base.size() >= layers.inherited, "the new base is too short");
        layers.base = base;
        layers.base_reader = None;
        layers.generation += 1;
    }

    /// The staged file has every byte, so the base is needed no more.
    pub fn outgrow_base(&self) {
        let layers = &mut *self.layers.lock();
        assert!(self.missing(layers, &(0..u64::MAX)).next().is_none(), "bytes were still only in the base");
        layers.inherited = 0;
        layers.intact = 0;
        layers.filled.clear();
        layers.changed.clear();
        layers.generation += 1;
    }

    /// Gives up what has been filled, which a new base of this size would make wrong.
    pub fn clear_staged(&self, size: u64) -> Result<()> {
        let layers = &mut *self.layers.lock();
        layers.filled.clear();
        if let Some(staged) = &layers.staged {
            staged.set_len(0)?;
            staged.set_len(size)?;
        }
        Ok(())
    }

    /// From now on it holds just what this object does. The staged file has been cleared.
    pub fn start_from(&self, base: File) {
        let layers = &mut *self.layers.lock();
        layers.size = base.size();
        layers.inherited = base.size();
        layers.intact = base.size();
        layers.changed.clear();
        self.rebase_locked(layers, base);
    }

    /// The base is gone, and nobody can read the file, so what it lacks may as well be zeros.
    pub fn forget_base(&self) {
        let layers = &mut *self.layers.lock();
        layers.inherited = 0;
        layers.intact = 0;
        layers.base_reader = None;
    }
}
