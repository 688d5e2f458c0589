//! Parses TLS certificates and private keys.

mod authorities;
mod identity;
mod pem;

pub use authorities::Authorities;
pub use identity::Identity;
pub(crate) use identity::KeyPairError;
