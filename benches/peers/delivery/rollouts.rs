//! What the reports and the composite filter cost Envoy, and how much harm a bad release does.

use std::{
    fs,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use larder_testkit::{
    client::{self, Connection},
    eventually,
    process::{Process, Sidecar, run as output},
    real::free_port,
    registry::{Auth, Registry},
    server::Response,
    sha256,
    wasm::{Fault, guard},
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    cache::throughput::wrk, interleaved_medians, larder, percentile, scratch_dir, support::nginx,
};

pub(crate) fn run() {
    let dir = scratch_dir();
    let (upstream, _nginx) = nginx::start(dir.path());
    measure_throughput(&upstream);
    measure_harm(&upstream);
}

fn measure_throughput(upstream: &str) {
    let start = |keys: Value| Site::start("envoy", 1, upstream, keys, |_| {});
    let [on, frozen, dead] = [(); 3].map(|()| start(json!({})));
    frozen.sidecar.process.signal("STOP");
    dead.sidecar.process.signal("KILL");
    let [canary, frozen_canary] = [(); 2].map(|()| start(tenth()));
    for site in [&canary, &frozen_canary] {
        site.release("2", Fault::None);
    }
    frozen_canary.sidecar.process.signal("STOP");
    let sites = [
        ("no reports", Site::start("envoy", 1, upstream, json!({}), remove_reports)),
        ("reports", on),
        ("reports, and a stopped sidecar", frozen),
        ("reports, and no sidecar", dead),
        ("`match`", start(json!({"match": [{"hosts": ["127.0.0.1"], "methods": ["GET"]}]}))),
        ("`FAIL_OPEN`", start(json!({"failStrategy": "FAIL_OPEN"}))),
        ("a canary", canary),
        ("a canary, and a stopped sidecar", frozen_canary),
    ];
    let loads = sites.each_ref().map(|(_, site)| {
        let url = format!("http://{}/", site.address);
        move || wrk(&["-t1", "-c16", "-d1s", "-H", "authorization: user", &url])
    });
    let rates = interleaved_medians(15, loads.each_ref().map(|load| load as &dyn Fn() -> f64));
    println!("| Envoy has | Requests a second | Ratio |\n|---|---|---|");
    for ((name, _), rate) in sites.iter().zip(rates) {
        println!("| {name} | {rate:.0} | {:.2} |", rate / rates[0]);
    }
}

fn remove_reports(bootstrap: &mut Value) {
    for key in ["stats_flush_interval", "stats_sinks", "layered_runtime"] {
        bootstrap.as_object_mut().unwrap().remove(key).unwrap();
    }
    let manager = &mut bootstrap["static_resources"]["listeners"][0]["filter_chains"][0]["filters"]
        [0]["typed_config"];
    manager.as_object_mut().unwrap().remove("access_log").unwrap();
    assert_eq!(manager["http_filters"].as_array_mut().unwrap().remove(0)["name"], "larder.random");
}

fn measure_harm(upstream: &str) {
    const ROUNDS: usize = 5;
    println!("\n| Release | Envoy | Requests a second | Slowest return | Most requests harmed |");
    println!("|---|---|---|---|---|");
    for program in ["envoy-1.36", "envoy"] {
        for (name, keys, fault) in [
            ("crashes on one request", json!({}), Fault::TrapsOnRequest),
            ("crashes in its timer", json!({}), Fault::TrapsInTimer),
            (
                "crashes under `FAIL_OPEN`",
                json!({"failStrategy": "FAIL_OPEN"}),
                Fault::TrapsOnRequest,
            ),
            ("a 10% canary that locks users out", tenth(), Fault::LocksUsersOut),
        ] {
            let site = Site::start(program, 4, upstream, keys, |_| {});
            let results: Vec<_> =
                (2..2 + ROUNDS).map(|number| site.suffer(&number.to_string(), fault)).collect();
            println!(
                "| {name} | {program} | {:.0} | {:.2} s | {} |",
                percentile(&mut results.iter().map(|it| it.rate).collect::<Vec<_>>(), 50),
                results.iter().map(|it| it.seconds).fold(0.0, f64::max),
                results.iter().map(|it| it.harmed).max().unwrap(),
            );
        }
    }
}

fn tenth() -> Value {
    json!({"rollout": {"steps": [{"percent": 10, "for": "1h"}]}})
}

struct Site {
    address: String,
    registry: Registry,
    sidecar: Sidecar,
    _envoy: Process,
    _dir: TempDir,
}

struct Damage {
    rate: f64,
    /// From the first request that met the fault until the last one that met the release.
    seconds: f64,
    /// The requests that were refused, failed, or skipped the plugin.
    harmed: usize,
}

impl Site {
    /// `plugin` has the keys besides the name and the URL, and `edit` changes Envoy's configuration.
    fn start(
        program: &str,
        workers: u8,
        upstream: &str,
        mut plugin: Value,
        edit: fn(&mut Value),
    ) -> Self {
        let (dir, registry) = (scratch_dir(), Registry::start(Auth::None));
        plugin["name"] = "auth".into();
        plugin["url"] = registry.push("auth:latest", &guard("auth", "1", Fault::None)).into();
        let config = json!({
            "cacheDir": "cache", "envoy": {"xdsListen": "unix:xds.sock"}, "plugins": [plugin],
            "registries": {registry.host(): {"plainHttp": true}},
        });
        let [ours, theirs] = ["larder.yaml", "envoy.json"].map(|name| dir.path().join(name));
        fs::write(&ours, config.to_string()).unwrap();
        let sidecar = Sidecar::start(larder().args(["serve", "--config"]).arg(&ours));

        let address = format!("127.0.0.1:{}", free_port());
        let print = format!(
            "envoy-config --bootstrap --json --proxy-listen {address} --upstream {upstream} -c"
        );
        let mut bootstrap = output(larder().args(print.split(' ')).arg(&ours)).parse().unwrap();
        edit(&mut bootstrap);
        fs::write(&theirs, bootstrap.to_string()).unwrap();
        let flags = ["--disable-hot-restart", "--concurrency", &workers.to_string(), "-c"];
        let mut envoy = Process::spawn(Command::new(program).args(flags).arg(theirs));
        envoy.await_line("starting workers");
        eventually("Envoy listens", || client::send(&address, "GET", "/", &[USER]).ok());
        Self { address, registry, sidecar, _envoy: envoy, _dir: dir }
    }

    fn release(&self, label: &str, fault: Fault) {
        let module = guard("auth", label, fault);
        self.registry.push("auth:latest", &module);
        let status = client::send(&self.sidecar.address, "POST", "/v1/plugins/auth/refresh", &[]);
        assert_eq!(status.unwrap().json()["sha256"], sha256(module));
    }

    fn fails_open(&self) -> bool {
        self.sidecar.get("/v1/plugins/auth").json()["failStrategy"] == "FAIL_OPEN"
    }

    /// Publishes a faulty release, and sends requests on 16 connections until it has gone.
    fn suffer(&self, label: &str, fault: Fault) -> Damage {
        const TRAFFIC_TIME: Duration = Duration::from_secs(4);
        let mut connections = [(); 16].map(|()| Connection::open(&self.address));
        self.release(label, fault);
        thread::sleep(Duration::from_millis(200));
        let began = Instant::now();
        let trigger = [USER, ("x-break-auth", "1")];
        // A crash on a worker that has no other traffic takes the longest to be blamed. A crash in
        // that worker's timer would harm no request, and would not be seen.
        let first = match fault {
            Fault::TrapsOnRequest if !self.fails_open() => {
                client::send(&self.address, "GET", "/", &trigger).unwrap()
            }
            _ => connections[0].get_with("/", &trigger),
        };
        let mut responses = vec![(began, first)];
        while began.elapsed() < TRAFFIC_TIME {
            let connection = &mut connections[responses.len() % 16];
            responses.push((Instant::now(), connection.get_with("/", &[USER])));
            thread::sleep(Duration::from_micros(700));
        }
        let status = self.sidecar.get("/v1/plugins/auth").json();
        assert!(status["automaticRollback"].is_string(), "{fault:?} has stayed: {status}");
        assert_eq!(status["accepted"], status["sha256"]);
        let of_release =
            responses.iter().filter(|(_, response)| response.header("x-auth") != Some("1"));
        let is_harmed =
            |response: &Response| response.status != 204 || response.header("x-auth").is_none();
        Damage {
            rate: responses.len() as f64 / TRAFFIC_TIME.as_secs_f64(),
            seconds: of_release.map(|(at, _)| (*at - began).as_secs_f64()).fold(0.0, f64::max),
            harmed: responses.iter().filter(|(_, response)| is_harmed(response)).count(),
        }
    }
}

const USER: (&str, &str) = ("authorization", "user");
