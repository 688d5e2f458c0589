//! No request gets past a plugin that fails closed, whatever is edited or crashes.

use std::{
    io::{Read, Write},
    net::TcpListener,
    os::unix::net::UnixStream,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
    thread,
};

use larder_testkit::{
    cases::{call, complete, on},
    client, eventually,
    real::Envoy,
    server::{Response, Server},
    sha256,
    xds::{
        CLUSTERS, ControlPlane, EXTENSIONS, LISTENERS,
        resources::{TYPED_STRUCTS, Wasm, cluster, listener},
    },
};

use super::{delivery::bootstrap, *};
use crate::{
    plugins::{auth, await_state, await_status, declare, inconclusive, post},
    relay::relaying_to,
};

pub(super) const GRPC: &str = "envoy: {xdsListen: 'unix:xds.sock'}\n";
pub(super) const FILES: &str = "envoy: {dir: envoy}\n";
pub(super) const DELIVERIES: [(&str, &str); 3] =
    [(GRPC, ""), (GRPC, "--delta"), (FILES, "--files")];

/// A plugin that answers 401 without an `authorization` header, and traps on an `x-crash` header.
/// It also traps if its VM is configured twice.
///
/// Its header `x-plugin` is `release` and the first byte of its configuration. `x-first` is the
/// same for the first version that ran, which it keeps in shared data.
pub(super) fn auth_plugin(release: char) -> Vec<u8> {
    let has_header = |name| {
        format!("(i32.eqz {})", call(&format!("proxy_get_header_map_value 0 {name} 200 204")))
    };
    let configure = format!(
        "(if (global.get $is_configured) (then unreachable)) (global.set $is_configured (i32.const 1))
         (drop {}) (i32.store8 (i32.const 17) (i32.load8_u (i32.const 4096)))
         (if {} (then (drop {})))",
        call("proxy_get_buffer_bytes 7 0 1 200 204"),
        call("proxy_get_shared_data 0 1 200 204 208"),
        call("proxy_set_shared_data 0 1 16 2 0"),
    );
    let request = format!(
        "(if {} (then unreachable)) (if (i32.eqz {}) (then (drop {}) (return (i32.const 1))))",
        has_header("48 7"),
        has_header("32 13"),
        call("proxy_send_local_response 401 0 0 0 0 0 0 -1"),
    );
    let response = format!(
        "(drop {}) (drop {}) (drop {})",
        call("proxy_add_header_map_value 2 0 8 16 2"),
        call("proxy_get_shared_data 0 1 200 204 208"),
        call("proxy_add_header_map_value 2 64 7 4096 2"),
    );
    complete(&format!(
        r#"(global $is_configured (mut i32) (i32.const 0))
           (data (i32.const 0) "x-plugin") (data (i32.const 16) "{release}")
           (data (i32.const 32) "authorization") (data (i32.const 48) "x-crash")
           (data (i32.const 64) "x-first") {} {} {}"#,
        on("configure", &configure),
        on("request_headers", &request),
        on("response_headers", &response),
    ))
}

pub(super) fn get(envoy: &Envoy, header: &str) -> Response {
    eventually("Envoy listens", || {
        client::send(&envoy.address(), "GET", "/", &[(header, "x")]).ok()
    })
}

/// Waits until Envoy runs the [`auth_plugin`] with this label, and returns its header `x-first`.
#[track_caller]
pub(super) fn await_auth_plugin(envoy: &Envoy, label: &str) -> String {
    eventually(&format!("Envoy runs {label}"), || {
        let response = get(envoy, "authorization");
        let runs = response.status == 200 && response.header("x-plugin") == Some(label);
        runs.then(|| response.header("x-first").unwrap().to_owned())
    })
}

/// Sends requests without a token while `scenario` runs. Each must get one of the `allowed`
/// statuses.
pub(super) fn without_token(envoy: &Envoy, allowed: &[u16], scenario: impl FnOnce()) {
    let (is_over, count) = (AtomicBool::new(false), AtomicUsize::new(0));
    let address = envoy.address();
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) || count.load(Ordering::Relaxed) < 20 {
                let status = client::get(&address, "/").status;
                assert!(allowed.contains(&status), "a request without a token got {status}");
                count.fetch_add(1, Ordering::Relaxed);
                thread::sleep(std::time::Duration::from_millis(1));
            }
        });
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(scenario));
        is_over.store(true, Ordering::Relaxed);
        result.unwrap();
    });
    println!("{} requests without a token", count.into_inner());
}

/// Goes through edits, releases, rollbacks, crashes and an outage, and checks that no request
/// without a token gets through.
fn stays_closed_through_changes((delivery, flags): (&str, &str)) {
    let (home, mut registry) = logged_in(Protection::Password);
    let url = format!("{}/team/auth:latest", registry.host);
    let push = |registry: &Distribution, module: &[u8]| {
        let oras = format!("oras push --plain-http {url} plugin.wasm:application/wasm");
        registry.client(&oras, &[("plugin.wasm", module)]);
    };
    let more = fs::read_to_string(home.path("larder.yaml")).unwrap() + delivery;
    let edit = |fields: &str| declare(&home, &[auth(&url, fields)], &more);
    push(&registry, &auth_plugin('1'));
    edit("pluginConfig: a");
    let sidecar = home.serve("-c larder.yaml");
    let envoy = Envoy::start(&bootstrap(&home, flags));
    let larder = |sidecar: &Sidecar, command: &str| {
        home.run(&format!("{command} --listen {}", sidecar.address))
    };
    // What Envoy answers, and what the status says of it, agree.
    let expect = |sidecar: &Sidecar, state: &str, label: &str| {
        assert_eq!(await_auth_plugin(&envoy, label), "1a", "shared data was lost");
        let module = auth_plugin(label.chars().next().unwrap());
        await_state(sidecar, "auth", state, Some(&module));
        let runs = |it: &Value| it["runs"] == "published" && it["sha256"] == sha256(&module);
        await_status(sidecar, "auth", |it| delivery == FILES || runs(&it["proxies"][0]))
    };
    let status = expect(&sidecar, "ready", "1a");
    assert_eq!((text(&status, "tag"), text(&status, "verdict")), ("latest", "pass"));

    without_token(&envoy, &[401], || {
        for (fields, label) in [
            ("pluginConfig: b", "1b"),
            ("pluginConfig: c, vmConfig: {env: [{name: A, value: b}]}", "1c"),
            ("pluginConfig: a", "1a"),
            ("pluginConfig: d", "1d"),
        ] {
            edit(fields);
            expect(&sidecar, "ready", label);
        }
        larder(&sidecar, "rollback auth").exits(0);
        expect(&sidecar, "degraded", "1a");
        larder(&sidecar, "promote auth").exits(0);
        expect(&sidecar, "ready", "1d");

        for release in ['2', '3'] {
            push(&registry, &auth_plugin(release));
            larder(&sidecar, "refresh auth").exits(0);
            expect(&sidecar, "ready", &format!("{release}d"));
        }
        push(&registry, &inconclusive());
        larder(&sidecar, "refresh auth").exits(1);
        assert_eq!(expect(&sidecar, "degraded", "3d")["held"], sha256(inconclusive()));
        push(&registry, &auth_plugin('3'));
        larder(&sidecar, &format!("rollback auth --to {}", &sha256(auth_plugin('1'))[..12]))
            .exits(0);
        edit("pluginConfig: e, refreshInterval: 50ms");
        await_status(&sidecar, "auth", |it| it["code"] == "rolled_back" && it["held"].is_string());
        expect(&sidecar, "degraded", "1d");
    });
    without_token(&envoy, &[401, 503], || {
        for _ in 0..3 {
            assert_eq!(get(&envoy, "x-crash").status, 503);
            expect(&sidecar, "degraded", "1d");
        }
    });
    without_token(&envoy, &[401], || {
        registry.stop();
        drop(sidecar);
        let sidecar = home.serve("-c larder.yaml");
        expect(&sidecar, "degraded", "1d");
        registry.resume();
        push(&registry, &auth_plugin('4'));
        expect(&sidecar, "ready", "4e");
    });
}

#[test]
#[ignore = "needs Distribution, oras and Envoy: run scripts/test"]
fn a_plugin_stays_closed_through_edits_crashes_and_rollbacks_with_grpc() {
    stays_closed_through_changes(DELIVERIES[0]);
}

#[test]
#[ignore = "needs Distribution, oras and Envoy: run scripts/test"]
fn a_plugin_stays_closed_through_edits_crashes_and_rollbacks_with_delta_grpc() {
    stays_closed_through_changes(DELIVERIES[1]);
}

#[test]
#[ignore = "needs Distribution, oras and Envoy: run scripts/test"]
fn a_plugin_stays_closed_through_edits_crashes_and_rollbacks_with_files() {
    stays_closed_through_changes(DELIVERIES[2]);
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn a_fallback_and_a_plugin_with_the_same_vm_id_get_vms_of_their_own() {
    let (home, registry) = Home::with_registry(Auth::None);
    let (url, absent) = (registry.push("auth:v1", &auth_plugin('1')), registry.oci("absent:v1"));
    let declare_fallback = |config: &str| {
        let shared = "vmConfig: {id: shared}";
        let first = format!("name: first, url: '{url}', pluginConfig: a, {shared}");
        let fallback = format!("fallback: {{url: '{url}', pluginConfig: {config}}}, {shared}");
        declare(&home, &[first, auth(&absent, &fallback)], GRPC);
    };
    declare_fallback("a");
    let sidecar = home.serve("-c larder.yaml");
    let envoy = Envoy::start(&bootstrap(&home, ""));
    assert_eq!(await_auth_plugin(&envoy, "1a"), "1a");
    without_token(&envoy, &[401], || {
        // The last filter sets its response headers first.
        declare_fallback("b");
        assert_eq!(await_auth_plugin(&envoy, "1b"), "1a");
        assert_eq!(post(&sidecar, "rollback")["vm_id"], "shared");
        await_auth_plugin(&envoy, "1a");
    });
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn relayed_plugins_get_new_vms_are_reloaded_and_survive_a_lost_cache() {
    for (flags, typed_struct) in [("", None), ("--delta", Some(TYPED_STRUCTS[1]))] {
        let ((home, registry), control_plane) =
            (Home::with_registry(Auth::None), ControlPlane::start());
        let app = Server::start(|_| Response::new(200, "ok"));
        declare(&home, &[], &relaying_to(control_plane.port));
        let sidecar = home.serve("-c larder.yaml");
        let envoy = super::relay::envoy(&home, flags);
        let (url, other) =
            (registry.push("auth:v1", &auth_plugin('1')), registry.push("b:v1", &complete("")));
        let configure = |configuration: &str| {
            let configuration = configuration.into();
            let wasm =
                Wasm { typed_struct, configuration, failure_policy: 0, ..Wasm::new("auth", &url) };
            control_plane.set(EXTENSIONS, [wasm.resource(), Wasm::new("other", &other).resource()]);
        };
        let port = app.host().rsplit(':').next().unwrap().parse().unwrap();
        control_plane.set(CLUSTERS, [cluster("app", port)]);
        configure("a");
        control_plane.set(LISTENERS, [listener(&envoy.socket(), &[], &["auth", "other"])]);
        await_auth_plugin(&envoy, "1a");
        assert_eq!(get(&envoy, "x-crash").status, 503);
        await_auth_plugin(&envoy, "1a");

        without_token(&envoy, &[401], || {
            configure("b");
            assert_eq!(await_auth_plugin(&envoy, "1b"), "1a");
            post(&sidecar, "rollback");
            await_auth_plugin(&envoy, "1a");

            drop((sidecar, registry));
            fs::remove_dir_all(home.cache()).unwrap();
            let sidecar = home.serve("-c larder.yaml");
            for name in ["auth", "other"] {
                await_status(&sidecar, name, |it| {
                    it["state"] == "degraded" && it["proxies"][0]["runs"] == "kept"
                });
            }
            assert_eq!(control_plane.await_reply(EXTENSIONS).0.error_detail, "");
            await_auth_plugin(&envoy, "1a");
        });
    }
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn a_change_to_fail_closed_takes_effect_though_the_release_is_held_back() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:v1", &auth_plugin('1'));
    declare(&home, &[auth(&url, "pluginConfig: a, failStrategy: FAIL_OPEN")], GRPC);
    let sidecar = home.serve("-c larder.yaml");
    let envoy = Envoy::start(&bootstrap(&home, ""));
    await_auth_plugin(&envoy, "1a");
    declare(&home, &[auth(&registry.push("auth:v2", &inconclusive()), "pluginConfig: a")], GRPC);
    await_status(&sidecar, "auth", |it| {
        it["code"] == "held_back"
            && it["failStrategy"] == "FAIL_RELOAD"
            && it["proxies"][0]["runs"] == "published"
    });
    eventually("a crash fails closed", || (get(&envoy, "x-crash").status == 503).then_some(()));
    await_auth_plugin(&envoy, "1a");
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn the_fail_strategy_decides_the_responses_after_a_crash() {
    for (fields, crash, afterwards) in [
        ("", 503, 401),
        ("failStrategy: FAIL_CLOSE", 503, 503),
        ("failStrategy: FAIL_OPEN", 200, 200),
    ] {
        let (home, registry) = Home::with_registry(Auth::None);
        let url = registry.push("auth:v1", &auth_plugin('1'));
        declare(&home, &[auth(&url, &format!("pluginConfig: a, {fields}"))], GRPC);
        let _sidecar = home.serve("-c larder.yaml");
        let envoy = Envoy::start(&bootstrap(&home, ""));
        await_auth_plugin(&envoy, "1a");
        assert_eq!(get(&envoy, "x-crash").status, crash, "{fields}");
        eventually(fields, || (get(&envoy, "x-nothing").status == afterwards).then_some(()));
    }
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn the_network_stand_in_passes_no_byte_and_a_network_plugin_is_reloaded() {
    // Like a mail server, this one sends its greeting first.
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, connections) =
        (server.local_addr().unwrap().port(), std::sync::Arc::new(AtomicUsize::new(0)));
    let count = connections.clone();
    thread::spawn(move || {
        for mut stream in server.incoming().flatten() {
            count.fetch_add(1, Ordering::SeqCst);
            let _ = stream.write_all(b"220 hello").and_then(|()| stream.read(&mut [0; 16]));
        }
    });
    let (home, registry) = Home::with_registry(Auth::None);
    declare(&home, &[auth(&registry.oci("auth:v1"), "type: NETWORK")], GRPC);
    let pasted = home.run("envoy-config -c larder.yaml --json").exits(0).objects().remove(0);
    let config = Envoy::before_tcp_server(&pasted, port);
    let talk = |envoy: &Envoy, words: &str| {
        let mut stream = eventually("Envoy listens", || UnixStream::connect(envoy.socket()).ok());
        let (_, mut received) = (stream.write_all(words.as_bytes()), String::new());
        let _ = stream.read_to_string(&mut received);
        received
    };

    // Without a sidecar, Envoy uses the stand-in filter from its own configuration.
    let alone = Envoy::start(&config.replace(r#""60s""#, r#""0.1s""#));
    assert_eq!([talk(&alone, ""), talk(&alone, "EHLO")], ["", ""]);
    drop(alone);
    let sidecar = home.serve("-c larder.yaml");
    let envoy = Envoy::start(&config);
    await_status(&sidecar, "auth", |it| it["proxies"][0]["runs"] == "stand_in");
    assert_eq!([talk(&envoy, ""), talk(&envoy, "EHLO")], ["", ""]);
    assert_eq!(connections.load(Ordering::SeqCst), 0);

    let crash = "(if (i32.eq (local.get 1) (i32.const 5)) (then unreachable))";
    registry.push("auth:v1", &complete(&on("downstream_data", crash)));
    post(&sidecar, "refresh");
    for _ in 0..2 {
        eventually("a greeting", || (talk(&envoy, "EHLO") == "220 hello").then_some(()));
        talk(&envoy, "CRASH");
    }
    assert!(envoy.process.log().contains("proxy_on_downstream_data failed"));
}

#[test]
#[ignore = "needs Envoy and unshare: run scripts/test"]
fn a_read_only_cache_still_gives_each_version_its_own_vm() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:v1", &auth_plugin('1'));
    home.run(&format!("warm --cache-dir disk {url}")).exits(0);
    let edit = |config| {
        let more = "envoy: {dir: envoy, xdsListen: 'unix:xds.sock'}\nstateDir: state";
        declare(&home, &[auth(&url, &format!("pluginConfig: {config}"))], more);
    };
    edit("a");
    let mount = "export LARDER_CONFIG=larder.yaml && mount --bind disk disk && mount -o remount,bind,ro disk";
    let sidecar = crate::real::mounts::serve_after(&home, mount);
    await_state(&sidecar, "auth", "ready", Some(&auth_plugin('1')));
    let envoys = ["", "--files"].map(|flags| Envoy::start(&bootstrap(&home, flags)));
    envoys.iter().for_each(|envoy| _ = await_auth_plugin(envoy, "1a"));
    edit("b");
    envoys.iter().for_each(|envoy| _ = await_auth_plugin(envoy, "1b"));
}
