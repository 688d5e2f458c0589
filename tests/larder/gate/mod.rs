//! Tests the gate, by the requests that Istio and Envoy Gateway make.

mod access;
mod fuzz;
mod limits;
mod releases;

use larder_testkit::{client, digest, eventually, server::Response, sha256, wasm::plugin};

use crate::{
    plugins::{auth, await_state, broken, post},
    *,
};

pub(crate) const OPEN_GATE: &str = "gate: {listen: '127.0.0.1:0', anonymous: true}";

/// Replaces `larder.yaml` with these plugins and `more`, and no Envoy.
pub(crate) fn declare(home: &Home, plugins: &[String], more: &str) {
    crate::plugins::declare(home, plugins, &format!("envoy:\n{more}"));
}

/// Starts a gate that serves `module` as the plugin `auth`.
fn serving(module: &[u8], more: &str) -> (Home, Registry, Sidecar) {
    let (home, registry) = Home::with_registry(Auth::None);
    declare(&home, &[auth(&registry.push("auth:stable", module), more)], OPEN_GATE);
    let sidecar = home.serve("-c larder.yaml");
    await_state(&sidecar, "auth", "ready", Some(module));
    (home, registry, sidecar)
}

/// Pulls a manifest and then its module. Returns the first response that is no success.
pub(crate) fn pull(
    gate: &str,
    name: &str,
    reference: &str,
    headers: &[(&str, &str)],
) -> Result<Vec<u8>, Response> {
    let get = |path: String| {
        let response = client::send(gate, "GET", &format!("/v2/{name}/{path}"), headers).unwrap();
        if response.status != 200 {
            return Err(response);
        }
        assert_eq!(response.header("docker-content-digest"), Some(&*digest(&response.body)));
        Ok(response)
    };
    let manifest = get(format!("manifests/{reference}"))?.json();
    Ok(get(format!("blobs/{}", text(&manifest["layers"][1], "digest")))?.body)
}

fn current(sidecar: &Sidecar) -> Option<Vec<u8>> {
    pull(sidecar.gate(), "auth", "current", &[]).ok()
}

/// The status, the code and the message of a registry error.
#[track_caller]
fn error_of(response: &Response) -> String {
    let error = &response.json()["errors"][0];
    format!("{} {} {}", response.status, text(error, "code"), text(error, "message"))
}
