//! Many declared plugins on a cold cache, and on a registry that is down.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use larder_testkit::{
    items,
    process::{Sidecar, open_files},
    registry::{Auth, Registry},
    server::{Delivery, Response},
    wasm::plugin,
};
use tempfile::TempDir;

use crate::{larder, megabytes, scratch_dir};

pub(crate) fn run() {
    println!("| Plugins | Until all are ready | Failed pulls | Peak memory | Most open files |");
    println!("|---|---|---|---|---|");
    for count in [200, 1000] {
        let (registry, dir) = (Registry::start(Auth::None), scratch_dir());
        let sidecar = serve(&registry, &dir, count);
        let (seconds, files) = await_ready(&sidecar, count);
        let failed = sidecar.process.log().matches("pull failed").count();
        let memory = megabytes(sidecar.process.id(), "VmHWM:").unwrap_or_default();
        println!("| {count} | {seconds:.1} s | {failed} | {memory:.0} MB | {files} |");
    }
}

pub(crate) fn run_outages() {
    println!("| 50 plugins, and the registry | Requests in the first minute | Recovery |");
    println!("|---|---|---|");
    thread::scope(|scope| {
        for (label, step, delivery) in [
            ("answers 503", "", Delivery::Whole),
            ("closes connections", "", Delivery::Nothing),
            ("is silent", "", Delivery::PacedHead(Duration::from_secs(60))),
            ("has no token service", "/token", Delivery::Whole),
        ] {
            scope.spawn(move || {
                let (registry, dir) = (Registry::start(Auth::AnonymousBearer), scratch_dir());
                let failure = Response::new(503, "").delivered(delivery);
                registry.tamper(step, move |_, _, _| failure.clone());
                let sidecar = serve(&registry, &dir, 50);
                thread::sleep(Duration::from_secs(60));
                let requests = registry.count("");
                registry.stop_tampering();
                println!("| {label} | {requests} | {:.1} s |", await_ready(&sidecar, 50).0);
            });
        }
    });
}

fn serve(registry: &Registry, dir: &TempDir, count: usize) -> Sidecar {
    let mut config =
        format!("registries: {{'{}': {{plainHttp: true}}}}\nplugins:\n", registry.host());
    for name in (0..count).map(|number| format!("p{number}")) {
        let url = registry.push(&format!("{name}:v1"), &plugin(&name));
        config += &format!("  - {{name: {name}, url: '{url}'}}\n");
    }
    let path = dir.path().join("larder.yaml");
    fs::write(&path, config).unwrap();
    let cache = dir.path().join("cache");
    Sidecar::start(larder().arg("serve").env("LARDER_CONFIG", path).env("LARDER_CACHE_DIR", cache))
}

/// Waits until all plugins are ready. Returns the seconds it took and the peak of open files.
fn await_ready(sidecar: &Sidecar, count: usize) -> (f64, usize) {
    let (started, mut files) = (Instant::now(), 0);
    loop {
        files = files.max(open_files(sidecar.process.id()));
        let status = sidecar.get("/v1/plugins").json();
        if items(&status).iter().filter(|it| it["state"] == "ready").count() == count {
            return (started.elapsed().as_secs_f64(), files);
        }
        assert!(started.elapsed().as_secs() < 600, "the plugins do not become ready");
        thread::sleep(Duration::from_millis(500));
    }
}
