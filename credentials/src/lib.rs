#![doc = include_str!("../README.md")]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod authorities;
mod docker_config;
mod error;
mod file;
mod helper;
mod identity;
mod key;
mod keyring;
mod kubernetes;
mod login;
mod mounted;
mod pem;
mod program;
mod provider;
mod provider_config;
mod secret;
mod secrets;
mod task;
mod tls_files;
mod view;

pub use authorities::Authorities;
pub use docker_config::DockerConfig;
pub use error::Error;
pub use helper::Helper;
pub use identity::Identity;
pub use keyring::Keyring;
pub use kubernetes::Kubernetes;
pub use login::{Credential, Login};
pub use provider::Provider;
pub use secret::Secret;
pub use secrets::{Secrets, Sources};
pub use tls_files::TlsFiles;
pub use view::Subscription;
