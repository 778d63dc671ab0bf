//! Google's application default credentials. Exactly one source is chosen, so one that fails is an error and never
//! gives way to the machine's own account. https://cloud.google.com/docs/authentication/application-default-credentials

use std::path::{Path, PathBuf};

use reqsign_core::time::Timestamp;
use reqsign_google::{
    Credential, FileCredentialProvider, ServiceAccountTokenCredentialProvider, VmMetadataCredentialProvider,
};
use serde_json::Value;

use crate::web::{self, Credentials, Expiring, unloadable};
use crate::{Error, Options, Result};

const NONE_FOUND: &str = "no Google credentials found; run `gcloud auth application-default login`, pass --key-file, \
                          or pass --no-sign-request for a public bucket";

impl Expiring for Credential {
    fn expiry(&self) -> Option<Timestamp> {
        self.token()?.expires_at()
    }
}

fn key_file(options: &Options) -> Option<PathBuf> {
    let named =
        options.key_file.clone().or_else(|| options.variable(&["GOOGLE_APPLICATION_CREDENTIALS"]).map(Into::into));
    named.or_else(|| {
        let home = options.variable(&["HOME"]).map(|home| Path::new(home).join(".config/gcloud"));
        let folder = options.variable(&["CLOUDSDK_CONFIG"]).map(PathBuf::from).or(home)?;
        Some(folder.join("application_default_credentials.json")).filter(|path| path.exists())
    })
}

/// The credentials, and a name for them that outlives their tokens.
pub async fn discover(options: &Options, is_custom_endpoint: bool) -> Result<(Credentials<Credential>, String)> {
    let context = web::context(options)?;
    let Some(path) = key_file(options) else {
        let has_server = options.may_use_machine(is_custom_endpoint);
        let loaded = match has_server {
            true => Credentials::load(context, VmMetadataCredentialProvider::new(), NONE_FOUND).await.ok(),
            false => None,
        };
        return Ok((loaded.ok_or(Error::Denied(NONE_FOUND.into()))?, "machine".into()));
    };
    let path = std::path::absolute(path).map_err(unloadable)?.to_string_lossy().into_owned();
    let text = std::fs::read(&path).map_err(|error| unloadable(format!("{path}: {error}")))?;
    let file: Value = serde_json::from_slice(&text)
        .map_err(|error| unloadable(format!("{path} is not JSON from line {} on", error.line())))?;
    let names = ["client_email", "refresh_token", "audience", "service_account_impersonation_url", "credential_source"];
    let identity = blake3::hash(Value::from_iter(names.map(|name| file[name].clone())).to_string().as_bytes());

    let provider = FileCredentialProvider::new(path);
    let credentials = if file["type"] == "service_account" {
        let exchange = ServiceAccountTokenCredentialProvider::from_provider(provider);
        let address = file["token_uri"].as_str().unwrap_or("https://oauth2.googleapis.com/token");
        Credentials::load(context, exchange.with_token_uri(address).map_err(unloadable)?, NONE_FOUND).await
    } else {
        Credentials::load(context, provider, NONE_FOUND).await
    };
    Ok((credentials?, identity.to_string()))
}
