//! What all plugins share, and the saved versions that they start from.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use larder_cache::Store;
use larder_credentials::Secrets;
use larder_fetcher::{Code, Fetcher};
use larder_preflight::Runner;
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use super::{
    Failure, StateDir, Status,
    directory::Directory,
    envoy_rules::EnvoyRules,
    memory::Memory,
    roster::Roster,
    vetting::{self, SignatureSearches},
};
use crate::{
    config::{Config, Preflight},
    envoy::Board,
    supervisor::Supervisor,
};

#[derive(Clone)]
pub(super) struct Setup {
    pub(super) fetcher: Fetcher,
    secrets: Secrets,
    pub(super) registry_secrets: Vec<String>,
    /// `None` under `host: none`.
    preflight: Option<(Preflight, Runner)>,
    state_dir: PathBuf,
    envoy_dir: Option<PathBuf>,
    pub(super) delivery: Delivery,
    pub(super) roster: Arc<Mutex<Roster>>,
    pub(super) board: Board,
    pub(super) statuses: watch::Sender<BTreeMap<String, Status>>,
    supervisor: Supervisor,
}

/// The ways in which this process gives plugins to Envoy.
#[derive(Clone, Copy)]
pub(super) struct Delivery {
    pub(super) by_grpc: bool,
    pub(super) by_files: bool,
    pub(super) is_relay: bool,
}

/// What the drivers share.
pub(super) struct Shared {
    pub(super) fetcher: Fetcher,
    /// Plugins hold their modules, and a lease would only keep an old one from giving way.
    pub(super) store: Store,
    pub(super) searches: SignatureSearches,
    pub(super) secrets: Secrets,
    pub(super) registry_secrets: Vec<String>,
    pub(super) preflight: Option<(Preflight, Runner)>,
    pub(super) envoy_rules: EnvoyRules,
    pub(super) state: StateDir,
    pub(super) envoy_dir: Option<Arc<Directory>>,
    pub(super) delivery: Delivery,
    /// The edition of the signature rules.
    pub(super) rules: watch::Sender<u64>,
    pub(super) roster: Arc<Mutex<Roster>>,
    pub(super) board: Board,
    pub(super) statuses: watch::Sender<BTreeMap<String, Status>>,
    pub(super) supervisor: Supervisor,
    pub(super) started: Instant,
}

impl Shared {
    /// Each plugin restores its own files. This blocks.
    pub(super) fn restore_directories(&self) -> anyhow::Result<()> {
        self.envoy_dir.as_ref().map(|dir| dir.ensure()).transpose()?;
        self.state.restore()
    }

    /// For the Envoy whose rules are in force. `None` under `host: none`.
    pub(super) fn runner(&self) -> Option<Runner> {
        let (preflight, runner) = self.preflight.as_ref()?;
        Some(runner.clone().with_target(preflight.for_envoy(self.envoy_rules.in_force()).target))
    }
}

impl Setup {
    pub(super) fn new(
        config: &Config,
        fetcher: Fetcher,
        secrets: Secrets,
        supervisor: Supervisor,
    ) -> std::io::Result<Self> {
        let preflight =
            config.preflight.as_ref().map(|it| it.runner().map(|run| (it.clone(), run)));
        Ok(Self {
            fetcher,
            secrets,
            registry_secrets: config.registry_secrets(),
            preflight: preflight.transpose()?,
            state_dir: config.state_dir.clone(),
            envoy_dir: config.envoy.dir.clone(),
            delivery: Delivery {
                by_grpc: config.envoy.xds_listen.is_some() && config.is_serving(),
                by_files: config.envoy.dir.is_some(),
                is_relay: config.envoy.upstream.is_some(),
            },
            roster: Arc::default(),
            board: Board::default(),
            statuses: watch::Sender::default(),
            supervisor,
        })
    }

    /// Takes `stateDir`, and reads the saved versions. This blocks.
    pub(super) fn open(self) -> anyhow::Result<(Shared, BTreeMap<String, Memory>)> {
        let state = StateDir::open(&self.state_dir)?;
        let (mut memories, edition) = (state.load()?, self.fetcher.rules_edition());
        // Its stand-in is no answer to what the control plane will say next.
        memories.retain(|name, it| {
            it.relayed.is_none()
                || !it.versions.is_empty()
                || it.rejections.iter().any(|rejection| rejection.is_rollback)
                || state.remove(name).is_err()
        });
        for (plugin, memory) in &mut memories {
            self.find_modules(plugin, memory)?;
        }
        let shared = Shared {
            preflight: (self.preflight)
                .map(|(preflight, runner)| (preflight, runner.storing_in(state.trials()))),
            envoy_rules: EnvoyRules::default(),
            state,
            store: self.fetcher.store().without_leases(),
            searches: SignatureSearches::default(),
            rules: watch::Sender::new(edition),
            fetcher: self.fetcher,
            secrets: self.secrets,
            registry_secrets: self.registry_secrets,
            envoy_dir: self.envoy_dir.map(|dir| Arc::new(Directory::new(dir, 0o777))),
            delivery: self.delivery,
            roster: self.roster,
            board: self.board,
            statuses: self.statuses,
            supervisor: self.supervisor,
            started: Instant::now(),
        };
        Ok((shared, memories))
    }

    /// A version whose module is missing stays saved, and is pulled again by its digest.
    fn find_modules(&self, plugin: &str, memory: &mut Memory) -> anyhow::Result<()> {
        let store = self.fetcher.store().without_leases();
        for version in &mut memory.versions {
            // A disk that fails for a moment must not cost the last good version.
            if let Some(module) = store.module(&version.module)?
                && self.fetcher.misfit(&module)?.is_none()
            {
                version.path = Some(module.path);
                version.vetting = vetting::vet(&self.fetcher, version);
            } else {
                let module = version.module;
                tracing::warn!(plugin, %module, "a saved version is no longer cached, or no longer fits");
            }
        }
        if memory.latest().is_some_and(|latest| latest.path.is_none()) {
            let detail = "the version that ran is no longer cached, or no longer fits".into();
            memory.trouble = Some(Failure::new(Code::NotCached, detail));
        }
        Ok(())
    }
}
