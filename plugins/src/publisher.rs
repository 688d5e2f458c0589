//! Carries out a plugin's decisions: hold its modules, save its state, and build and write its
//! filter. This blocks, but never for the cache's lock.
//!
//! Envoy reuses a running VM for a filter with the same `vm_id` and code, and configures the new
//! settings into it. If the plugin traps there, Envoy has already sent its ACK, and requests bypass
//! the plugin. So each version is loaded from a copy of its module with a mark of its own, which
//! gives it a new VM. The `vm_id` stays, and with it the shared data.

use std::sync::Arc;

use anyhow::Context;
use larder_cache::{Digest, MarkedCopy};

use super::{
    ReplaceRule, Shared, VersionLabel, filter_file::FilterFile, hold::Hold, machine::Machine,
    memory::Memory, repair::lost, replace_rule::PublishReason, version::Version,
};
use crate::envoy::{ModuleCode, Resource};

pub(super) struct Publisher {
    name: String,
    shared: Arc<Shared>,
    pub(super) hold: Hold,
    file: Option<FilterFile>,
    /// What was last saved. A save that failed is tried again at the next call.
    saved: Option<Memory>,
    /// The last resource.
    built: Option<Arc<Resource>>,
    /// Goes into the marks. Envoy ignores a repeat of a filter that it has failed to load, so a
    /// copy that had gone comes back under another mark.
    copies_lost: u32,
}

/// What the publisher needs to know of a machine.
pub(super) struct Snapshot {
    pub(super) memory: Memory,
    rule: ReplaceRule,
    is_removed: bool,
    /// The versions that Envoys run. Envoy reads a module again for each new listener.
    pub(super) loaded: Vec<VersionLabel>,
    /// The module that `promote` would publish.
    pub(super) held: Option<Digest>,
}

impl Snapshot {
    pub(super) fn of(machine: &Machine) -> Self {
        Self {
            memory: machine.memory().clone(),
            rule: machine.replace_rule(),
            is_removed: machine.is_removed(),
            loaded: machine.proxies().iter().filter_map(|it| it.loaded.label().copied()).collect(),
            held: machine.held().ok().map(|version| version.module),
        }
    }
}

pub(super) struct Published {
    /// What the gRPC streams are to get.
    pub(super) resource: Arc<Resource>,
    pub(super) has_file: bool,
    /// Envoy watches the directory that was there when it started.
    pub(super) was_directory_deleted: bool,
    /// The version that the file still names, where the resource must not replace it.
    pub(super) kept_in_file: Option<VersionLabel>,
    pub(super) error: Option<String>,
}

impl Publisher {
    pub(super) fn new(name: String, shared: Arc<Shared>) -> Self {
        Self {
            hold: Hold::new(shared.store.clone(), &shared.state.owner, &name),
            file: shared.envoy_dir.clone().map(|dir| FilterFile::new(dir, &name)),
            saved: None,
            built: None,
            copies_lost: 0,
            name,
            shared,
        }
    }

    /// Every step is taken even if one fails: a full disk must not stop an upgrade over gRPC.
    pub(super) fn publish(&mut self, snapshot: &Snapshot) -> Published {
        let memory = &snapshot.memory;
        let (resource, built) = self.build(snapshot);
        let (held, saved) = (self.hold.update(snapshot), self.save(memory));
        let is_declared = memory.relayed.is_none()
            && memory.published().is_none_or(|version| version.settings.template.is_none());
        // Deleting a removed plugin's file is how the operator says that no Envoy reads it.
        let mut file = (self.file.as_mut())
            .filter(|file| is_declared && !(snapshot.is_removed && file.was_deleted()));
        let written = file.as_mut().map_or(Ok(()), |file| file.write(&resource));
        let error = [built, held, saved, written].into_iter().find_map(Result::err);
        Published {
            resource,
            has_file: file.is_some(),
            was_directory_deleted: file.as_ref().is_some_and(|file| file.was_directory_deleted()),
            kept_in_file: file.and_then(|file| file.kept()),
            error: error.map(|error| format!("{error:#}")),
        }
    }

    /// Undoes all of it.
    pub(super) fn erase(&mut self) -> anyhow::Result<()> {
        let released = self.hold.release();
        self.shared.state.remove(&self.name).context("cannot remove its state").and(released)
    }

    /// Gives the stand-in where the published version's code cannot be had.
    fn build(&mut self, snapshot: &Snapshot) -> (Arc<Resource>, anyhow::Result<()>) {
        let memory = &snapshot.memory;
        let name = memory.relayed.as_ref().map_or(&self.name, |relayed| &relayed.name).clone();
        let mut rule = snapshot.rule.clone();
        let plugin = memory.published().map(|version| self.build_plugin(&name, version, snapshot));
        let (mut resource, result) = match plugin {
            Some(Ok(plugin)) => (plugin, Ok(())),
            other => {
                rule.reason = PublishReason::Substitute;
                let mut stand_in = Resource::stand_in(&name, memory.slot);
                stand_in.follows_refusal = memory.is_rejected();
                (Arc::new(stand_in), other.transpose().map(drop))
            }
        };
        if resource.rule != rule {
            Arc::make_mut(&mut resource).rule = rule;
        }
        self.built.take_if(|built| *built != resource);
        (self.built.get_or_insert(resource).clone(), result)
    }

    fn build_plugin(
        &mut self,
        name: &str,
        version: &Version,
        snapshot: &Snapshot,
    ) -> anyhow::Result<Arc<Resource>> {
        let label = snapshot.memory.label_of(version);
        let built = self.built.clone().filter(|built| built.runs(&label));
        let has_code = |it: &&Arc<Resource>| it.copy.as_ref().is_none_or(MarkedCopy::is_intact);
        let mut resource = match built.as_ref().filter(has_code) {
            Some(built) => built.clone(),
            None => match self.module_code(name, version, snapshot) {
                Ok(code) => Arc::new(version.resource(name, code)),
                // An Envoy that has loaded it needs no file, and any other one rejects it.
                Err(error) => built.ok_or(error)?,
            },
        };
        if resource.label != Some(label) {
            Arc::make_mut(&mut resource).label = Some(label);
        }
        Ok(resource)
    }

    fn module_code(
        &mut self,
        name: &str,
        version: &Version,
        snapshot: &Snapshot,
    ) -> anyhow::Result<ModuleCode> {
        const FAILED: &str = "cannot copy its module for Envoy";
        let (store, delivery) = (self.shared.store.clone(), self.shared.delivery);
        let module = store.module(&version.module).context(FAILED)?;
        let module = module.with_context(|| lost(version).detail)?;
        if !delivery.by_grpc && !delivery.by_files {
            return Ok(ModuleCode::Path(module.path));
        }
        // The whole filter goes into the mark, so that no change to it is made in a running VM.
        let filter = version.resource(name, ModuleCode::Path(module.path.clone())).digest();
        let mark_of = |copies_lost: u32| Digest::of(format!("{filter} {copies_lost}"));

        let mut mark = mark_of(self.copies_lost);
        let mut copy = store.find_copy(&module.digest, &mark).context(FAILED)?;
        let was_offered =
            || self.hold.has_copy(&mark) || self.file.as_ref().is_some_and(|it| it.names(&mark));
        let offered = self.built.as_ref().and_then(|built| built.copy.as_ref());
        let was_replaced =
            copy.as_ref().zip(offered).is_some_and(|(a, b)| a.path() == b.path() && a != b);
        if was_replaced || copy.is_none() && was_offered() {
            self.copies_lost += 1;
            (mark, copy) = (mark_of(self.copies_lost), None);
        }
        // The hold comes first, or another process could remove the copy at once.
        self.hold.add_copy(version, mark);
        let held = self.hold.update(snapshot);
        let write = || held.and_then(|()| Ok(store.write_copy(&module, &mark)?));
        match copy.map_or_else(write, Ok) {
            Ok(copy) => Ok(ModuleCode::Copy(copy)),
            Err(error) => {
                let (plugin, error) = (&self.name, format!("{error:#}"));
                tracing::warn!(plugin, error, "{FAILED}, so it is sent inside the filter");
                let mark = Digest::of(format!("{mark} inline"));
                Ok(ModuleCode::Inline(store.read_with_mark(&module, &mark).context(FAILED)?))
            }
        }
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
}
