//! Tests the relay message by message, with the test as both Envoy and the control plane.

mod acks;
mod many_plugins;
mod plugins;
mod reconnects;
mod stalled_peers;
mod streams;

use larder_testkit::{
    PASSWORD,
    certs::Identity,
    docker_config, eventually, files, items,
    registry::error,
    sha256,
    wasm::plugin,
    xds::{
        CLUSTERS, DiscoveryRequest, EXTENSIONS, Listener, Peer, Proto, Subscriber, Variant,
        resources::{POLICY, SECRET, UNKNOWN_FIELD, VERSION, Wasm, cluster, rbac},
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

/// Names for `count` plugins, which sort by their numbers.
pub(crate) fn names(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("plugin-{number:04}")).collect()
}

fn address(home: &Home) -> String {
    format!("unix:{}", home.path("xds.sock").display())
}

fn runs(envoy: &Subscriber, name: &str, label: &str) -> bool {
    envoy.filter(name).contains(sha256(plugin(label)))
}

/// A sidecar that relays to the test's own gRPC listener, and a registry.
struct RelayFixture {
    home: Home,
    registry: Registry,
    listener: Listener,
    sidecar: Sidecar,
}

/// The test's two ends of one relayed stream: Envoy's and the control plane's.
struct StreamPeers {
    variant: Variant,
    envoy: Peer,
    control_plane: Peer,
    names: Vec<String>,
}

impl RelayFixture {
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

    /// Rewrites the configuration of a fixture that was made by `without_trials`.
    fn redeclare(&self, plugins: &[String], more: &str) {
        declare(&self.home, plugins, &(relaying_without_trials(self.listener.port) + more));
    }

    /// Opens a stream for `envoy`, and waits until its subscription has reached the control plane.
    fn connect_subscriber(&self, variant: Variant, envoy: &Subscriber) -> StreamPeers {
        let peers = self.connect(variant);
        envoy.subscribe(&peers.envoy);
        peers.next_request();
        peers
    }

    /// Resources with these names, which share one module that is already cached.
    fn warm_resources(&self, names: &[String], label: &str) -> Vec<Proto> {
        let wasm = Wasm { timeout_seconds: 600, ..self.wasm("", label) };
        self.home.run(&format!("warm {}", wasm.url)).exits(0);
        names.iter().map(|name| Wasm { name: name.clone(), ..wasm.clone() }.resource()).collect()
    }

    fn connect(&self, variant: Variant) -> StreamPeers {
        let envoy = Peer::connect(&address(&self.home), variant, &[]);
        StreamPeers { variant, envoy, control_plane: self.listener.accept(), names: Vec::new() }
    }

    fn connect_and_subscribe(&self, variant: Variant, node: &str, names: &[&str]) -> StreamPeers {
        let mut peers = self.connect(variant);
        peers.subscribe(node, names);
        assert_eq!(peers.next_request().names, names);
        peers
    }

    fn wasm(&self, name: &str, label: &str) -> Wasm {
        Wasm::new(name, &self.registry.push(&format!("plugin:{label}"), &plugin(label)))
    }
}

impl StreamPeers {
    fn subscribe(&mut self, node: &str, names: &[&str]) {
        let before =
            std::mem::replace(&mut self.names, names.iter().map(|it| it.to_string()).collect());
        let is_delta = self.variant == Variant::Delta;
        let names =
            self.names.iter().filter(|name| !is_delta || !before.contains(name)).cloned().collect();
        let unsubscribed = before.into_iter().filter(|name| !self.names.contains(name)).collect();
        let request = DiscoveryRequest {
            type_url: EXTENSIONS.into(),
            names,
            unsubscribed,
            ..DiscoveryRequest::default()
        };
        self.envoy.send(self.variant.request(node, &request));
    }

    fn push(&self, version: &str, resources: &[Proto]) {
        self.control_plane.send(self.variant.response(EXTENSIONS, version, resources));
    }

    /// As Envoy, ACKs the next response, or NACKs it if `error` is not empty. Returns the response.
    #[track_caller]
    fn reply(&self, error: &str) -> Proto {
        let response = self.envoy.next();
        let names = if self.variant == Variant::Sotw { self.names.clone() } else { Vec::new() };
        let (version, nonce) = (response.text(&[1]), response.text(&[5]));
        let request = DiscoveryRequest {
            type_url: EXTENSIONS.into(),
            version,
            nonce,
            names,
            error_detail: error.into(),
            ..DiscoveryRequest::default()
        };
        self.envoy.send(self.variant.request("", &request));
        response
    }

    /// As Envoy, ACKs the next response and returns its only resource.
    #[track_caller]
    fn ack_next(&self) -> Proto {
        let [resource] = self.variant.resources(&self.reply("")).try_into().unwrap();
        resource
    }

    /// As Envoy, ACKs the next response, which must have the plugin with this label.
    #[track_caller]
    fn ack_plugin(&self, label: &str) {
        let resource = self.ack_next();
        assert!(resource.contains(sha256(plugin(label))), "{label}: {resource:?}");
    }

    /// The next request that reaches the control plane.
    #[track_caller]
    fn next_request(&self) -> DiscoveryRequest {
        self.variant.read(&self.control_plane.next())
    }

    /// Asserts that the control plane's next request replies to the push `pushed`, and names
    /// `accepted` as its version. Returns the message of a NACK, or an empty one for an ACK.
    #[track_caller]
    fn expect_upstream_reply(&self, pushed: &str, accepted: &str) -> String {
        let request = self.next_request();
        let accepted = if self.variant == Variant::Sotw { accepted } else { "" };
        assert_eq!(
            (request.nonce, request.version.as_str()),
            (format!("nonce-{pushed}"), accepted)
        );
        request.error_detail
    }

    /// Asserts that no other message is on its way, in either direction.
    #[track_caller]
    fn assert_quiet(&self) {
        let response = self.variant.response(CLUSTERS, "c", &[]);
        self.control_plane.send(response.clone());
        assert_eq!(self.envoy.next(), response);
        self.envoy.send(self.variant.request(
            "",
            &DiscoveryRequest { type_url: CLUSTERS.into(), ..DiscoveryRequest::default() },
        ));
        assert_eq!(self.next_request().type_url, CLUSTERS);
    }
}
