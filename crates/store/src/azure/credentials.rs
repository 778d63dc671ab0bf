//! Finds an Azure storage account and its credentials. Exactly one source is chosen, so one that fails is an error and
//! never gives way to the machine's own identity.

use reqsign_azure_storage::{
    AzureCliCredentialProvider, ClientCertificateCredentialProvider, ClientSecretCredentialProvider, Credential,
    EnvCredentialProvider, ImdsCredentialProvider, WorkloadIdentityCredentialProvider,
};
use reqsign_core::time::Timestamp;
use reqwest::Url;

use crate::web::{self, Credentials, Expiring};
use crate::{Error, Options, Result};

const ACCOUNT: [&str; 2] = ["AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME"];
const KEY: [&str; 2] = ["AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"];
const CONNECTION_STRING: &str = "AZURE_STORAGE_CONNECTION_STRING";
const NONE_FOUND: &str = "no Azure credentials found; set AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN, run `az login`, \
                          or pass --no-sign-request for a public container";

impl Expiring for Credential {
    fn expiry(&self) -> Option<Timestamp> {
        if let Self::BearerToken { expires_in, .. } = self { *expires_in } else { None }
    }
}

/// https://learn.microsoft.com/azure/storage/common/storage-configure-connection-string
fn connection_setting<'a>(options: &'a Options, name: &str) -> Option<&'a str> {
    let mut settings = options.variable(&[CONNECTION_STRING])?.split(';').filter_map(|setting| setting.split_once('='));
    settings.find(|(own, _)| own.trim().eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
}

/// The URL of the account's blob service.
pub fn endpoint(options: &Options) -> Result<Url> {
    if let Some(url) = options.endpoint_url.as_deref().or(connection_setting(options, "BlobEndpoint")) {
        return web::parse_endpoint(url);
    }
    let account = options.variable(&ACCOUNT).or(connection_setting(options, "AccountName"));
    // The name becomes part of a host name.
    let account = account.filter(|name| name.chars().all(|c| c.is_ascii_alphanumeric())).ok_or(Error::Refused(
        "name the storage account in AZURE_STORAGE_ACCOUNT, or pass --endpoint-url https://ACCOUNT.blob.core.windows.net"
            .into(),
    ))?;
    let domain = connection_setting(options, "EndpointSuffix").unwrap_or("core.windows.net");
    web::parse_endpoint(&format!("https://{account}.blob.{domain}"))
}

pub fn is_azure(endpoint: &Url) -> bool {
    let domains = [".blob.core.windows.net", ".blob.core.chinacloudapi.cn", ".blob.core.usgovcloudapi.net"];
    endpoint.host_str().is_some_and(|host| domains.iter().any(|domain| host.ends_with(domain)))
}

/// The credentials, and a name for them that outlives their tokens.
pub async fn discover(options: &Options, endpoint: &Url) -> Result<(Credentials<Credential>, String)> {
    let mut completed = options.clone();
    // An emulator has the account in its path.
    let in_url = endpoint.path_segments().and_then(|mut path| path.find(|segment| !segment.is_empty()));
    let account = options.variable(&ACCOUNT).or(in_url).or(endpoint.host_str().and_then(|host| host.split('.').next()));
    for (name, value) in [(ACCOUNT[1], account), (KEY[0], options.variable(&KEY))] {
        completed.environment.extend(value.map(|value| (name.into(), value.into())));
    }
    let (context, is_set) = (web::context(&completed)?, |name| options.variable(&[name]).is_some());
    let client = options.variable(&["AZURE_CLIENT_ID"]).unwrap_or("");
    let secret = options.variable(&[KEY[0], KEY[1], "AZURE_STORAGE_SAS_TOKEN", CONNECTION_STRING]);
    let login =
        options.variable(&["HOME"]).and_then(|home| std::fs::read(format!("{home}/.azure/azureProfile.json")).ok());

    let (credentials, identity) = if let Some(secret) = secret {
        (Credentials::load(context, EnvCredentialProvider::new(), NONE_FOUND).await, secret.as_bytes())
    } else if is_set("AZURE_CLIENT_SECRET") {
        (Credentials::load(context, ClientSecretCredentialProvider::new(), NONE_FOUND).await, client.as_bytes())
    } else if is_set("AZURE_CLIENT_CERTIFICATE_PATH") {
        (Credentials::load(context, ClientCertificateCredentialProvider::new(), NONE_FOUND).await, client.as_bytes())
    } else if is_set("AZURE_FEDERATED_TOKEN_FILE") {
        (Credentials::load(context, WorkloadIdentityCredentialProvider::new(), NONE_FOUND).await, client.as_bytes())
    } else if let Some(login) = &login {
        (Credentials::load(context, AzureCliCredentialProvider::new(), NONE_FOUND).await, &login[..])
    } else if options.may_use_machine(!is_azure(endpoint)) {
        let loaded = Credentials::load(context, ImdsCredentialProvider::new(), NONE_FOUND).await;
        (loaded.map_err(|_| Error::Denied(NONE_FOUND.into())), client.as_bytes())
    } else {
        return Err(Error::Denied(NONE_FOUND.into()));
    };
    Ok((credentials?, blake3::hash(identity).to_string()))
}
