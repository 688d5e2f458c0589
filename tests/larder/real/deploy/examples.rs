//! Runs each example under `deploy/`, with only its host names changed.

use larder_testkit::{
    USER, files,
    secrets::script,
    server::Server,
    signing::{Key, SignatureFormat},
};

use super::*;

const DEPLOYMENT: &str = "deployment/larder";

fn example(name: &str, registry: &Registry) -> String {
    read(&format!("deploy/helm/larder/examples/{name}.yaml"))
        .replace("111122223333.dkr.ecr.eu-west-1.amazonaws.com", "registry.example")
        .replace("registry.example", &registry.host())
}

/// Copies a folder of `deploy/` to the operator's home.
fn copy(home: &Home, folder: &str, registry: &Registry) {
    let deploy = project("deploy");
    for file in files(&deploy.join(folder)) {
        let contents = fs::read(&file).unwrap();
        let contents =
            String::from_utf8_lossy(&contents).replace("registry.example", &registry.host());
        home.write(file.strip_prefix(&deploy).unwrap().to_str().unwrap(), contents);
    }
}

#[test]
#[ignore = "needs Helm, kube-apiserver, bubblewrap and Envoy: run scripts/test"]
fn a_signed_plugin_from_a_private_registry_filters_requests_to_an_upstream() {
    let (cluster, key) = (Cluster::start(), Key::ecdsa());
    let (registry, app) =
        (cluster.registry(Auth::Bearer), Server::start(|_| Response::new(200, "app")));
    registry.push("team/auth:v2", &plugin("unsigned"));
    key.sign(&registry, "team/auth:v1", SignatureFormat::Legacy);
    cluster.home.write("cosign.pub", key.pem());
    cluster.node.api.apply("pull", &pull_keys(&registry.host(), PASSWORD));
    let values = example("private-registry", &registry)
        .replace("app.example, port_value: 8080", &app.host().replace(':', ", port_value: "));
    cluster.install(&values, r"--set-file files.cosign\.pub=cosign.pub");

    let pod = cluster.start_pod(DEPLOYMENT);
    assert_eq!((running_label(&pod).as_str(), pod.get("http", "/").text().as_str()), ("v1", "app"));
}

#[test]
#[ignore = "needs Helm, kube-apiserver, bubblewrap and Envoy: run scripts/test"]
fn a_seed_in_the_image_starts_a_pod_during_an_outage() {
    let cluster = Cluster::start();
    let registry = cluster.registry(Auth::None);
    let mut warm = cluster.home.larder(&format!("warm {}", registry.oci("team/auth:v1")));
    warm.env("SSL_CERT_FILE", cluster.node.in_image("/etc/ssl/certs/ca-certificates.crt"));
    run(warm.arg("--cache-dir").arg(cluster.node.in_image("/opt/larder/seed")));
    registry.push("team/auth:v2", &plugin("v2"));
    start_outage(&registry);
    cluster.install(&example("seed", &registry), "");

    let pod = cluster.start_pod(DEPLOYMENT);
    assert_eq!(running_label(&pod), "v1");
    registry.stop_tampering();
    eventually("the wanted release", || (running_label(&pod) == "v2").then_some(()));
}

#[test]
#[ignore = "needs Helm, kube-apiserver, bubblewrap and Envoy: run scripts/test"]
fn a_mirror_with_its_own_ca_is_used_instead_of_the_registry() {
    let (cluster, authority) = (Cluster::start(), Identity::authority());
    let registry = cluster.registry(Auth::None);
    let mirror = Registry::start_with(Auth::None, Some(&authority.for_loopback()));
    mirror.push("team/auth:stable", &plugin("mirrored"));
    cluster.node.api.apply("mirror-ca", &vec![("ca.crt", authority.pem())]);
    cluster.install(&example("mirror", &registry).replace("mirror.example", &mirror.host()), "");

    assert_eq!(running_label(&cluster.start_pod(DEPLOYMENT)), "mirrored");
    assert_eq!(registry.count(""), 0);
}

#[test]
#[ignore = "needs Helm, kube-apiserver, bubblewrap and Envoy: run scripts/test"]
fn a_provider_plugin_in_the_image_gives_the_login() {
    let cluster = Cluster::start();
    let registry = cluster.registry(Auth::Basic);
    let answer = json!({
        "apiVersion": "credentialprovider.kubelet.k8s.io/v1", "kind": "CredentialProviderResponse",
        "cacheKeyType": "Registry", "auth": {registry.host(): {"username": USER, "password": PASSWORD}},
    });
    let provider = cluster.node.in_image("/opt/larder/providers/ecr-credential-provider");
    script(&provider, &format!("echo '{answer}'"));
    // The real one is a static binary.
    run(Command::new("install").args(["-D", "/bin/sh"]).arg(cluster.node.in_image("/bin/sh")));
    cluster.install(&example("ecr", &registry), "");

    assert_eq!(running_label(&cluster.start_pod(DEPLOYMENT)), "v1");
    assert!(cluster.get("serviceaccount/larder")["metadata"]["annotations"]["eks.amazonaws.com/role-arn"].is_string());
}

#[test]
#[ignore = "needs Helm, kube-apiserver, bubblewrap and Envoy: run scripts/test"]
fn a_users_own_chart_can_include_the_sidecar_or_the_init_container() {
    let cluster = Cluster::start();
    let registry = cluster.registry(Auth::Basic);
    cluster.node.api.apply("pull", &pull_keys(&registry.host(), PASSWORD));
    copy(&cluster.home, "helm", &registry);
    cluster.run("helm dependency update --skip-refresh helm/own-chart").exits(0);
    for mode in ["sidecar", "init"] {
        cluster
            .run(&format!("helm install {mode} helm/own-chart --set larder.mode={mode}"))
            .exits(0);
        assert_eq!(running_label(&cluster.start_pod(&format!("deployment/{mode}"))), "v1");
    }
    assert_eq!(items(&cluster.get("deployments")["items"]).len(), 2);
}

#[test]
#[ignore = "needs kubectl, kube-apiserver, bubblewrap and Envoy: run scripts/test"]
fn the_kustomize_component_adds_the_charts_sidecar_to_a_deployment() {
    let cluster = Cluster::start();
    let registry = cluster.registry(Auth::Basic);
    registry.push("team/auth:v2", &plugin("v2"));
    cluster.node.api.apply("larder-pull", &pull_keys(&registry.host(), PASSWORD));
    copy(&cluster.home, "kustomize", &registry);
    cluster.run("kubectl apply -k kustomize/example").exits(0);
    let mut pod = cluster.start_pod("deployment/gateway");
    assert_eq!(running_label(&pod), "v1");

    let config = "kustomize/example/larder.yaml";
    cluster.home.write(
        config,
        fs::read_to_string(cluster.home.path(config)).unwrap().replace(":v1", ":v2"),
    );
    cluster.run("kubectl apply -k kustomize/example").exits(0);
    assert_eq!(cluster.get("deployment/gateway")["metadata"]["generation"], 1);
    pod.sync_volumes();
    eventually("the upgrade", || (running_label(&pod) == "v2").then_some(()));

    cluster.install("fullnameOverride: chart", "");
    let of_chart = cluster.create_pod("deployment/chart");
    for (field, value) in of_chart.container("larder").as_object().unwrap() {
        if !["image", "env", "volumeMounts", "lifecycle"].contains(&field.as_str()) {
            assert_eq!(pod.container("larder")[field], *value, "{field}");
        }
    }
}

#[test]
#[ignore = "needs kubectl: run scripts/test"]
fn the_kustomize_component_puts_the_sidecar_after_other_init_containers() {
    let (home, registry) = Home::with_registry(Auth::None);
    copy(&home, "kustomize", &registry);
    let others = "      initContainers: [{name: a, image: a}, {name: z, image: z}]\n";
    let deployment = read("deploy/kustomize/example/gateway.yaml") + others;
    home.write("kustomize/example/gateway.yaml", deployment);
    let built = run(home.command("kubectl").args(["kustomize", "kustomize/example"]));
    let deployment =
        built.split("\n---\n").map(yaml).find(|it| it["kind"] == "Deployment").unwrap();
    let containers = items(&deployment["spec"]["template"]["spec"]["initContainers"]);
    assert!(containers.iter().map(|it| text(it, "name")).eq(["a", "z", "larder"]), "{built}");
}
