//! Turns what a pod asks for into a mount's settings. A pod is not trusted: whatever is not allowed here is refused.

use anyhow::{Context, bail, ensure};
use feedfs_store::{Scheme, Source};

use super::identity;
use super::messages::{Publish, READER_ONLY_MODES};
use super::orders::Volume;
use crate::settings::{Given, Size, Translation, nearest};

const KUBELETS: &str = "csi.storage.k8s.io/";
/// The flags that name nothing on the node and reach nothing but the pod's own bucket.
const ALLOWED_FLAGS: &str = "ttl negative-ttl index-size transfer-memory cache-size cache-file-for-range-read \
    cache-include cache-exclude prefetch prefetch-limit eviction read-only no-delete no-overwrite write-back \
    sse sse-kms-key-id storage-class uid gid file-mode dir-mode noexec \
    allow-other allow-outside-links only-dir endpoint-url region addressing-style no-sign-request requester-pays \
    billing-project dual-stack expected-bucket-owner hadoop-folders log-level log-format";

#[derive(Clone, Copy)]
enum Attribute {
    Setting(&'static str),
    /// A Kubernetes quantity, for a setting in MiB.
    Quantity(&'static str),
    Options,
    /// It is read where it is needed, or has no effect.
    Other,
}

const ATTRIBUTES: &[(&str, Attribute)] = &[
    ("mountOptions", Attribute::Options),
    ("endpointUrl", Attribute::Setting("endpoint-url")),
    ("gcsfuseLoggingSeverity", Attribute::Setting("log-severity")),
    ("fileCacheForRangeRead", Attribute::Setting("cache-file-for-range-read")),
    ("metadataCacheTTLSeconds metadataCacheTtlSeconds", Attribute::Setting("ttl")),
    ("fileCacheCapacity", Attribute::Quantity("file-cache-max-size-mb")),
    ("metadataStatCacheCapacity", Attribute::Quantity("stat-cache-max-size-mb")),
    ("metadataTypeCacheCapacity", Attribute::Quantity("type-cache-max-size-mb")),
    ("bucketName nodeIdentity roleArn storageAccount clientId tenantId", Attribute::Other),
    ("skipCSIBucketAccessCheck gcsfuseMetadataPrefetchOnMount disableMetrics hostNetworkPodKSA", Attribute::Other),
    ("identityPool identityProvider enableCloudProfilerForSidecar multiNICIndex sharedMount", Attribute::Other),
];

/// What the cluster's administrator allows.
#[derive(clap::Args, Default)]
#[command(next_help_heading = "Plugin")]
pub struct Policy {
    /// The scheme of a bucketName that has none
    #[arg(long, default_value = "gs", value_parser = ["s3", "gs", "az"])]
    default_scheme: String,
    /// An endpoint that volumes may name. Repeat it for more
    #[arg(long, value_name = "URL")]
    allow_endpoint: Vec<String>,
    /// Let a volume ask for the node's own cloud identity
    #[arg(long)]
    pub(super) allow_node_identity: bool,
    /// Google's workload identity pool, which is the audience of pods' tokens, such as PROJECT.svc.id.goog
    #[arg(long, value_name = "POOL", requires = "google_provider")]
    pub(super) google_pool: Option<String>,
    /// The audience that Google's token service knows this cluster by
    #[arg(long, value_name = "AUDIENCE")]
    pub(super) google_provider: Option<String>,
}

fn attribute(name: &str) -> anyhow::Result<Attribute> {
    let known = || ATTRIBUTES.iter().flat_map(|(names, meaning)| names.split(' ').map(move |name| (name, *meaning)));
    let found = known().find(|(own, _)| *own == name).map(|(_, meaning)| meaning);
    found.with_context(|| {
        format!("there is no attribute {name:?}; the nearest is {:?}", nearest(name, known().map(|(own, _)| own)))
    })
}

fn mebibytes(quantity: &str) -> anyhow::Result<String> {
    let size = quantity.trim().trim_start_matches('-').parse::<Size>().ok().and_then(|size| size.0);
    Ok(match size.with_context(|| format!("{quantity:?} is not a quantity such as 10Gi"))? {
        _ if quantity.trim().starts_with('-') => "-1".into(),
        bytes @ 1..1_000_000 => bail!("{quantity:?} is only {bytes} bytes; add a unit, as in 100Mi or 100Gi"),
        bytes => bytes.div_ceil(1 << 20).to_string(),
    })
}

/// GKE also writes a key of gcsfuse's config file with colons, as in `file-cache:max-size-mb:-1`.
fn option(text: &str, origin: &str) -> Given {
    let text = text.trim().trim_start_matches("--");
    match text.rsplit_once(':').filter(|_| !text.contains('=')) {
        Some((key, value)) => Given { name: key.replace(':', "."), value: Some(value.into()), origin: origin.into() },
        None => Given::parse(text, origin),
    }
}

impl Policy {
    pub fn volume(&self, request: &Publish) -> anyhow::Result<Volume> {
        let (source, mut settings) = (self.source(request)?, settings(request)?);
        if let Some(flag) =
            settings.names().find(|flag| !ALLOWED_FLAGS.split_whitespace().any(|allowed| allowed == *flag))
        {
            bail!("a volume may not set {flag}; that is up to the cluster's administrator");
        }
        let pod = |field| request.attributes.get(&format!("{KUBELETS}pod.{field}")).cloned();
        let namespace = pod("namespace").filter(|name| !name.is_empty() && !name.contains(['/', '.']));
        let namespace = namespace.context("kubelet did not name the pod; the CSIDriver needs podInfoOnMount")?;
        let mut volume =
            Volume { namespace, pod: pod("name").unwrap_or_default(), source: source.to_string(), ..Volume::default() };

        let bytes = |size: String| size.parse::<Size>().ok().and_then(|size| size.0);
        settings.settle()?;
        // The cache is the node's, so a volume can only stay out of it.
        volume.is_cached = settings.take("cache-size").and_then(bytes) != Some(0);
        volume.index_bytes = settings.take("index-size").and_then(bytes);
        volume.transfer_bytes = settings.take("transfer-memory").and_then(bytes);
        if let Some(url) = settings.take("endpoint-url") {
            let is_allowed =
                self.allow_endpoint.iter().any(|allowed| allowed.trim_end_matches('/') == url.trim_end_matches('/'));
            ensure!(is_allowed, "the endpoint is not among the chart's allowedEndpoints");
            volume.flags.push(format!("--endpoint-url={url}"));
        }
        let (flags, _) = settings.finish()?;
        volume.flags.extend(flags.into_iter().filter_map(|flag| flag.into_string().ok()).filter(|flag| flag != "--"));
        identity::choose(self, request, source.scheme, &mut volume)?;
        Ok(volume)
    }

    fn source(&self, request: &Publish) -> anyhow::Result<Source> {
        let is_inline = request.attributes.get(&format!("{KUBELETS}ephemeral")).is_some_and(|is| is == "true");
        let handle = (!is_inline).then_some(&request.volume_id);
        let name = request
            .attributes
            .get("bucketName")
            .or(handle)
            .context("the volume needs the attribute bucketName")?
            .trim();
        ensure!(!name.starts_with("file:"), "a volume cannot be a folder of the node");
        // GKE lets a handle end in a colon and anything that makes it unique.
        let bare = || format!("{}://{}", self.default_scheme, name.split(':').next().unwrap_or(name));
        let source: Source =
            if name.contains("://") { name.into() } else { bare() }.parse().map_err(anyhow::Error::msg)?;
        ensure!(source.scheme != Scheme::File, "a volume cannot be a folder of the node");
        Ok(source)
    }
}

fn settings(request: &Publish) -> anyhow::Result<Translation> {
    let capability = request.capability.as_ref().context("the request has no volume capability")?;
    let flags = &capability.mount.as_ref().context("a bucket cannot be a block device")?.flags;
    // Only the pod can reach the mount, and it may run as anyone.
    let mut givens: Vec<_> = ["allow-other", "file-mode=666", "dir-mode=777"].map(|text| option(text, "")).into();
    let options = |list: &str| {
        list.split(',')
            .filter(|text| !text.trim().is_empty())
            .map(|text| option(text, "mountOptions"))
            .collect::<Vec<_>>()
    };
    givens.extend(flags.iter().flat_map(|list| options(list)));
    for (name, value) in request.attributes.iter().filter(|(name, _)| !name.starts_with(KUBELETS)) {
        let given = |setting: &str, value| Given { name: setting.into(), value: Some(value), origin: name.clone() };
        match attribute(name)? {
            Attribute::Setting(setting) => givens.push(given(setting, value.clone())),
            Attribute::Quantity(setting) => givens.push(given(setting, mebibytes(value).context(name.clone())?)),
            Attribute::Options => givens.extend(options(value)),
            Attribute::Other => {}
        }
    }
    let only_reads = capability.access_mode.as_ref().is_some_and(|mode| READER_ONLY_MODES.contains(&mode.value));
    givens.extend((request.read_only || only_reads).then(|| option("read-only", "")));
    let mut settings = Translation::default();
    givens.iter().try_for_each(|given| settings.add(given))?;
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::super::messages::{Choice, MountVolume, VolumeCapability};
    use super::*;

    fn volume(attributes: &[(&str, &str)], secrets: &[(&str, &str)]) -> Result<Volume, String> {
        let map =
            |pairs: &[(&str, &str)]| pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let kubelets = [
            ("csi.storage.k8s.io/pod.namespace", "team"),
            ("csi.storage.k8s.io/serviceAccount.name", "job"),
            (
                "csi.storage.k8s.io/serviceAccount.tokens",
                r#"{"sts.amazonaws.com": {"token": "t"}, "pool": {"token": "g"}}"#,
            ),
        ];
        let request = Publish {
            volume_id: "data:unique".into(),
            capability: Some(VolumeCapability {
                mount: Some(MountVolume::default()),
                access_mode: Some(Choice { value: 3 }),
            }),
            attributes: map(&[&kubelets, attributes].concat()),
            secrets: map(secrets),
            ..Publish::default()
        };
        let (google_pool, google_provider) = (Some("pool".into()), Some("provider".into()));
        let policy = Policy { default_scheme: "gs".into(), google_pool, google_provider, ..Policy::default() };
        policy.volume(&request).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_volume_written_for_gke_is_understood() {
        let options = "implicit-dirs,file-cache:max-size-mb:-1,uid=1001,metadata-cache:negative-ttl-secs:0";
        let attributes =
            [("mountOptions", options), ("metadataCacheTtlSeconds", "-1"), ("metadataStatCacheCapacity", "96Mi")];
        let volume = volume(&attributes, &[]).unwrap();
        assert_eq!(
            (volume.source.as_str(), volume.is_cached, volume.index_bytes),
            ("gs://data/", true, Some(100 << 20))
        );
        let expected = "--allow-other --dir-mode=777 --file-mode=666 --negative-ttl=0 --read-only --ttl=-1 --uid=1001 \
                        --cache-scope=team/job --machine-identity=off";
        assert_eq!((volume.flags.join(" ").as_str(), volume.files["token"].as_str()), (expected, "g"));
    }

    #[test]
    fn a_volume_of_the_hub_has_its_secrets_token_or_none() {
        let name = ("bucketName", "hf://datasets/org/name@refs/pr/1/train");
        let public = volume(&[name], &[]).unwrap();
        assert_eq!(public.source, "hf://datasets/org/name@refs/pr/1/train/");
        assert!(public.flags.contains(&"--no-sign-request".into()) && public.variables.is_empty());

        let private = volume(&[name], &[("HF_TOKEN", "made-up\n")]).unwrap();
        assert!(!private.flags.contains(&"--no-sign-request".into()));
        assert_eq!(private.variables["HF_TOKEN"], "made-up");

        assert!(volume(&[name, ("nodeIdentity", "true")], &[]).err().unwrap().contains("Secret with HF_TOKEN"));
        for variable in ["HF_TOKEN_PATH", "HF_HOME", "HF_ENDPOINT"] {
            assert!(volume(&[name], &[(variable, "/etc")]).err().unwrap().contains("is not one of"));
        }
    }

    #[test]
    fn a_pod_reaches_nothing_of_the_nodes() {
        let cases = [
            (("mountOptions", "cache-dir=/etc"), "may not set cache-dir"),
            (("mountOptions", "file-system:temp-dir:/etc"), "may not set staging-dir"),
            (("mountOptions", "o=use_cache=/etc"), "may not set cache-dir"),
            (("mountOptions", "config-file=/etc/passwd"), "may not set config-file"),
            (("mountOptions", "cache-scope=other"), "may not set cache-scope"),
            (("mountOptions", "iam_role=auto"), "may not set machine-identity"),
            (("mountOptions", "prometheus-port=80"), "may not set metrics-address"),
            (("mountOptions", "custom-endpoint=http://store.invalid"), "allowedEndpoints"),
            (("bucketName", "file:///etc"), "folder of the node"),
            (("bucketName", "s3://data"), "roleArn"),
            (("nodeIdentity", "true"), "allowNodeIdentity"),
            (("fileCacheCapacity", "100"), "only 100 bytes"),
            (("bucketname", "data"), "the nearest is \"bucketName\""),
        ];
        for (attribute, expected) in cases {
            let error = volume(&[attribute], &[]).err().unwrap();
            assert!(error.contains(expected), "{error}");
        }
        for secret in [("LD_PRELOAD", "x"), ("key.json", r#"{"type": "external_account"}"#)] {
            assert!(volume(&[], &[secret]).is_err());
        }
        let key = r#"{"type": "service_account", "client_email": "a", "private_key": "b", "token_uri": "http://elsewhere.invalid"}"#;
        assert!(!volume(&[], &[("key.json", key)]).unwrap().files["key.json"].contains("elsewhere"));
    }
}
