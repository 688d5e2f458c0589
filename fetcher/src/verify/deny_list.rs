//! The `denyDigests` list: indexes, manifests and modules that are never served.

use std::collections::HashMap;

use larder_cache::{Digest, DigestPrefix, Entry, Store};
use parking_lot::RwLock;

use super::{SignaturePolicy, subjects};
use crate::{
    error::{Code, Error},
    request::{Answer, Source},
};

#[derive(Default)]
pub(crate) struct DeniedDigests(RwLock<List>);

#[derive(Default)]
struct List {
    /// Keyed by their first digits, so that a check is one lookup however long the list is.
    denied: HashMap<DigestPrefix, Vec<DigestPrefix>>,
    /// Cached modules that have passed `check_origins`, each with the generation of the signature
    /// rules at that time. That check reads every record, so it is worth remembering.
    cleared: HashMap<Digest, u64>,
}

impl DeniedDigests {
    pub(crate) fn replace(&self, prefixes: Vec<DigestPrefix>) {
        let mut list = List::default();
        for prefix in prefixes {
            list.denied.entry(prefix.shortest()).or_default().push(prefix);
        }
        *self.0.write() = list;
    }

    pub(crate) fn check(
        &self,
        digests: impl IntoIterator<Item = Option<Digest>>,
    ) -> Result<(), Error> {
        self.0.read().check(digests)
    }

    pub(crate) fn check_answer(&self, answer: &Answer) -> Result<(), Error> {
        self.check([answer.index, answer.manifest, Some(answer.module.digest)])
    }

    /// Checks a module that is requested by its digest. At least one URL that it came from must not
    /// be denied, and must satisfy the signature rules. This blocks.
    pub(crate) fn check_origins(
        &self,
        store: &Store,
        signature_policy: &SignaturePolicy,
        module: Digest,
    ) -> Result<(), Error> {
        let generation = signature_policy.generation();
        let is_cleared = |list: &List| {
            (list.denied.is_empty() && !signature_policy.enforces_any())
                || list.cleared.get(&module) == Some(&generation)
        };
        if is_cleared(&self.0.read()) {
            return Ok(());
        }
        let approve = |entry: Entry| {
            let source: Source = entry.label.parse().map_err(|_| unknown_origin())?;
            signature_policy.verify_cached(&source, &subjects(&source, &entry)).map(|_| entry)
        };
        let origins = store.origins(&module)?.into_iter();
        let origins: Vec<_> = origins
            .map(|entry| if signature_policy.enforces_any() { approve(entry) } else { Ok(entry) })
            .collect();
        let mut list = self.0.write();
        let results = origins
            .into_iter()
            .map(|origin| origin.and_then(|it| list.check([it.index, it.manifest])));
        match results.reduce(Result::or).transpose()? {
            Some(()) => list.record_cleared(module, generation),
            None if signature_policy.enforces_any() => return Err(unknown_origin()),
            None => {}
        }
        Ok(())
    }
}

fn unknown_origin() -> Error {
    Error::unapproved(
        "checking the signature rules: no URL is known for this module; look it up by one",
    )
}

impl List {
    /// The map is emptied when full, since an LRU order would make every hit take the write lock.
    fn record_cleared(&mut self, module: Digest, generation: u64) {
        if self.cleared.len() >= MAX_CLEARED {
            self.cleared = HashMap::new();
        }
        self.cleared.insert(module, generation);
    }

    fn denies(&self, digest: &Digest) -> bool {
        let candidates = self.denied.get(&DigestPrefix::from(*digest).shortest());
        candidates.is_some_and(|prefixes| prefixes.iter().any(|prefix| prefix.matches(digest)))
    }

    fn check(&self, digests: impl IntoIterator<Item = Option<Digest>>) -> Result<(), Error> {
        match digests.into_iter().flatten().find(|digest| self.denies(digest)) {
            None => Ok(()),
            Some(digest) => Err(Error::new(
                Code::UntrustedModule,
                format!("checking denyDigests: {digest} is listed; use another release"),
            )
            .with_subject(digest)),
        }
    }
}

const MAX_CLEARED: usize = 8192;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_denies_only_the_digests_that_start_with_all_of_it() {
        let digest = |start: &str| format!("{start:0<64}").parse::<Digest>().unwrap();
        let denied = DeniedDigests::default();
        let listed = ["aaaaaaaaaaaa", "bbbbbbbbbbbb1", "bbbbbbbbbbbb2"];
        denied.replace(listed.map(|text| text.parse().unwrap()).into());
        for (start, is_denied) in [
            ("aaaaaaaaaaaaf", true),
            ("aaaaaaaaaaab", false),
            ("bbbbbbbbbbbb1", true),
            ("bbbbbbbbbbbb2f", true),
            ("bbbbbbbbbbbb3", false),
        ] {
            assert_eq!(denied.check([Some(digest(start))]).is_err(), is_denied, "{start}");
        }
        denied.replace([digest("c")].map(DigestPrefix::from).to_vec());
        assert!(denied.check([Some(digest("c"))]).is_err());
        assert!(
            denied.check([Some(digest("aaaaaaaaaaaa")), Some(digest("c000000000001"))]).is_ok()
        );
    }

    #[test]
    fn the_cleared_modules_are_bounded_and_include_the_newest() {
        let mut list = List::default();
        for number in 0..=2 * MAX_CLEARED {
            let module = Digest::of(number.to_le_bytes());
            list.record_cleared(module, 1);
            assert!(list.cleared.len() <= MAX_CLEARED && list.cleared.contains_key(&module));
        }
    }
}
