//! Declared plugins, as their files and their status show them.

mod commands;
mod declarations;
mod reconciling;
mod reloading;
mod signatures;

use larder_testkit::{
    cases::{complete, on},
    client, eventually, sha256,
    wasm::plugin,
};

use crate::*;

/// Replaces `larder.yaml` at once. Files go to `envoy/`, and `more` follows the plugins.
pub(crate) fn declare(home: &Home, plugins: &[String], more: &str) {
    let plugins: String = plugins.iter().map(|fields| format!("  - {{{fields}}}\n")).collect();
    let envoy = if more.contains("envoy:") { "" } else { "envoy: {dir: envoy}\n" };
    let draft = home.write("draft", format!("{envoy}plugins:\n{plugins}{more}\n"));
    fs::rename(draft, home.path("larder.yaml")).unwrap();
}

/// The fields of a plugin named `auth`.
pub(crate) fn auth(url: &str, more: &str) -> String {
    format!("name: auth, url: '{url}', {more}")
}

/// Waits until a plugin is in that state with that module, or the stand-in for `None`.
#[track_caller]
pub(crate) fn await_state(
    sidecar: &Sidecar,
    name: &str,
    state: &str,
    module: Option<&[u8]>,
) -> Value {
    let mut last = Value::Null;
    eventually(&format!("{name} is {state}"), || {
        let status = sidecar.get(&format!("/v1/plugins/{name}")).json();
        if status["state"] != last["state"] || status["error"] != last["error"] {
            println!("{name}: {} {} {}", status["state"], status["sha256"], status["error"]);
        }
        last = status.clone();
        (status["state"] == state && status["sha256"] == Value::from(module.map(sha256)))
            .then_some(status)
    })
}

#[track_caller]
pub(crate) fn post(sidecar: &Sidecar, action: &str) -> Value {
    client::send(&sidecar.address, "POST", &format!("/v1/plugins/auth/{action}"), &[])
        .unwrap()
        .json()
}

/// It fits Envoy, and refuses every configuration.
pub(crate) fn broken() -> Vec<u8> {
    complete(&on("configure", "(return (i32.const 0))"))
}

/// The filter in a plugin's file.
#[track_caller]
fn filter(home: &Home, name: &str) -> Value {
    let file: Value =
        serde_json::from_slice(&fs::read(home.path(&format!("envoy/{name}.json"))).unwrap())
            .unwrap();
    file["resources"][0]["typed_config"].clone()
}

/// The module that the file of `auth` leads to.
#[track_caller]
fn published(home: &Home) -> Vec<u8> {
    fs::read(text(&filter(home, "auth")["config"]["vm_config"]["code"]["local"], "filename"))
        .unwrap()
}

const CONFIG: &str = "--config larder.yaml";
