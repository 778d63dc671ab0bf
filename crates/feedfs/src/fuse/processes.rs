//! What `/proc` says about the programs that use the mount. One in another PID namespace shows as thread 0, of which
//! nothing is known.

use std::time::Duration;

use feedfs_core::fs::Processes;
use feedfs_core::namespace::File;
use feedfs_core::policy::closing::Closer;
use futures::FutureExt;
use futures::future::BoxFuture;
use procfs::process::Process;

/// A process that closes files on its way through `exec` holds a lock that parts of `/proc` wait for.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Proc;

impl Processes for Proc {
    fn process_of(&self, thread: u32) -> u32 {
        Process::new(thread as i32).and_then(|process| process.status()).map_or(thread, |status| status.tgid as u32)
    }

    fn inspect(&self, thread: u32, file: Option<File>) -> BoxFuture<'static, Closer> {
        let inspection = move || inspect(thread, file.as_ref()).unwrap_or(Closer::Finished);
        let inspection = tokio::time::timeout(PATIENCE, tokio::task::spawn_blocking(inspection));
        // Guessing that it is not finished loses nothing: the file is then published at its last close.
        inspection.map(|closer| closer.ok().and_then(Result::ok).unwrap_or(Closer::StillHolding)).boxed()
    }
}

fn inspect(thread: u32, file: Option<&File>) -> Option<Closer> {
    let process = Process::new(thread as i32).ok()?;
    // A process gives up its memory before it closes its files on exit.
    if process.status().ok()?.vmsize.is_none() {
        let signal = process.stat().ok()?.exit_code? & 0x7f;
        return Some(if signal == 0 { Closer::Finished } else { Closer::Killed });
    }
    let (name, ino) = file.map(|file| (file.name(), format!("\nino:\t{}\n", file.ino().0)))?;
    let is_the_file = |descriptor: std::fs::DirEntry| {
        let info = || std::fs::read_to_string(format!("/proc/{thread}/fdinfo/{}", descriptor.file_name().display()));
        descriptor.path().read_link().is_ok_and(|path| path.ends_with(name))
            && info().is_ok_and(|info| info.contains(&ino) || !info.contains("\nino:"))
    };
    std::fs::read_dir(format!("/proc/{thread}/fd")).ok()?.flatten().any(is_the_file).then_some(Closer::StillHolding)
}

/// The kernel keeps even a killed process until its request is answered.
pub fn is_being_killed(thread: u32) -> bool {
    const SIGKILL: u64 = 1 << 8;
    let status = Process::new(thread as i32).and_then(|process| process.status());
    status.is_ok_and(|status| (status.sigpnd | status.shdpnd) & SIGKILL != 0)
}
