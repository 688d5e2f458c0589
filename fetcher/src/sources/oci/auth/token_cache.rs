//! Remembers the `Authorization` header that last worked for each repository.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    num::NonZeroUsize,
};

use lru::LruCache;
use parking_lot::Mutex;
use secrecy::SecretString;
use tokio::time::Instant;
use url::Url;

use super::{challenge::Challenge, logins::NamedLogin};
use crate::net::PreviousHop;

pub(crate) struct TokenCache {
    known: Mutex<LruCache<Scope, (u64, Auth)>>,
    hasher: RandomState,
}

/// A repository, and the Secret that the request named.
type Scope = (Url, Option<String>);

pub(crate) struct AuthKey {
    scope: Scope,
    /// A hash of the logins and the TLS material, so that a change to either drops the entry.
    fingerprint: u64,
}

/// An `Authorization` header, with a bearer token or a Basic login.
#[derive(Clone)]
pub(crate) struct Auth {
    pub(crate) authorization: SecretString,
    pub(crate) expires: Option<Instant>,
    pub(crate) method: AuthMethod,
}

/// How an [`Auth`] was obtained, so that it can be renewed without another challenge.
#[derive(Clone)]
pub(crate) struct AuthMethod {
    pub(crate) challenger: PreviousHop,
    pub(crate) challenge: Challenge,
    pub(crate) login: NamedLogin,
}

impl Default for TokenCache {
    fn default() -> Self {
        Self { known: Mutex::new(LruCache::sparse(CAPACITY)), hasher: RandomState::new() }
    }
}

impl TokenCache {
    pub(crate) fn key(
        &self,
        repository: &Url,
        secret: Option<&str>,
        credentials: impl Hash,
    ) -> AuthKey {
        AuthKey {
            scope: (repository.clone(), secret.map(Into::into)),
            fingerprint: self.hasher.hash_one(credentials),
        }
    }

    pub(crate) fn get(&self, key: &AuthKey) -> Option<Auth> {
        let mut known = self.known.lock();
        let (fingerprint, auth) = known.get(&key.scope)?;
        if *fingerprint == key.fingerprint
            && auth.method.login.valid_until.is_none_or(|until| Instant::now() < until)
        {
            return Some(auth.clone());
        }
        known.pop(&key.scope);
        None
    }

    pub(crate) fn set(&self, key: &AuthKey, auth: Option<Auth>) {
        let mut known = self.known.lock();
        match auth {
            Some(auth) => known.put(key.scope.clone(), (key.fingerprint, auth)),
            None => known.pop(&key.scope),
        };
    }
}

const CAPACITY: NonZeroUsize = NonZeroUsize::new(512).unwrap();
