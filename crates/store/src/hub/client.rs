//! Requests to the Hub, and to the hosts that it points to.
//!
//! Every request leaves through [`Client::send`], which gives the token to the endpoint's own scheme, host and port and
//! to no other. No address but the endpoint's is ever shown, because the others are signed.

use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use parking_lot::Mutex;
use reqwest::{Request, Response, Url};
use tokio::time::Instant;

use super::token::Token;
use super::window::Window;
use crate::web::Sender;
use crate::web::reply::{Document, malformed, text};
use crate::{Error, Options, Quota, Result};

const MOST_REDIRECTS: usize = 8;

/// The Hub counts these apart.
#[derive(Clone, Copy)]
pub enum Limit {
    Api,
    Files,
}

pub struct Client {
    sender: Sender,
    endpoint: Url,
    token: Token,
    /// The repository's page, for advice.
    page: String,
    windows: Mutex<[Window; 2]>,
    /// Until when the log has said that requests wait.
    announced: Mutex<Instant>,
}

/// Where the Hub's own redirects end.
pub enum Answer {
    Reply(Response),
    Elsewhere(Url),
}

impl Client {
    pub fn new(options: &Options, endpoint: Url, token: Token, page: String) -> Result<Self> {
        let windows = Mutex::new([Window::new("api"), Window::new("resolvers")]);
        Ok(Self { sender: Sender::new(options)?, endpoint, token, page, windows, announced: Instant::now().into() })
    }

    /// `path` is escaped already, and may have a query.
    pub fn url(&self, path: &str) -> Result<Url> {
        let text = format!("{}/{path}", self.endpoint.as_str().trim_end_matches('/'));
        let url = Url::parse(&text).ok().filter(|url| url.as_str() == text);
        url.ok_or_else(|| Error::Refused(format!("{path} cannot be asked for without becoming another name")))
    }

    pub fn quota(&self) -> Option<Quota> {
        self.windows.lock()[Limit::Files as usize].quota(Instant::now())
    }

    /// A successful reply of the API, from the Hub itself. A path that it lacks is [`Error::Gone`].
    pub async fn document(&self, url: Url) -> Result<Document> {
        match self.ask(Limit::Api, Method::GET, url, &HeaderMap::new()).await? {
            Answer::Reply(response) => Document::read(response).await,
            Answer::Elsewhere(url) => Err(Error::Refused(format!(
                "the endpoint points to {}; if you trust that, set HF_ENDPOINT to it",
                url.origin().ascii_serialization()
            ))),
        }
    }

    /// Asks the Hub within its limit, and follows it as long as it points to itself. A refusal is an error.
    pub async fn ask(&self, limit: Limit, method: Method, mut url: Url, headers: &HeaderMap) -> Result<Answer> {
        assert!(self.is_hub(&url), "only the Hub has limits and explains itself");
        let taken = self.windows.lock()[limit as usize].take(Instant::now());
        taken.map_err(|wait| self.rationed(wait))?;
        let token = self.token.header();
        for _ in 0..MOST_REDIRECTS {
            let response = self.send(method.clone(), url, headers, token.as_ref()).await?;
            // A renamed repository points to its new name, and a small file to the Hub's cache.
            match self.redirect(&response)? {
                Some(next) if self.is_hub(&next) => url = next,
                Some(next) => return Ok(Answer::Elsewhere(next)),
                None if response.status().is_success() => return Ok(Answer::Reply(response)),
                None => return Err(self.explain(limit, &Document::read(response).await?, token.as_ref()).await),
            }
        }
        Err(endless())
    }

    /// Fetches an address that the Hub has pointed to, with no token. The reply may be a refusal.
    pub async fn follow(&self, mut url: Url, headers: &HeaderMap) -> Result<Response> {
        for _ in 0..MOST_REDIRECTS {
            let response = self.send(Method::GET, url, headers, None).await?;
            let Some(next) = self.redirect(&response)? else { return Ok(response) };
            url = next;
        }
        Err(endless())
    }

    fn is_hub(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.origin()
    }

    async fn send(
        &self,
        method: Method,
        url: Url,
        headers: &HeaderMap,
        token: Option<&HeaderValue>,
    ) -> Result<Response> {
        let is_hub = self.is_hub(&url);
        assert!(is_hub || token.is_none(), "the token is for the Hub alone");
        let mut request = Request::new(method, url);
        *request.headers_mut() = headers.clone();
        // A range of compressed bytes is not that range of the file.
        request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        request.headers_mut().extend(token.map(|token| (header::AUTHORIZATION, token.clone())));
        let response = self.sender.send(request).await?;
        if is_hub {
            let now = Instant::now();
            self.windows.lock().iter_mut().for_each(|window| window.hear(response.headers(), now));
        }
        Ok(response)
    }

    fn redirect(&self, response: &Response) -> Result<Option<Url>> {
        if !response.status().is_redirection() {
            return Ok(None);
        }
        let location = response.headers().get(header::LOCATION).and_then(|to| str::from_utf8(to.as_bytes()).ok());
        let next = location.and_then(|location| response.url().join(location).ok());
        let next = next.ok_or_else(|| malformed("a redirect has no address"))?;
        // Anyone on the way could change the bytes of a plain connection, and a range has no checksum.
        if next.scheme() != "https" && next.scheme() != response.url().scheme() {
            return Err(Error::Refused("the Hub points to an address that is not https".into()));
        }
        Ok(Some(next))
    }

    fn rationed(&self, wait: std::time::Duration) -> Error {
        let advice = if self.token.header().is_none() { "; with a token it is higher" } else { "" };
        let said = format!("the Hub's limit on requests is used up for {} s{advice}", wait.as_secs_f64().ceil());
        let now = Instant::now();
        let mut announced = self.announced.lock();
        if *announced <= now {
            *announced = now + wait;
            tracing::warn!("waiting, as {said}");
        }
        Error::Rationed(said, wait)
    }

    /// The Hub's own message is never shown, because it may quote the request.
    async fn explain(&self, limit: Limit, reply: &Document, token: Option<&HeaderValue>) -> Error {
        if reply.status == StatusCode::UNAUTHORIZED && self.token.rejected(token).await {
            return Error::Transient("the token has been replaced".into());
        }
        let code = text(&reply.headers, "x-error-code").unwrap_or("");
        let said = reply.summary(code);
        let page = &self.page;
        let origin = &self.token.origin;
        let advice = match token {
            Some(_) => format!("check that the token from {origin} is valid and may read it"),
            None => format!("set HF_TOKEN or run `hf auth login` (credentials now: {origin})"),
        };
        match (reply.status.as_u16(), code) {
            (_, "GatedRepo") => {
                Error::Denied(format!("the repository is gated; ask for access at {page}, and then {advice}"))
            }
            (_, "RevisionNotFound") => Error::Refused(format!(
                "the repository has no such revision; {page} shows its branches and tags, and a / in one is written %2F"
            )),
            (_, "EgressLimitReached") => Error::Denied(format!("the account's downloads are used up ({said})")),
            // The Hub does not tell a stranger whether a private repository exists.
            (_, "RepoNotFound") | (401, _) => Error::Denied(format!(
                "the repository does not exist, or is private ({said}); check its name, which for a dataset begins \
                 hf://datasets/, or {advice}"
            )),
            (403, _) => Error::Denied(format!("the Hub denies access ({said}); see {page}, and {advice}")),
            (404, _) => Error::Gone,
            (429, _) => {
                let now = Instant::now();
                let window = &mut self.windows.lock()[limit as usize];
                window.refused(&reply.headers, now);
                window.wait(now).map_or_else(|| reply.throttled(code), |wait| self.rationed(wait))
            }
            _ => reply.failure(code),
        }
    }
}

fn endless() -> Error {
    Error::Refused(format!("the Hub's redirects do not end after {MOST_REDIRECTS}"))
}
