//! What the cache has to offer a request.

use std::sync::Arc;

use larder_cache::{Digest, Entry, Module, Store};

use crate::{Answer, Code, Error, Outcome, Request, policy::Standing};

/// An entry whose module is intact.
pub(crate) struct Cached {
    pub(crate) entry: Arc<Entry>,
    pub(crate) module: Module,
    pub(crate) standing: Standing,
}

impl Cached {
    /// The URL's own entry, unless another of its repository has the wanted digest. This blocks.
    ///
    /// Only a module that is handed out is leased, so that its successor can evict it.
    pub(crate) fn find(
        store: &Store,
        request: &Request,
        hands_out: impl Fn(Standing) -> bool,
    ) -> Result<Option<Self>, Error> {
        let name = request.source.name();
        let wanted = request.source.digest().or(request.pin);
        let load = |entry: Option<Arc<Entry>>| -> Result<Option<Self>, Error> {
            let Some(entry) = entry else { return Ok(None) };
            let standing = standing(&entry, request);
            let check = if hands_out(standing) { Store::module } else { Store::inspect };
            Ok(check(store, &entry.module)?.map(|module| Self { entry, module, standing }))
        };
        let usable = |entry: &Arc<Entry>| standing(entry, request) != Standing::Unusable;

        let own = store.entry(name);
        if own.as_ref().is_some_and(usable) {
            return load(own);
        }
        match load(wanted.and_then(|digest| store.entry_by_digest(name, &digest)).filter(usable))? {
            None => load(own),
            found => Ok(found),
        }
    }

    pub(crate) fn answer(&self, request: &Request, outcome: Outcome) -> Answer {
        let mut answer = answer(&self.entry, self.module.clone(), outcome);
        if request.source.digest() == answer.manifest {
            // The entry may be a tag's, but this URL does not pass through its index.
            answer.index = None;
        }
        answer
    }
}

pub(crate) fn answer(entry: &Entry, module: Module, outcome: Outcome) -> Answer {
    Answer { outcome, module, manifest: entry.manifest, index: entry.index, failure: None }
}

pub(crate) fn check_pin(entry: &Entry, request: &Request) -> Result<(), Error> {
    match request.pin {
        Some(pin) if !entry.has_digest(&pin) => Err(Error::new(
            Code::ChecksumMismatch,
            format!(
                "checking the pin: {pin} is none of the source's digests ({}); \
                 correct the pin, or find out who changed the source",
                digests(entry)
            ),
        )),
        _ => Ok(()),
    }
}

pub(crate) fn not_cached(cached: Option<&Cached>, offline: bool) -> Error {
    let found = match cached {
        Some(cached) => {
            format!("the cached copy ({}) does not match the pin", digests(&cached.entry))
        }
        None => "the module is not there".to_owned(),
    };
    let reason = if offline { "offline is set" } else { "the policy is Never" };
    Error::new(
        Code::NotCached,
        format!("looking in the cache: {found}, and {reason}; pull it first with `larder warm`"),
    )
}

fn standing(entry: &Entry, request: &Request) -> Standing {
    let digest = request.source.digest();
    let named = digest.is_none() || digest == entry.manifest || digest == entry.index;
    if !named || request.pin.is_some_and(|pin| !entry.has_digest(&pin)) {
        Standing::Unusable
    } else if digest.or(request.pin).is_some()
        || (request.version.is_some() && request.version == entry.version)
    {
        Standing::Settled
    } else {
        Standing::Unconfirmed
    }
}

fn digests(entry: &Entry) -> String {
    let show =
        |digest: Option<Digest>| digest.map_or("none".to_owned(), |digest| digest.to_string());
    format!(
        "index {}, manifest {}, module {}",
        show(entry.index),
        show(entry.manifest),
        entry.module
    )
}
