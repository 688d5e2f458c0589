//! Tests `larder check`, and the interface check on the modules that the sidecar serves.

mod against;
mod declared;
mod junit;
mod resources;
mod tests_file;
mod validate;

use std::os::unix::fs::PermissionsExt;

use larder_testkit::{
    cases::{call, complete, interface_rules, on},
    eventually, files,
    process::Process,
    sha256, wasm,
};

use crate::*;

fn home_with(parts: &str) -> Home {
    let home = Home::new("");
    home.write("plugin.wasm", complete(parts));
    home
}

#[track_caller]
fn verdict(home: &Home, flags: &str) -> Value {
    let ran = home.run(&format!("check --json {flags}"));
    let answer = ran.objects().remove(0);
    ran.exits((answer["verdict"] == "fail").into());
    answer
}

/// A plugin that answers 401 unless a request has `authorization`. It logs its configuration when it
/// refuses, and adds it to each response as `x-plugin`.
fn guard() -> Vec<u8> {
    let keep_configuration = format!(
        "(drop {}) (global.set $size (local.get 1))
         (memory.copy (i32.const 8192) (i32.const 4096) (local.get 1))",
        call("proxy_get_buffer_bytes 7 0 4000 0 4")
    );
    let refuse = format!(
        "(if {} (then (drop (call $proxy_log (i32.const 3) (i32.const 8192) (global.get $size)))
           (drop {}) (return (i32.const 1))))",
        call("proxy_get_header_map_value 0 16 13 0 4"),
        call("proxy_send_local_response 401 0 0 40 8 0 0 -1")
    );
    let add_header = "(drop (call $proxy_add_header_map_value (i32.const 2)
        (i32.const 32) (i32.const 8) (i32.const 8192) (global.get $size)))";
    complete(&format!(
        r#"(global $size (mut i32) (i32.const 0))
           (data (i32.const 16) "authorization   x-pluginno token") {} {} {}"#,
        on("configure", &keep_configuration),
        on("request_headers", &refuse),
        on("response_headers", add_header),
    ))
}

/// Tests that [`guard`] passes with the configuration `v1`.
const GUARD_TESTS: &str = "\
- name: no token is refused
  expect: {forwarded: false, status: 401, body: {contains: token}}
- name: a token passes
  request: {headers: {authorization: Bearer good}}
  expect: {forwarded: true, responseHeaders: {x-plugin: v1}}
";

fn home_with_guard() -> Home {
    let home = Home::new("");
    home.write("plugin.wasm", guard());
    home.write("tests.yaml", GUARD_TESTS);
    home
}

/// The `result` of each test in a line of `--json`.
fn test_results(answer: &Value) -> Vec<&str> {
    answer["tests"].as_array().unwrap().iter().map(|test| text(test, "result")).collect()
}

const ENDLESS: &str = "(loop $again (br $again))";

#[test]
fn prints_the_module_and_a_line_for_each_stage() {
    let module = complete(&format!(
        r#"(data (i32.const 0) "no limit") {}"#,
        on(
            "configure",
            &format!(
                "(drop {}) (drop (i32.div_u (i32.const 1) (local.get 1)))",
                call("proxy_log 4 0 8")
            )
        )
    ));
    let home = Home::new("");
    home.write("plugin.wasm", &module);
    let head = format!(
        "module     plugin.wasm\nsize       {0} B ({0} bytes)\ndigest     sha256:{1}\nABI        0.2.1\n\
         validate   pass\ninterface  pass\nstart      pass\n",
        module.len(),
        sha256(&module)
    );
    let passed = "\
configure  pass
request    pass: a request and its response went through
exchanges  24 of 24 tried, and no trap, hang, spin or leak was seen
verdict    pass
";
    assert_eq!(
        home.run("check plugin.wasm --plugin-config {}").exits(0).stdout,
        head.clone() + passed
    );
    let failed = "\
configure  fail: proxy_on_configure trapped (integer divide by zero)
             last log lines:
               error: no limit
             backtrace:
               configure
             hint: if the proxy gives it settings, pass them with --plugin-config, --vm-config, --env, --root-id
request    not tried
verdict    fail
";
    assert_eq!(home.run("check plugin.wasm").exits(1).stdout, head + failed);
}

#[test]
fn an_invalid_module_fails_early_and_a_missing_one_has_no_verdict() {
    let home = Home::new("");
    home.write("cut.wasm", &wasm::plugin("a")[..50]);
    home.write("empty", wasm::wat("(module)"));
    assert_eq!(verdict(&home, "cut.wasm")["stage"], "validate");
    let answer = verdict(&home, "empty --offline --allow-sources registry.example/*");
    assert_eq!(
        (text(&answer, "stage"), answer["problems"].as_array().unwrap().len()),
        ("interface", 2)
    );
    let answer = verdict(&home, "empty --host None");
    assert_eq!((text(&answer, "verdict"), text(&answer, "stage")), ("pass", "validate"));

    assert_eq!(home.run("check --json absent.wasm").exits(1).column("code"), ["not_found"]);
    home.run("check empty --extra-imports redis").exits(2).stderr_contains(&["module.name"]);
    home.run("check empty --extra-imports env.*").exits(2).stderr_contains(&["no wildcard"]);
    home.run("check empty --trial-memory 512").exits(2).stderr_contains(&["512Mi"]);
    home.write("folder/file", "");
    home.run("check folder --offline").exits(1).stderr_contains(&["not a regular file"]);
    home.run("check empty --env UNSET").exits(2).stderr_contains(&["UNSET"]);
}

#[test]
fn settings_reach_the_plugin() {
    let refuses_if_empty = |callback| on(callback, "(return (local.get 1))");
    let has_a_variable = format!(
        "(drop {}) (if (i32.eqz (i32.load (i32.const 0))) (then unreachable))",
        call("environ_sizes_get 0 4")
    );
    let home = home_with(
        &[
            refuses_if_empty("vm_start"),
            refuses_if_empty("configure"),
            on("_start", &has_a_variable),
            on("log", "unreachable"),
        ]
        .concat(),
    );
    home.write("config.json", "{}");
    let mut flags = "plugin.wasm".to_owned();
    for (words, flag) in [
        ("_start trapped", " --env HOME"),
        ("refused to start", " --vm-config -x"),
        ("refused the configuration", " --plugin-config-file config.json"),
        ("proxy_on_log trapped", " --type service"),
        ("no traffic", ""),
    ] {
        let answer = verdict(&home, &flags);
        assert!(text(&answer, "detail").contains(words), "{answer}");
        flags += flag;
    }
}

#[test]
fn a_large_configuration_reaches_the_plugin_whole() {
    const SIZE: usize = 4_000_000;
    let last_byte = |buffer, size: usize| {
        let read = call(&format!("proxy_get_buffer_bytes {buffer} {} 9 0 4", size - 1));
        format!("(drop {read}) (return (i32.eq (i32.load16_u (i32.const 4096)) (i32.const 33)))")
    };
    let home =
        home_with(&(on("vm_start", &last_byte(6, 3)) + &on("configure", &last_byte(7, SIZE))));
    for (end, expected) in [("!", "pass"), ("?", "fail")] {
        home.write("config", "\n".repeat(SIZE - 1) + end);
        let flags = "plugin.wasm --plugin-config-file config --vm-config vm! --trial-memory 48Mi";
        assert_eq!(verdict(&home, flags)["verdict"], expected);
    }
}

#[test]
fn a_runaway_plugin_is_stopped_and_inconclusive() {
    let forever = |text: &str| format!("(loop $again (drop {text}) (br $again))");
    let fill_a_queue = format!(
        "(drop {}) {}",
        call("proxy_register_shared_queue 0 1 8"),
        forever(&call("proxy_enqueue_shared_queue 1 0 65536"))
    );
    for (body, limits, words) in [
        (ENDLESS, "{timeout: 1s}", "trialLimits.timeout"),
        (&forever(&call("proxy_log 2 0 65536")), "{timeout: 1s}", "trialLimits.timeout"),
        (
            &forever("(memory.grow (i32.const 16))"),
            "{memory: 48Mi}",
            "48.0 MiB (trialLimits.memory)",
        ),
        (
            &forever("(table.grow (ref.null func) (i32.const 99999))"),
            "{memory: 48Mi}",
            "trialLimits.memory",
        ),
        (&fill_a_queue, "{memory: 48Mi}", "trialLimits.memory"),
        // The growth is within the limit, but not together with the trial's own memory.
        (
            "(if (i32.lt_s (memory.grow (i32.const 750)) (i32.const 0)) (then unreachable))",
            "{memory: 48Mi}",
            "trialLimits.memory",
        ),
        (
            "(if (i32.lt_s (table.grow (ref.null func) (i32.const 6000000)) (i32.const 0)) (then unreachable))",
            "{memory: 48Mi}",
            "trialLimits.memory",
        ),
        ("", "{memory: 1Mi}", "trialLimits.memory"),
    ] {
        let home = home_with(&format!("(table 1 funcref) {}", on("request_headers", body)));
        home.write("larder.yaml", format!("trialLimits: {limits}"));
        let answer = verdict(&home, "plugin.wasm -c larder.yaml");
        assert!(
            answer["verdict"] == "inconclusive" && text(&answer, "detail").contains(words),
            "{answer}"
        );
        assert!(answer.to_string().len() < 200_000);
        home.run("check plugin.wasm -c larder.yaml --strict").exits(1);
    }
}

#[test]
fn data_in_many_segments_as_go_emits_it_costs_little_memory() {
    let segments = (0..30_000).map(|index| format!(r#"(data (i32.const {}) "x")"#, 2 * index));
    let home = home_with(&segments.collect::<String>());
    assert_eq!(verdict(&home, "plugin.wasm --trial-memory 48Mi")["verdict"], "pass");
}

#[cfg(target_os = "linux")]
fn read_proc_file(id: &str, file: &str) -> String {
    fs::read_to_string(format!("/proc/{id}/{file}")).unwrap_or_default()
}

/// Waits until the trial's child has given up opening files, and returns its process id.
#[cfg(target_os = "linux")]
fn running_trial(parent: &Process) -> String {
    let is_closed =
        |line: &str| line.split_whitespace().eq(["Max", "open", "files", "0", "0", "files"]);
    eventually("a child that may open no file", || {
        let ids = fs::read_dir("/proc").unwrap().flatten();
        ids.filter_map(|entry| entry.file_name().into_string().ok())
            .filter(|id| {
                read_proc_file(id, "status").contains(&format!("PPid:\t{}\n", parent.id()))
            })
            .find(|id| read_proc_file(id, "limits").lines().any(is_closed))
    })
}

#[cfg(target_os = "linux")]
fn signal(id: &str, name: &str) {
    larder_testkit::process::run(Command::new("sh").args(["-c", r#"kill -s "$0" "$1""#, name, id]));
}

/// Stopping the child for longer than its limit simulates a very busy machine.
#[test]
#[cfg(target_os = "linux")]
fn the_time_limit_counts_only_processor_time() {
    let read_clock = |at| format!("(drop {})", call(&format!("clock_time_get 1 0 {at}")));
    let home = home_with(&on(
        "configure",
        &format!(
            "{} (loop $again {} (br_if $again (i64.lt_u (i64.sub (i64.load (i32.const 8)) (i64.load (i32.const 0))) (i64.const 1000000000))))
             (return (i32.const 0))",
            read_clock(0),
            read_clock(8)
        ),
    ));
    let mut parent =
        Process::spawn(&mut home.larder("check --json plugin.wasm --trial-timeout 5s"));
    let child = running_trial(&parent);
    signal(&child, "STOP");
    std::thread::sleep(std::time::Duration::from_secs(6));
    signal(&child, "CONT");
    assert_eq!(parent.wait().code(), Some(1));
    assert_eq!(yaml(&parent.log())["verdict"], "fail");
}

#[test]
#[cfg(target_os = "linux")]
fn a_trial_that_is_killed_has_no_verdict_and_stores_none() {
    let home = home_with(&on("configure", ENDLESS));
    for name in ["KILL", "TERM", "ABRT"] {
        let mut parent = Process::spawn(&mut home.larder("check --json plugin.wasm"));
        signal(&running_trial(&parent), name);
        assert_eq!(parent.wait().code(), Some(1), "{name}");
        let answer = yaml(&parent.log());
        assert!(answer["verdict"].is_null(), "{answer}");
        assert!(text(&answer, "detail").contains("could not be run"), "{answer}");
        assert!(!home.cache().join("trials").exists());
    }
}

#[test]
fn the_time_limit_covers_compiling() {
    let home = home_with(&"(func (drop (i32.div_u (i32.const 1) (i32.const 1))))".repeat(200_000));
    let answer = verdict(&home, "plugin.wasm --trial-timeout 1ms");
    assert_eq!((text(&answer, "verdict"), text(&answer, "stage")), ("inconclusive", "start"));
    assert!(text(&answer, "detail").contains("trialLimits.timeout"), "{answer}");
}

#[test]
fn the_version_of_envoy_selects_the_rules() {
    let home = home_with(&on("tick", &(call("fd_sync 1") + " drop")));
    let url = format!("file://{}", home.path("plugin.wasm").display());
    for (version, is_refused) in
        [("1.40", false), ("'1.39.3'", false), ("1.36", true), ("1.30", true)]
    {
        home.write("larder.yaml", format!("envoyVersion: {version}\r\n"));
        let checked = home.run("check plugin.wasm -c larder.yaml").exits(is_refused.into());
        let warmed = home.run(&format!("warm {url} -c larder.yaml")).exits(is_refused.into());
        for said in [checked.stdout, warmed.stderr] {
            assert_eq!(
                said.contains(&format!("does not fit Envoy {version}")),
                is_refused,
                "{said}"
            );
        }
    }
    let answer = verdict(&home, "plugin.wasm -c larder.yaml --envoy-version 1.38");
    assert!(answer["verdict"] == "pass" && text(&answer, "warning").contains("not measured"));
    home.write("larder.yaml", "envoyVersion: 1.4");
    home.run("check plugin.wasm -c larder.yaml").exits(2).stderr_contains(&["1.40", "quote"]);
}

#[test]
#[cfg(target_os = "linux")]
fn the_child_can_open_nothing_and_ends_with_its_parent() {
    let home = home_with(&on("configure", ENDLESS));
    let parent = Process::spawn(
        home.larder("check plugin.wasm --trial-timeout 1h").env("TMPDIR", home.path("")),
    );
    let child = running_trial(&parent);
    assert!(!read_proc_file(&child, "environ").contains("HOME"));
    drop(parent);
    eventually("the child ends", || read_proc_file(&child, "cmdline").is_empty().then_some(()));
}

#[test]
fn verdicts_are_stored_by_module_and_settings_for_their_owner_alone() {
    let home = home_with(&on("configure", "(return (local.get 1))"));
    let stored = |flags: &str| verdict(&home, &format!("plugin.wasm {flags}"))["stored"] == true;
    let variations = [
        "",
        "--plugin-config hunter2",
        "--env A=hunter2",
        "--root-id a",
        "--vm-id a",
        "--allow-on-headers-stop-iteration",
        "--envoy-version 1.36",
        "--host proxy-wasm",
        "--trial-memory 99Mi",
    ];
    assert_eq!(variations.map(stored), [false; 9]);
    assert_eq!(variations.map(stored), [true; 9]);
    assert!(!stored("--fresh"));
    assert_eq!(verdict(&home, "plugin.wasm")["stage"], "configure");

    for file in files(&home.cache()) {
        assert!(!fs::read_to_string(&file).unwrap().contains("hunter2"));
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o077, 0);
        fs::write(file, "{").unwrap();
    }
    assert_eq!([stored(""), stored("")], [false, true]);
    home.write("plugin.wasm", wasm::plugin("another"));
    assert!(!stored(""));
}

#[test]
fn checking_a_url_never_changes_the_cached_module() {
    let (home, registry) = Home::with_registry(Auth::None);
    let (good, bad) = (wasm::plugin("good"), complete(&on("configure", "unreachable")));
    let url = registry.push("auth:latest", &good);
    home.run(&format!("warm {url}")).exits(0);
    registry.push("auth:latest", &bad);

    let answer = verdict(&home, &url);
    assert_eq!(
        (text(&answer, "verdict"), text(&answer, "sha256")),
        ("fail", sha256(&bad).as_str())
    );
    assert_eq!(verdict(&home, &format!("{url} --offline"))["sha256"], sha256(&good));
    assert_eq!(home.run("list --json").column("sha256"), [sha256(&good)]);
}

#[test]
fn a_pull_refuses_every_module_that_fails_the_interface_check() {
    let (home, cases) = (Home::new(""), interface_rules());
    let urls = cases.iter().enumerate().map(|(index, case)| {
        format!(" file://{}", home.write(&format!("{index}.wasm"), &case.module).display())
    });
    let answers = home.run(&format!("warm --json{}", urls.collect::<String>())).objects();
    assert_eq!(answers.len(), cases.len());
    for (case, answer) in cases.iter().zip(answers) {
        let is_refused = answer["code"] == "incompatible_module"
            && text(&answer, "detail").contains(&case.words);
        assert_eq!(is_refused, case.expected == "fail interface", "{}: {answer}", case.name);
    }
}

#[test]
fn a_module_that_does_not_fit_is_refused_on_every_route_even_if_cached() {
    let (home, registry) = Home::with_registry(Auth::None);
    let module = complete(r#"(import "env" "proxy_redis_call" (func))"#);
    let url = registry.push("auth:v1", &module);
    let words = ["incompatible_module", "env.proxy_redis_call", "extraImports"];
    home.run(&format!("warm {url}")).exits(1).stderr_contains(&words);
    home.write("patched.yaml", "extraImports: [env.proxy_redis_call]");
    home.run(&format!("warm {url} -c patched.yaml")).exits(0);

    home.run(&format!("warm {url} --dry-run")).exits(1).stderr_contains(&words);
    let sidecar = home.serve("");
    for target in [
        format!("lookup?url={url}"),
        format!("module?url={url}&policy=Always"),
        format!("modules/sha256:{}", sha256(&module)),
    ] {
        let response = sidecar.get(&format!("/v1/{target}"));
        assert_eq!((response.status, text(&response.json(), "code")), (422, "incompatible_module"));
    }
    assert_eq!(home.serve("--host none").lookup(&url, &[])["outcome"], "hit");
}
