//! Why a file operation failed. The kernel adapter turns each into an errno.

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("no such file or folder")]
    NotFound,
    #[error("not a folder")]
    NotFolder,
    #[error("is a folder")]
    IsFolder,
    #[error("the file was changed or deleted in the bucket")]
    Stale,
    #[error("the cache has no room for it")]
    NoRoom,
    #[error("the listing was stopped before it ended")]
    Abandoned,
    #[error(transparent)]
    Store(feedfs_store::Error),
    #[error("{0}")]
    Local(String),
}

impl From<feedfs_store::Error> for Error {
    fn from(error: feedfs_store::Error) -> Self {
        match error {
            feedfs_store::Error::Gone => Self::Stale,
            error => Self::Store(error),
        }
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::Local(error.to_string())
    }
}
