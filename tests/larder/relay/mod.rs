//! The relay, message by message, with the test as both Envoy and the control plane.

mod answers;
mod flapping;
mod many;
mod plugins;
mod streams;
mod stuck;

use larder_testkit::{
    PASSWORD,
    certs::Identity,
    docker_config, eventually, files, items,
    registry::error,
    sha256,
    wasm::plugin,
    xds::{
        CLUSTERS, EXTENSIONS, Heard, Listener, Peer, Proto, Subscriber, Variant,
        resources::{FUTURE, POLICY, SECRET, VERSION, Wasm, cluster, rbac},
    },
};

use crate::{
    plugins::{auth, await_state, await_status, broken, declare, post},
    *,
};

pub(crate) fn relaying_to(port: u16) -> String {
    format!("envoy: {{xdsListen: 'unix:xds.sock', upstream: {{url: 'http://127.0.0.1:{port}'}}}}\n")
}

pub(crate) fn relaying_without_trials(port: u16) -> String {
    relaying_to(port).replacen("'}", "', trial: 'off'}", 1)
}

/// They sort by their numbers.
pub(crate) fn names(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("plugin-{number:04}")).collect()
}

fn address(home: &Home) -> String {
    format!("unix:{}", home.path("xds.sock").display())
}

fn runs(envoy: &Subscriber, name: &str, label: &str) -> bool {
    envoy.filter(name).holds(sha256(plugin(label)))
}

struct Rig {
    home: Home,
    registry: Registry,
    listener: Listener,
    sidecar: Sidecar,
}

/// Both ends of one stream.
struct Ends {
    variant: Variant,
    envoy: Peer,
    plane: Peer,
    names: Vec<String>,
}

impl Rig {
    fn new(auth: Auth) -> Self {
        let ((home, registry), listener) = (Home::with_registry(auth), Listener::start());
        declare(&home, &[], &relaying_to(listener.port));
        let sidecar = home.serve("-c larder.yaml --log-level trace");
        Self { home, registry, listener, sidecar }
    }

    fn without_trials() -> Self {
        let ((home, registry), listener) = (Home::with_registry(Auth::None), Listener::start());
        declare(&home, &[], &relaying_without_trials(listener.port));
        let sidecar = home.serve("-c larder.yaml");
        Self { home, registry, listener, sidecar }
    }

    /// For a rig without trials.
    fn redeclare(&self, plugins: &[String], more: &str) {
        declare(&self.home, plugins, &(relaying_without_trials(self.listener.port) + more));
    }

    /// A new stream of that Envoy, whose names have reached the control plane.
    fn resumed(&self, variant: Variant, envoy: &Subscriber) -> Ends {
        let ends = self.connect(variant);
        envoy.subscribe(&ends.envoy);
        ends.heard();
        ends
    }

    /// They share one module, which is cached.
    fn warm_resources(&self, names: &[String], label: &str) -> Vec<Proto> {
        let wasm = Wasm { timeout_seconds: 600, ..self.wasm("", label) };
        self.home.run(&format!("warm {}", wasm.url)).exits(0);
        names.iter().map(|name| Wasm { name: name.clone(), ..wasm.clone() }.resource()).collect()
    }

    fn connect(&self, variant: Variant) -> Ends {
        let envoy = Peer::connect(&address(&self.home), variant, &[]);
        Ends { variant, envoy, plane: self.listener.accept(), names: Vec::new() }
    }

    fn subscribed(&self, variant: Variant, node: &str, names: &[&str]) -> Ends {
        let mut ends = self.connect(variant);
        ends.subscribe(node, names);
        assert_eq!(ends.heard().names, names);
        ends
    }

    fn wasm(&self, name: &str, label: &str) -> Wasm {
        Wasm::new(name, &self.registry.push(&format!("plugin:{label}"), &plugin(label)))
    }
}

impl Ends {
    fn subscribe(&mut self, node: &str, names: &[&str]) {
        let before =
            std::mem::replace(&mut self.names, names.iter().map(|it| it.to_string()).collect());
        let is_delta = self.variant == Variant::Delta;
        let names =
            self.names.iter().filter(|name| !is_delta || !before.contains(name)).cloned().collect();
        let dropped = before.into_iter().filter(|name| !self.names.contains(name)).collect();
        let heard = Heard { type_url: EXTENSIONS.into(), names, dropped, ..Heard::default() };
        self.envoy.send(self.variant.request(node, &heard));
    }

    fn push(&self, version: &str, resources: &[Proto]) {
        self.plane.send(self.variant.response(EXTENSIONS, version, resources));
    }

    /// Answers Envoy's next response, with a NACK if there are `words`.
    #[track_caller]
    fn answer(&self, words: &str) -> Proto {
        let response = self.envoy.next();
        let names = if self.variant == Variant::World { self.names.clone() } else { Vec::new() };
        let (version, nonce) = (response.text(&[1]), response.text(&[5]));
        let heard = Heard {
            type_url: EXTENSIONS.into(),
            version,
            nonce,
            names,
            refusal: words.into(),
            ..Heard::default()
        };
        self.envoy.send(self.variant.request("", &heard));
        response
    }

    /// The one resource of the next response, which is ACKed.
    #[track_caller]
    fn take(&self) -> Proto {
        let [resource] = self.variant.resources(&self.answer("")).try_into().unwrap();
        resource
    }

    #[track_caller]
    fn takes(&self, label: &str) {
        let resource = self.take();
        assert!(resource.holds(sha256(plugin(label))), "{label}: {resource:?}");
    }

    #[track_caller]
    fn heard(&self) -> Heard {
        self.variant.read(&self.plane.next())
    }

    /// Returns the words of a NACK.
    #[track_caller]
    fn answered(&self, pushed: &str, accepted: &str) -> String {
        let heard = self.heard();
        let accepted = if self.variant == Variant::World { accepted } else { "" };
        assert_eq!((heard.nonce, heard.version.as_str()), (format!("nonce-{pushed}"), accepted));
        heard.refusal
    }

    /// Shows that nothing else is on its way, in either direction.
    #[track_caller]
    fn is_quiet(&self) {
        let response = self.variant.response(CLUSTERS, "c", &[]);
        self.plane.send(response.clone());
        assert_eq!(self.envoy.next(), response);
        self.envoy.send(
            self.variant.request("", &Heard { type_url: CLUSTERS.into(), ..Heard::default() }),
        );
        assert_eq!(self.heard().type_url, CLUSTERS);
    }
}
