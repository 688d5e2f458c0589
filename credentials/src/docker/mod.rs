//! Registry logins from docker configs and their credential helpers.

mod config;
mod helper;
mod keyring;
mod login;
mod login_hash;
mod registry_pattern;

pub use config::DockerConfig;
pub use helper::Helper;
pub use keyring::Keyring;
pub use login::{Credential, Login};
pub use login_hash::LoginHash;
pub(crate) use registry_pattern::RegistryPattern;
