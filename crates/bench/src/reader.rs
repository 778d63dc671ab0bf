//! One worker of a data loader.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Instant;

use anyhow::Context;
use hdrhistogram::Histogram;

use crate::Control;
use crate::dataset::Dataset;

/// Large enough that calls cost little, and small enough to stay in the processor's cache.
const PIECE: u64 = 1 << 20;

pub struct Reader<'a> {
    root: &'a Path,
    dataset: &'a Dataset,
    control: &'a Control,
    buffer: Vec<u8>,
    /// The record file that it is in the middle of, and how far it has read it.
    current: Option<(usize, File, u64)>,
    pub bytes: u64,
    /// In microseconds: of each file that is one sample, or each piece of a record file.
    pub latencies: Histogram<u64>,
}

pub fn histogram() -> anyhow::Result<Histogram<u64>> {
    Ok(Histogram::new(2)?)
}

impl<'a> Reader<'a> {
    pub fn new(root: &'a Path, dataset: &'a Dataset, piece: u64, control: &'a Control) -> anyhow::Result<Self> {
        let buffer = vec![0; if dataset.samples_per_file > 1 { piece } else { PIECE } as usize];
        Ok(Self { root, dataset, control, buffer, current: None, bytes: 0, latencies: histogram()? })
    }

    /// `samples` count through the files in the given order.
    pub fn batch(&mut self, order: &[u32], mut samples: Range<u64>) -> anyhow::Result<()> {
        let per_file = self.dataset.samples_per_file;
        while !samples.is_empty() {
            let (file, first) = (order[(samples.start / per_file) as usize] as usize, samples.start % per_file);
            let (count, (path, size)) =
                ((per_file - first).min(samples.end - samples.start), &self.dataset.files[file]);
            let offset = |sample: u64| (u128::from(*size) * u128::from(sample) / u128::from(per_file)) as u64;
            let read = match per_file {
                1 => [Some((path.clone(), *size)), self.dataset.label(path)]
                    .iter()
                    .flatten()
                    .try_for_each(|file| self.whole(file)),
                _ => self.records(file, offset(first)..offset(first + count)),
            };
            read.with_context(|| format!("cannot read {}", self.root.join(path).display()))?;
            samples.start += count;
        }
        Ok(())
    }

    pub fn whole(&mut self, (path, size): &(String, u64)) -> anyhow::Result<()> {
        let (began, mut offset) = (Instant::now(), 0);
        let file = File::open(self.root.join(path))?;
        while offset < *size {
            offset += self.piece(&file, offset, *size)?;
        }
        drop(file);
        Ok(self.latencies.record(began.elapsed().as_micros() as u64)?)
    }

    fn records(&mut self, number: usize, wanted: Range<u64>) -> anyhow::Result<()> {
        let (path, size) = &self.dataset.files[number];
        let (file, mut offset) = match self.current.take().filter(|(open, ..)| *open == number) {
            Some((_, file, offset)) => (file, offset),
            None => (File::open(self.root.join(path))?, wanted.start),
        };
        while offset < wanted.end {
            let began = Instant::now();
            offset += self.piece(&file, offset, *size)?;
            self.latencies.record(began.elapsed().as_micros() as u64)?;
        }
        self.current = Some((number, file, offset));
        Ok(())
    }

    fn piece(&mut self, file: &File, offset: u64, size: u64) -> anyhow::Result<u64> {
        let length = (size - offset).min(self.buffer.len() as u64);
        file.read_exact_at(&mut self.buffer[..length as usize], offset)?;
        self.bytes += length;
        self.control.advance(length).map(|()| length)
    }
}
