//! Bytes out. A file that is being written is a [`Draft`] on local disk, which is published as a whole new object.
//!
//! The decisions are in `policy::draft` and `policy::rename`. The files here feed those, and do what they say.

mod backlog;
mod catching_up;
mod chores;
mod content;
mod copying;
mod draft;
mod editing;
mod errands;
mod layout;
mod leases;
mod mapped;
mod moves;
mod notes;
mod parked;
mod parts;
mod publishing;
mod recovered;
mod recovery;
mod renaming;
mod surroundings;
mod unsent;
mod upload;
mod writer;

pub use draft::{Afterlife, Draft, Stat};
pub use editing::Change;
pub use errands::Errand;
pub use layout::{LARGEST_FILE, Layout};
pub use leases::{Attempt, Lease};
pub use moves::Manner;
pub use parts::{Owner, Parts, Source};
pub use recovered::{Kept, KeptState, Recovered, shown};
pub use recovery::Destination;
pub use renaming::Renaming;
pub use surroundings::{Disk, LocalDisk, Processes, Surroundings};
pub use writer::Writer;
