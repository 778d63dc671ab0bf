//! The memory that downloads fill.
//!
//! Large buffers are used again, since fresh memory costs more than copying into it. They begin on a page, as direct I/O
//! needs, and go back to the system when they lie unused.

use std::sync::Arc;

use bytes::Bytes;
use memmap2::{MmapMut, MmapOptions};
use parking_lot::Mutex;

use crate::{KIB, MIB, SMALL_FILE};

/// What a reader of a large file waits for, and what one checksum covers.
pub const PIECE: u64 = MIB;

/// Buffers are a multiple of this long. The allocator serves those of less than two.
const GRAIN: usize = 256 * KIB as usize;
const SIZES: usize = SMALL_FILE as usize / GRAIN;

#[derive(Default)]
pub struct Buffers([Mutex<Pool>; SIZES]);

#[derive(Default)]
struct Pool {
    free: Vec<MmapMut>,
    /// The fewest that were free at any moment since the last trim.
    unneeded: usize,
}

pub struct Pooled {
    /// Taken only to be given back.
    pages: Option<MmapMut>,
    filled: usize,
    length: usize,
    home: Arc<Buffers>,
}

pub enum Buffer {
    Pooled(Pooled),
    Heap { bytes: Vec<u8>, length: usize },
}

impl Buffers {
    fn pool(&self, length: usize) -> &Mutex<Pool> {
        &self.0[(length - 1) / GRAIN]
    }

    pub fn take(self: &Arc<Self>, length: u64) -> Buffer {
        let length = length as usize;
        if (2 * GRAIN..=SIZES * GRAIN).contains(&length)
            && let Some(pages) = self.pages(length)
        {
            return Buffer::Pooled(Pooled { pages: Some(pages), filled: 0, length, home: self.clone() });
        }
        Buffer::Heap { bytes: Vec::with_capacity(length), length }
    }

    fn pages(&self, length: usize) -> Option<MmapMut> {
        let mut pool = self.pool(length).lock();
        let used = pool.free.pop();
        pool.unneeded = pool.unneeded.min(pool.free.len());
        drop(pool);
        used.or_else(|| MmapOptions::new().len(length.next_multiple_of(GRAIN)).populate().map_anon().ok())
    }

    /// Frees those that have not been needed since the last call.
    pub fn trim(&self) {
        for pool in &self.0 {
            let mut pool = pool.lock();
            let unneeded = pool.unneeded;
            let freed: Vec<_> = pool.free.drain(..unneeded).collect();
            pool.unneeded = pool.free.len();
            drop(pool);
            drop(freed);
        }
    }
}

impl Buffer {
    fn room(&self) -> usize {
        match self {
            Self::Pooled(pooled) => pooled.length - pooled.filled,
            Self::Heap { bytes, length } => length - bytes.len(),
        }
    }

    pub fn is_full(&self) -> bool {
        self.room() == 0
    }

    /// Moves bytes from `surplus` as far as they fit.
    pub fn top_up(&mut self, surplus: &mut Bytes) {
        let more = surplus.split_to(surplus.len().min(self.room()));
        match self {
            Self::Pooled(Pooled { pages, filled, .. }) => {
                pages.as_mut().expect("it is in use")[*filled..][..more.len()].copy_from_slice(&more);
                *filled += more.len();
            }
            Self::Heap { bytes, .. } => bytes.extend_from_slice(&more),
        }
        if surplus.is_empty() {
            // Letting go of the chunk lets the connection use its buffer again.
            *surplus = Bytes::new();
        }
    }

    pub fn freeze(self) -> Bytes {
        match self {
            Self::Pooled(pooled) => Bytes::from_owner(pooled),
            Self::Heap { bytes, .. } => bytes.into(),
        }
    }
}

impl AsRef<[u8]> for Pooled {
    fn as_ref(&self) -> &[u8] {
        &self.pages.as_ref().expect("it is in use")[..self.filled]
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        self.home.pool(self.length).lock().free.extend(self.pages.take());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_shows_only_its_own_bytes_and_goes_back_when_it_lies_unused() {
        let buffers = Arc::new(Buffers::default());
        for fill in [vec![1; PIECE as usize], vec![2; PIECE as usize - 10]] {
            let mut buffer = buffers.take(fill.len() as u64);
            buffer.top_up(&mut fill.clone().into());
            assert!(buffer.is_full() && buffer.freeze() == fill);
            buffers.trim();
            assert_eq!(buffers.pool(PIECE as usize).lock().free.len(), 1);
        }
        buffers.trim();
        assert!(buffers.pool(PIECE as usize).lock().free.is_empty());
    }
}
