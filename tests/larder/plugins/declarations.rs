//! Tests how a plugin's fields are read from the configuration file.

use serde_json::json;

use super::*;

fn config_for(fields: &str) -> Value {
    let home = Home::new("");
    let url = format!("file://{}", home.write("plugin.wasm", plugin("a")).display());
    declare(&home, &[auth(&url, fields)], "");
    home.run("warm -c larder.yaml").exits(0);
    filter(&home, "auth")["config"].clone()
}

#[test]
fn a_string_is_passed_as_it_is_and_anything_else_as_json() {
    for (written, passed) in [
        (r#"" a: b\n""#, json!(" a: b\n")),
        (r#"'{"a": 1}'"#, json!(r#"{"a": 1}"#)),
        ("{a: [1, '2', true, 0.5, null], b: {}}", json!(r#"{"a":[1,"2",true,0.5,null],"b":{}}"#)),
        ("{country: NO, mode: off, 404: x}", json!(r#"{"404":"x","country":"NO","mode":"off"}"#)),
        ("{}", json!("{}")),
        ("null", Value::Null),
    ] {
        assert_eq!(
            config_for(&format!("pluginConfig: {written}"))["configuration"]["value"],
            passed,
            "{written}"
        );
    }
}

#[test]
fn empty_fields_and_loose_spellings_are_accepted() {
    let config = config_for(
        "failStrategy: ' fail-open', type: http, trial: off, sha256: '', imagePullPolicy: UNSPECIFIED_POLICY, \
         imagePullSecret: '', refreshInterval: '', keepVersions: '', allowOnHeadersStopIteration: '', fallback: {}, pluginName: main, \
         vmConfig: {env: [{name: PORT, value: 080}, {name: EMPTY}, {name: POD, valueFrom: Host}]}",
    );
    assert_eq!((&config["fail_open"], &config["failure_policy"]), (&json!(true), &Value::Null));
    assert_eq!((text(&config, "root_id"), text(&config["vm_config"], "vm_id")), ("main", "auth"));
    assert_eq!(
        config["vm_config"]["environment_variables"],
        json!({"host_env_keys": ["POD"], "key_values": {"EMPTY": "", "PORT": "080"}})
    );
}

#[test]
fn a_configuration_error_never_quotes_a_secret() {
    let good = auth("registry.example/auth", "");
    for (plugins, words) in [
        (vec![good.clone(), good.replace("auth,", "Auth,")], "used twice"),
        (vec![good.replace("auth,", "../auth,")], "a plugin's name"),
        (vec!["name: auth".into()], "url"),
        (vec![auth("ftp://user:hunter2@example.com/a", "")], "auth: url"),
        (vec![good.clone() + "keepVersions: 0"], "from 1 to 100"),
        (vec![good.clone() + "failStrategy: FAIL"], "FAIL_CLOSE, FAIL_OPEN or FAIL_RELOAD"),
        (
            vec![good.clone() + "vmConfig: {env: [{name: A, value: hunter2}, {name: A}]}"],
            "set twice",
        ),
        (
            vec![good.clone() + "vmConfig: {env: [{name: A, value: hunter2, valueFrom: HOST}]}"],
            "both",
        ),
        (vec![good.clone() + "vmConfig: {env: A=hunter2}"], "line 3"),
        (vec![good.clone() + "pluginConfig: {key: hunter2, key: hunter2}"], "line 3"),
        (vec![good.clone() + "pluginConfig: {key: \"hunter2}"], "line"),
    ] {
        let home = Home::new("");
        declare(&home, &plugins, "");
        assert!(
            !home
                .run("list -c larder.yaml")
                .exits(2)
                .stderr_contains(&[words])
                .stderr
                .contains("hunter2")
        );
    }
    Home::new("").run("list --xds-listen 0.0.0.0:7872").exits(2).stderr_contains(&["loopback"]);
}

#[test]
fn a_match_that_no_request_could_fit_or_a_rollout_that_cannot_work_is_an_error() {
    let home = Home::new("");
    let validate = |keys: &str| {
        declare(&home, &[auth("registry.example/auth", keys)], "envoy: {xdsListen: 'unix:xds'}");
        home.run("validate -c larder.yaml")
    };
    for (keys, words) in [
        ("match: [{hosts: ['https://api.example']}]", "no scheme, port or path"),
        ("match: [{hosts: ['api.example:443']}]", "no scheme, port or path"),
        ("match: [{hosts: ['api.*']}]", "such as api.example"),
        ("match: [{hosts: ['a.example, b.example']}]", "such as api.example"),
        ("match: [{pathPrefix: admin}]", "starts with /"),
        ("match: [{pathPrefix: /admin/*}]", "leave out the *"),
        ("match: [{pathPrefix: /a%20b}]", "% escape"),
        ("match: [{pathPrefix: '/a?b'}]", "no query"),
        ("match: [{pathPrefix: /a/../b}]", "without //"),
        ("match: [{methods: [GET POST]}]", "one word"),
        ("match: [{mode: SERVER}]", "an entry has `hosts`"),
        ("match: [{methods: [GET]}], type: NETWORK", "NETWORK"),
        ("enabled: maybe", "true or false"),
        ("rollout: {watch: 10}", "0s turns the watch off"),
        ("rollout: {steps: [{percent: 100, for: 1m}]}", "from 1 to 99"),
        ("rollout: {steps: [{percent: 5}]}", "for"),
        ("rollout: {steps: [{percent: 5, duration: 1m}]}", "use `for`"),
        ("rollout: {steps: [{percent: 50, for: 1m}, {percent: 5, for: 1m}]}", "lower percent"),
        ("rollout: {steps: [{percent: 5, for: 1m}]}, type: NETWORK", "NETWORK"),
    ] {
        validate(keys).exits(2).stderr_contains(&[words]);
    }
    validate("rollout: {watch: 0, steps: [{percent: 5%, for: 2M}]}, match: [], enabled: ''")
        .exits(0);
    declare(
        &home,
        &[auth("registry.example/auth", "rollout: {steps: [{percent: 5, for: 1m}]}")],
        "",
    );
    home.run("validate -c larder.yaml").exits(2).stderr_contains(&["envoy.xdsListen"]);
}

#[test]
fn loose_spellings_of_a_match_give_the_same_filter_and_an_empty_entry_matches_all() {
    let filter_for = |rules: &str| {
        let home = Home::new("");
        declare(&home, &[auth("file:///absent.wasm", &format!("match: {rules}"))], "");
        home.run("warm -c larder.yaml").exits(1);
        filter(&home, "auth")
    };
    let clean = filter_for("[{hosts: [api.example], pathPrefix: /a, methods: [POST]}]");
    assert!(text(&clean, "@type").ends_with("ExtensionWithMatcher"));
    assert_eq!(
        filter_for("[{hosts: [' API.example. '], pathPrefix: ' /a', methods: [post]}]"),
        clean
    );
    for rules in ["[{pathPrefix: /a}, null]", "[{hosts: ['*'], pathPrefix: /, methods: []}]"] {
        assert_eq!(filter_for(rules), filter_for("[]"), "{rules}");
    }
}
