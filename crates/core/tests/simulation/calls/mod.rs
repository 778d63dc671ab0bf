//! System calls, as one job's processes make them. Each also tells the ledger what it allows and what it promises.

mod names;

use std::cell::{Cell, RefCell};
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use feedfs_core::fs::{Access, Fate, Intent, Kind, Maker, OpenId, Opened, Opening, Origin, Route};
use feedfs_core::{Error, Result, Time};
use tokio::time::sleep;

use crate::host::{Host, Process};
use crate::kernel::{Inode, Kernel, with_retry};
use crate::ledger::{LONGEST_AFTERMATH, Leave};

const MAKER: Maker = Maker { mode: 0o644, uid: 0, gid: 0 };

/// One mount, as long as its daemon lives.
pub struct System {
    pub machine: usize,
    pub kernel: Rc<Kernel>,
    pub host: Arc<Host>,
    pub is_bulk: bool,
    pub is_dead: Cell<bool>,
    pub is_stopping: Cell<bool>,
    /// The renames that are under way, which the kernel will learn of when they end.
    pub renames: RefCell<Vec<(String, String)>>,
}

/// What follows the folder in the key, which is nothing if the two are the same.
fn below<'a>(key: &'a str, folder: &str) -> Option<&'a str> {
    key.strip_prefix(folder).filter(|rest| rest.is_empty() || rest.starts_with('/'))
}

impl System {
    /// Whether the daemon has what the kernel calls `key` under that name too.
    fn agrees_on(&self, key: &str) -> bool {
        !self.kernel.is_hazy.get() && self.renames.borrow().iter().all(|(from, _)| below(key, from).is_none())
    }
}

/// What the copies of one descriptor share. The kernel releases it a moment after the last has gone.
pub struct Description {
    system: Rc<System>,
    pub inode: Rc<Inode>,
    writer: Option<OpenId>,
    appends: bool,
    passes_through: bool,
    /// Set once it has been used with `flock`.
    pub lock_owner: Cell<Option<u64>>,
}

impl Drop for Description {
    fn drop(&mut self) {
        self.inode.opens.update(|opens| opens - 1);
        if self.inode.opens.get() == 0 {
            self.inode.backing.take();
        }
        let (system, inode, writer) = (self.system.clone(), self.inode.clone(), self.writer);
        if system.is_dead.get() {
            return;
        }
        let lock_owner = self.lock_owner.get();
        tokio::task::spawn_local(async move {
            sleep(Duration::from_millis(fastrand::u64(..8))).await;
            match writer {
                _ if system.is_dead.get() => {}
                Some(id) => system.kernel.fs.release_writer(inode.ino, id),
                None => system.kernel.fs.release(inode.ino),
            }
            if let Some(owner) = lock_owner.filter(|_| !system.is_dead.get()) {
                system.kernel.fs.release_lock(owner);
            }
        });
    }
}

/// Leave to destroy what a name holds. Unless it is `ended`, the call is taken to go on for long.
struct Granted<'a> {
    system: &'a System,
    index: usize,
}

impl Granted<'_> {
    fn ended<T>(self, outcome: &Result<T>, key_now: String) {
        let mut ledger = self.system.kernel.ledger.lock();
        let leave = &mut ledger.leaves[self.index];
        // A request that timed out may still land.
        leave.until = if outcome.is_ok() { Time::now() } else { Time::now() + crate::store::PATIENCE * 4 };
        if leave.key.as_ref().is_some_and(|key| *key != key_now) || !self.system.agrees_on(&key_now) {
            leave.key = None;
        }
    }
}

/// One job: a few processes, and the files that they hold.
pub struct Calls {
    pub system: Rc<System>,
    pub name: String,
    /// They are in a PID namespace of their own.
    pub is_unseen: bool,
    processes: RefCell<Vec<u32>>,
    descriptors: RefCell<Vec<(u32, Rc<Description>)>>,
}

impl Calls {
    pub fn new(system: Rc<System>, name: String, is_unseen: bool) -> Self {
        Self { system, name, is_unseen, processes: RefCell::default(), descriptors: RefCell::default() }
    }

    fn kernel(&self) -> &Kernel {
        &self.system.kernel
    }

    fn thread(&self, process: u32) -> u32 {
        if self.is_unseen { 0 } else { process }
    }

    pub fn log<T>(&self, call: String, outcome: Result<T>) -> Result<T> {
        let error = outcome.as_ref().err().map_or(String::new(), |error| format!("=> {error}"));
        self.kernel().ledger.lock().log(format!("m{} {} {call} {error}", self.system.machine, self.name));
        outcome
    }

    fn grant(&self, key: String, by: Option<u32>) -> Granted<'_> {
        let (from, key) = (Time::now(), self.system.agrees_on(&key).then_some(key));
        let mut ledger = self.kernel().ledger.lock();
        ledger.leaves.push(Leave { machine: self.system.machine, key, by, from, until: from + LONGEST_AFTERMATH });
        Granted { system: &self.system, index: ledger.leaves.len() - 1 }
    }

    pub fn change_process(&self, process: u32, change: impl FnOnce(&mut Process)) {
        self.system.host.0.lock().processes.get_mut(&process).map(change);
    }

    fn show_descriptors(&self, process: u32) {
        let descriptors = self.descriptors.borrow();
        let own = descriptors.iter().filter(|(holder, file)| *holder == process && file.writer.is_some());
        self.change_process(process, |shown| shown.descriptors = own.map(|(_, file)| file.inode.ino).collect());
    }

    /// With a parent, it inherits that one's descriptors.
    pub fn spawn(&self, parent: Option<u32>) -> u32 {
        let id = fastrand::u32(2..);
        let process = Process {
            parent: parent.unwrap_or(1),
            fate: Fate::Running,
            descriptors: Vec::new(),
            mapped: None,
            is_deleting: false,
            is_renaming: false,
            making: None,
        };
        self.system.host.0.lock().processes.insert(id, process);
        self.processes.borrow_mut().push(id);
        let inherited: Vec<_> =
            self.descriptors.borrow().iter().filter(|(holder, _)| Some(*holder) == parent).cloned().collect();
        for (_, file) in inherited {
            self.dup(id, &file);
        }
        id
    }

    pub fn dup(&self, process: u32, file: &Rc<Description>) {
        self.descriptors.borrow_mut().push((process, file.clone()));
        self.show_descriptors(process);
    }

    /// Closes the process's latest descriptor.
    pub async fn close(&self, process: u32) -> Result<()> {
        let Some(at) = self.descriptors.borrow().iter().rposition(|(holder, _)| *holder == process) else {
            return Ok(());
        };
        let (_, file) = self.descriptors.borrow_mut().remove(at);
        self.show_descriptors(process);
        let Some(id) = file.writer else { return Ok(()) };
        let outcome = self.kernel().fs.flush(file.inode.ino, id, self.thread(process)).await;
        self.log(format!("close {}", file.inode.key()), outcome)
    }

    /// Returns whether every close succeeded, which a real process never learns.
    pub async fn exit(&self, process: u32, fate: Fate) -> bool {
        let _ = self.log(format!("{fate:?}"), Ok(()));
        self.change_process(process, |dying| dying.fate = fate);
        let mut is_clean = true;
        while self.descriptors.borrow().iter().any(|(holder, _)| *holder == process) {
            // The adapter lets a killed process go after a while.
            let patience = if fate == Fate::Exited { Duration::MAX } else { Duration::from_millis(300) };
            is_clean &= matches!(tokio::time::timeout(patience, self.close(process)).await, Ok(Ok(())));
        }
        self.system.host.0.lock().processes.remove(&process);
        self.processes.borrow_mut().retain(|living| *living != process);
        is_clean
    }

    pub fn living(&self) -> Vec<u32> {
        self.processes.borrow().clone()
    }

    fn describe(
        &self,
        process: u32,
        inode: Rc<Inode>,
        writer: Option<OpenId>,
        opened: Opened,
        appends: bool,
    ) -> Rc<Description> {
        let passes_through = matches!(opened, Opened::Passthrough(_));
        let backing = match opened {
            Opened::Passthrough(backing) | Opened::DirectOverPassthrough(backing) => Some(backing),
            Opened::Cached | Opened::Direct => None,
        };
        let address = |backing: &Option<feedfs_core::fs::Backing>| {
            backing.as_ref().map(|backing| Arc::as_ptr(backing).cast::<()>())
        };
        if inode.opens.get() > 0 && address(&backing) != address(&inode.backing.borrow()) {
            self.kernel().ledger.lock().violation(format!("{} was opened in two modes at once", inode.key()));
        }
        if backing.is_some() && writer.is_some() {
            self.kernel().ledger.lock().count("writers over passthrough");
        }
        inode.backing.replace(backing);
        inode.opens.update(|opens| opens + 1);
        let file = Rc::new(Description {
            system: self.system.clone(),
            inode,
            writer,
            appends,
            passes_through,
            lock_owner: Cell::default(),
        });
        self.dup(process, &file);
        file
    }

    pub async fn open(&self, process: u32, path: &str) -> Result<Rc<Description>> {
        let open = async |distrust| {
            let inode = self.kernel().resolve(path, self.thread(process), distrust).await?;
            self.kernel().fs.prepare_open(inode.ino, self.thread(process)).await?;
            let register =
                |file: std::os::fd::BorrowedFd| Ok(Arc::new(std::fs::File::from(file.try_clone_to_owned()?)) as _);
            match self.kernel().fs.open(inode.ino, register)? {
                Opening::Opened(opened) => Ok(self.describe(process, inode, None, opened, false)),
                Opening::Replaced(replacement) => Err(replacement.finished().await),
                Opening::Unneeded => unreachable!("the mount is writable"),
            }
        };
        self.log(format!("open {path}"), with_retry(open).await)
    }

    /// The work is counted among an inode's writers from before its open, which may already empty the file.
    fn join(&self, inode: &Inode, work: u32) {
        let mut ledger = self.kernel().ledger.lock();
        let mut writers = inode.writers.borrow_mut();
        if !writers.contains(&work) {
            writers.push(work);
        }
        // What an earlier writer knows to be unstored, or is still writing, may become part of an unfinished file.
        for (id, other) in (0..).zip(&mut ledger.works) {
            if (other.was_refused && other.keys.contains(&inode.key())) || writers.contains(&id) {
                other.owed = 0;
            }
        }
        ledger.work(work).keys.insert(inode.key());
        if writers.len() > 1 || self.is_unseen {
            writers.iter().for_each(|writer| ledger.work(*writer).is_excused = true);
        }
        drop(ledger);
        self.system.renames.borrow().iter().for_each(|(from, to)| self.carry_names(from, to));
    }

    pub async fn open_to_write(
        &self,
        process: u32,
        path: &str,
        work: u32,
        mut intent: Intent,
    ) -> Result<Rc<Description>> {
        intent.thread = self.thread(process);
        let open = async |distrust| {
            let (kernel, fs) = (self.kernel(), &self.kernel().fs);
            let (parent, name) = kernel.parent_of(path, intent.thread, distrust).await?;
            self.change_process(process, |maker| maker.making = intent.truncates.then(|| name.into()));
            let mut found = kernel.step(&parent, name, intent.thread, distrust).await?;
            if found.is_none() {
                let _lock = parent.lock.write().await;
                found = kernel.find(&parent, name, intent.thread, false).await?;
                if found.is_none() {
                    let (node, id, opened) = fs.create(parent.ino, name, intent, MAKER).await?;
                    let inode = kernel.enter(&parent, name, &node);
                    self.join(&inode, work);
                    return Ok(self.describe(process, inode, Some(id), opened, intent.appends));
                }
            }
            let inode = found.filter(|inode| inode.kind == Kind::File).ok_or(Error::IsFolder)?;
            self.join(&inode, work);
            let _lock = if intent.truncates { Some(inode.lock.write().await) } else { None };
            let granted = intent.truncates.then(|| self.grant(inode.key(), Some(work)));
            inode.writes.update(|writes| writes + 1);
            let outcome = fs.open_to_write(inode.ino, intent).await;
            granted.into_iter().for_each(|granted| granted.ended(&outcome, inode.key()));
            let (id, opened) = outcome?;
            if intent.truncates {
                inode.size.set(0);
            }
            Ok(self.describe(process, inode.clone(), Some(id), opened, intent.appends))
        };
        let outcome = with_retry(open).await;
        self.change_process(process, |maker| maker.making = None);
        self.log(format!("open {path} for work {work}, {:?}", (intent.truncates, intent.appends)), outcome)
    }

    /// Without a process, the kernel writes back a mapping.
    pub async fn write(
        &self,
        process: Option<u32>,
        file: &Description,
        offset: u64,
        bytes: &[u8],
        work: u32,
    ) -> Result<()> {
        let (fs, inode) = (&self.kernel().fs, &file.inode);
        let _lock = inode.lock.write().await;
        let offset = if file.appends { inode.size.get() } else { offset };
        let origin = match (process, file.writer) {
            (Some(process), Some(open)) => {
                Origin::Descriptor { open, thread: self.thread(process), appends: file.appends }
            }
            _ => Origin::Mapping,
        };
        let granted = (offset < inode.size.get()).then(|| self.grant(inode.key(), Some(work)));
        inode.writes.update(|writes| writes + 1);
        let outcome = match (process, inode.backing.borrow().clone()) {
            (None, Some(backing)) => {
                Some(backing.downcast_ref::<std::fs::File>().unwrap().write_all_at(bytes, offset).map_err(Error::from))
            }
            _ => fs.write_now(inode.ino, offset, bytes, origin),
        };
        let outcome =
            if let Some(outcome) = outcome { outcome } else { fs.write(inode.ino, offset, bytes, origin).await };
        granted.into_iter().for_each(|granted| granted.ended(&outcome, inode.key()));
        if outcome.is_ok() {
            inode.size.update(|size| size.max(offset + bytes.len() as u64));
        }
        self.log(format!("write {} at {offset}", inode.key()), outcome)
    }

    pub async fn resize(&self, process: u32, file: &Description, size: u64, work: u32) -> Result<()> {
        let inode = &file.inode;
        let _lock = inode.lock.write().await;
        let granted = self.grant(inode.key(), Some(work));
        inode.writes.update(|writes| writes + 1);
        let outcome = self.kernel().fs.truncate_open(inode.ino, file.writer.unwrap(), self.thread(process), size).await;
        granted.ended(&outcome, inode.key());
        if outcome.is_ok() {
            inode.size.set(size);
        }
        self.log(format!("resize {} to {size}", inode.key()), outcome)
    }

    pub async fn sync(&self, file: &Description) -> Result<()> {
        let outcome = self.kernel().fs.sync(file.inode.ino).await;
        self.log(format!("sync {}", file.inode.key()), outcome)
    }

    pub async fn read(&self, file: &Description, offset: u64, length: usize) -> Result<Vec<u8>> {
        if let Some(backing) = file.inode.backing.borrow().as_ref().filter(|_| file.passes_through) {
            let mut bytes = vec![0; length];
            let read = backing.downcast_ref::<std::fs::File>().unwrap().read_at(&mut bytes, offset)?;
            return Ok(bytes[..read].to_vec());
        }
        let outcome = self.kernel().fs.read(file.inode.ino, offset..offset + length as u64, Route::Direct).await;
        self.log(format!("read {} at {offset}", file.inode.key()), outcome.map(|parts| parts.concat()))
    }
}

pub fn intent(access: Access, truncates: bool, appends: bool) -> Intent {
    Intent { thread: 0, access, truncates, appends }
}
