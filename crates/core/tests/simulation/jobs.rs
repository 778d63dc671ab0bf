//! What programs do: save, log, patch, read and rename, in the ways that real ones do, and get killed halfway.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use feedfs_core::fs::{Access, Fate};
use feedfs_core::{Error, Result};
use tokio::time::sleep;

use crate::calls::{Calls, Description, intent};
use crate::kernel::Inode;
use crate::ledger::Work;
use crate::records::{Form, Scale};

const KILLED: Fate = Fate::Killed { is_fork: false, was_dismissed: false };
const DISMISSED: Fate = Fate::Killed { is_fork: true, was_dismissed: true };
pub const WRITE_BACK: &str = "*.back";

/// The names that a run's jobs choose from. They are few, so that jobs collide.
pub struct Names {
    pub folders: Vec<&'static str>,
    pub files: Vec<&'static str>,
}

impl Names {
    pub fn folder(&self) -> &'static str {
        self.folders[fastrand::usize(..self.folders.len())]
    }

    pub fn file(&self) -> String {
        let name = self.files[fastrand::usize(..self.files.len())];
        if fastrand::u8(..4) == 0 { name.into() } else { format!("{}/{name}", self.folder()) }
    }
}

async fn pause() {
    sleep(Duration::from_millis(fastrand::u64(..[3, 40, 400][fastrand::usize(..3)]))).await;
}

/// One file that a job is writing.
struct Writing {
    work: u32,
    form: Form,
    inode: Option<Rc<Inode>>,
    /// The file, once it is only mapped, and how many records are in dirty pages.
    mapping: Option<(Rc<Description>, u32)>,
    has_failed: bool,
    is_acknowledged: bool,
}

pub struct Job {
    pub calls: Calls,
    scale: Scale,
    writing: RefCell<Option<Writing>>,
}

impl Job {
    pub fn new(calls: Calls) -> Self {
        let scale = calls.system.kernel.ledger.lock().scale;
        Self { calls, scale, writing: RefCell::default() }
    }

    fn with<T>(&self, visit: impl FnOnce(&mut Writing, &mut Work) -> T) -> T {
        let mut writing = self.writing.borrow_mut();
        let writing = writing.as_mut().expect("the job is writing");
        let mut ledger = self.calls.system.kernel.ledger.lock();
        visit(writing, ledger.work(writing.work))
    }

    fn work(&self) -> u32 {
        self.with(|writing, _| writing.work)
    }

    fn count(&self, what: &'static str) {
        self.calls.system.kernel.ledger.lock().count(what);
    }

    /// Runs a program in a new process, which is perhaps killed in the middle of it.
    pub async fn run(&self, kill_share: f64, program: impl AsyncFnOnce(u32) -> Result<()>) {
        let process = self.calls.spawn(None);
        let lifetime = match fastrand::f64() < kill_share {
            true => Duration::from_millis(fastrand::u64(..[60, 400, 3000][fastrand::usize(..3)])),
            false => Duration::MAX,
        };
        let outcome = tokio::time::timeout(lifetime, program(process)).await;
        let is_plain = matches!(
            outcome,
            Ok(Ok(()) | Err(Error::NotFound | Error::Exists | Error::NotEmpty | Error::Invalid | Error::WriterKilled))
        );
        // A name that is replaced twice during one open makes that fail on any file system that the kernel caches.
        if let Ok(Err(error)) = &outcome
            && self.calls.system.kernel.is_alone
            && !is_plain
            && !self.calls.system.kernel.is_hazy.get()
            && !matches!(error, Error::Stale)
        {
            self.calls
                .system
                .kernel
                .ledger
                .lock()
                .violation(format!("{} failed for no reason: {error}", self.calls.name));
        }
        if outcome.is_err() {
            self.count("jobs killed");
        }
        // A program that has met an error may be in no state to close its file properly.
        self.end(if matches!(outcome, Ok(Ok(()))) { Fate::Exited } else { KILLED }).await;
    }

    async fn end(&self, fate: Fate) {
        let mut living = self.calls.living();
        for process in &living {
            self.calls.change_process(*process, |dying| dying.fate = fate);
        }
        let mapping = self.writing.borrow_mut().as_mut().and_then(|writing| writing.mapping.take());
        if let Some((file, dirty)) = mapping {
            let _ = self.write_back(&file, dirty).await;
        }
        fastrand::shuffle(&mut living);
        for process in living {
            self.calls.exit(process, fate).await;
        }
        let Some(writing) = self.writing.take() else { return };
        let kernel = &self.calls.system.kernel;
        for inode in kernel.inodes().iter().filter(|inode| inode.writers.borrow().contains(&writing.work)) {
            if !writing.is_acknowledged {
                kernel.taint(inode);
            }
            inode.writers.borrow_mut().retain(|work| *work != writing.work);
        }
    }

    /// Does one thing at random.
    pub async fn choose(&self, process: u32, names: &Names) -> Result<()> {
        let (path, other) = (names.file(), names.file());
        let choice = fastrand::u8(..24);
        if choice <= 12 && fastrand::u8(..8) == 0 {
            // Someone has it open from the cache, perhaps with passthrough, while it is written.
            let reader = self.calls.spawn(None);
            self.read(reader, &path).await?;
            self.calls.open(reader, &path).await?;
        }
        match choice {
            0..=2 => self.save(process, &path).await,
            3 | 4 => self.save_then_rename(process, &path).await,
            5 | 6 => self.redirect(process, &path).await,
            7 => self.hand_over(process, &path).await,
            8 => self.map(process, &path).await,
            9..=11 => self.log(process, &path).await,
            12 => self.patch(process, &path).await,
            13..=16 => self.read(process, &path).await.map(drop),
            17 | 18 => self.calls.rename(process, &path, &other).await,
            19 | 20 => self.calls.rename(process, names.folder(), names.folder()).await,
            21 if fastrand::bool() => self.calls.unlink(process, names.folder()).await,
            21 => self.calls.unlink(process, &path).await,
            22 => self.calls.make_folder(process, names.folder()).await,
            _ => self.calls.list(process, if fastrand::bool() { "" } else { names.folder() }).await.map(drop),
        }
    }

    async fn begin(
        &self,
        process: u32,
        path: &str,
        form: Form,
        intent: feedfs_core::fs::Intent,
    ) -> Result<Rc<Description>> {
        let is_fragile = form != Form::Lines && !intent.appends;
        let work = self.calls.system.kernel.ledger.lock().begin_work(self.calls.system.machine, is_fragile);
        self.writing.replace(Some(Writing {
            work,
            form,
            inode: None,
            mapping: None,
            has_failed: false,
            is_acknowledged: false,
        }));
        let file = self.calls.open_to_write(process, path, work, intent).await?;
        self.with(|writing, _| writing.inode = Some(file.inode.clone()));
        Ok(file)
    }

    async fn begin_rewrite(&self, process: u32, path: &str) -> Result<Rc<Description>> {
        let form = if self.scale.0 == Scale::SMALL.0 && fastrand::u8(..4) == 0 { Form::Json } else { Form::Binary };
        self.begin(
            process,
            path,
            form,
            intent(if fastrand::bool() { Access::Write } else { Access::ReadWrite }, true, false),
        )
        .await
    }

    /// Writes the work's next records, the first at the record `place` of the file.
    async fn write_at(&self, process: Option<u32>, file: &Description, place: u32, count: u32) -> Result<()> {
        let (work, form, first) = self.with(|writing, work| (writing.work, writing.form, work.written));
        let bytes: Vec<_> = (first..first + count).map(|index| self.scale.encode(form, (work, index))).collect();
        let outcome =
            self.calls.write(process, file, u64::from(place) * self.scale.0 as u64, &bytes.concat(), work).await;
        self.with(|writing, work| match outcome {
            Ok(()) => work.written += count,
            Err(_) => writing.has_failed = true,
        });
        outcome
    }

    /// Some programs ignore a failed write.
    async fn write_some(&self, process: u32, file: &Description) -> Result<()> {
        for _ in 0..fastrand::u8(1..5) {
            let outcome =
                self.write_at(Some(process), file, self.with(|_, work| work.written), fastrand::u32(1..8)).await;
            if outcome.is_err() {
                return if fastrand::bool() && matches!(outcome, Err(Error::DiskFull)) { Ok(()) } else { outcome };
            }
            pause().await;
        }
        Ok(())
    }

    fn vouch(&self) {
        self.with(|writing, work| {
            if !writing.has_failed {
                work.vouched = work.written;
                work.may_be_blank |= work.written == 0;
            }
        });
    }

    /// Makes the call that ends the file, and holds the file system to its answer.
    async fn finish(&self, may_defer: bool, call: impl Future<Output = Result<()>>) -> Result<()> {
        self.vouch();
        let inode = self.with(|writing, _| writing.inode.clone().unwrap());
        let mut keys = vec![inode.key()];
        // A file that was taken over from the cache has no path, and so does not outlast the daemon.
        let has_path = inode.backing.borrow().is_none();
        let outcome = call.await;
        keys.push(inode.key());
        let system = &self.calls.system;
        let is_deferred =
            may_defer && (system.is_bulk || self.with(|_, work| work.keys.iter().any(|key| key.ends_with(".back"))));
        let is_whole = self.with(|writing, work| !writing.has_failed && !work.is_excused);
        let is_refused = outcome.as_ref().is_err_and(|error| matches!(error, Error::Store(_)));
        if (outcome.is_ok() && is_deferred) || (is_refused && is_whole && has_path) {
            self.with(|_, work| (work.owed, work.was_refused) = (work.written, is_refused));
        }
        if outcome.is_ok() && !is_deferred {
            // A file that was only emptied may wait for its release.
            self.with(|writing, work| writing.is_acknowledged = !writing.has_failed && work.written > 0);
            // If it has been renamed, a sync or another's close may have published it under an earlier name.
            let is_sure = !system.kernel.is_hazy.get() && self.with(|_, work| work.is_fragile && !work.is_excused);
            let work = self.work();
            system.kernel.ledger.lock().expect_stored(work, is_sure.then_some(&keys), "its close or sync succeeded");
        }
        outcome
    }

    async fn close(&self, process: u32) -> Result<()> {
        if fastrand::u8(..4) > 0 {
            return self.finish(true, self.calls.close(process)).await;
        }
        let exit = async { if self.calls.exit(process, Fate::Exited).await { Ok(()) } else { Err(Error::NotFound) } };
        self.finish(true, exit).await
    }

    /// A checkpoint, beside workers that were forked while it was open.
    async fn save(&self, process: u32, path: &str) -> Result<()> {
        let file = self.begin_rewrite(process, path).await?;
        let worker = (fastrand::u8(..3) == 0).then(|| self.calls.spawn(Some(process)));
        if fastrand::u8(..12) > 0 || worker.is_some() {
            self.write_some(process, &file).await?;
        }
        if fastrand::u8(..5) == 0 && self.calls.system.host.0.lock().may_trace {
            // As numpy's `tofile` does.
            self.calls.dup(process, &file);
            self.calls.close(process).await?;
            self.write_some(process, &file).await?;
        }
        if fastrand::u8(..5) == 0 {
            self.finish(false, self.calls.sync(&file)).await?;
            self.with(|writing, _| writing.is_acknowledged = false);
            self.write_some(process, &file).await?;
        }
        if let Some(worker) = worker.filter(|_| fastrand::bool()) {
            self.calls.exit(worker, if fastrand::bool() { DISMISSED } else { Fate::Exited }).await;
        }
        drop(file);
        self.close(process).await
    }

    pub async fn save_then_rename(&self, process: u32, path: &str) -> Result<()> {
        let temporary = format!("{path}.{}", fastrand::u8(..3));
        let file = self.begin_rewrite(process, &temporary).await?;
        self.write_some(process, &file).await?;
        drop(file);
        if fastrand::bool() {
            self.calls.rename(process, &temporary, path).await?;
            return self.close(process).await;
        }
        self.finish(true, self.calls.close(process)).await?;
        self.calls.rename(process, &temporary, path).await
    }

    /// `(a; b) > path`, where a command may be killed while the shell lives on.
    async fn redirect(&self, shell: u32, path: &str) -> Result<()> {
        let file = self.begin_rewrite(shell, path).await?;
        self.calls.dup(shell, &file);
        self.calls.close(shell).await?;
        for _ in 0..fastrand::u8(1..3) {
            let command = self.calls.spawn(Some(shell));
            self.write_some(command, &file).await?;
            let is_killed = fastrand::u8(..6) == 0;
            self.with(|writing, _| writing.has_failed |= is_killed);
            self.calls.exit(command, if is_killed { KILLED } else { Fate::Exited }).await;
        }
        drop(file);
        self.close(shell).await
    }

    /// `Popen(stdout=f)`, and then `f.close()`.
    async fn hand_over(&self, parent: u32, path: &str) -> Result<()> {
        let file = self.begin_rewrite(parent, path).await?;
        let child = self.calls.spawn(Some(parent));
        self.calls.close(parent).await?;
        self.write_some(child, &file).await?;
        drop(file);
        if self.calls.system.host.0.lock().may_trace {
            return self.close(child).await;
        }
        // The daemon cannot know that the parent has let go, and so publishes at the release.
        self.vouch();
        self.calls.close(child).await
    }

    /// Gives the file its size, maps it, closes it, and only then fills it.
    async fn map(&self, process: u32, path: &str) -> Result<()> {
        let file = self.begin(process, path, Form::Binary, intent(Access::ReadWrite, true, false)).await?;
        let total = fastrand::u32(1..12);
        self.calls.resize(process, &file, u64::from(total) * self.scale.0 as u64, self.work()).await?;
        self.calls.change_process(process, |mapper| mapper.mapped = Some(file.inode.ino));
        // Its pages reach the daemon's own file unseen, so nothing tells of its death.
        self.with(|_, work| work.is_excused |= file.inode.backing.borrow().is_some());
        self.with(|writing, _| writing.mapping = Some((file.clone(), 0)));
        self.calls.close(process).await?;
        for dirty in 1..=total {
            pause().await;
            self.with(|writing, _| writing.mapping = Some((file.clone(), dirty)));
        }
        self.with(|_, work| work.vouched = total);
        self.write_back(&file, total).await?;
        self.with(|writing, _| writing.mapping = None);
        self.calls.change_process(process, |mapper| mapper.mapped = None);
        if fastrand::bool() { self.finish(false, self.calls.sync(&file)).await } else { Ok(()) }
    }

    async fn write_back(&self, file: &Description, records: u32) -> Result<()> {
        // The kernel drops the pages that another's truncation has cut off.
        let records = records.min((file.inode.size.get() / self.scale.0 as u64) as u32);
        if records == 0 || self.with(|_, work| work.written) > 0 {
            Ok(())
        } else {
            self.write_at(None, file, 0, records).await
        }
    }

    async fn log(&self, process: u32, path: &str) -> Result<()> {
        let appends = self.scale.0 != Scale::SMALL.0 || fastrand::bool();
        let form = if appends && fastrand::bool() { Form::Binary } else { Form::Lines };
        let file = self.begin(process, path, form, intent(Access::Write, !appends, appends)).await?;
        let system = &self.calls.system;
        for _ in 0..fastrand::u8(1..6) {
            self.write_at(Some(process), &file, self.with(|_, work| work.written), fastrand::u32(1..4)).await?;
            // Without room for its note, or in a file that has no path, a log does not outlast the daemon.
            let is_safe = !system.host.0.lock().was_ever_full && file.inode.backing.borrow().is_none();
            let is_own = self.with(|_, work| !work.is_excused && work.keys.len() == 1) && !file.inode.is_tainted.get();
            self.with(|_, work| work.owed = if is_safe && is_own { work.written } else { 0 });
            if fastrand::u8(..8) > 0 {
                pause().await;
                continue;
            }
            sleep(Duration::from_secs(10)).await;
            if system.kernel.is_alone && is_own && self.with(|_, work| !work.is_excused && work.keys.len() == 1) {
                let work = self.work();
                system.kernel.ledger.lock().expect_stored(work, None, "it is a log, and 10 s old");
            }
        }
        drop(file);
        self.close(process).await
    }

    async fn patch(&self, process: u32, path: &str) -> Result<()> {
        let file = self.begin(process, path, Form::Binary, intent(Access::ReadWrite, false, false)).await?;
        let place = fastrand::u32(..12);
        self.write_at(Some(process), &file, place, 1).await?;
        let read = self.calls.read(&file, u64::from(place) * self.scale.0 as u64, self.scale.0).await?;
        if self.with(|_, work| !work.is_excused) && read != self.scale.encode(Form::Binary, (self.work(), 0)) {
            self.calls.system.kernel.ledger.lock().violation(format!("{} did not read its own write", self.calls.name));
        }
        drop(file);
        self.close(process).await
    }

    /// Reads a whole file, with pauses in which it may be replaced.
    pub async fn read(&self, process: u32, path: &str) -> Result<Vec<u8>> {
        let file = self.calls.open(process, path).await?;
        let inode = &file.inode;
        let (writes, was_idle) = (inode.writes.get(), inode.writers.borrow().is_empty());
        let (mut bytes, length) = (Vec::new(), self.scale.0 * fastrand::usize(1..9));
        loop {
            let outcome = self.calls.read(&file, bytes.len() as u64, length).await;
            if outcome.is_err() && self.calls.system.kernel.is_alone && !inode.is_tainted.get() {
                self.calls
                    .system
                    .kernel
                    .ledger
                    .lock()
                    .violation(format!("the mount's own changes broke a reader of {path}"));
            }
            let piece = outcome?;
            if piece.is_empty() {
                break;
            }
            bytes.extend(piece);
            pause().await;
        }
        let ledger = &self.calls.system.kernel.ledger;
        // Its own machine's writes show at once, as on a local disk, and need never reach the bucket.
        if was_idle && inode.writes.get() == writes && !inode.is_tainted.get() {
            ledger.lock().expect_one_version(&bytes, path);
        } else if !self.calls.system.host.0.lock().was_ever_full {
            // Otherwise a write that failed halfway may have left half a record, in a file that is never published.
            ledger.lock().decode(&bytes, path);
        }
        self.calls.close(process).await.map(|()| bytes)
    }
}
