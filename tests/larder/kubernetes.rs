//! The watch on Secrets, against a mock API server that fails as each test tells it to.

use std::time::{Duration, Instant};

use larder_testkit::{
    PASSWORD, eventually,
    secrets::{kubeconfig, object, pull_keys},
    server::{Delivery, Gate, Request, Response, Server},
    wasm::plugin,
};
use serde_json::json;

use crate::*;

fn serve(home: &Home, api: &Server, section: &str) -> Sidecar {
    home.write(".kube/config", kubeconfig(&api.url(""), None, "hunter2"));
    home.write("larder.yaml", format!("credentials: {{kubernetes: {{{section}}}}}"));
    home.serve("--config larder.yaml --log-level trace")
}

fn is_watch(request: &Request) -> bool {
    request.parameter("watch").is_some()
}

/// One page of a list. `next` is the token for the following page, or empty on the last page.
fn list(version: &str, next: &str, items: &[Value]) -> Response {
    Response::new(
        200,
        json!({"metadata": {"resourceVersion": version, "continue": next}, "items": items})
            .to_string(),
    )
}

/// A watch that sends one event once `gate` opens, and then ends.
fn event(kind: &str, object: Value, gate: &Gate) -> Response {
    Response::new(200, format!("{}\n", json!({"type": kind, "object": object})))
        .delivered(Delivery::HeldAfter(0, gate.clone()))
}

/// A watch that stays open and sends nothing.
fn idle_watch() -> Response {
    event("BOOKMARK", json!({}), &Gate::default())
}

#[test]
fn only_a_lookup_that_needs_a_secret_waits_for_the_first_sync() {
    let (private, public) = (Registry::start(Auth::Bearer), Registry::start(Auth::AnonymousBearer));
    let home = Home::new(&format!("{},{}", private.host(), public.host()));
    let [cached, named, unnamed] = ["cached", "named", "unnamed"]
        .map(|name| private.push(&format!("{name}:latest"), &plugin(name)));
    home.write("logins.json", &pull_keys(&private.host(), PASSWORD)[0].1);
    home.run(&format!("warm --docker-config logins.json {cached}")).exits(0);

    let (gate, secret) = (Gate::default(), object("pull", &pull_keys(&private.host(), PASSWORD)));
    let list_gate = gate.clone();
    let api = Server::start(move |request| match is_watch(request) {
        true => idle_watch(),
        false => list("1", "", std::slice::from_ref(&secret))
            .delivered(Delivery::HeldAfter(0, list_gate.clone())),
    });
    let sidecar = serve(&home, &api, "secrets: [pull]");
    assert_eq!(sidecar.get("/readyz").status, 200);
    let public_url = public.push("a:v1", &plugin("a"));
    assert_eq!(
        sidecar.lookup(&cached, &[("policy", "Never"), ("secret", "pull")])["outcome"],
        "hit"
    );
    assert!(sidecar.get("/metrics").text().contains("larder_secret_watch_up 0"));

    std::thread::scope(|scope| {
        let waiting = [
            scope.spawn(|| sidecar.lookup(&named, &[("secret", "team/pull")])),
            scope.spawn(|| sidecar.lookup(&unnamed, &[])),
        ];
        let needs_no_secret = scope.spawn(|| sidecar.lookup(&public_url, &[("secret", "pull")]));
        assert_eq!(sidecar.lookup(&cached, &[("secret", "pull")])["outcome"], "stale");
        assert_eq!(sidecar.lookup(&public_url, &[])["outcome"], "pulled");
        gate.open();
        assert_eq!(waiting.map(|lookup| lookup.join().unwrap()["outcome"].clone()), ["pulled"; 2]);
        assert_eq!(needs_no_secret.join().unwrap()["outcome"], "hit");
    });
}

#[test]
fn the_wait_is_bounded_and_the_watch_backs_off() {
    let (home, registry) = Home::with_registry(Auth::Basic);
    let api = Server::start(|_| {
        Response::new(200, r#"{"metadata": {}, "items": [{"data": "hunter2"}]}"#)
    });
    let sidecar = serve(&home, &api, "");
    let problem = sidecar.lookup(&registry.oci("a:v1"), &[("secret", "pull")]);
    assert!(
        problem["code"] == "unavailable" && text(&problem, "detail").contains("not been synced"),
        "{problem}"
    );
    assert!((2..=12).contains(&api.count("")), "{} requests", api.count(""));
    let log = sidecar.process.log();
    assert!(log.matches("cannot watch Secrets").count() == 1 && !log.contains("hunter2"), "{log}");
}

#[test]
fn an_expired_watch_lists_again_and_notices_what_was_deleted() {
    let (home, registry) = Home::with_registry(Auth::Basic);
    let url = registry.push("a:latest", &plugin("a"));
    let [kept, deleted] =
        ["kept", "deleted"].map(|name| object(name, &pull_keys(&registry.host(), PASSWORD)));
    let (expire, lists) = (Gate::default(), std::sync::atomic::AtomicUsize::new(0));
    let gate = expire.clone();
    let api = Server::start(move |request| {
        match (request.parameter("resourceVersion"), request.parameter("continue")) {
            (Some("1"), _) => {
                let bookmark = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"resourceVersion": "2"}});
                Response::new(200, format!("{}\n", json!({"type": "BOOKMARK", "object": bookmark})))
            }
            (Some("2"), _) => event("ERROR", json!({"kind": "Status", "code": 410}), &gate),
            (Some(_), _) => idle_watch(),
            (None, Some(_)) => list("1", "", std::slice::from_ref(&deleted)),
            _ if lists.fetch_add(1, std::sync::atomic::Ordering::SeqCst) == 0 => {
                list("1", "page 2", std::slice::from_ref(&kept))
            }
            _ => list("3", "", std::slice::from_ref(&kept)),
        }
    });
    let sidecar = serve(&home, &api, "namespace: other");
    assert_eq!(sidecar.lookup(&url, &[("secret", "deleted")])["outcome"], "pulled");
    // With a watch on a whole namespace, a lookup that names no Secret uses none.
    assert_eq!(sidecar.lookup(&url, &[])["code"], "access_denied");

    expire.open();
    eventually("the deletion shows", || {
        sidecar.lookup(&url, &[("secret", "deleted")])["detail"]
            .as_str()?
            .contains("missing")
            .then_some(())
    });
    assert_eq!(sidecar.lookup(&url, &[("secret", "kept")])["outcome"], "revalidated");
    let first = &api.take_requests()[0];
    assert!(
        first.path == "/api/v1/namespaces/other/secrets"
            && first.parameter("fieldSelector").unwrap().contains("type!=helm.sh")
            && first.parameter("limit") == Some("25")
    );
}

#[test]
fn a_token_with_a_line_break_is_reported_and_read_again_once_corrected() {
    let home = Home::new("");
    let api = Server::start(|request| match is_watch(request) {
        true => idle_watch(),
        false => list("1", "", &[]),
    });
    home.write(".kube/config", kubeconfig(&api.url(""), None, "hunter2\nhunter2"));
    home.write("larder.yaml", "credentials: {kubernetes: {}}");
    let mut sidecar = home.serve("--config larder.yaml");
    assert!(sidecar.process.await_line("cannot watch Secrets").contains("the kubeconfig's token"));
    home.write(".kube/config", kubeconfig(&api.url(""), None, "hunter2"));
    sidecar.process.await_line("watching Secrets");
    assert!(!sidecar.process.log().contains("hunter2"));
}

/// Starts an API server that lists no Secrets, and answers every watch with `watch`.
fn api_with_watch(watch: Response) -> Server {
    Server::start(move |request| if is_watch(request) { watch.clone() } else { list("1", "", &[]) })
}

#[test]
fn a_failed_watch_is_reported_without_its_body_and_followed_by_a_new_list() {
    let line = |event: Value| Response::new(200, format!("{event}\n"));
    let status = json!({"kind": "Status", "code": 500, "message": "hunter2"});
    for (watch, expected) in [
        (Response::new(403, r#"{"auth": "hunter2"}"#), "bind this service account"),
        (Response::new(410, "hunter2"), "the watch on Secrets has expired"),
        (Response::new(503, "hunter2"), "answered 503"),
        (line(json!({"type": "ERROR", "object": status})), "answered 500"),
        (line(json!({"type": "ADDED", "object": {"data": "hunter2"}})), "cannot be parsed"),
        (Response::new(200, "hunter2".repeat(1 << 20)), "an oversized event"),
        (Response::new(200, "hunter2").delivered(Delivery::CutAfter(3)), "cannot reach"),
    ] {
        let (home, api) = (Home::new(""), api_with_watch(watch));
        let sidecar = serve(&home, &api, "");
        let mut requests = Vec::new();
        eventually("a request follows the failed watch", || {
            requests.extend(api.take_requests().iter().map(is_watch));
            (requests.len() >= 3).then_some(())
        });
        assert_eq!(requests[..3], [false, true, false], "{expected}");
        eventually(expected, || sidecar.process.log().contains(expected).then_some(()));
        assert!(!sidecar.process.log().contains("hunter2"), "{expected}");
    }
}

#[test]
fn the_watch_is_not_up_while_only_lists_are_allowed() {
    let (home, api) = (Home::new(""), api_with_watch(Response::new(403, "")));
    let sidecar = serve(&home, &api, "");
    eventually("the third list", || (api.count("") >= 5).then_some(()));
    assert!(sidecar.get("/metrics").text().contains("larder_secret_watch_up 0"));
    let log = sidecar.process.log();
    assert!(
        log.matches("cannot watch Secrets").count() == 1 && !log.contains("watching Secrets"),
        "{log}"
    );
}

#[test]
fn a_server_that_ends_every_watch_at_once_causes_no_hot_loop() {
    let (home, api, started) =
        (Home::new(""), api_with_watch(Response::new(200, "")), Instant::now());
    let _sidecar = serve(&home, &api, "");
    eventually("a list and five watches", || (api.count("") >= 6).then_some(()));
    assert!(started.elapsed() >= Duration::from_secs(2));
    assert!(api.take_requests()[1..].iter().all(is_watch));
}

#[test]
fn a_malformed_secret_does_not_stop_the_others_in_its_list() {
    let (home, registry) = Home::with_registry(Auth::Basic);
    let url = registry.push("a:latest", &plugin("a"));
    let secrets = [
        json!({"metadata": {"name": "broken"}, "data": {".dockerconfigjson": "hunter2!", "ca.crt": null}}),
        object("pull", &pull_keys(&registry.host(), PASSWORD)),
    ];
    let api = Server::start(
        move |request| if is_watch(request) { idle_watch() } else { list("1", "", &secrets) },
    );
    let sidecar = serve(&home, &api, "");
    let problem = sidecar.lookup(&url, &[("secret", "broken")]);
    assert!(text(&problem, "detail").contains("is not base64"), "{problem}");
    assert_eq!(sidecar.lookup(&url, &[("secret", "pull")])["outcome"], "pulled");
    assert!(!sidecar.process.log().contains("hunter2"));
}

#[test]
fn a_list_that_never_arrives_times_out() {
    let home = Home::new("");
    let api =
        Server::start(|_| list("1", "", &[]).delivered(Delivery::HeldAfter(0, Gate::default())));
    let mut sidecar = serve(&home, &api, "");
    assert!(sidecar.process.await_line("cannot watch Secrets").contains("does not answer"));
}

#[cfg(target_os = "linux")]
#[test]
fn thousands_of_unrelated_secrets_take_little_memory() {
    let peak_memory = |pages: usize| {
        let payload = "eHh4".repeat(5000);
        let api = Server::start(move |request| {
            if is_watch(request) {
                return idle_watch();
            }
            let page: usize = request.parameter("continue").map_or(0, |page| page.parse().unwrap());
            let secret = |index| {
                let metadata =
                    json!({"name": format!("{page}-{index}"), "annotations": {"copy": payload}});
                json!({"metadata": metadata, "data": {"payload": payload}})
            };
            let next = if page + 1 < pages { (page + 1).to_string() } else { String::new() };
            list("1", &next, &(0..25).map(secret).collect::<Vec<_>>())
        });
        let home = Home::new("");
        let mut sidecar = serve(&home, &api, "");
        sidecar.process.await_line("watching Secrets");
        larder_testkit::process::memory(sidecar.process.id(), "VmHWM").unwrap()
    };
    // The 2,000 Secrets are 80 MB of JSON.
    let (few, thousands) = (peak_memory(1), peak_memory(80));
    assert!(thousands < few + (16 << 20), "{few} bytes, then {thousands}");
}
