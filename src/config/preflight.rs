//! What a module must fit, and what a trial may cost.

use std::{path::PathBuf, str::FromStr, sync::Arc};

use larder_fetcher::Admission;
use larder_preflight::{EnvoyVersion, Host, ImportName, Limits, Runner, Target};
use serde::Deserialize;

use super::{
    Flags, either,
    file::{Scalar, Settings, values},
    set,
    values::{Size, Span, keyword},
};

#[derive(Clone)]
pub(crate) struct Preflight {
    pub(crate) target: Target,
    limits: Limits,
}

impl Preflight {
    /// `None` under `host: none`.
    pub(super) fn resolve(flags: &Flags, file: &mut Settings) -> Option<Self> {
        let mut target = Target::default();
        if let Some(HostSetting(host)) = either(flags.host, file.host.take()) {
            target.host = host?;
        }
        target.envoy_version = either(flags.envoy_version, file.envoy_version.take());
        target.extra_imports = (flags.extra_imports.clone())
            .unwrap_or_else(|| values::<ImportName>(file.extra_imports.take()));
        let (mut limits, section) =
            (Limits::default(), file.trial_limits.take().unwrap_or_default());
        set(&mut limits.memory, either(flags.trial_memory, section.memory).map(|size| size.0));
        set(&mut limits.timeout, either(flags.trial_timeout, section.timeout).map(|span| span.0));
        Some(Self { target, limits })
    }

    /// Whether the rules are those of whichever Envoy connects.
    pub(crate) fn follows_connected_envoy(&self) -> bool {
        self.target.host == Host::Envoy && self.target.envoy_version.is_none()
    }

    /// The same for the connected Envoy, unless a version is configured.
    pub(crate) fn for_envoy(&self, connected: Option<EnvoyVersion>) -> Self {
        let mut preflight = self.clone();
        preflight.target.envoy_version = self.target.envoy_version.or(connected);
        preflight
    }

    pub(crate) fn admission(&self) -> Admission {
        let target = self.target.clone();
        Arc::new(move |path| {
            let problems = target.check(path)?.problems;
            Ok((!problems.is_empty()).then(|| {
                format!(
                    "the module does not fit {target}: {}; if it is not meant for that, set `host` \
                     or `envoyVersion`",
                    problems.join("; ")
                )
            }))
        })
    }

    pub(crate) fn runner(&self) -> std::io::Result<Runner> {
        // That link still leads to this build after an upgrade has replaced its file.
        let program = if cfg!(target_os = "linux") {
            PathBuf::from("/proc/self/exe")
        } else {
            std::env::current_exe()?
        };
        Ok(Runner::new(program, self.target.clone(), self.limits))
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct TrialLimitsSection {
    memory: Scalar<TrialMemory>,
    timeout: Scalar<Span>,
}

#[derive(Clone, Copy)]
pub(super) struct HostSetting(Option<Host>);

impl FromStr for HostSetting {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match keyword(text).as_str() {
            "envoy" => Ok(Self(Some(Host::Envoy))),
            "proxywasm" => Ok(Self(Some(Host::ProxyWasm))),
            "none" => Ok(Self(None)),
            _ => Err("host says what a module must fit: envoy, proxy-wasm or none"),
        }
    }
}

/// A forgotten unit would turn every trial off.
#[derive(Clone, Copy)]
pub(super) struct TrialMemory(u64);

impl FromStr for TrialMemory {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse()? {
            Size(bytes @ 1_000_000..) => Ok(Self(bytes)),
            _ => Err("a trial needs megabytes, which read like 512Mi"),
        }
    }
}
