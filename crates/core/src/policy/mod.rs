//! What to fetch, evict, publish and delete, and how fast. These are state machines with no I/O and no clock of their own.

pub mod concurrency;
pub mod detect;
pub mod draft;
pub mod epoch;
pub mod follow;
pub mod guide;
pub mod kernel_path;
pub mod layout;
pub mod lease;
pub mod links;
pub mod locks;
pub mod order;
pub mod plan;
pub mod readahead;
pub mod rename;
pub mod segments;
pub mod shuffle;
pub mod spare;
mod split;
pub mod succession;
pub mod survey;
pub mod text;
pub mod throughput;
pub mod trust;
pub mod write_id;
pub mod writing_way;

/// Bytes that may be fetched and unread, for each byte read. It leaves room under the promised 20 for reads in flight.
const BUDGET: u64 = 19;

/// Which files to fetch before they are read, and which to give up for them. Files are named by their index.
pub trait Schedule {
    /// The file to consider now. It stays the same until `settle`.
    fn candidate(&mut self) -> Option<usize>;

    /// The candidate is being fetched, or needs no fetching.
    fn settle(&mut self, fetched: bool);

    /// Whether the evidence so far pays for fetching this many more bytes.
    fn affords(&self, bytes: u64) -> bool;

    /// A file that is needed later than the candidate. It may or may not be cached.
    fn victim(&mut self) -> Option<usize>;

    /// Takes back a victim that could not be evicted yet.
    fn spare(&mut self, file: usize);

    /// Bytes fetched and not yet read.
    fn unread_bytes(&self) -> u64;
}

/// Which files were fetched ahead and have not been read since.
struct Ledger {
    sizes: Vec<u64>,
    unread: Vec<bool>,
    unread_bytes: u64,
}

impl Ledger {
    fn new(sizes: Vec<u64>) -> Self {
        Self { unread: vec![false; sizes.len()], sizes, unread_bytes: 0 }
    }

    fn set_unread(&mut self, file: usize, unread: bool) {
        match (std::mem::replace(&mut self.unread[file], unread), unread) {
            (false, true) => self.unread_bytes += self.sizes[file],
            (true, false) => self.unread_bytes -= self.sizes[file],
            _ => {}
        }
    }
}
