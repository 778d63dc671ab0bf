//! Writing to Google Cloud Storage.
//!
//! Its only large write that is both parallel and conditional is a composition, so each part is a hidden object beside
//! the target until the commit. https://cloud.google.com/storage/docs/composing-objects

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http::{Method, header};
use serde_json::{Value, json};

use super::reply::{self, Resource, Rewrite, WRITE_ID};
use super::{Gcs, path};
use crate::web::{bare, escape, whole};
use crate::{
    Algorithm, Error, HIDDEN, LINK, ListFrom, ListRequest, Original, Part, Payload, Result, Store, Stored, Target,
    Upload, new_id,
};

const COMPOSED_AT_ONCE: usize = 32;
const REQUESTS_AT_ONCE: usize = 64;
const JSON: &str = "application/json";

fn parts_prefix(upload: &Upload) -> String {
    let folder = &upload.key[..upload.key.rfind('/').map_or(0, |slash| slash + 1)];
    format!("{folder}{HIDDEN}{}-", upload.id)
}

/// https://cloud.google.com/storage/docs/request-preconditions
fn condition(target: &Target) -> Option<&str> {
    Some(target.replaces.as_ref().map_or("0", |version| &version.0))
}

impl Gcs {
    fn resource(&self, key: &str, metadata: Value) -> Value {
        let mut resource = json!({"name": key, "contentType": "application/octet-stream", "metadata": metadata});
        self.storage_class.iter().for_each(|class| resource["storageClass"] = json!(class));
        resource
    }

    /// https://cloud.google.com/storage/docs/uploading-objects#uploading-an-object
    async fn insert(&self, mut resource: Value, condition: Option<&str>, payload: &Payload) -> Result<Stored> {
        resource["crc32c"] = payload.checksum(Algorithm::Crc32c).await?.into();
        let boundary = new_id();
        let opening = format!(
            "--{boundary}\r\ncontent-type: {JSON}; charset=UTF-8\r\n\r\n{resource}\r\n\
             --{boundary}\r\ncontent-type: application/octet-stream\r\n\r\n"
        );
        let closing = format!("\r\n--{boundary}--");
        let query = [
            ("uploadType", Some("multipart")),
            ("ifGenerationMatch", condition),
            ("kmsKeyName", self.kms_key.as_deref()),
        ];
        let request = self
            .request(Method::POST, "/upload", "", &query)
            .header(header::CONTENT_TYPE, format!("multipart/related; boundary={boundary}"))
            .header(header::CONTENT_LENGTH, (opening.len() + closing.len()) as u64 + payload.length());
        let text = |text: String| stream::iter([Ok(Bytes::from(text))]);
        let body = reqwest::Body::wrap_stream(text(opening).chain(payload.chunks()).chain(text(closing)));
        Ok(reply::parse::<Resource>(&self.exchange((request, body)).await.map_err(Error::of_write)?)?.stored())
    }

    pub(super) async fn put_object(&self, target: &Target, payload: &Payload, link: Option<&str>) -> Result<Stored> {
        let mut metadata = json!({WRITE_ID: target.write_id});
        link.iter().for_each(|link| metadata[LINK] = json!(link));
        self.insert(self.resource(&target.key, metadata), condition(target), payload).await
    }

    /// https://cloud.google.com/storage/docs/json_api/v1/objects/rewrite
    pub(super) async fn rewrite(&self, original: &Original, target: &Target) -> Result<Stored> {
        let (from, generation) = (path(&original.key), Some(original.meta.version.0.as_str()));
        // The copy needs this write's id, and any metadata that is sent replaces all of the original's.
        let request = self.request(Method::GET, "", &from, &[("ifGenerationMatch", generation)]);
        let found: Value = reply::parse(&self.exchange(bare(request)).await?)?;
        if found["generation"].as_str() != generation {
            return Err(Error::Conflict);
        }
        let mut resource = self.resource(&target.key, json!({}));
        let kept =
            ["metadata", "contentType", "contentEncoding", "contentLanguage", "contentDisposition", "cacheControl"];
        let has = |name: &&str| if *name == "metadata" { found[name].is_object() } else { found[name].is_string() };
        kept.into_iter().filter(has).for_each(|name| resource[name] = found[name].clone());
        resource["metadata"][WRITE_ID] = json!(target.write_id);

        let (path, mut token) =
            (format!("{from}/rewriteTo/b/{}/o/{}", self.bucket, escape(&target.key)), None::<String>);
        loop {
            let query = [
                ("ifSourceGenerationMatch", generation),
                ("ifGenerationMatch", condition(target)),
                ("destinationKmsKeyName", self.kms_key.as_deref()),
                ("rewriteToken", token.as_deref()),
            ];
            let request = self.request(Method::POST, "", &path, &query).header(header::CONTENT_TYPE, JSON);
            match reply::parse(&self.exchange(whole(request, resource.to_string())).await?)? {
                Rewrite { resource: Some(copy), .. } => return Ok(copy.stored()),
                Rewrite { rewrite_token: Some(next), .. } => token = Some(next),
                _ => return Err(crate::web::reply::malformed("a copy neither ended nor went on")),
            }
        }
    }

    /// Each sending of a part has a name of its own, since one name takes only one write a second.
    pub(super) async fn upload_part(&self, upload: &Upload, number: u32, payload: &Payload) -> Result<Part> {
        let tag = format!("{}{:016x}", parts_prefix(upload), fastrand::u64(..));
        self.insert(self.resource(&tag, json!({})), None, payload).await?;
        Ok(Part { number, tag, checksum: None })
    }

    async fn compose(&self, parts: &[String], key: &str, metadata: Value, condition: Option<&str>) -> Result<Stored> {
        let sources: Vec<_> = parts.iter().map(|name| json!({"name": name})).collect();
        let body = json!({"sourceObjects": sources, "destination": self.resource(key, metadata)});
        let query = [("ifGenerationMatch", condition), ("kmsKeyName", self.kms_key.as_deref())];
        let request = self.request(Method::POST, "", &format!("{}/compose", path(key)), &query);
        let reply = self.exchange(whole(request.header(header::CONTENT_TYPE, JSON), body.to_string())).await;
        Ok(reply::parse::<Resource>(&reply.map_err(Error::of_write)?)?.stored())
    }

    pub(super) async fn commit_upload(&self, upload: &Upload, parts: &[Part], target: &Target) -> Result<Stored> {
        let mut names: Vec<_> = parts.iter().map(|part| part.tag.clone()).collect();
        while names.len() > COMPOSED_AT_ONCE {
            let join = |group: Vec<String>| async move {
                let name = format!("{}{:016x}", parts_prefix(upload), fastrand::u64(..));
                self.compose(&group, &name, json!({}), None).await.map(|_| name)
            };
            let groups: Vec<_> = names.chunks(COMPOSED_AT_ONCE).map(<[String]>::to_vec).collect();
            names = stream::iter(groups).map(join).buffered(REQUESTS_AT_ONCE).try_collect().await?;
        }
        self.compose(&names, &target.key, json!({WRITE_ID: target.write_id}), condition(target)).await
    }

    pub(super) async fn delete_parts(&self, upload: &Upload) -> Result<()> {
        let mut request = ListRequest { prefix: parts_prefix(upload), deep: true, from: ListFrom::Start, limit: 1000 };
        loop {
            let listing = self.listing(&request).await?;
            let names: Vec<_> = listing.items.into_iter().map(|part| part.name).collect();
            let parts = names.into_iter().filter(|name| name.starts_with(&request.prefix)).map(Ok).collect::<Vec<_>>();
            let delete = |name: String| async move { self.delete(&name, None).await };
            stream::iter(parts).try_for_each_concurrent(REQUESTS_AT_ONCE, delete).await?;
            match listing.next_page_token {
                Some(token) => request.from = ListFrom::Token(token),
                None => return Ok(()),
            }
        }
    }
}
