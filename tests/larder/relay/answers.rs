use super::*;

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
        let since = std::time::Instant::now();
        for _ in 0..2 {
            ends.push("3", &[rig.wasm("auth", "two").resource()]);
            assert!(ends.answered("3", "1").contains("no good"));
        }
        assert!(since.elapsed().as_secs() >= 1, "repeated pushes are refused in a hot loop");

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
fn a_heartbeat_renews_another_filter_though_envoy_has_our_version_for_the_stream() {
    let rig = Rig::new(Auth::None);
    let ends = rig.subscribed(Variant::World, "node", &["auth", "other"]);
    ends.push("1", &[rig.wasm("auth", "one").resource()]);
    ends.takes("one");
    let heartbeat = Proto::of(1, "2").and(3, "other").and(6, Proto::default().number(1, 60));
    for wrapper in [heartbeat.clone().and(2, Proto::any(EXTENSIONS, rbac("other"))), heartbeat] {
        let entry = Proto::any("type.googleapis.com/envoy.service.discovery.v3.Resource", wrapper);
        ends.plane.send(Variant::World.response(EXTENSIONS, "2", &[]).and(2, entry));
        let wrapper = ends.take();
        assert_eq!(wrapper.at(&[2, 2]), rbac("other"));
        assert_eq!(wrapper.at(&[6]), Proto::default().number(1, 60));
    }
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
fn a_replacement_that_envoy_rejects_leaves_the_last_good_version_even_if_its_repeat_is_acked() {
    for variant in Variant::BOTH {
        let rig = Rig::new(Auth::None);
        let ends = rig.subscribed(variant, "node", &["auth"]);
        ends.push("1", &[rig.wasm("auth", "one").resource()]);
        ends.takes("one");
        ends.answered("1", "1");
        for (words, accepted) in [("no good", "1"), ("", "2")] {
            ends.push("2", &[rbac("auth")]);
            ends.answer(words);
            assert_eq!(ends.answered("2", accepted), words);
        }
        let broken = rig.registry.push("plugin:broken", b"no module");
        ends.push("3", &[Wasm::new("auth", &broken).resource()]);
        ends.takes("one");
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
fn a_name_that_crosses_with_a_push_is_asked_for_again_without_waiting_for_the_pull() {
    let rig = Rig::new(Auth::None);
    let (mut ends, _gate) =
        (rig.subscribed(Variant::World, "node", &["a"]), rig.registry.hold_downloads());
    ends.subscribe("", &["a", "b"]);
    assert_eq!(ends.heard().nonce, "");
    ends.push("1", &[Wasm { timeout_seconds: 3600, ..rig.wasm("a", "one") }.resource()]);
    let heard = ends.heard();
    assert_eq!((heard.nonce.as_str(), heard.names), ("nonce-1", ends.names));
}
