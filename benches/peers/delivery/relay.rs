//! What the relay adds to a push of 5,000 clusters.

use std::{
    fs,
    process::Command,
    time::{Duration, Instant},
};

use larder_testkit::{
    process::{Sidecar, run as output},
    real::Envoy,
    xds::{CLUSTERS, ControlPlane, Listener, Peer, Proto, Variant, resources::cluster},
};
use tempfile::TempDir;

use crate::megabytes;

const ROUNDS: usize = 11;

pub(crate) fn run() {
    println!("| Protocol | Size | Direct | Relayed | Added | In the relay | Its peak memory |");
    println!("|---|---|---|---|---|---|---|");
    let clusters: Vec<_> = (0..5000)
        .map(|number| {
            cluster(&format!("outbound|8080||service-{number}.team.svc.cluster.local"), 9)
        })
        .collect();
    for (variant, name) in Variant::BOTH.into_iter().zip(["state-of-the-world", "delta"]) {
        let mut times = [Vec::new(), Vec::new()];
        for round in 0..2 * ROUNDS {
            times[round % 2].push(until_ack(variant, &clusters, round % 2 == 1));
        }
        let [direct, relayed] = times.map(median);
        let response = variant.response(CLUSTERS, "1", &clusters);
        let (inside, peak) = through_the_relay(variant, &response);
        println!(
            "| {name} | {:.1} MB | {direct:.0} ms | {relayed:.0} ms | {:+.1}% | {inside:.1} ms | {peak:.1} MB |",
            response.0.len() as f64 / 1e6,
            (relayed / direct - 1.0) * 100.0,
        );
    }
}

/// Starts a new Envoy, and measures from the push until the control plane has the ACK.
fn until_ack(variant: Variant, clusters: &[Proto], is_relayed: bool) -> Duration {
    let (dir, control_plane) = (TempDir::new().unwrap(), ControlPlane::start());
    let _sidecar =
        is_relayed.then(|| Sidecar::start(larder(&dir, control_plane.port).arg("serve")));
    let mut print = larder(&dir, control_plane.port);
    print.args(["envoy-config", "--json"]).args((variant == Variant::Delta).then_some("--delta"));
    print.args((!is_relayed).then(|| format!("--xds-listen=127.0.0.1:{}", control_plane.port)));
    let _envoy = Envoy::with_ads(&output(&mut print).parse().unwrap());
    control_plane.await_reply(CLUSTERS);
    control_plane.await_reply(larder_testkit::xds::LISTENERS);
    control_plane.set(CLUSTERS, clusters.iter().cloned());
    let (answer, took) = control_plane.await_reply(CLUSTERS);
    assert_eq!(answer.error_detail, "");
    took
}

/// Measures a push and its ACK through the relay without Envoy, including the benchmark's own gRPC.
/// Returns the median milliseconds and the relay's peak megabytes.
fn through_the_relay(variant: Variant, response: &Proto) -> (f64, f64) {
    let (dir, listener) = (TempDir::new().unwrap(), Listener::start());
    let sidecar = Sidecar::start(larder(&dir, listener.port).arg("serve"));
    let address = format!("unix:{}", dir.path().join("xds.sock").display());
    let (envoy, control_plane) = (Peer::connect(&address, variant, &[]), listener.accept());
    let time = |_| {
        let started = Instant::now();
        control_plane.send(response.clone());
        envoy.next();
        envoy.send(Proto::of(99, "ACK"));
        control_plane.next();
        started.elapsed()
    };
    (median((0..ROUNDS).map(time).collect()), megabytes(sidecar.process.id(), "VmHWM").unwrap())
}

fn larder(dir: &TempDir, port: u16) -> Command {
    let upstream = format!("{{url: 'http://127.0.0.1:{port}'}}");
    let config =
        format!("cacheDir: cache\nenvoy: {{xdsListen: 'unix:xds.sock', upstream: {upstream}}}");
    fs::write(dir.path().join("larder.yaml"), config).unwrap();
    let mut command = crate::larder();
    command.env("LARDER_CONFIG", dir.path().join("larder.yaml"));
    command
}

/// In milliseconds.
fn median(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e3
}
