//! The configuration file, in YAML or JSON.

use std::{
    collections::BTreeMap,
    fmt::Display,
    fs::File,
    io::Read,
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
    yaml,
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

pub(super) fn parse<T: DeserializeOwned + Default + Send>(
    path: &Path,
    text: &str,
) -> Result<T, Invalid> {
    yaml::parse(text).map_err(|problem| Invalid(format!("{}: {problem}", path.display())))
}

pub(super) fn read(path: &Path) -> Result<String, Invalid> {
    let invalid = |problem: &dyn Display| Invalid(format!("{}: {problem}", path.display()));
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_SIZE + 1).read_to_end(&mut bytes));
    if read.map_err(|error| invalid(&error))? as u64 > MAX_SIZE {
        return Err(invalid(&"it is larger than the limit of 4 MiB"));
    }
    String::from_utf8(bytes).map_err(|error| {
        let lines = error.as_bytes()[..error.utf8_error().valid_up_to()].split(|&it| it == b'\n');
        invalid(&format_args!("line {}: this is not UTF-8; save the file as UTF-8", lines.count()))
    })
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
