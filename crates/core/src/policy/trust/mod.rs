//! When a call may rest on what the bucket said earlier, on a mount that was given no TTL.
//!
//! As a rule it may not: an open, or a check for a name, sees what any machine has closed. The exceptions are where
//! that would cost a round trip for each of thousands of calls. [`Reading`] has the one for a dataset, and [`Askers`]
//! those for loops, scans and walks. [`Makers`] has the one for many new names.

mod askers;
mod makers;
mod names;
mod reading;

pub use askers::{Answered, Askers, Listed, NameId, Rest};
pub use makers::{Makers, OLDEST_LISTING};
pub use names::{is_checkpoint_folder, is_ranks_shard, looks_like_checkpoint};
pub use reading::{Reading, Sort};
