//! Tests the sidecar's HTTP API and metrics.

use std::{
    io::{ErrorKind, Write},
    net::TcpStream,
    sync::Mutex,
};

use larder_testkit::{
    PASSWORD, basic,
    client::{get, query, send, send_concurrently},
    damage, digest, docker_config, eventually, files,
    registry::{TAR, WASM},
    server::Response,
    sha256,
    wasm::{padded, plugin},
};
use serde_json::json;

use crate::*;

#[test]
fn a_lookup_has_the_documented_shape_and_every_route_gives_the_same_module() {
    let (home, registry) = Home::with_registry(Auth::None);
    let (sidecar, module) = (home.serve(""), padded("v1", 400_000));
    let manifest = registry.push_image("team/auth:v1", &[registry.blob(WASM, &module)]);
    let (url, hex) = (registry.oci("team/auth:v1"), sha256(&module));
    let (path, href) =
        (home.cache().join(format!("v1/modules/{hex}.wasm")), format!("/v1/modules/sha256:{hex}"));
    assert_eq!(
        sidecar.lookup(
            &url["oci://".len()..],
            &[("policy", ""), ("sha256", &hex.to_uppercase()), ("secret", "")]
        ),
        json!({"url": url, "outcome": "pulled", "sha256": hex, "size": module.len(), "path": path, "href": href,
               "manifestDigest": manifest["digest"], "indexDigest": null})
    );
    assert!(fs::read(&path).unwrap() == module);
    for target in [href.clone(), href.replace(':', "%3A"), format!("/v1/module?url={url}")] {
        let reply = sidecar.get(&target);
        assert!(
            reply.body == module && reply.header("content-type") == Some("application/wasm"),
            "{target}"
        );
    }
    let listed = &sidecar.get("/v1/modules").json()[0];
    assert_eq!(
        (&listed["href"], &listed["sources"][0]["url"], &listed["pinned"]),
        (&json!(href), &json!(url), &json!(false))
    );

    damage(&path);
    assert!(sidecar.get(&href).body == module);
}

#[test]
fn module_bytes_support_head_etag_and_range() {
    let (home, registry) = Home::with_registry(Auth::None);
    let (sidecar, module) = (home.serve(""), padded("v1", 400_000));
    let answer = sidecar.lookup(&registry.push("auth:v1", &module), &[]);
    let ask = |method, headers: &[(&str, &str)]| {
        send(&sidecar.address, method, text(&answer, "href"), headers).unwrap()
    };

    let (head, size) = (ask("HEAD", &[]), module.len());
    let etag = head.header("etag").unwrap();
    assert_eq!(etag, format!("\"{}\"", digest(&module)));
    assert_eq!(
        (head.body.len(), head.header("content-length")),
        (0, Some(size.to_string().as_str()))
    );
    assert_eq!(ask("GET", &[("if-none-match", &format!("\"other\", W/{etag}"))]).status, 304);
    for (range, span) in [("4-7", 4..8), ("100-", 100..size), ("-5", size - 5..size)] {
        let part = ask("GET", &[("range", &format!("bytes={range}")), ("if-range", etag)]);
        assert_eq!(
            part.header("content-range").unwrap(),
            format!("bytes {}-{}/{size}", span.start, span.end - 1)
        );
        assert!(part.status == 206 && part.body == module[span]);
    }
    assert_eq!(ask("GET", &[("range", "bytes=4-7"), ("if-range", "\"other\"")]).status, 200);
    assert_eq!(ask("GET", &[("range", "bytes=999999-")]).status, 416);
    assert_eq!(ask("POST", &[]).status, 405);
}

#[test]
fn each_error_is_problem_json_with_its_status_and_code() {
    let (home, registry) = Home::with_registry(Auth::None);
    let sidecar = home.serve("--max-module-size 10Ki --max-cache-size 2Ki");
    let good = registry.push("good:v1", &plugin("v1"));
    registry.push_image("empty:v1", &[registry.blob(TAR, b"text")]);
    registry.tamper("/down/", |_, _, _| Response::new(503, "").with("retry-after", "600"));
    let file = home.write("a.wasm", plugin("v1"));
    let lookup = |rest: String| format!("/v1/lookup?url={rest}");
    for (target, status, code) in [
        ("/v1/lookup".into(), 400, "invalid_request"),
        (lookup("Not%20A%20URL".into()), 400, "invalid_request"),
        (lookup(format!("{good}&policy=sometimes")), 400, "invalid_request"),
        (lookup(format!("{good}&sha256=abc")), 400, "invalid_request"),
        (lookup(format!("{good}&sha265={}", sha256(""))), 400, "invalid_request"),
        (lookup(format!("{good}&url={good}")), 400, "invalid_request"),
        (lookup(format!("{good}&version={}", "1".repeat(2000))), 400, "invalid_request"),
        ("/v1/modules/..%2F..%2Flock".into(), 400, "invalid_request"),
        (lookup(format!("%20FILE://{}", file.display())), 403, "forbidden_source"),
        (format!("/v1/module?url=file://{}", file.display()), 403, "forbidden_source"),
        (lookup(format!("{good}&secret=pull")), 403, "access_denied"),
        (lookup(registry.oci("gone:v1")), 404, "not_found"),
        (format!("/v1/modules/{}", digest("")), 404, "not_found"),
        ("/v2/".into(), 404, "not_found"),
        (lookup(format!("{good}&policy=Never")), 404, "not_cached"),
        (lookup(format!("{good}&sha256={}", sha256(""))), 422, "checksum_mismatch"),
        (lookup(registry.oci("empty:v1")), 422, "no_module"),
        (lookup(registry.push("cut:v1", &plugin("v1")[..99])), 422, "invalid_module"),
        (lookup(registry.push("huge:v1", &padded("v1", 20_000))), 422, "too_large"),
        (lookup(registry.oci("down:v1")), 503, "unavailable"),
        (lookup(registry.push("big:v1", &padded("v1", 5000))), 507, "cache_full"),
    ] {
        let reply = sidecar.get(&target);
        let problem = reply.json();
        assert_eq!((reply.status, text(&problem, "code")), (status, code), "{target}: {problem}");
        assert_eq!(reply.header("content-type"), Some("application/problem+json"));
        assert!(problem["status"] == status && text(&problem, "detail").len() > 20, "{problem}");
    }
    assert_eq!(sidecar.get("/v1/modules").json(), json!([]));
}

#[test]
fn requests_from_web_pages_are_refused_and_the_probe_listener_serves_only_probes() {
    let sidecar = Home::new("").serve("--probe-listen 127.0.0.1:0");
    let probes = sidecar.probe_address.as_deref().unwrap();
    for header in [("host", "rebound.example:7870"), ("sec-fetch-site", "cross-site")] {
        assert_eq!(send(&sidecar.address, "GET", "/v1/modules", &[header]).unwrap().status, 403);
        assert_eq!(send(probes, "GET", "/metrics", &[header]).unwrap().status, 200);
    }
    for address in [&sidecar.address, probes] {
        assert_eq!(
            ["/healthz", "/readyz", "/metrics"].map(|route| get(address, route).status),
            [200; 3]
        );
    }
    assert_eq!(
        ["/v1/modules", "/v1/lookup?url=a&policy=Never"]
            .map(|route| get(probes, route).json()["code"].clone()),
        ["not_found"; 2]
    );
}

#[test]
fn metrics_count_lookups_pulls_and_evictions() {
    let (home, registry) = Home::with_registry(Auth::None);
    let size = plugin("a").len();
    let sidecar = home.serve(&format!("--max-cache-size {size}"));
    let [a, b] = ["a", "b"].map(|name| registry.push(&format!("{name}:v1"), &plugin(name)));
    for (url, policy) in
        [(&a, ""), (&a, ""), (&a, ""), (&a, "Always"), (&registry.oci("gone:v1"), "")]
    {
        sidecar.lookup(url, &[("policy", policy)]);
    }
    larder_testkit::age(&home.cache(), &sha256(plugin("a")), 100);
    sidecar.lookup(&b, &[]);

    sidecar.get("/metrics");
    let metrics = sidecar.get("/metrics").text();
    for line in [
        r#"larder_lookups_total{outcome="hit"} 2"#,
        r#"larder_lookups_total{outcome="pulled"} 2"#,
        r#"larder_lookups_total{outcome="revalidated"} 1"#,
        r#"larder_lookups_total{outcome="stale"} 0"#,
        r#"larder_lookups_total{outcome="error"} 1"#,
        r#"larder_pulls_total{result="pulled"} 2"#,
        r#"larder_pulls_total{result="not_found"} 1"#,
        r#"larder_pulls_total{result="access_denied"} 0"#,
        "larder_mirror_failures_total 0",
        "larder_pull_duration_seconds_count 4",
        &format!("larder_pulled_bytes_total {}", 2 * size),
        &format!("larder_cache_bytes {size}"),
        "larder_cache_modules 1",
        "larder_evictions_total 1",
    ] {
        assert!(metrics.lines().any(|found| found == line), "{line} is not in\n{metrics}");
    }
    assert!(!metrics.contains(&registry.host()));
}

#[test]
fn a_mirror_failure_is_counted() {
    let [origin, mirror] = [(); 2].map(|()| Registry::start(Auth::None));
    let home = Home::new(&format!("{},{}", origin.host(), mirror.host()));
    let entry = format!("'{}': {{mirrors: ['{}']}}", origin.host(), mirror.host());
    home.write("larder.yaml", format!("registries: {{{entry}}}"));
    let sidecar = home.serve("--config larder.yaml");
    mirror.push("a:v1", &plugin("a"));
    for (name, failures) in [("a", 0), ("b", 1)] {
        let url = origin.push(&format!("{name}:v1"), &plugin(name));
        assert_eq!(sidecar.lookup(&url, &[])["outcome"], "pulled");
        assert!(has_metric(&sidecar, &format!("larder_mirror_failures_total {failures}")));
    }
}

#[test]
fn no_secret_shows_anywhere_at_trace_level() {
    let (home, registry) = Home::with_registry(Auth::Bearer);
    home.write(".docker/config.json", docker_config(&registry.host(), PASSWORD));
    let sidecar = home.serve("--log-level trace");
    registry.tamper("", |_, request, reply| match request.path.as_str() {
        "/a.wasm" => Response::new(200, plugin("web")),
        "/broken" => Response::new(400, "hunter2"),
        path if path.contains("/signed/blobs/") => Response::redirect("/broken?signature=hunter2"),
        _ => reply,
    });
    let web = |path| format!("http://ci:hunter2@{}{path}?signature=hunter2", registry.host());
    let urls = [
        registry.push("auth:v1", &plugin("v1")),
        registry.push("signed:v1", &plugin("v2")),
        web("/a.wasm"),
        web("/broken"),
        web(":x/"),
    ];

    let mut seen: String = urls.iter().map(|url| sidecar.lookup(url, &[]).to_string()).collect();
    seen += &sidecar
        .get(&format!("/v1/lookup?{}&X-Signature=hunter2", query(&[("url", &urls[0])])))
        .text();
    seen += &(sidecar.get("/v1/modules").text()
        + &sidecar.get("/metrics").text()
        + &sidecar.process.log());
    seen += &format!(
        "{:?}",
        home.run(&format!("warm --log-level trace --policy always {}", urls.join(" ")))
    );
    seen.extend(
        files(&home.cache())
            .iter()
            .map(|path| String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned()),
    );

    assert!(seen.contains("TRACE") && seen.matches(r#""outcome":"pulled""#).count() >= 2, "{seen}");
    for secret in ["hunter2", PASSWORD, &basic(PASSWORD)[6..], "token-0-"] {
        assert!(!seen.contains(secret), "{secret} is in {seen}");
    }
}

/// Taken by tests that open many sockets. Two at once would exceed the usual limit of 1,024 files.
static MANY_SOCKETS: Mutex<()> = Mutex::new(());

#[test]
fn callers_waiting_for_a_stalled_pull_are_bounded_and_block_no_other_lookup() {
    let _guard = MANY_SOCKETS.lock();
    let (home, registry) = Home::with_registry(Auth::None);
    let sidecar = home.serve("--silence-timeout 1h");
    let cached = registry.push("cached:v1", &plugin("cached"));
    sidecar.lookup(&cached, &[]);
    let gate = registry.hold_downloads();
    let target = format!("/v1/lookup?url={}", registry.push("stalled:v1", &plugin("stalled")));
    let answers = send_concurrently(&sidecar.address, "GET", &target, 500);

    registry.await_request("/stalled/blobs/");
    // One caller has started the pull, and 256 have joined it. The rest are refused.
    for _ in 257..500 {
        let refusal = eventually("a caller is refused", || answers.try_recv().ok());
        assert_eq!((refusal.status, text(&refusal.json(), "code")), (503, "unavailable"));
    }
    assert_eq!(sidecar.lookup(&cached, &[])["outcome"], "hit");
    registry.stop_tampering();
    assert_eq!(sidecar.lookup(&registry.push("new:v1", &plugin("new")), &[])["outcome"], "pulled");
    gate.open();
    assert_eq!(answers.iter().map(|answer| answer.status).collect::<Vec<_>>(), [200; 257]);
}

#[test]
fn idle_connections_are_closed_to_make_room_for_a_hit() {
    let _guard = MANY_SOCKETS.lock();
    let (home, registry) = Home::with_registry(Auth::None);
    let (url, sidecar) = (registry.push("auth:v1", &plugin("v1")), home.serve(""));
    sidecar.lookup(&url, &[]);
    let idle_clients: Vec<_> =
        (0..600).map(|_| TcpStream::connect(&sidecar.address).unwrap()).collect();
    idle_clients
        .iter()
        .step_by(2)
        .for_each(|mut client| client.write_all(b"GET /v1/look").unwrap());

    assert_eq!(sidecar.lookup(&url, &[])["outcome"], "hit");
    // If the hit had waited for the idle timeout, connection 511 would be closed too.
    let is_open = |client: &TcpStream| {
        client.set_nonblocking(true).unwrap();
        client.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    };
    assert_eq!(
        [0, 1, 511, 599].map(|index| is_open(&idle_clients[index])),
        [false, false, true, true]
    );
}

#[test]
fn a_disk_that_fails_without_being_full_is_a_500() {
    let (home, registry) = Home::with_registry(Auth::None);
    home.write("disk/v1/modules", "a file in the folder's place");
    let problem = home.serve("--cache-dir disk").lookup(&registry.push("a:v1", &plugin("v1")), &[]);
    assert_eq!(
        (&problem["status"], text(&problem, "code")),
        (&json!(500), "disk_error"),
        "{problem}"
    );
}

#[test]
fn a_large_cache_is_listed_whole_and_in_order_to_many_clients() {
    let home = Home::new("");
    let sidecar = home.serve("");
    assert_eq!(sidecar.get("/v1/modules").text(), "[]");
    larder_testkit::large_cache::fill(&home.cache(), 300);
    let listed = Value::from(home.run("list --json").exits(0).objects());
    let urls = larder_testkit::items(&listed).iter().map(|it| text(&it["sources"][0], "url"));
    assert!(urls.eq((0..300).map(|number| format!("oci://registry.test/filler:{number}"))));

    // HEAD requests read no body, and must not block the listings that follow.
    for _ in 0..4 {
        larder_testkit::client::send(&sidecar.address, "HEAD", "/v1/modules", &[]).unwrap();
    }
    let answers =
        larder_testkit::client::send_concurrently(&sidecar.address, "GET", "/v1/modules", 8);
    assert_eq!(answers.iter().filter(|answer| answer.json() == listed).count(), 8);
    let page = sidecar.get("/").text();
    assert!(page.contains("300 modules") && page.matches("registry.test/filler").count() == 200);
}
