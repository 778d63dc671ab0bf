//! The `feedfs` command.

mod cli;
mod control;
mod csi;
mod daemon;
mod fuse;
mod logging;
mod monitor;
mod settings;

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    cli::run().unwrap_or_else(|error| {
        eprintln!("feedfs: {error:#}");
        ExitCode::FAILURE
    })
}
