//! The pull policy, and the steps that every pull takes whatever its source: waiting for permits
//! and locks, downloading, and committing to the cache.

mod apply_policy;
mod backoff;
mod cached;
mod commit;
mod concurrency;
mod context;
mod download;
mod download_lock;
mod oversized;
mod pull_secret;
mod record;
mod seed;
mod stall_deadline;

use larder_cache::{Digest, Store};

pub(crate) use self::{
    apply_policy::Action,
    cached::{CachedModule, Freshness, check_pin},
    commit::Fetched,
    context::PullContext,
    download::{Downloadable, ExpectedBody, download},
    pull_secret::{describe_unmatched, named_secret},
    stall_deadline::StallDeadline,
};
use crate::{
    blocking::blocking,
    error::Error,
    request::{Event, Request},
    verify::SignatureSet,
};

/// One request that is being worked on. The other files of this folder add its steps as methods.
pub(crate) struct Pull<'a> {
    pub(crate) context: &'a PullContext,
    pub(crate) request: &'a Request,
    pub(crate) stall_deadline: StallDeadline,
    /// Whether the request came through
    /// [`Fetcher::with_max_waiting`](crate::Fetcher::with_max_waiting), and so has lower limits.
    pub(crate) is_lookup: bool,
}

impl<'a> Pull<'a> {
    /// A pull that no other caller waits for.
    pub(crate) fn unshared(context: &'a PullContext, request: &'a Request) -> Self {
        Self { context, request, stall_deadline: StallDeadline::new(false), is_lookup: false }
    }

    pub(crate) async fn stored_signatures(
        &self,
        subjects: Vec<Digest>,
    ) -> Result<SignatureSet, Error> {
        let (signature_policy, source) =
            (self.context.signature_policy.clone(), self.request.source.clone());
        blocking(move || Ok(signature_policy.stored(&source, &subjects))).await
    }

    /// Runs `work` with the cache on a blocking thread.
    pub(crate) async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let store = self.request.store(&self.context.store);
        blocking(move || work(&store)).await
    }

    pub(crate) fn notify(&self, event: Event) {
        if let Some(observer) = &self.context.options.observer {
            observer(&self.request.source, event);
        }
    }
}

/// The log target of the events about a pull's result. Commands mute it and report results
/// themselves. It is also the default target in this folder, so other events here must name one.
pub(crate) const LOG_TARGET: &str = "larder_fetcher::pull";
