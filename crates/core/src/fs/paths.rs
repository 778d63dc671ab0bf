//! Operations on paths below the mount's root, for `feedfs warm`.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use super::Fs;
use crate::filter::Filter;
use crate::namespace::{Entry, File, Ino};
use crate::prefetch::{self, MOST_WINDOWS, Progress, count_windows};
use crate::{Error, Result, SMALL_FILE};

const LOOKUPS_AT_ONCE: usize = 64;
const ENTRIES_AT_ONCE: usize = 4096;

/// One step of a reading order.
#[derive(Deserialize, Serialize)]
pub struct Expected {
    pub path: String,
    /// None for the whole file.
    pub range: Option<Range<u64>>,
}

impl From<String> for Expected {
    fn from(path: String) -> Self {
        Self { path, range: None }
    }
}

impl Fs {
    /// The files at or below `path` that the filter accepts. It sees each one's path below `path`, or a file's name.
    pub async fn select(&self, path: &str, filter: &Filter) -> Result<Vec<File>> {
        let root = match self.namespace.resolve(path).await? {
            Entry::File(file) => return Ok(filter.accepts(file.name()).then_some(file).into_iter().collect()),
            Entry::Folder(folder) => folder,
        };
        // This only fills the index quickly. Whatever it misses is listed folder by folder below.
        let survey = self.namespace.survey(&root, true);
        let _ = survey.waiter().ended().await;
        let (mut files, mut folders) = (Vec::new(), vec![root.clone()]);
        while let Some(folder) = folders.pop() {
            let entries = self.namespace.entries_since(&folder, survey.began);
            let (mut offset, siblings) = (0, folders.len());
            while let batch @ [_, ..] = &entries.from(offset, ENTRIES_AT_ONCE).await?[..] {
                offset += batch.len();
                for entry in batch {
                    match entry {
                        Entry::Folder(inner) => folders.push(inner.clone()),
                        Entry::File(file) if filter.accepts(&file.key()[root.prefix.len()..]) => {
                            files.push(file.clone())
                        }
                        Entry::File(_) => {}
                    }
                }
            }
            folders[siblings..].reverse();
        }
        Ok(files)
    }

    pub async fn warm(&self, files: Vec<File>, report: impl FnMut(&Progress)) -> Progress {
        prefetch::warm(&self.reader, files, report).await
    }

    /// Announces a reading order of paths below a folder. Returns the steps that cannot be followed, with the reason. The
    /// others are still fetched. An order that has too many ranges is refused.
    pub async fn announce(&self, folder: Ino, order: Vec<Expected>) -> Result<Vec<(String, String)>> {
        let found = self.resolve_all(folder, order.iter().map(|step| step.path.as_str()).collect()).await?;
        let mut files = Vec::new();
        let mut ranges = Vec::new();
        let mut failures = Vec::new();
        for Expected { path, range } in &order {
            match (&found[path.as_str()], range) {
                (Err(error), _) => failures.push((path.clone(), error.to_string())),
                (Ok(file), Some(range)) if range.start >= file.size() => {
                    failures.push((path.clone(), format!("it has {} bytes, and none at {}", file.size(), range.start)));
                }
                // A small file is fetched whole anyway.
                (Ok(file), Some(range)) if file.size() > SMALL_FILE => {
                    ranges.push((file.clone(), range.start..range.end.clamp(range.start, file.size())));
                }
                (Ok(file), _) => files.push(file.clone()),
            }
            tokio::task::consume_budget().await;
        }
        if ranges.iter().map(|(_, range)| count_windows(range)).sum::<u64>() > MOST_WINDOWS {
            let limit = format!("an order may have {MOST_WINDOWS} ranges, and a long one counts once for each MiB");
            return Err(Error::Local(limit));
        }
        self.prefetcher.expect(files);
        if !ranges.is_empty() {
            self.prefetcher.expect_ranges(ranges);
        }
        Ok(failures)
    }

    /// Each path is looked up once, however often it comes.
    async fn resolve_all<'a>(&self, folder: Ino, mut paths: Vec<&'a str>) -> Result<HashMap<&'a str, Result<File>>> {
        let start = &self.inodes.entry(folder)?;
        let mut seen = HashSet::new();
        paths.retain(|path| seen.insert(*path));
        let paths = &paths;
        let resolve = |at: usize| async move {
            tokio::task::consume_budget().await;
            let file = match self.namespace.resolve_from(start.clone(), paths[at]).await {
                Ok(Entry::File(file)) => Ok(file),
                Ok(Entry::Folder(_)) => Err(Error::IsFolder),
                Err(error) => Err(error),
            };
            (paths[at], file)
        };
        Ok(stream::iter(0..paths.len()).map(resolve).buffer_unordered(LOOKUPS_AT_ONCE).collect().await)
    }
}
