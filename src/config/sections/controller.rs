//! Validates the `controller` section.

use std::path::{Path, PathBuf};

use larder_controller::{Namespaces, resource::is_namespace_name};
use larder_credentials::Sources;
use serde::Deserialize;

use super::certificate::CertificateSource;
use crate::{
    config::{
        paths::resolve_path,
        scalar::{Scalar, value_of},
        values::{Address, ObjectName},
    },
    error::UsageError,
};

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(in crate::config) struct ControllerSection {
    namespaces: Option<Vec<String>>,
    lease_name: Scalar<ObjectName>,
    webhook: Option<WebhookSection>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct WebhookSection {
    listen: Scalar<Address>,
    tls_secret: Scalar<String>,
    cert_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
    token_file: Option<PathBuf>,
}

pub(crate) struct ControllerConfig {
    pub(crate) namespaces: Namespaces,
    pub(crate) lease_name: String,
    pub(crate) webhook: Option<WebhookConfig>,
}

#[derive(Clone)]
pub(crate) struct WebhookConfig {
    pub(crate) listen: Address,
    pub(crate) certificate: CertificateSource,
    /// The file with a secret that the webhook's path must end in.
    pub(crate) token_file: Option<PathBuf>,
}

impl ControllerSection {
    /// Reads the key `controller`, which turns the controller on even if it has no value.
    pub(in crate::config) fn present<'de, D: serde::Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Option<Self>, D::Error> {
        Option::deserialize(deserializer).map(|section| Some(section.unwrap_or_default()))
    }

    pub(in crate::config) fn resolve(
        self,
        base_dir: &Path,
        secrets: &Sources,
    ) -> Result<ControllerConfig, UsageError> {
        let mut names: Vec<String> =
            self.namespaces.iter().flatten().map(|it| it.trim().into()).collect();
        names.sort();
        names.dedup();
        let is_wrong = |name: &&String| *name != "*" && !is_namespace_name(name);
        if let Some(name) = names.iter().find(is_wrong) {
            return Err(UsageError(format!(
                "controller.namespaces: {name:?} is neither \"*\" nor lower-case letters, digits and `-`"
            )));
        }
        let webhook = self.webhook.unwrap_or_default().resolve(base_dir, secrets);
        Ok(ControllerConfig {
            namespaces: match names {
                _ if names.is_empty() => Namespaces::Own,
                _ if names.iter().any(|name| name == "*") => Namespaces::All,
                names => Namespaces::Listed(names),
            },
            lease_name: value_of(self.lease_name).map_or("larder".into(), |name| name.0),
            webhook: webhook
                .map_err(|problem| UsageError(format!("controller.webhook: {problem}")))?,
        })
    }
}

impl WebhookSection {
    fn resolve(
        self,
        base_dir: &Path,
        secrets: &Sources,
    ) -> Result<Option<WebhookConfig>, &'static str> {
        let files = [self.cert_file, self.key_file];
        let certificate =
            CertificateSource::resolve(value_of(self.tls_secret), files, base_dir, secrets)?;
        let token_file = resolve_path(base_dir, self.token_file);
        match (value_of(self.listen), certificate) {
            (None, None) if token_file.is_none() => Ok(None),
            (None, _) => Err("it needs `listen`, such as 0.0.0.0:7843"),
            (_, None) => {
                Err("the API server speaks only TLS, so set tlsSecret, or certFile and keyFile")
            }
            (Some(listen), Some(certificate)) => Ok(Some(WebhookConfig {
                listen: listen.relative_to(base_dir),
                certificate,
                token_file,
            })),
        }
    }
}
