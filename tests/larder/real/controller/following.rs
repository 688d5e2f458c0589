//! Resources that follow a tag through the gate.

use std::time::SystemTime;

use super::*;
use crate::plugins::inconclusive;

#[test]
#[ignore = "needs kube-apiserver and etcd: run scripts/test"]
fn only_releases_that_pass_move_the_annotation_and_the_spec_is_never_edited() {
    let cluster = Cluster::start(Auth::None, &[ISTIO]);
    let (registry, replica) = (&cluster.registry, cluster.replica());
    let set_tests = |header: &str| {
        let tests = format!(
            "\u{feff}- name: says v\r\n  expect: {{responseHeaders: {{x-plugin: {{matches: '{header}'}}}}}}\r\n"
        );
        cluster.put("configmaps", "team/tests", json!({"data": {"tests.yaml": tests}}));
    };
    let source = registry.push("auth:stable", &plugin("v1"));
    cluster.follow("team/auth", &source, json!({"annotations": {"wasm-larder/tests": "tests"}}));
    cluster.await_event("team/auth", "PluginUnchecked", r#"the ConfigMap "tests" does not exist"#);
    assert_eq!(replica.current("team/auth"), Err(404));
    set_tests("^v");
    cluster.await_event("team/auth", "PluginReady", "team/auth:current");
    cluster.await_record("team/auth", &plugin("v1"));
    assert_eq!(replica.current("team/auth"), Ok(plugin("v1")));

    for (module, words) in [(broken(), "failed its trial"), (plugin("other"), "says v")] {
        registry.push("auth:stable", &module);
        replica.run("refresh team/auth").exits(1);
        cluster.await_event("team/auth", "ReleaseHeldBack", words);
        assert_eq!(replica.current("team/auth"), Ok(plugin("v1")));
    }
    set_tests(".");
    cluster.await_record("team/auth", &plugin("other"));
    cluster.await_event("team/auth", "PluginReady", "team/auth:current");
    registry.push("auth:stable", &plugin("v2"));
    cluster.await_record("team/auth", &plugin("v2"));
    replica.await_current("team/auth", &plugin("v2"));
    cluster.await_event("team/auth", "ReleasePromoted", &sha256(plugin("v2"))[..12]);
    let blob = format!("/v2/team/auth/blobs/{}", digest(plugin("v1")));
    assert_eq!(larder_testkit::client::get(replica.sidecar.gate(), &blob).status, 200);

    let object = cluster.get(ISTIO, "team/auth");
    assert_eq!(object["metadata"]["generation"], 1);
    let reasons = cluster.reasons("team/auth");
    assert_eq!(reasons.iter().filter(|it| *it == "ReleasePromoted").count(), 3, "{reasons:?}");
    cluster.assert_patches_for(3);

    // This is what `kubectl replace` does, and the tag has gone bad meanwhile.
    registry.push("auth:stable", &broken());
    cluster.patch(
        ISTIO,
        "team/auth",
        json!({"metadata": {"annotations": {SERVED: null, "wasm-larder/releases": null}}}),
    );
    cluster.await_record("team/auth", &plugin("v2"));
    cluster.api.send("DELETE", &ISTIO.path("team/auth"), &json!({}));
    eventually("it is no longer served", || {
        (replica.current("team/auth") == Err(404)).then_some(())
    });
}

#[test]
#[ignore = "needs kube-apiserver and etcd: run scripts/test"]
fn annotations_roll_back_hold_and_promote_and_a_denial_overrides_them() {
    let cluster = Cluster::start(Auth::None, &[ISTIO]);
    let (registry, replica) = (&cluster.registry, cluster.replica());
    let short = |module: &[u8]| sha256(module)[..12].to_owned();
    let [one, two, three] = ["one", "two", "three"].map(plugin);
    cluster.follow("team/auth", &registry.push("auth:stable", &one), json!({}));
    cluster.await_record("team/auth", &one);
    registry.push("auth:stable", &two);
    cluster.await_record("team/auth", &two);

    replica.run("rollback team/auth").exits(1).stderr_contains(&["wasm-larder/hold"]);
    cluster.annotate("team/auth", "wasm-larder/hold", short(&one));
    cluster.await_record("team/auth", &one);
    cluster.await_event("team/auth", "PluginReady", "wasm-larder/hold keeps it there");
    registry.push("auth:stable", &three);
    replica.run("refresh team/auth");
    assert_eq!(replica.current("team/auth"), Ok(one.clone()));
    cluster.annotate("team/auth", "wasm-larder/hold", short(&three));
    cluster.await_event("team/auth", "PluginRefused", "is no recorded module");
    assert_eq!(replica.current("team/auth"), Ok(one.clone()));
    cluster.annotate("team/auth", "wasm-larder/hold", Value::Null);
    cluster.await_record("team/auth", &three);

    registry.push("auth:stable", &inconclusive());
    let remedy = format!("wasm-larder/promote to {}", short(&inconclusive()));
    cluster.await_event("team/auth", "ReleaseHeldBack", &remedy);
    cluster.annotate("team/auth", "wasm-larder/promote", short(&inconclusive()));
    cluster.await_record("team/auth", &inconclusive());
    cluster.await_event("team/auth", "PluginReady", "wasm-larder/promote lets it run");

    let deny = |modules: &[&[u8]]| {
        let digests: Vec<_> = modules.iter().map(|it| short(it)).collect();
        Replica::configure(
            &replica.home,
            "namespaces: ['*']",
            &format!("denyDigests: {digests:?}"),
        );
    };
    deny(&[&inconclusive()]);
    cluster.await_record("team/auth", &three);
    cluster.annotate("team/auth", "wasm-larder/hold", short(&two));
    cluster.await_record("team/auth", &two);
    deny(&[&inconclusive(), &two]);
    replica.await_current("team/auth", &one);
    cluster.await_record("team/auth", &one);
    deny(&[]);
    cluster.await_record("team/auth", &two);
}

#[test]
#[ignore = "needs kube-apiserver and etcd: run scripts/test"]
fn istio_is_made_to_pull_each_release_again_but_only_while_the_gate_can_serve_it() {
    let cluster = Cluster::start(Auth::None, &[ISTIO]);
    let (registry, replica) = (&cluster.registry, cluster.replica());
    let second_pull = || {
        let annotations = cluster.get(ISTIO, "team/auth")["metadata"]["annotations"].take();
        annotations[SECOND_PULL].as_str().map(String::from)
    };
    let in_seconds = |seconds| {
        let time = SystemTime::now() + Duration::from_secs(seconds);
        humantime::format_rfc3339_seconds(time).to_string()
    };
    let await_second_pull =
        || eventually("Istio pulls again", || second_pull().is_none().then_some(()));
    let [one, two] = ["one", "two"].map(plugin);
    cluster.follow("team/auth", &registry.push("auth:stable", &one), json!({}));
    cluster.await_record("team/auth", &one);
    cluster.annotate("team/auth", SECOND_PULL, "no time");
    await_second_pull();

    let earliest = in_seconds(90);
    registry.push("auth:stable", &two);
    cluster.await_record("team/auth", &two);
    assert!((earliest..=in_seconds(90)).contains(&second_pull().unwrap()));
    let due_at = in_seconds(3);
    cluster.annotate("team/auth", SECOND_PULL, &*due_at);
    await_second_pull();
    assert!(in_seconds(0) >= due_at);

    let denied = [&one, &two].map(digest);
    Replica::configure(&replica.home, "namespaces: ['*']", &format!("denyDigests: {denied:?}"));
    eventually("nothing is served", || replica.current("team/auth").err());
    cluster.annotate("team/auth", SECOND_PULL, &*due_at);
    // The Event of a later edit shows that the leader has seen this one.
    cluster.annotate("team/auth", "wasm-larder/refresh-interval", "never");
    cluster.await_event("team/auth", "PluginRefused", "refresh-interval");
    assert_eq!(second_pull(), Some(due_at));
}

#[test]
#[ignore = "needs kube-apiserver and etcd: run scripts/test"]
fn a_policy_of_envoy_gateway_has_its_targets_annotated_and_the_older_resource_keeps_a_name() {
    let cluster = Cluster::start(Auth::None, &[ISTIO, POLICY, GATEWAY]);
    let (registry, replica) = (&cluster.registry, cluster.replica());
    for name in ["team/named", "team/selected", "team/other"] {
        cluster.create(GATEWAY, name, json!({}), json!({}));
    }
    cluster.patch(GATEWAY, "team/selected", json!({"metadata": {"labels": {"app": "shop"}}}));
    let entry = |url: String| json!({"code": {"type": "Image", "image": {"url": url}, "pullPolicy": "Always"}});
    let spec = json!({
        "targetRefs": [{"kind": "Gateway", "name": "named"}, {"kind": "Gateway", "name": "missing"}],
        "targetSelectors": [{"kind": "Gateway", "matchLabels": {"app": "shop"}}],
        "wasm": [entry(registry.push_for_istio("cors:v1", &plugin("cors"))), entry(format!("{GATE_HOST}/team/auth:current"))],
    });
    let source = registry.push("auth:1.0.0", &plugin("one")).replace(":1.0.0", "");
    let annotations = json!({"wasm-larder/source": source, "wasm-larder/semver": "^1", "wasm-larder/refresh-interval": "1s"});
    cluster.create(POLICY, "team/auth", annotations, spec);
    let marks = || {
        ["team/named", "team/selected", "team/other"].map(|it| {
            cluster.get(GATEWAY, it)["metadata"]["annotations"]["release.wasm-larder/auth"].take()
        })
    };
    for (tag, module) in [("1.0.0", plugin("one")), ("1.1.0", plugin("two"))] {
        registry.push(&format!("auth:{tag}"), &module);
        let expected = [digest(&module).into(), digest(&module).into(), Value::Null];
        eventually("the targets are annotated", || (marks() == expected).then_some(()));
        assert_eq!(replica.current("team/auth"), Ok(module));
    }

    // Times of creation are in whole seconds.
    std::thread::sleep(Duration::from_secs(1));
    cluster.follow("team/auth", &registry.push("auth:stable", &plugin("late")), json!({}));
    cluster.await_event("team/auth", "PluginRefused", "already serves");
    // The switchover may have reached the marked copy by now.
    assert!(replica.current("team/auth").unwrap().starts_with(&plugin("two")));
    cluster.api.send("DELETE", &POLICY.path("team/auth"), &json!({}));
    replica.await_current("team/auth", &plugin("late"));
}

#[test]
#[ignore = "needs kube-apiserver and etcd: run scripts/test"]
fn a_resource_that_the_mesh_could_not_pull_for_lack_of_a_login_is_not_called_ready() {
    let cluster = Cluster::start(Auth::None, &[ISTIO]);
    let home = cluster.home("", "");
    secrets::mount(
        &home.path("secrets/login"),
        &[("username", "a".into()), ("password", "b".into())],
    );
    let gate =
        "gate: {listen: '127.0.0.1:0', loginSecret: login}\ncredentials: {secretsDir: secrets}";
    crate::gate::declare(&home, &[], &format!("{gate}\ncontroller: {{}}"));
    let replica = Replica::start(home);
    cluster.follow("team/auth", &cluster.registry.push("auth:stable", &plugin("one")), json!({}));
    cluster.await_event("team/auth", "PluginRefused", "names no pull Secret");
    assert_eq!(replica.current("team/auth"), Err(401));
}

#[test]
#[ignore = "needs kube-apiserver and etcd: run scripts/test"]
fn a_pull_that_comes_before_the_watch_shows_the_resource_gets_its_first_release() {
    use std::io::{Read, Write};

    let cluster = Cluster::start(Auth::None, &[ISTIO]);
    let (source, replica) =
        (cluster.registry.push("auth:stable", &plugin("one")), cluster.replica());
    replica.await_leader();
    // The API server delays the first resource of a new kind by two seconds.
    cluster.follow("team/first", &source, json!({}));
    // The gate waits for two seconds, and a busy API server can take longer.
    let is_served = |name: &&str| {
        let mut mesh = std::net::TcpStream::connect(replica.sidecar.gate()).unwrap();
        mesh.write_all(format!("GET /modules/{name}.wasm HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
        cluster.follow(name, &source, json!({}));
        let mut response = Vec::new();
        mesh.read_to_end(&mut response).unwrap();
        response.ends_with(&plugin("one"))
    };
    assert!(["team/a", "team/b", "team/c"].iter().any(is_served));
}
