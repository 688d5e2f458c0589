//! Plugins that a control plane names. They have the same drivers as declared ones, for as long as
//! a stream claims them.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::OptionFuture};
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
    relayed: Relayed,
    shared: Arc<Shared>,
}

impl Plugins {
    pub(crate) fn claim(&self, name: &str, node: &str) -> Result<Claim, String> {
        let shared = self.shared.get().ok_or("the sidecar is still starting")?;
        let mut roster = shared.roster.lock();
        let key = roster.key(name, node);
        if roster.relayed.len() >= MAX_RELAYED && !roster.relayed.contains_key(&key) {
            return Err(format!("{name:?}: there are more than {MAX_RELAYED} remote modules"));
        }
        let demand = roster.relayed.entry(key.clone()).or_default();
        (demand.node, demand.claims) = (node.to_owned(), demand.claims + 1);
        let relayed =
            Relayed { key: key.clone(), name: name.into(), node: node.into(), url: String::new() };
        if !roster.inboxes.contains_key(&key) {
            let memory = Memory { relayed: Some(relayed.clone()), ..Memory::default() };
            let driver =
                Driver::new(key.clone(), shared.clone(), memory, None, roster.denied.clone());
            driver.spawn(roster.enrol(&key));
        }
        Ok(Claim { relayed, shared: shared.clone() })
    }

    /// That Envoy runs no plugin of ours under the name any more. Unless another of its streams
    /// claims one, it is forgotten, as is one that was once declared.
    pub(crate) fn give_up(&self, name: &str, node: &str) {
        let mut roster = self.setup.roster.lock();
        let key = roster.key(name, node);
        if roster.relayed.get(&key).is_none_or(|demand| demand.claims == 0) {
            roster.forget(&key);
        }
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
        &self.relayed.key
    }

    /// Not once the file has declared its name.
    pub(crate) fn is_in_force(&self) -> bool {
        self.shared.roster.lock().relayed.contains_key(self.key())
    }

    /// The first ends when the board reflects the wish, and the second within the wish's patience.
    pub(crate) fn pursue(
        &self,
        wish: Wish,
    ) -> (impl Future<Output = ()> + use<>, impl Future<Output = Verdict> + use<>) {
        let (roster, key, shared) =
            (self.shared.roster.lock(), self.key().to_owned(), self.shared.clone());
        let tell = |event| {
            OptionFuture::from(roster.relayed.contains_key(&key).then(|| roster.tell(&key, event)))
        };
        let relayed = Relayed { url: wish.url.clone(), ..self.relayed.clone() };
        let (settled, taken_in) =
            (tell(Event::Relayed(Box::new((relayed, wish)))), tell(Event::Tick));
        let verdict = settled.map(move |_| match shared.statuses.borrow().get(&key) {
            Some(status) if status.is_rejected => {
                Verdict::Rejected(status.error.clone().unwrap_or_default())
            }
            Some(status) if status.state == State::Ready => Verdict::Published,
            _ => Verdict::Failed,
        });
        (taken_in.map(drop), verdict)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(demand) = self.shared.roster.lock().relayed.get_mut(self.key()) {
            (demand.claims, demand.unclaimed_since) =
                (demand.claims.saturating_sub(1), Instant::now());
        }
    }
}

const MAX_RELAYED: usize = 1000;
