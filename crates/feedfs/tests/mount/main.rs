//! The real program, on real mounts.

mod bench;
mod commands;
mod conformance;
mod credentials;
mod harness;
mod kernel;
mod libraries;
mod lifecycle;
mod minio;
mod mock;
mod posix;
mod python;
mod servers;
mod stage;
mod status;
mod switching;
mod writers;
