//! Carries out a plugin's decisions: hold its modules, save its state, write its file. This blocks.

use std::sync::Arc;

use anyhow::Context;
use larder_cache::Digest;

use super::{
    Shared,
    memory::{Accepted, Memory},
};
use crate::envoy::Resource;

pub(super) struct Publisher {
    name: String,
    shared: Arc<Shared>,
    /// What each step last did well. One that failed is tried again at the next call.
    held: Option<Vec<Digest>>,
    saved: Option<Memory>,
    written: Option<Arc<Resource>>,
    /// Envoy may have failed to load the file, and looks again only after a rename.
    must_rewrite: bool,
}

impl Publisher {
    pub(super) fn new(name: String, shared: Arc<Shared>) -> Self {
        Self { name, shared, held: None, saved: None, written: None, must_rewrite: false }
    }

    /// Has the next call restore files that someone has removed.
    pub(super) fn doubt_files(&mut self, module_is_back: bool) {
        self.written = None;
        self.must_rewrite |= module_is_back;
    }

    /// Every step is taken even if one fails: a full disk must not stop an upgrade over gRPC.
    /// Returns what the gRPC streams are to get.
    pub(super) fn publish(&mut self, memory: &Memory) -> (Arc<Resource>, anyhow::Result<()>) {
        let name = memory.relayed.as_ref().map_or(&self.name, |relayed| &relayed.name);
        let resource = Arc::new(match memory.versions.first() {
            Some(version) => {
                let identity = Accepted { id: version.id(), module: version.module };
                Resource::plugin(name, &version.path, &version.settings, identity)
            }
            None => {
                let mut stand_in = Resource::stand_in(name, memory.slot);
                stand_in.follows_refusal = memory.is_rejected();
                stand_in
            }
        });
        let has_file = memory.versions.first().is_none_or(|it| it.settings.template.is_none())
            && memory.relayed.is_none();
        let modules = memory.versions.iter().map(|version| version.module).collect();
        let steps = [
            self.hold(modules),
            self.save(memory),
            if has_file { self.write(&resource) } else { Ok(()) },
        ];
        (resource, steps.into_iter().collect())
    }

    /// Undoes all of it.
    pub(super) fn erase(&mut self) -> anyhow::Result<()> {
        let released = self.hold(Vec::new());
        self.shared.holds.lock().remove(&self.name);
        self.shared.state.remove(&self.name).context("cannot remove its state").and(released)
    }

    fn hold(&mut self, modules: Vec<Digest>) -> anyhow::Result<()> {
        let (store, owner) = (self.shared.fetcher.store(), &self.shared.state.owner);
        if self.held.as_ref() == Some(&modules) && !store.is_hold_due(owner) {
            return Ok(());
        }
        let mut holds = self.shared.holds.lock();
        holds.insert(self.name.clone(), modules.clone());
        let all: Vec<_> = holds.values().flatten().copied().collect();
        match store.hold(owner, &all) {
            // Nothing is evicted from there.
            Err(error) if error.is_read_only() => {}
            other => other.context("cannot keep its modules from eviction")?,
        }
        self.held = Some(modules);
        Ok(())
    }

    fn save(&mut self, memory: &Memory) -> anyhow::Result<()> {
        if self.saved.as_ref() != Some(memory) || !self.shared.state.has(&self.name) {
            self.shared
                .state
                .save(&self.name, memory)
                .context("cannot save its state in stateDir")?;
            self.saved = Some(memory.clone());
        }
        Ok(())
    }

    fn write(&mut self, resource: &Arc<Resource>) -> anyhow::Result<()> {
        if let Some(dir) = &self.shared.envoy_dir
            && self.written.as_ref() != Some(resource)
        {
            resource
                .write_to(dir, self.must_rewrite)
                .with_context(|| format!("cannot write to envoy.dir {}", dir.display()))?;
            (self.written, self.must_rewrite) = (Some(resource.clone()), false);
        }
        Ok(())
    }
}
