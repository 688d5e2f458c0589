//! Tests the relay's streams: forwarding, closing, backpressure and TLS.

use super::*;

#[test]
fn what_needs_no_rewrite_passes_byte_for_byte_at_any_size() {
    let relay = RelayFixture::new(Auth::None);
    for variant in Variant::BOTH {
        let mut peers = relay.connect(variant);
        let request = variant.request(
            "node",
            &DiscoveryRequest { type_url: CLUSTERS.into(), ..DiscoveryRequest::default() },
        );
        let request = Proto([Proto::of(UNKNOWN_FIELD, vec![7; 20 << 20]).0, request.0].concat());
        peers.envoy.send(request.clone());
        assert!(peers.control_plane.next() == request);
        let response = variant
            .response(CLUSTERS, "1", &[cluster("big", 1).and(UNKNOWN_FIELD, vec![7; 40 << 20])])
            .number(UNKNOWN_FIELD, 1);
        peers.control_plane.send(response.clone());
        assert!(peers.envoy.next() == response);

        peers.subscribe("", &["local", "other"]);
        peers.next_request();
        let local = Wasm {
            variables: Vec::new(),
            has_unknown_fields: true,
            ..Wasm::new("local", "/opt/a.wasm")
        };
        let response = variant
            .response(EXTENSIONS, "2", &[local.resource(), rbac("other")])
            .and(UNKNOWN_FIELD, "x");
        peers.control_plane.send(response.clone());
        assert_eq!(peers.reply("no good"), response);
        assert_eq!(peers.expect_upstream_reply("2", ""), "no good");

        peers.push("3", &[rbac("other"), local.clone().with(SECRET, "hunter2").resource()]);
        assert_eq!(variant.resources(&peers.reply("")), [rbac("other"), local.resource()]);
        assert_eq!(peers.expect_upstream_reply("3", "3"), "");
    }
}

#[test]
fn when_either_side_closes_so_does_the_other_and_a_slow_reader_slows_only_its_direction() {
    let RelayFixture { home, listener, sidecar, .. } = &RelayFixture::new(Auth::None);
    let connect = || {
        let address = format!("unix:{}", home.path("xds.sock").display());
        (Peer::connect(&address, Variant::Sotw, &[]), listener.accept())
    };
    let (envoy, control_plane) = connect();
    assert!(has_metric(sidecar, "larder_relay_upstream_up 1"));
    control_plane.end("7");
    assert_eq!(envoy.next_or_end().unwrap_err().trim(), "7");
    assert!(
        text(&sidecar.get("/v1/status").json()["upstream"], "error")
            .starts_with("PermissionDenied")
    );
    assert!(has_metric(sidecar, "larder_relay_upstream_up 0"));
    let (envoy, control_plane) = connect();
    drop(control_plane);
    envoy.next_or_end().unwrap_err();

    let (envoy, control_plane) = connect();
    let large = Variant::Sotw.response(
        CLUSTERS,
        "1",
        &[cluster("a", 1).and(UNKNOWN_FIELD, vec![0; 1 << 20])],
    );
    (0..60).for_each(|_| control_plane.send(large.clone()));
    for _ in 0..500 {
        envoy.send(Proto::of(4, CLUSTERS));
        control_plane.next();
    }
    assert!(control_plane.written() < 20, "{}", control_plane.written());
    (0..60).for_each(|_| assert!(envoy.next() == large));
    drop(envoy);
    control_plane.next_or_end().unwrap_err();
}

#[test]
fn each_new_stream_uses_the_current_ca_certificate_and_token() {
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
        let (_envoy, control_plane) = (connect(), listener.accept());
        let sent: Vec<_> = control_plane.headers.get_all("authorization").iter().collect();
        assert!(
            sent == [&format!("Bearer {token}")] && control_plane.headers["clusterid"] == "west"
        );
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
fn an_invalid_upstream_is_a_configuration_error() {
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
                .stderr_contains(&[words])
                .stderr
                .contains("hunter2")
        );
    }
    home.write("larder.yaml", "envoy: {upstream: {url: 'http://127.0.0.1:1'}}");
    home.run("serve -c larder.yaml").exits(2).stderr_contains(&["needs envoy.xdsListen"]);
}
