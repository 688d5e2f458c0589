//! The admission webhook, as the API server calls it.

use base64::{Engine, engine::general_purpose::STANDARD};
use larder_testkit::{certs::Identity, client, server::Response};

use super::*;
use crate::plugins::inconclusive;

const TOKEN: &str = "0123456789abcdef";

struct Guarded {
    cluster: Cluster,
    replica: Replica,
    authority: Identity,
}

impl Guarded {
    fn start(timeout_seconds: u32) -> Self {
        let (cluster, authority) =
            (Cluster::start(Auth::None, &[ISTIO, POLICY]), Identity::authority());
        let keys = "webhook: {listen: '127.0.0.1:0', certFile: tls.crt, keyFile: tls.key, tokenFile: token}";
        let (home, server) = (cluster.home(keys, ""), authority.for_loopback());
        home.write("tls.crt", server.pem());
        home.write("tls.key", server.key.serialize_pem());
        home.write("token", format!("{TOKEN}\r\n"));
        let replica = Replica::start(home);
        let url = format!(
            "https://{}/validate/{TOKEN}",
            replica.sidecar.webhook_address.as_ref().unwrap()
        );
        // The policy is `Fail` and every operation is sent, so that a late or wrong answer shows.
        let webhook = json!({
            "name": "plugins.larder.example",
            "clientConfig": {"url": url, "caBundle": STANDARD.encode(authority.pem())},
            "rules": [{"apiGroups": [ISTIO.group, POLICY.group], "apiVersions": ["*"], "resources": ["*"], "operations": ["*"]}],
            "failurePolicy": "Fail",
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
            "timeoutSeconds": timeout_seconds,
        });
        let configuration = json!({"metadata": {"name": "larder"}, "webhooks": [webhook]});
        cluster.api.create(
            "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations",
            configuration,
        );
        eventually("the webhook is in force", || {
            (cluster
                .api
                .submit(ISTIO, &format!("team/p{}", fastrand::u32(..)), json!({}), json!({}))
                .status
                == 403)
                .then_some(())
        });
        Self { cluster, replica, authority }
    }

    fn submit(&self, annotations: Value, spec: Value) -> String {
        verdict(&self.cluster.api.submit(
            ISTIO,
            &format!("team/p{}", fastrand::u32(..)),
            annotations,
            spec,
        ))
    }

    fn edit(&self, patch: Value) -> String {
        verdict(&self.cluster.api.send("PATCH", &ISTIO.path("team/auth"), &patch))
    }
}

/// `admitted`, or `warned` or `refused` followed by the message.
fn verdict(reply: &Response) -> String {
    match (reply.status, reply.header("warning")) {
        (200 | 201, None) => "admitted".into(),
        (200 | 201, Some(warning)) => format!("warned {warning}"),
        (403, _) => format!("refused {}", text(&reply.json(), "message")),
        _ => panic!("{}", reply.text()),
    }
}

#[track_caller]
fn assert_verdict(verdict: String, start: &str, words: &str) {
    assert!(verdict.starts_with(start) && verdict.contains(words), "{verdict}");
}

#[test]
#[ignore = "needs kube-apiserver and etcd: run scripts/test"]
fn what_surely_cannot_run_is_refused_and_a_doubt_is_a_warning() {
    let guarded = Guarded::start(30);
    let registry = &guarded.cluster.registry;
    let good = registry.push_for_istio("good:v1", &plugin("good"));
    registry.tamper("/down/", |_, _, _| Response::new(400, ""));
    for (spec, start, words) in [
        (json!({"url": good}), "admitted", ""),
        (json!({"url": "file:///opt/plugin.wasm"}), "admitted", ""),
        (json!({"url": registry.oci("good:v2")}), "refused", "check the repository and the tag"),
        (json!({"url": registry.push("raw:v1", &plugin("raw"))}), "refused", "larder push"),
        (json!({"url": registry.push_for_istio("bad:v1", &broken())}), "refused", "larder check"),
        (json!({"url": good, "sha256": sha256("")}), "refused", "set sha256 to"),
        (json!({"url": "oci://Bad Name"}), "refused", "parsing the URL"),
        (json!({"url": registry.oci("down:v1")}), "warned", "400"),
        (json!({"url": good, "imagePullSecret": "later"}), "warned", "does not exist"),
        (
            json!({"url": registry.push_for_istio("odd:v1", &inconclusive())}),
            "warned",
            "inconclusive",
        ),
    ] {
        assert_verdict(guarded.submit(json!({}), spec), start, words);
    }
    let spec = json!({"url": format!("oci://{GATE_HOST}/team/other:current"), "imagePullPolicy": "Always"});
    for (annotations, spec, start, words) in [
        (json!({"wasm-larder/source": good}), spec, "refused", "set the url to"),
        (
            json!({"wasm-larder/source": good}),
            json!({"url": good}),
            "warned",
            "not pull it from the gate yet",
        ),
        (
            json!({"wasm-larder/source": registry.oci("good:v2")}),
            json!({"url": good}),
            "refused",
            "404",
        ),
        (
            json!({"wasm-larder/source": good, "wasm-larder/test": "a"}),
            json!({"url": good}),
            "refused",
            "no annotation wasm-larder/test;",
        ),
        (json!({"wasm-larder/tests": "a"}), json!({"url": good}), "refused", "no effect without"),
    ] {
        assert_verdict(guarded.submit(annotations, spec), start, words);
    }
    let api = &guarded.cluster.api;
    assert_verdict(
        verdict(&api.submit(ISTIO, "shop/unwatched", json!({}), json!({}))),
        "admitted",
        "",
    );
    let strict = registry.push_for_istio("strict:v1", &echoing('a'));
    let entry =
        |name, url: &str| json!({"name": name, "code": {"type": "Image", "image": {"url": url}}});
    let spec =
        json!({"wasm": [entry("first", &strict), entry("second", &registry.oci("good:v2"))]});
    assert_verdict(
        verdict(&api.submit(POLICY, "team/policy", json!({}), spec)),
        "refused",
        "request: second: ",
    );
    assert!(has_metric(
        &guarded.replica.sidecar,
        r#"larder_webhook_reviews_total{result="warned"} 4"#
    ));

    let port = guarded
        .replica
        .sidecar
        .webhook_address
        .as_ref()
        .unwrap()
        .rsplit(':')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    for (path, status) in [
        ("/validate".into(), 401),
        (format!("/validate/{TOKEN}0"), 401),
        (format!("/validate/{TOKEN}"), 400),
    ] {
        let request = format!("POST {path} HTTP/1.0\r\ncontent-length: 2\r\n\r\n{{}}");
        assert_eq!(
            client::send_over_tls(port, &guarded.authority, &request).unwrap().status,
            status
        );
    }
}

#[test]
#[ignore = "needs kube-apiserver and etcd: run scripts/test"]
fn only_what_an_edit_changes_is_checked_and_a_slow_pull_is_answered_in_time() {
    let guarded = Guarded::start(20);
    let (cluster, registry) = (&guarded.cluster, &guarded.cluster.registry);
    // It refuses any configuration, and runs with none.
    let picky = larder_testkit::cases::complete(&larder_testkit::cases::on(
        "configure",
        "(return (i32.eqz (local.get 1)))",
    ));
    cluster.follow("team/auth", &registry.push("auth:stable", &picky), json!({}));
    cluster.await_record("team/auth", &picky);
    registry.push("auth:stable", &broken());

    let annotate = |key: &str, value: &str| json!({"metadata": {"annotations": {key: value}}});
    for (patch, start, words) in [
        (
            json!({"metadata": {"labels": {"a": "b"}, "finalizers": ["larder.example/test"]}}),
            "admitted",
            "",
        ),
        (
            json!({"spec": {"priority": 5, "selector": {"matchLabels": {"app": "a"}}}}),
            "admitted",
            "",
        ),
        (annotate("wasm-larder/hold", "true"), "admitted", ""),
        (json!({"spec": {"pluginName": "main"}}), "admitted", ""),
        (
            json!({"spec": {"imagePullPolicy": "IfNotPresent"}}),
            "warned",
            "never pull a new release",
        ),
        (json!({"spec": {"pluginConfig": {"a": 1}}}), "refused", "failed its trial"),
        (annotate("wasm-larder/hold", "0123456789ab"), "refused", "is no recorded module"),
        (annotate("wasm-larder/source", &registry.oci("auth:typo")), "refused", "404"),
    ] {
        assert_verdict(guarded.edit(patch), start, words);
    }
    assert_eq!(cluster.api.send("DELETE", &ISTIO.path("team/auth"), &json!({})).status, 200);
    assert_verdict(
        guarded.edit(json!({"metadata": {"finalizers": null}, "spec": {"url": ""}})),
        "admitted",
        "",
    );

    let (slow, download) =
        (registry.push_for_istio("slow:v1", &broken()), registry.hold_downloads());
    assert_verdict(
        verdict(&cluster.api.submit(ISTIO, "team/slow", json!({}), json!({"url": slow}))),
        "warned",
        "take too long",
    );
    download.open();
    cluster.await_event("team/slow", "PluginRefused", "failed its trial");
    cluster.patch(
        ISTIO,
        "team/slow",
        json!({"spec": {"priority": 1, "imagePullPolicy": "Always"}}),
    );
}

#[test]
#[ignore = "needs kube-apiserver and etcd: run scripts/test"]
fn fuzz_a_damaged_review_is_answered_or_refused() {
    let guarded = Guarded::start(10);
    let address = guarded.replica.sidecar.webhook_address.as_ref().unwrap();
    let port = address.rsplit_once(':').unwrap().1.parse().unwrap();
    // The resource names no module, so that no damage can make the controller pull from elsewhere.
    let object = json!({
        "apiVersion": "extensions.istio.io/v1alpha1", "kind": "WasmPlugin",
        "metadata": {"name": "auth", "namespace": "team", "annotations": {"wasm-larder/hold": "1"}},
        "spec": {"pluginConfig": {"a": [1]}, "vmConfig": {"env": [{"name": "A"}]}},
    });
    let of_type = |key: &str, name| json!({"group": ISTIO.group, "version": "v1alpha1", key: name});
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
        "uid": "1", "name": "auth", "namespace": "team", "operation": "UPDATE", "userInfo": {},
        "kind": of_type("kind", "WasmPlugin"), "resource": of_type("resource", "wasmplugins"),
        "object": object, "oldObject": object,
    }});
    let mut answers = 0;
    for mut case in larder_testkit::fuzz::cases(300) {
        let body =
            case.mutate_text(&review.to_string(), &["null", "[]", "CREATE", "/", "é", "\"\""]);
        let length = body.len();
        let request =
            format!("POST /validate/{TOKEN} HTTP/1.0\r\ncontent-length: {length}\r\n\r\n{body}");
        let response = client::send_over_tls(port, &guarded.authority, &request).unwrap();
        if response.status != 400 {
            assert!(response.json()["response"]["allowed"].is_boolean(), "{}", response.text());
            answers += 1;
        }
    }
    assert!(answers > 0 && !guarded.replica.sidecar.process.log().contains("panicked"));
}
