use serde_json::{Map, Value};

use crate::{Credential, Error, Helper, Login, key::Key, login::field};

/// The logins of a docker config.
#[derive(Debug, Clone, Default)]
pub struct Keyring {
    entries: Vec<(Key, Login)>,
    /// From `credHelpers`.
    helpers: Vec<(Key, String)>,
    /// From `credsStore`.
    store: Option<String>,
}

impl Keyring {
    /// Parses a `config.json` or a legacy `.dockercfg`. A bad entry affects no other.
    ///
    /// Credential helpers are left out, since the text may come from anywhere.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let keyring = Self::from_text(text).map(Self::without_helpers);
        keyring.map_err(|problem| Error::Malformed { what: "the docker config".into(), problem })
    }

    /// The logins for `repository` at `registry` (`host[:port]`), most specific first.
    pub fn logins(&self, registry: &str, repository: &str) -> Vec<Login> {
        let mut matches: Vec<_> =
            self.entries.iter().filter(|(key, _)| key.covers(registry, repository)).collect();
        matches.sort_by_key(|(key, _)| key.rank());
        matches.into_iter().map(|(_, login)| login.clone()).collect()
    }

    /// The program that keeps the registry's login. Only a [`DockerConfig`](crate::DockerConfig) names any.
    pub fn helper(&self, registry: &str, repository: &str) -> Option<Helper> {
        let named = self.helpers.iter().find(|(key, _)| key.covers(registry, repository));
        let name =
            named.map(|(_, name)| name).or(self.store.as_ref()).filter(|name| !name.is_empty())?;
        let server = if registry == "docker.io" { "https://index.docker.io/v1/" } else { registry };
        Some(Helper { name: name.clone(), server: server.to_owned() })
    }

    /// Every key, to explain why none matched.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|(_, login)| login.key())
    }

    pub(crate) fn append(&mut self, later: Self) {
        self.entries.extend(later.entries);
        self.helpers.extend(later.helpers);
        self.store = self.store.take().or(later.store);
    }

    pub(crate) fn without_helpers(self) -> Self {
        Self { entries: self.entries, ..Self::default() }
    }

    pub(crate) fn from_text(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}');
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        // Errors from parsing into `Value` give a place and quote nothing.
        let root: Value =
            serde_json::from_str(text).map_err(|error| format!("is not JSON: {error}"))?;
        let root = root.as_object().ok_or("is not a JSON object")?;
        let mut keyring = match field(root, "auths") {
            Some(Value::Object(auths)) => Self::from_auths(auths),
            Some(Value::Null) => Self::default(),
            Some(_) => return Err("has an `auths` that is not a JSON object".into()),
            None => {
                // Docker's other settings stand where a legacy file has its logins.
                let mut legacy = Self::from_auths(root);
                legacy.entries.retain(|(_, login)| login.credential.is_ok());
                legacy
            }
        };
        let name = |value: &Value| value.as_str().map(|name| name.trim().to_owned());
        keyring.store = field(root, "credsStore").and_then(name);
        let helpers = field(root, "credHelpers").and_then(Value::as_object).into_iter().flatten();
        keyring.helpers =
            helpers.filter_map(|(key, value)| Some((Key::parse(key), name(value)?))).collect();
        Ok(keyring)
    }

    pub(crate) fn from_auths(auths: &Map<String, Value>) -> Self {
        let entries = auths.iter().map(|(key, entry)| {
            let key = key.rsplit('@').next().unwrap_or_default().trim();
            (
                Key::parse(key),
                Login { key: key.to_owned(), credential: Credential::from_entry(entry) },
            )
        });
        Self { entries: entries.collect(), ..Self::default() }
    }
}
