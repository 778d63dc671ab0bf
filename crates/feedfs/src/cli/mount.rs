//! `feedfs mount`. Without `--foreground` it starts itself again as the daemon, and waits for that to be ready. Until
//! then the daemon shares its terminal, so errors and warnings reach the user.

use std::ffi::OsString;
use std::fs::OpenOptions;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use anyhow::Context;
use feedfs_store::Source;

use crate::daemon;
use crate::fuse::Mountpoint;
use crate::logging::Log;
use crate::settings::MountOptions;

/// Set in the daemon's environment.
const DETACHED: &str = "FEEDFS_DETACHED";

#[derive(clap::Args)]
#[command(
    args_override_self = true,
    after_help = "The flags of gcsfuse, and the -o options of s3fs and fstab, work too."
)]
pub struct Mount {
    /// s3://bucket/prefix, gs://bucket/prefix, az://container/prefix or file:///folder
    source: Source,
    /// An existing folder to mount on
    dir: PathBuf,
    #[command(flatten)]
    options: MountOptions,
}

impl Mount {
    /// `notes` are remarks on the settings, and `words` the command line as it was typed.
    pub fn run(self, notes: &[String], words: Vec<OsString>) -> anyhow::Result<ExitCode> {
        let options = self.options;
        if !options.foreground && std::env::var_os(DETACHED).is_none() {
            return start_daemon(words);
        }
        let (at, source) = (Mountpoint::new(&self.dir)?, options.source(&self.source)?);
        let log = Log::start(&options.log, (!options.foreground).then_some(&at.path))?;
        notes.iter().for_each(|note| tracing::warn!("{note}"));
        let mount = daemon::Mount {
            store: options.store(&source)?,
            shared_cache: options.shared_cache()?,
            settings: options.settings(&source)?,
            access: options.access(),
            metrics_address: options.metrics_address,
            source,
            at,
        };
        mount.run(|| {
            log.leave_terminal(!options.foreground)?;
            sd_notify::notify(&[sd_notify::NotifyState::Ready])
                .context("cannot tell systemd that the mount is ready")?;
            if options.foreground { Ok(()) } else { detach() }
        })?;
        Ok(ExitCode::SUCCESS)
    }
}

fn start_daemon(words: Vec<OsString>) -> anyhow::Result<ExitCode> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("mount").args(words).env(DETACHED, "1").stdin(Stdio::null()).stdout(Stdio::piped());
    let mut daemon = command.spawn().context("cannot start the daemon")?;
    if daemon.stdout.take().is_some_and(|mut pipe| pipe.read_exact(&mut [0]).is_ok()) {
        return Ok(ExitCode::SUCCESS);
    }
    let status = daemon.wait()?;
    // With an exit code, it has said why.
    status.code().map(|_| ExitCode::FAILURE).with_context(|| format!("the daemon ended ({status})"))
}

fn detach() -> anyhow::Result<()> {
    rustix::process::setsid()?;
    std::env::set_current_dir("/")?;
    std::io::stdout().write_all(b"\n")?;
    Ok(rustix::stdio::dup2_stdout(OpenOptions::new().write(true).open("/dev/null")?)?)
}
