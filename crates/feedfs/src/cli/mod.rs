//! The commands. Each parses, calls and prints.

mod advise;
mod bench;
mod cache;
mod check;
mod child;
mod demo;
mod mount;
mod progress;
mod recover;
mod rules;
mod stage;
mod status;
mod sync;
mod unmount;
mod warm;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::settings::Translation;

/// Mount an object-storage bucket as a local folder, fast enough to train from
#[derive(Parser)]
#[command(name = "feedfs", version)]
enum Command {
    /// See what feedfs does, on a simulated bucket. It needs no account
    Demo(demo::Demo),
    /// Try a bucket, and say what works there and what to do about the rest
    Check(Box<check::Check>),
    /// Show a bucket as a folder. Returns once the folder is usable
    Mount(Box<mount::Mount>),
    /// Wait for uploads, then unmount a folder
    #[command(alias = "umount")]
    Unmount(unmount::Unmount),
    /// Wait until the bucket has all that was written back, and name what it lacks
    Sync(sync::Sync),
    /// Show what a mount is doing, and whether readers wait for it
    Status(status::Status),
    /// Fill a mount's cache now, or tell it what will be read next
    Warm(warm::Warm),
    /// Copy a bucket to plain local files, or a folder to a bucket. A rerun copies only what is missing or changed
    Stage(Box<stage::Stage>),
    /// Emulate training on folders or buckets, and see whether the accelerators would wait
    Bench(Box<bench::Bench>),
    /// Mount or stage? How much cache? How long will it take, and what will it cost?
    Advise(Box<advise::Advise>),
    /// List the files that could not be published, and publish or discard them
    Recover(recover::Recover),
    /// Show or clear a cache folder, and list the files that are kept for recovery
    Cache(cache::Cache),
    /// Run the Kubernetes node plugin. The Helm chart starts it
    Csi(Box<crate::csi::Csi>),
    #[command(hide = true)]
    PageIn(crate::fuse::Pager),
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    Man { dir: PathBuf },
}

/// The words that follow `mount`, which gcsfuse's and mount(8)'s way of calling leaves out.
fn mount_words(words: &[OsString]) -> Option<&[OsString]> {
    let first = words.get(1)?.to_string_lossy();
    let has_source = words.iter().any(|word| word.to_string_lossy().contains("://"));
    let is_bare = has_source && (first.starts_with('-') || first.contains("://"));
    let wants_help = words.iter().any(|word| word == "--help" || word == "-h");
    if wants_help {
        None
    } else if first == "mount" {
        Some(&words[2..])
    } else {
        is_bare.then(|| &words[1..])
    }
}

pub fn run() -> anyhow::Result<ExitCode> {
    let typed: Vec<_> = std::env::args_os().collect();
    let (mut words, mut notes) = (typed.clone(), Vec::new());
    if let Some(own) = mount_words(&typed) {
        (words, notes) = Translation::of_command_line(own)?.finish()?;
        words.splice(..0, ["feedfs".into(), "mount".into()]);
        // To a helper of mount(8), this means that everything but the mounting should be done.
        if typed[0].as_encoded_bytes().ends_with(b"mount.feedfs") && own.contains(&"-f".into()) {
            return Ok(ExitCode::SUCCESS);
        }
    }
    let matches = Command::command().get_matches_from(words);
    let own = matches.subcommand().map_or(&matches, |(_, own)| own);
    match Command::from_arg_matches(&matches)? {
        Command::Demo(demo) => demo.run()?,
        Command::Check(check) => check.run()?,
        Command::Mount(mount) => return mount.run(&notes, mount_words(&typed).unwrap_or_default().to_vec()),
        Command::Unmount(unmount) => unmount.run()?,
        Command::Sync(sync) => sync.run()?,
        Command::Status(status) => status.run()?,
        Command::Warm(warm) => warm.run(own)?,
        Command::Stage(stage) => stage.run(own)?,
        Command::Bench(bench) => bench.run(own)?,
        Command::Advise(advise) => advise.run(own)?,
        Command::Recover(recover) => recover.run()?,
        Command::Cache(cache) => cache.run()?,
        Command::Csi(csi) => csi.run()?,
        Command::PageIn(pager) => pager.run()?,
        Command::Completions { shell } => {
            clap_complete::generate(shell, &mut Command::command(), "feedfs", &mut std::io::stdout())
        }
        Command::Man { dir } => {
            std::fs::create_dir_all(&dir).and_then(|()| clap_mangen::generate_to(Command::command(), dir))?
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}

/// The first column is aligned left, and the others right.
fn table(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let cell = |(column, text): (usize, &String)| match column {
        0 => format!("{:1$}", text.replace(char::is_control, "?"), width(0)),
        _ => format!("  {text:>0$}", width(column)),
    };
    rows.iter().map(|row| row.iter().enumerate().map(cell).collect::<String>().trim_end().to_owned() + "\n").collect()
}
