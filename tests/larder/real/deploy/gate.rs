//! Installs the chart's gate, and pulls from its pods.

use larder_testkit::{USER, basic, client};

use super::*;
use crate::{gate::pull, plugins::broken};

const GATE: &str = "deployment/larder-gate";
const CONTAINER: &str = "larder-gate";

fn set_login(cluster: &Cluster, password: &str, previous: Option<&str>) {
    let mut keys = vec![("username", USER.into()), ("password", password.into())];
    keys.extend(previous.map(|it| ("previousPassword", it.into())));
    cluster.node.api.apply("gate-login", &keys);
}

/// Where the Service sends a client.
fn address(cluster: &Cluster, pod: &Pod) -> String {
    pod.address(&cluster.get("service/larder-gate")["spec"]["ports"][0]["targetPort"])
}

/// The module `auth`, or the status that refused it.
fn current(address: &str, password: &str) -> Result<Vec<u8>, u16> {
    pull(address, "auth", "current", &[("authorization", &basic(password))]).map_err(|it| it.status)
}

#[test]
#[ignore = "needs Helm, kube-apiserver and bubblewrap: run scripts/test"]
fn the_example_serves_a_pull_and_follows_its_login_and_its_plugins() {
    let cluster = Cluster::start();
    let registry = cluster.registry(Auth::None);
    registry.push("team/auth:1.2.0", &plugin("one"));
    registry.push("team/auth:2.0.0", &plugin("two"));
    let values =
        read("deploy/helm/larder/examples/gate.yaml").replace("registry.example", &registry.host());
    cluster.install(&values, "");
    assert_eq!(items(&cluster.get("deployments,roles")["items"]).len(), 1);

    let mut pod = cluster.create_pod(GATE);
    assert!(!has_token(&pod, CONTAINER));
    assert_eq!(pod.container(CONTAINER)["securityContext"]["readOnlyRootFilesystem"], true);
    pod.launch(CONTAINER);
    eventually("only the login is missing", || {
        pod.get("larder-metrics", "/readyz").text().contains("gate-login").then_some(())
    });
    let probes = ["readinessProbe", "livenessProbe"].map(|kind| pod.probe(CONTAINER, kind));
    assert_eq!(probes, [Some(503), Some(200)]);
    set_login(&cluster, PASSWORD, None);
    pod.sync_volumes();
    pod.start();
    let address = address(&cluster, &pod);
    assert_eq!(current(&address, PASSWORD), Ok(plugin("one")));
    assert_eq!(current(&address, "second"), Err(401));
    assert!(run(&mut pod.exec(CONTAINER, &["status"])).contains("auth"));

    let template = || cluster.get(GATE)["spec"]["template"].clone();
    let (before, values) = (template(), values.replace("^1.2", "^2"));
    set_login(&cluster, "second", Some(PASSWORD));
    cluster.install(&values, "--set mode=init");
    assert_eq!(template(), before);
    pod.sync_volumes();
    eventually("the upgrade", || (current(&address, "second") == Ok(plugin("two"))).then_some(()));
    assert_eq!(current(&address, PASSWORD), Ok(plugin("two")));
    cluster.install(&values, "--set gate.loginSecret= --set gate.anonymous=true");
    assert_ne!(template()["metadata"], before["metadata"]);

    start_outage(&registry);
    pod.stop(CONTAINER, "KILL");
    pod.start();
    assert_eq!(current(&address, "second"), Ok(plugin("two")));
    assert!(pod.stop(CONTAINER, "TERM").success());
}

#[test]
#[ignore = "needs Helm, kube-apiserver and bubblewrap: run scripts/test"]
fn a_new_replica_waits_for_every_plugin_unless_the_node_cache_has_it() {
    let cluster = Cluster::start();
    cluster.enforce("privileged");
    let registry = cluster.registry(Auth::None);
    registry.push("team/auth:1.0.0", &plugin("one"));
    registry.push("team/auth:latest", &broken());
    let auth = json!({
        "name": "auth", "url": registry.oci("team/auth"), "semver": "^1", "failStrategy": "FAIL_OPEN",
        "rollout": {"steps": [{"percent": 5, "for": "1m"}]},
    });
    let values = json!({
        "config": {"plugins": [auth]}, "nodeCache": {"enabled": true},
        "gate": {"enabled": true, "anonymous": true},
    });
    cluster.install(&values.to_string(), "");

    start_outage(&registry);
    let mut waiting = cluster.create_pod(GATE);
    waiting.launch(CONTAINER);
    eventually("the first attempt fails", || {
        let metrics = waiting.get("larder-metrics", "/metrics").text();
        metrics.contains(r#"larder_plugin_state{name="auth",state="failed"} 1"#).then_some(())
    });
    assert_eq!(waiting.probe(CONTAINER, "readinessProbe"), Some(503));
    drop(waiting);

    registry.stop_tampering();
    let _daemon = cluster.start_pod("daemonset/larder-node");
    start_outage(&registry);
    let seeded = cluster.start_pod(GATE);
    assert_eq!(current(&address(&cluster, &seeded), ""), Ok(plugin("one")));
}

#[test]
#[ignore = "needs Helm, kube-apiserver and bubblewrap: run scripts/test"]
fn the_gate_reads_watched_secrets_and_keeps_its_certificate_from_the_proxies() {
    let (cluster, authority) = (Cluster::start(), Identity::authority());
    let (registry, server) = (cluster.registry(Auth::Basic), authority.for_loopback());
    let certificate = vec![("tls.crt", server.pem()), ("tls.key", server.key.serialize_pem())];
    cluster.node.api.apply("gate-tls", &certificate);
    cluster.node.api.apply("pull", &pull_keys(&registry.host(), PASSWORD));
    set_login(&cluster, PASSWORD, None);
    let values = json!({
        "config": {"plugins": [{"name": "auth", "url": registry.oci("team/auth:v1"), "imagePullSecret": "pull"}]},
        "secrets": {"watched": ["pull", "gate-login"]},
        "gate": {"enabled": true, "loginSecret": "gate-login", "tlsSecret": "gate-tls"},
    });
    cluster.install(&values.to_string(), "");
    assert!(!cluster.get("deployment/larder").to_string().contains("gate-tls"));

    let pod = cluster.start_pod(GATE);
    let port = address(&cluster, &pod).rsplit(':').next().unwrap().parse().unwrap();
    let request =
        format!("GET /modules/auth.wasm HTTP/1.0\r\nauthorization: {}\r\n\r\n", basic(PASSWORD));
    assert_eq!(client::send_over_tls(port, &authority, &request).unwrap().body, plugin("v1"));
}

#[test]
#[ignore = "needs Helm and kube-apiserver: run scripts/test"]
fn the_gates_objects_select_its_pods_alone_and_open_only_its_ports() {
    let cluster = Cluster::start();
    let (mesh, dns) = (
        json!([{"podSelector": {"matchLabels": {"mesh": "yes"}}}]),
        json!([{"ports": [{"port": 53, "protocol": "UDP"}]}]),
    );
    let values = json!({
        "nodeSelector": {"pool": "proxies"}, "tolerations": [{"operator": "Exists"}],
        "topologySpreadConstraints": [{"topologyKey": "rack", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}],
        "gate": {
            "enabled": true, "anonymous": true, "port": 5000, "nodeSelector": {"pool": "gates"},
            "service": {"name": "plugins"}, "networkPolicy": {"from": mesh, "egress": dns},
        },
    });
    cluster.install(&values.to_string(), "");
    let [service, budget, policy, deployment] =
        ["service/plugins", "pdb/larder-gate", "networkpolicy/larder-gate", GATE]
            .map(|what| cluster.get(what)["spec"].clone());
    let selectors = [
        &service["selector"],
        &budget["selector"]["matchLabels"],
        &policy["podSelector"]["matchLabels"],
        &cluster.get("service/larder")["spec"]["selector"],
    ];
    let pod = cluster.create_pod(GATE);
    assert_eq!(selectors.map(|it| cluster.count_pods(it)), [1, 1, 1, 0]);
    cluster.create_pod("deployment/larder");
    assert_eq!(selectors.map(|it| cluster.count_pods(it)), [1; 4]);

    let tcp = |port| json!([{"port": port, "protocol": "TCP"}]);
    let ingress = json!([
        {"ports": tcp(5000), "from": mesh}, {"ports": tcp(7871), "from": [{"namespaceSelector": {}}]},
    ]);
    assert_eq!((&policy["ingress"], &policy["egress"]), (&ingress, &dns));
    assert_eq!(policy["policyTypes"], json!(["Ingress", "Egress"]));
    assert_eq!(service["sessionAffinity"], "ClientIP");
    assert_eq!(deployment["replicas"], 2);
    assert_eq!(deployment["strategy"]["rollingUpdate"]["maxUnavailable"], 0);
    assert_eq!(pod.container(CONTAINER)["lifecycle"]["preStop"]["sleep"]["seconds"], 5);
    assert_eq!(pod.spec["nodeSelector"], values["gate"]["nodeSelector"]);
    assert_eq!(deployment["template"]["spec"]["tolerations"], values["tolerations"]);
    let spread = items(&pod.spec["topologySpreadConstraints"]).iter();
    let spread: Vec<_> = spread.map(|it| text(it, "topologyKey")).collect();
    assert_eq!(spread, ["kubernetes.io/hostname", "topology.kubernetes.io/zone"]);
}
