//! Declared and relayed plugins. Each goes through fetch, preflight and publishing on its own.

mod attempt;
mod chronicle;
mod declaration;
mod directory;
mod driver;
mod envoy_rules;
mod failure;
mod filter_file;
mod history;
mod hold;
mod machine;
mod memory;
mod migration;
mod proxies;
mod publisher;
mod readiness;
mod redact;
mod relayed;
mod repair;
mod replace_rule;
mod roster;
mod settings;
mod setup;
mod state_dir;
mod status;
mod version;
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
use futures_util::{StreamExt, future::join_all, stream};
use larder_cache::DigestPrefix;
use larder_credentials::Secrets;
use larder_fetcher::{Fetcher, SignatureRule};
use tokio::{sync::OnceCell, task::spawn_blocking, time::timeout};

pub(crate) use self::{
    declaration::{Choice, Declaration, TrialMode},
    envoy_rules::ConnectedEnvoy,
    failure::Failure,
    history::Release,
    memory::Accepted,
    proxies::{Loaded, Node, Subscription},
    redact::Redactor,
    relayed::{Claim, FileNames, Verdict, Wish},
    replace_rule::{ReplaceRule, VersionLabel},
    settings::{FailStrategy, FilterKind, Settings, SharedSettings, Slot},
    state_dir::{Busy, StateDir},
    status::{Overview, ProxyRuns, State, Status, UpstreamStatus},
};
use self::{
    driver::{Driver, Request},
    machine::Event,
    readiness::Readiness,
    setup::{Setup, Shared},
};
use crate::{
    config::Config,
    envoy::{Board, Resource, file_in},
    supervisor::Supervisor,
    words::shortened,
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
    readiness: Readiness,
    /// Whether the file has been applied before.
    is_configured: AtomicBool,
}

impl Plugins {
    pub(crate) fn new(
        config: &Config,
        fetcher: Fetcher,
        secrets: Secrets,
        supervisor: Supervisor,
    ) -> std::io::Result<Self> {
        let setup = Setup::new(config, fetcher, secrets, supervisor)?;
        Ok(Self {
            setup,
            shared: OnceCell::new(),
            readiness: Readiness::default(),
            is_configured: AtomicBool::new(false),
        })
    }

    /// Puts the wishes in force, one call at a time. When it returns, each plugin has something
    /// published. The first call publishes the saved versions, with no request to any source.
    pub(crate) async fn apply(&self, wishes: &Wishes) -> anyhow::Result<()> {
        let (fetcher, owned) = (self.setup.fetcher.clone(), wishes.clone());
        spawn_blocking(move || vetting::require(&fetcher, &owned)).await??;
        let is_first = !self.shared.initialized();
        let delivery = self.setup.delivery;
        if self.is_configured.swap(true, Ordering::Relaxed) {
            let names = wishes.plugins.iter().map(|plugin| &plugin.name);
            self.readiness.on_edit(&self.setup.statuses.borrow(), names, delivery);
        }
        if is_first && wishes.plugins.is_empty() && !delivery.by_grpc && !delivery.by_files {
            self.setup.fetcher.deny(&wishes.denied);
            return Ok(());
        }
        let mut memories = BTreeMap::new();
        let open = async || {
            let setup = self.setup.clone();
            let shared;
            (shared, memories) = spawn_blocking(move || setup.open()).await??;
            let shared = Arc::new(shared);
            let follow = vetting::follow_rules(shared.fetcher.clone(), shared.rules.clone());
            shared.supervisor.spawn("follows the signature rules", follow);
            shared
                .supervisor
                .spawn("restores directories", repair::restore_directories(shared.clone()));
            anyhow::Ok(shared)
        };
        let shared = self.shared.get_or_try_init(open).await?;
        shared.fetcher.deny(&wishes.denied);

        let by_name: BTreeMap<_, _> =
            wishes.plugins.iter().map(|it| (it.name.as_str(), it)).collect();
        let declared = |name: &str| by_name.get(name).copied().cloned();
        let searches = memories.iter_mut().map(|(name, memory)| {
            vetting::seek_at_start(shared, declared(name), &mut memory.versions)
        });
        join_all(searches).await;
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
        join_all(told).await;
        let openings: Vec<_> = drivers.iter_mut().map(|(_, _, driver)| driver.open()).collect();
        let errors: Vec<_> = stream::iter(openings).buffered(PARALLEL_STARTS).collect().await;
        for ((_, name, _), error) in drivers.iter().zip(&errors) {
            // Later on it is tried again, but Envoy cannot even start without its file.
            if let (Some(error), Some(dir), true) =
                (error, &shared.envoy_dir, is_first && declared(name).is_some())
                && !tokio::fs::try_exists(file_in(dir.path(), name)).await.unwrap_or_default()
            {
                bail!("plugin {name}: {error}");
            }
        }
        if is_first && errors.iter().all(Option::is_none) {
            // The first release had one hold for all plugins. If this fails, that hold lapses.
            let shared = shared.clone();
            let _ = spawn_blocking(move || shared.store.hold(&shared.state.owner, &[], &[])).await;
        }
        for (inbox, _, driver) in drivers {
            driver.spawn(inbox);
        }
        // Relayed streams ask their control plane for what is not declared.
        shared.board.send_modify(|_| {});
        Ok(())
    }

    pub(crate) fn board(&self) -> &Board {
        &self.setup.board
    }

    /// Notes a stream from that Envoy, for as long as the result is kept.
    pub(crate) fn connect(&self, node: &Node) -> Option<ConnectedEnvoy> {
        ConnectedEnvoy::new(node, self.shared.get()?)
    }

    /// Whether the plugins are being checked against an Envoy that has just connected. The board
    /// changes when that is over, and nothing should be sent before.
    pub(crate) fn is_checking_again(&self) -> bool {
        self.shared.get().is_some_and(|shared| shared.envoy_rules.are_changing())
    }

    /// Notes that an Envoy uses the plugin, for as long as the result is kept.
    pub(crate) fn subscribe(&self, name: String, node: Arc<Node>, loaded: Loaded) -> Subscription {
        Subscription::new(self.setup.roster.clone(), name, node, loaded)
    }

    pub(crate) fn on_ack(&self, name: &str, resource: &Resource) {
        drop(self.ask(name, Request::Event(Event::Acknowledged(resource.identity))));
    }

    pub(crate) fn on_nack(
        &self,
        name: &str,
        resource: Arc<Resource>,
        node: Arc<Node>,
        words: String,
    ) {
        if resource.identity.is_none() {
            return tracing::warn!(plugin = name, words, "Envoy rejected the stand-in");
        }
        drop(self.ask(name, Request::Nack(resource, node, words)));
    }

    /// Those that are declared, relayed or in use, and those that were removed.
    pub(crate) fn statuses(&self) -> (Vec<Status>, Vec<Status>) {
        let all = self.setup.statuses.borrow();
        let those = |test: fn(&&Status) -> bool| all.values().filter(test).cloned().collect();
        (those(|status| status.is_listed()), those(|status| status.removed))
    }

    pub(crate) fn status(&self, name: &str) -> Option<Status> {
        self.setup.statuses.borrow().get(name).filter(|status| status.is_listed()).cloned()
    }

    /// Names that an Envoy has subscribed to, and will get no answer for.
    pub(crate) fn undeclared(&self) -> Vec<String> {
        let roster = self.setup.roster.lock();
        let names = roster.proxies.names().filter(|name| !roster.inboxes.contains_key(*name));
        names.take(MAX_UNDECLARED).map(|name| shortened(name)).collect()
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
    pub(crate) async fn refresh(&self, name: &str, force: bool) {
        let refresh = self.command(name, Request::Event(Event::Refresh(force)));
        let _ = timeout(Duration::from_secs(60), refresh).await;
    }

    /// Goes to the previous version, or to the one with that digest. An error says why not.
    pub(crate) async fn roll_back(
        &self,
        name: &str,
        to: Option<DigestPrefix>,
    ) -> Result<(), String> {
        self.command(name, Request::Rollback(to)).await
    }

    /// Publishes the release that is held back. An error says why not.
    pub(crate) async fn promote(&self, name: &str) -> Result<(), String> {
        self.command(name, Request::Promote).await
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.readiness.is_ready(&self.setup.statuses.borrow())
    }

    pub(crate) async fn until_ready(&self) {
        let _ = self.setup.statuses.subscribe().wait_for(|all| self.readiness.is_ready(all)).await;
    }

    pub(crate) async fn until_none_is_pending(&self) {
        let is_pending = |status: &Status| status.is_declared && status.state == State::Pending;
        let _ = self.setup.statuses.subscribe().wait_for(|all| !all.values().any(is_pending)).await;
    }

    pub(crate) async fn until_all_are_tried(&self) {
        let mut statuses = self.setup.statuses.subscribe();
        let _ = statuses.wait_for(|all| all.values().all(|status| status.has_tried_all)).await;
    }

    /// Also waits for Envoy's answer, so that the operator is not told of a version that it rejects.
    async fn command(&self, name: &str, request: Request) -> Result<(), String> {
        self.ask(name, request).await?;
        let mut statuses = self.setup.statuses.subscribe();
        let answered = statuses.wait_for(|all| !all.get(name).is_some_and(Status::awaits_envoy));
        let _ = timeout(ENVOY_ANSWER_TIMEOUT, answered).await;
        Ok(())
    }

    fn ask(
        &self,
        name: &str,
        request: Request,
    ) -> impl Future<Output = Result<(), String>> + use<> {
        self.setup.roster.lock().ask(name, request)
    }
}

/// Envoy compiles a large module in about a second.
const ENVOY_ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
/// Each mostly waits for the disk.
const PARALLEL_STARTS: usize = 16;
const MAX_UNDECLARED: usize = 100;
