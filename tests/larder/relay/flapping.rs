//! A control plane that comes and goes.

use super::*;

#[test]
fn nothing_is_pulled_tried_saved_or_forgotten_again_and_a_change_comes_first() {
    for variant in Variant::BOTH {
        let (rig, names) = (Rig::new(Auth::None), names(3));
        let url = rig.wasm("", "one").url;
        let resource = |name: &String| Wasm::new(name, &url).with(POLICY, "Always").resource();
        let resources: Vec<_> = names.iter().map(resource).collect();
        let mut envoy = Subscriber::new(variant, "node", &names);
        let ends = rig.resumed(variant, &envoy);
        ends.push("1", &resources);
        envoy.take_many(&ends.envoy, 3);
        for name in &names {
            await_status(&rig.sidecar, name, |status| status["accepted"].is_string());
        }
        drop(ends);
        let written = || -> Vec<_> {
            let all = files(&rig.home.cache().join("state")).into_iter();
            all.map(|path| (path.metadata().unwrap().modified().unwrap(), path)).collect()
        };
        let before = written();
        rig.registry.take_requests();

        for round in 0..20 {
            let ends = rig.resumed(variant, &envoy);
            if round % 4 == 3 && variant == Variant::Delta {
                // It has restarted, and knows nothing yet.
                ends.plane.send(variant.response(EXTENSIONS, "0", &[]).each(6, &names[..2]));
                ends.answer("");
                ends.answered("0", "");
            }
            if round % 4 > 0 {
                ends.push("1", &resources);
            }
            if round % 4 > 1 {
                envoy.take_many(&ends.envoy, 3);
                assert_eq!(ends.answered("1", "1"), "");
            }
        }
        assert!(names.iter().all(|name| runs(&envoy, name, "one")));
        assert_eq!((rig.registry.take_requests().len(), written()), (0, before));
        assert!(!rig.sidecar.process.log().contains("forgotten"));

        // The push is all that gets through before the stream ends.
        let ends = rig.resumed(variant, &envoy);
        ends.push("2", &[rig.wasm(&names[2], "two").resource()]);
        await_state(&rig.sidecar, &names[2], "ready", Some(&plugin("two")));
        drop(ends);
        let ends = rig.resumed(variant, &envoy);
        assert_eq!(envoy.take(&ends.envoy), names[2..]);
        assert!(runs(&envoy, &names[2], "two"));
    }
}

#[test]
fn a_rollback_and_a_denial_reach_envoy_while_the_control_plane_is_away() {
    for variant in Variant::BOTH {
        let (rig, names) = (Rig::without_trials(), ["auth", "limit"].map(String::from));
        let mut envoy = Subscriber::new(variant, "node", &names);
        let ends = rig.resumed(variant, &envoy);
        for label in ["one", "two"] {
            ends.push(label, &names.each_ref().map(|name| rig.wasm(name, label).resource()));
            envoy.take_many(&ends.envoy, 2);
            ends.answered(label, label);
        }
        drop(ends);
        let Rig { home, listener, sidecar, .. } = rig;
        let settings = relaying_to(listener.port);
        let mut reconnect = || {
            let stream = Peer::connect(&address(&home), variant, &[]);
            envoy.subscribe(&stream);
            envoy.take_to_end(&stream)
        };
        // Its port stays taken, so that no other test's server can get it.
        listener.use_tls(&Identity::authority().for_loopback());
        assert_eq!(reconnect(), [""; 0]);
        post(&sidecar, "rollback");
        assert_eq!(reconnect(), ["auth"]);

        declare(&home, &[], &format!("{settings}denyDigests: ['{}']", sha256(plugin("two"))));
        await_status(&sidecar, "limit", |status| status["sha256"] == sha256(plugin("one")));
        assert_eq!(reconnect(), ["limit"]);
        assert!(names.iter().all(|name| runs(&envoy, name, "one")));
    }
}
