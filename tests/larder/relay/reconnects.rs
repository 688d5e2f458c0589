//! Tests the relay with a control plane that disconnects and comes back.

use super::*;

#[test]
fn reconnecting_repeats_no_work_and_an_undelivered_change_is_sent_first() {
    for variant in Variant::BOTH {
        let (relay, names) = (RelayFixture::new(Auth::None), names(3));
        let url = relay.wasm("", "one").url;
        let resource = |name: &String| Wasm::new(name, &url).with(POLICY, "Always").resource();
        let resources: Vec<_> = names.iter().map(resource).collect();
        let mut envoy = Subscriber::new(variant, "node", &names);
        let peers = relay.connect_subscriber(variant, &envoy);
        peers.push("1", &resources);
        envoy.ack_resources(&peers.envoy, 3);
        for name in &names {
            await_status(&relay.sidecar, name, |status| status["accepted"].is_string());
        }
        drop(peers);
        let written = || -> Vec<_> {
            let all = files(&relay.home.cache().join("state")).into_iter();
            all.map(|path| (path.metadata().unwrap().modified().unwrap(), path)).collect()
        };
        let before = written();
        relay.registry.take_requests();

        for round in 0..20 {
            let peers = relay.connect_subscriber(variant, &envoy);
            if round % 4 == 3 && variant == Variant::Delta {
                // The control plane has restarted, and has no resources yet.
                peers
                    .control_plane
                    .send(variant.response(EXTENSIONS, "0", &[]).each(6, &names[..2]));
                peers.reply("");
                peers.expect_upstream_reply("0", "");
            }
            if round % 4 > 0 {
                peers.push("1", &resources);
            }
            if round % 4 > 1 {
                envoy.ack_resources(&peers.envoy, 3);
                assert_eq!(peers.expect_upstream_reply("1", "1"), "");
            }
        }
        assert!(names.iter().all(|name| runs(&envoy, name, "one")));
        assert_eq!((relay.registry.take_requests().len(), written()), (0, before));
        assert!(!relay.sidecar.process.log().contains("forgotten"));

        // The push is all that gets through before the stream ends.
        let peers = relay.connect_subscriber(variant, &envoy);
        peers.push("2", &[relay.wasm(&names[2], "two").resource()]);
        await_state(&relay.sidecar, &names[2], "ready", Some(&plugin("two")));
        drop(peers);
        let peers = relay.connect_subscriber(variant, &envoy);
        assert_eq!(envoy.ack_next(&peers.envoy), names[2..]);
        assert!(runs(&envoy, &names[2], "two"));
    }
}

#[test]
fn a_rollback_and_a_denial_reach_envoy_while_the_control_plane_is_away() {
    for variant in Variant::BOTH {
        let (relay, names) = (RelayFixture::without_trials(), ["auth", "limit"].map(String::from));
        let mut envoy = Subscriber::new(variant, "node", &names);
        let peers = relay.connect_subscriber(variant, &envoy);
        for label in ["one", "two"] {
            peers.push(label, &names.each_ref().map(|name| relay.wasm(name, label).resource()));
            envoy.ack_resources(&peers.envoy, 2);
            peers.expect_upstream_reply(label, label);
        }
        drop(peers);
        let RelayFixture { home, listener, sidecar, .. } = relay;
        let settings = relaying_to(listener.port);
        let mut reconnect = || {
            let stream = Peer::connect(&address(&home), variant, &[]);
            envoy.subscribe(&stream);
            envoy.ack_until_end(&stream)
        };
        // Make the control plane unreachable but keep its port, so that no other test's server gets
        // it.
        listener.use_tls(&Identity::authority().for_loopback());
        assert_eq!(reconnect(), [""; 0]);
        // A stream may end before its subscription has been read, and Envoy then opens another.
        let mut next_update =
            || eventually("an update", || Some(reconnect()).filter(|it| !it.is_empty()));
        post(&sidecar, "rollback");
        assert_eq!(next_update(), ["auth"]);

        declare(&home, &[], &format!("{settings}denyDigests: ['{}']", sha256(plugin("two"))));
        await_status(&sidecar, "limit", |status| status["sha256"] == sha256(plugin("one")));
        assert_eq!(next_update(), ["limit"]);
        assert!(names.iter().all(|name| runs(&envoy, name, "one")));
    }
}
