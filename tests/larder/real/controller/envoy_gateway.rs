//! A policy of Envoy Gateway that follows a tag. Envoy is real, and the test does Envoy Gateway's part.

use larder_testkit::real::Envoy;

use super::*;

/// Like Envoy Gateway, this pulls only when the target's annotation has changed, and has Envoy
/// download the module by its digest.
struct ControlPlane<'a> {
    cluster: &'a Cluster,
    replica: &'a Replica,
    envoy: Envoy,
    annotation: Value,
    pulled: Vec<Vec<u8>>,
}

impl<'a> ControlPlane<'a> {
    fn start(cluster: &'a Cluster, replica: &'a Replica) -> Self {
        let port = replica.sidecar.gate().rsplit(':').next().unwrap();
        let example = yaml(&read("examples/envoy-href.yaml").replace("7870", port));
        let listeners = replica.home.write("listeners.json", "{}");
        let envoy = Envoy::with_ads(&json!({
            "node": {"id": "envoy", "cluster": "envoy"},
            "dynamic_resources": {"lds_config": {"path_config_source": {"path": listeners}}},
            "clusters": example["static_resources"]["clusters"],
        }));
        Self { cluster, replica, envoy, annotation: Value::Null, pulled: Vec::new() }
    }

    fn reconcile(&mut self) {
        let mut target = self.cluster.get(GATEWAY, "team/edge");
        let annotation = target["metadata"]["annotations"]["release.wasm-larder/auth"].take();
        if std::mem::replace(&mut self.annotation, annotation.clone()) == annotation {
            return;
        }
        // Each step serves other bytes, and a busy machine can delay the replica's watch for long.
        let module = eventually("the replica serves the step", || {
            Some(self.replica.current("team/auth").unwrap())
                .filter(|it| self.pulled.last() != Some(it))
        });
        let example = read("examples/envoy-href.yaml").replace("v1/modules", "v2/team/auth/blobs");
        let mut example = yaml(&example.replace("MODULE_SHA256", &sha256(&module)));
        let listener = &mut example["static_resources"]["listeners"][0];
        listener["@type"] = "type.googleapis.com/envoy.config.listener.v3.Listener".into();
        listener["name"] = "edge".into();
        listener["address"] = json!({"pipe": {"path": self.envoy.socket()}});
        self.replica.home.replace("listeners.json", json!({"resources": [listener]}).to_string());
        self.pulled.push(module);
    }

    #[track_caller]
    fn await_release(&mut self, name: &str) {
        eventually(&format!("Envoy runs {name}"), || {
            self.reconcile();
            let response = (!self.pulled.is_empty()).then(|| self.envoy.get("/"))?;
            assert_eq!(response.status, 200);
            (response.header("x-plugin") == Some(name)).then_some(())
        });
    }
}

#[test]
#[ignore = "needs kube-apiserver, etcd and Envoy: run scripts/test"]
fn an_envoy_that_downloads_its_modules_comes_to_run_a_new_release() {
    let cluster = Cluster::start(Auth::None, &[POLICY, GATEWAY]);
    let (registry, leader) = (&cluster.registry, cluster.replica());
    leader.await_leader();
    // The mesh pulls from another replica than the one that writes.
    let other = cluster.replica();
    cluster.create(GATEWAY, "team/edge", json!({}), json!({}));
    let mut plane = ControlPlane::start(&cluster, &other);
    let code =
        json!({"image": {"url": format!("{GATE_HOST}/team/auth:current")}, "pullPolicy": "Always"});
    let spec =
        json!({"targetRefs": [{"kind": "Gateway", "name": "edge"}], "wasm": [{"code": code}]});
    let source = registry.push("auth:stable", &plugin("one"));
    cluster.create(POLICY, "team/auth", json!({"wasm-larder/source": source}), spec);
    plane.await_release("one");

    registry.push("auth:stable", &plugin("two"));
    leader.run("refresh team/auth").exits(0);
    plane.await_release("two");
    let [_, release, copy, again] = &plane.pulled[..] else { panic!("{}", plane.pulled.len()) };
    assert_eq!((release, again), (&plugin("two"), &plugin("two")));
    assert!(copy.starts_with(release) && copy.len() > release.len());

    // A download while Envoy drains would bring the first release back, so only a rollback may come.
    let annotation =
        |key: &str| cluster.get(POLICY, "team/auth")["metadata"]["annotations"][key].take();
    let annotate = |annotations: Value| {
        cluster.patch(POLICY, "team/auth", json!({"metadata": {"annotations": annotations}}))
    };
    assert_eq!(annotation("wasm-larder/switchover"), "drain");
    registry.push("auth:stable", &plugin("three"));
    leader.run("refresh team/auth").exits(0);
    let held_at = Instant::now();
    annotate(json!({"wasm-larder/hold": digest(plugin("one"))}));
    eventually("Envoy Gateway is made to pull the rollback", || {
        let target = &cluster.get(GATEWAY, "team/edge")["metadata"]["annotations"];
        (target["release.wasm-larder/auth"] == digest(plugin("one"))).then_some(())
    });
    assert!(held_at.elapsed() >= Duration::from_secs(1), "other replicas had no time to see it");
    assert_eq!(annotation(SERVED), digest(plugin("one")));
    assert!(!annotation("wasm-larder/releases").to_string().contains(&sha256(plugin("three"))));
    annotate(json!({"wasm-larder/hold": null, "wasm-larder/switchover": null}));
    eventually("the release is recorded", || {
        (annotation(SERVED) == digest(plugin("three"))).then_some(())
    });
}
