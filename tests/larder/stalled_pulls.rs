//! Pulls and cache hits share one runtime, so stalled pulls must leave threads for hits.

use larder_testkit::{
    eventually,
    server::{Delivery, Gate, Response, Server},
    sha256,
    wasm::plugin,
};

use crate::*;

/// The fetcher runs at most 128 pulls and 16 downloads at a time, and 20 pulls for each host.
const MAX_DOWNLOADS: usize = 16;
const HOSTS: usize = 8;
const PLUGINS_PER_HOST: usize = 30;
const BYTES_BEFORE_STALL: usize = 50;

#[test]
fn hits_and_probes_are_answered_while_every_download_stalls_and_then_waits_for_the_lock() {
    let (home, registry) = Home::with_registry(Auth::None);
    let cached = registry.push("cached:v1", &plugin("cached"));
    home.run(&format!("warm {cached}")).exits(0);

    let gate = Gate::default();
    let servers: Vec<_> = (0..HOSTS).map(|_| stalling_server(gate.clone())).collect();
    let mut config = String::from("host: none\nsilenceTimeout: 1h\nplugins:\n");
    for number in 0..HOSTS * PLUGINS_PER_HOST {
        let url = servers[number % HOSTS].url(&format!("/{number:03}"));
        config += &format!("  - {{name: p{number}, url: '{url}'}}\n");
    }
    home.write("larder.yaml", config);
    let sidecar = home.serve("--config larder.yaml");

    let await_downloads_of = |bytes: usize| {
        let metric = format!("larder_pulled_bytes_total {}", MAX_DOWNLOADS * bytes);
        eventually(&metric, || has_metric(&sidecar, &metric).then_some(()));
    };
    let assert_answers = || {
        assert_eq!(sidecar.lookup(&cached, &[])["outcome"], "hit");
        let body = sidecar.get(&format!("/v1/module?url={cached}")).body;
        assert_eq!(sha256(body), sha256(plugin("cached")));
        assert_eq!(sidecar.get("/healthz").status, 200);
        // The sidecar is not ready, since no declared plugin has its module.
        assert_eq!(sidecar.get("/readyz").status, 503);
    };
    await_downloads_of(BYTES_BEFORE_STALL);
    assert_answers();

    let lock = fs::File::open(home.cache().join("v1/lock")).unwrap();
    lock.lock().unwrap();
    gate.open();
    await_downloads_of(plugin("/000").len());
    assert_answers();

    drop(lock);
    eventually("all pulls finish", || (sidecar.get("/readyz").status == 200).then_some(()));
}

/// Serves a different module at each path, and stops within each body until `gate` opens.
fn stalling_server(gate: Gate) -> Server {
    Server::start(move |request| {
        Response::new(200, plugin(&request.path))
            .delivered(Delivery::HeldAfter(BYTES_BEFORE_STALL, gate.clone()))
    })
}
