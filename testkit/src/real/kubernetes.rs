//! Runs a real Kubernetes API server.

use std::{fs, path::PathBuf, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::free_port;
use crate::{
    certs::Identity,
    client, eventually,
    process::Process,
    secrets::{self, Keys},
    server::Response,
};

const ADMIN_TOKEN: &str = "admin-token";
/// Logs each request of a service account once.
const AUDIT_POLICY: &str = "\
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [ResponseStarted, ResponseComplete]
rules: [{level: Metadata, userGroups: ['system:serviceaccounts']}]
";
const SECRETS: &str = "/api/v1/namespaces/team/secrets";
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1/namespaces/team";

/// kube-apiserver on etcd, with RBAC, the namespace `team` and its service account `larder`.
pub struct ApiServer {
    server: Option<Process>,
    _etcd: Process,
    pub(super) port: u16,
    etcd_url: String,
    pub(super) authority: Identity,
    dir: TempDir,
}

impl ApiServer {
    pub fn start() -> Self {
        let (dir, authority) = (TempDir::new().unwrap(), Identity::authority());
        let server = authority.for_loopback();
        for (name, text) in [
            ("ca.crt", authority.pem()),
            ("tls.crt", server.pem()),
            ("tls.key", server.key.serialize_pem()),
            ("tls.pub", server.key.public_key_pem()),
            ("audit.yaml", AUDIT_POLICY.into()),
            ("tokens.csv", format!("{ADMIN_TOKEN},admin,1,system:masters\n")),
        ] {
            fs::write(dir.path().join(name), text).unwrap();
        }
        let [etcd_url, peer] = [(); 2].map(|()| format!("http://127.0.0.1:{}", free_port()));
        let flags = format!(
            "--data-dir etcd --listen-client-urls {etcd_url} --advertise-client-urls {etcd_url} --listen-peer-urls {peer} \
             --initial-advertise-peer-urls {peer} --initial-cluster default={peer}"
        );
        let etcd =
            Process::spawn(Command::new("etcd").args(flags.split_whitespace()).current_dir(&dir));
        let mut api =
            Self { server: None, _etcd: etcd, port: free_port(), etcd_url, authority, dir };
        api.resume();
        api.create("/api/v1/namespaces", json!({"metadata": {"name": "team"}}));
        api.create(
            "/api/v1/namespaces/team/serviceaccounts",
            json!({"metadata": {"name": "larder"}}),
        );
        api
    }

    /// Kills the API server. etcd keeps the objects.
    pub fn stop(&mut self) {
        self.server = None;
    }

    pub fn resume(&mut self) {
        let flags = format!(
            "--etcd-servers {} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port {} \
             --endpoint-reconciler-type none --authorization-mode RBAC --token-auth-file tokens.csv \
             --tls-cert-file tls.crt --tls-private-key-file tls.key --service-account-issuer https://127.0.0.1 \
             --audit-policy-file audit.yaml --audit-log-path audit.log \
             --service-account-key-file tls.pub --service-account-signing-key-file tls.key",
            self.etcd_url, self.port
        );
        let mut server = Process::spawn(
            Command::new("kube-apiserver").args(flags.split_whitespace()).current_dir(&self.dir),
        );
        server.await_line("Serving securely");
        self.server = Some(server);
        eventually("the API server is ready", || {
            (self.send("GET", "/readyz", &Value::Null).status == 200).then_some(())
        });
    }

    /// Runs `change` while the API server answers on another port, unseen by its clients.
    pub fn while_unreachable(&mut self, change: impl FnOnce(&Self)) {
        let port = std::mem::replace(&mut self.port, free_port());
        self.resume();
        change(self);
        self.stop();
        self.port = port;
    }

    /// A kubeconfig with a token of the service account.
    pub fn kubeconfig(&self) -> PathBuf {
        self.kubeconfig_with("kubeconfig", &self.token("larder"))
    }

    pub fn admin_kubeconfig(&self) -> PathBuf {
        self.kubeconfig_with("admin", ADMIN_TOKEN)
    }

    pub(super) fn token(&self, account: &str) -> String {
        let tokens = format!("/api/v1/namespaces/team/serviceaccounts/{account}/token");
        self.create(&tokens, json!({"spec": {}}))["status"]["token"].as_str().unwrap().into()
    }

    fn kubeconfig_with(&self, name: &str, token: &str) -> PathBuf {
        let (server, authority) =
            (format!("https://127.0.0.1:{}", self.port), self.dir.path().join("ca.crt"));
        let path = self.dir.path().join(name);
        fs::write(&path, secrets::kubeconfig(&server, Some(&authority), token)).unwrap();
        path
    }

    /// Lets the service account list and watch these Secrets, or all if there are none.
    pub fn grant(&self, names: &[&str]) {
        let rule = json!({"apiGroups": [""], "resources": ["secrets"], "verbs": ["list", "watch"], "resourceNames": names});
        self.create(
            &format!("{RBAC}/roles"),
            json!({"metadata": {"name": "larder"}, "rules": [rule]}),
        );
        let binding = json!({
            "metadata": {"name": "larder"},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "larder"},
            "subjects": [{"kind": "ServiceAccount", "name": "larder", "namespace": "team"}],
        });
        self.create(&format!("{RBAC}/rolebindings"), binding);
    }

    /// The verb and the resource of each request that service accounts have made, such as
    /// `get secrets`. Discovery has no resource.
    pub fn requests(&self) -> Vec<String> {
        let log = fs::read_to_string(self.dir.path().join("audit.log")).unwrap_or_default();
        let events = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        events
            .map(|it| format!("{} {}", text(&it["verb"]), text(&it["objectRef"]["resource"])))
            .collect()
    }

    /// Creates or replaces a Secret.
    #[track_caller]
    pub fn apply(&self, name: &str, keys: &Keys) {
        let secret = secrets::object(name, keys);
        if self.send("PUT", &format!("{SECRETS}/{name}"), &secret).status != 200 {
            self.create(SECRETS, secret);
        }
    }

    pub fn delete(&self, name: &str) {
        assert_eq!(self.send("DELETE", &format!("{SECRETS}/{name}"), &json!({})).status, 200);
    }

    #[track_caller]
    pub fn create(&self, collection: &str, object: Value) -> Value {
        let reply = self.send("POST", collection, &object);
        assert_eq!(reply.status, 201, "{}", reply.text());
        reply.json()
    }

    pub fn send(&self, method: &str, path: &str, body: &Value) -> Response {
        let body = body.to_string();
        let format = if method == "PATCH" { "merge-patch+json" } else { "json" };
        // HTTP/1.0, so that the answer is not chunked.
        let request = format!(
            "{method} {path} HTTP/1.0\r\nauthorization: Bearer {ADMIN_TOKEN}\r\n\
             content-type: application/{format}\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        client::send_over_tls(self.port, &self.authority, &request).unwrap()
    }
}
