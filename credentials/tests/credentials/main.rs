//! The crate, through its public API.

mod docker_config;
mod mounted;
mod tls_files;
