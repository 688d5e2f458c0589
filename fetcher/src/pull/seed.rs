//! Seed directories: read-only caches that fill the real one. A module is copied from them, since
//! the proxy may not be able to read them.

use std::{fs::File, path::PathBuf, sync::Arc};

use larder_cache::{Limits, Store};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{CachedModule, Freshness, PullContext};
use crate::{
    blocking::blocking,
    error::{Code, Error},
    request::{Request, Source},
    verify::{AdmissionCache, DeniedDigests, SignaturePolicy, subjects},
};

impl PullContext {
    /// Runs [`Seeds::find`] on a blocking thread.
    pub(super) async fn find_in_seeds(
        &self,
        store: Store,
        request: &Request,
        copies: bool,
    ) -> Result<Option<CachedModule>, Error> {
        if self.seeds.stores.is_empty() {
            return Ok(None);
        }
        let checks = Checks {
            admission: self.admission.clone(),
            denied: self.denied.clone(),
            signature_policy: self.signature_policy.clone(),
        };
        let (seeds, request) = (self.seeds.clone(), request.clone());
        let permit = seeds.searches.clone().acquire_owned().await;
        blocking(move || {
            let _permit = permit;
            seeds.find(&store, &checks, &request, copies)
        })
        .await
    }
}

pub(super) struct Seeds {
    stores: Vec<(PathBuf, Store)>,
    /// A copy may wait for the cache's lock. Without a limit, waiting copies would take all
    /// blocking threads, which cache hits need too.
    searches: Arc<Semaphore>,
    /// Held during a copy, so that concurrent callers share one copy.
    copy_lock: Mutex<()>,
}

/// The checks that a seeded module must pass, like any other module.
struct Checks {
    admission: Arc<AdmissionCache>,
    denied: Arc<DeniedDigests>,
    signature_policy: Arc<SignaturePolicy>,
}

impl Seeds {
    pub(super) fn new(dirs: &[PathBuf], limits: Limits) -> Self {
        let open = |dir: &PathBuf| Some((dir.clone(), Store::open(dir, limits).ok()?));
        Self {
            stores: dirs.iter().filter_map(open).collect(),
            searches: Arc::new(Semaphore::new(MAX_SEARCHES)),
            copy_lock: Mutex::default(),
        }
    }

    pub(super) fn stores(&self) -> Vec<Store> {
        self.stores.iter().map(|(_, store)| store.clone()).collect()
    }

    /// Finds the first seeded module that passes the checks, and copies it into `store` if `copies`
    /// is set. An error says why a module that was found is unusable. This blocks.
    fn find(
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

const MAX_SEARCHES: usize = 4;
/// The default target would start with [`super::LOG_TARGET`], which commands mute.
const SEED_LOG_TARGET: &str = "larder_fetcher::seed";

#[cfg(test)]
mod tests {
    use larder_testkit::wasm::plugin;

    use super::*;
    use crate::{Fetcher, Options, Outcome};

    #[test]
    fn copies_that_wait_for_the_caches_lock_leave_threads_for_hits() {
        let dir = tempfile::tempdir().unwrap();
        let add = |cache: &str, name: &str| {
            let request =
                Request::new(format!("oci://registry.invalid/{name}:v1").parse().unwrap());
            let store = Store::open(dir.path().join(cache), Limits::default()).unwrap();
            let staged = store.stage(&plugin(name)[..]).unwrap();
            store.commit(staged, request.source.name(), Default::default()).unwrap();
            (store, request)
        };
        let (store, cached) = add("cache", "cached");
        let seeded: Vec<_> = (0..20).map(|number| add("seed", &format!("p{number}")).1).collect();
        let seed_dirs = vec![dir.path().join("seed")];
        let fetcher =
            Fetcher::new(store, Options { seed_dirs, offline: true, ..Options::default() });
        let lock = File::open(dir.path().join("cache/v1/lock")).unwrap();
        lock.lock().unwrap();

        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().max_blocking_threads(MAX_SEARCHES + 1).build().unwrap().block_on(
            async {
                let mut copies = tokio::task::JoinSet::new();
                for request in seeded {
                    let fetcher = fetcher.clone();
                    copies.spawn(async move { fetcher.fetch(&request).await });
                }
                for _ in 0..10 {
                    assert_eq!(fetcher.fetch(&cached).await.unwrap().outcome, Outcome::Hit);
                }
                // A hit that had waited for a thread would have let a copy time out.
                drop(lock);
                assert!(copies.join_all().await.iter().all(Result::is_ok));
            },
        );
    }
}
