//! Plugins that a control plane names. Each has a reconciler, like a declared plugin, for as long
//! as a stream holds a handle to it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, ready},
};
use tokio::{task::unconstrained, time::Instant};

use super::Plugins;
use crate::{
    machine::Event,
    model::{RelayOrigin, RelayedSpec, SavedState, State},
    reconciler::{PluginTable, ReconcileContext, Reconciler},
};

/// How the first attempt at a spec has ended.
pub enum AttemptOutcome {
    /// The wanted version is published.
    Published,
    /// The wanted version cannot run.
    Failed,
    /// Envoy has rejected this very version before, with this message.
    Rejected(String),
}

/// One stream's reference to a relayed plugin. The plugin outlasts its last handle for a while,
/// because Envoy may reconnect.
pub struct PluginHandle {
    origin: RelayOrigin,
    context: Arc<ReconcileContext>,
}

/// The names of the configuration file's plugins.
pub struct DeclaredNames {
    /// The plugins that the file declares now.
    pub declared: BTreeSet<String>,
    /// The declared plugins that have started, and removed ones that are still served.
    pub served: BTreeSet<String>,
}

impl Plugins {
    /// Returns a handle to the filter `name` of the Envoy `node`, and starts its reconciler if need
    /// be.
    pub fn acquire(&self, name: &str, node: &str) -> Result<PluginHandle, String> {
        let context = self.context.get().ok_or("the sidecar is still starting")?;
        let mut table = context.table.lock();
        let key = table.key(name, node);
        if !table.relayed.contains_key(&key) && !table.make_room() {
            return Err(format!("{name:?}: there are more than {MAX_RELAYED} remote modules"));
        }
        Ok(PluginHandle::new(context, &mut table, key, name, node))
    }

    /// Like [`Self::acquire`], but only if a control plane has named this plugin for this Envoy
    /// before.
    pub fn acquire_existing(&self, name: &str, node: &str) -> Option<PluginHandle> {
        let context = self.context.get()?;
        let mut table = context.table.lock();
        let key = table.key(name, node);
        let is_known = table.relayed.get(&key).is_some_and(|refs| !refs.is_unsubscribed);
        is_known.then(|| PluginHandle::new(context, &mut table, key, name, node))
    }

    /// Call this when Envoy has accepted another kind of filter under the name. The plugin is
    /// forgotten unless another stream has a handle to it.
    pub fn forget_if_unused(&self, name: &str, node: &str) {
        let mut table = self.startup.table.lock();
        let key = table.key(name, node);
        if table.relayed.get(&key).is_none_or(|refs| refs.handles == 0) {
            table.forget(&key);
        }
    }

    /// Call this when Envoy has no filter under the name any more. The plugin stays for a short
    /// while, because a control plane that has just restarted may not know all of its resources
    /// yet.
    pub fn mark_unsubscribed(&self, name: &str, node: &str) {
        let mut table = self.startup.table.lock();
        let key = table.key(name, node);
        if let Some(refs) = table.relayed.get_mut(&key) {
            refs.is_unsubscribed = refs.handles == 0;
        }
    }

    /// Forgets the plugins that no stream has used for long enough. Only the time since the control
    /// plane became reachable counts.
    pub fn forget_unused(&self, reachable_since: Instant) {
        let mut table = self.startup.table.lock();
        let idle = table.relayed.iter().filter(|(_, refs)| {
            let limit = if refs.is_unsubscribed { KEEP_UNSUBSCRIBED } else { KEEP_UNUSED };
            refs.handles == 0 && refs.unused_since.max(reachable_since).elapsed() >= limit
        });
        for key in idle.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            table.forget(&key);
        }
    }

    /// Whether the configuration file declares this name.
    pub fn is_declared(&self, name: &str) -> bool {
        self.startup.table.lock().declared.contains(name)
    }

    /// The names that a control plane's plugins cannot take.
    pub fn declared_names(&self) -> DeclaredNames {
        let declared = self.startup.table.lock().declared.clone();
        let statuses = self.startup.statuses.borrow();
        let served = statuses.iter().filter(|(_, status)| !status.relayed);
        DeclaredNames { declared, served: served.map(|(name, _)| name.clone()).collect() }
    }
}

impl PluginTable {
    /// Whether another relayed plugin may be added. The plugins of an Envoy that has gone must not
    /// keep out those of its successor, so unused plugins have a separate limit.
    fn make_room(&mut self) -> bool {
        if self.relayed.len() < MAX_RELAYED {
            return true;
        }
        let unused = || self.relayed.iter().filter(|(_, refs)| refs.handles == 0);
        if self.relayed.len() - unused().count() >= MAX_RELAYED {
            return false;
        }
        if self.relayed.len() >= 2 * MAX_RELAYED
            && let Some((oldest, _)) = unused().min_by_key(|(_, it)| it.unused_since)
        {
            self.forget(&oldest.clone());
        }
        true
    }
}

impl PluginHandle {
    fn new(
        context: &Arc<ReconcileContext>,
        table: &mut PluginTable,
        key: String,
        name: &str,
        node: &str,
    ) -> Self {
        let refs = table.relayed.entry(key.clone()).or_default();
        (refs.node, refs.is_unsubscribed) = (node.to_owned(), false);
        refs.handles += 1;
        let origin = RelayOrigin {
            key: key.clone(),
            name: name.into(),
            node: node.into(),
            url: String::new(),
        };
        if !table.inboxes.contains_key(&key) {
            let saved_state = SavedState { relayed: Some(origin.clone()), ..SavedState::default() };
            let reconciler = Reconciler::new(
                key.clone(),
                context.clone(),
                saved_state,
                None,
                table.denied.clone(),
            );
            reconciler.spawn(table.register(&key));
        }
        Self { origin, context: context.clone() }
    }

    /// The plugin's name in the status, and its key in the [`Delivery`](crate::Delivery).
    pub fn key(&self) -> &str {
        &self.origin.key
    }

    /// This turns false once the configuration file declares the name.
    pub fn is_relayed(&self) -> bool {
        self.context.table.lock().relayed.contains_key(self.key())
    }

    /// Whether this is the last spec that the plugin was sent.
    pub fn has_spec(&self, spec: &RelayedSpec) -> bool {
        let table = self.context.table.lock();
        let last_spec = table.relayed.get(self.key()).and_then(|refs| refs.last_spec.as_ref());
        last_spec.is_some_and(|(last, _)| last == spec)
    }

    /// Sends the spec to the plugin. The outer future ends once the publication reflects the spec.
    /// The inner one ends when the first attempt has finished or timed out.
    ///
    /// A plugin is sent one spec at a time, so a flood of pushes cannot pile up in its inbox. A
    /// spec is never sent if its future is dropped while it waits.
    #[expect(clippy::async_yields_async, reason = "the caller awaits the two steps apart")]
    pub fn apply(
        &self,
        spec: RelayedSpec,
    ) -> impl Future<Output = impl Future<Output = AttemptOutcome> + use<>> + use<> {
        let (context, key) = (self.context.clone(), self.key().to_owned());
        let origin = RelayOrigin { url: spec.url.clone(), ..self.origin.clone() };
        // The spec is sent at once if possible, because the stream may end right after its push.
        let mut step = send_unless_busy(&context, &origin, &spec);
        async move {
            loop {
                let (handled, attempted) = step;
                handled.await;
                match attempted {
                    Some(attempted) => return attempted.map(move |()| outcome(&context, &key)),
                    None => step = send_unless_busy(&context, &origin, &spec),
                }
            }
        }
    }

    /// The outcome that the plugin's status shows now.
    pub fn outcome(&self) -> AttemptOutcome {
        outcome(&self.context, self.key())
    }
}

/// Sends the spec to the reconciler, unless an earlier one is still unhandled. The first future
/// ends when the last spec that was sent has been handled. The second is `None` if this spec was
/// not sent, and otherwise ends with the first attempt at it.
fn send_unless_busy(
    context: &ReconcileContext,
    origin: &RelayOrigin,
    spec: &RelayedSpec,
) -> (BoxFuture<'static, ()>, Option<BoxFuture<'static, ()>>) {
    let (mut table, key) = (context.table.lock(), &origin.key);
    let Some(refs) = table.relayed.get(key) else {
        return (ready(()).boxed(), Some(ready(()).boxed()));
    };
    if let Some((_, earlier)) = &refs.last_spec
        && unconstrained(earlier.clone()).now_or_never().is_none()
    {
        return (earlier.clone().boxed(), None);
    }
    let attempted = table.notify(key, Event::Relayed(Box::new((origin.clone(), spec.clone()))));
    let handled = table.notify(key, Event::Tick).boxed().shared();
    table.relayed.entry(key.clone()).or_default().last_spec = Some((spec.clone(), handled.clone()));
    (handled.boxed(), Some(attempted.boxed()))
}

fn outcome(context: &ReconcileContext, key: &str) -> AttemptOutcome {
    match context.statuses.borrow().get(key) {
        Some(status) if status.is_nacked => {
            AttemptOutcome::Rejected(status.error.clone().unwrap_or_default())
        }
        Some(status) if status.state == State::Ready => AttemptOutcome::Published,
        _ => AttemptOutcome::Failed,
    }
}

impl Drop for PluginHandle {
    fn drop(&mut self) {
        if let Some(refs) = self.context.table.lock().relayed.get_mut(self.key()) {
            (refs.handles, refs.unused_since) = (refs.handles.saturating_sub(1), Instant::now());
        }
    }
}

const MAX_RELAYED: usize = 1000;
const KEEP_UNSUBSCRIBED: Duration = Duration::from_secs(30);
const KEEP_UNUSED: Duration = Duration::from_secs(300);
