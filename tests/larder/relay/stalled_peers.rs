//! Tests the relay when Envoy or the control plane stops reading or replying.

use super::*;

#[test]
fn an_envoy_that_stops_reading_delays_no_other_and_then_gets_only_the_latest() {
    for variant in Variant::BOTH {
        let (relay, names) = (RelayFixture::without_trials(), ["auth".to_owned()]);
        let [mut stuck, mut other] = [(); 2].map(|()| Subscriber::new(variant, "node", &names));
        let (blocked, free) =
            (relay.connect_subscriber(variant, &stuck), relay.connect_subscriber(variant, &other));
        blocked.push("1", &[relay.wasm("auth", "1").resource()]);
        stuck.ack_next(&blocked.envoy);
        blocked.expect_upstream_reply("1", "1");
        let large =
            variant.response(CLUSTERS, "1", &[cluster("a", 1).and(UNKNOWN_FIELD, [0; 1 << 20])]);
        (0..30).for_each(|_| blocked.control_plane.send(large.clone()));
        eventually("the buffers fill", || (blocked.control_plane.written() > 4).then_some(()));

        for label in ["1", "2", "3", "4"] {
            free.push(label, &[relay.wasm("auth", label).resource()]);
            other.ack_next(&free.envoy);
            assert_eq!(free.expect_upstream_reply(label, label), "");
        }
        relay.redeclare(&[], &format!("denyDigests: ['{}']", sha256(plugin("4"))));
        other.ack_next(&free.envoy);
        assert!(runs(&other, "auth", "3"));
        post(&relay.sidecar, "rollback");
        other.ack_next(&free.envoy);
        assert!(runs(&other, "auth", "2") && blocked.control_plane.written() < 20);

        let responses = (0..31).map(|_| blocked.envoy.next());
        let [update] = responses.filter(|it| *it != large).collect::<Vec<_>>().try_into().unwrap();
        assert!(update.contains(sha256(plugin("2"))));
    }
}

#[test]
fn a_stream_to_a_stalled_control_plane_is_closed_when_envoy_leaves() {
    let (relay, names) = (RelayFixture::without_trials(), ["auth".to_owned()]);
    let mut envoy = Subscriber::new(Variant::Sotw, "node", &names);
    let peers = relay.connect_subscriber(Variant::Sotw, &envoy);
    peers.push("1", &[relay.wasm("auth", "one").resource()]);
    envoy.ack_next(&peers.envoy);
    await_status(&relay.sidecar, "auth", |status| items(&status["proxies"]).len() == 1);
    let before = peers.envoy.written();
    (0..8).for_each(|_| peers.envoy.send(Proto::of(4, CLUSTERS).and(UNKNOWN_FIELD, [0; 1 << 20])));
    eventually("the buffers fill", || (peers.envoy.written() > before + 2).then_some(()));
    drop(peers.envoy);
    await_status(&relay.sidecar, "auth", |status| items(&status["proxies"]).is_empty());
}

#[test]
fn a_plugin_whose_answer_envoy_has_skipped_is_sent_again() {
    let (relay, names) = (RelayFixture::without_trials(), names(2));
    let mut envoy = Subscriber::new(Variant::Sotw, "node", &names);
    let peers = relay.connect_subscriber(Variant::Sotw, &envoy);
    peers.push("1", &relay.warm_resources(&names, "one"));
    let skipped = Variant::Sotw.resources(&peers.envoy.next())[0].text(&[1]);
    envoy.ack_next(&peers.envoy);
    assert_eq!(envoy.reply(&peers.envoy, &peers.envoy.next(), "no good"), [skipped]);
    assert_eq!(peers.expect_upstream_reply("1", ""), "no good");
}

#[test]
fn a_late_nack_does_not_reject_a_newer_push_of_the_plugin() {
    for variant in Variant::BOTH {
        let (relay, names) = (RelayFixture::without_trials(), ["auth".to_owned()]);
        let mut envoy = Subscriber::new(variant, "node", &names);
        let peers = relay.connect_subscriber(variant, &envoy);
        peers.push("1", &[relay.wasm("auth", "one").resource()]);
        let first = peers.envoy.next();
        peers.push("2", &[relay.wasm("auth", "two").resource()]);
        await_state(&relay.sidecar, "auth", "ready", Some(&plugin("two")));
        envoy.reply(&peers.envoy, &first, "no good");
        envoy.ack_next(&peers.envoy);
        assert!(runs(&envoy, "auth", "two"));
        assert_eq!(
            [peers.expect_upstream_reply("1", ""), peers.expect_upstream_reply("2", "2")],
            ["no good", ""]
        );
    }
}

#[test]
fn a_control_plane_that_stops_reading_delays_no_declared_plugin_on_the_same_connection() {
    let relay = RelayFixture::without_trials();
    relay.redeclare(&[auth(&relay.wasm("", "one").url, "")], "");
    await_state(&relay.sidecar, "auth", "ready", Some(&plugin("one")));
    let connection = larder_testkit::xds::Connection::open(&address(&relay.home));
    let (ads, _plane) = (connection.ads(Variant::Sotw, &[]), relay.listener.accept());
    (0..100).for_each(|_| ads.send(Proto::of(4, CLUSTERS).and(UNKNOWN_FIELD, [0; 100_000])));
    eventually("the buffers fill", || {
        let before = ads.written();
        std::thread::sleep(std::time::Duration::from_millis(500));
        (before > 10 && ads.written() == before).then_some(())
    });
    let (own, names) = (connection.ecds(Variant::Sotw), ["auth".to_owned()]);
    // Real Envoy's requests are this large, since they list its extensions.
    let mut envoy = Subscriber::new(Variant::Sotw, &"node".repeat(10_000), &names);
    envoy.subscribe(&own);
    assert_eq!(envoy.ack_next(&own), names);
}
