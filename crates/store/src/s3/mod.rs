//! Amazon S3 and the stores that speak its protocol.

mod address;
mod credentials;
mod failure;
mod fallbacks;
mod passwords;
mod profiles;
mod reading;
mod reply;
mod session;
mod writing;

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use http::request::Builder;
use http::{Method, header};
use reqsign_aws_v4::{Credential, RequestSigner};
use reqsign_core::time::Timestamp;
use reqwest::{Response, Url};

use self::address::{Address, zone};
use self::credentials::Discovered;
use self::failure::Failure;
use crate::web::reply::Document;
use crate::web::{self, Caller, Outgoing, escape_path};
use crate::{Capabilities, Connection, Enforcement, Error, Feature, Options, Properties, Result, Source, Support};

const METADATA: &str = "x-amz-meta-";
const LINK: &str = "x-amz-meta-gcsfuse_symlink_target";
const WRITE_ID: &str = "x-amz-meta-feedfs-write";
const COPY_SOURCE: &str = "x-amz-copy-source";
const CLASS: &str = "x-amz-storage-class";
const ENCRYPTION: &str = "x-amz-server-side-encryption";
const KMS_KEY: &str = "x-amz-server-side-encryption-aws-kms-key-id";
/// S3 allows 15 minutes.
const HARMLESS_SKEW_SECONDS: i64 = 60;

pub struct S3 {
    caller: Caller<Credential>,
    /// For a directory bucket.
    session: Option<Caller<Credential>>,
    bucket: String,
    address: Address,
    signer: RequestSigner,
    session_signer: RequestSigner,
    /// How many seconds the store's clock is ahead, once it has complained.
    skew: AtomicI64,
    connection: Connection,
    capabilities: Capabilities,
    /// What the flags ask of everything that is written.
    wanted: Properties,
    wants_checksums: bool,
    requester_pays: bool,
    expected_owner: Option<String>,
}

fn capabilities(bucket: &str, found: &Discovered) -> Capabilities {
    use Feature::*;
    let is_aws = found.route.endpoint.is_none();
    let enforcement = if is_aws { Enforcement::Enforced } else { Enforcement::Untested };
    let capabilities = Capabilities::new(&[ForeignMarkers, KeyedCopies], enforcement);
    let optional = if is_aws { Support::Present } else { Support::Assumed };
    for feature in [ListV2, EncodedKeys, Crc32c, Copies, PartCopies] {
        capabilities.set(feature, optional);
    }
    if is_aws {
        // Elsewhere, only the commit would tell, after every byte has been sent. R2 refuses them.
        capabilities.confirm(UnevenParts);
    }
    // https://docs.aws.amazon.com/AmazonS3/latest/userguide/s3-express-differences.html
    if zone(bucket).is_none() {
        for feature in [StartAfter, AnyPrefix, Md5] {
            capabilities.confirm(feature);
        }
        if !found.wants_checksums {
            capabilities.set(Crc32c, Support::Absent);
        }
    }
    if found.options.hadoop_folders {
        capabilities.confirm(HadoopMarkers);
    }
    capabilities
}

impl S3 {
    pub async fn connect(
        Source { bucket, prefix, .. }: &Source,
        options: &Options,
        tell: impl FnOnce(&Connection),
    ) -> Result<Self> {
        let foreign =
            [("--key-file", options.key_file.is_some()), ("--billing-project", options.billing_project.is_some())];
        web::refuse_foreign("S3", &foreign)?;
        let mut found = credentials::discover(options, bucket).await?;
        let mut s3 = Self::new(bucket, &found)?;
        tell(&s3.connection);
        match web::probe(&s3, prefix).await {
            // A region from the environment is a guess about every bucket. Only the flag is a claim about this one.
            Err(Error::WrongRegion { actual, .. }) if options.region.is_none() => {
                found.route.region = actual;
                s3 = Self::new(bucket, &found)?;
                web::probe(&s3, prefix).await?;
            }
            outcome => outcome.map_err(|error| advise(error, &found))?,
        }
        if zone(bucket).is_some() && found.credentials.is_some() {
            s3.session = session::open(&s3.caller, &s3.address, web::context(&found.options)?).await;
        }
        Ok(s3)
    }

    fn new(bucket: &str, found: &Discovered) -> Result<Self> {
        let Discovered { route, options, .. } = found;
        let address = route.address(bucket)?;
        let connection = Connection {
            location: format!("s3\n{}\n{bucket}", route.endpoint.as_ref().map_or("aws", Url::as_str)),
            identity: found.identity.clone(),
            origin: found.origin.clone(),
            url: address.base.clone(),
            region: Some(address.region.clone()),
            caveat: None,
            commit: None,
        };
        Ok(Self {
            caller: Caller::new(options, found.credentials.clone())?,
            session: None,
            bucket: bucket.into(),
            signer: address.signer(false),
            session_signer: address.signer(true),
            address,
            skew: AtomicI64::new(0),
            connection,
            capabilities: capabilities(bucket, found),
            wanted: Properties::wanted(options),
            wants_checksums: found.wants_checksums,
            requester_pays: options.requester_pays,
            expected_owner: options.expected_owner.clone(),
        })
    }

    fn request(&self, method: Method, key: &str, query: &str) -> Builder {
        let mut request =
            Builder::new().method(method).uri(format!("{}/{}{query}", self.address.base, escape_path(key)));
        if self.requester_pays {
            request = request.header("x-amz-request-payer", "requester");
        }
        if let Some(account) = &self.expected_owner {
            request = request.header("x-amz-expected-bucket-owner", account);
        }
        request
    }

    /// A session is not good for a copy.
    fn session_for(&self, is_copy: bool) -> Option<&Caller<Credential>> {
        self.session.as_ref().filter(|_| !is_copy)
    }

    async fn send(&self, request: Outgoing) -> Result<Response> {
        let session = self.session_for(has_header(&request, COPY_SOURCE));
        let caller = session.unwrap_or(&self.caller);
        let skew = self.skew.load(Relaxed);
        if skew == 0 {
            return caller.send(if session.is_some() { &self.session_signer } else { &self.signer }, request).await;
        }
        let distance = Duration::from_secs(skew.unsigned_abs());
        let now = if skew > 0 { Timestamp::now() + distance } else { Timestamp::now() - distance };
        caller.send(&self.address.signer(session.is_some()).with_time(now), request).await
    }

    async fn exchange(&self, request: Outgoing) -> Result<Document> {
        Document::read(self.send(request).await?).await
    }

    async fn explain(&self, failure: Failure<'_>, is_copy: bool) -> Error {
        if failure.code == "RequestTimeTooSkewed" && self.follow_clock(failure.reply) {
            return Error::Transient("this machine's clock is wrong; set it".into());
        }
        let caller = self.session_for(is_copy).unwrap_or(&self.caller);
        let has_better = if failure.is_rejection() {
            caller.rejected(failure.reply).await
        } else {
            // The refusal of a HEAD gives no reason, and another request may have found a new key meanwhile.
            failure.code.is_empty() && failure.reply.status == 403 && caller.is_outdated(failure.reply)
        };
        failure.into_error(&self.bucket, &self.address.region, has_better)
    }

    /// Signs with the store's time from now on. Returns false if that cannot be what the reply complains of.
    fn follow_clock(&self, reply: &Document) -> bool {
        let Some(theirs) = web::reply::date(&reply.headers, header::DATE) else { return false };
        let measured = theirs - jiff::Timestamp::now().as_second();
        let skew = if measured.abs() > HARMLESS_SKEW_SECONDS { measured } else { 0 };
        let before = self.skew.swap(skew, Relaxed);
        if before == 0 && skew != 0 {
            tracing::warn!(
                "the store's clock is {skew} s ahead of this machine's; requests are signed with the store's"
            );
        }
        (before, skew) != (0, 0)
    }
}

fn has_header((request, _): &Outgoing, name: &str) -> bool {
    request.headers_ref().is_some_and(|headers| headers.contains_key(name))
}

/// Adds what else may be wrong when the first request fails.
fn advise(error: Error, found: &Discovered) -> Error {
    let route = &found.route;
    match error {
        Error::Transient(said) if route.endpoint.is_none() && found.is_region_guessed => {
            Error::Transient(format!("{said}; a private network reaches only its own region, so pass --region"))
        }
        Error::Refused(said) if route.endpoint.is_some() && route.virtual_host.is_none() && said.contains("HTTP") => {
            Error::Refused(format!("{said}; some stores need --addressing-style virtual"))
        }
        error => error,
    }
}
