//! What a job reads and writes, and how fast it would go if storage took no time.
//!
//! The first four presets have the parameters of MLPerf Storage 2.0.

use anyhow::ensure;
use serde::{Deserialize, Serialize};

pub use crate::dlio::parse as from_dlio;

pub const PRESETS: [&str; 7] = ["unet3d", "resnet50", "cosmoflow", "bert", "detection", "imagenet", "checkpoint"];
const MOST_FILES: u64 = 100_000_000;
const LARGEST_FILE: u64 = 1 << 42;
/// A scaled dataset keeps this many record files, and gets shorter ones instead.
const FEWEST_RECORD_FILES: u64 = 16;

/// The files. Two workloads with the same shape share their dataset.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Shape {
    pub files: u64,
    pub samples_per_file: u64,
    pub sample_bytes: u64,
    pub sample_stdev: u64,
    pub subfolders: u64,
    /// Each file has a label of this size in another tree, and the job begins by reading an index.
    pub label_bytes: u64,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Checkpoints {
    pub bytes: u64,
    /// Each writes its share to a file of its own.
    pub writers: u64,
    pub every_steps: Option<u64>,
    /// Otherwise after this epoch, and then after every few.
    pub first_epoch: u64,
    pub every_epochs: u64,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Workload {
    pub name: String,
    /// 1 is the published size.
    pub scale: f64,
    pub shape: Shape,
    pub batch: u64,
    /// For each accelerator.
    pub workers: u64,
    pub step_seconds: f64,
    /// What a reader spends on each sample besides reading it.
    pub preprocess_seconds: f64,
    pub epochs: u64,
    pub most_steps: Option<u64>,
    /// Record files are read in pieces of this size.
    pub piece_bytes: u64,
    pub shuffles: bool,
    /// The accelerator utilization that passes.
    pub pass_percent: f64,
    pub checkpoints: Option<Checkpoints>,
}

impl Workload {
    pub fn new(
        name: &str,
        [files, samples_per_file, sample_bytes, sample_stdev]: [u64; 4],
        batch: u64,
        workers: u64,
        step_seconds: f64,
    ) -> Self {
        Self {
            name: name.into(),
            scale: 1.0,
            shape: Shape { files, samples_per_file, sample_bytes, sample_stdev, subfolders: 0, label_bytes: 0 },
            batch,
            workers,
            step_seconds,
            preprocess_seconds: 0.0,
            epochs: 5,
            most_steps: None,
            piece_bytes: 256 << 10,
            shuffles: true,
            pass_percent: 90.0,
            checkpoints: None,
        }
    }

    /// Step times are those of an H100, or else of an A100. Only a V100's is published for bert.
    pub fn preset(name: &str, is_h100: bool) -> Option<Self> {
        let step = |h100, a100| if is_h100 { h100 } else { a100 };
        let saves = |bytes| Checkpoints { bytes, writers: 1, every_steps: None, first_epoch: 1, every_epochs: 1 };
        let mut preset = match name {
            "unet3d" => Self {
                checkpoints: Some(Checkpoints { first_epoch: 5, every_epochs: 2, ..saves(499_153_191) }),
                ..Self::new(name, [168, 1, 146_600_628, 68_341_808], 7, 4, step(0.323, 0.636))
            },
            "resnet50" => Self::new(name, [1024, 1251, 114_660, 0], 400, 8, step(0.224, 0.435)),
            "cosmoflow" => Self {
                pass_percent: 70.0,
                ..Self::new(name, [524_288, 1, 2_828_486, 71_311], 1, 4, step(0.0035, 0.00551))
            },
            "bert" => Self {
                checkpoints: Some(Checkpoints { every_steps: Some(250), ..saves(4_034_713_312) }),
                epochs: 1,
                most_steps: Some(1000),
                ..Self::new(name, [500, 313_532, 2500, 0], 48, 1, 0.968)
            },
            "detection" => Self::new(name, [700_000, 1, 1_828_864, 700_000], 16, 8, step(0.1, 0.2)),
            "imagenet" => Self::new(name, [1_281_167, 1, 110_000, 30_000], 400, 8, step(0.224, 0.435)),
            "checkpoint" => Self {
                checkpoints: Some(Checkpoints { writers: 8, ..saves(105_000_000_000) }),
                epochs: 3,
                ..Self::new(name, [0, 1, 1, 0], 1, 1, 0.0)
            },
            _ => return None,
        };
        preset.shape.label_bytes = if name == "detection" { 4000 } else { 0 };
        preset.shape.subfolders = if name == "imagenet" { 1000 } else { 0 };
        Some(preset)
    }

    /// Samples keep their size, so the demand on storage stays the same.
    pub fn rescale(&mut self, scale: f64) {
        let (scaled, shape) = (|count: u64| (count as f64 * scale).ceil() as u64, &mut self.shape);
        let samples = scaled(shape.files.saturating_mul(shape.samples_per_file));
        let fewest = if shape.samples_per_file > 1 { FEWEST_RECORD_FILES.min(shape.files) } else { 0 };
        shape.files = scaled(shape.files).max(fewest);
        shape.samples_per_file = shape.samples_per_file.min(samples.div_ceil(shape.files.max(1))).max(1);
        shape.subfolders = scaled(shape.subfolders);
        self.most_steps = self.most_steps.map(|steps| scaled(steps).max(2));
        for checkpoints in self.checkpoints.iter_mut() {
            (checkpoints.bytes, checkpoints.every_steps) =
                (scaled(checkpoints.bytes), checkpoints.every_steps.map(scaled));
        }
        self.scale *= scale;
    }

    pub fn only_writes(&self) -> bool {
        self.shape.files == 0 && self.checkpoints.is_some()
    }

    /// Utilization leaves out the first step, during which every reader fetches a batch. An epoch that is little longer
    /// than that would pass on any storage.
    pub fn fewest_steps(&self, workers: u64) -> u64 {
        if self.step_seconds > 0.0 { 2 * workers } else { 2 }
    }

    pub fn check(&self) -> anyhow::Result<()> {
        let Shape { files, samples_per_file, sample_bytes, sample_stdev, .. } = self.shape;
        let counts = [samples_per_file, sample_bytes, self.batch, self.workers, self.epochs, self.piece_bytes];
        ensure!(!counts.contains(&0), "sizes, the batch, the workers and the epochs must all be above 0");
        ensure!(files <= MOST_FILES, "a dataset may have up to {MOST_FILES} files");
        ensure!(
            samples_per_file.saturating_mul(sample_bytes.max(sample_stdev)) <= LARGEST_FILE,
            "a file may have up to 4 TiB"
        );
        ensure!(self.piece_bytes <= 1 << 30, "a piece may have up to 1 GiB");
        let times = [self.step_seconds, self.preprocess_seconds];
        ensure!(times.iter().all(|time| (0.0..=3600.0).contains(time)), "a step may take from 0 to 3600 seconds");
        Ok(())
    }

    /// The bytes a second that one accelerator asks for.
    pub fn demand(&self) -> f64 {
        (self.batch * (self.shape.sample_bytes + self.shape.label_bytes)) as f64 / self.step_seconds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_h100_on_unet3d_asks_for_the_published_rate_at_any_scale() {
        let mut unet3d = Workload::preset("unet3d", true).unwrap();
        unet3d.rescale(0.1);
        assert_eq!((unet3d.shape.files, (unet3d.demand() / 1e7).round()), (17, 318.0));
    }

    #[test]
    fn scaling_keeps_the_share_of_samples() {
        for name in PRESETS {
            let (whole, mut small) = (Workload::preset(name, true).unwrap(), Workload::preset(name, true).unwrap());
            small.rescale(0.01);
            small.check().unwrap();
            let samples = |workload: &Workload| (workload.shape.files * workload.shape.samples_per_file) as f64;
            assert!((samples(&whole) / 100.0..=samples(&whole) / 80.0).contains(&samples(&small)), "{name}");
        }
    }
}
