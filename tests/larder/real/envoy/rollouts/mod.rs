//! Rollouts and scopes in real Envoy with several workers, as `envoy-config --bootstrap` sets it up.

mod canaries;
mod crashes;
mod scope;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use larder_testkit::{
    client, eventually,
    real::Envoy,
    server::{Response, Server},
    sha256,
    wasm::{Fault, guard},
};

use super::{fail_closed::GRPC, *};
use crate::plugins::{await_status, declare, post};

const ENVOYS: [&str; 2] = ["envoy", "envoy-1.36"];
const USER: (&str, &str) = ("authorization", "user");

/// A registry, a sidecar, an upstream and an Envoy. Each plugin follows a tag of its own name.
struct Site {
    home: Home,
    registry: Registry,
    sidecar: Sidecar,
    envoy: Envoy,
    program: &'static str,
    bootstrap: String,
    is_upstream_failing: Arc<AtomicBool>,
    _upstream: Server,
}

impl Site {
    /// `plugins` are names with further keys, in the order of Envoy's filters. Each begins with the
    /// faultless release `1`.
    fn start(program: &'static str, plugins: &[(&str, &str)]) -> Self {
        Self::start_edited(program, plugins, |bootstrap| bootstrap)
    }

    fn start_edited(
        program: &'static str,
        plugins: &[(&str, &str)],
        edit: fn(String) -> String,
    ) -> Self {
        let (home, registry) = Home::with_registry(Auth::None);
        for (name, _) in plugins {
            registry.push(&format!("{name}:latest"), &guard(name, "1", Fault::None));
        }
        declare_all(&home, &registry, plugins);
        let is_upstream_failing = Arc::new(AtomicBool::new(false));
        let is_failing = is_upstream_failing.clone();
        let upstream = Server::start(move |_| {
            Response::new(if is_failing.load(Ordering::Relaxed) { 503 } else { 200 }, "upstream")
                .with("content-type", "text/plain")
        });
        let print =
            format!("envoy-config -c larder.yaml --bootstrap --upstream {}", upstream.host());
        // Otherwise the test's client would wait a second for the end of each refusal.
        let prompt_close = "delayed_close_timeout: 0s\n                stat_prefix: main";
        let bootstrap =
            edit(home.run(&print).exits(0).stdout.replace("stat_prefix: main", prompt_close));
        let sidecar = home.serve("-c larder.yaml");
        let envoy = Envoy::start_with_workers(program, &bootstrap, WORKERS);
        Self {
            home,
            registry,
            sidecar,
            envoy,
            program,
            bootstrap,
            is_upstream_failing,
            _upstream: upstream,
        }
    }

    fn declare(&self, plugins: &[(&str, &str)]) {
        declare_all(&self.home, &self.registry, plugins);
    }

    /// Pushes a release, and returns its digest once Envoy has accepted it.
    #[track_caller]
    fn release(&self, name: &str, label: &str, fault: Fault) -> String {
        let module = guard(name, label, fault);
        self.registry.push(&format!("{name}:latest"), &module);
        self.post(name, "refresh");
        await_status(&self.sidecar, name, |status| status["accepted"] == sha256(&module));
        sha256(module)
    }

    #[track_caller]
    fn post(&self, name: &str, action: &str) {
        let target = format!("/v1/plugins/{name}/{action}");
        client::send(&self.sidecar.address, "POST", &target, &[]).unwrap();
    }

    fn status(&self, name: &str) -> Value {
        self.sidecar.get(&format!("/v1/plugins/{name}")).json()
    }

    #[track_caller]
    fn await_reports(&self, name: &str) {
        await_status(&self.sidecar, name, |status| status["proxies"][0]["reports"] == true);
    }

    /// Waits until many requests in a row, and so all workers, get this release.
    #[track_caller]
    fn await_release(&self, name: &str, label: &str) {
        let is_served = |_| self.get(&[USER]).header(&format!("x-{name}")) == Some(label);
        eventually(&format!("Envoy runs {name} {label}"), || (0..40).all(is_served).then_some(()));
    }

    #[track_caller]
    fn get(&self, headers: &[(&str, &str)]) -> Response {
        eventually("Envoy listens", || {
            client::send(&self.envoy.address(), "GET", "/", headers).ok()
        })
    }

    fn restart_sidecar(&mut self) {
        self.sidecar.process.signal("KILL");
        self.sidecar.process.wait();
        self.sidecar = self.home.serve("-c larder.yaml");
    }

    fn restart_envoy(&mut self) {
        self.envoy = Envoy::start_with_workers(self.program, &self.bootstrap, WORKERS);
    }

    /// Sends a user's requests while `scenario` runs, at most 500 a second, and returns the responses.
    fn under_traffic(&self, scenario: impl FnOnce()) -> Vec<Response> {
        let address = self.envoy.address();
        thread::scope(|scope| {
            let (stop, stopped) = std::sync::mpsc::channel::<()>();
            let traffic = scope.spawn(move || {
                let wait = || stopped.recv_timeout(Duration::from_millis(2));
                let is_on = |_: &_| wait() == Err(std::sync::mpsc::RecvTimeoutError::Timeout);
                let send = |_| client::send(&address, "GET", "/", &[USER]).unwrap();
                (0..200_000).take_while(is_on).map(send).collect()
            });
            scenario();
            drop(stop);
            traffic.join().unwrap()
        })
    }
}

fn declare_all(home: &Home, registry: &Registry, plugins: &[(&str, &str)]) {
    let declaration = |(name, keys): &(&str, &str)| {
        format!("name: {name}, url: '{}', {keys}", registry.oci(&format!("{name}:latest")))
    };
    declare(home, &plugins.iter().map(declaration).collect::<Vec<_>>(), GRPC);
}

const WORKERS: u8 = 3;
