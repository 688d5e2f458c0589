//! [`Fetcher`], the entry point: serves hits from the cache, and starts or joins a pull for the rest.

mod by_digest;
mod checks;
mod push;
mod run_pull;
mod shared_pull;
mod tags;

use std::sync::Arc;

use larder_cache::Store;
use tokio::sync::Semaphore;

use self::shared_pull::SharedPulls;
pub use self::tags::TagsInRange;
use crate::{
    error::{Error, RetryHint},
    net::Expiry,
    pull::{Action, Pull, PullContext},
    request::{Answer, Options, Outcome, Plan, Request},
    sources::{SourcePull, SourceState},
};

/// The one way to get a module. Clones share connections, tokens and running pulls.
#[derive(Clone)]
pub struct Fetcher {
    pub(crate) context: Arc<PullContext>,
    sources: Arc<SourceState>,
    shared_pulls: Arc<SharedPulls>,
    /// Permits for callers who wait for a pull that another caller started. Only a clone from
    /// [`with_max_waiting`](Self::with_max_waiting) has this limit.
    waiter_permits: Option<Arc<Semaphore>>,
}

impl Fetcher {
    /// Reads no file and opens no connection until a pull needs one.
    pub fn new(store: Store, options: Options) -> Self {
        for (registry, _) in
            options.registries.iter().filter(|(_, entry)| entry.insecure_skip_verify)
        {
            tracing::warn!(
                registry,
                "insecureSkipVerify is set, so anyone on the way can pose as this registry"
            );
        }
        Self {
            context: Arc::new(PullContext::new(store, options)),
            sources: Arc::default(),
            shared_pulls: Arc::default(),
            waiter_permits: None,
        }
    }

    /// Returns a clone for lookups, which are requests from other programs and may come in any
    /// number. At most `callers` lookups wait for pulls that others started, and the number of
    /// their own pulls is limited too. Further lookups fail as if the source were unavailable.
    /// Callers of other clones queue, and are never refused.
    #[must_use]
    pub fn with_max_waiting(&self, callers: u16) -> Self {
        Self { waiter_permits: Some(Arc::new(Semaphore::new(callers.into()))), ..self.clone() }
    }

    /// The cache that this fetcher fills.
    pub fn store(&self) -> &Store {
        &self.context.store
    }

    /// Returns the module, from the cache or from its source as the pull policy says.
    ///
    /// Callers with the same request share a pull, and dropping this future does not cancel it.
    pub async fn fetch(&self, request: &Request) -> Result<Answer, Error> {
        let request = &*self.resolve(request).await?;
        let answer = match self.context.apply_policy(request, &[Action::Serve]).await? {
            (Action::Serve, Some(cached)) => cached.answer(request, Outcome::Hit)?,
            (Action::Revalidate, _) if self.context.options.stale_if_error => {
                self.revalidate(request).await?
            }
            _ => self.pull(request, false).await?,
        };
        self.context.recheck(answer).await
    }

    /// Whether the pull for this request is waiting for a permit or a lock behind other pulls that
    /// are making progress. A few seconds after those stall, this is false.
    pub fn is_queued(&self, request: &Request) -> bool {
        self.shared_pulls.is_queued(request, self.is_for_lookups())
    }

    /// Cancels the pulls of the request's source and forgets its failures, so that the next fetch
    /// starts afresh. Callers who were waiting share the new pull. A pause after a 429 remains.
    pub fn restart(&self, request: &Request) {
        let source = &request.source;
        self.context.backoff.forget(request);
        match source.reference() {
            Some(reference) => self.context.transport.outages.allow_probe(reference.endpoint()),
            None => self.context.transport.outages.allow_probe(source.host()),
        }
        self.shared_pulls.cancel(source);
    }

    /// Completes the next time that a host which was down answers again.
    pub fn next_recovery(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        let mut recoveries = self.context.transport.outages.recoveries();
        async move {
            if recoveries.changed().await.is_err() {
                std::future::pending().await
            }
        }
    }

    /// Says what [`fetch`](Self::fetch) would do, with no request and no write.
    pub async fn plan(&self, request: &Request) -> Result<Plan, Error> {
        if request.semver.is_some() && self.context.may_ask(request) {
            return Ok(Plan::Revalidate);
        }
        let request = &*self.resolve(request).await?;
        Ok(match self.context.apply_policy(request, &[]).await? {
            (Action::Serve, Some(cached)) => {
                Plan::Hit(self.context.recheck(cached.answer(request, Outcome::Hit)?).await?)
            }
            (Action::Revalidate | Action::FetchSignatures, _) => Plan::Revalidate,
            _ => Plan::Pull,
        })
    }

    /// Reads every registry's TLS files, and fails on the first that is unusable. This blocks.
    pub fn check_tls_files(&self) -> Result<(), Error> {
        self.context.transport.registry_tls.check_files()
    }

    /// When the registries' own authorities and client certificates expire. This blocks.
    pub fn expiries(&self) -> Vec<Expiry> {
        self.context.transport.registry_tls.expiries()
    }

    /// Waits for the downloads that are under way, including those whose callers have left.
    pub async fn wait_for_downloads(&self) {
        self.context.concurrency.downloads_ended().await;
    }

    /// A pull that no other caller can join, for an import, an export or a further check.
    pub(crate) fn unshared_pull<'a>(&'a self, request: &'a Request) -> SourcePull<'a> {
        SourcePull { pull: Pull::unshared(&self.context, request), state: &self.sources }
    }

    /// Whether this clone came from [`with_max_waiting`](Self::with_max_waiting).
    fn is_for_lookups(&self) -> bool {
        self.waiter_permits.is_some()
    }

    /// Joins or starts the request's pull, and starts again if that pull is cancelled.
    async fn pull(&self, request: &Request, has_stale_copy: bool) -> Result<Answer, Error> {
        loop {
            let mut shared_pull = self.join_pull(request)?;
            let result = match has_stale_copy {
                true => shared_pull.result_while_moving().await,
                false => shared_pull.result().await,
            };
            if result.is_ok() || !shared_pull.is_cancelled() {
                return result;
            }
        }
    }

    /// Asks the source whether the cached copy is current. Serves the copy as stale if the source
    /// fails or stalls.
    async fn revalidate(&self, request: &Request) -> Result<Answer, Error> {
        let result = match self.context.backoff.active_error(request) {
            Some(error) => Err(error),
            None => self.pull(request, true).await,
        };
        match result {
            Err(error) if error.retry_hint != RetryHint::GiveUp => {
                match self
                    .context
                    .apply_policy(request, &[Action::Serve, Action::Revalidate])
                    .await?
                {
                    (Action::Serve | Action::Revalidate, Some(cached)) => {
                        tracing::debug!(url = %request.source, %error, "serving the cached copy");
                        Ok(Answer {
                            failure: Some(error),
                            ..cached.answer(request, Outcome::Stale)?
                        })
                    }
                    _ => Err(error),
                }
            }
            other => other,
        }
    }
}
