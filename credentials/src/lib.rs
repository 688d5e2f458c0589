//! Registry logins and TLS material: from a [`DockerConfig`] and its helpers,
//! from [`TlsFiles`], from kubelet's [`Provider`] plugins, and from [`Secrets`]
//! that are mounted or watched on the API server.
//!
//! No type here prints a secret, and no error quotes one.
//!
//! ```
//! use larder_credentials::Keyring;
//!
//! let keyring = Keyring::parse(r#"{"auths": {"*.example": {"auth": "Y2k6aHVudGVyMg=="}}}"#)?;
//! let logins = keyring.logins("registry.example", "team/auth");
//! assert_eq!(logins[0].key(), "*.example");
//! assert!(!format!("{logins:?}").contains("hunter2"));
//! # Ok::<(), larder_credentials::Error>(())
//! ```
//!
//! To hear of changes to a Secret:
//!
//! ```no_run
//! use larder_credentials::{Kubernetes, Secrets, Sources};
//!
//! # async fn example() {
//! let mut sources = Sources::default();
//! sources.kubernetes = Some(Kubernetes::default());
//! let secrets = Secrets::new(sources);
//! tokio::spawn(secrets.run());
//!
//! let mut tls = secrets.subscribe("team", "registry-tls");
//! loop {
//!     let secret = tls.changed().await;
//!     println!("now: {:?}", secret.and_then(|secret| secret.identity()));
//! }
//! # }
//! ```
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
