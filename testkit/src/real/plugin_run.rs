//! Runs one plugin in real Envoy, between a client and an upstream, and records what happens.

use std::{
    fs,
    io::{Read, Write},
    os::unix::net::UnixStream,
    process::Command,
    time::Duration,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::envoy::{filter, http};
use crate::{
    cases::{EnvoyMinor, NEWEST, Setup},
    client, eventually,
    process::Process,
};

pub struct PluginRun {
    process: Process,
    dir: TempDir,
    /// What the client got.
    pub response: String,
}

impl PluginRun {
    /// Starts Envoy with the plugin and, if that works, sends one request with a body.
    pub fn run(envoy: EnvoyMinor, module: &[u8], setup: &Setup) -> Self {
        let dir = TempDir::new().unwrap();
        fs::write(dir.path().join("plugin.wasm"), module).unwrap();
        let path = dir.path().join("envoy.json");
        fs::write(&path, bootstrap(dir.path().to_str().unwrap(), setup).to_string()).unwrap();
        let program = if envoy == NEWEST { "envoy".into() } else { format!("envoy-1.{envoy}") };
        let workers = (1 + setup.more_workers).to_string();
        let flags = ["--disable-hot-restart", "--concurrency", &workers, "-c"];
        let process = Process::spawn(Command::new(program).args(flags).arg(path));
        let mut run = Self { process, dir, response: String::new() };
        let started = eventually("Envoy starts or ends", || {
            let ended = run.process.has_ended();
            (ended || run.process.log().contains("starting workers")).then_some(!ended)
        });
        if started {
            run.send(setup);
        }
        run
    }

    /// Whether Envoy refused the plugin, or Envoy or the plugin has crashed.
    pub fn has_failed(&mut self) -> bool {
        let log = self.log();
        self.process.has_ended() || log.contains("Function: ") || log.contains("Caught ")
    }

    /// Whether the client got the upstream's whole answer.
    pub fn has_answered(&self) -> bool {
        self.response.starts_with("HTTP/1.1 200") && self.response.contains("{}")
    }

    pub fn log(&self) -> String {
        self.process.log()
    }

    fn send(&mut self, setup: &Setup) {
        const REQUEST: &str = "POST / HTTP/1.1\r\nhost: example.com\r\nconnection: close\r\n\
            content-type: application/json\r\ncontent-length: 2\r\n\r\n{}";
        // The sockets listen a moment after the workers are announced.
        let client = eventually("Envoy listens or ends", || {
            let connect = |name| UnixStream::connect(self.dir.path().join(name));
            let client = connect("back").and_then(|_| connect("front")).ok();
            (client.is_some() || self.process.has_ended()).then_some(client)
        });
        let Some(mut client) = client else { return };
        let _ = client.write_all(REQUEST.as_bytes());
        if setup.pauses {
            // A request that is not paused is answered before these round trips are over.
            (0..4).for_each(|_| self.let_the_worker_catch_up());
            client.set_nonblocking(true).unwrap();
        }
        // This only ends a test that hangs.
        client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let _ = client.read_to_string(&mut self.response);
        self.let_the_worker_catch_up();
        drop(client);
        self.let_the_worker_catch_up();
    }

    /// Makes round trips to the upstream. Envoy's worker serves that too, so it has then done its
    /// earlier work.
    fn let_the_worker_catch_up(&self) {
        for _ in 0..3 {
            let _ =
                client::send(&format!("unix:{}/back", self.dir.path().display()), "GET", "/", &[]);
        }
    }
}

fn bootstrap(dir: &str, setup: &Setup) -> Value {
    let http = |first, route| vec![http(vec![first], route)];
    let variables: serde_json::Map<_, _> =
        setup.variable.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    let text =
        |value| json!({"@type": "type.googleapis.com/google.protobuf.StringValue", "value": value});
    let plugin = json!({"config": {
        "configuration": text(setup.configuration),
        "allow_on_headers_stop_iteration": setup.allows_stop_iteration,
        "vm_config": {
            "vm_id": setup.vm_id,
            "configuration": text(setup.vm_configuration),
            "runtime": "envoy.wasm.runtime.v8",
            "code": {"local": {"filename": format!("{dir}/plugin.wasm")}},
            "environment_variables": {"key_values": variables},
        },
    }});
    let front = if setup.is_network {
        let proxy = json!({"stat_prefix": "any", "cluster": "back"});
        vec![filter("network.wasm.v3.Wasm", plugin), filter("network.tcp_proxy.v3.TcpProxy", proxy)]
    } else {
        http(filter("http.wasm.v3.Wasm", plugin), json!({"route": {"cluster": "back"}}))
    };
    let back = http(
        filter("http.buffer.v3.Buffer", json!({"max_request_bytes": 1024})),
        json!({"direct_response": {"status": 200, "body": {"inline_string": "{}"}}}),
    );
    let address = |name: &str| json!({"pipe": {"path": format!("{dir}/{name}")}});
    let listener =
        |name, filters| json!({"address": address(name), "filter_chains": [{"filters": filters}]});
    let endpoints = json!([{"lb_endpoints": [{"endpoint": {"address": address("back")}}]}]);
    json!({"static_resources": {
        "listeners": [listener("front", front), listener("back", back)],
        "clusters": [{"name": "back", "load_assignment": {"cluster_name": "back", "endpoints": endpoints}}],
    }})
}
