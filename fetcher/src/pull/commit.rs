//! The last step of a pull: runs the checks on the module, and commits it to the cache.

use larder_cache::{Entry, Module, Provenance, Staged};

use super::{CachedModule, LOG_TARGET, Pull, cached::answer, check_pin};
use crate::{
    error::{Code, Error},
    request::{Answer, Outcome},
    verify::{SignatureSet, subjects},
};

/// The module that a source's URL leads to.
pub(crate) enum Fetched {
    /// A module that the cache holds, perhaps under another name.
    Cached(Module),
    New(Staged),
}

impl Pull<'_> {
    /// Ends a pull whose source still has the cached module.
    pub(crate) async fn keep_cached(
        &self,
        cached: &CachedModule,
        signatures: SignatureSet,
    ) -> Result<Answer, Error> {
        check_pin(&cached.entry, self.request)?;
        let version = self
            .request
            .version
            .clone()
            .filter(|version| cached.entry.version.as_ref() != Some(version));
        let (entry, source) = (cached.entry.clone(), self.request.source.clone());
        let signature_policy = self.context.signature_policy.clone();
        self.with_store(move |store| {
            let evicted = || {
                Error::new(
                    Code::Unavailable,
                    "the cached copy went while the source was asked; try again",
                )
            };
            let module = store.module(&entry.module)?.ok_or_else(evicted)?;
            // An unrecorded version only costs a later request, so a full disk is no failure here.
            if let Some(Err(error)) =
                version.map(|version| store.confirm(&module, source.name(), &version))
            {
                tracing::debug!(target: LOG_TARGET, %error, "the version is not recorded");
            }
            let signature_check = signature_policy.verify_and_store(
                &source,
                &subjects(&source, &entry),
                signatures,
            )?;
            Ok(answer(&source, &entry, module, Outcome::Revalidated, signature_check))
        })
        .await
    }

    /// Ends a pull by pointing the URL at the fetched module, if that passes the pin, the denied
    /// digests, the admission check and the signature rules.
    pub(crate) async fn check_and_commit(
        &self,
        fetched: Fetched,
        mut provenance: Provenance,
        signatures: SignatureSet,
        cached: Option<&CachedModule>,
    ) -> Result<Answer, Error> {
        let before = cached.map(|cached| cached.entry.clone());
        provenance.version =
            self.request.version.clone().or_else(|| before.as_ref()?.version.clone());
        let (request, admission) = (self.request.clone(), self.context.admission.clone());
        let (denied, signature_policy) =
            (self.context.denied.clone(), self.context.signature_policy.clone());
        self.with_store(move |store| {
            let name = request.source.name();
            let (digest, path) = match &fetched {
                Fetched::Cached(module) => (module.digest, module.path.as_path()),
                Fetched::New(staged) => (staged.digest(), staged.path()),
            };
            let entry = Entry::new(name, digest, &provenance);
            check_pin(&entry, &request).map_err(|error| error.with_subject(digest))?;
            denied.check([entry.index, entry.manifest, Some(digest)])?;
            admission.admit(digest, path)?;
            let signature_check = signature_policy
                .verify_and_store(&request.source, &subjects(&request.source, &entry), signatures)
                .map_err(|error| error.with_subject(digest))?;
            let module = match fetched {
                Fetched::Cached(module) => {
                    store.link(&module, name, provenance).map(|()| module)?
                }
                Fetched::New(staged) => {
                    let size = staged.path().metadata().ok().map(|file| file.len());
                    let committed = store.commit(staged, name, provenance);
                    committed.map_err(|error| Error::from(error).with_room_needed(size))?
                }
            };
            let digests = |entry: &Entry| (entry.module, entry.manifest, entry.index);
            let same = before.is_some_and(|before| digests(&before) == digests(&entry));
            let outcome = if same { Outcome::Revalidated } else { Outcome::Pulled };
            Ok(answer(&request.source, &entry, module, outcome, signature_check))
        })
        .await
    }
}
