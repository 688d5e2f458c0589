//! What many real Envoys cost the one sidecar that they share.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use larder_testkit::{
    client, eventually, items,
    process::{Sidecar, run as output},
    real::Envoy,
    registry::{Auth, Registry},
    sha256,
    wasm::plugin,
};
use serde_json::json;

use crate::{larder, megabytes, percentile, processor_time, scratch_dir};

const IDLE_SECONDS: u64 = 10;

pub(crate) fn run() {
    let (dir, registry) = (scratch_dir(), Registry::start(Auth::None));
    let config = json!({
        "cacheDir": "cache", "envoy": {"xdsListen": "unix:xds.sock"},
        "plugins": [{"name": "auth", "url": registry.push("auth:latest", &plugin("0"))}],
        "registries": {registry.host(): {"plainHttp": true}},
    });
    let path = dir.path().join("larder.yaml");
    fs::write(&path, config.to_string()).unwrap();
    let sidecar = Sidecar::start(larder().args(["serve", "--config"]).arg(&path));
    let pasted = output(larder().args(["envoy-config", "--json", "-c"]).arg(&path));
    let (bootstrap, process) = (Envoy::around(&pasted.parse().unwrap()), sidecar.process.id());
    let await_all = |count: usize, module: &[u8]| {
        eventually("every Envoy runs the release", || {
            thread::sleep(Duration::from_millis(20));
            let status = sidecar.get("/v1/plugins/auth").json();
            let running =
                items(&status["proxies"]).iter().filter(|it| it["sha256"] == sha256(module));
            (running.count() == count).then_some(())
        });
    };

    println!("| Envoys | Until all run a release | The sidecar when idle | Its memory |");
    println!("|---|---|---|---|");
    let (mut envoys, mut module) = (Vec::new(), plugin("0"));
    for count in [1, 25, 50, 100] {
        let start = |number| {
            Envoy::start(&bootstrap.replace(r#""id":"envoy""#, &format!(r#""id":"{number}""#)))
        };
        envoys.extend((envoys.len()..count).map(start));
        await_all(count, &module);
        let release = |number| {
            module = plugin(&format!("{count}.{number}"));
            registry.push("auth:latest", &module);
            let began = Instant::now();
            client::send(&sidecar.address, "POST", "/v1/plugins/auth/refresh", &[]).unwrap();
            await_all(count, &module);
            began.elapsed().as_secs_f64()
        };
        let seconds = percentile(&mut (0..5).map(release).collect::<Vec<_>>(), 50);
        let before = processor_time(process);
        thread::sleep(Duration::from_secs(IDLE_SECONDS));
        let millicores = (processor_time(process) - before) * 1e3 / IDLE_SECONDS as f64;
        let memory = megabytes(process, "VmRSS").unwrap();
        println!("| {count} | {seconds:.2} s | {millicores:.0} millicores | {memory:.1} MB |");
    }
}
