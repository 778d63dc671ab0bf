//! How much a daemon may hold and keep in flight. These are ceilings, and the link decides how much of each is used.

use std::sync::LazyLock;

use crate::{MIB, machine};

/// Less would slow a small machine's transfers, unless it is more than a quarter of its RAM.
const LEAST_TRANSFER_MEMORY: u64 = 256 * MIB;
/// Two small files and their windows.
const WORKABLE_TRANSFER_MEMORY: u64 = 32 * MIB;
/// The program, its threads and its tables, apart from the names.
const OTHER_MEMORY: u64 = 112 * MIB;
/// With 16 requests of 8 MiB for each Gbit/s, this many fill the fastest network cards.
const MOST_REQUESTS: u64 = 8192;
/// Counts of small things are cut down in proportion below this many open files.
const AMPLE_DESCRIPTORS: u64 = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The RAM that this process and its page cache may use.
    pub memory: u64,
    /// For bytes on their way to or from the bucket.
    pub transfer_memory: u64,
    pub descriptors: u64,
}

/// What the requests of one kind may take together.
#[derive(Clone, Copy, Debug)]
pub struct Width {
    pub requests: usize,
    pub memory: u64,
}

impl Default for Limits {
    fn default() -> Self {
        static OF_MACHINE: LazyLock<Limits> = LazyLock::new(|| Limits::new(machine::memory(), machine::descriptors()));
        *OF_MACHINE
    }
}

impl Limits {
    pub fn new(memory: u64, descriptors: u64) -> Self {
        let transfer_memory = (memory / 10).max(LEAST_TRANSFER_MEMORY.min(memory / 4));
        Self { memory, transfer_memory, descriptors }.with_transfer_memory(transfer_memory)
    }

    pub fn with_transfer_memory(self, bytes: u64) -> Self {
        Self { transfer_memory: bytes.max(WORKABLE_TRANSFER_MEMORY), ..self }
    }

    /// All that a daemon can take, apart from its names.
    pub fn daemon_memory(&self) -> u64 {
        self.transfer_memory.saturating_add(OTHER_MEMORY)
    }

    /// A request takes a socket, and a file or two on the local disk.
    fn width(&self, descriptors_each: u64, memory: u64) -> Width {
        let requests = (self.descriptors / descriptors_each).clamp(1, MOST_REQUESTS);
        Width { requests: requests as usize, memory }
    }

    /// For requests that a program waits for.
    pub fn demand(&self) -> Width {
        self.width(16, self.transfer_memory / 4)
    }

    /// Its memory is what it and the other requests may take together.
    pub fn ahead(&self) -> Width {
        self.width(8, self.transfer_memory / 4 * 3)
    }

    pub fn uploads(&self) -> Width {
        self.width(16, self.transfer_memory / 4)
    }

    /// The bytes that may wait for the cache disks.
    pub fn backlog(&self) -> u64 {
        self.transfer_memory / 4
    }

    /// The bytes that may wait for their readers, beside what the requests hold.
    pub fn arrived(&self, in_flight: u64) -> u64 {
        (self.transfer_memory - self.backlog()).saturating_sub(in_flight).max(self.transfer_memory / 4)
    }

    /// How far all readers together may be ahead in memory.
    pub fn windows(&self) -> u64 {
        self.transfer_memory / 2
    }

    /// Shrinks a count of things that each hold a descriptor, if those are scarce.
    pub fn within_descriptors(&self, wanted: usize) -> usize {
        let share = self.descriptors.min(AMPLE_DESCRIPTORS) as usize;
        (wanted * share / AMPLE_DESCRIPTORS as usize).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_container_keeps_half_of_its_memory_and_a_large_machine_fills_its_link() {
        let small = Limits::new(1024 * MIB, 1024);
        assert!(small.daemon_memory() + small.memory / 8 <= 512 * MIB);
        assert!(small.demand().requests + small.ahead().requests + small.uploads().requests <= 256);
        let large = Limits::new(1 << 40, 1 << 20);
        assert_eq!(large.transfer_memory, large.memory / 10);
        assert!(large.ahead().requests > 4000 && large.ahead().memory > 4000 * 4 * MIB);
    }
}
