//! Where each byte of one object is. It can be in memory and on disk at once. One that is nowhere has yet to be asked for.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rangemap::{RangeMap, RangeSet};

use super::memory::Loan;
use crate::Error;
use crate::cache::Extent;

#[derive(Clone)]
pub enum Place {
    /// A request is under way. If it fails for good, it leaves its error here.
    Coming(Arc<OnceLock<Error>>),
    Memory(Arc<Loan>),
    Unchecked(Extent),
    Disk,
}

impl PartialEq for Place {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Coming(own), Self::Coming(other)) => Arc::ptr_eq(own, other),
            (Self::Memory(own), Self::Memory(other)) => Arc::ptr_eq(own, other),
            (Self::Unchecked(own), Self::Unchecked(other)) => own == other,
            (Self::Disk, Self::Disk) => true,
            _ => false,
        }
    }
}

impl Eq for Place {}

#[derive(Default)]
pub struct Pieces {
    /// Coming, or in memory.
    passing: RangeMap<u64, Place>,
    stored: RangeMap<u64, Place>,
    /// Both together, so that a gap is found without walking through a long window.
    known: RangeSet<u64>,
}

impl Pieces {
    fn layer(&mut self, place: &Place) -> &mut RangeMap<u64, Place> {
        match place {
            Place::Coming(_) | Place::Memory(_) => &mut self.passing,
            Place::Unchecked(_) | Place::Disk => &mut self.stored,
        }
    }

    /// The best place to read from, and how far that holds.
    pub fn at(&self, offset: u64) -> Option<(Range<u64>, Place)> {
        let (piece, place) = self.passing.get_key_value(&offset).or_else(|| self.stored.get_key_value(&offset))?;
        Some((piece.clone(), place.clone()))
    }

    /// The first stretch of `range` that is nowhere.
    pub fn first_gap(&self, range: &Range<u64>) -> Option<Range<u64>> {
        if range.is_empty() { None } else { self.known.gaps(range).next() }
    }

    pub fn set(&mut self, range: Range<u64>, place: Place) {
        if !range.is_empty() {
            self.known.insert(range.clone());
            self.layer(&place).insert(range, place);
        }
    }

    /// Whatever of the range is still in that place is there no longer.
    pub fn clear(&mut self, range: &Range<u64>, place: &Place) {
        let layer = self.layer(place);
        let there = layer.overlapping(range).filter(|(_, found)| *found == place);
        let cleared: Vec<_> = there.map(|(piece, _)| piece.start.max(range.start)..piece.end.min(range.end)).collect();
        for piece in cleared {
            self.layer(place).remove(piece.clone());
            self.known.remove(piece.clone());
            for (other, _) in self.passing.overlapping(&piece).chain(self.stored.overlapping(&piece)) {
                self.known.insert(other.clone());
            }
        }
    }

    pub fn clear_all(&mut self, test: impl Fn(&Place) -> bool) {
        self.clear_within(&(0..u64::MAX), test);
    }

    pub fn clear_within(&mut self, range: &Range<u64>, test: impl Fn(&Place) -> bool) {
        let there = self.passing.overlapping(range).chain(self.stored.overlapping(range));
        let chosen = there.filter(|(_, place)| test(place));
        for (piece, place) in chosen.map(|(piece, place)| (piece.clone(), place.clone())).collect::<Vec<_>>() {
            self.clear(&(piece.start.max(range.start)..piece.end.min(range.end)), &place);
        }
    }

    /// Checked or not.
    pub fn is_stored(&self, range: &Range<u64>) -> bool {
        range.is_empty() || self.stored.gaps(range).next().is_none()
    }

    pub fn is_any_stored(&self, range: &Range<u64>) -> bool {
        self.stored.overlaps(range)
    }

    pub fn is_all_on_disk(&self, size: u64) -> bool {
        matches!(self.stored.get_key_value(&0), Some((piece, Place::Disk)) if piece.end == size)
    }

    pub fn is_any_coming(&self) -> bool {
        self.passing.iter().any(|(_, place)| matches!(place, Place::Coming(_)))
    }

    pub fn is_any_unread_in_memory(&self) -> bool {
        self.passing.iter().any(|(_, place)| matches!(place, Place::Memory(loan) if !loan.is_spent()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_is_where_no_layer_has_a_byte() {
        let mut random = fastrand::Rng::with_seed(1);
        let places = [Place::Coming(Arc::default()), Place::Coming(Arc::default()), Place::Disk];
        let mut pieces = Pieces::default();
        let mut model = [[None; 32]; 2];
        for _ in 0..5000 {
            let start = random.usize(..32);
            let range = start..random.usize(start + 1..=32);
            let bytes = range.start as u64..range.end as u64;
            let place = random.usize(..3);
            let layer = &mut model[place / 2][range.clone()];
            if random.u8(..4) == 0 {
                pieces.set(bytes.clone(), places[place].clone());
                layer.fill(Some(place));
            } else {
                pieces.clear(&bytes, &places[place]);
                layer.iter_mut().filter(|byte| **byte == Some(place)).for_each(|byte| *byte = None);
            }
            for (at, (passing, stored)) in model[0].iter().zip(model[1]).enumerate() {
                let expected = passing.or(stored).map(|place| places[place].clone());
                assert_eq!(pieces.first_gap(&(at as u64..at as u64 + 1)).is_some(), expected.is_none());
                assert!(pieces.at(at as u64).map(|(_, place)| place) == expected);
            }
        }
    }
}
