//! Kubelet's `CredentialProviderConfig`.

use std::{
    collections::{BTreeMap, HashMap},
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, de::IgnoredAny};

use crate::{Error, file};

/// The providers of a file, or of a directory's files in the order of their names.
pub(crate) fn load(path: &Path) -> Result<Vec<Entry>, Error> {
    let entries = if path.is_dir() { load_directory(path)? } else { file::load(path, parse)? };
    if entries.is_empty() {
        return Err(malformed(path, NO_PROVIDERS.into()));
    }
    Ok(entries)
}

fn load_directory(dir: &Path) -> Result<Vec<Entry>, Error> {
    let files = config_files(dir).map_err(|cause| Error::Read { path: dir.to_owned(), cause })?;
    if files.is_empty() {
        return Err(malformed(dir, "has no file that ends in .json, .yaml or .yml".into()));
    }
    let (mut entries, mut files_by_name) = (Vec::new(), HashMap::new());
    for path in &files {
        for entry in file::load(path, parse)? {
            if let Some(first) = files_by_name.insert(entry.name.clone(), path) {
                let (name, first) = (&entry.name, first.display());
                return Err(malformed(path, format!("repeats the provider {name:?} of {first}")));
            }
            entries.push(entry);
        }
    }
    Ok(entries)
}

/// The files that kubelet reads. It looks into no subdirectory, and minds the letter case.
fn config_files(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let has_ending = |ending| entry.file_name().to_string_lossy().ends_with(ending);
        if [".json", ".yaml", ".yml"].into_iter().any(has_ending) && !entry.file_type()?.is_dir() {
            files.push(entry.path());
        }
    }
    files.sort();
    Ok(files)
}

fn parse(text: &str) -> Result<Vec<Entry>, String> {
    // Without the snippet, which would show the lines around the fault.
    let config: Option<Config> = serde_saphyr::from_str(text).map_err(|error| {
        let cause =
            error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter);
        format!("is not a CredentialProviderConfig: {cause}")
    })?;
    let Config { kind, providers, other_keys } = config.ok_or(NO_PROVIDERS)?;
    // Kubelet lets one file of a directory list none, but not because a key is misspelt.
    let may_be_empty = kind.is_some_and(|kind| kind.trim() == "CredentialProviderConfig")
        && other_keys.keys().all(|key| key == "apiVersion");
    let entries = providers.or(may_be_empty.then(Vec::new)).ok_or(NO_PROVIDERS)?;
    entries.into_iter().map(Entry::checked).collect()
}

fn malformed(path: &Path, problem: String) -> Error {
    Error::Malformed { what: path.display().to_string(), problem }
}

/// Keys that mean nothing here are let through, since the file is often the node's own.
#[derive(Deserialize)]
struct Config {
    kind: Option<String>,
    providers: Option<Vec<Entry>>,
    #[serde(flatten)]
    other_keys: BTreeMap<String, IgnoredAny>,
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
    #[serde(flatten)]
    other_keys: BTreeMap<String, IgnoredAny>,
}

impl Entry {
    fn checked(mut self) -> Result<Self, String> {
        self.name = self.name.trim().to_owned();
        self.api_version = self.api_version.trim().to_owned();
        let name = &self.name;
        let version = self.api_version.strip_prefix("credentialprovider.kubelet.k8s.io/");
        let problem = match version {
            _ if name.is_empty() => "an empty name",
            _ if name.contains(char::is_control) => "a name with a control character",
            _ if name.contains('/') || name.starts_with('.') => "a name that is a path",
            _ if self.match_images.iter().all(|it| it.trim().is_empty()) => "no matchImages",
            Some("v1" | "v1beta1" | "v1alpha1") => {
                for key in self.other_keys.keys() {
                    tracing::warn!(provider = name, key, "this key of a provider is ignored");
                }
                return Ok(self);
            }
            _ => "an apiVersion other than credentialprovider.kubelet.k8s.io/v1",
        };
        Err(format!("gives the provider {name:?} {problem}"))
    }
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

const NO_PROVIDERS: &str = "lists no `providers`";
