//! Plugins that a control plane names. They have the same drivers as declared ones, for as long as
//! a stream claims them.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, ready},
};
use tokio::{task::unconstrained, time::Instant};

use super::{
    Declaration, Failure, Plugins, Shared, Slot, State,
    driver::Driver,
    machine::Event,
    memory::{Memory, Relayed},
    roster::Roster,
};

/// What a control plane asks for.
#[derive(Clone, PartialEq)]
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

/// The names of the configuration file's plugins.
pub(crate) struct FileNames {
    pub(crate) declared: BTreeSet<String>,
    /// Those that have started, and those that were declared and are still served.
    pub(crate) served: BTreeSet<String>,
}

impl Plugins {
    pub(crate) fn claim(&self, name: &str, node: &str) -> Result<Claim, String> {
        let shared = self.shared.get().ok_or("the sidecar is still starting")?;
        let mut roster = shared.roster.lock();
        let key = roster.key(name, node);
        if !roster.relayed.contains_key(&key) && !roster.make_room() {
            return Err(format!("{name:?}: there are more than {MAX_RELAYED} remote modules"));
        }
        Ok(Claim::new(shared, &mut roster, key, name, node))
    }

    /// The plugin that a control plane has named for that Envoy before, if there is one.
    pub(crate) fn claim_again(&self, name: &str, node: &str) -> Option<Claim> {
        let shared = self.shared.get()?;
        let mut roster = shared.roster.lock();
        let key = roster.key(name, node);
        let is_known = roster.relayed.get(&key).is_some_and(|demand| !demand.is_released);
        is_known.then(|| Claim::new(shared, &mut roster, key, name, node))
    }

    /// Envoy has accepted another filter under the name. Unless another of its streams claims the
    /// plugin, it is forgotten, as is one that was once declared.
    pub(crate) fn give_up(&self, name: &str, node: &str) {
        let mut roster = self.setup.roster.lock();
        let key = roster.key(name, node);
        if roster.relayed.get(&key).is_none_or(|demand| demand.claims == 0) {
            roster.forget(&key);
        }
    }

    /// Envoy has no filter under the name any more. The plugin stays for a short while, since a
    /// control plane that has just restarted may not know all of its resources yet.
    pub(crate) fn release(&self, name: &str, node: &str) {
        let mut roster = self.setup.roster.lock();
        let key = roster.key(name, node);
        if let Some(demand) = roster.relayed.get_mut(&key) {
            demand.is_released = demand.claims == 0;
        }
    }

    /// The control plane has been reachable since that time.
    pub(crate) fn forget_unclaimed(&self, reachable_since: Instant) {
        let mut roster = self.setup.roster.lock();
        let idle = roster.relayed.iter().filter(|(_, demand)| {
            let limit = if demand.is_released { KEEP_RELEASED } else { KEEP_UNCLAIMED };
            demand.claims == 0 && demand.unclaimed_since.max(reachable_since).elapsed() >= limit
        });
        for key in idle.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            roster.forget(&key);
        }
    }

    pub(crate) fn is_declared(&self, name: &str) -> bool {
        self.setup.roster.lock().declared.contains(name)
    }

    pub(crate) fn file_names(&self) -> FileNames {
        let declared = self.setup.roster.lock().declared.clone();
        let statuses = self.setup.statuses.borrow();
        let served = statuses.iter().filter(|(_, status)| !status.relayed);
        FileNames { declared, served: served.map(|(name, _)| name.clone()).collect() }
    }
}

impl Roster {
    /// Whether there may be one more relayed plugin. Those of an Envoy that has gone must not keep
    /// its successor's out, so they do not count, but there is a limit to them too.
    fn make_room(&mut self) -> bool {
        if self.relayed.len() < MAX_RELAYED {
            return true;
        }
        let unclaimed = || self.relayed.iter().filter(|(_, demand)| demand.claims == 0);
        if self.relayed.len() - unclaimed().count() >= MAX_RELAYED {
            return false;
        }
        if self.relayed.len() >= 2 * MAX_RELAYED
            && let Some((oldest, _)) = unclaimed().min_by_key(|(_, it)| it.unclaimed_since)
        {
            self.forget(&oldest.clone());
        }
        true
    }
}

impl Claim {
    fn new(shared: &Arc<Shared>, roster: &mut Roster, key: String, name: &str, node: &str) -> Self {
        let demand = roster.relayed.entry(key.clone()).or_default();
        (demand.node, demand.is_released) = (node.to_owned(), false);
        demand.claims += 1;
        let relayed =
            Relayed { key: key.clone(), name: name.into(), node: node.into(), url: String::new() };
        if !roster.inboxes.contains_key(&key) {
            let memory = Memory { relayed: Some(relayed.clone()), ..Memory::default() };
            let driver =
                Driver::new(key.clone(), shared.clone(), memory, None, roster.denied.clone());
            driver.spawn(roster.enrol(&key));
        }
        Self { relayed, shared: shared.clone() }
    }

    /// The plugin's name on the board and in the status.
    pub(crate) fn key(&self) -> &str {
        &self.relayed.key
    }

    /// Not once the file has declared its name.
    pub(crate) fn is_in_force(&self) -> bool {
        self.shared.roster.lock().relayed.contains_key(self.key())
    }

    pub(crate) fn was_last_told(&self, wish: &Wish) -> bool {
        let roster = self.shared.roster.lock();
        let told = roster.relayed.get(self.key()).and_then(|demand| demand.told.as_ref());
        told.is_some_and(|(last, _)| last == wish)
    }

    /// Ends when the board reflects the wish. The future that it gives ends within the wish's patience.
    ///
    /// A plugin is told one wish at a time, so a flood of pushes cannot pile up in its inbox. A wish
    /// whose future is dropped while it waits is never told.
    #[expect(clippy::async_yields_async, reason = "the caller awaits the two steps apart")]
    pub(crate) fn pursue(
        &self,
        wish: Wish,
    ) -> impl Future<Output = impl Future<Output = Verdict> + use<>> + use<> {
        let (shared, key) = (self.shared.clone(), self.key().to_owned());
        let relayed = Relayed { url: wish.url.clone(), ..self.relayed.clone() };
        // At once if it can be, since the stream may end right after its push.
        let mut step = tell_unless_busy(&shared, &relayed, &wish);
        async move {
            loop {
                let (taken_in, settled) = step;
                taken_in.await;
                match settled {
                    Some(settled) => return settled.map(move |()| verdict(&shared, &key)),
                    None => step = tell_unless_busy(&shared, &relayed, &wish),
                }
            }
        }
    }

    /// By the plugin's status now.
    pub(crate) fn verdict(&self) -> Verdict {
        verdict(&self.shared, self.key())
    }
}

/// The first future ends when the board reflects the last wish that was told. The second is `None`
/// if that is an earlier wish, and otherwise ends with the first attempt at this one.
fn tell_unless_busy(
    shared: &Shared,
    relayed: &Relayed,
    wish: &Wish,
) -> (BoxFuture<'static, ()>, Option<BoxFuture<'static, ()>>) {
    let (mut roster, key) = (shared.roster.lock(), &relayed.key);
    let Some(demand) = roster.relayed.get(key) else {
        return (ready(()).boxed(), Some(ready(()).boxed()));
    };
    if let Some((_, earlier)) = &demand.told
        && unconstrained(earlier.clone()).now_or_never().is_none()
    {
        return (earlier.clone().boxed(), None);
    }
    let settled = roster.tell(key, Event::Relayed(Box::new((relayed.clone(), wish.clone()))));
    let taken_in = roster.tell(key, Event::Tick).boxed().shared();
    roster.relayed.entry(key.clone()).or_default().told = Some((wish.clone(), taken_in.clone()));
    (taken_in.boxed(), Some(settled.boxed()))
}

fn verdict(shared: &Shared, key: &str) -> Verdict {
    match shared.statuses.borrow().get(key) {
        Some(status) if status.is_rejected => {
            Verdict::Rejected(status.error.clone().unwrap_or_default())
        }
        Some(status) if status.state == State::Ready => Verdict::Published,
        _ => Verdict::Failed,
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
const KEEP_RELEASED: Duration = Duration::from_secs(30);
const KEEP_UNCLAIMED: Duration = Duration::from_secs(300);
