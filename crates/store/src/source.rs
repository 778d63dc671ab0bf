//! The SOURCE that users type.

use std::fmt;
use std::str::FromStr;

use crate::Connection;
use crate::repository::Repository;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    S3,
    Gcs,
    Azure,
    /// The local file system is one bucket with no name, whose keys are absolute paths without the leading `/`.
    File,
    /// The Hugging Face Hub. A bucket is a repository, with its kind and its revision if it has them.
    Hub,
}

impl Scheme {
    const ALL: [Self; 5] = [Self::S3, Self::Gcs, Self::Azure, Self::File, Self::Hub];

    pub fn name(self) -> &'static str {
        ["s3", "gs", "az", "file", "hf"][self as usize]
    }

    /// Whether nothing in it can be written, and nothing changes while it is open.
    pub fn is_immutable(self) -> bool {
        self == Self::Hub
    }

    fn is_bucket_name(self, name: &str) -> bool {
        let (name, signs) = match self {
            // Ceph writes another tenant's bucket as tenant:bucket.
            Self::S3 => (name, "-._:/"),
            // Such as $web.
            Self::Azure => (name.strip_prefix('$').unwrap_or(name), "-._"),
            Self::Gcs | Self::File | Self::Hub => (name, "-._"),
        };
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || signs.contains(c);
        name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(is_allowed)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    pub scheme: Scheme,
    pub bucket: String,
    /// Empty, or ending in `/`. It is taken literally: nothing in it is percent-decoded.
    pub prefix: String,
}

impl Source {
    /// A folder within it.
    pub fn below(&self, path: &str) -> Result<Self, String> {
        Ok(Self { prefix: self.prefix.clone() + &folder_prefix(path.trim_start_matches('/'))?, ..self.clone() })
    }

    /// What names the very files that `connection` shows, whatever happens to a branch later.
    pub fn as_pinned_by(&self, connection: &Connection) -> Self {
        let Some(commit) = &connection.commit else { return self.clone() };
        let repository = self.bucket.split('@').next().unwrap_or_default();
        Self { bucket: format!("{repository}@{commit}"), ..self.clone() }
    }
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, rest) = text.split_once("://").unwrap_or_default();
        let scheme = Scheme::ALL.into_iter().find(|scheme| scheme.name() == name).ok_or(
            "write the source as s3://bucket/prefix, gs://bucket/prefix, az://container/prefix, hf://org/model or \
             file:///folder",
        )?;
        if scheme == Scheme::File {
            if !rest.starts_with('/') {
                return Err("a file:// source needs an absolute path, as in file:///data/images".into());
            }
            let real = std::fs::canonicalize(rest).map_err(|error| format!("cannot open {rest}: {error}"))?;
            let real = real.to_str().ok_or("the folder's real path is not UTF-8")?;
            return Ok(Self { scheme, bucket: String::new(), prefix: folder_prefix(&real[1..])? });
        }
        if scheme == Scheme::Hub {
            let (repository, path) = Repository::parse(rest)?;
            return Ok(Self { scheme, bucket: repository.to_string(), prefix: folder_prefix(path)? });
        }
        // An access point is named by an ARN, which has one slash of its own.
        let own_slashes = usize::from(scheme == Scheme::S3 && rest.starts_with("arn:"));
        let end = rest.match_indices('/').nth(own_slashes).map_or(rest.len(), |(at, _)| at);
        let path = rest.get(end + 1..).unwrap_or("");
        // s3fs writes bucket:/path.
        let bucket = rest[..end].trim_end_matches(':');
        if !scheme.is_bucket_name(bucket) {
            return Err(format!("{bucket:?} is not a bucket name; write {name}://bucket/prefix"));
        }
        Ok(Self { scheme, bucket: bucket.into(), prefix: folder_prefix(path)? })
    }
}

fn folder_prefix(path: &str) -> Result<String, String> {
    let path = path.trim_end_matches('/');
    if path.is_empty() {
        return Ok(String::new());
    }
    // URL parsers resolve dot segments, so a request for such a key would read another one.
    if path.split('/').any(|name| name == "." || name == "..") {
        return Err(format!("the prefix {path:?} holds \".\" or \"..\"; write it without them"));
    }
    Ok(format!("{path}/"))
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}/{}", self.scheme.name(), self.bucket, self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_are_folders_and_stay_literal() {
        for (text, prefix) in [("s3://b", ""), ("s3://b/", ""), ("s3://b/a", "a/"), ("s3://b/a%20 #?/", "a%20 #?/")] {
            assert_eq!(text.parse::<Source>().unwrap().prefix, prefix);
        }
    }

    #[test]
    fn tenants_and_access_points_are_buckets() {
        let point = "arn:aws:s3:eu-west-1:123456789012:accesspoint/data";
        for (scheme, bucket) in [("s3", "lab:data"), ("s3", point), ("az", "$web")] {
            let source: Source = format!("{scheme}://{bucket}/a/b").parse().unwrap();
            assert_eq!((source.bucket.as_str(), source.prefix.as_str()), (bucket, "a/b/"));
        }
    }

    #[test]
    fn mistakes_are_refused() {
        for text in ["bucket", "s3://", "s3://../x", "s3://a@b", "s3://b/a/../c", "file://relative", "ftp://b"] {
            assert!(text.parse::<Source>().is_err(), "{text}");
        }
    }
}
