//! Seed directories: read-only caches that fill the real one. A module is copied from them, since
//! the proxy may not be able to read them.

use std::{fs::File, path::PathBuf, sync::Arc};

use larder_cache::{Limits, Store};
use parking_lot::Mutex;

use super::{CachedModule, Freshness};
use crate::{
    error::{Code, Error},
    request::{Request, Source},
    verify::{AdmissionCache, DeniedDigests, SignaturePolicy, subjects},
};

pub(super) struct Seeds {
    stores: Vec<(PathBuf, Store)>,
    /// Held during a copy, so that concurrent callers share one copy.
    copy_lock: Mutex<()>,
}

/// The checks that a seeded module must pass, like any other module.
pub(super) struct Checks {
    pub(super) admission: Arc<AdmissionCache>,
    pub(super) denied: Arc<DeniedDigests>,
    pub(super) signature_policy: Arc<SignaturePolicy>,
}

impl Seeds {
    pub(super) fn new(dirs: &[PathBuf], limits: Limits) -> Self {
        let open = |dir: &PathBuf| Some((dir.clone(), Store::open(dir, limits).ok()?));
        Self { stores: dirs.iter().filter_map(open).collect(), copy_lock: Mutex::default() }
    }

    pub(super) fn stores(&self) -> Vec<Store> {
        self.stores.iter().map(|(_, store)| store.clone()).collect()
    }

    /// Finds the first seeded module that passes the checks, and copies it into `store` if `copies`
    /// is set. An error says why a module that was found is unusable. This blocks.
    pub(super) fn find(
        &self,
        store: &Store,
        checks: &Checks,
        request: &Request,
        copies: bool,
    ) -> Result<Option<CachedModule>, Error> {
        let mut outcome = Ok(None);
        for (dir, seed) in &self.stores {
            let result = find_in_seed(seed, store, checks, request).and_then(|found| match found {
                Some(found) if copies => self.copy(seed, found, store, checks, request),
                found => Ok(found),
            });
            match result {
                Ok(None) => {}
                Ok(found) => return Ok(found),
                Err(error) => {
                    tracing::warn!(
                        target: SEED_LOG_TARGET,
                        url = %request.source, dir = &*dir.to_string_lossy(), %error,
                        "a seeded module will not do"
                    );
                    outcome = outcome.and(Err(error.during(format!("in seedDirs {dir:?}"))));
                }
            }
        }
        outcome
    }

    fn copy(
        &self,
        seed: &Store,
        found: CachedModule,
        store: &Store,
        checks: &Checks,
        request: &Request,
    ) -> Result<Option<CachedModule>, Error> {
        let (_guard, name) = (self.copy_lock.lock(), request.source.name());
        let current = || {
            Ok::<_, Error>(usable(CachedModule::find(
                store,
                &checks.signature_policy,
                request,
                |_| true,
            )?))
        };
        if let Some(cached) = current()? {
            return Ok(Some(cached));
        }
        let Some(provenance) = seed.provenance(name, &found.entry) else { return Ok(None) };
        let file = File::open(&found.module.path).map_err(larder_cache::Error::Read)?;
        let staged = store.stage(file)?;
        if staged.digest() != found.entry.module {
            return Err(Error::new(Code::ChecksumMismatch, "the module changed while it was read"));
        }
        checks.admission.admit(staged.digest(), staged.path())?;
        checks
            .signature_policy
            .stored(&request.source, &subjects(&request.source, &found.entry))
            .save(store, name)?;
        // A module that was found by its pin says nothing about where the tag points.
        let is_own = found.entry.is_of(name)
            && store.entry(name).is_none_or(|it| it.module == found.entry.module);
        let by_digest = found.entry.index.or(found.entry.manifest).filter(|_| !is_own);
        let by_digest = by_digest.and_then(|digest| request.source.at(digest));
        store.commit(staged, by_digest.as_ref().map_or(name, Source::name), provenance)?;
        tracing::info!(
            target: SEED_LOG_TARGET,
            url = %request.source, module = %found.entry.module,
            "copied from seedDirs"
        );
        current()
    }
}

fn find_in_seed(
    seed: &Store,
    store: &Store,
    checks: &Checks,
    request: &Request,
) -> Result<Option<CachedModule>, Error> {
    let Some(found) =
        usable(CachedModule::find(seed, &checks.signature_policy, request, |_| false)?)
    else {
        return Ok(None);
    };
    // The cache records another release and has lost its file. The seed must not replace that
    // release.
    let newer = store.entry(request.source.name()).filter(|it| it.module != found.entry.module);
    if newer.is_some() && request.pin.is_none() {
        return Ok(None);
    }
    let entry = &found.entry;
    checks.denied.check([entry.index, entry.manifest, Some(entry.module)])?;
    checks.admission.check_known(&entry.module)?;
    found.signature_check.clone()?;
    Ok(Some(found))
}

fn usable(cached: Option<CachedModule>) -> Option<CachedModule> {
    cached.filter(|cached| cached.freshness != Freshness::Unusable)
}

/// The default target would start with [`super::LOG_TARGET`], which commands mute.
const SEED_LOG_TARGET: &str = "larder_fetcher::seed";
