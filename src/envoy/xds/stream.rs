//! One stream from Envoy.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use futures_util::{Stream, stream};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use tonic::{Status, Streaming};

use super::protocol::{Protocol, Subscriptions};
use crate::{envoy::Resource, plugins::Plugins};

struct Conversation<P> {
    requests: Streaming<P>,
    plugins: Arc<Plugins>,
    board: watch::Receiver<BTreeMap<String, Arc<Resource>>>,
    subscriptions: Subscriptions,
    unanswered: VecDeque<(String, Arc<Resource>)>,
    /// Envoy may answer only the last of several responses, so each gets time for its own answer.
    quiet_until: Option<Instant>,
    sent: u64,
}

pub(super) fn converse<P: Protocol>(
    requests: Streaming<P>,
    plugins: Arc<Plugins>,
) -> impl Stream<Item = Result<P::Response, Status>> + Send {
    let conversation = Conversation {
        requests,
        board: plugins.board().subscribe(),
        plugins,
        subscriptions: Subscriptions::new(),
        unanswered: VecDeque::new(),
        quiet_until: None,
        sent: 0,
    };
    stream::try_unfold(conversation, async |mut conversation| {
        Ok(conversation.next().await?.map(|response| (response, conversation)))
    })
}

impl<P: Protocol> Conversation<P> {
    async fn next(&mut self) -> Result<Option<P::Response>, Status> {
        loop {
            if let Some(response) = self.quiet_until.is_none().then(|| self.news()).flatten() {
                return Ok(Some(response));
            }
            let quiet_until = self.quiet_until;
            tokio::select! {
                request = self.requests.message() => match request? {
                    Some(request) => self.hear(request)?,
                    None => return Ok(None),
                },
                Ok(()) = self.board.changed() => {}
                () = sleep_until(quiet_until.unwrap_or_else(Instant::now)), if quiet_until.is_some() => {
                    self.quiet_until = None;
                }
            }
        }
    }

    fn news(&mut self) -> Option<P::Response> {
        let board = self.board.borrow_and_update();
        let (sent, resource) = self.subscriptions.iter_mut().find_map(|(name, sent)| {
            let current = board.get(name)?;
            sent.as_ref().is_none_or(|sent| !Arc::ptr_eq(sent, current)).then_some((sent, current))
        })?;
        *sent = Some(resource.clone());
        self.sent += 1;
        self.unanswered.truncate(MAX_UNANSWERED);
        self.unanswered.push_front((self.sent.to_string(), resource.clone()));
        self.quiet_until = Some(Instant::now() + PATIENCE);
        Some(P::respond(resource, self.sent.to_string()))
    }

    fn hear(&mut self, request: P) -> Result<(), Status> {
        let Some((nonce, refusal)) = request.read(&mut self.subscriptions) else { return Ok(()) };
        if self.subscriptions.len() > MAX_SUBSCRIPTIONS {
            return Err(Status::resource_exhausted(format!("more than {MAX_SUBSCRIPTIONS} names")));
        }
        if nonce.is_empty() {
            let unknown = self.subscriptions.keys().find(|name| !self.plugins.knows(name));
            if let Some(name) = unknown.map(|name| shortened(name)) {
                tracing::warn!(
                    name,
                    "Envoy asks for a plugin that is not declared, and will wait for it"
                );
            }
        }
        // A nonce is repeated when only the subscriptions change, so its first answer counts.
        if let Some(place) = self.unanswered.iter().position(|(sent, _)| *sent == nonce)
            && let Some((_, resource)) = self.unanswered.remove(place)
        {
            self.plugins.hear(&resource, refusal.map(|refusal| shortened(&refusal.message)));
            self.quiet_until.take_if(|_| place == 0);
        }
        Ok(())
    }
}

fn shortened(text: &str) -> String {
    text.chars().take(300).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

const PATIENCE: Duration = Duration::from_secs(2);
const MAX_UNANSWERED: usize = 64;
const MAX_SUBSCRIPTIONS: usize = 10_000;
