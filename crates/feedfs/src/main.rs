//! The `feedfs` command.

mod cli;
mod control;
mod daemon;
mod fuse;

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    cli::run().unwrap_or_else(|error| {
        eprintln!("feedfs: {error:#}");
        ExitCode::FAILURE
    })
}
