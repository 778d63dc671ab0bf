//! Fetching across files. One thread learns of every file that is read, and keeps the cache ahead of the readers.
//!
//! Readers only append to a queue. The thread empties it every few milliseconds while anything is being read, which
//! costs them less than waking it for each file.

mod dataset;
mod driver;
mod foreseen;
mod guesser;
mod order;
mod planner;
mod siblings;
mod warm;
mod windows;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::sync::{Notify, oneshot};

pub use warm::Progress;
pub(crate) use warm::warm;
pub(crate) use windows::{MOST_WINDOWS, count_windows};

use self::planner::Planner;
use self::siblings::Siblings;
use crate::namespace::{File, Ino, Namespace};
use crate::read::{News, Reader};
use crate::threads::is_single_threaded;
use crate::{Settings, Time, status};

const TICK: Duration = Duration::from_millis(2);
const MAINTENANCE: Duration = Duration::from_secs(1);

enum Event {
    /// `from_ram` means that the kernel served it without asking for any bytes.
    Read {
        file: File,
        from_ram: bool,
    },
    /// Of a file whose ranges have been announced.
    RangeRead {
        ino: Ino,
        read: Range<u64>,
        is_paged: bool,
    },
    Order(Vec<File>),
    Ranges(Vec<(File, Range<u64>)>),
    Shards(Vec<File>),
    Report(oneshot::Sender<(status::Prefetch, bool)>),
    Stop,
}

#[derive(Default)]
struct Inbox {
    events: Mutex<Vec<Event>>,
    /// One of these is waited on, and only while the worker is idle.
    wakes_thread: Condvar,
    wakes_task: Notify,
}

impl Inbox {
    fn send(&self, event: Event) {
        let mut events = self.events.lock();
        events.push(event);
        // Only an empty inbox is waited on.
        if events.len() == 1 {
            self.wakes_thread.notify_one();
            self.wakes_task.notify_one();
        }
    }
}

pub struct Prefetcher {
    inbox: Arc<Inbox>,
    /// None if nothing is to be guessed. Each task that follows a layout holds a clone.
    siblings: Option<Arc<Siblings>>,
}

impl Prefetcher {
    pub(crate) fn start(namespace: Arc<Namespace>, reader: Arc<Reader>, settings: &Settings) -> std::io::Result<Self> {
        let inbox = Arc::new(Inbox::default());
        let is_guessing = settings.prefetch && reader.cache.capacity() > 0;
        let siblings = is_guessing.then(|| Siblings::new(namespace.clone(), reader.clone()));
        let settings = settings.clone();
        let receiver = inbox.clone();
        let new_worker = move || Worker {
            planner: Planner::new(namespace.clone(), reader.clone(), &settings),
            reader: reader.clone(),
            inbox: receiver.clone(),
            maintained: Time::now(),
        };
        if is_single_threaded() {
            tokio::spawn(new_worker().run_as_task());
            return Ok(Self { inbox, siblings });
        }
        let runtime = tokio::runtime::Handle::current();
        std::thread::Builder::new().name("prefetch".into()).spawn(move || {
            let _entered = runtime.enter();
            // After a panic it starts afresh, since the cache's upkeep and every status wait for this thread.
            while catch_unwind(AssertUnwindSafe(|| new_worker().run_on_thread())).is_err() {}
        })?;
        Ok(Self { inbox, siblings })
    }

    pub(crate) fn read(&self, file: File, from_ram: bool) {
        self.inbox.send(Event::Read { file, from_ram });
    }

    /// Also whether it has more to start, once it has taken in every read so far.
    pub(crate) async fn status(&self) -> (status::Prefetch, bool) {
        let is_following = self.siblings.as_ref().is_some_and(|siblings| Arc::strong_count(siblings) > 1);
        let (asker, answer) = oneshot::channel();
        self.inbox.send(Event::Report(asker));
        let (status, is_busy) = answer.await.unwrap_or_default();
        (status, is_busy || is_following)
    }

    /// These files will be read next, in this order.
    pub fn expect(&self, files: Vec<File>) {
        self.inbox.send(Event::Order(files));
    }

    /// The same for ranges, each of which lies within its file.
    pub(crate) fn expect_ranges(&self, ranges: Vec<(File, Range<u64>)>) {
        self.inbox.send(Event::Ranges(ranges));
    }

    pub(crate) fn read_range(&self, ino: Ino, read: Range<u64>, is_paged: bool) {
        self.inbox.send(Event::RangeRead { ino, read, is_paged });
    }

    /// Fetches from the other files that this one's layout points to.
    pub(crate) fn follow(&self, file: File, news: News) {
        let Some(siblings) = self.siblings.clone() else { return };
        let inbox = self.inbox.clone();
        tokio::spawn(async move {
            match news {
                News::Model => inbox.send(Event::Shards(siblings.shards(&file).await)),
                News::Columns(columns) => siblings.follow_columns(&file, columns).await,
            }
        });
    }
}

impl Drop for Prefetcher {
    fn drop(&mut self) {
        self.inbox.send(Event::Stop);
    }
}

enum Pace {
    Busy,
    Idle,
    Stopped,
}

struct Worker {
    planner: Planner,
    reader: Arc<Reader>,
    inbox: Arc<Inbox>,
    maintained: Time,
}

impl Worker {
    fn turn(&mut self) -> Pace {
        let events = std::mem::take(&mut *self.inbox.events.lock());
        let heard = !events.is_empty();
        let mut askers = Vec::new();
        for event in events {
            match event {
                Event::Read { file, from_ram } => self.planner.read(file, from_ram),
                Event::Order(files) => self.planner.expect(files),
                Event::RangeRead { ino, read, is_paged } => self.planner.read_range(ino, &read, is_paged),
                Event::Ranges(ranges) => self.planner.expect_ranges(ranges),
                Event::Shards(shards) => self.planner.expect_shards(shards),
                Event::Report(asker) => askers.push(asker),
                Event::Stop => return Pace::Stopped,
            }
        }
        let is_busy = self.planner.step();
        for asker in askers {
            let _ = asker.send((self.planner.status(), is_busy));
        }
        if self.maintained.elapsed() >= MAINTENANCE {
            self.reader.maintain();
            self.maintained = Time::now();
        }
        if is_busy || heard { Pace::Busy } else { Pace::Idle }
    }

    fn run_on_thread(mut self) {
        loop {
            match self.turn() {
                Pace::Busy => std::thread::sleep(TICK),
                Pace::Idle => {
                    let mut events = self.inbox.events.lock();
                    if events.is_empty() {
                        self.inbox.wakes_thread.wait_for(&mut events, MAINTENANCE);
                    }
                }
                Pace::Stopped => return,
            }
        }
    }

    async fn run_as_task(mut self) {
        loop {
            match self.turn() {
                Pace::Busy => tokio::time::sleep(TICK).await,
                Pace::Idle => drop(tokio::time::timeout(MAINTENANCE, self.inbox.wakes_task.notified()).await),
                Pace::Stopped => return,
            }
        }
    }
}
