//! Bytes that have arrived wait in memory for their reader. All files share one budget. To keep it, bytes that have been
//! read are dropped first, and then the oldest.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::{Limits, MIB};

/// Bytes that have been read and are not cached stay for another rank that is a little behind.
const MOST_SPENT: u64 = 160 * MIB;

pub struct Memory {
    limits: Limits,
    held: AtomicU64,
    loans: Mutex<Loans>,
    /// Files that are being read ahead.
    pub streaming: AtomicU64,
}

/// The oldest come first.
#[derive(Default)]
struct Loans {
    all: VecDeque<Weak<Loan>>,
    /// Each with its length.
    spent: VecDeque<(Weak<Loan>, u64)>,
    spent_bytes: u64,
}

impl Loans {
    fn pop_spent(&mut self) -> Option<Weak<Loan>> {
        let (loan, length) = self.spent.pop_front()?;
        self.spent_bytes -= length;
        Some(loan)
    }
}

pub struct Loan {
    memory: Arc<Memory>,
    pub offset: u64,
    length: u64,
    served: AtomicU64,
    bytes: Mutex<Option<Bytes>>,
}

impl Memory {
    pub fn new(limits: Limits) -> Arc<Self> {
        Arc::new(Self { limits, held: AtomicU64::new(0), loans: Mutex::default(), streaming: AtomicU64::new(0) })
    }

    /// `in_flight` is what the requests hold now.
    pub fn lend(self: &Arc<Self>, offset: u64, bytes: Bytes, in_flight: u64) -> Arc<Loan> {
        let length = bytes.len() as u64;
        self.held.fetch_add(length, Relaxed);
        let bytes = Mutex::new(Some(bytes));
        let loan = Arc::new(Loan { memory: self.clone(), offset, length, served: AtomicU64::new(0), bytes });
        let mut loans = self.loans.lock();
        if loans.all.len() == loans.all.capacity() {
            loans.all.retain(|loan| loan.strong_count() > 0);
            let kept = loans.all.len();
            loans.all.reserve(kept);
        }
        while self.held.load(Relaxed) > self.limits.arrived(in_flight) {
            let Some(victim) = loans.pop_spent().or_else(|| loans.all.pop_front()) else { break };
            repay(&victim);
        }
        loans.all.push_back(Arc::downgrade(&loan));
        loan
    }

    /// All of it has been read.
    pub fn spend(&self, loan: &Arc<Loan>) {
        let mut loans = self.loans.lock();
        loans.spent.push_back((Arc::downgrade(loan), loan.length));
        loans.spent_bytes += loan.length;
        while loans.spent_bytes > MOST_SPENT
            && let Some(oldest) = loans.pop_spent()
        {
            repay(&oldest);
        }
    }

    /// How far one file may be ahead without pushing out what another has yet to read.
    pub fn share(&self) -> u64 {
        self.limits.windows() / self.streaming.load(Relaxed).max(1)
    }
}

fn repay(loan: &Weak<Loan>) {
    if let Some(loan) = loan.upgrade() {
        loan.repay();
    }
}

impl Loan {
    pub fn bytes(&self) -> Option<Bytes> {
        self.bytes.lock().clone()
    }

    pub fn is_repaid(&self) -> bool {
        self.bytes.lock().is_none()
    }

    /// Counts bytes that a reader was given. Returns whether those have just made it spent.
    pub fn serve(&self, length: u64) -> bool {
        let before = self.served.fetch_add(length, Relaxed);
        before < self.length && before + length >= self.length
    }

    pub fn is_spent(&self) -> bool {
        self.served.load(Relaxed) >= self.length
    }

    fn repay(&self) {
        if self.bytes.lock().take().is_some() {
            self.memory.held.fetch_sub(self.length, Relaxed);
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.repay();
    }
}
