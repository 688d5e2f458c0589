//! What the user asks for. These types do not print, because a plugin's settings may hold secrets.

use std::{str::FromStr, sync::Arc, time::Duration};

use larder_cache::DigestPrefix;
use larder_fetcher::{ControlPlane, Policy, Request, SignatureRule};
use larder_preflight::PluginTests;

use crate::model::{Failure, FilterSlot, RolloutSpec, Scope, Settings, SharedSettings};
use crate::text::keyword;

/// The part of the configuration that changes without a restart.
#[derive(Clone, Default)]
pub struct DynamicConfig {
    /// The plugins that the configuration file declares.
    pub plugins: Vec<Arc<PluginSpec>>,
    /// The digests that must not run.
    pub denied: Arc<[DigestPrefix]>,
    /// Who must have signed which modules.
    pub rules: Arc<[SignatureRule]>,
}

impl DynamicConfig {
    /// The denied digests and the signature rules alone.
    pub fn without_plugins(&self) -> Self {
        Self { plugins: Vec::new(), denied: self.denied.clone(), rules: self.rules.clone() }
    }
}

/// One plugin, as the configuration file or a control plane describes it.
#[derive(Clone, PartialEq, Eq)]
pub struct PluginSpec {
    /// The filter's name in Envoy.
    pub name: String,
    /// What should run.
    pub wanted: ModuleSpec,
    /// What runs if the wanted module cannot, and no good version is saved.
    pub fallback: Option<ModuleSpec>,
    /// How often to ask the source, under the pull policy `Always`.
    pub refresh_interval: Duration,
    /// After this time the first attempt counts as failed, though it goes on.
    pub first_attempt_timeout: Duration,
    /// What the trial's verdict decides.
    pub trial: TrialMode,
    /// What the wanted module must do in its trial.
    pub tests: PluginTests,
    /// How many versions stay saved, the published one included.
    pub keep_versions: usize,
    /// Which requests the plugin gets.
    pub scope: Scope,
    /// How a new version takes over.
    pub rollout: RolloutSpec,
}

impl PluginSpec {
    /// The default of `refresh_interval`.
    pub const REFRESH_INTERVAL: Duration = Duration::from_secs(300);
    /// The default of `first_attempt_timeout`.
    pub const FIRST_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(30);
    /// The default of `keep_versions`.
    pub const KEEP_VERSIONS: usize = 5;

    /// A plugin with the default of every other setting, and no rollout.
    pub fn new(name: String, wanted: ModuleSpec) -> Self {
        Self {
            name,
            wanted,
            fallback: None,
            refresh_interval: Self::REFRESH_INTERVAL,
            first_attempt_timeout: Self::FIRST_ATTEMPT_TIMEOUT,
            trial: TrialMode::default(),
            tests: PluginTests::default(),
            keep_versions: Self::KEEP_VERSIONS,
            scope: Scope::default(),
            rollout: RolloutSpec::default(),
        }
    }

    /// The fallback if that is asked for and declared, and otherwise the wanted module.
    pub fn module_spec(&self, is_fallback: bool) -> &ModuleSpec {
        self.fallback.as_ref().filter(|_| is_fallback).unwrap_or(&self.wanted)
    }

    /// The fallback, if there is one, and then the wanted module.
    pub(crate) fn module_specs(&self) -> impl Iterator<Item = &ModuleSpec> {
        self.fallback.iter().chain([&self.wanted])
    }

    /// Whether the configuration file may declare this name. Such a name is safe as a file name.
    pub fn is_valid_name(name: &str) -> bool {
        name.len() <= 200
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    }
}

/// A module to pull, and how to run it.
#[derive(Clone, PartialEq, Eq)]
pub struct ModuleSpec {
    /// Where and how to pull the module.
    pub request: Request,
    /// What Envoy gets besides the module.
    pub settings: SharedSettings,
    /// If another system will pull the module, it must be one that this system takes.
    pub plane: Option<ControlPlane>,
}

impl ModuleSpec {
    /// A module that larder itself hands to the proxy.
    pub fn new(request: Request, settings: Settings) -> Self {
        Self { request, settings: settings.into(), plane: None }
    }

    pub(crate) fn policy(&self) -> Policy {
        self.request.effective_policy()
    }
}

/// A plugin that a control plane asks for. Unlike a declared one, it may be invalid.
#[derive(Clone, PartialEq)]
pub struct RelayedSpec {
    /// The filter's name in Envoy.
    pub name: String,
    /// The module's URL. It is safe to show, even if it does not parse.
    pub url: String,
    /// Decides which stand-in Envoy gets while no version can run.
    pub slot: FilterSlot,
    /// The plugin, or why no attempt at it could succeed.
    pub spec: Result<Arc<PluginSpec>, Failure>,
}

/// What the verdict of a trial decides.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum TrialMode {
    /// A release that fails is not published.
    #[default]
    Enforce,
    /// A release that fails is published, and the status shows the failure.
    Warn,
    /// No trial is run.
    Off,
}

impl FromStr for TrialMode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match keyword(text).as_str() {
            "enforce" => Ok(Self::Enforce),
            "warn" => Ok(Self::Warn),
            // Tools that rewrite YAML turn `off` into `false`.
            "off" | "false" => Ok(Self::Off),
            _ => Err("trial is enforce, warn or off"),
        }
    }
}
