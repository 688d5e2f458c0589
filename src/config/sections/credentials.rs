//! Validates the `credentials` and `registries` sections.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use larder_credentials::{DockerConfig, Kubernetes, Sources};
use larder_fetcher::{Mirror, RegistryOptions};
use serde::Deserialize;

use super::certificate::require_secrets;
use crate::{
    config::{
        flags::Flags,
        paths::resolve_path,
        scalar::{Parsed, Scalar, value_of, values_of},
        values::{Boolean, ObjectName, RegistryHost},
    },
    error::UsageError,
};

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(in crate::config) struct CredentialsSection {
    docker_config: Option<PathBuf>,
    secrets_dir: Option<PathBuf>,
    kubernetes: Option<KubernetesSection>,
    provider_config: Option<PathBuf>,
    provider_bin_dir: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct KubernetesSection {
    namespace: Scalar<ObjectName>,
    secrets: Option<Vec<Parsed<ObjectName>>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(in crate::config) struct RegistrySection {
    plain_http: Scalar<Boolean>,
    insecure_skip_verify: Scalar<Boolean>,
    ca_file: Option<PathBuf>,
    cert_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
    tls_secret: Scalar<String>,
    pull_secret: Scalar<String>,
    mirrors: Option<Vec<Parsed<Mirror>>>,
    mirrors_only: Scalar<Boolean>,
}

/// Where credentials are to be found. None of these files has been read yet.
pub(crate) struct Credentials {
    pub(crate) docker_config: DockerConfig,
    pub(crate) secrets: Sources,
    /// The configuration of provider plugins, and the directory of their programs.
    pub(crate) providers: Option<(PathBuf, PathBuf)>,
}

impl CredentialsSection {
    pub(in crate::config) fn resolve(
        self,
        flags: &Flags,
        base_dir: &Path,
    ) -> Result<Credentials, UsageError> {
        let path = |flag: &Option<PathBuf>, in_file| {
            flag.clone().or_else(|| resolve_path(base_dir, in_file))
        };
        let mut secrets = Sources::default();
        secrets.dir = path(&flags.secrets_dir, self.secrets_dir);
        secrets.kubernetes = self.kubernetes.map(|section| {
            let mut kubernetes = Kubernetes::default();
            kubernetes.namespace = value_of(section.namespace).map(|name| name.0);
            kubernetes.secrets =
                section.secrets.map(|names| names.into_iter().map(|Parsed(name)| name.0).collect());
            kubernetes
        });
        let providers = match (
            path(&flags.provider_config, self.provider_config),
            path(&flags.provider_bin_dir, self.provider_bin_dir),
        ) {
            (Some(config), Some(bin_dir)) => Some((config, bin_dir)),
            (None, None) => None,
            _ => {
                return Err(UsageError(
                    "credentials: set both providerConfig and providerBinDir, or neither".into(),
                ));
            }
        };
        let docker_config = path(&flags.docker_config, self.docker_config);
        Ok(Credentials {
            docker_config: docker_config.map_or_else(DockerConfig::discover, DockerConfig::file),
            secrets,
            providers,
        })
    }
}

pub(in crate::config) fn registries(
    sections: BTreeMap<String, Option<RegistrySection>>,
    flags: &Flags,
    base_dir: &Path,
    secrets: &Sources,
) -> Result<BTreeMap<String, RegistryOptions>, UsageError> {
    let mut registries = BTreeMap::new();
    for (key, section) in sections {
        let invalid = |problem| UsageError(format!("registries.{key:?}: {problem}"));
        let RegistryHost(host) = key.parse().map_err(invalid)?;
        let entry = section.unwrap_or_default().resolve(base_dir);
        if let Some(problem) = contradiction(&entry, secrets) {
            return Err(invalid(problem));
        }
        // Two spellings of one host would leave it to chance which entry applies.
        if registries.insert(host, entry).is_some() {
            return Err(invalid("this registry is listed twice"));
        }
    }
    for host in &flags.plain_http {
        registries.entry(host.0.clone()).or_default().plain_http = true;
    }
    Ok(registries)
}

impl RegistrySection {
    fn resolve(self, base_dir: &Path) -> RegistryOptions {
        let is_on = |boolean: Scalar<Boolean>| value_of(boolean).is_some_and(|boolean| boolean.0);
        let mut entry = RegistryOptions::default();
        entry.plain_http = is_on(self.plain_http);
        entry.insecure_skip_verify = is_on(self.insecure_skip_verify);
        entry.ca_file = resolve_path(base_dir, self.ca_file);
        entry.cert_file = resolve_path(base_dir, self.cert_file);
        entry.key_file = resolve_path(base_dir, self.key_file);
        entry.tls_secret = value_of(self.tls_secret);
        entry.pull_secret = value_of(self.pull_secret);
        entry.mirrors = values_of(self.mirrors);
        entry.mirrors_only = is_on(self.mirrors_only);
        entry
    }
}

/// Returns what is wrong if a registry's settings do not fit together.
fn contradiction(entry: &RegistryOptions, secrets: &Sources) -> Option<&'static str> {
    let names_secret = entry.tls_secret.is_some() || entry.pull_secret.is_some();
    if entry.cert_file.is_some() != entry.key_file.is_some() {
        Some("set both certFile and keyFile, or neither")
    } else if entry.tls_secret.is_some() && (entry.ca_file.is_some() || entry.cert_file.is_some()) {
        Some("tlsSecret stands in for caFile, certFile and keyFile, so set it or them")
    } else if entry.mirrors_only && entry.mirrors.is_empty() {
        Some("mirrorsOnly is set, and no mirror is listed")
    } else {
        require_secrets(secrets).err().filter(|_| names_secret)
    }
}
