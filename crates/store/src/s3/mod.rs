//! Amazon S3 and the stores that speak its protocol.

mod credentials;
mod metadata;
mod reply;
mod writing;

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use http::{HeaderMap, Method, StatusCode, header};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Client, Response, Url};

use self::credentials::Credentials;
use crate::error::root_cause;
use crate::{
    Body, Error, Head, ListFrom, ListRequest, Meta, Original, Page, Part, Payload, Result, Store, Stored, Target,
    Upload, Version,
};

const QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const PATH: &AsciiSet = &QUERY.remove(b'/');
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_KEY: usize = 1024;

/// What is left unset comes from the environment and `~/.aws`, as in the AWS CLI.
#[derive(Clone, Debug, Default)]
pub struct S3Options {
    pub endpoint_url: Option<String>,
    pub region: Option<String>,
    pub profile: Option<String>,
    pub anonymous: bool,
    pub sse: Option<String>,
    pub sse_kms_key_id: Option<String>,
    pub storage_class: Option<String>,
}

pub struct S3 {
    client: Client,
    credentials: Credentials,
    bucket: String,
    endpoint: Option<Url>,
    region: String,
    location: String,
    identity: String,
    storage_headers: Vec<(&'static str, String)>,
    /// The store has answered a conditional write with "not implemented".
    refuses_conditions: AtomicBool,
}

impl S3 {
    pub async fn connect(bucket: &str, prefix: &str, options: &S3Options) -> Result<Self> {
        let (credentials, found) = Credentials::discover(options).await?;
        let endpoint = found.endpoint_url.as_deref().map(parse_endpoint).transpose()?;
        let client = Client::builder()
            .user_agent(concat!("feedfs/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            // S3 closes idle connections after about 20 s, and a request that meets the close is lost.
            .pool_idle_timeout(Duration::from_secs(15))
            .build()
            .map_err(|error| Error::Refused(format!("cannot set up HTTP: {}", root_cause(&error))))?;
        let location = format!("s3\n{}\n{bucket}", endpoint.as_ref().map_or("aws", Url::as_str));
        let mut s3 = Self {
            client,
            credentials,
            bucket: bucket.into(),
            endpoint,
            region: found.region,
            location,
            identity: found.identity,
            storage_headers: metadata::storage_headers(options),
            refuses_conditions: false.into(),
        };
        match s3.probe(prefix).await {
            // A region from the environment is a guess about every bucket. Only the flag is a claim about this one.
            Err(Error::WrongRegion { actual, .. }) if options.region.is_none() => {
                s3.region = actual;
                s3.probe(prefix).await?;
            }
            outcome => outcome?,
        }
        Ok(s3)
    }

    async fn probe(&self, prefix: &str) -> Result<()> {
        let request = ListRequest { prefix: prefix.into(), deep: false, from: ListFrom::Start, limit: 1 };
        let mut pauses = [100, 300, 600].into_iter();
        loop {
            let outcome = tokio::time::timeout(PROBE_TIMEOUT, self.list(&request)).await.map_err(|_| {
                Error::Transient(format!("{} did not answer; check --endpoint-url and the network", self.base()))
            })?;
            match (outcome, pauses.next()) {
                (Err(error), Some(pause)) if error.is_retryable() => {
                    tokio::time::sleep(Duration::from_millis(pause)).await;
                }
                (outcome, _) => return outcome.map(drop),
            }
        }
    }

    fn base(&self) -> String {
        let Self { bucket, region, .. } = self;
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        match &self.endpoint {
            Some(endpoint) => format!("{}/{bucket}", endpoint.as_str().trim_end_matches('/')),
            // A dot in the name would not match the wildcard certificate.
            // https://docs.aws.amazon.com/AmazonS3/latest/userguide/VirtualHosting.html
            None if bucket.contains(|c: char| c == '.' || c == '_' || c.is_ascii_uppercase()) => {
                format!("https://s3.{region}.{domain}/{bucket}")
            }
            None => format!("https://{bucket}.s3.{region}.{domain}"),
        }
    }

    fn request(&self, method: Method, key: &str, query: &str) -> http::request::Builder {
        http::Request::builder().method(method).uri(format!(
            "{}/{}{query}",
            self.base(),
            utf8_percent_encode(key, PATH)
        ))
    }

    async fn send(&self, request: http::request::Builder) -> Result<Response> {
        self.send_body(request, Vec::new().into()).await
    }

    async fn send_body(&self, request: http::request::Builder, body: reqwest::Body) -> Result<Response> {
        let invalid = |error: &dyn std::error::Error| Error::Refused(format!("cannot form the request: {error}"));
        let (mut parts, body) = request.body(body).map_err(|error| invalid(&error))?.into_parts();
        let path = parts.uri.path().to_owned();
        self.credentials.sign(&mut parts, &self.region).await?;
        let request = reqwest::Request::try_from(http::Request::from_parts(parts, body)).map_err(|e| invalid(&e))?;
        if request.url().path() != path {
            return Err(Error::Refused(format!("{path} cannot be sent without becoming another key")));
        }
        self.client.execute(request).await.map_err(|error| {
            let cause = root_cause(&error);
            Error::Transient(format!("cannot reach {}: {cause}; check --endpoint-url and the network", self.base()))
        })
    }

    async fn failure(&self, response: Response) -> Error {
        let (status, headers) = (response.status(), response.headers().clone());
        self.explain(reply::Failure::new(status, &headers, &response.bytes().await.unwrap_or_default()))
    }

    async fn head_headers(&self, key: &str) -> Result<Option<HeaderMap>> {
        if key.len() > LONGEST_KEY {
            return Ok(None);
        }
        let response = self.send(self.request(Method::HEAD, key, "")).await?;
        match response.status() {
            StatusCode::OK => Ok(Some(response.headers().clone())),
            StatusCode::NOT_FOUND => Ok(None),
            _ => Err(self.failure(response).await),
        }
    }

    fn explain(&self, failure: reply::Failure) -> Error {
        if failure.is_expired_token() {
            self.credentials.expire();
        }
        failure.into_error(&self.bucket, &self.region)
    }
}

#[async_trait]
impl Store for S3 {
    fn location(&self) -> &str {
        &self.location
    }

    fn identity(&self) -> &str {
        &self.identity
    }

    fn lists_from_any_key(&self) -> bool {
        // Directory buckets list in no order and have no start-after.
        !self.bucket.ends_with("--x-s3")
    }

    async fn list(&self, request: &ListRequest) -> Result<Page> {
        if request.prefix.len() > LONGEST_KEY {
            return Ok(Page::default());
        }
        let prefix = utf8_percent_encode(&request.prefix, QUERY);
        // XML cannot carry every character that a key can, so ask for encoded keys.
        let mut query = format!("?list-type=2&encoding-type=url&max-keys={}&prefix={prefix}", request.limit);
        if !request.deep {
            query += "&delimiter=%2F";
        }
        match &request.from {
            ListFrom::Start => {}
            ListFrom::After(key) => query += &format!("&start-after={}", utf8_percent_encode(key, QUERY)),
            ListFrom::Token(token) => query += &format!("&continuation-token={}", utf8_percent_encode(token, QUERY)),
        }
        let response = self.send(self.request(Method::GET, "", &query)).await?;
        if response.status() != StatusCode::OK {
            return Err(self.failure(response).await);
        }
        reply::page(&response.bytes().await.map_err(cut)?)
    }

    async fn head(&self, key: &str) -> Result<Option<Head>> {
        self.head_headers(key).await?.as_ref().map(reply::head).transpose()
    }

    async fn get(&self, key: &str, meta: &Meta, range: Range<u64>) -> Result<Body> {
        let request = self
            .request(Method::GET, key, "")
            .header(header::RANGE, format!("bytes={}-{}", range.start, range.end - 1))
            .header(header::IF_MATCH, format!("\"{}\"", meta.version));
        let response = self.send(request).await?;
        if !response.status().is_success() {
            return Err(self.failure(response).await);
        }
        reply::check_range(response.status(), response.headers(), meta, &range)?;
        Ok(response.bytes_stream().map_err(cut).boxed())
    }

    fn enforces_conditions(&self) -> bool {
        self.endpoint.is_none()
    }

    async fn put(&self, target: &Target, payload: &Payload, link: Option<&str>) -> Result<Stored> {
        self.put_object(target, payload, link).await
    }

    async fn copy(&self, original: &Original, target: &Target) -> Result<Stored> {
        self.copy_object(original, target).await
    }

    async fn begin(&self, target: &Target, like: Option<&Original>) -> Result<Upload> {
        self.begin_upload(target, like).await
    }

    async fn put_part(&self, upload: &Upload, number: u32, payload: &Payload) -> Result<Part> {
        self.upload_part(upload, number, payload).await
    }

    async fn copy_part(&self, upload: &Upload, number: u32, original: &Original, range: Range<u64>) -> Result<Part> {
        self.upload_copy(upload, number, original, range).await
    }

    async fn commit(&self, upload: &Upload, parts: &[Part], target: &Target) -> Result<Stored> {
        self.commit_upload(upload, parts, target).await
    }

    async fn abort(&self, upload: &Upload) -> Result<()> {
        self.abort_upload(upload).await
    }

    async fn delete(&self, key: &str, version: Option<&Version>) -> Result<()> {
        self.delete_object(key, version).await
    }
}

fn cut(error: reqwest::Error) -> Error {
    Error::Transient(format!("the reply was cut off: {}", root_cause(&error)))
}

fn parse_endpoint(text: &str) -> Result<Url> {
    let usable = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().is_none()
            && url.query().or(url.fragment()).is_none()
    };
    // The text is not repeated, because it may hold a password.
    let advice = "the endpoint must be a URL such as https://host:9000, with no user name or query";
    Url::parse(text).ok().filter(usable).ok_or_else(|| Error::Refused(advice.into()))
}
