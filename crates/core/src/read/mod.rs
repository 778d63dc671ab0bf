//! Bytes in: from the cache when it has them, and otherwise from the bucket, to the reader and the cache at once.

mod fetch;
mod memory;
mod object;
mod pieces;
mod sharing;
mod storing;
mod studying;

use std::collections::{HashMap, VecDeque};
use std::ops::Deref;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

pub use fetch::{DISK_POLL, request_memory};
pub use object::Object;
pub use studying::{News, READ_AROUND, Signs};

use self::memory::Memory;
use self::object::Caching;
use self::sharing::Sharing;
use crate::cache::{Blob, Cache, Id, Presence, Room};
use crate::namespace::{File, Ino, Namespace};
use crate::policy::readahead::Habit;
use crate::threads::on_disk_thread;
use crate::transfer::{Permit, Transfers};
use crate::{Limits, Settings, Time};

/// A partly read file is kept this long after it is closed, for programs that open it again for every read.
const LINGER: Duration = Duration::from_secs(2);
const MOST_LINGERING: usize = 64;
/// How long the end of a mount waits for the cache disks.
const LONGEST_FINISH: Duration = Duration::from_secs(5);

pub struct Reader {
    pub cache: Arc<Cache>,
    pub transfers: Arc<Transfers>,
    pub limits: Limits,
    namespace: Arc<Namespace>,
    memory: Arc<Memory>,
    objects: Mutex<HashMap<Id, Weak<Object>>>,
    lingering: Mutex<VecDeque<(Time, Arc<Object>)>>,
    /// For each dataset's folder, what its files may evict.
    rooms: RwLock<HashMap<Ino, Room>>,
    /// Each task that fetches holds a clone.
    fetching: Arc<()>,
    sharing: Sharing,
    habit: Mutex<Habit>,
    whole_files: bool,
    ahead_limit: u64,
    disk_error_reported: Mutex<Time>,
}

/// A program's hold on an object. Fetching ahead within it goes on only while there is one.
pub struct Handle {
    object: Arc<Object>,
    pub opened_as: File,
    /// False when the kernel does not say when the file is closed.
    is_open: bool,
}

pub enum Fill {
    /// It is cached, or someone else is fetching it.
    Present(Arc<Object>),
    Started(Arc<Object>),
    /// The same, but some of its requests have yet to get their turn.
    Queued(Arc<Object>),
    NoRoom(Permit),
}

impl Reader {
    pub fn new(
        cache: Arc<Cache>,
        transfers: Arc<Transfers>,
        namespace: Arc<Namespace>,
        settings: &Settings,
    ) -> Arc<Self> {
        Arc::new(Self {
            cache,
            transfers,
            namespace,
            limits: settings.limits,
            memory: Memory::new(settings.limits),
            objects: Mutex::default(),
            lingering: Mutex::default(),
            rooms: RwLock::default(),
            fetching: Arc::default(),
            sharing: Sharing::default(),
            habit: Mutex::default(),
            whole_files: settings.cache_file_for_range_read,
            ahead_limit: settings.prefetch_limit,
            disk_error_reported: Mutex::default(),
        })
    }

    pub fn is_fetching(&self) -> bool {
        Arc::strong_count(&self.fetching) > 1
    }

    pub fn id(&self, file: &File) -> Id {
        self.cache.id(&file.key(), &file.meta())
    }

    pub fn object(self: &Arc<Self>, file: &File) -> Arc<Object> {
        let (key, meta) = (file.key(), file.meta());
        let id = self.cache.id(&key, &meta);
        let mut objects = self.objects.lock();
        let slot = objects.entry(id).or_default();
        // One that is known to be gone would fetch nothing ahead, though the same content is back under its key.
        let shared = slot.upgrade();
        if let Some(shared) = shared.as_ref().filter(|shared| !shared.file.is_gone() || file.is_gone()) {
            return shared.clone();
        }
        let object = Arc::new(Object::new(self.clone(), file.clone(), key, meta, id));
        *slot = Arc::downgrade(&object);
        // Dropping the old one may take this lock.
        drop(objects);
        object
    }

    fn closed(&self, id: Id) {
        let mut objects = self.objects.lock();
        if objects.get(&id).is_some_and(|object| object.strong_count() == 0) {
            objects.remove(&id);
        }
    }

    pub fn open(self: &Arc<Self>, file: &File, is_open: bool) -> Handle {
        let object = self.object(file);
        object.state.lock().handles += 1;
        Handle { object, opened_as: file.clone(), is_open }
    }

    /// Lets go of a file that was kept for its next reader, since that keeps writers from the cache's copy.
    pub fn let_go(&self, id: Id) {
        self.lingering.lock().retain(|(_, object)| object.id != id);
    }

    /// The cache's file, if the kernel may read it directly.
    pub fn verified_blob(&self, file: &File) -> Option<Blob> {
        let id = self.id(file);
        (self.cache.presence(id) == Presence::Verified)
            .then(|| self.cache.find(id, file.size()))?
            .filter(Blob::is_verified)
    }

    /// Whether fetching it would be of no use.
    pub fn has(&self, file: &File) -> bool {
        file.size() == 0 || self.cache.presence(self.id(file)) >= Presence::Complete
    }

    /// Past what memory can hold, a window waits in the cache.
    fn longest_window(&self) -> u64 {
        self.limits.windows().max(self.cache.capacity() / 8)
    }

    /// Whether fetching it ahead should wait.
    pub fn is_disk_behind(&self, id: Id) -> bool {
        self.cache.disk(id).is_some_and(|disk| disk.is_behind())
    }

    /// For a file that the user wants cached, whatever has kept it out so far.
    pub fn insist(self: &Arc<Self>, file: &File) {
        let object = self.object(file);
        let mut state = object.state.lock();
        if state.caching != Caching::Whole {
            object.resume_caching(&mut state, |_| true);
        }
    }

    /// Reserves space for the whole file and starts to fetch it. This may evict, and so touch the disk.
    pub fn fill(self: &Arc<Self>, file: &File, room: Room, permit: Permit) -> Fill {
        let object = self.object(file);
        let mut state = object.state.lock();
        object.load(&mut state);
        let nothing_to_start = state.caching != Caching::Whole || state.pieces.first_gap(&(0..file.size())).is_none();
        drop(state);
        if nothing_to_start {
            return Fill::Present(object);
        }
        if !object.reserve(file.size(), room) {
            return Fill::NoRoom(permit);
        }
        if object.fill(permit) { Fill::Started(object) } else { Fill::Queued(object) }
    }

    /// Limits what the files below a folder may evict, or lifts the limit.
    pub fn set_room(&self, folder: Ino, room: Option<Room>) {
        match room {
            Some(room) => self.rooms.write().insert(folder, room),
            None => self.rooms.write().remove(&folder),
        };
    }

    fn room_for(&self, file: &File) -> Room {
        let rooms = self.rooms.read();
        file.folder().ancestors().find_map(|folder| rooms.get(&folder.ino).copied()).unwrap_or(Room::ANY)
    }

    fn report_disk_error(&self, error: &std::io::Error) {
        let mut reported = self.disk_error_reported.lock();
        // Two mounts that race for an entry are no trouble with the disk.
        if error.kind() != std::io::ErrorKind::AlreadyExists && reported.elapsed() > Duration::from_secs(60) {
            tracing::warn!("cannot write to the cache ({error}); reading on through memory");
            *reported = Time::now();
        }
    }

    /// Waits a while for the pieces that the disks have yet to take, and tells later mounts of them.
    pub async fn finish_writing(&self) {
        let began = Time::now();
        while self.cache.is_writing() && began.elapsed() < LONGEST_FINISH {
            tokio::time::sleep(DISK_POLL).await;
        }
        let cache = self.cache.clone();
        let _ = on_disk_thread(move || cache.flush()).await;
    }

    /// To be called about once a second.
    pub fn maintain(&self) {
        while let Some(expired) = { self.lingering.lock().pop_front_if(|(since, _)| since.elapsed() > LINGER) } {
            drop(expired);
        }
        self.cache.maintain();
        self.transfers.trim();
    }
}

impl Deref for Handle {
    type Target = Arc<Object>;

    fn deref(&self) -> &Arc<Object> {
        &self.object
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let mut state = self.object.state.lock();
        state.handles -= 1;
        if state.handles == 0 {
            self.set_streaming(&mut state, false);
            state.guide.is_paged_in = false;
            if !state.guide.is_announced() {
                state.parts.clear();
            }
            if self.is_open && !self.is_small() {
                self.reader.habit.lock().closed(&state.guide.streams);
            }
        }
        let linger = match self.is_small() {
            true => !self.is_open && (state.caching != Caching::Whole || state.pieces.is_any_unread_in_memory()),
            false => state.guide.streams.served() < self.meta.size && !state.pieces.is_all_on_disk(self.meta.size),
        };
        drop(state);
        let mut lingering = self.reader.lingering.lock();
        lingering.retain(|(_, other)| !Arc::ptr_eq(other, &self.object));
        if linger {
            lingering.push_back((Time::now(), self.object.clone()));
            if lingering.len() > self.reader.limits.within_descriptors(MOST_LINGERING) {
                lingering.pop_front();
            }
        }
    }
}
