//! A local or network folder seen as a bucket.
//!
//! Files can change in place, which objects cannot, so a read checks the version again after every chunk. Sockets,
//! devices and names that are not UTF-8 are left out.

mod writing;

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, stream};

use crate::{
    Body, Capabilities, Connection, Enforcement, Error, Feature, HIDDEN, Head, Item, Link, ListFrom, ListRequest, Meta,
    Options, Original, Page, Part, Payload, Properties, ReadStore, Result, Stored, Target, Upload, Version, WriteStore,
    blocking,
};

const CHUNK: u64 = 1 << 20;

pub struct Local {
    connection: Connection,
    capabilities: Capabilities,
}

impl Local {
    pub fn open(prefix: &str, options: &Options) -> Result<Self> {
        let encrypts = options.sse.is_some() || options.encryption_key.is_some();
        crate::web::refuse_foreign("a local folder", &[("server-side encryption", encrypts)])?;
        fs::read_dir(path(prefix)).map_err(|error| Error::Refused(format!("cannot list /{prefix}: {error}")))?;
        let connection = Connection {
            location: "file".into(),
            origin: "this user's rights on the folder".into(),
            url: format!("file:///{prefix}"),
            ..Connection::default()
        };
        let features =
            [Feature::Copies, Feature::LargeCopies, Feature::PartCopies, Feature::UnevenParts, Feature::NeedsFolders];
        Ok(Self { connection, capabilities: Capabilities::new(&features, Enforcement::Enforced) })
    }
}

#[async_trait]
impl ReadStore for Local {
    fn connection(&self) -> &Connection {
        &self.connection
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    async fn list(&self, request: &ListRequest) -> Result<Page> {
        let request = request.clone();
        blocking(move || {
            let after = match &request.from {
                ListFrom::Start => "",
                ListFrom::After(key) | ListFrom::Token(key) => key,
            };
            let mut walk = Walk { request: &request, after, items: Vec::new(), revisited: 0 };
            let finished = walk.folder(&request.prefix).map_err(|error| failure(&request.prefix, &error))?;
            let next = walk.items.last().filter(|_| !finished).map(|item| item.key.clone());
            Ok(Page { items: walk.items, next, ..Page::default() })
        })
        .await
    }

    async fn head(&self, key: &str) -> Result<Option<Head>> {
        let key = key.to_owned();
        blocking(move || match fs::symlink_metadata(path(&key)) {
            Ok(found) => Ok((found.is_file() || found.is_symlink()).then(|| Head {
                meta: meta(&key, &found),
                write_id: None,
                checksum: None,
                properties: Properties::default(),
            })),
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
                if !version.admits(&meta(key, &file.metadata().map_err(|error| failure(key, &error))?).version) {
                    return Err(Error::Gone);
                }
                read.map_err(|error| failure(key, &error))?;
                Ok(Bytes::from(bytes))
            })
        });
        Ok(Body { chunks: chunks.boxed(), checksum: None })
    }
}

#[async_trait]
impl WriteStore for Local {
    async fn put(&self, target: &Target, payload: &Payload, link: Option<&str>) -> Result<Stored> {
        if target.key.ends_with('/') {
            return writing::make_folder(&target.key).await;
        }
        let upload = writing::begin(target, link, None).await?;
        let written = if link.is_none() { writing::write(&upload, payload).await } else { Ok(()) };
        finish(written, &upload, target).await
    }

    async fn copy(&self, original: &Original, target: &Target) -> Result<Stored> {
        if let Some(Link::To(link)) = self.head(&original.key).await?.map(|head| head.meta.link) {
            return self.put(target, &Payload::empty(), Some(&link)).await;
        }
        let upload = writing::begin(target, None, Some(original)).await?;
        finish(writing::copy(&upload, original, 0..original.meta.size).await, &upload, target).await
    }

    async fn begin(&self, target: &Target, like: Option<&Original>) -> Result<Upload> {
        writing::begin(target, None, like).await
    }

    async fn put_part(&self, upload: &Upload, number: u32, payload: &Payload) -> Result<Part> {
        writing::write(upload, payload).await?;
        Ok(Part { number, tag: payload.range.end.to_string(), checksum: None })
    }

    async fn copy_part(&self, upload: &Upload, number: u32, original: &Original, range: Range<u64>) -> Result<Part> {
        writing::copy(upload, original, range.clone()).await?;
        Ok(Part { number, tag: range.end.to_string(), checksum: None })
    }

    /// A part's tag is where it ends. What lies past the last one was sent before the file was cut shorter.
    async fn commit(&self, upload: &Upload, parts: &[Part], target: &Target) -> Result<Stored> {
        writing::cut(upload, parts.last().and_then(|part| part.tag.parse().ok()).unwrap_or(0))?;
        writing::commit(upload, target).await
    }

    async fn abort(&self, upload: &Upload) -> Result<()> {
        writing::abort(upload).await
    }

    async fn delete(&self, key: &str, version: Option<&Version>) -> Result<()> {
        writing::delete(key, version).await
    }
}

async fn finish(written: Result<()>, upload: &Upload, target: &Target) -> Result<Stored> {
    let stored = async { written.and(Ok(writing::commit(upload, target)))?.await }.await;
    if stored.is_err() {
        let _ = writing::abort(upload).await;
    }
    stored
}

/// One page of a listing, gathered in key order.
struct Walk<'a> {
    request: &'a ListRequest,
    after: &'a str,
    items: Vec<Item>,
    /// Names read only to find where the last page ended. A page grows with them, which keeps a listing linear.
    revisited: usize,
}

impl Walk<'_> {
    fn is_full(&self) -> bool {
        self.items.len() >= self.request.limit.max(self.revisited)
    }

    /// Returns false when the page filled before the folder ended.
    fn folder(&mut self, prefix: &str) -> io::Result<bool> {
        // With its "/", the path of a link to a folder would be followed.
        match fs::symlink_metadata(Path::new(&path(prefix)).components().as_path()) {
            Ok(found) if found.is_dir() => {}
            Err(error) if !is_absent(&error) => return Err(error),
            _ => return Ok(true),
        }
        // A folder is reported like the marker object that stands for an empty one in a bucket.
        if prefix > self.after {
            self.items.push(Item { key: prefix.into(), meta: None });
        }
        if self.is_full() {
            return Ok(false);
        }
        // Skipping an unreadable folder would call it empty. After a failed deep listing, each is listed by itself.
        let keys = sorted_keys(prefix)?;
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
            } else if let Ok(found) = fs::symlink_metadata(path(&key)) {
                self.items.push(Item { meta: Some(meta(&key, &found)), key });
            }
        }
        Ok(true)
    }
}

fn sorted_keys(prefix: &str) -> io::Result<Vec<String>> {
    let mut keys = Vec::new();
    for entry in fs::read_dir(path(prefix))? {
        let entry = entry?;
        let kind = entry.file_type()?;
        match entry.file_name().to_str() {
            Some(name) if kind.is_dir() => keys.push(format!("{prefix}{name}/")),
            Some(name) if (kind.is_file() || kind.is_symlink()) && !name.starts_with(HIDDEN) => {
                keys.push(format!("{prefix}{name}"))
            }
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

fn meta(key: &str, found: &Metadata) -> Meta {
    // The change time is the one stamp that a writer cannot set back.
    let version = format!("{:x}-{:x}-{:x}.{:x}", found.ino(), found.len(), found.ctime(), found.ctime_nsec());
    let target = found.is_symlink().then(|| fs::read_link(path(key)).unwrap_or_default());
    let (size, link) = target.map_or((found.len(), Link::No), |target| (0, Link::To(target.to_string_lossy().into())));
    Meta { size, modified: found.mtime(), version: Version(version), surcharged: false, link }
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
