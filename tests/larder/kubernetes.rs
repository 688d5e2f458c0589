//! The watch against an API server that misbehaves on cue.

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

fn list(version: &str, next: &str, items: &[Value]) -> Response {
    Response::new(
        200,
        json!({"metadata": {"resourceVersion": version, "continue": next}, "items": items})
            .to_string(),
    )
}

fn event(kind: &str, object: Value, gate: &Gate) -> Response {
    Response::new(200, format!("{}\n", json!({"type": kind, "object": object})))
        .delivered(Delivery::HeldAfter(0, gate.clone()))
}

fn quiet_watch() -> Response {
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
    let held = gate.clone();
    let api = Server::start(move |request| match is_watch(request) {
        true => quiet_watch(),
        false => list("1", "", std::slice::from_ref(&secret))
            .delivered(Delivery::HeldAfter(0, held.clone())),
    });
    let sidecar = serve(&home, &api, "secrets: [pull]");
    assert_eq!(sidecar.get("/readyz").status, 200);
    let open = public.push("a:v1", &plugin("a"));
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
        let needlessly = scope.spawn(|| sidecar.lookup(&open, &[("secret", "pull")]));
        assert_eq!(sidecar.lookup(&cached, &[("secret", "pull")])["outcome"], "stale");
        assert_eq!(sidecar.lookup(&open, &[])["outcome"], "pulled");
        gate.open();
        assert_eq!(waiting.map(|lookup| lookup.join().unwrap()["outcome"].clone()), ["pulled"; 2]);
        assert_eq!(needlessly.join().unwrap()["outcome"], "hit");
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
            (Some("1"), _) => Response::new(
                200,
                json!({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "2"}}})
                    .to_string()
                    + "\n",
            ),
            (Some("2"), _) => event("ERROR", json!({"kind": "Status", "code": 410}), &gate),
            (Some(_), _) => quiet_watch(),
            (None, Some(_)) => list("1", "", std::slice::from_ref(&deleted)),
            _ if lists.fetch_add(1, std::sync::atomic::Ordering::SeqCst) == 0 => {
                list("1", "page 2", std::slice::from_ref(&kept))
            }
            _ => list("3", "", std::slice::from_ref(&kept)),
        }
    });
    let sidecar = serve(&home, &api, "namespace: other");
    assert_eq!(sidecar.lookup(&url, &[("secret", "deleted")])["outcome"], "pulled");
    // A watch on a whole namespace offers no Secret to a lookup that names none.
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
    );
}

#[test]
fn a_token_with_a_line_break_is_reported_and_may_be_mended() {
    let home = Home::new("");
    let api = Server::start(|request| match is_watch(request) {
        true => quiet_watch(),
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
