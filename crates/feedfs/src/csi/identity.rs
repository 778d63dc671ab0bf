//! Gives a volume exactly one source of credentials: its Secret, its pod's service account, none, or where the
//! administrator allows it, the node.

use anyhow::{Context, bail, ensure};
use feedfs_store::Scheme;
use serde_json::{Value, json};

use super::messages::Publish;
use super::orders::Volume;
use super::volume::Policy;

/// A connection string is not among them, because it can name any endpoint.
const SECRET_VARIABLES: [&str; 10] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AZURE_STORAGE_ACCOUNT",
    "AZURE_STORAGE_KEY",
    "AZURE_STORAGE_SAS_TOKEN",
    "AZURE_TENANT_ID",
    "AZURE_CLIENT_ID",
    "AZURE_CLIENT_SECRET",
    "HF_TOKEN",
];
const GOOGLE_KEY: &str = "key.json";
const TOKEN: &str = "token";

pub fn choose(policy: &Policy, request: &Publish, scheme: Scheme, volume: &mut Volume) -> anyhow::Result<()> {
    let attribute = |name: &str| request.attributes.get(name).map(|value| value.trim());
    volume
        .variables
        .extend(attribute("storageAccount").map(|account| ("AZURE_STORAGE_ACCOUNT".into(), account.into())));
    let (mut scope, uses_node) = (volume.namespace.clone(), attribute("nodeIdentity") == Some("true"));
    let is_anonymous = volume.flags.iter().any(|flag| flag == "--no-sign-request");
    if uses_node {
        ensure!(scheme != Scheme::Hub, "a node has no identity on the Hub; give the volume a Secret with HF_TOKEN");
        ensure!(
            policy.allow_node_identity,
            "the node's identity is off limits unless the chart sets allowNodeIdentity"
        );
    } else if !request.secrets.is_empty() {
        request.secrets.iter().try_for_each(|(name, value)| take_secret(name, value, volume))?;
    } else if scheme == Scheme::Hub && !is_anonymous {
        // Most repositories are public, and the Hub knows nothing of service accounts.
        volume.flags.push("--no-sign-request".into());
    } else if !is_anonymous {
        federate(policy, attribute, scheme, volume)?;
        // The daemon cannot tell one service account's tokens from another's.
        scope += &format!(
            "/{}",
            attribute("csi.storage.k8s.io/serviceAccount.name").context("the pod has no service account")?
        );
    }
    volume.flags.extend([
        format!("--cache-scope={scope}"),
        format!("--machine-identity={}", if uses_node { "on" } else { "off" }),
    ]);
    Ok(())
}

fn give_google(file: Value, volume: &mut Volume) {
    volume.files.insert(GOOGLE_KEY.into(), file.to_string());
    volume.variables.insert("GOOGLE_APPLICATION_CREDENTIALS".into(), GOOGLE_KEY.into());
}

fn take_secret(name: &str, value: &str, volume: &mut Volume) -> anyhow::Result<()> {
    if name == GOOGLE_KEY {
        // Other kinds of credentials file, and a key's other fields, can name files to read and addresses to call.
        let key = serde_json::from_str::<Value>(value).ok().filter(|key| key["type"] == "service_account");
        let key = key.context("the Secret's key.json is not a service account's key")?;
        give_google(
            Value::from_iter(["type", "client_email", "private_key"].map(|field| (field, key[field].clone()))),
            volume,
        );
    } else {
        ensure!(
            SECRET_VARIABLES.contains(&name),
            "the Secret's key {name:?} is not one of {GOOGLE_KEY}, {}",
            SECRET_VARIABLES.join(", ")
        );
        volume.variables.insert(name.into(), value.trim().into());
    }
    Ok(())
}

/// kubelet sends a fresh token with each repeat of its request. https://kubernetes-csi.github.io/docs/token-requests.html
fn federate<'a>(
    policy: &Policy,
    attribute: impl Fn(&str) -> Option<&'a str>,
    scheme: Scheme,
    volume: &mut Volume,
) -> anyhow::Result<()> {
    let lacking = |what: &str| {
        format!("the volume has no credentials; give it a nodePublishSecretRef, {what}, or the option anonymous-access")
    };
    let needed =
        |name| attribute(name).with_context(|| lacking(&format!("the attribute {name} for its service account")));
    let (audience, variables) = match (scheme, policy.google_pool.as_deref().zip(policy.google_provider.as_deref())) {
        (Scheme::S3, _) => {
            ("sts.amazonaws.com", vec![("AWS_ROLE_ARN", needed("roleArn")?), ("AWS_WEB_IDENTITY_TOKEN_FILE", TOKEN)])
        }
        (Scheme::Azure, _) => {
            let (client, tenant) = (("AZURE_CLIENT_ID", needed("clientId")?), ("AZURE_TENANT_ID", needed("tenantId")?));
            ("api://AzureADTokenExchange", vec![client, tenant, ("AZURE_FEDERATED_TOKEN_FILE", TOKEN)])
        }
        (Scheme::Gcs, Some((pool, provider))) => {
            let file = json!({
                "type": "external_account",
                "audience": provider,
                "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
                "token_url": "https://sts.googleapis.com/v1/token",
                "credential_source": {"file": TOKEN},
            });
            give_google(file, volume);
            (pool, Vec::new())
        }
        _ => bail!(lacking("a cluster whose chart sets google.pool")),
    };
    let tokens: Value =
        attribute("csi.storage.k8s.io/serviceAccount.tokens").and_then(|text| text.parse().ok()).unwrap_or_default();
    let token = tokens[audience]["token"]
        .as_str()
        .with_context(|| format!("kubelet sent no token for the audience {audience}"))?;
    volume.files.insert(TOKEN.into(), token.into());
    volume.variables.extend(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
    Ok(())
}
