//! What all reconcilers share.

use std::{collections::BTreeMap, sync::Arc};

use larder_cache::Store;
use larder_credentials::Secrets;
use larder_fetcher::Fetcher;
use larder_preflight::{EnvoyVersion, Runner};
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use super::{PluginTable, SignatureFetches};
use crate::{
    model::{Delivery, Status},
    options::Options,
    storage::{Directory, StateDir},
    supervisor::Supervisor,
};

pub(crate) struct ReconcileContext {
    pub(crate) options: Arc<Options>,
    pub(crate) fetcher: Fetcher,
    /// The cache, opened so that reading a module takes no lease, which is a short protection from
    /// eviction. Plugins protect their own modules, so a lease would only delay the eviction of an
    /// old one.
    pub(crate) store: Store,
    pub(crate) signature_fetches: SignatureFetches,
    pub(crate) secrets: Secrets,
    /// Runs trials. It is `None` if the setting `host: none` has turned them off.
    pub(crate) runner: Option<Runner>,
    pub(crate) envoy_versions: Mutex<EnvoyVersions>,
    pub(crate) state_dir: StateDir,
    pub(crate) envoy_dir: Option<Arc<Directory>>,
    pub(crate) delivery: Arc<dyn Delivery>,
    /// Changes whenever the signature rules or their key files do.
    pub(crate) rules_generation: watch::Sender<u64>,
    pub(crate) table: Arc<Mutex<PluginTable>>,
    pub(crate) statuses: watch::Sender<BTreeMap<String, Status>>,
    pub(crate) supervisor: Supervisor,
    pub(crate) started: Instant,
}

impl ReconcileContext {
    /// A trial runner for the version of Envoy that modules must fit now.
    pub(super) fn current_runner(&self) -> Option<Runner> {
        let preflight = self.options.preflight.as_ref()?;
        let target = preflight.for_envoy(self.envoy_versions.lock().required).target;
        Some(self.runner.clone()?.with_target(target))
    }
}

/// The versions of the Envoys that are connected.
#[derive(Default)]
pub(crate) struct EnvoyVersions {
    /// How many streams there are from each version.
    pub(crate) streams: BTreeMap<EnvoyVersion, usize>,
    /// The version that modules must fit, where `None` is the newest known one. It stays after the
    /// last stream has ended, because that Envoy is most likely restarting.
    pub(crate) required: Option<EnvoyVersion>,
    /// How many changes of `required` some plugin has not yet been checked against.
    pub(crate) rechecks_under_way: usize,
}
