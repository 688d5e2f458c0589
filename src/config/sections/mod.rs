//! The keys of the configuration file. Each section has a module that validates it.

pub(super) mod certificate;
pub(super) mod controller;
pub(super) mod credentials;
pub(super) mod envoy;
pub(super) mod gate;
mod plugin_config_from;
pub(super) mod plugins;
pub(super) mod preflight;
mod rollout;
mod scope;
pub(super) mod signatures;

use std::{collections::BTreeMap, path::PathBuf};

use larder_cache::DigestPrefix;
use larder_fetcher::Pattern;
use larder_preflight::{EnvoyVersion, ImportName};
use serde::Deserialize;

use self::{
    controller::ControllerSection,
    credentials::{CredentialsSection, RegistrySection},
    envoy::EnvoySection,
    gate::GateSection,
    plugins::PluginSection,
    preflight::TrialLimitsSection,
    signatures::RuleSection,
};
use crate::{
    config::{
        scalar::{Parsed, Scalar},
        values::{
            Address, Boolean, Expiry, HostSetting, LocalAddress, LogLevel, Network,
            NonZeroDuration, Size,
        },
    },
    logging,
};

/// The top level of the file. Every key is optional, so that an empty key or section means its
/// default.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct ConfigFile {
    pub(super) cache_dir: Option<PathBuf>,
    pub(super) seed_dirs: Option<Vec<PathBuf>>,
    pub(super) state_dir: Option<PathBuf>,
    pub(super) max_cache_size: Scalar<Size>,
    pub(super) max_module_size: Scalar<Size>,
    pub(super) expiry: Scalar<Expiry>,
    pub(super) listen: Scalar<LocalAddress>,
    pub(super) probe_listen: Scalar<Address>,
    pub(super) offline: Scalar<Boolean>,
    pub(super) stale_if_error: Scalar<Boolean>,
    pub(super) allow_sources: Option<Vec<Parsed<Pattern>>>,
    pub(super) deny_networks: Option<Vec<Parsed<Network>>>,
    pub(super) deny_digests: Option<Vec<Parsed<DigestPrefix>>>,
    pub(super) host: Scalar<HostSetting>,
    pub(super) envoy_version: Scalar<EnvoyVersion>,
    pub(super) extra_imports: Option<Vec<Parsed<ImportName>>>,
    pub(super) trial_limits: Option<TrialLimitsSection>,
    pub(super) connect_timeout: Scalar<NonZeroDuration>,
    pub(super) silence_timeout: Scalar<NonZeroDuration>,
    pub(super) shutdown_timeout: Scalar<NonZeroDuration>,
    pub(super) log_level: Scalar<LogLevel>,
    pub(super) log_format: Scalar<logging::Format>,
    pub(super) credentials: Option<CredentialsSection>,
    pub(super) registries: Option<BTreeMap<String, Option<RegistrySection>>>,
    pub(super) signatures: Option<Vec<RuleSection>>,
    pub(super) envoy: Option<EnvoySection>,
    pub(super) gate: Option<GateSection>,
    #[serde(default, deserialize_with = "ControllerSection::present")]
    pub(super) controller: Option<ControllerSection>,
    pub(super) plugins: Option<Vec<PluginSection>>,
}
