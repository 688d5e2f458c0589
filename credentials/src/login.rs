use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use secrecy::SecretString;
use serde_json::{Map, Value};

/// One entry of a docker config.
#[derive(Debug, Clone)]
pub struct Login {
    pub(crate) key: String,
    pub(crate) credential: Result<Credential, &'static str>,
}

impl Login {
    /// The entry's key, which is safe to show.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// What the entry holds, or why it cannot be used.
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
        /// Secret too, since some registries take a token in its place.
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
    pub(crate) fn from_entry(entry: &Value) -> Result<Self, &'static str> {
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
        // `base64` wraps its output, and `echo` ends its input with a newline.
        let encoded: String = auth.split_whitespace().collect();
        let decoded = BASE64.decode(encoded).map_err(|_| "its `auth` is not base64")?;
        let (username, password) = str::from_utf8(&decoded)
            .ok()
            .and_then(|pair| pair.trim_end_matches(['\r', '\n']).split_once(':'))
            .ok_or("its `auth` does not decode to user:password")?;
        Ok(Self::Password { username: username.into(), password: password.into() })
    }
}

/// Docker reads field names in any case.
pub(crate) fn field<'a>(object: &'a Map<String, Value>, name: &str) -> Option<&'a Value> {
    object.iter().find(|(key, _)| key.trim().eq_ignore_ascii_case(name)).map(|(_, value)| value)
}

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
