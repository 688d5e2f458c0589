//! Tests of the public API of `larder-cache`.

mod digest_prefix;
mod errors;
mod eviction;
mod format;
mod holds;
mod integrity;
mod locking;
mod model;
mod validation;

use larder_cache::{Error, Limits, Module, Name, Provenance, Store};
use tempfile::TempDir;

struct Fixture {
    dir: TempDir,
    store: Store,
}

impl Fixture {
    fn new(adjust: impl FnOnce(&mut Limits)) -> Self {
        let (dir, mut limits) = (TempDir::new().unwrap(), Limits::default());
        adjust(&mut limits);
        Self { store: Store::open(dir.path(), limits).unwrap(), dir }
    }

    /// Opens a second store on the directory. It shares no memory with the first, like another
    /// process.
    fn reopen(&self) -> Store {
        Store::open(self.dir.path(), self.store.limits()).unwrap()
    }

    fn put(&self, name: &str, bytes: &[u8]) -> Result<Module, Error> {
        put(&self.store, name, bytes)
    }

    /// Makes the module look as if it was last used this many seconds ago.
    fn age(&self, module: &Module, seconds: u64) {
        larder_testkit::age(self.dir.path(), &module.digest.hex(), seconds);
    }

    /// The names of all cached modules, sorted.
    fn labels(&self) -> Vec<String> {
        let entries = self.store.list().unwrap().into_iter().flat_map(|listing| listing.entries);
        let mut labels: Vec<_> = entries.map(|entry| entry.label).collect();
        labels.sort();
        labels
    }

    fn files_in(&self, dir_name: &str) -> Vec<std::path::PathBuf> {
        larder_testkit::files(&self.dir.path().join("v1").join(dir_name))
    }
}

fn put(store: &Store, name: &str, bytes: &[u8]) -> Result<Module, Error> {
    store.commit(store.stage(bytes)?, &Name::new(name), Provenance::default())
}

fn get(store: &Store, name: &str) -> Option<Vec<u8>> {
    let module = store.module(&store.entry(&Name::new(name))?.module).unwrap()?;
    Some(std::fs::read(module.path).unwrap())
}
