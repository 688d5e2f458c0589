//! Resources whose modules the mesh pulls by itself.

use larder_testkit::PASSWORD;

use super::*;

#[test]
#[ignore = "needs kube-apiserver and etcd: run scripts/test"]
fn each_kind_is_checked_by_its_own_rules_and_configuration_once_it_is_installed() {
    let cluster = Cluster::start(Auth::None, &[ISTIO]);
    let (api, registry) = (&cluster.api, &cluster.registry);
    let good = registry.push_for_istio("good:v1", &plugin("good"));
    let strict = registry.push_for_istio("strict:v1", &echoing('a'));
    let raw = registry.push("raw:v1", &plugin("raw"));
    for (name, spec) in [
        ("team/good", json!({"url": good})),
        ("team/raw", json!({"url": raw})),
        ("team/typo", json!({"url": registry.oci("good:v2")})),
        ("team/local", json!({"url": "file:///opt/plugin.wasm"})),
        ("shop/unwatched", json!({"url": good})),
    ] {
        cluster.create(ISTIO, name, json!({}), spec);
    }
    let replica = Replica::start(cluster.home("", ""));
    cluster.await_event("team/good", "PluginReady", &sha256(plugin("good"))[..12]);
    cluster.await_event("team/raw", "PluginRefused", "Istio would refuse it");
    cluster.await_event("team/typo", "PluginRefused", "check the repository and the tag");

    [POLICY, TRAFFIC_EXTENSION, HIGRESS].into_iter().for_each(|kind| api.install(kind));
    let entry = |name: &str, config: &str| json!({"name": name, "code": {"type": "Image", "image": {"url": strict}}, "config": config});
    cluster.create(POLICY, "team/policy", json!({}), json!({"wasm": [entry("first", "fine")]}));
    cluster.create(TRAFFIC_EXTENSION, "team/extension", json!({}), json!({"wasm": {"url": good}}));
    let marked = larder_testkit::wasm::wat(
        r#"(module (memory (export "memory") 1) (func (export "proxy_abi_version_0_2_100"))
           (func (export "malloc") (param i32) (result i32) i32.const 8) (func (export "proxy_on_context_create") (param i32 i32)))"#,
    );
    let spec = json!({"url": registry.push_for_istio("higress:v1", &marked)});
    cluster.create(HIGRESS, "team/for-higress", json!({}), spec.clone());
    cluster.create(ISTIO, "team/not-for-istio", json!({}), spec);
    cluster.await_event("team/policy", "PluginReady", "first: ");
    cluster.await_event("team/extension", "PluginReady", "");
    cluster.await_event("team/not-for-istio", "PluginRefused", "does not fit Envoy");
    assert!(!cluster.await_event("team/for-higress", "Plugin", "").starts_with("PluginRefused"));

    let bad = registry.push_for_istio("bad:v1", &broken());
    cluster.patch(
        ISTIO,
        "team/good",
        json!({"spec": {"url": bad, "pluginConfig": {"key": "hunter22"}}}),
    );
    cluster.await_event("team/good", "PluginRefused", "failed its trial");
    replica.run("status --wait=1s").exits(1);
    let status = replica.run("status").exits(1).stdout;
    assert!(
        status.lines().any(|it| it.starts_with("WasmPlugin/team/good ") && it.contains(" failed ")),
        "{status}"
    );
    let page = replica.sidecar.get("/").text();
    assert!(
        page.contains("EnvoyExtensionPolicy/team/policy/first")
            && !(page + &status).contains("hunter22")
    );
    assert!(has_metric(
        &replica.sidecar,
        r#"larder_resource_state{resource="WasmPlugin/team/typo",state="failed"} 1"#
    ));

    api.send("DELETE", &ISTIO.path("team/typo"), &json!({}));
    eventually("it is forgotten", || {
        (!replica.controller().to_string().contains("typo")).then_some(())
    });
    assert_eq!([cluster.events("team/local"), cluster.events("shop/unwatched")], [[""; 0]; 2]);
    assert!(!api.requests().iter().any(|it| it.starts_with("patch")));
}

#[test]
#[ignore = "needs kube-apiserver and etcd: run scripts/test"]
fn each_change_is_reported_once_through_retries_outages_and_restarts() {
    let cluster = Cluster::start(Auth::Basic, &[ISTIO]);
    let registry = &cluster.registry;
    let url = registry.push_for_istio("auth:v1", &plugin("one"));
    cluster.create(
        ISTIO,
        "team/auth",
        json!({}),
        json!({"url": url, "imagePullSecret": "pull", "imagePullPolicy": "Always"}),
    );
    let replica = cluster.replica();
    let refresh = |replica: &Replica| replica.run("refresh WasmPlugin/team/auth").status;
    cluster.await_event("team/auth", "PluginUnchecked", r#"the Secret "pull" does not exist"#);
    cluster.put_secret("team/pull", &pull_keys(&registry.host(), "wrong"));
    cluster.await_event("team/auth", "PluginRefused", "401");
    assert_eq!([refresh(&replica), refresh(&replica)], [1, 1]);
    cluster.put_secret("team/pull", &pull_keys(&registry.host(), PASSWORD));
    cluster.await_event("team/auth", "PluginReady", "");

    registry.tamper("/", |_, _, _| larder_testkit::server::Response::new(400, ""));
    assert_eq!(refresh(&replica), 1);
    registry.stop_tampering();
    for (module, reason) in [(broken(), "PluginRefused"), (plugin("one"), "PluginReady")] {
        registry.push_for_istio("auth:v1", &module);
        refresh(&replica);
        cluster.await_event("team/auth", reason, "");
    }
    let expected =
        ["PluginUnchecked", "PluginRefused", "PluginReady", "PluginRefused", "PluginReady"];
    assert_eq!(cluster.reasons("team/auth"), expected);

    let creates = || cluster.api.requests().iter().filter(|it| *it == "create events").count();
    let before = creates();
    replica.sidecar.process.terminate();
    let _next = cluster.replica();
    eventually("the next leader has tried to report", || (creates() > before).then_some(()));
    assert_eq!(cluster.reasons("team/auth"), expected);
}
