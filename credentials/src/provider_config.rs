//! Kubelet's `CredentialProviderConfig`.

use std::{path::Path, time::Duration};

use serde::Deserialize;

use crate::{Error, file};

/// Keys that mean nothing here are let through, since the file is often the node's own.
#[derive(Deserialize)]
struct Config {
    providers: Option<Vec<Entry>>,
}

/// It cannot be printed, as arguments and variables may be secret.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) api_version: String,
    pub(crate) match_images: Vec<String>,
    pub(crate) default_cache_duration: GoDuration,
    pub(crate) args: Option<Vec<String>>,
    pub(crate) env: Option<Vec<Variable>>,
}

#[derive(Deserialize)]
pub(crate) struct Variable {
    pub(crate) name: String,
    pub(crate) value: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct GoDuration(pub(crate) Duration);

impl TryFrom<String> for GoDuration {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        const YEAR: Duration = Duration::from_secs(365 * 86_400);
        let parsed = humantime::parse_duration(&text.trim().to_ascii_lowercase());
        parsed
            .map(|duration| Self(duration.min(YEAR)))
            .map_err(|_| "a duration reads like 12h, 5m30s or 0s")
    }
}

pub(crate) fn load(path: &Path) -> Result<Vec<Entry>, Error> {
    file::load(path, |text| {
        // Without the snippet, which would show the lines around the fault.
        let config: Option<Config> = serde_saphyr::from_str(text).map_err(|error| {
            let cause =
                error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter);
            format!("is not a CredentialProviderConfig: {cause}")
        })?;
        let entries =
            config.and_then(|config| config.providers).filter(|entries| !entries.is_empty());
        let entries = entries.ok_or("lists no `providers`")?;
        for Entry { name, api_version, match_images, .. } in &entries {
            let version = api_version.strip_prefix("credentialprovider.kubelet.k8s.io/");
            let problem = match version {
                _ if name.contains('/') || name.starts_with('.') => "a name that is a path",
                _ if match_images.is_empty() => "no matchImages",
                Some("v1" | "v1beta1" | "v1alpha1") => continue,
                _ => "an apiVersion other than credentialprovider.kubelet.k8s.io/v1",
            };
            return Err(format!("gives the provider {name:?} {problem}"));
        }
        Ok(entries)
    })
}
