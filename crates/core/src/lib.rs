//! The feedfs file system, without the kernel. Each module imports only from the rows below its own:
//!
//! ```text
//! fs · stage · check   file operations · copying to plain files · trying a bucket
//! prefetch · write     fetching across files · bytes out
//! read · namespace     bytes in · what exists
//! cache · transfer     bytes on local disk · one scheduler for all requests
//! policy               pure decisions: no I/O, time passed in
//! ```

pub mod cache;
pub mod check;
mod clock;
mod error;
pub mod filter;
pub mod fs;
mod limits;
mod machine;
mod meters;
mod namespace;
pub mod policy;
pub mod prefetch;
pub mod prices;
mod private;
mod read;
mod settings;
pub mod stage;
pub mod status;
mod threads;
pub mod transfer;
mod write;

pub use clock::{Time, Ttl};
pub use error::{Error, Result};
pub use limits::Limits;
pub use machine::{is_in_ram, memory};
pub use private::{private_file, private_folder};
pub use settings::{CacheFilter, CacheSize, Ownership, Settings};
pub use write::{Kept, KeptState, Recovered, shown};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// Files up to this size are fetched, checked and cached whole.
pub const SMALL_FILE: u64 = 4 * MIB;
