//! Each way that users have credentials, against mocks. Every address that a provider could ask is set to loopback.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use feedfs_core::Limits;
use feedfs_core::transfer::Transfers;
use feedfs_store::{ListFrom, ListRequest, Options, PasswdFile, Store};
use serde_json::json;
use tempfile::TempDir;

use crate::harness::succeeds;
use crate::mock::Mock;

const LISTING: &str = "<ListBucketResult></ListBucketResult>";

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
        let identity = || self.sends(source, "token-").connection().identity.clone();
        assert_eq!(identity(), identity());
        assert!(self.issuer.last().contains(proof), "{}", self.issuer.last());
    }

    #[track_caller]
    fn refuses(&self, source: &str, expected: &str) {
        let error = self.try_connect(source).err().unwrap();
        assert!(error.contains(expected) && !error.contains("made-up-secret"), "{error}");
    }

    fn serve(&mut self, answer: impl Fn(&str) -> (u16, String) + Send + 'static) {
        self.store = Mock::start(answer);
        self.options.endpoint_url = Some(self.store.url.clone());
    }

    fn list(&self, store: &Arc<dyn Store>) -> feedfs_store::Result<()> {
        let transfers = Transfers::new(store.clone(), None, Duration::from_secs(20), Limits::default());
        let request = ListRequest { prefix: String::new(), deep: false, from: ListFrom::Start, limit: 1 };
        self.runtime.block_on(transfers.list(&request)).map(drop)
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
        while !cloud.store.last().contains("token-4") {
            std::thread::sleep(Duration::from_millis(200));
            cloud.list(&store).unwrap();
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

fn refusal(status: u16, code: &str) -> (u16, String) {
    (status, format!("<Error><Code>{code}</Code></Error>"))
}

#[test]
fn a_head_that_is_refused_while_the_key_is_rotated_is_repeated() {
    let mut cloud = Cloud::new(3600);
    let keys = cloud.write(".aws/credentials", "[default]\naws_access_key_id = OLD\naws_secret_access_key = s\n");
    let rotate = move || fs::write(&keys, "[default]\naws_access_key_id = NEW\naws_secret_access_key = s\n").unwrap();
    cloud.serve(move |request| {
        if request.contains("prefix=trigger") {
            rotate();
            return refusal(403, "InvalidAccessKeyId");
        }
        if request.starts_with("HEAD /b/a ") {
            return (403, String::new());
        }
        if request.contains("prefix=a") {
            // This follows the HEAD. The new key is in use by the time that it is answered.
            std::thread::sleep(Duration::from_secs(1));
        }
        let object = "<Key>a</Key><Size>1</Size><ETag>1</ETag><LastModified>2020-01-01T00:00:00Z</LastModified>";
        (200, format!("<ListBucketResult><Contents>{object}</Contents></ListBucketResult>"))
    });
    let store = cloud.sends("s3://b", "=OLD/");
    let trigger = ListRequest { prefix: "trigger/".into(), deep: false, from: ListFrom::Start, limit: 1 };
    let (_, head) = cloud.runtime.block_on(futures::future::join(store.list(&trigger), store.head("a")));
    assert!(head.unwrap_err().is_retryable());
}

#[test]
fn a_rotated_key_is_found_and_a_wrong_one_is_final() {
    for is_passwd_file in [false, true] {
        let mut cloud = Cloud::new(3600);
        let good = Arc::new(AtomicU32::new(1));
        let wanted = good.clone();
        cloud.serve(move |request| match request.contains(&format!("=KEY{}/", wanted.load(Relaxed))) {
            true => (200, LISTING.into()),
            false => refusal(403, "InvalidAccessKeyId"),
        });
        let give = |cloud: &Cloud, number| {
            let keys = format!("[default]\n  aws_access_key_id: KEY{number}\n  aws_secret_access_key = s\n");
            let path = if is_passwd_file {
                cloud.write("passwd", format!("KEY{number}:s"))
            } else {
                cloud.write(".aws/credentials", keys)
            };
            fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
            path
        };
        let path = give(&cloud, 1);
        if is_passwd_file {
            cloud.options.passwd_file = PasswdFile::Named(path.into());
        }
        let store = cloud.sends("s3://b", "=KEY1/");
        for number in [2, 3] {
            good.store(number, Relaxed);
            assert!(cloud.list(&store).unwrap_err().to_string().contains("rejected"));
            give(&cloud, number);
            cloud.list(&store).unwrap();
        }
    }
}

#[test]
fn a_token_that_google_rejects_is_replaced_once() {
    let mut cloud = Cloud::new(3600);
    cloud.google_federation();
    let lowest = Arc::new(AtomicU32::new(1));
    let wanted = lowest.clone();
    cloud.serve(move |request| match request.contains(&format!("token-{}", wanted.load(Relaxed))) {
        true => (200, r#"{"kind": "storage#objects"}"#.into()),
        false => (401, String::new()),
    });
    let store = cloud.sends("gs://b", "token-1");
    lowest.store(2, Relaxed);
    cloud.list(&store).unwrap();
    lowest.store(9, Relaxed);
    assert!(cloud.list(&store).unwrap_err().to_string().contains("rejected"));
    assert_eq!(cloud.issuer.requests.lock().len(), 3);
}

#[test]
fn a_slow_provider_is_run_once_for_each_renewal() {
    let cloud = Cloud::new(3600);
    let script = r#"echo >> "$0.runs"; sleep 1; n=$(wc -l < "$0.runs"); life=$((n == 1 ? 32 : 3600))
        echo '{"Version": 1, "AccessKeyId": "KEY'$n'", "SecretAccessKey": "s", "Expiration": "'$(date -u -d "+$life sec" +%FT%TZ)'"}'"#;
    let script = cloud.write("keys", script);
    cloud.write(".aws/credentials", format!("[default]\ncredential_process = sh {script}\n"));
    let store = cloud.sends("s3://b", "=KEY1/");
    let request = ListRequest { prefix: String::new(), deep: false, from: ListFrom::Start, limit: 1 };
    crate::harness::eventually("the key is renewed", || {
        // As when a second copy of the request is answered first.
        let _ = cloud
            .runtime
            .block_on(async { tokio::time::timeout(Duration::from_millis(200), store.list(&request)).await });
        cloud.store.last().contains("=KEY2/")
    });
    assert_eq!(fs::read_to_string(script + ".runs").unwrap(), "\n\n");
}

#[test]
fn a_failure_names_its_cause_and_one_that_passes_is_outlasted() {
    let mut cloud = Cloud::new(3600);
    cloud.write(".aws/config", "[default\n");
    cloud.refuses("s3://b", "line 1 of");
    cloud.write(".aws/config", "[default]\ncredential_process = false\n");
    cloud.refuses("s3://b", "the credential_process of the profile \"default\": credential process failed");
    cloud.write(".aws/config", "");
    cloud.set(&[("AWS_DEFAULT_PROFILE", "typo")]).refuses("s3://b", "no profile \"typo\"");

    let forbidding = Mock::start(|_| (403, String::new()));
    cloud.set(&[("AWS_DEFAULT_PROFILE", ""), ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &forbidding.url)]);
    cloud.refuses("s3://b", "the container's role: ECS task not authorized");

    let count = AtomicU32::new(0);
    let starting = Mock::start(move |request| match count.fetch_add(1, Relaxed) {
        0 => (503, String::new()),
        number => (200, issue(request, number, 3600)),
    });
    cloud.options.machine_identity = Some(true);
    cloud.set(&[("GCE_METADATA_HOST", &starting.url["http://".len()..])]).sends("gs://b", "token-1");
}

#[test]
fn the_instance_names_the_region_and_is_asked_past_the_proxy() {
    let mut cloud = Cloud::new(3600);
    let instance = Mock::start(|request| {
        (200, if request.contains("/region") { "eu-north-1".into() } else { issue(request, 1, 3600) })
    });
    cloud.set(&[("AWS_EC2_METADATA_SERVICE_ENDPOINT", &instance.url)]);
    // The mock stands in for the proxy and lets nothing through, so no name is resolved.
    cloud.serve(|_| (403, String::new()));
    cloud.options.proxy = cloud.options.endpoint_url.take();
    cloud.refuses("s3://b", "cannot reach b.s3.eu-north-1.amazonaws.com");
    assert!(cloud.store.requests.lock().iter().all(|request| request.starts_with("CONNECT b.s3.eu-north-1.")));
    cloud.set(&[("AWS_EC2_METADATA_DISABLED", "true"), ("AWS_ACCESS_KEY_ID", "K"), ("AWS_SECRET_ACCESS_KEY", "s")]);
    cloud.refuses("s3://b", "pass --region");
}

#[test]
fn a_profile_gives_the_endpoint_and_the_addressing_style() {
    let mut cloud = Cloud::new(3600);
    cloud.options.proxy = cloud.options.endpoint_url.take();
    let config = "[profile \"my lab\"]\naws_access_key_id = K\naws_secret_access_key = s\nservices = lab\n\
                  endpoint_url = http://other.invalid\ns3 =\n  addressing_style = virtual\n\
                  [services lab]\ns3 =\n  endpoint_url = http://store.invalid\n";
    cloud.write(".aws/config", config);
    cloud.set(&[("AWS_PROFILE", "my lab")]).sends("s3://b", "GET http://b.store.invalid/?");
}

#[test]
fn azure_ml_names_its_identity_and_a_logout_hides_none() {
    let mut cloud = Cloud::new(3600);
    cloud.write(".azure/azureProfile.json", "\u{feff}{\"subscriptions\": []}");
    cloud.options.machine_identity = Some(true);
    cloud.set(&[("DEFAULT_IDENTITY_CLIENT_ID", "the-jobs")]).gets_tokens("az://b", "client_id=the-jobs");
}

#[test]
fn passing_errors_a_pause_and_a_wrong_clock_are_outlasted() {
    let mut cloud = Cloud::new(3600);
    let count = AtomicU32::new(0);
    cloud.serve(move |request| match count.fetch_add(1, Relaxed) {
        1 => (520, String::new()),
        2 => refusal(400, "ThrottlingException"),
        3 => (503, "retry-after: 2\r\n\r\n".into()),
        4.. if !request.contains("x-amz-date: 2001") => {
            (403, format!("date: Mon, 01 Oct 2001 12:00:00 GMT\r\n\r\n{}", refusal(403, "RequestTimeTooSkewed").1))
        }
        _ => (200, LISTING.into()),
    });
    let store = cloud.set(&[("AWS_ACCESS_KEY_ID", "K"), ("AWS_SECRET_ACCESS_KEY", "s")]).sends("s3://b", "=K/");
    let began = Instant::now();
    cloud.list(&store).unwrap();
    assert!(began.elapsed() >= Duration::from_secs(2));
}
