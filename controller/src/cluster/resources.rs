//! Watches the resources of each kind, from the time at which the kind is installed.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures_util::future::{join_all, select_all};
use kube::{
    Api,
    core::{ApiResource, DynamicObject, GroupVersion},
    runtime::{
        reflector::{ObjectRef, Store, store::Writer},
        watcher::Event,
    },
};
use larder_credentials::api_server::ApiError;
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::sleep};

use super::{Cluster, Scope, watch::Watch};
use crate::resource::{Kind, Resource};

/// The queue of resources that need to be reconciled.
pub(crate) type Triggers = mpsc::UnboundedSender<ObjectRef<Resource>>;

/// The last known resources of all kinds. They stay while the API server cannot be reached.
pub(crate) struct ResourceStore {
    pub(crate) reader: Store<Resource>,
    writer: Mutex<Writer<Resource>>,
    triggers: Triggers,
    /// The watches whose first list is still to come. It is `None` until they are known.
    unlisted: Mutex<Option<Vec<(Kind, Scope)>>>,
}

impl ResourceStore {
    pub(crate) fn new(triggers: Triggers) -> Self {
        let mut writer = Writer::default();
        // Many watches fill this store, so it is ready at once and only ever gets single changes.
        [Event::Init, Event::InitDone].iter().for_each(|event| writer.apply_watcher_event(event));
        Self {
            reader: writer.as_reader(),
            writer: writer.into(),
            triggers,
            unlisted: Mutex::default(),
        }
    }

    /// Whether each kind has been listed, or is known to be absent or forbidden.
    pub(crate) fn is_listed(&self) -> bool {
        self.unlisted.lock().as_ref().is_some_and(Vec::is_empty)
    }

    pub(crate) fn trigger(&self, test: impl Fn(&Resource) -> bool) {
        for resource in self.reader.state_filter(|resource| test(resource)) {
            let _ = self.triggers.send(resource.to_reference());
        }
    }

    /// Never returns.
    pub(crate) async fn watch(&self, cluster: &Arc<Cluster>) {
        let all = Kind::ALL
            .into_iter()
            .flat_map(|kind| cluster.scopes().into_iter().map(move |it| (kind, it)));
        *self.unlisted.lock() = Some(all.collect());
        join_all(Kind::ALL.map(|kind| self.watch_kind(cluster, kind))).await;
    }

    async fn watch_kind(&self, cluster: &Arc<Cluster>, kind: Kind) {
        loop {
            let found = cluster.discover(kind).await;
            cluster.set_problem(kind.label(), found.as_ref().err());
            match found {
                Ok(Some(resource)) => {
                    let scopes = cluster.scopes();
                    let watch = |scope| Box::pin(self.watch_scope(cluster, kind, &resource, scope));
                    select_all(scopes.iter().map(watch)).await;
                }
                Ok(None) => self.mark_listed(|(own, _)| *own == kind),
                Err(_) => {}
            }
            sleep(DISCOVERY_INTERVAL).await;
        }
    }

    async fn watch_scope(
        &self,
        cluster: &Arc<Cluster>,
        kind: Kind,
        resource: &ApiResource,
        scope: &Scope,
    ) {
        let api = |client| match scope {
            Some(namespace) => Api::<DynamicObject>::namespaced_with(client, namespace, resource),
            None => Api::all_with(client, resource),
        };
        let parse = |object| Resource::parse(kind, &resource.api_version, object);
        let mark_listed = || self.mark_listed(|(own, place)| (own, place) == (&kind, scope));
        let mut listed = HashSet::new();
        let on_event = |event: Result<Event<DynamicObject>, &ApiError>| match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(object)) => {
                let resource = parse(object);
                listed.insert(resource.to_reference());
                self.apply(Event::Apply(resource));
            }
            Ok(Event::InitDone) => {
                let is_gone = |it: &Resource| {
                    it.kind == kind
                        && scope.as_ref().is_none_or(|own| *own == it.namespace)
                        && !listed.contains(&it.to_reference())
                };
                for resource in self.reader.state_filter(|it| is_gone(it)) {
                    self.apply(Event::Delete(Resource::clone(&resource)));
                }
                mark_listed();
            }
            Ok(Event::Apply(object)) => self.apply(Event::Apply(parse(object))),
            Ok(Event::Delete(object)) => self.apply(Event::Delete(parse(object))),
            // Only a person can grant the permission, and the other kinds must not wait for that.
            Err(ApiError::Forbidden) => mark_listed(),
            Err(_) => {}
        };
        cluster
            .watch(Watch { what: kind.label(), scope, field_selector: None }, api, on_event)
            .await;
    }

    fn apply(&self, event: Event<Resource>) {
        self.writer.lock().apply_watcher_event(&event);
        if let Event::Apply(resource) | Event::Delete(resource) = event {
            // A resource of another kind may be waiting for this one's name at the gate.
            let namesakes = Kind::ALL
                .map(|kind| Resource::reference(kind, &resource.namespace, &resource.name));
            for reference in namesakes {
                if reference == resource.to_reference() || self.reader.get(&reference).is_some() {
                    let _ = self.triggers.send(reference);
                }
            }
        }
    }

    fn mark_listed(&self, is_listed: impl Fn(&(Kind, Scope)) -> bool) {
        self.unlisted.lock().iter_mut().for_each(|all| all.retain(|watch| !is_listed(watch)));
    }
}

impl Cluster {
    /// Returns `None` if the kind is not installed. Discovery needs no RBAC rule.
    async fn discover(&self, kind: Kind) -> Result<Option<ApiResource>, ApiError> {
        let client = self.client()?;
        let groups = client.list_api_groups().await?.groups.into_iter();
        // A group lists its preferred version first.
        for version in groups.filter(|it| it.name == kind.group()).flat_map(|it| it.versions) {
            let listed = client.list_api_group_resources(&version.group_version).await?;
            if listed.resources.iter().any(|it| it.name == kind.plural()) {
                return Ok(Some(api_resource(&version.group_version, kind.name(), kind.plural())));
            }
        }
        Ok(None)
    }
}

pub(super) fn api_resource(api_version: &str, kind: &str, plural: &str) -> ApiResource {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    ApiResource::from_gvk_with_plural(&GroupVersion::gv(group, version).with_kind(kind), plural)
}

const DISCOVERY_INTERVAL: Duration = Duration::from_secs(5);
