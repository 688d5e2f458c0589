//! Tests the ACKs and NACKs that the relay sends to the control plane.

use super::*;

#[test]
fn a_nack_by_envoy_or_the_relay_goes_upstream_with_the_last_accepted_version() {
    for variant in Variant::BOTH {
        let relay = RelayFixture::new(Auth::None);
        let peers = relay.connect_and_subscribe(variant, "node", &["auth", "bad"]);
        peers.push("1", &[relay.wasm("auth", "one").resource()]);
        peers.ack_plugin("one");
        peers.expect_upstream_reply("1", "1");
        peers.push("2", &[relay.wasm("auth", "two").resource()]);
        peers.reply("no good");
        assert_eq!(peers.expect_upstream_reply("2", "1"), "no good");
        peers.ack_plugin("one");
        peers.push("3", &[relay.wasm("auth", "two").resource()]);
        assert!(peers.expect_upstream_reply("3", "1").contains("no good"));
        let since = std::time::Instant::now();
        for _ in 0..2 {
            peers.push("3", &[relay.wasm("auth", "two").resource()]);
            assert!(peers.expect_upstream_reply("3", "1").contains("no good"));
        }
        assert!(since.elapsed().as_secs() >= 1, "repeated pushes are refused in a hot loop");

        let kind = relay.wasm("", "one").resource().text(&[2, 1]);
        let bad = Proto::of(1, "bad").and(2, Proto::any(&kind, b"\x0a\x7fhunter2"));
        peers.push("4", &[bad, relay.wasm("auth", "three").resource()]);
        let error = peers.expect_upstream_reply("4", "1");
        assert!(
            error.starts_with("\"bad\": failed to decode") && !error.contains("hunter2"),
            "{error}"
        );
        peers.ack_plugin("three");
        peers.assert_quiet();
    }
}

#[test]
fn a_time_to_live_is_kept_and_renewed_and_a_removal_ends_the_plugin() {
    let relay = RelayFixture::new(Auth::None);
    let peers = relay.connect_and_subscribe(Variant::Delta, "node", &["auth"]);
    let wrapper = Proto::of(1, "7")
        .and(3, "auth")
        .and(6, Proto::default().number(1, 60))
        .and(UNKNOWN_FIELD, "x");
    let whole =
        wrapper.clone().and(2, Proto::any(EXTENSIONS, relay.wasm("auth", "one").resource()));
    for (version, entry) in [("1", whole), ("2", wrapper.clone())] {
        peers.control_plane.send(
            Variant::Delta
                .response(EXTENSIONS, version, &[])
                .and(2, entry)
                .and(7, Proto::of(1, "istiod")),
        );
        let response = peers.reply("");
        assert_eq!(
            [6, UNKNOWN_FIELD].map(|tag| response.at(&[2, tag])),
            [6, UNKNOWN_FIELD].map(|tag| wrapper.at(&[tag]))
        );
        assert!(response.contains(sha256(plugin("one"))) && response.text(&[7, 1]) == "istiod");
        peers.expect_upstream_reply(version, "");
    }
    let removal = Variant::Delta.response(EXTENSIONS, "3", &[]).and(6, "auth");
    peers.control_plane.send(removal.clone());
    assert_eq!(peers.reply(""), removal);
    eventually("it is forgotten", || {
        (relay.sidecar.get("/v1/plugins/auth").status == 404).then_some(())
    });
    assert_eq!(relay.home.run("list --json").column("held"), [false]);
    assert_eq!(files(&relay.home.cache().join("state/v1/plugins")), [""; 0].map(PathBuf::from));
}

#[test]
fn a_heartbeat_renews_a_non_wasm_filter_though_envoy_has_the_relays_version() {
    let relay = RelayFixture::new(Auth::None);
    let peers = relay.connect_and_subscribe(Variant::Sotw, "node", &["auth", "other"]);
    peers.push("1", &[relay.wasm("auth", "one").resource()]);
    peers.ack_plugin("one");
    let heartbeat = Proto::of(1, "2").and(3, "other").and(6, Proto::default().number(1, 60));
    for wrapper in [heartbeat.clone().and(2, Proto::any(EXTENSIONS, rbac("other"))), heartbeat] {
        let entry = Proto::any("type.googleapis.com/envoy.service.discovery.v3.Resource", wrapper);
        peers.control_plane.send(Variant::Sotw.response(EXTENSIONS, "2", &[]).and(2, entry));
        let wrapper = peers.ack_next();
        assert_eq!(wrapper.at(&[2, 2]), rbac("other"));
        assert_eq!(wrapper.at(&[6]), Proto::default().number(1, 60));
    }
}

#[test]
fn a_rejected_plugin_gets_the_stand_in_only_if_envoy_has_no_earlier_filter() {
    for variant in Variant::BOTH {
        let relay = RelayFixture::new(Auth::None);
        let peers = relay.connect_and_subscribe(variant, "node", &["new", "old"]);
        peers.push("1", &[rbac("old")]);
        peers.ack_next();
        peers.expect_upstream_reply("1", "1");
        for name in ["old", "new"] {
            peers.push(name, &[relay.wasm(name, "one").resource()]);
            peers.reply("no good");
            assert_eq!(peers.expect_upstream_reply(name, "1"), "no good");
            await_state(&relay.sidecar, name, "failed", None);
        }
        assert_eq!(peers.ack_next().text(&[1]), "new");
        peers.assert_quiet();
    }
}

#[test]
fn a_replacement_that_envoy_rejects_leaves_the_last_good_version_even_if_its_repeat_is_acked() {
    for variant in Variant::BOTH {
        let relay = RelayFixture::new(Auth::None);
        let peers = relay.connect_and_subscribe(variant, "node", &["auth"]);
        peers.push("1", &[relay.wasm("auth", "one").resource()]);
        peers.ack_plugin("one");
        peers.expect_upstream_reply("1", "1");
        for (error, accepted) in [("no good", "1"), ("", "2")] {
            peers.push("2", &[rbac("auth")]);
            peers.reply(error);
            assert_eq!(peers.expect_upstream_reply("2", accepted), error);
        }
        let broken = relay.registry.push("plugin:broken", b"no module");
        peers.push("3", &[Wasm::new("auth", &broken).resource()]);
        peers.ack_plugin("one");
    }
}

#[test]
fn one_ack_covers_earlier_responses_and_new_names_are_never_sent_in_a_nack() {
    let relay = RelayFixture::new(Auth::None);
    let mut peers = relay.connect_and_subscribe(Variant::Sotw, "node", &["a", "b"]);
    peers.push("1", &[rbac("a"), relay.wasm("b", "one").resource()]);
    peers.envoy.next();
    peers.ack_plugin("one");
    peers.expect_upstream_reply("1", "1");

    let _gate = relay.registry.hold_downloads();
    peers.push("2", &[relay.wasm("b", "two").resource()]);
    peers.push("3", &[rbac("a")]);
    peers.reply("no good");
    peers.subscribe("", &["a", "b", "c"]);
    peers.expect_upstream_reply("2", "2");
    assert_eq!([(); 2].map(|()| peers.expect_upstream_reply("3", "2")), ["no good", ""]);
}

#[test]
fn a_subscription_that_races_with_a_push_is_resent_without_waiting_for_the_pull() {
    let relay = RelayFixture::new(Auth::None);
    let (mut peers, _gate) = (
        relay.connect_and_subscribe(Variant::Sotw, "node", &["a"]),
        relay.registry.hold_downloads(),
    );
    peers.subscribe("", &["a", "b"]);
    assert_eq!(peers.next_request().nonce, "");
    peers.push("1", &[Wasm { timeout_seconds: 3600, ..relay.wasm("a", "one") }.resource()]);
    let request = peers.next_request();
    assert_eq!((request.nonce.as_str(), request.names), ("nonce-1", peers.names));
}
