//! The address of a registry mirror.

use std::str::FromStr;

use super::reference::{is_path_component, normalised_registry};
use crate::error::{Code, Error};

/// A registry mirror, written as `host[:port][/prefix]`. The prefix is put before the repository's
/// name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mirror {
    pub(crate) registry: String,
    /// Empty, or ending in `/`.
    pub(crate) prefix: String,
}

impl FromStr for Mirror {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut parts = text.trim().trim_end_matches('/').split('/');
        let registry = parts
            .next()
            .and_then(normalised_registry)
            .filter(|_| parts.clone().all(is_path_component));
        let form = "a mirror is host[:port][/prefix] in lower case, with no scheme; set plainHttp in its own entry";
        let registry = registry.ok_or_else(|| Error::new(Code::InvalidRequest, form))?;
        Ok(Self { registry, prefix: parts.map(|part| format!("{part}/")).collect() })
    }
}
