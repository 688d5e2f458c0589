//! Carries out a machine's decisions: holds the plugin's modules, saves its state, and builds and
//! writes its filter. This blocks, but never waits for the cache's lock.
//!
//! Envoy reuses a running VM for a filter with the same `vm_id` and code, and configures the new
//! settings into it. If the plugin traps there, Envoy has already sent its ACK, and requests bypass
//! the plugin. So each version is loaded from a copy of its module that carries a unique mark,
//! which gives it a new VM. The `vm_id` stays, and with it the shared data.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use larder_cache::{Digest, MarkedCopy};

use super::{ReconcileContext, filter_file::FilterFile, hold::Hold, repair::module_missing};
use crate::{
    machine::Machine,
    model::{
        Canary, FailStrategy, FilterKind, FilterSlot, ModuleCode, Publication, PublishReason,
        ReplaceRule, Routing, SavedState, Values, Version, VersionLabel,
    },
    text::error_text,
};

pub(super) struct Publisher {
    name: String,
    context: Arc<ReconcileContext>,
    pub(super) hold: Hold,
    file: Option<FilterFile>,
    /// What was last saved. A save that failed is tried again at the next call.
    saved: Option<SavedState>,
    /// The publication that was last built. During a canary, it holds the baseline's too.
    built: Option<Arc<Publication>>,
    /// How often a module's copy for Envoy has gone missing. The count goes into each copy's mark
    /// to make the filter differ, because Envoy ignores a repeat of a filter that it has failed to
    /// load.
    copies_lost: u32,
}

/// What the publisher needs to know of a machine.
pub(super) struct PublishInput {
    pub(super) saved_state: SavedState,
    /// The published version's values. Without them, it cannot run.
    values: Option<Values>,
    /// The canary's share of requests, and its baseline with that version's values.
    canary: Option<(u8, Version, Values)>,
    reloads: u32,
    rule: ReplaceRule,
    is_removed: bool,
    /// The versions that Envoys run. Envoy reads a module again for each new listener.
    pub(super) loaded: Vec<VersionLabel>,
    /// The module that `promote` would publish.
    pub(super) held_back: Option<Digest>,
}

impl PublishInput {
    pub(super) fn of(machine: &Machine) -> Self {
        Self {
            saved_state: machine.saved_state().clone(),
            values: machine.running().map(|(_, values)| values),
            canary: (machine.canary())
                .and_then(|(percent, baseline, values)| Some((percent, baseline.clone(), values?))),
            reloads: machine.reloads(),
            rule: machine.replace_rule(),
            is_removed: machine.is_removed(),
            loaded: machine.proxies().iter().filter_map(|it| it.loaded.label().copied()).collect(),
            held_back: machine.held_back().ok().map(|version| version.module),
        }
    }
}

pub(super) struct PublishResult {
    /// What the gRPC streams are to get.
    pub(super) publication: Arc<Publication>,
    pub(super) has_file: bool,
    /// Whether `envoy.dir` has been recreated. Envoy watches only the directory that existed when
    /// it started.
    pub(super) was_directory_deleted: bool,
    /// The version that the file still names, if the publication must not replace it.
    pub(super) kept_in_file: Option<VersionLabel>,
    pub(super) error: Option<String>,
}

impl Publisher {
    pub(super) fn new(name: String, context: Arc<ReconcileContext>) -> Self {
        Self {
            hold: Hold::new(context.store.clone(), &context.state_dir.owner, &name),
            file: context
                .envoy_dir
                .clone()
                .map(|dir| FilterFile::new(dir, &name, context.delivery.clone())),
            saved: None,
            built: None,
            copies_lost: 0,
            name,
            context,
        }
    }

    /// Builds the filter, protects the modules from eviction, saves the state and writes the filter
    /// file. Every step is taken even if one fails: a full disk must not stop an upgrade over gRPC.
    pub(super) fn publish(&mut self, input: &PublishInput) -> PublishResult {
        let saved_state = &input.saved_state;
        let (publication, built) = self.build(input);
        let (held, saved) = (self.hold.update(input), self.save(saved_state));
        let is_declared = saved_state.relayed.is_none()
            && saved_state.published().is_none_or(|version| version.settings.template.is_none());
        // Deleting a removed plugin's file is how the operator says that no Envoy reads it.
        let mut file = (self.file.as_mut())
            .filter(|file| is_declared && !(input.is_removed && file.was_deleted()));
        let written = file.as_mut().map_or(Ok(()), |file| file.write(publication.without_canary()));
        let error = [built, held, saved, written].into_iter().find_map(Result::err);
        PublishResult {
            publication,
            has_file: file.is_some(),
            was_directory_deleted: file.as_ref().is_some_and(|file| file.was_directory_deleted()),
            kept_in_file: file.and_then(|file| file.kept()),
            error: error.map(|error| error_text(&error)),
        }
    }

    /// Releases the plugin's modules, and removes its saved state.
    pub(super) fn erase(&mut self) -> anyhow::Result<()> {
        let released = self.hold.clear();
        self.context.state_dir.remove(&self.name).context("cannot remove its state").and(released)
    }

    /// Builds the stand-in if no version is published, or if that version's code is not available.
    fn build(&mut self, input: &PublishInput) -> (Arc<Publication>, anyhow::Result<()>) {
        let saved_state = &input.saved_state;
        let name = saved_state.relayed.as_ref().map_or(&self.name, |relayed| &relayed.name).clone();
        let running = saved_state.published().zip(input.values.as_ref());
        let plugin = running
            .filter(|_| !saved_state.scope.is_disabled)
            .map(|(version, values)| self.build_with_baseline(&name, version, values, input));
        let (publication, result) = match plugin {
            Some(Ok(plugin)) => (plugin, Ok(())),
            other => (self.build_stand_in(&name, input), other.transpose().map(drop)),
        };
        self.built.take_if(|built| **built != publication);
        (self.built.get_or_insert_with(|| Arc::new(publication)).clone(), result)
    }

    /// A plugin that is turned off gets the stand-in that lets every request pass.
    fn build_stand_in(&self, name: &str, input: &PublishInput) -> Publication {
        let (SavedState { slot, scope, .. }, mut rule) = (&input.saved_state, input.rule.clone());
        let (mut slot, mut routing) = (*slot, Routing::default());
        if scope.is_disabled {
            slot = FilterSlot { fail_strategy: FailStrategy::Open, ..slot };
        } else {
            (rule.reason, routing.rules) = (PublishReason::Substitute, scope.rules.clone());
        }
        let stand_in = Publication::new(name, self.context.delivery.encode_stand_in(name, slot));
        Publication { follows_nack: input.saved_state.is_nacked(), rule, routing, ..stand_in }
    }

    fn build_with_baseline(
        &mut self,
        name: &str,
        version: &Version,
        values: &Values,
        input: &PublishInput,
    ) -> anyhow::Result<Publication> {
        let mut publication = self.build_plugin(name, version, values, input)?;
        if let Some((percent, baseline, values)) = &input.canary {
            let baseline = Arc::new(self.build_plugin(name, baseline, values, input)?);
            publication.routing.canary = Some(Canary { percent: *percent, baseline });
        }
        Ok(publication)
    }

    /// Builds the filter for `version`, or reuses the last one if its code is still intact.
    fn build_plugin(
        &mut self,
        name: &str,
        version: &Version,
        values: &Values,
        input: &PublishInput,
    ) -> anyhow::Result<Publication> {
        let (saved_state, label) = (&input.saved_state, input.saved_state.label_of(version));
        let built = self.built_for(version).filter(|it| it.values_revision == values.revision);
        let has_code = |it: &&Publication| it.copy.as_ref().is_none_or(MarkedCopy::is_intact);
        let publication = match built.as_ref().filter(has_code) {
            Some(built) => built.clone(),
            None => match self.module_code(name, version, values, input) {
                Ok((code, copy)) => self.encode(name, version, values, code, copy)?,
                // The old publication stays. An Envoy that has loaded it needs no file, and any
                // other Envoy rejects it.
                Err(error) => built.ok_or(error)?,
            },
        };
        // Only a composite filter shows when requests skip a plugin, and that is for HTTP.
        let can_be_skipped = version.settings.template.is_none()
            && version.settings.slot
                == FilterSlot { fail_strategy: FailStrategy::Open, kind: FilterKind::Http };
        let routing = Routing {
            rules: saved_state.scope.rules.clone(),
            canary: None,
            reloads: can_be_skipped.then_some(input.reloads),
        };
        Ok(Publication { label: Some(label), routing, rule: input.rule.clone(), ..publication })
    }

    /// What was last built for this version, as the published one or as a baseline.
    fn built_for(&self, version: &Version) -> Option<Publication> {
        let built = self.built.iter().flat_map(|built| [built, built.without_canary()]);
        let mut built = built.filter(|it| it.version == Some(version.to_ref()));
        built.next().map(|built| Publication::clone(built))
    }

    fn encode(
        &self,
        name: &str,
        version: &Version,
        values: &Values,
        code: ModuleCode,
        copy: Option<MarkedCopy>,
    ) -> anyhow::Result<Publication> {
        let merged = values.merge_into(&version.settings).map_err(|it| anyhow!(it.detail))?;
        let settings = merged.as_ref().unwrap_or(&version.settings);
        let mut publication =
            Publication::new(name, self.context.delivery.encode_plugin(name, code, settings));
        if let Some(revision) = values.revision {
            // The digest goes into the xDS version string, where a hash of a weak secret must not be.
            let (id, copies_lost, has_copy) = (version.id(), self.copies_lost, copy.is_some());
            publication.filter.digest =
                Digest::of(format!("{id} {revision} {copies_lost} {has_copy}"));
        }
        Ok(Publication {
            version: Some(version.to_ref()),
            values_revision: values.revision,
            copy,
            ..publication
        })
    }

    /// Returns where Envoy finds the version's code, and the marked copy if one is used.
    fn module_code(
        &mut self,
        name: &str,
        version: &Version,
        values: &Values,
        input: &PublishInput,
    ) -> anyhow::Result<(ModuleCode, Option<MarkedCopy>)> {
        const FAILED: &str = "cannot copy its module for Envoy";
        let (store, delivery) = (self.context.store.clone(), self.context.delivery.clone());
        let module = store.module(&version.module).context(FAILED)?;
        let module = module.with_context(|| module_missing(version).detail)?;
        if !self.context.options.delivers() {
            return Ok((ModuleCode::File(module.path), None));
        }
        // The whole filter goes into the mark, so that no change to it is made in a running VM.
        let code = ModuleCode::File(module.path.clone());
        let filter = Digest::of(delivery.encode_plugin(name, code, &version.settings));
        // The mark is in a file's name, so the values' revision stands for the values. The settings
        // say which values those are and where they go, which that filter does not show.
        let revision = values.revision.map(|it| format!(" {it} {}", version.settings.hash()));
        let revision = revision.unwrap_or_default();
        let mark_of = |copies_lost: u32| Digest::of(format!("{filter} {copies_lost}{revision}"));

        let mut mark = mark_of(self.copies_lost);
        let mut copy = store.find_copy(&module.digest, &mark).context(FAILED)?;
        let was_offered = || {
            self.hold.has_copy(&mark) || self.file.as_ref().is_some_and(|it| it.names_copy(&mark))
        };
        let offered = self.built_for(version).and_then(|built| built.copy);
        let was_replaced =
            copy.as_ref().zip(offered).is_some_and(|(a, b)| a.path() == b.path() && *a != b);
        if was_replaced || copy.is_none() && was_offered() {
            self.copies_lost += 1;
            (mark, copy) = (mark_of(self.copies_lost), None);
        }
        // Protect the copy before writing it, or another process could remove it at once.
        self.hold.add_copy(version, mark);
        let held = self.hold.update(input);
        let write = || held.and_then(|()| Ok(store.write_copy(&module, &mark)?));
        match copy.map_or_else(write, Ok) {
            Ok(copy) => Ok((ModuleCode::File(copy.path().to_owned()), Some(copy))),
            Err(error) => {
                let (plugin, error) = (&self.name, error_text(&error));
                tracing::warn!(plugin, error, "{FAILED}, so it is sent inside the filter");
                let mark = Digest::of(format!("{mark} inline"));
                let bytes = store.read_with_mark(&module, &mark).context(FAILED)?;
                Ok((ModuleCode::Inline(bytes), None))
            }
        }
    }

    fn save(&mut self, saved_state: &SavedState) -> anyhow::Result<()> {
        if self.saved.as_ref() != Some(saved_state) || !self.context.state_dir.has(&self.name) {
            self.context
                .state_dir
                .save(&self.name, saved_state)
                .context("cannot save its state in stateDir")?;
            self.saved = Some(saved_state.clone());
        }
        Ok(())
    }
}
