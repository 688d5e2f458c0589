//! Declared plugins in real Envoy, configured by what `larder envoy-config` prints.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use larder_testkit::{
    cases::{call, complete, on},
    client, eventually,
    real::Envoy,
    sha256,
    wasm::plugin,
};

use super::*;
use crate::plugins::{auth, await_state, broken, declare, post};

const BOTH_WAYS: &str = "envoy: {dir: envoy, xdsListen: 'unix:xds.sock'}\n";
const DELIVERIES: [&str; 3] = ["--files", "", "--delta"];

pub(crate) fn bootstrap(home: &Home, delivery: &str) -> String {
    let printed = home.run(&format!("envoy-config -c larder.yaml {delivery}")).exits(0).stdout;
    Envoy::around(&serde_saphyr::from_str(&printed).unwrap())
}

#[track_caller]
pub(crate) fn await_header(envoy: &Envoy, label: &str) {
    eventually(&format!("Envoy runs {label}"), || {
        (envoy.get("/").header("x-plugin") == Some(label)).then_some(())
    });
}

/// Sends requests while `scenario` runs, and returns the plugins' labels in the order they were
/// seen.
pub(crate) fn under_traffic(envoy: &Envoy, scenario: impl FnOnce()) -> Vec<String> {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (is_over, address) = (AtomicBool::new(false), envoy.address());
    thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            let mut labels = Vec::new();
            while !is_over.load(Ordering::Relaxed) {
                let response = client::get(&address, "/");
                assert_eq!(response.status, 200, "a request failed");
                labels.push(
                    response.header("x-plugin").expect("a request got past the plugin").to_owned(),
                );
                thread::sleep(Duration::from_micros(500));
            }
            println!("{} requests", labels.len());
            labels.dedup();
            labels
        });
        let stop = Stop(&is_over);
        scenario();
        drop(stop);
        traffic.join().unwrap()
    })
}

/// Goes through upgrades, a broken release, a rollback, an outage and a restart under traffic.
fn no_request_fails_or_bypasses_the_plugin(delivery: &str) {
    let (home, registry) = logged_in(Protection::Password);
    let url = format!("{}/team/auth:latest", registry.host);
    let push = |module: &[u8]| {
        registry.client(
            &format!("oras push --plain-http {url} plugin.wasm:application/wasm"),
            &[("plugin.wasm", module)],
        );
    };
    push(&plugin("0"));
    let more = fs::read_to_string(home.path("larder.yaml")).unwrap() + BOTH_WAYS;
    declare(&home, &[auth(&url, "refreshInterval: 50ms")], &more);
    let sidecar = home.serve("-c larder.yaml");
    let envoy = Envoy::start(&bootstrap(&home, delivery));
    await_header(&envoy, "0");

    let mut labels = under_traffic(&envoy, || {
        for release in 1..=20 {
            push(&plugin(&release.to_string()));
            await_header(&envoy, &release.to_string());
        }
        push(&broken());
        await_state(&sidecar, "auth", "degraded", Some(&plugin("20")));
        post(&sidecar, "rollback");
        await_header(&envoy, "19");
        push(&plugin("21"));
        post(&sidecar, "refresh");
        await_header(&envoy, "21");
    });
    drop(registry);
    labels.extend(under_traffic(&envoy, || {
        assert!(post(&sidecar, "refresh")["warning"].is_string());
        drop(sidecar);
        let sidecar = home.serve("-c larder.yaml");
        // Envoy gets this only if it has reconnected.
        post(&sidecar, "rollback");
        await_header(&envoy, "19");
        await_header(&Envoy::start(&bootstrap(&home, delivery)), "19");
        let accepted = eventually("an ACK, where there are any", || {
            let accepted = sidecar.get("/v1/plugins/auth").json()["accepted"].clone();
            (accepted == sha256(plugin("19")) || delivery == "--files").then_some(accepted)
        });
        assert_eq!(accepted.is_null(), delivery == "--files");
    }));

    // The traffic may miss a short-lived version, but must never see one out of order.
    labels.dedup();
    let mut expected = (0..=20).chain([19, 21, 19]).map(|release| release.to_string());
    assert!(
        labels.len() > 12 && labels.iter().all(|label| expected.any(|next| next == *label)),
        "{labels:?}"
    );
}

#[test]
#[ignore = "needs Distribution, oras and Envoy: run scripts/test"]
fn no_request_fails_or_bypasses_the_plugin_with_files() {
    no_request_fails_or_bypasses_the_plugin("--files");
}

#[test]
#[ignore = "needs Distribution, oras and Envoy: run scripts/test"]
fn no_request_fails_or_bypasses_the_plugin_with_grpc() {
    no_request_fails_or_bypasses_the_plugin("");
}

#[test]
#[ignore = "needs Distribution, oras and Envoy: run scripts/test"]
fn no_request_fails_or_bypasses_the_plugin_with_delta_grpc() {
    no_request_fails_or_bypasses_the_plugin("--delta");
}

/// A bootstrap in which Envoy asks for all plugins on one ADS stream.
fn aggregated(home: &Home, delivery: &str) -> String {
    let mut pasted =
        home.run(&format!("envoy-config -c larder.yaml --json {delivery}")).objects().remove(0);
    let mut ads = Value::Null;
    for filter in &mut pasted["http_filters"].as_array_mut().unwrap()[1..] {
        let source = &mut filter["config_discovery"]["config_source"];
        ads = source["api_config_source"].take();
        *source = serde_json::json!({"ads": {}});
    }
    Envoy::around(&pasted).replacen(
        '{',
        &format!(r#"{{"dynamic_resources":{{"ads_config":{ads}}},"#),
        1,
    )
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn a_nack_brings_back_the_accepted_version_of_that_plugin_alone() {
    for (delivery, configure) in ["", "--delta"]
        .into_iter()
        .flat_map(|it| [(it, bootstrap as fn(&Home, &str) -> String), (it, aggregated)])
    {
        let (home, registry) = Home::with_registry(Auth::None);
        let quiet = format!("name: quiet, url: '{}'", registry.push("quiet:v1", &complete("")));
        declare(
            &home,
            &[auth(&registry.push("auth:v1", &plugin("one")), "trial: off"), quiet],
            BOTH_WAYS,
        );
        let sidecar = home.serve("-c larder.yaml");
        let envoy = Envoy::start(&configure(&home, delivery));
        let await_ack = |name: &str, module: &[u8]| {
            eventually("an ACK", || {
                (sidecar.get(&format!("/v1/plugins/{name}")).json()["accepted"] == sha256(module))
                    .then_some(())
            });
        };
        await_ack("auth", &plugin("one"));
        await_ack("quiet", &complete(""));

        under_traffic(&envoy, || {
            registry.push("auth:v1", &broken());
            post(&sidecar, "refresh");
            let status = await_state(&sidecar, "auth", "degraded", Some(&plugin("one")));
            assert!(text(&status, "error").contains("Envoy rejected"), "{status}");
            assert_eq!(post(&sidecar, "refresh")["sha256"], sha256(plugin("one")));
            await_state(&sidecar, "quiet", "ready", Some(&complete("")));
            registry.push("auth:v1", &plugin("two"));
            post(&sidecar, "refresh");
            await_ack("auth", &plugin("two"));
        });
        assert_eq!(envoy.process.log().matches("Failed to configure base Wasm plugin").count(), 1);
    }
}

/// A network plugin that overwrites the HTTP status line in the upstream's data.
fn network_plugin(status: u16) -> Vec<u8> {
    let rewrite = format!(
        "(if (i32.gt_u (local.get 1) (i32.const 12)) (then (drop {})))",
        call("proxy_set_buffer_bytes 3 0 12 0 12")
    );
    complete(&format!(
        r#"(data (i32.const 0) "HTTP/1.1 {status}") {}"#,
        on("upstream_data", &rewrite)
    ))
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn traffic_follows_the_fail_strategy_until_http_and_network_plugins_arrive() {
    for delivery in DELIVERIES {
        let (home, registry) = Home::with_registry(Auth::None);
        let declare_with = |[http, network]: [&str; 2]| {
            let tcp = format!(
                "name: tcp, url: '{}', type: NETWORK, failStrategy: FAIL_{network}",
                registry.oci("tcp:v1")
            );
            declare(
                &home,
                &[auth(&registry.oci("auth:v1"), &format!("failStrategy: FAIL_{http}")), tcp],
                BOTH_WAYS,
            );
        };
        declare_with(["CLOSE", "CLOSE"]);
        let sidecar = home.serve("-c larder.yaml");
        let envoy = Envoy::start(&bootstrap(&home, delivery));
        let status =
            || client::send(&envoy.address(), "GET", "/", &[]).ok().map(|response| response.status);
        let await_status = |wanted| {
            eventually(&format!("{wanted} by {delivery:?}"), || {
                (status() == Some(wanted)).then_some(())
            })
        };
        assert_eq!(status(), None);
        declare_with(["CLOSE", "OPEN"]);
        await_status(403);
        declare_with(["OPEN", "OPEN"]);
        await_status(200);

        registry.push("auth:v1", &plugin("one"));
        registry.push("tcp:v1", &network_plugin(201));
        declare_with(["RELOAD", "RELOAD"]);
        await_status(201);
        await_header(&envoy, "one");
        registry.push("tcp:v1", &network_plugin(202));
        home.run(&format!("refresh tcp --listen {}", sidecar.address)).exits(0);
        await_status(202);

        // Neither this Envoy nor a new one misses plugins that are no longer declared.
        let config = bootstrap(&home, delivery);
        declare(&home, &[], BOTH_WAYS);
        eventually("the removal", || sidecar.get("/v1/status").json()["removed"].get(1).map(drop));
        drop(sidecar);
        let _sidecar = home.serve("-c larder.yaml");
        for response in [envoy.get("/"), Envoy::start(&config).get("/")] {
            assert_eq!((response.status, response.header("x-plugin")), (202, Some("one")));
        }
    }
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn a_change_of_settings_alone_reaches_the_plugin() {
    // The plugin's header is the first byte of its configuration, followed by its first variable.
    let read = format!(
        "(drop {}) (i32.store8 (i32.const 63) (i32.load8_u (i32.const 4096))) (drop {})",
        call("proxy_get_buffer_bytes 7 0 1 16 20"),
        call("environ_get 24 64")
    );
    let show = call("proxy_add_header_map_value 2 0 8 63 4") + " drop";
    let module = complete(&format!(
        r#"(data (i32.const 0) "x-plugin") {} {}"#,
        on("configure", &read),
        on("response_headers", &show)
    ));
    for delivery in DELIVERIES {
        let (home, registry) = Home::with_registry(Auth::None);
        let url = registry.push("auth:v1", &module);
        let set = |configuration: &str, variable: &str| {
            let fields =
                format!("pluginConfig: {configuration}, vmConfig: {{env: [{{{variable}}}]}}");
            declare(&home, &[auth(&url, &fields)], BOTH_WAYS);
        };
        set("a", "name: V, value: 1");
        let _sidecar = home.serve("-c larder.yaml");
        let envoy = Envoy::start(&bootstrap(&home, delivery));
        await_header(&envoy, "aV=1");
        set("b", "name: V, value: 1");
        await_header(&envoy, "bV=1");
        set("b", "name: V, value: 2");
        await_header(&envoy, "bV=2");
        set("b", "name: PATH, valueFrom: HOST");
        await_header(&envoy, "bPAT");
    }
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn over_grpc_envoy_waits_for_a_pending_plugin() {
    let (home, registry) = Home::with_registry(Auth::None);
    let gate = registry.hold_downloads();
    let quick =
        format!("name: quick, url: 'file://{}'", home.write("quick.wasm", complete("")).display());
    declare(
        &home,
        &[auth(&registry.push("auth:v1", &plugin("one")), "failStrategy: FAIL_OPEN"), quick],
        BOTH_WAYS,
    );
    let sidecar = home.serve("-c larder.yaml");
    let envoy = Envoy::launch(&bootstrap(&home, ""));
    eventually("an ACK", || {
        sidecar.get("/v1/plugins/quick").json()["accepted"].is_string().then_some(())
    });
    assert!(!envoy.process.log().contains("starting workers"));
    gate.open();
    assert_eq!(envoy.get("/").header("x-plugin"), Some("one"));
}
