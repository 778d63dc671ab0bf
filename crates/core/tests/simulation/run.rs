//! One run: its circumstances, which the seed chooses, its storm of jobs and faults, and the checks after it.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use feedfs_core::{CacheSize, Limits, Recovered, Settings, Time, Ttl};
use feedfs_store::HIDDEN;
use futures::future::{join, join_all};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::calls::{Calls, System};
use crate::host::Host;
use crate::jobs::{Job, Names, WRITE_BACK};
use crate::ledger::{self, Ledger};
use crate::machine::{Machine, files_below};
use crate::ranks::{self, Team};
use crate::records::{Form, Records, Scale};
use crate::store::{Bucket, Cloud, PATIENCE, Weather, is_in_ledger};

/// By then every delay, retry and lingering file is over.
const AFTERMATH: Duration = Duration::from_secs(90);
const IDLE: Duration = Duration::from_secs(25);
const LONGEST_RUN: Duration = Duration::from_secs(3600);

fn one_of<T: Copy>(choices: &[T]) -> T {
    choices[fastrand::usize(..choices.len())]
}

fn millis(most: u64) -> Duration {
    Duration::from_millis(fastrand::u64(..most))
}

pub struct Run {
    ledger: ledger::Shared,
    bucket: Arc<Mutex<Bucket>>,
    machines: Vec<Machine>,
    names: Names,
    has_faults: bool,
    kill_share: f64,
    unseen_share: f64,
    /// Every machine begins by renaming the same folder, as ranks do after a barrier.
    has_rivals: bool,
    /// Set if the machines also run the ranks of one job.
    team: Option<Team>,
}

impl Run {
    pub fn new(home: &Path, is_verbose: bool) -> Self {
        Time::set(Time(1_800_000_000_000_000));
        let scale = if fastrand::u8(..100) == 0 { Scale::LARGE } else { Scale::SMALL };
        let ledger = Ledger::new(scale, is_verbose);
        let part_size = scale.0 * one_of(&[2, 8, 8]);
        let bucket = Arc::new(Mutex::new(Bucket {
            cloud: one_of(&[Cloud::S3, Cloud::S3, Cloud::Google, Cloud::Plain]),
            page_size: one_of(&[2, 1000]),
            smallest_part: part_size * 5 / 8,
            says_it_enforces: fastrand::bool(),
            has_copies: fastrand::bool(),
            weather: Weather::default(),
            objects: BTreeMap::new(),
            uploads: BTreeMap::new(),
            requests: 0,
            has_late_temporary: false,
            ledger: ledger.clone(),
        }));
        // With one mount and no faults, no call has an excuse, and the checks are strictest.
        let is_alone = fastrand::u8(..5) == 0;
        let has_faults = !is_alone && fastrand::u8(..4) > 0;
        let machine = |number: usize| {
            let host = Arc::new(Host::default());
            host.0.lock().may_trace = fastrand::u8(..5) > 0;
            let ttl = one_of(&[0, 2, 60, if is_alone { Ttl::FOREVER.0.as_secs() } else { 60 }]);
            let settings = Settings {
                cache_size: CacheSize::Bytes(one_of(&[0, 3 * (4096 + 12 * scale.0 as u64), 1 << 27])),
                ttl: Ttl(Duration::from_secs(ttl)),
                is_close_to_open: ttl == 60 && fastrand::u8(..4) > 0,
                write_back: vec![WRITE_BACK.into()],
                part_size: part_size as u64,
                index_size: one_of(&[1000, 1 << 30, 1 << 30]),
                // With no RAM to speak of, every cached file is passed through.
                limits: Limits { memory: one_of(&[1, 1 << 40, 1 << 40]), ..Limits::new(1 << 30, 4096) },
                patience: PATIENCE,
                ..Settings::default()
            };
            let (bucket, home) = (bucket.clone(), home.join(number.to_string()));
            Machine { number, host, bucket, settings, is_alone, home, crashes: 0.into(), running: None.into() }
        };
        let mut machines: Vec<_> = (0..if is_alone { 1 } else { fastrand::usize(2..=3) }).map(machine).collect();
        let mut names = Names {
            folders: ["d", "e", "f", "d/s"][..fastrand::usize(2..=4)].into(),
            files: ["a", "b", "c.back", "g", "h"][..fastrand::usize(1..=5)].into(),
        };
        let kill_share = one_of(&[0.0, 0.1, 0.4]);
        let unseen_share = one_of(&[0.0, 0.0, 0.1]);
        let has_rivals = fastrand::u8(..5) == 0;
        let team = (fastrand::u8(..3) == 0).then(|| Team::new(has_faults));
        // Ranks count on seeing each other's closes. This draws no number, which would change the seeds that are tests.
        if team.is_none() && fastrand::Rng::with_seed(fastrand::get_seed()).u8(..4) == 0 {
            machines.iter_mut().take(2).for_each(|machine| machine.settings.write_back = vec!["*".into()]);
            names.files.push("_SUCCESS");
        }
        Self { ledger, bucket, machines, names, has_faults, kill_share, unseen_share, has_rivals, team }
    }

    pub fn ledger(&self) -> ledger::Shared {
        self.ledger.clone()
    }

    fn violation(&self, what: String) {
        self.ledger.lock().violation(what);
    }

    pub async fn go(&self) {
        if timeout(LONGEST_RUN, self.storm_and_calm()).await.is_err() {
            self.violation("something never ended".into());
        }
        for system in self.machines.iter().filter_map(|machine| machine.running.take()) {
            system.0.is_dead.set(true);
        }
    }

    async fn storm_and_calm(&self) {
        self.fill_bucket();
        self.team.iter().for_each(|_| ranks::prepare(&mut self.bucket.lock()));
        join_all(self.machines.iter().map(Machine::mount)).await;
        tokio::select! {
            biased;
            _ = join_all(self.machines.iter().map(|machine| self.live(machine))) => {}
            () = self.trouble() => {}
        }
        self.bucket.lock().weather = Weather::default();
        for machine in &self.machines {
            let mut host = machine.host.0.lock();
            (host.is_full, host.blindness) = (false, 0.0);
        }
        sleep(AFTERMATH).await;
        let requests = self.bucket.lock().requests;
        sleep(IDLE).await;
        if self.bucket.lock().requests != requests {
            self.violation("an idle mount sent requests".into());
        }
        for machine in &self.machines {
            self.check_view(machine).await;
            self.check_for_leaks(machine).await;
        }
        self.check_what_is_left().await;
    }

    fn fill_bucket(&self) {
        let mut bucket = self.bucket.lock();
        if fastrand::bool() {
            bucket.store("d/", Default::default(), None, 0, None);
        }
        for key in ["d/a".into()].into_iter().chain((0..fastrand::u8(..6)).map(|_| self.names.file())) {
            let (scale, work) = {
                let mut ledger = self.ledger.lock();
                (ledger.scale, ledger.begin_work(usize::MAX, false))
            };
            let records: Vec<_> =
                (0..fastrand::u32(1..45)).map(|index| scale.encode(Form::Binary, (work, index))).collect();
            if !bucket.objects.contains_key(&key) {
                bucket.store(&key, records.concat().into(), None, 0, None);
            }
        }
    }

    /// Runs a machine's jobs, in a few rounds of which each may end its daemon.
    async fn live(&self, machine: &Machine) {
        for round in 0..fastrand::u8(1..=3) {
            let system = machine.system();
            let lanes = (0..fastrand::u8(1..=4)).map(|lane| self.lane(&system, format!("{round}.{lane}")));
            let ranks = self
                .team
                .iter()
                .flat_map(|team| (0..fastrand::u8(1..=2)).map(|_| team.run_rank(machine, self.kill_share)));
            let mut jobs = Box::pin(join(join_all(lanes), join_all(ranks)));
            let link = machine.link();
            let fault = if self.has_faults { fastrand::u8(..6) } else { u8::MAX };
            link.changes_until_crash.store(if fault == 0 { fastrand::u64(1..25) } else { u64::MAX }, Relaxed);
            let ending = async {
                match fault {
                    0 => link.crash.notified().await,
                    1 => sleep(millis(3000)).await,
                    2 => {
                        sleep(millis(3000)).await;
                        self.ledger.lock().log(format!("m{} is told to stop", machine.number));
                        system.is_stopping.set(true);
                        system.kernel.fs.close(true).await;
                    }
                    _ => std::future::pending().await,
                }
            };
            let has_ended = tokio::select! {
                biased;
                () = ending => true,
                _ = &mut jobs => fault == 2,
            };
            link.changes_until_crash.store(u64::MAX, Relaxed);
            if has_ended {
                self.ledger.lock().count("daemons lost");
                machine.crash();
                drop(jobs);
                // Whatever it had sent has landed by the time that the next one starts.
                sleep(PATIENCE / 2).await;
                machine.mount().await;
            }
        }
    }

    async fn lane(&self, system: &Rc<System>, name: String) {
        if self.has_rivals && name == "0.0" {
            sleep(millis(150)).await;
            let job = Job::new(Calls::new(system.clone(), "a rival".into(), false));
            job.run(self.kill_share, async |process| job.calls.rename(process, "d", "done").await).await;
        }
        if fastrand::u16(..1000) == 0 {
            return self.keep_status_file(system, name).await;
        }
        for step in 0..fastrand::u8(1..=6) {
            let calls = Calls::new(system.clone(), format!("job {name}.{step}"), fastrand::f64() < self.unseen_share);
            let job = Job::new(calls);
            job.run(self.kill_share, async |process| job.choose(process, &self.names).await).await;
            if fastrand::u8(..3) == 0 {
                system.kernel.reclaim(fastrand::f64());
            }
        }
    }

    /// Replaces and reads one file so often that the prefetcher takes its folder for a dataset.
    async fn keep_status_file(&self, system: &Rc<System>, name: String) {
        for step in 0..150 {
            let job = Job::new(Calls::new(system.clone(), format!("job {name}.{step}"), false));
            job.run(0.0, async |process| job.save_then_rename(process, "d/a").await).await;
            job.run(0.0, async |process| job.read(process, "d/a").await.map(drop)).await;
        }
        let job = Job::new(Calls::new(system.clone(), format!("job {name}"), false));
        job.run(0.0, async |process| job.calls.rename(process, "d", "f").await).await;
    }

    /// Changes the weather and fills disks, for ever.
    async fn trouble(&self) {
        if !self.has_faults {
            return std::future::pending().await;
        }
        let share = || one_of(&[0.0, 0.0, 0.03, 0.2]);
        let usual = Weather {
            throttled: share(),
            denied: share() / 4.0,
            lost_reply: share(),
            slow: share(),
            straggler: share() / 4.0,
            ..Weather::default()
        };
        loop {
            self.bucket.lock().weather = usual;
            sleep(millis(4000)).await;
            let host = &self.machines[fastrand::usize(..self.machines.len())].host;
            let fault = fastrand::u8(..7);
            self.ledger.lock().log(format!("fault {fault} begins"));
            match fault {
                0 => self.bucket.lock().weather.is_outage = true,
                1 => self.bucket.lock().weather.denies_deletion = true,
                2 => host.0.lock().is_full = true,
                3 => host.0.lock().blindness = one_of(&[0.3, 1.0]),
                _ => {}
            }
            sleep(millis(one_of(&[500, 3000, 15_000]))).await;
            let mut host = host.0.lock();
            (host.is_full, host.blindness) = (false, 0.0);
        }
    }

    /// Once the TTL has passed, a mount shows just what the bucket holds.
    async fn check_view(&self, machine: &Machine) {
        let job = Job::new(Calls::new(machine.system(), "the last look".into(), false));
        let process = job.calls.spawn(None);
        let mut seen = BTreeMap::new();
        let mut folders = vec![String::new()];
        while let Some(folder) = folders.pop() {
            let names = job.calls.list(process, folder.trim_end_matches('/')).await;
            for (name, is_folder) in names
                .inspect_err(|error| self.violation(format!("listing {folder} failed: {error}")))
                .unwrap_or_default()
            {
                if is_folder {
                    folders.push(format!("{folder}{name}/"));
                } else if !folder.starts_with(ranks::FOLDER) {
                    let key = format!("{folder}{name}");
                    seen.insert(key.clone(), job.read(process, &key).await.ok());
                }
            }
        }
        let bucket = self.bucket.lock();
        let files = bucket.objects.iter().filter(|(key, _)| is_in_ledger(key));
        let stored: BTreeMap<_, _> = files.map(|(key, object)| (key.clone(), Some(object.bytes.to_vec()))).collect();
        if let Some(key) = stored.keys().chain(seen.keys()).find(|key| stored.get(*key) != seen.get(*key)) {
            self.violation(format!("m{} does not show {key} as the bucket has it", machine.number));
        }
    }

    async fn check_for_leaks(&self, machine: &Machine) {
        sleep(Duration::from_secs(1)).await;
        let kernel = &machine.system().kernel;
        kernel.forget_all();
        let status = kernel.fs.status().await;
        let left = (status.inode_blocks, status.open_inodes, status.pending_uploads);
        // The one block is the root's.
        if left != (1, 0, 0) {
            self.violation(format!("m{} still has {left:?} blocks of inodes, open inodes and uploads", machine.number));
        }
    }

    /// One more mount on each machine clears up what faults have left. After that, only kept files may remain.
    async fn check_what_is_left(&self) {
        let mut kept = Records::new();
        for machine in &self.machines {
            machine.unmount().await;
            machine.mount().await;
            machine.unmount().await;
            let staging = machine.disk().join("staging");
            if let Some(file) = files_below(&staging).iter().find(|file| !file.iter().any(|name| name == "recovered")) {
                self.violation(format!("m{} has left {:?} staged", machine.number, file.file_name()));
            }
            for file in Recovered::open(&staging).unwrap().list() {
                if file.key.as_ref().is_some_and(|key| key.starts_with(ranks::FOLDER)) {
                    continue;
                }
                let mut ledger = self.ledger.lock();
                ledger.count("files kept");
                // A write that failed halfway leaves half a record.
                let bytes = std::fs::read(&file.path).unwrap();
                kept.extend(
                    bytes.chunks(ledger.scale.0).filter_map(|record| ledger.scale.decode(record).ok()).flatten(),
                );
            }
        }
        let was_full = self.machines.iter().any(|machine| machine.host.0.lock().was_ever_full);
        let bucket = self.bucket.lock();
        if !was_full && bucket.uploads.values().any(|upload| upload.is_known) {
            self.violation("an upload was neither committed nor aborted".into());
        }
        // A lock whose holder could not delete it stays until the next one takes it.
        let is_left = |key: &String| key.contains(HIDDEN) && !(self.has_faults && key.contains("lock-"));
        if !bucket.has_late_temporary && bucket.objects.keys().any(is_left) {
            self.violation("a temporary object was left in the bucket".into());
        }
        self.team.iter().for_each(|team| team.check_tally(&bucket));
        self.ledger.lock().settle_accounts(&kept);
    }
}
