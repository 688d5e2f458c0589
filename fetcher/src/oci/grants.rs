//! What last got us into each repository.

use std::num::NonZeroUsize;

use larder_cache::{Digest, Hasher};
use larder_credentials::Credential;
use lru::LruCache;
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use tokio::time::Instant;
use url::Url;

use super::challenge::Challenge;
use crate::net::Referrer;

pub(crate) struct Grants(Mutex<LruCache<Digest, Grant>>);

#[derive(Clone)]
pub(super) struct Grant {
    pub(super) authorization: SecretString,
    pub(super) expires: Option<Instant>,
    pub(super) way: Way,
}

/// How a grant was had, which lets it be renewed without another challenge.
#[derive(Clone)]
pub(super) struct Way {
    pub(super) challenger: Referrer,
    pub(super) challenge: Challenge,
    pub(super) credential: Option<Credential>,
}

impl Default for Grants {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(KEPT)))
    }
}

impl Grants {
    /// Covers the credentials on offer, so that a change to them leaves old tokens behind.
    pub(super) fn key<'a>(
        repository: &Url,
        credentials: impl Iterator<Item = &'a Credential>,
    ) -> Digest {
        let mut hasher = Hasher::default();
        hasher.update(repository.as_str().as_bytes());
        for secret in credentials.flat_map(secrets) {
            hasher.update(&secret.len().to_le_bytes());
            hasher.update(secret.as_bytes());
        }
        hasher.finish()
    }

    pub(super) fn get(&self, key: &Digest) -> Option<Grant> {
        self.0.lock().get(key).cloned()
    }

    pub(super) fn set(&self, key: Digest, grant: Option<Grant>) {
        let mut grants = self.0.lock();
        match grant {
            Some(grant) => grants.put(key, grant),
            None => grants.pop(&key),
        };
    }
}

pub(super) fn secrets(credential: &Credential) -> Vec<&str> {
    match credential {
        Credential::Password { username, password } => {
            vec![password.expose_secret(), username.expose_secret()]
        }
        Credential::IdentityToken(token) | Credential::RegistryToken(token) => {
            vec![token.expose_secret()]
        }
        _ => Vec::new(),
    }
}

const KEPT: NonZeroUsize = NonZeroUsize::new(512).unwrap();
