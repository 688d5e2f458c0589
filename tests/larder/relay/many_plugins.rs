//! Tests the relay with up to the maximum number of resources.

use super::*;

/// More plugins than the version string of every response has room for.
const MANY: usize = 80;

fn a_thousand_plugins_arrive_and_a_new_stream_costs_one_response(variant: Variant) {
    let (relay, names) = (RelayFixture::without_trials(), names(1000));
    let mut resources = relay.warm_resources(&names, "one");
    let mut envoy = Subscriber::new(variant, "node", &names);
    let peers = relay.connect_subscriber(variant, &envoy);
    peers.push("1", &resources);
    envoy.ack_resources(&peers.envoy, 1000);
    assert_eq!(peers.expect_upstream_reply("1", "1"), "");
    assert!(names.iter().all(|name| runs(&envoy, name, "one")));

    // In state-of-the-world, the push repeats all the others.
    resources[999] = relay.wasm(&names[999], "two").resource();
    peers.push("2", &resources);
    envoy.ack_resources(&peers.envoy, 1);
    assert!(runs(&envoy, &names[999], "two"));
    assert_eq!(peers.expect_upstream_reply("2", "2"), "");
    peers.control_plane.end("14");
    assert_eq!(envoy.ack_until_end(&peers.envoy), [""; 0]);

    let peers = relay.connect_subscriber(variant, &envoy);
    peers.push("3", &resources);
    let responses = envoy.ack_resources(&peers.envoy, 1000);
    assert!(variant == Variant::Delta || responses < 100, "{responses}");
    assert_eq!(peers.expect_upstream_reply("3", "3"), "");

    // The limit counts plugins in use, so it is reached only while the first Envoy is connected.
    let mut successor = Subscriber::new(variant, "successor", &names[..1]);
    let other = relay.connect_subscriber(variant, &successor);
    other.push("4", &resources[..1]);
    assert!(other.expect_upstream_reply("4", "").contains("more than 1000"));
    drop(peers);
    await_status(&relay.sidecar, &names[999], |status| items(&status["proxies"]).is_empty());
    other.push("5", &resources[..1]);
    successor.ack_next(&other.envoy);
    assert!(runs(&successor, &names[0], "one"));
}

#[test]
fn a_thousand_plugins_are_relayed_in_state_of_the_world() {
    a_thousand_plugins_arrive_and_a_new_stream_costs_one_response(Variant::Sotw);
}

#[test]
fn a_thousand_plugins_are_relayed_in_delta() {
    a_thousand_plugins_arrive_and_a_new_stream_costs_one_response(Variant::Delta);
}

#[test]
fn each_of_many_small_pushes_gets_its_own_answer_however_late_envoy_is() {
    let (relay, names) = (RelayFixture::without_trials(), names(1500));
    let mut envoy = Subscriber::new(Variant::Delta, "node", &names);
    let (peers, gate) =
        (relay.connect_subscriber(Variant::Delta, &envoy), relay.registry.hold_downloads());
    peers.push("0", &[relay.wasm(&names[0], "one").resource()]);
    (1..1500).for_each(|number| peers.push(&number.to_string(), &[rbac(&names[number])]));
    let responses: Vec<_> = (1..1500).map(|_| peers.envoy.next()).collect();
    let nack = |number| if number == 7 { "no good" } else { "" };
    for (number, response) in (1..).zip(&responses) {
        envoy.reply(&peers.envoy, response, nack(number));
    }
    gate.open();
    envoy.ack_next(&peers.envoy);
    (0..1500).for_each(|it| assert_eq!(peers.expect_upstream_reply(&it.to_string(), ""), nack(it)));
}

#[test]
fn a_sidecar_that_has_lost_its_cache_leaves_every_running_plugin_alone() {
    for variant in Variant::BOTH {
        let (mut relay, names) = (RelayFixture::without_trials(), names(MANY + 1));
        let mut resources = relay.warm_resources(&names[..MANY], "one");
        let mut envoy = Subscriber::new(variant, "node", &names);
        let peers = relay.connect_subscriber(variant, &envoy);
        peers.push("1", &resources);
        envoy.ack_resources(&peers.envoy, MANY);
        // Envoy's last version string is then the control plane's.
        resources.push(rbac(&names[MANY]));
        peers.push("2", &resources[MANY..]);
        envoy.ack_resources(&peers.envoy, 1);
        peers.control_plane.end("14");
        envoy.ack_until_end(&peers.envoy);

        relay.sidecar.stop();
        fs::remove_dir_all(relay.home.cache()).unwrap();
        relay.registry.tamper("/", |_, _, _| error(404, "MANIFEST_UNKNOWN", "unknown"));
        relay.sidecar = relay.home.serve("-c larder.yaml");
        for version in ["3", "4"] {
            let peers = relay.connect_subscriber(variant, &envoy);
            peers.push(version, &resources);
            assert_eq!(envoy.ack_next(&peers.envoy), names[MANY..]);
            assert_eq!(peers.expect_upstream_reply(version, version), "");
            peers.control_plane.end("14");
            assert_eq!(envoy.ack_until_end(&peers.envoy), [""; 0]);
        }
    }
}

#[test]
fn a_nack_of_a_response_with_several_plugins_is_traced_to_one_of_them() {
    for variant in Variant::BOTH {
        let (relay, names) = (RelayFixture::without_trials(), names(3));
        let url = relay.wasm("", "one").url;
        let declared: Vec<_> = names.iter().map(|it| format!("name: {it}, url: '{url}'")).collect();
        relay.redeclare(&declared, "");
        for name in &names {
            await_state(&relay.sidecar, name, "ready", Some(&plugin("one")));
        }
        let mut envoy = Subscriber::new(variant, "node", &names);
        let first = relay.connect(variant);
        envoy.subscribe(&first.envoy);
        envoy.ack_resources(&first.envoy, 3);

        let stream = relay.connect(variant);
        envoy.subscribe(&stream.envoy);
        assert_eq!(envoy.reply(&stream.envoy, &stream.envoy.next(), "no good"), names);
        for (name, nack) in names.iter().zip(["", "", "no good"]) {
            assert_eq!(envoy.reply(&stream.envoy, &stream.envoy.next(), nack), [name.as_str()]);
        }
        await_state(&relay.sidecar, &names[2], "degraded", None);
        await_state(&relay.sidecar, &names[0], "ready", Some(&plugin("one")));
    }
}
