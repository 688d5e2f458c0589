//! Envoy's reports, with the testkit in Envoy's place.

use std::{thread, time::Duration};

use larder_testkit::xds::{Connection, Subscriber, Variant, resources::restart_report};

use super::*;

#[test]
fn a_crash_from_before_the_stream_of_statistics_began_rolls_nothing_back() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:v1", &plugin("one"));
    declare(&home, &[auth(&url, "")], "envoy: {xdsListen: 'unix:xds.sock'}");
    let sidecar = home.serve(CONFIG);
    let connection = Connection::open(&format!("unix:{}", home.path("xds.sock").display()));
    let (stream, mut envoy) =
        (connection.ecds(Variant::Sotw), Subscriber::new(Variant::Sotw, "node", &["auth".into()]));
    envoy.subscribe(&stream);
    thread::spawn(move || envoy.ack_until_end(&stream));
    await_status(&sidecar, "auth", |status| status["accepted"] == sha256(plugin("one")));
    registry.push("auth:v1", &plugin("two"));
    post(&sidecar, "refresh");
    await_status(&sidecar, "auth", |status| status["accepted"] == sha256(plugin("two")));

    let statistics = connection.statistics();
    statistics.send(restart_report("auth"));
    // A restart is acted on after a fifth of a second.
    thread::sleep(Duration::from_millis(600));
    assert_eq!(sidecar.get("/v1/plugins/auth").json()["sha256"], sha256(plugin("two")));
    statistics.send(restart_report("auth"));
    await_state(&sidecar, "auth", "degraded", Some(&plugin("one")));
}
