//! The HTTP server. It binds to loopback only, and runs on a thread of its own until it is dropped.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use http::{Response, StatusCode, header};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use s3s::auth::SimpleAuth;
use s3s::service::{S3Service, S3ServiceBuilder};
use s3s::{Body, HttpError};
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::Runtime;

use crate::link::Wire;
use crate::s3::{Uploads, quirks};
use crate::{Bucket, Counters, Link, Profile, gcs, s3};

/// The name of the one bucket.
pub const BUCKET: &str = "sim";

pub enum Access {
    Anonymous,
    /// S3 requests must be signed with this key.
    Key {
        id: String,
        secret: String,
    },
}

pub struct Sim {
    pub bucket: Arc<Bucket>,
    wire: Wire,
    uploads: Arc<Uploads>,
    router: Arc<Router>,
    address: SocketAddr,
    runtime: Option<Runtime>,
}

impl Sim {
    pub fn start(bucket: Bucket, link: Link, access: Access) -> io::Result<Self> {
        Self::start_at((Ipv4Addr::LOCALHOST, 0).into(), bucket, link, access)
    }

    /// For files that name their endpoint.
    pub fn start_at(address: SocketAddr, bucket: Bucket, link: Link, access: Access) -> io::Result<Self> {
        assert!(address.ip().is_loopback());
        let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
        let listener = {
            let _entered = runtime.enter();
            let socket = TcpSocket::new_v4()?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(4096)?
        };
        let (bucket, wire, address) = (Arc::new(bucket), Wire::new(link), listener.local_addr()?);
        let uploads = Arc::new(Uploads::default());
        let service =
            || S3ServiceBuilder::new(s3::Face { bucket: bucket.clone(), wire: wire.clone(), uploads: uploads.clone() });
        let mut s3 = service();
        if let Access::Key { id, secret } = access {
            s3.set_auth(SimpleAuth::from_single(id, secret));
        }
        let gcs = gcs::Face::new(bucket.clone(), wire.clone());
        let router = Arc::new(Router { gcs, wire: wire.clone(), s3: s3.build(), unsigned_s3: service().build() });
        runtime.spawn(accept(listener, router.clone()));
        Ok(Self { bucket, wire, uploads, router, address, runtime: Some(runtime) })
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn set_link(&self, link: Link) {
        self.wire.0.lock().link = link;
    }

    pub fn set_profile(&self, profile: Profile) {
        self.wire.0.lock().profile = profile;
    }

    /// Those of a hierarchical bucket.
    pub fn folders(&self) -> Vec<String> {
        self.router.gcs.folders.all()
    }

    /// Uploads in parts that were neither committed nor aborted.
    pub fn unfinished_uploads(&self) -> usize {
        self.uploads.lock().len()
    }

    /// The counts since the last call.
    pub fn take_counters(&self) -> Counters {
        std::mem::take(&mut self.wire.0.lock().counters)
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

async fn accept(listener: TcpListener, router: Arc<Router>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of file descriptors. Some will close.
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let router = router.clone();
        let service = hyper::service::service_fn(move |request| router.clone().answer(request));
        tokio::spawn(hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

struct Router {
    gcs: gcs::Face,
    wire: Wire,
    s3: S3Service,
    /// For requests that a profile may have changed.
    unsigned_s3: S3Service,
}

impl Router {
    async fn answer(self: Arc<Self>, request: http::Request<Incoming>) -> Result<Response<Body>, HttpError> {
        let (parts, mut body) = request.map(Body::from).into_parts();
        Ok(match (parts.uri.path(), gcs::route(parts.uri.path())) {
            (_, Some(route)) => self.gcs.answer(route, &parts, body).await,
            ("/_sim/counters", _) => json_reply(StatusCode::OK, &self.wire.0.lock().counters),
            ("/_sim/link", _) => {
                match serde_json::from_slice(&body.store_all_limited(4096).await.map_err(HttpError::from_std_error)?) {
                    Ok(link) => {
                        self.wire.0.lock().link = link;
                        json_reply(StatusCode::OK, &"ok")
                    }
                    Err(error) => json_reply(StatusCode::BAD_REQUEST, &error.to_string()),
                }
            }
            _ => self.answer_s3(parts, body).await?,
        })
    }

    async fn answer_s3(&self, mut request: http::request::Parts, mut body: Body) -> Result<Response<Body>, HttpError> {
        let profile = self.wire.profile();
        self.wire.0.lock().counters.in_session += u64::from(request.headers.contains_key("x-amz-s3session-token"));
        // S3 sends the status of these before it knows the outcome.
        let is_slow = quirks::is_commit(&request) || quirks::is_copy(&request);
        let reply = if is_slow && self.wire.strikes(|faults| faults.late_error) {
            Some(quirks::refusal(200, "InternalError", ""))
        } else if quirks::write_condition(&request).is_some() && self.wire.strikes(|faults| faults.race) {
            Some(quirks::refusal(409, "ConditionalRequestConflict", ""))
        } else {
            quirks::intercept(profile, &mut request)
        };
        if let Some(reply) = reply {
            // Closing the connection on a client that is still sending would hide the reply from it.
            while let Some(Ok(_)) = body.next().await {}
            return Ok(reply);
        }
        if profile == Profile::Aws {
            return self.s3.call(http::Request::from_parts(request, body)).await;
        }
        request.headers.remove(header::AUTHORIZATION);
        self.unsigned_s3.call(http::Request::from_parts(request, body)).await
    }
}

pub(crate) fn json_reply(status: StatusCode, value: &impl serde::Serialize) -> Response<Body> {
    let mut reply = Response::new(serde_json::to_vec(value).unwrap_or_default().into());
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static("application/json"));
    reply
}
