//! Object stores behind one small interface.
//!
//! A [`Store`] sends each request once, and corrects its [`Capabilities`] from the reply.
//! Timeouts and concurrency belong to the caller, who repeats requests with [`retry`]. Keys are whole keys of
//! the bucket and are never tidied. Every read is pinned to a version, so no reply can mix two.

mod azure;
mod capabilities;
mod checksum;
mod error;
mod gcs;
mod hub;
mod local;
mod named_file;
mod object;
mod options;
mod progress;
mod properties;
mod repository;
mod retry;
mod s3;
mod source;
mod web;
mod write;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;

pub use capabilities::{Capabilities, Enforcement, Feature, Guard, Support};
pub use checksum::{Algorithm, Checksum, Hasher};
pub use error::{Error, Result};
pub use named_file::{FileKind, read_text};
pub use object::{Head, Item, Link, ListFrom, ListRequest, Meta, Page, Version};
pub use options::{Options, PasswdFile};
pub use progress::Progress;
pub use properties::Properties;
pub use retry::{Attempted, Repeatable, retry};
pub use source::{Scheme, Source};
pub use web::LONGEST_KEY;
pub use write::{Original, Part, Payload, Stored, Target, Upload, read_onto};

/// gcsfuse's name for the metadata that holds a symlink's target, so that links survive a copy between clouds.
const LINK: &str = "gcsfuse_symlink_target";
/// How the names of feedfs's own temporary objects begin. No listing shows them.
pub const HIDDEN: &str = ".feedfs-upload-";

/// The reply to one read.
pub struct Body {
    /// They may end early, so the caller counts them.
    pub chunks: BoxStream<'static, Result<Bytes>>,
    /// Of the whole object, if the store sent one.
    pub checksum: Option<Checksum>,
}

/// How a store is reached. Only `identity` may hold anything that a user would not show to others.
#[derive(Clone, Debug, Default)]
pub struct Connection {
    /// Which bucket at which endpoint. It is part of the names of cached bytes.
    pub location: String,
    /// Who is asking. It outlives a rotated token and holds no secret.
    pub identity: String,
    /// Where the credentials came from, in words.
    pub origin: String,
    pub url: String,
    pub region: Option<String>,
    /// What is known not to work here.
    pub caveat: Option<String>,
    /// The commit that is shown, of a store that has a history.
    pub commit: Option<String>,
}

/// The reads that a store takes in its current window of time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    pub limit: u64,
    pub left: u64,
    pub renews_in: Duration,
}

impl Connection {
    fn anonymous() -> Self {
        Self { identity: "anonymous".into(), origin: web::ANONYMOUS.into(), ..Self::default() }
    }
}

#[async_trait]
pub trait ReadStore: Send + Sync {
    fn connection(&self) -> &Connection;

    fn capabilities(&self) -> &Capabilities;

    /// None unless the store has said that it has one.
    fn quota(&self) -> Option<Quota> {
        None
    }

    async fn list(&self, request: &ListRequest) -> Result<Page>;

    async fn head(&self, key: &str) -> Result<Option<Head>>;

    /// For a store that tells an object's checksum only when asked, and then may need the right to decrypt it.
    async fn head_with_checksum(&self, key: &str) -> Result<Option<Head>> {
        self.head(key).await
    }

    /// Reads a non-empty range of the version in `meta`, or fails with [`Error::Gone`].
    async fn get(&self, key: &str, meta: &Meta, range: Range<u64>) -> Result<Body>;
}

#[async_trait]
pub trait WriteStore: Send + Sync {
    /// Stores a whole object. With `link` it is a symlink, and with a key that ends in `/` a folder's marker.
    async fn put(&self, target: &Target, payload: &Payload, link: Option<&str>) -> Result<Stored>;

    /// The copy has the target's properties, and none of the original's.
    async fn copy(&self, original: &Original, target: &Target) -> Result<Stored>;

    /// Begins an upload in parts, which may copy some from `original`.
    async fn begin(&self, target: &Target, original: Option<&Original>) -> Result<Upload>;

    /// The payload's range is also its place in the object. A part may be sent again.
    async fn put_part(&self, upload: &Upload, number: u32, payload: &Payload) -> Result<Part>;

    /// For a store with [`Feature::PartCopies`].
    async fn copy_part(&self, _: &Upload, _number: u32, _: &Original, _: Range<u64>) -> Result<Part> {
        Err(Error::Refused("this store cannot copy a part of an object".into()))
    }

    /// For a store that copies no ranges: parts that together stand for the whole of an object, if it can name any.
    /// They are good only in an upload that replaces that very version.
    async fn as_parts(&self, _: &Original) -> Result<Option<Vec<Part>>> {
        Ok(None)
    }

    async fn commit(&self, upload: &Upload, parts: &[Part], target: &Target) -> Result<Stored>;

    async fn abort(&self, upload: &Upload) -> Result<()>;

    /// Without a version, it deletes whatever is there, and succeeds if nothing is.
    async fn delete(&self, key: &str, version: Option<&Version>) -> Result<()>;
}

pub trait Store: ReadStore + WriteStore {}

impl<T: ReadStore + WriteStore> Store for T {}

/// Opens `source` and proves that it can be listed.
pub async fn connect(source: &Source, options: &Options) -> Result<Arc<dyn Store>> {
    connect_and_tell(source, options, |_| {}).await
}

/// The same. `tell` hears how the store is going to be reached, before the first request to it.
pub async fn connect_and_tell(
    source: &Source,
    options: &Options,
    tell: impl FnOnce(&Connection),
) -> Result<Arc<dyn Store>> {
    Ok(match source.scheme {
        Scheme::S3 => Arc::new(s3::S3::connect(source, options, tell).await?),
        Scheme::Gcs => Arc::new(gcs::Gcs::connect(source, options, tell).await?),
        Scheme::Azure => Arc::new(azure::Azure::connect(source, options, tell).await?),
        Scheme::Hub => Arc::new(hub::Hub::connect(source, options, tell).await?),
        Scheme::File => {
            Arc::new(local::Local::open(&source.prefix, options).inspect(|local| tell(local.connection()))?)
        }
    })
}

/// Unique among all mounts on all machines.
pub fn new_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::Refused(error.to_string()))?
}

/// With its last slash, or empty at the top.
pub fn folder_of(key: &str) -> &str {
    &key[..key.rfind('/').map_or(0, |slash| slash + 1)]
}
