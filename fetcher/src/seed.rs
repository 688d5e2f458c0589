//! Read-only caches that fill the real one. A module is copied, since the proxy may not see them.

use std::{fs::File, path::PathBuf, sync::Arc};

use larder_cache::{Limits, Store};
use parking_lot::Mutex;

use crate::{
    Code, Error, Request, Source,
    admission::Gate,
    cached::{Cached, subjects},
    denial::Denials,
    policy::Standing,
    signatures::Rulebook,
};

pub(crate) struct Seeds {
    stores: Vec<(PathBuf, Store)>,
    /// Held during a copy, so that many callers of one module make one.
    turn: Mutex<()>,
}

/// What a seeded module has to pass, as any other does.
pub(crate) struct Checks {
    pub(crate) gate: Arc<Gate>,
    pub(crate) denials: Arc<Denials>,
    pub(crate) rules: Arc<Rulebook>,
}

impl Seeds {
    pub(crate) fn new(dirs: &[PathBuf], limits: Limits) -> Self {
        let open = |dir: &PathBuf| Some((dir.clone(), Store::open(dir, limits).ok()?));
        Self { stores: dirs.iter().filter_map(open).collect(), turn: Mutex::default() }
    }

    pub(crate) fn stores(&self) -> Vec<Store> {
        self.stores.iter().map(|(_, store)| store.clone()).collect()
    }

    /// The first seeded copy that may be handed out. With `copies`, it is then in `store`.
    /// An error says why one that exists will not do. This blocks.
    pub(crate) fn offer(
        &self,
        store: &Store,
        checks: &Checks,
        request: &Request,
        copies: bool,
    ) -> Result<Option<Cached>, Error> {
        let mut outcome = Ok(None);
        for (dir, seed) in &self.stores {
            let offer = find(seed, store, checks, request).and_then(|found| match found {
                Some(found) if copies => self.copy(seed, found, store, checks, request),
                found => Ok(found),
            });
            match offer {
                Ok(None) => {}
                Ok(found) => return Ok(found),
                Err(error) => {
                    tracing::warn!(url = %request.source, dir = &*dir.to_string_lossy(), %error, "a seeded module will not do");
                    outcome = outcome.and(Err(error.during(format!("in seedDirs {dir:?}"))));
                }
            }
        }
        outcome
    }

    fn copy(
        &self,
        seed: &Store,
        found: Cached,
        store: &Store,
        checks: &Checks,
        request: &Request,
    ) -> Result<Option<Cached>, Error> {
        let (_turn, name) = (self.turn.lock(), request.source.name());
        let current =
            || Ok::<_, Error>(usable(Cached::find(store, &checks.rules, request, |_| true)?));
        if let Some(cached) = current()? {
            return Ok(Some(cached));
        }
        let Some(provenance) = seed.provenance(name, &found.entry) else { return Ok(None) };
        let file = File::open(&found.module.path).map_err(larder_cache::Error::Read)?;
        let staged = store.stage(file)?;
        if staged.digest() != found.entry.module {
            return Err(Error::new(Code::ChecksumMismatch, "the module changed while it was read"));
        }
        checks.gate.admit(staged.digest(), (&staged).into())?;
        checks
            .rules
            .known(&request.source, &subjects(&request.source, &found.entry))
            .save(store, name)?;
        // A copy that a pin has chosen says nothing about where the tag points.
        let is_own = found.entry.is_of(name)
            && store.entry(name).is_none_or(|it| it.module == found.entry.module);
        let by_digest = found.entry.index.or(found.entry.manifest).filter(|_| !is_own);
        let by_digest = by_digest.and_then(|digest| request.source.at(digest));
        store.commit(staged, by_digest.as_ref().map_or(name, Source::name), provenance)?;
        tracing::info!(url = %request.source, module = %found.entry.module, "copied from seedDirs");
        current()
    }
}

fn find(
    seed: &Store,
    store: &Store,
    checks: &Checks,
    request: &Request,
) -> Result<Option<Cached>, Error> {
    let Some(found) = usable(Cached::find(seed, &checks.rules, request, |_| false)?) else {
        return Ok(None);
    };
    // The cache has lost the file of another release, and the seed's must not take its place.
    let newer = store.entry(request.source.name()).filter(|it| it.module != found.entry.module);
    if newer.is_some() && request.pin.is_none() {
        return Ok(None);
    }
    let entry = &found.entry;
    checks.denials.check([entry.index, entry.manifest, Some(entry.module)])?;
    checks.gate.recall(&entry.module)?;
    found.approval.clone()?;
    Ok(Some(found))
}

fn usable(cached: Option<Cached>) -> Option<Cached> {
    cached.filter(|cached| cached.standing != Standing::Unusable)
}
