//! Finding modules by the digits that a user typed.

use std::collections::HashSet;

use crate::{Digest, DigestPrefix, Entry, Error, Store};

impl Store {
    /// The cached modules whose own digest starts with `prefix`, or that of an index or a manifest
    /// that leads to them, even if its tag has moved on. This reads all records.
    pub fn find(&self, prefix: &DigestPrefix) -> Result<Vec<Digest>, Error> {
        let aliases = &self.layout.aliases;
        let former = aliases.keys()?.into_iter().filter_map(|key| Entry::read(&aliases.path(&key)));
        let named: HashSet<Digest> = (self.entries()?.chain(former))
            .filter(|entry| entry.digests().any(|digest| prefix.matches(&digest)))
            .map(|entry| entry.module)
            .collect();
        let mut modules = self.layout.modules.keys()?;
        modules.retain(|module| prefix.matches(module) || named.contains(module));
        Ok(modules)
    }
}
