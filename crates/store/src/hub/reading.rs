//! Fetches a range of a file, from the Hub or from where it points.

use std::ops::Range;

use http::request::Builder;
use http::{HeaderMap, Method, StatusCode, header};
use reqwest::{Response, Url};

use super::Hub;
use super::addresses::Address;
use super::client::{Answer, Limit};
use super::names::{Blob, Hash};
use crate::web::reply::{self, Document, malformed, text};
use crate::{Body, Error, Meta, Result};

impl Hub {
    pub(super) async fn read(&self, key: &str, blob: Blob, wanted: &Meta, range: Range<u64>) -> Result<Body> {
        let listed = blob.meta(self.commit.modified);
        if !wanted.version.admits(&listed.version) || wanted.size != listed.size {
            return Err(Error::Gone);
        }
        let headers = reply::ranged(Builder::new(), &listed, &range).headers_ref().cloned().unwrap_or_default();
        let url = self.commit.file_url(&self.client, key)?;
        let response = match blob.hash {
            Hash::Git(_) => self.fetch_from_hub(url, &headers).await,
            Hash::Large(_) => self.fetch_large(key, url, &headers).await,
        };
        let response = response.map_err(|error| match error {
            // It cannot have changed, so looking it up again would find the same.
            Error::Gone => Error::Refused("the Hub lists this file, but does not serve it".into()),
            error => error,
        })?;
        if text(response.headers(), header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
            return Err(malformed("it is compressed"));
        }
        // The commit in the address pins the version. The ETags of the hosts that serve files are not its hash.
        reply::body(response, &listed.version, &listed, &range, blob.checksum())
    }

    async fn resolve(&self, method: Method, url: Url, headers: &HeaderMap) -> Result<Answer> {
        let answer = self.client.ask(Limit::Files, method, url, headers).await?;
        if let Answer::Reply(response) = &answer
            && text(response.headers(), "x-repo-commit").is_some_and(|sha| sha != self.commit.sha)
        {
            return Err(Error::Refused("the endpoint sends files of another commit than was asked for".into()));
        }
        Ok(answer)
    }

    async fn fetch_from_hub(&self, url: Url, headers: &HeaderMap) -> Result<Response> {
        match self.resolve(Method::GET, url, headers).await? {
            Answer::Reply(response) => Ok(response),
            Answer::Elsewhere(signed) => accepted(self.client.follow(signed, headers).await?).await,
        }
    }

    async fn fetch_large(&self, key: &str, url: Url, headers: &HeaderMap) -> Result<Response> {
        let slot = self.addresses.slot(key);
        // The first turn may find an address that has expired, and the second then gets a new one.
        let mut may_renew = true;
        loop {
            let mut known = slot.lock().await;
            let address = match &*known {
                Some(address) => address.clone(),
                None => {
                    may_renew = false;
                    known.insert(self.locate(url.clone()).await?).clone()
                }
            };
            drop(known);
            let Address::Signed(signed) = &address else { return self.fetch_from_hub(url, headers).await };
            let response = self.client.follow(signed.clone(), headers).await?;
            if is_refusal(response.status()) {
                // Another range may have renewed it already.
                slot.lock().await.take_if(|known| *known == address);
                if std::mem::take(&mut may_renew) {
                    continue;
                }
            }
            return accepted(response).await;
        }
    }

    /// With no range, so that the address cannot be signed for that range alone.
    async fn locate(&self, url: Url) -> Result<Address> {
        Ok(match self.resolve(Method::HEAD, url, &HeaderMap::new()).await? {
            Answer::Reply(_) => Address::Hub,
            Answer::Elsewhere(signed) => Address::Signed(signed),
        })
    }
}

/// Hosts differ in what they say to an address that has expired.
fn is_refusal(status: StatusCode) -> bool {
    matches!(status.as_u16(), 400 | 401 | 403 | 404 | 410)
}

/// For the reply of a host other than the Hub.
async fn accepted(response: Response) -> Result<Response> {
    if response.status().is_success() {
        return Ok(response);
    }
    let host = response.url().host_str().unwrap_or("").to_owned();
    let reply = Document::read(response).await?;
    if is_refusal(reply.status) {
        let said = reply.summary("");
        return Err(Error::Denied(format!("{host} refuses the address that the Hub gave ({said}); check any proxy")));
    }
    Err(reply.failure(""))
}
