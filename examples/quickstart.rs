//! Takes a declared plugin through an upgrade, a broken release, a rollback, a
//! registry outage and a restart. With `envoy` on the PATH, real Envoy runs it.

use std::{
    env, fs,
    process::{Command, ExitCode},
};

use larder_testkit::{
    cases::{complete, on},
    eventually,
    process::{Sidecar, run},
    real::Envoy,
    registry::{Auth, Registry},
    sha256,
    wasm::plugin,
};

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

    let registry = Registry::start(Auth::None);
    let url = registry.push("demo/hello:latest", &plugin("v1"));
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
    let envoy = match Command::new("envoy").arg("--version").output() {
        Ok(_) => {
            Some(Envoy::start(&Envoy::around(&run(&mut larder("envoy-config --json")).parse()?)))
        }
        Err(_) => None,
    };

    let show = |sidecar: &Sidecar, state: &str, label: &str| {
        eventually(state, || {
            let status = sidecar.get("/v1/plugins/hello").json();
            (status["state"] == state && status["sha256"] == sha256(plugin(label))).then_some(())
        });
        print!("$ larder status\n{}", run(&mut larder("status")));
        if let Some(envoy) = &envoy {
            eventually(label, || (envoy.get("/").header("x-plugin") == Some(label)).then_some(()));
            println!("Envoy answers with `x-plugin: {label}`");
        }
    };
    show(&sidecar, "ready", "v1");

    println!("\n1. v2 is pushed to the same tag, and replaces v1");
    registry.push("demo/hello:latest", &plugin("v2"));
    show(&sidecar, "ready", "v2");

    println!("\n2. A release that crashes on every request is pushed, and v2 stays");
    registry.push("demo/hello:latest", &complete(&on("request_headers", "unreachable")));
    show(&sidecar, "degraded", "v2");

    println!("\n3. `larder rollback hello` goes back to v1");
    run(&mut larder("rollback hello"));
    show(&sidecar, "degraded", "v1");

    println!("\n4. The registry goes down, and the sidecar restarts");
    drop(registry);
    sidecar.stop();
    show(&serve(), "degraded", "v1");
    println!("\nTo do this with a plugin of your own, see docs/tutorial.md.");
    Ok(ExitCode::SUCCESS)
}
