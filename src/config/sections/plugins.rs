//! Validates the `plugins` section, whose field names follow Istio's WasmPlugin.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
};

use larder_cache::Digest;
use larder_fetcher::{Policy, Request, Source, TagRange};
use larder_plugins::{
    FailStrategy, FilterKind, FilterSlot, ModuleSpec, PluginSpec, Scope, Settings, TrialMode,
    text::keyword,
};
use larder_preflight::PluginTests;
use serde::Deserialize;

use super::{
    envoy::EnvoyConfig,
    gate,
    plugin_config_from::{self, ValueSourceSection},
    rollout::RolloutSection,
    scope::{self, MatchSection},
};
use crate::{
    config::{
        paths::resolve_path,
        scalar::{MaybeBlank, Parsed, Scalar, value_of},
        tests_files::TestsFiles,
        values::{Boolean, NonZeroDuration},
        yaml::PluginConfig,
    },
    error::UsageError,
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(in crate::config) struct PluginSection {
    name: Parsed<PluginName>,
    /// This is not a `Parsed<Source>`, whose error would quote any password in the URL.
    url: String,
    semver: Scalar<TagRange>,
    sha256: Scalar<Digest>,
    image_pull_policy: Option<Parsed<PullPolicy>>,
    image_pull_secret: Scalar<String>,
    plugin_name: Option<String>,
    plugin_config: Option<PluginConfig>,
    plugin_config_from: Option<Vec<ValueSourceSection>>,
    fail_strategy: Scalar<FailStrategy>,
    #[serde(rename = "type")]
    kind: Scalar<FilterKind>,
    vm_config: Option<VmSection>,
    refresh_interval: Scalar<NonZeroDuration>,
    trial: Scalar<TrialMode>,
    tests: Option<PluginTests>,
    tests_file: Option<PathBuf>,
    keep_versions: Scalar<KeepVersions>,
    allow_on_headers_stop_iteration: Scalar<Boolean>,
    fallback: Option<FallbackSection>,
    enabled: Scalar<Boolean>,
    r#match: Option<Vec<Option<MatchSection>>>,
    rollout: Option<RolloutSection>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct VmSection {
    id: Option<String>,
    configuration: Option<PluginConfig>,
    env: Option<Vec<VariableSection>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct VariableSection {
    name: String,
    value: Option<String>,
    value_from: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct FallbackSection {
    url: Option<String>,
    sha256: Scalar<Digest>,
    plugin_config: Option<PluginConfig>,
    plugin_config_from: Option<Vec<ValueSourceSection>>,
}

pub(in crate::config) fn specs(
    sections: Vec<PluginSection>,
    base_dir: &Path,
    tests_files: &TestsFiles,
    envoy: &EnvoyConfig,
    has_gate: bool,
) -> Result<Vec<Arc<PluginSpec>>, UsageError> {
    if sections.len() > MAX_PLUGINS {
        return Err(UsageError(format!("plugins: there are more than the limit of {MAX_PLUGINS}")));
    }
    // Names become file names, and some file systems ignore letter case.
    let mut names = HashSet::new();
    let resolve = |section: PluginSection| {
        let name = section.name.0.0.clone();
        let invalid = |problem| UsageError(format!("plugins: {name}: {problem}"));
        if !names.insert(name.to_ascii_lowercase()) {
            return Err(invalid("this name is used twice".into()));
        }
        let mut plugin =
            section.resolve(base_dir, tests_files, envoy, has_gate).map_err(invalid)?;
        if has_gate {
            gate::adapt_plugin(&mut plugin).map_err(invalid)?;
        }
        Ok(Arc::new(plugin))
    };
    sections.into_iter().map(resolve).collect()
}

impl PluginSection {
    fn resolve(
        self,
        base_dir: &Path,
        tests_files: &TestsFiles,
        envoy: &EnvoyConfig,
        has_gate: bool,
    ) -> Result<PluginSpec, String> {
        let vm = self.vm_config.unwrap_or_default();
        let mut settings = Settings {
            slot: FilterSlot {
                kind: value_of(self.kind).unwrap_or_default(),
                fail_strategy: value_of(self.fail_strategy).unwrap_or_default(),
            },
            root_id: self.plugin_name.unwrap_or_default().trim().to_owned(),
            configuration: self.plugin_config.map(|config| config.0).unwrap_or_default(),
            vm_id: vm.id.filter(|id| !id.trim().is_empty()),
            vm_configuration: vm.configuration.map(|config| config.0).unwrap_or_default(),
            allow_on_headers_stop_iteration: value_of(self.allow_on_headers_stop_iteration)
                .is_some_and(|boolean| boolean.0),
            ..Settings::default()
        };
        for variable in vm.env.unwrap_or_default() {
            variable.add_to(&mut settings).map_err(|problem| format!("vmConfig.env: {problem}"))?;
        }
        let sources = |sections: Option<_>, configuration: &str| {
            plugin_config_from::sources(sections.unwrap_or_default(), configuration, base_dir)
        };
        settings.configuration_from = sources(self.plugin_config_from, &settings.configuration)?;
        let trial = value_of(self.trial).unwrap_or_default();
        let tests = match (self.tests.unwrap_or_default(), resolve_path(base_dir, self.tests_file))
        {
            (tests, None) => tests,
            (tests, Some(path)) if tests.is_empty() => {
                tests_files.read(path).map_err(|error| format!("testsFile: {error}"))?
            }
            _ => return Err("give tests or testsFile, not both".into()),
        };
        if !tests.is_empty() && trial == TrialMode::Off {
            return Err(
                "tests run in the trial, so they cannot be combined with `trial: off`".into()
            );
        }
        if !tests.is_empty() && settings.slot.kind == FilterKind::Network {
            return Err("tests are HTTP requests, which a NETWORK plugin does not get".into());
        }
        let scope = Scope {
            is_disabled: value_of(self.enabled).is_some_and(|enabled| !enabled.0),
            rules: scope::rules(self.r#match.unwrap_or_default())
                .map_err(|it| format!("match: {it}"))?,
        };
        if !scope.rules.is_empty() && settings.slot.kind == FilterKind::Network {
            return Err("match looks at HTTP requests, which a NETWORK plugin does not get".into());
        }
        let rollout =
            self.rollout.unwrap_or_default().resolve(settings.slot.kind, envoy, has_gate)?;
        let (policy, secret) = (
            self.image_pull_policy.and_then(|Parsed(policy)| policy.0),
            value_of(self.image_pull_secret),
        );
        let request = |key: &str, url: &str, pin, policy| {
            let mut request =
                Request::new(url.parse::<Source>().map_err(|error| format!("{key}: {error}"))?);
            (request.pin, request.policy, request.secret) = (value_of(pin), policy, secret.clone());
            Ok::<_, String>(request)
        };
        let fallback = match self.fallback {
            Some(FallbackSection { url: Some(url), sha256, plugin_config, plugin_config_from })
                if !url.trim().is_empty() =>
            {
                // A fallback with a configuration of its own is not given the plugin's secrets.
                let mut own = settings.clone();
                if plugin_config.is_some() || plugin_config_from.is_some() {
                    own.configuration = plugin_config.map(|config| config.0).unwrap_or_default();
                    own.configuration_from = sources(plugin_config_from, &own.configuration)
                        .map_err(|problem| format!("fallback: {problem}"))?;
                }
                Some(ModuleSpec {
                    request: request(
                        "fallback.url",
                        &url,
                        sha256,
                        policy.filter(|policy| *policy == Policy::Never),
                    )?,
                    settings: own.into(),
                    plane: None,
                })
            }
            Some(FallbackSection { sha256: Some(Parsed(MaybeBlank(Some(_)))), .. }) => {
                return Err("fallback: it has a sha256, but no url".into());
            }
            _ => None,
        };
        let mut request = request("url", &self.url, self.sha256, policy)?;
        let refresh_interval = value_of(self.refresh_interval).map(|duration| duration.0);
        match self.semver {
            Some(Parsed(MaybeBlank(Some(range)))) => apply_semver(&mut request, &self.url, range)?,
            // YAML reads `semver: >1` as empty text, and the plugin must not follow `latest` for that.
            Some(_) if Source::is_bare_repository(&self.url) => {
                return Err("semver is empty; put the range in quotes".into());
            }
            _ => {}
        }
        if refresh_interval.is_some() {
            apply_refresh_policy(&mut request)?;
        }
        Ok(PluginSpec {
            name: self.name.0.0,
            wanted: ModuleSpec::new(request, settings),
            fallback,
            refresh_interval: refresh_interval.unwrap_or(PluginSpec::REFRESH_INTERVAL),
            first_attempt_timeout: PluginSpec::FIRST_ATTEMPT_TIMEOUT,
            trial,
            tests,
            scope,
            rollout,
            keep_versions: value_of(self.keep_versions)
                .map_or(PluginSpec::KEEP_VERSIONS, |count| count.0),
        })
    }
}

/// `url` is the text that `request` was parsed from, since parsing adds the tag `latest`.
fn apply_semver(request: &mut Request, url: &str, range: TagRange) -> Result<(), &'static str> {
    if !Source::is_bare_repository(url) {
        Err("semver chooses the tag, so url must be an oci:// URL with no tag or digest")
    } else if request.pin.is_some() {
        Err("semver follows new releases, which sha256 would refuse; remove one of the two keys")
    } else if request.policy == Some(Policy::IfNotPresent) {
        Err(
            "semver follows new releases, which IfNotPresent never looks for; remove imagePullPolicy",
        )
    } else {
        request.semver = Some(range);
        request.policy.get_or_insert(Policy::Always);
        Ok(())
    }
}

/// Whoever sets `refreshInterval` expects new releases, which only the policy `Always` brings.
fn apply_refresh_policy(request: &mut Request) -> Result<(), String> {
    let is_pinned = request.pin.is_some() || request.source.to_string().contains("@sha256:");
    match request.policy {
        _ if is_pinned => Ok(()),
        None | Some(Policy::Always) => {
            request.policy = Some(Policy::Always);
            Ok(())
        }
        Some(_) => {
            Err("refreshInterval has no effect under this imagePullPolicy, which never looks \
                        for a new release; remove one of the two keys"
                .into())
        }
    }
}

struct KeepVersions(usize);

impl FromStr for KeepVersions {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let count = text.parse().ok().filter(|count| (1..=100).contains(count));
        count.map(Self).ok_or("keepVersions is from 1 to 100, and counts the version that runs")
    }
}

impl VariableSection {
    fn add_to(self, settings: &mut Settings) -> Result<(), String> {
        let name = self.name.trim().to_owned();
        if name.is_empty() || name.contains(['=', '\0']) {
            return Err("a variable needs a name, without `=`".into());
        }
        if settings.variables.contains_key(&name) || settings.host_variables.contains(&name) {
            return Err(format!("{name:?} is set twice"));
        }
        let value = self.value.unwrap_or_default();
        match keyword(&self.value_from.unwrap_or_default()).as_str() {
            "" | "inline" => drop(settings.variables.insert(name, value)),
            "host" if value.is_empty() => drop(settings.host_variables.insert(name)),
            "host" => return Err(format!("{name:?} has both a value and `valueFrom: HOST`")),
            _ => return Err(format!("{name:?}: valueFrom is INLINE or HOST")),
        }
        Ok(())
    }
}

struct PluginName(String);

impl FromStr for PluginName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        PluginSpec::is_valid_name(text.trim()).then(|| Self(text.trim().into())).ok_or(
            "a plugin's name is up to 200 letters, digits, `.`, `_` and `-`, and starts with a letter or digit",
        )
    }
}

/// The value of `imagePullPolicy`, which is `None` if it is blank or Istio's `UNSPECIFIED_POLICY`.
struct PullPolicy(Option<Policy>);

impl FromStr for PullPolicy {
    type Err = larder_fetcher::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Policy::parse_field(text).map(Self)
    }
}

const MAX_PLUGINS: usize = 1000;
