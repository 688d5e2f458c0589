//! Reads kubelet's `CredentialProviderConfig`.

use std::{
    collections::{BTreeMap, HashMap},
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, de::IgnoredAny};

use crate::{Error, error::Problem, file};

/// The providers of a file, or of a directory's files in the order of their names.
pub(super) fn load(path: &Path) -> Result<Vec<ProviderConfig>, Error> {
    let configs = if path.is_dir() { load_directory(path)? } else { file::load(path, parse)? };
    if configs.is_empty() {
        return Err(Error::malformed(path.display(), NO_PROVIDERS));
    }
    Ok(configs)
}

fn load_directory(dir: &Path) -> Result<Vec<ProviderConfig>, Error> {
    let files = config_files(dir).map_err(|cause| Error::Read { path: dir.to_owned(), cause })?;
    if files.is_empty() {
        return Err(Error::malformed(
            dir.display(),
            "has no file that ends in .json, .yaml or .yml",
        ));
    }
    let (mut configs, mut files_by_name) = (Vec::new(), HashMap::new());
    for path in &files {
        for config in file::load(path, parse)? {
            if let Some(first) = files_by_name.insert(config.name.clone(), path) {
                let (name, first) = (&config.name, first.display());
                return Err(Error::malformed(
                    path.display(),
                    format!("repeats the provider {name:?} of {first}"),
                ));
            }
            configs.push(config);
        }
    }
    Ok(configs)
}

/// The files that kubelet reads: none in subdirectories, and only those with a lower-case suffix.
fn config_files(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let has_suffix = |suffix| entry.file_name().to_string_lossy().ends_with(suffix);
        if [".json", ".yaml", ".yml"].into_iter().any(has_suffix) && !entry.file_type()?.is_dir() {
            files.push(entry.path());
        }
    }
    files.sort();
    Ok(files)
}

fn parse(text: &str) -> Result<Vec<ProviderConfig>, Problem> {
    // The snippet would quote the lines around the mistake, which may hold a secret.
    let config: Option<ConfigFile> = serde_saphyr::from_str(text).map_err(|error| {
        let cause =
            error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter);
        Problem::with_cause("is not a CredentialProviderConfig", cause)
    })?;
    let ConfigFile { kind, providers, other_keys } = config.ok_or(NO_PROVIDERS)?;
    // Kubelet allows one file of a directory to list no providers. An unknown key in such a file is
    // probably a misspelt `providers`, so that stays an error.
    let may_be_empty = kind.is_some_and(|kind| kind.trim() == "CredentialProviderConfig")
        && other_keys.keys().all(|key| key == "apiVersion");
    let configs = providers.or(may_be_empty.then(Vec::new)).ok_or(NO_PROVIDERS)?;
    configs.into_iter().map(ProviderConfig::validated).collect()
}

/// Unknown keys are accepted, since the file is often the one that the node's kubelet uses.
#[derive(Deserialize)]
struct ConfigFile {
    kind: Option<String>,
    providers: Option<Vec<ProviderConfig>>,
    #[serde(flatten)]
    other_keys: BTreeMap<String, IgnoredAny>,
}

/// One item of `providers`. It has no `Debug`, because `args` and `env` may hold secrets.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ProviderConfig {
    pub(super) name: String,
    pub(super) api_version: String,
    pub(super) match_images: Vec<String>,
    pub(super) default_cache_duration: GoDuration,
    pub(super) args: Option<Vec<String>>,
    pub(super) env: Option<Vec<EnvVar>>,
    #[serde(flatten)]
    other_keys: BTreeMap<String, IgnoredAny>,
}

impl ProviderConfig {
    fn validated(mut self) -> Result<Self, Problem> {
        self.name = self.name.trim().to_owned();
        self.api_version = self.api_version.trim().to_owned();
        let name = &self.name;
        let version = self.api_version.strip_prefix("credentialprovider.kubelet.k8s.io/");
        let problem = match version {
            _ if name.is_empty() => "an empty name",
            _ if name.contains(char::is_control) => "a name with a control character",
            _ if name.contains('/') || name.starts_with('.') => "a name that is a path",
            _ if self.match_images.iter().all(|image| image.trim().is_empty()) => "no matchImages",
            Some("v1" | "v1beta1" | "v1alpha1") => {
                for key in self.other_keys.keys() {
                    tracing::warn!(provider = name, key, "this key of a provider is ignored");
                }
                return Ok(self);
            }
            _ => "an apiVersion other than credentialprovider.kubelet.k8s.io/v1",
        };
        Err(format!("gives the provider {name:?} {problem}").into())
    }
}

#[derive(Deserialize)]
pub(super) struct EnvVar {
    pub(super) name: String,
    pub(super) value: Option<String>,
}

/// A duration in Go's syntax, such as `5m30s`. Anything longer than a year counts as a year.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct GoDuration(pub(super) Duration);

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

const NO_PROVIDERS: &str = "lists no `providers`";
