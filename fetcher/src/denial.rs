//! Digests that are never handed out.

use std::collections::HashSet;

use larder_cache::{Digest, Store};
use parking_lot::RwLock;

use crate::{Answer, Code, Error};

#[derive(Default)]
pub(crate) struct Denials(RwLock<HashSet<Digest>>);

impl Denials {
    pub(crate) fn replace(&self, digests: &[Digest]) {
        *self.0.write() = digests.iter().copied().collect();
    }

    pub(crate) fn check(
        &self,
        digests: impl IntoIterator<Item = Option<Digest>>,
    ) -> Result<(), Error> {
        let denied = self.0.read();
        match digests.into_iter().flatten().find(|digest| denied.contains(digest)) {
            None => Ok(()),
            Some(digest) => Err(Error::new(
                Code::UntrustedModule,
                format!("checking denyDigests: {digest} is listed; use another release"),
            )),
        }
    }

    pub(crate) fn check_answer(&self, answer: &Answer) -> Result<(), Error> {
        self.check([answer.index, answer.manifest, Some(answer.module.digest)])
    }

    /// A module that is asked for by its digest needs one origin that is not denied. This blocks.
    pub(crate) fn check_origins(&self, store: &Store, module: Digest) -> Result<(), Error> {
        self.check([Some(module)])?;
        if self.0.read().is_empty() {
            return Ok(());
        }
        let origins = store.origins(&module)?;
        let verdicts = origins.iter().map(|entry| self.check([entry.index, entry.manifest]));
        verdicts.reduce(Result::or).unwrap_or(Ok(()))
    }
}
