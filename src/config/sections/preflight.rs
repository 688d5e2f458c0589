//! What a module must fit, and what a trial may cost.

use larder_plugins::PreflightOptions;
use larder_preflight::{ImportName, Limits, Target};
use serde::Deserialize;

use super::ConfigFile;
use crate::config::{
    flags::Flags,
    scalar::{Scalar, either, set, values},
    values::{HostSetting, Span, TrialMemory},
};

/// Returns `None` under `host: none`, which turns preflight off.
pub(in crate::config) fn options(flags: &Flags, file: &mut ConfigFile) -> Option<PreflightOptions> {
    let mut target = Target::default();
    if let Some(HostSetting(host)) = either(flags.host, file.host.take()) {
        target.host = host?;
    }
    target.envoy_version = either(flags.envoy_version, file.envoy_version.take());
    target.extra_imports = (flags.extra_imports.clone())
        .unwrap_or_else(|| values::<ImportName>(file.extra_imports.take()));
    let (mut limits, section) = (Limits::default(), file.trial_limits.take().unwrap_or_default());
    set(&mut limits.memory, either(flags.trial_memory, section.memory).map(|size| size.0));
    set(&mut limits.timeout, either(flags.trial_timeout, section.timeout).map(|span| span.0));
    Some(PreflightOptions { target, limits })
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(in crate::config) struct TrialLimitsSection {
    memory: Scalar<TrialMemory>,
    timeout: Scalar<Span>,
}
