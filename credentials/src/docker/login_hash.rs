//! Lets a server compare a client's Basic login with its own, and keep neither.

use base64::{Engine, engine::general_purpose::STANDARD};
use secrecy::ExposeSecret;
use sha2::{Digest, Sha256};

use super::Credential;

/// The hash of a user name and a password. It does not print, and the time that a comparison takes
/// says nothing about the password.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct LoginHash([u8; 32]);

impl LoginHash {
    /// The hash of this login.
    pub fn new(username: &[u8], password: &[u8]) -> Self {
        Self(
            Sha256::new()
                .chain_update(username)
                .chain_update(":")
                .chain_update(password)
                .finalize()
                .into(),
        )
    }

    /// The hash of the login in an `Authorization` header. `None` unless that is a Basic one.
    pub fn of_header(value: &[u8]) -> Option<Self> {
        let (scheme, encoded) = value.split_at_checked("Basic ".len())?;
        let pair = STANDARD.decode(encoded.trim_ascii()).ok()?;
        scheme.eq_ignore_ascii_case(b"Basic ").then(|| Self(Sha256::digest(pair).into()))
    }

    /// The hash of a docker config's login. `None` for a token, or an empty password.
    pub fn of_credential(credential: &Credential) -> Option<Self> {
        let Credential::Password { username, password } = credential else { return None };
        let [username, password] = [username, password].map(|it| it.expose_secret().as_bytes());
        (!password.is_empty()).then(|| Self::new(username, password))
    }
}
