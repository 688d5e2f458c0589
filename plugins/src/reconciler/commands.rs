//! The commands that a reconciler is sent, and how each becomes an event for its machine.

use std::sync::Arc;

use larder_cache::DigestPrefix;
use tokio::{sync::oneshot, task::spawn_blocking};

use super::{
    Reconciler,
    repair::{check_loadable, is_cached, module_missing},
};
use crate::{
    machine::Event,
    model::{Node, Publication, State},
    supervisor::propagate_panic,
};

pub(crate) enum Message {
    Command(Command, Reply),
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
                    for module_spec in
                        module_specs.flat_map(|it| it.fallback.iter().chain([&it.wanted]))
                    {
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
                Ok(Event::Rollback(id))
            }
            Command::Promote
                if self.envoy_keeps_own_version && self.machine.state() == State::Ready =>
            {
                Ok(Event::Promote)
            }
            Command::Promote => {
                match check_loadable(&self.context, self.machine.held_back()?).await {
                    Ok(()) => Ok(Event::Promote),
                    Err(failure) => Err(format!("that version cannot run: {}", failure.detail)),
                }
            }
            Command::Recheck => {
                self.attempts.forget_reports();
                self.withdraw_unloadable(None).await;
                self.repair_now();
                Ok(Event::ConditionsChanged)
            }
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
        let had_file = move || publication.copy.as_ref().is_none_or(|copy| copy.is_intact());
        if propagate_panic(spawn_blocking(had_file).await) == Some(true) {
            Event::Nacked(version.id(), node, message)
        } else if is_cached(&self.context, version).await {
            // Publishing writes the file again.
            Event::Tick
        } else {
            Event::Unavailable(version.module, module_missing(version))
        }
    }
}
