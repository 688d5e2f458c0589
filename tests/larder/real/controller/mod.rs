//! Tests the controller against a real API server, with the rights that its manual names.

mod envoy_gateway;
mod failover;
mod following;
mod replicas;
mod tenants;
mod watching;
mod webhook;

use std::time::{Duration, Instant};

use larder_testkit::{
    digest, eventually, items,
    real::{ApiServer, GATEWAY, HIGRESS, ISTIO, POLICY, ResourceKind, TRAFFIC_EXTENSION},
    secrets::{self, Keys, pull_keys},
    sha256,
    wasm::{echoing, plugin},
};
use serde_json::json;

use super::*;
use crate::{gate::pull, plugins::broken};

const SERVED: &str = "wasm-larder/istio.io-release";
const SECOND_PULL: &str = "wasm-larder/second-pull-at";
/// The mesh's name for the gate. Nothing here connects to it.
const GATE_HOST: &str = "larder.team.svc:7880";

pub(super) struct Cluster {
    pub(super) api: ApiServer,
    pub(super) registry: Registry,
    started_at: Instant,
}

pub(super) struct Replica {
    pub(super) sidecar: Sidecar,
    home: Home,
}

impl Cluster {
    /// The namespaces are `team`, which is the controller's own, and `shop`.
    pub(super) fn start(auth: Auth, kinds: &[ResourceKind]) -> Self {
        let api = ApiServer::start();
        api.create("/api/v1/namespaces", json!({"metadata": {"name": "shop"}}));
        api.grant_controller();
        kinds.iter().for_each(|kind| api.install(*kind));
        Self { api, registry: Registry::start(auth), started_at: Instant::now() }
    }

    /// A home with a configuration in which the controller has these keys, followed by `more`.
    pub(super) fn home(&self, controller: &str, more: &str) -> Home {
        let home = Home::new(&self.registry.host());
        home.write(".kube/config", fs::read(self.api.kubeconfig()).unwrap());
        Replica::configure(&home, controller, more);
        home
    }

    /// Starts a replica that watches all namespaces.
    fn replica(&self) -> Replica {
        Replica::start(self.home("namespaces: ['*']", ""))
    }

    #[track_caller]
    pub(super) fn create(&self, kind: ResourceKind, name: &str, annotations: Value, spec: Value) {
        let reply = self.api.submit(kind, name, annotations, spec);
        assert_eq!(reply.status, 201, "{}", reply.text());
    }

    /// Creates a WasmPlugin that follows `source`. `more` is merged into the whole object.
    #[track_caller]
    pub(super) fn follow(&self, name: &str, source: &str, more: Value) {
        let mut annotations =
            json!({"wasm-larder/source": source, "wasm-larder/refresh-interval": "1s"});
        let mut spec = json!({"url": format!("oci://{GATE_HOST}/{name}:current"), "imagePullPolicy": "Always"});
        for (object, key) in [(&mut annotations, "annotations"), (&mut spec, "spec")] {
            object
                .as_object_mut()
                .unwrap()
                .extend(more[key].as_object().cloned().unwrap_or_default());
        }
        self.create(ISTIO, name, annotations, spec);
    }

    #[track_caller]
    fn get(&self, kind: ResourceKind, name: &str) -> Value {
        self.api.send("GET", &kind.path(name), &Value::Null).json()
    }

    #[track_caller]
    fn patch(&self, kind: ResourceKind, name: &str, patch: Value) {
        let reply = self.api.send("PATCH", &kind.path(name), &patch);
        assert_eq!(reply.status, 200, "{}", reply.text());
    }

    #[track_caller]
    fn annotate(&self, name: &str, key: &str, value: impl Into<Value>) {
        self.patch(ISTIO, name, json!({"metadata": {"annotations": {key: value.into()}}}));
    }

    /// Creates or replaces the Secret or the ConfigMap `namespace/name`.
    #[track_caller]
    fn put(&self, plural: &str, name: &str, mut object: Value) {
        let (namespace, name) = name.split_once('/').unwrap();
        let collection = format!("/api/v1/namespaces/{namespace}/{plural}");
        object["metadata"] = json!({"name": name});
        if self.api.send("PUT", &format!("{collection}/{name}"), &object).status != 200 {
            self.api.create(&collection, object);
        }
    }

    fn put_secret(&self, name: &str, keys: &Keys) {
        self.put("secrets", name, secrets::object("", keys));
    }

    /// The Events about `namespace/name` as `reason: message`, oldest first.
    fn events(&self, name: &str) -> Vec<String> {
        let (namespace, name) = name.split_once('/').unwrap();
        let path = format!(
            "/api/v1/namespaces/{namespace}/events?fieldSelector=involvedObject.name={name}"
        );
        let mut events = items(&self.api.send("GET", &path, &Value::Null).json()["items"]).to_vec();
        events.sort_by_key(|it| text(&it["metadata"], "resourceVersion").parse::<u64>().unwrap());
        events.iter().map(|it| format!("{}: {}", text(it, "reason"), text(it, "message"))).collect()
    }

    fn reasons(&self, name: &str) -> Vec<String> {
        self.events(name).iter().map(|event| event.split(':').next().unwrap().to_owned()).collect()
    }

    /// Waits until the newest Event has this reason and these words.
    #[track_caller]
    pub(super) fn await_event(&self, name: &str, reason: &str, words: &str) -> String {
        let mut last = None;
        eventually(&format!("{name}: {reason}: {words}"), || {
            let newest = self.events(name).pop();
            if newest != last {
                println!("{name}: {newest:?}");
                last.clone_from(&newest);
            }
            newest.filter(|event| event.starts_with(reason) && event.contains(words))
        })
    }

    /// Each release takes one patch, and one more if the test lasts until its second pull.
    #[track_caller]
    fn assert_patches_for(&self, releases: usize) {
        let patches = self.api.requests().iter().filter(|it| it.starts_with("patch")).count();
        let is_late = self.started_at.elapsed() > Duration::from_secs(89);
        let most = if is_late { 2 * releases } else { releases };
        assert!((releases..=most).contains(&patches), "{patches} patches");
    }

    #[track_caller]
    fn await_record(&self, name: &str, module: &[u8]) {
        eventually(&format!("{name} records {}", digest(module)), || {
            (self.get(ISTIO, name)["metadata"]["annotations"][SERVED] == digest(module))
                .then_some(())
        });
    }
}

impl Replica {
    fn configure(home: &Home, controller: &str, more: &str) {
        crate::gate::declare(
            home,
            &[],
            &format!("{}\ncontroller: {{{controller}}}\n{more}", crate::gate::OPEN_GATE),
        );
    }

    pub(super) fn start(home: Home) -> Self {
        let sidecar = home.serve("-c larder.yaml --probe-listen 127.0.0.1:0");
        eventually("the replica is ready", || (sidecar.get("/readyz").status == 200).then_some(()));
        Self { sidecar, home }
    }

    fn controller(&self) -> Value {
        self.sidecar.get("/v1/status").json()["controller"].take()
    }

    /// The module that the gate serves to anyone, or the status that it answers with.
    fn current(&self, name: &str) -> Result<Vec<u8>, u16> {
        pull(self.sidecar.gate(), name, "current", &[]).map_err(|response| response.status)
    }

    #[track_caller]
    fn await_current(&self, name: &str, module: &[u8]) {
        eventually(&format!("the gate serves {}", digest(module)), || {
            (self.current(name) == Ok(module.to_vec())).then_some(())
        });
    }

    #[track_caller]
    fn await_leader(&self) {
        eventually("the replica leads", || (self.controller()["leader"] == true).then_some(()));
    }

    /// Runs a command such as `status` against this replica.
    fn run(&self, command: &str) -> CommandOutput {
        self.home.run(&format!("{command} --listen {}", self.sidecar.address))
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", self.sidecar.process.log());
        }
    }
}
