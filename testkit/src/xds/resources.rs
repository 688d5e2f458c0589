//! The xDS resources that a control plane sends.

use std::path::Path;

use serde_json::{Value, json};

use super::Proto;

pub const SECRET: &str = "ISTIO_META_WASM_IMAGE_PULL_SECRET";
pub const POLICY: &str = "ISTIO_META_WASM_IMAGE_PULL_POLICY";
pub const VERSION: &str = "ISTIO_META_WASM_PLUGIN_RESOURCE_VERSION";
pub const TYPED_STRUCTS: [&str; 2] = ["udpa.type.v1.TypedStruct", "xds.type.v3.TypedStruct"];
/// A field number that no Envoy knows.
pub const UNKNOWN_FIELD: usize = 900;

/// A Wasm filter, as istiod describes it.
#[derive(Clone, Default)]
pub struct Wasm {
    pub name: String,
    /// The URL of the module, or a path for local code.
    pub url: String,
    pub sha256: String,
    pub configuration: String,
    pub variables: Vec<(&'static str, String)>,
    pub timeout_seconds: usize,
    /// The number of Envoy's `FailurePolicy`. `Wasm::new` sets `FAIL_CLOSED`.
    pub failure_policy: usize,
    /// The older field `fail_open`.
    pub fails_open: bool,
    pub is_network: bool,
    /// The type of `TypedStruct` that wraps the filter, if any.
    pub typed_struct: Option<&'static str>,
    /// Adds an unknown field to each message, as a newer control plane would.
    pub has_unknown_fields: bool,
}

impl Wasm {
    pub fn new(name: &str, url: &str) -> Self {
        let (name, url, variables) = (name.into(), url.into(), vec![(VERSION, "1".into())]);
        Self {
            name,
            url,
            sha256: "nil".into(),
            variables,
            timeout_seconds: 30,
            failure_policy: 2,
            ..Self::default()
        }
    }

    pub fn with(mut self, variable: &'static str, value: &str) -> Self {
        self.variables.retain(|(name, _)| *name != variable);
        self.variables.push((variable, value.into()));
        self
    }

    pub fn resource(&self) -> Proto {
        let type_url =
            filter_type(if self.is_network { "network.wasm.v3.Wasm" } else { "http.wasm.v3.Wasm" });
        let config = match self.typed_struct {
            Some(wrapper) => {
                let inside = self.with_unknown_field(
                    "struct",
                    Proto::of(1, type_url).and(2, Proto::object(&self.json())),
                );
                Proto::any(&format!("type.googleapis.com/{wrapper}"), inside)
            }
            None => Proto::any(&type_url, self.binary()),
        };
        self.with_unknown_field("extension", Proto::of(1, &self.name).and(2, config))
    }

    fn with_unknown_field(&self, place: &str, message: Proto) -> Proto {
        message.each(UNKNOWN_FIELD, self.has_unknown_fields.then(|| format!("future {place}")))
    }

    fn binary(&self) -> Proto {
        let timeout = Proto::default().number(1, self.timeout_seconds);
        let code = match self.url.starts_with('/') {
            true => Proto::of(1, Proto::of(1, &self.url)),
            false => Proto::of(
                2,
                Proto::of(1, Proto::of(1, &self.url).and(2, "_").and(3, timeout))
                    .and(2, &self.sha256),
            ),
        };
        let variables = self.variables.iter().map(|(name, value)| Proto::of(1, name).and(2, value));
        let environment =
            self.with_unknown_field("environment", Proto::default().each(2, variables));
        let vm = Proto::of(2, V8).and(3, self.with_unknown_field("code", code)).and(7, environment);
        let configuration = Proto::any(STRING, Proto::of(1, &self.configuration));
        let config = Proto::of(1, &self.name)
            .and(3, self.with_unknown_field("vm", vm))
            .and(4, configuration);
        let config = if self.fails_open { config.number(5, 1) } else { config };
        let config = config.number(7, self.failure_policy);
        self.with_unknown_field("filter", Proto::of(1, self.with_unknown_field("config", config)))
    }

    /// The filter as JSON, with a mix of camelCase and snake_case names.
    fn json(&self) -> Value {
        let uri = json!({"uri": self.url, "cluster": "_", "timeout": format!("{}s", self.timeout_seconds)});
        let code = match self.url.starts_with('/') {
            true => json!({"local": {"filename": self.url}}),
            false => json!({"remote": {"httpUri": uri, "sha256": self.sha256}}),
        };
        let variables: Value = self.variables.iter().cloned().collect();
        let mut vm =
            json!({"runtime": V8, "code": code, "environment_variables": {"keyValues": variables}});
        if self.has_unknown_fields {
            vm["future"] = json!(["future vm", 1.5, null]);
        }
        let configuration = json!({"@type": STRING, "value": self.configuration});
        json!({"config": {"vmConfig": vm, "configuration": configuration, "fail_open": self.fails_open, "failurePolicy": self.failure_policy}})
    }
}

/// An HTTP filter that is no plugin.
pub fn rbac(name: &str) -> Proto {
    Proto::of(1, name).and(2, Proto::any(&filter_type("http.rbac.v3.RBAC"), []))
}

pub fn cluster(name: &str, port: u16) -> Proto {
    let address = Proto::of(1, Proto::of(2, "127.0.0.1").number(3, port.into()));
    let endpoints = Proto::of(2, Proto::of(1, Proto::of(1, address)));
    Proto::of(1, name).and(33, Proto::of(1, name).and(2, endpoints))
}

/// A listener that sends every request through these filters from ECDS, to the cluster `app`.
pub fn listener(socket: &Path, network_filters: &[&str], http_filters: &[&str]) -> Proto {
    let types = |family: &str| {
        ["wasm.v3.Wasm", "rbac.v3.RBAC"].map(|it| filter_type(&format!("{family}.{it}")))
    };
    let source = json!({"ads": {}, "resource_api_version": "V3", "initial_fetch_timeout": "0s"});
    let discovered = |name| json!({"name": name, "config_discovery": {"config_source": source, "type_urls": types("http")}});
    let manager = crate::real::http(
        http_filters.iter().map(discovered).collect(),
        json!({"route": {"cluster": "app"}}),
    );
    let mut settings = manager["typed_config"].clone();
    let type_url = settings.as_object_mut().unwrap().remove("@type").unwrap();
    let manager = Proto::of(1, type_url.as_str().unwrap()).and(2, Proto::object(&settings));
    let manager = Proto::of(1, "http")
        .and(4, Proto::any("type.googleapis.com/xds.type.v3.TypedStruct", manager));

    let source = Proto::of(3, []).and(4, []).number(6, 2);
    let discovered =
        |name| Proto::of(1, name).and(5, Proto::of(1, &source).each(4, types("network")));
    let chain = Proto::default().each(3, network_filters.iter().map(discovered)).and(3, manager);
    Proto::of(1, "main").and(2, Proto::of(2, Proto::of(1, socket.to_str().unwrap()))).and(3, chain)
}

fn filter_type(name: &str) -> String {
    format!("type.googleapis.com/envoy.extensions.filters.{name}")
}

const V8: &str = "envoy.wasm.runtime.v8";
const STRING: &str = "type.googleapis.com/google.protobuf.StringValue";

/// A message of Envoy's statistics, which says that it has restarted a plugin after a crash.
pub fn restart_report(plugin: &str) -> Proto {
    // This is the field `value` of a counter, which is a double.
    let one = [&[9][..], &1_f64.to_le_bytes()].concat();
    Proto::of(2, Proto::of(1, format!("wasm.{plugin}.vm_reload_success")).and(4, Proto::of(3, one)))
}
