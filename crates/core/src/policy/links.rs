//! Which symlinks are safe to show. Anyone who can write to the bucket can plant one.

use std::path::{Component, Path};

/// Whether a link that lies `depth` folders below the root leads to a place below that root. After a name, ".." is
/// refused, because that name may itself be a link to a folder higher up.
pub fn stays_inside(depth: usize, target: &Path) -> bool {
    let mut steps = target.components().filter(|step| *step != Component::CurDir).peekable();
    let ups = std::iter::from_fn(|| steps.next_if_eq(&Component::ParentDir)).count();
    ups <= depth && steps.all(|step| matches!(step, Component::Normal(_)))
}
