//! Any text as the value of a header.

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;

/// Text that a header cannot carry goes as an encoded word of RFC 2047, which is how S3 itself returns it.
/// https://docs.aws.amazon.com/AmazonS3/latest/userguide/UsingMetadata.html
pub fn encode(text: &str) -> String {
    if text.bytes().all(|byte| byte.is_ascii_graphic()) && !text.contains("=?") {
        return text.into();
    }
    format!("=?UTF-8?B?{}?=", BASE64_STANDARD.encode(text))
}

/// The target of an empty object that is a symlink.
pub fn link(size: u64, value: Option<&[u8]>) -> crate::Link {
    let target = value.filter(|value| size == 0 && !value.is_empty());
    target.map_or(crate::Link::No, |target| crate::Link::To(decode(&String::from_utf8_lossy(target))))
}

fn decode(value: &str) -> String {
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
