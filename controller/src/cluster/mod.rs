//! Everything that the controller asks of the API server.

mod inputs;
mod lease;
mod resources;
mod watch;
mod writes;

use std::{
    collections::BTreeMap,
    sync::{OnceLock, atomic::AtomicU64},
};

use kube::Client;
use larder_credentials::api_server::{self, ApiError, Backoff};
use parking_lot::Mutex;

pub(crate) use self::{
    inputs::{Input, InputKey, InputKind, Inputs},
    lease::Election,
    resources::{ResourceStore, Triggers},
    writes::EventText,
};
use crate::options::Namespaces;

pub(crate) struct Cluster {
    namespaces: Namespaces,
    client: OnceLock<Client>,
    /// Why each watch that is failing does so, by what it watches.
    problems: Mutex<BTreeMap<String, String>>,
    pub(crate) write_errors: AtomicU64,
}

/// One namespace, or `None` for all.
type Scope = Option<String>;

impl Cluster {
    pub(crate) fn new(namespaces: Namespaces) -> Self {
        let (client, problems, write_errors) = Default::default();
        Self { namespaces, client, problems, write_errors }
    }

    /// Waits until there is a usable kubeconfig or service account.
    pub(crate) async fn connect(&self) {
        let mut backoff = Backoff::default();
        while self.client.get().is_none() {
            let connected = api_server::connect(None, || {}).await;
            self.set_problem("the cluster", connected.as_ref().err());
            match connected {
                Ok(client) => drop(self.client.set(client)),
                Err(_) => backoff.pause(None).await,
            }
        }
    }

    pub(crate) fn watches(&self, namespace: &str) -> bool {
        self.scopes().iter().any(|scope| scope.as_ref().is_none_or(|own| own == namespace))
    }

    pub(crate) fn problems(&self) -> Vec<String> {
        let problems = self.problems.lock();
        problems.iter().map(|(what, why)| format!("cannot watch {what}: {why}")).collect()
    }

    fn client(&self) -> Result<Client, ApiError> {
        self.client.get().cloned().ok_or_else(|| ApiError::Other("not yet connected".into()))
    }

    fn scopes(&self) -> Vec<Scope> {
        match &self.namespaces {
            Namespaces::Own => self
                .client
                .get()
                .map(|it| Some(it.default_namespace().into()))
                .into_iter()
                .collect(),
            Namespaces::Listed(names) => names.iter().cloned().map(Some).collect(),
            Namespaces::All => vec![None],
        }
    }

    /// An outage fails every watch, and is logged once.
    fn set_problem(&self, what: &str, error: Option<&ApiError>) {
        let mut problems = self.problems.lock();
        let Some(error) = error else { return drop(problems.remove(what)) };
        let is_new = match error {
            ApiError::Forbidden => !problems.contains_key(what),
            _ => problems.is_empty(),
        };
        if is_new {
            tracing::warn!(what, cause = error.message(), "cannot watch; all that is served stays");
        }
        problems.insert(what.into(), error.message().into());
    }
}
