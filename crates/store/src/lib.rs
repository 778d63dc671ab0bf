//! Object stores behind one small interface.
//!
//! A [`Store`] sends each request once. Retries, timeouts and concurrency belong to the caller. Keys are whole keys of
//! the bucket and are never tidied. Every read is pinned to a version, so no reply can mix two.

mod error;
mod local;
mod object;
mod s3;
mod source;

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;

pub use error::{Error, Result};
pub use object::{Item, ListFrom, ListRequest, Meta, Page, Version};
pub use s3::S3Options;
pub use source::Source;

/// The bytes of one ranged read. It may end early, so the caller counts them.
pub type Body = BoxStream<'static, Result<Bytes>>;

#[async_trait]
pub trait Store: Send + Sync {
    /// Who is reading which bucket at which endpoint. It outlives a rotated token and holds no secret.
    fn scope(&self) -> &str;

    /// Whether a listing can begin at [`ListFrom::After`].
    fn lists_from_any_key(&self) -> bool;

    async fn list(&self, request: &ListRequest) -> Result<Page>;

    async fn head(&self, key: &str) -> Result<Option<Meta>>;

    /// Reads a non-empty range of the version in `meta`, or fails with [`Error::Gone`].
    async fn get(&self, key: &str, meta: &Meta, range: Range<u64>) -> Result<Body>;
}

/// Opens `source` and proves that it can be listed.
pub async fn connect(source: &Source, options: &S3Options) -> Result<Arc<dyn Store>> {
    Ok(match source {
        Source::S3 { bucket, prefix } => Arc::new(s3::S3::connect(bucket, prefix, options).await?),
        Source::File { prefix } => Arc::new(local::Local::open(prefix)?),
    })
}
