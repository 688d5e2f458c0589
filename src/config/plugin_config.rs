//! Text that a plugin reads: `pluginConfig` and `vmConfig.configuration`.

use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// A string is passed as it is, and anything else as JSON. It may hold secrets, so it does not print.
pub(super) struct PluginConfig(pub(super) String);

impl<'de> Deserialize<'de> for PluginConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(match Value::deserialize(deserializer)? {
            Value::String(text) => text,
            other => other.to_string(),
        }))
    }
}
