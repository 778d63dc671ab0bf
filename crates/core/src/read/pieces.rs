//! Where each byte of one object is. Pieces never overlap, and a byte in no piece has yet to be asked for.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::memory::Loan;
use crate::Error;
use crate::cache::Extent;

#[derive(Clone)]
pub enum Place {
    /// A request is under way. If it fails for good, it leaves its error here.
    Coming(Arc<OnceLock<Error>>),
    Unchecked(Extent),
    Disk,
    /// The cache could not take it.
    Memory(Arc<Loan>),
}

#[derive(Default)]
pub struct Pieces(BTreeMap<u64, (u64, Place)>);

impl Pieces {
    pub fn at(&self, offset: u64) -> Option<(Range<u64>, &Place)> {
        let (start, (end, place)) = self.0.range(..=offset).next_back().filter(|(_, (end, _))| offset < *end)?;
        Some((*start..*end, place))
    }

    /// The first stretch of `range` that is in no piece.
    pub fn first_gap(&self, range: &Range<u64>) -> Option<Range<u64>> {
        let mut start = self.at(range.start).map_or(range.start, |(piece, _)| piece.end);
        for (next, (end, _)) in self.0.range(start..).take_while(|(next, _)| **next < range.end) {
            if *next > start {
                return Some(start..*next);
            }
            start = *end;
        }
        (start < range.end).then_some(start..range.end)
    }

    pub fn clear(&mut self, range: &Range<u64>) {
        for edge in [range.start, range.end] {
            if let Some((piece, place)) = self.at(edge).filter(|(piece, _)| piece.start < edge) {
                let place = place.clone();
                self.0.insert(piece.start, (edge, place.clone()));
                self.0.insert(edge, (piece.end, place));
            }
        }
        self.0.extract_if(range.clone(), |_, _| true).for_each(drop);
    }

    pub fn set(&mut self, mut range: Range<u64>, place: Place) {
        if matches!(place, Place::Disk) {
            if let Some((before, Place::Disk)) = range.start.checked_sub(1).and_then(|offset| self.at(offset)) {
                range.start = before.start;
            }
            if let Some((after, Place::Disk)) = self.at(range.end) {
                range.end = after.end;
            }
        }
        self.clear(&range);
        self.0.insert(range.start, (range.end, place));
    }

    pub fn is_all_on_disk(&self, size: u64) -> bool {
        matches!(self.at(0), Some((piece, Place::Disk)) if piece.end == size)
    }

    pub fn any(&self, test: impl Fn(&Place) -> bool) -> bool {
        self.0.values().any(|(_, place)| test(place))
    }
}
