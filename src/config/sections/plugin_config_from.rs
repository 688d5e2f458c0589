//! Validates a plugin's `pluginConfigFrom`.

use std::{
    collections::BTreeMap,
    path::{self, Path, PathBuf},
};

use larder_credentials::Secrets;
use larder_plugins::{ValueOrigin, ValueSource};
use serde::{Deserialize, de::IgnoredAny};

use crate::config::{
    paths::resolve_path,
    scalar::{Scalar, value_of},
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct ValueSourceSection {
    secret: Scalar<String>,
    key: Scalar<String>,
    file: Option<PathBuf>,
    target_path: Scalar<String>,
}

/// `configuration` is the `pluginConfig` that the values will be merged into.
pub(super) fn sources(
    sections: Vec<ValueSourceSection>,
    configuration: &str,
    base_dir: &Path,
) -> Result<Vec<ValueSource>, String> {
    if sections.len() > MAX_ENTRIES {
        return Err(format!(
            "pluginConfigFrom: there are more than the limit of {MAX_ENTRIES} entries"
        ));
    }
    let is_object = || serde_json::from_str::<BTreeMap<String, IgnoredAny>>(configuration).is_ok();
    if !sections.is_empty() && !configuration.is_empty() && !is_object() {
        return Err(
            "pluginConfigFrom is merged into pluginConfig, so that must be a mapping".into()
        );
    }
    let resolve = |(index, section): (usize, ValueSourceSection)| {
        let source = section.resolve(base_dir);
        source.map_err(|problem| format!("pluginConfigFrom: entry {}: {problem}", index + 1))
    };
    sections.into_iter().enumerate().map(resolve).collect()
}

impl ValueSourceSection {
    fn resolve(self, base_dir: &Path) -> Result<ValueSource, String> {
        let file = resolve_path(base_dir, self.file);
        let origin = match (value_of(self.secret), value_of(self.key), file) {
            (Some(name), Some(key), None) if Secrets::is_valid_key(&key) => {
                ValueOrigin::Secret { name, key }
            }
            (Some(_), Some(_), None) => {
                return Err("a Secret's key has only letters, digits, `.`, `_` and `-`".into());
            }
            // The path is saved, and the next start may have another working directory.
            (None, None, Some(file)) => {
                ValueOrigin::File(path::absolute(file).map_err(|it| it.to_string())?)
            }
            _ => return Err("give either a secret and a key, or a file".into()),
        };
        let target_path = value_of(self.target_path).map(|text| split_path(&text)).transpose()?;
        Ok(ValueSource { origin, target_path: target_path.unwrap_or_default() })
    }
}

/// Splits at each dot that does not follow a backslash.
fn split_path(text: &str) -> Result<Vec<String>, String> {
    let mut keys: Vec<String> = Vec::new();
    for part in text.split('.') {
        match keys.last_mut().filter(|key| key.ends_with('\\')) {
            Some(key) => key.replace_range(key.len() - 1.., &format!(".{part}")),
            None => keys.push(part.into()),
        }
    }
    if keys.iter().any(|key| key.is_empty() || key.ends_with(']')) || keys.len() > MAX_KEYS {
        return Err(format!(
            "targetPath is up to {MAX_KEYS} keys with dots between them, such as signing.key; it cannot lead into a list"
        ));
    }
    Ok(keys)
}

const MAX_ENTRIES: usize = 32;
const MAX_KEYS: usize = 16;

#[cfg(test)]
mod tests {
    use super::split_path;

    #[test]
    fn a_path_splits_at_dots_that_are_not_escaped() {
        assert_eq!(
            split_path(r"hosts.api\.example\.com.key").unwrap(),
            ["hosts", "api.example.com", "key"]
        );
        for text in [".a", "a.", "a..b", "keys[0].id", &["a"; 17].join(".")] {
            assert!(split_path(text).is_err(), "{text}");
        }
    }
}
