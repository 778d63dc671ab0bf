//! The real program, on real mounts.

mod commands;
mod harness;
mod kernel;
mod libraries;
mod lifecycle;
mod minio;
mod posix;
mod writers;
