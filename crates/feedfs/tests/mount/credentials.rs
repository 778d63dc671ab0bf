//! Each way that users have credentials, against mocks. Every address that a provider could ask is set to loopback.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use feedfs_store::{ListFrom, ListRequest, Options, Store};
use serde_json::json;
use tempfile::TempDir;

use crate::harness::succeeds;
use crate::mock::Mock;

struct Cloud {
    home: TempDir,
    store: Mock,
    /// Hands out the tokens `token-1`, `token-2` and so on, in every provider's format.
    issuer: Mock,
    options: Options,
    runtime: tokio::runtime::Runtime,
}

fn issue(request: &str, number: u32, life: i64) -> String {
    let (token, expiry) =
        (format!("token-{number}"), jiff::Timestamp::from_second(jiff::Timestamp::now().as_second() + life).unwrap());
    let aws = format!(
        "<Credentials><AccessKeyId>ASIAMADEUPKEYNUMBER{number}</AccessKeyId><SecretAccessKey>made-up-secret</SecretAccessKey>\
         <SessionToken>{token}</SessionToken><Expiration>{expiry}</Expiration></Credentials>"
    );
    if let Some(action) =
        ["AssumeRoleWithWebIdentity", "AssumeRole"].iter().find(|action| request.contains(&format!("Action={action}")))
    {
        return format!("<{action}Response><{action}Result>{aws}</{action}Result></{action}Response>");
    }
    if request.starts_with("PUT /latest/api/token") || request.contains("security-credentials/ ") {
        return "role".into();
    }
    let sso = json!({"accessKeyId": "ASIAMADEUP", "secretAccessKey": "s", "sessionToken": token, "expiration": expiry.as_millisecond()});
    json!({
        "access_token": token, "expires_in": life, "expires_on": expiry.as_second().to_string(), "token_type": "Bearer",
        "issued_token_type": "urn:ietf:params:oauth:token-type:access_token", "roleCredentials": sso,
        "Code": "Success", "AccessKeyId": "ASIAMADEUP", "SecretAccessKey": "s", "Token": token, "Expiration": expiry.to_string(),
    })
    .to_string()
}

impl Cloud {
    /// `life` is how many seconds a token lasts.
    fn new(life: i64) -> Self {
        let (home, store, count) = (TempDir::new().unwrap(), Mock::empty_store(), AtomicU32::new(1));
        let issuer = Mock::start(move |request| (200, issue(request, count.fetch_add(1, Relaxed), life)));
        let options = Options { endpoint_url: Some(store.url.clone()), ..Options::default() };
        let mut cloud = Self { home, store, issuer, options, runtime: tokio::runtime::Runtime::new().unwrap() };
        let urls = [
            "AWS_ENDPOINT_URL_STS",
            "AWS_SSO_ENDPOINT",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT",
            "AZURE_AUTHORITY_HOST",
            "AZURE_IMDS_ENDPOINT",
        ];
        let (url, home) = (cloud.issuer.url.clone(), cloud.home.path().display().to_string());
        cloud
            .set(&urls.map(|name| (name, &*url)))
            .set(&[("GCE_METADATA_HOST", &url["http://".len()..]), ("HOME", &home)]);
        cloud
    }

    fn set(&mut self, variables: &[(&str, &str)]) -> &mut Self {
        self.options.environment.extend(variables.iter().map(|(name, value)| (name.to_string(), value.to_string())));
        self
    }

    fn write(&self, name: &str, text: impl ToString) -> String {
        let path = self.home.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text.to_string()).unwrap();
        path.display().to_string()
    }

    fn try_connect(&self, source: &str) -> Result<Arc<dyn Store>, String> {
        self.runtime
            .block_on(feedfs_store::connect(&source.parse().unwrap(), &self.options))
            .map_err(|error| error.to_string())
    }

    #[track_caller]
    fn sends(&self, source: &str, expected: &str) -> Arc<dyn Store> {
        let store = self.try_connect(source).unwrap();
        assert!(self.store.last().contains(expected), "{}", self.store.last());
        store
    }

    /// Two connections get different tokens and have the same identity.
    #[track_caller]
    fn gets_tokens(&self, source: &str, proof: &str) {
        assert_eq!(self.sends(source, "token-").identity(), self.sends(source, "token-").identity());
        assert!(self.issuer.last().contains(proof), "{}", self.issuer.last());
    }

    #[track_caller]
    fn refuses(&self, source: &str, expected: &str) {
        let error = self.try_connect(source).err().unwrap();
        assert!(error.contains(expected) && !error.contains("made-up-secret"), "{error}");
    }

    fn google_federation(&mut self) {
        let file = json!({
            "type": "external_account", "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p/providers/p",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt", "token_url": self.issuer.url,
            "credential_source": {"file": self.write("token", "pod-token")},
        });
        self.write(".config/gcloud/application_default_credentials.json", file);
    }

    fn aws_federation(&mut self) {
        let token = self.write("token", "pod-token");
        self.set(&[("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/r"), ("AWS_WEB_IDENTITY_TOKEN_FILE", &token)]);
    }

    fn azure_federation(&mut self) {
        let token = self.write("token", "pod-token");
        self.set(&[("AZURE_TENANT_ID", "t"), ("AZURE_CLIENT_ID", "c"), ("AZURE_FEDERATED_TOKEN_FILE", &token)]);
    }
}

type Federation = (&'static str, fn(&mut Cloud));

const FEDERATIONS: [Federation; 3] =
    [("s3://b", Cloud::aws_federation), ("gs://b", Cloud::google_federation), ("az://b", Cloud::azure_federation)];

#[test]
fn aws_profiles_roles_and_sso() {
    let mut cloud = Cloud::new(3600);
    cloud.write(
        ".aws/credentials",
        "[default]\r\naws_access_key_id = AKIADEFAULT\r\naws_secret_access_key = made-up-secret\r\n",
    );
    let role = "[profile role]\nrole_arn = arn:aws:iam::123456789012:role/r\nsource_profile = default\n";
    let sso = "[profile sso]\nsso_start_url = https://sso.example/start\nsso_region = us-east-1\nsso_account_id = 1\nsso_role_name = r\n";
    cloud.write(".aws/config", format!("{role}{sso}"));
    let hash = succeeds(std::process::Command::new("sh").args(["-c", "printf https://sso.example/start | sha1sum"]));
    cloud.write(
        &format!(".aws/sso/cache/{}.json", &hash[..40]),
        json!({"accessToken": "login", "expiresAt": "2099-01-01T00:00:00Z"}),
    );
    cloud.sends("s3://b", "Credential=AKIADEFAULT/");
    cloud
        .set(&[("AWS_ACCESS_KEY_ID", "AKIAENV"), ("AWS_SECRET_ACCESS_KEY", "made-up-secret")])
        .sends("s3://b", "Credential=AKIAENV/");
    for (profile, proof) in [("role", "Credential=AKIADEFAULT/"), ("sso", "login")] {
        cloud.options.profile = Some(profile.into());
        cloud.gets_tokens("s3://b", proof);
    }
}

#[test]
fn a_google_key_file_is_exchanged_for_tokens() {
    let mut cloud = Cloud::new(3600);
    let key = succeeds(std::process::Command::new("openssl").args(["genpkey", "-quiet", "-algorithm", "RSA"]));
    let file = json!({"type": "service_account", "client_email": "job@example.com", "private_key": key, "token_uri": cloud.issuer.url});
    cloud.options.key_file = Some(cloud.write("key.json", file).into());
    cloud.gets_tokens("gs://b", "jwt-bearer");
    cloud.write("key.json", r#"{"type": "service_account", "private_key": made-up-secret}"#);
    cloud.refuses("gs://b", "not JSON");
}

#[test]
fn an_azure_client_secret_is_exchanged_for_tokens() {
    let mut cloud = Cloud::new(3600);
    cloud.set(&[("AZURE_TENANT_ID", "t"), ("AZURE_CLIENT_ID", "c"), ("AZURE_CLIENT_SECRET", "made-up-secret")]);
    cloud.gets_tokens("az://b", "client_secret=made-up-secret");
}

#[test]
fn federated_tokens_are_renewed_before_they_expire() {
    let renews = |(source, federate): Federation| {
        let mut cloud = Cloud::new(44);
        federate(&mut cloud);
        cloud.gets_tokens(source, "pod-token");
        let (store, began) = (cloud.sends(source, "token-3"), Instant::now());
        let request = ListRequest { prefix: String::new(), deep: false, from: ListFrom::Start, limit: 1 };
        while !cloud.store.last().contains("token-4") {
            std::thread::sleep(Duration::from_millis(200));
            cloud.runtime.block_on(store.list(&request)).unwrap();
            assert!(began.elapsed() < Duration::from_secs(44), "{source}");
        }
    };
    std::thread::scope(|scope| FEDERATIONS.into_iter().for_each(|case| drop(scope.spawn(move || renews(case)))));
}

#[test]
fn the_machines_role_is_not_offered_to_another_endpoint_or_after_a_failure() {
    for (source, federate) in FEDERATIONS {
        let mut cloud = Cloud::new(3600);
        cloud.refuses(source, "credentials found");
        assert_eq!(cloud.issuer.last(), "");
        cloud.options.machine_identity = Some(true);
        cloud.gets_tokens(source, "GET /");

        federate(&mut cloud);
        fs::remove_file(cloud.home.path().join("token")).unwrap();
        cloud.refuses(source, "credentials");
    }
}

#[test]
fn proxies_virtual_hosts_and_paying_requesters() {
    let mut cloud = Cloud::new(3600);
    // The mock stands in for the proxy too, so the name is never resolved.
    cloud.options.proxy = cloud.options.endpoint_url.replace("http://store.invalid".into());
    cloud.options.anonymous = true;
    cloud.sends(
        "s3://b/only/this",
        "GET http://store.invalid/b/?list-type=2&encoding-type=url&max-keys=1&prefix=only%2Fthis%2F",
    );
    (cloud.options.virtual_host, cloud.options.requester_pays) = (Some(true), true);
    cloud.sends("s3://b", "GET http://b.store.invalid/?");
    cloud.sends("s3://b", "x-amz-request-payer: requester");
    cloud.refuses("gs://b", "--billing-project");
    cloud.options.billing_project = Some("a&b".into());
    cloud.sends("gs://b", "userProject=a%26b");
}
