//! Which closes publish a file.
//!
//! The kernel reports every close of every copy of a descriptor alike: the writer's own, a forked child's, the one in a
//! shell's `> f`, and those of a process that was killed halfway. Only the first kind says that the file is whole.

use std::collections::HashSet;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Closer {
    Killed,
    /// It has the file open through another descriptor.
    StillHolding,
    Finished,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Publish,
    Wait,
    /// The file is not whole, and the process that opened it should hear so.
    Refuse,
}

/// Processes are named by their ids.
#[derive(Default)]
pub struct Closing {
    openers: HashSet<u32>,
    /// Those that have written since the file was last published.
    writers: HashSet<u32>,
    broken_off: bool,
}

impl Closing {
    pub fn opened(&mut self, process: u32) {
        self.openers.insert(process);
    }

    pub fn wrote(&mut self, process: u32) {
        self.writers.insert(process);
    }

    pub fn has_written(&self, process: u32) -> bool {
        self.writers.contains(&process)
    }

    /// What was written so far is published, or has been given up.
    pub fn start_afresh(&mut self) {
        self.writers.clear();
        self.broken_off = false;
    }

    /// A writer was killed, and no other has vouched for the file since.
    pub fn is_broken_off(&self) -> bool {
        self.broken_off
    }

    /// For a file with unpublished changes. Any part of a log is worth having.
    pub fn closed(&mut self, process: u32, closer: Closer, is_log: bool) -> Verdict {
        let (opened, wrote) = (self.openers.contains(&process), self.has_written(process));
        match closer {
            Closer::Killed if is_log && wrote => Verdict::Publish,
            Closer::Killed => {
                // Before anyone has written, the killed process may be the command that a shell opened the file for.
                self.broken_off |= !is_log && (opened || wrote || self.writers.is_empty());
                Verdict::Wait
            }
            _ if wrote => Verdict::Publish,
            Closer::Finished if opened && self.broken_off => Verdict::Refuse,
            Closer::Finished if opened && self.writers.is_empty() => Verdict::Publish,
            _ => Verdict::Wait,
        }
    }
}
