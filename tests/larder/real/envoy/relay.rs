//! Real Envoy gets all of its configuration from a control plane, through the relay.

use larder_testkit::{
    PASSWORD, docker_config,
    real::Envoy,
    server::{Response, Server},
    wasm::plugin,
    xds::{
        CLUSTERS, ControlPlane, EXTENSIONS, LISTENERS,
        resources::{SECRET, TYPED_STRUCTS, Wasm, cluster, listener},
    },
};

use super::{
    delivery::{await_header, under_traffic},
    *,
};
use crate::{
    plugins::{await_state, broken, declare},
    relay::relaying_to,
};

pub(crate) fn envoy(home: &Home, flags: &str) -> Envoy {
    let printed = home.run(&format!("envoy-config -c larder.yaml --json {flags}")).exits(0);
    Envoy::with_ads(&printed.objects()[0])
}

fn a_private_plugin_survives_bad_releases_restarts_and_an_outage(flags: &str) {
    let (registry, control_plane) =
        (Distribution::start(Protection::Password), ControlPlane::start());
    let (home, app) = (Home::new(&registry.host), Server::start(|_| Response::new(200, "ok")));
    let secret = docker_config(&registry.host, PASSWORD);
    let release = |tag: &str, module: &[u8]| {
        let url = format!("{}/team/auth:{tag}", registry.host);
        let oras = format!("oras push --plain-http {url} plugin.wasm:application/wasm");
        registry.client(&oras, &[("plugin.wasm", module)]);
        Wasm::new("auth", &format!("oci://{url}")).with(SECRET, &secret)
    };
    declare(&home, &[], &relaying_to(control_plane.port));
    let sidecar = home.serve("-c larder.yaml");
    let envoy = envoy(&home, flags);
    let port = app.host().rsplit(':').next().unwrap().parse().unwrap();
    control_plane.set(CLUSTERS, [cluster("app", port)]);
    control_plane.set(
        EXTENSIONS,
        [Wasm { has_unknown_fields: true, ..release("v1", &plugin("1")) }.resource()],
    );
    control_plane.set(LISTENERS, [listener(&envoy.socket(), &[], &["auth"])]);
    await_header(&envoy, "1");
    for kind in [CLUSTERS, LISTENERS, EXTENSIONS] {
        assert_eq!(control_plane.await_reply(kind).0.error_detail, "");
    }
    // Envoy names the unknown fields that it was given.
    let log = envoy.process.log();
    let unknown: Vec<_> = log.lines().filter(|line| line.contains("unknown field")).collect();
    assert!(
        unknown.iter().any(|line| line.contains("wasm.v3.VmConfig") && line.contains("900")),
        "{unknown:?}"
    );

    let push = |wasm: Wasm| {
        control_plane.set(EXTENSIONS, [wasm.resource()]);
        control_plane.await_reply(EXTENSIONS).0.error_detail
    };
    let mut labels = under_traffic(&envoy, || {
        for (label, typed_struct) in ["2", "3"].into_iter().zip(TYPED_STRUCTS.map(Some)) {
            assert_eq!(push(Wasm { typed_struct, ..release(label, &plugin(label)) }), "");
            await_header(&envoy, label);
        }
        assert_eq!(push(release("bad", &broken())), "");
        await_state(&sidecar, "auth", "degraded", Some(&plugin("3")));
        let error_detail = push(Wasm { is_network: true, ..release("4", &plugin("4")) });
        assert!(error_detail.contains("network.wasm.v3.Wasm"), "{error_detail}");
        await_state(&sidecar, "auth", "degraded", Some(&plugin("3")));

        control_plane.restart();
        control_plane.set(EXTENSIONS, [release("5", &plugin("5")).resource()]);
        await_header(&envoy, "5");
        assert_eq!(control_plane.await_reply(EXTENSIONS).0.error_detail, "");
    });
    let unreachable = release("6", &plugin("6"));
    drop(registry);
    labels.extend(under_traffic(&envoy, || {
        let pushes = control_plane.pushes(EXTENSIONS);
        drop(sidecar);
        let sidecar = home.serve("-c larder.yaml");
        larder_testkit::eventually("Envoy is back", || {
            (control_plane.pushes(EXTENSIONS) > pushes).then_some(())
        });
        assert_eq!(push(unreachable), "");
        assert_eq!(
            await_state(&sidecar, "auth", "degraded", Some(&plugin("5")))["code"],
            "unavailable"
        );
    }));
    assert!(labels.is_sorted(), "{labels:?}");

    drop(envoy);
    let (_sidecar, envoy) = (home.serve("-c larder.yaml"), self::envoy(&home, flags));
    control_plane.set(LISTENERS, [listener(&envoy.socket(), &[], &["auth"])]);
    await_header(&envoy, "5");
}

#[test]
#[ignore = "needs Distribution, oras and Envoy: run scripts/test"]
fn a_private_plugin_keeps_running_in_state_of_the_world() {
    a_private_plugin_survives_bad_releases_restarts_and_an_outage("");
}

#[test]
#[ignore = "needs Distribution, oras and Envoy: run scripts/test"]
fn a_private_plugin_keeps_running_in_delta() {
    a_private_plugin_survives_bad_releases_restarts_and_an_outage("--delta");
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn a_network_plugin_arrives_late_beside_a_declared_one() {
    for flags in ["", "--delta"] {
        let ((home, registry), control_plane) =
            (Home::with_registry(Auth::None), ControlPlane::start());
        let app = Server::start(|_| Response::new(200, "ok"));
        let declared =
            format!("name: own, url: '{}'", registry.push("own:v1", &plugin("declared")));
        declare(&home, &[declared], &relaying_to(control_plane.port));
        let (sidecar, envoy) = (home.serve("-c larder.yaml"), envoy(&home, flags));
        control_plane.set(
            CLUSTERS,
            [cluster("app", app.host().rsplit(':').next().unwrap().parse().unwrap())],
        );
        control_plane.set(
            EXTENSIONS,
            [Wasm { is_network: true, ..Wasm::new("gate", &registry.oci("gate:v1")) }.resource()],
        );
        control_plane.set(LISTENERS, [listener(&envoy.socket(), &["gate"], &["own"])]);
        larder_testkit::eventually("Envoy listens", || {
            envoy.process.log().contains("starting workers").then_some(())
        });
        larder_testkit::eventually("the stand-in", || {
            control_plane
                .requests()
                .iter()
                .any(|it| it.type_url == EXTENSIONS && !it.nonce.is_empty())
                .then_some(())
        });
        await_state(&sidecar, "gate", "failed", None);
        assert!(larder_testkit::client::send(&envoy.address(), "GET", "/", &[]).is_err());

        let pushes = control_plane.pushes(EXTENSIONS);
        registry.push("gate:v1", &plugin("gate"));
        await_header(&envoy, "declared");
        assert_eq!(control_plane.pushes(EXTENSIONS), pushes);
        assert!(control_plane.requests().iter().all(
            |request| request.error_detail.is_empty() && !request.names.contains(&"own".into())
        ));
    }
}
