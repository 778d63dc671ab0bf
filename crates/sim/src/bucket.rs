//! The bucket's contents: generated datasets, with stored objects and deletions laid over them.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::{Bound, Range};
use std::path::Path;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use parking_lot::RwLock;

use crate::dataset::{self, Dataset};

const GENERATED_AT: Duration = Duration::from_secs(1_700_000_000);

#[derive(Clone, Debug)]
pub struct Object {
    pub size: u64,
    pub modified: SystemTime,
    pub storage_class: &'static str,
    pub content_encoding: Option<&'static str>,
    /// A hash of the content, which also seeds generated content.
    fingerprint: u64,
    stored: Option<Bytes>,
}

impl Object {
    pub fn new(bytes: impl Into<Bytes>) -> Self {
        let bytes: Bytes = bytes.into();
        let blank = Self::generated(dataset::hash(&bytes), bytes.len() as u64);
        Self { modified: SystemTime::now(), stored: Some(bytes), ..blank }
    }

    pub fn generated(seed: u64, size: u64) -> Self {
        let modified = SystemTime::UNIX_EPOCH + GENERATED_AT;
        Self { size, modified, storage_class: "STANDARD", content_encoding: None, fingerprint: seed, stored: None }
    }

    pub(crate) fn etag(&self) -> String {
        format!("{:016x}{:016x}", self.fingerprint, dataset::hash((self.fingerprint, self.size)))
    }

    pub(crate) fn generation(&self) -> u64 {
        self.fingerprint >> 12
    }

    /// The start of `range`, as far as it goes without copying.
    pub(crate) fn slice(&self, range: &Range<u64>) -> Bytes {
        match &self.stored {
            Some(bytes) => bytes.slice(range.start as usize..range.end as usize),
            None => dataset::noise(self.fingerprint, range),
        }
    }

    fn slices(&self, mut range: Range<u64>) -> impl Iterator<Item = Bytes> {
        std::iter::from_fn(move || {
            let slice = (!range.is_empty()).then(|| self.slice(&range))?;
            range.start += slice.len() as u64;
            Some(slice)
        })
    }

    pub fn bytes(&self, range: Range<u64>) -> Vec<u8> {
        self.slices(range).collect::<Vec<_>>().concat()
    }
}

/// One page. A key without an object is a common prefix.
pub(crate) struct Listing {
    pub entries: Vec<(String, Option<Object>)>,
    pub truncated: bool,
}

#[derive(Default)]
pub struct Bucket {
    datasets: Vec<Dataset>,
    /// None marks a deleted key.
    stored: RwLock<BTreeMap<String, Option<Object>>>,
}

type Objects<'a> = Box<dyn Iterator<Item = (String, Option<Object>)> + 'a>;

impl Bucket {
    pub fn new(datasets: Vec<Dataset>) -> Self {
        Self { datasets, stored: RwLock::default() }
    }

    pub fn put(&self, key: &str, object: Object) {
        self.stored.write().insert(key.into(), Some(object));
    }

    pub fn delete(&self, key: &str) {
        self.stored.write().insert(key.into(), None);
    }

    pub fn get(&self, key: &str) -> Option<Object> {
        if let Some(stored) = self.stored.read().get(key) {
            return stored.clone();
        }
        self.datasets.iter().find(|dataset| dataset.contains(key)).map(|dataset| generated(dataset, key))
    }

    /// The keys of every generated dataset.
    pub fn generated_keys(&self) -> impl Iterator<Item = String> {
        self.datasets.iter().flat_map(|dataset| (0..dataset.count()).map(|index| dataset.key(index)))
    }

    /// Writes the generated datasets as plain files, to compare a mount with.
    pub fn copy_to(&self, folder: &Path) -> io::Result<()> {
        for (key, object) in self.generated_keys().filter_map(|key| self.get(&key).map(|object| (key, object))) {
            let path = folder.join(key);
            std::fs::create_dir_all(path.parent().unwrap_or(folder))?;
            let mut file = std::fs::File::create(path)?;
            object.slices(0..object.size).try_for_each(|slice| file.write_all(&slice))?;
        }
        Ok(())
    }

    /// Like S3, this drops a common prefix that is not greater than `after`.
    pub(crate) fn list(&self, prefix: &str, shallow: bool, after: &str, limit: usize) -> Listing {
        let stored = self.stored.read();
        let mut entries = Vec::new();
        let mut objects = self.objects_from(&stored, prefix.max(after));
        while let Some((key, object)) = objects.next().filter(|(key, _)| key.starts_with(prefix)) {
            let Some(object) = object else { continue };
            let entry = match key[prefix.len()..].find('/').filter(|_| shallow) {
                Some(slash) => {
                    let folder = &key[..prefix.len() + slash];
                    // "0" follows "/", so this skips the rest of the folder.
                    objects = self.objects_from(&stored, &format!("{folder}0"));
                    (format!("{folder}/"), None)
                }
                None => (key, Some(object)),
            };
            if entry.0.as_str() > after {
                if entries.len() == limit {
                    return Listing { entries, truncated: true };
                }
                entries.push(entry);
            }
        }
        Listing { entries, truncated: false }
    }

    fn objects_from<'a>(&'a self, stored: &'a BTreeMap<String, Option<Object>>, start: &str) -> Objects<'a> {
        let overlay = stored.range::<str, _>((Bound::Included(start), Bound::Unbounded));
        let mut sources: Vec<Objects> = vec![Box::new(overlay.map(|(key, object)| (key.clone(), object.clone())))];
        for dataset in &self.datasets {
            let keys = (dataset.seek(start)..dataset.count()).map(|index| dataset.key(index));
            sources.push(Box::new(keys.filter(|key| !stored.contains_key(key)).map(|key| {
                let object = generated(dataset, &key);
                (key, Some(object))
            })));
        }
        let mut sources: Vec<_> = sources.into_iter().map(Iterator::peekable).collect();
        Box::new(std::iter::from_fn(move || {
            let heads = sources.iter_mut().enumerate().filter_map(|(at, source)| Some((&source.peek()?.0, at)));
            let (_, lowest) = heads.min()?;
            sources[lowest].next()
        }))
    }
}

fn generated(dataset: &Dataset, key: &str) -> Object {
    let seed = dataset::hash(key);
    Object::generated(seed, dataset.size(seed))
}
