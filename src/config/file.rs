//! The configuration file, in YAML or JSON.

use std::{
    collections::BTreeMap,
    fmt::Display,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    str::FromStr,
};

use serde::{Deserialize, Deserializer, de};

use super::{
    Invalid,
    values::{Address, Expiry, Host, LocalAddress, LogLevel, Network, RegistryHost, Size, Span},
};
use crate::logging;

/// Everything is optional, so that an empty key or section means its default.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Settings {
    pub(super) cache_dir: Option<PathBuf>,
    pub(super) max_cache_size: Option<Text<Size>>,
    pub(super) max_module_size: Option<Text<Size>>,
    pub(super) expiry: Option<Text<Expiry>>,
    pub(super) listen: Option<Text<LocalAddress>>,
    pub(super) probe_listen: Option<Text<Address>>,
    pub(super) offline: Option<bool>,
    pub(super) stale_if_error: Option<bool>,
    pub(super) deny_networks: Option<Vec<Text<Network>>>,
    #[serde(rename = "host")]
    _host: Option<Text<Host>>,
    pub(super) connect_timeout: Option<Text<Span>>,
    pub(super) silence_timeout: Option<Text<Span>>,
    pub(super) shutdown_timeout: Option<Text<Span>>,
    pub(super) log_level: Option<Text<LogLevel>>,
    pub(super) log_format: Option<Text<logging::Format>>,
    pub(super) credentials: Option<Credentials>,
    pub(super) registries: Option<BTreeMap<String, Option<Registry>>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Credentials {
    pub(super) docker_config: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Registry {
    pub(super) plain_http: Option<bool>,
    pub(super) ca_file: Option<PathBuf>,
}

impl Settings {
    pub(super) fn load(path: &Path) -> Result<Self, Invalid> {
        let invalid = |problem: &dyn Display| Invalid(format!("{}: {problem}", path.display()));
        let text = File::open(path).and_then(|file| io::read_to_string(file.take(MAX_SIZE + 1)));
        let text = text.map_err(|error| invalid(&error))?;
        if text.len() as u64 > MAX_SIZE {
            return Err(invalid(&"it is larger than the limit of 4 MiB"));
        }
        let settings: Option<Self> =
            serde_saphyr::from_str(&text).map_err(|error| invalid(&explain(&error)))?;
        Ok(settings.unwrap_or_default())
    }

    /// Two spellings of one host would leave it to chance which entry applies.
    pub(super) fn take_registries(&mut self) -> Result<BTreeMap<RegistryHost, Registry>, Invalid> {
        let mut registries = BTreeMap::new();
        for (key, entry) in self.registries.take().unwrap_or_default() {
            let invalid = |problem| Invalid(format!("registries.{key:?}: {problem}"));
            if registries.insert(key.parse().map_err(invalid)?, entry.unwrap_or_default()).is_some()
            {
                return Err(invalid("this registry is listed twice"));
            }
        }
        Ok(registries)
    }
}

fn explain(error: &serde_saphyr::Error) -> String {
    match error.without_snippet() {
        serde_saphyr::Error::SerdeUnknownField { field, expected, location, .. } => {
            let likeness =
                |known: &&str| strsim::jaro_winkler(&field.to_lowercase(), &known.to_lowercase());
            let nearest =
                expected.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
            format!(
                "line {}: unknown key `{}`; the nearest known key is `{}`",
                location.line(),
                field.escape_debug(),
                nearest.unwrap_or_default(),
            )
        }
        other => other.render_with_formatter(&serde_saphyr::UserMessageFormatter).replace(
            "mapping start",
            "`key: value` settings (a plain space follows the colon, and comments start with `#`)",
        ),
    }
}

/// A scalar that is parsed as its flag would be.
pub(super) struct Text<T>(pub(super) T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse()
            .map(Self)
            .map_err(|problem| de::Error::custom(format_args!("{text:?} will not do: {problem}")))
    }
}

const MAX_SIZE: u64 = 4 << 20;
