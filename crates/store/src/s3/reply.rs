//! Reads S3's replies, and distrusts them: bytes are accepted only when the headers name the version and the range that
//! were asked for.

use std::borrow::Cow;
use std::ops::Range;

use http::{HeaderMap, StatusCode, header};
use percent_encoding::percent_decode_str;
use quick_xml::Reader;
use quick_xml::events::Event;

use super::metadata;
use crate::{Error, Head, Item, Link, Meta, Page, Result, Stored, Version};

/// Classes with a retrieval fee. https://aws.amazon.com/s3/pricing/
const SURCHARGED: [&str; 5] = ["STANDARD_IA", "ONEZONE_IA", "GLACIER_IR", "GLACIER", "DEEP_ARCHIVE"];

fn malformed(what: impl std::fmt::Display) -> Error {
    Error::Transient(format!("the endpoint's reply is not valid S3 ({what}); check --endpoint-url"))
}

fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

fn version(etag: &str) -> Version {
    Version(etag.trim_start_matches("W/").trim_matches('"').into())
}

/// A region becomes part of a host name, so it may hold nothing that would change the host.
pub fn is_region(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_')
}

fn date(headers: &HeaderMap, name: header::HeaderName) -> Option<i64> {
    Some(jiff::fmt::rfc2822::parse(text(headers, name)?).ok()?.timestamp().as_second())
}

pub fn head(headers: &HeaderMap) -> Result<Head> {
    let size =
        text(headers, header::CONTENT_LENGTH).and_then(|n| n.parse().ok()).ok_or_else(|| malformed("no size"))?;
    let link = headers.get(metadata::LINK).filter(|link| size == 0 && !link.is_empty());
    let meta = Meta {
        size,
        modified: date(headers, header::LAST_MODIFIED).unwrap_or(0),
        version: version(text(headers, header::ETAG).ok_or_else(|| malformed("no ETag"))?),
        surcharged: text(headers, "x-amz-storage-class").is_some_and(|class| SURCHARGED.contains(&class)),
        link: link.map_or(Link::No, |link| Link::To(metadata::decode(&String::from_utf8_lossy(link.as_bytes())))),
    };
    Ok(Head { meta, write_id: text(headers, metadata::WRITE_ID).map(Into::into) })
}

/// The reply to a write. Which parts it has depends on the request.
pub struct Receipt {
    etag: Option<String>,
    upload_id: Option<String>,
    date: i64,
}

pub fn receipt(headers: &HeaderMap, body: &[u8]) -> Result<Receipt> {
    let date = date(headers, header::DATE).unwrap_or_else(|| jiff::Timestamp::now().as_second());
    let mut receipt = Receipt { etag: text(headers, header::ETAG).map(Into::into), upload_id: None, date };
    elements(body, |name, content| {
        match name {
            "ETag" => receipt.etag = Some(unescape(content)?.into()),
            "UploadId" => receipt.upload_id = Some(unescape(content)?.into()),
            _ => {}
        }
        Ok(())
    })?;
    Ok(receipt)
}

impl Receipt {
    pub fn stored(self) -> Result<Stored> {
        Ok(Stored { version: version(&self.etag.ok_or_else(|| malformed("no ETag"))?), modified: self.date })
    }

    pub fn upload_id(self) -> Result<String> {
        self.upload_id.ok_or_else(|| malformed("no upload id"))
    }
}

pub fn check_range(status: StatusCode, headers: &HeaderMap, wanted: &Meta, range: &Range<u64>) -> Result<()> {
    // Some stores ignore If-Match.
    if version(text(headers, header::ETAG).ok_or_else(|| malformed("no ETag"))?) != wanted.version {
        return Err(Error::Gone);
    }
    let right = if status == StatusCode::PARTIAL_CONTENT {
        let expected = format!("bytes {}-{}/{}", range.start, range.end - 1, wanted.size);
        text(headers, header::CONTENT_RANGE) == Some(&expected)
    } else {
        *range == (0..wanted.size) && text(headers, header::CONTENT_LENGTH) == Some(&wanted.size.to_string())
    };
    if right { Ok(()) } else { Err(malformed("it sent another range than was asked for")) }
}

/// Calls `visit` with the name and raw text of each leaf element, and with the name and "" at the end of every other.
fn elements<'a>(body: &'a [u8], mut visit: impl FnMut(&str, &'a str) -> Result<()>) -> Result<()> {
    let xml = std::str::from_utf8(body).map_err(malformed)?;
    let mut reader = Reader::from_str(xml);
    let mut opened_at = None;
    loop {
        let position = reader.buffer_position() as usize;
        match reader.read_event().map_err(malformed)? {
            Event::Start(_) => opened_at = Some(reader.buffer_position() as usize),
            Event::End(tag) => {
                let content = opened_at.take().and_then(|start| xml.get(start..position));
                visit(tag.local_name().as_ref(), content.unwrap_or(""))?;
            }
            Event::Eof => return Ok(()),
            _ => {}
        }
    }
}

fn unescape(raw: &str) -> Result<Cow<'_, str>> {
    quick_xml::escape::unescape(raw).map_err(malformed)
}

#[derive(Default)]
struct Fields<'a> {
    key: &'a str,
    size: &'a str,
    modified: &'a str,
    etag: &'a str,
    class: &'a str,
}

impl Fields<'_> {
    fn item(&self) -> Result<Item> {
        let size = self.size.trim().parse().map_err(|_| malformed("an object has no size"))?;
        let meta = Meta {
            size,
            link: if size == 0 { Link::Unknown } else { Link::No },
            modified: self.modified.parse().map_or(0, jiff::Timestamp::as_second),
            version: version(&unescape(self.etag)?),
            surcharged: SURCHARGED.contains(&self.class),
        };
        Ok(Item { key: unescape(self.key)?.into(), meta: Some(meta) })
    }
}

pub fn page(body: &[u8]) -> Result<Page> {
    let (mut objects, mut prefixes) = (Vec::new(), Vec::new());
    let (mut fields, mut prefix, mut token) = (Fields::default(), "", "");
    let (mut encoded, mut truncated, mut whole) = (false, false, false);
    elements(body, |name, content| {
        match name {
            "Key" => fields.key = content,
            "Size" => fields.size = content,
            "LastModified" => fields.modified = content,
            "ETag" => fields.etag = content,
            "StorageClass" => fields.class = content,
            "Contents" => objects.push(std::mem::take(&mut fields).item()?),
            "Prefix" => prefix = content,
            "CommonPrefixes" => prefixes.push(Item { key: unescape(prefix)?.into(), meta: None }),
            "EncodingType" => encoded = content == "url",
            "IsTruncated" => truncated = content == "true",
            "NextContinuationToken" => token = content,
            "ListBucketResult" => whole = true,
            _ => {}
        }
        Ok(())
    })?;
    if !whole || (truncated && token.is_empty()) {
        return Err(malformed("the listing is incomplete"));
    }
    for item in objects.iter_mut().chain(&mut prefixes).filter(|item| encoded && item.key.contains(['%', '+'])) {
        // S3 writes a space as "+", as in a form.
        item.key = percent_decode_str(&item.key.replace('+', " ")).decode_utf8().map_err(malformed)?.into();
    }
    let disordered = ![&objects, &prefixes].iter().all(|items| items.is_sorted_by(|a, b| a.key < b.key));
    objects.append(&mut prefixes);
    objects.sort_by(|a, b| a.key.cmp(&b.key));
    let next = if truncated { Some(unescape(token)?.into()) } else { None };
    Ok(Page { items: objects, disordered, next })
}

/// An error reply. Its message is never shown, because S3 may quote the signed request in it.
pub struct Failure {
    status: StatusCode,
    code: String,
    region: Option<String>,
}

impl Failure {
    pub fn new(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Self {
        let mut failure =
            Self { status, code: String::new(), region: text(headers, "x-amz-bucket-region").map(Into::into) };
        // A proxy's error page is not XML. The status alone has to do then.
        let _ = elements(body, |name, content| {
            match name {
                "Code" => failure.code = content.into(),
                "Region" => failure.region = Some(content.into()),
                _ => {}
            }
            Ok(())
        });
        failure
    }

    pub fn has_code(&self) -> bool {
        !self.code.is_empty()
    }

    pub fn is_expired_token(&self) -> bool {
        // The reply to a HEAD has no body, so there a bare 400 is all that an expired token shows.
        matches!((self.status.as_u16(), self.code.as_str()), (400, "") | (_, "ExpiredToken" | "TokenRefreshRequired"))
    }

    /// https://docs.aws.amazon.com/AmazonS3/latest/API/ErrorResponses.html
    pub fn into_error(self, bucket: &str, region: &str) -> Error {
        let said = format!("HTTP {} {}", self.status.as_u16(), self.code).trim_end().to_owned();
        let elsewhere = self.region.filter(|actual| actual != region && is_region(actual));
        match (self.status.as_u16(), self.code.as_str(), elsewhere) {
            (301 | 307 | 400, _, Some(actual)) => Error::WrongRegion { tried: region.into(), actual },
            (_, "NoSuchBucket", _) => {
                Error::Refused(format!("the bucket {bucket:?} does not exist; check its name and --endpoint-url"))
            }
            (_, "InvalidObjectState", _) => Error::Archived,
            (_, "NoSuchKey" | "NoSuchUpload" | "PreconditionFailed" | "ConditionalRequestConflict", _)
            | (412 | 416, _, _) => Error::Gone,
            (_, "ExpiredToken" | "TokenRefreshRequired", _) => {
                Error::Transient("the AWS credentials have expired; renew them".into())
            }
            (_, "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "InvalidToken", _) => Error::Denied(format!(
                "the credentials were rejected ({said}); check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or --profile"
            )),
            (_, "RequestTimeTooSkewed", _) => Error::Denied("this machine's clock is wrong; set it".into()),
            (401 | 403, _, _) => Error::Denied(format!(
                "access denied ({said}); on {bucket:?}, reading takes s3:ListBucket and s3:GetObject, and writing \
                 s3:PutObject and s3:DeleteObject"
            )),
            (429 | 503, _, _) | (_, "SlowDown", _) => Error::Throttled(said),
            (200 | 408 | 500 | 502 | 504, _, _)
            | (_, "RequestTimeout" | "IncompleteBody" | "BadDigest" | "XAmzContentChecksumMismatch", _) => {
                Error::Transient(format!("the store failed: {said}"))
            }
            _ => Error::Refused(format!("the store refused the request ({said}); check the source and --endpoint-url")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listing(inner: &str) -> Result<Page> {
        page(format!("<?xml version=\"1.0\"?><ListBucketResult>{inner}</ListBucketResult>").as_bytes())
    }

    fn object(key: &str) -> String {
        format!("<Contents><Key>{key}</Key><ETag>&quot;e&#34;</ETag><Size>3</Size></Contents>")
    }

    #[test]
    fn keys_are_decoded_only_when_the_store_encoded_them() {
        let plain = listing(&object(" a+b%20&amp; ")).unwrap();
        assert_eq!(plain.items[0].key, " a+b%20& ");
        assert_eq!(plain.items[0].meta.as_ref().unwrap().version.0, "e");
        let encoded = listing(&(object("a+b%2B%0D") + "<EncodingType>url</EncodingType>")).unwrap();
        assert_eq!(encoded.items[0].key, "a b+\r");
    }

    #[test]
    fn a_cut_or_foreign_listing_is_not_an_empty_one() {
        assert!(page(format!("<ListBucketResult>{}", object("a")).as_bytes()).is_err());
        assert!(page(b"<Error><Code>InternalError</Code></Error>").is_err());
        assert!(page(b"").is_err());
        assert!(listing("<IsTruncated>true</IsTruncated>").is_err());
    }

    #[test]
    fn disorder_is_reported() {
        assert!(listing(&(object("a/x") + &object("a.txt"))).unwrap().disordered);
        assert!(!listing(&(object("a.txt") + &object("a/x"))).unwrap().disordered);
    }
}
