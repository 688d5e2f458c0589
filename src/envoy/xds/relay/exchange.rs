//! ECDS on a relayed stream, with no I/O.
//!
//! Of each push, Envoy gets at once what needs no pull. Each plugin follows in a response of our
//! own, and the push is answered when Envoy has answered them all.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::Instant;
use tonic::Status;

use super::{
    Conversion, Relay,
    client::{Client, Open},
    push::{Meaning, Part, Push},
};
use crate::{
    envoy::{
        Resource, fields,
        messages::EXTENSION_CONFIG,
        xds::{
            courier::{Answered, Courier},
            protocol::{Ask, Packing, Refusal, Variant},
            undecodable,
        },
    },
    plugins::{Claim, Loaded, Plugins, Verdict, Wish},
};

pub(super) struct Exchange {
    variant: Variant,
    plugins: Arc<Plugins>,
    relay: Arc<Relay>,
    courier: Courier,
    client: Client,
    node_id: Option<String>,
    /// What the control plane has said of each name: a plugin, or something that Envoy got directly.
    described: BTreeMap<String, Option<Pursuit>>,
    /// Names for which Envoy may have a filter that is none of ours. `None` until it asks for any.
    foreign: Option<BTreeSet<String>>,
    pushes: u64,
}

struct Pursuit {
    claim: Claim,
    packing: Packing,
    /// The push that began it. Until the plugin has taken that in, the board is about older wishes.
    begun_by: Option<u64>,
}

/// What has become of one plugin of a push.
pub(super) struct Progress {
    push: u64,
    name: String,
    /// `None` if it has only taken the wish in.
    verdict: Option<Verdict>,
}

type Awaited = Vec<BoxFuture<'static, Progress>>;

impl Exchange {
    pub(super) fn new(variant: Variant, plugins: Arc<Plugins>, relay: Arc<Relay>) -> Self {
        let (courier, client) = (Courier::new(variant, plugins.clone()), Client::new(variant));
        let (node_id, described, foreign, pushes) = Default::default();
        Self { variant, plugins, relay, courier, client, node_id, described, foreign, pushes }
    }

    pub(super) fn next_request(&mut self) -> Option<Bytes> {
        self.client.next_request()
    }

    /// Also brings the control plane up to date with what has happened meanwhile.
    pub(super) fn next_response(&mut self) -> Result<Option<Bytes>, Status> {
        self.catch_up(&Ask::default());
        if self.client.requests.len() > MAX_REQUESTS {
            return Err(Status::unavailable("the control plane does not read its stream"));
        }
        let key_of = |name: &str| match self.described.get(name) {
            Some(plugin) => {
                Some(plugin.as_ref().filter(|it| it.begun_by.is_none())?.claim.key().into())
            }
            None => self.plugins.is_from_file(name).then(|| name.to_owned()),
        };
        // After a NACK Envoy keeps what it has, and the control plane counts on that.
        let is_withheld = |resource: &Resource| {
            resource.follows_refusal
                && self.foreign.as_ref().is_some_and(|it| it.contains(&resource.name))
        };
        Ok(self.courier.news(key_of, is_withheld).map(|update| {
            let pursuit = self.described.get(&update.resource.name).and_then(Option::as_ref);
            self.variant.respond(&update, pursuit.map(|it| &it.packing)).into()
        }))
    }

    /// When there may be more to do though nothing has happened.
    pub(super) fn next_wake(&self) -> Option<Instant> {
        self.courier.quiet_until().into_iter().chain(self.client.paused_until()).min()
    }

    /// Returns whether it was about ECDS.
    pub(super) fn hear_envoy(&mut self, request: Bytes) -> Result<bool, Status> {
        let tags = self.variant.tags();
        if self.node_id.is_none() {
            self.client.unsent_node = fields::merged(&request, tags.node).map_err(undecodable)?;
            self.courier.read_node(&request).map_err(undecodable)?;
            self.node_id = Some(self.courier.node().id.clone());
        }
        let type_url = fields::last(&request, tags.type_url).map_err(undecodable)?;
        if type_url != EXTENSION_CONFIG.as_bytes() {
            self.client.requests.push_back(request);
            return Ok(false);
        }
        let ask = self.variant.read(&request).map_err(undecodable)?;
        self.client.imitate(&request).map_err(undecodable)?;
        self.foreign.get_or_insert_with(|| ask.may_have());
        let answered = self.courier.hear(&ask)?;
        if let Some(refusal) = &ask.refusal {
            self.hear_refusal(refusal, &answered, &ask.nonce);
        } else if let (Answered::Plugin(name), Some(foreign)) = (answered, &mut self.foreign) {
            foreign.remove(&name);
        }
        self.catch_up(&ask);
        Ok(true)
    }

    /// Gives what Envoy gets at once, and what [`Self::hear_plugin`] must be told when it comes.
    pub(super) fn hear_control_plane(
        &mut self,
        response: Bytes,
    ) -> Result<(Option<Bytes>, Awaited), Status> {
        let mut push =
            Push::read(self.variant, response, self.relay.trial()).map_err(undecodable)?;
        self.pushes += 1;
        let parts = std::mem::take(&mut push.parts);
        let (count, mut passing, mut problems) = (parts.len(), Vec::new(), Vec::new());
        let (mut plugins, mut awaited) = (BTreeMap::new(), Vec::new());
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
                    match self.pursue(*wish, packing, &mut awaited) {
                        Ok(()) => drop(plugins.insert(name, false)),
                        Err(problem) => problems.push(problem),
                    }
                }
                Ok(part) => passing.extend(self.pass(part)),
            }
        }
        let refusal = (!problems.is_empty()).then(|| {
            let message = problems[..problems.len().min(MAX_PROBLEMS)].join("; ");
            if !self.client.has_refused(&push.version) {
                tracing::warn!(problem = message, "refusing what the control plane sent");
            }
            Refusal::new(message)
        });
        let (number, version, nonce) = (self.pushes, push.version.clone(), push.nonce.clone());
        let plain = passing.iter().filter(|part| matches!(part.meaning, Meaning::Plain));
        let plain = plain.map(|part| part.name.clone()).collect();
        let rest = push.rest(passing, count);
        if rest.is_some() {
            self.courier.await_answer(nonce.clone(), None);
        }
        let is_unknown =
            |name: &String| !self.described.contains_key(name) && !self.plugins.is_declared(name);
        let lacks_names = self.courier.names().any(is_unknown);
        self.client.hear(Open { number, version, nonce, plugins, plain, refusal }, lacks_names);
        Ok((rest, awaited))
    }

    pub(super) fn hear_plugin(&mut self, Progress { push, name, verdict }: Progress) {
        if let Some(Some(pursuit)) = self.described.get_mut(&name) {
            pursuit.begun_by.take_if(|first| *first <= push);
        }
        let Some(verdict) = verdict else { return };
        let has_worked = matches!(verdict, Verdict::Published);
        self.relay.count(if has_worked { Conversion::Success } else { Conversion::FetchFailure });
        if let Some(open) = self.client.open.iter_mut().find(|open| open.number == push) {
            open.plugins.insert(name, true);
            if let Verdict::Rejected(words) = verdict {
                open.refusal.get_or_insert(Refusal::new(words));
            }
        }
    }

    fn hear_refusal(&mut self, refusal: &Refusal, answered: &Answered, nonce: &str) {
        let is_about = |open: &&mut Open| match answered {
            Answered::Plugin(name) => open.plugins.contains_key(name),
            _ => open.nonce == nonce,
        };
        let pushes = self.client.open.iter_mut().filter(is_about);
        let is_late = pushes.map(|open| open.refusal.get_or_insert(refusal.clone())).count() == 0;
        let is_theirs = match answered {
            Answered::Plugin(name) => self.described.contains_key(name),
            other => matches!(other, Answered::Rest),
        };
        if is_late && is_theirs {
            self.client.request(Some(refusal.clone()));
        }
    }

    fn pursue(
        &mut self,
        wish: Wish,
        packing: Packing,
        awaited: &mut Awaited,
    ) -> Result<(), String> {
        let (push, name) = (self.pushes, wish.name.clone());
        let before = self.described.remove(&name).flatten().filter(|it| it.claim.is_in_force());
        // A time to live has to be renewed, or lifted, even if nothing else has changed.
        if before.iter().map(|it| &it.packing).chain([&packing]).any(Packing::has_time_to_live) {
            self.courier.repeat(&name);
        }
        let pursuit = match before {
            Some(before) => Pursuit { packing, ..before },
            None => Pursuit {
                claim: self.plugins.claim(&name, self.node())?,
                packing,
                begun_by: Some(push),
            },
        };
        let (taken_in, verdict) = pursuit.claim.pursue(wish);
        for verdict in [taken_in.map(|()| None).boxed(), verdict.map(Some).boxed()] {
            let name = name.clone();
            awaited.push(verdict.map(move |verdict| Progress { push, name, verdict }).boxed());
        }
        self.described.insert(name, Some(pursuit));
        Ok(())
    }

    /// `None` if Envoy is not to get it.
    fn pass(&mut self, part: Part) -> Option<Part> {
        match (&part.meaning, self.described.get_mut(&part.name)) {
            // Envoy knows it under our version, so it gets the resource again instead.
            (Meaning::Heartbeat, Some(Some(pursuit))) => {
                pursuit.packing.wrapper = part.packing.wrapper;
                self.courier.repeat(&part.name);
                return None;
            }
            (Meaning::Heartbeat, _) => return Some(part),
            // istiod says so of every name that it does not know.
            (Meaning::Removed, None) if self.plugins.is_from_file(&part.name) => return None,
            (Meaning::Plain, _) => self.relay.count(Conversion::NoRemoteLoad),
            _ => {}
        }
        if self.courier.wants(&part.name) {
            self.described.insert(part.name.clone(), None);
            if matches!(part.meaning, Meaning::Removed) {
                self.plugins.give_up(&part.name, self.node());
            }
            self.courier.repeat(&part.name);
            self.courier.set_loaded(&part.name, Loaded::Nothing);
            if let Some(foreign) = &mut self.foreign {
                foreign.remove(&part.name);
                foreign.extend(matches!(part.meaning, Meaning::Plain).then(|| part.name.clone()));
            }
        }
        Some(part)
    }

    /// Asks for what Envoy wants, except for the declared plugins, and answers what is done.
    fn catch_up(&mut self, ask: &Ask) {
        let names = self.courier.names().filter(|name| !self.plugins.is_declared(name));
        let wanted: BTreeSet<_> = names.cloned().collect();
        let ended = self.described.extract_if(.., |name, _| !wanted.contains(name));
        for name in ended.filter_map(|(name, plugin)| plugin.map(|_| name)).collect::<Vec<_>>() {
            self.plugins.give_up(&name, self.node());
        }
        self.foreign.iter_mut().for_each(|names| names.retain(|name| wanted.contains(name)));
        let repeated = ask.dropped.as_ref().map(|_| ask.names.clone()).unwrap_or_default();
        self.client.subscribe(wanted, &repeated, &ask.known);
        while let Some(open) = self.client.open.front().filter(|open| self.is_done(open))
            && self.client.paused_until().is_none_or(|until| until <= Instant::now())
        {
            // Until now, Envoy might have kept the plugins that had these names. It ACKs a repeat of
            // what it has rejected, and still keeps them.
            let is_applied = open.refusal.is_none() && !self.client.has_refused(&open.version);
            for name in open.plain.iter().filter(|_| is_applied) {
                self.plugins.give_up(name, self.node());
            }
            self.client.answer_oldest();
        }
    }

    fn is_done(&self, open: &Open) -> bool {
        let is_delivered = |(name, has_ended): (&String, &bool)| match self.described.get(name) {
            Some(Some(it)) => *has_ended && self.courier.has_delivered(name, it.claim.key()),
            _ => true,
        };
        open.refusal.is_some()
            || !self.courier.awaits(&open.nonce) && open.plugins.iter().all(is_delivered)
    }

    fn node(&self) -> &str {
        self.node_id.as_deref().unwrap_or_default()
    }
}

const MAX_REQUESTS: usize = 1024;
const MAX_PROBLEMS: usize = 8;
