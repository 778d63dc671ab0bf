//! A mount's settings. One definition gives both the flags and the keys of the config file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow};
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use feedfs_core::{CacheSize, Settings, Ttl};
use feedfs_store::S3Options;
use serde::{Deserialize, Deserializer, de};

#[derive(Args, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Options {
    /// The S3 server, as in the AWS CLI [default: AWS_ENDPOINT_URL, or AWS itself]
    #[arg(long, value_name = "URL", help_heading = "Bucket")]
    endpoint_url: Option<String>,
    /// The bucket's region [default: found automatically]
    #[arg(long, help_heading = "Bucket")]
    region: Option<String>,
    /// The profile in ~/.aws to take credentials from
    #[arg(long, value_name = "NAME", help_heading = "Bucket")]
    profile: Option<String>,
    /// Use no credentials, for a public bucket
    #[arg(long, help_heading = "Bucket")]
    no_sign_request: bool,

    /// Where to cache. Repeat it to spread the cache over several disks [default: ~/.cache/feedfs]
    #[arg(long, value_name = "DIR", help_heading = "Cache")]
    #[serde(deserialize_with = "one_or_many")]
    cache_dir: Vec<PathBuf>,
    /// Such as 512MiB or 2T. 0 is no cache on disk, and -1 a share of the free space [default: -1]
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true, help_heading = "Cache")]
    cache_size: Option<Size>,
    /// Fetch the whole file at its first read, wherever that is
    #[arg(long, help_heading = "Cache")]
    cache_file_for_range_read: bool,
    /// How stale a name or a file may be. 0 checks at every open, and -1 never again [default: 60]
    #[arg(long, value_name = "SECONDS", allow_negative_numbers = true, help_heading = "Cache")]
    ttl: Option<Seconds>,
    /// Whether to fetch a dataset's files before they are asked for [default: auto]
    #[arg(long, value_name = "MODE", help_heading = "Cache")]
    prefetch: Option<Prefetch>,
    /// A cap on bytes that are fetched and not yet read [default: none]
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true, help_heading = "Cache")]
    prefetch_limit: Option<Size>,
    /// auto keeps what the epoch has yet to read [default: auto]
    #[arg(long, value_name = "MODE", help_heading = "Cache")]
    eviction: Option<Eviction>,
    /// Memory for names. Past it, folders are forgotten and listed again [default: an eighth of RAM]
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true, help_heading = "Cache")]
    index_size: Option<Size>,

    /// Refuse writes, which also allows the kernel's fastest path
    #[arg(long, help_heading = "Writing")]
    read_only: bool,
    /// Where written bytes wait for their upload [default: the first --cache-dir on a disk, or ~/.local/state/feedfs]
    #[arg(long, value_name = "DIR", help_heading = "Writing")]
    staging_dir: Option<PathBuf>,
    /// Files whose close does not wait for the upload. Repeat it for more; '' is none [default: events.out.tfevents.*]
    #[arg(long, value_name = "GLOB", help_heading = "Writing")]
    #[serde(deserialize_with = "one_or_many")]
    write_back: Vec<String>,
    /// Server-side encryption for what is written
    #[arg(long, value_name = "KIND", value_parser = ["AES256", "aws:kms", "aws:kms:dsse"], help_heading = "Writing")]
    sse: Option<String>,
    /// The KMS key for it. Implies --sse aws:kms
    #[arg(long, value_name = "KEY", help_heading = "Writing")]
    sse_kms_key_id: Option<String>,
    /// The storage class of what is written, such as INTELLIGENT_TIERING
    #[arg(long, value_name = "CLASS", help_heading = "Writing")]
    storage_class: Option<String>,

    /// Follow symlinks that lead out of the mount. Anyone who can write to the bucket can plant one
    #[arg(long)]
    allow_outside_links: bool,
    /// Stay attached until the folder is unmounted, and log to standard error
    #[arg(long)]
    pub foreground: bool,
    /// Where to log [default: a file in ~/.local/state/feedfs]
    #[arg(long, value_name = "FILE")]
    pub log_file: Option<PathBuf>,
}

#[derive(Clone, Copy, Deserialize, PartialEq, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Prefetch {
    Auto,
    Off,
}

#[derive(Clone, Copy, Deserialize, PartialEq, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Eviction {
    Auto,
    Lru,
}

/// None stands for -1.
#[derive(Clone, Copy)]
struct Size(Option<u64>);

impl std::str::FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let size = match text.trim() {
            "-1" => return Ok(Self(None)),
            text => text.parse::<ByteSize>(),
        };
        size.map(|size| Self(Some(size.0))).map_err(|_| format!("{text:?} is not a size such as 512MiB, 2T, 0 or -1"))
    }
}

#[derive(Clone, Copy)]
struct Seconds(Ttl);

impl std::str::FromStr for Seconds {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let ttl = match text.trim().parse::<f64>() {
            Ok(-1.0) => Some(Ttl::FOREVER),
            seconds => seconds.ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).map(Ttl),
        };
        ttl.map(|ttl| Self(ttl.min(Ttl::FOREVER))).ok_or(format!("{text:?} is not a number of seconds, 0 or -1"))
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
        String::deserialize(yaml)?.parse().map_err(de::Error::custom)
    }
}

impl<'de> Deserialize<'de> for Seconds {
    fn deserialize<D: Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
        String::deserialize(yaml)?.parse().map_err(de::Error::custom)
    }
}

fn one_or_many<'de, D: Deserializer<'de>, T: Deserialize<'de>>(yaml: D) -> Result<Vec<T>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "text or a list")]
    enum Values<T> {
        One(T),
        Many(Vec<T>),
    }
    Ok(match Option::deserialize(yaml)? {
        Some(Values::One(value)) => vec![value],
        Some(Values::Many(values)) => values,
        None => Vec::new(),
    })
}

/// One of the user's folders of the XDG standard.
pub fn user_folder(variable: &str, below_home: &str) -> Option<PathBuf> {
    let named = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(named.or_else(|| Some(std::env::home_dir()?.join(below_home)))?.join("feedfs"))
}

impl Options {
    /// Fills in what the flags leave unset. Paths in the file are relative to it, and may begin with `~`.
    pub fn with_file(self, path: &Path) -> anyhow::Result<Self> {
        let parsed = serde_saphyr::from_str::<Option<Self>>(&super::read_text(path)?);
        let file = parsed.map_err(|error| anyhow!("{}: {error}", path.display()))?.unwrap_or_default();
        let locate = |named: PathBuf| match (named.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => path.with_file_name("").join(named),
        };
        Ok(Self {
            endpoint_url: self.endpoint_url.or(file.endpoint_url),
            region: self.region.or(file.region),
            profile: self.profile.or(file.profile),
            no_sign_request: self.no_sign_request || file.no_sign_request,
            cache_dir: if self.cache_dir.is_empty() {
                file.cache_dir.into_iter().map(locate).collect()
            } else {
                self.cache_dir
            },
            cache_size: self.cache_size.or(file.cache_size),
            cache_file_for_range_read: self.cache_file_for_range_read || file.cache_file_for_range_read,
            ttl: self.ttl.or(file.ttl),
            prefetch: self.prefetch.or(file.prefetch),
            prefetch_limit: self.prefetch_limit.or(file.prefetch_limit),
            eviction: self.eviction.or(file.eviction),
            index_size: self.index_size.or(file.index_size),
            read_only: self.read_only || file.read_only,
            staging_dir: self.staging_dir.or(file.staging_dir.map(locate)),
            write_back: if self.write_back.is_empty() { file.write_back } else { self.write_back },
            sse: self.sse.or(file.sse),
            sse_kms_key_id: self.sse_kms_key_id.or(file.sse_kms_key_id),
            storage_class: self.storage_class.or(file.storage_class),
            allow_outside_links: self.allow_outside_links || file.allow_outside_links,
            foreground: self.foreground || file.foreground,
            log_file: self.log_file.or(file.log_file.map(locate)),
        })
    }

    pub fn s3(&self) -> S3Options {
        let (endpoint_url, region, profile) = (self.endpoint_url.clone(), self.region.clone(), self.profile.clone());
        let (sse, sse_kms_key_id, storage_class) =
            (self.sse.clone(), self.sse_kms_key_id.clone(), self.storage_class.clone());
        S3Options { endpoint_url, region, profile, anonymous: self.no_sign_request, sse, sse_kms_key_id, storage_class }
    }

    /// On the cache's disk, a written file joins the cache without being copied. In RAM it would not outlast a restart.
    fn staging_dir(&self) -> anyhow::Result<PathBuf> {
        let on_disk = self.cache_dir.iter().find(|folder| !feedfs_core::is_in_ram(folder));
        let folder =
            self.staging_dir.as_ref().or(on_disk).cloned().or_else(|| user_folder("XDG_STATE_HOME", ".local/state"));
        Ok(std::path::absolute(folder.context("there is no home folder; pass --staging-dir")?)?)
    }

    pub fn settings(&self) -> anyhow::Result<Settings> {
        let defaults = Settings::default();
        let cache_size = self.cache_size.and_then(|size| size.0).map_or(CacheSize::Auto, CacheSize::Bytes);
        let mut cache_dirs = self.cache_dir.iter().map(std::path::absolute).collect::<Result<Vec<_>, _>>()?;
        cache_dirs.sort();
        cache_dirs.dedup();
        if cache_dirs.is_empty() && cache_size != CacheSize::Bytes(0) {
            cache_dirs
                .push(user_folder("XDG_CACHE_HOME", ".cache").context("there is no home folder; pass --cache-dir")?);
        }
        Ok(Settings {
            cache_dirs,
            cache_size,
            cache_file_for_range_read: self.cache_file_for_range_read,
            ttl: self.ttl.map_or(defaults.ttl, |ttl| ttl.0),
            read_only: self.read_only,
            staging_dir: if self.read_only { PathBuf::new() } else { self.staging_dir()? },
            write_back: if self.write_back.is_empty() { defaults.write_back.clone() } else { self.write_back.clone() },
            allow_outside_links: self.allow_outside_links,
            prefetch: self.prefetch != Some(Prefetch::Off),
            prefetch_limit: self.prefetch_limit.and_then(|size| size.0).unwrap_or(defaults.prefetch_limit),
            epoch_eviction: self.eviction != Some(Eviction::Lru),
            index_size: self.index_size.map_or(defaults.index_size, |size| size.0.unwrap_or(u64::MAX / 4)),
            ..defaults
        })
    }
}
