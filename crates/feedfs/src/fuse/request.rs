//! Runs one request of the kernel's.
//!
//! Most are answered from memory or the cache disk, on the thread that received them. One that has to wait moves to
//! the runtime, so waiting never ties up a thread.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use feedfs_core::{Error, Result};
use fuser::{Errno, Request};
use futures::FutureExt;
use procfs::process::Process;
use tokio::runtime::Handle;

const KILL_CHECK: Duration = Duration::from_millis(300);

pub fn errno(error: &Error) -> Errno {
    match error {
        Error::NotFound => Errno::ENOENT,
        Error::NotFolder => Errno::ENOTDIR,
        Error::IsFolder => Errno::EISDIR,
        Error::Stale => Errno::ESTALE,
        Error::NoRoom => Errno::ENOSPC,
        Error::Store(feedfs_store::Error::Denied(_) | feedfs_store::Error::Archived) => Errno::EACCES,
        Error::Store(_) | Error::Abandoned | Error::Local(_) => Errno::EIO,
    }
}

pub fn answer<T: Send + 'static>(
    runtime: &Handle,
    request: &Request,
    work: impl Future<Output = Result<T>> + Send + 'static,
    reply: impl FnOnce(Result<T, Errno>) + Send + 'static,
) {
    let _entered = runtime.enter();
    let mut work = Box::pin(AssertUnwindSafe(work).catch_unwind().map(|outcome| match outcome {
        Ok(outcome) => outcome.map_err(|error| errno(&error)),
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

/// The kernel keeps even a killed process until its request is answered. Its own interrupts do not help, because it
/// sends them for harmless signals too, and programs do not expect `open` to fail for those.
async fn killed(thread: u32) {
    const SIGKILL: u64 = 1 << 8;
    loop {
        tokio::time::sleep(KILL_CHECK).await;
        let status = Process::new(thread as i32).and_then(|process| process.status());
        if status.is_ok_and(|status| (status.sigpnd | status.shdpnd) & SIGKILL != 0) {
            return;
        }
    }
}
