//! `feedfs mount`. Without `--foreground` it starts itself again as the daemon, and waits for that to be ready. Until
//! then the daemon shares its terminal, so errors and warnings reach the user.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{IsTerminal, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Context;
use feedfs_store::Source;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::writer::{BoxMakeWriter, MakeWriterExt};

use super::options::{Options, user_folder};
use crate::daemon;
use crate::fuse::Mountpoint;

/// Set in the daemon's environment.
const DETACHED: &str = "FEEDFS_DETACHED";
/// A default log that has grown past this is emptied at the next mount.
const LONGEST_LOG: u64 = 8 << 20;

#[derive(clap::Args)]
pub struct Mount {
    /// s3://bucket/prefix or file:///folder
    source: Source,
    /// An existing folder to mount on
    dir: PathBuf,
    /// A YAML file whose keys are these flags. Flags win over it
    #[arg(long, value_name = "FILE")]
    config_file: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

impl Mount {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let options = match &self.config_file {
            Some(path) => self.options.with_file(path)?,
            None => self.options,
        };
        if !options.foreground && std::env::var_os(DETACHED).is_none() {
            return start_daemon();
        }
        let at = Mountpoint::new(&self.dir)?;
        let log = match &options.log_file {
            Some(path) => Some(open_log(path).with_context(|| format!("cannot write to {}", path.display()))?),
            None if options.foreground => None,
            None => Some(default_log(&at.path).context("cannot make a log file; pass --log-file")?),
        };
        let filter = EnvFilter::try_from_env("FEEDFS_LOG").unwrap_or_else(|_| EnvFilter::new("error,feedfs=info"));
        let colours = log.is_none() && std::io::stderr().is_terminal();
        // Until the folder is usable, the terminal hears everything too. After that, standard error is the log itself.
        static READY: AtomicBool = AtomicBool::new(false);
        let writer = match log.as_ref().map(File::try_clone).transpose()? {
            Some(log) => BoxMakeWriter::new(std::io::stderr.with_filter(|_| !READY.load(Relaxed)).and(Arc::new(log))),
            None => BoxMakeWriter::new(std::io::stderr),
        };
        tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_target(false)
            .with_ansi(colours)
            .with_writer(writer)
            .init();

        let mount = daemon::Mount { source: self.source, s3: options.s3(), settings: options.settings()?, at };
        mount.run(|| {
            READY.store(true, Relaxed);
            log.map(rustix::stdio::dup2_stderr).transpose()?;
            if options.foreground { Ok(()) } else { detach() }
        })?;
        Ok(ExitCode::SUCCESS)
    }
}

fn start_daemon() -> anyhow::Result<ExitCode> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).env(DETACHED, "1").stdin(Stdio::null()).stdout(Stdio::piped());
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

fn open_log(path: &Path) -> std::io::Result<File> {
    OpenOptions::new().append(true).create(true).mode(0o600).open(path)
}

/// `/mnt/data` logs to `mnt-data.log`.
fn default_log(mountpoint: &Path) -> anyhow::Result<File> {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'_').remove(b'-');
    let folder = user_folder("XDG_STATE_HOME", ".local/state").context("there is no home folder")?;
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    let name = percent_encode(&mountpoint.as_os_str().as_encoded_bytes()[1..], ESCAPED).to_string().replace('/', "-");
    let log = open_log(&folder.join(format!("{}.log", &name[name.len().saturating_sub(200)..])))?;
    if log.metadata()?.len() > LONGEST_LOG {
        log.set_len(0)?;
    }
    Ok(log)
}
