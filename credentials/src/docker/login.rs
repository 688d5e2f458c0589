//! One entry of a docker config, and the credential in it.

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use secrecy::SecretString;
use serde_json::{Map, Value};

/// One entry of a docker config.
#[derive(Debug, Clone)]
pub struct Login {
    pub(super) key: String,
    pub(super) credential: Result<Credential, &'static str>,
}

impl Login {
    /// The entry's key, which is safe to show.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The entry's credential, or why the entry cannot be used.
    pub fn credential(&self) -> Result<&Credential, &str> {
        self.credential.as_ref().map_err(|problem| *problem)
    }
}

/// A way to prove who is pulling.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Credential {
    /// Sent as Basic authentication, to the registry or to its token service.
    Password {
        /// The user name. It is secret too, since some registries take a token in this field.
        username: SecretString,
        /// The password.
        password: SecretString,
    },
    /// Traded for a bearer token by an OAuth2 request.
    IdentityToken(SecretString),
    /// Sent to the registry as a bearer token.
    RegistryToken(SecretString),
}

impl Credential {
    pub(super) fn from_entry(entry: &Value) -> Result<Self, &'static str> {
        let entry = entry.as_object().ok_or("the entry is not a JSON object")?;
        let text = |name| match field(entry, name) {
            None | Some(Value::Null) => Ok(None),
            Some(Value::String(text)) => {
                Ok(Some(text.as_str()).filter(|text| !text.trim().is_empty()))
            }
            Some(_) => Err("a field of the entry is not a string"),
        };
        if let Some(token) = text("registrytoken")? {
            return Ok(Self::RegistryToken(token.trim().into()));
        }
        if let Some(token) = text("identitytoken")? {
            return Ok(Self::IdentityToken(token.trim().into()));
        }
        if let Some(auth) = text("auth")? {
            return Self::from_auth(auth);
        }
        match (text("username")?, text("password")?) {
            (None, None) => Err("the entry holds no password"),
            (username, password) => Ok(Self::Password {
                username: username.unwrap_or_default().trim().into(),
                password: password.unwrap_or_default().into(),
            }),
        }
    }

    fn from_auth(auth: &str) -> Result<Self, &'static str> {
        // People make this value with `echo | base64`, which adds a newline and wraps lines.
        let encoded: String = auth.split_whitespace().collect();
        let decoded = BASE64.decode(encoded).map_err(|_| "its `auth` is not base64")?;
        let (username, password) = str::from_utf8(&decoded)
            .ok()
            .and_then(|pair| pair.trim_end_matches(['\r', '\n']).split_once(':'))
            .ok_or("its `auth` does not decode to user:password")?;
        Ok(Self::Password { username: username.into(), password: password.into() })
    }
}

/// Looks up a field without regard to letter case, as docker does.
pub(super) fn field<'a>(object: &'a Map<String, Value>, name: &str) -> Option<&'a Value> {
    object.iter().find(|(key, _)| key.trim().eq_ignore_ascii_case(name)).map(|(_, value)| value)
}

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
