//! Large files that are read through the page cache, as by a mapping.
//!
//! A fault asks for 128 KiB at a time. So when all of a file is about to be read, the kernel is made to ask for it ahead
//! of the faults. The pages still come by ordinary reads, so this cannot change what a program sees.

use std::sync::{Arc, OnceLock};

use tokio::sync::oneshot;

use super::{Fs, Notice};
use crate::MIB;
use crate::namespace::{File, Ino};
use crate::read::{Object, Signs};

/// Less is read before a helper has started.
const LEAST_SIZE: u64 = 32 * MIB;

/// How a read has come to the daemon.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    /// As the program made it.
    Direct,
    PageCache,
}

/// Asks for a file to be opened through the mount, and read into the page cache.
pub struct PageIn {
    /// Below the mount's root.
    pub path: String,
    pub ino: Ino,
    /// Where to begin. What comes before it is read last.
    pub from: u64,
    /// To be set to the id of the process that does this.
    pub process: Arc<OnceLock<u32>>,
    /// It ends once nobody else has the file open.
    pub is_wanted: oneshot::Receiver<()>,
}

#[derive(Default)]
pub enum Paging {
    #[default]
    NotBegun,
    Running {
        _wanted: oneshot::Sender<()>,
        process: Arc<OnceLock<u32>>,
        has_opened: bool,
    },
    /// It is never repeated while the file stays open, since pages that have gone again did not fit.
    Over,
}

impl Paging {
    pub fn opened_by(&mut self, thread: u32) {
        if let Self::Running { process, has_opened, .. } = self {
            *has_opened |= process.get() == Some(&thread);
        }
    }

    /// So many opens for reading are left.
    pub fn released(&mut self, readers: usize) {
        if matches!(self, Self::Running { has_opened, .. } if readers <= usize::from(*has_opened)) {
            *self = Self::Over;
        }
    }
}

impl Fs {
    /// After the last close of a file that was paged in. Its next open will pass through and drop these pages anyway,
    /// and until then they only take the RAM that the next shard needs.
    pub(super) fn drop_paged_in(&self, file: &File) {
        if self.paths.may_pass_through() && self.reader.cache.can_hold(self.reader.id(file), file.size()) {
            self.notify(Notice::Contents(file.ino(), oneshot::channel().0));
        }
    }

    pub(super) fn consider_paging_in(&self, file: &File, object: &Object, signs: &Signs, from: u64) {
        let is_called_for = signs.is_read_in_bulk && (signs.is_loading_model || file.is_paged());
        let fits = (LEAST_SIZE..self.settings.limits.memory / 2).contains(&file.size());
        if !is_called_for || !fits || self.settings.prefetch_limit < file.size() {
            return;
        }
        let process = Arc::new(OnceLock::new());
        let is_wanted = self.inodes.with_open(file.ino(), |open| {
            if !matches!(open.paging, Paging::NotBegun) || open.draft.is_some() {
                return None;
            }
            let (wanted, is_wanted) = oneshot::channel();
            open.paging = Paging::Running { _wanted: wanted, process: process.clone(), has_opened: false };
            Some(is_wanted)
        });
        if let Some(is_wanted) = is_wanted.flatten() {
            object.expect_pager();
            let path = file.key()[self.namespace.root.prefix.len()..].into();
            self.notify(Notice::PageIn(PageIn { path, ino: file.ino(), from, process, is_wanted }));
        }
    }
}
