//! What is known of the Secrets. Sources write it, and lookups and subscribers read it.

use std::{collections::BTreeMap, sync::Arc};

use tokio::sync::watch;

use crate::secret::{Data, Secret};

#[derive(Default)]
pub(crate) struct View {
    /// Empty without Kubernetes, or until its configuration has been read.
    pub(crate) namespace: String,
    pub(crate) mounted: Shelf,
    pub(crate) watched: Shelf,
    pub(crate) watches: Vec<Watch>,
}

pub(crate) type Shelf = BTreeMap<String, Arc<Secret>>;

/// One watch on the API server.
pub(crate) struct Watch {
    /// `None` is the whole namespace.
    pub(crate) name: Option<String>,
    /// Whether it has ever listed its Secrets.
    pub(crate) synced: bool,
    pub(crate) health: Health,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Health {
    Connecting,
    Up,
    Failing(String),
    Forbidden(String),
}

impl View {
    /// A mounted Secret hides a watched one of the same name.
    pub(crate) fn get(&self, name: &str) -> Option<&Arc<Secret>> {
        self.mounted.get(name).or_else(|| self.watched.get(name))
    }
}

impl Watch {
    pub(crate) fn covers(&self, name: &str) -> bool {
        self.name.as_ref().is_none_or(|own| own == name)
    }
}

/// Parses an update, and reports what is malformed. `None` if nothing changed.
pub(crate) fn ingest(name: &str, before: Option<Arc<Secret>>, data: &Data) -> Option<Arc<Secret>> {
    let secret = Secret::updated(before.as_ref(), data)?;
    for (key, problem) in &secret.problems {
        tracing::warn!(secret = name, key, problem, "a Secret is malformed");
    }
    if before.is_some() {
        tracing::info!(secret = name, "a Secret changed");
    }
    Some(secret)
}

/// Follows one Secret, whether or not it exists yet.
#[derive(Clone)]
pub struct Subscription {
    view: watch::Receiver<View>,
    namespace: Option<String>,
    name: String,
    seen: Option<Arc<Secret>>,
}

impl Subscription {
    pub(crate) fn new(view: watch::Receiver<View>, namespace: Option<&str>, name: &str) -> Self {
        let mut subscription =
            Self { view, namespace: namespace.map(Into::into), name: name.into(), seen: None };
        subscription.seen = subscription.look();
        subscription
    }

    /// The Secret at the time of subscribing, or of the last [`changed`](Self::changed).
    pub fn value(&self) -> Option<&Arc<Secret>> {
        self.seen.as_ref()
    }

    /// Waits until the Secret appears, is deleted, or changes in a key that
    /// matters. Changes in quick succession may arrive as one. It is cancel safe.
    pub async fn changed(&mut self) -> Option<&Arc<Secret>> {
        loop {
            let now = self.look();
            if now.as_ref().map(Arc::as_ptr) != self.seen.as_ref().map(Arc::as_ptr) {
                self.seen = now;
                return self.value();
            }
            if self.view.changed().await.is_err() {
                // The source is gone, so nothing will change again.
                std::future::pending::<()>().await;
            }
        }
    }

    fn look(&mut self) -> Option<Arc<Secret>> {
        let view = self.view.borrow_and_update();
        view.get(&self.name)
            .filter(|_| self.namespace.as_ref().is_none_or(|own| *own == view.namespace))
            .cloned()
    }
}
