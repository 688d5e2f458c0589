//! Runs one watch, and starts it again after each failure.

use std::{
    fmt::Debug,
    pin::pin,
    sync::{Arc, OnceLock},
};

use futures_util::TryStreamExt;
use kube::{
    Api, Client,
    runtime::watcher::{self, Event, watcher},
};
use larder_credentials::api_server::{self, ApiError, Backoff};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::{Cluster, Scope};

/// What one watch is for.
pub(super) struct Watch<'a> {
    /// The kind, for messages.
    pub(super) what: &'a str,
    pub(super) scope: &'a Scope,
    pub(super) field_selector: Option<&'a str>,
}

impl Cluster {
    /// Passes on each event, and each failure. Returns only if the kind is no longer installed.
    pub(super) async fn watch<K>(
        self: &Arc<Self>,
        Watch { what, scope, field_selector }: Watch<'_>,
        api: impl Fn(Client) -> Api<K>,
        mut on_event: impl FnMut(Result<Event<K>, &ApiError>),
    ) where
        K: kube::Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let what = format!("{what} in {}", scope.as_deref().unwrap_or("all namespaces"));
        let mut backoff = Backoff::default();
        loop {
            let since = Arc::new(OnceLock::new());
            let (cluster, name, accepted_at) = (self.clone(), what.clone(), since.clone());
            let on_accepted = move || {
                accepted_at.get_or_init(Instant::now);
                cluster.set_problem(&name, None);
            };
            // A short watch bounds how long a dead connection goes unnoticed.
            let mut config =
                watcher::Config::default().page_size(PAGE_SIZE).timeout(fastrand::u32(45..60));
            config.field_selector = field_selector.map(Into::into);
            let run = async {
                let client = api_server::connect(None, on_accepted).await?;
                let mut events = pin!(watcher(api(client), config));
                while let Some(event) = events.try_next().await? {
                    on_event(Ok(event));
                }
                Ok(())
            };
            match run.await {
                Ok(()) | Err(ApiError::Expired) => {}
                Err(ApiError::NotFound) => return self.set_problem(&what, None),
                Err(error) => {
                    self.set_problem(&what, Some(&error));
                    on_event(Err(&error));
                }
            }
            backoff.pause(since.get().copied()).await;
        }
    }
}

/// A page is held in memory whole.
const PAGE_SIZE: u32 = 50;
