//! What last got us into each repository.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    num::NonZeroUsize,
};

use lru::LruCache;
use parking_lot::Mutex;
use secrecy::SecretString;
use tokio::time::Instant;
use url::Url;

use super::{challenge::Challenge, logins::Named};
use crate::net::Referrer;

pub(crate) struct Grants {
    known: Mutex<LruCache<Owner, (u64, Grant)>>,
    hasher: RandomState,
}

/// A repository, and the Secret that the request named.
type Owner = (Url, Option<String>);

pub(super) struct GrantKey {
    owner: Owner,
    /// Of the logins and the TLS material, so that a change to either drops the grant.
    fingerprint: u64,
}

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
    pub(super) login: Named,
}

impl Default for Grants {
    fn default() -> Self {
        Self { known: Mutex::new(LruCache::sparse(KEPT)), hasher: RandomState::new() }
    }
}

impl Grants {
    pub(super) fn key(
        &self,
        repository: &Url,
        secret: Option<&str>,
        credentials: impl Hash,
    ) -> GrantKey {
        GrantKey {
            owner: (repository.clone(), secret.map(Into::into)),
            fingerprint: self.hasher.hash_one(credentials),
        }
    }

    pub(super) fn get(&self, key: &GrantKey) -> Option<Grant> {
        let mut known = self.known.lock();
        let (fingerprint, grant) = known.get(&key.owner)?;
        if *fingerprint == key.fingerprint
            && grant.way.login.valid_until.is_none_or(|until| Instant::now() < until)
        {
            return Some(grant.clone());
        }
        known.pop(&key.owner);
        None
    }

    pub(super) fn set(&self, key: &GrantKey, grant: Option<Grant>) {
        let mut known = self.known.lock();
        match grant {
            Some(grant) => known.put(key.owner.clone(), (key.fingerprint, grant)),
            None => known.pop(&key.owner),
        };
    }
}

const KEPT: NonZeroUsize = NonZeroUsize::new(512).unwrap();
