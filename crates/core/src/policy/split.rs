//! Guesses keys at which to start more listings, from the pages seen so far. A bad guess costs one request.
//!
//! Keys are read as numbers whose digits are the characters that have been seen to vary. Between two keys there are
//! a few round numbers at each digit position, and guesses are spread evenly over those. So an unknown range is probed
//! at every order of magnitude, and a known one at even steps.

pub struct Alphabet([bool; 128]);

impl Default for Alphabet {
    fn default() -> Self {
        Self([false; 128])
    }
}

fn shared(a: &str, b: &str) -> usize {
    a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count()
}

impl Alphabet {
    pub fn learn(&mut self, keys: &[&str]) {
        for pair in keys.windows(2) {
            let at = shared(pair[0], pair[1]);
            for byte in pair.iter().filter_map(|key| key.as_bytes().get(at)).filter(|byte| byte.is_ascii_alphanumeric())
            {
                self.0[*byte as usize] = true;
            }
        }
    }

    /// Up to `count` rising keys between the end of `page` and `bound`. They all share the first `fixed` bytes.
    pub fn guesses(&self, page: &[&str], bound: Option<&str>, fixed: usize, count: usize) -> Vec<String> {
        let (Some(first), Some(last)) = (page.first(), page.last()) else { return Vec::new() };
        // From this position on, neighbouring round numbers are less than a page apart.
        let middle = page[page.len() / 2];
        let fine = shared(first, middle).max(shared(middle, last));
        let coarse = bound.map_or(fixed, |bound| shared(last, bound));
        let mut round = Vec::new();
        for (key, positions) in [(*last, coarse..fine), (bound.unwrap_or(""), coarse + 1..fine)] {
            for (at, own) in key.char_indices().filter(|(at, _)| positions.contains(at)) {
                // A character that never varies is spelling, as in "img_". A folder's name may still end anywhere.
                if self.0.get(own as usize) == Some(&true) || at == coarse || key[..at].ends_with('/') {
                    let digits = (0..128u8).filter(|digit| self.0[*digit as usize]);
                    round.extend(digits.map(|digit| format!("{}{}", &key[..at], digit as char)));
                }
            }
        }
        round.retain(|key| {
            key.as_str() > *last && bound.is_none_or(|bound| key.as_str() < bound && !bound.starts_with(key))
        });
        round.sort_unstable();
        round.dedup();
        let count = count.min(round.len());
        (0..count).map(|step| round[(2 * step + 1) * round.len() / (2 * count)].clone()).collect()
    }
}
