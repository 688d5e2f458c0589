//! Finding modules by the digits that a user typed.

use std::collections::HashSet;

use crate::{Digest, DigestPrefix, Error, Store};

impl Store {
    /// The cached modules whose own digest starts with `prefix`, or that of an index or a manifest
    /// that leads to them, even if its tag has moved on. This reads all records.
    pub fn find(&self, prefix: &DigestPrefix) -> Result<Vec<Digest>, Error> {
        let mut named = HashSet::new();
        self.visit_entries(&self.name_shelves(), |entry| {
            if entry.digests().any(|digest| prefix.matches(&digest)) {
                named.insert(entry.module);
            }
        })?;
        let mut modules = self.layout.modules.keys()?;
        modules.retain(|module| prefix.matches(module) || named.contains(module));
        Ok(modules)
    }
}
