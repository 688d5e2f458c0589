//! `larder check --against`.

use serde_json::json;

use super::*;

fn traps_on_trailers() -> Vec<u8> {
    complete(&on("request_trailers", "unreachable"))
}

/// Has [`guard`] as `plugin.wasm`, and a plugin that forwards everything as `open.wasm`.
fn home_with_releases() -> Home {
    let home = home_with_guard();
    home.write("open.wasm", complete(&on("request_headers", "")));
    home.write("trap.wasm", traps_on_trailers());
    home
}

#[test]
fn a_fault_fails_only_against_a_release_that_lacks_it() {
    let home = home_with_releases();
    let seen = "exchanges  24 of 24 tried, and on a POST with trailers it trapped";
    assert!(home.run("check trap.wasm").exits(0).stdout.contains(seen));
    let failed = "\
against    fail: on a POST with trailers, this release trapped in proxy_on_request_trailers, where \
the version before it forwarded it
verdict    fail";
    let ran = home.run("check --against open.wasm trap.wasm").exits(1);
    assert!(ran.stdout.contains(failed), "{}", ran.stdout);
    let xml = junit::report(&home, "--against open.wasm trap.wasm", 1);
    assert!(xml.contains(r#"name="against open.wasm"><failure message="on a POST"#), "{xml}");

    assert_eq!(verdict(&home, "--against trap.wasm trap.wasm")["verdict"], "pass");
    assert_eq!(
        verdict(&home, "--against trap.wasm open.wasm")["against"],
        json!({"url": "trap.wasm", "verdict": "pass", "detail": "it does no worse than trap.wasm in 24 exchanges"})
    );
}

#[test]
fn tests_decide_which_answers_may_change_but_excuse_no_trap() {
    let home = home_with_releases();
    let flipped = verdict(&home, "--against plugin.wasm open.wasm");
    assert!(text(&flipped["against"], "detail").contains("refused it with 401"), "{flipped}");

    // The older module fails this test, and is compared all the same.
    home.write("open.yaml", "- {name: anyone passes, expect: {forwarded: true}}");
    let with_tests =
        |module| verdict(&home, &format!("--tests open.yaml --against plugin.wasm {module}"));
    assert_eq!(with_tests("open.wasm")["verdict"], "pass");
    let trapped = with_tests("trap.wasm");
    assert_eq!((text(&trapped, "verdict"), test_results(&trapped)), ("fail", vec!["pass"]));
}

#[test]
fn a_new_build_is_compared_with_the_release_in_the_registry_under_the_declared_settings() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:stable", &complete(&on("request_headers", "")));
    let fallback = registry.push("auth:v1", &traps_on_trailers());
    home.write("trap.wasm", traps_on_trailers());
    let declared = format!("{{name: auth, url: {url}, fallback: {{url: {fallback}}}}}");
    home.write("larder.yaml", format!("plugins: [{declared}, {{name: other, url: {url}}}]"));

    let answer = verdict(&home, &format!("-c larder.yaml --plugin auth --against {url} trap.wasm"));
    assert_eq!((text(&answer, "plugin"), text(&answer, "verdict")), ("auth", "fail"));
    let both = home.run("check --json -c larder.yaml --plugin auth --against trap.wasm").exits(0);
    let compared = both.objects().iter().map(|it| !it["against"].is_null()).collect::<Vec<_>>();
    assert_eq!(compared, [true, false]);
    home.run("check -c larder.yaml --against trap.wasm").exits(2).stderr_contains(&["--plugin"]);
}

#[test]
fn a_comparison_that_could_not_be_made_is_no_pass() {
    let home = home_with_releases();
    home.run("check --against absent.wasm open.wasm")
        .exits(1)
        .stderr_contains(&["--against absent"]);
    home.run("check --against open.wasm open.wasm --host none").exits(1);
    home.write("broken.wasm", complete(&on("configure", "unreachable")));
    assert_eq!(verdict(&home, "--against broken.wasm open.wasm")["verdict"], "inconclusive");
    home.run("check --strict --against broken.wasm open.wasm").exits(1);
}

#[test]
fn an_inconclusive_release_fails_against_one_that_passes() {
    let home = home_with_releases();
    let reads_a_header =
        format!("(drop {}) unreachable", call("proxy_get_header_map_value 0 16 5 0 4"));
    let parts =
        format!(r#"(data (i32.const 16) ":path") {}"#, on("request_headers", &reads_a_header));
    home.write("unsure.wasm", complete(&parts));
    assert_eq!(verdict(&home, "unsure.wasm")["verdict"], "inconclusive");
    assert_eq!(verdict(&home, "--against open.wasm unsure.wasm")["verdict"], "fail");
}
