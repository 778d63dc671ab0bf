//! `feedfs mount`. Without `--foreground` it starts itself again as the daemon, and waits for that to be ready. Until
//! then the daemon shares its terminal, so errors and warnings reach the user.

use std::ffi::OsString;
use std::fs::OpenOptions;
use std::io::{ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::str::FromStr;

use anyhow::Context;
use feedfs_store::Source;
use tracing::level_filters::LevelFilter;

use crate::daemon;
use crate::fuse::Mountpoint;
use crate::logging::Log;
use crate::settings::MountOptions;

/// Set in the daemon's environment.
const DETACHED: &str = "FEEDFS_DETACHED";

/// A source, with the text that the mount table has to show for `mount -a` to know its own line.
#[derive(Clone)]
struct Typed {
    source: Source,
    text: String,
}

impl FromStr for Typed {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self { source: text.parse()?, text: text.into() })
    }
}

#[derive(clap::Args)]
#[command(
    args_override_self = true,
    after_help = "The flags of gcsfuse and Mountpoint, and the -o options of s3fs and fstab, work too."
)]
pub struct Mount {
    /// s3://bucket/prefix, gs://bucket/prefix, az://container/prefix, hf://org/model or file:///folder
    source: Typed,
    /// The folder to mount on. It is made if it is missing
    dir: PathBuf,
    #[command(flatten)]
    options: MountOptions,
}

impl Mount {
    /// `notes` are remarks on the settings, and `words` the command line as it was typed.
    pub fn run(self, notes: &[String], words: Vec<OsString>) -> anyhow::Result<ExitCode> {
        if !self.options.foreground && std::env::var_os(DETACHED).is_none() {
            return start_daemon(words);
        }
        let dir = std::path::absolute(&self.dir)?;
        // A dead mount gives another error.
        let is_missing = |path: &&Path| path.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound);
        let made: Vec<_> = dir.ancestors().take_while(is_missing).collect();
        if !made.is_empty() {
            std::fs::create_dir_all(&dir).with_context(|| format!("cannot make the folder {}", self.dir.display()))?;
        }
        self.serve(notes).inspect_err(|_| made.iter().for_each(|folder| drop(std::fs::remove_dir(folder))))
    }

    fn serve(self, notes: &[String]) -> anyhow::Result<ExitCode> {
        let options = self.options;
        let at = Mountpoint::new(&self.dir)?;
        let source = options.source(&self.source.source)?;
        let log = Log::start(&options.log, (!options.foreground).then_some(&at.path))?;
        for note in notes {
            // They say what the line means, which matters however little is to be logged.
            if options.log.log_level < LevelFilter::WARN {
                eprintln!("feedfs: {note}");
            }
            tracing::warn!("{note}");
        }
        let mount = daemon::Mount {
            store: options.store()?,
            shared_cache: options.shared_cache()?,
            settings: options.settings(&source)?,
            access: options.access(),
            metrics_address: options.metrics_address,
            source,
            name: self.source.text,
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
