//! Automatic rollbacks, and what must not cause one.

use super::*;

const BREAK_AUTH: (&str, &str) = ("x-break-auth", "secret-header");

#[test]
#[ignore = "needs envoy: run scripts/test"]
fn a_crash_on_one_request_rolls_back_that_plugin_alone_and_the_rollback_shows_and_lasts() {
    for program in ENVOYS {
        let mut site = Site::start(program, &[("first", ""), ("auth", ""), ("last", "")]);
        site.await_reports("auth");
        for name in ["first", "auth", "last"] {
            site.release(name, "2", Fault::TrapsOnRequest);
            site.await_release(name, "2");
        }
        // No other request follows, so the statistics say nothing.
        let crashed =
            client::send(&site.envoy.address(), "GET", "/secret-path", &[USER, BREAK_AUTH]);
        assert_eq!(crashed.unwrap().status, 503);
        let status = await_status(&site.sidecar, "auth", |it| it["automaticRollback"] == "crash");
        assert!(text(&status, "error").contains("it crashed in Envoy"), "{status}");
        site.await_release("auth", "1");

        let log = site.sidecar.process.log();
        assert!(log.contains(r#""cause":"crash""#) && !log.contains("secret-"), "{log}");
        let metrics = site.sidecar.get("/metrics").text();
        for line in [
            r#"automatic_rollback{name="auth",cause="crash"} 1"#,
            r#"crashes_total{name="auth"} 1"#,
        ] {
            assert!(metrics.contains(line), "{metrics}");
        }

        site.restart_sidecar();
        assert_eq!(post(&site.sidecar, "refresh")["automaticRollback"], "crash");
        let history = site.sidecar.get("/v1/plugins/auth/history").json();
        assert!(text(&history[0], "reason").starts_with("rolled back automatically"), "{history}");
        site.restart_envoy();
        for (name, label) in [("first", "2"), ("auth", "1"), ("last", "2")] {
            site.await_release(name, label);
        }
    }
}

#[test]
#[ignore = "needs envoy: run scripts/test"]
fn a_crash_in_a_timer_or_a_response_is_rolled_back_under_every_fail_strategy() {
    for program in ENVOYS {
        let site = Site::start(program, &[("auth", ""), ("last", "")]);
        site.await_reports("auth");
        site.release("last", "2", Fault::None);
        for (number, strategy) in ["FAIL_RELOAD", "FAIL_CLOSE", "FAIL_OPEN"].into_iter().enumerate()
        {
            site.declare(&[("auth", &format!("failStrategy: {strategy}")), ("last", "")]);
            await_status(&site.sidecar, "auth", |status| status["failStrategy"] == strategy);
            for fault in [Fault::TrapsInTimer, Fault::TrapsOnResponse] {
                let label = format!("{fault:?}{number}");
                site.release("auth", &label, fault);
                site.await_release("auth", &label);
                site.get(&[USER, BREAK_AUTH]);
                site.under_traffic(|| {
                    await_status(&site.sidecar, "auth", |it| it["automaticRollback"] == "crash");
                });
                site.await_release("auth", "1");
                // For so long, a report is taken to be about the version that has just gone.
                thread::sleep(Duration::from_secs(2));
            }
        }
        assert_eq!(site.status("last")["crashes"], 0);
    }
}

#[test]
#[ignore = "needs envoy: run scripts/test"]
fn errors_restarts_and_a_crash_of_another_plugin_on_its_refusal_roll_nothing_back() {
    let mut site = Site::start("envoy", &[("first", "rollout: {watch: 0s}"), ("auth", "")]);
    site.await_reports("auth");
    // This release needs `promote`, since it refuses nothing where the one before it did.
    site.registry.push("first:latest", &larder_testkit::wasm::traps_on_refusals());
    site.post("first", "refresh");
    site.post("first", "promote");
    let digest = site.release("auth", "2", Fault::None);
    site.under_traffic(|| {
        // With more crashes than workers, Envoy is sure to restart one and so to name the plugin.
        for _ in 0..4 * WORKERS {
            eventually("`first` crashes", || (site.get(&[]).status == 503).then_some(()));
            thread::sleep(Duration::from_millis(30));
        }
        await_status(&site.sidecar, "first", |status| status["crashes"] != 0);
        // The last crash needs a request on its worker, and then a flush of the statistics.
        thread::sleep(Duration::from_millis(1500));
        site.is_upstream_failing.store(true, Ordering::Relaxed);
        for _ in 0..100 {
            client::send(&site.envoy.address(), "GET", "/", &[("content-length", "no")]).unwrap();
        }
    });
    for signal in ["TERM", "KILL"] {
        site.envoy.process.signal(signal);
        site.envoy.process.wait();
        site.restart_envoy();
        site.await_reports("auth");
    }
    // Any blame is given within a second.
    thread::sleep(Duration::from_millis(1500));
    let status = site.status("auth");
    assert_eq!((text(&status, "sha256"), &status["crashes"]), (&*digest, &0.into()), "{status}");
    assert!(status["rollout"]["until"].is_string());
}

#[test]
#[ignore = "needs envoy: run scripts/test"]
fn a_version_that_hangs_a_worker_is_gone_when_the_watchdog_has_ended_envoy() {
    for program in ENVOYS {
        let kill_sooner = |it: String| it.replace("kill_timeout: 30s", "kill_timeout: 12s");
        let mut site = Site::start_edited(program, &[("first", ""), ("auth", "")], kill_sooner);
        site.await_reports("auth");
        site.release("first", "2", Fault::None);
        site.release("auth", "2", Fault::Spins);
        site.await_release("auth", "2");
        // A silence as short as this test's counts only once the interval of the statistics is known.
        thread::sleep(Duration::from_millis(1500));
        let address = site.envoy.address();
        thread::spawn(move || client::send(&address, "GET", "/", &[USER, BREAK_AUTH]).is_ok());
        eventually("Envoy ends", || site.envoy.process.has_ended().then_some(()));
        await_status(&site.sidecar, "auth", |status| status["automaticRollback"] == "hang");
        site.restart_envoy();
        let response = site.get(&[USER, BREAK_AUTH]);
        assert_eq!([response.header("x-first"), response.header("x-auth")], [Some("2"), Some("1")]);
    }
}

#[test]
#[ignore = "needs envoy: run scripts/test"]
fn after_the_watch_a_crash_is_reloaded_and_reported_even_if_the_plugin_fails_open() {
    for (program, strategy) in
        ENVOYS.into_iter().flat_map(|it| [(it, "FAIL_OPEN"), (it, "FAIL_RELOAD")])
    {
        let keys = format!("failStrategy: {strategy}, rollout: {{watch: 1s}}");
        let site = Site::start(program, &[("auth", &keys)]);
        site.await_reports("auth");
        let digest = site.release("auth", "2", Fault::TrapsOnRequest);
        await_status(&site.sidecar, "auth", |status| status["rollout"].is_null());
        for crashes in 1..=2 {
            site.await_release("auth", "2");
            let expected = if strategy == "FAIL_OPEN" { 200 } else { 503 };
            assert_eq!(site.get(&[USER, BREAK_AUTH]).status, expected);
            site.under_traffic(|| {
                await_status(&site.sidecar, "auth", |it| {
                    let is_counted = it["crashes"].as_u64() >= Some(crashes);
                    // The first reload may have replaced the VM that crashed second.
                    if !is_counted && crashes == 2 && strategy == "FAIL_OPEN" {
                        site.get(&[USER, BREAK_AUTH]);
                    }
                    is_counted
                });
            });
        }
        site.await_release("auth", "2");
        let status = site.status("auth");
        assert!(
            status["sha256"] == digest && text(&status, "notice").contains("has crashed"),
            "{status}"
        );
    }
}
