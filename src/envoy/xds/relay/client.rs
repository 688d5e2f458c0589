//! What the control plane hears on a relayed stream. Of ECDS, that is only its own versions and nonces.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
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
    blank: Draft,
    /// `None` before the first request.
    subscribed: Option<BTreeSet<String>>,
    /// Pushes that have not been answered, oldest first.
    pub(super) open: VecDeque<Open>,
    /// On a new stream it is empty, so that the control plane says again what it wants.
    accepted_version: String,
    answered_nonce: String,
    /// The version that was last refused, and when.
    refused: Option<(String, Instant)>,
    /// The control plane ignores new names that cross with a push, since their nonce is then stale.
    names_may_have_crossed: bool,
    pub(super) requests: VecDeque<Bytes>,
}

pub(super) struct Open {
    pub(super) number: u64,
    pub(super) version: String,
    pub(super) nonce: String,
    /// Its plugins, each with whether its attempt has ended.
    pub(super) plugins: BTreeMap<String, bool>,
    /// The names to which it gives something other than a plugin of ours.
    pub(super) plain: Vec<String>,
    pub(super) refusal: Option<Refusal>,
}

impl Client {
    pub(super) fn new(variant: Variant) -> Self {
        let (unsent_node, blank, open, accepted_version, answered_nonce, requests) =
            Default::default();
        Self {
            variant,
            unsent_node,
            blank,
            subscribed: None,
            refused: None,
            names_may_have_crossed: false,
            open,
            accepted_version,
            answered_nonce,
            requests,
        }
    }

    pub(super) fn next_request(&mut self) -> Option<Bytes> {
        let request = self.requests.pop_front()?;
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
        Draft::without(request, ours).map(|blank| self.blank = blank)
    }

    /// `repeated` and `known` are from a delta request: the names that it asks for even if it has
    /// before, and the entries of the versions that it has.
    pub(super) fn subscribe(
        &mut self,
        wanted: BTreeSet<String>,
        repeated: &BTreeSet<String>,
        known: &[(String, Vec<u8>)],
    ) {
        let before = self.subscribed.clone().unwrap_or_default();
        let added: Vec<_> =
            wanted.iter().filter(|it| !before.contains(*it) || repeated.contains(*it)).collect();
        // A first request with no name would ask for everything.
        if added.is_empty() && wanted.len() == before.len() {
            return;
        }
        if self.variant == Variant::Delta {
            let known =
                known.iter().filter(|(name, _)| wanted.contains(name)).map(|(_, entry)| entry);
            let request = (self.blank.clone().with_each(NAMES, added))
                .with_each(DROPPED_NAMES, before.difference(&wanted))
                .with_each(KNOWN_VERSIONS, known);
            self.requests.push_back(request.finish().into());
            self.subscribed = Some(wanted);
            return;
        }
        self.names_may_have_crossed = self.subscribed.replace(wanted).is_some();
        self.send_names();
    }

    /// `lacks_names` says whether any that it was asked for is still unknown.
    pub(super) fn hear(&mut self, push: Open, lacks_names: bool) {
        self.open.push_back(push);
        if std::mem::take(&mut self.names_may_have_crossed) && lacks_names {
            self.send_names();
        } else if self.open.len() > MAX_OPEN {
            self.answer_oldest();
        }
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

    pub(super) fn answer_oldest(&mut self) {
        let Some(open) = self.open.pop_front() else { return };
        match open.refusal {
            None => self.accepted_version = open.version,
            Some(_) => self.refused = Some((open.version, Instant::now())),
        }
        self.answered_nonce = open.nonce;
        self.request(open.refusal);
    }

    pub(super) fn request(&mut self, refusal: Option<Refusal>) {
        // A push that nobody asked for has no request to answer it with.
        let Some(names) = &self.subscribed else { return };
        let tags = self.variant.tags();
        let mut request = (self.blank.clone().with(tags.nonce, &self.answered_nonce))
            .with_each(tags.refusal, refusal.map(|refusal| refusal.encode_to_vec()));
        if self.variant == Variant::World {
            request = request.with(VERSION, &self.accepted_version).with_each(NAMES, names);
        }
        self.requests.push_back(request.finish().into());
    }
}

const MAX_OPEN: usize = 64;
const BETWEEN_REFUSALS: Duration = Duration::from_secs(1);
