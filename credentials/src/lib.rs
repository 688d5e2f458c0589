//! Registry logins from docker configs, and TLS material.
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
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod authorities;
mod docker_config;
mod error;
mod file;
mod key;
mod keyring;
mod login;

pub use authorities::Authorities;
pub use docker_config::DockerConfig;
pub use error::Error;
pub use keyring::Keyring;
pub use login::{Credential, Login};
