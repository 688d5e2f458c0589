//! Carries out a plugin's decisions: hold its modules, save its state, and build and write its
//! filter. This blocks.
//!
//! Envoy reuses a running VM for a filter with the same `vm_id` and code, and configures the new
//! settings into it. If the plugin traps there, Envoy has already sent its ACK, and requests bypass
//! the plugin. So each version is loaded from a copy of its module with a mark of its own, which
//! gives it a new VM. The `vm_id` stays, and with it the shared data.

use std::{fs, sync::Arc};

use anyhow::Context;
use larder_cache::{Digest, DigestPrefix, MarkedCopy};

use super::{
    Shared, Substitute, VersionLabel, machine::Machine, memory::Memory, repair::lost,
    version::Version,
};
use crate::envoy::{ModuleCode, Resource, file_in, label_in_file};

pub(super) struct Publisher {
    name: String,
    shared: Arc<Shared>,
    /// What each step last did well. One that failed is tried again at the next call.
    held: Option<Vec<Digest>>,
    saved: Option<Memory>,
    written: Option<(Arc<Resource>, Option<VersionLabel>)>,
    /// The last resource that had a module.
    built: Option<Arc<Resource>>,
    /// The marks of the copies that may be in use, each with its version's id. Newest first.
    marks: Vec<(Digest, Digest)>,
    /// The module and the mark of each copy that this process has published.
    copies: Vec<(Digest, Digest)>,
    /// Goes into the marks. Envoy ignores a repeat of a filter that it has failed to load, so a
    /// copy that had gone comes back under another mark.
    copies_lost: u32,
}

/// What the publisher needs to know of a machine.
pub(super) struct Snapshot {
    memory: Memory,
    is_substitute: bool,
    substitute: Substitute,
    is_removed: bool,
    /// The ids of the versions that Envoys run. Envoy reads a module again for each new listener.
    in_use: Vec<DigestPrefix>,
}

impl Snapshot {
    pub(super) fn of(machine: &Machine) -> Self {
        let loaded = machine.proxies().iter().filter_map(|proxy| Some(proxy.loaded.label()?.id));
        let accepted = machine.memory().accepted.map(|accepted| accepted.id.into());
        Self {
            memory: machine.memory().clone(),
            is_substitute: machine.is_substitute(),
            substitute: machine.as_substitute(),
            is_removed: machine.is_removed(),
            in_use: loaded.chain(accepted).collect(),
        }
    }
}

pub(super) struct Published {
    /// What the gRPC streams are to get.
    pub(super) resource: Arc<Resource>,
    pub(super) has_file: bool,
    /// The version that the file still names, where the resource must not replace it.
    pub(super) kept_in_file: Option<VersionLabel>,
    pub(super) error: Option<String>,
}

impl Publisher {
    pub(super) fn new(name: String, shared: Arc<Shared>) -> Self {
        let (held, saved, written, built, marks, copies) = Default::default();
        Self { name, shared, held, saved, written, built, marks, copies, copies_lost: 0 }
    }

    /// Has the next call restore the file, if someone has removed or changed it.
    pub(super) fn check_file_again(&mut self) {
        self.written = None;
    }

    /// Every step is taken even if one fails: a full disk must not stop an upgrade over gRPC.
    pub(super) fn publish(&mut self, snapshot: &Snapshot) -> Published {
        let memory = &snapshot.memory;
        let name = memory.relayed.as_ref().map_or(&self.name, |relayed| &relayed.name).clone();
        let plugin = memory.published().map(|version| self.build(&name, version, snapshot));
        let (plugin, built) = match plugin.transpose() {
            Ok(plugin) => (plugin, Ok(())),
            Err(error) => (None, Err(error)),
        };
        let resource = plugin.unwrap_or_else(|| {
            let mut stand_in = Resource::stand_in(&name, memory.slot);
            stand_in.follows_refusal = memory.is_rejected();
            stand_in.substitute = Some(snapshot.substitute.clone());
            Arc::new(stand_in)
        });

        let file = self.shared.envoy_dir.as_ref().map(|dir| file_in(dir, &self.name));
        let has_file = memory.published().is_none_or(|it| it.settings.template.is_none())
            && memory.relayed.is_none()
            // Deleting a removed plugin's file is how the operator says that no Envoy reads it.
            // At a start it is written all the same, since a reboot may have emptied the directory.
            && file.is_some_and(|file| {
                !snapshot.is_removed || self.saved.is_none() || file.try_exists().unwrap_or(true)
            });
        let steps = [
            built,
            self.hold(snapshot),
            self.save(memory),
            if has_file { self.write(&resource) } else { Ok(()) },
        ];
        let error = steps.into_iter().find_map(Result::err).map(|error| format!("{error:#}"));
        let kept_in_file = self.written.as_ref().and_then(|(_, kept)| *kept).filter(|_| has_file);
        Published { resource, has_file, kept_in_file, error }
    }

    /// Undoes all of it.
    pub(super) fn erase(&mut self) -> anyhow::Result<()> {
        let released = self.set_hold(Vec::new());
        self.shared.holds.lock().remove(&self.name);
        self.remove_unheld_copies();
        self.shared.state.remove(&self.name).context("cannot remove its state").and(released)
    }

    fn build(
        &mut self,
        name: &str,
        version: &Version,
        snapshot: &Snapshot,
    ) -> anyhow::Result<Arc<Resource>> {
        let built = self.built.clone().filter(|it| it.label == Some(version.label()));
        let has_code = |it: &&Arc<Resource>| it.copy.as_ref().is_none_or(MarkedCopy::is_intact);
        let mut resource = match built.as_ref().filter(has_code) {
            Some(built) => built.clone(),
            None => match self.module_code(name, version, snapshot) {
                Ok(code) => Arc::new(version.resource(name, code)),
                // An Envoy that has loaded it needs no file, and any other one rejects it.
                Err(error) => built.ok_or(error)?,
            },
        };
        let substitute = snapshot.is_substitute.then(|| snapshot.substitute.clone());
        if resource.substitute != substitute {
            Arc::make_mut(&mut resource).substitute = substitute;
        }
        Ok(self.built.insert(resource).clone())
    }

    fn module_code(
        &mut self,
        name: &str,
        version: &Version,
        snapshot: &Snapshot,
    ) -> anyhow::Result<ModuleCode> {
        const FAILED: &str = "cannot copy its module for Envoy";
        let (shared, id) = (self.shared.clone(), version.id());
        let store = shared.fetcher.store();
        let module = store.module(&version.module).context(FAILED)?;
        let module = module.with_context(|| lost(version).detail)?;
        if !shared.delivery.by_grpc && !shared.delivery.by_files {
            return Ok(ModuleCode::Path(module.path));
        }
        // The whole filter goes into the mark, so that no change to it is made in a running VM.
        let filter = version.resource(name, ModuleCode::Path(module.path.clone())).digest();
        let mark_of = |copies_lost: u32| Digest::of(format!("{filter} {copies_lost}"));

        let mut mark = mark_of(self.copies_lost);
        let mut copy = store.find_copy(&module.digest, &mark).context(FAILED)?;
        if self.marks.contains(&(mark, id)) && !self.is_unchanged(copy.as_ref())
            || copy.is_none() && self.file_names(&mark)
        {
            self.copies_lost += 1;
            (mark, copy) = (mark_of(self.copies_lost), None);
        }
        self.marks.retain(|(known, _)| *known != mark);
        self.marks.insert(0, (mark, id));
        self.copies.push((module.digest, mark));
        // The hold comes first, or another process could remove the copy at once.
        let held = self.hold(snapshot);
        let write = || anyhow::Ok(held.and_then(|()| Ok(store.write_copy(&module, &mark)?))?);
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

    /// Whether that copy exists, and has not been replaced since it was last published.
    fn is_unchanged(&self, copy: Option<&MarkedCopy>) -> bool {
        let published = self.built.as_ref().and_then(|built| built.copy.as_ref());
        copy.is_some_and(|copy| published.is_none_or(|it| it.path() != copy.path() || it == copy))
    }

    fn file_names(&self, mark: &Digest) -> bool {
        let file = self.shared.envoy_dir.as_ref().map(|dir| file_in(dir, &self.name));
        file.is_some_and(|file| fs::read_to_string(file).is_ok_and(|it| it.contains(&mark.hex())))
    }

    fn hold(&mut self, Snapshot { memory, in_use, .. }: &Snapshot) -> anyhow::Result<()> {
        let (count, mut places) = (self.marks.len(), 0..);
        let mut seen = Vec::new();
        self.marks.retain(|(_, id)| {
            let is_first_of_version = !seen.contains(id);
            seen.push(*id);
            places.next().is_some_and(|place| place < RECENT_COPIES)
                || is_first_of_version && in_use.iter().any(|digits| digits.matches(id))
        });
        let modules = memory.versions.iter().map(|version| version.module);
        self.set_hold(modules.chain(self.marks.iter().map(|(mark, _)| *mark)).collect())?;
        if self.marks.len() < count {
            self.remove_unheld_copies();
        }
        Ok(())
    }

    fn set_hold(&mut self, digests: Vec<Digest>) -> anyhow::Result<()> {
        let (store, owner) = (self.shared.fetcher.store(), &self.shared.state.owner);
        if self.held.as_ref() == Some(&digests) && !store.is_hold_due(owner) {
            return Ok(());
        }
        let mut holds = self.shared.holds.lock();
        holds.insert(self.name.clone(), digests.clone());
        let all: Vec<_> = holds.values().flatten().copied().collect();
        match store.hold(owner, &all, &[]) {
            // Nothing is evicted from there.
            Err(error) if error.is_read_only() => {}
            other => other.context("cannot keep its modules from eviction")?,
        }
        self.held = Some(digests);
        Ok(())
    }

    fn remove_unheld_copies(&mut self) {
        for (module, mark) in &self.copies {
            // The next sweep of the cache tries again.
            if let Err(error) = self.shared.fetcher.store().remove_copy_unless_held(module, mark) {
                tracing::debug!(%error, "cannot remove a copy that is no longer in use");
            }
        }
        self.copies.retain(|(_, mark)| self.marks.iter().any(|(kept, _)| kept == mark));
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
            && self.written.as_ref().is_none_or(|(written, _)| written != resource)
        {
            let kept = (resource.substitute.as_ref())
                .and_then(|_| label_in_file(dir, &self.name))
                .filter(|label| resource.leaves_alone(label));
            if kept.is_none() {
                resource
                    .write_to(dir)
                    .with_context(|| format!("cannot write to envoy.dir {}", dir.display()))?;
            }
            self.written = Some((resource.clone(), kept));
        }
        Ok(())
    }
}

/// The published version's and the one before it, which an Envoy may be loading just now.
const RECENT_COPIES: usize = 2;
