//! Brings the board to one stream from Envoy, and takes Envoy's answers back to the plugins.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;
use tonic::Status;

use super::protocol::Ask;
use crate::{envoy::Resource, plugins::Plugins};

pub(super) struct Courier {
    plugins: Arc<Plugins>,
    /// The names that the stream wants, each with what it was last sent.
    subscriptions: BTreeMap<String, Option<Arc<Resource>>>,
    /// Newest first.
    unanswered: VecDeque<Parcel>,
    /// Envoy may answer only the last of several responses, so each gets time for its own answer.
    quiet_until: Option<Instant>,
    sent: u64,
}

struct Parcel {
    nonce: String,
    /// Its name on the board, and what was sent. `None` for a control plane's own response.
    plugin: Option<(String, Arc<Resource>)>,
}

/// What a request is the first answer to.
pub(super) enum Answered {
    Nothing,
    Plugin(String),
    /// What a control plane's response had besides plugins.
    Rest,
}

impl Courier {
    pub(super) fn new(plugins: Arc<Plugins>) -> Self {
        let (subscriptions, unanswered) = Default::default();
        Self { plugins, subscriptions, unanswered, quiet_until: None, sent: 0 }
    }

    /// The next thing to send, with its nonce. `key_of` says which plugin a name stands for, if any.
    pub(super) fn news(
        &mut self,
        key_of: impl Fn(&str) -> Option<String>,
        is_withheld: impl Fn(&Resource) -> bool,
    ) -> Option<(String, Arc<Resource>)> {
        self.quiet_until.take_if(|until| *until <= Instant::now());
        let board = self.plugins.board().borrow();
        let mut subscriptions =
            self.subscriptions.iter_mut().filter(|_| self.quiet_until.is_none());
        let (key, resource) = subscriptions.find_map(|(name, sent)| {
            let key = key_of(name)?;
            let current = board.get(&key).filter(|current| !is_withheld(current))?;
            let is_news =
                sent.replace(current.clone()).is_none_or(|sent| !Arc::ptr_eq(&sent, current));
            is_news.then(|| (key, current.clone()))
        })?;
        drop(board);
        self.sent += 1;
        let nonce = format!("larder-{}", self.sent);
        self.await_answer(nonce.clone(), Some((key, resource.clone())));
        Some((nonce, resource))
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
        self.subscriptions.retain(|name, _| match &ask.dropped {
            Some(dropped) => !dropped.contains(name),
            None => ask.names.contains(name),
        });
        for name in &ask.names {
            // In delta, what Envoy names is sent even if it says that it has it. It ignores a repeat.
            self.subscriptions.entry(name.clone()).or_default().take_if(|_| ask.dropped.is_some());
        }
        if self.subscriptions.len() > MAX_SUBSCRIPTIONS {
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
        self.plugins.hear(&key, &resource, ask.refusal.as_ref().map(|it| shortened(&it.message)));
        Ok(Answered::Plugin(resource.name.clone()))
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        self.subscriptions.keys()
    }

    pub(super) fn wants(&self, name: &str) -> bool {
        self.subscriptions.contains_key(name)
    }

    /// Has a name's resource sent once more.
    pub(super) fn repeat(&mut self, name: &str) {
        self.subscriptions.get_mut(name).map(Option::take);
    }

    /// Whether Envoy has answered what the board has for it now.
    pub(super) fn has_delivered(&self, name: &str, key: &str) -> bool {
        let (sent, board) =
            (self.subscriptions.get(name).cloned().flatten(), self.plugins.board().borrow());
        sent.zip(board.get(key)).is_some_and(|(sent, current)| Arc::ptr_eq(&sent, current))
            && self.unanswered.iter().flat_map(|parcel| &parcel.plugin).all(|(own, _)| own != key)
    }
}

pub(super) fn shortened(text: &str) -> String {
    text.chars().take(300).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

const PATIENCE: Duration = Duration::from_secs(2);
const MAX_UNANSWERED: usize = 64;
const MAX_SUBSCRIPTIONS: usize = 10_000;
