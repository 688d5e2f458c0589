//! What all plugins share, and the saved versions that they start from.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use larder_cache::Digest;
use larder_credentials::Secrets;
use larder_fetcher::{Admission, Fetcher};
use larder_preflight::Runner;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    StateDir, Status,
    memory::{self, Memory},
    roster::Roster,
    vetting,
};
use crate::{config::Config, envoy::Board};

#[derive(Clone)]
pub(super) struct Setup {
    pub(super) fetcher: Fetcher,
    secrets: Secrets,
    pub(super) registry_secrets: Vec<String>,
    /// `None` under `host: none`.
    preflight: Option<(Admission, Runner)>,
    state_dir: PathBuf,
    envoy_dir: Option<PathBuf>,
    pub(super) serves_envoy: bool,
    pub(super) roster: Arc<Mutex<Roster>>,
    pub(super) board: Board,
    pub(super) statuses: watch::Sender<BTreeMap<String, Status>>,
}

/// What the drivers share.
pub(super) struct Shared {
    pub(super) fetcher: Fetcher,
    pub(super) secrets: Secrets,
    pub(super) registry_secrets: Vec<String>,
    pub(super) runner: Option<Runner>,
    pub(super) state: StateDir,
    pub(super) envoy_dir: Option<PathBuf>,
    pub(super) holds: Mutex<BTreeMap<String, Vec<Digest>>>,
    /// The edition of the signature rules.
    pub(super) rules: watch::Sender<u64>,
    pub(super) roster: Arc<Mutex<Roster>>,
    pub(super) board: Board,
    pub(super) statuses: watch::Sender<BTreeMap<String, Status>>,
}

impl Setup {
    pub(super) fn new(
        config: &Config,
        fetcher: Fetcher,
        secrets: Secrets,
    ) -> std::io::Result<Self> {
        let preflight = config
            .preflight
            .as_ref()
            .map(|it| Ok::<_, std::io::Error>((it.admission(), it.runner()?)));
        Ok(Self {
            fetcher,
            secrets,
            registry_secrets: config.registry_secrets(),
            preflight: preflight.transpose()?,
            state_dir: config.state_dir.clone(),
            envoy_dir: config.envoy.dir.clone(),
            serves_envoy: config.envoy.dir.is_some() || config.envoy.xds_listen.is_some(),
            roster: Arc::default(),
            board: Board::default(),
            statuses: watch::Sender::default(),
        })
    }

    /// Takes `stateDir`, and reads the saved versions that can still run. This blocks.
    pub(super) fn open(self) -> anyhow::Result<(Shared, BTreeMap<String, Memory>)> {
        let state = StateDir::open(&self.state_dir)?;
        let (admission, runner) = self.preflight.unzip();
        let (mut memories, edition) = (state.load()?, self.fetcher.rules_edition());
        // Its stand-in is no answer to what the control plane will say next.
        memories.retain(|name, it| {
            it.relayed.is_none() || !it.versions.is_empty() || state.remove(name).is_err()
        });
        for (plugin, memory) in &mut memories {
            let running = memory.versions.first().map(memory::Version::id);
            for mut version in std::mem::take(&mut memory.versions) {
                // A disk that fails for a moment must not cost the last good version.
                match self.fetcher.store().module(&version.module)? {
                    Some(module)
                        if admission
                            .as_ref()
                            .map_or(Ok(None), |check| check((&module).into()))?
                            .is_none() =>
                    {
                        (version.vetting, version.path) =
                            (vetting::vet(&self.fetcher, &version), module.path);
                        memory.versions.push(version);
                    }
                    _ => {
                        tracing::warn!(plugin, module = %version.module, "a saved version is no longer cached, or no longer fits");
                    }
                }
            }
            if memory.versions.first().map(memory::Version::id) != running {
                let detail = "the version that ran is no longer cached, or no longer fits".into();
                memory.trouble =
                    Some(memory::Failure::new(larder_fetcher::Code::NotCached, detail));
            }
        }
        let modules =
            |memory: &Memory| memory.versions.iter().map(|version| version.module).collect();
        let holds = memories.iter().map(|(name, memory)| (name.clone(), modules(memory))).collect();
        let shared = Shared {
            runner: runner.map(|runner| runner.storing_in(state.trials())),
            state,
            holds: Mutex::new(holds),
            rules: watch::Sender::new(edition),
            fetcher: self.fetcher,
            secrets: self.secrets,
            registry_secrets: self.registry_secrets,
            envoy_dir: self.envoy_dir,
            roster: self.roster,
            board: self.board,
            statuses: self.statuses,
        };
        Ok((shared, memories))
    }
}
