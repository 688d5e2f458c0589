//! What 1,000 plugins cost on their way to Envoy, with the testkit in Envoy's place.

use std::{fs, time::Instant};

use larder_testkit::{
    eventually,
    process::Sidecar,
    registry::{Auth, Registry},
    wasm::plugin,
    xds::{Connection, EXTENSIONS, Listener, Peer, Subscriber, Variant, resources::Wasm},
};
use tempfile::TempDir;

use crate::{larder, megabytes, scratch_dir};

const SIZES: [usize; 2] = [250, 1000];

pub(crate) fn run() {
    let registry = Registry::start(Auth::None);
    let url = registry.push("plugin:v1", &plugin("1"));
    println!("| Delivery | Plugins | First stream | One change | A new stream | Peak memory |");
    println!("|---|---|---|---|---|---|");
    for (variant, protocol) in Variant::BOTH.into_iter().zip(["state-of-the-world", "delta"]) {
        for count in SIZES {
            let names: Vec<_> = (0..count).map(|number| format!("plugin-{number:04}")).collect();
            let case = Case { variant, protocol, names, url: &url, host: registry.host() };
            case.relayed();
            case.declared();
        }
    }
}

struct Case<'a> {
    variant: Variant,
    protocol: &'a str,
    names: Vec<String>,
    url: &'a str,
    host: String,
}

impl Case<'_> {
    /// Each time is from the push until its ACK. The first includes starting the plugins.
    fn relayed(&self) {
        let (dir, listener, count) = (scratch_dir(), Listener::start(), self.names.len());
        let upstream =
            format!("upstream: {{url: 'http://127.0.0.1:{}', trial: 'off'}}", listener.port);
        let sidecar = self.serve(&dir, &upstream, "");
        let mut envoy = Subscriber::new(self.variant, "node", &self.names);
        let connect = |envoy: &Subscriber| {
            let (stream, control_plane) =
                (Peer::connect(&address(&dir), self.variant, &[]), listener.accept());
            envoy.subscribe(&stream);
            control_plane.next();
            (stream, control_plane)
        };
        let push = |envoy: &mut Subscriber, peers: &(Peer, Peer), resources: &[_], changed| {
            let response = self.variant.response(EXTENSIONS, "1", resources);
            time(|| {
                peers.1.send(response);
                envoy.ack_resources(&peers.0, changed);
                assert_eq!(self.variant.read(&peers.1.next()).error_detail, "");
            })
        };
        let wasm = |name: &String| Wasm { timeout_seconds: 600, ..Wasm::new(name, self.url) };
        let mut resources: Vec<_> = self.names.iter().map(|name| wasm(name).resource()).collect();
        let peers = connect(&envoy);
        let first = push(&mut envoy, &peers, &resources, count);
        resources[0] = Wasm { configuration: "new".into(), ..wasm(&self.names[0]) }.resource();
        let pushed = if self.variant == Variant::Sotw { count } else { 1 };
        let change = push(&mut envoy, &peers, &resources[..pushed], 1);
        peers.1.end("14");
        envoy.ack_until_end(&peers.0);
        let peers = connect(&envoy);
        let again = push(&mut envoy, &peers, &resources, count);
        self.print("relayed", [&first, &change, &again], &sidecar);
    }

    /// Each time is from the first request until the last plugin has arrived. The plugins are ready
    /// beforehand.
    fn declared(&self) {
        let (dir, count) = (scratch_dir(), self.names.len());
        let declare = |name| format!("{{name: {name}, url: '{}', trial: 'off'}},", self.url);
        let plugins: String = self.names.iter().map(declare).collect();
        let sidecar = self.serve(&dir, "", &plugins);
        for name in &self.names {
            let state = || sidecar.get(&format!("/v1/plugins/{name}")).json()["state"].clone();
            eventually("it is ready", || (state() == "ready").then_some(()));
        }

        let mut envoys: Vec<_> =
            self.names.chunks(1).map(|name| Subscriber::new(self.variant, "node", name)).collect();
        let [first, again] = [(); 2].map(|()| {
            let connection = Connection::open(&address(&dir));
            time(|| {
                let streams: Vec<_> = (0..count).map(|_| connection.ecds(self.variant)).collect();
                envoys.iter().zip(&streams).for_each(|(envoy, stream)| envoy.subscribe(stream));
                envoys.iter_mut().zip(&streams).for_each(|(envoy, it)| drop(envoy.ack_next(it)));
            })
        });
        self.print("declared, a stream each", [&first, "", &again], &sidecar);

        let mut envoy = Subscriber::new(self.variant, "node", &self.names);
        let stream = Peer::connect(&address(&dir), self.variant, &[]);
        let first = time(|| {
            envoy.subscribe(&stream);
            envoy.ack_resources(&stream, count);
        });
        if self.variant == Variant::Sotw {
            // A last response has no filters, only the complete version string.
            envoy.ack_next(&stream);
        }
        let stream = Peer::connect(&address(&dir), self.variant, &[]);
        let again = time(|| {
            envoy.subscribe(&stream);
            envoy.ack_resources(&stream, count);
        });
        self.print("declared, on ADS", [&first, "", &again], &sidecar);
    }

    fn serve(&self, dir: &TempDir, envoy: &str, plugins: &str) -> Sidecar {
        let config = format!(
            "cacheDir: cache\nregistries: {{'{}': {{plainHttp: true}}}}\n\
             envoy: {{xdsListen: 'unix:xds.sock', {envoy}}}\nplugins: [{plugins}]",
            self.host
        );
        let path = dir.path().join("larder.yaml");
        fs::write(&path, config).unwrap();
        larder_testkit::process::run(larder().env("LARDER_CONFIG", &path).args(["warm", self.url]));
        Sidecar::start(larder().env("LARDER_CONFIG", &path).arg("serve"))
    }

    fn print(&self, delivery: &str, times: [&str; 3], sidecar: &Sidecar) {
        let peak = megabytes(sidecar.process.id(), "VmHWM").unwrap();
        let (protocol, count, times) = (self.protocol, self.names.len(), times.join(" | "));
        println!("| {delivery}, {protocol} | {count} | {times} | {peak:.1} MB |");
    }
}

fn address(dir: &TempDir) -> String {
    format!("unix:{}", dir.path().join("xds.sock").display())
}

fn time(work: impl FnOnce()) -> String {
    let started = Instant::now();
    work();
    format!("{} ms", started.elapsed().as_millis())
}
