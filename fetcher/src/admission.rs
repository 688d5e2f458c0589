//! The caller's own check on a module, made once for each digest.

use std::{io, num::NonZeroUsize, path::Path, sync::Arc};

use larder_cache::{Digest, Module, Staged};
use lru::LruCache;
use parking_lot::Mutex;

use crate::{Code, Error, Fetcher, blocking, error::printable};

/// Says why a valid module does not fit its user, or gives `None` if it does.
/// It may block, and its answer is remembered.
pub type Admission = Arc<dyn Fn(Applicant<'_>) -> io::Result<Option<String>> + Send + Sync>;

/// What an [`Admission`] check is asked about.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Applicant<'a> {
    /// Where its bytes are.
    pub path: &'a Path,
    /// [`Staged::has_plain_code`] for a new module, and `false` for one that is cached.
    pub has_plain_code: bool,
}

impl<'a> From<&'a Module> for Applicant<'a> {
    fn from(module: &'a Module) -> Self {
        Self { path: &module.path, has_plain_code: false }
    }
}

impl<'a> From<&'a Staged> for Applicant<'a> {
    fn from(staged: &'a Staged) -> Self {
        Self { path: staged.path(), has_plain_code: staged.has_plain_code() }
    }
}

impl Fetcher {
    /// From now on, checks modules with `check` in place of [`Options::admission`](crate::Options).
    /// Each module is checked anew.
    pub fn replace_admission(&self, check: Admission) {
        *self.0.gate.0.lock() = Arc::new(AdmissionCache::new(Some(check)));
        self.0.rejects.clear();
    }

    /// Why a cached module does not pass the admission check, if it does not. This blocks.
    pub fn misfit(&self, module: &Module) -> Result<Option<Error>, Error> {
        match self.0.gate.admit(module.digest, module.into()) {
            Err(error) if error.code() == Code::IncompatibleModule => Ok(Some(error)),
            other => other.map(|()| None),
        }
    }
}

/// The check is replaced together with its answers, so a late answer of an old check is lost.
pub(crate) struct Gate(Mutex<Arc<AdmissionCache>>);

impl Gate {
    pub(crate) fn new(check: Option<Admission>) -> Self {
        Self(Mutex::new(Arc::new(AdmissionCache::new(check))))
    }

    /// Fails if the module is known not to fit, which spares a download.
    pub(crate) fn recall(&self, module: &Digest) -> Result<(), Error> {
        self.current().recall(module)
    }

    /// This blocks.
    pub(crate) fn admit(&self, module: Digest, applicant: Applicant<'_>) -> Result<(), Error> {
        self.current().admit(module, applicant)
    }

    /// It may have been cached under other rules. Only the first call leaves the runtime.
    pub(crate) async fn admit_cached(&self, module: &Module) -> Result<(), Error> {
        self.current().admit_cached(module).await
    }

    fn current(&self) -> Arc<AdmissionCache> {
        self.0.lock().clone()
    }
}

struct AdmissionCache {
    check: Option<Admission>,
    /// Each lock is held during the check, so that many callers of one module make one.
    admitted: Mutex<LruCache<Digest, Arc<Mutex<bool>>>>,
    refused: Mutex<LruCache<Digest, Error>>,
}

impl AdmissionCache {
    fn new(check: Option<Admission>) -> Self {
        Self {
            check,
            admitted: Mutex::new(LruCache::sparse(ADMITTED)),
            refused: Mutex::new(LruCache::sparse(REFUSED)),
        }
    }

    fn recall(&self, module: &Digest) -> Result<(), Error> {
        self.refused.lock().get(module).cloned().map_or(Ok(()), Err)
    }

    fn admit(&self, module: Digest, applicant: Applicant<'_>) -> Result<(), Error> {
        let Some(check) = &self.check else { return Ok(()) };
        let slot = self.admitted.lock().get_or_insert(module, Arc::default).clone();
        let mut admitted = slot.lock();
        if *admitted {
            return Ok(());
        }
        self.recall(&module)?;
        let failed = |code, cause: &str| {
            Error::new(code, printable(cause, MAX_REFUSAL)).during("checking the interface")
        };
        match check(applicant).map_err(|error| failed(Code::Unavailable, &error.to_string()))? {
            None => *admitted = true,
            Some(reason) => {
                let error = failed(Code::IncompatibleModule, &reason).about(module);
                self.refused.lock().put(module, error.clone());
                return Err(error);
            }
        }
        Ok(())
    }

    async fn admit_cached(self: &Arc<Self>, module: &Module) -> Result<(), Error> {
        let is_admitted = |slot: &Arc<Mutex<bool>>| slot.try_lock().is_some_and(|is| *is);
        if self.check.is_none() || self.admitted.lock().get(&module.digest).is_some_and(is_admitted)
        {
            return Ok(());
        }
        let (gate, module) = (self.clone(), module.clone());
        blocking(move || gate.admit(module.digest, (&module).into())).await.map_err(|error| {
            error.noting("this is the cached copy; the policy Always looks for a newer one")
        })
    }
}

const ADMITTED: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
const REFUSED: NonZeroUsize = NonZeroUsize::new(256).unwrap();
const MAX_REFUSAL: usize = 32 << 10;
