//! `flock`, whose wait has no end, and so is the one call that any signal interrupts.

use std::collections::HashMap;

use feedfs_core::Error;
use feedfs_core::fs::{Ino, LockMode};
use fuser::{Errno, FileHandle, LockType, ReplyEmpty, Request, RequestId};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::adapter::Adapter;
use super::request::errno;

/// Dropping a sender interrupts its request.
#[derive(Default)]
pub struct Waiters(Mutex<HashMap<RequestId, oneshot::Sender<()>>>);

impl Waiters {
    pub fn interrupt(&self, request: RequestId) {
        self.0.lock().remove(&request);
    }
}

impl Adapter {
    /// The owner is the open's handle. The kernel's own id for it is made from an address, which the next open may have
    /// before this one's lock has been released.
    pub(super) fn answer_flock(
        &self,
        request: &Request,
        ino: Ino,
        owner: FileHandle,
        kind: LockType,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        let (fs, waiters, id) = (self.fs.clone(), self.waiters.clone(), request.request_id());
        let (interrupter, interrupted) = oneshot::channel();
        waiters.0.lock().insert(id, interrupter);
        self.runtime.spawn(async move {
            let outcome = match kind {
                LockType::Read | LockType::Write => {
                    let mode = if kind == LockType::Read { LockMode::Shared } else { LockMode::Exclusive };
                    tokio::select! {
                        biased;
                        outcome = fs.lock(ino, owner.0, mode, waits) => Some(outcome),
                        // Nobody expects a call that does not wait to be interrupted.
                        _ = interrupted, if waits => None,
                    }
                }
                LockType::Unlock => Some(fs.unlock(owner.0).await),
            };
            waiters.interrupt(id);
            match outcome {
                Some(Ok(())) => reply.ok(),
                Some(Err(error)) => {
                    fs.note_error(&error);
                    if !matches!(error, Error::Locked) {
                        tracing::warn!("cannot lock or unlock a file: {error}");
                    }
                    reply.error(errno(&error));
                }
                None => reply.error(Errno::EINTR),
            }
        });
    }
}
