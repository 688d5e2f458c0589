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
        Self::start_with_workers(program, config, 1)
    }

    /// Like [`start_program`](Self::start_program), with several workers.
    #[track_caller]
    pub fn start_with_workers(program: &str, config: &str, workers: u8) -> Self {
        let mut envoy = Self::launch_program(program, config, workers);
        envoy.process.await_line("starting workers");
        envoy
    }

    /// Like [`start`](Self::start), without waiting for the listener.
    #[track_caller]
    pub fn launch(config: &str) -> Self {
        Self::launch_program("envoy", config, 1)
    }

    #[track_caller]
    fn launch_program(program: &str, config: &str, workers: u8) -> Self {
        let config = config.replace(r#"address: "127.0.0.1","#, "address: 127.0.0.1,");
        assert!(config.contains(LISTENER));
        let dir = TempDir::new().unwrap();
        let pipe = format!("pipe: {{path: {}/envoy.sock}}", dir.path().display());
        let path = dir.path().join("envoy.yaml");
        fs::write(&path, config.replace(LISTENER, &pipe)).unwrap();
        Self { process: spawn(program, &path, workers), dir }
    }

    /// A configuration that answers 200, with the output of `larder envoy-config` pasted in.
    pub fn around(pasted: &Value) -> String {
        let route = json!({"direct_response": {"status": 200, "body": {"inline_string": "ok"}}});
        let mut manager = http(list(pasted, "http_filters"), route);
        copy_keys(pasted, &mut manager["typed_config"], &CONNECTION_MANAGER_KEYS);
        with_listener(pasted, manager, Vec::new())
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
        let mut config = json!({
            "dynamic_resources": pasted["dynamic_resources"],
            "static_resources": {"clusters": pasted["clusters"]},
        });
        copy_keys(pasted, &mut config, &TOP_LEVEL_KEYS);
        fs::write(dir.path().join("envoy.json"), config.to_string()).unwrap();
        Self { process: spawn("envoy", &dir.path().join("envoy.json"), 1), dir }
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
    let mut config = json!({"static_resources": resources});
    copy_keys(pasted, &mut config, &TOP_LEVEL_KEYS);
    config.to_string().replace(r#""HERE""#, &format!(" {{{LISTENER}}}"))
}

fn copy_keys(from: &Value, to: &mut Value, keys: &[&str]) {
    for (key, value) in keys.iter().filter_map(|key| Some((key, from.get(key)?))) {
        to[key] = value.clone();
    }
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
fn spawn(program: &str, config: &Path, workers: u8) -> Process {
    Process::spawn(
        Command::new(program)
            .args(["--disable-hot-restart", "--concurrency", &workers.to_string(), "-c"])
            .arg(config),
    )
}

pub(super) const LISTENER: &str = "socket_address: {address: 127.0.0.1, port_value: 10000}";
/// The keys that `larder envoy-config` prints for these two places, besides lists of filters.
pub const TOP_LEVEL_KEYS: [&str; 5] =
    ["node", "stats_flush_interval", "stats_sinks", "layered_runtime", "watchdogs"];
pub const CONNECTION_MANAGER_KEYS: [&str; 6] = [
    "normalize_path",
    "merge_slashes",
    "path_with_escaped_slashes_action",
    "strip_any_host_port",
    "strip_trailing_host_dot",
    "access_log",
];
