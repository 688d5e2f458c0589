//! Kubernetes Secrets, mounted as directories or watched on the API server.

mod known;
mod kubernetes;
mod mounted;
mod secret;
mod subscription;
mod tls_files;
mod value;

use std::{convert::Infallible, path::PathBuf, sync::Arc, time::Duration};

use tokio::{sync::watch, task::JoinSet};

use self::{
    known::{KnownSecrets, WatchHealth, WatchStatus},
    kubernetes::Watcher,
    mounted::MountedDir,
};
pub use self::{
    kubernetes::Kubernetes, secret::Secret, subscription::Subscription, tls_files::TlsFiles,
    value::SecretValue,
};
use crate::{Error, task};

/// Where Secrets come from. The default has no source.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Sources {
    /// A directory in which each subdirectory is a mounted Secret of that name.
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
    known: watch::Sender<KnownSecrets>,
    sources: Arc<Sources>,
}

impl Secrets {
    /// Reads the mounted Secrets, which blocks. Spawn [`run`](Self::run) to watch the API server
    /// and to see later changes.
    pub fn new(sources: Sources) -> Self {
        let mut known = KnownSecrets::default();
        if let Some(kubernetes) = &sources.kubernetes {
            known.namespace = kubernetes.namespace.clone().unwrap_or_default();
            let names = kubernetes
                .secrets
                .clone()
                .map_or(vec![None], |names| names.into_iter().map(Some).collect());
            let watch = |name| WatchStatus {
                name,
                synced: false,
                listed_kept_count: 0,
                health: WatchHealth::Connecting,
            };
            known.watches = names.into_iter().map(watch).collect();
        }
        let secrets = Self { known: watch::Sender::new(known), sources: Arc::new(sources) };
        secrets.mounted().inspect(MountedDir::load);
        secrets
    }

    /// Returns a future that keeps the Secrets up to date until it is dropped.
    ///
    /// The future never completes. If one of its tasks panics, the future stops the others and
    /// panics too, so that the caller does not go on with Secrets that no longer change.
    pub fn run(&self) -> impl Future<Output = Infallible> + Send + use<> {
        let secrets = self.clone();
        async move {
            let mut tasks = JoinSet::new();
            if let Some(mounted) = secrets.mounted() {
                tasks.spawn(mounted.poll());
            }
            if let Some(kubernetes) = &secrets.sources.kubernetes {
                for index in 0..secrets.known.borrow().watches.len() {
                    tasks.spawn(
                        Watcher::new(kubernetes.clone(), secrets.known.clone(), index).run(),
                    );
                }
            }
            match tasks.join_next().await {
                Some(joined) => task::output_or_panic(joined).await,
                None => std::future::pending().await,
            }
        }
    }

    /// Returns the Secret. If the API server has yet to list it, this waits up to ten seconds.
    pub async fn get(&self, name: &str) -> Result<Arc<Secret>, Error> {
        let (namespace, bare_name) = split_name(name);
        let is_needed = |known: &KnownSecrets, watch: &WatchStatus| {
            let is_other_namespace = namespace
                .is_some_and(|named| !known.namespace.is_empty() && named != known.namespace);
            watch.covers(bare_name) && !is_other_namespace && known.get(bare_name).is_none()
        };
        self.await_sync(is_needed).await?;
        self.follow(name).value().cloned().ok_or_else(|| Error::Missing {
            name: name.to_owned(),
            sources: self.describe_sources(),
        })
    }

    /// Follows the Secret `name` in `namespace`, which is `""` without Kubernetes.
    pub fn subscribe(&self, namespace: &str, name: &str) -> Subscription {
        Subscription::new(self.known.subscribe(), Some(namespace), name)
    }

    /// Like [`subscribe`](Self::subscribe), for `name` or `namespace/name`.
    pub fn follow(&self, name: &str) -> Subscription {
        let (namespace, bare_name) = split_name(name);
        Subscription::new(self.known.subscribe(), namespace, bare_name)
    }

    /// The Secrets for a pull that names none: those watched by name, in their
    /// order, and then the mounted ones. A watch on a whole namespace adds none.
    pub fn defaults(&self) -> Vec<(String, Arc<Secret>)> {
        let known = self.known.borrow();
        let listed = || known.watches.iter().filter_map(|watch| watch.name.as_ref());
        let mounted = known.mounted.keys().filter(|name| listed().all(|listed| listed != *name));
        listed()
            .chain(mounted)
            .filter_map(|name| Some((name.clone(), known.get(name)?.clone())))
            .collect()
    }

    /// Whether [`defaults`](Self::defaults) may lack a Secret that the API server has yet to list.
    pub fn defaults_are_pending(&self) -> bool {
        self.known.borrow().watches.iter().any(|watch| watch.name.is_some() && !watch.synced)
    }

    /// Waits up to ten seconds for [`defaults`](Self::defaults) to be complete.
    pub async fn await_defaults(&self) -> Result<(), Error> {
        self.await_sync(|_, watch| watch.name.is_some()).await
    }

    /// Completes once one of `names`, or one of the [`defaults`](Self::defaults), differs from
    /// what it is at this call.
    pub fn next_change(&self, names: Vec<String>) -> impl Future<Output = ()> + Send + use<> {
        let (secrets, mut known) = (self.clone(), self.known.subscribe());
        let lookup = move || -> Vec<_> {
            let named = names.iter().map(|name| secrets.follow(name).value().cloned());
            named.chain(secrets.defaults().into_iter().map(|(_, secret)| Some(secret))).collect()
        };
        let before = lookup();
        async move {
            let addresses = |all: &[Option<Arc<Secret>>]| -> Vec<_> {
                all.iter()
                    .map(|secret| secret.as_ref().map(|secret| Arc::as_ptr(secret).addr()))
                    .collect()
            };
            // `lookup` keeps the sender alive, so `changed` never fails.
            while known.changed().await.is_ok() && addresses(&lookup()) == addresses(&before) {}
        }
    }

    /// What is wrong with the watches on the API server.
    pub fn watch_problems(&self) -> Vec<String> {
        let known = self.known.borrow();
        let problems = known.watches.iter().filter_map(|watch| match &watch.health {
            WatchHealth::Up => None,
            WatchHealth::Connecting => Some("still connecting".to_owned()),
            WatchHealth::Failing(cause) | WatchHealth::Forbidden(cause) => Some(cause.clone()),
        });
        problems.collect()
    }

    /// Whether every watch on the API server works. `None` without Kubernetes.
    pub fn is_watch_up(&self) -> Option<bool> {
        let all_up =
            self.known.borrow().watches.iter().all(|watch| watch.health == WatchHealth::Up);
        self.sources.kubernetes.as_ref().map(|_| all_up)
    }

    /// Waits for the first list of each watch that `is_needed`.
    async fn await_sync(
        &self,
        is_needed: impl Fn(&KnownSecrets, &WatchStatus) -> bool,
    ) -> Result<(), Error> {
        self.await_list(|known, watch| !watch.synced && is_needed(known, watch)).await
    }

    /// Waits until no watch `is_behind`. A forbidden watch fails at once, since a person has to
    /// grant the permission.
    async fn await_list(
        &self,
        is_behind: impl Fn(&KnownSecrets, &WatchStatus) -> bool,
    ) -> Result<(), Error> {
        let pending = |known: &KnownSecrets| -> Vec<WatchHealth> {
            let watches = known.watches.iter().filter(|watch| is_behind(known, watch));
            watches.map(|watch| watch.health.clone()).collect()
        };
        let is_settled = |known: &KnownSecrets| {
            pending(known).iter().all(|health| matches!(health, WatchHealth::Forbidden(_)))
        };
        let mut known = self.known.subscribe();
        let _ = tokio::time::timeout(FIRST_SYNC_TIMEOUT, known.wait_for(is_settled)).await;
        let cause = match pending(&self.known.borrow()).into_iter().next() {
            None => return Ok(()),
            Some(WatchHealth::Failing(cause) | WatchHealth::Forbidden(cause)) => cause,
            Some(_) => "the API server is slow to answer".to_owned(),
        };
        Err(Error::NotSynced { cause })
    }

    fn mounted(&self) -> Option<MountedDir> {
        self.sources.dir.clone().map(|dir| MountedDir { dir, known: self.known.clone() })
    }

    fn describe_sources(&self) -> String {
        let dir = self.sources.dir.as_ref().map(|dir| format!("the directory {}", dir.display()));
        let namespace = &self.known.borrow().namespace;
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

fn split_name(name: &str) -> (Option<&str>, &str) {
    name.trim()
        .split_once('/')
        .map_or((None, name.trim()), |(namespace, bare_name)| (Some(namespace), bare_name))
}

const FIRST_SYNC_TIMEOUT: Duration = Duration::from_secs(10);
