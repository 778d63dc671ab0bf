//! Shows how far a transfer has come: a bar on a terminal, and a line now and then elsewhere.

use std::io::IsTerminal;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::ensure;
use feedfs_bench::Control;
use feedfs_core::prefetch::Progress;
use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

use super::size;

const PLAIN_LINE_EVERY: Duration = Duration::from_secs(5);

pub fn summary(progress: &Progress) -> String {
    let Progress { files, files_done, bytes, bytes_done, .. } = *progress;
    format!("{files_done} of {files} files ({} of {})", size(bytes_done.min(bytes)), size(bytes))
}

pub fn report_failures(done: &Progress, verb: &str) -> anyhow::Result<()> {
    done.failures.iter().for_each(|(path, reason)| eprintln!("{path:?}: {reason}"));
    ensure!(done.failures.is_empty(), "{} of the files cannot be {verb}", done.failures.len());
    Ok(())
}

pub struct Meter {
    bar: ProgressBar,
    last_line: Instant,
    last_done: u64,
}

impl Meter {
    pub fn new() -> anyhow::Result<Self> {
        let style = ProgressStyle::with_template("{wide_bar} {msg}, {decimal_bytes_per_sec}, {eta} left")?;
        let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        Ok(Self { bar, last_line: Instant::now(), last_done: 0 })
    }

    pub fn show(&mut self, progress: &Progress) {
        self.show_as(summary(progress), progress.bytes_done, progress.bytes);
    }

    fn show_as(&mut self, words: String, bytes_done: u64, bytes: u64) {
        self.bar.set_length(bytes);
        self.bar.set_position(bytes_done);
        if !std::io::stderr().is_terminal() && self.last_line.elapsed() >= PLAIN_LINE_EVERY {
            let (rate, left) = (size(self.bar.per_sec() as u64), HumanDuration(self.bar.eta()));
            match std::mem::replace(&mut self.last_done, bytes_done) == bytes_done {
                true => eprintln!("{words}, waiting"),
                false => eprintln!("{words}, {rate}/s, {left} left"),
            }
            self.last_line = Instant::now();
        }
        self.bar.set_message(words);
    }
}

/// Shows the progress of `work` while it runs.
pub fn watching<T>(title: &str, control: &Control, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let (mut meter, (running, ended)) = (Meter::new()?, mpsc::channel::<()>());
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_millis(200)) == Err(RecvTimeoutError::Timeout) {
                let words = format!("{title}: {}", control.doing.lock());
                meter.show_as(words, control.bytes_done.load(Relaxed), control.bytes.load(Relaxed));
            }
        });
        let _running = running;
        work()
    })
}
