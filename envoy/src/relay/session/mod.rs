//! ECDS on a relayed stream, with no I/O.
//!
//! Of each push, Envoy gets at once what needs no pull. Each plugin follows in a response of our
//! own, and the push is answered when Envoy has answered them all.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;
use tokio::{sync::watch, time::Instant};
use tonic::Status;

use super::{
    Conversion, Relay,
    client::{Client, Open},
    pursuit::{Progress, ProgressStream, Pursuit},
    push::{Meaning, Part, Push},
};
use crate::{
    envoy::{
        Resources, fields,
        messages::EXTENSION_CONFIG,
        xds::{
            courier::{Answered, Changes, Courier, Offer, Update},
            protocol::{Ask, Packing, Refusal, Variant, with_labels},
            undecodable,
        },
    },
    plugins::{Claim, FileNames, Loaded, Plugins, Verdict, Wish},
};

pub(super) struct Exchange {
    variant: Variant,
    plugins: Arc<Plugins>,
    relay: Arc<Relay>,
    courier: Courier,
    client: Client,
    node_id: Option<String>,
    /// A change of the declared plugins shows as a change of the board.
    board: watch::Receiver<Resources>,
    file_names: FileNames,
    described: BTreeMap<String, Described>,
    /// Names for which Envoy may have a filter that is none of ours. `None` until it asks for any.
    foreign: Option<BTreeSet<String>>,
}

/// What the control plane has said of a name.
enum Described {
    /// Nothing on this stream yet, but on an earlier one it named a plugin for this Envoy.
    Earlier(Claim),
    Plugin(Box<Pursuit>),
    /// Something that Envoy got directly, with its contents if heartbeats will renew it.
    Other(Option<Vec<u8>>),
}

impl Exchange {
    pub(super) fn new(variant: Variant, plugins: Arc<Plugins>, relay: Arc<Relay>) -> Self {
        Self {
            variant,
            relay,
            courier: Courier::new(variant, plugins.clone()),
            client: Client::new(variant),
            node_id: None,
            board: plugins.board().subscribe(),
            file_names: plugins.file_names(),
            plugins,
            described: BTreeMap::new(),
            foreign: None,
        }
    }

    pub(super) fn next_request(&mut self) -> Option<Bytes> {
        self.client.next_request()
    }

    /// Also brings the control plane up to date with what has happened meanwhile.
    pub(super) fn next_response(&mut self) -> Result<Option<Bytes>, Status> {
        self.follow_file();
        self.answer_pushes();
        if self.client.is_unread() {
            return Err(Status::unavailable("the control plane does not read its stream"));
        }
        Ok(self.courier.news().map(|update| self.respond(&update)))
    }

    /// Once the control plane has gone: see [`Courier::last_news`].
    pub(super) fn last_response(&mut self, with_replacements: bool) -> Option<Bytes> {
        self.follow_file();
        self.client = Client::new(self.variant);
        self.courier.last_news(with_replacements).map(|update| self.respond(&update))
    }

    pub(super) fn courier(&self) -> &Courier {
        &self.courier
    }

    pub(super) fn has_heard_names(&self) -> bool {
        self.foreign.is_some()
    }

    /// When there may be more to do though nothing has happened.
    pub(super) fn next_wake(&self) -> Option<Instant> {
        self.courier.next_wake().into_iter().chain(self.client.paused_until()).min()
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
            self.client.pass(request);
            return Ok(false);
        }
        let ask = self.variant.read(&request).map_err(undecodable)?;
        self.client.imitate(&request).map_err(undecodable)?;
        self.follow_file();
        self.foreign.get_or_insert_with(|| ask.may_have());
        let Changes { added, dropped, answered } = self.courier.hear(&ask)?;
        if let Some(refusal) = &ask.refusal {
            self.hear_refusal(refusal, &answered, &ask.nonce);
        } else if let Answered::Plugins(_, names) = answered {
            for name in names {
                self.set_foreign(&name, false);
                self.assign(&name);
            }
        }
        self.change_names(added, &dropped, &ask);
        self.answer_pushes();
        Ok(true)
    }

    /// Gives what Envoy gets at once, and what [`Self::hear_plugin`] must be told when it comes.
    pub(super) fn hear_control_plane(
        &mut self,
        response: Bytes,
    ) -> Result<(Option<Bytes>, Vec<ProgressStream>), Status> {
        let mut push =
            Push::read(self.variant, response, self.relay.trial()).map_err(undecodable)?;
        self.follow_file();
        let parts = std::mem::take(&mut push.parts);
        let (count, mut passing, mut problems) = (parts.len(), Vec::new(), Vec::new());
        let mut open =
            Open::new(push.version.clone(), push.nonce.clone(), self.courier.last_sent());
        let mut awaited = Vec::new();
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
                Ok(Part { meaning: Meaning::Remote(wish), packing, .. }) => {
                    match self.pursue(*wish, packing, &mut open) {
                        Ok(progress) => awaited.extend(progress),
                        Err(problem) => problems.push(problem),
                    }
                }
                Ok(part) => passing.extend(self.pass(part)),
            }
        }
        if !problems.is_empty() {
            let message = problems[..problems.len().min(MAX_PROBLEMS)].join("; ");
            if !self.client.has_refused(&push.version) {
                tracing::warn!(problem = message, "refusing what the control plane sent");
            }
            open.refusal = Some(Refusal::new(message));
        }
        let plain = passing.iter().filter(|part| matches!(part.meaning, Meaning::Plain));
        open.plain = plain.map(|part| part.name.clone()).collect();
        let rest = push.rest(passing, count).map(|rest| {
            let labels;
            (open.rest, labels) = self.courier.send_rest(open.nonce.clone());
            with_labels(rest, &labels).map_err(undecodable)
        });
        let is_unknown = |name: &String| {
            matches!(self.described.get(name), None | Some(Described::Earlier(_)))
                && !self.file_names.declared.contains(name)
        };
        self.client.hear(open, || self.courier.names().any(is_unknown));
        Ok((rest.transpose()?, awaited))
    }

    pub(super) fn hear_plugin(&mut self, progress: Progress) {
        let Progress { name, verdict } = progress;
        if let Some(Described::Plugin(pursuit)) = self.described.get_mut(&name) {
            pursuit.advance(verdict.is_some());
        }
        self.assign(&name);
        if let Some(refusal) = verdict.and_then(|verdict| self.count(verdict)) {
            self.client.refuse(|open| open.has_plugin(&name), &refusal);
        }
    }

    fn respond(&self, update: &Update) -> Bytes {
        let packing_of = |name: &str| match self.described.get(name) {
            Some(Described::Plugin(pursuit)) => Some(&pursuit.packing),
            _ => None,
        };
        self.variant.respond(update, packing_of).into()
    }

    /// Counts it in the metrics. Gives the NACK that it calls for, if any.
    fn count(&self, verdict: Verdict) -> Option<Refusal> {
        let has_worked = matches!(verdict, Verdict::Published);
        self.relay.count(if has_worked { Conversion::Success } else { Conversion::FetchFailure });
        let Verdict::Rejected(words) = verdict else { return None };
        Some(Refusal::new(words))
    }

    fn hear_refusal(&mut self, refusal: &Refusal, answered: &Answered, nonce: &str) {
        let is_unreported = match answered {
            Answered::Plugins(number, names) => names.first().is_some_and(|name| {
                let Some(Described::Plugin(pursuit)) = self.described.get_mut(name) else {
                    return false;
                };
                // A push that has changed the plugin since that response is not to blame.
                let is_current = pursuit.on_nack(*number);
                let is_blamed =
                    |open: &Open| open.has_plugin(name) && (is_current || open.after < *number);
                !self.client.refuse(is_blamed, refusal) && is_current
            }),
            other => {
                !self.client.refuse(|open| open.nonce == nonce, refusal)
                    && matches!(other, Answered::Rest)
            }
        };
        if is_unreported {
            self.client.request(Some(refusal.clone()));
        }
    }

    fn pursue(
        &mut self,
        wish: Wish,
        packing: Packing,
        open: &mut Open,
    ) -> Result<Option<ProgressStream>, String> {
        let name = wish.name.clone();
        let claim = match self.described.remove(&name) {
            Some(Described::Plugin(pursuit)) if pursuit.claim.is_in_force() => Ok(pursuit),
            _ => self.plugins.claim(&name, self.node()).map(|it| Box::new(Pursuit::new(it))),
        };
        let mut pursuit = claim.inspect_err(|_| self.assign(&name))?;
        // A time to live has to be renewed, or lifted, even if nothing else has changed.
        if pursuit.packing.has_time_to_live() || packing.has_time_to_live() {
            self.courier.repeat(&name);
        }
        pursuit.packing = packing;
        let progress = pursuit.pursue(wish, open.after);
        if pursuit.has_settled() {
            let refusal = self.count(pursuit.claim.verdict());
            open.refusal = open.refusal.take().or(refusal);
        }
        self.described.insert(name.clone(), Described::Plugin(pursuit));
        self.assign(&name);
        open.add_plugin(name);
        Ok(progress)
    }

    /// `None` if Envoy is not to get it.
    fn pass(&mut self, mut part: Part) -> Option<Part> {
        match (&part.meaning, self.described.get_mut(&part.name)) {
            // Envoy knows it under our version, so it gets the resource again instead.
            (Meaning::Heartbeat, Some(Described::Plugin(pursuit))) => {
                pursuit.packing.wrapper = part.packing.wrapper;
                self.courier.repeat(&part.name);
                return None;
            }
            (Meaning::Heartbeat, Some(Described::Other(Some(contents)))) => {
                part.fill_heartbeat(self.variant, contents);
                return Some(part);
            }
            (Meaning::Heartbeat, _) => return Some(part),
            // istiod says so of every name that it does not know.
            (Meaning::Removed, None) if self.file_names.served.contains(&part.name) => return None,
            (Meaning::Plain, _) => self.relay.count(Conversion::NoRemoteLoad),
            _ => {}
        }
        if self.courier.wants(&part.name) {
            self.described.insert(part.name.clone(), Described::Other(part.renewable.take()));
            if matches!(part.meaning, Meaning::Removed) {
                self.plugins.release(&part.name, self.node());
            }
            self.set_foreign(&part.name, matches!(part.meaning, Meaning::Plain));
            self.assign(&part.name);
            self.courier.repeat(&part.name);
            self.courier.set_loaded(&part.name, Loaded::Nothing);
        }
        Some(part)
    }

    /// Asks for what Envoy wants, except for the declared plugins.
    fn change_names(&mut self, mut added: Vec<String>, dropped: &[String], ask: &Ask<'_>) {
        for name in dropped {
            self.set_foreign(name, false);
            self.end(name);
        }
        for name in &added {
            if let Some(claim) = self.plugins.claim_again(name, self.node()) {
                self.described.insert(name.clone(), Described::Earlier(claim));
            }
            self.assign(name);
        }
        if self.variant == Variant::Delta {
            // It may ask again for a name that it has asked for before.
            added = ask.names.iter().map(|name| name.to_string()).collect();
        }
        added.retain(|name| !self.file_names.declared.contains(name));
        self.client.subscribe(added, dropped, &ask.known);
    }

    fn follow_file(&mut self) {
        if !self.board.borrow_and_update().has_changed() {
            return;
        }
        let before = std::mem::replace(&mut self.file_names, self.plugins.file_names());
        let changed = |before: &BTreeSet<String>, now| -> Vec<String> {
            let names = before.symmetric_difference(now);
            names.filter(|name| self.courier.wants(name)).cloned().collect()
        };
        let redeclared = changed(&before.declared, &self.file_names.declared);
        let served = changed(&before.served, &self.file_names.served);
        let (declared, undeclared): (Vec<_>, Vec<_>) =
            redeclared.into_iter().partition(|name| self.file_names.declared.contains(name));
        declared.iter().for_each(|name| self.end(name));
        declared.iter().chain(&undeclared).chain(&served).for_each(|name| self.assign(name));
        self.client.subscribe(undeclared, &declared, &[]);
    }

    /// The name is no longer asked of the control plane.
    fn end(&mut self, name: &str) {
        let was_plugin =
            self.described.remove(name).is_some_and(|it| !matches!(it, Described::Other(_)));
        if was_plugin {
            self.plugins.release(name, self.node());
        }
    }

    fn set_foreign(&mut self, name: &str, is_foreign: bool) {
        if let Some(names) = &mut self.foreign {
            names.remove(name);
            names.extend(is_foreign.then(|| name.to_owned()));
        }
    }

    /// Tells the courier what the name stands for now.
    fn assign(&mut self, name: &str) {
        let is_foreign = self.foreign.as_ref().is_some_and(|names| names.contains(name));
        let (key, offer) = match self.described.get(name) {
            Some(Described::Plugin(it)) if it.is_on_board() => {
                let offer = if is_foreign { Offer::NoStandInAfterNack } else { Offer::All };
                (Some(it.claim.key()), offer)
            }
            // The board is about older pushes, but a denial or a rollback must not wait.
            Some(Described::Plugin(it)) => (Some(it.claim.key()), Offer::Replacements),
            Some(Described::Earlier(claim)) => (Some(claim.key()), Offer::Replacements),
            Some(Described::Other(_)) => (None, Offer::All),
            None => (self.file_names.served.contains(name).then_some(name), Offer::All),
        };
        self.courier.assign(name, key, offer);
    }

    /// Answers those that are done, in their order.
    fn answer_pushes(&mut self) {
        while self.is_oldest_done()
            && self.client.paused_until().is_none_or(|until| until <= Instant::now())
        {
            // Until now, Envoy might have kept the plugins that had these names.
            for name in self.client.answer_oldest() {
                self.plugins.give_up(&name, self.node());
            }
        }
    }

    fn is_oldest_done(&mut self) -> bool {
        let is_delivered = |name: &str| match self.described.get(name) {
            Some(Described::Plugin(it)) => {
                it.has_settled() && self.courier.has_delivered(name, it.claim.key())
            }
            _ => true,
        };
        self.client.oldest().is_some_and(|open| {
            open.refusal.is_some()
                || self.courier.has_answered(open.rest) && open.is_delivered(is_delivered)
        })
    }

    fn node(&self) -> &str {
        self.node_id.as_deref().unwrap_or_default()
    }
}

const MAX_PROBLEMS: usize = 8;
