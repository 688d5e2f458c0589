//! Brings the board to one stream from Envoy, and takes Envoy's answers back to the plugins.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;
use tonic::Status;

use super::protocol::{Ask, Variant};
use crate::{
    envoy::{Resource, version_info},
    plugins::{ConnectedEnvoy, Loaded, Node, Plugins, Subscription},
    words::shortened,
};

pub(super) struct Courier {
    variant: Variant,
    plugins: Arc<Plugins>,
    /// `None` until the stream's first request.
    node: Option<(Arc<Node>, Option<ConnectedEnvoy>)>,
    /// The names that the stream wants.
    filters: BTreeMap<String, Filter>,
    /// Newest first.
    unanswered: VecDeque<Parcel>,
    /// Envoy may answer only the last of several responses, so each gets time for its own answer.
    quiet_until: Option<Instant>,
    sent: u64,
}

/// What the stream knows of one of Envoy's filters.
#[derive(Default)]
struct Filter {
    last_sent: Option<Arc<Resource>>,
    loaded: Loaded,
    /// `None` while the name stands for no plugin of ours.
    subscription: Option<Subscription>,
}

struct Parcel {
    nonce: String,
    /// Its name on the board, and what was sent. `None` for a control plane's own response.
    plugin: Option<(String, Arc<Resource>)>,
}

/// A resource to send.
pub(super) struct Update {
    pub(super) resource: Arc<Resource>,
    pub(super) version_info: String,
    pub(super) nonce: String,
}

/// What a request is the first answer to.
pub(super) enum Answered {
    Nothing,
    Plugin(String),
    /// What a control plane's response had besides plugins.
    Rest,
}

impl Courier {
    pub(super) fn new(variant: Variant, plugins: Arc<Plugins>) -> Self {
        let (node, filters, unanswered, quiet_until) = Default::default();
        Self { variant, plugins, node, filters, unanswered, quiet_until, sent: 0 }
    }

    /// Call it with each request, of any type. Envoy may name its node only in the first.
    pub(super) fn read_node(&mut self, request: &[u8]) -> Result<(), prost::DecodeError> {
        if self.node.is_none() {
            let node = self.variant.read_node(request)?;
            let connected = self.plugins.connect(&node);
            self.node = Some((Arc::new(node), connected));
        }
        Ok(())
    }

    pub(super) fn node(&self) -> Arc<Node> {
        self.node.as_ref().map(|(node, _)| node.clone()).unwrap_or_default()
    }

    /// The next thing to send. `key_of` says which plugin a name stands for, if any.
    pub(super) fn news(
        &mut self,
        key_of: impl Fn(&str) -> Option<String>,
        is_withheld: impl Fn(&Resource) -> bool,
    ) -> Option<Update> {
        let node = self.node();
        for (name, filter) in &mut self.filters {
            let key = key_of(name);
            if filter.subscription.as_ref().map(Subscription::plugin) != key.as_deref() {
                filter.subscription =
                    key.map(|key| self.plugins.subscribe(key, node.clone(), filter.loaded));
            }
        }
        self.quiet_until.take_if(|until| *until <= Instant::now());
        if self.quiet_until.is_some() || self.plugins.is_checking_again() {
            return None;
        }
        let board = self.plugins.board().borrow();
        let (key, resource) = self.filters.values_mut().find_map(|filter| {
            let key = filter.subscription.as_ref()?.plugin();
            let current =
                board.get(key).filter(|it| !is_withheld(it) && !filter.keeps_its_own(it))?;
            let last_sent = filter.last_sent.replace(current.clone());
            let is_news = last_sent.is_none_or(|sent| sent.differs_from(current));
            is_news.then(|| (key.to_owned(), current.clone()))
        })?;
        drop(board);
        self.sent += 1;
        let nonce = format!("larder-{}", self.sent);
        self.await_answer(nonce.clone(), Some((key, resource.clone())));
        // In delta, Envoy keeps a version for each name.
        let others = self.filters.iter().filter(|_| self.variant == Variant::World);
        let others = others.filter_map(|(name, filter)| Some((name, filter.loaded.label()?)));
        let version_info = version_info::of(&resource, others);
        Some(Update { resource, version_info, nonce })
    }

    pub(super) fn await_answer(&mut self, nonce: String, plugin: Option<(String, Arc<Resource>)>) {
        self.unanswered.truncate(MAX_UNANSWERED);
        self.unanswered.push_front(Parcel { nonce, plugin });
        self.quiet_until = Some(Instant::now() + PATIENCE);
    }

    pub(super) fn awaits(&self, nonce: &str) -> bool {
        self.unanswered.iter().any(|parcel| parcel.nonce == nonce)
    }

    /// When there may be news though nothing has happened.
    pub(super) fn quiet_until(&self) -> Option<Instant> {
        self.quiet_until
    }

    /// An answer also settles all that was sent before.
    pub(super) fn hear(&mut self, ask: &Ask) -> Result<Answered, Status> {
        self.filters.retain(|name, _| match &ask.dropped {
            Some(dropped) => !dropped.contains(name),
            None => ask.names.contains(name),
        });
        // Later on, a name is new because Envoy has just made a filter for it.
        let is_first = self.filters.is_empty() && ask.nonce.is_empty() && self.sent == 0;
        for name in &ask.names {
            let label = is_first.then(|| version_info::label_of(ask.version_of(name), name));
            let loaded = label.flatten().map_or(Loaded::Nothing, Loaded::Version);
            let filter = self.filters.entry(name.clone());
            let filter = filter.or_insert(Filter { loaded, ..Filter::default() });
            // In delta, what Envoy names is sent even if it says that it has it. It ignores a repeat.
            filter.last_sent.take_if(|_| ask.dropped.is_some());
        }
        if self.filters.len() > MAX_SUBSCRIPTIONS {
            return Err(Status::resource_exhausted(format!("more than {MAX_SUBSCRIPTIONS} names")));
        }
        // A nonce is repeated when only the subscriptions change, so its first answer counts.
        let place = self.unanswered.iter().position(|parcel| parcel.nonce == ask.nonce);
        let Some(parcel) = place.and_then(|place| self.unanswered.split_off(place).pop_front())
        else {
            return Ok(Answered::Nothing);
        };
        self.quiet_until.take_if(|_| self.unanswered.is_empty());
        let Some((key, resource)) = parcel.plugin else { return Ok(Answered::Rest) };
        let name = resource.name.clone();
        match &ask.refusal {
            Some(refusal) => {
                self.plugins.on_nack(&key, resource, self.node(), shortened(&refusal.message));
            }
            None => {
                self.plugins.on_ack(&key, &resource);
                self.set_loaded(&name, resource.label.map_or(Loaded::StandIn, Loaded::Version));
            }
        }
        Ok(Answered::Plugin(name))
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        self.filters.keys()
    }

    pub(super) fn wants(&self, name: &str) -> bool {
        self.filters.contains_key(name)
    }

    /// Has a name's resource sent once more.
    pub(super) fn repeat(&mut self, name: &str) {
        self.filters.get_mut(name).map(|filter| filter.last_sent.take());
    }

    pub(super) fn set_loaded(&mut self, name: &str, loaded: Loaded) {
        if let Some(filter) = self.filters.get_mut(name) {
            filter.loaded = loaded;
            filter.subscription.iter().for_each(|subscription| subscription.set(loaded));
        }
    }

    /// Whether Envoy has answered what the board has for it now, or is not to get that.
    pub(super) fn has_delivered(&self, name: &str, key: &str) -> bool {
        let board = self.plugins.board().borrow();
        self.filters.get(name).zip(board.get(key)).is_some_and(|(filter, current)| {
            filter.keeps_its_own(current)
                || filter.last_sent.as_ref().is_some_and(|sent| !sent.differs_from(current))
        }) && self.unanswered.iter().flat_map(|parcel| &parcel.plugin).all(|(own, _)| own != key)
    }
}

impl Filter {
    fn keeps_its_own(&self, offered: &Resource) -> bool {
        self.loaded.label().is_some_and(|running| offered.leaves_alone(running))
    }
}

const PATIENCE: Duration = Duration::from_secs(2);
const MAX_UNANSWERED: usize = 64;
const MAX_SUBSCRIPTIONS: usize = 10_000;
