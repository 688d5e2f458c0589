//! Starts a registry and the sidecar, pulls a plugin, stops the registry, and
//! shows that the plugin is still served, also after the sidecar restarts.

use std::{
    env,
    process::{Command, ExitCode},
};

use larder_testkit::{
    process::Sidecar,
    registry::{Auth, Registry},
    wasm,
};

fn main() -> anyhow::Result<ExitCode> {
    // Started again with `serve`, this program is the real sidecar.
    if env::args().nth(1).as_deref() == Some("serve") {
        return Ok(wasm_larder::run(env::args_os()));
    }
    let cache = tempfile::tempdir()?;
    let plugin = wasm::plugin("v1");

    let registry = Registry::start(Auth::None);
    let url = registry.push("demo/hello:v1", &plugin);
    println!("1. A registry runs on {}, with a plugin at {url}", registry.host());

    let mut serve = Command::new(env::current_exe()?);
    serve.args(["serve", "--plain-http", &registry.host(), "--cache-dir"]).arg(cache.path());
    let sidecar = Sidecar::start(&mut serve);
    println!("2. The sidecar runs on {}", sidecar.address);

    println!("3. The first lookup pulls the plugin, validates it and caches it");
    let answer = look_up(&sidecar, &url, "IfNotPresent", "pulled");
    println!("{answer:#}");

    drop(registry);
    println!("4. The registry is now stopped");
    look_up(&sidecar, &url, "IfNotPresent", "hit");

    sidecar.stop();
    let sidecar = Sidecar::start(&mut serve);
    println!("5. The sidecar is restarted, and the registry is still down");
    look_up(&sidecar, &url, "IfNotPresent", "hit");
    look_up(&sidecar, &url, "Always", "stale");

    let href = answer["href"].as_str().unwrap_or_default();
    let served = sidecar.get(href).body;
    assert_eq!(served, plugin);
    println!("   GET {href}\n     -> {} bytes, the same that were pushed", served.len());
    println!("The plugin is still being served. To run one in Envoy, see examples/README.md.");
    sidecar.stop();
    Ok(ExitCode::SUCCESS)
}

fn look_up(sidecar: &Sidecar, url: &str, policy: &str, expected: &str) -> serde_json::Value {
    let answer = sidecar.lookup(url, &[("policy", policy)]);
    println!("   GET /v1/lookup?url={url}&policy={policy}\n     -> {}", answer["outcome"]);
    assert_eq!(answer["outcome"], expected, "{answer}");
    answer
}
