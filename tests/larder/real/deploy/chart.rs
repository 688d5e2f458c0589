//! Installs the Helm chart, and runs its pods.

use larder_testkit::client::keeps_alive;

use super::*;
use crate::plugins::broken;

const DEPLOYMENT: &str = "deployment/larder";

fn declaring(url: &str, more: &str) -> String {
    format!("config: {{plugins: [{{name: auth, url: '{url}', {more}}}]}}\n")
}

#[test]
#[ignore = "needs Helm, kube-apiserver, bubblewrap and Envoy: run scripts/test"]
fn the_defaults_give_a_restricted_pod_with_no_access_to_the_cluster() {
    let cluster = Cluster::start();
    cluster.install("", "");
    assert_eq!(cluster.get("roles,rolebindings")["items"], json!([]));
    let pod = cluster.start_pod(DEPLOYMENT);
    for container in ["larder", "envoy"] {
        assert!(!has_token(&pod, container));
        assert_eq!(pod.container(container)["securityContext"]["readOnlyRootFilesystem"], true);
    }

    let (service, template) =
        (cluster.get("service/larder"), &cluster.get(DEPLOYMENT)["spec"]["template"]["metadata"]);
    assert_eq!(pod.get(service["spec"]["ports"][0]["targetPort"].clone(), "/").status, 200);
    let selector = service["spec"]["selector"].as_object().unwrap();
    assert!(selector.iter().all(|(label, value)| template["labels"][label] == *value));
    let annotation = |name| text(&template["annotations"], &format!("prometheus.io/{name}"));
    let metrics = pod.get(annotation("port").parse::<u16>().unwrap(), annotation("path"));
    assert!(metrics.text().contains("larder_build_info"));
    assert_eq!(pod.get("envoy-status", "/config_dump").status, 404);
}

#[test]
#[ignore = "needs Helm, kube-apiserver, bubblewrap, Distribution and Envoy: run scripts/test"]
fn a_pod_waits_for_its_plugin_follows_upgrades_and_survives_an_outage() {
    let (cluster, registry) = (Cluster::start(), Distribution::start(Protection::TokensOverTls));
    cluster.trust(&registry.authority);
    let [v1, v2] = ["v1", "v2"].map(|tag| {
        let url = format!("{}/team/auth:{tag}", registry.host);
        let push = format!("oras push --plain-http=false {url} a.wasm");
        registry.client(&push, &[("a.wasm", &plugin(tag))]);
        declaring(&url, "imagePullSecret: pull") + "secrets: {watched: [pull]}"
    });
    cluster.install(&v1, "");
    for (what, answer) in
        [("watch secret/pull", 0), ("watch secret/other", 1), ("list secrets", 1), ("list pods", 1)]
    {
        let account = "system:serviceaccount:team:larder";
        // The API server takes a moment to put a new Role in force.
        eventually(&format!("{what} gives {answer}"), || {
            let asked = cluster.run(&format!("kubectl auth can-i {what} --as {account}"));
            (asked.status == answer).then_some(())
        });
    }

    let mut pod = cluster.create_pod(DEPLOYMENT);
    assert!(has_token(&pod, "larder") && !has_token(&pod, "envoy"));
    pod.launch("larder");
    pod.process("larder").await_line("access_denied");
    let probes = ["startupProbe", "livenessProbe"].map(|kind| pod.probe("larder", kind));
    assert_eq!(probes, [Some(503), Some(200)]);
    cluster.node.api.apply("pull", &pull_keys(&registry.host, PASSWORD));
    pod.start();
    assert_eq!(running_label(&pod), "v1");
    let status = yaml(&run(&mut pod.exec("larder", &["status", "--json"])));
    assert_eq!((text(&status, "state"), text(&status, "verdict")), ("ready", "pass"));

    let template = || cluster.get(DEPLOYMENT)["spec"]["template"].clone();
    let before = template();
    cluster.install(&v2, "");
    assert_eq!(template(), before);
    pod.sync_volumes();
    eventually("the upgrade", || (running_label(&pod) == "v2").then_some(()));
    cluster.install(&v2, "--set config.logLevel=debug");
    assert_ne!(template(), before);

    drop(registry);
    pod.stop("larder", "KILL");
    assert_eq!(running_label(&pod), "v2");
    pod.stop("envoy", "KILL");
    pod.start();
    assert_eq!(running_label(&pod), "v2");

    let address = pod.address(&json!("http"));
    assert!(keeps_alive(&address));
    pod.pre_stop("larder");
    eventually("Envoy drains", || (!keeps_alive(&address)).then_some(()));
    assert!((0..20).all(|_| !keeps_alive(&address)) && running_label(&pod) == "v2");
    assert!(["envoy", "larder"].iter().all(|name| pod.stop(name, "TERM").success()));
}

#[test]
#[ignore = "needs Helm and kube-apiserver: run scripts/test"]
fn extra_values_appear_in_the_pod_and_the_service() {
    let cluster = Cluster::start();
    let values = json!({
        "initContainers": [{"name": "before", "image": "a"}], "extraContainers": [{"name": "beside", "image": "b"}],
        "podSecurityContext": {"fsGroup": 7}, "lifecycle": {"preStop": {"sleep": {"seconds": 1}}},
        "envoy": {"args": ["--log-level", "warn"]},
        "service": {"type": "NodePort", "externalTrafficPolicy": "Local", "extraPorts": [{"name": "https", "port": 443}]},
    });
    cluster.install(&values.to_string(), "");
    let pod = &cluster.get(DEPLOYMENT)["spec"]["template"]["spec"];
    let service = &cluster.get("service/larder")["spec"];
    let names = |list: &Value| items(list).iter().map(|it| it["name"].clone()).collect::<Vec<_>>();
    assert_eq!(names(&pod["initContainers"]), ["before", "larder"]);
    assert_eq!(names(&pod["containers"]), ["envoy", "beside"]);
    assert_eq!(names(&service["ports"]), ["http", "https"]);
    assert_eq!(service["externalTrafficPolicy"], "Local");
    assert_eq!(pod["securityContext"], values["podSecurityContext"]);
    assert_eq!(pod["initContainers"][1]["lifecycle"], values["lifecycle"]);
    assert!(items(&pod["containers"][0]["args"]).ends_with(items(&values["envoy"]["args"])));
}

#[test]
#[ignore = "needs Helm, kube-apiserver, bubblewrap and Envoy: run scripts/test"]
fn xds_can_use_a_socket_that_no_other_container_mounts() {
    let cluster = Cluster::start();
    let registry = cluster.registry(Auth::None);
    let values = declaring(&registry.oci("team/auth:v1"), "");
    cluster.install(&values, "--set config.envoy.xdsListen=unix:/var/cache/larder/xds.sock");
    assert_eq!(running_label(&cluster.start_pod(DEPLOYMENT)), "v1");
}

#[test]
#[ignore = "needs Helm, kube-apiserver, bubblewrap and Envoy: run scripts/test"]
fn an_init_container_holds_the_pod_back_until_it_has_written_the_files() {
    let cluster = Cluster::start();
    let registry = cluster.registry(Auth::Basic);
    let values = declaring(&registry.oci("team/auth:v1"), "") + "secrets: {mounted: [pull]}";
    cluster.install(&values, "--set mode=init");
    assert_eq!(cluster.get("roles")["items"], json!([]));

    let mut pod = cluster.create_pod(DEPLOYMENT);
    pod.launch("larder");
    assert_eq!(pod.process("larder").wait().code(), Some(1));
    cluster.node.api.apply("pull", &pull_keys(&registry.host(), PASSWORD));
    pod.sync_volumes();
    pod.launch("larder");
    pod.start();
    assert_eq!(running_label(&pod), "v1");

    let before = cluster.get(DEPLOYMENT)["spec"]["template"].clone();
    cluster.install(&values.replace(":v1", ":v2"), "--set mode=init");
    assert_ne!(cluster.get(DEPLOYMENT)["spec"]["template"], before);
}

#[test]
#[ignore = "needs Helm, kube-apiserver, bubblewrap and Envoy: run scripts/test"]
fn a_daemon_set_lets_new_pods_start_in_an_outage_even_after_a_bad_release() {
    let cluster = Cluster::start();
    let registry = cluster.registry(Auth::None);
    let (url, fallback) =
        (registry.push("team/auth:latest", &plugin("new")), registry.oci("team/auth:v1"));
    let values = declaring(&url, &format!("fallback: {{url: '{fallback}'}}"));
    cluster.install(&values, "--set nodeCache.enabled=true");
    cluster.enforce("baseline");
    for workload in ["daemonset/larder-node", DEPLOYMENT] {
        let refusal = Pod::create(&cluster.node, &cluster.get(workload)).err().unwrap();
        assert!(refusal.contains("hostPath"), "{refusal}");
    }
    cluster.enforce("privileged");
    let mut daemon = eventually("the level is in force", || {
        Pod::create(&cluster.node, &cluster.get("daemonset/larder-node")).ok()
    });
    daemon.start();

    start_outage(&registry);
    let pod = cluster.start_pod(DEPLOYMENT);
    assert_eq!(running_label(&pod), "new");
    let mut tamper = pod.exec("larder", &["remove", "--cache-dir", "/var/cache/larder-node", &url]);
    CommandOutput::from(tamper.output().unwrap()).exits(1).stderr_contains(&["Read-only"]);

    registry.stop_tampering();
    registry.push("team/auth:latest", &broken());
    run(&mut daemon.exec("larder-node", &["refresh", "auth"]));
    start_outage(&registry);
    assert_eq!(running_label(&cluster.start_pod(DEPLOYMENT)), "v1");
}

#[test]
#[ignore = "needs Helm, kube-apiserver, bubblewrap and Envoy: run scripts/test"]
fn the_pod_monitor_finds_both_containers_and_rules_and_dashboard_arrive_whole() {
    let cluster = Cluster::start();
    // The Prometheus Operator's own definitions would also check the fields.
    for kind in ["PodMonitor", "PrometheusRule"] {
        let plural = kind.to_lowercase() + "s";
        let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        let definition = json!({"metadata": {"name": format!("{plural}.monitoring.coreos.com")}, "spec": {
            "group": "monitoring.coreos.com", "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}],
        }});
        cluster
            .node
            .api
            .create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition);
        eventually(kind, || {
            (cluster.run(&format!("kubectl get {plural}")).status == 0).then_some(())
        });
    }
    cluster.install(
        "monitoring: {podMonitor: true, rules: true, dashboard: true, labels: {team: a}}",
        "",
    );

    let rules = cluster.get("prometheusrules -l team=a");
    assert_eq!(rules["items"][0]["spec"], yaml(&read("deploy/helm/larder/files/alerts.yaml")));
    let dashboards = cluster.get("configmaps -l grafana_dashboard=1");
    let dashboard = text(&dashboards["items"][0]["data"], "larder.json");
    assert_eq!(dashboard.trim(), read("deploy/helm/larder/files/dashboard.json").trim());

    let (pod, monitor) = (cluster.start_pod(DEPLOYMENT), cluster.get("podmonitor/larder"));
    assert_eq!(cluster.count_pods(&monitor["spec"]["selector"]["matchLabels"]), 1);
    let scrape =
        |endpoint: &Value| pod.get(endpoint["port"].clone(), text(endpoint, "path")).text();
    let scraped: String =
        items(&monitor["spec"]["podMetricsEndpoints"]).iter().map(scrape).collect();
    assert!(scraped.contains("larder_cache_bytes") && scraped.contains("envoy_server_live"));

    let values = "monitoring: {podMonitor: true}\ngate: {enabled: true, anonymous: true}\n";
    cluster.install(&(declaring("file:///missing.wasm", "") + values), "--set mode=init");
    let mut gate = cluster.create_pod("deployment/larder-gate");
    gate.launch("larder-gate");
    let monitor = &cluster.get("podmonitor/larder")["spec"];
    assert_eq!(cluster.count_pods(&monitor["selector"]["matchLabels"]), 2);
    let port = monitor["podMetricsEndpoints"][0]["port"].clone();
    assert!(gate.get(port, "/metrics").text().contains("larder_gate_up 1"));
}
