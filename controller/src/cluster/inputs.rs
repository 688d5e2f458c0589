//! Reads the Secrets and ConfigMaps that resources name, and notices when one changes.
//!
//! Only their metadata is watched, so the controller receives no Secret that no resource names.

use std::{
    collections::HashMap,
    fmt::Debug,
    sync::{Arc, Weak},
};

use futures_util::future::{join, join_all};
use k8s_openapi::api::core::v1 as core;
use kube::{
    Api, ResourceExt,
    core::{NamespaceResourceScope, PartialObjectMeta},
    runtime::watcher::Event,
};
use larder_credentials::{Secret, api_server::ApiError};
use larder_preflight::PluginTests;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::{OnceCell, Semaphore};

use super::{Cluster, Scope, watch::Watch};
use crate::resource::is_object_name;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum InputKind {
    Secret,
    ConfigMap,
}

/// A kind, a namespace and a name.
pub(crate) type InputKey = (InputKind, String, String);

/// What was read under one key. It is read again once nobody keeps it, or after it has changed.
#[derive(Default)]
pub(crate) struct Input(OnceCell<Contents>);

enum Contents {
    Logins(Arc<Secret>),
    Tests(PluginTests),
    /// It is missing or cannot be used, for this reason.
    Unusable(String),
}

impl Input {
    pub(crate) fn logins(&self) -> Result<Arc<Secret>, String> {
        match self.0.get() {
            Some(Contents::Logins(secret)) => Ok(secret.clone()),
            _ => Err(self.problem()),
        }
    }

    pub(crate) fn tests(&self) -> Result<PluginTests, String> {
        match self.0.get() {
            Some(Contents::Tests(tests)) => Ok(tests.clone()),
            _ => Err(self.problem()),
        }
    }

    fn problem(&self) -> String {
        match self.0.get() {
            Some(Contents::Unusable(problem)) => problem.clone(),
            _ => "it has not been read".into(),
        }
    }
}

pub(crate) struct Inputs {
    cluster: Arc<Cluster>,
    parse_tests: fn(&str) -> Result<PluginTests, String>,
    in_use: Mutex<HashMap<InputKey, Weak<Input>>>,
    /// Parsing takes many times a file's size in memory, so one is parsed at a time.
    parser: Semaphore,
}

impl Inputs {
    pub(crate) fn new(
        cluster: Arc<Cluster>,
        parse_tests: fn(&str) -> Result<PluginTests, String>,
    ) -> Self {
        Self { cluster, parse_tests, in_use: Mutex::default(), parser: Semaphore::new(1) }
    }

    /// Resources that name the same object share one request. With `is_fresh`, nothing is shared,
    /// since the object may have been created a moment ago.
    pub(crate) async fn get(&self, key: InputKey, is_fresh: bool) -> Result<Arc<Input>, ApiError> {
        let mut input = Arc::new(Input::default());
        if !is_fresh {
            let mut in_use = self.in_use.lock();
            let known = in_use.entry(key.clone()).or_default();
            input = known.upgrade().unwrap_or(input);
            *known = Arc::downgrade(&input);
        }
        input.0.get_or_try_init(|| self.read(&key)).await?;
        Ok(input)
    }

    pub(crate) fn forget_unused(&self) {
        self.in_use.lock().retain(|_, input| input.strong_count() > 0);
    }

    /// Calls `on_change` with the key of each object in use that may have changed. Never returns.
    pub(crate) async fn watch(&self, on_change: impl Fn(&InputKey) + Sync) {
        let scopes = self.cluster.scopes();
        let watch = |scope| {
            join(
                self.watch_kind::<core::Secret>(InputKind::Secret, scope, &on_change),
                self.watch_kind::<core::ConfigMap>(InputKind::ConfigMap, scope, &on_change),
            )
        };
        join_all(scopes.iter().map(watch)).await;
    }

    async fn watch_kind<K>(
        &self,
        kind: InputKind,
        scope: &Scope,
        on_change: &(impl Fn(&InputKey) + Sync),
    ) where
        K: kube::Resource<DynamicType = (), Scope = NamespaceResourceScope>
            + Clone
            + DeserializeOwned
            + Debug
            + Send
            + 'static,
    {
        let api = |client| match scope {
            Some(namespace) => Api::<PartialObjectMeta<K>>::namespaced(client, namespace),
            None => Api::all(client),
        };
        let on_event = |event: Result<Event<PartialObjectMeta<K>>, &ApiError>| {
            let mut in_use = self.in_use.lock();
            let changed: Vec<_> = match event {
                Ok(Event::Apply(object) | Event::Delete(object)) => {
                    let key = (kind, object.namespace().unwrap_or_default(), object.name_any());
                    in_use.remove(&key).map(|_| key).into_iter().collect()
                }
                // Anything may have changed while the watch was down.
                Ok(Event::InitDone) => {
                    let is_in_scope = |(own, namespace, _): &InputKey| {
                        *own == kind && scope.as_ref().is_none_or(|it| it == namespace)
                    };
                    in_use.extract_if(|key, _| is_in_scope(key)).map(|(key, _)| key).collect()
                }
                _ => Vec::new(),
            };
            drop(in_use);
            changed.iter().for_each(on_change);
        };
        let field_selector = (kind == InputKind::Secret).then_some("type!=helm.sh/release.v1");
        self.cluster
            .watch(Watch { what: &K::plural(&()), scope, field_selector }, api, on_event)
            .await;
    }

    async fn read(&self, (kind, namespace, name): &InputKey) -> Result<Contents, ApiError> {
        let client = self.cluster.client()?;
        let (what, contents) = match kind {
            _ if !is_object_name(name) || !is_object_name(namespace) => {
                let problem = format!(
                    "{name:?} is not the name of a Secret in the resource's own namespace, and larder reads no other"
                );
                return Ok(Contents::Unusable(problem));
            }
            InputKind::Secret => {
                let secret = Api::<core::Secret>::namespaced(client, namespace).get(name).await;
                ("Secret", unless_absent(secret)?.and_then(logins_of))
            }
            InputKind::ConfigMap => {
                let map = Api::<core::ConfigMap>::namespaced(client, namespace).get(name).await;
                (
                    "ConfigMap",
                    match unless_absent(map)? {
                        Ok(map) => self.tests_of(map).await,
                        Err(problem) => Err(problem),
                    },
                )
            }
        };
        Ok(contents
            .unwrap_or_else(|problem| Contents::Unusable(format!("the {what} {name:?} {problem}"))))
    }

    async fn tests_of(&self, map: core::ConfigMap) -> Result<Contents, String> {
        let text =
            map.data.unwrap_or_default().remove("tests.yaml").ok_or("has no key tests.yaml")?;
        let (_permit, parse) = (self.parser.acquire().await, self.parse_tests);
        let parsed = tokio::task::spawn_blocking(move || parse(&text)).await;
        match parsed.map_err(|_| "could not be parsed")? {
            // An empty list would let every release pass.
            Ok(tests) if tests.is_empty() => Err("holds no tests".into()),
            Ok(tests) => Ok(Contents::Tests(tests)),
            Err(problem) => Err(format!("has a mistake in tests.yaml: {problem}")),
        }
    }
}

fn unless_absent<T>(result: kube::Result<T>) -> Result<Result<T, String>, ApiError> {
    match result.map_err(ApiError::from) {
        Err(ApiError::NotFound) => Ok(Err("does not exist".into())),
        other => other.map(Ok),
    }
}

fn logins_of(secret: core::Secret) -> Result<Contents, String> {
    let data = secret.data.unwrap_or_default();
    let value = data.get(".dockerconfigjson").or(data.get(".dockercfg"));
    let text =
        str::from_utf8(&value.ok_or("has no .dockerconfigjson")?.0).map_err(|_| "is not UTF-8")?;
    let secret = Secret::of_docker_config(text);
    secret.keyring().map_err(|problem| format!("cannot be used: {problem}"))?;
    Ok(Contents::Logins(secret))
}
