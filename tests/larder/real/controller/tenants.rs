//! What one namespace cannot get from the controller.

use larder_testkit::{
    PASSWORD, basic,
    cases::{call, complete, on},
    docker_config,
    registry::{WASM, descriptor},
    server::{Response, Server},
};

use super::*;

/// A pull Secret with the registry's login, and with a login of its own for the gate.
fn logins(registry: &Registry, gate_password: &str) -> Keys {
    let mut config = yaml(&docker_config(&registry.host(), PASSWORD));
    config["auths"][GATE_HOST] =
        yaml(&docker_config(GATE_HOST, gate_password))["auths"][GATE_HOST].take();
    vec![(".dockerconfigjson", config.to_string())]
}

#[test]
#[ignore = "needs kube-apiserver and etcd: run scripts/test"]
fn a_module_that_one_tenants_login_pulled_reaches_no_other_tenant() {
    let cluster = Cluster::start(Auth::Basic, &[ISTIO, POLICY]);
    let (registry, own, private) =
        (&cluster.registry, Registry::start(Auth::None), plugin("private"));
    // The controller's own login must serve no tenant.
    let mut home = cluster.home("namespaces: ['*']", "");
    home.write(".docker/config.json", docker_config(&registry.host(), PASSWORD));
    home.plain_http += &format!(",{}", own.host());
    let replica = Replica::start(home);
    let source = registry.push("auth:stable", &private);
    cluster.put_secret("team/pull", &pull_keys(&registry.host(), PASSWORD));
    cluster.follow("team/auth", &source, json!({"spec": {"imagePullSecret": "pull"}}));
    cluster.await_event("team/auth", "PluginRefused", &format!("login for {GATE_HOST}"));
    let status_with = |password: &str| {
        let pulled = pull(
            replica.sidecar.gate(),
            "team/auth",
            "current",
            &[("authorization", &basic(password))],
        );
        pulled.map_or_else(|response| response.status, |_| 200)
    };
    assert_eq!((replica.current("team/auth"), status_with(PASSWORD)), (Err(401), 401));
    for password in ["first", "second"] {
        cluster.put_secret("team/pull", &logins(registry, password));
        eventually("the team's login opens the gate", || {
            (status_with(password) == 200).then_some(())
        });
    }
    assert_eq!([status_with("first"), status_with(PASSWORD)], [401, 401]);
    assert_eq!(replica.sidecar.get(&format!("/v1/modules/{}", digest(&private))).status, 404);

    let record = cluster.get(ISTIO, "team/auth")["metadata"]["annotations"].take();
    let public_record = json!({SERVED: record[SERVED], "wasm-larder/releases": text(&record, "wasm-larder/releases").replace(r#","private":true"#, "").replace(r#""private":true,"#, "")});
    // This image only names the module's digest, and its registry does not have the bytes.
    own.push_image("claim:v1", &[descriptor(WASM, &private)]);
    let harmless = own.push("harmless:v1", &broken());
    for (name, source, more) in [
        ("shop/same-url", &source, json!({})),
        ("shop/same-secret", &source, json!({"spec": {"imagePullSecret": "pull"}})),
        ("shop/their-secret", &source, json!({"spec": {"imagePullSecret": "team/pull"}})),
        ("shop/by-digest", &format!("{source}@{}", registry.digest_of("auth:stable")), json!({})),
        ("shop/by-layer", &own.oci("claim:v1"), json!({})),
        ("shop/forged", &harmless, json!({"annotations": public_record})),
    ] {
        cluster.follow(name, source, more);
        eventually(name, || cluster.events(name).pop());
        assert!(replica.current(name).is_err(), "{name}");
        let blob = format!("/v2/{name}/blobs/{}", digest(&private));
        assert_ne!(
            larder_testkit::client::get(replica.sidecar.gate(), &blob).status,
            200,
            "{name}"
        );
    }
    let image = json!({"url": source, "pullSecretRef": {"name": "pull", "namespace": "team"}});
    cluster.create(
        POLICY,
        "shop/policy",
        json!({}),
        json!({"wasm": [{"code": {"type": "Image", "image": image}}]}),
    );
    cluster.await_event("shop/policy", "PluginUnchecked", "own namespace");
    let tenants = replica.home.cache().join("tenants");
    let has_module = |tenant: &str| {
        tenants.join(format!("{tenant}/v1/modules/{}.wasm", sha256(&private))).exists()
    };
    assert_eq!([has_module("team"), has_module("shop")], [true, false]);

    // Without its Secret, the team's own resource does not make the module public.
    cluster.patch(ISTIO, "team/auth", json!({"spec": {"imagePullSecret": null}}));
    eventually("the Secret is dropped", || {
        (replica.current("team/auth").unwrap_err() != 401).then_some(())
    });
    cluster.await_event("team/auth", "PluginRefused", "401");
    assert_eq!(replica.current("team/auth"), Err(404));
    cluster.api.send("DELETE", &ISTIO.path("team/auth"), &json!({}));
    eventually("the namespace's cache is removed", || {
        (!tenants.join("team").exists()).then_some(())
    });
}

#[test]
#[ignore = "needs kube-apiserver and etcd: run scripts/test"]
fn a_tenant_reaches_no_file_internal_address_or_variable_of_the_controller() {
    let cluster = Cluster::start(Auth::None, &[ISTIO]);
    let (home, internal) = (
        cluster.home("namespaces: ['*']", ""),
        Server::start(|_| Response::new(200, plugin("internal"))),
    );
    let file = format!("file://{}", home.write("local.wasm", plugin("local")).display());
    let replica = Replica::start(home);
    let by_name = internal.url("/a.wasm").replace("127.0.0.1", "localhost");
    let forged = |url: &str, label| json!({"annotations": {"wasm-larder/releases": json!([{"module": digest(plugin(label)), "url": url}]).to_string()}});
    let missing = cluster.registry.oci("missing:v1");
    for (name, source, more, words) in [
        ("shop/file", &file, json!({}), "not a file"),
        ("shop/address", &internal.url("/a.wasm"), json!({}), "internal address"),
        ("shop/name", &by_name, json!({}), "internal address"),
        (
            "shop/registry",
            &format!("oci://{}/a:v1", internal.host()),
            json!({}),
            "internal address",
        ),
        ("shop/forged-file", &missing, forged(&file, "local"), ""),
        ("shop/forged-address", &missing, forged(&by_name, "internal"), ""),
    ] {
        cluster.follow(name, source, more);
        cluster.await_event(name, "Plugin", words);
        assert!(replica.current(name).is_err(), "{name}");
    }
    assert_eq!(internal.open_connections() + internal.count(""), 0);

    // This plugin refuses to start if its environment has any variable.
    let count = r#"(import "wasi_snapshot_preview1" "environ_sizes_get" (func $sizes (param i32 i32) (result i32)))"#;
    let probe = larder_testkit::wasm::wat(&format!(
        r#"(module {count} (memory (export "memory") 1) (func (export "proxy_abi_version_0_2_1"))
           (func (export "malloc") (param i32) (result i32) i32.const 64) (func (export "proxy_on_context_create") (param i32 i32))
           (func (export "proxy_on_configure") (param i32 i32) (result i32)
             (drop (call $sizes (i32.const 0) (i32.const 4))) (i32.eqz (i32.load (i32.const 0)))))"#
    ));
    let url = cluster.registry.push_for_istio("probe:v1", &probe);
    for (name, variable, is_refused) in [
        ("shop/inline", json!({"name": "HOME", "value": "a"}), true),
        ("shop/host", json!({"name": "HOME", "valueFrom": "HOST"}), false),
    ] {
        cluster.create(
            ISTIO,
            name,
            json!({}),
            json!({"url": url, "vmConfig": {"env": [variable]}}),
        );
        let event = cluster.await_event(name, "Plugin", "");
        assert_eq!(event.contains("at configure"), is_refused, "{event}");
    }

    let bomb = (1..12).fold("a0: &a0 {k: v}\n".to_owned(), |text, it| {
        format!("{text}a{it}: &a{it} {{<<: [{}]}}\n", vec![format!("*a{}", it - 1); 9].join(","))
    });
    cluster.put("configmaps", "shop/bomb", json!({"data": {"tests.yaml": format!("- name: a\n  properties:\n    {}", bomb.replace('\n', "\n    "))}}));
    cluster.follow("shop/bomb", &url, json!({"annotations": {"wasm-larder/tests": "bomb"}}));
    cluster.await_event("shop/bomb", "PluginUnchecked", "mistake in tests.yaml");
}

#[test]
#[ignore = "needs kube-apiserver and etcd: run scripts/test"]
fn one_tenants_stalled_pulls_and_endless_trials_do_not_hold_up_another() {
    let cluster = Cluster::start(Auth::None, &[ISTIO]);
    let (registry, replica) = (&cluster.registry, cluster.replica());
    let gate = larder_testkit::server::Gate::default();
    registry.tamper("/stalled/blobs/", move |_, _, reply| {
        reply.delivered(larder_testkit::server::Delivery::HeldAfter(50, gate.clone()))
    });
    let spins = complete(&on(
        "configure",
        &format!("(drop {}) (loop $again (br $again))", call("proxy_log 0 0 1")),
    ));
    let spinning = registry.push_for_istio("spins:v1", &spins);
    for index in 0..24 {
        let stalled =
            registry.push_for_istio(&format!("stalled:v{index}"), &plugin(&index.to_string()));
        cluster.create(ISTIO, &format!("shop/stalled-{index}"), json!({}), json!({"url": stalled}));
        if index == 0 {
            (0..24).for_each(|it| {
                cluster.create(
                    ISTIO,
                    &format!("shop/spins-{it}"),
                    json!({}),
                    json!({"url": spinning, "pluginConfig": {"n": it}}),
                )
            });
        }
    }
    registry.await_request("/stalled/blobs/");
    cluster.follow("team/auth", &registry.push("auth:stable", &plugin("one")), json!({}));
    cluster.await_record("team/auth", &plugin("one"));
    let resources = replica.controller()["resources"].take();
    assert!(
        items(&resources).iter().filter(|it| it["state"] == "pending").count() >= 44,
        "{resources}"
    );
}
