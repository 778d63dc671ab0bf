//! What the stores on the web share: an HTTP client, credentials that renew themselves, and distrust of replies.

mod credentials;
mod providers;
pub mod reply;
mod resolver;
pub mod text;

use std::time::Duration;

use http::header::ACCEPT_ENCODING;
use http::request::Builder;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, utf8_percent_encode};
use reqsign_core::SignRequest;
use reqwest::{Certificate, Client, ClientBuilder, Response, Url};

use self::credentials::Generation;
pub use self::credentials::{Credentials, Expiring, cause, unloadable};
pub use self::providers::context;
use self::reply::Document;
use crate::error::root_cause;
use crate::{Error, FileKind, ListFrom, ListRequest, Options, Payload, ReadStore, Result, read_text, retry};

const UNRESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const PATH: &AsciiSet = &UNRESERVED.remove(b'/');
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
const PROBE_PATIENCE: Duration = Duration::from_millis(600);
/// Less than the silence after which a caller gives the whole work up.
const STEP_PATIENCE: Duration = Duration::from_secs(40);
pub const LONGEST_KEY: usize = 1024;
/// As the origin of credentials.
pub const ANONYMOUS: &str = "none, as --no-sign-request asks";

/// As a query's value, or as one segment of a path.
pub fn escape(text: &str) -> PercentEncode<'_> {
    utf8_percent_encode(text, UNRESERVED)
}

pub fn escape_path(key: &str) -> PercentEncode<'_> {
    utf8_percent_encode(key, PATH)
}

/// A request and its body.
pub type Outgoing = (Builder, reqwest::Body);

pub fn bare(request: Builder) -> Outgoing {
    (request, Vec::new().into())
}

pub fn whole(request: Builder, body: String) -> Outgoing {
    (request.header(http::header::CONTENT_LENGTH, body.len()), body.into())
}

pub fn streamed(request: Builder, payload: &Payload) -> Outgoing {
    (request.header(http::header::CONTENT_LENGTH, payload.length()), reqwest::Body::wrap_stream(payload.chunks()))
}

fn client(options: &Options, tune: impl FnOnce(ClientBuilder) -> ClientBuilder) -> Result<Client> {
    let agent = concat!("feedfs/", env!("CARGO_PKG_VERSION"));
    let mut builder = Client::builder().user_agent(agent).dns_resolver(resolver::Resolver::default());
    if let Some(path) = options.ca_bundle.clone().or_else(|| options.variable(&["AWS_CA_BUNDLE"]).map(Into::into)) {
        let unusable = |cause: String| Error::Refused(format!("cannot use the CA bundle {}: {cause}", path.display()));
        let pem = read_text(&path, FileKind::Settings).map_err(|error| unusable(error.to_string()))?;
        let roots = Certificate::from_pem_bundle(pem.as_bytes()).ok().filter(|roots| !roots.is_empty());
        builder = builder.tls_certs_merge(roots.ok_or_else(|| unusable("it holds no PEM certificate".into()))?);
    }
    if let Some(url) = &options.proxy {
        let proxy = reqwest::Proxy::all(url)
            .map_err(|_| Error::Refused("the proxy must be a URL such as http://host:3128".into()))?;
        builder = builder.proxy(proxy.no_proxy(reqwest::NoProxy::from_env()));
    }
    tune(builder).build().map_err(|error| Error::Refused(format!("cannot set up HTTP: {}", root_cause(&error))))
}

/// Sends requests as they are, and follows no redirect.
#[derive(Clone)]
pub struct Sender {
    client: Client,
    has_proxy: bool,
}

impl Sender {
    pub fn new(options: &Options) -> Result<Self> {
        let client = client(options, |client| {
            // S3 closes idle connections after about 20 s, and a request that meets the close is lost.
            let client = client.pool_idle_timeout(Duration::from_secs(15)).connect_timeout(CONNECT_TIMEOUT);
            client.redirect(reqwest::redirect::Policy::none())
        })?;
        let proxies = ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"];
        Ok(Self { client, has_proxy: options.proxy.is_some() || options.variable(&proxies).is_some() })
    }

    /// An error names only the host, because a signed URL holds a secret.
    pub async fn send(&self, request: reqwest::Request) -> Result<Response> {
        let url = request.url();
        let port = url.port().map_or(String::new(), |port| format!(":{port}"));
        let host = format!("{}{port}", url.host_str().unwrap_or(""));
        self.client.execute(request).await.map_err(|error| {
            let cause = root_cause(&error.without_url());
            if cause.contains("certificate") {
                return Error::Refused(format!("{host} is not trusted: {cause}; pass its CA with --ca-bundle"));
            }
            let proxy = if self.has_proxy { "the proxy, " } else { "" };
            Error::Transient(format!("cannot reach {host}: {cause}; check {proxy}--endpoint-url and the network"))
        })
    }
}

/// Signs and sends requests.
#[derive(Clone)]
pub struct Caller<C> {
    sender: Sender,
    /// None for anonymous access.
    credentials: Option<Credentials<C>>,
}

impl<C: Expiring> Caller<C> {
    pub fn new(options: &Options, credentials: Option<Credentials<C>>) -> Result<Self> {
        Ok(Self { sender: Sender::new(options)?, credentials })
    }

    /// The same connections, with other credentials.
    pub fn with_credentials(&self, credentials: Credentials<C>) -> Self {
        Self { credentials: Some(credentials), ..self.clone() }
    }

    pub async fn send(&self, signer: &impl SignRequest<Credential = C>, (request, body): Outgoing) -> Result<Response> {
        let invalid =
            |error: &dyn std::error::Error| Error::Refused(format!("cannot form the request: {}", root_cause(error)));
        let (mut parts, body) = request.body(body).map_err(|error| invalid(&error))?.into_parts();
        // A signed URL may hold a secret, so only this one is ever shown.
        let unsigned = parts.uri.clone();
        // Cloudflare and Google change this header on its way, which would break a signature that covered it.
        let encoding = parts.headers.remove(ACCEPT_ENCODING);
        let mut used = Generation::default();
        if let Some(credentials) = &self.credentials {
            used = credentials.sign(signer, &mut parts).await?;
        }
        parts.headers.extend(encoding.map(|encoding| (ACCEPT_ENCODING, encoding)));
        let request = reqwest::Request::try_from(http::Request::from_parts(parts, body));
        let request = request.map_err(|error| invalid(&error.without_url()))?;
        if request.url().path() != unsigned.path() {
            return Err(Error::Refused(format!("{} cannot be sent without becoming another key", unsigned.path())));
        }
        let mut response = self.sender.send(request).await?;
        response.extensions_mut().insert(used);
        if let Some(credentials) = self.credentials.as_ref().filter(|_| response.status().is_success()) {
            credentials.accepted(used);
        }
        Ok(response)
    }

    /// `url`, with the query that `token` takes from the credentials.
    pub fn authorized_url(&self, url: &str, token: impl FnOnce(C) -> Option<String>) -> String {
        let query = self.credentials.as_ref().and_then(|credentials| token(credentials.current()));
        query.map_or(url.into(), |query| format!("{url}?{query}"))
    }

    /// Whether this reply's request was signed with credentials that have been replaced since.
    pub fn is_outdated(&self, reply: &Document) -> bool {
        self.credentials.as_ref().is_some_and(|credentials| credentials.have_changed_since(reply.signed_with))
    }

    /// The store has turned the credentials down in this reply. Returns whether the next request may have better ones.
    pub async fn rejected(&self, reply: &Document) -> bool {
        match &self.credentials {
            Some(credentials) => credentials.rejected(reply.signed_with).await,
            None => false,
        }
    }
}

/// Repeats one step of a longer piece of work, which would otherwise begin again, while it fails in a way that may pass.
pub async fn persist<T, F: Future<Output = Result<T>> + Send>(mut step: impl Fn() -> F) -> Result<T> {
    retry(STEP_PATIENCE, &mut step, |_| {}).await
}

/// For the requests of a connection's start, which no scheduler repeats.
pub async fn patiently<T, F: Future<Output = Result<T>> + Send>(mut send: impl Fn() -> F) -> Result<T> {
    tokio::time::timeout(PROBE_TIMEOUT, retry(PROBE_PATIENCE, &mut send, |_| {}))
        .await
        .map_err(|_| Error::Transient("the store did not answer; check --endpoint-url and the network".into()))?
}

/// Proves that `prefix` can be listed, which is all that credentials for one prefix allow.
pub async fn probe(store: &impl ReadStore, prefix: &str) -> Result<()> {
    let request = ListRequest { prefix: prefix.into(), deep: false, from: ListFrom::Start, limit: 1 };
    patiently(|| store.list(&request)).await.map(drop)
}

pub fn parse_endpoint(text: &str) -> Result<Url> {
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

/// A setting that is meant for another cloud is an error, since it may be asking for protection.
pub fn refuse_foreign(cloud: &str, flags: &[(&str, bool)]) -> Result<()> {
    let given = flags.iter().find(|(_, is_given)| *is_given);
    given.map_or(Ok(()), |(flag, _)| Err(Error::Refused(format!("{flag} does not apply to {cloud}; leave it out"))))
}
