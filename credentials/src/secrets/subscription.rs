//! Tells a caller when one Secret changes.

use std::sync::Arc;

use tokio::sync::watch;

use super::{Secret, known::KnownSecrets};

/// Follows one Secret, whether or not it exists yet.
#[derive(Clone)]
pub struct Subscription {
    known: watch::Receiver<KnownSecrets>,
    namespace: Option<String>,
    name: String,
    current: Option<Arc<Secret>>,
}

impl Subscription {
    pub(super) fn new(
        known: watch::Receiver<KnownSecrets>,
        namespace: Option<&str>,
        name: &str,
    ) -> Self {
        let mut subscription =
            Self { known, namespace: namespace.map(Into::into), name: name.into(), current: None };
        subscription.current = subscription.lookup();
        subscription
    }

    /// The Secret at the time of subscribing, or of the last [`changed`](Self::changed).
    pub fn value(&self) -> Option<&Arc<Secret>> {
        self.current.as_ref()
    }

    /// Waits until the Secret appears, is deleted, or changes in a key that [`Secret`] keeps.
    /// Changes in quick succession may arrive as one. This is cancel safe.
    pub async fn changed(&mut self) -> Option<&Arc<Secret>> {
        loop {
            let latest = self.lookup();
            if latest.as_ref().map(Arc::as_ptr) != self.current.as_ref().map(Arc::as_ptr) {
                self.current = latest;
                return self.value();
            }
            if self.known.changed().await.is_err() {
                // The sender was dropped, so the Secret will never change again.
                std::future::pending::<()>().await;
            }
        }
    }

    fn lookup(&mut self) -> Option<Arc<Secret>> {
        let known = self.known.borrow_and_update();
        known
            .get(&self.name)
            .filter(|_| self.namespace.as_ref().is_none_or(|wanted| *wanted == known.namespace))
            .cloned()
    }
}
