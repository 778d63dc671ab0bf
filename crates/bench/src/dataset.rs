//! The files that a job reads: generated ones in a folder of their own, or the user's.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use bytesize::ByteSize;

use crate::ranks::Rank;
use crate::workload::Shape;
use crate::{Control, in_parallel};

const OWN: &str = "feedfs-bench";
const WRITERS: u64 = 32;
const INDEX_BYTES_PER_FILE: u64 = 200;

/// Paths are below the target, which may be mounted elsewhere next time.
pub struct Dataset {
    pub files: Vec<(String, u64)>,
    pub samples_per_file: u64,
    label_bytes: u64,
    pub index: Option<(String, u64)>,
    /// The folder that it is generated in.
    own: Option<String>,
}

/// Writes bytes that neither compress nor repeat.
pub(crate) fn write_noise(path: &Path, size: u64, control: &Control) -> anyhow::Result<File> {
    let write = || {
        let (mut file, mut buffer) = (File::create(path)?, vec![0; size.min(1 << 20) as usize]);
        for offset in (0..size).step_by(1 << 20) {
            let bytes = &mut buffer[..(size - offset).min(1 << 20) as usize];
            fastrand::fill(bytes);
            file.write_all(bytes)?;
            control.advance(bytes.len() as u64)?;
        }
        anyhow::Ok(file)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

impl Dataset {
    /// The same shape always gives the same files.
    pub fn generated(shape: &Shape) -> Self {
        let Shape { files, samples_per_file, sample_bytes, sample_stdev, subfolders, label_bytes } = *shape;
        let own = format!("{OWN}-{files}x{samples_per_file}x{sample_bytes}-{sample_stdev}-{subfolders}-{label_bytes}");
        let (mut random, mut deviation) = (fastrand::Rng::with_seed(1), 0.0);
        let file = |number: u64| {
            // Sizes come in pairs around the mean, so that even a few files have the workload's demand.
            let normal = (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos();
            let widest = 0.95 * sample_bytes as f64;
            deviation = if number.is_multiple_of(2) {
                (normal * sample_stdev as f64).clamp(-widest, widest)
            } else {
                -deviation
            };
            let folder = (number * subfolders)
                .checked_div(files)
                .filter(|_| subfolders > 0)
                .map_or(String::new(), |at| format!("{at:04}/"));
            (
                format!("{own}/train/{folder}{number:08}.bin"),
                ((sample_bytes as f64 + deviation) as u64).max(1) * samples_per_file,
            )
        };
        let index = (label_bytes > 0).then(|| (format!("{own}/index.json"), files * INDEX_BYTES_PER_FILE));
        Self { files: (0..files).map(file).collect(), samples_per_file, label_bytes, index, own: Some(own) }
    }

    /// Every file below `root` that is neither hidden nor empty.
    pub fn existing(root: &Path, samples_per_file: u64) -> anyhow::Result<Self> {
        let is_shown =
            |entry: &walkdir::DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
        let mut files = Vec::new();
        for entry in
            walkdir::WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_shown)
        {
            let (entry, found) = entry.and_then(|entry| entry.metadata().map(|found| (entry, found)))?;
            let path = entry
                .path()
                .strip_prefix(root)?
                .to_str()
                .with_context(|| format!("{:?} is not UTF-8", entry.path()))?;
            files.extend((found.is_file() && found.len() > 0).then(|| (path.into(), found.len())));
        }
        ensure!(!files.is_empty(), "there are no files in {}", root.display());
        Ok(Self { files, samples_per_file, label_bytes: 0, index: None, own: None })
    }

    pub fn samples(&self) -> u64 {
        self.files.len() as u64 * self.samples_per_file
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|(_, size)| size + self.label_bytes).sum()
    }

    pub fn label(&self, path: &str) -> Option<(String, u64)> {
        (self.label_bytes > 0)
            .then(|| (path.replacen("/train/", "/labels/", 1).replace(".bin", ".json"), self.label_bytes))
    }

    pub fn all_files(&self) -> impl Iterator<Item = (String, u64)> {
        let with_label = |file: &(String, u64)| [Some(file.clone()), self.label(&file.0)];
        self.files.iter().flat_map(with_label).chain([self.index.clone()]).flatten()
    }

    /// Writes this rank's share of whatever is missing, and waits for the other ranks to write theirs. A `root` whose
    /// free space says nothing of what it can hold is `boundless`.
    pub fn generate(
        &self,
        root: &Path,
        Rank { rank, ranks }: Rank,
        boundless: bool,
        control: &Control,
    ) -> anyhow::Result<()> {
        let Some(own) = self.own.as_ref().filter(|_| !self.files.is_empty()).map(|own| root.join(own)) else {
            return Ok(());
        };
        let (complete, mark) = (own.join(".complete"), own.join(".generated"));
        if complete.exists() {
            return Ok(());
        }
        // A folder, because several ranks may make it at once.
        let is_foreign = own.read_dir().is_ok_and(|mut entries| entries.next().is_some()) && !mark.exists();
        ensure!(!is_foreign, "{} holds files that `feedfs bench` did not make", own.display());
        fs::create_dir_all(&mark)
            .with_context(|| format!("cannot write to {}; --existing only reads", root.display()))?;

        let share =
            self.all_files().skip(rank as usize).step_by(ranks as usize).map(|(path, size)| (root.join(path), size));
        let share: Vec<(PathBuf, u64)> = share.collect();
        let folders: std::collections::BTreeSet<_> = share.iter().filter_map(|(path, _)| path.parent()).collect();
        let is_new = !own.join("train").exists();
        let folders: Vec<_> = folders.into_iter().collect();
        in_parallel(WRITERS, |lane| {
            Ok(folders.iter().skip(lane as usize).step_by(WRITERS as usize).try_for_each(fs::create_dir_all)?)
        })?;
        let missing: Vec<_> = share
            .iter()
            .filter(|(path, size)| is_new || !path.metadata().is_ok_and(|found| found.len() == *size))
            .collect();

        let (bytes, disk) = (missing.iter().map(|(_, size)| size).sum(), rustix::fs::statvfs(root)?);
        let [needed, free] =
            [bytes, disk.f_bavail.saturating_mul(disk.f_frsize)].map(|bytes| ByteSize(bytes).display().si());
        let fits = boundless || disk.f_blocks == 0 || bytes <= disk.f_bavail.saturating_mul(disk.f_frsize);
        ensure!(fits, "the dataset takes {needed}, and {} has {free} free; shrink it with --scale", root.display());
        control.begin("generating the dataset".into(), bytes);
        let write = |(path, size): &&(PathBuf, u64)| {
            let file = write_noise(path, *size, control)?;
            // A mount would report a failed upload at the close, where it goes unseen.
            if boundless { file.sync_data() } else { Ok(()) }
                .with_context(|| format!("cannot store {}", path.display()))
        };
        // The kernel makes one file at a time in a folder, so each writer takes a stretch of its own.
        let stretches: Vec<_> = missing.chunks(missing.len().div_ceil(WRITERS as usize).max(1)).collect();
        in_parallel(stretches.len() as u64, |lane| stretches[lane as usize].iter().try_for_each(write))?;
        rustix::fs::syncfs(File::open(&own)?)?;

        fs::create_dir_all(mark.join(format!("{rank}-of-{ranks}")))?;
        control.begin("waiting for the other ranks".into(), 0);
        while !(0..ranks).all(|other| mark.join(format!("{other}-of-{ranks}")).exists()) && !complete.exists() {
            std::thread::sleep(Duration::from_millis(200));
            control.advance(0)?;
        }
        Ok(fs::create_dir_all(complete)?)
    }
}
