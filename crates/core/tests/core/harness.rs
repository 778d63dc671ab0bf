use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use feedfs_core::fs::{
    Access as OpenFor, Attributes, Closer, Fate, Found, Fs, Holding, Ino, Intent, Kind, LocalDisk, Maker, OpenId,
    Origin, Processes, Question, Route, Surroundings,
};
use feedfs_core::transfer::tier::Tier;
use feedfs_core::{Error, Result, Settings, Ttl};
use feedfs_sim::{Access, Bucket, Counters, Link, Object, Sim};
use feedfs_store::{Options, Source};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use tempfile::TempDir;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;

pub struct World {
    pub sim: Sim,
    pub cache: TempDir,
    pub staging: TempDir,
    /// The address of a shared cache for new mounts.
    pub shared_cache: Option<String>,
    pub mounts: Mutex<Vec<Weak<Fs>>>,
}

/// Threads are their own processes, and always close a file because they are done with it.
struct Orderly;

impl Processes for Orderly {
    fn inspect(&self, thread: u32) -> Closer {
        Closer::Seen { process: thread, parent: 0, fate: Fate::Running }
    }

    fn holding(&self, _: Question, _: Ino) -> BoxFuture<'static, Option<Holding>> {
        async { Some(Holding::default()) }.boxed()
    }

    fn drops_errors(&self, _: u32) -> bool {
        false
    }

    fn is_renaming(&self, _: u32) -> bool {
        false
    }

    fn is_making(&self, _: u32, _: &str) -> BoxFuture<'static, bool> {
        async { false }.boxed()
    }

    fn is_deleting(&self, _: u32) -> bool {
        false
    }
}

const THREAD: u32 = 1;
pub const MAKER: Maker = Maker { mode: 0o644, uid: 0, gid: 0 };

impl World {
    pub fn new(datasets: &[&str]) -> Self {
        let bucket = Bucket::new(datasets.iter().map(|text| text.parse().unwrap()).collect());
        Self {
            sim: Sim::start(bucket, Link::default(), Access::Anonymous).unwrap(),
            cache: TempDir::new().unwrap(),
            staging: TempDir::new().unwrap(),
            shared_cache: None,
            mounts: Mutex::default(),
        }
    }

    pub fn put(&self, key: &str, bytes: impl AsRef<[u8]>) {
        self.sim.bucket.put(key, Object::new(bytes.as_ref().to_vec()));
    }

    pub fn bytes(&self, key: &str) -> Vec<u8> {
        let object = self.sim.bucket.get(key).unwrap();
        object.bytes(0..object.size)
    }

    pub fn keys(&self, prefix: &str) -> Vec<String> {
        self.sim.bucket.generated_keys().filter(|key| key.starts_with(prefix)).collect()
    }

    /// A mount that fetches only what is read, and never checks a name twice.
    pub async fn mount(&self) -> Mount {
        self.mount_with(|_| {}).await
    }

    pub async fn mount_with(&self, change: impl FnOnce(&mut Settings)) -> Mount {
        self.mount_source("s3://sim", change).await
    }

    pub async fn mount_source(&self, source: &str, change: impl FnOnce(&mut Settings)) -> Mount {
        let source: Source = source.parse().unwrap();
        let options = Options { endpoint_url: Some(self.sim.endpoint()), anonymous: true, ..Options::default() };
        let store = feedfs_store::connect(&source, &options).await.unwrap();
        let cache_dirs = vec![self.cache.path().into()];
        let mut settings = Settings {
            cache_dirs,
            staging_dir: self.staging.path().into(),
            ttl: Ttl::FOREVER,
            is_close_to_open: false,
            prefetch: false,
            ..Settings::default()
        };
        change(&mut settings);
        self.sim.take_counters();
        let tier = self.tier(&settings.cache_scope).await;
        let surroundings = Surroundings { processes: Arc::new(Orderly), disk: Arc::new(LocalDisk) };
        let fs = Fs::new(store, tier, &source.prefix, settings, surroundings).await.unwrap();
        self.mounts.lock().unwrap().push(Arc::downgrade(&fs));
        Mount(fs)
    }

    async fn tier(&self, scope: &str) -> Option<Arc<Tier>> {
        let options = Options { endpoint_url: Some(self.shared_cache.clone()?), anonymous: true, ..Options::default() };
        Some(Tier::connect("s3://sim/tier".parse().unwrap(), options, scope).await.unwrap())
    }

    /// The counts since the last call, once every mount says that it has nothing left to fetch.
    pub async fn settled(&self) -> Counters {
        let mounts: Vec<_> = self.mounts.lock().unwrap().iter().filter_map(Weak::upgrade).collect();
        let fetching = async {
            for mount in mounts {
                while mount.status().await.is_fetching {
                    tokio::time::sleep(Duration::from_millis(2)).await;
                }
            }
        };
        tokio::time::timeout(Duration::from_secs(120), fetching).await.expect("a mount fetches for ever");
        self.sim.take_counters()
    }

    pub async fn check(&self, mount: &Mount, key: &str) {
        assert!(mount.read_all(key).await.unwrap() == self.bytes(key), "{key} has wrong bytes");
    }

    pub async fn epoch(&self, mount: &Mount, keys: &[String]) {
        futures::stream::iter(keys).for_each_concurrent(8, |key| self.check(mount, key)).await;
    }

    pub fn cache_files(&self) -> Vec<PathBuf> {
        files_below(self.cache.path())
    }

    /// The files that hold objects' bytes.
    pub fn data_files(&self) -> Vec<PathBuf> {
        self.cache_files().into_iter().filter(|path| path.file_name().unwrap().len() == 40).collect()
    }
}

pub fn files_below(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] }).collect()
}

pub fn shuffled(keys: &[String], seed: u64) -> Vec<String> {
    let mut keys = keys.to_vec();
    fastrand::Rng::with_seed(seed).shuffle(&mut keys);
    keys
}

pub async fn eventually(what: &str, condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(30), "never happened: {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub struct Mount(Arc<Fs>);

impl Deref for Mount {
    type Target = Arc<Fs>;

    fn deref(&self) -> &Arc<Fs> {
        &self.0
    }
}

/// Makes the calls that the kernel would.
impl Mount {
    pub async fn find(&self, path: &str) -> Result<Attributes> {
        let mut found = self.attributes(Ino::ROOT)?;
        for name in path.split('/').filter(|name| !name.is_empty()) {
            let Found::Node(node) = self.lookup(found.ino, name, THREAD).await? else { return Err(Error::NotFound) };
            found = node.attributes;
        }
        Ok(found)
    }

    pub async fn open_path(&self, path: &str) -> Result<OpenFile> {
        let ino = self.find(path).await?.ino;
        self.prepare_open(ino, THREAD).await?;
        self.open(ino, |_| Err(std::io::ErrorKind::Unsupported.into()))?;
        Ok(OpenFile { fs: self.0.clone(), ino, writer: None })
    }

    pub async fn place(&self, path: &str) -> Result<(Ino, String)> {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        Ok((self.find(folder).await?.ino, name.into()))
    }

    /// Creates the file if it is missing.
    pub async fn open_writer(&self, path: &str, truncates: bool) -> Result<OpenFile> {
        let intent = Intent { thread: THREAD, access: OpenFor::ReadWrite, truncates, appends: false };
        let open = async || match (self.place(path).await?, self.find(path).await) {
            ((folder, name), Err(Error::NotFound)) => {
                self.create(folder, &name, intent, MAKER).await.map(|(node, id, _)| (node.attributes.ino, id))
            }
            (_, found) => {
                let ino = found?.ino;
                self.open_to_write(ino, intent).await.map(|(id, _)| (ino, id))
            }
        };
        let (ino, id) = match open().await {
            Err(Error::Stale) => open().await,
            opened => opened,
        }?;
        Ok(OpenFile { fs: self.0.clone(), ino, writer: Some(id) })
    }

    pub async fn save(&self, path: &str, bytes: &[u8]) -> Result<()> {
        let file = self.open_writer(path, true).await?;
        file.write(0, bytes).await?;
        file.flush().await
    }

    pub async fn rename_path(&self, from: &str, to: &str) -> Result<()> {
        let _ = self.find(to).await;
        self.rename(self.place(from).await?, self.place(to).await?, true).await
    }

    pub async fn read_all(&self, path: &str) -> Result<Vec<u8>> {
        let file = self.open_path(path).await?;
        file.read(0..self.attributes(file.ino)?.size).await
    }

    /// Names, with a "/" after each folder's, and the offset after the last.
    pub async fn page(&self, folder: Ino, handle: u64, mut offset: u64, count: usize) -> (Vec<String>, u64) {
        let mut names = Vec::new();
        self.read_folder(folder, handle, offset, count, THREAD).await.unwrap().hand_over(|name, next, node| {
            let slash = if node.attributes.kind == Kind::Folder { "/" } else { "" };
            names.extend((name != "." && name != "..").then(|| format!("{name}{slash}")));
            offset = next;
            true
        });
        (names, offset)
    }

    pub async fn list(&self, path: &str) -> Vec<String> {
        let ino = self.find(path).await.unwrap().ino;
        let handle = self.open_folder(ino, THREAD).await.unwrap();
        let (mut names, mut offset) = (Vec::new(), 0);
        loop {
            let (page, next) = self.page(ino, handle, offset, 700).await;
            if page.is_empty() {
                self.release_folder(handle);
                return names;
            }
            names.extend(page);
            offset = next;
        }
    }

    pub async fn walk(&self, path: &str) -> Vec<String> {
        let mut keys = Vec::new();
        for name in self.list(path).await {
            let key = format!("{path}{name}");
            keys.extend(if name.ends_with('/') { Box::pin(self.walk(&key)).await } else { vec![key] });
        }
        keys
    }
}

pub struct OpenFile {
    fs: Arc<Fs>,
    pub ino: Ino,
    writer: Option<OpenId>,
}

impl OpenFile {
    fn origin(&self, appends: bool) -> Origin {
        Origin::Descriptor { open: self.writer.unwrap(), thread: THREAD, appends }
    }

    pub async fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        for (offset, chunk) in (offset..).step_by(1 << 20).zip(bytes.chunks(1 << 20)) {
            self.fs.write(self.ino, offset, chunk, self.origin(false)).await?;
        }
        Ok(())
    }

    pub async fn append(&self, bytes: &[u8]) -> Result<()> {
        self.fs.write(self.ino, self.fs.attributes(self.ino)?.size, bytes, self.origin(true)).await
    }

    pub async fn truncate(&self, size: u64) -> Result<()> {
        self.fs.truncate_open(self.ino, self.writer.unwrap(), THREAD, size).await
    }

    pub async fn flush(&self) -> Result<()> {
        self.fs.flush(self.ino, self.writer.unwrap(), THREAD).await
    }

    pub async fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for start in range.clone().step_by(128 << 10) {
            bytes.extend_from_slice(
                &self.fs.read(self.ino, start..range.end.min(start + 128 * KIB), Route::Direct).await?.concat(),
            );
        }
        Ok(bytes)
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        match self.writer {
            Some(id) => self.fs.release_writer(self.ino, id),
            None => self.fs.release(self.ino),
        }
    }
}
