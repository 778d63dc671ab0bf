//! The flags that say how to reach a bucket. Every command that takes a SOURCE has them.

use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, ValueEnum};
use feedfs_store::{Options, PasswdFile};

#[derive(clap::Args)]
#[command(next_help_heading = "Bucket")]
pub struct BucketOptions {
    /// The store's address [default: AWS_ENDPOINT_URL for S3, HF_ENDPOINT for the Hub, or else the cloud's own]
    #[arg(long, value_name = "URL")]
    endpoint_url: Option<String>,
    /// Use no credentials, for a public bucket
    #[arg(long)]
    no_sign_request: bool,
    /// Whether this machine's own cloud role may be used [default: on, unless the endpoint is not the cloud's own]
    #[arg(long, value_name = "MODE")]
    machine_identity: Option<Switch>,
    /// Certificates to trust besides the system's [default: AWS_CA_BUNDLE]
    #[arg(long, value_name = "FILE")]
    ca_bundle: Option<PathBuf>,
    /// An HTTP proxy. Put one that has a password in HTTPS_PROXY instead [default: HTTPS_PROXY, HTTP_PROXY]
    #[arg(long, value_name = "URL")]
    proxy: Option<String>,
    /// S3: the bucket's region [default: found automatically]
    #[arg(long)]
    region: Option<String>,
    /// S3: the profile in ~/.aws to take credentials from
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// S3: a file with lines KEY:SECRET or BUCKET:KEY:SECRET, as for s3fs
    #[arg(long, value_name = "FILE")]
    passwd_file: Option<PathBuf>,
    /// S3: where the bucket's name goes in a URL [default: virtual for AWS, path for others]
    #[arg(long, value_name = "STYLE")]
    addressing_style: Option<Addressing>,
    /// S3: agree to pay for the requests. Nothing is then fetched across files
    #[arg(long)]
    requester_pays: bool,
    /// S3: use AWS's addresses that also have IPv6 [default: AWS_USE_DUALSTACK_ENDPOINT]
    #[arg(long)]
    dual_stack: bool,
    /// S3: refuse a bucket that belongs to another AWS account
    #[arg(long, value_name = "ACCOUNT")]
    expected_bucket_owner: Option<String>,
    /// Find an empty folder by Hadoop's marker NAME_$folder$ before any listing has shown one
    #[arg(long)]
    hadoop_folders: bool,
    /// Google: a service account's key, or another credentials file [default: application default credentials]
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Google: the project that pays for the requests. Nothing is then fetched across files
    #[arg(long, value_name = "PROJECT")]
    billing_project: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Switch {
    On,
    Off,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Addressing {
    Path,
    Virtual,
}

impl BucketOptions {
    /// Those of these flags that a command line has, for passing on to another command.
    pub fn as_typed(matches: &ArgMatches) -> Vec<String> {
        let word = |flag: &clap::Arg| {
            let (id, name) = (flag.get_id().as_str(), flag.get_long()?);
            let value =
                matches.get_raw(id).filter(|_| matches.value_source(id) == Some(ValueSource::CommandLine))?.next()?;
            Some(if flag.get_action().takes_values() {
                format!("--{name}={}", value.display())
            } else {
                format!("--{name}")
            })
        };
        Self::augment_args(Command::new("")).get_arguments().filter_map(word).collect()
    }

    /// What a second store shares with the first: the way out of this machine.
    pub fn network(&self) -> anyhow::Result<Options> {
        let variables =
            std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Ok(Options {
            environment: variables.collect(),
            machine_identity: self.machine_identity.map(|switch| switch == Switch::On),
            ca_bundle: self.ca_bundle.as_ref().map(std::path::absolute).transpose()?,
            proxy: self.proxy.clone(),
            ..Options::default()
        })
    }

    pub fn store(&self) -> anyhow::Result<Options> {
        Ok(Options {
            endpoint_url: self.endpoint_url.clone(),
            anonymous: self.no_sign_request,
            region: self.region.clone(),
            profile: self.profile.clone(),
            virtual_host: self.addressing_style.map(|style| style == Addressing::Virtual),
            requester_pays: self.requester_pays,
            dual_stack: self.dual_stack,
            expected_owner: self.expected_bucket_owner.clone(),
            hadoop_folders: self.hadoop_folders,
            passwd_file: self.passwd_file.clone().map_or(PasswdFile::Usual, PasswdFile::Named),
            key_file: self.key_file.clone(),
            billing_project: self.billing_project.clone(),
            ..self.network()?
        })
    }
}
