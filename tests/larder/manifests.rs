//! `warm -f`.

use std::{io::Write, process::Stdio};

use larder_testkit::{
    PASSWORD, docker_config,
    secrets::mount,
    server::{Response, Server},
    sha256,
    wasm::plugin,
};
use serde_json::json;

use crate::*;

fn wasm_plugin(spec: Value) -> Value {
    json!({"apiVersion": "extensions.istio.io/v1alpha1", "kind": "WasmPlugin", "metadata": {"name": "auth"}, "spec": spec})
}

#[test]
fn each_kind_gives_its_modules_with_their_terms_and_each_is_pulled_once() {
    let (home, registry) = Home::with_registry(Auth::Basic);
    let web = Server::start(|_| Response::new(200, plugin("web")));
    mount(
        &home.path("secrets/pull"),
        &[(".dockerconfigjson", docker_config(&registry.host(), PASSWORD))],
    );
    let [auth, limit, trace] =
        ["auth", "limit", "trace"].map(|name| registry.push(&format!("{name}:v1"), &plugin(name)));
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
        sha256(plugin("limit")),
        web.url("/web.wasm"),
        sha256(plugin("web")),
    );
    let warm = |text: &str| -> Ran {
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
    let first = warm(&chart).exits(0).complains(&["in-the-proxy.wasm is the proxy's own file"]);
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

    let wrong_pins = chart
        .replace(&sha256(plugin("limit")), &sha256("x"))
        .replace(&sha256(plugin("web")), &sha256("x"));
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
fn lists_json_and_directories_and_a_flag_beats_the_file() {
    let (home, registry) = Home::with_registry(Auth::None);
    let [a, b, c] = ["a", "b", "c"].map(|name| registry.push(&format!("{name}:v1"), &plugin(name)));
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
fn what_cannot_be_read_is_named_and_the_rest_goes_on() {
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
        let ran = home.run("warm -f bad.yaml -f good.txt").exits(1).complains(&[words]);
        assert!(ran.stdout.contains(&url) && !ran.stderr.contains("hunter2"), "{ran:?}");
    }
    for nothing in ["", "# none\n", "---\nkind: Service\n"] {
        home.write("empty.yaml", nothing);
        home.run("warm -f empty.yaml")
            .exits(1)
            .complains(&["empty.yaml: no_module: no module is named there"]);
    }
    home.run("warm good.txt").exits(2).complains(&["give it with -f"]);
    home.run("warm -f absent.yaml").exits(2).complains(&["absent.yaml: No such file"]);
}
