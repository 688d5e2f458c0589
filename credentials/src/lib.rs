#![doc = include_str!("../README.md")]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

// `secrets` and `provider` import from `api_server`, `docker` and `tls`, which import from no other folder.
pub mod api_server;
mod docker;
mod error;
mod file;
mod program;
mod provider;
mod secrets;
mod task;
mod tls;

pub use docker::{Credential, DockerConfig, Helper, Keyring, Login, LoginHash};
pub use error::Error;
pub use provider::Provider;
pub use secrets::{Kubernetes, Secret, SecretValue, Secrets, Sources, Subscription, TlsFiles};
pub use tls::{Authorities, Identity};
