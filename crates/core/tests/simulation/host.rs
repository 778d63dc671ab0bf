//! What a daemon sees of its machine: `/proc`, and a disk that can be full.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use feedfs_core::fs::{Closer, Disk, Fate, Holding, Ino, Processes, Question};
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;

pub struct Process {
    pub parent: u32,
    pub fate: Fate,
    /// Those for writing.
    pub descriptors: Vec<Ino>,
    pub mapped: Option<Ino>,
    pub is_deleting: bool,
    pub is_renaming: bool,
    /// The name that its open makes anew.
    pub making: Option<String>,
}

#[derive(Default)]
pub struct State {
    pub processes: BTreeMap<u32, Process>,
    pub may_trace: bool,
    /// The share of looks at `/proc` that fail.
    pub blindness: f64,
    pub is_full: bool,
    pub was_ever_full: bool,
}

#[derive(Default)]
pub struct Host(pub Mutex<State>);

impl Processes for Host {
    fn inspect(&self, thread: u32) -> Closer {
        let state = self.0.lock();
        match state.processes.get(&thread) {
            None => Closer::Unseen,
            Some(_) if fastrand::f64() < state.blindness => Closer::Unknown,
            Some(process) => Closer::Seen { process: thread, parent: process.parent, fate: process.fate },
        }
    }

    fn holding(&self, question: Question, file: Ino) -> BoxFuture<'static, Option<Holding>> {
        let state = self.0.lock();
        let count = |process: &Process| process.descriptors.iter().filter(|own| **own == file).count();
        let mut children = state.processes.iter().filter(|(_, child)| child.parent == question.process);
        let heir =
            children.find(|(_, child)| question.wants_heir && state.may_trace && count(child) > 0).map(|(id, _)| *id);
        let holding = match state.processes.get(&question.process) {
            Some(process) if process.fate == Fate::Running => state.may_trace.then(|| Holding {
                descriptors: count(process),
                is_mapped: question.is_thorough && process.mapped == Some(file),
                heir,
            }),
            _ => Some(Holding { heir, ..Holding::default() }),
        };
        tokio::time::sleep(Duration::from_millis(fastrand::u64(..5))).map(move |()| holding).boxed()
    }

    fn drops_errors(&self, thread: u32) -> bool {
        thread.is_multiple_of(4)
    }

    fn is_renaming(&self, thread: u32) -> bool {
        self.0.lock().processes.get(&thread).is_some_and(|process| process.is_renaming)
    }

    fn is_making(&self, thread: u32, name: &str) -> BoxFuture<'static, bool> {
        let state = self.0.lock();
        let is_making = state.processes.get(&thread).is_some_and(|process| process.making.as_deref() == Some(name));
        Box::pin(std::future::ready(is_making && state.may_trace))
    }

    fn is_deleting(&self, thread: u32) -> bool {
        self.0.lock().processes.get(&thread).is_some_and(|process| process.is_deleting)
    }
}

impl Disk for Host {
    fn write(&self, file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut state = self.0.lock();
        let is_in_place = offset == 0 && bytes.len() as u64 == file.metadata()?.len();
        if !state.is_full || is_in_place {
            return file.write_all_at(bytes, offset);
        }
        state.was_ever_full = true;
        file.write_all_at(&bytes[..bytes.len() / 2], offset)?;
        Err(io::ErrorKind::StorageFull.into())
    }
}
