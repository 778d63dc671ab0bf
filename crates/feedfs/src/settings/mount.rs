//! The flags of `feedfs mount`.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, ValueEnum};
use feedfs_core::{CacheFilter, CacheSize, Ownership, Settings, Ttl};
use feedfs_store::{Options, Source};
use fuser::SessionACL;
use regex::Regex;
use tracing::level_filters::LevelFilter;

use super::values::{self, Size};
use super::{BucketOptions, StorageOptions};
use crate::fuse::Access;

#[derive(Args)]
pub struct MountOptions {
    /// A YAML file whose keys are these flags, or one for gcsfuse. Flags win over it
    #[arg(long, value_name = "FILE")]
    config_file: Option<PathBuf>,
    /// Stay attached until the folder is unmounted, and log to standard error
    #[arg(long)]
    pub foreground: bool,
    /// Show only this folder of SOURCE
    #[arg(long, value_name = "PATH")]
    only_dir: Option<String>,
    /// Serve Prometheus metrics here, such as 127.0.0.1:9100
    #[arg(long, value_name = "ADDRESS")]
    pub metrics_address: Option<SocketAddr>,
    #[command(flatten)]
    bucket: BucketOptions,
    #[command(flatten)]
    cache: CacheOptions,
    #[command(flatten)]
    writing: WriteOptions,
    #[command(flatten)]
    access: AccessOptions,
    #[command(flatten)]
    pub log: LogOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Cache")]
struct CacheOptions {
    /// Where to cache. Repeat it to spread the cache over several disks [default: ~/.cache/feedfs]
    #[arg(long, value_name = "DIR")]
    cache_dir: Vec<PathBuf>,
    /// Such as 512MiB or 2T. 0 is no cache on disk, and -1 a share of the free space [default: -1]
    #[arg(long, value_name = "SIZE")]
    cache_size: Option<Size>,
    /// Space that the cache leaves free on its disk
    #[arg(long, value_name = "SIZE")]
    keep_free: Option<Size>,
    /// Fetch the whole file at its first read, wherever that is
    #[arg(long)]
    cache_file_for_range_read: bool,
    /// Cache only the objects whose bucket/key matches
    #[arg(long, value_name = "REGEX")]
    cache_include: Option<Regex>,
    /// Do not cache the objects whose bucket/key matches
    #[arg(long, value_name = "REGEX")]
    cache_exclude: Option<Regex>,
    /// Share cached bytes only with mounts that have the same name here, as well as the same credentials
    #[arg(long, value_name = "NAME")]
    cache_scope: Option<String>,
    /// How stale a name or a file may be, such as 90 or 1h. 0 checks at every open, and -1 never again [default: 60 for a dataset that
    /// is being read; every other open sees what any machine has closed]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    ttl: Option<Ttl>,
    /// How long a missing name is remembered, up to 5 [default: 5 with --ttl, and otherwise 0]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    negative_ttl: Option<Ttl>,
    /// Whether to fetch a dataset's files before they are asked for [default: auto]
    #[arg(long, value_name = "MODE")]
    prefetch: Option<Prefetch>,
    /// A cap on bytes that are fetched and not yet read [default: none]
    #[arg(long, value_name = "SIZE")]
    prefetch_limit: Option<Size>,
    /// auto keeps what the epoch has yet to read [default: auto]
    #[arg(long, value_name = "MODE")]
    eviction: Option<Eviction>,
    /// Memory for names. Past it, folders are forgotten and listed again [default: an eighth of RAM]
    #[arg(long, value_name = "SIZE")]
    index_size: Option<Size>,
    /// Memory for bytes on their way to or from the bucket [default: a tenth of RAM]
    #[arg(long, value_name = "SIZE")]
    transfer_memory: Option<Size>,
    /// A nearer bucket that many machines use as a second cache, such as s3://cache
    #[arg(long, value_name = "URL")]
    shared_cache: Option<Source>,
    /// Its store's address [default: AWS_ENDPOINT_URL for S3, or else the cloud's own]
    #[arg(long, value_name = "URL")]
    shared_cache_endpoint_url: Option<String>,
    /// The profile in ~/.aws with its credentials, or "anonymous" [default: the usual credentials]
    #[arg(long, value_name = "NAME")]
    shared_cache_profile: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Writing")]
struct WriteOptions {
    /// Refuse writes, which also allows the kernel's fastest path
    #[arg(long)]
    read_only: bool,
    /// Refuse to delete or rename anything
    #[arg(long)]
    no_delete: bool,
    /// Refuse to change or replace a file that exists
    #[arg(long)]
    no_overwrite: bool,
    /// Where written bytes wait for their upload [default: the first --cache-dir on a disk, or ~/.local/state/feedfs]
    #[arg(long, value_name = "DIR")]
    staging_dir: Option<PathBuf>,
    /// Files whose close does not wait for the upload. Repeat it for more; '' is none [default: events.out.tfevents.*]
    #[arg(long, value_name = "GLOB")]
    write_back: Vec<String>,
    #[command(flatten)]
    storage: StorageOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Access")]
struct AccessOptions {
    /// Let other users in, as far as the owner and the modes allow
    #[arg(long)]
    allow_other: bool,
    /// Let root in
    #[arg(long)]
    allow_root: bool,
    /// The owner of every file [default: you]
    #[arg(long, value_name = "NUMBER")]
    uid: Option<u32>,
    /// The group of every file [default: yours]
    #[arg(long, value_name = "NUMBER")]
    gid: Option<u32>,
    /// In octal [default: 644]
    #[arg(long, value_name = "MODE", value_parser = values::mode)]
    file_mode: Option<u16>,
    /// In octal [default: 755]
    #[arg(long, value_name = "MODE", value_parser = values::mode)]
    dir_mode: Option<u16>,
    /// Let no file be run as a program
    #[arg(long)]
    noexec: bool,
    /// Follow symlinks that lead out of the mount. Anyone who can write to the bucket can plant one
    #[arg(long)]
    allow_outside_links: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Log")]
pub struct LogOptions {
    /// Where to log [default: a file in ~/.local/state/feedfs]
    #[arg(long, value_name = "FILE")]
    pub log_file: Option<PathBuf>,
    /// Log to systemd's journal
    #[arg(long)]
    pub log_to_journal: bool,
    /// off, error, warn, info or debug
    #[arg(long, value_name = "LEVEL", env = "FEEDFS_LOG", default_value = "info")]
    pub log_level: LevelFilter,
    /// json is one object a line
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Prefetch {
    Auto,
    Off,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Eviction {
    Auto,
    Lru,
}

impl MountOptions {
    pub fn source(&self, named: &Source) -> anyhow::Result<Source> {
        named.below(self.only_dir.as_deref().unwrap_or("")).map_err(anyhow::Error::msg)
    }

    pub fn store(&self) -> anyhow::Result<Options> {
        Ok(self.writing.storage.apply(self.bucket.store()?))
    }

    pub fn shared_cache(&self) -> anyhow::Result<Option<(Source, Options)>> {
        let CacheOptions { shared_cache, shared_cache_endpoint_url, shared_cache_profile, .. } = &self.cache;
        let Some(source) = shared_cache.clone() else {
            let is_half_set = shared_cache_endpoint_url.is_some() || shared_cache_profile.is_some();
            anyhow::ensure!(!is_half_set, "name the shared cache's bucket with --shared-cache");
            return Ok(None);
        };
        anyhow::ensure!(!source.scheme.is_immutable(), "{source} is read-only, so it cannot be the shared cache");
        let anonymous = shared_cache_profile.as_deref() == Some("anonymous");
        let (endpoint_url, profile) =
            (shared_cache_endpoint_url.clone(), shared_cache_profile.clone().filter(|_| !anonymous));
        Ok(Some((source, Options { endpoint_url, profile, anonymous, ..self.bucket.network()? })))
    }

    pub fn access(&self) -> Access {
        let AccessOptions { allow_other, allow_root, noexec, .. } = self.access;
        Access {
            users: match (allow_other, allow_root) {
                (true, _) => SessionACL::All,
                (false, true) => SessionACL::RootAndOwner,
                (false, false) => SessionACL::Owner,
            },
            may_execute: !noexec,
        }
    }

    /// On the cache's disk, a written file joins the cache without being copied. In RAM it would not outlast a restart.
    fn staging_dir(&self) -> anyhow::Result<PathBuf> {
        let on_disk = self.cache.cache_dir.iter().find(|folder| !feedfs_core::is_in_ram(folder));
        let folder = self.writing.staging_dir.as_ref().or(on_disk).cloned().or_else(super::state_folder);
        Ok(std::path::absolute(folder.context("there is no home folder; pass --staging-dir")?)?)
    }

    pub fn settings(&self, source: &Source) -> anyhow::Result<Settings> {
        let (Self { cache, writing, .. }, defaults) = (self, Settings::default());
        let bytes = |size: Option<Size>| size.and_then(|size| size.0);
        let cache_size = bytes(cache.cache_size).map_or(CacheSize::Auto, CacheSize::Bytes);
        let mut cache_dirs = cache.cache_dir.iter().map(std::path::absolute).collect::<Result<Vec<_>, _>>()?;
        cache_dirs.sort();
        cache_dirs.dedup();
        if cache_dirs.is_empty() && cache_size != CacheSize::Bytes(0) {
            cache_dirs.push(super::default_cache_folder()?);
        }
        let (include, exclude) = (cache.cache_include.clone(), cache.cache_exclude.clone());
        let read_only = writing.read_only || source.scheme.is_immutable();
        let ttl = if source.scheme.is_immutable() { Some(Ttl::FOREVER) } else { cache.ttl };
        Ok(Settings {
            cache_dirs,
            cache_size,
            keep_free: bytes(cache.keep_free).unwrap_or(0),
            cache_file_for_range_read: cache.cache_file_for_range_read,
            cache_filter: CacheFilter { bucket: source.bucket.clone(), include, exclude },
            cache_scope: cache.cache_scope.as_ref().map_or(String::new(), |scope| format!("{scope:?}\n")),
            ttl: ttl.unwrap_or(defaults.ttl),
            is_close_to_open: ttl.is_none(),
            absence_ttl: cache.negative_ttl.map(|ttl| ttl.0),
            read_only,
            may_delete: !writing.no_delete,
            may_overwrite: !writing.no_overwrite,
            staging_dir: if read_only { PathBuf::new() } else { self.staging_dir()? },
            write_back: if writing.write_back.is_empty() { &defaults.write_back } else { &writing.write_back }.clone(),
            ownership: Ownership {
                uid: self.access.uid.unwrap_or(rustix::process::getuid().as_raw()),
                gid: self.access.gid.unwrap_or(rustix::process::getgid().as_raw()),
                file_mode: self.access.file_mode.unwrap_or(defaults.ownership.file_mode),
                folder_mode: self.access.dir_mode.unwrap_or(defaults.ownership.folder_mode),
                is_enforced: self.access.allow_other,
            },
            allow_outside_links: self.access.allow_outside_links,
            prefetch: cache.prefetch != Some(Prefetch::Off),
            prefetch_limit: bytes(cache.prefetch_limit).unwrap_or(defaults.prefetch_limit),
            epoch_eviction: cache.eviction != Some(Eviction::Lru),
            index_size: cache.index_size.map_or(defaults.index_size, |size| size.0.unwrap_or(u64::MAX / 4)),
            limits: bytes(cache.transfer_memory)
                .map_or(defaults.limits, |size| defaults.limits.with_transfer_memory(size)),
            ..defaults
        })
    }
}
