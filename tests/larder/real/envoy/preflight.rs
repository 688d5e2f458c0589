//! Runs the same modules through `larder check` and through real Envoy, and compares the results.

use larder_testkit::{
    cases::{self, Case, EnvoyMinor, NEWEST, OLDER, Setup, call, callbacks, complete, on},
    eventually,
    real::PluginRun,
};

use super::*;

fn check(envoy: EnvoyMinor, module: &[u8], setup: &Setup) -> Value {
    let home = Home::new("");
    home.write("plugin.wasm", module);
    let mut command = home.larder("check --json --fresh plugin.wasm --plugin-config");
    command.args([
        setup.configuration,
        "--vm-config",
        setup.vm_configuration,
        "--vm-id",
        setup.vm_id,
    ]);
    command.arg(format!("--envoy-version=1.{envoy}"));
    command.args(setup.allows_stop_iteration.then_some("--allow-on-headers-stop-iteration"));
    command.args(setup.variable.map(|(name, value)| format!("--env={name}={value}")));
    CommandOutput::from(command.output().unwrap()).objects().remove(0)
}

#[track_caller]
fn assert_agreement(version: EnvoyMinor, cases: Vec<Case>) {
    for Case { name, module, expected, words, setup } in cases {
        let (name, answer) = (format!("{name}, in 1.{version}"), check(version, &module, &setup));
        let (verdict, stage) = (text(&answer, "verdict"), text(&answer, "stage"));
        assert!(format!("{verdict} {stage}").starts_with(expected), "{name}: {answer}");
        assert!(text(&answer, "detail").contains(&words), "{name}: {answer}");
        if verdict == "inconclusive" && !setup.pauses && setup.vm_id.is_empty() {
            continue;
        }
        let mut envoy = PluginRun::run(version, &module, &setup);
        if verdict == "pass" || setup.pauses {
            assert!(!envoy.has_failed(), "{name}: {}", envoy.log());
            let went_through = text(&answer, "detail").contains("its response went through");
            assert_eq!(
                envoy.has_answered(),
                went_through || setup.is_network && !setup.pauses,
                "{name}: {}",
                envoy.response
            );
            assert!(!setup.pauses || !envoy.response.contains(" 403 "), "{name}");
        } else {
            // A timer or a queue may take a moment more.
            eventually(&format!("Envoy fails on {name}"), || envoy.has_failed().then_some(()));
        }
        // A module that is refused early must not get as far as traffic.
        let served = envoy.log().contains("starting workers");
        assert!(served || stage != "request", "{name}: {}", envoy.log());
        assert!(!served || stage != "interface", "{name}");
    }
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn envoy_agrees_on_every_import_and_callback() {
    assert_agreement(NEWEST, cases::abi_functions(NEWEST));
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn envoy_agrees_on_what_entry_points_and_allocators_may_call() {
    assert_agreement(NEWEST, cases::restricted_calls(NEWEST));
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn envoy_agrees_on_every_interface_rule_and_behaviour() {
    assert_agreement(
        NEWEST,
        [cases::interface_rules(), cases::behaviours(), cases::version_differences(NEWEST)]
            .concat(),
    );
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn a_plugin_that_fails_only_in_a_workers_vm_is_bypassed() {
    for Case { name, module, expected, setup, .. } in cases::later_vms() {
        let answer = check(NEWEST, &module, &setup);
        assert!(expected.starts_with(text(&answer, "verdict")), "{name}: {answer}");
        let envoy = PluginRun::run(NEWEST, &module, &setup);
        let status = if expected == "pass" { "HTTP/1.1 403" } else { "HTTP/1.1 200" };
        assert!(envoy.response.starts_with(status), "{name}: {}\n{}", envoy.response, envoy.log());
    }
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn one_of_two_workers_loses_a_compare_and_swap() {
    for Case { name, module, expected, setup, .. } in cases::races() {
        let answer = check(NEWEST, &module, &setup);
        assert!(expected.starts_with(text(&answer, "verdict")), "{name}: {answer}");
        let mut envoy = PluginRun::run(
            NEWEST,
            &module,
            &Setup { configuration: cases::WAIT_FOR_BOTH_WORKERS, ..setup },
        );
        assert!(envoy.log().contains("starting workers"), "{name}: {}", envoy.log());
        if expected == "pass" {
            assert!(envoy.response.starts_with("HTTP/1.1 403"), "{name}: {}", envoy.response);
            assert!(!envoy.has_failed(), "{name}: {}", envoy.log());
        } else {
            // Which worker gets the request is up to the kernel.
            let has_refused = |log: String| log.contains("Failed to configure thread-local");
            eventually(&name, || (envoy.has_failed() || has_refused(envoy.log())).then_some(()));
        }
    }
}

/// Each version gets the cases that are known to differ, the modules with every ABI function, and
/// its own tenth of the other cases. To measure a version in full, set `EVERY_CASE`.
#[test]
#[ignore = "needs the older Envoys: run scripts/test"]
fn older_envoys_have_their_own_rules() {
    let is_full = std::env::var_os("EVERY_CASE").is_some();
    for (offset, envoy) in OLDER.into_iter().enumerate() {
        let all = [
            cases::abi_functions(envoy),
            cases::restricted_calls(envoy),
            cases::interface_rules(),
            cases::behaviours(),
        ];
        let sample = all.into_iter().flatten().enumerate().filter_map(|(index, case)| {
            (is_full || index % 10 == offset || case.name.starts_with("all ")).then_some(case)
        });
        assert_agreement(envoy, sample.chain(cases::version_differences(envoy)).collect());
        assert_same_callbacks_and_answers(envoy);
    }
}

#[test]
#[ignore = "needs Envoy and the test plugin: run scripts/test"]
fn envoy_agrees_on_plugins_from_the_rust_sdk() {
    let module =
        fs::read(std::env::var_os("TEST_PLUGIN").expect("the path of the built plugin")).unwrap();
    let cases = [
        ("", "pass", "went through"),
        ("deny", "pass", "401"),
        ("ask", "pass", "paused"),
        ("count", "pass", "went through"),
        ("rewrite", "pass", "went through"),
        ("network", "pass", "a connection"),
        ("refuse", "fail configure", "error: the key `limit` is missing"),
        ("panic at configure", "fail configure", "critical: out of order"),
        ("panic in a request", "fail request", "test_plugin::out_of_order"),
        ("panic in a connection", "fail request", "proxy_on_downstream_data trapped"),
        ("read too late", "fail request", "unexpected status: 2"),
        ("service", "fail request", "--type SERVICE"),
        ("trust a header", "inconclusive request", "the request header x-user"),
    ];
    let waits = |expected, words, allows_stop_iteration: bool| {
        let (configuration, pauses) = ("wait for the body", !allows_stop_iteration);
        let setup = Setup { configuration, allows_stop_iteration, pauses, ..Setup::default() };
        Case::of(configuration, module.clone(), expected, words).with(setup)
    };
    let hint = "--allow-on-headers-stop-iteration";
    assert_agreement(
        NEWEST,
        vec![waits("fail request", hint, false), waits("pass", "went through", true)],
    );
    assert_agreement(
        NEWEST,
        Vec::from(cases.map(|(mode, expected, words)| {
            let is_network = mode == "network" || mode.ends_with("connection");
            let setup = Setup {
                configuration: mode,
                is_network,
                pauses: mode == "ask",
                ..Setup::default()
            };
            Case::of(mode, module.clone(), expected, words).with(setup)
        })),
    );
}

/// A plugin whose every callback logs its name, its context, and the status of each of `calls`. The
/// callback `acting_callback` also runs `action`. The last callback traps, so that `check` shows
/// the log.
fn call_logging_plugin(
    calls: &[String],
    (acting_callback, action): (&str, &str),
    is_network: bool,
) -> Vec<u8> {
    let mut parts = r#"(data (i32.const 0) "x-a") (global $end (mut i32) (i32.const 0))
        (func $note (param i32)
          (i32.store8 (global.get $end) (i32.add (local.get 0) (i32.const 48)))
          (global.set $end (i32.add (global.get $end) (i32.const 1))))"#
        .to_owned();
    let mut names: Vec<_> =
        callbacks().filter_map(|row| row.name.strip_prefix("proxy_on_")).collect();
    names.dedup();
    // `check` decides the kind of filter by the callbacks that the module exports.
    let other_kind = if is_network { ["request", "response"] } else { ["connection", "stream"] };
    names.retain(|name| {
        *name != "memory_allocate" && !other_kind.iter().any(|word| name.contains(word))
    });
    for (index, name) in names.into_iter().enumerate() {
        let start = 8192 + 512 * index;
        let notes: String =
            calls.iter().map(|text| format!("(call $note {})", call(text))).collect();
        let ending = match name {
            "delete" => "unreachable",
            _ if name == acting_callback => action,
            _ => "",
        };
        let body = format!(
            "(global.set $end (i32.const {})) (call $note (local.get 0)) {notes}
             (drop (call $proxy_log (i32.const 2) (i32.const {start}) (i32.sub (global.get $end) (i32.const {start}))))
             {ending}",
            start + name.len() + 1
        );
        parts += &format!(r#"(data (i32.const {start}) "{name} ") {}"#, on(name, &body));
    }
    complete(&parts)
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn callbacks_come_in_envoys_order_and_get_envoys_answers() {
    assert_same_callbacks_and_answers(NEWEST);
}

fn assert_same_callbacks_and_answers(version: EnvoyMinor) {
    let numbered = |function: &str, rest: &str| -> Vec<_> {
        (0..10).map(|number| format!("{function} {number} {rest}")).collect()
    };
    let others = [
        "proxy_set_property 0 3 0 1",
        "proxy_get_property 0 3 8 12",
        "proxy_get_shared_data 1 2 8 12 16",
        "proxy_done",
        "proxy_get_status 8 12 16",
        "proxy_grpc_cancel 1",
        "proxy_dequeue_shared_queue 9 8 12",
        "proxy_define_metric 3 0 3 8",
        "proxy_record_metric 99 1",
        "proxy_set_effective_context 9",
        "proxy_continue_stream 3",
        "proxy_log 6 0 1",
        "fd_write 3 0 0 8",
        "fd_fdstat_get 0 8",
        "fd_prestat_get 3 8",
        "path_open 3 0 0 3 0 0 0 0 8",
        "clock_time_get 2 0 8",
        "random_get 0 65537",
    ];
    let calls = [
        numbered("proxy_get_header_map_value", "0 3 8 12"),
        numbered("proxy_get_header_map_pairs", "8 12"),
        numbered("proxy_get_header_map_size", "8"),
        numbered("proxy_remove_header_map_value", "0 3"),
        numbered("proxy_get_buffer_bytes", "0 99 8 12"),
        numbered("proxy_get_buffer_status", "8 12"),
        numbered("proxy_set_buffer_bytes", "0 0 0 0"),
        numbered("proxy_set_buffer_bytes", "1 0 0 0"),
        others.map(Into::into).into(),
    ]
    .concat();
    let reply = call("proxy_send_local_response 403 0 0 0 3 0 0 -1") + " drop";
    let buffer = "(return (i32.eqz (local.get 2)))";
    for (action, is_network) in [
        (("", ""), false),
        (("request_headers", reply.as_str()), false),
        (("response_headers", &reply), false),
        (("request_body", buffer), false),
        (("request_headers", buffer), false),
        (("response_headers", buffer), false),
        (("", ""), true),
    ] {
        let setup = Setup { is_network, allows_stop_iteration: true, ..Setup::default() };
        let module = call_logging_plugin(&calls, action, is_network);
        let answer = check(version, &module, &setup);
        let ours = answer["logs"].as_array().unwrap().iter();
        let ours: Vec<_> = ours
            .map(|line| line.as_str().unwrap()["info: ".len()..].replace(r"\\", r"\"))
            .collect();

        let mut envoy = PluginRun::run(version, &module, &setup);
        eventually("the last trap", || envoy.has_failed().then_some(()));
        let log = envoy.log();
        let theirs: Vec<_> =
            log.lines().filter_map(|line| Some(line.split_once("wasm log: ")?.1)).collect();
        // Envoy has set up two more VMs before.
        let (mut ours, mut theirs) = (ours, theirs[6..].to_vec());
        if is_network {
            // Whether data and its end come in one call is a matter of timing.
            ours.dedup_by_key(|line| line.split(' ').next().map(str::to_owned));
            theirs.dedup_by_key(|line| line.split(' ').next());
        }
        assert!(ours == theirs, "1.{version}: {action:?}\n{ours:#?}\n{theirs:#?}");
    }
}
