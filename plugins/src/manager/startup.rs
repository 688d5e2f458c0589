//! Opens `stateDir`, and loads the saved versions that plugins start from.

use std::{collections::BTreeMap, sync::Arc};

use larder_credentials::Secrets;
use larder_fetcher::{Code, Fetcher};
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use crate::{
    model::{Delivery, Failure, SavedState, Status},
    options::Options,
    reconciler::{PluginTable, ReconcileContext, SignatureFetches, signatures::verify_signatures},
    storage::{Directory, StateDir},
    supervisor::Supervisor,
};

/// The parts of a [`ReconcileContext`] that exist before `stateDir` is opened.
#[derive(Clone)]
pub(super) struct Startup {
    pub(super) options: Arc<Options>,
    pub(super) fetcher: Fetcher,
    pub(super) secrets: Secrets,
    pub(super) delivery: Arc<dyn Delivery>,
    pub(super) table: Arc<Mutex<PluginTable>>,
    pub(super) statuses: watch::Sender<BTreeMap<String, Status>>,
    pub(super) supervisor: Supervisor,
}

impl Startup {
    /// Locks `stateDir`, and reads the saved versions. This blocks.
    pub(super) fn open(self) -> anyhow::Result<(ReconcileContext, BTreeMap<String, SavedState>)> {
        let state_dir = StateDir::open(&self.options.state_dir)?;
        let mut saved_states = state_dir.load(|it| self.delivery.read_template(it).is_some())?;
        let generation = self.fetcher.signature_generation();
        // A relayed plugin with no version and no rollback is dropped. Otherwise the control
        // plane's next push would be answered with the stand-in, the filter for a plugin that
        // cannot run.
        saved_states.retain(|name, it| {
            it.relayed.is_none()
                || !it.versions.is_empty()
                || it.rejections.iter().any(|rejection| rejection.is_rollback)
                || state_dir.remove(name).is_err()
        });
        for (plugin, saved_state) in &mut saved_states {
            self.find_modules(plugin, saved_state)?;
        }
        let envoy_dir = self.options.envoy_dir.clone();
        let context = ReconcileContext {
            runner: self.options.runner.clone().map(|runner| runner.storing_in(state_dir.trials())),
            envoy_versions: Mutex::default(),
            state_dir,
            store: self.fetcher.store().without_leases(),
            signature_fetches: SignatureFetches::default(),
            rules_generation: watch::Sender::new(generation),
            fetcher: self.fetcher,
            secrets: self.secrets,
            envoy_dir: envoy_dir.map(|dir| Arc::new(Directory::new(dir, 0o777))),
            options: self.options,
            delivery: self.delivery,
            table: self.table,
            statuses: self.statuses,
            supervisor: self.supervisor,
            started: Instant::now(),
        };
        Ok((context, saved_states))
    }

    /// Looks up each saved version's module in the cache, and verifies its signatures. A version
    /// whose module is missing stays saved, and is pulled again by its digest.
    fn find_modules(&self, plugin: &str, saved_state: &mut SavedState) -> anyhow::Result<()> {
        let store = self.fetcher.store().without_leases();
        for version in &mut saved_state.versions {
            // An I/O error fails the start, because it must not make the last good version look
            // lost.
            if let Some(module) = store.module(&version.module)?
                && self.fetcher.admission_error(&module)?.is_none()
            {
                version.path = Some(module.path);
                version.signatures = verify_signatures(&self.fetcher, version);
            } else {
                let module = version.module;
                tracing::warn!(plugin, %module, "a saved version is no longer cached, or no longer fits");
            }
        }
        if saved_state.latest().is_some_and(|latest| latest.path.is_none()) {
            let detail = "the version that ran is no longer cached, or no longer fits".into();
            saved_state.last_error = Some(Failure::new(Code::NotCached, detail));
        }
        Ok(())
    }
}
