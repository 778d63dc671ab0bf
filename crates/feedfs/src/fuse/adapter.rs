//! Runs the kernel's requests.
//!
//! Most are answered from memory or the cache disk, on the thread that received them. One that has to wait moves to
//! the runtime, so waiting never ties up a thread.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use feedfs_core::fs::Fs;
use feedfs_core::meters::{Demand, Waits};
use feedfs_core::namespace::Entry;
use feedfs_core::{Error, Result};
use fuser::{Errno, FileAttr, FileType, Generation, INodeNo, Notifier, ReplyEmpty, ReplyEntry, Request};
use futures::FutureExt;
use tokio::runtime::Handle;

use super::attributes::{ATTRIBUTES_TTL, Access, Template};
use super::request::{errno, killed};

/// An unlisted link in the mount's root that names the control socket. No key can have this name, as it is not UTF-8.
pub const CONTROL_LINK: &[u8] = b"\xfffeedfs";
pub const CONTROL_INO: INodeNo = INodeNo(2);

pub struct Adapter {
    pub fs: Arc<Fs>,
    pub runtime: Handle,
    pub notifier: Arc<OnceLock<Notifier>>,
    pub control: String,
    pub template: Template,
}

/// What a request is for. The words are for the log, unless a failure is logged where it happens.
pub enum Doing {
    Reading,
    Naming(String),
    Changing(Option<String>),
}

impl Adapter {
    pub fn new(fs: Arc<Fs>, control: &str, access: &Access, notifier: Arc<OnceLock<Notifier>>) -> Self {
        Self { fs, runtime: Handle::current(), notifier, control: control.into(), template: Template::new(access) }
    }

    pub fn control_attributes(&self) -> FileAttr {
        FileAttr { ino: CONTROL_INO, kind: FileType::Symlink, size: self.control.len() as u64, ..self.template.root }
    }

    pub fn answer<T: Send + 'static>(
        &self,
        request: &Request,
        doing: Doing,
        work: impl Future<Output = Result<T>> + Send + 'static,
        reply: impl FnOnce(Result<T, Errno>) + Send + 'static,
    ) {
        let (waits, doing): (fn(&Demand) -> &Waits, _) = match doing {
            Doing::Reading => (|demand| &demand.for_bytes, None),
            Doing::Naming(words) => (|demand| &demand.for_names, Some(words)),
            Doing::Changing(words) => (|demand| &demand.for_writes, words),
        };
        let _entered = self.runtime.enter();
        let mut work = Box::pin(work.map(move |outcome| {
            outcome.map_err(|error| {
                // An errno cannot say why the bucket refused.
                if let (Some(doing), Error::Store(_) | Error::Local(_)) = (doing, &error) {
                    tracing::warn!("cannot {doing}: {error}");
                }
                errno(&error)
            })
        }));
        if let Some(outcome) = (&mut work).now_or_never() {
            return reply(outcome);
        }
        let (fs, caller) = (self.fs.clone(), request.pid());
        self.runtime.spawn(async move {
            let _waiting = waits(&fs.demand).begin();
            reply(tokio::select! {
                biased;
                outcome = work => outcome,
                () = killed(caller) => Err(Errno::EINTR),
            });
        });
    }

    pub fn answer_empty(
        &self,
        request: &Request,
        doing: Doing,
        reply: ReplyEmpty,
        work: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        self.answer(request, doing, work, |outcome| match outcome {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        });
    }

    /// `work` gives the entry, or how long to remember that there is none.
    pub fn answer_entry(
        &self,
        request: &Request,
        doing: Doing,
        reply: ReplyEntry,
        work: impl Future<Output = Result<Result<Entry, Duration>>> + Send + 'static,
    ) {
        let (fs, template) = (self.fs.clone(), self.template);
        self.answer(request, doing, work, move |outcome| {
            let (attributes, ttl) = match outcome {
                Ok(Ok(entry)) => (template.of(&fs, &entry), fs.namespace.valid_for(&entry)),
                Ok(Err(absent_for)) => (FileAttr { ino: INodeNo(0), ..template.root }, absent_for),
                Err(errno) => return reply.error(errno),
            };
            reply.entry_with_ttls(&ATTRIBUTES_TTL, &ttl, &attributes, Generation(0));
        });
    }
}
