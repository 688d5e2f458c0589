use serde_json::Value;

use crate::{Credential, Error, Login, key::Key, login::field};

/// The logins of a docker config.
#[derive(Debug, Clone, Default)]
pub struct Keyring {
    entries: Vec<(Key, Login)>,
}

impl Keyring {
    /// Parses a `config.json` or a legacy `.dockercfg`. A bad entry affects no other.
    pub fn parse(text: &str) -> Result<Self, Error> {
        Self::from_text(text)
            .map_err(|problem| Error::Malformed { what: "the docker config".into(), problem })
    }

    /// The logins for `repository` at `registry` (`host[:port]`), most specific first.
    pub fn logins(&self, registry: &str, repository: &str) -> Vec<Login> {
        let registry = registry.to_ascii_lowercase();
        let mut matches: Vec<_> =
            self.entries.iter().filter(|(key, _)| key.covers(&registry, repository)).collect();
        matches.sort_by_key(|(key, _)| key.rank());
        matches.into_iter().map(|(_, login)| login.clone()).collect()
    }

    /// Every key, to explain why none matched.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|(_, login)| login.key())
    }

    pub(crate) fn append(&mut self, later: Self) {
        self.entries.extend(later.entries);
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
        let (auths, legacy) = match field(root, "auths") {
            Some(Value::Object(auths)) => (auths, false),
            Some(Value::Null) => return Ok(Self::default()),
            Some(_) => return Err("has an `auths` that is not a JSON object".into()),
            None => (root, true),
        };
        let entries = auths.iter().filter_map(|(key, entry)| {
            let credential = Credential::from_entry(entry);
            // Without `auths`, docker's other settings stand where logins would.
            (!legacy || credential.is_ok()).then(|| {
                let key = key.rsplit('@').next().unwrap_or_default().trim();
                (Key::parse(key), Login { key: key.to_owned(), credential })
            })
        });
        Ok(Self { entries: entries.collect() })
    }
}
