//! Google Cloud Storage, through its JSON API. A version is a generation.

mod credentials;
mod folders;
mod reply;
mod writing;

use std::ops::Range;

use async_trait::async_trait;
use futures::{StreamExt, stream};
use http::request::Builder;
use http::{Method, header};
use reqsign_google::{Credential, RequestSigner};
use serde_json::Value;

use self::reply::{Fees, Listing, Resource};
use crate::web::reply::{Document, rejection};
use crate::web::{self, Caller, LONGEST_KEY, Outgoing, bare, escape};
use crate::{
    Body, Capabilities, Connection, Enforcement, Error, Feature, Head, ListFrom, ListRequest, Meta, Options, Page,
    Properties, ReadStore, Result, Source, Version,
};

const GOOGLE: &str = "https://storage.googleapis.com";
/// A full resource is five times as long.
const LISTED: &str = "kind,nextPageToken,prefixes,items(name,size,generation,updated,storageClass,metadata)";
const ZONAL: &str =
    "this is a zonal bucket, which takes writes only through Google's gRPC API; mount it with --read-only";

type Query<'a> = [(&'a str, Option<&'a str>)];

pub struct Gcs {
    caller: Caller<Credential>,
    signer: RequestSigner,
    server: String,
    bucket: String,
    connection: Connection,
    capabilities: Capabilities,
    billing_project: Option<String>,
    fees: Fees,
    /// What the flags ask of everything that is written.
    wanted: Properties,
}

fn capabilities(is_google: bool, options: &Options) -> Capabilities {
    use Feature::*;
    let features =
        [StartAfter, AnyPrefix, ForeignMarkers, Crc32c, Copies, LargeCopies, KeyedCopies, UnevenParts, LastingParts];
    let capabilities =
        Capabilities::new(&features, if is_google { Enforcement::Enforced } else { Enforcement::Untested });
    if options.hadoop_folders {
        capabilities.confirm(HadoopMarkers);
    }
    capabilities
}

impl Gcs {
    pub async fn connect(
        Source { bucket, prefix, .. }: &Source,
        options: &Options,
        tell: impl FnOnce(&Connection),
    ) -> Result<Self> {
        let unbilled = options.requester_pays && options.billing_project.is_none();
        let foreign = [
            ("--sse", options.sse.is_some()),
            ("--expected-bucket-owner", options.expected_owner.is_some()),
            ("--requester-pays without --billing-project", unbilled),
        ];
        web::refuse_foreign("Google Cloud Storage", &foreign)?;
        let named = options.endpoint_url.as_deref().or(options.variable(&["STORAGE_EMULATOR_HOST"]));
        let server = web::parse_endpoint(named.unwrap_or(GOOGLE))?;
        // gcsfuse wants the API's root at the end of a custom endpoint.
        let server = server.as_str().trim_end_matches('/').trim_end_matches("/storage/v1").to_owned();
        let location = format!("gs\n{server}\n{bucket}");
        let mut connection = Connection { location, url: format!("{server}/{bucket}"), ..Connection::anonymous() };
        let mut signing = None;
        if !options.anonymous {
            signing = Some(credentials::discover(options, server != GOOGLE, &mut connection).await?);
        }
        let mut gcs = Self {
            caller: Caller::new(options, signing)?,
            signer: RequestSigner::new("storage"),
            capabilities: capabilities(server == GOOGLE, options),
            server,
            bucket: bucket.clone(),
            connection,
            billing_project: options.billing_project.clone(),
            fees: if options.billing_project.is_some() { Fees::Always } else { Fees::ByClass },
            wanted: Properties::wanted(options),
        };
        tell(&gcs.connection);
        web::probe(&gcs, prefix).await?;
        gcs.learn_kind_of_bucket(prefix).await?;
        Ok(gcs)
    }

    /// Emulators have neither request, and the second takes a right that many users lack.
    /// https://cloud.google.com/storage/docs/json_api/v1/buckets/getStorageLayout
    async fn learn_kind_of_bucket(&mut self, prefix: &str) -> Result<()> {
        let ask = async |path, query| match web::patiently(|| self.fetch(path, query)).await {
            Err(error) if error.is_retryable() && self.server == GOOGLE => Err(error),
            found => Ok(found.unwrap_or(Value::Null)),
        };
        let below = [("prefix", Some(prefix).filter(|prefix| !prefix.is_empty()))];
        let (layout, bucket) =
            tokio::try_join!(ask("/storageLayout", &below), ask("", &[("fields", Some("autoclass"))]))?;
        if layout["hierarchicalNamespace"]["enabled"] == true {
            self.capabilities.confirm(Feature::RealFolders);
        }
        self.connection.region = layout["location"].as_str().map(str::to_lowercase);
        self.connection.caveat = (layout["locationType"] == "zone").then(|| ZONAL.into());
        if bucket["autoclass"]["enabled"] == true && self.fees == Fees::ByClass {
            self.fees = Fees::Never;
        }
        Ok(())
    }

    /// `api` is empty, `/upload` or `/download`, and `path` follows the bucket.
    fn request(&self, method: Method, api: &str, path: &str, query: &Query) -> Builder {
        let billing = [("userProject", self.billing_project.as_deref()), ("prettyPrint", Some("false"))];
        let pair = |(name, value): &(&str, Option<&str>)| Some(format!("{name}={}", escape((*value)?)));
        let query: Vec<_> = query.iter().chain(&billing).filter_map(pair).collect();
        let Self { server, bucket, .. } = self;
        Builder::new().method(method).uri(format!("{server}{api}/storage/v1/b/{bucket}{path}?{}", query.join("&")))
    }

    async fn ask(&self, request: Outgoing) -> Result<Document> {
        Document::read(self.caller.send(&self.signer, request).await?).await
    }

    /// A 404 is [`Error::Gone`].
    async fn exchange(&self, request: Outgoing) -> Result<Document> {
        let reply = self.ask(request).await?;
        if reply.status.is_success() { Ok(reply) } else { Err(self.explain(&reply).await) }
    }

    async fn fetch<T: serde::de::DeserializeOwned>(&self, path: &str, query: &Query<'_>) -> Result<T> {
        reply::parse(&self.exchange(bare(self.request(Method::GET, "", path, query))).await?)
    }

    /// https://cloud.google.com/storage/docs/json_api/v1/status-codes
    async fn explain(&self, reply: &Document) -> Error {
        let error = &serde_json::from_slice::<Value>(&reply.body).unwrap_or_default()["error"];
        let reason = error["errors"][0]["reason"].as_str().unwrap_or("");
        let said = reply.summary(reason);
        let mentions = |words| error["message"].to_string().contains(words);
        match reply.status.as_u16() {
            404 => Error::Gone,
            401 => rejection(&said, self.caller.rejected(reply).await, "log in again, or check --key-file"),
            403 if reason.ends_with("ateLimitExceeded") => reply.throttled(reason),
            403 => Error::Denied(format!(
                "access denied ({said}); on {:?}, reading takes roles/storage.objectViewer, and writing \
                 roles/storage.objectUser",
                self.bucket
            )),
            400 if mentions("requester pays") => Error::Denied("the requester pays; pass --billing-project".into()),
            400 if mentions("CRC32C") => Error::Transient("the bytes were damaged on their way to the store".into()),
            _ => reply.failure(reason),
        }
    }

    async fn listing(&self, request: &ListRequest) -> Result<Listing> {
        let (start, token) = match &request.from {
            ListFrom::Start => (None, None),
            ListFrom::After(key) => (Some(key.as_str()), None),
            ListFrom::Token(token) => (None, Some(token.as_str())),
        };
        let limit = request.limit.to_string();
        let with_folders = !request.deep && self.capabilities.has(Feature::RealFolders);
        let query = [
            ("prefix", Some(request.prefix.as_str())),
            ("delimiter", (!request.deep).then_some("/")),
            ("includeFoldersAsPrefixes", with_folders.then_some("true")),
            ("maxResults", Some(&limit)),
            ("startOffset", start),
            ("pageToken", token),
            ("fields", Some(LISTED)),
        ];
        match self.fetch("/o", &query).await {
            Err(Error::Gone) => Err(web::reply::no_bucket(&self.bucket)),
            listing => listing,
        }
    }

    async fn list_objects(&self, request: &ListRequest) -> Result<Page> {
        Ok(self.listing(request).await?.page(self.fees)?.without_start(&request.from))
    }
}

fn path(key: &str) -> String {
    format!("/o/{}", escape(key))
}

#[async_trait]
impl ReadStore for Gcs {
    fn connection(&self) -> &Connection {
        &self.connection
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    async fn list(&self, request: &ListRequest) -> Result<Page> {
        if request.prefix.len() > LONGEST_KEY {
            return Ok(Page::default());
        }
        if self.capabilities.has(Feature::RealFolders) {
            return self.list_with_folders(request).await;
        }
        self.list_objects(request).await
    }

    async fn head(&self, key: &str) -> Result<Option<Head>> {
        // No name can hold a line break, and asking for one is an error.
        // https://cloud.google.com/storage/docs/objects#naming
        if key.len() > LONGEST_KEY || key.contains(['\r', '\n']) {
            return Ok(None);
        }
        match self.fetch::<Resource>(&path(key), &[]).await {
            Err(Error::Gone) => Ok(None),
            resource => resource?.head(self.fees).map(Some),
        }
    }

    async fn get(&self, key: &str, meta: &Meta, range: Range<u64>) -> Result<Body> {
        let generation = (!meta.version.is_any()).then_some(meta.version.0.as_str());
        let request =
            self.request(Method::GET, "/download", &path(key), &[("alt", Some("media")), ("generation", generation)]);
        // Without this, an object with gzip encoding is unzipped, and the range is ignored.
        // https://cloud.google.com/storage/docs/transcoding
        let request = web::reply::ranged(request, meta, &range).header(header::ACCEPT_ENCODING, "gzip");
        let response = self.caller.send(&self.signer, bare(request)).await?;
        if !response.status().is_success() {
            return Err(self.explain(&Document::read(response).await?).await);
        }
        let checksum = reply::checksum(response.headers());
        let sent = web::reply::text(response.headers(), "x-goog-generation").map(|sent| Version(sent.into()));
        if let Some(sent) = sent {
            return web::reply::body(response, &sent, meta, &range, checksum);
        }
        // Emulators ignore the generation that was asked for, do not say which they sent, and serve one request at a time.
        let mut body = web::reply::body(response, &meta.version, meta, &range, checksum)?;
        body.chunks = stream::iter(body.chunks.collect::<Vec<_>>().await).boxed();
        let is_current = self.head(key).await?.is_some_and(|head| meta.version.admits(&head.meta.version));
        if is_current { Ok(body) } else { Err(Error::Gone) }
    }
}
