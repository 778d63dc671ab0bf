//! As much of Google Cloud Storage's JSON API as gcsfuse needs in order to read.
//! https://cloud.google.com/storage/docs/json_api/v1

use std::collections::HashMap;

use http::{Response, StatusCode, header};
use percent_encoding::percent_decode_str;
use s3s::Body;
use s3s::dto::{Range, StreamingBlob};
use serde_json::{Value, json};

use crate::link::{Request, Wire};
use crate::server::json_reply;
use crate::{BUCKET, Bucket, Object};

const PAGE: usize = 1000;

type Query = HashMap<String, String>;

/// The part of a path after the API's root, if the path belongs to this API.
pub fn route(path: &str) -> Option<&str> {
    path.strip_prefix("/download").unwrap_or(path).strip_prefix("/storage/v1/b/")
}

pub async fn answer(bucket: &Bucket, wire: &Wire, route: &str, request: &http::request::Parts) -> Response<Body> {
    respond(bucket, wire, route, request).await.unwrap_or_else(|status| {
        json_reply(status, &json!({"error": {"code": status.as_u16(), "message": status.canonical_reason()}}))
    })
}

async fn respond(
    bucket: &Bucket,
    wire: &Wire,
    route: &str,
    request: &http::request::Parts,
) -> Result<Response<Body>, StatusCode> {
    let query: Query = form_urlencoded::parse(request.uri.query().unwrap_or("").as_bytes()).into_owned().collect();
    let route = route.strip_prefix(BUCKET).ok_or(StatusCode::NOT_FOUND)?;
    let kind = match route {
        "/o" => Request::List,
        _ if query.get("alt").is_some_and(|alt| alt == "media") => Request::Get,
        _ => Request::Head,
    };
    wire.receive(kind).await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    match route {
        "" => return Ok(json_reply(StatusCode::OK, &json!({"kind": "storage#bucket", "name": BUCKET}))),
        "/o" => return Ok(json_reply(StatusCode::OK, &list(bucket, &query))),
        _ => {}
    }
    let key = percent_decode_str(route.strip_prefix("/o/").ok_or(StatusCode::NOT_FOUND)?).decode_utf8_lossy();
    let current = |object: &Object| query.get("generation").is_none_or(|g| *g == object.generation().to_string());
    let object = bucket.get(&key).filter(current).ok_or(StatusCode::NOT_FOUND)?;
    if kind == Request::Head {
        return Ok(json_reply(StatusCode::OK, &resource(&key, &object)));
    }
    let asked = request.headers.get(header::RANGE).and_then(|value| Range::parse(value.to_str().ok()?).ok());
    let mut reply = Response::builder().header("x-goog-generation", object.generation());
    let mut range = 0..object.size;
    if let Some(asked) = asked {
        range = asked.check(object.size).map_err(|_| StatusCode::RANGE_NOT_SATISFIABLE)?;
        let content_range = format!("bytes {}-{}/{}", range.start, range.end - 1, object.size);
        reply = reply.status(StatusCode::PARTIAL_CONTENT).header(header::CONTENT_RANGE, content_range);
    }
    let reply = reply.header(header::CONTENT_LENGTH, range.end - range.start);
    reply.body(StreamingBlob::wrap(wire.body(object, range)).into()).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}

fn list(bucket: &Bucket, query: &Query) -> Value {
    let text = |name: &str| query.get(name).map_or("", String::as_str);
    let limit = text("maxResults").parse().unwrap_or(PAGE).clamp(1, PAGE);
    let listing = bucket.list(text("prefix"), text("delimiter") == "/", text("pageToken"), limit);
    let token = listing.entries.last().filter(|_| listing.truncated).map(|(key, _)| key);
    let (mut items, mut prefixes) = (Vec::new(), Vec::new());
    for (key, object) in &listing.entries {
        match object {
            Some(object) => items.push(resource(key, object)),
            None => prefixes.push(key),
        }
    }
    json!({"kind": "storage#objects", "items": items, "prefixes": prefixes, "nextPageToken": token})
}

fn resource(key: &str, object: &Object) -> Value {
    json!({
        "kind": "storage#object",
        "bucket": BUCKET,
        "name": key,
        "size": object.size.to_string(),
        "generation": object.generation().to_string(),
        "metageneration": "1",
        "storageClass": object.storage_class,
        "updated": jiff::Timestamp::try_from(object.modified).unwrap_or_default().to_string(),
    })
}
