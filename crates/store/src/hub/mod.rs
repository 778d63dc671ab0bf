//! One commit of a repository on the Hugging Face Hub, read-only. A key is a path in it, and a version a content's hash.
//! https://huggingface.co/docs/hub/api

mod addresses;
mod client;
mod commit;
mod names;
mod reading;
mod token;
mod tree;
mod window;

use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;

use self::addresses::Addresses;
use self::client::Client;
use self::commit::Commit;
use self::names::{Blob, Scope};
use self::token::Token;
use self::tree::Tree;
use crate::repository::Repository;
use crate::{
    Body, Capabilities, Connection, Enforcement, Error, Head, ListFrom, ListRequest, Meta, Options, Original, Page,
    Part, Payload, Properties, Quota, ReadStore, Result, Source, Stored, Target, Upload, Version, WriteStore,
    folder_of, retry, web,
};

const HUB: &str = "https://huggingface.co";
const OPENING_TIMEOUT: Duration = Duration::from_secs(20);
const OPENING_PATIENCE: Duration = Duration::from_secs(2);

pub struct Hub {
    client: Client,
    commit: Commit,
    tree: Tree,
    addresses: Addresses,
    connection: Connection,
    capabilities: Capabilities,
}

/// For the requests of a connection's start, which no scheduler repeats. They too wait for the Hub's next window.
async fn opening<T, F: Future<Output = Result<T>> + Send>(send: impl Fn() -> F + Sync) -> Result<T> {
    let silence = || Error::Transient("the Hub did not answer; check HF_ENDPOINT and the network".into());
    let mut attempt = || {
        let sending = tokio::time::timeout(OPENING_TIMEOUT, send());
        async move { sending.await.map_err(|_| silence())? }
    };
    retry(OPENING_PATIENCE, &mut attempt, |_| {}).await
}

impl Hub {
    pub async fn connect(source: &Source, options: &Options, tell: impl FnOnce(&Connection)) -> Result<Self> {
        let foreign = [
            ("--sse", options.sse.is_some()),
            ("--expected-bucket-owner", options.expected_owner.is_some()),
            ("--requester-pays", options.requester_pays),
        ];
        web::refuse_foreign("the Hugging Face Hub", &foreign)?;
        let (repository, _) = Repository::parse(&source.bucket).map_err(Error::Refused)?;
        let named = options.endpoint_url.as_deref().or(options.variable(&["HF_ENDPOINT"]));
        let endpoint = web::parse_endpoint(named.unwrap_or(HUB))?;
        let url = format!("{}/{}", endpoint.as_str().trim_end_matches('/'), repository.path());
        let token = Token::find(options)?;
        let mut connection = Connection {
            // Without the revision, so that revisions share what is cached.
            location: format!("hf\n{url}"),
            identity: token.identity(),
            origin: token.origin.clone(),
            url: url.clone(),
            ..Connection::default()
        };
        tell(&connection);
        let client = Client::new(options, endpoint, token, url)?;
        let commit = opening(|| Commit::pin(&client, &repository)).await?;
        connection.commit = Some(commit.sha.clone());
        let capabilities = Capabilities::new(&[], Enforcement::Refused);
        let hub =
            Self { client, commit, tree: Tree::default(), addresses: Addresses::default(), connection, capabilities };
        hub.probe(&source.prefix).await?;
        Ok(hub)
    }

    /// The first page of a deep listing is all of most repositories, and then no name takes another request.
    async fn probe(&self, folder: &str) -> Result<()> {
        let scope = Scope { folder: folder.into(), deep: true };
        let is_whole = opening(|| self.advance(&scope)).await?;
        if is_whole && !folder.is_empty() && !self.tree.names.lock().has_folder(folder) {
            let path = folder.trim_end_matches('/');
            let advice = "name a folder and not a file, and write a revision as org/name@revision/folder";
            return Err(Error::Refused(format!("the repository has no folder {path:?}; {advice}")));
        }
        Ok(())
    }

    async fn advance(&self, scope: &Scope) -> Result<bool> {
        self.tree.advance(&self.client, &self.commit, scope).await
    }

    async fn find(&self, key: &str) -> Result<Option<Blob>> {
        let scope = Scope { folder: folder_of(key).into(), deep: false };
        let known = || self.tree.names.lock().file(key);
        while known().is_none() && !self.advance(&scope).await? {}
        Ok(known())
    }
}

#[async_trait]
impl ReadStore for Hub {
    fn connection(&self) -> &Connection {
        &self.connection
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn quota(&self) -> Option<Quota> {
        self.client.quota()
    }

    /// Its pages are empty until the Hub has sent its last, because only then is the first key known.
    async fn list(&self, request: &ListRequest) -> Result<Page> {
        let folder = request.prefix.clone();
        if folder_of(&folder) != folder {
            return Err(Error::Refused("the Hub lists only whole folders".into()));
        }
        // A lookup asks whether a name is a file and whether it is a folder. One listing of its parent answers both.
        if !request.deep && !folder.is_empty() && !self.tree.names.lock().has_folder(&folder) {
            self.find(folder.trim_end_matches('/')).await?;
        }
        if !self.advance(&Scope { folder, deep: request.deep }).await? {
            let next = match &request.from {
                ListFrom::Start => request.prefix.clone(),
                ListFrom::After(key) | ListFrom::Token(key) => key.clone(),
            };
            return Ok(Page { next: Some(next), ..Page::default() });
        }
        Ok(self.tree.names.lock().page(request, self.commit.modified))
    }

    async fn head(&self, key: &str) -> Result<Option<Head>> {
        let head = |blob: Blob| Head {
            meta: blob.meta(self.commit.modified),
            write_id: None,
            checksum: blob.checksum(),
            properties: Properties::default(),
        };
        Ok(self.find(key).await?.map(head))
    }

    async fn get(&self, key: &str, meta: &Meta, range: Range<u64>) -> Result<Body> {
        let blob = self.find(key).await?.ok_or(Error::Gone)?;
        self.read(key, blob, meta, range).await
    }
}

fn read_only<T>() -> Result<T> {
    Err(Error::Denied("a repository of the Hub is read-only".into()))
}

#[async_trait]
impl WriteStore for Hub {
    async fn put(&self, _: &Target, _: &Payload, _: Option<&str>) -> Result<Stored> {
        read_only()
    }

    async fn copy(&self, _: &Original, _: &Target) -> Result<Stored> {
        read_only()
    }

    async fn begin(&self, _: &Target, _: Option<&Original>) -> Result<Upload> {
        read_only()
    }

    async fn put_part(&self, _: &Upload, _: u32, _: &Payload) -> Result<Part> {
        read_only()
    }

    async fn commit(&self, _: &Upload, _: &[Part], _: &Target) -> Result<Stored> {
        read_only()
    }

    async fn abort(&self, _: &Upload) -> Result<()> {
        read_only()
    }

    async fn delete(&self, _: &str, _: Option<&Version>) -> Result<()> {
        read_only()
    }
}
