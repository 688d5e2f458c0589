//! Validates the `envoy` section, which says how plugins reach Envoy and which control plane to
//! relay.

use std::path::{Path, PathBuf};

use larder_envoy::RelayOptions;
use larder_plugins::TrialMode;
use serde::Deserialize;
use url::{Host, Url};

use crate::{
    config::{
        flags::Flags,
        paths::resolve_path,
        scalar::{Scalar, value_of},
        values::{Address, LocalAddress},
    },
    error::UsageError,
};

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(in crate::config) struct EnvoySection {
    dir: Option<PathBuf>,
    xds_listen: Scalar<LocalAddress>,
    upstream: Option<UpstreamSection>,
}

pub(crate) struct EnvoyConfig {
    pub(crate) dir: Option<PathBuf>,
    pub(crate) xds_listen: Option<Address>,
    pub(crate) upstream: Option<RelayOptions>,
}

impl EnvoySection {
    pub(in crate::config) fn resolve(
        self,
        flags: &Flags,
        base_dir: &Path,
    ) -> Result<EnvoyConfig, UsageError> {
        let in_file = value_of(self.xds_listen).map(|local| local.0.relative_to(base_dir));
        Ok(EnvoyConfig {
            upstream: self.upstream.unwrap_or_default().resolve(base_dir)?,
            dir: flags.envoy_dir.clone().or_else(|| resolve_path(base_dir, self.dir)),
            xds_listen: flags.xds_listen.clone().map(|local| local.0).or(in_file),
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct UpstreamSection {
    url: Option<String>,
    ca_file: Option<PathBuf>,
    cert_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
    token_file: Option<PathBuf>,
    trial: Scalar<TrialMode>,
}

impl UpstreamSection {
    fn resolve(self, base_dir: &Path) -> Result<Option<RelayOptions>, UsageError> {
        let invalid = |problem: &str| Err(UsageError(format!("envoy.upstream: {problem}")));
        let files = [self.ca_file, self.cert_file, self.key_file, self.token_file]
            .map(|path| resolve_path(base_dir, path));
        let Some(text) = self.url.filter(|url| !url.trim().is_empty()) else {
            return if files.iter().all(Option::is_none) {
                Ok(None)
            } else {
                invalid("it has no url")
            };
        };
        let is_origin = |url: &Url| {
            ["http", "https"].contains(&url.scheme())
                && url.as_str() == url.origin().ascii_serialization() + "/"
        };
        let Some(url) = Url::parse(text.trim()).ok().filter(is_origin) else {
            return invalid("url is https://host:port, or http://host:port for no TLS");
        };
        let is_local = match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            other => other == Some(Host::Domain("localhost")),
        };
        match (url.scheme(), &files) {
            ("http", [Some(_), ..] | [_, Some(_), ..]) => {
                invalid("certificates need an https:// url")
            }
            ("http", [.., Some(_)]) if !is_local => {
                invalid("tokenFile needs an https:// url, or one on loopback")
            }
            (_, [_, certificate, key, _]) if certificate.is_some() != key.is_some() => {
                invalid("certFile and keyFile go together")
            }
            _ => {
                let ([ca_file, cert_file, key_file, token_file], trial) =
                    (files, value_of(self.trial).unwrap_or_default());
                Ok(Some(RelayOptions { url, ca_file, cert_file, key_file, token_file, trial }))
            }
        }
    }
}
