use std::sync::Arc;

use larder_cache::{Digest, Module, Store};
use tokio::sync::Semaphore;

use crate::{
    Answer, Code, Error, Options, Outcome, Pattern, Plan, Policy, Request, Source,
    admission::Gate,
    blocking,
    cached::{Cached, not_cached},
    denial::Denials,
    error::Recourse,
    flight::Flights,
    net::{Expiry, Transport},
    oci::{Benched, Grants, ManifestCache, Verdicts},
    oversized::Oversized,
    policy::{Action, Standing, decide},
    queue::Queues,
    rejects::Rejects,
    seed::{Checks, Seeds},
    setback::Setbacks,
    signatures::Rulebook,
};

/// The one way to get a module. Clones share connections, tokens and pulls in flight.
#[derive(Clone)]
pub struct Fetcher(
    pub(crate) Arc<Shared>,
    /// Places for callers who wait for a pull that another has started. Only the clone for
    /// lookups has a limit.
    Option<Arc<Semaphore>>,
);

pub(crate) struct Shared {
    pub(crate) store: Store,
    pub(crate) options: Arc<Options>,
    pub(crate) gate: Arc<Gate>,
    pub(crate) denials: Arc<Denials>,
    pub(crate) rules: Arc<Rulebook>,
    seeds: Arc<Seeds>,
    pub(crate) rejects: Rejects,
    pub(crate) transport: Arc<Transport>,
    pub(crate) grants: Grants,
    pub(crate) manifests: ManifestCache,
    pub(crate) benched: Benched,
    pub(crate) verdicts: Verdicts,
    pub(crate) flights: Flights,
    pub(crate) setbacks: Setbacks,
    pub(crate) queues: Queues,
    pub(crate) oversized: Oversized,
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
        let (seeds, options) =
            (Arc::new(Seeds::new(&options.seed_dirs, store.limits())), Arc::new(options));
        let shared = Shared {
            rules: Arc::new(Rulebook::new(store.clone(), seeds.stores())),
            seeds,
            store,
            gate: Arc::new(Gate::new(options.admission.clone())),
            denials: Arc::default(),
            rejects: Rejects::default(),
            transport: Transport::new(options.clone()),
            options,
            grants: Grants::default(),
            manifests: ManifestCache::default(),
            benched: Benched::default(),
            verdicts: Verdicts::default(),
            flights: Flights::default(),
            setbacks: Setbacks::default(),
            queues: Queues::default(),
            oversized: Oversized::default(),
        };
        Self(Arc::new(shared), None)
    }

    /// A clone for lookups by other programs, which may come in any number. At most so many wait
    /// for pulls that others have started, and their pulls are limited too. Further ones are
    /// treated as if the source were unavailable. Other callers queue, and are never refused.
    #[must_use]
    pub fn with_max_waiting(&self, callers: u16) -> Self {
        Self(self.0.clone(), Some(Arc::new(Semaphore::new(callers.into()))))
    }

    /// The cache that it fills.
    pub fn store(&self) -> &Store {
        &self.0.store
    }

    /// From now on, refuses the indexes, manifests and modules with these digests or prefixes, and
    /// no others.
    pub fn deny(&self, digests: &(impl crate::DenyList + ?Sized)) {
        self.0.denials.replace(digests.prefixes());
        self.0.rejects.clear();
    }

    /// Gives the module, from the cache or its source as the policy says.
    ///
    /// Callers of one module share a pull, and dropping this future does not cancel it.
    pub async fn fetch(&self, request: &Request) -> Result<Answer, Error> {
        let answer = match self.0.hit_at_hand(request) {
            Some(cached) => cached.answer(request, Outcome::Hit)?,
            // Boxed, so that a hit does not carry its state.
            None => Box::pin(self.seek(request)).await?,
        };
        self.0.release(answer).await
    }

    /// Whether the pull for this request is waiting for its turn behind work that is moving.
    /// A few seconds after that work stalls, this is false.
    pub fn is_queued(&self, request: &Request) -> bool {
        self.0.flights.is_queued(request, self.1.is_some())
    }

    /// Ends the pulls of the request's source and forgets its failures, so that the next fetch
    /// starts anew. Callers who were waiting share the new pull. A pause after a 429 stays.
    pub fn restart(&self, request: &Request) {
        let source = &request.source;
        self.0.setbacks.forget(request);
        match source.reference() {
            Some(reference) => self.0.transport.outages.allow_probe(reference.endpoint()),
            None => self.0.transport.outages.allow_probe(source.host()),
        }
        self.0.flights.cancel(source);
    }

    /// Ends when a host that was down answers again, counting from this call.
    pub fn next_recovery(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        let mut recoveries = self.0.transport.outages.recoveries();
        async move {
            if recoveries.changed().await.is_err() {
                std::future::pending().await
            }
        }
    }

    /// Says what [`fetch`](Self::fetch) would do, with no request and no write.
    pub async fn plan(&self, request: &Request) -> Result<Plan, Error> {
        Ok(match self.0.look(request, &[]).await? {
            (Action::Serve, Some(cached)) => {
                Plan::Hit(self.0.release(cached.answer(request, Outcome::Hit)?).await?)
            }
            (Action::Revalidate | Action::Endorse, _) => Plan::Revalidate,
            _ => Plan::Pull,
        })
    }

    /// Gives a cached module by its digest. One that was damaged or deleted on
    /// disk is pulled again, unless its URL held a secret or was a file.
    pub async fn module(&self, digest: Digest) -> Result<Module, Error> {
        let Shared { store, denials, rules, gate, .. } = &*self.0;
        denials.check([Some(digest)])?;
        match store.module_at_hand(&digest) {
            Some(module) if denials.has_cleared(rules, digest, rules.number_at_hand()) => {
                gate.admit_cached(&module).await.map(|()| module)
            }
            _ => Box::pin(self.seek_module(digest)).await,
        }
    }

    /// Reads every registry's TLS files, and fails on the first that is of no use. This blocks.
    pub fn check_tls_files(&self) -> Result<(), Error> {
        self.0.transport.trusts.check_files()
    }

    /// When the registries' own authorities and client certificates expire. This blocks.
    pub fn expiries(&self) -> Vec<Expiry> {
        self.0.transport.trusts.expiries()
    }

    /// Waits for the downloads that are under way, including those whose callers have left.
    pub async fn settle(&self) {
        self.0.queues.downloads_ended().await;
    }

    async fn seek(&self, request: &Request) -> Result<Answer, Error> {
        match self.0.look(request, &[Action::Serve]).await? {
            (Action::Serve, Some(cached)) => cached.answer(request, Outcome::Hit),
            (Action::Revalidate, _) if self.0.options.stale_if_error => {
                self.revalidate(request).await
            }
            _ => self.pull(request, false).await,
        }
    }

    async fn pull(&self, request: &Request, has_stale_copy: bool) -> Result<Answer, Error> {
        loop {
            let mut flight = self.0.flights.join(&self.0, request, self.1.as_ref())?;
            let result = match has_stale_copy {
                true => flight.result_while_moving().await,
                false => flight.result().await,
            };
            if result.is_ok() || !flight.is_cancelled() {
                return result;
            }
        }
    }

    async fn seek_module(&self, digest: Digest) -> Result<Module, Error> {
        let shared = self.0.clone();
        let (module, lost) = blocking(move || {
            let Shared { store, denials, rules, .. } = &*shared;
            match store.module(&digest)? {
                None => Ok((None, store.entries_of_lost(&digest)?)),
                found => denials.check_origins(store, rules, digest).map(|()| (found, Vec::new())),
            }
        })
        .await?;
        if let Some(module) = module {
            return self.0.gate.admit_cached(&module).await.map(|()| module);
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

    /// Asks the source, but keeps the caller waiting only while that looks promising.
    async fn revalidate(&self, request: &Request) -> Result<Answer, Error> {
        let result = match self.0.setbacks.in_force(request) {
            Some(error) => Err(error),
            None => self.pull(request, true).await,
        };
        match result {
            Err(error) if error.recourse != Recourse::None => {
                match self.0.look(request, &[Action::Serve, Action::Revalidate]).await? {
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

impl Shared {
    /// The rules may have changed since the module was cached.
    pub(crate) async fn release(&self, answer: Answer) -> Result<Answer, Error> {
        self.denials.check_answer(&answer)?;
        self.gate.admit_cached(&answer.module).await.map(|()| answer)
    }

    /// Whether the source may be named at all.
    pub(crate) fn allow(&self, request: &Request) -> Result<(), Error> {
        if [&request.version, &request.secret]
            .into_iter()
            .flatten()
            .any(|text| text.len() > MAX_PARAMETER)
        {
            let detail =
                format!("the version or the secret's name is longer than {MAX_PARAMETER} bytes");
            return Err(Error::new(Code::InvalidRequest, detail));
        }
        if !Pattern::allow(&self.options.allow_sources, &request.source) {
            let detail =
                "checking allowSources: no pattern matches the source; add one if it is to be used";
            return Err(Error::new(Code::ForbiddenSource, detail));
        }
        Ok(())
    }

    pub(crate) fn may_ask(&self, request: &Request) -> bool {
        !self.options.offline && request.policy != Some(Policy::Never)
    }

    /// The hit that [`look`](Self::look) would find, if that takes no other thread.
    fn hit_at_hand(&self, request: &Request) -> Option<Cached> {
        self.allow(request).ok()?;
        let policy = request.effective_policy();
        let serves = |standing| decide(policy, self.options.offline, standing) == Action::Serve;
        Cached::at_hand(&request.store(&self.store), &self.rules, request, serves)
    }

    /// Consults the cache, the seeds and the policy. A refusal is an error. The module is
    /// leased if the action is one on which the caller `hands_out` the cached copy.
    /// With no such action, nothing is written.
    pub(crate) async fn look(
        &self,
        request: &Request,
        hands_out: &'static [Action],
    ) -> Result<(Action, Option<Cached>), Error> {
        self.allow(request)?;
        let policy = request.effective_policy();
        let (offline, may_ask) = (self.options.offline, self.may_ask(request));
        let action = move |standing| decide(policy, offline, standing);
        let (store, seeds, owned) =
            (request.store(&self.store), self.seeds.clone(), request.clone());
        let checks = Checks {
            gate: self.gate.clone(),
            denials: self.denials.clone(),
            rules: self.rules.clone(),
        };
        let cached = blocking(move || {
            if owned.source.reference().is_none() {
                // No download could satisfy a rule.
                checks.rules.recall(&owned.source, &[])?;
            }
            let is_handed_out = |standing| hands_out.contains(&action(standing));
            let cached = Cached::find(&store, &checks.rules, &owned, is_handed_out)?;
            if cached.as_ref().is_some_and(|cached| cached.standing != Standing::Unusable) {
                return Ok(cached);
            }
            match seeds.offer(&store, &checks, &owned, !hands_out.is_empty()) {
                Err(error) if !may_ask => Err(error),
                offer => Ok(offer.ok().flatten().or(cached)),
            }
        })
        .await?;
        let refusal = cached.as_ref().and_then(|cached| cached.approval.clone().err());
        match (action(cached.as_ref().map_or(Standing::Unusable, |it| it.standing)), refusal) {
            (Action::Refuse, _) => Err(not_cached(cached.as_ref(), offline)),
            (action, None) => Ok((action, cached)),
            (_, Some(refusal)) if !may_ask => Err(refusal),
            (Action::Serve, Some(_)) => Ok((Action::Endorse, cached)),
            (_, Some(_)) => Ok((Action::Pull, cached)),
        }
    }
}

const MAX_PARAMETER: usize = 1024;
