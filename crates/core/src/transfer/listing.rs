//! The lister: runs the requests that [`Segments`] asks for, as far as its credit goes.

use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use feedfs_store::{Feature, Item, ListFrom, ListRequest};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::Transfers;
use crate::policy::segments::Segments;
use crate::{Error, Result, Time};

/// A listing that nobody has shown interest in for this long is given up.
const IDLE: Duration = Duration::from_secs(20);

/// How many more pages a listing may ask for. There is no limit while someone waits for it.
#[derive(Default)]
pub struct Credit {
    pages: AtomicI64,
    waiters: AtomicUsize,
    /// Pages that have been paid for, and not yet taken in.
    spent: AtomicUsize,
    raised: Notify,
}

impl Credit {
    pub fn add(&self, pages: u64) {
        self.pages.fetch_add(pages as i64, SeqCst);
        self.raised.notify_one();
    }

    pub fn join(&self) {
        self.waiters.fetch_add(1, SeqCst);
        self.raised.notify_one();
    }

    pub fn leave(&self) {
        self.waiters.fetch_sub(1, SeqCst);
    }

    /// Whether its listing is at work, and not waiting for more.
    pub fn is_in_use(&self) -> bool {
        self.waiters.load(SeqCst) > 0 || self.pages.load(SeqCst) > 0 || self.spent.load(SeqCst) > 0
    }

    fn spend(&self) -> bool {
        self.spent.fetch_add(1, SeqCst);
        let take_page = || self.pages.try_update(SeqCst, SeqCst, |n| (n > 0).then(|| n - 1)).is_ok();
        let is_paid = self.waiters.load(SeqCst) > 0 || take_page();
        self.spent.fetch_sub(usize::from(!is_paid), SeqCst);
        is_paid
    }
}

/// Takes a listing's pages twice: as they arrive, and then in order.
pub trait Sink {
    type Absorbed;

    /// `asked` is when the page's request was sent.
    fn absorb(&mut self, items: Vec<Item>, asked: Time) -> Self::Absorbed;

    /// Folders that are known from their markers. They come once, in no order, and may be on a page too.
    fn absorb_marked(&mut self, folders: Vec<Item>, asked: Time);

    /// Unless `ordered`, the store's order is not byte order, and keys may repeat.
    fn deliver(&mut self, page: Self::Absorbed, ordered: bool);

    fn has_had_enough(&self) -> bool;
}

impl Transfers {
    pub async fn list_all(
        &self,
        prefix: &str,
        deep: bool,
        landmarks: Vec<String>,
        credit: &Credit,
        sink: &mut impl Sink,
    ) -> Result<()> {
        let mut segments = Segments::new(prefix, self.store.capabilities().has(Feature::StartAfter), landmarks);
        let mut in_flight = FuturesUnordered::new();
        while !segments.is_done() {
            if sink.has_had_enough() {
                return Err(Error::Abandoned);
            }
            while let Some((id, from)) =
                (segments.has_request() && credit.spend()).then(|| segments.request()).flatten()
            {
                let request = ListRequest { prefix: prefix.into(), deep, from, limit: self.page_size() };
                in_flight.push(async move { (id, Time::now(), self.list(&request).await, request.from) });
            }
            credit.spent.store(in_flight.len(), SeqCst);
            let (id, asked, mut page, from) = tokio::select! {
                biased;
                Some(reply) = in_flight.next(), if !in_flight.is_empty() => reply,
                () = credit.raised.notified(), if segments.has_request() => continue,
                () = sleep(IDLE), if in_flight.is_empty() => return Err(Error::Abandoned),
            };
            if let Some(page) = page.as_mut().ok().filter(|page| !page.marked.is_empty()) {
                sink.absorb_marked(page.marked.drain(..).map(|key| Item { key, meta: None }).collect(), asked);
            }
            let absorb = &mut |items, asked| sink.absorb(items, asked);
            match (page, from) {
                (Ok(page), _) => segments.arrived(id, page, asked, absorb),
                (Err(feedfs_store::Error::Refused(_)), ListFrom::After(_)) => segments.refused(id, absorb),
                (Err(error), _) => return Err(error.into()),
            }
            while let Some(page) = segments.output() {
                sink.deliver(page, !segments.is_disordered());
            }
        }
        Ok(())
    }
}

/// Hands on each page as it arrives, until `take` returns false. Keys come in no order, and some may come twice.
struct Unordered<F> {
    take: F,
    wants_more: bool,
}

impl<F: FnMut(Vec<Item>) -> bool> Sink for Unordered<F> {
    type Absorbed = ();

    fn absorb(&mut self, items: Vec<Item>, _: Time) {
        self.wants_more &= (self.take)(items);
    }

    fn absorb_marked(&mut self, folders: Vec<Item>, asked: Time) {
        self.absorb(folders, asked);
    }

    fn deliver(&mut self, (): (), _: bool) {}

    fn has_had_enough(&self) -> bool {
        !self.wants_more
    }
}

impl Transfers {
    /// Lists every key below `prefix` at full speed. See [`Unordered`].
    pub async fn list_tree(&self, prefix: &str, take: impl FnMut(Vec<Item>) -> bool) -> Result<()> {
        let credit = Credit::default();
        credit.join();
        self.list_all(prefix, true, Vec::new(), &credit, &mut Unordered { take, wants_more: true }).await
    }
}
