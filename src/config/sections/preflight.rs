//! Resolves the preflight settings: which proxy a module must fit, and the limits of a trial.

use larder_plugins::PreflightOptions;
use larder_preflight::{ImportName, Limits, Target};
use serde::Deserialize;

use super::ConfigFile;
use crate::config::{
    flags::Flags,
    scalar::{Scalar, flag_or_file, set_if_some, values_of},
    values::{HostSetting, NonZeroDuration, TrialMemory},
};

/// Returns `None` under `host: none`, which turns preflight off.
pub(in crate::config) fn options(flags: &Flags, file: &mut ConfigFile) -> Option<PreflightOptions> {
    let mut target = Target::default();
    if let Some(HostSetting(host)) = flag_or_file(flags.host, file.host.take()) {
        target.host = host?;
    }
    target.envoy_version = flag_or_file(flags.envoy_version, file.envoy_version.take());
    target.extra_imports = (flags.extra_imports.clone())
        .unwrap_or_else(|| values_of::<ImportName>(file.extra_imports.take()));
    let (mut limits, section) = (Limits::default(), file.trial_limits.take().unwrap_or_default());
    set_if_some(
        &mut limits.memory,
        flag_or_file(flags.trial_memory, section.memory).map(|size| size.0),
    );
    set_if_some(
        &mut limits.timeout,
        flag_or_file(flags.trial_timeout, section.timeout).map(|duration| duration.0),
    );
    Some(PreflightOptions { target, limits })
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(in crate::config) struct TrialLimitsSection {
    memory: Scalar<TrialMemory>,
    timeout: Scalar<NonZeroDuration>,
}
