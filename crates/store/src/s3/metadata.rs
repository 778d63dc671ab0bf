//! The metadata that feedfs stores with an object, and the options that say how it is stored.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderName;
use percent_encoding::percent_decode_str;

use super::S3Options;

/// gcsfuse's name for it, so that links survive a copy between clouds.
pub const LINK: &str = "x-amz-meta-gcsfuse_symlink_target";
pub const WRITE_ID: &str = "x-amz-meta-feedfs-write";

/// Whether a header describes the object, and so goes with it when it is copied in parts.
pub fn is_kept(name: &HeaderName) -> bool {
    let described = ["content-type", "content-encoding", "content-language", "content-disposition", "cache-control"];
    described.contains(&name.as_str()) || (name.as_str().starts_with("x-amz-meta-") && name != WRITE_ID)
}

pub fn storage_headers(options: &S3Options) -> Vec<(&'static str, String)> {
    let implied = options.sse_kms_key_id.as_ref().map(|_| "aws:kms".to_owned());
    let headers = [
        ("x-amz-server-side-encryption", options.sse.clone().or(implied)),
        ("x-amz-server-side-encryption-aws-kms-key-id", options.sse_kms_key_id.clone()),
        ("x-amz-storage-class", options.storage_class.clone()),
    ];
    headers.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

/// Text that a header cannot carry goes as an encoded word of RFC 2047, which is how S3 itself returns it.
/// https://docs.aws.amazon.com/AmazonS3/latest/userguide/UsingMetadata.html
pub fn encode(text: &str) -> String {
    if text.bytes().all(|byte| byte.is_ascii_graphic()) && !text.contains("=?") {
        return text.into();
    }
    format!("=?UTF-8?B?{}?=", BASE64_STANDARD.encode(text))
}

pub fn decode(value: &str) -> String {
    let word = |word: &str| match word.strip_prefix("=?UTF-8?")?.strip_suffix("?=")?.split_once('?')? {
        ("B" | "b", text) => BASE64_STANDARD.decode(text).ok(),
        (_, text) => Some(percent_decode_str(&text.replace('%', "=25").replace('_', " ").replace('=', "%")).collect()),
    };
    let words: Option<Vec<Vec<u8>>> = value.split(' ').map(word).collect();
    words.and_then(|words| String::from_utf8(words.concat()).ok()).unwrap_or_else(|| value.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_link_target_survives_a_header() {
        for text in ["../blobs/a", " a b ", "é\n", "=?UTF-8?B?YQ==?="] {
            assert!(encode(text).bytes().all(|byte| byte.is_ascii_graphic()));
            assert_eq!(decode(&encode(text)), text);
        }
        assert_eq!(decode("=?UTF-8?Q?=C3=A9_100%?= =?UTF-8?Q?/x?="), "é 100%/x");
    }
}
