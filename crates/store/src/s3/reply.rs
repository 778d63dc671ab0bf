//! S3's replies.

use http::{HeaderMap, StatusCode, header};
use percent_encoding::percent_decode_str;

use crate::web::reply::{self, Document, Element, date, elements, malformed, text, unescape, unquoted};
use crate::{Algorithm, Checksum, Error, Item, Link, Meta, Page, Result, Stored};

/// Classes with a retrieval fee. https://aws.amazon.com/s3/pricing/
const SURCHARGED: [&str; 5] = ["STANDARD_IA", "ONEZONE_IA", "GLACIER_IR", "GLACIER", "DEEP_ARCHIVE"];

/// A region becomes part of a host name, so it may hold nothing that would change the host.
pub fn is_region(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_')
}

pub fn meta(headers: &HeaderMap) -> Result<Meta> {
    let size = reply::size(headers)?;
    Ok(Meta {
        size,
        modified: date(headers, header::LAST_MODIFIED).unwrap_or(0),
        version: reply::etag(headers)?,
        surcharged: text(headers, "x-amz-storage-class").is_some_and(|class| SURCHARGED.contains(&class)),
        link: crate::web::text::link(size, headers.get(super::LINK).map(|link| link.as_bytes())),
    })
}

/// https://docs.aws.amazon.com/AmazonS3/latest/userguide/checking-object-integrity.html
pub fn checksum(headers: &HeaderMap) -> Option<Checksum> {
    let kinds = [
        ("x-amz-checksum-crc64nvme", Algorithm::Crc64),
        ("x-amz-checksum-crc32c", Algorithm::Crc32c),
        ("x-amz-checksum-crc32", Algorithm::Crc32),
    ];
    // That of an upload in parts is made from its parts' checksums, unless the store says otherwise.
    let in_parts = text(headers, header::ETAG)?.contains('-');
    let of_bytes = text(headers, "x-amz-checksum-type").map_or(!in_parts, |kind| kind == "FULL_OBJECT");
    kinds
        .into_iter()
        .filter(|_| of_bytes)
        .find_map(|(name, algorithm)| Checksum::parse(algorithm, text(headers, name)?))
}

/// An ETag is an MD5 unless the object came in parts or is encrypted with a key of the customer's.
pub fn md5(headers: &HeaderMap) -> Option<Checksum> {
    let is_plain = text(headers, "x-amz-server-side-encryption").is_none_or(|kind| kind == "AES256")
        && !headers.contains_key("x-amz-server-side-encryption-customer-algorithm");
    Checksum::new(Algorithm::Md5, hex::decode(reply::etag(headers).ok().filter(|_| is_plain)?.0).ok()?)
}

/// The reply to a write. Which parts it has depends on the request.
pub struct Receipt {
    etag: Option<String>,
    upload_id: Option<String>,
    date: i64,
}

pub fn receipt(Document { headers, body, .. }: &Document) -> Result<Receipt> {
    let date = date(headers, header::DATE).unwrap_or_else(|| jiff::Timestamp::now().as_second());
    let mut receipt = Receipt { etag: text(headers, header::ETAG).map(Into::into), upload_id: None, date };
    elements(body, |Element { name, content, .. }| {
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
        Ok(Stored { version: unquoted(&self.etag.ok_or_else(|| malformed("no ETag"))?), modified: self.date })
    }

    pub fn upload_id(self) -> Result<String> {
        self.upload_id.ok_or_else(|| malformed("no upload id"))
    }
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
            version: unquoted(&unescape(self.etag)?),
            surcharged: SURCHARGED.contains(&self.class),
        };
        Ok(Item { key: unescape(self.key)?.into(), meta: Some(meta) })
    }
}

pub fn page(body: &[u8]) -> Result<Page> {
    let (mut objects, mut prefixes) = (Vec::new(), Vec::new());
    let (mut fields, mut prefix, mut token) = (Fields::default(), "", "");
    let (mut encoded, mut truncated, mut whole) = (false, false, false);
    elements(body, |Element { name, content, .. }| {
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
    Ok(reply::page(objects, prefixes, if truncated { Some(unescape(token)?.into()) } else { None }))
}

pub struct Failure {
    status: StatusCode,
    code: String,
    region: Option<String>,
}

impl Failure {
    pub fn new(Document { status, headers, body }: &Document) -> Self {
        let mut failure =
            Self { status: *status, code: String::new(), region: text(headers, "x-amz-bucket-region").map(Into::into) };
        // A proxy's error page is not XML. The status alone has to do then.
        let _ = elements(body, |Element { name, content, .. }| {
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
        let said = reply::summary(self.status, &self.code);
        let elsewhere = self.region.filter(|actual| actual != region && is_region(actual));
        match (self.status.as_u16(), self.code.as_str(), elsewhere) {
            (301 | 307 | 400, _, Some(actual)) => Error::WrongRegion { tried: region.into(), actual },
            (_, "NoSuchBucket", _) => reply::no_bucket(bucket),
            (_, "InvalidObjectState", _) => Error::Archived,
            (_, "NoSuchKey" | "NoSuchUpload" | "PreconditionFailed" | "ConditionalRequestConflict", _) => Error::Gone,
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
            (_, "SlowDown", _) => Error::Throttled(said),
            (_, "RequestTimeout" | "IncompleteBody" | "BadDigest" | "XAmzContentChecksumMismatch", _) => {
                Error::Transient(format!("the store failed: {said}"))
            }
            _ => reply::failure(self.status, &self.code),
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
