//! Lists a commit's folders, each once, a page at a time. A caller that gives up loses only the page that was on its way.

use std::collections::HashMap;
use std::sync::Arc;

use http::{HeaderMap, header};
use parking_lot::Mutex;
use serde::Deserialize;

use super::client::Client;
use super::commit::Commit;
use super::names::{Blob, Hash, Names, Scope};
use crate::web::reply::{Document, malformed};
use crate::{Error, Result};

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(flatten)]
    content: Content,
    /// With this, the entry's own hash is that of a pointer to the file.
    lfs: Option<Content>,
}

#[derive(Deserialize)]
struct Content {
    #[serde(default)]
    oid: String,
    size: Option<u64>,
}

/// The query of a listing's next page, once it has had a first.
type Cursor = Arc<tokio::sync::Mutex<Option<String>>>;

#[derive(Default)]
pub struct Tree {
    pub names: Mutex<Names>,
    unfinished: Mutex<HashMap<Scope, Cursor>>,
}

impl Tree {
    /// Fetches the next page, if there is one. Returns whether all of `scope` is known now.
    pub async fn advance(&self, client: &Client, commit: &Commit, scope: &Scope) -> Result<bool> {
        if self.names.lock().knows(scope) {
            return Ok(true);
        }
        let cursor = self.unfinished.lock().entry(scope.clone()).or_default().clone();
        let mut cursor = cursor.lock().await;
        if !self.names.lock().knows(scope) {
            let mut url = commit.listing_url(client, &scope.folder, scope.deep)?;
            if let Some(query) = &*cursor {
                url.set_query(Some(query));
            }
            let next = match client.document(url).await {
                // There is no such folder.
                Err(Error::Gone) if cursor.is_none() => None,
                Err(Error::Gone) => return Err(malformed("a page of a listing is missing")),
                reply => self.enter(scope, &reply?)?,
            };
            if next.is_some() {
                if next == *cursor {
                    return Err(malformed("a page of a listing points to itself"));
                }
                *cursor = next;
                return Ok(false);
            }
            self.names.lock().complete(scope.clone());
        }
        self.unfinished.lock().remove(scope);
        Ok(true)
    }

    /// Returns the query of the next page.
    fn enter(&self, scope: &Scope, reply: &Document) -> Result<Option<String>> {
        let entries: Vec<Entry> = serde_json::from_slice(&reply.body).map_err(|_| malformed("it is no listing"))?;
        let mut names = self.names.lock();
        for entry in entries.iter().filter(|entry| entry.path.starts_with(&scope.folder)) {
            if entry.path.split('/').any(|name| matches!(name, "" | "." | "..")) {
                tracing::warn!("leaving out {:?}, which cannot be a path", entry.path);
            } else if entry.kind == "directory" {
                names.add(&format!("{}/", entry.path), None);
            } else if entry.kind == "file" {
                names.add(&entry.path, Some(entry.blob()?));
            }
        }
        next_query(&reply.headers)
    }
}

impl Entry {
    fn blob(&self) -> Result<Blob> {
        let content = self.lfs.as_ref().unwrap_or(&self.content);
        // Such stars would make all files of one name and size the same version.
        if content.oid.starts_with('*') {
            return Err(Error::Denied(
                "the Hub hides the files' hashes; ask for access to this gated repository".into(),
            ));
        }
        let digest = hex::decode(&content.oid).unwrap_or_default();
        let hash =
            if self.lfs.is_some() { digest.try_into().map(Hash::Large) } else { digest.try_into().map(Hash::Git) };
        let blob = hash.ok().zip(content.size).map(|(hash, size)| Blob { size, hash });
        blob.ok_or_else(|| malformed(format!("{:?} has no hash or no size", self.path)))
    }
}

/// From `Link: <URL>; rel="next"`. The rest of that URL is not used: a mirror passes on the Hub's own host in it.
fn next_query(headers: &HeaderMap) -> Result<Option<String>> {
    for value in headers.get_all(header::LINK) {
        let value = String::from_utf8_lossy(value.as_bytes());
        for (url, parameters) in value.split('<').filter_map(|link| link.split_once('>')) {
            if parameters.split([';', ',']).any(|word| matches!(word.trim(), "rel=\"next\"" | "rel=next")) {
                let (_, query) = url.split_once('?').ok_or_else(|| malformed("the next page has no cursor"))?;
                return Ok(Some(query.into()));
            }
        }
    }
    Ok(None)
}
