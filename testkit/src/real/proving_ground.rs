//! Real Envoy with one plugin, between a client and an upstream.

use std::{
    fs,
    io::{Read, Write},
    os::unix::net::UnixStream,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::envoy::{filter, http, spawn};
use crate::{cases::Setup, client, eventually, process::Process};

pub struct ProvingGround {
    process: Process,
    dir: TempDir,
    /// What the client got.
    pub response: String,
}

impl ProvingGround {
    /// Sends one request with a body, if Envoy starts.
    pub fn run(module: &[u8], setup: &Setup) -> Self {
        let dir = TempDir::new().unwrap();
        fs::write(dir.path().join("plugin.wasm"), module).unwrap();
        let path = dir.path().join("envoy.json");
        fs::write(&path, bootstrap(dir.path().to_str().unwrap(), setup).to_string()).unwrap();
        let mut ground = Self { process: spawn(&path), dir, response: String::new() };
        let started = eventually("Envoy starts or ends", || {
            let ended = ground.process.has_ended();
            (ended || ground.process.log().contains("starting workers")).then_some(!ended)
        });
        if started {
            ground.send(setup);
        }
        ground
    }

    /// Whether Envoy refused the plugin, or it or the plugin has crashed.
    pub fn has_failed(&mut self) -> bool {
        let log = self.log();
        self.process.has_ended() || log.contains("Function: ") || log.contains("Caught ")
    }

    pub fn log(&self) -> String {
        self.process.log()
    }

    fn send(&mut self, setup: &Setup) {
        const REQUEST: &str = "POST / HTTP/1.1\r\nhost: example.com\r\nconnection: close\r\n\
            content-type: application/json\r\ncontent-length: 2\r\n\r\n{}";
        let Ok(mut client) = UnixStream::connect(self.dir.path().join("front")) else { return };
        let _ = client.write_all(REQUEST.as_bytes());
        if !setup.pauses {
            let _ = client.read_to_string(&mut self.response);
        }
        self.let_the_worker_catch_up();
        drop(client);
        self.let_the_worker_catch_up();
    }

    /// The one worker serves the upstream too.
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
    let plugin = json!({"config": {
        "configuration": {"@type": "type.googleapis.com/google.protobuf.StringValue", "value": setup.configuration},
        "vm_config": {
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
