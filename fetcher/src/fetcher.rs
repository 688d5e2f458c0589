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
    flight::{Flight, Flights},
    net::{Expiry, Transport},
    oci::{Benched, Grants, ManifestCache, Verdicts},
    policy::{Action, Standing, decide},
    rejects::Rejects,
    seed::{Checks, Seeds},
    setback::Setbacks,
    signatures::Rulebook,
    turns::Slots,
};

/// The one way to get a module. Clones share connections, tokens and pulls in flight.
#[derive(Clone)]
pub struct Fetcher(
    pub(crate) Arc<Shared>,
    /// Places for callers who wait for a pull that another has started.
    Arc<Semaphore>,
);

pub(crate) struct Shared {
    pub(crate) store: Store,
    pub(crate) options: Arc<Options>,
    pub(crate) gate: Arc<Gate>,
    pub(crate) denials: Arc<Denials>,
    pub(crate) rules: Arc<Rulebook>,
    seeds: Arc<Seeds>,
    pub(crate) rejects: Rejects,
    pub(crate) transport: Transport,
    pub(crate) grants: Grants,
    pub(crate) manifests: ManifestCache,
    pub(crate) benched: Benched,
    pub(crate) verdicts: Verdicts,
    pub(crate) flights: Flights,
    pub(crate) setbacks: Setbacks,
    pub(crate) slots: Slots,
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
            slots: Slots::default(),
        };
        Self(Arc::new(shared), Arc::new(Semaphore::new(Semaphore::MAX_PERMITS)))
    }

    /// A clone through which at most so many callers wait for pulls that others have started.
    /// Further ones are treated as if the source were unavailable.
    #[must_use]
    pub fn with_max_waiting(&self, callers: u16) -> Self {
        Self(self.0.clone(), Arc::new(Semaphore::new(callers.into())))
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
        self.0.slots.all_free().await;
    }

    async fn seek(&self, request: &Request) -> Result<Answer, Error> {
        match self.0.look(request, &[Action::Serve]).await? {
            (Action::Serve, Some(cached)) => cached.answer(request, Outcome::Hit),
            (Action::Revalidate, _) if self.0.options.stale_if_error => {
                self.revalidate(request).await
            }
            _ => self.join(request)?.result().await,
        }
    }

    fn join(&self, request: &Request) -> Result<Flight, Error> {
        self.0.flights.join(&self.0, request, &self.1)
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
            None => async { self.join(request)?.result_while_moving().await }.await,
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
        Cached::at_hand(&self.store, &self.rules, request, serves)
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
        let (store, seeds, owned) = (self.store.clone(), self.seeds.clone(), request.clone());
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
