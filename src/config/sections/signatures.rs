//! Validates the `signatures` section. It is strict, since a typo could turn a signature check off.

use std::{
    path::{Path, PathBuf},
    str::FromStr,
};

use larder_fetcher::{KeylessSigner, SignatureRepository, SignatureRule};
use larder_plugins::text::keyword;
use serde::Deserialize;

use crate::{
    config::{
        paths::resolve_path,
        scalar::{Scalar, value_of},
    },
    error::UsageError,
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(in crate::config) struct RuleSection {
    #[serde(rename = "match")]
    pattern: String,
    mode: Scalar<Mode>,
    keys: Option<Vec<PathBuf>>,
    keyless: Option<Vec<IdentitySection>>,
    trust_root: Option<PathBuf>,
    repository: Scalar<SignatureRepository>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct IdentitySection {
    issuer: String,
    subject: String,
}

pub(in crate::config) fn rules(
    sections: Vec<RuleSection>,
    base_dir: &Path,
) -> Result<Vec<SignatureRule>, UsageError> {
    let resolve = |section: RuleSection| {
        let name = format!("signatures: {:?}", section.pattern.trim());
        section.resolve(base_dir).map_err(|problem| UsageError(format!("{name}: {problem}")))
    };
    sections.into_iter().map(resolve).collect()
}

impl RuleSection {
    fn resolve(self, base_dir: &Path) -> Result<SignatureRule, String> {
        let mut rule =
            SignatureRule::new(self.pattern.parse().map_err(|error| format!("{error}"))?);
        if self.pattern.trim().ends_with('/') || self.pattern.contains([',', '^', '$']) {
            return Err("`match` is one pattern, such as registry.example/team/*".into());
        }
        rule.only_warns = value_of(self.mode).is_some_and(|mode| mode.only_warns);
        let keys = self.keys.into_iter().flatten();
        rule.keys = keys.filter_map(|path| resolve_path(base_dir, Some(path))).collect();
        if rule.keys.iter().any(|path| path.to_string_lossy().contains("-----BEGIN")) {
            return Err("`keys` lists files, not the keys themselves".into());
        }
        rule.trust_root = resolve_path(base_dir, self.trust_root);
        rule.repository = value_of(self.repository);
        for IdentitySection { issuer, subject } in self.keyless.into_iter().flatten() {
            let (issuer, subject) = (issuer.trim(), subject.trim());
            if issuer.is_empty() || issuer.contains('*') || subject.is_empty() {
                return Err("`keyless` needs an issuer without `*`, and a subject".into());
            }
            rule.keyless.push(KeylessSigner::new(issuer, subject));
        }
        match (&rule.keys[..], &rule.keyless[..], &rule.trust_root) {
            ([], [], _) => Err("it needs `keys` or `keyless`".into()),
            (_, [_, ..], None) => {
                Err("`keyless` needs a `trustRoot`, such as Sigstore's trusted_root.json".into())
            }
            _ => Ok(rule),
        }
    }
}

struct Mode {
    only_warns: bool,
}

impl FromStr for Mode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match keyword(text).as_str() {
            "enforce" => Ok(Self { only_warns: false }),
            "warn" => Ok(Self { only_warns: true }),
            _ => Err("mode is enforce or warn"),
        }
    }
}
