//! How an object is cut into the parts of an upload.

use std::ops::Range;

use feedfs_store::{Capabilities, Feature};

pub const LARGEST_FILE: u64 = 5 << 40;
const MOST_PARTS: u64 = 10_000;
/// Growing parts double after each this many, so that they reach past the largest file.
const PARTS_PER_SIZE: u32 = 1000;
/// A file that outgrows its equal parts is sent again in larger ones, so the steps are few.
const STEP: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// From this size on. No part depends on how long the file turns out.
    Growing(u64),
    /// All but the last have this size, as R2 demands.
    /// https://developers.cloudflare.com/r2/objects/multipart-objects/
    Equal(u64),
}

impl Layout {
    /// For an object of this size in this store.
    pub fn suiting(store: &Capabilities, smallest_part: u64, size: u64) -> Self {
        if store.has(Feature::UnevenParts) { Self::Growing(smallest_part) } else { Self::equal(smallest_part, size) }
    }

    fn equal(smallest_part: u64, size: u64) -> Self {
        let mut part = smallest_part;
        while size.div_ceil(part) > MOST_PARTS {
            part *= STEP;
        }
        Self::Equal(part)
    }

    /// The number and the range of each part up to `end`.
    pub fn parts(self, end: u64) -> impl Iterator<Item = (u32, Range<u64>)> {
        (1..).scan(0, move |start: &mut u64, number: u32| {
            let length = match self {
                Self::Growing(first) => first << ((number - 1) / PARTS_PER_SIZE),
                Self::Equal(length) => length,
            };
            let range = *start..end.min(*start + length);
            *start = range.end;
            (!range.is_empty()).then_some((number, range))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_fits_the_limits_on_parts() {
        let smallest = crate::Settings::default().part_size;
        for size in [8200 << 20, MOST_PARTS * smallest, MOST_PARTS * smallest + 1, LARGEST_FILE] {
            for layout in [Layout::Growing(smallest), Layout::equal(smallest, size)] {
                let parts: Vec<_> = layout.parts(size).map(|(_, range)| range).collect();
                assert!(parts.len() <= 10_000 && parts.iter().all(|part| part.end - part.start <= 5 << 30));
                assert!(parts.windows(2).all(|pair| pair[0].end == pair[1].start && pair[0].end % smallest == 0));
                assert_eq!(parts.last().unwrap().end, size);
            }
        }
        assert_eq!(Layout::equal(smallest, MOST_PARTS * smallest), Layout::Equal(smallest));
    }
}
