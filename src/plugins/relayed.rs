//! Plugins that a control plane names. They have the same drivers as declared ones, for as long as
//! a stream claims them.

use std::{sync::Arc, time::Duration};

use larder_cache::Digest;
use tokio::time::Instant;

use super::{
    Declaration, Failure, Plugins, Shared, Slot, State,
    driver::Driver,
    machine::Event,
    memory::{Memory, Relayed},
};

/// What a control plane asks for.
pub(crate) struct Wish {
    /// The filter's name in Envoy.
    pub(crate) name: String,
    /// Safe to show, even if it does not parse.
    pub(crate) url: String,
    pub(crate) slot: Slot,
    /// An error is why no attempt could succeed.
    pub(crate) declaration: Result<Arc<Declaration>, Failure>,
}

/// How the first attempt at a wish has ended.
pub(crate) enum Verdict {
    Published,
    Failed,
    /// Envoy has refused this very version before, in these words.
    Rejected(String),
}

/// One stream's use of a plugin. When it is dropped the plugin stays, since Envoy may be back.
pub(crate) struct Claim {
    key: String,
    shared: Arc<Shared>,
}

impl Plugins {
    pub(crate) fn claim(&self, name: &str, node: &str) -> Result<Claim, String> {
        let shared = self.shared.get().ok_or("the sidecar is still starting")?;
        let mut roster = shared.roster.lock();
        // Two Envoys may be told different things under one name.
        let own = format!("{name}@{}", &Digest::of(node).hex()[..8]);
        let is_taken = roster.declared.contains(name)
            || roster.relayed.get(name).is_some_and(|it| it.claims > 0 && it.node != node);
        let key = if is_taken || roster.relayed.contains_key(&own) { own } else { name.to_owned() };
        if roster.relayed.len() >= MAX_RELAYED && !roster.relayed.contains_key(&key) {
            return Err(format!("{name:?}: there are more than {MAX_RELAYED} remote modules"));
        }
        let demand = roster.relayed.entry(key.clone()).or_default();
        (demand.node, demand.claims) = (node.to_owned(), demand.claims + 1);
        if !roster.inboxes.contains_key(&key) {
            let relayed =
                Some(Relayed { key: key.clone(), name: name.to_owned(), url: String::new() });
            let memory = Memory { relayed, ..Memory::default() };
            let driver =
                Driver::new(key.clone(), shared.clone(), memory, None, roster.denied.clone());
            tokio::spawn(driver.serve(roster.enrol(&key)));
        }
        Ok(Claim { key, shared: shared.clone() })
    }

    pub(crate) fn forget_unclaimed(&self, for_at_least: Duration) {
        let mut roster = self.setup.roster.lock();
        let idle = roster.relayed.iter().filter(|(_, demand)| {
            demand.claims == 0 && demand.unclaimed_since.elapsed() >= for_at_least
        });
        for key in idle.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            roster.forget(&key);
        }
    }

    pub(crate) fn is_declared(&self, name: &str) -> bool {
        self.setup.roster.lock().declared.contains(name)
    }

    /// Whether it is declared, or was and is still served.
    pub(crate) fn is_from_file(&self, name: &str) -> bool {
        self.setup.statuses.borrow().get(name).is_some_and(|status| !status.relayed)
    }
}

impl Claim {
    /// The plugin's name on the board and in the status.
    pub(crate) fn key(&self) -> &str {
        &self.key
    }

    /// The wish is in force before this returns. The answer comes within its patience.
    pub(crate) fn pursue(&self, wish: Wish) -> impl Future<Output = Verdict> + use<> {
        let (roster, key, shared) =
            (self.shared.roster.lock(), self.key.clone(), self.shared.clone());
        let is_ours = roster.relayed.contains_key(&key);
        let told = is_ours.then(|| roster.tell(&key, Event::Relayed(key.clone(), Box::new(wish))));
        async move {
            futures_util::future::OptionFuture::from(told).await;
            match shared.statuses.borrow().get(&key) {
                Some(status) if status.is_rejected => {
                    Verdict::Rejected(status.error.clone().unwrap_or_default())
                }
                Some(status) if status.state == State::Ready => Verdict::Published,
                _ => Verdict::Failed,
            }
        }
    }

    /// Envoy no longer runs it, so it is forgotten unless another stream claims it.
    pub(crate) fn give_up(self) {
        let mut roster = self.shared.roster.lock();
        if roster.relayed.get(&self.key).is_some_and(|demand| demand.claims == 1) {
            roster.forget(&self.key);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(demand) = self.shared.roster.lock().relayed.get_mut(&self.key) {
            (demand.claims, demand.unclaimed_since) =
                (demand.claims.saturating_sub(1), Instant::now());
        }
    }
}

const MAX_RELAYED: usize = 1000;
