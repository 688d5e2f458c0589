//! Digests that are never handed out.

use std::collections::HashSet;

use larder_cache::{Digest, Store};
use parking_lot::RwLock;

use crate::{Answer, Code, Error};

#[derive(Default)]
pub(crate) struct Denials(RwLock<List>);

#[derive(Default)]
struct List {
    denied: HashSet<Digest>,
    /// Cached modules with an origin that is not denied, which takes all records to find out.
    cleared: HashSet<Digest>,
}

impl Denials {
    pub(crate) fn replace(&self, digests: &[Digest]) {
        *self.0.write() = List { denied: digests.iter().copied().collect(), ..List::default() };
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

    /// A module that is asked for by its digest needs one origin that is not denied. This blocks.
    pub(crate) fn check_origins(&self, store: &Store, module: Digest) -> Result<(), Error> {
        let list = self.0.read();
        list.check([Some(module)])?;
        if list.denied.is_empty() || list.cleared.contains(&module) {
            return Ok(());
        }
        drop(list);
        let origins = store.origins(&module)?;
        let mut list = self.0.write();
        let verdicts = origins.iter().map(|entry| list.check([entry.index, entry.manifest]));
        if verdicts.reduce(Result::or).transpose()?.is_some() {
            list.cleared.insert(module);
        }
        Ok(())
    }
}

impl List {
    fn check(&self, digests: impl IntoIterator<Item = Option<Digest>>) -> Result<(), Error> {
        match digests.into_iter().flatten().find(|digest| self.denied.contains(digest)) {
            None => Ok(()),
            Some(digest) => Err(Error::new(
                Code::UntrustedModule,
                format!("checking denyDigests: {digest} is listed; use another release"),
            )),
        }
    }
}
