//! Finds the cached module for a request, and works out whether it is still current.

use std::sync::Arc;

use larder_cache::{Digest, Entry, Module, Store};

use crate::{
    error::{Code, Error},
    request::{Answer, Outcome, Request, SignatureCheck, Source},
    verify::{SignaturePolicy, index_digest, subjects},
};

/// A cache entry whose module is intact, with the result of the signature rules for it.
pub(crate) struct CachedModule {
    pub(crate) entry: Arc<Entry>,
    pub(crate) module: Module,
    pub(crate) freshness: Freshness,
    pub(crate) signature_check: Result<SignatureCheck, Error>,
}

/// How the cached copy relates to a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Freshness {
    /// Nothing is cached, or it does not match the pin.
    Unusable,
    /// The source may have moved on.
    Unconfirmed,
    /// A digest, a pin or the version shows that the cached copy is the right one.
    Current,
}

impl CachedModule {
    /// Finds the URL's own entry, or else another entry of its repository that has the requested
    /// digest. This blocks.
    ///
    /// The module is leased only if `will_serve` is true, so that a newer release can evict it.
    pub(crate) fn find(
        store: &Store,
        signature_policy: &SignaturePolicy,
        request: &Request,
        will_serve: impl Fn(Freshness) -> bool,
    ) -> Result<Option<Self>, Error> {
        let name = request.source.name();
        let wanted = request.source.digest().or(request.pin);
        let load = |entry: Option<Arc<Entry>>| -> Result<Option<Self>, Error> {
            let Some(entry) = entry else { return Ok(None) };
            let freshness = freshness(&entry, request);
            let signature_check =
                signature_policy.verify_cached(&request.source, &subjects(&request.source, &entry));
            let is_used = will_serve(freshness) && signature_check.is_ok();
            let check = if is_used { Store::module } else { Store::inspect };
            Ok(check(store, &entry.module)?.map(|module| Self {
                entry,
                module,
                freshness,
                signature_check,
            }))
        };
        let usable = |entry: &Arc<Entry>| freshness(entry, request) != Freshness::Unusable;

        let own = store.entry(name).filter(|entry| request.source.may_print_as(&entry.label));
        if own.as_ref().is_some_and(usable) {
            return load(own);
        }
        match load(wanted.and_then(|digest| store.entry_by_digest(name, &digest)).filter(usable))? {
            None => load(own),
            found => Ok(found),
        }
    }

    pub(crate) fn answer(&self, request: &Request, outcome: Outcome) -> Result<Answer, Error> {
        Ok(answer(
            &request.source,
            &self.entry,
            self.module.clone(),
            outcome,
            self.signature_check.clone()?,
        ))
    }

    pub(crate) fn is_fully_approved(&self) -> bool {
        self.signature_check.as_ref().is_ok_and(|signature_check| signature_check.warning.is_none())
    }
}

pub(super) fn answer(
    source: &Source,
    entry: &Entry,
    module: Module,
    outcome: Outcome,
    signature_check: SignatureCheck,
) -> Answer {
    let (manifest, index) = (entry.manifest, index_digest(source, entry));
    Answer { outcome, module, manifest, index, failure: None, signature_check }
}

pub(crate) fn check_pin(entry: &Entry, request: &Request) -> Result<(), Error> {
    match request.pin {
        Some(pin) if !entry.has_digest(&pin) => Err(Error::new(
            Code::ChecksumMismatch,
            format!(
                "checking the pin: {pin} is none of the source's digests ({}); \
                 correct the pin, or find out who changed the source",
                describe_digests(entry)
            ),
        )),
        _ => Ok(()),
    }
}

fn freshness(entry: &Entry, request: &Request) -> Freshness {
    let digest = request.source.digest();
    let named = digest.is_none() || digest == entry.manifest || digest == entry.index;
    if !named || request.pin.is_some_and(|pin| !entry.has_digest(&pin)) {
        Freshness::Unusable
    } else if digest.or(request.pin).is_some()
        || (request.version.is_some() && request.version == entry.version)
    {
        Freshness::Current
    } else {
        Freshness::Unconfirmed
    }
}

pub(super) fn describe_digests(entry: &Entry) -> String {
    let show =
        |digest: Option<Digest>| digest.map_or("none".to_owned(), |digest| digest.to_string());
    format!(
        "index {}, manifest {}, module {}",
        show(entry.index),
        show(entry.manifest),
        entry.module
    )
}
