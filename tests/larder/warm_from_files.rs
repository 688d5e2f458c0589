//! Tests `warm -f`, which reads URLs from lists and from Kubernetes manifests.

use std::{io::Write, process::Stdio};

use larder_testkit::{
    PASSWORD,
    archive::{gzip, tar},
    digest, docker_config,
    registry::{TAR_GZIP, on_platform},
    secrets::mount,
    server::{Response, Server},
    sha256,
    wasm::{plugin, wat},
};
use serde_json::json;

use crate::*;

fn wasm_plugin(spec: Value) -> Value {
    json!({"apiVersion": "extensions.istio.io/v1alpha1", "kind": "WasmPlugin", "metadata": {"name": "auth"}, "spec": spec})
}

fn higress_plugin(spec: Value) -> Value {
    json!({"apiVersion": "extensions.higress.io/v1alpha1", "kind": "WasmPlugin", "metadata": {"name": "limit"}, "spec": spec})
}

/// A plugin with Higress's marker, whose import of `proxy_redis_call` has so many parameters.
fn redis_plugin(parameters: usize) -> Vec<u8> {
    wat(&format!(
        r#"(module
          (import "env" "proxy_redis_call" (func (param {}) (result i32)))
          (import "env" "proxy_get_log_level" (func (param i32) (result i32)))
          (memory (export "memory") 1)
          (func (export "proxy_abi_version_0_2_100"))
          (func (export "malloc") (param i32) (result i32) i32.const 1024))"#,
        "i32 ".repeat(parameters)
    ))
}

#[test]
fn a_module_is_checked_against_the_proxy_that_its_resource_is_for() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push_for_istio("limit:v1", &redis_plugin(5));
    home.write("higress.json", higress_plugin(json!({"url": url})).to_string());
    home.write("istio.json", wasm_plugin(json!({"url": url})).to_string());
    for outcome in ["pulled", "hit"] {
        home.run("warm -f istio.json").exits(1).stderr_contains(&["does not fit Envoy", "0.2.100"]);
        assert_eq!(home.run("warm --json -f higress.json").exits(0).column("outcome"), [outcome]);
    }
    home.run("export -o out.tar -f higress.json").exits(0);
    home.run("import out.tar --cache-dir inside --host none").exits(0);
    home.run("warm --cache-dir inside --offline -f higress.json").exits(0);

    registry.push_for_istio("limit:v1", &redis_plugin(2));
    home.run("warm --policy Always -f higress.json").exits(1).stderr_contains(&[
        "does not fit Higress",
        "proxy_redis_call has the signature (i32, i32) -> i32",
    ]);
}

#[test]
fn an_image_that_the_resources_proxy_cannot_read_is_refused_even_if_cached() {
    let (home, registry) = Home::with_registry(Auth::None);
    let [url, other] = ["auth:v1", "other:v1"].map(|name| registry.push(name, &plugin("raw")));
    home.run(&format!("warm {url} {other}")).exits(0);
    let policy = json!({"kind": "EnvoyExtensionPolicy", "spec": {"wasm": [{"code": {"image": {"url": other}}}]}});
    let resources = [wasm_plugin(json!({"url": url})), higress_plugin(json!({"url": url})), policy];
    // Listing the same URL by itself does not skip the resources' checks.
    home.write("all.json", json!([url, resources]).to_string());
    for command in ["warm", "warm --offline", "warm --dry-run", "export -o out.tar"] {
        home.run(&format!("{command} -f all.json")).exits(1).stderr_contains(&[
            "incompatible_module: all.json: WasmPlugin auth: Istio would refuse it",
            "WasmPlugin limit: Higress would refuse it",
            "Envoy Gateway would refuse it",
            "larder push FILE URL",
        ]);
    }
}

#[test]
fn an_export_carries_the_image_that_istio_takes_from_an_index() {
    let (home, registry) = Home::with_registry(Auth::None);
    let entries = ["wasip1/wasm", "linux/amd64"].map(|platform| {
        let layer = registry.blob(TAR_GZIP, &gzip(&tar(&[("plugin.wasm", &plugin(platform))])));
        on_platform(registry.push_image("auth:part", &[layer]), platform)
    });
    registry.push_index("auth:v1", &entries);
    let spec = json!({"url": registry.oci("auth:v1"), "sha256": text(&entries[1], "digest")[7..]});
    home.write("istio.json", wasm_plugin(spec).to_string());
    home.run("export -o out.tar -f istio.json").exits(0);
    home.run("import out.tar --cache-dir inside").exits(0);
    let inside = home.run("warm --json --cache-dir inside --offline -f istio.json").exits(0);
    assert_eq!(inside.column("sha256"), [sha256(plugin("linux/amd64"))]);
    assert_eq!(inside.column("warning"), [Value::Null]);
}

#[test]
fn each_resource_kind_gives_its_urls_policies_and_secrets_and_each_module_is_pulled_once() {
    let (home, registry) = Home::with_registry(Auth::Basic);
    let web = Server::start(|_| Response::new(200, plugin("web")));
    mount(
        &home.path("secrets/pull"),
        &[(".dockerconfigjson", docker_config(&registry.host(), PASSWORD))],
    );
    let [auth, limit, trace] = ["auth", "limit", "trace"]
        .map(|name| registry.push_for_istio(&format!("{name}:v1"), &plugin(name)));
    let limit_pin = registry.digest_of("limit:v1").replace("sha256:", "");
    let chart = format!(
        r#"---
# Source: chart/templates/empty.yaml
---
apiVersion: v1
kind: ConfigMap
metadata: {{name: one, labels: {{a: b, a: c}}}}
data: {{url: "oci://not.example/this:v1", 8080: .inf, id: 123456789012345678901234567890, on: !!binary aGk=, at: 2024-01-01}}
---
apiVersion: other.example/v1
kind: WasmPlugin
spec: {{url: not.example/this:v1}}
---
apiVersion: extensions.istio.io/v1alpha1
kind: WasmPlugin
spec: {{url: "{auth}", imagePullPolicy: UNSPECIFIED_POLICY, imagePullSecret: pull, sha256: ""}}
---
apiVersion: extensions.higress.io/v1alpha1
kind: WasmPlugins
metadata: {{name: typo}}
---
apiVersion: v1
kind: List
items:
  - kind: WasmPlugin
    spec: {{url: "{}", imagePullPolicy: Always, imagePullSecret: pull}}
  - kind: WasmPlugin
    spec: {{url: "file:///opt/in-the-proxy.wasm"}}
  - {{apiVersion: extensions.istio.io/v1alpha1, kind: TrafficExtension, spec: {{lua: {{inlineCode: ""}}}}}}
  - apiVersion: extensions.istio.io/v1alpha1
    kind: TrafficExtension
    spec: {{wasm: {{url: "{limit}", sha256: "{}", imagePullSecret: pull}}}}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
spec:
  wasm:
    - code: {{type: Image, pullPolicy: Always, image: {{url: "{trace}", pullSecretRef: {{name: pull}}}}}}
    - code: {{type: HTTP, http: {{url: "{}", sha256: "{}"}}}}
"#,
        &auth["oci://".len()..],
        limit_pin,
        web.url("/web.wasm"),
        sha256(plugin("web")),
    );
    let warm = |text: &str| -> CommandOutput {
        let mut command = home.larder("warm --json --secrets-dir secrets -f -");
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
        child.wait_with_output().unwrap().into()
    };
    let first = warm(&chart).exits(0).stderr_contains(&[
        "in-the-proxy.wasm is the proxy's own file",
        "no such kind is known in the group \"other.example\"",
        "WasmPlugins typo: skipped",
    ]);
    assert_eq!(
        first.column("sha256"),
        ["auth", "limit", "trace", "web"].map(|name| sha256(plugin(name)))
    );
    assert_eq!(registry.count("/blobs/"), 3);
    let saved_on_windows = format!("\u{feff}{}", chart.replace('\n', "\r\n"));
    assert_eq!(
        warm(&saved_on_windows).exits(0).column("outcome"),
        ["revalidated", "hit", "revalidated", "hit"]
    );

    let wrong_pins =
        chart.replace(&limit_pin, &sha256("x")).replace(&sha256(plugin("web")), &sha256("x"));
    assert_eq!(
        json!(warm(&wrong_pins).exits(1).column("code")),
        json!([null, "checksum_mismatch", null, "checksum_mismatch"])
    );
    assert_eq!(
        warm(&chart.replace("name: pull", "name: absent")).exits(1).column("code")[2],
        "access_denied"
    );
}

#[test]
fn lists_json_and_directories_are_read_and_a_flag_overrides_the_file() {
    let (home, registry) = Home::with_registry(Auth::None);
    let [a, b, c] =
        ["a", "b", "c"].map(|name| registry.push_for_istio(&format!("{name}:v1"), &plugin(name)));
    home.write(
        "list.txt",
        format!("\u{feff}# plugins: ours\r\n\r\n  {a} \r\n{b}\t# why: because\r\n{a}"),
    );
    assert_eq!(home.run("warm --json -f list.txt").exits(0).column("url"), [&*a, &b]);

    home.write(
        "dir/one.JSON",
        format!("{:#}{}", wasm_plugin(json!({"url": a})), wasm_plugin(json!({"url": b}))),
    );
    home.write(
        "dir/sub/two.yml",
        format!("{:#}", json!([wasm_plugin(json!({"url": c, "imagePullSecret": "absent"}))])),
    );
    for skipped in ["dir/README.md", "dir/.git/x.yaml"] {
        home.write(skipped, ": not: [yaml");
    }
    assert_eq!(home.run("warm --json -f dir").exits(1).column("url"), [&*a, &b, &c]);
    assert_eq!(
        home.run("warm --json -f dir -f list.txt --secret= --policy Always")
            .exits(0)
            .column("outcome"),
        ["revalidated", "revalidated", "pulled"]
    );
}

#[test]
fn an_unreadable_file_is_reported_and_the_others_are_still_pulled() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:v1", &plugin("one"));
    home.write("good.txt", &url);
    let bomb: String = (1..12)
        .map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9)))
        .collect();
    for (contents, words) in [
        ("kind: Secret\nstringData: {password: hunter2\n".to_owned(), "line 2"),
        (wasm_plugin(json!({})).to_string(), "WasmPlugin auth: invalid_request: it has no url"),
        (wasm_plugin(json!({"url": url, "SHA256": "short"})).to_string(), "sha256: "),
        (wasm_plugin(json!({"url": url, "sha256": digest("")})).to_string(), "have no prefix"),
        (
            json!({"kind": "EnvoyExtensionPolicy", "spec": {"wasm": [{"code": {"http": {"url": "file:///a.wasm"}}}]}}).to_string(),
            "no file:// URL",
        ),
        (wasm_plugin(json!({"url": url, "sha256": 1})).to_string(), "put it in quotes"),
        (
            wasm_plugin(json!({"url": url, "image_pull_policy": "Often"})).to_string(),
            "is not a policy",
        ),
        ("kind: WasmPlugin\nspec: {{ .Values.spec }}".into(), "render it first"),
        ("ftp://user:hunter2@r.example/a".into(), "the scheme must be"),
        ("[".repeat(100_000), "bad.yaml: invalid_request"),
        (format!("a0: &a0 x\n{bomb}"), "bad.yaml: invalid_request"),
    ] {
        home.write("bad.yaml", contents);
        let ran = home.run("warm -f bad.yaml -f good.txt").exits(1).stderr_contains(&[words]);
        assert!(ran.stdout.contains(&url) && !ran.stderr.contains("hunter2"), "{ran:?}");
    }
    for nothing in ["", "# none\n", "---\nkind: Service\n"] {
        home.write("empty.yaml", nothing);
        home.run("warm -f empty.yaml")
            .exits(1)
            .stderr_contains(&["empty.yaml: no_module: no module is named there"]);
    }
    home.run("warm good.txt").exits(2).stderr_contains(&["give it with -f"]);
    home.run("warm -f absent.yaml").exits(2).stderr_contains(&["absent.yaml: No such file"]);
}
