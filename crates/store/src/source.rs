//! The SOURCE that users type.

use std::fmt;
use std::str::FromStr;

/// A `prefix` is empty or ends in `/`. It is taken literally: nothing in it is percent-decoded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    S3 {
        bucket: String,
        prefix: String,
    },
    /// The local file system is one bucket, whose keys are absolute paths without the leading `/`.
    File {
        prefix: String,
    },
}

impl Source {
    pub fn prefix(&self) -> &str {
        match self {
            Self::S3 { prefix, .. } | Self::File { prefix } => prefix,
        }
    }
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once("://") {
            Some(("s3", rest)) => {
                let (bucket, path) = rest.split_once('/').unwrap_or((rest, ""));
                let allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
                if !bucket.starts_with(|c: char| c.is_ascii_alphanumeric()) || !bucket.chars().all(allowed) {
                    return Err(format!("{bucket:?} is not a bucket name; write s3://bucket/prefix"));
                }
                Ok(Self::S3 { bucket: bucket.into(), prefix: folder_prefix(path)? })
            }
            Some(("file", path)) if path.starts_with('/') => {
                let real = std::fs::canonicalize(path).map_err(|error| format!("cannot open {path}: {error}"))?;
                let real = real.to_str().ok_or("the folder's real path is not UTF-8")?;
                Ok(Self::File { prefix: folder_prefix(&real[1..])? })
            }
            Some(("file", _)) => Err("a file:// source needs an absolute path, as in file:///data/images".into()),
            _ => Err("write the source as s3://bucket/prefix or file:///folder".into()),
        }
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
        match self {
            Self::S3 { bucket, prefix } => write!(f, "s3://{bucket}/{prefix}"),
            Self::File { prefix } => write!(f, "file:///{prefix}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_are_folders_and_stay_literal() {
        for (text, prefix) in [("s3://b", ""), ("s3://b/", ""), ("s3://b/a", "a/"), ("s3://b/a%20 #?/", "a%20 #?/")] {
            assert_eq!(text.parse::<Source>().unwrap().prefix(), prefix);
        }
    }

    #[test]
    fn mistakes_are_refused() {
        for text in ["bucket", "s3://", "s3://../x", "s3://a@b", "s3://b/a/../c", "file://relative", "ftp://b"] {
            assert!(text.parse::<Source>().is_err(), "{text}");
        }
    }
}
