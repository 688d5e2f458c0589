//! `larder validate`.

use serde_json::json;

use super::*;

#[test]
fn a_valid_file_needs_no_request_no_secret_and_no_write() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.oci("auth:v1");
    home.write("conf/tests.yaml", GUARD_TESTS);
    let from = json!([{"secret": "absent", "key": "hmac", "targetPath": "key"}]);
    let plugins = json!([
        {"name": "auth", "url": url, "testsFile": "tests.yaml", "pluginConfigFrom": from},
        {"name": "other", "url": url, "tests": [{"name": "ok", "expect": {"status": 200}}]},
    ]);
    let config = json!({"plugins": plugins, "envoy": {"dir": "out"}, "credentials": {"secretsDir": "absent"}});
    home.write("conf/larder.yaml", config.to_string());

    let ran = home.run("validate --config conf/larder.yaml").exits(0);
    assert_eq!(ran.stdout, "conf/larder.yaml is valid: 2 plugins, 3 tests\n");
    assert_eq!(
        home.run("-c conf/larder.yaml validate --json").exits(0).objects(),
        [json!({"file": "conf/larder.yaml", "valid": true, "plugins": 2, "tests": 3})]
    );
    assert_eq!(registry.count("/"), 0);
    let entries = |dir| fs::read_dir(home.path(dir)).unwrap().count();
    assert_eq!([entries(""), entries("conf")], [1, 2]);
}

#[test]
fn a_mistake_in_the_file_or_in_a_tests_file_is_named() {
    let home = Home::new("");
    home.run("validate").exits(2).stderr_contains(&["--config"]);
    home.write("tests.yaml", "- {name: typo, expect: {staus: 200}}");
    for (contents, words) in [
        ("plugin: []", "plugins"),
        ("plugins: [{name: a, url: r.example/a, testsFile: tests.yaml}]", "staus"),
        ("plugins: [{name: a, url: r.example/a, testsFile: absent.yaml}]", "absent.yaml"),
        ("envoy: {upstream: {url: 'https://control.example'}}", "xdsListen"),
    ] {
        home.write("larder.yaml", contents);
        let ran = home.run("validate -c larder.yaml --json").exits(2).stderr_contains(&[words]);
        let answer = ran.objects().remove(0);
        assert!(answer["valid"] == false && text(&answer, "detail").contains(words), "{answer}");
    }
}
