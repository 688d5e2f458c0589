//! Several replicas, their failover, and outages of the cluster.

use super::*;
use crate::plugins::inconclusive;

#[test]
#[ignore = "needs kube-apiserver and etcd: run scripts/test"]
fn replicas_agree_and_a_new_leader_keeps_the_last_good_release_while_the_tag_is_bad() {
    let cluster = Cluster::start(Auth::None, &[ISTIO]);
    let (registry, first) = (&cluster.registry, cluster.replica());
    first.await_leader();
    let second = cluster.replica();
    cluster.follow("team/auth", &registry.push_for_istio("auth:stable", &plugin("one")), json!({}));
    cluster.await_record("team/auth", &plugin("one"));
    registry.push_for_istio("auth:stable", &plugin("two"));
    cluster.await_record("team/auth", &plugin("two"));
    second.await_current("team/auth", &plugin("two"));
    assert_eq!(second.controller()["leader"], false);

    // A replica with no running version would publish this release.
    registry.push_for_istio("auth:stable", &inconclusive());
    cluster.await_event("team/auth", "ReleaseHeldBack", "inconclusive");
    let events = cluster.events("team/auth");
    drop(second);
    let third = cluster.replica();
    assert_eq!(third.current("team/auth"), Ok(plugin("two")));

    // The leader is killed, so its Lease has to expire.
    drop(first);
    third.await_leader();
    eventually("the tag is tried", || {
        (third.controller()["resources"][0]["reason"] == "ReleaseHeldBack").then_some(())
    });
    assert_eq!(
        (third.current("team/auth"), cluster.events("team/auth")),
        (Ok(plugin("two")), events)
    );
    registry.push_for_istio("auth:stable", &plugin("three"));
    third.run("refresh team/auth");
    cluster.await_record("team/auth", &plugin("three"));
    cluster.assert_patches_for(3);
}

#[test]
#[ignore = "needs kube-apiserver and etcd: run scripts/test"]
fn nothing_that_is_served_changes_while_the_cluster_or_the_registry_is_away() {
    let mut cluster = Cluster::start(Auth::None, &[ISTIO]);
    let mut replica = cluster.replica();
    for name in ["team/auth", "team/gone"] {
        cluster.follow(name, &cluster.registry.push("auth:stable", &plugin("one")), json!({}));
        cluster.await_record(name, &plugin("one"));
    }
    cluster.api.stop();
    cluster.registry.push("auth:stable", &plugin("two"));
    eventually("it stops leading", || (replica.controller()["leader"] == false).then_some(()));
    assert!(has_metric(&replica.sidecar, "larder_controller_watch_up 0"));
    assert_eq!(
        (replica.current("team/auth"), replica.sidecar.get("/readyz").status),
        (Ok(plugin("one")), 200)
    );

    cluster.api.while_unreachable(|api| {
        eventually("the kind is served", || {
            (api.send("DELETE", &ISTIO.path("team/gone"), &json!({})).status == 200).then_some(())
        });
    });
    cluster.api.resume();
    replica.await_current("team/auth", &plugin("two"));
    eventually("the delete is noticed", || {
        (replica.current("team/gone") == Err(404)).then_some(())
    });
    eventually("the watches are back", || {
        has_metric(&replica.sidecar, "larder_controller_watch_up 1").then_some(())
    });

    cluster.registry.tamper("/", |_, _, _| larder_testkit::server::Response::new(400, ""));
    let cold_home = cluster.home("namespaces: ['*']", "");
    let cold = cold_home.serve("-c larder.yaml");
    eventually("a cold replica fails to pull", || {
        cold.get("/v1/status").text().contains("PluginUnchecked").then_some(())
    });
    assert_eq!(cold.get("/readyz").status, 503);

    replica.sidecar.process.signal("KILL");
    replica.sidecar.process.wait();
    let restarted = replica.home.serve("-c larder.yaml");
    eventually("a restart serves from its cache", || {
        (pull(restarted.gate(), "team/auth", "current", &[]).ok() == Some(plugin("two")))
            .then_some(())
    });
}

#[test]
#[ignore = "needs kube-apiserver and etcd: run scripts/test"]
fn a_leader_that_is_not_ready_does_not_make_the_mesh_pull() {
    let cluster = Cluster::start(Auth::None, &[ISTIO]);
    let (registry, home) = (&cluster.registry, cluster.home("", ""));
    let missing = format!("name: own, url: '{}'", registry.oci("own:v1"));
    crate::gate::declare(
        &home,
        &[missing],
        &format!("{}\ncontroller: {{}}", crate::gate::OPEN_GATE),
    );
    let replica = Replica { sidecar: home.serve("-c larder.yaml"), home };
    replica.await_leader();
    cluster.follow("team/auth", &registry.push("auth:stable", &plugin("one")), json!({}));
    eventually("the release has passed", || {
        (replica.run("refresh team/auth").status == 0).then_some(())
    });
    // The queue has got past that resource by the time that a later one has its Event.
    let url = registry.push_for_istio("later:v1", &plugin("later"));
    cluster.create(ISTIO, "team/later", json!({}), json!({"url": url}));
    cluster.await_event("team/later", "PluginReady", "");
    assert_eq!(cluster.get(ISTIO, "team/auth")["metadata"]["annotations"][SERVED], Value::Null);

    registry.push("own:v1", &plugin("own"));
    replica.run("refresh own").exits(0);
    cluster.await_record("team/auth", &plugin("one"));
}
