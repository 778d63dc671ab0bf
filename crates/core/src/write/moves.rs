//! Orders a folder's rename with the changes that it could meet: those at, below or above either of its names.
//!
//! Claims are granted in the order in which they were made, so neither side starves.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    Shared,
    Alone,
}

#[derive(Default)]
pub struct Moves {
    claims: Mutex<Claims>,
    has_ended: Notify,
}

/// By number, whether they have been granted or not. Each path ends in `/`, or is empty.
#[derive(Default)]
struct Claims {
    next: u64,
    shared: BTreeMap<u64, Vec<String>>,
    alone: BTreeMap<u64, Vec<String>>,
}

pub struct Claim<'a> {
    moves: &'a Moves,
    number: u64,
}

fn meet(own: &[String], other: &[String]) -> bool {
    own.iter().any(|own| other.iter().any(|other| own.starts_with(other) || other.starts_with(own)))
}

impl Moves {
    /// `keys` gives those of the files or folders, where an empty one is everything. It is asked again after a wait,
    /// since the rename that was waited for may have changed them.
    pub async fn claim(&self, manner: Manner, keys: impl Fn() -> Vec<String>) -> Claim<'_> {
        loop {
            let wanted = keys();
            let claim = self.wait_for(manner, &wanted).await;
            if keys() == wanted {
                return claim;
            }
        }
    }

    async fn wait_for(&self, manner: Manner, keys: &[String]) -> Claim<'_> {
        let path = |key: &String| if key.is_empty() { String::new() } else { format!("{key}/") };
        let paths: Vec<_> = keys.iter().map(path).collect();
        let claim = {
            let claims = &mut *self.claims.lock();
            claims.next += 1;
            let own = if manner == Manner::Alone { &mut claims.alone } else { &mut claims.shared };
            own.insert(claims.next, paths.clone());
            Claim { moves: self, number: claims.next }
        };
        loop {
            let has_ended = self.has_ended.notified();
            let is_held_up = {
                let claims = self.claims.lock();
                let meets = |others: &BTreeMap<u64, Vec<String>>| {
                    others.range(..claim.number).any(|(_, other)| meet(&paths, other))
                };
                meets(&claims.alone) || (manner == Manner::Alone && meets(&claims.shared))
            };
            if !is_held_up {
                return claim;
            }
            has_ended.await;
        }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let claims = &mut *self.moves.claims.lock();
        // Nobody waits unless there is a rename.
        if !claims.alone.is_empty() {
            self.moves.has_ended.notify_waiters();
        }
        claims.shared.remove(&self.number);
        claims.alone.remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_rename_holds_up_only_what_is_at_below_or_above_its_names() {
        let moves = Moves::default();
        let claim = |manner, key: &'static str| moves.claim(manner, move || vec![key.into()]).boxed();
        let change = claim(Manner::Shared, "a/b/x").now_or_never();
        let mut rename = claim(Manner::Alone, "a/b");
        assert!((&mut rename).now_or_never().is_none());
        let is_granted = |key| claim(Manner::Shared, key).now_or_never().is_some();
        assert_eq!(["a", "a/b", "a/b/y", "a/bc", "c"].map(is_granted), [false, false, false, true, true]);
        drop(change);
        assert!(rename.now_or_never().is_some() && is_granted("a/b"));
    }
}
