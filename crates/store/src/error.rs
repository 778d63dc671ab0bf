//! What can go wrong with a request, sorted by what the caller should do about it.

use std::time::Duration;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("the object was changed or deleted in the bucket")]
    Gone,
    #[error("someone else changed the object in the bucket")]
    Conflict,
    #[error("the object is archived; restore it before reading it")]
    Archived,
    #[error("{0}")]
    Denied(String),
    /// With the pause that it asked for, which is mostly none.
    #[error("the store asked for fewer requests: {0}")]
    Throttled(String, Duration),
    /// The store takes only so many requests in a window of time, and the next window begins after this pause.
    #[error("{0}")]
    Rationed(String, Duration),
    /// The same request may well succeed next time.
    #[error("{0}")]
    Transient(String),
    /// This way of writing has failed. If the write is planned afresh, it takes another.
    #[error("{0}")]
    Replan(String),
    #[error("the bucket is in region {actual}, not {tried}; pass --region {actual}")]
    WrongRegion { tried: String, actual: String },
    /// The same request will fail again.
    #[error("{0}")]
    Refused(String),
}

impl Error {
    pub fn is_retryable(&self) -> bool {
        matches!(self, Self::Throttled(..) | Self::Rationed(..) | Self::Transient(_))
    }

    /// What a failed condition or a missing object means to a request that changes the bucket.
    pub(crate) fn of_write(self) -> Self {
        if matches!(self, Self::Gone) { Self::Conflict } else { self }
    }
}

/// The innermost cause, which for HTTP errors is the only part that tells a user anything.
pub(crate) fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(cause) = error.source() {
        error = cause;
    }
    error.to_string()
}
