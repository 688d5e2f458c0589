//! Tests how the relay turns the control plane's Wasm filters into plugins for Envoy.

use super::*;

#[test]
fn a_private_plugin_is_delivered_and_its_secret_reaches_neither_envoy_nor_a_log_nor_the_disk() {
    let relay = RelayFixture::new(Auth::Basic);
    let name = "extensions.istio.io/wasmplugin/../../team.\"auth\" \\ <b>";
    let secret = docker_config(&relay.registry.host(), PASSWORD);
    let wasm = Wasm { has_unknown_fields: true, ..relay.wasm(name, "one").with(SECRET, &secret) };
    let peers = relay.connect_and_subscribe(Variant::Sotw, "node", &[name]);
    peers.push("1", &[wasm.resource()]);
    let resource = peers.ack_next();
    assert!(
        resource.contains(sha256(plugin("one")))
            && resource.contains("future vm")
            && !resource.contains("ISTIO")
    );
    assert_eq!(peers.expect_upstream_reply("1", "1"), "");

    let status = relay
        .home
        .larder("refresh --json --listen")
        .args([&relay.sidecar.address, name])
        .output()
        .unwrap();
    let status = CommandOutput::from(status).exits(0).objects().remove(0);
    assert_eq!(
        (text(&status, "name"), &status["relayed"], text(&status, "accepted")),
        (name, &true.into(), &*sha256(plugin("one")))
    );
    let pages = ["/", "/v1/status", "/metrics"].map(|route| relay.sidecar.get(route).text());
    assert!(
        pages[2].contains(r#"team.\"auth\" \\ <b>",state="ready"} 1"#) && !pages[0].contains("<b>")
    );
    assert!(pages[2].contains("larder_relay_conversions_total{result=\"success\"} 1\n"));
    let on_disk = files(relay.home.dir.path()).into_iter().filter_map(|path| fs::read(path).ok());
    let saved = fs::read(&files(&relay.home.cache().join("state/v1/plugins"))[0]).unwrap();
    let saved: Value = serde_json::from_slice(&saved).unwrap();
    let template = larder_testkit::unbase64(text(&saved["versions"][0]["settings"], "template"));
    let encoded = &larder_testkit::basic(PASSWORD)["Basic ".len()..];
    for bytes in
        on_disk.chain([template, relay.sidecar.process.log().into(), pages.concat().into()])
    {
        assert!(![PASSWORD, encoded].iter().any(|part| Proto(bytes.clone()).contains(part)));
    }
    assert_eq!(relay.home.run("list --json").column("held"), [true]);
}

#[test]
fn a_slow_pull_delays_nothing_else_and_never_overwrites_a_newer_version() {
    for variant in Variant::BOTH {
        let (relay, slow) =
            (RelayFixture::new(Auth::None), larder_testkit::server::Gate::default());
        let (gate, part) = (slow.clone(), sha256(plugin("slow")));
        relay.registry.tamper("/blobs/", move |_, request, reply| {
            match request.path.contains(&part) {
                true => {
                    reply.delivered(larder_testkit::server::Delivery::HeldAfter(50, gate.clone()))
                }
                false => reply,
            }
        });
        let mut peers = relay.connect_and_subscribe(variant, "node", &["a", "b", "c", "d"]);
        let slow_as = |name| relay.wasm(name, "slow").resource();
        peers.push(
            "1",
            &[slow_as("a"), relay.wasm("b", "quick").resource(), rbac("c"), slow_as("d")],
        );
        assert_eq!(peers.ack_next(), rbac("c"));
        peers.ack_plugin("quick");
        peers.assert_quiet();

        // The new subscription goes upstream with the latest nonce, though the pull is still
        // running.
        peers.subscribe("", &["a", "b", "c", "d", "e"]);
        let request = peers.next_request();
        assert!(
            request.names.contains(&"e".into())
                && (variant == Variant::Delta || request.nonce == "nonce-1")
        );
        peers.push("2", &[relay.wasm("a", "newer").resource(), rbac("d")]);
        assert_eq!(peers.ack_next(), rbac("d"));
        peers.ack_plugin("newer");
        if variant == Variant::Delta {
            peers.expect_upstream_reply("1", "");
        }
        peers.expect_upstream_reply("2", "2");
        slow.open();
        relay.home.run(&format!("warm {}", relay.wasm("", "slow").url)).exits(0);
        await_state(&relay.sidecar, "a", "ready", Some(&plugin("newer")));
        peers.assert_quiet();
    }
}

#[test]
fn a_failed_pull_gets_the_stand_in_and_the_plugin_follows_with_no_new_push() {
    for variant in Variant::BOTH {
        let relay = RelayFixture::new(Auth::None);
        let peers = relay.connect_and_subscribe(variant, "node", &["auth"]);
        let wasm = Wasm::new("auth", &relay.registry.oci("late:v1")).with(POLICY, "Always");
        peers.push("1", &[wasm.resource()]);
        assert_eq!(
            peers.ack_next(),
            Proto::of(1, "auth").and(2, Proto::any(&rbac("").text(&[2, 1]), Proto::of(1, [])))
        );
        peers.expect_upstream_reply("1", "1");
        assert_eq!(relay.sidecar.get("/readyz").status, 200);
        relay.registry.push("late:v1", &plugin("one"));
        peers.ack_plugin("one");
        peers.assert_quiet();

        // As in Istio, `Always` asks again when the resource's version changes.
        relay.registry.push("late:v1", &plugin("two"));
        peers.push("2", &[Wasm { configuration: "new".into(), ..wasm.clone() }.resource()]);
        peers.ack_plugin("one");
        peers.expect_upstream_reply("2", "2");
        peers.push("3", &[wasm.clone().with(VERSION, "2").resource()]);
        peers.ack_plugin("two");
        peers.expect_upstream_reply("3", "3");

        relay.registry.push("late:v1", &broken());
        let file = Wasm::new("auth", "file:///etc/passwd");
        for (version, wasm, code) in [
            ("4", wasm.clone().with(VERSION, "3"), "incompatible_module"),
            ("5", wasm.with(SECRET, ""), "access_denied"),
            ("6", file, "forbidden_source"),
        ] {
            peers.push(version, &[wasm.resource()]);
            peers.expect_upstream_reply(version, version);
            assert_eq!(
                await_state(&relay.sidecar, "auth", "degraded", Some(&plugin("two")))["code"],
                code
            );
        }
        peers.assert_quiet();
    }
}

#[test]
fn the_stand_in_comes_at_the_resources_timeout_and_follows_its_failure_policy() {
    let relay = RelayFixture::new(Auth::None);
    let (peers, gate) = (
        relay.connect_and_subscribe(Variant::Sotw, "node", &["auth"]),
        relay.registry.hold_downloads(),
    );
    peers.push(
        "1",
        &[Wasm { timeout_seconds: 1, failure_policy: 3, ..relay.wasm("auth", "one") }.resource()],
    );
    assert!(peers.ack_next().at(&[2]) == Proto::of(1, rbac("").text(&[2, 1])));
    peers.expect_upstream_reply("1", "1");
    gate.open();
    assert!(peers.reply("too late").contains(sha256(plugin("one"))));
    assert_eq!(peers.expect_upstream_reply("1", "1"), "too late");
}

#[test]
fn a_declared_plugin_overrides_a_relayed_one_and_two_envoys_may_get_different_versions() {
    for variant in Variant::BOTH {
        let relay = RelayFixture::new(Auth::None);
        let settings = relaying_to(relay.listener.port);
        declare(&relay.home, &[auth(&relay.wasm("", "declared").url, "")], &settings);
        eventually("a reload", || {
            (relay.sidecar.get("/v1/plugins/auth").status == 200).then_some(())
        });
        let mut first = relay.connect(variant);
        first.subscribe("first", &["auth"]);
        first.ack_plugin("declared");
        first.subscribe("", &["auth", "limit"]);
        let request = first.control_plane.next();
        assert!(variant.read(&request).names == ["limit"] && request.contains("first"));
        first.push("1", &[rbac("auth"), relay.wasm("limit", "one").resource()]);
        first.ack_plugin("one");
        first.expect_upstream_reply("1", "1");

        let second = relay.connect_and_subscribe(variant, "second", &["limit"]);
        second.push("1", &[relay.wasm("limit", "two").resource()]);
        second.ack_plugin("two");
        first.assert_quiet();

        declare(&relay.home, &[], &settings);
        assert!(first.next_request().names.contains(&"auth".into()));
        first.push("2", &[relay.wasm("auth", "relayed").resource()]);
        while !first.ack_next().contains(sha256(plugin("relayed"))) {}
        assert_eq!(post(&relay.sidecar, "rollback")["sha256"], sha256(plugin("declared")));
    }
}

#[test]
fn a_new_stream_gets_nothing_that_was_meant_for_an_older_push_or_another_envoy() {
    let relay = RelayFixture::new(Auth::None);
    let absent = Wasm::new("auth", &relay.registry.oci("absent:v1"));
    let is_deny_all = |resource: Proto| resource.at(&[2, 2]) == Proto::of(1, []);
    let on_new_stream = |node, resource: Proto| {
        let peers = relay.connect_and_subscribe(Variant::Sotw, node, &["auth"]);
        peers.push("1", &[resource]);
        peers.ack_next()
    };
    for _ in 0..10 {
        assert!(!is_deny_all(on_new_stream(
            "a",
            Wasm { failure_policy: 3, ..absent.clone() }.resource()
        )));
        assert!(is_deny_all(on_new_stream("a", absent.resource())));
    }
    let peers = relay.connect_and_subscribe(Variant::Sotw, "a", &["auth"]);
    peers.push("1", &[relay.wasm("auth", "one").resource()]);
    while !peers.ack_next().contains(sha256(plugin("one"))) {}
    drop(peers);
    let await_no_stream = || {
        eventually("no stream", || {
            (relay.sidecar.get("/v1/status").json()["upstream"]["streams"] == 0).then_some(())
        })
    };
    await_no_stream();
    assert!(is_deny_all(on_new_stream("b", absent.resource())));
    assert!(on_new_stream("a", absent.resource()).contains(sha256(plugin("one"))));
    await_no_stream();
    let peers = relay.connect_and_subscribe(Variant::Sotw, "a", &["auth"]);
    peers.push("1", &[rbac("auth")]);
    peers.reply("no good");
    peers.expect_upstream_reply("1", "");
    peers.push("2", &[absent.resource()]);
    peers.ack_plugin("one");
    peers.expect_upstream_reply("2", "2");
    peers.push("3", &[rbac("auth")]);
    peers.ack_next();
    peers.expect_upstream_reply("3", "3");
    assert!(is_deny_all(on_new_stream("a", absent.resource())));
}
