//! The state that all pulls of one fetcher share, whatever their source.

use std::sync::Arc;

use larder_cache::Store;

use super::{
    backoff::SourceBackoff, concurrency::ConcurrencyLimits, oversized::OversizedModules,
    seed::Seeds,
};
use crate::{
    error::{Code, Error},
    net::Transport,
    request::{Answer, Options, Pattern, Request},
    verify::{AdmissionCache, DeniedDigests, SignaturePolicy},
};

pub(crate) struct PullContext {
    pub(crate) store: Store,
    pub(crate) options: Arc<Options>,
    pub(crate) admission: Arc<AdmissionCache>,
    pub(crate) denied: Arc<DeniedDigests>,
    pub(crate) signature_policy: Arc<SignaturePolicy>,
    pub(crate) transport: Arc<Transport>,
    pub(crate) backoff: SourceBackoff,
    pub(crate) concurrency: ConcurrencyLimits,
    pub(super) seeds: Arc<Seeds>,
    pub(super) oversized: OversizedModules,
}

impl PullContext {
    pub(crate) fn new(store: Store, options: Options) -> Self {
        let seeds = Arc::new(Seeds::new(&options.seed_dirs, store.limits()));
        let options = Arc::new(options);
        Self {
            admission: Arc::new(AdmissionCache::new(options.admission.clone())),
            denied: Arc::default(),
            signature_policy: Arc::new(SignaturePolicy::new(store.clone(), seeds.stores())),
            transport: Transport::new(options.clone()),
            backoff: SourceBackoff::default(),
            concurrency: ConcurrencyLimits::new(options.untrusted_urls),
            oversized: OversizedModules::default(),
            store,
            options,
            seeds,
        }
    }

    pub(crate) fn seed_stores(&self) -> Vec<Store> {
        self.seeds.stores()
    }

    /// Applies the denied digests and the admission check to an answer, since both may have changed
    /// after the module was cached.
    pub(crate) async fn recheck(&self, answer: Answer) -> Result<Answer, Error> {
        self.denied.check_answer(&answer)?;
        self.admission.admit_cached(&answer.module).await.map(|()| answer)
    }

    /// Checks the length of the request's parameters, and its source against `allowSources`.
    pub(crate) fn check_request(&self, request: &Request) -> Result<(), Error> {
        if [&request.version, &request.secret]
            .into_iter()
            .flatten()
            .any(|text| text.len() > MAX_PARAMETER)
        {
            let detail =
                format!("the version or the secret's name is longer than {MAX_PARAMETER} bytes");
            return Err(Error::new(Code::InvalidRequest, detail));
        }
        if self.options.untrusted_urls && request.source.is_file() {
            return Err(Error::new(Code::ForbiddenSource, "a file:// URL may not be named here"));
        }
        if !Pattern::allow(&self.options.allow_sources, &request.source) {
            let detail =
                "checking allowSources: no pattern matches the source; add one if it is to be used";
            return Err(Error::new(Code::ForbiddenSource, detail));
        }
        Ok(())
    }
}

const MAX_PARAMETER: usize = 1024;
