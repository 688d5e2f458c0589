//! As many resources as there may be.

use super::*;

/// More than one version string has labels for at every response.
const SOME: usize = 80;

fn a_thousand_plugins_arrive_and_a_new_stream_costs_one_response(variant: Variant) {
    let (rig, names) = (Rig::without_trials(), names(1000));
    let mut resources = rig.warm_resources(&names, "one");
    let mut envoy = Subscriber::new(variant, "node", &names);
    let ends = rig.resumed(variant, &envoy);
    ends.push("1", &resources);
    envoy.take_many(&ends.envoy, 1000);
    assert_eq!(ends.answered("1", "1"), "");
    assert!(names.iter().all(|name| runs(&envoy, name, "one")));

    // In state-of-the-world, the push repeats all the others.
    resources[999] = rig.wasm(&names[999], "two").resource();
    ends.push("2", &resources);
    envoy.take_many(&ends.envoy, 1);
    assert!(runs(&envoy, &names[999], "two"));
    assert_eq!(ends.answered("2", "2"), "");
    ends.plane.end("14");
    assert_eq!(envoy.take_to_end(&ends.envoy), [""; 0]);

    let ends = rig.resumed(variant, &envoy);
    ends.push("3", &resources);
    let responses = envoy.take_many(&ends.envoy, 1000);
    assert!(variant == Variant::Delta || responses < 100, "{responses}");
    assert_eq!(ends.answered("3", "3"), "");

    // The limit is on those in use, so it is reached only while the first Envoy is connected.
    let mut successor = Subscriber::new(variant, "successor", &names[..1]);
    let other = rig.resumed(variant, &successor);
    other.push("4", &resources[..1]);
    assert!(other.answered("4", "").contains("more than 1000"));
    drop(ends);
    await_status(&rig.sidecar, &names[999], |status| items(&status["proxies"]).is_empty());
    other.push("5", &resources[..1]);
    successor.take(&other.envoy);
    assert!(runs(&successor, &names[0], "one"));
}

#[test]
fn a_thousand_in_state_of_the_world() {
    a_thousand_plugins_arrive_and_a_new_stream_costs_one_response(Variant::World);
}

#[test]
fn a_thousand_in_delta() {
    a_thousand_plugins_arrive_and_a_new_stream_costs_one_response(Variant::Delta);
}

#[test]
fn each_of_many_small_pushes_gets_its_own_answer_however_late_envoy_is() {
    let (rig, names) = (Rig::without_trials(), names(1500));
    let mut envoy = Subscriber::new(Variant::Delta, "node", &names);
    let (ends, gate) = (rig.resumed(Variant::Delta, &envoy), rig.registry.hold_downloads());
    ends.push("0", &[rig.wasm(&names[0], "one").resource()]);
    (1..1500).for_each(|number| ends.push(&number.to_string(), &[rbac(&names[number])]));
    let responses: Vec<_> = (1..1500).map(|_| ends.envoy.next()).collect();
    let words = |number| if number == 7 { "no good" } else { "" };
    for (number, response) in (1..).zip(&responses) {
        envoy.answer(&ends.envoy, response, words(number));
    }
    gate.open();
    envoy.take(&ends.envoy);
    (0..1500).for_each(|it| assert_eq!(ends.answered(&it.to_string(), ""), words(it)));
}

#[test]
fn a_sidecar_that_has_lost_its_cache_leaves_every_running_plugin_alone() {
    for variant in Variant::BOTH {
        let (mut rig, names) = (Rig::without_trials(), names(SOME + 1));
        let mut resources = rig.warm_resources(&names[..SOME], "one");
        let mut envoy = Subscriber::new(variant, "node", &names);
        let ends = rig.resumed(variant, &envoy);
        ends.push("1", &resources);
        envoy.take_many(&ends.envoy, SOME);
        // Envoy's last version string is then the control plane's.
        resources.push(rbac(&names[SOME]));
        ends.push("2", &resources[SOME..]);
        envoy.take_many(&ends.envoy, 1);
        ends.plane.end("14");
        envoy.take_to_end(&ends.envoy);

        rig.sidecar.stop();
        fs::remove_dir_all(rig.home.cache()).unwrap();
        rig.registry.tamper("/", |_, _, _| error(404, "MANIFEST_UNKNOWN", "unknown"));
        rig.sidecar = rig.home.serve("-c larder.yaml");
        for version in ["3", "4"] {
            let ends = rig.resumed(variant, &envoy);
            ends.push(version, &resources);
            assert_eq!(envoy.take(&ends.envoy), names[SOME..]);
            assert_eq!(ends.answered(version, version), "");
            ends.plane.end("14");
            assert_eq!(envoy.take_to_end(&ends.envoy), [""; 0]);
        }
    }
}

#[test]
fn a_nack_of_several_repeats_is_traced_to_its_plugin() {
    for variant in Variant::BOTH {
        let (rig, names) = (Rig::without_trials(), names(3));
        let url = rig.wasm("", "one").url;
        let declared: Vec<_> = names.iter().map(|it| format!("name: {it}, url: '{url}'")).collect();
        rig.redeclare(&declared, "");
        for name in &names {
            await_state(&rig.sidecar, name, "ready", Some(&plugin("one")));
        }
        let mut envoy = Subscriber::new(variant, "node", &names);
        let first = rig.connect(variant);
        envoy.subscribe(&first.envoy);
        envoy.take_many(&first.envoy, 3);

        let stream = rig.connect(variant);
        envoy.subscribe(&stream.envoy);
        assert_eq!(envoy.answer(&stream.envoy, &stream.envoy.next(), "no good"), names);
        for (name, words) in names.iter().zip(["", "", "no good"]) {
            assert_eq!(envoy.answer(&stream.envoy, &stream.envoy.next(), words), [name.as_str()]);
        }
        await_state(&rig.sidecar, &names[2], "degraded", None);
        await_state(&rig.sidecar, &names[0], "ready", Some(&plugin("one")));
    }
}
