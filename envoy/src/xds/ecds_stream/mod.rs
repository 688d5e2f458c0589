//! Brings the board to one stream from Envoy, and takes Envoy's answers back to the plugins.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use tokio::{sync::watch, time::Instant};
use tonic::Status;

use super::{
    protocol::{Ask, Variant},
    send_queue::{Position, Priority, SendQueue},
};
use crate::{
    envoy::{
        Resource, Resources,
        version_info::{self, Labels},
    },
    plugins::{ConnectedEnvoy, Loaded, Node, Plugins, Subscription},
    words::shortened,
};

pub(super) struct Courier {
    variant: Variant,
    plugins: Arc<Plugins>,
    board: watch::Receiver<Resources>,
    /// `None` until the stream's first request.
    node: Option<(Arc<Node>, Option<ConnectedEnvoy>)>,
    /// The names that the stream wants.
    filters: BTreeMap<String, Filter>,
    /// State-of-the-world: the names of the last request, which every ACK repeats.
    last_names: Vec<String>,
    queue: SendQueue,
    /// Newest first.
    unanswered: VecDeque<Parcel>,
    /// Envoy may answer only the last of several responses, so each gets time for its own answer.
    quiet_until: Option<Instant>,
    /// The numbers of the last response, and of the last one that Envoy has answered.
    sent: u64,
    answered: u64,
    /// Whether a version string has left labels out since the last that had them all.
    lacks_labels: bool,
    /// When the next response may have more labels than [`FEW_LABELS`].
    all_labels_at: Option<Instant>,
}

/// What the stream knows of one of Envoy's filters.
#[derive(Default)]
struct Filter {
    last_sent: Option<Arc<Resource>>,
    /// The number of the response that it was last in.
    sent_in: u64,
    loaded: Loaded,
    /// `None` while the name stands for no plugin of ours.
    subscription: Option<Subscription>,
    offer: Offer,
    position: Option<Position>,
    /// Whether the board has something that may take the place of what Envoy runs.
    is_on_board: bool,
    /// Envoy has rejected a response with several repeats, and only a response each can tell which.
    is_sent_alone: bool,
}

/// Which of a plugin's resources a filter may get.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Offer {
    #[default]
    All,
    /// Envoy may have another filter there. It keeps that after a NACK, and needs no stand-in.
    NoStandInAfterNack,
    /// Only what replaces a version that Envoy says it runs.
    Replacements,
}

struct Parcel {
    number: u64,
    nonce: String,
    /// What was sent, with each name on the board. `None` for a control plane's own response.
    plugins: Option<Vec<(String, Arc<Resource>)>>,
}

/// A response to send. It has one resource, so that a NACK is about one plugin, or only repeats.
pub(super) struct Update {
    pub(super) resources: Vec<Arc<Resource>>,
    pub(super) version_info: String,
    pub(super) nonce: String,
}

/// What a request has changed.
pub(super) struct Changes {
    pub(super) added: Vec<String>,
    pub(super) dropped: Vec<String>,
    pub(super) answered: Answered,
}

/// What a request is the first answer to.
pub(super) enum Answered {
    Nothing,
    /// The response with that number, which had these plugins.
    Plugins(u64, Vec<String>),
    /// What a control plane's response had besides plugins.
    Rest,
}

impl Courier {
    pub(super) fn new(variant: Variant, plugins: Arc<Plugins>) -> Self {
        Self {
            variant,
            board: plugins.board().subscribe(),
            plugins,
            node: None,
            filters: BTreeMap::new(),
            last_names: Vec::new(),
            queue: SendQueue::default(),
            unanswered: VecDeque::new(),
            quiet_until: None,
            sent: 0,
            answered: 0,
            lacks_labels: false,
            all_labels_at: None,
        }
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

    /// Says which plugin a name stands for, if any.
    pub(super) fn assign(&mut self, name: &str, key: Option<&str>, offer: Offer) {
        let (node, plugins) = (self.node(), self.plugins.clone());
        self.edit(name, |filter| {
            filter.offer = offer;
            if filter.subscription.as_ref().map(Subscription::plugin) != key {
                filter.subscription =
                    key.map(|key| plugins.subscribe(key.to_owned(), node, filter.loaded));
            }
        });
    }

    /// The next thing to send.
    pub(super) fn news(&mut self) -> Option<Update> {
        if !self.is_ready() {
            return None;
        }
        match self.queue.first() {
            None if !self.lacks_labels => None,
            Some((priority, _)) if priority != Priority::Repeat => self.send_first(),
            _ if self.all_labels_at.is_some() => None,
            _ => {
                let (mut plugins, mut size) = (Vec::new(), 0);
                while size < MAX_REPEATED_BYTES
                    && let Some((key, resource)) = self.take_first()
                {
                    size += resource.encoded.value.len();
                    plugins.push((key, resource));
                }
                Some(self.send_with_all_labels(plugins))
            }
        }
    }

    /// For a stream that is about to end: what must not wait for the next one.
    pub(super) fn last_news(&mut self, with_replacements: bool) -> Option<Update> {
        if !self.is_ready() {
            return None;
        }
        match self.queue.first() {
            Some((Priority::Replacement, _)) if with_replacements => self.send_first(),
            _ => self.lacks_labels.then(|| self.send_with_all_labels(Vec::new())),
        }
    }

    /// Whether [`Self::last_news`] will have more, once it may send again.
    pub(super) fn has_last_news(&self) -> bool {
        self.lacks_labels || matches!(self.queue.first(), Some((Priority::Replacement, _)))
    }

    /// Notes a control plane's own response. Gives its number, and the labels for its version.
    pub(super) fn send_rest(&mut self, nonce: String) -> (u64, String) {
        self.await_answer(nonce, None);
        (self.sent, self.few_labels(None))
    }

    /// Whether Envoy has answered the response with that number, or a later one.
    pub(super) fn has_answered(&self, number: u64) -> bool {
        number <= self.answered
    }

    /// The number of the last response.
    pub(super) fn last_sent(&self) -> u64 {
        self.sent
    }

    pub(super) fn awaits_answer(&self) -> bool {
        self.quiet_until.is_some()
    }

    /// When there may be news though nothing has happened.
    pub(super) fn next_wake(&self) -> Option<Instant> {
        self.quiet_until.into_iter().chain(self.all_labels_at).min()
    }

    /// Each name that it adds needs [`Self::assign`].
    pub(super) fn hear(&mut self, ask: &Ask<'_>) -> Result<Changes, Status> {
        let (mut added, mut dropped) = (Vec::new(), Vec::new());
        if ask.dropped.is_some() || self.last_names != ask.names {
            // Later on, a name is new because Envoy has just made a filter for it.
            let is_first = self.filters.is_empty() && ask.nonce.is_empty() && self.sent == 0;
            dropped = self.drop_names(ask);
            added = self.add_names(ask, is_first)?;
        }
        Ok(Changes { added, dropped, answered: self.hear_answer(ask) })
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        self.filters.keys()
    }

    pub(super) fn wants(&self, name: &str) -> bool {
        self.filters.contains_key(name)
    }

    /// Has a name's resource sent once more.
    pub(super) fn repeat(&mut self, name: &str) {
        self.edit(name, |filter| filter.last_sent = None);
    }

    pub(super) fn set_loaded(&mut self, name: &str, loaded: Loaded) {
        self.edit(name, |filter| {
            if std::mem::replace(&mut filter.loaded, loaded) != loaded {
                filter.subscription.iter().for_each(|subscription| subscription.set(loaded));
            }
        });
    }

    /// Whether Envoy has answered what the board has for it now, or is not to get that.
    pub(super) fn has_delivered(&self, name: &str, key: &str) -> bool {
        let board = self.board.borrow();
        self.filters.get(name).zip(board.get(key)).is_some_and(|(filter, current)| {
            (filter.keeps_its_own(current) || filter.was_sent(current))
                && self.has_answered(filter.sent_in)
        })
    }

    /// Whether a response may be sent now. Also brings the queue up to date with the board.
    fn is_ready(&mut self) -> bool {
        let now = Instant::now();
        self.quiet_until.take_if(|until| *until <= now);
        self.all_labels_at.take_if(|at| *at <= now);
        let board = self.board.borrow_and_update();
        if board.has_changed() {
            for (name, filter) in &mut self.filters {
                filter.enqueue(name, &board, &mut self.queue);
            }
        }
        self.quiet_until.is_none() && !self.plugins.is_checking_again()
    }

    fn edit(&mut self, name: &str, change: impl FnOnce(&mut Filter)) {
        if let Some(filter) = self.filters.get_mut(name) {
            change(filter);
            filter.enqueue(name, &self.board.borrow(), &mut self.queue);
        }
    }

    /// Takes the first of the queue for the next response. Gives its name on the board too.
    fn take_first(&mut self) -> Option<(String, Arc<Resource>)> {
        let name = self.queue.first()?.1.clone();
        let filter = self.filters.get_mut(&name)?;
        self.queue.set(&name, &mut filter.position, None);
        let resource = filter.on_board(&self.board.borrow())?.clone();
        (filter.last_sent, filter.sent_in) = (Some(resource.clone()), self.sent + 1);
        filter.is_sent_alone = false;
        Some((filter.subscription.as_ref()?.plugin().to_owned(), resource))
    }

    fn send_first(&mut self) -> Option<Update> {
        let (key, resource) = self.take_first()?;
        let version_info = version_info::of(&resource, []) + &self.few_labels(Some(&resource.name));
        Some(self.send(vec![(key, resource)], version_info))
    }

    fn send_with_all_labels(&mut self, plugins: Vec<(String, Arc<Resource>)>) -> Update {
        let hash = plugins.first().map_or("labels", |(_, resource)| &resource.version);
        // A repeat's label may say more than the one that Envoy has.
        let repeated = plugins.iter().filter_map(|(_, it)| Some((&it.name, it.label.as_ref()?)));
        let repeated = version_info::entries(repeated.filter(|_| self.variant == Variant::World));
        let version_info =
            hash.to_owned() + &repeated + &self.labels(|_, filter| filter.sent_in <= self.sent);
        self.lacks_labels = false;
        self.all_labels_at = self.has_many_labels().then(|| Instant::now() + BETWEEN_ALL_LABELS);
        self.send(plugins, version_info)
    }

    fn send(&mut self, plugins: Vec<(String, Arc<Resource>)>, version_info: String) -> Update {
        let nonce = format!("larder-{}", self.sent + 1);
        let resources = plugins.iter().map(|(_, resource)| resource.clone()).collect();
        self.await_answer(nonce.clone(), Some(plugins));
        Update { resources, version_info, nonce }
    }

    /// Envoy stores a response's version with each filter in it, so a version with every label
    /// would make its memory grow with the square of their number. Where there are many, this gives
    /// only those that the board could not make up for, and the others follow when the queue is empty.
    fn few_labels(&mut self, except: Option<&String>) -> String {
        let has_many = self.has_many_labels();
        self.lacks_labels |= has_many;
        self.labels(|name, filter| Some(name) != except && !(has_many && filter.is_on_board))
    }

    fn has_many_labels(&self) -> bool {
        self.labelled().nth(FEW_LABELS).is_some()
    }

    fn labels(&self, is_listed: impl Fn(&String, &Filter) -> bool) -> String {
        let listed = self.labelled().filter(|(name, filter)| is_listed(name, filter));
        version_info::entries(listed.filter_map(|(name, it)| Some((name, it.loaded.label()?))))
    }

    /// The filters whose labels one version string has to hold. In delta, each has its own.
    fn labelled(&self) -> impl Iterator<Item = (&String, &Filter)> {
        let filters = (self.variant == Variant::World).then_some(&self.filters);
        filters.into_iter().flatten().filter(|(_, filter)| filter.loaded.label().is_some())
    }

    fn await_answer(&mut self, nonce: String, plugins: Option<Vec<(String, Arc<Resource>)>>) {
        self.sent += 1;
        self.unanswered.truncate(self.filters.len() + SPARE_UNANSWERED);
        self.unanswered.push_front(Parcel { number: self.sent, nonce, plugins });
        self.quiet_until = Some(Instant::now() + PATIENCE);
    }

    fn drop_names(&mut self, ask: &Ask<'_>) -> Vec<String> {
        let mut dropped: Vec<String> = match &ask.dropped {
            Some(dropped) => dropped.iter().map(|name| name.to_string()).collect(),
            None => {
                self.last_names = ask.names.iter().map(|name| name.to_string()).collect();
                let kept: HashSet<_> = self.last_names.iter().collect();
                self.filters.keys().filter(|name| !kept.contains(name)).cloned().collect()
            }
        };
        dropped.retain(|name| {
            let filter = self.filters.remove(name);
            filter.map(|mut it| self.queue.set(name, &mut it.position, None)).is_some()
        });
        dropped
    }

    fn add_names(&mut self, ask: &Ask<'_>, is_first: bool) -> Result<Vec<String>, Status> {
        let labels = Labels::parse(ask.versions().filter(|_| is_first));
        let mut added = Vec::new();
        for name in &ask.names {
            if !self.wants(name) {
                if self.filters.len() == MAX_SUBSCRIPTIONS {
                    let problem = format!("more than {MAX_SUBSCRIPTIONS} names");
                    return Err(Status::resource_exhausted(problem));
                }
                let loaded = labels.get(name).map_or(Loaded::Nothing, Loaded::Version);
                self.filters.insert(name.to_string(), Filter { loaded, ..Filter::default() });
                added.push(name.to_string());
            } else if self.variant == Variant::Delta {
                // What Envoy names is sent even if it says that it has it. It ignores a repeat.
                self.repeat(name);
            }
        }
        Ok(added)
    }

    /// An answer also settles all that was sent before.
    fn hear_answer(&mut self, ask: &Ask<'_>) -> Answered {
        // A nonce is repeated when only the subscriptions change, so its first answer counts.
        let place = self.unanswered.iter().position(|parcel| parcel.nonce == ask.nonce);
        let mut settled = place.map(|place| self.unanswered.split_off(place)).unwrap_or_default();
        let Some(parcel) = settled.pop_front() else { return Answered::Nothing };
        self.answered = parcel.number;
        self.quiet_until.take_if(|_| self.unanswered.is_empty());
        // Whether Envoy took a plugin whose answer it has skipped, only another try can tell.
        for Parcel { number, plugins, .. } in settled {
            for (_, resource) in plugins.into_iter().flatten() {
                self.edit(&resource.name, |it| {
                    drop(it.last_sent.take_if(|_| it.sent_in == number))
                });
            }
        }
        let Some(plugins) = parcel.plugins else { return Answered::Rest };
        let (count, mut names) = (plugins.len(), Vec::new());
        for (key, resource) in plugins {
            let name = resource.name.clone();
            match &ask.refusal {
                Some(_) if count > 1 => {
                    self.edit(&name, |it| (it.last_sent, it.is_sent_alone) = (None, true));
                    continue;
                }
                Some(refusal) => {
                    self.plugins.on_nack(&key, resource, self.node(), shortened(&refusal.message));
                }
                None => {
                    self.plugins.on_ack(&key, &resource);
                    self.set_loaded(&name, resource.label.map_or(Loaded::StandIn, Loaded::Version));
                }
            }
            names.push(name);
        }
        Answered::Plugins(parcel.number, names)
    }
}

impl Filter {
    fn enqueue(&mut self, name: &str, board: &Resources, queue: &mut SendQueue) {
        let current = self.on_board(board);
        self.is_on_board = current.is_some();
        let priority = current.filter(|it| !self.was_sent(it)).and_then(|it| self.priority(it));
        queue.set(name, &mut self.position, priority);
    }

    fn on_board<'a>(&self, board: &'a Resources) -> Option<&'a Arc<Resource>> {
        board.get(self.subscription.as_ref()?.plugin()).filter(|it| !self.keeps_its_own(it))
    }

    /// `None` if it is not to be sent.
    fn priority(&self, resource: &Resource) -> Option<Priority> {
        let priority = match self.loaded.label() {
            Some(running) if !resource.runs(running) => Priority::Replacement,
            Some(_) if !self.is_sent_alone => Priority::Repeat,
            _ if resource.label.is_some() => Priority::Plugin,
            _ => Priority::StandIn,
        };
        let is_offered = match self.offer {
            Offer::All => true,
            Offer::NoStandInAfterNack => !resource.follows_refusal,
            Offer::Replacements => priority == Priority::Replacement || self.last_sent.is_some(),
        };
        is_offered.then_some(priority)
    }

    fn was_sent(&self, current: &Resource) -> bool {
        self.last_sent.as_ref().is_some_and(|sent| !sent.differs_from(current))
    }

    fn keeps_its_own(&self, offered: &Resource) -> bool {
        self.loaded.label().is_some_and(|running| offered.leaves_alone(running))
    }
}

const PATIENCE: Duration = Duration::from_secs(2);
/// How many unanswered responses are remembered, besides one for each name.
const SPARE_UNANSWERED: usize = 64;
const MAX_SUBSCRIPTIONS: usize = 10_000;
const FEW_LABELS: usize = 64;
const BETWEEN_ALL_LABELS: Duration = Duration::from_secs(1);
const MAX_REPEATED_BYTES: usize = 1 << 20;
