//! Pins, with which a user keeps a module in the cache.

use crate::{
    Digest, Error,
    store::{Module, Store},
};

impl Store {
    /// Keeps a module from eviction and expiry.
    pub fn pin(&self, module: &Module) -> Result<(), Error> {
        let keep = [module.digest];
        self.writer(&keep)
            .retry(0, || self.paths.open_marker_in(&self.paths.pins, &module.digest))?;
        self.paths.pins.sync()
    }

    /// Undoes [`pin`](Self::pin). Returns whether the module was pinned.
    pub fn unpin(&self, module: &Digest) -> Result<bool, Error> {
        let was_pinned = self.paths.pins.remove(module)?;
        if was_pinned {
            // The module may now be the next to evict, and the queue does not list it.
            self.discard_eviction_queue();
        }
        Ok(was_pinned)
    }
}
