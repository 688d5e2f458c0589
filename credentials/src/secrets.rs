//! One view of the Secrets of all sources.

use std::{convert::Infallible, path::PathBuf, sync::Arc, time::Duration};

use tokio::{sync::watch, task::JoinSet};

use crate::{
    Error, Kubernetes, Secret, Subscription,
    kubernetes::Watcher,
    mounted::Mounted,
    task,
    view::{Health, View, Watch},
};

/// Where Secrets come from. The default is nowhere.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Sources {
    /// Each subdirectory is a mounted Secret of that name.
    pub dir: Option<PathBuf>,
    /// What to watch on the API server.
    pub kubernetes: Option<Kubernetes>,
}

/// The last known Secrets. Clones share them.
///
/// A Secret is named `name` or `namespace/name`. Mounted Secrets count as being
/// in the watched namespace, and hide watched ones of the same name.
#[derive(Clone, Default)]
pub struct Secrets {
    view: watch::Sender<View>,
    sources: Arc<Sources>,
}

impl Secrets {
    /// Reads the mounted Secrets, which blocks. Spawn [`run`](Self::run) for all the rest.
    pub fn new(sources: Sources) -> Self {
        let mut view = View::default();
        if let Some(kubernetes) = &sources.kubernetes {
            view.namespace = kubernetes.namespace.clone().unwrap_or_default();
            let names = kubernetes
                .secrets
                .clone()
                .map_or(vec![None], |names| names.into_iter().map(Some).collect());
            let watch = |name| Watch { name, synced: false, health: Health::Connecting };
            view.watches = names.into_iter().map(watch).collect();
        }
        let secrets = Self { view: watch::Sender::new(view), sources: Arc::new(sources) };
        secrets.mounted().inspect(Mounted::scan);
        secrets
    }

    /// The controller, which keeps the view current until it is dropped.
    ///
    /// It never completes. If one of its tasks panics, it stops the others and panics too, so
    /// that the caller does not go on with Secrets that no longer change.
    pub fn run(&self) -> impl Future<Output = Infallible> + Send + use<> {
        let secrets = self.clone();
        async move {
            let mut tasks = JoinSet::new();
            if let Some(mounted) = secrets.mounted() {
                tasks.spawn(mounted.follow());
            }
            if let Some(kubernetes) = &secrets.sources.kubernetes {
                for index in 0..secrets.view.borrow().watches.len() {
                    tasks
                        .spawn(Watcher::new(kubernetes.clone(), secrets.view.clone(), index).run());
                }
            }
            match tasks.join_next().await {
                Some(joined) => task::output_or_panic(joined).await,
                None => std::future::pending().await,
            }
        }
    }

    /// The Secret, after waiting up to ten seconds for the first sync if it is not known yet.
    pub async fn get(&self, name: &str) -> Result<Arc<Secret>, Error> {
        let (namespace, bare) = split(name);
        let matters = |view: &View, watch: &Watch| {
            let elsewhere = namespace
                .is_some_and(|named| !view.namespace.is_empty() && named != view.namespace);
            watch.covers(bare) && !elsewhere && view.get(bare).is_none()
        };
        self.await_sync(matters).await?;
        self.follow(name)
            .value()
            .cloned()
            .ok_or_else(|| Error::Missing { name: name.to_owned(), sources: self.describe() })
    }

    /// Follows the Secret `name` in `namespace`, which is `""` without Kubernetes.
    pub fn subscribe(&self, namespace: &str, name: &str) -> Subscription {
        Subscription::new(self.view.subscribe(), Some(namespace), name)
    }

    /// Like [`subscribe`](Self::subscribe), for `name` or `namespace/name`.
    pub fn follow(&self, name: &str) -> Subscription {
        let (namespace, bare) = split(name);
        Subscription::new(self.view.subscribe(), namespace, bare)
    }

    /// The Secrets for a pull that names none: those watched by name, in their
    /// order, and then the mounted ones. A watch on a whole namespace adds none.
    pub fn defaults(&self) -> Vec<(String, Arc<Secret>)> {
        let view = self.view.borrow();
        let listed = || view.watches.iter().filter_map(|watch| watch.name.as_ref());
        let mounted = view.mounted.keys().filter(|name| listed().all(|listed| listed != *name));
        listed()
            .chain(mounted)
            .filter_map(|name| Some((name.clone(), view.get(name)?.clone())))
            .collect()
    }

    /// Whether [`defaults`](Self::defaults) may still lack a Secret, for want of a first sync.
    pub fn defaults_are_pending(&self) -> bool {
        self.view.borrow().watches.iter().any(|watch| watch.name.is_some() && !watch.synced)
    }

    /// Waits up to ten seconds for [`defaults`](Self::defaults) to be complete.
    pub async fn await_defaults(&self) -> Result<(), Error> {
        self.await_sync(|_, watch| watch.name.is_some()).await
    }

    /// Completes once one of `names`, or one of the [`defaults`](Self::defaults), differs from
    /// what it is at this call.
    pub fn next_change(&self, names: Vec<String>) -> impl Future<Output = ()> + Send + use<> {
        let (secrets, mut view) = (self.clone(), self.view.subscribe());
        let look = move || -> Vec<_> {
            let named = names.iter().map(|name| secrets.follow(name).value().cloned());
            named.chain(secrets.defaults().into_iter().map(|(_, secret)| Some(secret))).collect()
        };
        let before = look();
        async move {
            let places = |all: &[Option<Arc<Secret>>]| -> Vec<_> {
                all.iter()
                    .map(|secret| secret.as_ref().map(|secret| Arc::as_ptr(secret).addr()))
                    .collect()
            };
            // `look` holds the sender, so this never fails.
            while view.changed().await.is_ok() && places(&look()) == places(&before) {}
        }
    }

    /// What is wrong with the watches on the API server.
    pub fn watch_problems(&self) -> Vec<String> {
        let view = self.view.borrow();
        let problems = view.watches.iter().filter_map(|watch| match &watch.health {
            Health::Up => None,
            Health::Connecting => Some("still connecting".to_owned()),
            Health::Failing(cause) | Health::Forbidden(cause) => Some(cause.clone()),
        });
        problems.collect()
    }

    /// Whether every watch on the API server works. `None` without Kubernetes.
    pub fn is_watch_up(&self) -> Option<bool> {
        let all_up = self.view.borrow().watches.iter().all(|watch| watch.health == Health::Up);
        self.sources.kubernetes.as_ref().map(|_| all_up)
    }

    /// A watch that is forbidden is not waited for, since only a person can mend that.
    async fn await_sync(&self, matters: impl Fn(&View, &Watch) -> bool) -> Result<(), Error> {
        let pending = |view: &View| -> Vec<Health> {
            let watches = view.watches.iter().filter(|watch| !watch.synced && matters(view, watch));
            watches.map(|watch| watch.health.clone()).collect()
        };
        let is_settled =
            |view: &View| pending(view).iter().all(|health| matches!(health, Health::Forbidden(_)));
        let mut view = self.view.subscribe();
        let _ = tokio::time::timeout(FIRST_SYNC_WAIT, view.wait_for(is_settled)).await;
        let cause = match pending(&self.view.borrow()).into_iter().next() {
            None => return Ok(()),
            Some(Health::Failing(cause) | Health::Forbidden(cause)) => cause,
            Some(_) => "the API server is slow to answer".to_owned(),
        };
        Err(Error::NotSynced { cause })
    }

    fn mounted(&self) -> Option<Mounted> {
        self.sources.dir.clone().map(|dir| Mounted { dir, view: self.view.clone() })
    }

    fn describe(&self) -> String {
        let dir = self.sources.dir.as_ref().map(|dir| format!("the directory {}", dir.display()));
        let namespace = &self.view.borrow().namespace;
        let watched =
            self.sources.kubernetes.as_ref().map(|kubernetes| match &kubernetes.secrets {
                Some(names) => format!(
                    "the watched Secrets [{}] of the namespace {namespace}",
                    names.join(", ")
                ),
                None => format!("the namespace {namespace}"),
            });
        match dir.into_iter().chain(watched).collect::<Vec<_>>().join(" and ") {
            sources if sources.is_empty() => "every source, as none is configured".to_owned(),
            sources => sources,
        }
    }
}

fn split(name: &str) -> (Option<&str>, &str) {
    name.trim()
        .split_once('/')
        .map_or((None, name.trim()), |(namespace, bare)| (Some(namespace), bare))
}

const FIRST_SYNC_WAIT: Duration = Duration::from_secs(10);
