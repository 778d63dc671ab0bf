//! The SOURCE that users type.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    S3,
    Gcs,
    Azure,
    /// The local file system is one bucket with no name, whose keys are absolute paths without the leading `/`.
    File,
}

impl Scheme {
    const ALL: [Self; 4] = [Self::S3, Self::Gcs, Self::Azure, Self::File];

    pub fn name(self) -> &'static str {
        ["s3", "gs", "az", "file"][self as usize]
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
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, rest) = text.split_once("://").unwrap_or_default();
        let scheme = Scheme::ALL.into_iter().find(|scheme| scheme.name() == name).ok_or(
            "write the source as s3://bucket/prefix, gs://bucket/prefix, az://container/prefix or file:///folder",
        )?;
        if scheme == Scheme::File {
            if !rest.starts_with('/') {
                return Err("a file:// source needs an absolute path, as in file:///data/images".into());
            }
            let real = std::fs::canonicalize(rest).map_err(|error| format!("cannot open {rest}: {error}"))?;
            let real = real.to_str().ok_or("the folder's real path is not UTF-8")?;
            return Ok(Self { scheme, bucket: String::new(), prefix: folder_prefix(&real[1..])? });
        }
        let (bucket, path) = rest.split_once('/').unwrap_or((rest, ""));
        // s3fs writes bucket:/path.
        let bucket = bucket.trim_end_matches(':');
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        if !bucket.starts_with(|c: char| c.is_ascii_alphanumeric()) || !bucket.chars().all(allowed) {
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
    fn mistakes_are_refused() {
        for text in ["bucket", "s3://", "s3://../x", "s3://a@b", "s3://b/a/../c", "file://relative", "ftp://b"] {
            assert!(text.parse::<Source>().is_err(), "{text}");
        }
    }
}
