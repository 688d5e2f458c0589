//! Takes a declared plugin through an upgrade, a release that is stopped, a release that is rolled back,
//! and a registry outage. Its plugins are tiny, so that a debug build tries them quickly.

mod proxy;

use std::{
    env, fs,
    process::{Command, ExitCode},
};

use larder_testkit::{
    cases::{complete, on},
    eventually,
    process::{Sidecar, run},
    registry::{Auth, Registry},
    sha256,
    wasm::{Fault, guard},
};

use crate::proxy::Proxy;

fn main() -> anyhow::Result<ExitCode> {
    // This example starts copies of itself, which act as the real `larder` and its trials.
    if let Some(status) = larder_preflight::serve_if_child() {
        return Ok(status);
    }
    if env::var_os("LARDER_CONFIG").is_some_and(|path| path == "quickstart.yaml") {
        return Ok(wasm_larder::run(env::args_os()));
    }
    let (dir, program) = (tempfile::tempdir()?, env::current_exe()?);
    let larder = |arguments: &str| {
        let mut command = Command::new(&program);
        command
            .args(arguments.split(' '))
            .current_dir(&dir)
            .env("LARDER_CONFIG", "quickstart.yaml");
        command
    };

    let good = |label: &str| guard("hello", label, Fault::None);
    let registry = Registry::start(Auth::None);
    let url = registry.push("demo/hello:latest", &good("v1"));
    let config = format!(
        "cacheDir: cache
listen: unix:api.sock
envoy: {{xdsListen: 'unix:xds.sock'}}
registries: {{'{}': {{plainHttp: true}}}}
plugins:
  - name: hello
    url: {url}
    refreshInterval: 1s
",
        registry.host()
    );
    fs::write(dir.path().join("quickstart.yaml"), &config)?;
    println!("A registry holds v1 of a plugin, and the sidecar starts with:\n\n{config}");
    let serve = || {
        Sidecar::start(&mut larder(&format!(
            "serve --listen unix:{}/api.sock",
            dir.path().display()
        )))
    };
    let sidecar = serve();
    let pasted = run(&mut larder("envoy-config --json")).parse()?;
    let proxy = Proxy::start(&pasted, &format!("unix:{}/xds.sock", dir.path().display()));

    let await_status = |sidecar: &Sidecar, state: &str, module: &[u8], field: &str| {
        eventually(state, || {
            let status = sidecar.get("/v1/plugins/hello").json();
            (status["state"] == state && status[field] == sha256(module)).then_some(())
        });
    };
    let show = |sidecar: &Sidecar, state: &str, label: &str| {
        await_status(sidecar, state, &good(label), "accepted");
        print!("$ larder status\n{}", run(&mut larder("status")));
        proxy.await_release(label);
    };
    show(&sidecar, "ready", "v1");

    println!("\n1. v2 is pushed to the same tag, and replaces v1");
    registry.push("demo/hello:latest", &good("v2"));
    show(&sidecar, "ready", "v2");

    println!("\n2. v3 crashes on every request. Its trial stops it, so Envoy never gets it");
    registry.push("demo/hello:latest", &complete(&on("request_headers", "unreachable")));
    show(&sidecar, "degraded", "v2");

    println!("\n3. v4 passes its trial and crashes in Envoy. It is rolled back without your help");
    let fragile = guard("hello", "v4", Fault::TrapsOnRequest);
    registry.push("demo/hello:latest", &fragile);
    await_status(&sidecar, "ready", &fragile, "accepted");
    proxy.await_release("v4");
    proxy.crash()?;
    show(&sidecar, "degraded", "v2");

    println!("\n4. The registry goes down, and the sidecar restarts. It still has v2");
    drop(registry);
    sidecar.stop();
    show(&serve(), "degraded", "v2");
    println!("\nTo do this with a plugin of your own, see docs/tutorial.md.");
    Ok(ExitCode::SUCCESS)
}
