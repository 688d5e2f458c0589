//! Parses the logins and TLS material in a Secret.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, Hash, Hasher, RandomState},
    sync::{Arc, LazyLock},
};

use crate::{
    docker::Keyring,
    error::Problem,
    tls::{Authorities, Identity, KeyPairError},
};

// The keys of a Secret under which each item may be stored, in order of preference.
pub(super) const CERTIFICATE_KEYS: [&str; 2] = ["tls.crt", "cert"];
pub(super) const PRIVATE_KEY_KEYS: [&str; 2] = ["tls.key", "key"];
pub(super) const CA_KEYS: [&str; 2] = ["ca.crt", "cacert"];
const DOCKER_CONFIG_KEYS: [&str; 2] = [".dockerconfigjson", ".dockercfg"];

/// The keys of a Secret that this crate reads. The values of all other keys are discarded.
pub(super) fn used_keys() -> impl Iterator<Item = &'static str> {
    [DOCKER_CONFIG_KEYS, CERTIFICATE_KEYS, PRIVATE_KEY_KEYS, CA_KEYS].into_iter().flatten()
}

/// The value of each used key, or why the value could not be read. It has no `Debug`, because the
/// values are secret.
#[derive(Clone, Default, Hash)]
pub(super) struct SecretData(pub(super) BTreeMap<&'static str, Result<Vec<u8>, Problem>>);

/// The logins and TLS material of a Secret. The Secret's type is ignored, and its other keys are
/// not kept.
#[derive(Debug, Default)]
pub struct Secret {
    keyring: Option<Keyring>,
    identity: Option<Identity>,
    authorities: Option<Authorities>,
    pub(super) problems: Vec<KeyProblem>,
    /// A hash of the data that this Secret was parsed from.
    fingerprint: u64,
}

/// A key of a Secret, and what is wrong with its value.
pub(super) type KeyProblem = (&'static str, Problem);

/// Secrets are equal if they were parsed from the same data.
impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint
    }
}

impl Eq for Secret {}

impl Hash for Secret {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.fingerprint.hash(state);
    }
}

impl Secret {
    /// A Secret whose only key is `.dockerconfigjson`, with `text` as the value.
    pub fn of_docker_config(text: &str) -> Arc<Self> {
        let data = SecretData([(DOCKER_CONFIG_KEYS[0], Ok(text.into()))].into());
        Self::updated(None, &data).unwrap_or_default()
    }

    /// The logins in `.dockerconfigjson` or `.dockercfg`, without any credential helpers.
    ///
    /// The error names the key that is malformed, and quotes no value.
    pub fn keyring(&self) -> Result<Option<&Keyring>, String> {
        self.problem_with(&DOCKER_CONFIG_KEYS).map_or(Ok(self.keyring.as_ref()), Err)
    }

    /// The last valid client certificate in `tls.crt` and `tls.key`, or in `cert` and `key`.
    pub fn identity(&self) -> Option<&Identity> {
        self.identity.as_ref()
    }

    /// The last valid certificate authorities in `ca.crt` or `cacert`.
    pub fn authorities(&self) -> Option<&Authorities> {
        self.authorities.as_ref()
    }

    /// Why the Secret cannot be used for TLS: it has no TLS keys, or one has never been valid.
    pub fn tls_problem(&self) -> Option<String> {
        let pair = || {
            self.problem_with(&[CERTIFICATE_KEYS, PRIVATE_KEY_KEYS].concat())
                .filter(|_| self.identity.is_none())
        };
        let authorities = || self.problem_with(&CA_KEYS).filter(|_| self.authorities.is_none());
        let empty = self.identity.is_none() && self.authorities.is_none();
        pair()
            .or_else(authorities)
            .or_else(|| empty.then(|| "it is empty: it has no tls.crt, tls.key or ca.crt".into()))
    }

    fn problem_with(&self, keys: &[&str]) -> Option<String> {
        let (key, problem) = self.problems.iter().find(|(key, _)| keys.contains(key))?;
        Some(format!("its {key} {}", problem.text))
    }

    /// Parses `data`, and falls back on the TLS material of `before` where the new one is
    /// malformed. Returns `None` if `before` was parsed from the same data.
    pub(super) fn updated(before: Option<&Arc<Self>>, data: &SecretData) -> Option<Arc<Self>> {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let fingerprint = HASHER.hash_one(data);
        if before.is_some_and(|before| before.fingerprint == fingerprint) {
            return None;
        }
        let last_identity = before.and_then(|before| before.identity.clone());
        let last_authorities = before.and_then(|before| before.authorities.clone());
        let mut problems = Vec::new();
        Some(Arc::new(Self {
            keyring: or_last_good(data.keyring(), None, &mut problems),
            identity: or_last_good(
                data.identity(last_identity.is_some()),
                last_identity,
                &mut problems,
            ),
            authorities: or_last_good(data.authorities(), last_authorities, &mut problems),
            problems,
            fingerprint,
        }))
    }
}

fn or_last_good<T>(
    parsed: Result<Option<T>, KeyProblem>,
    last_good: Option<T>,
    problems: &mut Vec<KeyProblem>,
) -> Option<T> {
    parsed.unwrap_or_else(|(key, mut problem)| {
        if last_good.is_some() {
            problem.text += ", so the last good value stays in use";
        }
        problems.push((key, problem));
        last_good
    })
}

impl SecretData {
    fn get(
        &self,
        spellings: [&'static str; 2],
    ) -> Result<Option<(&'static str, &[u8])>, KeyProblem> {
        let found = spellings.into_iter().find_map(|key| Some((key, self.0.get(key)?)));
        found
            .map(|(key, value)| {
                Ok((key, value.as_deref().map_err(|problem| (key, problem.clone()))?))
            })
            .transpose()
    }

    fn keyring(&self) -> Result<Option<Keyring>, KeyProblem> {
        let Some((key, value)) = self.get(DOCKER_CONFIG_KEYS)? else { return Ok(None) };
        let text = str::from_utf8(value).map_err(|_| (key, "is not UTF-8".into()))?;
        Ok(Some(Keyring::from_text(text).map_err(|problem| (key, problem))?.without_helpers()))
    }

    fn authorities(&self) -> Result<Option<Authorities>, KeyProblem> {
        // Charts and issuers fill in an empty `ca.crt` where there is none.
        let found = self.get(CA_KEYS)?.filter(|(_, value)| !value.is_empty());
        found
            .map(|(key, value)| Authorities::parse(value).map_err(|problem| (key, problem.into())))
            .transpose()
    }

    fn identity(&self, had_identity: bool) -> Result<Option<Identity>, KeyProblem> {
        match (self.get(CERTIFICATE_KEYS)?, self.get(PRIVATE_KEY_KEYS)?) {
            (None, None) => Ok(None),
            // Neither is a broken pair. A lone `key` is probably an API key, and a Secret of type
            // `tls` that carries only a CA has two empty values.
            (None, Some(("key", _))) | (Some((_, [])), Some((_, []))) if !had_identity => Ok(None),
            (Some((name, _)), None) => Err((name, "has no private key beside it".into())),
            (None, Some((name, _))) => Err((name, "has no certificate beside it".into())),
            (Some(certificate), Some(key)) => {
                Identity::parse(certificate.1, key.1).map(Some).map_err(|error| match error {
                    KeyPairError::Certificate(problem) => (certificate.0, problem.into()),
                    KeyPairError::Key(problem) => (key.0, problem.into()),
                })
            }
        }
    }
}
