//! Where each large file's bytes are. Asking the Hub counts against its limit, and fetching from the signed address that
//! it gives does not. So one address serves all ranges of a file, until it is refused.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use reqwest::Url;

/// A signed address takes about 1.5 KB.
const REMEMBERED: usize = 8192;

#[derive(Clone, PartialEq)]
pub enum Address {
    /// The endpoint sends the bytes itself, as a mirror does.
    Hub,
    Signed(Url),
}

/// It is locked while the Hub is asked, so that the many ranges of a file that begin at once ask once.
pub type Slot = Arc<tokio::sync::Mutex<Option<Address>>>;

#[derive(Default)]
pub struct Addresses(Mutex<Slots>);

#[derive(Default)]
struct Slots {
    by_key: HashMap<Arc<str>, Slot>,
    oldest_first: VecDeque<Arc<str>>,
}

impl Addresses {
    pub fn slot(&self, key: &str) -> Slot {
        let slots = &mut *self.0.lock();
        if let Some(slot) = slots.by_key.get(key) {
            return slot.clone();
        }
        if slots.oldest_first.len() == REMEMBERED
            && let Some(oldest) = slots.oldest_first.pop_front()
        {
            slots.by_key.remove(&oldest);
        }
        let key = Arc::<str>::from(key);
        slots.oldest_first.push_back(key.clone());
        slots.by_key.entry(key).or_default().clone()
    }
}
