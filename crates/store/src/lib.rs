//! Object stores behind one small interface.
//!
//! A [`Store`] sends each request once. Retries, timeouts and concurrency belong to the caller. Keys are whole keys of
//! the bucket and are never tidied. Every read is pinned to a version, so no reply can mix two.

mod error;
mod local;
mod object;
mod s3;
mod source;
mod write;

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;

pub use error::{Error, Result};
pub use object::{Head, Item, Link, ListFrom, ListRequest, Meta, Page, Version};
pub use s3::S3Options;
pub use source::Source;
pub use write::{Original, Part, Payload, Stored, Target, Upload};

/// The bytes of one ranged read. It may end early, so the caller counts them.
pub type Body = BoxStream<'static, Result<Bytes>>;

#[async_trait]
pub trait Store: Send + Sync {
    /// Which bucket at which endpoint.
    fn location(&self) -> &str;

    /// Who is asking. It outlives a rotated token and holds no secret.
    fn identity(&self) -> &str;

    /// Whether a listing can begin at [`ListFrom::After`].
    fn lists_from_any_key(&self) -> bool;

    async fn list(&self, request: &ListRequest) -> Result<Page>;

    async fn head(&self, key: &str) -> Result<Option<Head>>;

    /// Reads a non-empty range of the version in `meta`, or fails with [`Error::Gone`].
    async fn get(&self, key: &str, meta: &Meta, range: Range<u64>) -> Result<Body>;

    /// Whether the store is known to enforce a write's condition. Others may ignore it without a word.
    fn enforces_conditions(&self) -> bool;

    /// Stores a whole object. With `link` it is a symlink, and with a key that ends in `/` a folder's marker.
    async fn put(&self, target: &Target, payload: &Payload, link: Option<&str>) -> Result<Stored>;

    /// Copies an object of up to 5 GB, with its metadata.
    async fn copy(&self, original: &Original, target: &Target) -> Result<Stored>;

    /// Begins an upload in parts. One that is `like` another object takes that one's metadata, and may copy parts.
    async fn begin(&self, target: &Target, like: Option<&Original>) -> Result<Upload>;

    /// The payload's range is also its place in the object. A part may be sent again.
    async fn put_part(&self, upload: &Upload, number: u32, payload: &Payload) -> Result<Part>;

    async fn copy_part(&self, upload: &Upload, number: u32, original: &Original, range: Range<u64>) -> Result<Part>;

    async fn commit(&self, upload: &Upload, parts: &[Part], target: &Target) -> Result<Stored>;

    async fn abort(&self, upload: &Upload) -> Result<()>;

    /// Without a version, it deletes whatever is there, and succeeds if nothing is.
    async fn delete(&self, key: &str, version: Option<&Version>) -> Result<()>;
}

/// Opens `source` and proves that it can be listed.
pub async fn connect(source: &Source, options: &S3Options) -> Result<Arc<dyn Store>> {
    Ok(match source {
        Source::S3 { bucket, prefix } => Arc::new(s3::S3::connect(bucket, prefix, options).await?),
        Source::File { prefix } => Arc::new(local::Local::open(prefix)?),
    })
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::Refused(error.to_string()))?
}
