//! `larder check -f` with the resources of Istio, Envoy Gateway and Higress.

use serde_json::json;

use super::*;

const ISTIO: &str = "apiVersion: extensions.istio.io/v1alpha1\nkind: WasmPlugin";
const HIGRESS: &str = "apiVersion: extensions.higress.io/v1alpha1\nkind: WasmPlugin";

/// Writes a resource named `auth`. `spec` holds the fields besides `url`, in YAML's flow style.
fn write_resource(home: &Home, kind: &str, url: &str, spec: &str) {
    home.write(
        "auth.yaml",
        format!("{kind}\nmetadata: {{name: auth}}\nspec: {{url: '{url}', {spec}}}"),
    );
}

fn write_policy(home: &Home, entries: Value) {
    let policy = json!({"kind": "EnvoyExtensionPolicy", "metadata": {"name": "auth"}, "spec": {"wasm": entries}});
    home.write("auth.yaml", policy.to_string());
}

/// Asserts that the [`guard`] of `auth.yaml` gets exactly this configuration.
#[track_caller]
fn assert_configuration(home: &Home, expected: &str) {
    let request = json!({"headers": {"authorization": "yes"}});
    let expect = json!({"responseHeaders": {"x-plugin": expected}});
    home.write(
        "tests.yaml",
        json!([{"name": "echo", "request": request, "expect": expect}]).to_string(),
    );
    let answer = verdict(home, "-f auth.yaml --tests tests.yaml");
    assert_eq!(test_results(&answer), ["pass"], "{answer}");
}

#[test]
fn each_system_gives_the_plugin_its_configuration_in_its_own_way() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push_for_istio("auth:v1", &guard());
    let rules = "matchRules: [{domain: [a.example], ingress: [web], config: {limit: 2}}, \
                 {service: [gone], configDisable: true}]";
    let built = r#""_rules_":[{"_match_domain_":["a.example"],"_match_route_":["web"],"limit":2}]"#;
    for (kind, spec, expected) in [
        (
            ISTIO,
            "pluginConfig: {rate: 0.5, limit: 10.0, id: '7', deep: [{dry: no}, null]}".into(),
            r#"{"deep":[{"dry":false},null],"id":"7","limit":10,"rate":0.5}"#.into(),
        ),
        (ISTIO, "pluginConfig: {}".into(), String::new()),
        (
            HIGRESS,
            format!("defaultConfig: {{limit: 1}}, {rules}"),
            format!(r#"{{{built},"limit":1}}"#),
        ),
        (
            HIGRESS,
            format!("defaultConfig: {{limit: 1}}, defaultConfigDisable: true, {rules}"),
            format!("{{{built}}}"),
        ),
        (HIGRESS, format!("pluginConfig: {{limit: 3}}, {rules}"), r#"{"limit":3}"#.into()),
    ] {
        write_resource(&home, kind, &url, &spec);
        assert_configuration(&home, &expected);
    }
    home.write(
        "auth.yaml",
        json!({"kind": "TrafficExtension", "spec": {"wasm": {"url": url, "pluginConfig": {"a": 1}}}}).to_string(),
    );
    assert_configuration(&home, r#"{"a":1}"#);
    write_policy(&home, json!([{"code": {"image": {"url": url}}, "config": "text"}]));
    assert_configuration(&home, r#""text""#);
    assert!(home.run("list --json").objects().is_empty());
}

#[test]
fn the_root_id_the_type_and_the_variables_reach_the_plugin() {
    let (home, registry) = Home::with_registry(Auth::None);
    let trap_if_zero = |read| {
        format!("(drop {}) (if (i32.eqz (i32.load (i32.const 4))) (then unreachable))", call(read))
    };
    let push = |name, parts: String| registry.push_for_istio(name, &complete(&parts));
    let passes =
        |flags: &str| verdict(&home, &format!("-f auth.yaml {flags}"))["verdict"] == "pass";

    let needs_variable = push("env:v1", on("configure", &trap_if_zero("environ_sizes_get 0 4")));
    let needs_root_id = push(
        "root:v1",
        on("configure", &trap_if_zero("proxy_get_property 16 14 0 4"))
            + r#"(data (i32.const 16) "plugin_root_id")"#,
    );
    let only_network =
        push("network:v1", on("request_headers", "unreachable") + &on("new_connection", ""));
    for (url, spec) in [
        (&needs_variable, "vmConfig: {env: [{name: REGION, value: eu}]}"),
        (&needs_root_id, "pluginName: auth"),
        (&only_network, "type: NETWORK"),
    ] {
        write_resource(&home, ISTIO, url, "");
        assert!(!passes(""), "{spec}");
        write_resource(&home, ISTIO, url, spec);
        assert!(passes(""), "{spec}");
    }
    write_policy(&home, json!([{"code": {"image": {"url": needs_root_id}}, "rootID": "auth"}]));
    assert!(passes(""));

    // `HOME` is set, but only `--env` hands it to the plugin.
    let assert_needs_the_flag = || {
        let answer = verdict(&home, "-f auth.yaml");
        assert_eq!(answer["verdict"], "inconclusive");
        assert!(text(&answer, "detail").contains("pass them with --env") && passes("--env HOME"));
    };
    write_resource(
        &home,
        ISTIO,
        &needs_variable,
        "vmConfig: {env: [{name: HOME, valueFrom: HOST}]}",
    );
    assert_needs_the_flag();
    write_policy(
        &home,
        json!([{"code": {"image": {"url": needs_variable}}, "env": {"hostKeys": ["HOME"]}}]),
    );
    assert_needs_the_flag();
}

#[test]
fn a_module_that_two_plugins_share_is_checked_for_each_and_their_values_are_hidden() {
    let (home, registry) = Home::with_registry(Auth::None);
    let code = json!({"image": {"url": registry.push_for_istio("auth:v1", &declared::needs_four_bytes())}});
    write_policy(
        &home,
        json!([{"name": "good", "code": code, "config": 1234}, {"code": code, "config": {"key": "hunter2"}}]),
    );
    let ran = home.run("check -f auth.yaml --json").exits(1);
    assert_eq!(ran.column("plugin"), ["auth/good", "auth/1"]);
    assert_eq!(ran.column("verdict"), ["pass", "fail"]);
    let said = home.run("check -f auth.yaml --plugin Auth").exits(1).stdout;
    assert!(said.contains("plugin     auth/1 (auth.yaml: EnvoyExtensionPolicy auth)\n"), "{said}");
    assert!(said.contains(r#"{"key":"***"}"#) && !said.contains("hunter2"), "{said}");

    home.run("check -f auth.yaml --plugin auth/good").exits(0);
    home.write("next.wasm", wasm::plugin("next"));
    assert_eq!(verdict(&home, "-f auth.yaml --plugin auth/1 next.wasm")["verdict"], "pass");
    home.run("check -f auth.yaml --plugin other").exits(2).stderr_contains(&["auth/good, auth/1"]);
    home.run("check -f auth.yaml more.yaml").exits(2).stderr_contains(&["-f before each file"]);
}

#[test]
fn the_rules_of_the_resources_own_system_apply_even_to_a_cached_module() {
    let (home, registry) = Home::with_registry(Auth::None);
    let raw = registry.push("raw:v1", &guard());
    write_resource(&home, ISTIO, &raw, "");
    for _ in 0..2 {
        let answer = verdict(&home, "-f auth.yaml");
        assert!(text(&answer, "detail").contains("Istio would refuse it"), "{answer}");
        home.run(&format!("warm {raw}")).exits(0);
    }

    let url = registry.push_for_istio("auth:v1", &guard());
    write_resource(
        &home,
        ISTIO,
        &url,
        &format!("sha256: '{}'", &registry.digest_of("auth:v1")[7..]),
    );
    home.run("warm -f auth.yaml").exits(0);
    home.run("check -f auth.yaml --offline").exits(0);
    registry.push_for_istio("auth:v1", &complete(r#"(func (export "proxy_abi_version_0_2_100"))"#));
    assert_eq!(
        home.run("check -f auth.yaml --json").exits(1).column("code"),
        ["checksum_mismatch"]
    );

    for (kind, expected) in [(ISTIO, "fail"), (HIGRESS, "pass")] {
        write_resource(&home, kind, &url, "imagePullPolicy: Always");
        assert_eq!(verdict(&home, "-f auth.yaml")["verdict"], expected);
    }
}

#[test]
fn settings_that_the_system_would_refuse_are_named_and_the_rest_is_still_checked() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push_for_istio("auth:v1", &guard());
    home.write("list.txt", &url);
    for (kind, spec, words) in [
        (ISTIO, "pluginConfig: hunter2", "pluginConfig is not a mapping"),
        (ISTIO, "type: UDP", "HTTP or NETWORK"),
        (ISTIO, "vmConfig: {env: [{name: PORT, value: 80}]}", "put it in quotes"),
        (ISTIO, "vmConfig: {env: {PORT: hunter2}}", "env is not a list"),
        (HIGRESS, "matchRules: [{config: {}}]", "no ingress, service or domain"),
    ] {
        write_resource(&home, kind, &url, spec);
        let ran = home.run("check -f auth.yaml -f list.txt").exits(1);
        assert!(
            ran.stdout.ends_with("1 passed, 0 failed, 0 inconclusive, 1 not checked\n"),
            "{ran:?}"
        );
        assert!(!ran.stderr_contains(&["WasmPlugin auth", words]).stderr.contains("hunter2"));
    }
    write_resource(&home, HIGRESS, &url, "defaultConfigDisable: true");
    home.run("check -f auth.yaml -f list.txt").exits(0).stderr_contains(&["it is disabled"]);
    home.run("check -f auth.yaml").exits(1).stderr_contains(&["nothing was checked"]);
    home.write("auth.yaml", "kind: Service");
    home.run("check -f auth.yaml").exits(1).stderr_contains(&["no module is named there"]);
}
