//! Where a daemon's log goes. Until its folder is usable, the terminal hears everything too.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::IsTerminal;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Context;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::writer::{BoxMakeWriter, MakeWriterExt};
use tracing_subscriber::prelude::*;

use crate::settings::{LogFormat, LogOptions, state_folder};

/// A default log that has grown past this is emptied at the next mount.
const LONGEST_LOG: u64 = 8 << 20;

static ON_TERMINAL: AtomicBool = AtomicBool::new(true);

pub struct Log {
    file: Option<File>,
    is_elsewhere: bool,
}

/// Libraries are never heard, because they may print headers and tokens.
fn only_own(level: LevelFilter) -> Targets {
    Targets::new().with_target("feedfs", level)
}

/// For a command that stays in the foreground.
pub fn to_terminal(level: LevelFilter) {
    let layer = tracing_subscriber::fmt::layer().with_target(false).with_ansi(false).with_writer(std::io::stderr);
    tracing_subscriber::registry().with(layer).with(only_own(level)).init();
}

impl Log {
    /// A daemon that will detach gives its mountpoint, after which its default log is named.
    pub fn start(options: &LogOptions, detaching_from: Option<&Path>) -> anyhow::Result<Self> {
        let file = match (&options.log_file, detaching_from.filter(|_| !options.log_to_journal)) {
            (Some(path), _) => Some(open(path).with_context(|| format!("cannot write to {}", path.display()))?),
            (None, Some(mountpoint)) => {
                Some(default_log(mountpoint).context("cannot make a log file; pass --log-file")?)
            }
            (None, None) => None,
        };
        let journal =
            options.log_to_journal.then(tracing_journald::layer).transpose().context("cannot reach the journal")?;
        let terminal = std::io::stderr.with_filter(|_| ON_TERMINAL.load(Relaxed));
        let writer = match file.as_ref().map(File::try_clone).transpose()? {
            Some(file) => BoxMakeWriter::new(terminal.and(Arc::new(file))),
            None => BoxMakeWriter::new(terminal),
        };
        let colours = file.is_none() && std::io::stderr().is_terminal();
        let text = tracing_subscriber::fmt::layer().with_target(false).with_ansi(colours).with_writer(writer);
        let lines =
            if options.log_format == LogFormat::Json { text.json().flatten_event(true).boxed() } else { text.boxed() };
        tracing_subscriber::registry().with(lines).with(journal).with(only_own(options.log_level)).init();
        Ok(Self { is_elsewhere: file.is_some() || options.log_to_journal, file })
    }

    /// Standard error becomes the log file, so that a crash leaves its message there.
    pub fn leave_terminal(self, detaches: bool) -> std::io::Result<()> {
        ON_TERMINAL.store(!self.is_elsewhere, Relaxed);
        let sink = self.file.map(Ok).or_else(|| detaches.then(|| open(Path::new("/dev/null")))).transpose()?;
        Ok(sink.map_or(Ok(()), rustix::stdio::dup2_stderr)?)
    }
}

fn open(path: &Path) -> std::io::Result<File> {
    OpenOptions::new().append(true).create(true).mode(0o600).open(path)
}

/// `/mnt/data` logs to `mnt-data.log`.
fn default_log(mountpoint: &Path) -> anyhow::Result<File> {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'_').remove(b'-');
    let folder = state_folder().context("there is no home folder")?;
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    let name = percent_encode(&mountpoint.as_os_str().as_encoded_bytes()[1..], ESCAPED).to_string().replace('/', "-");
    let log = open(&folder.join(format!("{}.log", &name[name.len().saturating_sub(200)..])))?;
    if log.metadata()?.len() > LONGEST_LOG {
        log.set_len(0)?;
    }
    Ok(log)
}
