//! What the control plane hears on a relayed stream. Of ECDS, that is only its own versions and nonces.

use std::{
    borrow::Cow,
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use bytes::Bytes;
use prost::{DecodeError, Message};
use tokio::time::Instant;

use crate::envoy::{
    fields::{self, Draft},
    xds::protocol::{DROPPED_NAMES, KNOWN_VERSIONS, NAMES, Refusal, VERSION, Variant},
};

pub(super) struct Client {
    variant: Variant,
    /// Envoy may name its node only in its first request, which may be one that is not passed on.
    pub(super) unsent_node: Vec<u8>,
    /// Envoy's last request for ECDS, with only the fields that every request repeats.
    blank: Bytes,
    /// `None` before the first request.
    subscribed: Option<BTreeSet<String>>,
    /// State-of-the-world: those names, as each request repeats them.
    encoded_names: Bytes,
    /// Pushes that have not been answered, oldest first.
    open: VecDeque<Open>,
    /// The sum of their sizes.
    open_size: usize,
    /// On a new stream it is empty, so that the control plane says again what it wants.
    accepted_version: String,
    answered_nonce: String,
    /// The version that was last refused, and when.
    refused: Option<(String, Instant)>,
    /// The control plane ignores new names that cross with a push, since their nonce is then stale.
    names_may_have_crossed: bool,
    /// Each is in parts, so that those that wait share the node and the names.
    requests: VecDeque<Vec<Bytes>>,
}

pub(super) struct Open {
    version: String,
    pub(super) nonce: String,
    /// The number of the last response that Envoy was sent before it came.
    pub(super) after: u64,
    /// The number of the response in which Envoy got what is no plugin, or 0.
    pub(super) rest: u64,
    /// Sorted once the push is read.
    plugins: Vec<String>,
    /// How many of them, from the first on, Envoy is known to have answered.
    delivered: usize,
    /// The names to which it gives something other than a plugin of ours.
    pub(super) plain: Vec<String>,
    pub(super) refusal: Option<Refusal>,
}

impl Client {
    pub(super) fn new(variant: Variant) -> Self {
        Self {
            variant,
            unsent_node: Vec::new(),
            blank: Bytes::new(),
            subscribed: None,
            encoded_names: Bytes::new(),
            open: VecDeque::new(),
            open_size: 0,
            accepted_version: String::new(),
            answered_nonce: String::new(),
            refused: None,
            names_may_have_crossed: false,
            requests: VecDeque::new(),
        }
    }

    /// Queues a request of another type as it is.
    pub(super) fn pass(&mut self, request: Bytes) {
        self.requests.push_back(vec![request]);
    }

    /// Whether more requests wait than all open pushes could cause at once.
    pub(super) fn is_unread(&self) -> bool {
        self.requests.len() > 2 * MAX_OPEN_SIZE / SMALLEST_PUSH
    }

    pub(super) fn next_request(&mut self) -> Option<Bytes> {
        let request = match <[Bytes; 1]>::try_from(self.requests.pop_front()?) {
            Ok([whole]) => whole,
            Err(parts) => parts.concat().into(),
        };
        let (tag, node) = (self.variant.tags().node, std::mem::take(&mut self.unsent_node));
        if node.is_empty() || fields::last(&request, tag).is_ok_and(|own| !own.is_empty()) {
            return Some(request);
        }
        Some([&Draft::default().with(tag, &node).finish(), &request[..]].concat().into())
    }

    /// Makes its requests like this one of Envoy's.
    pub(super) fn imitate(&mut self, request: &[u8]) -> Result<(), DecodeError> {
        let tags = self.variant.tags();
        let ours: &[u32] = match self.variant {
            Variant::World => &[VERSION, NAMES, tags.nonce, tags.refusal],
            Variant::Delta => &[NAMES, DROPPED_NAMES, KNOWN_VERSIONS, tags.nonce, tags.refusal],
        };
        Draft::without(request, ours).map(|blank| self.blank = blank.finish().into())
    }

    /// `known` is from a delta request: the entries of the versions that Envoy has.
    pub(super) fn subscribe(
        &mut self,
        added: Vec<String>,
        dropped: &[String],
        known: &[(Cow<'_, str>, &[u8])],
    ) {
        let is_first = self.subscribed.is_none();
        // A first request with no name would ask for everything.
        if is_first && added.is_empty() {
            return;
        }
        let names = self.subscribed.get_or_insert_default();
        let dropped: Vec<_> = dropped.iter().filter(|name| names.remove(*name)).collect();
        if added.is_empty() && dropped.is_empty() {
            return;
        }
        names.extend(added.iter().cloned());
        if self.variant == Variant::Delta {
            let known = known.iter().filter(|(name, _)| names.contains(&**name)).map(|it| it.1);
            let change = (Draft::default().with_each(NAMES, added))
                .with_each(DROPPED_NAMES, dropped)
                .with_each(KNOWN_VERSIONS, known);
            self.requests.push_back(vec![self.blank.clone(), change.finish().into()]);
            return;
        }
        self.encoded_names = Draft::default().with_each(NAMES, &*names).finish().into();
        self.names_may_have_crossed = !is_first;
        self.send_names();
    }

    /// `lacks_names` says whether any that it was asked for is still unknown.
    pub(super) fn hear(&mut self, mut push: Open, lacks_names: impl FnOnce() -> bool) {
        push.plugins.sort();
        // An ACK would claim what Envoy may never take, and a control plane that has sent this much
        // more is not waiting for one. So the oldest pushes get no answer.
        while self.open_size + push.size() > MAX_OPEN_SIZE && self.take_oldest().is_some() {}
        self.open_size += push.size();
        self.open.push_back(push);
        if std::mem::take(&mut self.names_may_have_crossed) && lacks_names() {
            self.send_names();
        }
    }

    pub(super) fn oldest(&mut self) -> Option<&mut Open> {
        self.open.front_mut()
    }

    /// Has the open pushes that pass the test NACKed. Returns whether there are any.
    pub(super) fn refuse(&mut self, test: impl Fn(&Open) -> bool, refusal: &Refusal) -> bool {
        let mut has_any = false;
        for open in self.open.iter_mut().filter(|open| test(open)) {
            open.refusal.get_or_insert_with(|| refusal.clone());
            has_any = true;
        }
        has_any
    }

    pub(super) fn has_refused(&self, version: &str) -> bool {
        self.refused.as_ref().is_some_and(|(refused, _)| refused == version)
    }

    /// When the oldest push may be answered, if not at once. go-control-plane repeats a push as fast as
    /// it is refused.
    pub(super) fn paused_until(&self) -> Option<Instant> {
        self.open
            .front()
            .filter(|open| open.refusal.is_some() && self.has_refused(&open.version))?;
        self.refused.as_ref().map(|(_, at)| *at + BETWEEN_REFUSALS)
    }

    /// A new name must not wait for a pull. Names count only with the latest nonce, and for istiod
    /// not in a NACK.
    fn send_names(&mut self) {
        let needs_own_request = self.open.back().is_none_or(|open| open.refusal.is_some());
        while !self.open.is_empty() {
            self.answer_oldest();
        }
        if needs_own_request {
            self.request(None);
        }
    }

    /// Gives the names under which Envoy now has something other than a plugin of ours.
    pub(super) fn answer_oldest(&mut self) -> Vec<String> {
        let Some(open) = self.take_oldest() else { return Vec::new() };
        // Envoy ACKs a repeat of what it has rejected, and still keeps what it had.
        let is_applied = open.refusal.is_none() && !self.has_refused(&open.version);
        match open.refusal {
            None => self.accepted_version = open.version,
            Some(_) => self.refused = Some((open.version, Instant::now())),
        }
        self.answered_nonce = open.nonce;
        self.request(open.refusal);
        if is_applied { open.plain } else { Vec::new() }
    }

    pub(super) fn request(&mut self, refusal: Option<Refusal>) {
        // A push that nobody asked for has no request to answer it with.
        if self.subscribed.is_none() {
            return;
        }
        let tags = self.variant.tags();
        let mut answer = (Draft::default().with(tags.nonce, &self.answered_nonce))
            .with_each(tags.refusal, refusal.map(|refusal| refusal.encode_to_vec()));
        if self.variant == Variant::World {
            answer = answer.with(VERSION, &self.accepted_version);
        }
        let names = self.encoded_names.clone();
        self.requests.push_back(vec![self.blank.clone(), names, answer.finish().into()]);
    }

    fn take_oldest(&mut self) -> Option<Open> {
        self.open.pop_front().inspect(|open| self.open_size -= open.size())
    }
}

impl Open {
    pub(super) fn new(version: String, nonce: String, after: u64) -> Self {
        let (plugins, plain) = Default::default();
        Self { version, nonce, after, rest: 0, plugins, delivered: 0, plain, refusal: None }
    }

    pub(super) fn add_plugin(&mut self, name: String) {
        self.plugins.push(name);
    }

    pub(super) fn has_plugin(&self, name: &String) -> bool {
        self.plugins.binary_search(name).is_ok()
    }

    /// Whether each plugin has passed the test. One that has is not tested again.
    pub(super) fn is_delivered(&mut self, test: impl Fn(&str) -> bool) -> bool {
        let undelivered = self.plugins.iter().skip(self.delivered);
        self.delivered += undelivered.take_while(|name| test(name)).count();
        self.delivered == self.plugins.len()
    }

    fn size(&self) -> usize {
        (self.plugins.len() + self.plain.len()).max(SMALLEST_PUSH)
    }
}

/// In names: 64 pushes with 1,000 each, or 4,000 small ones.
const MAX_OPEN_SIZE: usize = 64_000;
const SMALLEST_PUSH: usize = 16;
const BETWEEN_REFUSALS: Duration = Duration::from_secs(1);
