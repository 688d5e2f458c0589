//! Applies the files under `deploy/` to a real API server, and runs the pods that it has stored.

mod chart;
mod controller;
mod examples;
mod gate;
mod image;
mod monitoring;
mod packages;
mod rendering;
mod systemd;

use larder_testkit::{
    PASSWORD,
    certs::Identity,
    eventually, items,
    process::run,
    real::{Node, Pod},
    secrets::pull_keys,
    server::Response,
    wasm::plugin,
};
use serde_json::json;

use super::*;

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm/larder");

/// A cluster and its operator's home. The namespace enforces the restricted Pod Security level.
struct Cluster {
    node: Node,
    home: Home,
}

impl Cluster {
    fn start() -> Self {
        let cluster = Self { node: Node::start(env!("CARGO_BIN_EXE_larder")), home: Home::new("") };
        cluster.home.write(".kube/config", fs::read(cluster.node.api.admin_kubeconfig()).unwrap());
        cluster.enforce("restricted");
        // The chart must create its own service account.
        cluster.run("kubectl delete serviceaccount larder").exits(0);
        cluster
    }

    fn enforce(&self, level: &str) {
        let label = format!("pod-security.kubernetes.io/enforce={level}");
        self.run(&format!("kubectl label --overwrite namespace team {label}")).exits(0);
    }

    /// Makes an authority one of the image's roots.
    fn trust(&self, authority: &Identity) {
        let roots = self.node.in_image("/etc/ssl/certs/ca-certificates.crt");
        fs::write(&roots, fs::read_to_string(&roots).unwrap() + &authority.pem()).unwrap();
    }

    /// Starts a registry that the image trusts, with the plugin `team/auth:v1`.
    fn registry(&self, auth: Auth) -> Registry {
        let authority = Identity::authority();
        self.trust(&authority);
        let registry = Registry::start_with(auth, Some(&authority.for_loopback()));
        registry.push("team/auth:v1", &plugin("v1"));
        registry
    }

    fn run(&self, command_line: &str) -> CommandOutput {
        let (program, arguments) = command_line.split_once(' ').unwrap();
        self.home.command(program).args(arguments.split_whitespace()).output().unwrap().into()
    }

    /// Installs or upgrades the release `larder`.
    #[track_caller]
    fn install(&self, values: &str, flags: &str) {
        self.home.write("values.yaml", values);
        let mut helm = self.home.command("helm");
        helm.args(["upgrade", "--install", "larder", CHART, "-f", "values.yaml"]);
        let ran =
            CommandOutput::from(helm.args(flags.split_whitespace()).output().unwrap()).exits(0);
        assert!(!ran.stderr.contains("unknown field"), "{}", ran.stderr);
    }

    #[track_caller]
    fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.run(&format!("kubectl get -o json {what}")).exits(0).stdout)
            .unwrap()
    }

    /// Counts the pods that these labels select.
    #[track_caller]
    fn count_pods(&self, labels: &Value) -> usize {
        let labels = labels.as_object().unwrap().iter();
        let labels: Vec<_> =
            labels.map(|(label, value)| format!("{label}={}", value.as_str().unwrap())).collect();
        items(&self.get(&format!("pods -l {}", labels.join(",")))["items"]).len()
    }

    #[track_caller]
    fn create_pod(&self, workload: &str) -> Pod<'_> {
        Pod::create(&self.node, &self.get(workload)).unwrap()
    }

    #[track_caller]
    fn start_pod(&self, workload: &str) -> Pod<'_> {
        let mut pod = self.create_pod(workload);
        pod.start();
        pod
    }
}

/// The label of the plugin that a request passes.
#[track_caller]
fn running_label(pod: &Pod) -> String {
    let reply = pod.get("http", "/");
    assert_eq!(reply.status, 200, "{}", reply.text());
    reply.header("x-plugin").unwrap_or("none").to_owned()
}

fn has_token(pod: &Pod, container: &str) -> bool {
    pod.container(container)["volumeMounts"].to_string().contains("serviceaccount")
}

fn start_outage(registry: &Registry) {
    registry.tamper("", |_, _, _| Response::new(503, ""));
}
