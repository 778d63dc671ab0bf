//! Bytes that the cache could not take wait in memory for their reader. All files share one budget, and the oldest
//! bytes are dropped to keep it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::MIB;

const BUDGET: u64 = 160 * MIB;

#[derive(Default)]
pub struct Memory {
    held: AtomicU64,
    loans: Mutex<VecDeque<Weak<Loan>>>,
    /// Files that are being read ahead into memory.
    pub streaming: AtomicU64,
}

pub struct Loan {
    memory: Arc<Memory>,
    pub offset: u64,
    bytes: Mutex<Option<Bytes>>,
}

impl Memory {
    pub fn lend(self: &Arc<Self>, offset: u64, bytes: Bytes) -> Arc<Loan> {
        self.held.fetch_add(bytes.len() as u64, Relaxed);
        let loan = Arc::new(Loan { memory: self.clone(), offset, bytes: Mutex::new(Some(bytes)) });
        let mut loans = self.loans.lock();
        if loans.len() == loans.capacity() {
            loans.retain(|loan| loan.strong_count() > 0);
        }
        while let Some(oldest) = loans.pop_front_if(|_| self.held.load(Relaxed) > BUDGET) {
            oldest.upgrade().inspect(|loan| loan.repay());
        }
        loans.push_back(Arc::downgrade(&loan));
        loan
    }

    /// How far one file may read ahead without pushing out what another has yet to read.
    pub fn share(&self) -> u64 {
        BUDGET / 2 / self.streaming.load(Relaxed).max(1)
    }
}

impl Loan {
    pub fn bytes(&self) -> Option<Bytes> {
        self.bytes.lock().clone()
    }

    fn repay(&self) {
        self.memory.held.fetch_sub(self.bytes.lock().take().map_or(0, |bytes| bytes.len() as u64), Relaxed);
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.repay();
    }
}
