//! Tests declared plugins, through their status and the files that are written for Envoy.

mod commands;
pub(crate) mod config_from;
mod declarations;
mod limits;
mod reconciling;
mod release_tests;
mod reloading;
mod reports;
mod semver;
mod signatures;
mod versions;

use larder_testkit::{
    cases::{call, complete, on},
    client, eventually, sha256,
    wasm::plugin,
};

use crate::*;

/// Replaces `larder.yaml` atomically with these plugins, followed by `more`. Envoy's files go to
/// `envoy/` unless `more` has an `envoy` section.
pub(crate) fn declare(home: &Home, plugins: &[String], more: &str) {
    let plugins: String = plugins.iter().map(|fields| format!("  - {{{fields}}}\n")).collect();
    let envoy = if more.contains("envoy:") { "" } else { "envoy: {dir: envoy}\n" };
    home.replace("larder.yaml", format!("{envoy}plugins:\n{plugins}{more}\n"));
}

/// The fields of a plugin named `auth`.
pub(crate) fn auth(url: &str, more: &str) -> String {
    format!("name: auth, url: '{url}', {more}")
}

/// Waits until a plugin is in that state with that module. `None` means that it has no module.
#[track_caller]
pub(crate) fn await_state(
    sidecar: &Sidecar,
    name: &str,
    state: &str,
    module: Option<&[u8]>,
) -> Value {
    await_status(sidecar, name, |status| {
        status["state"] == state && status["sha256"] == Value::from(module.map(sha256))
    })
}

#[track_caller]
pub(crate) fn await_status(
    sidecar: &Sidecar,
    name: &str,
    is_awaited: impl Fn(&Value) -> bool,
) -> Value {
    let mut last = String::new();
    eventually(&format!("{name} has the status"), || {
        let status = sidecar.get(&format!("/v1/plugins/{name}")).json();
        let summary = ["state", "sha256", "error", "notice", "proxies"]
            .map(|it| status[it].to_string())
            .join(" ");
        if summary != last {
            println!("{name}: {summary}");
        }
        last = summary;
        Some(status).filter(&is_awaited)
    })
}

/// Posts an action such as `refresh` for the plugin `auth`, and returns the response's JSON.
#[track_caller]
pub(crate) fn post(sidecar: &Sidecar, action: &str) -> Value {
    client::send(&sidecar.address, "POST", &format!("/v1/plugins/auth/{action}"), &[])
        .unwrap()
        .json()
}

/// A plugin that passes the interface check, and refuses every configuration.
pub(crate) fn broken() -> Vec<u8> {
    complete(&on("configure", "(return (i32.const 0))"))
}

/// A plugin that reads a request's `:path`, which a trial simulates, and then traps.
pub(crate) fn inconclusive() -> Vec<u8> {
    let read_and_trap =
        format!("(drop {}) unreachable", call("proxy_get_header_map_value 0 0 5 200 204"));
    complete(&format!(r#"(data (i32.const 0) ":path") {}"#, on("request_headers", &read_and_trap)))
}

/// The filter in a plugin's file.
#[track_caller]
fn filter(home: &Home, name: &str) -> Value {
    let file: Value =
        serde_json::from_slice(&fs::read(home.path(&format!("envoy/{name}.json"))).unwrap())
            .unwrap();
    file["resources"][0]["typed_config"].clone()
}

/// The module that Envoy's file for `auth` points at, without the custom section that gives each
/// version its own VM.
#[track_caller]
fn published(home: &Home) -> Vec<u8> {
    let source = &filter(home, "auth")["config"]["vm_config"]["code"]["local"];
    let mut module = fs::read(text(source, "filename")).unwrap();
    assert!(module.split_off(module.len() - 73).starts_with(b"\0\x47\x06larder"));
    module
}

const CONFIG: &str = "--config larder.yaml";
