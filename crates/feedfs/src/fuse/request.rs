//! Runs one request of the kernel's.
//!
//! Most are answered from memory or the cache disk, on the thread that received them. One that has to wait moves to
//! the runtime, so waiting never ties up a thread.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use feedfs_core::{Error, Result};
use fuser::{Errno, Request};
use futures::FutureExt;
use tokio::runtime::Handle;

use super::processes::is_being_killed;

const KILL_CHECK: Duration = Duration::from_millis(300);

pub fn errno(error: &Error) -> Errno {
    match error {
        Error::NotFound => Errno::ENOENT,
        Error::NotFolder => Errno::ENOTDIR,
        Error::IsFolder => Errno::EISDIR,
        Error::Stale | Error::Store(feedfs_store::Error::Conflict) => Errno::ESTALE,
        Error::Exists => Errno::EEXIST,
        Error::NotEmpty => Errno::ENOTEMPTY,
        Error::NameTooLong => Errno::ENAMETOOLONG,
        Error::TooLarge => Errno::EFBIG,
        Error::Invalid => Errno::EINVAL,
        Error::LeavesMount => Errno::EPERM,
        Error::ReadOnly => Errno::EROFS,
        Error::NoRoom | Error::DiskFull => Errno::ENOSPC,
        Error::Store(feedfs_store::Error::Denied(_) | feedfs_store::Error::Archived) => Errno::EACCES,
        Error::Store(_) | Error::Abandoned | Error::Local(_) => Errno::EIO,
    }
}

/// `doing` is for the log, unless a failure is logged where it happens.
pub fn answer<T: Send + 'static>(
    runtime: &Handle,
    request: &Request,
    doing: Option<String>,
    work: impl Future<Output = Result<T>> + Send + 'static,
    reply: impl FnOnce(Result<T, Errno>) + Send + 'static,
) {
    let _entered = runtime.enter();
    let mut work = Box::pin(AssertUnwindSafe(work).catch_unwind().map(move |outcome| match outcome {
        Ok(outcome) => outcome.map_err(|error| {
            // An errno cannot say why the bucket refused.
            if let (Some(doing), Error::Store(_) | Error::Local(_)) = (doing, &error) {
                tracing::warn!("cannot {doing}: {error}");
            }
            errno(&error)
        }),
        Err(_panic) => Err(Errno::EIO),
    }));
    if let Some(outcome) = (&mut work).now_or_never() {
        return reply(outcome);
    }
    let caller = request.pid();
    runtime.spawn(async move {
        reply(tokio::select! {
            biased;
            outcome = work => outcome,
            () = killed(caller) => Err(Errno::EINTR),
        });
    });
}

/// The kernel's own interrupts are of no use here, because it sends them for harmless signals too, and programs do not
/// expect `open` to fail for those.
async fn killed(thread: u32) {
    loop {
        tokio::time::sleep(KILL_CHECK).await;
        if is_being_killed(thread) {
            return;
        }
    }
}
