//! Keeps the view in step with the API server: list, watch, and after any failure list again.

mod api;

use std::{collections::HashSet, convert::Infallible, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};

use self::api::{Api, Event, Failure, Object};
use super::known::{KnownSecrets, WatchHealth, parse_update};

/// What to watch on the API server.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Kubernetes {
    /// `None` is the pod's own, or that of the kubeconfig's context.
    pub namespace: Option<String>,
    /// Watch just these, which a Role limited by `resourceNames` allows. `None` is the whole namespace.
    pub secrets: Option<Vec<String>>,
}

pub(super) struct Watcher {
    config: Kubernetes,
    known: watch::Sender<KnownSecrets>,
    /// Its place in [`KnownSecrets::watches`].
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

    pub(super) async fn run(self) -> Infallible {
        let mut pause = FIRST_PAUSE;
        loop {
            let mut watching_since = None;
            let Err(failure) = self.follow(&mut watching_since).await;
            match failure {
                Failure::Expired => tracing::debug!("the watch on Secrets has expired"),
                Failure::Forbidden => self.set_health(WatchHealth::Forbidden(self.role_needed())),
                Failure::Other(cause) => self.set_health(WatchHealth::Failing(cause)),
            }
            // A list that works proves little: the watch may be what fails, every time.
            if watching_since.is_some_and(|since: Instant| since.elapsed() > MAX_PAUSE) {
                pause = FIRST_PAUSE;
            }
            sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            pause = (pause * 2).min(MAX_PAUSE);
        }
    }

    async fn follow(&self, watching_since: &mut Option<Instant>) -> Result<Infallible, Failure> {
        // Anew each time, in case the credentials for the API server were what failed.
        let api = Api::connect(self.config.namespace.clone()).await?;
        self.known.send_modify(|known| known.namespace.clone_from(&api.namespace));
        let mut version = self.sync(&api).await?;
        loop {
            let started = Instant::now();
            let mut events = api.watch(self.name(), &version).await?;
            watching_since.get_or_insert(started);
            self.set_health(WatchHealth::Up);
            while let Some(event) = events.next().await? {
                match &event {
                    Event::Applied(object) => self.apply(object),
                    Event::Deleted(object) => self.remove(|name| name == object.metadata.name),
                    Event::Bookmark(_) => {}
                }
                let (Event::Applied(object) | Event::Deleted(object) | Event::Bookmark(object)) =
                    event;
                version = object.metadata.resource_version;
            }
            sleep_until(started + SHORTEST_WATCH).await;
        }
    }

    /// Applies each page as it comes. Returns the version to watch from.
    async fn sync(&self, api: &Api) -> Result<String, Failure> {
        let (mut present, mut after) = (HashSet::new(), String::new());
        loop {
            let page = api.list(self.name(), &after).await?;
            for object in page.items.into_iter().flatten() {
                self.apply(&object);
                present.insert(object.metadata.name);
            }
            after = page.metadata.r#continue;
            if after.is_empty() {
                self.remove(|name| {
                    self.name().is_none_or(|own| own == name) && !present.contains(name)
                });
                self.known.send_modify(|known| known.watches[self.index].synced = true);
                return Ok(page.metadata.resource_version);
            }
        }
    }

    fn apply(&self, object: &Object) {
        let name = &object.metadata.name;
        let before = self.known.borrow().watched.get(name).cloned();
        if let Some(secret) = parse_update(name, before, &object.data) {
            self.known.send_modify(|known| drop(known.watched.insert(name.clone(), secret)));
        }
    }

    fn remove(&self, gone: impl Fn(&str) -> bool) {
        self.known.send_if_modified(|known| {
            known.watched.extract_if(.., |name, _| gone(name)).count() > 0
        });
    }

    /// Logs each kind of trouble once, however many watches meet it, and however often.
    fn set_health(&self, health: WatchHealth) {
        self.known.send_modify(|known| {
            let is_news = known.watches.iter().all(|watch| {
                std::mem::discriminant(&watch.health) != std::mem::discriminant(&health)
            });
            let before = std::mem::replace(&mut known.watches[self.index].health, health.clone());
            match health {
                WatchHealth::Forbidden(cause) if is_news => {
                    tracing::error!(cause, "cannot watch Secrets")
                }
                WatchHealth::Failing(cause) if is_news => {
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

    fn role_needed(&self) -> String {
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

    fn name(&self) -> Option<&str> {
        Some(self.config.secrets.as_ref()?.get(self.index)?)
    }
}

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(10);
/// A server that ends every watch at once must not cause a hot loop.
const SHORTEST_WATCH: Duration = Duration::from_millis(500);
