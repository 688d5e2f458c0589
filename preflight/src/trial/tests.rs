//! Tests the trial without a child process. `tests/larder` runs the same cases in real Envoy.

use larder_testkit::cases::{self, Case, EnvoyMinor, NEWEST, OLDER, call, complete, on};

use super::*;
use crate::types::{EnvoyVersion, Host, Plugin, Target};

pub(super) fn preflight(module: &[u8], target: Target, plugin: Plugin) -> Report {
    preflight_with_memory(module, target, plugin, 64 << 20)
}

pub(super) fn preflight_with_memory(
    module: &[u8],
    target: Target,
    plugin: Plugin,
    memory: u64,
) -> Report {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, module).unwrap();
    let problems = target.check(file.path()).unwrap().problems;
    if !problems.is_empty() {
        return Report::new(Verdict::Fail, Stage::Interface, problems.join("\n"));
    }
    let timeout = Duration::from_secs(60);
    let request = TrialRequest { module: file.path().into(), target, plugin, memory, timeout };
    let module = compile(module.to_vec(), &request);
    let trial =
        move || module.map_or_else(|result| *result, |module| run(&module, &request, &|_| {}));
    std::thread::Builder::new()
        .stack_size(THREAD_STACK)
        .spawn(trial)
        .unwrap()
        .join()
        .unwrap()
        .report
}

fn preflight_with_defaults(parts: &str) -> Report {
    preflight(&complete(parts), Target::default(), Plugin::default())
}

fn version(envoy: EnvoyMinor) -> Target {
    Target { envoy_version: Some(EnvoyVersion::new(1, envoy)), ..Target::default() }
}

fn outcome(report: &Report) -> String {
    match report.verdict {
        Verdict::Pass => "pass".into(),
        verdict => format!("{verdict} {}", report.stage),
    }
}

#[track_caller]
fn assert_all(envoy: EnvoyMinor, cases: Vec<Case>) {
    let wrong = cases.iter().filter_map(|case| {
        let variable = case.setup.variable.map(|(name, value)| (name.into(), value.into()));
        let plugin = Plugin {
            configuration: case.setup.configuration.into(),
            vm_configuration: case.setup.vm_configuration.into(),
            vm_id: Some(case.setup.vm_id.into()),
            allow_on_headers_stop_iteration: case.setup.allows_stop_iteration,
            environment: variable.into_iter().collect(),
            ..Plugin::default()
        };
        let report = preflight(&case.module, version(envoy), plugin);
        (outcome(&report) != case.expected || !report.reason.contains(&case.words))
            .then(|| format!("{}: {}: {report}", case.name, outcome(&report)))
    });
    assert_eq!(wrong.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn every_abi_function_gets_the_expected_verdict() {
    assert_all(NEWEST, [cases::abi_functions(NEWEST), cases::restricted_calls(NEWEST)].concat());
}

#[test]
fn every_interface_rule_gets_the_expected_verdict() {
    assert_all(NEWEST, cases::interface_rules());
}

#[test]
fn every_plugin_behaviour_gets_the_expected_verdict() {
    assert_all(NEWEST, cases::behaviours());
}

#[test]
fn a_plugin_must_start_in_every_workers_vm() {
    assert_all(NEWEST, [cases::later_vms(), cases::races()].concat());
}

#[test]
fn a_simulated_answer_in_a_later_vm_makes_its_failure_inconclusive() {
    let [find, write, ask] = [
        "proxy_get_shared_data 0 1 8 12 16",
        "proxy_set_shared_data 0 1 0 1 0",
        "proxy_get_property 0 1 8 12",
    ]
    .map(call);
    let body = format!("(if (i32.eqz {find}) (then (drop {ask}) unreachable)) (drop {write})");
    assert_eq!(
        outcome(&preflight_with_defaults(&on("configure", &body))),
        "inconclusive configure"
    );
}

#[test]
fn each_version_has_its_own_rules_and_an_older_one_those_of_the_oldest() {
    for envoy in OLDER.into_iter().chain([NEWEST, 30]) {
        assert_all(envoy, cases::version_differences(envoy));
    }
}

#[test]
fn an_unmeasured_version_never_fails_what_an_adjacent_version_runs() {
    for (old, new) in cases::version_differences(37).into_iter().zip(cases::version_differences(39))
    {
        let plugin = Plugin { configuration: old.setup.configuration.into(), ..Plugin::default() };
        let report = preflight(&old.module, version(38), plugin);
        assert_ne!(report.verdict, Verdict::Fail, "{}: {report}", old.name);
        assert!(
            new.expected != "pass" || report.verdict == Verdict::Pass,
            "{}: {report}",
            new.name
        );
    }
}

#[test]
fn a_version_that_was_not_measured_gets_warnings_for_what_it_may_have_gained() {
    let import = |from: &str, name: &str| format!(r#"(import "{from}" "{name}" (func))"#);
    let sync = r#"(import "wasi_unstable" "fd_sync" (func (param i32) (result i32)))"#;
    let file = tempfile::NamedTempFile::new().unwrap();
    for (envoy, parts, is_refused, words) in [
        (38, sync, false, "fd_sync, which Envoy 1.37 lacks"),
        (38, &import("env", "proxy_new"), true, "which Envoy 1.38 lacks"),
        (41, &import("env", "proxy_new"), false, "which Envoy 1.40 lacks"),
        (41, &import("wasi_unstable", "path_link"), false, "has the signature"),
        (41, "(type $f (func)) (type (cont $f))", false, "stack-switching"),
        (41, "(table 10000001 funcref)", false, "10,000,000"),
        (41, &import("gojs", "debug"), true, "which Envoy 1.41 lacks"),
        (41, r#"(tag (export "t"))"#, true, "crashes Envoy"),
    ] {
        std::fs::write(&file, complete(parts)).unwrap();
        let found = version(envoy).check(file.path()).unwrap();
        assert_eq!(
            (found.problems.len(), found.warnings.len()),
            (is_refused.into(), (!is_refused).into()),
            "{parts}"
        );
        assert!([found.problems, found.warnings].concat()[0].contains(words), "{parts}");
    }
    let too_early = complete(&on("_initialize", &(call("proxy_done") + " drop")));
    assert_eq!(
        outcome(&preflight(&too_early, version(41), Plugin::default())),
        "inconclusive start"
    );
}

#[test]
fn a_pause_on_headers_depends_on_the_proxy() {
    let module = complete(&on("request_headers", "(return (i32.eqz (local.get 2)))"));
    let allowed = Plugin { allow_on_headers_stop_iteration: true, ..Plugin::default() };
    assert_eq!(outcome(&preflight(&module, version(35), allowed.clone())), "pass");
    let report = preflight(&module, version(34), allowed);
    assert!(
        report.verdict == Verdict::Fail && report.reason.contains("Envoy 1.34 lacks"),
        "{report}"
    );
    let any = Target { host: Host::ProxyWasm, ..Target::default() };
    assert_eq!(outcome(&preflight(&module, any, Plugin::default())), "pass");

    let import = r#"(import "env" "redis" (func $redis))"#.to_owned();
    let module =
        complete(&(import + &on("request_headers", "(call $redis) (return (i32.const 1))")));
    let patched = Target { extra_imports: vec!["env.redis".parse().unwrap()], ..Target::default() };
    assert_eq!(outcome(&preflight(&module, patched, Plugin::default())), "pass");
}

/// The C++ SDK exports every callback, and runs none of the plugin's code under another root id.
#[test]
fn a_plugin_whose_root_id_or_type_selects_no_code_does_not_pass() {
    let read = format!(
        "(if (i32.eqz (local.get 1)) (then (drop {})))",
        call("proxy_get_property 0 14 16 20")
    );
    let if_named =
        format!("(if (i32.load (i32.const 20)) (then (drop {})))", call("proxy_log 2 0 1"));
    let parts = r#"(data (i32.const 0) "plugin_root_id")"#.to_owned()
        + &on("context_create", &read)
        + &on("request_headers", "")
        + &on("new_connection", &if_named);
    for (root_id, kind, expected) in [
        ("main", Some(Kind::Network), "pass"),
        ("main", None, "pass"),
        ("", Some(Kind::Service), "pass"),
        ("", Some(Kind::Network), "inconclusive request"),
        ("main", Some(Kind::Http), "inconclusive request"),
    ] {
        let plugin = Plugin { root_id: Some(root_id.into()), kind, ..Plugin::default() };
        let report = preflight(&complete(&parts), Target::default(), plugin);
        assert_eq!(outcome(&report), expected, "{root_id} {kind:?}: {report}");
    }
}

#[test]
fn a_refusal_lists_every_problem_as_plain_text() {
    let report = preflight_with_defaults(
        r#"(import "env" "one\1b[2J\n" (func)) (import "env" "two" (func)) (import "env" "proxy_log" (func))
           (memory 1) (func (export "proxy_on_tick")) (; malloc" ;)
           (type $f (func)) (type (cont $f)) (global (shared i32) (i32.const 0))"#,
    );
    let problems = [
        "no allocator",
        "nor imports a memory",
        "proxy_on_tick has the signature (), but must have (i32)",
        "env.proxy_log has the signature (), but Envoy 1.40 has (i32, i32, i32) -> i32",
        r"env.one\u{1b}[2J\n, env.two,",
        "stack-switching",
        "shared-everything-threads",
    ];
    assert_eq!(report.reason.lines().count(), problems.len(), "{report}");
    for (line, words) in report.reason.lines().zip(problems) {
        assert!(line.contains(words), "{line}");
    }
}

#[test]
fn damaged_modules_never_panic_the_interface_check() {
    let (mut random, cases) = (fastrand::Rng::with_seed(4), cases::interface_rules());
    let file = tempfile::NamedTempFile::new().unwrap();
    for case in cases.iter().filter(|case| case.module.len() < 1000) {
        for _ in 0..40 {
            let mut bytes = case.module.clone();
            let at = random.usize(..bytes.len());
            if random.bool() {
                bytes[at] = random.u8(..)
            } else {
                bytes.truncate(at)
            }
            std::fs::write(&file, &bytes).unwrap();
            let interface = Target::default().check(file.path()).unwrap();
            assert!(interface.abi.is_some() || !interface.problems.is_empty());
        }
    }
}

#[test]
fn an_extra_import_is_accepted_and_a_failure_after_calling_it_is_inconclusive() {
    let target =
        Target { extra_imports: vec![" env.redis ".parse().unwrap()], ..Target::default() };
    let with = |body: &str| {
        let import = r#"(import "env" "redis" (func $redis (result i64)))"#.to_owned();
        preflight(&complete(&(import + &on("configure", body))), target.clone(), Plugin::default())
    };
    assert_eq!(outcome(&with("(drop (call $redis))")), "pass");
    assert_eq!(outcome(&with("unreachable")), "fail configure");
    assert_eq!(outcome(&with("(drop (call $redis)) unreachable")), "inconclusive configure");
}

#[test]
fn the_proxy_wasm_host_has_neither_envoys_functions_nor_its_limits() {
    let target = Target { host: Host::ProxyWasm, ..Target::default() };
    let refused = format!("(if {} (then unreachable))", call("proxy_set_property 0 1 0 1"));
    for (parts, expected) in [
        (
            r#"(import "env" "envoy_resolve_dns" (func (param i32 i32 i32) (result i32)))"#,
            "fail interface",
        ),
        (r#"(import "env" "proxy_log" (func))"#, "fail interface"),
        ("(; proxy_abi_version ;)", "fail interface"),
        (
            r#"(import "wasi_snapshot_preview1" "proc_raise" (func (param i32) (result i32)))"#,
            "pass",
        ),
        (r#"(func (export "envoy_on_stats_update") (param v128))"#, "pass"),
        (&on("_initialize", &(call("proxy_done") + " drop")), "pass"),
        (&on("configure", &refused), "inconclusive configure"),
        (&on("configure", "unreachable"), "fail configure"),
    ] {
        let report = preflight(&complete(parts), target.clone(), Plugin::default());
        assert_eq!(outcome(&report), expected, "{parts}: {report}");
    }
}

#[test]
fn a_failure_shows_the_last_log_lines_and_a_backtrace() {
    let report = preflight_with_defaults(&format!(
        r#"(data (i32.const 0) "\18\00\00\00\04\00\00\00\1c\00\00\00\06\00\00\00bad \1b[0mpanic: no\n")
           (func $_ZN6plugin5parse17h0123456789abcdefE unreachable) {}"#,
        on("configure", &format!(
            "(drop {}) (loop $again (drop {}) (br_if $again (i32.lt_u (local.tee 1 (i32.add (local.get 1) (i32.const 1))) (i32.const 999))))
             (call $_ZN6plugin5parse17h0123456789abcdefE)",
            call("fd_write 2 0 2 64"),
            call("proxy_log 3 16 8"),
        ))
    ));
    assert_eq!(report.backtrace, ["plugin::parse", "configure"]);
    assert_eq!(report.logs[..3], ["output: panic: no", "…", r"warn: bad \u{1b}[0m"]);
    assert_eq!(report.logs.len(), 22);
}

#[test]
fn an_unknown_root_id_makes_only_a_failure_in_context_create_inconclusive() {
    let with = |in_create: &str, in_configure: &str, root_id: Option<&str>| {
        let read = format!("(drop {}) {in_create}", call("proxy_get_property 0 14 16 20"));
        let parts = r#"(data (i32.const 0) "plugin_root_id")"#.to_owned()
            + &on("context_create", &read)
            + &on("configure", in_configure);
        let plugin = Plugin { root_id: root_id.map(Into::into), ..Plugin::default() };
        outcome(&preflight(&complete(&parts), Target::default(), plugin))
    };
    assert_eq!(with("unreachable", "", None), "inconclusive start");
    assert_eq!(with("unreachable", "", Some("main")), "fail start");
    assert_eq!(with("", "unreachable", None), "fail configure");
}

#[test]
fn the_clock_has_advanced_by_the_period_when_a_timer_fires() {
    let read_clock = |at| format!("(drop {})", call(&format!("clock_time_get 1 0 {at}")));
    let set =
        format!("{} (drop {})", read_clock(0), call("proxy_set_tick_period_milliseconds 86400000"));
    let late = "(if (i64.ge_u (i64.sub (i64.load (i32.const 8)) (i64.load (i32.const 0))) (i64.const 86400000000000)) (then unreachable))";
    let report =
        preflight_with_defaults(&(on("configure", &set) + &on("tick", &(read_clock(8) + late))));
    assert_eq!(outcome(&report), "fail request");
}
