//! Which plugins have a driver, and who wants each: the configuration file, or relayed streams.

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
    Wish,
    driver::{Message, Request},
    machine::Event,
    proxies::ProxyTable,
};

/// All messages are sent under its lock, so none is lost to a driver that is retiring.
#[derive(Default)]
pub(super) struct Roster {
    pub(super) inboxes: BTreeMap<String, mpsc::UnboundedSender<Message>>,
    pub(super) declared: BTreeSet<String>,
    pub(super) relayed: BTreeMap<String, Demand>,
    pub(super) denied: Arc<[DigestPrefix]>,
    pub(super) proxies: ProxyTable,
}

pub(super) struct Demand {
    /// The id of the Envoy that it is for.
    pub(super) node: String,
    pub(super) claims: usize,
    pub(super) unclaimed_since: Instant,
    /// Envoy has unsubscribed, or the control plane has removed it.
    pub(super) is_released: bool,
    /// The last wish that the plugin was told, and a future that ends once the board reflects it.
    pub(super) told: Option<(Wish, Shared<BoxFuture<'static, ()>>)>,
}

impl Default for Demand {
    fn default() -> Self {
        Self {
            node: String::new(),
            claims: 0,
            unclaimed_since: Instant::now(),
            is_released: false,
            told: None,
        }
    }
}

impl Roster {
    /// The future ends once the status reflects the event.
    pub(super) fn tell(&self, name: &str, event: Event) -> impl Future<Output = ()> + use<> {
        self.ask(name, Request::Event(event)).map(drop)
    }

    /// An error is why the request was refused.
    pub(super) fn ask(
        &self,
        name: &str,
        request: Request,
    ) -> impl Future<Output = Result<(), String>> + use<> {
        let (reply, answer) = oneshot::channel();
        self.send(name, Message::Request(request, reply));
        async { answer.await.unwrap_or_else(|_| Err("the plugin has been forgotten".into())) }
    }

    pub(super) fn enrol(&mut self, name: &str) -> mpsc::UnboundedReceiver<Message> {
        let (sender, inbox) = mpsc::unbounded_channel();
        self.inboxes.insert(name.to_owned(), sender);
        inbox
    }

    /// Takes a forgotten plugin off, unless it is wanted again by now.
    pub(super) fn retire(&mut self, name: &str) -> bool {
        let is_wanted = self.declared.contains(name) || self.relayed.contains_key(name);
        self.proxies.retire(name);
        !is_wanted && self.inboxes.remove(name).is_some()
    }

    pub(super) fn forget(&mut self, name: &str) {
        self.relayed.remove(name);
        self.send(name, Message::Forget);
    }

    fn send(&self, name: &str, message: Message) {
        if let Some(inbox) = self.inboxes.get(name) {
            let _ = inbox.send(message);
        }
    }

    /// What a filter of that Envoy is called in the status. Two may be told different things
    /// under one name.
    pub(super) fn key(&self, name: &str, node: &str) -> String {
        let own = format!("{name}@{}", &Digest::of(node).hex()[..8]);
        let is_taken = self.declared.contains(name)
            || self.relayed.get(name).is_some_and(|it| it.node != node);
        if is_taken || self.relayed.contains_key(&own) { own } else { name.to_owned() }
    }
}
