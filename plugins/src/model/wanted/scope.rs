//! Which requests a plugin gets. This is saved, and applies to every version of the plugin.

use serde::{Deserialize, Serialize};

/// The keys `enabled` and `match`.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Scope {
    /// Whether every request passes without the plugin.
    pub is_disabled: bool,
    /// The plugin gets a request that any rule matches. With no rules, it gets all.
    pub rules: Vec<MatchRule>,
}

impl Scope {
    pub(crate) fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// Matches a request that fits all three fields. An empty field fits every request.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct MatchRule {
    /// Names in lower case, with no port. `*.` at the start stands for any subdomain.
    pub hosts: Vec<String>,
    /// The start of a normalised path.
    pub path_prefix: String,
    /// Methods in upper case.
    pub methods: Vec<String>,
}
