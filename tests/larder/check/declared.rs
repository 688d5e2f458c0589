//! `larder check` with the plugins that a file declares.

use larder_testkit::{
    PASSWORD,
    secrets::{mount, pull_keys},
};
use serde_json::json;

use super::*;

/// A plugin that logs its configuration, and accepts only one of four bytes.
pub(super) fn needs_four_bytes() -> Vec<u8> {
    let read = call("proxy_get_buffer_bytes 7 0 99 0 4");
    complete(&on(
        "configure",
        &format!(
            "(drop {read}) (drop (call $proxy_log (i32.const 4) (i32.const 4096) (local.get 1)))
             (return (i32.eq (local.get 1) (i32.const 4)))"
        ),
    ))
}

fn declare(home: &Home, plugins: Value) {
    home.write("larder.yaml", json!({"plugins": plugins}).to_string());
}

/// The plugin and the result of each line.
#[track_caller]
fn results(home: &Home, flags: &str, status: i32) -> Vec<String> {
    let lines = home.run(&format!("check --json -c larder.yaml {flags}")).exits(status).objects();
    let describe = |line: &Value| {
        let role = if line["fallback"] == true { "'s fallback" } else { "" };
        let result = line["verdict"].as_str().unwrap_or_else(|| text(line, "code"));
        format!("{}{role}: {result}", line["plugin"].as_str().unwrap_or("none"))
    };
    lines.iter().map(describe).collect()
}

#[test]
fn each_plugin_and_fallback_gets_its_own_settings() {
    let (home, registry) = Home::with_registry(Auth::None);
    let [v1, v2] = ["auth:v1", "auth:v2"].map(|name| registry.push(name, &needs_four_bytes()));
    declare(
        &home,
        json!([
            {"name": "auth", "url": v2, "pluginConfig": "good", "fallback": {"url": v1, "pluginConfig": "hunter2"}},
            {"name": "gone", "url": registry.oci("gone:v1")},
            {"name": "same", "url": v2, "pluginConfig": "fine"},
        ]),
    );
    let all = ["auth: pass", "auth's fallback: fail", "gone: not_found", "same: pass"];
    assert_eq!(results(&home, "", 1), all);
    assert_eq!(results(&home, "--plugin Auth", 1), all[..2]);
    assert_eq!(results(&home, "--plugin same", 0), all[3..]);
    assert_eq!(results(&home, &v2["oci://".len()..], 0), ["auth: pass", "same: pass"]);
    assert_eq!(results(&home, &v1, 1), all[1..2]);
    assert_eq!(results(&home, &format!("--plugin auth {v1}"), 1), all[1..2]);
    assert_eq!(results(&home, &format!("{v1} --plugin-config flag"), 0), ["auth's fallback: pass"]);

    let said =
        home.run("check -c larder.yaml").exits(1).stderr_contains(&["error: gone: oci://"]).stdout;
    assert!(said.contains("\n\nplugin     auth (fallback)\nmodule     oci://"), "{said}");
    assert!(said.ends_with("2 passed, 1 failed, 0 inconclusive, 1 not checked\n"), "{said}");
    assert!(said.contains("error: ***") && !said.contains("hunter2"), "{said}");
    assert!(home.run("list --json").objects().is_empty());
}

#[test]
fn an_undeclared_module_gets_a_plugins_settings_only_with_the_plugin_flag() {
    let (home, registry) = Home::with_registry(Auth::None);
    let old = wasm::plugin("old");
    let (url, next) =
        (registry.push("auth:v1", &old), registry.push("auth:v2", &needs_four_bytes()));
    home.write("plugin.wasm", needs_four_bytes());
    declare(
        &home,
        json!([{"name": "auth", "url": url, "sha256": sha256(&old), "pluginConfig": "good"}]),
    );
    for module in ["plugin.wasm", &next] {
        assert_eq!(results(&home, &format!("--plugin auth {module}"), 0), ["auth: pass"]);
        assert_eq!(results(&home, module, 1), ["none: fail"]);
        let own_settings = format!("check -c larder.yaml {module} --plugin-config mine");
        home.run(&own_settings)
            .exits(0)
            .stderr_contains(&["none of their settings", "--plugin NAME (auth)"]);
    }

    let url = format!("file://{}", home.path("plugin.wasm").display());
    declare(&home, json!([{"name": "local", "url": url, "pluginConfig": "good", "trial": "warn"}]));
    assert_eq!(results(&home, "./plugin.wasm", 0), ["local: pass"]);
    let said = home.run("check -c larder.yaml --plugin-config x").exits(1).stdout;
    assert!(said.contains("hint: the sidecar runs it all the same"), "{said}");
}

#[test]
fn the_declared_checksum_policy_and_secret_apply_unless_a_flag_overrides_them() {
    let (home, registry) = Home::with_registry(Auth::Bearer);
    let module = wasm::plugin("a");
    let url = registry.push("auth:v1", &module);
    mount(&home.path("secrets/login"), &pull_keys(&registry.host(), PASSWORD));
    mount(&home.path("secrets/stale"), &pull_keys(&registry.host(), "wrong"));
    let right_pin = format!("--sha256 {}", sha256(&module));
    for (key, value, code, flag) in [
        ("sha256", sha256("other").as_str(), "checksum_mismatch", right_pin.as_str()),
        ("imagePullPolicy", "Never", "not_cached", "--policy Always"),
        ("imagePullSecret", "stale", "access_denied", "--secret login"),
    ] {
        let mut plugin = json!({"name": "auth", "url": url, "imagePullSecret": "login"});
        plugin[key] = value.into();
        declare(&home, json!([plugin]));
        assert_eq!(results(&home, "--secrets-dir secrets", 1), [format!("auth: {code}")]);
        assert_eq!(results(&home, &format!("--secrets-dir secrets {flag}"), 0), ["auth: pass"]);
    }
}

#[test]
fn wrong_usage_is_explained() {
    let home = Home::new("");
    home.run("check").exits(2).stderr_contains(&["name a module"]);
    home.run("check --plugin auth").exits(2).stderr_contains(&["--config"]);
    declare(
        &home,
        json!([{"name": "a", "url": "file:///a.wasm"}, {"name": "b", "url": "file:///b.wasm"}]),
    );
    home.run("check -c larder.yaml --plugin c").exits(2).stderr_contains(&["declares a, b"]);
    home.run(&format!("check -c larder.yaml --sha256 {}", sha256("")))
        .exits(2)
        .stderr_contains(&["one module"]);
}

#[test]
fn declared_tests_apply_to_the_wanted_module_and_not_to_its_fallback() {
    let (home, registry) = Home::with_registry(Auth::None);
    let (url, open) =
        (registry.push("auth:v2", &guard()), registry.push("auth:v1", &wasm::plugin("open")));
    home.write("tests.yaml", GUARD_TESTS);
    declare(
        &home,
        json!([
            {"name": "auth", "url": url, "pluginConfig": "v1", "testsFile": "tests.yaml", "fallback": {"url": open}},
            {"name": "edit", "url": url, "pluginConfig": "v2", "tests": yaml(GUARD_TESTS)},
        ]),
    );
    assert_eq!(results(&home, "", 1), ["auth: pass", "auth's fallback: pass", "edit: fail"]);
    home.write("next.wasm", wasm::plugin("next"));
    assert_eq!(results(&home, "--plugin auth next.wasm", 1), ["auth: fail"]);

    home.write("other.yaml", "- {name: refused, expect: {status: 401}}");
    let all = ["auth: pass", "auth's fallback: pass", "edit: pass"];
    assert_eq!(results(&home, "--tests other.yaml", 0), all);
    assert_eq!(results(&home, &format!("--tests other.yaml {open}"), 1), ["auth's fallback: fail"]);
}

#[test]
fn a_value_from_a_secret_reaches_the_plugin_and_no_output_or_file() {
    let (home, registry) = Home::with_registry(Auth::None);
    let mut plugin = json!({
        "name": "auth",
        "url": registry.push("auth:v1", &guard()),
        "pluginConfigFrom": [{"secret": "keys", "key": "hmac", "targetPath": "key"}],
        "tests": [{
            "name": "echo",
            "request": {"headers": {"authorization": "yes"}},
            "expect": {"responseHeaders": {"x-plugin": r#"{"key":"hunter2"}"#}},
        }],
    });
    declare(&home, json!([plugin]));
    let check = "check -c larder.yaml --secrets-dir secrets --junit report.xml";
    home.run(check).exits(1).stderr_contains(&["error: auth: ", "keys"]);
    // The flag replaces the whole configuration, so the Secret is not needed.
    home.run(&format!(r#"{check} --plugin-config {{"key":"hunter2"}} --fresh"#)).exits(0);

    mount(&home.path("secrets/keys"), &[("hmac", "hunter2".into())]);
    home.run(check).exits(0);
    home.run(&format!("{check} --plugin-config other --fresh")).exits(1);

    plugin["tests"][0]["expect"]["responseHeaders"]["x-plugin"] = "hunter2".into();
    plugin["tests"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "logs", "expect": {"status": 200}}));
    declare(&home, json!([plugin]));
    let mut outputs = vec![home.run(check).exits(1).stdout];
    outputs.push(home.run(&format!("{check} --json")).exits(1).stdout);
    outputs.push(fs::read_to_string(home.path("report.xml")).unwrap());
    for output in outputs {
        assert!(output.matches("***").count() >= 3 && !output.contains("hunter2"), "{output}");
    }
    for file in files(&home.cache()) {
        assert!(!fs::read_to_string(file).unwrap().contains("hunter2"));
    }
}
