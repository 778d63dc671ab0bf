//! Guesses keys at which to start more listings, from the pages seen so far. A bad guess costs one request.
//!
//! Keys are read as numbers whose digits are the characters that have been seen to vary. Between two keys there are
//! a few round numbers at each digit position. A range with no known end is probed at every position, which is to say
//! at every order of magnitude. One with an end is cut at even steps, by its roundest numbers.

/// How many of the roundest numbers a range with an end is cut by.
const COARSEST: usize = 4;

pub struct Guesser {
    digits: [bool; 128],
    /// How much the keys of the page before had in common.
    last_shared: usize,
}

impl Default for Guesser {
    fn default() -> Self {
        Self { digits: [false; 128], last_shared: usize::MAX }
    }
}

fn shared(a: &str, b: &str) -> usize {
    a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count()
}

impl Guesser {
    pub fn learn(&mut self, keys: &[&str]) {
        for pair in keys.windows(2) {
            let at = shared(pair[0], pair[1]);
            for byte in pair.iter().filter_map(|key| key.as_bytes().get(at)).filter(|byte| byte.is_ascii_alphanumeric())
            {
                self.digits[*byte as usize] = true;
            }
        }
    }

    /// Up to `count` rising keys between the end of `page` and `bound`. They all share the first `fixed` bytes.
    pub fn guesses(&mut self, page: &[&str], bound: Option<&str>, fixed: usize, count: usize) -> Vec<String> {
        let (Some(first), Some(last)) = (page.first(), page.last()) else { return Vec::new() };
        // From this position on, neighbouring round numbers are less than a page apart.
        let fine = shared(first, last).min(std::mem::replace(&mut self.last_shared, shared(first, last))) + 1;
        let coarse = bound.map_or(fixed, |bound| shared(last, bound));
        let mut round = Vec::new();
        for (key, positions) in [(*last, coarse..fine), (bound.unwrap_or(""), coarse + 1..fine)] {
            for (at, own) in key.char_indices().filter(|(at, _)| positions.contains(at)) {
                // A character that never varies is spelling, as in "img_". A folder's name may still end anywhere.
                if self.digits.get(own as usize) == Some(&true) || at == coarse || key[..at].ends_with('/') {
                    let digits = (0..128u8).filter(|digit| self.digits[*digit as usize]);
                    round.extend(digits.map(|digit| format!("{}{}", &key[..at], digit as char)));
                }
            }
        }
        round.retain(|key| {
            key.as_str() > *last && bound.is_none_or(|bound| key.as_str() < bound && !bound.starts_with(key))
        });
        round.sort_unstable();
        round.dedup();
        if bound.is_some() {
            let mut lengths: Vec<_> = round.iter().map(String::len).collect();
            lengths.sort_unstable();
            let longest = lengths.get(COARSEST).copied().unwrap_or(usize::MAX);
            round.retain(|key| key.len() <= longest);
        }
        let count = count.min(round.len());
        (0..count).map(|step| round[(2 * step + 1) * round.len() / (2 * count)].clone()).collect()
    }
}
