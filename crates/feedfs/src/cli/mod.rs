//! The commands. Each parses, calls and prints.

mod demo;
mod mount;
mod options;
mod unmount;
mod warm;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

/// Mount an object-storage bucket as a local folder, fast enough to train from
#[derive(Parser)]
#[command(name = "feedfs", version)]
enum Command {
    /// See what feedfs does, on a simulated bucket. It needs no account
    Demo(demo::Demo),
    /// Show a bucket as a folder. Returns once the folder is usable
    Mount(Box<mount::Mount>),
    /// Wait for uploads, then unmount a folder
    Unmount(unmount::Unmount),
    /// Fill a mount's cache now, or tell it what will be read next
    Warm(warm::Warm),
}

pub fn run() -> anyhow::Result<ExitCode> {
    let matches = Command::command().get_matches();
    match Command::from_arg_matches(&matches)? {
        Command::Demo(demo) => demo.run()?,
        Command::Mount(mount) => return mount.run(),
        Command::Unmount(unmount) => unmount.run()?,
        Command::Warm(warm) => warm.run(matches.subcommand().map_or(&matches, |(_, own)| own))?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Reads a text file that a person wrote, or standard input for `-`.
fn read_text(path: &std::path::Path) -> anyhow::Result<String> {
    use anyhow::Context;
    let text = if path == "-" { std::io::read_to_string(std::io::stdin()) } else { std::fs::read_to_string(path) };
    let text = text.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.strip_prefix('\u{feff}').map(Into::into).unwrap_or(text))
}
