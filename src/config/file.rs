//! The configuration file, in YAML or JSON.

use std::{
    collections::BTreeMap,
    fmt::Display,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    str::FromStr,
};

use larder_cache::DigestPrefix;
use larder_fetcher::Pattern;
use larder_preflight::{EnvoyVersion, ImportName};
use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeOwned},
};

use super::{
    Invalid,
    credentials::{CredentialsSection, RegistrySection},
    envoy::EnvoySection,
    plugins::PluginSection,
    preflight::{HostSetting, TrialLimitsSection},
    signatures::RuleSection,
    values::{Address, Expiry, LocalAddress, LogLevel, Network, Size, Span, Switch},
};
use crate::logging;

/// Everything is optional, so that an empty key or section means its default.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Settings {
    pub(super) cache_dir: Option<PathBuf>,
    pub(super) seed_dirs: Option<Vec<PathBuf>>,
    pub(super) state_dir: Option<PathBuf>,
    pub(super) max_cache_size: Scalar<Size>,
    pub(super) max_module_size: Scalar<Size>,
    pub(super) expiry: Scalar<Expiry>,
    pub(super) listen: Scalar<LocalAddress>,
    pub(super) probe_listen: Scalar<Address>,
    pub(super) offline: Scalar<Switch>,
    pub(super) stale_if_error: Scalar<Switch>,
    pub(super) allow_sources: Option<Vec<Text<Pattern>>>,
    pub(super) deny_networks: Option<Vec<Text<Network>>>,
    pub(super) deny_digests: Option<Vec<Text<DigestPrefix>>>,
    pub(super) host: Scalar<HostSetting>,
    pub(super) envoy_version: Scalar<EnvoyVersion>,
    pub(super) extra_imports: Option<Vec<Text<ImportName>>>,
    pub(super) trial_limits: Option<TrialLimitsSection>,
    pub(super) connect_timeout: Scalar<Span>,
    pub(super) silence_timeout: Scalar<Span>,
    pub(super) shutdown_timeout: Scalar<Span>,
    pub(super) log_level: Scalar<LogLevel>,
    pub(super) log_format: Scalar<logging::Format>,
    pub(super) credentials: Option<CredentialsSection>,
    pub(super) registries: Option<BTreeMap<String, Option<RegistrySection>>>,
    pub(super) signatures: Option<Vec<RuleSection>>,
    pub(super) envoy: Option<EnvoySection>,
    pub(super) plugins: Option<Vec<PluginSection>>,
}

pub(super) fn parse<T: DeserializeOwned + Default>(path: &Path, text: &str) -> Result<T, Invalid> {
    // Otherwise `country: NO` would reach a plugin as `false`.
    let options = serde_saphyr::options! { strict_booleans: true };
    let settings: Option<T> = serde_saphyr::from_str_with_options(text, options)
        .map_err(|error| Invalid(format!("{}: {}", path.display(), explain(&error))))?;
    Ok(settings.unwrap_or_default())
}

pub(super) fn read(path: &Path) -> Result<String, Invalid> {
    let invalid = |problem: &dyn Display| Invalid(format!("{}: {problem}", path.display()));
    let text = File::open(path).and_then(|file| io::read_to_string(file.take(MAX_SIZE + 1)));
    let text = text.map_err(|error| invalid(&error))?;
    if text.len() as u64 > MAX_SIZE {
        return Err(invalid(&"it is larger than the limit of 4 MiB"));
    }
    Ok(text)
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
            "`key: value` settings (a plain space follows the colon, and comments start with `#`)").replace("sequence start", "a list, such as [a, b],"),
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

/// A key that may be absent, null or empty.
pub(super) type Scalar<T> = Option<Text<Blank<T>>>;

/// `None` where a template left it empty.
pub(super) struct Blank<T>(pub(super) Option<T>);

impl<T: FromStr> FromStr for Blank<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        Ok(Self((!text.trim().is_empty()).then(|| text.trim().parse()).transpose()?))
    }
}

pub(super) fn given<T>(value: Scalar<T>) -> Option<T> {
    value?.0.0
}

pub(super) fn values<T>(list: Option<Vec<Text<T>>>) -> Vec<T> {
    list.into_iter().flatten().map(|Text(value)| value).collect()
}

const MAX_SIZE: u64 = 4 << 20;
