//! Runs the caller's admission check once for each module, and remembers the result.

use std::{num::NonZeroUsize, path::Path, sync::Arc};

use larder_cache::{Digest, Module};
use lru::LruCache;
use parking_lot::Mutex;

use crate::{
    blocking::blocking,
    error::{Code, Error, printable},
    request::Admission,
};

/// The check is replaced together with its results, so a late result of an old check is dropped.
pub(crate) struct AdmissionCache(Mutex<Arc<AdmissionResults>>);

impl AdmissionCache {
    pub(crate) fn new(check: Option<Admission>) -> Self {
        Self(Mutex::new(Arc::new(AdmissionResults::new(check))))
    }

    /// Puts another check in force, and forgets the results of the old one.
    pub(crate) fn replace(&self, check: Admission) {
        *self.0.lock() = Arc::new(AdmissionResults::new(Some(check)));
    }

    /// Fails if the check has already refused the module, which spares a download.
    pub(crate) fn check_known(&self, module: &Digest) -> Result<(), Error> {
        self.current().check_known(module)
    }

    /// Checks the module at `path`, unless its result is known. This blocks.
    pub(crate) fn admit(&self, module: Digest, path: &Path) -> Result<(), Error> {
        self.current().admit(module, path)
    }

    /// Checks a cached module, which may have been cached under another check. Only the first call
    /// for a module uses a blocking thread.
    pub(crate) async fn admit_cached(&self, module: &Module) -> Result<(), Error> {
        self.current().admit_cached(module).await
    }

    fn current(&self) -> Arc<AdmissionResults> {
        self.0.lock().clone()
    }
}

struct AdmissionResults {
    check: Option<Admission>,
    /// Each entry is locked during its check, so that concurrent callers share one check.
    admitted: Mutex<LruCache<Digest, Arc<Mutex<bool>>>>,
    refused: Mutex<LruCache<Digest, Error>>,
}

impl AdmissionResults {
    fn new(check: Option<Admission>) -> Self {
        Self {
            check,
            admitted: Mutex::new(LruCache::sparse(ADMITTED)),
            refused: Mutex::new(LruCache::sparse(REFUSED)),
        }
    }

    fn check_known(&self, module: &Digest) -> Result<(), Error> {
        self.refused.lock().get(module).cloned().map_or(Ok(()), Err)
    }

    fn admit(&self, module: Digest, path: &Path) -> Result<(), Error> {
        let Some(check) = &self.check else { return Ok(()) };
        let entry = self.admitted.lock().get_or_insert(module, Arc::default).clone();
        let mut admitted = entry.lock();
        if *admitted {
            return Ok(());
        }
        self.check_known(&module)?;
        let failed = |code, cause: &str| {
            Error::new(code, printable(cause, MAX_REFUSAL)).during("checking the interface")
        };
        match check(path).map_err(|error| failed(Code::Unavailable, &error.to_string()))? {
            None => *admitted = true,
            Some(reason) => {
                let error = failed(Code::IncompatibleModule, &reason).with_subject(module);
                self.refused.lock().put(module, error.clone());
                return Err(error);
            }
        }
        Ok(())
    }

    async fn admit_cached(self: &Arc<Self>, module: &Module) -> Result<(), Error> {
        let is_admitted = |entry: &Arc<Mutex<bool>>| entry.try_lock().is_some_and(|is| *is);
        if self.check.is_none() || self.admitted.lock().get(&module.digest).is_some_and(is_admitted)
        {
            return Ok(());
        }
        let (results, module) = (self.clone(), module.clone());
        blocking(move || results.admit(module.digest, &module.path)).await.map_err(|error| {
            error.with_note("this is the cached copy; the policy Always looks for a newer one")
        })
    }
}

const ADMITTED: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
const REFUSED: NonZeroUsize = NonZeroUsize::new(256).unwrap();
const MAX_REFUSAL: usize = 32 << 10;
