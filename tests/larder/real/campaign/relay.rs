//! A control plane that flaps and goes away, and an Envoy that freezes, with many relayed plugins.

use larder_testkit::{
    client, files,
    server::{Response, Server},
    sha256,
    wasm::plugin,
    xds::{
        CLUSTERS, ControlPlane, EXTENSIONS, LISTENERS,
        resources::{Wasm, cluster, listener},
    },
};

use super::*;
use crate::{
    plugins::{await_state, await_status, declare},
    real::envoy::{
        delivery::{await_header, under_traffic},
        relay::envoy,
    },
    relay::{names, relaying_without_trials},
};

fn no_request_gets_past_any_of_many_plugins(flags: &str) {
    let count = env::var("CAMPAIGN_RELAYED").map_or(70, |count| count.parse().unwrap());
    let ((home, registry), control_plane) =
        (Home::with_registry(Auth::None), ControlPlane::start());
    let (app, names) = (Server::start(|_| Response::new(200, "ok")), names(count));
    let release = |label: &str| registry.push(&format!("plugin:{label}"), &plugin(label));
    let settings = relaying_without_trials(control_plane.port);
    declare(&home, &[], &settings);
    let url = release("1");
    home.run(&format!("warm {url}")).exits(0);
    let (sidecar, envoy) = (home.serve("-c larder.yaml"), envoy(&home, flags));
    control_plane
        .set(CLUSTERS, [cluster("app", app.host().rsplit(':').next().unwrap().parse().unwrap())]);
    control_plane.set(EXTENSIONS, names.iter().map(|name| Wasm::new(name, &url).resource()));
    let filters: Vec<_> = names.iter().map(String::as_str).collect();
    control_plane.set(LISTENERS, [listener(&envoy.socket(), &[], &filters)]);
    for name in &names {
        await_status(&sidecar, name, |status| status["accepted"].is_string());
    }
    envoy.get("/");

    // A response passes the last filter first, so its label is the one that a client sees.
    let last = &names[count - 1];
    let await_label = |label: &str| await_header(&envoy, label);
    let push =
        |label: &str| control_plane.set(EXTENSIONS, [Wasm::new(last, &release(label)).resource()]);
    let written = || -> Vec<_> {
        let all = files(&home.cache().join("state")).into_iter();
        all.map(|path| path.metadata().unwrap().modified().unwrap()).collect()
    };
    under_traffic(&envoy, || {
        let before = written();
        registry.take_requests();
        for round in 0..6 {
            let pushes = control_plane.pushes(EXTENSIONS);
            control_plane.restart();
            eventually("Envoy is back", || {
                (control_plane.pushes(EXTENSIONS) > pushes).then_some(())
            });
            if round % 3 == 2 {
                assert_eq!(control_plane.await_reply(EXTENSIONS).0.error_detail, "");
            }
        }
        assert_eq!((registry.take_requests().len(), written()), (0, before));

        envoy.process.signal("STOP");
        for label in ["2", "3", "4"] {
            push(label);
            await_state(&sidecar, last, "ready", Some(&plugin(label)));
        }
        envoy.process.signal("CONT");
        await_label("4");
        assert_eq!(control_plane.await_reply(EXTENSIONS).0.error_detail, "");

        control_plane.refuse_streams();
        declare(&home, &[], &format!("{settings}denyDigests: ['{}']", sha256(plugin("4"))));
        await_label("3");
        let rollback = format!("/v1/plugins/{last}/rollback");
        assert_eq!(client::send(&sidecar.address, "POST", &rollback, &[]).unwrap().status, 200);
        await_label("2");
    });
    assert!(!sidecar.process.log().contains("forgotten"));
    let response = envoy.get("/");
    let ran = response.headers.iter().filter(|(name, _)| name == "x-plugin");
    assert_eq!(ran.count(), count);
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn no_request_bypasses_a_plugin_in_state_of_the_world() {
    no_request_gets_past_any_of_many_plugins("");
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn no_request_bypasses_a_plugin_in_delta() {
    no_request_gets_past_any_of_many_plugins("--delta");
}
