//! The keys of a Secret that matter, parsed.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, Hash, Hasher, RandomState},
    sync::{Arc, LazyLock},
};

use crate::{Authorities, Identity, Keyring, identity::Flaw};

pub(crate) const CERTIFICATE: [&str; 2] = ["tls.crt", "cert"];
pub(crate) const KEY: [&str; 2] = ["tls.key", "key"];
pub(crate) const AUTHORITIES: [&str; 2] = ["ca.crt", "cacert"];
const DOCKER_CONFIG: [&str; 2] = [".dockerconfigjson", ".dockercfg"];

pub(crate) fn keys_that_matter() -> impl Iterator<Item = &'static str> {
    [DOCKER_CONFIG, CERTIFICATE, KEY, AUTHORITIES].into_iter().flatten()
}

/// The value of each key, or why it could not be had. It cannot be printed.
#[derive(Default, Hash)]
pub(crate) struct Data(pub(crate) BTreeMap<&'static str, Result<Vec<u8>, String>>);

/// What a Secret holds for pulling. Its type is ignored, and its other keys are not kept.
#[derive(Debug, Default)]
pub struct Secret {
    keyring: Option<Keyring>,
    identity: Option<Identity>,
    authorities: Option<Authorities>,
    pub(crate) problems: Vec<Problem>,
    fingerprint: u64,
}

/// A key, and what is wrong with it.
pub(crate) type Problem = (&'static str, String);

/// By their contents.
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
    /// One that holds only this `.dockerconfigjson`.
    pub fn of_docker_config(text: &str) -> Arc<Self> {
        let data = Data([(DOCKER_CONFIG[0], Ok(text.into()))].into());
        Self::updated(None, &data).unwrap_or_default()
    }

    /// From `.dockerconfigjson` or `.dockercfg`. It never names a credential helper.
    ///
    /// The error names the key that is malformed, and quotes no value.
    pub fn keyring(&self) -> Result<Option<&Keyring>, String> {
        self.problem_with(&DOCKER_CONFIG).map_or(Ok(self.keyring.as_ref()), Err)
    }

    /// From `tls.crt` and `tls.key`, or `cert` and `key`: the last pair that was good.
    pub fn identity(&self) -> Option<&Identity> {
        self.identity.as_ref()
    }

    /// From `ca.crt` or `cacert`: the last that was good.
    pub fn authorities(&self) -> Option<&Authorities> {
        self.authorities.as_ref()
    }

    /// Why it is of no use for TLS: a key is malformed and never was good, or there is none.
    pub fn tls_problem(&self) -> Option<String> {
        let pair =
            || self.problem_with(&[CERTIFICATE, KEY].concat()).filter(|_| self.identity.is_none());
        let authorities = || self.problem_with(&AUTHORITIES).filter(|_| self.authorities.is_none());
        let empty = self.identity.is_none() && self.authorities.is_none();
        pair()
            .or_else(authorities)
            .or_else(|| empty.then(|| "it is empty: it has no tls.crt, tls.key or ca.crt".into()))
    }

    fn problem_with(&self, keys: &[&str]) -> Option<String> {
        let (key, problem) = self.problems.iter().find(|(key, _)| keys.contains(key))?;
        Some(format!("its {key} {problem}"))
    }

    /// The Secret after an update, or `None` if nothing that matters has changed.
    pub(crate) fn updated(before: Option<&Arc<Self>>, data: &Data) -> Option<Arc<Self>> {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let fingerprint = HASHER.hash_one(data);
        if before.is_some_and(|before| before.fingerprint == fingerprint) {
            return None;
        }
        let had_identity = before.and_then(|before| before.identity.clone());
        let had_authorities = before.and_then(|before| before.authorities.clone());
        let mut problems = Vec::new();
        Some(Arc::new(Self {
            keyring: or_else(data.keyring(), None, &mut problems),
            identity: or_else(data.identity(had_identity.is_some()), had_identity, &mut problems),
            authorities: or_else(data.authorities(), had_authorities, &mut problems),
            problems,
            fingerprint,
        }))
    }
}

fn or_else<T>(
    parsed: Result<Option<T>, Problem>,
    last_good: Option<T>,
    problems: &mut Vec<Problem>,
) -> Option<T> {
    parsed.unwrap_or_else(|(key, problem)| {
        let outlook =
            if last_good.is_some() { ", so the last good value stays in use" } else { "" };
        problems.push((key, problem + outlook));
        last_good
    })
}

impl Data {
    fn get(&self, spellings: [&'static str; 2]) -> Result<Option<(&'static str, &[u8])>, Problem> {
        let found = spellings.into_iter().find_map(|key| Some((key, self.0.get(key)?)));
        found
            .map(|(key, value)| {
                Ok((key, value.as_deref().map_err(|problem| (key, problem.clone()))?))
            })
            .transpose()
    }

    fn keyring(&self) -> Result<Option<Keyring>, Problem> {
        let Some((key, value)) = self.get(DOCKER_CONFIG)? else { return Ok(None) };
        let text = str::from_utf8(value).map_err(|_| (key, "is not UTF-8".to_owned()))?;
        Ok(Some(Keyring::from_text(text).map_err(|problem| (key, problem))?.without_helpers()))
    }

    fn authorities(&self) -> Result<Option<Authorities>, Problem> {
        // Charts and issuers fill in an empty `ca.crt` where there is none.
        let found = self.get(AUTHORITIES)?.filter(|(_, value)| !value.is_empty());
        found
            .map(|(key, value)| Authorities::parse(value).map_err(|problem| (key, problem.into())))
            .transpose()
    }

    fn identity(&self, had_one: bool) -> Result<Option<Identity>, Problem> {
        match (self.get(CERTIFICATE)?, self.get(KEY)?) {
            (None, None) => Ok(None),
            // An API key, or a Secret of type `tls` that carries only a CA.
            (None, Some(("key", _))) | (Some((_, [])), Some((_, []))) if !had_one => Ok(None),
            (Some((name, _)), None) => Err((name, "has no private key beside it".into())),
            (None, Some((name, _))) => Err((name, "has no certificate beside it".into())),
            (Some(certificate), Some(key)) => {
                Identity::parse(certificate.1, key.1).map(Some).map_err(|flaw| match flaw {
                    Flaw::Certificate(problem) => (certificate.0, problem.into()),
                    Flaw::Key(problem) => (key.0, problem.into()),
                })
            }
        }
    }
}
