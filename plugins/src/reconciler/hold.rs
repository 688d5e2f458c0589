//! Keeps one plugin's modules, and their copies for Envoy, from eviction. All of this blocks.

use anyhow::Context;
use larder_cache::{Digest, Store};

use super::publisher::PublishInput;
use crate::{machine::Role, model::Version};

pub(super) struct Hold {
    store: Store,
    owner: Digest,
    /// The modules and copies that run or are about to. They are never evicted.
    required: Vec<Digest>,
    /// The modules of older versions, newest first. They are evicted if a new release needs the
    /// room.
    spare: Vec<Digest>,
    /// The modules that attempts have fetched, and that may wait long for their trials.
    on_trial: Vec<(Role, Digest)>,
    /// Newest first.
    copies: Vec<HeldCopy>,
}

/// A copy of a module that Envoy loads. Its `mark` is a digest that is added to the code, so that
/// Envoy starts a new VM for it.
struct HeldCopy {
    version: Digest,
    module: Digest,
    mark: Digest,
}

impl Hold {
    /// Each plugin has a hold of its own, so that a change writes nothing about the others.
    pub(super) fn new(store: Store, state_owner: &Digest, plugin: &str) -> Self {
        let (required, spare, on_trial, copies) = Default::default();
        let owner = Digest::of(format!("{state_owner} {plugin}"));
        Self { store, owner, required, spare, on_trial, copies }
    }

    /// Keeps a module that was just pulled from eviction until its trial ends.
    pub(super) fn begin_trial(&mut self, role: Role, module: Digest) {
        if !self.required.contains(&module) && !self.spare.contains(&module) {
            self.end_trial(role);
            self.on_trial.push((role, module));
            self.required.push(module);
            // The next update tries again, and reports a failure.
            let _ = self.write();
        }
    }

    pub(super) fn end_trial(&mut self, role: Role) {
        self.on_trial.retain(|(own, _)| *own != role);
    }

    pub(super) fn has_copy(&self, mark: &Digest) -> bool {
        self.copies.iter().any(|copy| copy.mark == *mark)
    }

    pub(super) fn add_copy(&mut self, version: &Version, mark: Digest) {
        self.copies.retain(|copy| copy.mark != mark);
        self.copies.insert(0, HeldCopy { version: version.id(), module: version.module, mark });
    }

    /// Works out which modules and copies are still needed, protects those, and removes the other
    /// copies.
    pub(super) fn update(
        &mut self,
        PublishInput { saved_state, loaded, held_back, .. }: &PublishInput,
    ) -> anyhow::Result<()> {
        let (mut positions, mut seen) = (0.., Vec::new());
        // After a canary, the published version's copy may be older than those of several others.
        let offered =
            [saved_state.published(), saved_state.baseline()].map(|it| it.map(Version::id));
        let unused = self.copies.extract_if(.., |copy| {
            let is_in_use = loaded.iter().any(|label| label.id.matches(&copy.version))
                || saved_state.accepted.is_some_and(|accepted| accepted.id == copy.version)
                || offered.contains(&Some(copy.version));
            let is_newest_of_version = !seen.contains(&copy.version);
            seen.push(copy.version);
            !(positions.next() < Some(RECENT_COPIES) || is_in_use && is_newest_of_version)
        });
        let unused: Vec<_> = unused.collect();

        let running = [saved_state.latest(), saved_state.published(), saved_state.baseline()];
        self.required = (running.into_iter().flatten().map(|version| version.module))
            .chain(loaded.iter().map(|label| label.module))
            .chain(self.on_trial.iter().map(|(_, module)| *module))
            .chain(self.copies.iter().map(|copy| copy.mark))
            .collect();
        self.required.sort();
        self.required.dedup();
        let (good, rolled_back): (Vec<_>, Vec<_>) =
            saved_state.versions.iter().partition(|version| !version.record.is_rolled_back);
        let older =
            good.into_iter().chain(rolled_back).map(|version| version.module).chain(*held_back);
        self.spare = older.filter(|module| !self.required.contains(module)).collect();
        self.write()?;
        self.remove(unused);
        Ok(())
    }

    /// Lets the cache evict all of the plugin's modules, and removes their copies.
    pub(super) fn clear(&mut self) -> anyhow::Result<()> {
        (self.required, self.spare) = Default::default();
        self.write()?;
        let copies = std::mem::take(&mut self.copies);
        self.remove(copies);
        Ok(())
    }

    fn write(&self) -> anyhow::Result<()> {
        match self.store.hold(&self.owner, &self.required, &self.spare) {
            // Nothing is evicted from a read-only cache.
            Err(error) if error.is_read_only() => Ok(()),
            other => other.context("cannot keep its modules from eviction"),
        }
    }

    fn remove(&self, copies: Vec<HeldCopy>) {
        for HeldCopy { module, mark, .. } in copies {
            // The next sweep of the cache tries again.
            if let Err(error) = self.store.remove_copy_unless_held(&module, &mark) {
                tracing::debug!(%error, "cannot remove a copy that is no longer in use");
            }
        }
    }
}

/// The copies of the published version and of the one before it, which an Envoy may be loading just
/// now.
const RECENT_COPIES: usize = 2;
