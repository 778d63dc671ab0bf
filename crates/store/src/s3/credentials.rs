//! Finds AWS credentials where the AWS CLI does, keeps them fresh, and signs with them.

use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use reqsign_aws_v4::{Credential, DefaultCredentialProvider, Profile, RequestSigner, SharedConfig};
use reqsign_command_execute_tokio::TokioCommandExecute;
use reqsign_core::{Context, OsEnv, ProvideCredential, SignRequest};
use reqsign_crypto_rustcrypto::RustCryptoProvider;
use reqsign_file_read_tokio::TokioFileRead;
use reqsign_http_send_reqwest::ReqwestHttpSend;

use super::S3Options;
use crate::error::root_cause;
use crate::{Error, Result};

/// Short-lived credentials are renewed halfway through their life instead.
const RENEW_BEFORE_EXPIRY: Duration = Duration::from_secs(300);
const RETRY_RENEWAL: Duration = Duration::from_secs(2);
const NONE_FOUND: &str = "no AWS credentials found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, run \
                          `aws configure`, or pass --no-sign-request for a public bucket";

pub struct Discovered {
    pub identity: String,
    pub region: String,
    pub endpoint_url: Option<String>,
}

pub struct Credentials {
    context: Context,
    provider: DefaultCredentialProvider,
    /// None for anonymous access.
    held: Option<Mutex<Held>>,
    renewing: tokio::sync::Mutex<()>,
}

#[derive(Clone)]
struct Held {
    credential: Credential,
    renew_at: Option<SystemTime>,
}

impl Held {
    fn new(credential: Credential) -> Self {
        let renew_at = credential.expires_in.map(|expiry| {
            let expiry = expiry.as_system_time();
            let life = expiry.duration_since(SystemTime::now()).unwrap_or_default();
            expiry - RENEW_BEFORE_EXPIRY.min(life / 2)
        });
        Self { credential, renew_at }
    }

    fn is_due(&self) -> bool {
        self.renew_at.is_some_and(|at| at <= SystemTime::now())
    }
}

impl Credentials {
    pub async fn discover(options: &S3Options) -> Result<(Self, Discovered)> {
        let refused = |error: &dyn std::error::Error| {
            Error::Refused(format!("cannot load AWS credentials: {error} ({})", root_cause(error)))
        };
        let http = reqwest::Client::builder()
            .connect_timeout(Duration::from_secs(2))
            .timeout(Duration::from_secs(10))
            .build()
            .map_err(|error| refused(&error))?;
        let context = Context::new()
            .with_env(OsEnv)
            .with_file_read(TokioFileRead)
            .with_command_execute(TokioCommandExecute)
            .with_http_send(ReqwestHttpSend::new(http))
            .with_crypto(RustCryptoProvider::new());

        let (mut config, mut chain) = (SharedConfig::new(), DefaultCredentialProvider::builder());
        if let Some(name) = &options.profile {
            // As in the AWS CLI, a named profile wins over keys in the environment.
            (config, chain) = (config.with_profile(name), chain.with_profile(name).no_env());
        }
        let profile = config.load(&context).await.map_err(|error| refused(&error))?;
        let endpoint_url = (options.endpoint_url.clone())
            .or_else(|| context.env_var("AWS_ENDPOINT_URL_S3"))
            .or_else(|| profile.endpoint_url().map(Into::into))
            .filter(|url| !url.is_empty());
        if endpoint_url.is_some() {
            // This machine's own role is for AWS, and must not be offered to another server.
            chain = chain.no_imds();
        }
        let region = options.region.as_deref().or(profile.region()).filter(|name| !name.is_empty());
        let region = region.unwrap_or("us-east-1").to_owned();
        if !super::reply::is_region(&region) {
            return Err(Error::Refused(format!(
                "{region:?} is not a region name; pass one such as --region us-east-1"
            )));
        }

        let mut credentials = Self { context, provider: chain.build(), held: None, renewing: Default::default() };
        let mut identity = "anonymous".to_owned();
        if !options.anonymous {
            let found = credentials.provider.provide_credential(&credentials.context).await;
            let credential = found.map_err(|error| refused(&error))?.ok_or(Error::Denied(NONE_FOUND.into()))?;
            identity = lasting_identity(&credential, &profile, &credentials.context);
            credentials.held = Some(Mutex::new(Held::new(credential)));
        }
        Ok((credentials, Discovered { identity, region, endpoint_url }))
    }

    pub async fn sign(&self, request: &mut http::request::Parts, region: &str) -> Result<()> {
        let Some(held) = &self.held else { return Ok(()) };
        if held.lock().is_due() {
            self.renew(held).await;
        }
        let credential = held.lock().credential.clone();
        let signer = RequestSigner::new("s3", region);
        let signed = signer.sign_request(&self.context, request, Some(&credential), None).await;
        signed.map_err(|error| Error::Transient(format!("cannot sign the request: {error}")))
    }

    /// The store says that the token has expired, so the next request looks for a new one.
    pub fn expire(&self) {
        if let Some(held) = &self.held {
            held.lock().renew_at = Some(SystemTime::now());
        }
    }

    async fn renew(&self, held: &Mutex<Held>) {
        // One request renews. The others go on with the old credentials, which are still good.
        let Ok(_turn) = self.renewing.try_lock() else { return };
        match self.provider.provide_credential(&self.context).await {
            Ok(Some(credential)) => *held.lock() = Held::new(credential),
            failed => {
                let cause = failed.err().map_or("none found".into(), |error| error.to_string());
                tracing::warn!("cannot renew AWS credentials: {cause}");
                held.lock().renew_at = Some(SystemTime::now() + RETRY_RENEWAL);
            }
        }
    }
}

/// A temporary key changes at every renewal, so it is named by where it comes from. One that was pasted into the
/// environment says nothing of its origin, and stands for itself.
fn lasting_identity(credential: &Credential, profile: &Profile, context: &Context) -> String {
    let pasted = context.env_var("AWS_ACCESS_KEY_ID").as_ref() == Some(&credential.access_key_id);
    if pasted || (credential.session_token.is_none() && credential.expires_in.is_none()) {
        return format!("key {}", credential.access_key_id);
    }
    let settings = ["role_arn", "sso_account_id", "sso_role_name", "credential_process"].map(|name| profile.get(name));
    let variables = ["AWS_ROLE_ARN", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"];
    format!("profile {} {settings:?} {:?}", profile.name(), variables.map(|name| context.env_var(name)))
}
