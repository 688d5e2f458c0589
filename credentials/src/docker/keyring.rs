//! Parses a docker config, and picks the logins for a repository.

use serde_json::{Map, Value};

use super::{Credential, Helper, Login, RegistryPattern, login::field};
use crate::{Error, error::Problem};

/// The logins of a docker config.
#[derive(Debug, Clone, Default)]
pub struct Keyring {
    entries: Vec<(RegistryPattern, Login)>,
    /// The names of credential helpers, from `credHelpers`.
    helpers: Vec<(RegistryPattern, String)>,
    /// The credential helper for all other registries, from `credsStore`.
    default_helper: Option<String>,
}

impl Keyring {
    /// Parses a `config.json` or a legacy `.dockercfg`. A bad entry affects no other.
    ///
    /// Credential helpers are left out, because untrusted text must not choose a program to run.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let keyring = Self::from_text(text).map(Self::without_helpers);
        keyring.map_err(|problem| Error::malformed("the docker config", problem))
    }

    /// The logins for `repository` at `registry` (`host[:port]`), most specific first.
    pub fn logins(&self, registry: &str, repository: &str) -> Vec<Login> {
        let mut matches: Vec<_> = self
            .entries
            .iter()
            .filter(|(pattern, _)| pattern.covers(registry, repository))
            .collect();
        matches.sort_by_key(|(pattern, _)| pattern.specificity_order());
        matches.into_iter().map(|(_, login)| login.clone()).collect()
    }

    /// The credential helper for the registry. Only a keyring from a
    /// [`DockerConfig`](crate::DockerConfig) has helpers.
    pub fn helper(&self, registry: &str, repository: &str) -> Option<Helper> {
        let named = self.helpers.iter().find(|(pattern, _)| pattern.covers(registry, repository));
        let name = named
            .map(|(_, name)| name)
            .or(self.default_helper.as_ref())
            .filter(|name| !name.is_empty())?;
        let server = if registry == "docker.io" { "https://index.docker.io/v1/" } else { registry };
        Some(Helper { name: name.clone(), server: server.to_owned() })
    }

    /// The key of every entry, for a message that explains why no login matched.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|(_, login)| login.key())
    }

    pub(crate) fn append(&mut self, later: Self) {
        self.entries.extend(later.entries);
        self.helpers.extend(later.helpers);
        self.default_helper = self.default_helper.take().or(later.default_helper);
    }

    pub(crate) fn without_helpers(self) -> Self {
        Self { entries: self.entries, ..Self::default() }
    }

    pub(crate) fn from_text(text: &str) -> Result<Self, Problem> {
        let text = text.trim_start_matches('\u{feff}');
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        // An error from parsing into `Value` gives a line and column, and quotes no text.
        let root: Value = serde_json::from_str(text)
            .map_err(|error| Problem::with_cause("is not JSON", error))?;
        let root = root.as_object().ok_or("is not a JSON object")?;
        let mut keyring = match field(root, "auths") {
            Some(Value::Object(auths)) => Self::from_auths(auths),
            Some(Value::Null) => Self::default(),
            Some(_) => return Err("has an `auths` that is not a JSON object".into()),
            None => {
                // A legacy file has its logins at the top level, where a current file has other
                // settings. Keep only the entries that are logins.
                let mut legacy = Self::from_auths(root);
                legacy.entries.retain(|(_, login)| login.credential.is_ok());
                legacy
            }
        };
        let name = |value: &Value| value.as_str().map(|name| name.trim().to_owned());
        keyring.default_helper = field(root, "credsStore").and_then(name);
        let helpers = field(root, "credHelpers").and_then(Value::as_object).into_iter().flatten();
        keyring.helpers = helpers
            .filter_map(|(key, value)| Some((RegistryPattern::parse(key), name(value)?)))
            .collect();
        Ok(keyring)
    }

    pub(crate) fn from_auths(auths: &Map<String, Value>) -> Self {
        let entries = auths.iter().map(|(key, entry)| {
            let key = key.rsplit('@').next().unwrap_or_default().trim();
            (
                RegistryPattern::parse(key),
                Login { key: key.to_owned(), credential: Credential::from_entry(entry) },
            )
        });
        Self { entries: entries.collect(), ..Self::default() }
    }
}
