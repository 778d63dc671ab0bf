//! The feedfs file system, without the kernel. Each module imports only from the rows below its own:
//!
//! ```text
//! fs                   file operations
//! prefetch · write     fetching across files · bytes out
//! read · namespace     bytes in · what exists
//! cache · transfer     bytes on local disk · one scheduler for all requests
//! policy               pure decisions: no I/O, time passed in
//! ```

pub mod cache;
mod clock;
mod error;
pub mod filter;
pub mod fs;
mod machine;
pub mod namespace;
pub mod policy;
pub mod prefetch;
mod private;
mod read;
mod settings;
pub mod transfer;
mod write;

pub use clock::{Time, Ttl};
pub use error::{Error, Result};
pub use machine::is_in_ram;
pub use settings::{CacheSize, Settings};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// Files up to this size are fetched, checked and cached whole.
pub const SMALL_FILE: u64 = 4 * MIB;
