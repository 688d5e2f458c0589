//! Declared and relayed plugins. Each goes through fetch, preflight and publishing on its own.

mod attempt;
mod chronicle;
mod declaration;
mod driver;
mod machine;
mod memory;
mod publisher;
mod redact;
mod relayed;
mod repair;
mod roster;
mod setup;
mod state_dir;
mod status;
mod vetting;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::bail;
use larder_cache::DigestPrefix;
use larder_credentials::Secrets;
use larder_fetcher::{Fetcher, SignatureRule};
use tokio::{sync::OnceCell, task::spawn_blocking, time::timeout};

pub(crate) use self::{
    declaration::{Choice, Declaration, FailStrategy, FilterKind, Settings, Slot, TrialMode},
    memory::{Accepted, Failure},
    relayed::{Claim, Verdict, Wish},
    state_dir::{Busy, StateDir},
    status::{Overview, State, Status, UpstreamStatus},
};
use self::{
    driver::Driver,
    machine::Event,
    setup::{Setup, Shared},
};
use crate::{
    config::Config,
    envoy::{Board, Resource, file_in},
};

/// The part of the configuration that changes without a restart.
#[derive(Clone, Default)]
pub(crate) struct Wishes {
    pub(crate) plugins: Vec<Arc<Declaration>>,
    pub(crate) denied: Arc<[DigestPrefix]>,
    pub(crate) rules: Arc<[SignatureRule]>,
}

pub(crate) struct Plugins {
    setup: Setup,
    /// Set once there is a use for `stateDir`, so that plain sidecars can share a cache.
    shared: OnceCell<Arc<Shared>>,
    was_ready: AtomicBool,
}

impl Plugins {
    pub(crate) fn new(
        config: &Config,
        fetcher: Fetcher,
        secrets: Secrets,
    ) -> std::io::Result<Self> {
        let setup = Setup::new(config, fetcher, secrets)?;
        Ok(Self { setup, shared: OnceCell::new(), was_ready: AtomicBool::new(false) })
    }

    /// Puts the wishes in force, one call at a time. When it returns, each plugin has something
    /// published. The first call publishes the saved versions, with no request to any source.
    pub(crate) async fn apply(&self, wishes: &Wishes) -> anyhow::Result<()> {
        let (fetcher, owned) = (self.setup.fetcher.clone(), wishes.clone());
        spawn_blocking(move || vetting::require(&fetcher, &owned)).await??;
        let is_first = !self.shared.initialized();
        if is_first && wishes.plugins.is_empty() && !self.setup.serves_envoy {
            self.setup.fetcher.deny(&wishes.denied);
            return Ok(());
        }
        let mut memories = BTreeMap::new();
        let open = async || {
            let setup = self.setup.clone();
            let shared;
            (shared, memories) = spawn_blocking(move || setup.open()).await??;
            tokio::spawn(vetting::follow_rules(shared.fetcher.clone(), shared.rules.clone()));
            anyhow::Ok(Arc::new(shared))
        };
        let shared = self.shared.get_or_try_init(open).await?;
        shared.fetcher.deny(&wishes.denied);

        let declared =
            |name: &str| wishes.plugins.iter().find(|plugin| plugin.name == name).cloned();
        let (mut told, mut drivers) = (Vec::new(), Vec::new());
        {
            let mut roster = shared.roster.lock();
            roster.declared = wishes.plugins.iter().map(|plugin| plugin.name.clone()).collect();
            roster.denied = wishes.denied.clone();
            for name in roster.inboxes.keys() {
                told.push(
                    roster.tell(name, Event::Configured(declared(name), wishes.denied.clone())),
                );
            }
            for name in roster.declared.iter().filter(|name| !roster.inboxes.contains_key(*name)) {
                memories.entry(name.clone()).or_default();
            }
            for (name, memory) in memories {
                if let Some(relayed) = &memory.relayed {
                    roster.relayed.entry(name.clone()).or_default().node = relayed.node.clone();
                }
                let driver = Driver::new(
                    name.clone(),
                    shared.clone(),
                    memory,
                    declared(&name),
                    wishes.denied.clone(),
                );
                drivers.push((roster.enrol(&name), name, driver));
            }
            roster.relayed.retain(|name, _| declared(name).is_none());
        }
        futures_util::future::join_all(told).await;
        for (_, name, driver) in &mut drivers {
            // Later on it is tried again, but Envoy cannot even start without its file.
            if let (Some(mishap), Some(dir), true) =
                (driver.open().await, &shared.envoy_dir, is_first && declared(name).is_some())
                && !tokio::fs::try_exists(file_in(dir, name)).await.unwrap_or_default()
            {
                bail!("plugin {name}: {mishap}");
            }
        }
        for (inbox, _, driver) in drivers {
            tokio::spawn(driver.serve(inbox));
        }
        // Relayed streams ask their control plane for what is not declared.
        shared.board.send_modify(|_| {});
        Ok(())
    }

    pub(crate) fn board(&self) -> &Board {
        &self.setup.board
    }

    /// Takes in Envoy's answer to a resource: `None` for an ACK, or its words for a NACK.
    pub(crate) fn hear(&self, name: &str, resource: &Resource, refusal: Option<String>) {
        let event = match (resource.identity, refusal) {
            (identity, None) => Event::Acknowledged(identity),
            (Some(identity), Some(words)) => Event::Refused(identity.id, words),
            (None, Some(words)) => {
                return tracing::warn!(plugin = name, words, "Envoy rejected the stand-in");
            }
        };
        drop(self.tell(name, event));
    }

    /// The declared and the relayed ones, and those that were removed.
    pub(crate) fn statuses(&self) -> (Vec<Status>, Vec<Status>) {
        self.setup.statuses.borrow().values().cloned().partition(Status::is_wanted)
    }

    pub(crate) fn status(&self, name: &str) -> Option<Status> {
        self.setup.statuses.borrow().get(name).filter(|status| status.is_wanted()).cloned()
    }

    /// Whether Envoy will get an answer for this name.
    pub(crate) fn knows(&self, name: &str) -> bool {
        self.setup.statuses.borrow().contains_key(name)
    }

    pub(crate) fn named_secrets(&self) -> Vec<String> {
        let statuses = self.setup.statuses.borrow();
        let own = statuses.values().filter_map(|status| status.secret.clone());
        own.chain(self.setup.registry_secrets.iter().cloned()).collect()
    }

    /// Returns once the source has been asked, or after a minute.
    pub(crate) async fn refresh(&self, name: &str, forgives: bool) {
        let _ = timeout(Duration::from_secs(60), self.tell(name, Event::Refresh(forgives))).await;
    }

    /// Returns `false` if there is no previous version, or its module is not in the cache.
    pub(crate) async fn roll_back(&self, name: &str) -> bool {
        self.tell(name, Event::Rollback).await
    }

    /// It stays so, since one bad edit must not make a whole fleet unready.
    pub(crate) fn is_ready(&self) -> bool {
        self.latch(&self.setup.statuses.borrow())
    }

    pub(crate) async fn until_ready(&self) {
        let _ = self.setup.statuses.subscribe().wait_for(|all| self.latch(all)).await;
    }

    pub(crate) async fn until_none_is_pending(&self) {
        let is_pending = |status: &Status| status.is_declared && status.state == State::Pending;
        let _ = self.setup.statuses.subscribe().wait_for(|all| !all.values().any(is_pending)).await;
    }

    pub(crate) async fn until_all_are_tried(&self) {
        let mut statuses = self.setup.statuses.subscribe();
        let _ = statuses.wait_for(|all| all.values().all(|status| status.has_tried_all)).await;
    }

    fn latch(&self, all: &BTreeMap<String, Status>) -> bool {
        let is_ready = (all.values().filter(|status| status.is_declared))
            .all(|status| status.state != State::Pending && !status.blocks_traffic());
        self.was_ready.fetch_or(is_ready, Ordering::Relaxed) || is_ready
    }

    fn tell(&self, name: &str, event: Event) -> impl Future<Output = bool> + use<> {
        self.setup.roster.lock().tell(name, event)
    }
}
