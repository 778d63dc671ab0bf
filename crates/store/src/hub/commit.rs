//! The commit that a revision stands for when the store is opened. Every later request names it, so nothing changes.

use reqwest::Url;
use serde::Deserialize;
use serde_json::Value;

use super::client::Client;
use crate::repository::{Kind, Repository, is_id};
use crate::web::reply::malformed;
use crate::web::{escape, escape_path};
use crate::{Error, Result};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Described {
    id: Option<String>,
    sha: String,
    last_modified: Option<String>,
    /// False, or how access is granted.
    #[serde(default)]
    gated: Value,
}

pub struct Commit {
    repository: Repository,
    pub sha: String,
    /// Seconds since 1970. It stands for every file, since their own dates take twenty times the requests.
    pub modified: i64,
}

impl Commit {
    /// Also proves that the files may be read.
    pub async fn pin(client: &Client, named: &Repository) -> Result<Self> {
        let revision = escape(named.revision.as_deref().unwrap_or("main"));
        // Unless fields are named, the reply lists every file. A space cannot be gated, and refuses the question.
        let gated = if named.kind == Kind::Space { "" } else { "&expand=gated" };
        let url = client.url(&format!("{}/revision/{revision}?expand=sha&expand=lastModified{gated}", api(named)))?;
        let reply = match client.document(url).await {
            Err(Error::Gone) => {
                let advice = "check its name, which for a dataset begins hf://datasets/, and HF_ENDPOINT";
                return Err(Error::Refused(format!("the repository or its revision does not exist; {advice}")));
            }
            reply => reply?,
        };
        let described: Described = serde_json::from_slice(&reply.body).map_err(|_| malformed("it names no commit"))?;
        if described.sha.len() != 40 || hex::decode(&described.sha).is_err() {
            return Err(malformed("it names no commit"));
        }
        // The present name of a renamed repository spares every request a redirect.
        let id = described.id.filter(|id| is_id(id)).unwrap_or_else(|| named.id.clone());
        let repository = Repository { id, ..named.clone() };
        if !matches!(described.gated, Value::Null | Value::Bool(false)) {
            // Anyone may list a gated repository, so the mount would work and each read would fail.
            match client.document(client.url(&format!("{}/auth-check", api(&repository)))?).await {
                // A mirror may lack this request.
                Ok(_) | Err(Error::Gone | Error::Refused(_)) => {}
                Err(error) => return Err(error),
            }
        }
        let modified = described.last_modified.and_then(|time| time.parse().ok()).map_or(0, jiff::Timestamp::as_second);
        Ok(Self { repository, sha: described.sha, modified })
    }

    /// `folder` is empty or ends in `/`.
    pub fn listing_url(&self, client: &Client, folder: &str, deep: bool) -> Result<Url> {
        let path = format!("{}/tree/{}/{}", api(&self.repository), self.sha, escape_path(folder));
        client.url(&format!("{}?recursive={deep}&expand=false", path.trim_end_matches('/')))
    }

    pub fn file_url(&self, client: &Client, key: &str) -> Result<Url> {
        client.url(&format!("{}/resolve/{}/{}", self.repository.path(), self.sha, escape_path(key)))
    }
}

fn api(repository: &Repository) -> String {
    format!("api/{}/{}", repository.kind.plural(), repository.id)
}
