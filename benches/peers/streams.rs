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

use crate::{larder, megabytes, scratch};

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
        let (dir, listener, count) = (scratch(), Listener::start(), self.names.len());
        let upstream =
            format!("upstream: {{url: 'http://127.0.0.1:{}', trial: 'off'}}", listener.port);
        let sidecar = self.serve(&dir, &upstream, "");
        let mut envoy = Subscriber::new(self.variant, "node", &self.names);
        let connect = |envoy: &Subscriber| {
            let (stream, plane) =
                (Peer::connect(&address(&dir), self.variant, &[]), listener.accept());
            envoy.subscribe(&stream);
            plane.next();
            (stream, plane)
        };
        let push = |envoy: &mut Subscriber, ends: &(Peer, Peer), resources: &[_], changed| {
            let response = self.variant.response(EXTENSIONS, "1", resources);
            time(|| {
                ends.1.send(response);
                envoy.take_many(&ends.0, changed);
                assert_eq!(self.variant.read(&ends.1.next()).refusal, "");
            })
        };
        let wasm = |name: &String| Wasm { timeout_seconds: 600, ..Wasm::new(name, self.url) };
        let mut resources: Vec<_> = self.names.iter().map(|name| wasm(name).resource()).collect();
        let ends = connect(&envoy);
        let first = push(&mut envoy, &ends, &resources, count);
        resources[0] = Wasm { configuration: "new".into(), ..wasm(&self.names[0]) }.resource();
        let pushed = if self.variant == Variant::World { count } else { 1 };
        let change = push(&mut envoy, &ends, &resources[..pushed], 1);
        ends.1.end("14");
        envoy.take_to_end(&ends.0);
        let ends = connect(&envoy);
        let again = push(&mut envoy, &ends, &resources, count);
        self.print("relayed", [&first, &change, &again], &sidecar);
    }

    /// Each time is from the first request until the last plugin has come. They are ready before.
    fn declared(&self) {
        let (dir, count) = (scratch(), self.names.len());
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
                envoys.iter_mut().zip(&streams).for_each(|(envoy, it)| drop(envoy.take(it)));
            })
        });
        self.print("declared, a stream each", [&first, "", &again], &sidecar);

        let mut envoy = Subscriber::new(self.variant, "node", &self.names);
        let stream = Peer::connect(&address(&dir), self.variant, &[]);
        let first = time(|| {
            envoy.subscribe(&stream);
            envoy.take_many(&stream, count);
        });
        if self.variant == Variant::World {
            // The response that has only the labels.
            envoy.take(&stream);
        }
        let stream = Peer::connect(&address(&dir), self.variant, &[]);
        let again = time(|| {
            envoy.subscribe(&stream);
            envoy.take_many(&stream, count);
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
