//! A local or network folder seen as a bucket.
//!
//! Files can change in place, which objects cannot, so a read checks the version again after every chunk. Links are
//! followed. Sockets, devices, broken links and names that are not UTF-8 are left out.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, stream};

use crate::{Body, Error, Item, ListFrom, ListRequest, Meta, Page, Result, Store, Version};

const CHUNK: u64 = 1 << 20;

pub struct Local;

impl Local {
    pub fn open(prefix: &str) -> Result<Self> {
        fs::read_dir(path(prefix)).map_err(|error| Error::Refused(format!("cannot list /{prefix}: {error}")))?;
        Ok(Self)
    }
}

#[async_trait]
impl Store for Local {
    fn scope(&self) -> &str {
        "file"
    }

    fn lists_from_any_key(&self) -> bool {
        false
    }

    async fn list(&self, request: &ListRequest) -> Result<Page> {
        let request = request.clone();
        blocking(move || {
            let after = match &request.from {
                ListFrom::Start => "",
                ListFrom::After(key) | ListFrom::Token(key) => key,
            };
            let mut walk = Walk { request: &request, after, items: Vec::new(), revisited: 0, ancestors: Vec::new() };
            let finished = walk.folder(&request.prefix).map_err(|error| failure(&request.prefix, &error))?;
            let next = walk.items.last().filter(|_| !finished).map(|item| item.key.clone());
            Ok(Page { items: walk.items, disordered: false, next })
        })
        .await
    }

    async fn head(&self, key: &str) -> Result<Option<Meta>> {
        let key = key.to_owned();
        blocking(move || match fs::metadata(path(&key)) {
            Ok(found) => Ok(found.is_file().then(|| meta(&found))),
            Err(error) if is_absent(&error) => Ok(None),
            Err(error) => Err(failure(&key, &error)),
        })
        .await
    }

    async fn get(&self, key: &str, wanted: &Meta, range: Range<u64>) -> Result<Body> {
        let (key, version) = (key.to_owned(), wanted.version.clone());
        let source = blocking(move || {
            let file = File::open(path(&key)).map_err(|error| failure(&key, &error))?;
            Ok(Arc::new((file, key, version)))
        })
        .await?;
        let chunks = stream::iter(range.clone().step_by(CHUNK as usize)).then(move |start| {
            let (source, length) = (source.clone(), CHUNK.min(range.end - start));
            blocking(move || {
                let (file, key, version) = &*source;
                let mut bytes = vec![0; length as usize];
                let read = file.read_exact_at(&mut bytes, start);
                if meta(&file.metadata().map_err(|error| failure(key, &error))?).version != *version {
                    return Err(Error::Gone);
                }
                read.map_err(|error| failure(key, &error))?;
                Ok(Bytes::from(bytes))
            })
        });
        Ok(chunks.boxed())
    }
}

/// One page of a listing, gathered in key order.
struct Walk<'a> {
    request: &'a ListRequest,
    after: &'a str,
    items: Vec<Item>,
    /// Names read only to find where the last page ended. A page grows with them, which keeps a listing linear.
    revisited: usize,
    ancestors: Vec<(u64, u64)>,
}

impl Walk<'_> {
    fn is_full(&self) -> bool {
        self.items.len() >= self.request.limit.max(self.revisited)
    }

    /// Returns false when the page filled before the folder ended.
    fn folder(&mut self, prefix: &str) -> io::Result<bool> {
        let found = match fs::metadata(path(prefix)) {
            Err(error) if is_absent(&error) => return Ok(true),
            found => found?,
        };
        // A folder is reported like the marker object that stands for an empty one in a bucket.
        if prefix > self.after {
            self.items.push(Item { key: prefix.into(), meta: None });
        }
        if self.is_full() {
            return Ok(false);
        }
        // Skipping an unreadable folder would call it empty. After a failed deep listing, each is listed by itself.
        let keys = sorted_keys(prefix)?;
        let identity = (found.dev(), found.ino());
        if self.ancestors.contains(&identity) {
            return Err(io::Error::other(format!("the link /{prefix} leads to a folder that holds it")));
        }
        self.ancestors.push(identity);
        if self.after.starts_with(prefix) && !self.after.is_empty() {
            self.revisited += keys.len();
        }
        for key in keys {
            let descend = self.request.deep && key.ends_with('/');
            if key.as_str() <= self.after && !(descend && self.after.starts_with(&key)) {
                continue;
            }
            if self.is_full() {
                return Ok(false);
            }
            if descend {
                if !self.folder(&key)? {
                    return Ok(false);
                }
            } else if key.ends_with('/') {
                self.items.push(Item { key, meta: None });
            } else if let Ok(found) = fs::metadata(path(&key)) {
                self.items.push(Item { key, meta: Some(meta(&found)) });
            }
        }
        self.ancestors.pop();
        Ok(true)
    }
}

fn sorted_keys(prefix: &str) -> io::Result<Vec<String>> {
    let mut keys = Vec::new();
    for entry in fs::read_dir(path(prefix))? {
        let entry = entry?;
        let mut kind = entry.file_type()?;
        if kind.is_symlink() {
            kind = fs::metadata(entry.path()).map_or(kind, |target| target.file_type());
        }
        match entry.file_name().to_str() {
            Some(name) if kind.is_dir() => keys.push(format!("{prefix}{name}/")),
            Some(name) if kind.is_file() => keys.push(format!("{prefix}{name}")),
            Some(_) => {}
            None => tracing::warn!("hidden: {:?} has a name that is not UTF-8", entry.path()),
        }
    }
    keys.sort_unstable();
    Ok(keys)
}

fn path(key: &str) -> String {
    format!("/{key}")
}

fn meta(found: &Metadata) -> Meta {
    // The change time is the one stamp that a writer cannot set back.
    let version = format!("{:x}-{:x}-{:x}.{:x}", found.ino(), found.len(), found.ctime(), found.ctime_nsec());
    Meta { size: found.len(), modified: found.mtime(), version: Version(version), surcharged: false }
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidFilename)
}

fn failure(key: &str, error: &io::Error) -> Error {
    match error.kind() {
        _ if is_absent(error) => Error::Gone,
        ErrorKind::PermissionDenied => Error::Denied(format!("/{key}: {error}")),
        _ => Error::Refused(format!("/{key}: {error}")),
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::Refused(error.to_string()))?
}
