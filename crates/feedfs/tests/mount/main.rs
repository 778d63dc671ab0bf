//! The real program, on real mounts.

mod commands;
mod harness;
mod kernel;
mod lifecycle;
mod minio;
