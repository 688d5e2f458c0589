use std::sync::Arc;

use larder_cache::{Digest, Module, Store};
use tokio::sync::Semaphore;

use crate::{
    Answer, Code, Error, Options, Outcome, Plan, Policy, Request, Source, blocking,
    cached::{Cached, Check, not_cached},
    error::Recourse,
    flight::Flights,
    net::Transport,
    oci::{Grants, Verdicts},
    policy::{Action, Standing, decide},
    setback::Setbacks,
};

/// The one way to get a module. Clones share connections, tokens and pulls in flight.
#[derive(Clone)]
pub struct Fetcher(Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) store: Store,
    pub(crate) options: Arc<Options>,
    pub(crate) transport: Transport,
    pub(crate) grants: Grants,
    pub(crate) verdicts: Verdicts,
    pub(crate) flights: Flights,
    pub(crate) setbacks: Setbacks,
    pub(crate) downloads: Semaphore,
}

impl Fetcher {
    /// Reads no file and opens no connection until a pull needs one.
    pub fn new(store: Store, options: Options) -> Self {
        let options = Arc::new(options);
        Self(Arc::new(Shared {
            store,
            transport: Transport::new(options.clone()),
            options,
            grants: Grants::default(),
            verdicts: Verdicts::default(),
            flights: Flights::default(),
            setbacks: Setbacks::default(),
            downloads: Semaphore::new(PARALLEL_DOWNLOADS as usize),
        }))
    }

    /// The cache that it fills.
    pub fn store(&self) -> &Store {
        &self.0.store
    }

    /// Gives the module, from the cache or its source as the policy says.
    ///
    /// Callers of one module share a pull, and dropping this future does not cancel it.
    pub async fn fetch(&self, request: &Request) -> Result<Answer, Error> {
        match self.0.look(request, Store::module).await? {
            (Action::Serve, Some(cached)) => Ok(cached.answer(request, Outcome::Hit)),
            (Action::Revalidate, _) if self.0.options.stale_if_error => {
                self.revalidate(request).await
            }
            _ => self.0.flights.join(&self.0, request)?.result().await,
        }
    }

    /// Says what [`fetch`](Self::fetch) would do, with no request and no write.
    pub async fn plan(&self, request: &Request) -> Result<Plan, Error> {
        Ok(match self.0.look(request, Store::inspect).await? {
            (Action::Serve, Some(cached)) => Plan::Hit(cached.answer(request, Outcome::Hit)),
            (Action::Revalidate, _) => Plan::Revalidate,
            _ => Plan::Pull,
        })
    }

    /// Gives a cached module by its digest. One that was damaged or deleted on
    /// disk is pulled again, unless its URL held a secret or was a file.
    pub async fn module(&self, digest: Digest) -> Result<Module, Error> {
        let store = self.store().clone();
        let (module, lost) = blocking(move || match store.module(&digest)? {
            None => Ok((None, store.entries_of_lost(&digest)?)),
            found => Ok((found, Vec::new())),
        })
        .await?;
        if let Some(module) = module {
            return Ok(module);
        }
        let source = lost.iter().find_map(|entry| {
            let source: Source = entry.label.parse().ok()?;
            (entry.is_of(source.name()) && !source.is_file()).then_some(source)
        });
        let missing = format!("looking in the cache: no module has the digest {digest}");
        match source {
            None => Err(Error::new(Code::NotFound, missing).noting("look it up by its URL first")),
            Some(source) => {
                let request = Request { pin: Some(digest), ..Request::new(source) };
                Ok(self
                    .fetch(&request)
                    .await
                    .map_err(|error| error.during(missing + " any more"))?
                    .module)
            }
        }
    }

    /// Waits for the downloads that are under way, including those whose callers have left.
    pub async fn settle(&self) {
        drop(self.0.downloads.acquire_many(PARALLEL_DOWNLOADS).await);
    }

    /// Asks the source, but keeps the caller waiting only while that looks promising.
    async fn revalidate(&self, request: &Request) -> Result<Answer, Error> {
        let result = match self.0.setbacks.in_force(request.source.name()) {
            Some(error) => Err(error),
            None => {
                async { self.0.flights.join(&self.0, request)?.result_while_moving().await }.await
            }
        };
        match result {
            Err(error) if error.recourse != Recourse::None => {
                match self.0.look(request, Store::module).await? {
                    (Action::Serve | Action::Revalidate, Some(cached)) => {
                        tracing::debug!(url = %request.source, %error, "serving the cached copy");
                        Ok(Answer {
                            failure: Some(error),
                            ..cached.answer(request, Outcome::Stale)
                        })
                    }
                    _ => Err(error),
                }
            }
            other => other,
        }
    }
}

impl Shared {
    /// Consults the cache and the policy. A refusal is an error.
    pub(crate) async fn look(
        &self,
        request: &Request,
        check: Check,
    ) -> Result<(Action, Option<Cached>), Error> {
        if request.version.as_ref().is_some_and(|version| version.len() > MAX_VERSION_LENGTH) {
            let detail = format!("the version is longer than {MAX_VERSION_LENGTH} bytes");
            return Err(Error::new(Code::InvalidRequest, detail));
        }
        let (store, owned) = (self.store.clone(), request.clone());
        let cached = blocking(move || Cached::find(&store, &owned, check)).await?;
        let policy: Policy = request.policy.unwrap_or_else(|| request.source.default_policy());
        let standing = cached.as_ref().map_or(Standing::Unusable, |cached| cached.standing);
        match decide(policy, self.options.offline, standing) {
            Action::Refuse => Err(not_cached(cached.as_ref(), self.options.offline)),
            action => Ok((action, cached)),
        }
    }
}

const PARALLEL_DOWNLOADS: u32 = 8;
const MAX_VERSION_LENGTH: usize = 1024;
