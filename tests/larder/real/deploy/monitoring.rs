//! Checks the alerts and the dashboard with real Prometheus.

use larder_testkit::{
    certs::Identity,
    client, eventually, items,
    process::{Process, run},
    real::{ISTIO, free_port},
    wasm::plugin,
};
use serde_json::json;

use super::*;
use crate::plugins::{auth, await_state, declare};

fn rules() -> Vec<Value> {
    items(&yaml(&read("deploy/helm/larder/files/alerts.yaml"))["groups"][0]["rules"]).into()
}

#[test]
#[ignore = "needs promtool: run scripts/test"]
fn each_alert_fires_when_it_should_and_not_before() {
    let tests = "deploy/helm/larder/tests/alerts.yaml";
    run(Command::new("promtool").args(["test", "rules"]).arg(project(tests)));
    assert!(
        rules()
            .iter()
            .all(|rule| read(tests).contains(&format!("- alertname: {}\n", text(rule, "alert"))))
    );
}

#[test]
fn each_alert_and_error_code_has_a_runbook_entry() {
    let (runbook, api, rules) =
        (read("docs/guides/troubleshooting.md"), yaml(&read("docs/openapi.yaml")), rules());
    let codes = items(&api["components"]["schemas"]["Code"]["enum"]);
    assert!(!rules.is_empty() && !codes.is_empty());
    for name in rules.iter().map(|rule| &rule["alert"]).chain(codes) {
        assert!(runbook.contains(&format!("\n### {}\n", name.as_str().unwrap())), "{name}");
    }
}

#[test]
#[ignore = "needs Prometheus and kube-apiserver: run scripts/test"]
fn every_panel_has_data_and_every_series_that_a_query_names_exists() {
    let cluster = crate::real::controller::Cluster::start(Auth::None, &[ISTIO]);
    let (home, registry) = (cluster.home("", ""), &cluster.registry);
    // These are `failed` and `degraded`.
    let url = registry.oci("missing:v1");
    for (name, spec) in
        [("team/a", json!({"url": url})), ("team/b", json!({"url": url, "imagePullSecret": "a"}))]
    {
        cluster.create(ISTIO, name, json!({}), spec);
    }
    home.write("ca.crt", Identity::authority().pem());
    let keys = "refreshInterval: 1s, rollout: {steps: [{percent: 5, for: 1h}]}";
    let declared = auth(&registry.push("a:latest", &plugin("a")), keys);
    let more = "registries: {registry.example: {caFile: ca.crt}}\nenvoy: {xdsListen: 'unix:xds.sock'}\ncontroller:";
    declare(&home, &[declared], more);
    let sidecar = home.serve("-c larder.yaml --probe-listen 127.0.0.1:0");
    await_state(&sidecar, "auth", "ready", Some(&plugin("a")));
    // Some series exist only during a canary.
    registry.push("a:latest", &plugin("b"));

    // Some alerts know a gate by the labels of its target.
    let of_gate = json!({"container": "larder-gate", "app_kubernetes_io_component": "gate"});
    let targets = [json!({"namespace": "team"}), of_gate]
        .map(|labels| json!({"targets": [sidecar.probe_address], "labels": labels}));
    let job = json!({"job_name": "gateway", "scrape_interval": "250ms", "static_configs": targets});
    home.write("prometheus.yml", json!({"scrape_configs": [job]}).to_string());
    let address = format!("127.0.0.1:{}", free_port());
    let mut prometheus = Process::spawn(home.command("prometheus").args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        &format!("--web.listen-address={address}"),
    ]));
    prometheus.await_line("ready to receive web requests");
    let await_data = |query: &str| {
        // `max` gives one series, which keeps the answer short enough not to be sent in chunks.
        let query = format!("max({query})")
            .replace("$__rate_interval", "1m")
            .replace("$namespace", "team")
            .replace("$job", "gateway");
        eventually(&query, || {
            let reply = client::get(
                &address,
                &format!("/api/v1/query?{}", client::query(&[("query", &query)])),
            );
            assert_eq!(reply.status, 200, "{query}: {}", reply.text());
            reply.json()["data"]["result"][0]["value"][1]
                .as_str()
                .filter(|it| *it != "NaN")
                .map(drop)
        });
    };

    let (dashboard, rules) = (yaml(&read("deploy/helm/larder/files/dashboard.json")), rules());
    let targets: Vec<_> =
        items(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"])).collect();
    assert!(targets.len() >= items(&dashboard["panels"]).len());
    targets.iter().for_each(|target| await_data(text(target, "expr")));
    for query in rules.iter().chain(targets).map(|it| text(it, "expr")) {
        for (start, _) in query.match_indices("larder_") {
            let rest = &query[start..];
            let name = rest
                .find(|it: char| !it.is_ascii_alphanumeric() && it != '_')
                .unwrap_or(rest.len());
            let end =
                if rest[name..].starts_with('{') { rest.find('}').unwrap() + 1 } else { name };
            await_data(&rest[..end]);
        }
    }
}
