//! Installs the chart's controller, and checks its permissions and its webhook's configuration.

use std::{collections::BTreeSet, sync::Arc};

use larder_testkit::unbase64;
use tokio_rustls::rustls::{
    RootCertStore,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    sign::CertifiedKey,
};

use super::*;

const GATE: &str = "deployment/larder-gate";
const WEBHOOKS: &str = "validatingwebhookconfiguration/larder.team";
const PLUGIN_RESOURCES: [&str; 4] = [
    "envoyextensionpolicies.gateway.envoyproxy.io",
    "trafficextensions.extensions.istio.io",
    "wasmplugins.extensions.higress.io",
    "wasmplugins.extensions.istio.io",
];

fn values(mut controller: Value) -> String {
    controller["enabled"] = json!(true);
    json!({"gate": {"enabled": true, "anonymous": true}, "controller": controller}).to_string()
}

fn controller_section(cluster: &Cluster) -> Value {
    yaml(text(&cluster.get("configmap/larder-gate")["data"], "larder.yaml"))["controller"].take()
}

/// Spells out RBAC's or a webhook's rules, as `VERB RESOURCE.GROUP NAMES`.
fn spell_out(rules: &Value, verbs: &str) -> BTreeSet<String> {
    let mut spelled = BTreeSet::new();
    for rule in items(rules) {
        let list = |key: &str| items(&rule[key]).iter().map(|it| it.as_str().unwrap());
        let names = list("resourceNames").collect::<Vec<_>>().join(",");
        for verb in list(verbs) {
            for group in list("apiGroups") {
                let lines = list("resources").map(|it| format!("{verb} {it}.{group} {names}"));
                spelled.extend(lines.map(|line| line.trim_end_matches([' ', '.']).to_owned()));
            }
        }
    }
    spelled
}

fn each_of(verbs: &[&str], resources: &[&str]) -> BTreeSet<String> {
    verbs.iter().flat_map(|verb| resources.iter().map(move |it| format!("{verb} {it}"))).collect()
}

/// What the API server lets an account of `team` do in `namespace`, beyond what all accounts may.
fn rights(cluster: &Cluster, account: &str, namespace: &str) -> BTreeSet<String> {
    let review = json!({
        "apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview",
        "spec": {"namespace": namespace},
    });
    cluster.home.write("review.json", review.to_string());
    let [own, common] = [account, "nobody"].map(|account| {
        let ask = format!(
            "kubectl create --raw /apis/authorization.k8s.io/v1/selfsubjectrulesreviews \
             -f review.json --as system:serviceaccount:team:{account}"
        );
        spell_out(&yaml(&cluster.run(&ask).exits(0).stdout)["status"]["resourceRules"], "verbs")
    });
    &own - &common
}

#[track_caller]
fn await_rights(cluster: &Cluster, namespace: &str, expected: &BTreeSet<String>) {
    eventually(&format!("the rights in {namespace} are {expected:?}"), || {
        (rights(cluster, "larder-gate", namespace) == *expected).then_some(())
    });
}

#[test]
#[ignore = "needs Helm and kube-apiserver: run scripts/test"]
fn the_controller_alone_gets_just_its_rights_in_just_the_watched_namespaces() {
    let cluster = Cluster::start();
    cluster.run("kubectl create namespace shop").exits(0);
    let targets = ["gateways", "httproutes", "grpcroutes"]
        .map(|resource| format!("{resource}.gateway.networking.k8s.io"));
    let watching = [
        each_of(&["list", "watch", "patch"], &PLUGIN_RESOURCES),
        each_of(&["get", "list", "watch"], &["secrets", "configmaps"]),
        each_of(&["create"], &["events"]),
        each_of(&["list", "patch"], &targets.each_ref().map(String::as_str)),
    ];
    let watching: BTreeSet<_> = watching.into_iter().flatten().collect();
    let leading = &each_of(&["create"], &["leases.coordination.k8s.io"])
        | &each_of(&["get", "update"], &["leases.coordination.k8s.io larder"]);
    let (both, none) = (&watching | &leading, BTreeSet::new());

    for (listed, watched, [in_team, in_shop, elsewhere]) in [
        (json!([]), json!(["team"]), [&both, &none, &none]),
        (json!(["*"]), json!(["*"]), [&both, &watching, &watching]),
        (json!(["shop"]), json!(["shop"]), [&leading, &watching, &none]),
    ] {
        cluster.install(&values(json!({"namespaces": listed})), "");
        await_rights(&cluster, "team", in_team);
        await_rights(&cluster, "shop", in_shop);
        await_rights(&cluster, "default", elsewhere);
        assert_eq!(rights(&cluster, "larder", "team"), none);

        let section = controller_section(&cluster);
        assert_eq!((&section["namespaces"], text(&section, "leaseName")), (&watched, "larder"));
        let selector = &cluster.get(WEBHOOKS)["webhooks"][0]["namespaceSelector"];
        let listed =
            json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": watched});
        let is_all = watched[0] == "*";
        assert_eq!(
            *selector,
            if is_all { json!({}) } else { json!({"matchExpressions": [listed]}) }
        );
    }
    let pod = cluster.create_pod(GATE);
    assert!(has_token(&pod, "larder-gate") && pod.spec["serviceAccountName"] == "larder-gate");
    assert!(!has_token(&cluster.create_pod("deployment/larder"), "larder"));

    cluster.install(&values(json!({"webhook": {"enabled": false}})), "");
    assert_eq!(controller_section(&cluster).get("webhook"), None);
    assert!(!cluster.get("deployments,services,networkpolicies").to_string().contains("7843"));
    let cluster_wide = "clusterroles,validatingwebhookconfigurations";
    let cluster_wide = cluster.get(&format!("{cluster_wide} -l app.kubernetes.io/name=larder"));
    assert_eq!(cluster_wide["items"], json!([]));
}

/// Checks that the API server would reach, trust and be let in by a new pod. Returns how it calls.
#[track_caller]
fn assert_webhook_fits_its_pod(cluster: &Cluster) -> Value {
    let client = cluster.get(WEBHOOKS)["webhooks"][0]["clientConfig"].take();
    let (pod, section) = (cluster.create_pod(GATE), &controller_section(cluster)["webhook"]);
    let [certificate, key, token] = ["certFile", "keyFile", "tokenFile"]
        .map(|file| pod.read("larder-gate", text(section, file)));
    assert_eq!(client["service"]["path"], format!("/validate/{token}"));
    assert!(token.len() >= 16 && token.chars().all(|it| it.is_ascii_alphanumeric()), "{token}");

    let [name, namespace] = ["name", "namespace"].map(|key| text(&client["service"], key));
    let service = &cluster.get(&format!("service/{name} -n {namespace}"))["spec"];
    assert_eq!(service["ports"][0]["port"], client["service"]["port"]);
    assert_eq!(service["selector"], cluster.get(GATE)["spec"]["selector"]["matchLabels"]);
    assert_eq!(section["listen"], "0.0.0.0:7843");
    assert_eq!(pod.address(&service["ports"][0]["targetPort"]), pod.address(&json!(7843)));

    let provider = Arc::new(aws_lc_rs::default_provider());
    let certificate = CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap();
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap();
    CertifiedKey::from_der(vec![certificate.clone()], key, &provider).unwrap();
    let mut roots = RootCertStore::empty();
    roots
        .add(CertificateDer::from_pem_slice(&unbase64(text(&client, "caBundle"))).unwrap())
        .unwrap();
    let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider);
    let (verifier, host) = (verifier.build().unwrap(), format!("{name}.{namespace}.svc"));
    let host = host.try_into().unwrap();
    verifier.verify_server_cert(&certificate, &[], &host, &[], UnixTime::now()).unwrap();
    client
}

#[test]
#[ignore = "needs Helm and kube-apiserver: run scripts/test"]
fn the_webhooks_certificate_and_token_outlast_upgrades_until_their_secret_is_deleted() {
    let (cluster, values) = (Cluster::start(), values(json!({})));
    cluster.install(&values, "");
    let first = assert_webhook_fits_its_pod(&cluster);
    let webhook = &cluster.get(WEBHOOKS)["webhooks"][0];
    let reviewed = spell_out(&webhook["rules"], "operations");
    assert_eq!(reviewed, each_of(&["CREATE", "UPDATE"], &PLUGIN_RESOURCES));
    assert!(items(&webhook["rules"]).iter().all(|rule| rule["apiVersions"] == json!(["*"])));
    assert_eq!((text(webhook, "failurePolicy"), text(webhook, "sideEffects")), ("Ignore", "None"));
    assert_eq!(webhook["timeoutSeconds"], 10);
    let policy = cluster.get("networkpolicy/larder-gate");
    assert_eq!(policy["spec"]["ingress"][2], json!({"ports": [{"port": 7843, "protocol": "TCP"}]}));

    cluster.install(&values, "--set config.logLevel=debug");
    assert_eq!(assert_webhook_fits_its_pod(&cluster), first);

    let template = cluster.get(GATE)["spec"]["template"].take();
    cluster.run("kubectl delete secret larder-webhook").exits(0);
    cluster.install(&values, "--set config.logLevel=debug");
    let renewed = assert_webhook_fits_its_pod(&cluster);
    assert!(renewed["caBundle"] != first["caBundle"] && renewed["service"] != first["service"]);
    assert_eq!(cluster.get(GATE)["spec"]["template"], template);
}

#[test]
#[ignore = "needs Helm and kube-apiserver: run scripts/test"]
fn a_rendering_without_the_cluster_works_and_repeats_with_ones_own_certificate() {
    let (cluster, authority) = (Cluster::start(), Identity::authority());
    let server = authority.issue("larder-webhook.team.svc", |_| {});
    let keys = vec![("tls.crt", server.pem()), ("tls.key", server.key.serialize_pem())];
    cluster.node.api.apply("own", &keys);
    let apply = |webhook: &Value| {
        let values = values(json!({"webhook": webhook}));
        let rendered = rendering::template(&cluster.home, &values).exits(0).stdout;
        cluster.home.write("rendered.yaml", &rendered);
        cluster.run("kubectl apply -f rendered.yaml").exits(0);
        assert_webhook_fits_its_pod(&cluster);
        rendered
    };
    apply(&json!({}));
    let own = json!({"tlsSecret": "own", "caBundle": authority.pem(), "token": "0123456789abcdef"});
    assert_eq!(apply(&own), apply(&own));

    let injected = json!({"cert-manager.io/inject-ca-from": "team/own"});
    let values = values(json!({"webhook": {"tlsSecret": "own", "annotations": injected}}));
    let rendered = rendering::template(&cluster.home, &values).exits(0).stdout;
    assert!(rendered.contains(&injected.to_string()) && !rendered.contains("caBundle"));
}

#[test]
#[ignore = "needs Helm, kube-apiserver and bubblewrap: run scripts/test"]
fn the_installed_controller_follows_a_tag_with_the_charts_rights() {
    let cluster = Cluster::start();
    let (api, registry) = (&cluster.node.api, cluster.registry(Auth::Basic));
    api.install(larder_testkit::real::ISTIO);
    api.apply("pull", &pull_keys(&registry.host(), PASSWORD));
    // The API server could not reach the webhook's Service here.
    let mut values = yaml(&values(json!({"webhook": {"enabled": false}})));
    values["config"] = json!({"registries": {registry.host(): {}}});
    cluster.install(&values.to_string(), "");
    let pod = cluster.start_pod(GATE);

    let annotations = json!({"wasm-larder/source": registry.oci("team/auth:v1")});
    let url = format!("oci://{}/team/auth:current", registry.host());
    let spec = json!({"url": url, "imagePullPolicy": "Always", "imagePullSecret": "pull"});
    assert_eq!(api.submit(larder_testkit::real::ISTIO, "team/auth", annotations, spec).status, 201);
    eventually("kubectl shows the Events", || {
        let described = cluster.run("kubectl describe wasmplugin auth").exits(0).stdout;
        (described.contains("ReleasePromoted") && described.contains("PluginReady")).then_some(())
    });
    let login = [("authorization", &*larder_testkit::basic(PASSWORD))];
    assert_eq!(
        crate::gate::pull(&pod.address(&json!(7880)), "team/auth", "current", &login).ok(),
        Some(plugin("v1"))
    );
    eventually("every watch is allowed", || {
        pod.get("larder-metrics", "/metrics")
            .text()
            .contains("larder_controller_watch_up 1")
            .then_some(())
    });
}
