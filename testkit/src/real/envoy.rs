//! Runs real Envoy, and builds configurations for it.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{client, process::Process, server::Response};

pub struct Envoy {
    pub process: Process,
    dir: TempDir,
}

impl Envoy {
    /// Moves the configuration's listener on port 10000 to a socket of its own.
    #[track_caller]
    pub fn start(config: &str) -> Self {
        Self::start_program("envoy", config)
    }

    /// Like [`start`](Self::start), with another release such as `envoy-1.36`.
    #[track_caller]
    pub fn start_program(program: &str, config: &str) -> Self {
        let mut envoy = Self::launch_program(program, config);
        envoy.process.await_line("starting workers");
        envoy
    }

    /// Like [`start`](Self::start), without waiting for the listener.
    #[track_caller]
    pub fn launch(config: &str) -> Self {
        Self::launch_program("envoy", config)
    }

    #[track_caller]
    fn launch_program(program: &str, config: &str) -> Self {
        assert!(config.contains(LISTENER));
        let dir = TempDir::new().unwrap();
        let pipe = format!("pipe: {{path: {}/envoy.sock}}", dir.path().display());
        let path = dir.path().join("envoy.yaml");
        fs::write(&path, config.replace(LISTENER, &pipe)).unwrap();
        Self { process: spawn(program, &path), dir }
    }

    /// A configuration that answers 200, with the output of `larder envoy-config` pasted in.
    pub fn around(pasted: &Value) -> String {
        let route = json!({"direct_response": {"status": 200, "body": {"inline_string": "ok"}}});
        with_listener(pasted, http(list(pasted, "http_filters"), route), Vec::new())
    }

    /// Like [`around`](Self::around), but Envoy passes TCP connections on to `port`.
    pub fn before_tcp_server(pasted: &Value, port: u16) -> String {
        let address = json!({"socket_address": {"address": "127.0.0.1", "port_value": port}});
        let endpoints = json!([{"lb_endpoints": [{"endpoint": {"address": address}}]}]);
        let cluster = json!({"name": "app", "load_assignment": {"cluster_name": "app", "endpoints": endpoints}});
        let proxy = filter(
            "network.tcp_proxy.v3.TcpProxy",
            json!({"stat_prefix": "any", "cluster": "app"}),
        );
        with_listener(pasted, proxy, vec![cluster])
    }

    /// Starts an Envoy that has only the output of `larder envoy-config`. Its control plane must
    /// make it listen on [`socket`](Self::socket).
    pub fn with_ads(pasted: &Value) -> Self {
        let dir = TempDir::new().unwrap();
        let config = json!({
            "node": pasted["node"], "dynamic_resources": pasted["dynamic_resources"],
            "static_resources": {"clusters": pasted["clusters"]},
        });
        fs::write(dir.path().join("envoy.json"), config.to_string()).unwrap();
        Self { process: spawn("envoy", &dir.path().join("envoy.json")), dir }
    }

    pub fn socket(&self) -> PathBuf {
        self.dir.path().join("envoy.sock")
    }

    pub fn address(&self) -> String {
        format!("unix:{}", self.socket().display())
    }

    #[track_caller]
    pub fn get(&self, target: &str) -> Response {
        crate::eventually("Envoy listens", || {
            client::send(&self.address(), "GET", target, &[]).ok()
        })
    }
}

fn with_listener(pasted: &Value, last_filter: Value, clusters: Vec<Value>) -> String {
    let filters = [list(pasted, "filters"), vec![last_filter]].concat();
    let listeners = json!([{"address": "HERE", "filter_chains": [{"filters": filters}]}]);
    let clusters = [list(pasted, "clusters"), clusters].concat();
    let resources = json!({"listeners": listeners, "clusters": clusters});
    let config = json!({"node": pasted["node"], "static_resources": resources});
    config.to_string().replace(r#""HERE""#, &format!(" {{{LISTENER}}}"))
}

fn list(pasted: &Value, key: &str) -> Vec<Value> {
    pasted[key].as_array().cloned().unwrap_or_default()
}

pub(super) fn filter(kind: &str, mut config: Value) -> Value {
    config["@type"] = format!("type.googleapis.com/envoy.extensions.filters.{kind}").into();
    json!({"name": kind, "typed_config": config})
}

/// An HTTP connection manager with one route for everything.
pub(crate) fn http(mut filters: Vec<Value>, mut route: Value) -> Value {
    route["match"] = json!({"prefix": "/"});
    filters.push(filter("http.router.v3.Router", json!({})));
    let config = json!({
        "stat_prefix": "any",
        "delayed_close_timeout": "0s",
        "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
        "http_filters": filters,
    });
    filter("network.http_connection_manager.v3.HttpConnectionManager", config)
}

#[track_caller]
fn spawn(program: &str, config: &Path) -> Process {
    Process::spawn(
        Command::new(program)
            .args(["--disable-hot-restart", "--concurrency", "1", "-c"])
            .arg(config),
    )
}

pub(super) const LISTENER: &str = "socket_address: {address: 127.0.0.1, port_value: 10000}";
