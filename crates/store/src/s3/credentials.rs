//! Finds AWS settings and credentials where the AWS CLI does.

use bytes::Bytes;
use http::{Request, Response, Uri};
use reqsign_aws_v4::{Credential, DefaultCredentialProvider, Profile, SharedConfig};
use reqsign_core::time::Timestamp;
use reqsign_core::{Context, HttpSend};

use crate::web::{self, Credentials, Expiring, unloadable};
use crate::{Error, Options, Result};

const NONE_FOUND: &str = "no AWS credentials found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, run \
                          `aws configure`, or pass --no-sign-request for a public bucket";
const ROLE_VARIABLES: [&str; 3] =
    ["AWS_ROLE_ARN", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"];

impl Expiring for Credential {
    fn expiry(&self) -> Option<Timestamp> {
        self.expires_in
    }
}

/// reqsign assumes a profile's role at AWS whatever `AWS_ENDPOINT_URL_STS` says. This sends such a request to the server
/// that was named. It keeps the `Host` that it was signed with.
#[derive(Debug)]
struct NamedTokenService {
    direct: Context,
    server: Uri,
}

impl HttpSend for NamedTokenService {
    async fn http_send(&self, mut request: Request<Bytes>) -> reqsign_core::Result<Response<Bytes>> {
        if request.uri().host().is_some_and(|host| host.starts_with("sts.")) {
            let mut parts = self.server.clone().into_parts();
            parts.path_and_query = request.uri().path_and_query().cloned();
            *request.uri_mut() = Uri::from_parts(parts).map_err(http::Error::from)?;
        }
        self.direct.http_send(request).await
    }
}

fn context(options: &Options) -> Result<Context> {
    let direct = web::context(options)?;
    let Some(url) = options.variable(&["AWS_ENDPOINT_URL_STS"]) else { return Ok(direct) };
    let server = web::parse_endpoint(url)?.as_str().parse().map_err(unloadable)?;
    Ok(direct.clone().with_http_send(NamedTokenService { direct, server }))
}

pub struct Discovered {
    pub credentials: Option<Credentials<Credential>>,
    pub identity: String,
    pub region: String,
    pub endpoint_url: Option<String>,
}

pub async fn discover(options: &Options) -> Result<Discovered> {
    let (mut config, mut chain) = (SharedConfig::new(), DefaultCredentialProvider::builder());
    if let Some(name) = &options.profile {
        // As in the AWS CLI, a named profile wins over keys in the environment.
        (config, chain) = (config.with_profile(name), chain.with_profile(name).no_env());
    }
    let profile = config.load(&context(options)?).await.map_err(unloadable)?;
    let endpoint_url = options.endpoint_url.as_deref().or(options.variable(&["AWS_ENDPOINT_URL_S3"]));
    let endpoint_url = endpoint_url.or(profile.endpoint_url()).filter(|url| !url.is_empty()).map(String::from);
    // The chain goes on after an error, and credentials that fail must not be replaced by the machine's.
    let has_own = options.variable(&ROLE_VARIABLES).or(profile.get("credential_process")).is_some();
    if has_own || !options.may_use_machine(endpoint_url.is_some()) {
        chain = chain.no_imds();
    }
    let region = options.region.as_deref().or(profile.region()).filter(|name| !name.is_empty());
    let region = region.unwrap_or("us-east-1").to_owned();
    if !super::reply::is_region(&region) {
        return Err(Error::Refused(format!("{region:?} is not a region name; pass one such as --region us-east-1")));
    }
    if options.anonymous {
        return Ok(Discovered { credentials: None, identity: "anonymous".into(), region, endpoint_url });
    }
    // Assuming a role needs a region, and the AWS CLI does without one.
    let mut completed = options.clone();
    completed.environment.insert("AWS_REGION".into(), region.clone());
    let credentials = Credentials::load(context(&completed)?, chain.build(), NONE_FOUND).await?;
    let identity = lasting_identity(&credentials.current(), &profile, options);
    Ok(Discovered { credentials: Some(credentials), identity, region, endpoint_url })
}

/// A temporary key changes at every renewal, so it is named by where it comes from. One that was pasted into the
/// environment says nothing of its origin, and stands for itself.
fn lasting_identity(credential: &Credential, profile: &Profile, options: &Options) -> String {
    let pasted = options.variable(&["AWS_ACCESS_KEY_ID"]) == Some(&credential.access_key_id);
    if pasted || (credential.session_token.is_none() && credential.expires_in.is_none()) {
        return format!("key {}", credential.access_key_id);
    }
    let settings = ["role_arn", "sso_account_id", "sso_role_name", "credential_process"].map(|name| profile.get(name));
    format!("profile {} {settings:?} {:?}", profile.name(), ROLE_VARIABLES.map(|name| options.variable(&[name])))
}
