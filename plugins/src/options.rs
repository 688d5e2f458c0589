//! The settings that are fixed for the life of the process.

use std::{io, path::PathBuf, sync::Arc};

use larder_fetcher::Admission;
use larder_preflight::{EnvoyVersion, Host, Limits, Runner, Target};

/// Where plugins are saved, how they reach Envoy, and how they are checked.
pub struct Options {
    /// Where the plugins' state is saved.
    pub state_dir: PathBuf,
    /// Where to write a filter file for each declared plugin, if Envoy reads files.
    pub envoy_dir: Option<PathBuf>,
    /// Whether this process serves xDS.
    pub serves_grpc: bool,
    /// Whether this process serves the declared plugins at a gate.
    pub has_gate: bool,
    /// Whether this process relays a control plane.
    pub is_relay: bool,
    /// The Secrets that registries are configured with. A change to one retries failed plugins.
    pub registry_secrets: Vec<String>,
    /// `None` turns the interface check and the trial off.
    pub preflight: Option<PreflightOptions>,
    /// Runs the trials under `preflight`. All runners of a process should be clones of one, so that
    /// they share its bound on memory.
    pub runner: Option<Runner>,
}

impl Options {
    pub(crate) fn writes_files(&self) -> bool {
        self.envoy_dir.is_some()
    }

    /// Whether each use of a plugin shows as an ACK. Reading a file or pulling from the gate does not.
    pub(crate) fn awaits_ack(&self) -> bool {
        self.serves_grpc && !self.writes_files() && !self.has_gate
    }

    /// Whether plugins reach Envoy from this process at all.
    pub(crate) fn delivers(&self) -> bool {
        self.serves_grpc || self.writes_files()
    }
}

/// What a module must fit, and what its trial may cost.
#[derive(Clone)]
pub struct PreflightOptions {
    /// The proxy that modules must fit.
    pub target: Target,
    /// The memory and the time of one trial.
    pub limits: Limits,
}

impl PreflightOptions {
    /// The interface check, in the form that the fetcher applies to every module.
    pub fn admission(&self) -> Admission {
        let target = self.target.clone();
        Arc::new(move |module| {
            let problems = target.check(module)?.problems;
            Ok((!problems.is_empty()).then(|| {
                format!(
                    "the module does not fit {target}: {}; if it is not meant for that, set `host` \
                     or `envoyVersion`",
                    problems.join("; ")
                )
            }))
        })
    }

    /// A runner that starts each trial in a copy of the current program.
    pub fn runner(&self) -> io::Result<Runner> {
        // This link still leads to the running build after an upgrade has replaced its file.
        let program = if cfg!(target_os = "linux") {
            PathBuf::from("/proc/self/exe")
        } else {
            std::env::current_exe()?
        };
        Ok(Runner::new(program, self.target.clone(), self.limits))
    }

    /// Whether modules must fit the connected Envoy, because no version is configured.
    pub(crate) fn follows_connected_envoy(&self) -> bool {
        self.target.host == Host::Envoy && self.target.envoy_version.is_none()
    }

    /// These options for the connected Envoy's version. A configured version takes precedence.
    pub(crate) fn for_envoy(&self, connected: Option<EnvoyVersion>) -> Self {
        let mut options = self.clone();
        options.target.envoy_version = self.target.envoy_version.or(connected);
        options
    }
}
