//! Watches Secrets on the API server with kube's `watcher`.

mod slim_secret;

use std::{
    collections::HashSet,
    convert::Infallible,
    pin::pin,
    sync::{Arc, OnceLock},
};

use futures_util::{
    FutureExt, TryStreamExt,
    future::{Either, select},
};
use kube::{
    Api, ResourceExt,
    runtime::watcher::{self, Event, watcher},
};
use tokio::{sync::watch, time::Instant};

use self::slim_secret::SlimSecret;
use super::known::{KnownSecrets, WatchHealth, parse_update};
use crate::api_server::{self, ApiError, Backoff};

/// What to watch on the API server.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Kubernetes {
    /// The namespace. `None` means the pod's own, or that of the kubeconfig's context.
    pub namespace: Option<String>,
    /// The names of the Secrets to watch, which a Role with `resourceNames` can allow. `None` means
    /// the whole namespace.
    pub secrets: Option<Vec<String>>,
}

/// Keeps one Secret, or all Secrets of a namespace, up to date in [`KnownSecrets`].
#[derive(Clone)]
pub(super) struct Watcher {
    config: Kubernetes,
    known: watch::Sender<KnownSecrets>,
    /// The position of this watch in [`KnownSecrets::watches`] and in [`Kubernetes::secrets`].
    index: usize,
}

impl Watcher {
    pub(super) fn new(
        config: Kubernetes,
        known: watch::Sender<KnownSecrets>,
        index: usize,
    ) -> Self {
        Self { config, known, index }
    }

    /// After any error, backs off and starts again with a new client and a new list.
    ///
    /// kube's own recovery is not enough. It keeps the client, whose credentials may be what
    /// failed, and it retries a resource version that the API server refused with HTTP 410.
    pub(super) async fn run(self) -> Infallible {
        let mut backoff = Backoff::default();
        loop {
            let watching_since = Arc::new(OnceLock::new());
            let (mut known, kept_count) = (self.known.subscribe(), self.known.borrow().kept_count);
            let watch = pin!(self.list_and_watch(watching_since.clone(), kept_count));
            // Values that were not kept have been discarded, so a new key needs a new list.
            let new_key = pin!(known.wait_for(|known| known.kept_count > kept_count).map(drop));
            let Either::Left((result, _)) = select(watch, new_key).await else { continue };
            match result {
                Ok(()) | Err(ApiError::Expired) => {
                    tracing::debug!("the watch on Secrets has expired")
                }
                Err(ApiError::Forbidden) => {
                    self.set_health(WatchHealth::Forbidden(self.forbidden_message()))
                }
                Err(error) => self.set_health(WatchHealth::Failing(error.message().into())),
            }
            backoff.pause(watching_since.get().copied()).await;
        }
    }

    /// Runs until the first error. Sets `watching_since` when the API server first accepts a watch.
    async fn list_and_watch(
        &self,
        watching_since: Arc<OnceLock<Instant>>,
        kept_count: usize,
    ) -> Result<(), ApiError> {
        let this = self.clone();
        let on_watch_accepted = move || {
            watching_since.get_or_init(Instant::now);
            this.set_health(WatchHealth::Up);
        };
        let client = api_server::connect(self.config.namespace.clone(), on_watch_accepted).await?;
        self.known.send_modify(|known| known.namespace = client.default_namespace().to_owned());

        let mut events =
            pin!(watcher(Api::<SlimSecret>::default_namespaced(client), self.watcher_config()));
        let mut listed = HashSet::new();
        while let Some(event) = events.try_next().await? {
            match event {
                Event::Init => listed.clear(),
                Event::InitApply(object) => {
                    self.apply(&object);
                    listed.insert(object.name_any());
                }
                Event::InitDone => self.finish_list(std::mem::take(&mut listed), kept_count),
                Event::Apply(object) => self.apply(&object),
                Event::Delete(object) => {
                    let deleted = object.name_any();
                    self.remove(|name| name == deleted);
                }
            }
        }
        Ok(())
    }

    fn watcher_config(&self) -> watcher::Config {
        // A Role with `resourceNames` allows a list or a watch only with exactly this selector.
        let by_name = self.name().map(|name| format!("metadata.name={name}"));
        watcher::Config::default()
            .fields(by_name.as_deref().unwrap_or(WITHOUT_BULKY_TYPES))
            .page_size(PAGE_SIZE)
            // A short watch bounds how long a dead connection or a revoked Role goes unnoticed.
            .timeout(fastrand::u32(45..60))
    }

    /// Removes the Secrets that were deleted while the watch was down.
    fn finish_list(&self, listed: HashSet<String>, kept_count: usize) {
        self.remove(|name| {
            self.name().is_none_or(|watched| watched == name) && !listed.contains(name)
        });
        self.known.send_modify(|known| {
            let watch = &mut known.watches[self.index];
            (watch.synced, watch.listed_kept_count) = (true, kept_count);
        });
    }

    fn apply(&self, object: &SlimSecret) {
        let name = &object.name_any();
        // Callers poll these values, so nobody needs to be notified.
        self.known.send_if_modified(|known| {
            for (key, kept) in known.kept.get_mut(name).into_iter().flatten() {
                kept.value = object.value(key);
            }
            false
        });
        let before = self.known.borrow().watched.get(name).cloned();
        if let Some(secret) = parse_update(name, before, &object.used_data()) {
            self.known.send_modify(|known| drop(known.watched.insert(name.clone(), secret)));
        }
    }

    fn remove(&self, is_deleted: impl Fn(&str) -> bool) {
        self.known.send_if_modified(|known| {
            let deleted = known.kept.iter_mut().filter(|(name, _)| is_deleted(name));
            deleted.flat_map(|(_, keys)| keys.values_mut()).for_each(|kept| kept.value = None);
            known.watched.extract_if(.., |name, _| is_deleted(name)).count() > 0
        });
    }

    /// Logs a failure only if no watch is in that state already, so that an outage is logged once.
    fn set_health(&self, health: WatchHealth) {
        self.known.send_modify(|known| {
            let is_new = known.watches.iter().all(|watch| {
                std::mem::discriminant(&watch.health) != std::mem::discriminant(&health)
            });
            let before = std::mem::replace(&mut known.watches[self.index].health, health.clone());
            match health {
                WatchHealth::Forbidden(cause) if is_new => {
                    tracing::error!(cause, "cannot watch Secrets")
                }
                WatchHealth::Failing(cause) if is_new => {
                    tracing::warn!(cause, "cannot watch Secrets; the last known ones stay in use")
                }
                WatchHealth::Up
                    if before != WatchHealth::Up
                        && known.watches.iter().all(|watch| watch.health == WatchHealth::Up) =>
                {
                    tracing::info!(namespace = known.namespace, "watching Secrets");
                }
                _ => {}
            }
        });
    }

    fn forbidden_message(&self) -> String {
        let names = self
            .config
            .secrets
            .as_ref()
            .map(|names| format!(", resourceNames: [{}]", names.join(", ")));
        format!(
            "the API server forbids it (403); bind this service account to a Role in the namespace {} with the rule \
             {{apiGroups: [''], resources: [secrets], verbs: [list, watch]{}}}",
            self.known.borrow().namespace,
            names.unwrap_or_default(),
        )
    }

    /// The watched Secret, or `None` for the whole namespace.
    fn name(&self) -> Option<&str> {
        Some(self.config.secrets.as_ref()?.get(self.index)?)
    }
}

/// Helm releases and service account tokens are large or many, and never hold a registry's login.
const WITHOUT_BULKY_TYPES: &str =
    "type!=helm.sh/release.v1,type!=kubernetes.io/service-account-token";
/// A page is held in memory whole, and each Secret in it may have a mebibyte.
const PAGE_SIZE: u32 = 25;
