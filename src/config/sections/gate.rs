//! Validates the `gate` section.

use std::path::{Path, PathBuf};

use larder_credentials::Sources;
use larder_fetcher::Source;
use larder_plugins::PluginSpec;
use serde::Deserialize;

use super::certificate::{CertificateSource, require_secrets};
use crate::{
    config::{
        scalar::{Scalar, value_of},
        values::{Address, Boolean},
    },
    error::UsageError,
};

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(in crate::config) struct GateSection {
    listen: Scalar<Address>,
    login_secret: Scalar<String>,
    anonymous: Scalar<Boolean>,
    tls_secret: Scalar<String>,
    cert_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
}

#[derive(Clone)]
pub(crate) struct GateConfig {
    pub(crate) listen: Address,
    /// `None` lets anyone pull.
    pub(crate) login_secret: Option<String>,
    pub(crate) certificate: Option<CertificateSource>,
}

impl GateSection {
    /// Returns `None` for an empty section.
    pub(in crate::config) fn resolve(
        self,
        base_dir: &Path,
        secrets: &Sources,
    ) -> Result<Option<GateConfig>, UsageError> {
        let invalid = |problem: &str| UsageError(format!("gate: {problem}"));
        let files = [self.cert_file, self.key_file];
        let certificate =
            CertificateSource::resolve(value_of(self.tls_secret), files, base_dir, secrets)
                .map_err(invalid)?;
        let login_secret = value_of(self.login_secret);
        let is_anonymous = value_of(self.anonymous).is_some_and(|boolean| boolean.0);
        match (value_of(self.listen), &login_secret, is_anonymous) {
            (None, None, false) if certificate.is_none() => Ok(None),
            (None, ..) => Err(invalid("it needs `listen`, such as 0.0.0.0:7880")),
            (_, None, false) => Err(invalid(
                "set loginSecret, or `anonymous: true` to let all who reach it pull the plugins",
            )),
            (_, Some(_), true) => Err(invalid("set loginSecret or `anonymous: true`, not both")),
            (Some(listen), ..) => {
                login_secret.iter().try_for_each(|_| require_secrets(secrets)).map_err(invalid)?;
                Ok(Some(GateConfig {
                    listen: listen.relative_to(base_dir),
                    login_secret,
                    certificate,
                }))
            }
        }
    }
}

/// Fails if the gate could not serve the plugin as declared.
pub(super) fn adapt_plugin(plugin: &mut PluginSpec) -> Result<(), String> {
    // A pull that has read the last version's manifest must still find its module.
    plugin.keep_versions = plugin.keep_versions.max(2);
    let url = format!("oci://gate.example/{}", plugin.name.to_ascii_lowercase());
    url.parse::<Source>().map(drop).map_err(|_| {
        "the gate serves it as a repository, so its name must end in a letter or digit, and have \
         only `.`, `_`, `__` or dashes between words"
            .into()
    })
}
