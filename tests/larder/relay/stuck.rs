//! A side that stops reading, or answering.

use super::*;

#[test]
fn an_envoy_that_stops_reading_delays_no_other_and_then_gets_only_the_latest() {
    for variant in Variant::BOTH {
        let (rig, names) = (Rig::without_trials(), ["auth".to_owned()]);
        let [mut stuck, mut other] = [(); 2].map(|()| Subscriber::new(variant, "node", &names));
        let (blocked, free) = (rig.resumed(variant, &stuck), rig.resumed(variant, &other));
        blocked.push("1", &[rig.wasm("auth", "1").resource()]);
        stuck.take(&blocked.envoy);
        blocked.answered("1", "1");
        let large = variant.response(CLUSTERS, "1", &[cluster("a", 1).and(FUTURE, [0; 1 << 20])]);
        (0..30).for_each(|_| blocked.plane.send(large.clone()));
        eventually("the buffers fill", || (blocked.plane.written() > 4).then_some(()));

        for label in ["1", "2", "3", "4"] {
            free.push(label, &[rig.wasm("auth", label).resource()]);
            other.take(&free.envoy);
            assert_eq!(free.answered(label, label), "");
        }
        rig.redeclare(&[], &format!("denyDigests: ['{}']", sha256(plugin("4"))));
        other.take(&free.envoy);
        assert!(runs(&other, "auth", "3"));
        post(&rig.sidecar, "rollback");
        other.take(&free.envoy);
        assert!(runs(&other, "auth", "2") && blocked.plane.written() < 20);

        let responses = (0..31).map(|_| blocked.envoy.next());
        let [update] = responses.filter(|it| *it != large).collect::<Vec<_>>().try_into().unwrap();
        assert!(update.holds(sha256(plugin("2"))));
    }
}

#[test]
fn a_control_plane_that_stops_reading_is_let_go_when_envoy_leaves() {
    let (rig, names) = (Rig::without_trials(), ["auth".to_owned()]);
    let mut envoy = Subscriber::new(Variant::World, "node", &names);
    let ends = rig.resumed(Variant::World, &envoy);
    ends.push("1", &[rig.wasm("auth", "one").resource()]);
    envoy.take(&ends.envoy);
    await_status(&rig.sidecar, "auth", |status| items(&status["proxies"]).len() == 1);
    let before = ends.envoy.written();
    (0..8).for_each(|_| ends.envoy.send(Proto::of(4, CLUSTERS).and(FUTURE, [0; 1 << 20])));
    eventually("the buffers fill", || (ends.envoy.written() > before + 2).then_some(()));
    drop(ends.envoy);
    await_status(&rig.sidecar, "auth", |status| items(&status["proxies"]).is_empty());
}

#[test]
fn a_plugin_whose_answer_envoy_has_skipped_is_sent_again() {
    let (rig, names) = (Rig::without_trials(), names(2));
    let mut envoy = Subscriber::new(Variant::World, "node", &names);
    let ends = rig.resumed(Variant::World, &envoy);
    ends.push("1", &rig.warm_resources(&names, "one"));
    let skipped = Variant::World.resources(&ends.envoy.next())[0].text(&[1]);
    envoy.take(&ends.envoy);
    assert_eq!(envoy.answer(&ends.envoy, &ends.envoy.next(), "no good"), [skipped]);
    assert_eq!(ends.answered("1", ""), "no good");
}

#[test]
fn a_late_nack_is_not_held_against_a_push_that_has_replaced_the_plugin() {
    for variant in Variant::BOTH {
        let (rig, names) = (Rig::without_trials(), ["auth".to_owned()]);
        let mut envoy = Subscriber::new(variant, "node", &names);
        let ends = rig.resumed(variant, &envoy);
        ends.push("1", &[rig.wasm("auth", "one").resource()]);
        let first = ends.envoy.next();
        ends.push("2", &[rig.wasm("auth", "two").resource()]);
        await_state(&rig.sidecar, "auth", "ready", Some(&plugin("two")));
        envoy.answer(&ends.envoy, &first, "no good");
        envoy.take(&ends.envoy);
        assert!(runs(&envoy, "auth", "two"));
        assert_eq!([ends.answered("1", ""), ends.answered("2", "2")], ["no good", ""]);
    }
}

#[test]
fn a_control_plane_that_stops_reading_delays_no_declared_plugin_on_the_same_connection() {
    let rig = Rig::without_trials();
    rig.redeclare(&[auth(&rig.wasm("", "one").url, "")], "");
    await_state(&rig.sidecar, "auth", "ready", Some(&plugin("one")));
    let connection = larder_testkit::xds::Connection::open(&address(&rig.home));
    let (ads, _plane) = (connection.ads(Variant::World, &[]), rig.listener.accept());
    (0..100).for_each(|_| ads.send(Proto::of(4, CLUSTERS).and(FUTURE, [0; 100_000])));
    eventually("the buffers fill", || {
        let before = ads.written();
        std::thread::sleep(std::time::Duration::from_millis(500));
        (before > 10 && ads.written() == before).then_some(())
    });
    let (own, names) = (connection.ecds(Variant::World), ["auth".to_owned()]);
    // Real Envoy's requests are this large, since they list its extensions.
    let mut envoy = Subscriber::new(Variant::World, &"node".repeat(10_000), &names);
    envoy.subscribe(&own);
    assert_eq!(envoy.take(&own), names);
}
