//! Tests of the public API of `larder-credentials`.

mod docker_config;
mod errors;
mod mounted;
mod provider_config;
mod tls_files;
