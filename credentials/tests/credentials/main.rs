//! The crate, through its public API.

mod docker_config;
mod mounted;
mod provider_config;
mod tls_files;
