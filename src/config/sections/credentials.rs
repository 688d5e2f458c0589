//! The `credentials` and `registries` sections.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use larder_credentials::{DockerConfig, Kubernetes, Sources};
use larder_fetcher::{Mirror, RegistryOptions};
use serde::Deserialize;

use crate::{
    config::{
        flags::Flags,
        paths::anchored,
        scalar::{Scalar, Text, given, values},
        values::{ObjectName, RegistryHost, Switch},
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
    secrets: Option<Vec<Text<ObjectName>>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(in crate::config) struct RegistrySection {
    plain_http: Scalar<Switch>,
    insecure_skip_verify: Scalar<Switch>,
    ca_file: Option<PathBuf>,
    cert_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
    tls_secret: Scalar<String>,
    pull_secret: Scalar<String>,
    mirrors: Option<Vec<Text<Mirror>>>,
    mirrors_only: Scalar<Switch>,
}

/// Where credentials are. Nothing has been read yet.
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
        base: &Path,
    ) -> Result<Credentials, UsageError> {
        let path =
            |flag: &Option<PathBuf>, in_file| flag.clone().or_else(|| anchored(base, in_file));
        let mut secrets = Sources::default();
        secrets.dir = path(&flags.secrets_dir, self.secrets_dir);
        secrets.kubernetes = self.kubernetes.map(|section| {
            let mut kubernetes = Kubernetes::default();
            kubernetes.namespace = given(section.namespace).map(|name| name.0);
            kubernetes.secrets =
                section.secrets.map(|names| names.into_iter().map(|Text(name)| name.0).collect());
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
    base: &Path,
    secrets: &Sources,
) -> Result<BTreeMap<String, RegistryOptions>, UsageError> {
    let mut registries = BTreeMap::new();
    for (key, section) in sections {
        let invalid = |problem| UsageError(format!("registries.{key:?}: {problem}"));
        let RegistryHost(host) = key.parse().map_err(invalid)?;
        let entry = section.unwrap_or_default().resolve(base);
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
    fn resolve(self, base: &Path) -> RegistryOptions {
        let is_on = |switch: Scalar<Switch>| given(switch).is_some_and(|switch| switch.0);
        let mut entry = RegistryOptions::default();
        entry.plain_http = is_on(self.plain_http);
        entry.insecure_skip_verify = is_on(self.insecure_skip_verify);
        entry.ca_file = anchored(base, self.ca_file);
        entry.cert_file = anchored(base, self.cert_file);
        entry.key_file = anchored(base, self.key_file);
        entry.tls_secret = given(self.tls_secret);
        entry.pull_secret = given(self.pull_secret);
        entry.mirrors = values(self.mirrors);
        entry.mirrors_only = is_on(self.mirrors_only);
        entry
    }
}

fn contradiction(entry: &RegistryOptions, secrets: &Sources) -> Option<&'static str> {
    let names_secret = entry.tls_secret.is_some() || entry.pull_secret.is_some();
    if entry.cert_file.is_some() != entry.key_file.is_some() {
        Some("set both certFile and keyFile, or neither")
    } else if entry.tls_secret.is_some() && (entry.ca_file.is_some() || entry.cert_file.is_some()) {
        Some("tlsSecret stands in for caFile, certFile and keyFile, so set it or them")
    } else if entry.mirrors_only && entry.mirrors.is_empty() {
        Some("mirrorsOnly is set, and no mirror is listed")
    } else if names_secret && secrets.dir.is_none() && secrets.kubernetes.is_none() {
        Some("it names a Secret, so set credentials.secretsDir or credentials.kubernetes")
    } else {
        None
    }
}
