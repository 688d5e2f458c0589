//! The commands that a reconciler is sent, and how each becomes an event for its machine.

use std::sync::Arc;

use larder_cache::DigestPrefix;
use tokio::{sync::oneshot, task::spawn_blocking};

use super::{
    Reconciler,
    repair::{check_loadable, is_cached, module_missing},
};
use crate::{
    machine::{Event, TrialProblem},
    model::{Node, Publication, State, TrialMode, Version},
    supervisor::propagate_panic,
};

pub(crate) enum Message {
    /// An inbox allocates room for 32 messages at once, so the command is boxed.
    Command(Box<Command>, Reply),
    /// Neither the configuration file nor a control plane wants this plugin any more.
    Forget,
}

/// Fires once the status reflects a command, or with the reason why the command was refused.
pub(super) type Reply = oneshot::Sender<Result<(), String>>;

/// What a reconciler is asked to do. All variants but `Event` need a check of the disk before they
/// become an event.
pub(crate) enum Command {
    Event(Event),
    /// This Envoy has rejected this publication, with this message.
    Nack(Arc<Publication>, Arc<Node>, String),
    /// Roll back to the version with this digest, or else to the previous one.
    Rollback(Option<DigestPrefix>),
    Promote,
    /// Modules must now fit another version of Envoy.
    Recheck,
}

impl Reconciler {
    /// Returns the event, or why the command is refused.
    pub(super) async fn event_for(&mut self, command: Command) -> Result<Event, String> {
        match command {
            Command::Event(event) => {
                if let Event::Refresh(force) = event {
                    let module_specs = self.machine.spec().filter(|_| force).into_iter();
                    for module_spec in module_specs.flat_map(|it| it.module_specs()) {
                        self.context.fetcher.restart(&module_spec.request);
                    }
                    self.repair_now();
                }
                Ok(event)
            }
            Command::Nack(publication, node, message) => {
                Ok(self.on_nack(publication, node, message).await)
            }
            Command::Rollback(to) => {
                let target = self.machine.rollback_target(to)?;
                let (id, is_missing) =
                    (target.id(), target.path.is_none().then(|| module_missing(target)));
                if let Some(failure) =
                    check_loadable(&self.context, target).await.err().or(is_missing)
                {
                    self.awaited_version = Some(id);
                    self.repair_now();
                    return Err(format!("that version cannot run for now: {}", failure.detail));
                }
                let refusal = self.check_values(target).await;
                refusal.map_err(|problem| format!("that version cannot run for now: {problem}"))?;
                Ok(Event::Rollback(id))
            }
            Command::Promote
                if self.envoy_keeps_own_version && self.machine.state() == State::Ready =>
            {
                Ok(Event::Promote)
            }
            Command::Promote
                if self.machine.held_back().is_err()
                    && (self.machine.has_held_back_values() || self.machine.canary().is_some()) =>
            {
                Ok(Event::Promote)
            }
            Command::Promote => {
                let version = self.machine.held_back()?;
                let has_values = self.machine.todays_values(version).map(drop);
                match has_values.and(check_loadable(&self.context, version).await) {
                    Ok(()) => Ok(Event::Promote),
                    Err(failure) => Err(format!("that version cannot run: {}", failure.detail)),
                }
            }
            Command::Recheck => {
                self.trials.forget_reports();
                self.withdraw_unloadable(None).await;
                self.repair_now();
                Ok(Event::ConditionsChanged)
            }
        }
    }

    /// Fails if a saved version cannot run with today's values of `pluginConfigFrom`.
    async fn check_values(&self, version: &Version) -> Result<(), String> {
        let trial = self.machine.trial_before_rollback(version).map_err(|it| it.detail)?;
        let Some(trial) = trial else { return Ok(()) };
        match self.trials.try_values(&trial).await.map_err(|failure| failure.detail)? {
            Some(TrialProblem::Failed(report)) if trial.mode == TrialMode::Enforce => Err(format!(
                "with today's values of pluginConfigFrom, it fails its trial at {report}"
            )),
            _ => Ok(()),
        }
    }

    /// Envoy also rejects a good module whose file is gone. Such a NACK must not count against the
    /// version.
    async fn on_nack(
        &self,
        publication: Arc<Publication>,
        node: Arc<Node>,
        message: String,
    ) -> Event {
        let saved_state = self.machine.saved_state();
        let Some(version) = publication.version.and_then(|it| saved_state.version(it.id)) else {
            return Event::Tick;
        };
        let revision = publication.values_revision;
        let message =
            if publication.shows_nacks() { message } else { "(its message is left out)".into() };
        let had_file = move || publication.has_its_files();
        if propagate_panic(spawn_blocking(had_file).await) == Some(true) {
            match self.machine.have_values_changed(version.id()) {
                true => Event::ValuesNacked(revision),
                false => Event::Nacked(version.id(), node, message),
            }
        } else if is_cached(&self.context, version).await {
            // Publishing writes the file again.
            Event::Tick
        } else {
            Event::Unavailable(version.module, module_missing(version))
        }
    }
}
