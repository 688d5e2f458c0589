use std::sync::Arc;

use larder_cache::{Digest, Module, Store};

use crate::{
    Answer, Code, Error, Options, Outcome, Pattern, Plan, Request, Source,
    admission::Gate,
    blocking,
    cached::{Cached, not_cached},
    denial::Denials,
    error::Recourse,
    flight::Flights,
    net::{Expiry, Transport},
    oci::{Benched, Grants, Verdicts},
    policy::{Action, Standing, decide},
    rejects::Rejects,
    setback::Setbacks,
    turns::Slots,
};

/// The one way to get a module. Clones share connections, tokens and pulls in flight.
#[derive(Clone)]
pub struct Fetcher(Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) store: Store,
    pub(crate) options: Arc<Options>,
    pub(crate) gate: Arc<Gate>,
    pub(crate) denials: Arc<Denials>,
    pub(crate) rejects: Rejects,
    pub(crate) transport: Transport,
    pub(crate) grants: Grants,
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
        let options = Arc::new(options);
        Self(Arc::new(Shared {
            store,
            gate: Arc::new(Gate::new(options.admission.clone())),
            denials: Arc::default(),
            rejects: Rejects::default(),
            transport: Transport::new(options.clone()),
            options,
            grants: Grants::default(),
            benched: Benched::default(),
            verdicts: Verdicts::default(),
            flights: Flights::default(),
            setbacks: Setbacks::default(),
            slots: Slots::default(),
        }))
    }

    /// The cache that it fills.
    pub fn store(&self) -> &Store {
        &self.0.store
    }

    /// From now on, refuses the indexes, manifests and modules with these digests, and no others.
    pub fn deny(&self, digests: &[Digest]) {
        self.0.denials.replace(digests);
        self.0.rejects.clear();
    }

    /// Gives the module, from the cache or its source as the policy says.
    ///
    /// Callers of one module share a pull, and dropping this future does not cancel it.
    pub async fn fetch(&self, request: &Request) -> Result<Answer, Error> {
        let answer = match self.0.look(request, &[Action::Serve]).await? {
            (Action::Serve, Some(cached)) => cached.answer(request, Outcome::Hit),
            (Action::Revalidate, _) if self.0.options.stale_if_error => {
                self.revalidate(request).await?
            }
            _ => self.0.flights.join(&self.0, request)?.result().await?,
        };
        self.0.release(answer).await
    }

    /// Says what [`fetch`](Self::fetch) would do, with no request and no write.
    pub async fn plan(&self, request: &Request) -> Result<Plan, Error> {
        Ok(match self.0.look(request, &[]).await? {
            (Action::Serve, Some(cached)) => {
                Plan::Hit(self.0.release(cached.answer(request, Outcome::Hit)).await?)
            }
            (Action::Revalidate, _) => Plan::Revalidate,
            _ => Plan::Pull,
        })
    }

    /// Gives a cached module by its digest. One that was damaged or deleted on
    /// disk is pulled again, unless its URL held a secret or was a file.
    pub async fn module(&self, digest: Digest) -> Result<Module, Error> {
        let (store, denials) = (self.store().clone(), self.0.denials.clone());
        let (module, lost) = blocking(move || {
            denials.check_origins(&store, digest)?;
            match store.module(&digest)? {
                None => Ok((None, store.entries_of_lost(&digest)?)),
                found => Ok((found, Vec::new())),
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

    /// Asks the source, but keeps the caller waiting only while that looks promising.
    async fn revalidate(&self, request: &Request) -> Result<Answer, Error> {
        let result = match self.0.setbacks.in_force(request) {
            Some(error) => Err(error),
            None => {
                async { self.0.flights.join(&self.0, request)?.result_while_moving().await }.await
            }
        };
        match result {
            Err(error) if error.recourse != Recourse::None => {
                match self.0.look(request, &[Action::Serve, Action::Revalidate]).await? {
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
    /// The rules may have changed since the module was cached.
    async fn release(&self, answer: Answer) -> Result<Answer, Error> {
        self.denials.check_answer(&answer)?;
        self.gate.admit_cached(&answer.module).await.map(|()| answer)
    }

    /// Consults the cache and the policy. A refusal is an error. The module is
    /// leased if the action is one on which the caller `hands_out` the cached copy.
    pub(crate) async fn look(
        &self,
        request: &Request,
        hands_out: &'static [Action],
    ) -> Result<(Action, Option<Cached>), Error> {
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
        let policy = request.policy.unwrap_or_else(|| request.source.default_policy());
        let (store, owned, offline) = (self.store.clone(), request.clone(), self.options.offline);
        let action = move |standing| decide(policy, offline, standing);
        let cached = blocking(move || {
            Cached::find(&store, &owned, |standing| hands_out.contains(&action(standing)))
        })
        .await?;
        match action(cached.as_ref().map_or(Standing::Unusable, |cached| cached.standing)) {
            Action::Refuse => Err(not_cached(cached.as_ref(), self.options.offline)),
            action => Ok((action, cached)),
        }
    }
}

const MAX_PARAMETER: usize = 1024;
