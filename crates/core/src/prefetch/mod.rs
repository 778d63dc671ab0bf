//! Fetching across files. One thread learns of every file that is read, and keeps the cache ahead of the readers.
//!
//! Readers only append to a queue. The thread empties it every few milliseconds while anything is being read, which
//! costs them less than waking it for each file.

mod dataset;
mod driver;
mod order;
mod planner;
mod warm;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

pub use warm::Progress;
pub(crate) use warm::warm;

use self::planner::Planner;
use crate::namespace::{File, Namespace};
use crate::read::Reader;
use crate::{Settings, Time, status};

const TICK: Duration = Duration::from_millis(2);
const MAINTENANCE: Duration = Duration::from_secs(1);

enum Event {
    /// `from_ram` means that the kernel served it without asking for any bytes.
    Read {
        file: File,
        from_ram: bool,
    },
    Order(Vec<File>),
    Report(oneshot::Sender<status::Prefetch>),
    Stop,
}

#[derive(Default)]
struct Inbox {
    events: Mutex<Vec<Event>>,
    /// Waited on only while the thread is idle.
    arrived: Condvar,
}

pub struct Prefetcher {
    inbox: Arc<Inbox>,
}

impl Prefetcher {
    pub(crate) fn start(namespace: Arc<Namespace>, reader: Arc<Reader>, settings: &Settings) -> std::io::Result<Self> {
        let (inbox, runtime) = (Arc::new(Inbox::default()), tokio::runtime::Handle::current());
        let (settings, receiver) = (settings.clone(), inbox.clone());
        std::thread::Builder::new().name("prefetch".into()).spawn(move || {
            let _entered = runtime.enter();
            // After a panic it starts afresh, since the cache's upkeep and every status wait for this thread.
            let work = || run(Planner::new(namespace.clone(), reader.clone(), &settings), &reader, &receiver);
            while catch_unwind(AssertUnwindSafe(work)).is_err() {}
        })?;
        Ok(Self { inbox })
    }

    fn send(&self, event: Event) {
        self.inbox.events.lock().push(event);
        self.inbox.arrived.notify_one();
    }

    pub(crate) fn read(&self, file: File, from_ram: bool) {
        self.send(Event::Read { file, from_ram });
    }

    pub(crate) async fn status(&self) -> status::Prefetch {
        let (asker, answer) = oneshot::channel();
        self.send(Event::Report(asker));
        answer.await.unwrap_or_default()
    }

    /// These files will be read next, in this order.
    pub fn expect(&self, files: Vec<File>) {
        self.send(Event::Order(files));
    }
}

impl Drop for Prefetcher {
    fn drop(&mut self) {
        self.send(Event::Stop);
    }
}

fn run(mut planner: Planner, reader: &Reader, inbox: &Inbox) {
    let mut maintained = Time::now();
    loop {
        let events = std::mem::take(&mut *inbox.events.lock());
        let heard = !events.is_empty();
        for event in events {
            match event {
                Event::Read { file, from_ram } => planner.read(file, from_ram),
                Event::Order(files) => planner.expect(files),
                Event::Report(asker) => drop(asker.send(planner.status())),
                Event::Stop => return,
            }
        }
        let busy = planner.step();
        if maintained.elapsed() >= MAINTENANCE {
            reader.maintain();
            maintained = Time::now();
        }
        if busy || heard {
            std::thread::sleep(TICK);
        } else {
            let mut events = inbox.events.lock();
            if events.is_empty() {
                inbox.arrived.wait_for(&mut events, MAINTENANCE);
            }
        }
    }
}
