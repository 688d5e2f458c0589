//! Reads each registry's current TLS material from its files or its Secret.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use larder_credentials::{Authorities, Identity, Subscription, TlsFiles};
use tokio::task::JoinSet;
use url::Url;

use crate::{
    blocking::blocking,
    error::{Code, Error},
    request::Options,
};

/// When a certificate that is configured for a registry expires.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Expiry {
    /// The key of its entry in [`Options::registries`].
    pub registry: String,
    /// `client` or `ca`.
    pub kind: &'static str,
    /// When the certificate expires.
    pub at: SystemTime,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct TlsMaterial {
    pub(super) authorities: Option<Authorities>,
    pub(super) identity: Option<Identity>,
    pub(super) insecure: bool,
}

/// The TLS material for one request.
#[derive(Clone, Default)]
pub(crate) struct TlsSettings {
    pub(crate) material: TlsMaterial,
    /// The files and Secrets that the material came from.
    sources: Vec<Subscription>,
}

impl TlsSettings {
    /// Takes from `other` whatever these settings lack.
    pub(super) fn or(mut self, other: Self) -> Self {
        self.material.insecure |= other.material.insecure && self.material.authorities.is_none();
        self.material.authorities = self.material.authorities.or(other.material.authorities);
        self.material.identity = self.material.identity.or(other.material.identity);
        self.sources.extend(other.sources);
        self
    }

    /// The settings that follow a redirect. Blob stores tend to share their registry's private CA.
    pub(super) fn authorities_only(self) -> Self {
        Self {
            material: TlsMaterial {
                authorities: self.material.authorities,
                ..TlsMaterial::default()
            },
            ..self
        }
    }

    /// Completes when a file or Secret behind these settings changes. `None` if there is none.
    pub(super) fn outdated(&self) -> Option<impl Future<Output = ()> + use<>> {
        let sources = self.sources.clone();
        (!sources.is_empty()).then_some(async {
            let change = async |mut source: Subscription| source.changed().await.is_some();
            sources.into_iter().map(change).collect::<JoinSet<_>>().join_next().await;
        })
    }
}

pub(crate) struct RegistryTls {
    options: Arc<Options>,
    files: BTreeMap<String, Arc<TlsFiles>>,
}

impl RegistryTls {
    pub(super) fn new(options: Arc<Options>) -> Self {
        let files = options.registries.iter().filter_map(|(key, entry)| {
            let (ca, certificate, key_file) =
                (entry.ca_file.clone(), entry.cert_file.clone(), entry.key_file.clone());
            let any = ca.is_some() || certificate.is_some() || key_file.is_some();
            any.then(|| (key.clone(), Arc::new(TlsFiles::new(ca, certificate, key_file))))
        });
        Self { files: files.collect(), options }
    }

    pub(crate) async fn of(&self, url: &Url) -> Result<TlsSettings, Error> {
        let Some((key, entry)) = self.options.registry(url) else {
            return Ok(TlsSettings::default());
        };
        let source = match (&entry.tls_secret, self.files.get(key).cloned()) {
            (Some(name), _) => Some(self.secret(name).await?),
            (None, Some(files)) => Some(blocking(move || Ok(files.reload()?)).await?),
            (None, None) => None,
        };
        let secret = source.as_ref().and_then(Subscription::value);
        let material = TlsMaterial {
            authorities: secret.and_then(|secret| secret.authorities()).cloned(),
            identity: secret
                .and_then(|secret| secret.identity())
                .filter(|_| !self.options.untrusted_urls)
                .cloned(),
            insecure: entry.insecure_skip_verify,
        };
        Ok(TlsSettings { material, sources: source.into_iter().collect() })
    }

    pub(crate) fn check_files(&self) -> Result<(), Error> {
        self.files.iter().try_for_each(|(key, files)| {
            let refusal =
                |error| Error::new(Code::InvalidRequest, format!("registries.{key:?}: {error}"));
            files.reload().map(drop).map_err(refusal)
        })
    }

    pub(crate) fn expiries(&self) -> Vec<Expiry> {
        let mut expiries = Vec::new();
        for (key, entry) in &self.options.registries {
            let from_files = || self.files.get(key)?.reload().ok();
            let source = entry
                .tls_secret
                .as_ref()
                .map(|name| self.options.secrets.follow(name))
                .or_else(from_files);
            let Some(secret) = source.as_ref().and_then(Subscription::value) else { continue };
            let dates = [
                ("client", secret.identity().map(Identity::expiry)),
                ("ca", secret.authorities().map(Authorities::expiry)),
            ];
            expiries.extend(
                dates
                    .into_iter()
                    .filter_map(|(kind, at)| Some(Expiry { registry: key.clone(), kind, at: at? })),
            );
        }
        expiries
    }

    async fn secret(&self, name: &str) -> Result<Subscription, Error> {
        let secret = self.options.secrets.get(name).await?;
        match secret.tls_problem() {
            Some(problem) => {
                let detail = format!(
                    "finding credentials: the tlsSecret {name:?} cannot be used: {problem}"
                );
                Err(Error::new(Code::AccessDenied, detail))
            }
            None => Ok(self.options.secrets.follow(name)),
        }
    }
}
