//! ECDS on a relayed stream, with no I/O. The control plane sees only its own versions and nonces.
//!
//! Of each push, Envoy gets at once what needs no pull. Each plugin follows in a response of our
//! own, and the push is answered when Envoy has answered them all.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use prost::Message;
use tonic::Status;

use super::{
    Conversion, Relay,
    push::{Meaning, Part, Push},
};
use crate::{
    envoy::{
        fields::{self, Draft},
        messages::EXTENSION_CONFIG,
        xds::{
            courier::{Courier, OUR_NONCES, shortened},
            protocol::{Ask, DROPPED_NAMES, NAMES, Packing, Refusal, VERSION, Variant},
            undecodable,
        },
    },
    plugins::{Claim, Plugins, Verdict, Wish},
};

pub(super) struct Exchange {
    variant: Variant,
    plugins: Arc<Plugins>,
    relay: Arc<Relay>,
    courier: Courier,
    node_id: Option<String>,
    /// Envoy may name its node only in its first request, which may be one that is not passed on.
    unsent_node: Vec<u8>,
    /// Envoy's last request for ECDS, with only the fields that every request repeats.
    blank: Draft,
    /// What the control plane was asked for. `None` before the first request.
    subscribed: Option<BTreeSet<String>>,
    /// What it has said of each name: a plugin, or something that Envoy got directly.
    described: BTreeMap<String, Option<(Claim, Packing)>>,
    /// Pushes that have not been answered, oldest first.
    open: VecDeque<Open>,
    pushes: u64,
    accepted_version: String,
    answered_nonce: String,
    requests: VecDeque<Bytes>,
}

struct Open {
    number: u64,
    version: String,
    nonce: String,
    awaits_rest: bool,
    /// Its plugins, each with whether its attempt has ended.
    plugins: BTreeMap<String, bool>,
    refusal: Option<Refusal>,
}

/// A push's number, one of its plugins, and what came of the attempt.
pub(super) type Settled = (u64, String, Verdict);

impl Exchange {
    pub(super) fn new(variant: Variant, plugins: Arc<Plugins>, relay: Arc<Relay>) -> Self {
        Self {
            variant,
            courier: Courier::new(plugins.clone()),
            plugins,
            relay,
            node_id: None,
            unsent_node: Vec::new(),
            blank: Draft::default(),
            subscribed: None,
            described: BTreeMap::new(),
            open: VecDeque::new(),
            pushes: 0,
            accepted_version: String::new(),
            answered_nonce: String::new(),
            requests: VecDeque::new(),
        }
    }

    pub(super) fn next_request(&mut self) -> Option<Bytes> {
        let request = self.requests.pop_front()?;
        let (tag, node) = (self.variant.tags().node, std::mem::take(&mut self.unsent_node));
        let lacks_node =
            !node.is_empty() && fields::last(&request, tag).is_ok_and(<[u8]>::is_empty);
        let with_node =
            || [&Draft::default().with(tag, &node).finish(), &request[..]].concat().into();
        Some(if lacks_node { with_node() } else { request })
    }

    /// Also brings the control plane up to date with what has happened meanwhile.
    pub(super) fn next_response(&mut self) -> Result<Option<Bytes>, Status> {
        self.subscribe(None);
        self.answer_what_is_done();
        if self.requests.len() > MAX_REQUESTS {
            return Err(Status::unavailable("the control plane does not read its stream"));
        }
        let parcel = self.courier.news(|name| match self.described.get(name) {
            Some(plugin) => Some(plugin.as_ref()?.0.key().to_owned()),
            None => self.plugins.is_from_file(name).then(|| name.to_owned()),
        });
        Ok(parcel.map(|parcel| {
            let packing = self.described.get(&parcel.resource.name).and_then(Option::as_ref);
            self.variant.respond(&parcel.resource, packing.map(|it| &it.1), &parcel.nonce).into()
        }))
    }

    pub(super) fn end_of_quiet(&self) -> impl Future<Output = Option<()>> + use<> {
        self.courier.end_of_quiet()
    }

    /// Returns whether it was about ECDS.
    pub(super) fn hear_envoy(&mut self, request: Bytes) -> Result<bool, Status> {
        let tags = self.variant.tags();
        if self.node_id.is_none() {
            self.unsent_node = fields::merged(&request, tags.node).map_err(undecodable)?;
            let id = fields::last(&self.unsent_node, 1).map_err(undecodable)?;
            self.node_id = Some(shortened(&String::from_utf8_lossy(id)));
        }
        if fields::last(&request, tags.type_url).map_err(undecodable)?
            != EXTENSION_CONFIG.as_bytes()
        {
            self.requests.push_back(request);
            return Ok(false);
        }
        let ask = self.variant.read(&request).map_err(undecodable)?;
        let ours: &[u32] = match self.variant {
            Variant::World => &[VERSION, NAMES, tags.nonce, tags.refusal],
            Variant::Delta => {
                &[NAMES, DROPPED_NAMES, KNOWN_VERSIONS, tags.nonce, tags.refusal, 8, 9]
            }
        };
        self.blank = Draft::without(&request, ours).map_err(undecodable)?;

        let refused = self.courier.hear(&ask)?;
        self.hear_answer(&ask, refused);
        self.subscribe(Some((&ask, &request)));
        self.answer_what_is_done();
        Ok(true)
    }

    /// Gives what Envoy gets at once, and the attempts whose ends [`Self::hear_plugin`] must hear.
    pub(super) fn hear_control_plane(
        &mut self,
        response: Bytes,
    ) -> Result<(Option<Bytes>, Vec<BoxFuture<'static, Settled>>), Status> {
        let mut push =
            Push::read(self.variant, response, self.relay.trial()).map_err(undecodable)?;
        self.pushes += 1;
        let (number, parts) = (self.pushes, std::mem::take(&mut push.parts));
        let (count, mut passing, mut problems) = (parts.len(), Vec::new(), Vec::new());
        let (mut plugins, mut settling) = (BTreeMap::new(), Vec::new());
        for part in parts {
            match part {
                Err(problem) => {
                    self.relay.count(Conversion::UnmarshalFailure);
                    problems.push(problem);
                }
                // Nothing from a control plane replaces a declared plugin.
                Ok(part) if self.plugins.is_declared(&part.name) => {}
                Ok(Part { meaning: Meaning::Remote(_), name, .. })
                    if !self.courier.wants(&name) => {}
                Ok(Part { meaning: Meaning::Remote(wish), name, packing, .. }) => {
                    match self.pursue(*wish, packing) {
                        Ok(verdict) => {
                            plugins.insert(name.clone(), false);
                            settling
                                .push(verdict.map(move |verdict| (number, name, verdict)).boxed());
                        }
                        Err(problem) => problems.push(problem),
                    }
                }
                Ok(part) => passing.extend(self.pass(part)),
            }
        }
        let refusal = (!problems.is_empty()).then(|| {
            let message = problems[..problems.len().min(MAX_PROBLEMS)].join("; ");
            tracing::warn!(problem = ?message, "refusing what the control plane sent");
            Refusal { code: tonic::Code::Internal.into(), message }
        });
        let (version, nonce) = (push.version.clone(), push.nonce.clone());
        let rest = push.rest(passing, count);
        let awaits_rest = rest.is_some();
        self.open.push_back(Open { number, version, nonce, awaits_rest, plugins, refusal });
        if self.open.len() > MAX_OPEN {
            self.answer_oldest();
        }
        Ok((rest, settling))
    }

    pub(super) fn hear_plugin(&mut self, (number, name, verdict): &Settled) {
        self.relay.count(match verdict {
            Verdict::Failed => Conversion::FetchFailure,
            _ => Conversion::Success,
        });
        if let Some(open) = self.open.iter_mut().find(|open| open.number == *number) {
            open.plugins.insert(name.clone(), true);
            if let Verdict::Rejected(message) = verdict {
                let code = tonic::Code::Internal.into();
                open.refusal.get_or_insert(Refusal { code, message: message.clone() });
            }
        }
    }

    /// `refused` is the plugin that Envoy's answer is a NACK of, if any.
    fn hear_answer(&mut self, ask: &Ask, refused: Option<String>) {
        let rest = self.open.iter().position(|open| open.awaits_rest && open.nonce == ask.nonce);
        let mut is_late = match &refused {
            Some(name) => self.described.contains_key(name),
            None => !ask.nonce.starts_with(OUR_NONCES),
        };
        for (place, open) in self.open.iter_mut().enumerate() {
            if rest == Some(place)
                || refused.as_ref().is_some_and(|it| open.plugins.contains_key(it))
            {
                (open.refusal, is_late) = (open.refusal.take().or(ask.refusal.clone()), false);
            }
            // Envoy may answer only the last of several.
            open.awaits_rest &= rest.is_none_or(|answered| answered < place);
        }
        if is_late && ask.refusal.is_some() {
            self.request(ask.refusal.clone());
        }
    }

    fn pursue(
        &mut self,
        wish: Wish,
        packing: Packing,
    ) -> Result<impl Future<Output = Verdict> + use<>, String> {
        let before = self.described.remove(&wish.name).flatten();
        let had_time_to_live =
            before.as_ref().is_some_and(|(_, packing)| packing.has_time_to_live());
        let claim = match before {
            Some((claim, _)) => claim,
            None => self.plugins.claim(&wish.name, self.node_id.as_deref().unwrap_or_default())?,
        };
        let name = wish.name.clone();
        // A time to live has to be renewed, or lifted, even if nothing else has changed.
        if had_time_to_live || packing.has_time_to_live() {
            self.courier.repeat(&name);
        }
        let verdict = claim.pursue(wish);
        self.described.insert(name, Some((claim, packing)));
        Ok(verdict)
    }

    /// `None` if Envoy is not to get it.
    fn pass(&mut self, part: Part) -> Option<Part> {
        match (&part.meaning, self.described.get_mut(&part.name)) {
            // Envoy knows it under our version, so it gets the resource again instead.
            (Meaning::Heartbeat, Some(Some((_, packing)))) => {
                packing.wrapper = part.packing.wrapper;
                self.courier.repeat(&part.name);
                return None;
            }
            (Meaning::Heartbeat, _) => return Some(part),
            (Meaning::Plain, _) => self.relay.count(Conversion::NoRemoteLoad),
            _ => {}
        }
        if self.courier.wants(&part.name) {
            let before = self.described.insert(part.name.clone(), None);
            before.flatten().into_iter().for_each(|(claim, _)| claim.give_up());
            self.courier.repeat(&part.name);
        }
        Some(part)
    }

    /// Asks the control plane for what Envoy wants, except for the declared plugins.
    fn subscribe(&mut self, heard: Option<(&Ask, &[u8])>) {
        let names = self.courier.names().filter(|name| !self.plugins.is_declared(name));
        let wanted: BTreeSet<_> = names.cloned().collect();
        for (_, plugin) in self.described.extract_if(.., |name, _| !wanted.contains(name)) {
            plugin.into_iter().for_each(|(claim, _)| claim.give_up());
        }
        let before = self.subscribed.clone().unwrap_or_default();
        let repeated = heard.filter(|(ask, _)| ask.dropped.is_some()).map(|(ask, _)| &ask.names);
        let is_asked = |name: &&String| {
            !before.contains(*name) || repeated.is_some_and(|it| it.contains(*name))
        };
        let added: Vec<_> = wanted.iter().filter(is_asked).collect();
        // A first request with no name would ask for everything.
        if added.is_empty() && wanted.len() == before.len() {
            return;
        }
        if self.variant == Variant::Delta {
            let known =
                heard.into_iter().flat_map(|(_, request)| fields::fields(request).flatten());
            let known =
                known.filter(|field| field.tag == KNOWN_VERSIONS).map(|field| field.contents);
            let is_wanted = |entry: &&[u8]| {
                fields::last(entry, 1)
                    .is_ok_and(|name| wanted.contains(&*String::from_utf8_lossy(name)))
            };
            let request = (self.blank.clone().with_each(NAMES, added))
                .with_each(DROPPED_NAMES, before.difference(&wanted))
                .with_each(KNOWN_VERSIONS, known.filter(is_wanted));
            self.requests.push_back(request.finish().into());
            self.subscribed = Some(wanted);
            return;
        }
        self.subscribed = Some(wanted);
        // A request with an old nonce would be ignored, and a new name must not wait for a pull.
        if self.open.is_empty() {
            self.request(None);
        }
        while !self.open.is_empty() {
            self.answer_oldest();
        }
    }

    fn answer_what_is_done(&mut self) {
        let is_done = |exchange: &Self, open: &Open| {
            let is_delivered =
                |(name, has_ended): (&String, &bool)| match exchange.described.get(name) {
                    Some(Some((claim, _))) => {
                        *has_ended && exchange.courier.has_delivered(name, claim.key())
                    }
                    _ => true,
                };
            open.refusal.is_some() || !open.awaits_rest && open.plugins.iter().all(is_delivered)
        };
        while self.open.front().is_some_and(|open| is_done(self, open)) {
            self.answer_oldest();
        }
    }

    fn answer_oldest(&mut self) {
        let Some(open) = self.open.pop_front() else { return };
        if open.refusal.is_none() {
            self.accepted_version = open.version;
        }
        self.answered_nonce = open.nonce;
        self.request(open.refusal);
    }

    /// On a new stream it names no version, so that the control plane says again what it wants.
    fn request(&mut self, refusal: Option<Refusal>) {
        let tags = self.variant.tags();
        let mut request = (self.blank.clone().with(tags.nonce, &self.answered_nonce))
            .with_each(tags.refusal, refusal.map(|refusal| refusal.encode_to_vec()));
        if self.variant == Variant::World {
            request = request.with(VERSION, &self.accepted_version);
            request = request.with_each(NAMES, self.subscribed.iter().flatten());
        }
        // A push that nobody asked for has no request to answer it with.
        if self.subscribed.is_some() {
            self.requests.push_back(request.finish().into());
        }
    }
}

/// `initial_resource_versions`.
const KNOWN_VERSIONS: u32 = 5;
const MAX_OPEN: usize = 64;
const MAX_REQUESTS: usize = 1024;
const MAX_PROBLEMS: usize = 8;
