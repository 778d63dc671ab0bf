//! Which of a folder's tables will be read next. They are numbered in name order.

use std::collections::BTreeSet;
use std::ops::Range;

const MOST_AHEAD: usize = 16;
const REMEMBERED: usize = 64;

#[derive(Default)]
pub struct Succession {
    /// The last few of this pass. Readers of several at once begin them in any order.
    read: BTreeSet<usize>,
    /// Tables that were read beside another, since the last one that was not.
    neighbours: usize,
    fetched_until: usize,
}

impl Succession {
    /// Returns the tables to fetch now. One table says nothing, and nor does a rank's every eighth.
    pub fn read(&mut self, table: usize) -> Range<usize> {
        if self.read.first().is_some_and(|first| table + MOST_AHEAD < *first) || self.read.contains(&table) {
            *self = Self::default();
        }
        let has_neighbour = self.read.contains(&(table + 1)) || self.read.contains(&table.wrapping_sub(1));
        self.neighbours = if has_neighbour { self.neighbours + 1 } else { self.neighbours / 2 };
        self.read.insert(table);
        if self.read.len() > REMEMBERED {
            self.read.pop_first();
        }
        if !has_neighbour {
            return 0..0;
        }
        let start = self.fetched_until.max(table + 1);
        self.fetched_until = start.max(table + 1 + MOST_AHEAD.min(2 * self.neighbours));
        start..self.fetched_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fetched(reads: &[usize]) -> Vec<usize> {
        let mut succession = Succession::default();
        reads.iter().flat_map(|table| succession.read(*table)).collect()
    }

    #[test]
    fn only_tables_in_a_row_fetch_the_next_ones() {
        assert_eq!(fetched(&[5]), [0; 0]);
        assert_eq!(fetched(&[0, 8, 16, 24]), [0; 0]);
        assert_eq!(fetched(&[0, 1, 2]), [2, 3, 4, 5, 6]);
        assert_eq!(fetched(&[1, 0, 3, 2]), [1, 2, 3, 4]);
        assert_eq!(fetched(&[0, 1, 0, 1]), [2, 3, 2, 3], "a second pass may want other columns");
    }
}
