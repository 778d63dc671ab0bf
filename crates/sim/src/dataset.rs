//! Generated datasets. Keys, sizes and bytes are functions of an index, so ten million files cost nothing to hold.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::{Range, RangeInclusive};
use std::str::FromStr;
use std::sync::LazyLock;

use anyhow::{Context, ensure};
use bytes::Bytes;
use bytesize::ByteSize;

/// A prime, so that reading a block from the wrong offset does not give the right bytes.
const NOISE_LENGTH: u64 = 16_777_259;

static NOISE: LazyLock<Bytes> = LazyLock::new(|| {
    let mut noise = vec![0; NOISE_LENGTH as usize];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise.into()
});

/// The start of `range` in the generated object `seed`, as far as it goes without copying.
pub fn noise(seed: u64, range: &Range<u64>) -> Bytes {
    let start = (seed % NOISE_LENGTH + range.start) % NOISE_LENGTH;
    NOISE.slice(start as usize..NOISE_LENGTH.min(start + range.end - range.start) as usize)
}

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Written as `PATTERN=SIZE` or `PATTERN=MIN..MAX`. In the pattern, `{100}` counts from `00` to `99` and `{#100}` gives
/// 100 names that look like hashes. `train/class{10}/{2000}.jpg=110KB` is 20,000 files in ten folders.
#[derive(Clone, Debug)]
pub struct Dataset {
    counters: Vec<Counter>,
    suffix: String,
    sizes: RangeInclusive<u64>,
    count: u64,
}

#[derive(Clone, Debug)]
struct Counter {
    before: String,
    count: u64,
    hashed: bool,
}

impl Dataset {
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Keys rise with the index, because every counter has a fixed width.
    pub fn key(&self, index: u64) -> String {
        let (mut key, mut span) = (String::new(), self.count);
        for Counter { before, count, hashed } in &self.counters {
            span /= count;
            let value = index / span % count;
            key += before;
            key += &if *hashed {
                let step = u64::MAX / count;
                format!("{:016x}", value * step + hash(index / span) % step)
            } else {
                format!("{value:0width$}", width = (count - 1).max(1).ilog10() as usize + 1)
            };
        }
        key + &self.suffix
    }

    pub(crate) fn size(&self, seed: u64) -> u64 {
        self.sizes.start() + hash(seed) % (self.sizes.end() - self.sizes.start() + 1)
    }

    /// The index of the first key that is not below `key`.
    pub(crate) fn seek(&self, key: &str) -> u64 {
        let (mut low, mut high) = (0, self.count);
        while low < high {
            let middle = low.midpoint(high);
            if self.key(middle).as_str() < key { low = middle + 1 } else { high = middle }
        }
        low
    }

    pub(crate) fn contains(&self, key: &str) -> bool {
        let plausible = key.ends_with(&self.suffix) && self.counters.first().is_none_or(|c| key.starts_with(&c.before));
        plausible && Some(self.seek(key)).is_some_and(|index| index < self.count && self.key(index) == key)
    }
}

impl FromStr for Dataset {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (mut pattern, sizes) = text.rsplit_once('=').context("write PATTERN=SIZE, as in train/{1000}.jpg=110KB")?;
        let (min, max) = sizes.split_once("..").unwrap_or((sizes, sizes));
        let size = |text: &str| text.parse::<ByteSize>().map(|size| size.0).map_err(anyhow::Error::msg);
        let sizes = size(min)?..=size(max)?;
        ensure!(!sizes.is_empty(), "the smallest size is above the largest");
        let (mut counters, mut total) = (Vec::new(), 1u64);
        while let Some((before, rest)) = pattern.split_once('{') {
            let (inside, after) = rest.split_once('}').context("a { has no }")?;
            let count: u64 = inside.trim_start_matches('#').parse().context("a counter needs a number")?;
            total = total.checked_mul(count).filter(|total| *total > 0).context("no files, or too many")?;
            counters.push(Counter { before: before.into(), count, hashed: inside.starts_with('#') });
            pattern = after;
        }
        Ok(Self { counters, suffix: pattern.into(), sizes, count: total })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_rise_and_are_found_again() {
        let dataset: Dataset = "t/{#7}/x{11}.jpg=1..9".parse().unwrap();
        let keys: Vec<_> = (0..dataset.count()).map(|index| dataset.key(index)).collect();
        assert_eq!(keys.len(), 77);
        assert!(keys.is_sorted_by(|a, b| a < b));
        assert!(keys.iter().all(|key| dataset.contains(key)));
        assert!(!dataset.contains("t/0/x00.jpg"));
    }
}
