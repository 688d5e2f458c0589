//! Which plugins have a reconciler, and who wants each: the configuration file, or relayed streams.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use larder_cache::{Digest, DigestPrefix};
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

use super::{
    commands::{Command, Message},
    subscription_table::SubscriptionTable,
};
use crate::{machine::Event, model::RelayedSpec};

/// All messages are sent under this table's lock, so none is lost to a reconciler that is ending.
#[derive(Default)]
pub(crate) struct PluginTable {
    pub(crate) inboxes: BTreeMap<String, mpsc::UnboundedSender<Message>>,
    pub(crate) declared: BTreeSet<String>,
    pub(crate) relayed: BTreeMap<String, RelayRefs>,
    pub(crate) denied: Arc<[DigestPrefix]>,
    pub(crate) subscriptions: SubscriptionTable,
}

/// Counts the streams that use a relayed plugin.
pub(crate) struct RelayRefs {
    /// The node id of the Envoy that the plugin is for.
    pub(crate) node: String,
    pub(crate) handles: usize,
    pub(crate) unused_since: Instant,
    /// Whether Envoy has unsubscribed, or the control plane has removed the plugin.
    pub(crate) is_unsubscribed: bool,
    /// The last spec that the reconciler was sent, and a future that ends once it has been handled.
    pub(crate) last_spec: Option<(RelayedSpec, Shared<BoxFuture<'static, ()>>)>,
}

impl Default for RelayRefs {
    fn default() -> Self {
        Self {
            node: String::new(),
            handles: 0,
            unused_since: Instant::now(),
            is_unsubscribed: false,
            last_spec: None,
        }
    }
}

impl PluginTable {
    /// The future ends once the status reflects the event.
    pub(crate) fn notify(&self, name: &str, event: Event) -> impl Future<Output = ()> + use<> {
        self.send_command(name, Command::Event(event)).map(drop)
    }

    /// The future ends once the status reflects the command, or with the reason why it was refused.
    pub(crate) fn send_command(
        &self,
        name: &str,
        command: Command,
    ) -> impl Future<Output = Result<(), String>> + use<> {
        let (reply, answer) = oneshot::channel();
        self.send(name, Message::Command(Box::new(command), reply));
        async { answer.await.unwrap_or_else(|_| Err("the plugin has been forgotten".into())) }
    }

    /// Wakes the plugin's reconciler after a change of its subscriptions. Changes that it has not
    /// read yet share one event, so that a stream that comes and goes cannot flood it.
    pub(crate) fn on_subscription_change(&mut self, name: &str) {
        if self.inboxes.contains_key(name) && self.subscriptions.mark_unread(name) {
            drop(self.notify(name, Event::Tick));
        }
    }

    pub(crate) fn register(&mut self, name: &str) -> mpsc::UnboundedReceiver<Message> {
        let (sender, inbox) = mpsc::unbounded_channel();
        self.inboxes.insert(name.to_owned(), sender);
        inbox
    }

    /// Removes a forgotten plugin, unless it is wanted again by now. Returns whether it was
    /// removed.
    pub(crate) fn unregister(&mut self, name: &str) -> bool {
        let is_wanted = self.declared.contains(name) || self.relayed.contains_key(name);
        self.subscriptions.mark_read(name);
        !is_wanted && self.inboxes.remove(name).is_some()
    }

    pub(crate) fn forget(&mut self, name: &str) {
        self.relayed.remove(name);
        self.send(name, Message::Forget);
    }

    fn send(&self, name: &str, message: Message) {
        if let Some(inbox) = self.inboxes.get(name) {
            let _ = inbox.send(message);
        }
    }

    /// The name in the status for the filter `name` of the Envoy `node`. It gets a suffix if the
    /// name is taken, because two Envoys may be sent different plugins under one name.
    pub(crate) fn key(&self, name: &str, node: &str) -> String {
        let own = format!("{name}@{}", &Digest::of(node).hex()[..8]);
        let is_taken = self.declared.contains(name)
            || self.relayed.get(name).is_some_and(|it| it.node != node);
        if is_taken || self.relayed.contains_key(&own) { own } else { name.to_owned() }
    }
}
