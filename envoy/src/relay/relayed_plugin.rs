//! One plugin that the control plane has named on a stream, and how far it has got.

use futures_util::{
    FutureExt, StreamExt,
    future::ready,
    stream::{self, BoxStream},
};
use tokio::sync::oneshot;

use crate::{
    envoy::xds::protocol::Packing,
    plugins::{Claim, Verdict, Wish},
};

pub(super) struct Pursuit {
    pub(super) claim: Claim,
    pub(super) packing: Packing,
    /// The latest wish. Dropping the sender ends its progress, so that a newer wish replaces it.
    wish: Option<(Wish, oneshot::Sender<()>)>,
    /// The number of the last response that Envoy was sent before the wish changed.
    changed_after: u64,
    /// Whether the next push goes to the plugin even if it repeats the wish.
    was_nacked: bool,
    is_on_board: bool,
    has_settled: bool,
}

/// What has become of a plugin's latest wish.
pub(super) struct Progress {
    pub(super) name: String,
    /// `None` if it has only taken the wish in.
    pub(super) verdict: Option<Verdict>,
}

pub(super) type ProgressStream = BoxStream<'static, Progress>;

impl Pursuit {
    pub(super) fn new(claim: Claim) -> Self {
        Self {
            claim,
            packing: Packing::default(),
            wish: None,
            changed_after: 0,
            was_nacked: false,
            is_on_board: false,
            has_settled: false,
        }
    }

    /// `None` if the plugin has that wish already. In state-of-the-world, each push repeats them all.
    pub(super) fn pursue(&mut self, wish: Wish, last_sent: u64) -> Option<ProgressStream> {
        let is_repeat = self.wish.as_ref().is_some_and(|(last, _)| *last == wish);
        if !is_repeat {
            self.changed_after = last_sent;
        }
        // Another stream of the same Envoy may have told the plugin otherwise since.
        if !std::mem::take(&mut self.was_nacked) && is_repeat && self.claim.was_last_told(&wish) {
            return None;
        }
        let (name, (cancel, cancelled)) = (wish.name.clone(), oneshot::channel());
        (self.wish, self.has_settled) = (Some((wish.clone(), cancel)), false);
        let steps =
            self.claim.pursue(wish).into_stream().flat_map(|verdict| {
                stream::once(ready(None)).chain(verdict.map(Some).into_stream())
            });
        let progress = steps.map(move |verdict| Progress { name: name.clone(), verdict });
        Some(progress.take_until(cancelled).boxed())
    }

    pub(super) fn advance(&mut self, has_verdict: bool) {
        (self.is_on_board, self.has_settled) = (true, has_verdict);
    }

    /// Returns whether the response with that number was sent under the latest wish.
    pub(super) fn on_nack(&mut self, number: u64) -> bool {
        // The status shows a NACK only a little later, so it cannot answer a push that comes at once.
        self.was_nacked = true;
        number > self.changed_after
    }

    /// Whether the board reflects a push of this stream.
    pub(super) fn is_on_board(&self) -> bool {
        self.is_on_board
    }

    /// Whether the first attempt at the latest wish has ended, or is overdue.
    pub(super) fn has_settled(&self) -> bool {
        self.has_settled
    }
}
