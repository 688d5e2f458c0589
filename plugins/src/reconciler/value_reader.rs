//! Reads the Secrets and files that a plugin's `pluginConfigFrom` names, and follows their changes.

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::join_all;
use larder_credentials::{SecretValue, Secrets};
use tokio::{sync::watch, task::JoinSet, time::sleep};

use crate::{
    machine::Machine,
    model::{Readings, ValueOrigin},
};

/// Polls the origins of one plugin. Polling works for files, and for Secrets from any source.
pub(super) struct ValueReader {
    secrets: Secrets,
    origins: BTreeSet<ValueOrigin>,
    readings: watch::Sender<Readings>,
    pub(super) task: JoinSet<()>,
}

impl ValueReader {
    pub(super) fn new(secrets: Secrets) -> Self {
        let (origins, readings, task) = Default::default();
        Self { secrets, origins, readings, task }
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<Readings> {
        self.readings.subscribe()
    }

    /// Follows the origins of every version that the machine might publish, so that a rollback
    /// finds today's values at hand.
    pub(super) fn follow(&mut self, machine: &Machine) {
        let declared = machine.spec().into_iter().flat_map(|it| it.module_specs());
        let saved = machine.saved_state().versions.iter().map(|version| &version.settings);
        let sources =
            declared.map(|it| &it.settings).chain(saved).flat_map(|it| &it.configuration_from);
        let origins: BTreeSet<_> = sources.map(|source| source.origin.clone()).collect();
        if origins != self.origins {
            self.readings.send_modify(|all| all.0.retain(|origin, _| origins.contains(origin)));
            self.task = JoinSet::new();
            if !origins.is_empty() {
                self.task.spawn(poll(self.secrets.clone(), origins.clone(), self.readings.clone()));
            }
            self.origins = origins;
        }
    }
}

async fn poll(secrets: Secrets, origins: BTreeSet<ValueOrigin>, readings: watch::Sender<Readings>) {
    let mut last = Readings::default();
    loop {
        let now = read(&secrets, &origins).await;
        // A change counts once two rounds agree. That skips a file that is half written, and a
        // moment at which only one key of a pair is new.
        readings.send_if_modified(|known| update(known, &now, now == last));
        last = now;
        sleep(POLL_INTERVAL).await;
    }
}

/// Takes over the first reading of each origin, and later ones if they are stable. Returns whether
/// anything has changed.
fn update(known: &mut Readings, now: &Readings, is_stable: bool) -> bool {
    let mut has_changed = false;
    for (origin, reading) in &now.0 {
        let before = known.0.get(origin);
        if before.is_some_and(|before| before == reading || !is_stable) {
            continue;
        }
        let reading = match (before, reading) {
            // A coarse clock can give two states of a file the same revision. Envoy would then
            // configure the new value into the old VM.
            (Some(Ok(before)), Ok(value)) if before.revision().starts_with(value.revision()) => {
                Ok(SecretValue::new(value.expose().into(), format!("{}+", before.revision())))
            }
            _ => reading.clone(),
        };
        known.0.insert(origin.clone(), reading);
        has_changed = true;
    }
    has_changed
}

pub(super) async fn read(secrets: &Secrets, origins: &BTreeSet<ValueOrigin>) -> Readings {
    let reads = origins.iter().map(|origin| async move {
        let value = match origin {
            ValueOrigin::Secret { name, key } => secrets.value(name, key).await,
            ValueOrigin::File(path) => SecretValue::read(path.clone()).await,
        };
        (origin.clone(), value.map_err(|error| error.to_string()))
    });
    Readings(join_all(Vec::from_iter(reads)).await.into_iter().collect())
}

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_counts_once_it_is_stable_and_always_has_a_new_revision() {
        let origin = ValueOrigin::File("/key".into());
        let reading = |text: &str| {
            Readings([(origin.clone(), Ok(SecretValue::new(text.into(), "same".into())))].into())
        };
        let (mut known, mut revisions) = (Readings::default(), BTreeSet::new());
        assert!(update(&mut known, &reading("1"), false));
        assert!(!update(&mut known, &reading("half"), false));
        for text in ["1", "2", "3"] {
            assert_eq!(update(&mut known, &reading(text), true), text != "1");
            assert!(known == reading(text));
            assert!(revisions.insert(known.0[&origin].as_ref().unwrap().revision().to_owned()));
        }
    }
}
