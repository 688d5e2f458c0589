use super::*;

#[test]
fn a_private_plugin_is_delivered_and_its_secret_reaches_neither_envoy_nor_a_log_nor_the_disk() {
    let rig = Rig::new(Auth::Basic);
    let name = "extensions.istio.io/wasmplugin/../../team.\"auth\" \\ <b>";
    let secret = docker_config(&rig.registry.host(), PASSWORD);
    let wasm = Wasm { is_newer: true, ..rig.wasm(name, "one").with(SECRET, &secret) };
    let ends = rig.subscribed(Variant::World, "node", &[name]);
    ends.push("1", &[wasm.resource()]);
    let resource = ends.take();
    assert!(
        resource.holds(sha256(plugin("one")))
            && resource.holds("future vm")
            && !resource.holds("ISTIO")
    );
    assert_eq!(ends.answered("1", "1"), "");

    let status = rig
        .home
        .larder("refresh --json --listen")
        .args([&rig.sidecar.address, name])
        .output()
        .unwrap();
    let status = Ran::from(status).exits(0).objects().remove(0);
    assert_eq!(
        (text(&status, "name"), &status["relayed"], text(&status, "accepted")),
        (name, &true.into(), &*sha256(plugin("one")))
    );
    let pages = ["/", "/v1/status", "/metrics"].map(|route| rig.sidecar.get(route).text());
    assert!(
        pages[2].contains(r#"team.\"auth\" \\ <b>",state="ready"} 1"#) && !pages[0].contains("<b>")
    );
    assert!(pages[2].contains("larder_relay_conversions_total{result=\"success\"} 1\n"));
    let on_disk = files(rig.home.dir.path()).into_iter().filter_map(|path| fs::read(path).ok());
    let saved = fs::read(&files(&rig.home.cache().join("state/v1/plugins"))[0]).unwrap();
    let saved: Value = serde_json::from_slice(&saved).unwrap();
    let template = larder_testkit::unbase64(text(&saved["versions"][0]["settings"], "template"));
    let encoded = &larder_testkit::basic(PASSWORD)["Basic ".len()..];
    for bytes in on_disk.chain([template, rig.sidecar.process.log().into(), pages.concat().into()])
    {
        assert!(![PASSWORD, encoded].iter().any(|part| Proto(bytes.clone()).holds(part)));
    }
    assert_eq!(rig.home.run("list --json").column("held"), [true]);
}

#[test]
fn a_slow_pull_holds_up_nothing_else_and_never_overwrites_a_newer_version() {
    for variant in Variant::BOTH {
        let (rig, slow) = (Rig::new(Auth::None), larder_testkit::server::Gate::default());
        let (gate, part) = (slow.clone(), sha256(plugin("slow")));
        rig.registry.tamper("/blobs/", move |_, request, reply| {
            match request.path.contains(&part) {
                true => {
                    reply.delivered(larder_testkit::server::Delivery::HeldAfter(50, gate.clone()))
                }
                false => reply,
            }
        });
        let mut ends = rig.subscribed(variant, "node", &["a", "b", "c", "d"]);
        let slow_as = |name| rig.wasm(name, "slow").resource();
        ends.push("1", &[slow_as("a"), rig.wasm("b", "quick").resource(), rbac("c"), slow_as("d")]);
        assert_eq!(ends.take(), rbac("c"));
        ends.takes("quick");
        ends.is_quiet();

        // With a nonce that counts, though the pull goes on.
        ends.subscribe("", &["a", "b", "c", "d", "e"]);
        let heard = ends.heard();
        assert!(
            heard.names.contains(&"e".into())
                && (variant == Variant::Delta || heard.nonce == "nonce-1")
        );
        ends.push("2", &[rig.wasm("a", "newer").resource(), rbac("d")]);
        assert_eq!(ends.take(), rbac("d"));
        ends.takes("newer");
        if variant == Variant::Delta {
            ends.answered("1", "");
        }
        ends.answered("2", "2");
        slow.open();
        rig.home.run(&format!("warm {}", rig.wasm("", "slow").url)).exits(0);
        await_state(&rig.sidecar, "a", "ready", Some(&plugin("newer")));
        ends.is_quiet();
    }
}

#[test]
fn a_failed_pull_gets_the_stand_in_and_the_plugin_follows_with_no_new_push() {
    for variant in Variant::BOTH {
        let rig = Rig::new(Auth::None);
        let ends = rig.subscribed(variant, "node", &["auth"]);
        let wasm = Wasm::new("auth", &rig.registry.oci("late:v1")).with(POLICY, "Always");
        ends.push("1", &[wasm.resource()]);
        assert_eq!(
            ends.take(),
            Proto::of(1, "auth").and(2, Proto::any(&rbac("").text(&[2, 1]), Proto::of(1, [])))
        );
        ends.answered("1", "1");
        assert_eq!(rig.sidecar.get("/readyz").status, 200);
        rig.registry.push("late:v1", &plugin("one"));
        ends.takes("one");
        ends.is_quiet();

        // As in Istio, `Always` asks again when the resource's version changes.
        rig.registry.push("late:v1", &plugin("two"));
        ends.push("2", &[Wasm { configuration: "new".into(), ..wasm.clone() }.resource()]);
        ends.takes("one");
        ends.answered("2", "2");
        ends.push("3", &[wasm.clone().with(VERSION, "2").resource()]);
        ends.takes("two");
        ends.answered("3", "3");

        rig.registry.push("late:v1", &broken());
        let file = Wasm::new("auth", "file:///etc/passwd");
        for (version, wasm, code) in [
            ("4", wasm.clone().with(VERSION, "3"), "incompatible_module"),
            ("5", wasm.with(SECRET, ""), "access_denied"),
            ("6", file, "forbidden_source"),
        ] {
            ends.push(version, &[wasm.resource()]);
            ends.answered(version, version);
            assert_eq!(
                await_state(&rig.sidecar, "auth", "degraded", Some(&plugin("two")))["code"],
                code
            );
        }
        ends.is_quiet();
    }
}

#[test]
fn the_stand_in_comes_at_the_resources_timeout_and_follows_its_failure_policy() {
    let rig = Rig::new(Auth::None);
    let (ends, gate) =
        (rig.subscribed(Variant::World, "node", &["auth"]), rig.registry.hold_downloads());
    ends.push(
        "1",
        &[Wasm { timeout_seconds: 1, failure_policy: 3, ..rig.wasm("auth", "one") }.resource()],
    );
    assert!(ends.take().at(&[2]) == Proto::of(1, rbac("").text(&[2, 1])));
    ends.answered("1", "1");
    gate.open();
    assert!(ends.answer("too late").holds(sha256(plugin("one"))));
    assert_eq!(ends.answered("1", "1"), "too late");
}

#[test]
fn declared_plugins_are_ours_and_two_envoys_may_differ() {
    for variant in Variant::BOTH {
        let rig = Rig::new(Auth::None);
        let settings = relaying_to(rig.listener.port);
        declare(&rig.home, &[auth(&rig.wasm("", "declared").url, "")], &settings);
        eventually("a reload", || {
            (rig.sidecar.get("/v1/plugins/auth").status == 200).then_some(())
        });
        let mut first = rig.connect(variant);
        first.subscribe("first", &["auth"]);
        first.takes("declared");
        first.subscribe("", &["auth", "limit"]);
        let request = first.plane.next();
        assert!(variant.read(&request).names == ["limit"] && request.holds("first"));
        first.push("1", &[rbac("auth"), rig.wasm("limit", "one").resource()]);
        first.takes("one");
        first.answered("1", "1");

        let second = rig.subscribed(variant, "second", &["limit"]);
        second.push("1", &[rig.wasm("limit", "two").resource()]);
        second.takes("two");
        first.is_quiet();

        declare(&rig.home, &[], &settings);
        assert!(first.heard().names.contains(&"auth".into()));
        first.push("2", &[rig.wasm("auth", "relayed").resource()]);
        while !first.take().holds(sha256(plugin("relayed"))) {}
        assert_eq!(post(&rig.sidecar, "rollback")["sha256"], sha256(plugin("declared")));
    }
}

#[test]
fn a_new_stream_gets_nothing_that_was_meant_for_an_older_wish_or_another_envoy() {
    let rig = Rig::new(Auth::None);
    let absent = Wasm::new("auth", &rig.registry.oci("absent:v1"));
    let is_deny_all = |resource: Proto| resource.at(&[2, 2]) == Proto::of(1, []);
    let on_new_stream = |node, resource: Proto| {
        let ends = rig.subscribed(Variant::World, node, &["auth"]);
        ends.push("1", &[resource]);
        ends.take()
    };
    for _ in 0..10 {
        assert!(!is_deny_all(on_new_stream(
            "a",
            Wasm { failure_policy: 3, ..absent.clone() }.resource()
        )));
        assert!(is_deny_all(on_new_stream("a", absent.resource())));
    }
    let ends = rig.subscribed(Variant::World, "a", &["auth"]);
    ends.push("1", &[rig.wasm("auth", "one").resource()]);
    while !ends.take().holds(sha256(plugin("one"))) {}
    drop(ends);
    let await_no_stream = || {
        eventually("no stream", || {
            (rig.sidecar.get("/v1/status").json()["upstream"]["streams"] == 0).then_some(())
        })
    };
    await_no_stream();
    assert!(is_deny_all(on_new_stream("b", absent.resource())));
    assert!(on_new_stream("a", absent.resource()).holds(sha256(plugin("one"))));
    await_no_stream();
    let ends = rig.subscribed(Variant::World, "a", &["auth"]);
    ends.push("1", &[rbac("auth")]);
    ends.answer("no good");
    ends.answered("1", "");
    ends.push("2", &[absent.resource()]);
    ends.takes("one");
    ends.answered("2", "2");
    ends.push("3", &[rbac("auth")]);
    ends.take();
    ends.answered("3", "3");
    assert!(is_deny_all(on_new_stream("a", absent.resource())));
}
