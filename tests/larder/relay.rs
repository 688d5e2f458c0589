//! The relay, message by message, with the test as both Envoy and the control plane.

use larder_testkit::{
    PASSWORD,
    certs::Identity,
    docker_config, eventually, files, sha256,
    wasm::plugin,
    xds::{
        CLUSTERS, EXTENSIONS, Heard, Listener, Peer, Proto, Variant,
        resources::{FUTURE, POLICY, SECRET, VERSION, Wasm, cluster, rbac},
    },
};

use crate::{
    plugins::{auth, await_state, broken, declare, post},
    *,
};

pub(crate) fn relaying_to(port: u16) -> String {
    format!("envoy: {{xdsListen: 'unix:xds.sock', upstream: {{url: 'http://127.0.0.1:{port}'}}}}\n")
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

    fn connect(&self, variant: Variant) -> Ends {
        let envoy =
            Peer::connect(&format!("unix:{}", self.home.path("xds.sock").display()), variant, &[]);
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

#[test]
fn what_needs_no_rewrite_passes_byte_for_byte_at_any_size() {
    let rig = Rig::new(Auth::None);
    for variant in Variant::BOTH {
        let mut ends = rig.connect(variant);
        let request =
            variant.request("node", &Heard { type_url: CLUSTERS.into(), ..Heard::default() });
        let request = Proto([Proto::of(FUTURE, vec![7; 20 << 20]).0, request.0].concat());
        ends.envoy.send(request.clone());
        assert!(ends.plane.next() == request);
        let response = variant
            .response(CLUSTERS, "1", &[cluster("big", 1).and(FUTURE, vec![7; 40 << 20])])
            .number(FUTURE, 1);
        ends.plane.send(response.clone());
        assert!(ends.envoy.next() == response);

        ends.subscribe("", &["local", "other"]);
        ends.heard();
        let local =
            Wasm { variables: Vec::new(), is_newer: true, ..Wasm::new("local", "/opt/a.wasm") };
        let response =
            variant.response(EXTENSIONS, "2", &[local.resource(), rbac("other")]).and(FUTURE, "x");
        ends.plane.send(response.clone());
        assert_eq!(ends.answer("no good"), response);
        assert_eq!(ends.answered("2", ""), "no good");

        ends.push("3", &[rbac("other"), local.clone().with(SECRET, "hunter2").resource()]);
        assert_eq!(variant.resources(&ends.answer("")), [rbac("other"), local.resource()]);
        assert_eq!(ends.answered("3", "3"), "");
    }
}

#[test]
fn a_private_plugin_is_delivered_and_its_secret_reaches_neither_envoy_nor_a_log_nor_the_disk() {
    let rig = Rig::new(Auth::Basic);
    let name = "extensions.istio.io/wasmplugin/../../team.\"auth\" \\ <b>";
    let secret = docker_config(&rig.registry.host(), PASSWORD);
    let wasm = Wasm { is_newer: true, ..rig.wasm(name, "one").with(SECRET, &secret) };
    let ends = rig.subscribed(Variant::World, "node", &[name]);
    ends.push("1", &[wasm.resource()]);
    let resource = ends.take();
    assert!(
        resource.holds(sha256(plugin("one")))
            && resource.holds("future vm")
            && !resource.holds("ISTIO")
    );
    assert_eq!(ends.answered("1", "1"), "");

    let status = rig
        .home
        .larder("refresh --json --listen")
        .args([&rig.sidecar.address, name])
        .output()
        .unwrap();
    let status = Ran::from(status).exits(0).objects().remove(0);
    assert_eq!(
        (text(&status, "name"), &status["relayed"], text(&status, "accepted")),
        (name, &true.into(), &*sha256(plugin("one")))
    );
    let pages = ["/", "/v1/status", "/metrics"].map(|route| rig.sidecar.get(route).text());
    assert!(
        pages[2].contains(r#"team.\"auth\" \\ <b>",state="ready"} 1"#) && !pages[0].contains("<b>")
    );
    assert!(pages[2].contains("larder_relay_conversions_total{result=\"success\"} 1\n"));
    let on_disk = files(rig.home.dir.path()).into_iter().filter_map(|path| fs::read(path).ok());
    let saved = fs::read(&files(&rig.home.cache().join("state/v1/plugins"))[0]).unwrap();
    let saved: Value = serde_json::from_slice(&saved).unwrap();
    let template = larder_testkit::unbase64(text(&saved["versions"][0]["settings"], "template"));
    let encoded = &larder_testkit::basic(PASSWORD)["Basic ".len()..];
    for bytes in on_disk.chain([template, rig.sidecar.process.log().into(), pages.concat().into()])
    {
        assert!(![PASSWORD, encoded].iter().any(|part| Proto(bytes.clone()).holds(part)));
    }
    assert_eq!(rig.home.run("list --json").column("held"), [true]);
}

#[test]
fn a_slow_pull_holds_up_nothing_else_and_never_overwrites_a_newer_version() {
    for variant in Variant::BOTH {
        let (rig, slow) = (Rig::new(Auth::None), larder_testkit::server::Gate::default());
        let (gate, part) = (slow.clone(), sha256(plugin("slow")));
        rig.registry.tamper("/blobs/", move |_, request, reply| {
            match request.path.contains(&part) {
                true => {
                    reply.delivered(larder_testkit::server::Delivery::HeldAfter(50, gate.clone()))
                }
                false => reply,
            }
        });
        let mut ends = rig.subscribed(variant, "node", &["a", "b", "c", "d"]);
        let slow_as = |name| rig.wasm(name, "slow").resource();
        ends.push("1", &[slow_as("a"), rig.wasm("b", "quick").resource(), rbac("c"), slow_as("d")]);
        assert_eq!(ends.take(), rbac("c"));
        ends.takes("quick");
        ends.is_quiet();

        // With a nonce that counts, though the pull goes on.
        ends.subscribe("", &["a", "b", "c", "d", "e"]);
        let heard = ends.heard();
        assert!(
            heard.names.contains(&"e".into())
                && (variant == Variant::Delta || heard.nonce == "nonce-1")
        );
        ends.push("2", &[rig.wasm("a", "newer").resource(), rbac("d")]);
        assert_eq!(ends.take(), rbac("d"));
        ends.takes("newer");
        if variant == Variant::Delta {
            ends.answered("1", "");
        }
        ends.answered("2", "2");
        slow.open();
        rig.home.run(&format!("warm {}", rig.wasm("", "slow").url)).exits(0);
        await_state(&rig.sidecar, "a", "ready", Some(&plugin("newer")));
        ends.is_quiet();
    }
}

#[test]
fn a_failed_pull_gets_the_stand_in_and_the_plugin_follows_with_no_new_push() {
    for variant in Variant::BOTH {
        let rig = Rig::new(Auth::None);
        let ends = rig.subscribed(variant, "node", &["auth"]);
        let wasm = Wasm::new("auth", &rig.registry.oci("late:v1")).with(POLICY, "Always");
        ends.push("1", &[wasm.resource()]);
        assert_eq!(
            ends.take(),
            Proto::of(1, "auth").and(2, Proto::any(&rbac("").text(&[2, 1]), Proto::of(1, [])))
        );
        ends.answered("1", "1");
        assert_eq!(rig.sidecar.get("/readyz").status, 200);
        rig.registry.push("late:v1", &plugin("one"));
        ends.takes("one");
        ends.is_quiet();

        // As in Istio, `Always` asks again when the resource's version changes.
        rig.registry.push("late:v1", &plugin("two"));
        ends.push("2", &[Wasm { configuration: "new".into(), ..wasm.clone() }.resource()]);
        ends.takes("one");
        ends.answered("2", "2");
        ends.push("3", &[wasm.clone().with(VERSION, "2").resource()]);
        ends.takes("two");
        ends.answered("3", "3");

        rig.registry.push("late:v1", &broken());
        let file = Wasm::new("auth", "file:///etc/passwd");
        for (version, wasm, code) in [
            ("4", wasm.clone().with(VERSION, "3"), "incompatible_module"),
            ("5", wasm.with(SECRET, ""), "access_denied"),
            ("6", file, "forbidden_source"),
        ] {
            ends.push(version, &[wasm.resource()]);
            ends.answered(version, version);
            assert_eq!(
                await_state(&rig.sidecar, "auth", "degraded", Some(&plugin("two")))["code"],
                code
            );
        }
        ends.is_quiet();
    }
}

#[test]
fn the_stand_in_comes_at_the_resources_timeout_and_follows_its_failure_policy() {
    let rig = Rig::new(Auth::None);
    let (ends, gate) =
        (rig.subscribed(Variant::World, "node", &["auth"]), rig.registry.hold_downloads());
    ends.push(
        "1",
        &[Wasm { timeout_seconds: 1, fails_open: true, ..rig.wasm("auth", "one") }.resource()],
    );
    assert!(ends.take().at(&[2]) == Proto::of(1, rbac("").text(&[2, 1])));
    ends.answered("1", "1");
    gate.open();
    assert!(ends.answer("too late").holds(sha256(plugin("one"))));
    assert_eq!(ends.answered("1", "1"), "too late");
}

#[test]
fn a_refusal_by_envoy_or_by_us_goes_upstream_with_the_last_accepted_version() {
    for variant in Variant::BOTH {
        let rig = Rig::new(Auth::None);
        let ends = rig.subscribed(variant, "node", &["auth", "bad"]);
        ends.push("1", &[rig.wasm("auth", "one").resource()]);
        ends.takes("one");
        ends.answered("1", "1");
        ends.push("2", &[rig.wasm("auth", "two").resource()]);
        ends.answer("no good");
        assert_eq!(ends.answered("2", "1"), "no good");
        ends.takes("one");
        ends.push("3", &[rig.wasm("auth", "two").resource()]);
        assert!(ends.answered("3", "1").contains("no good"));

        let kind = rig.wasm("", "one").resource().text(&[2, 1]);
        let bad = Proto::of(1, "bad").and(2, Proto::any(&kind, b"\x0a\x7fhunter2"));
        ends.push("4", &[bad, rig.wasm("auth", "three").resource()]);
        let words = ends.answered("4", "1");
        assert!(
            words.starts_with("\"bad\": failed to decode") && !words.contains("hunter2"),
            "{words}"
        );
        ends.takes("three");
        ends.is_quiet();
    }
}

#[test]
fn a_time_to_live_is_kept_and_renewed_and_a_removal_ends_the_plugin() {
    let rig = Rig::new(Auth::None);
    let ends = rig.subscribed(Variant::Delta, "node", &["auth"]);
    let wrapper =
        Proto::of(1, "7").and(3, "auth").and(6, Proto::default().number(1, 60)).and(FUTURE, "x");
    let whole = wrapper.clone().and(2, Proto::any(EXTENSIONS, rig.wasm("auth", "one").resource()));
    for (version, entry) in [("1", whole), ("2", wrapper.clone())] {
        ends.plane.send(
            Variant::Delta
                .response(EXTENSIONS, version, &[])
                .and(2, entry)
                .and(7, Proto::of(1, "istiod")),
        );
        let response = ends.answer("");
        assert_eq!(
            [6, FUTURE].map(|tag| response.at(&[2, tag])),
            [6, FUTURE].map(|tag| wrapper.at(&[tag]))
        );
        assert!(response.holds(sha256(plugin("one"))) && response.text(&[7, 1]) == "istiod");
        ends.answered(version, "");
    }
    let removal = Variant::Delta.response(EXTENSIONS, "3", &[]).and(6, "auth");
    ends.plane.send(removal.clone());
    assert_eq!(ends.answer(""), removal);
    eventually("it is forgotten", || {
        (rig.sidecar.get("/v1/plugins/auth").status == 404).then_some(())
    });
    assert_eq!(rig.home.run("list --json").column("held"), [false]);
    assert_eq!(files(&rig.home.cache().join("state/v1/plugins")), [""; 0].map(PathBuf::from));
}

#[test]
fn declared_plugins_are_ours_and_two_envoys_may_differ() {
    for variant in Variant::BOTH {
        let rig = Rig::new(Auth::None);
        let settings = relaying_to(rig.listener.port);
        declare(&rig.home, &[auth(&rig.wasm("", "declared").url, "")], &settings);
        eventually("a reload", || {
            (rig.sidecar.get("/v1/plugins/auth").status == 200).then_some(())
        });
        let mut first = rig.connect(variant);
        first.subscribe("first", &["auth"]);
        first.takes("declared");
        first.subscribe("", &["auth", "limit"]);
        let request = first.plane.next();
        assert!(variant.read(&request).names == ["limit"] && request.holds("first"));
        first.push("1", &[rbac("auth"), rig.wasm("limit", "one").resource()]);
        first.takes("one");
        first.answered("1", "1");

        let second = rig.subscribed(variant, "second", &["limit"]);
        second.push("1", &[rig.wasm("limit", "two").resource()]);
        second.takes("two");
        first.is_quiet();

        declare(&rig.home, &[], &settings);
        assert!(first.heard().names.contains(&"auth".into()));
        first.push("2", &[rig.wasm("auth", "relayed").resource()]);
        while !first.take().holds(sha256(plugin("relayed"))) {}
        assert_eq!(post(&rig.sidecar, "rollback")["sha256"], sha256(plugin("declared")));
    }
}

#[test]
fn a_new_stream_gets_nothing_that_was_meant_for_an_older_wish_or_another_envoy() {
    let rig = Rig::new(Auth::None);
    let absent = Wasm::new("auth", &rig.registry.oci("absent:v1"));
    let is_deny_all = |resource: Proto| resource.at(&[2, 2]) == Proto::of(1, []);
    let on_new_stream = |node, resource: Proto| {
        let ends = rig.subscribed(Variant::World, node, &["auth"]);
        ends.push("1", &[resource]);
        ends.take()
    };
    for _ in 0..10 {
        assert!(!is_deny_all(on_new_stream(
            "a",
            Wasm { fails_open: true, ..absent.clone() }.resource()
        )));
        assert!(is_deny_all(on_new_stream("a", absent.resource())));
    }
    let ends = rig.subscribed(Variant::World, "a", &["auth"]);
    ends.push("1", &[rig.wasm("auth", "one").resource()]);
    while !ends.take().holds(sha256(plugin("one"))) {}
    drop(ends);
    let await_no_stream = || {
        eventually("no stream", || {
            (rig.sidecar.get("/v1/status").json()["upstream"]["streams"] == 0).then_some(())
        })
    };
    await_no_stream();
    assert!(is_deny_all(on_new_stream("b", absent.resource())));
    assert!(on_new_stream("a", absent.resource()).holds(sha256(plugin("one"))));
    await_no_stream();
    assert_eq!(on_new_stream("a", rbac("auth")), rbac("auth"));
    assert!(is_deny_all(on_new_stream("a", absent.resource())));
}

#[test]
fn a_rejected_plugin_gives_way_to_the_stand_in_only_where_envoy_has_nothing_else() {
    for variant in Variant::BOTH {
        let rig = Rig::new(Auth::None);
        let ends = rig.subscribed(variant, "node", &["new", "old"]);
        ends.push("1", &[rbac("old")]);
        ends.take();
        ends.answered("1", "1");
        for name in ["old", "new"] {
            ends.push(name, &[rig.wasm(name, "one").resource()]);
            ends.answer("no good");
            assert_eq!(ends.answered(name, "1"), "no good");
            await_state(&rig.sidecar, name, "failed", None);
        }
        assert_eq!(ends.take().text(&[1]), "new");
        ends.is_quiet();
    }
}

#[test]
fn one_answer_for_several_responses_settles_them_and_new_names_never_ride_on_a_nack() {
    let rig = Rig::new(Auth::None);
    let mut ends = rig.subscribed(Variant::World, "node", &["a", "b"]);
    ends.push("1", &[rbac("a"), rig.wasm("b", "one").resource()]);
    ends.envoy.next();
    ends.takes("one");
    ends.answered("1", "1");

    let _gate = rig.registry.hold_downloads();
    ends.push("2", &[rig.wasm("b", "two").resource()]);
    ends.push("3", &[rbac("a")]);
    ends.answer("no good");
    ends.subscribe("", &["a", "b", "c"]);
    ends.answered("2", "2");
    assert_eq!([(); 2].map(|()| ends.answered("3", "2")), ["no good", ""]);
}

#[test]
fn when_either_side_closes_so_does_the_other_and_a_slow_reader_slows_only_its_direction() {
    let Rig { home, listener, sidecar, .. } = &Rig::new(Auth::None);
    let connect = || {
        let address = format!("unix:{}", home.path("xds.sock").display());
        (Peer::connect(&address, Variant::World, &[]), listener.accept())
    };
    let (envoy, plane) = connect();
    plane.end("7");
    assert_eq!(envoy.next_or_end().unwrap_err().trim(), "7");
    assert!(
        text(&sidecar.get("/v1/status").json()["upstream"], "error")
            .starts_with("PermissionDenied")
    );
    let (envoy, plane) = connect();
    drop(plane);
    envoy.next_or_end().unwrap_err();

    let (envoy, plane) = connect();
    let large =
        Variant::World.response(CLUSTERS, "1", &[cluster("a", 1).and(FUTURE, vec![0; 1 << 20])]);
    (0..60).for_each(|_| plane.send(large.clone()));
    for _ in 0..500 {
        envoy.send(Proto::of(4, CLUSTERS));
        plane.next();
    }
    assert!(plane.written() < 20, "{}", plane.written());
    (0..60).for_each(|_| assert!(envoy.next() == large));
    drop(envoy);
    plane.next_or_end().unwrap_err();
}

#[test]
fn each_stream_gets_the_authority_certificate_and_token_of_its_time() {
    let (home, listener) = (Home::new(""), Listener::start());
    let rotate = |token: &str| {
        let (servers, clients) = (Identity::authority(), Identity::authority());
        listener.use_tls(&servers.for_loopback().demanding_clients_of(&clients));
        let client = clients.issue("larder", |_| {});
        let contents = [
            servers.pem(),
            client.pem(),
            client.key.serialize_pem(),
            format!("\u{feff}{token}\r\n"),
        ];
        ["ca", "cert", "key", "token"]
            .iter()
            .zip(contents)
            .for_each(|(name, text)| drop(home.write(name, text)));
    };
    rotate("first");
    let files = "', caFile: ca, certFile: cert, keyFile: key, tokenFile: token}";
    home.write(
        "larder.yaml",
        relaying_to(listener.port).replace("http:", "https:").replacen("'}", files, 1),
    );
    let sidecar = home.serve("-c larder.yaml --log-level trace");
    let address = format!("unix:{}", home.path("xds.sock").display());
    let connect = || {
        Peer::connect(
            &address,
            Variant::Delta,
            &[("clusterid", "west"), ("authorization", "Envoy's")],
        )
    };
    for token in ["first-secret", "second-secret"] {
        rotate(token);
        let (_envoy, plane) = (connect(), listener.accept());
        let sent: Vec<_> = plane.headers.get_all("authorization").iter().collect();
        assert!(sent == [&format!("Bearer {token}")] && plane.headers["clusterid"] == "west");
    }
    home.write("ca", Identity::authority().pem());
    let end = connect().next_or_end().unwrap_err();
    assert!(end.starts_with("14 ") && end.contains("UnknownIssuer"), "{end}");
    assert!(
        home.run(&format!("status --listen {}", sidecar.address)).stdout.contains("UnknownIssuer")
    );
    assert!(!sidecar.process.log().contains("-secret"));
}

#[test]
fn an_upstream_that_could_not_work_is_a_mistake() {
    let home = Home::new("");
    home.write("two-lines", "a\nb");
    for (upstream, words) in [
        ("caFile: ca", "it has no url"),
        ("url: 'istiod.example:15012'", "url is https://host:port"),
        ("url: 'https://user:hunter2@istiod.example'", "url is https://host:port"),
        ("url: 'http://istiod.example', tokenFile: token", "tokenFile needs an https:// url"),
        ("url: 'http://127.0.0.1:1', caFile: ca", "certificates need an https:// url"),
        ("url: 'https://127.0.0.1:1', certFile: cert", "go together"),
        ("url: 'https://127.0.0.1:1', caFile: absent", "absent"),
        ("url: 'http://127.0.0.1:1', tokenFile: two-lines", "one token"),
    ] {
        home.write(
            "larder.yaml",
            format!("envoy: {{xdsListen: 'unix:xds.sock', upstream: {{{upstream}}}}}"),
        );
        assert!(
            !home
                .run("serve -c larder.yaml")
                .exits(2)
                .complains(&[words])
                .stderr
                .contains("hunter2")
        );
    }
    home.write("larder.yaml", "envoy: {upstream: {url: 'http://127.0.0.1:1'}}");
    home.run("serve -c larder.yaml").exits(2).complains(&["needs envoy.xdsListen"]);
}
