//! Opens that have just been refused with `Stale`. The kernel repeats each once, and then passes the error on.
//!
//! A file that other machines replace all the time may have changed again by the second try. That try has seen a version
//! from after the call began, so it succeeds, as if the latest change had come just after it.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;

use crate::Time;
use crate::namespace::File;

/// The second try comes after a lookup of each name in the path.
const REMEMBER_FOR: Duration = Duration::from_secs(5);

/// By thread: the key, and when it was refused.
#[derive(Default)]
pub struct Refusals(Mutex<HashMap<u32, (String, Time)>>);

impl Refusals {
    pub fn note(&self, thread: u32, key: String) {
        let mut refusals = self.0.lock();
        refusals.retain(|_, (_, refused)| refused.elapsed() < REMEMBER_FOR);
        refusals.insert(thread, (key, Time::now()));
    }

    pub fn is_second_try(&self, thread: u32, file: &File) -> bool {
        let refusal = self.0.lock().remove(&thread);
        refusal.is_some_and(|(key, refused)| key == file.key() && refused.elapsed() < REMEMBER_FOR)
    }
}
