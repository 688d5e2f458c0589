//! `match` and `enabled`.

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
};

use super::*;

const RULES: &str = "match: [{hosts: [API.example, '*.shop.example'], pathPrefix: /api/admin}, \
    {methods: [get], pathPrefix: /café/}]";

/// Whether the plugin, or its stand-in, refuses a request without a token.
#[track_caller]
fn is_guarded(envoy: &Envoy, method: &str, host: &str, path: &str) -> bool {
    let status = client::send(&envoy.address(), method, path, &[("host", host)]).unwrap().status;
    assert!([200, 401, 403].contains(&status), "{method} {host} {path}: {status}");
    status != 200
}

#[test]
#[ignore = "needs envoy: run scripts/test"]
fn no_spelling_gets_round_a_match_even_if_envoy_normalises_nothing() {
    let without_normalisation = |bootstrap: String| {
        let keys = &larder_testkit::real::CONNECTION_MANAGER_KEYS[..5];
        let kept = bootstrap.lines().filter(|line| !keys.iter().any(|key| line.contains(key)));
        kept.map(|line| format!("{line}\n")).collect()
    };
    let guarded_paths = r"/api/admin /api/admin/users?a /API/Admin //api/admin /api//admin /api/./admin
        /./api/admin /x/../api/admin /x/%2e%2E/api/admin /x/.%2e/api/admin /x/..%2fapi/admin
        /x%2f..%2fapi/admin /x/..;/api/admin /x/%252e%252e/api/admin /x/%c0%ae%c0%ae/api/admin
        /%61pi/admin /api/%61dmin /api/admi%6e /api%2fadmin /api%5cadmin /api\admin /api;v=1/admin
        /;/api/admin /api./admin /%2561pi/admin";
    let open_paths = "/ /api /api/adm /api/items/a%40b.example /public/caf%C3%A9 /.well-known/a \
        /public?next=/../api/admin /compare/a...b /proxy/https://a.example /shop;jsessionid=1";
    let guarded_hosts = "api.example Api.EXAMPLE api.example:8443 api.example. api.example.:80 \
        a.shop.example a.b.SHOP.example:1 a.shop.example. api%2eexample";
    for program in ENVOYS {
        let site = Site::start_edited(program, &[("auth", RULES)], without_normalisation);
        site.get(&[]);
        let check = |method, host, path, expected| {
            assert_eq!(
                is_guarded(&site.envoy, method, host, path),
                expected,
                "{program}: {method} {host} {path}"
            );
        };
        guarded_paths.split_whitespace().for_each(|path| check("POST", "api.example", path, true));
        open_paths.split_whitespace().for_each(|path| check("POST", "api.example", path, false));
        guarded_hosts.split_whitespace().for_each(|host| check("POST", host, "/api/admin", true));
        for host in ["www.example", "shop.example", "notapi.example:80", "10.0.0.1:8080"] {
            check("POST", host, "/api/admin", false);
        }
        for (method, expected) in [("GET", true), ("HEAD", true), ("POST", false)] {
            check(method, "www.example", "/caf%C3%A9/menu", expected);
        }
        let disguised = [("x-http-method-override", "GET")];
        let response = client::send(&site.envoy.address(), "POST", "/caf%C3%A9/", &disguised);
        assert_eq!(response.unwrap().status, 401);
        let mut stream = UnixStream::connect(site.envoy.socket()).unwrap();
        let not_utf8 =
            b"POST /caf%C3%A9/ HTTP/1.1\r\nhost: a\r\nx-method-override: GET\xff\r\n\r\n";
        let mut status_line = [0; 12];
        stream.write_all(not_utf8).and_then(|()| stream.read_exact(&mut status_line)).unwrap();
        assert_eq!(&status_line, b"HTTP/1.1 401");
        assert!(site.status("auth")["notice"].is_null());
    }
}

#[test]
#[ignore = "needs envoy: run scripts/test"]
fn match_and_enabled_change_live_and_apply_to_the_stand_in_over_grpc_and_in_files() {
    for (section, flags) in super::super::fail_closed::DELIVERIES {
        let (home, registry) = Home::with_registry(Auth::None);
        let url = registry.oci("auth:latest");
        let edit = |keys: &str| declare(&home, &[crate::plugins::auth(&url, keys)], section);
        edit("match: [{pathPrefix: /admin}]");
        let sidecar = home.serve("-c larder.yaml");
        let print = format!("envoy-config -c larder.yaml --bootstrap {flags}");
        let envoy = Envoy::start(&home.run(&print).exits(0).stdout);
        let await_statuses = |expected: [u16; 2]| {
            let statuses = || ["/admin", "/shop"].map(|path| envoy.get(path).status);
            eventually(&format!("{expected:?}"), || (statuses() == expected).then_some(()));
        };
        await_statuses([403, 200]);
        registry.push("auth:latest", &guard("auth", "1", Fault::None));
        post(&sidecar, "refresh");
        await_statuses([401, 200]);
        for (keys, expected) in [
            ("", [401, 401]),
            ("match: [{pathPrefix: /shop}]", [200, 401]),
            ("enabled: false", [200, 200]),
            ("enabled: true, match: [{pathPrefix: /admin}]", [401, 200]),
        ] {
            edit(keys);
            home.run(&format!("status --wait --listen {}", sidecar.address)).exits(0);
            await_statuses(expected);
            let status = sidecar.get("/v1/plugins/auth").json();
            assert_eq!(
                status["notice"].to_string().contains("turned off"),
                keys == "enabled: false"
            );
        }
        assert_eq!(sidecar.get("/v1/plugins/auth/history").json().as_array().unwrap().len(), 1);
    }
}

#[test]
#[ignore = "needs envoy: run scripts/test"]
fn an_envoy_that_rejects_the_composite_filter_gets_the_plugin_for_every_request() {
    let without_type = |it: String| {
        it.replace("common.matching.v3.ExtensionWithMatcher", "filters.http.cors.v3.Cors")
    };
    let site = Site::start_edited("envoy", &[("auth", RULES)], without_type);
    site.await_release("auth", "1");
    let status =
        await_status(&site.sidecar, "auth", |it| it["notice"].to_string().contains("`match`"));
    assert_eq!(status["state"], "ready");
}

#[test]
#[ignore = "needs envoy: run scripts/test"]
fn a_plugin_that_is_turned_on_before_it_has_a_version_stops_letting_requests_pass() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:v1", &guard("auth", "1", Fault::None));
    let _held = registry.hold_downloads();
    declare(&home, &[crate::plugins::auth(&url, "enabled: false")], GRPC);
    let sidecar = home.serve("-c larder.yaml");
    let envoy = Envoy::start(&super::super::delivery::bootstrap(&home, ""));
    assert_eq!(envoy.get("/").status, 200);
    declare(&home, &[crate::plugins::auth(&url, "")], GRPC);
    eventually("the stand-in", || (envoy.get("/").status == 403).then_some(()));
    assert_eq!(sidecar.get("/v1/plugins/auth").json()["state"], "pending");
}
