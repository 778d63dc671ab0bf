//! A bucket in memory, and each mount's unreliable link to it.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use feedfs_core::Time;
use feedfs_store::{
    Body, Capabilities, Connection, Enforcement, Error, Feature, HIDDEN, Head, Item, Link as Symlink, ListFrom,
    ListRequest, Meta, Original, Page, Part, Payload, Properties, ReadStore, Result, Stored, Target, Upload, Version,
    WriteStore,
};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::{ledger, ranks};

/// How long a mount keeps trying.
pub const PATIENCE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cloud {
    /// A version is a hash of the content, and ranges can be copied.
    S3,
    /// Every write is a new version, and a whole object can be a part.
    Google,
    /// Neither ranges nor objects can be parts.
    Plain,
}

/// The share of requests that meet each fault.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    pub throttled: f64,
    pub denied: f64,
    pub lost_reply: f64,
    pub slow: f64,
    /// A write lands long after its sender has given up on it.
    pub straggler: f64,
    pub is_outage: bool,
    pub denies_deletion: bool,
}

#[derive(Clone)]
pub struct Object {
    pub bytes: Bytes,
    meta: Meta,
    write_id: Option<String>,
}

pub struct Unfinished {
    parts: BTreeMap<String, Bytes>,
    write_id: String,
    /// Its mount has been told its id, and so can abort it.
    pub is_known: bool,
}

pub struct Bucket {
    pub cloud: Cloud,
    pub page_size: usize,
    pub smallest_part: usize,
    pub says_it_enforces: bool,
    /// Without them, a plain store's renames go through the mount.
    pub has_copies: bool,
    pub weather: Weather,
    pub objects: BTreeMap<String, Object>,
    pub uploads: BTreeMap<String, Unfinished>,
    pub requests: u64,
    /// A temporary object may land after its mount has deleted it.
    pub has_late_temporary: bool,
    pub ledger: ledger::Shared,
}

fn digest(bytes: &[u8]) -> String {
    let mut hasher = DefaultHasher::new();
    (bytes.len(), crc_fast::crc64_nvme(bytes)).hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

/// The ranks check their own files.
pub fn is_in_ledger(key: &str) -> bool {
    !key.ends_with('/') && !key.contains(HIDDEN) && !key.starts_with(ranks::FOLDER)
}

impl Bucket {
    pub fn capabilities(&self) -> Capabilities {
        use Feature::*;
        let features: &[Feature] = match self.cloud {
            Cloud::S3 => &[StartAfter, Copies, PartCopies, ForeignMarkers],
            Cloud::Google => &[StartAfter, Copies, UnevenParts, LastingParts],
            Cloud::Plain if self.has_copies => &[Copies, UnevenParts],
            Cloud::Plain => &[],
        };
        let enforcement = if self.says_it_enforces { Enforcement::Enforced } else { Enforcement::Untested };
        Capabilities::new(features, enforcement).with_page_size(self.page_size)
    }

    pub fn store(
        &mut self,
        key: &str,
        bytes: Bytes,
        write_id: Option<&str>,
        parts: usize,
        publisher: Option<usize>,
    ) -> Stored {
        let version = match self.cloud {
            Cloud::S3 if parts == 0 => digest(&bytes),
            Cloud::S3 => format!("{}-{parts}", digest(&bytes)),
            Cloud::Google | Cloud::Plain => fastrand::u64(..).to_string(),
        };
        let (version, modified) = (Version(version), Time::now().seconds());
        let meta =
            Meta { size: bytes.len() as u64, modified, version: version.clone(), surcharged: false, link: Symlink::No };
        if is_in_ledger(key) {
            self.ledger.lock().changed(key, Some(&bytes), publisher);
        }
        self.objects.insert(key.into(), Object { bytes, meta, write_id: write_id.map(Into::into) });
        Stored { version, modified }
    }

    fn check(&self, key: &str, expected: Option<&Version>) -> Result<()> {
        if self.objects.get(key).map(|object| &object.meta.version) == expected { Ok(()) } else { Err(Error::Conflict) }
    }

    fn original(&self, original: &Original) -> Result<Bytes> {
        self.check(&original.key, Some(&original.meta.version)).map(|()| self.objects[&original.key].bytes.clone())
    }

    fn add_part(&mut self, upload: &str, number: u32, bytes: Bytes) -> Result<Part> {
        let tag = format!("{number}:{}", digest(&bytes));
        let parts = &mut self.uploads.get_mut(upload).ok_or(Error::Conflict)?.parts;
        if self.cloud == Cloud::S3 {
            parts.retain(|earlier, _| !earlier.starts_with(&format!("{number}:")));
        }
        parts.insert(tag.clone(), bytes);
        Ok(Part { number, tag, checksum: None })
    }

    fn list(&self, request: &ListRequest) -> Page {
        let after = match &request.from {
            ListFrom::Start => "",
            ListFrom::After(key) | ListFrom::Token(key) => key,
        };
        let mut items: Vec<Item> = Vec::new();
        for (key, object) in
            self.objects.iter().filter(|(key, _)| key.starts_with(&request.prefix) && !key.contains(HIDDEN))
        {
            let link = if self.cloud == Cloud::S3 && object.bytes.is_empty() { Symlink::Unknown } else { Symlink::No };
            let item = match key[request.prefix.len()..].find('/').filter(|_| !request.deep) {
                Some(slash) => Item { key: key[..=request.prefix.len() + slash].into(), meta: None },
                None => Item { key: key.clone(), meta: Some(Meta { link, ..object.meta.clone() }) },
            };
            if item.key.as_str() > after && items.last().is_none_or(|last| last.key != item.key) {
                items.push(item);
            }
        }
        let limit = request.limit.min(self.page_size);
        let next = (items.len() > limit).then(|| items[limit - 1].key.clone());
        items.truncate(limit);
        let hidden = self.objects.keys().filter(|key| key.starts_with(&request.prefix) && key.contains(HIDDEN));
        Page { items, disordered: false, next, hidden: hidden.cloned().collect(), marked: Vec::new() }
    }
}

/// One daemon's way to the bucket.
pub struct Link {
    pub bucket: Arc<Mutex<Bucket>>,
    pub machine: usize,
    pub connection: Connection,
    pub capabilities: Capabilities,
    /// The daemon has crashed. What it had sent still lands, but it hears and sends nothing more.
    pub is_cut: AtomicBool,
    /// When this many more changes have been sent, `crash` is notified.
    pub changes_until_crash: AtomicU64,
    pub crash: Notify,
    /// Each object that it has looked at.
    pub seen: Arc<Mutex<Vec<(String, Bytes)>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Look,
    Write,
    Delete,
}

fn is_copy(target: &Target) -> bool {
    target.write_id.contains('_')
}

fn happens(share: f64) -> bool {
    fastrand::f64() < share
}

impl Link {
    async fn hang_if_cut(&self) {
        if self.is_cut.load(Relaxed) {
            std::future::pending().await
        }
    }

    async fn request<T: Send + 'static>(
        &self,
        kind: Kind,
        words: String,
        effect: impl FnOnce(&mut Bucket) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.hang_if_cut().await;
        let weather = {
            let mut bucket = self.bucket.lock();
            bucket.requests += 1;
            bucket.weather
        };
        if kind != Kind::Look && self.changes_until_crash.fetch_sub(1, Relaxed) == 1 {
            self.crash.notify_one();
        }
        let travel =
            || Duration::from_millis(if happens(weather.slow) { fastrand::u64(1..1900) } else { fastrand::u64(1..30) });
        let there = if kind == Kind::Write && happens(weather.straggler) { PATIENCE * 3 } else { travel() };
        self.bucket.lock().has_late_temporary |= there > PATIENCE && words.contains(HIDDEN);
        let back = if happens(weather.slow / 4.0) { PATIENCE * 3 } else { travel() };
        let refusal = if weather.is_outage {
            Some(Error::Transient("the store is away".into()))
        } else if happens(weather.denied) || (kind == Kind::Delete && weather.denies_deletion) {
            Some(Error::Denied("denied".into()))
        } else {
            happens(weather.throttled).then(|| Error::Throttled("slow down".into(), Duration::ZERO))
        };
        let (bucket, machine) = (self.bucket.clone(), self.machine);
        let arrival = tokio::spawn(async move {
            sleep(there).await;
            let mut bucket = bucket.lock();
            let outcome = refusal.map_or_else(|| effect(&mut bucket), Err);
            let error = outcome.as_ref().err().map_or(String::new(), ToString::to_string);
            bucket.ledger.lock().log(format!("  m{machine} {words} {error}"));
            outcome
        });
        let outcome = arrival.await.expect("the bucket does not panic");
        sleep(back).await;
        self.hang_if_cut().await;
        if happens(weather.lost_reply) { Err(Error::Transient("the reply was lost".into())) } else { outcome }
    }
}

async fn bytes_of(payload: &Payload) -> Result<Bytes> {
    let chunks: Vec<_> = payload.chunks().try_collect().await.map_err(|error| Error::Refused(error.to_string()))?;
    Ok(chunks.concat().into())
}

#[async_trait]
impl ReadStore for Link {
    fn connection(&self) -> &Connection {
        &self.connection
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    async fn list(&self, request: &ListRequest) -> Result<Page> {
        let request = request.clone();
        self.request(Kind::Look, format!("LIST {}", request.prefix), move |bucket| Ok(bucket.list(&request))).await
    }

    async fn head(&self, key: &str) -> Result<Option<Head>> {
        let (key, seen) = (key.to_owned(), self.seen.clone());
        self.request(Kind::Look, format!("HEAD {key}"), move |bucket| {
            seen.lock().extend(bucket.objects.get(&key).map(|object| (key.clone(), object.bytes.clone())));
            let head = |Object { meta, write_id, .. }| Head {
                meta,
                write_id,
                checksum: None,
                properties: Properties::default(),
            };
            Ok(bucket.objects.get(&key).cloned().map(head))
        })
        .await
    }

    async fn get(&self, key: &str, meta: &Meta, range: Range<u64>) -> Result<Body> {
        let original = Original { key: key.into(), meta: meta.clone() };
        self.request(Kind::Look, format!("GET {key} {range:?}"), move |bucket| {
            let mut bytes =
                bucket.original(&original).map_err(|_| Error::Gone)?.slice(range.start as usize..range.end as usize);
            if bytes.len() > 1 && happens(bucket.weather.lost_reply) {
                bytes.truncate(bytes.len() / 2);
            }
            Ok(Body { chunks: stream::iter([Ok(bytes)]).boxed(), checksum: None })
        })
        .await
    }
}

#[async_trait]
impl WriteStore for Link {
    async fn put(&self, target: &Target, payload: &Payload, _: Option<&str>) -> Result<Stored> {
        let (target, bytes, machine) = (target.clone(), bytes_of(payload).await?, self.machine);
        self.request(Kind::Write, format!("PUT {}", target.key), move |bucket| {
            bucket.check(&target.key, target.replaces.as_ref())?;
            Ok(bucket.store(&target.key, bytes, Some(&target.write_id), 0, (!is_copy(&target)).then_some(machine)))
        })
        .await
    }

    async fn copy(&self, original: &Original, target: &Target) -> Result<Stored> {
        let (original, target) = (original.clone(), target.clone());
        self.request(Kind::Write, format!("COPY {} to {}", original.key, target.key), move |bucket| {
            let bytes = bucket.original(&original)?;
            bucket.check(&target.key, target.replaces.as_ref())?;
            Ok(bucket.store(&target.key, bytes, Some(&target.write_id), 0, None))
        })
        .await
    }

    async fn begin(&self, target: &Target, _: Option<&Original>) -> Result<Upload> {
        let upload = Upload { key: target.key.clone(), id: feedfs_store::new_id(), ..Upload::default() };
        let (id, write_id) = (upload.id.clone(), target.write_id.clone());
        self.request(Kind::Write, format!("BEGIN {}", target.key), move |bucket| {
            bucket.uploads.insert(id, Unfinished { parts: BTreeMap::new(), write_id, is_known: false });
            Ok(())
        })
        .await?;
        // The trial of a condition is over in a moment, and leaves no note for the case of a crash.
        self.bucket.lock().uploads.get_mut(&upload.id).unwrap().is_known = !upload.key.contains("-lock-");
        Ok(upload)
    }

    async fn put_part(&self, upload: &Upload, number: u32, payload: &Payload) -> Result<Part> {
        let (id, bytes) = (upload.id.clone(), bytes_of(payload).await?);
        let words = format!("PART {number} of {}", upload.key);
        self.request(Kind::Write, words, move |bucket| bucket.add_part(&id, number, bytes)).await
    }

    async fn copy_part(&self, upload: &Upload, number: u32, original: &Original, range: Range<u64>) -> Result<Part> {
        let (id, original) = (upload.id.clone(), original.clone());
        self.request(Kind::Write, format!("COPY PART {number} of {}", upload.key), move |bucket| {
            let bytes = bucket.original(&original)?.slice(range.start as usize..range.end as usize);
            bucket.add_part(&id, number, bytes)
        })
        .await
    }

    async fn as_parts(&self, original: &Original) -> Result<Option<Vec<Part>>> {
        let whole = Part { number: 1, tag: original.key.clone(), checksum: None };
        Ok((self.bucket.lock().cloud == Cloud::Google).then(|| vec![whole]))
    }

    async fn commit(&self, upload: &Upload, parts: &[Part], target: &Target) -> Result<Stored> {
        let (id, parts, target, machine) = (upload.id.clone(), parts.to_vec(), target.clone(), self.machine);
        let is_copy = is_copy(&target);
        self.request(Kind::Write, format!("COMMIT {}", target.key), move |bucket| {
            bucket.check(&target.key, target.replaces.as_ref())?;
            let upload = bucket.uploads.get(&id).ok_or(Error::Conflict)?;
            let content =
                |part: &Part| upload.parts.get(&part.tag).or(bucket.objects.get(&part.tag).map(|whole| &whole.bytes));
            let pieces: Option<Vec<_>> = parts.iter().map(|part| content(part).cloned()).collect();
            let pieces = pieces.ok_or(Error::Refused("a part is not as it was sent".into()))?;
            let is_too_small = |piece: &Bytes| piece.len() < bucket.smallest_part;
            assert!(bucket.cloud != Cloud::S3 || !pieces.iter().rev().skip(1).any(is_too_small), "a part is too small");
            let write_id = if bucket.cloud == Cloud::S3 { upload.write_id.clone() } else { target.write_id };
            if bucket.cloud != Cloud::Google {
                bucket.uploads.remove(&id);
            }
            Ok(bucket.store(
                &target.key,
                pieces.concat().into(),
                Some(&write_id),
                parts.len(),
                (!is_copy).then_some(machine),
            ))
        })
        .await
    }

    async fn abort(&self, upload: &Upload) -> Result<()> {
        let id = upload.id.clone();
        self.request(Kind::Write, format!("ABORT {}", upload.key), move |bucket| {
            bucket.uploads.remove(&id);
            Ok(())
        })
        .await
    }

    async fn delete(&self, key: &str, version: Option<&Version>) -> Result<()> {
        let (key, version, seen) = (key.to_owned(), version.cloned(), self.seen.clone());
        self.request(Kind::Delete, format!("DELETE {key}"), move |bucket| {
            if version.is_some() {
                bucket.check(&key, version.as_ref())?;
                // A rename deletes on a condition, and no user has asked for those bytes to go. So does bulk mode, when one has.
                let is_twin = |(other, bytes): &(String, Bytes)| *other != key && *bytes == bucket.objects[&key].bytes;
                let was_unlinked = bucket.ledger.lock().unlinked_in_bulk.contains(&key);
                if !key.contains(HIDDEN) && !was_unlinked && !seen.lock().iter().any(is_twin) {
                    bucket.ledger.lock().violation(format!("{key} was deleted by a mount that had seen no copy of it"));
                }
            }
            bucket.objects.remove(&key);
            bucket.ledger.lock().changed(&key, None, None);
            Ok(())
        })
        .await
    }
}
