//! The password files of s3fs. No line of one is ever repeated in a message.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use feedfs_store::Options;

/// Takes the keys from the file that is `named`. The usual ones are used only where AWS's tools have no settings.
pub fn apply(named: Option<&Path>, bucket: &str, options: &mut Options) -> anyhow::Result<()> {
    let Some(path) = named.map(PathBuf::from).or_else(|| usual_file(options)) else { return Ok(()) };
    let (text, shown) = (super::read_text(&path)?, path.display());
    ensure!(path.metadata()?.mode() & 0o007 == 0, "others can read {shown}; run `chmod 600` on it");
    match keys(&text, bucket).with_context(|| format!("cannot use {shown}"))? {
        Some([key, secret]) => {
            options.environment.remove("AWS_SESSION_TOKEN");
            let variables = [("AWS_ACCESS_KEY_ID", key), ("AWS_SECRET_ACCESS_KEY", secret)];
            options.environment.extend(variables.map(|(name, value)| (name.into(), value.into())));
            options.profile = None;
        }
        None => ensure!(named.is_none(), "{shown} has no keys for the bucket {bucket:?}"),
    }
    Ok(())
}

fn usual_file(options: &Options) -> Option<PathBuf> {
    let home = std::env::home_dir().unwrap_or_default();
    let origins = ["AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_ROLE_ARN", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CONTAINER_"];
    let has_aws = options.profile.is_some()
        || options.machine_identity.is_some()
        || home.join(".aws/credentials").exists()
        || options.environment.keys().any(|name| origins.iter().any(|origin| name.starts_with(origin)));
    [home.join(".passwd-s3fs"), "/etc/passwd-s3fs".into()]
        .into_iter()
        .find(|path| !has_aws && std::fs::File::open(path).is_ok())
}

/// The bucket's own line wins over one for any bucket.
fn keys<'a>(text: &'a str, bucket: &str) -> anyhow::Result<Option<[&'a str; 2]>> {
    let (mut own, mut general) = (None, None);
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        match line.split(':').map(str::trim).collect::<Vec<_>>()[..] {
            _ if line.is_empty() || line.starts_with('#') => {}
            [key, secret] => general = general.or(Some([key, secret])),
            [name, key, secret] => own = own.or((name == bucket).then_some([key, secret])),
            _ => bail!("line {number} is neither KEY:SECRET nor BUCKET:KEY:SECRET"),
        }
    }
    Ok(own.or(general))
}
