//! What writing needs from the machine. It is passed in, so that a simulation can stand in for it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use futures::future::BoxFuture;

use crate::namespace::Ino;
use crate::policy::draft::{Closer, Holding, Question};

/// What is known about the programs that use the mount. Thread 0 is one that the kernel could not name.
pub trait Processes: Send + Sync {
    /// Who a thread is, and whether it is dying. This must not wait for anything: once its call is answered, a killed
    /// process is gone.
    fn inspect(&self, thread: u32) -> Closer;

    /// None if the daemon may not look.
    fn holding(&self, question: Question, file: Ino) -> BoxFuture<'static, Option<Holding>>;

    /// Whether the thread looks a name up in order to delete it.
    fn is_deleting(&self, thread: u32) -> bool;

    /// Whether it is known to do so in order to rename it.
    fn is_renaming(&self, thread: u32) -> bool;

    /// Whether it is known to do so in order to make that very name anew.
    fn is_making(&self, thread: u32, name: &str) -> BoxFuture<'static, bool>;

    /// Whether the thread is known to be closing a file with a call that reports no error of that, as shells do.
    fn drops_errors(&self, thread: u32) -> bool;
}

/// The disk that staged files and their notes are written to.
pub trait Disk: Send + Sync {
    fn write(&self, file: &File, bytes: &[u8], offset: u64) -> io::Result<()>;
}

pub struct LocalDisk;

impl Disk for LocalDisk {
    fn write(&self, file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
        file.write_all_at(bytes, offset)
    }
}

#[derive(Clone)]
pub struct Surroundings {
    pub processes: Arc<dyn Processes>,
    pub disk: Arc<dyn Disk>,
}
