//! Which Envoy's rules a module must fit: the configured one's, else the oldest connected one's.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::future::join_all;
use larder_preflight::EnvoyVersion;
use parking_lot::Mutex;

use super::{Node, Shared, driver::Request};

#[derive(Default)]
pub(super) struct EnvoyRules(Mutex<Connected>);

#[derive(Default)]
struct Connected {
    /// How many streams there are from each version of Envoy.
    streams: BTreeMap<EnvoyVersion, usize>,
    /// It outlasts the streams, since an Envoy that has gone is most likely restarting.
    /// `None` is the newest known version.
    in_force: Option<EnvoyVersion>,
    /// How many changes of `in_force` the plugins have not yet all taken in.
    changes_under_way: usize,
}

impl EnvoyRules {
    pub(super) fn in_force(&self) -> Option<EnvoyVersion> {
        self.0.lock().in_force
    }

    /// While this holds, what is published may not fit the Envoy that has just connected.
    pub(super) fn are_changing(&self) -> bool {
        self.0.lock().changes_under_way > 0
    }
}

/// Counts one stream from an Envoy, until it is dropped.
pub(crate) struct ConnectedEnvoy {
    version: EnvoyVersion,
    shared: Arc<Shared>,
}

impl ConnectedEnvoy {
    /// `None` if its version is unknown, or makes no difference.
    pub(super) fn new(node: &Node, shared: &Arc<Shared>) -> Option<Self> {
        shared.preflight.as_ref().filter(|(preflight, _)| preflight.follows_connected_envoy())?;
        let envoy = Self { version: node.envoy_version()?, shared: shared.clone() };
        *shared.envoy_rules.0.lock().streams.entry(envoy.version).or_default() += 1;
        envoy.follow_oldest();
        Some(envoy)
    }

    fn follow_oldest(&self) {
        let shared = self.shared.clone();
        let mut connected = self.shared.envoy_rules.0.lock();
        let Some(&oldest) = connected.streams.keys().next() else { return };
        let oldest = Some(oldest).filter(|oldest| *oldest != EnvoyVersion::NEWEST);
        let Some((preflight, _)) = shared.preflight.as_ref() else { return };
        if std::mem::replace(&mut connected.in_force, oldest) == oldest {
            return;
        }
        let envoy_version = oldest.unwrap_or(EnvoyVersion::NEWEST);
        tracing::info!(%envoy_version, "modules must now fit the oldest connected Envoy");
        shared.fetcher.replace_admission(preflight.for_envoy(oldest).admission());
        connected.changes_under_way += 1;
        drop(connected);

        let roster = self.shared.roster.lock();
        let checks = roster.inboxes.keys().map(|name| roster.ask(name, Request::CheckAgain));
        let checks = join_all(checks);
        self.shared.supervisor.spawn("checks plugins against a new Envoy", async move {
            checks.await;
            shared.envoy_rules.0.lock().changes_under_way -= 1;
            shared.board.send_modify(|_| {});
        });
    }
}

impl Drop for ConnectedEnvoy {
    fn drop(&mut self) {
        let mut connected = self.shared.envoy_rules.0.lock();
        connected.streams.entry(self.version).and_modify(|count| *count -= 1);
        connected.streams.retain(|_, count| *count > 0);
        drop(connected);
        // There is no runtime when the process ends.
        if tokio::runtime::Handle::try_current().is_ok() {
            self.follow_oldest();
        }
    }
}
