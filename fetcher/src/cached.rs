//! What the cache has to offer a request.

use std::sync::Arc;

use larder_cache::{Digest, Entry, Module, Store};

use crate::{
    Answer, Approval, Code, Error, Outcome, Request, Source, policy::Standing, signatures::Rulebook,
};

/// An entry whose module is intact.
pub(crate) struct Cached {
    pub(crate) entry: Arc<Entry>,
    pub(crate) module: Module,
    pub(crate) standing: Standing,
    pub(crate) approval: Result<Approval, Error>,
}

impl Cached {
    /// The URL's own entry, unless another of its repository has the wanted digest. This blocks.
    ///
    /// Only a module that is handed out is leased, so that its successor can evict it.
    pub(crate) fn find(
        store: &Store,
        rules: &Rulebook,
        request: &Request,
        hands_out: impl Fn(Standing) -> bool,
    ) -> Result<Option<Self>, Error> {
        let name = request.source.name();
        let wanted = request.source.digest().or(request.pin);
        let load = |entry: Option<Arc<Entry>>| -> Result<Option<Self>, Error> {
            let Some(entry) = entry else { return Ok(None) };
            let standing = standing(&entry, request);
            let approval = rules.recall(&request.source, &subjects(&request.source, &entry));
            let is_used = hands_out(standing) && approval.is_ok();
            let check = if is_used { Store::module } else { Store::inspect };
            Ok(check(store, &entry.module)?.map(|module| Self {
                entry,
                module,
                standing,
                approval,
            }))
        };
        let usable = |entry: &Arc<Entry>| standing(entry, request) != Standing::Unusable;

        let own = store.entry(name).filter(|entry| request.source.may_print_as(&entry.label));
        if own.as_ref().is_some_and(usable) {
            return load(own);
        }
        match load(wanted.and_then(|digest| store.entry_by_digest(name, &digest)).filter(usable))? {
            None => load(own),
            found => Ok(found),
        }
    }

    /// The URL's own entry, if it can be judged and its module handed out without blocking.
    pub(crate) fn at_hand(
        store: &Store,
        rules: &Rulebook,
        request: &Request,
        hands_out: impl Fn(Standing) -> bool,
    ) -> Option<Self> {
        let source = &request.source;
        let entry =
            store.entry_at_hand(source.name()).filter(|it| source.may_print_as(&it.label))?;
        let standing = Some(standing(&entry, request)).filter(|standing| hands_out(*standing))?;
        let approval = Ok(rules.recall_at_hand(source, || subjects(source, &entry))?);
        Some(Self { module: store.module_at_hand(&entry.module)?, entry, standing, approval })
    }

    pub(crate) fn answer(&self, request: &Request, outcome: Outcome) -> Result<Answer, Error> {
        Ok(answer(
            &request.source,
            &self.entry,
            self.module.clone(),
            outcome,
            self.approval.clone()?,
        ))
    }

    pub(crate) fn is_fully_approved(&self) -> bool {
        self.approval.as_ref().is_ok_and(|approval| approval.warning.is_none())
    }
}

pub(crate) fn answer(
    source: &Source,
    entry: &Entry,
    module: Module,
    outcome: Outcome,
    approval: Approval,
) -> Answer {
    let (manifest, index) = (entry.manifest, index(source, entry));
    Answer { outcome, module, manifest, index, failure: None, approval }
}

/// The digests that a signature may name, outermost first.
pub(crate) fn subjects(source: &Source, entry: &Entry) -> Vec<Digest> {
    index(source, entry).into_iter().chain(entry.manifest).collect()
}

/// The entry may be a tag's, while a URL that names the manifest does not pass through its index.
fn index(source: &Source, entry: &Entry) -> Option<Digest> {
    entry.index.filter(|_| source.digest() != entry.manifest)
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
    let reason = if offline {
        "offline is set; bring it in with `larder import`, or `larder warm --offline=false URL`"
    } else {
        "the policy is Never; pull it first with `larder warm URL`"
    };
    Error::new(Code::NotCached, format!("looking in the cache: {found}, and {reason}"))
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
