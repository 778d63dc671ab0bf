//! One machine: its disk, and the daemons that run on it one after another.

use std::cell::{Cell, RefCell};
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use feedfs_core::Settings;
use feedfs_core::fs::{Fs, Kernel as Abilities, Surroundings};
use feedfs_store::Connection;
use parking_lot::Mutex;

use crate::calls::System;
use crate::host::Host;
use crate::kernel::Kernel;
use crate::store::{Bucket, Link};

pub struct Machine {
    pub number: usize,
    pub host: Arc<Host>,
    pub bucket: Arc<Mutex<Bucket>>,
    pub settings: Settings,
    pub is_alone: bool,
    pub home: PathBuf,
    /// How many daemons have crashed.
    pub crashes: Cell<u32>,
    pub running: RefCell<Option<(Rc<System>, Arc<Link>)>>,
}

pub fn files_below(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> =
        paths.flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

impl Machine {
    pub fn disk(&self) -> PathBuf {
        self.home.join(self.crashes.get().to_string())
    }

    pub fn system(&self) -> Rc<System> {
        self.running.borrow().as_ref().expect("it is mounted").0.clone()
    }

    pub fn link(&self) -> Arc<Link> {
        self.running.borrow().as_ref().expect("it is mounted").1.clone()
    }

    pub async fn mount(&self) {
        let capabilities = self.bucket.lock().capabilities();
        let link = Arc::new(Link {
            bucket: self.bucket.clone(),
            machine: self.number,
            connection: Connection {
                location: "memory".into(),
                identity: "simulation".into(),
                ..Connection::default()
            },
            capabilities,
            is_cut: false.into(),
            changes_until_crash: u64::MAX.into(),
            crash: Default::default(),
            seen: Default::default(),
        });
        let ledger = self.bucket.lock().ledger.clone();
        ledger.lock().log(format!("m{} mounts", self.number));
        let settings = Settings {
            cache_dirs: vec![self.disk().join("cache")],
            staging_dir: self.disk().join("staging"),
            ..self.settings.clone()
        };
        let surroundings = Surroundings { processes: self.host.clone(), disk: self.host.clone() };
        let fs = Fs::new(link.clone(), None, "", settings, surroundings).await.unwrap();
        fs.set_kernel(Abilities { passthrough: true, no_open: false, direct_mmap: true });
        let kernel = Kernel::new(fs, self.is_alone, ledger);
        let system = System {
            machine: self.number,
            kernel,
            host: self.host.clone(),
            is_bulk: self.settings.write_back == ["*"],
            is_dead: false.into(),
            is_stopping: false.into(),
            renames: RefCell::default(),
        };
        self.running.replace(Some((Rc::new(system), link)));
    }

    /// The daemon's tasks cannot be stopped, so they are cut off instead: from the bucket, and from the disk, of which
    /// the next daemon gets a copy.
    pub fn crash(&self) {
        let (system, link) = self.running.take().expect("it is mounted");
        system.kernel.ledger.lock().log(format!("m{} has lost its daemon", self.number));
        system.is_dead.set(true);
        link.is_cut.store(true, Relaxed);
        self.host.0.lock().processes.clear();
        let old = self.disk();
        self.crashes.update(|crashes| crashes + 1);
        for file in files_below(&old) {
            let copy = self.disk().join(file.strip_prefix(&old).unwrap());
            fs::create_dir_all(copy.parent().unwrap()).unwrap();
            fs::copy(file, copy).unwrap();
        }
    }

    /// Its process then ends, which frees its locks.
    pub async fn unmount(&self) {
        self.system().kernel.fs.close(false).await;
        self.crash();
    }
}
