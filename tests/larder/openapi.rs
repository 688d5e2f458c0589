//! Checks that `docs/openapi.yaml` describes all that the HTTP API does, and nothing else.

use std::collections::BTreeSet;

use larder_testkit::{
    client, digest, eventually, files, items,
    server::Response,
    sha256,
    signing::{Key, SignatureFormat},
    wasm::{padded, plugin, wat},
};
use serde_json::json;

use crate::{
    plugins::{auth, await_state, declare},
    *,
};

fn description() -> Value {
    yaml(&read("docs/openapi.yaml"))
}

/// Sends requests to a sidecar, and checks each answer against the OpenAPI description.
struct Client {
    api: Value,
    compiler: boon::Compiler,
    schemas: boon::Schemas,
    address: String,
    /// What the requests have covered so far: "ROUTE STATUS", "ROUTE PARAMETER" and error codes.
    seen: BTreeSet<String>,
}

impl Client {
    fn new(sidecar: &Sidecar) -> Self {
        /// The description allows unknown fields, so that clients accept new ones. This test
        /// forbids them, so that a field which is missing from the description fails it.
        fn forbid_unknown_fields(node: &mut Value) {
            let Some(object) = node.as_object_mut() else { return };
            object.values_mut().for_each(forbid_unknown_fields);
            if object.contains_key("properties") {
                object.insert("additionalProperties".into(), json!(false));
            }
        }
        let (mut api, mut compiler) = (description(), boon::Compiler::new());
        forbid_unknown_fields(&mut api);
        compiler.enable_format_assertions();
        compiler.add_resource("urn:api", api.clone()).unwrap();
        let (schemas, address) = (boon::Schemas::new(), sidecar.address.clone());
        Self { api, compiler, schemas, address, seen: BTreeSet::new() }
    }

    /// `value` replaces the route's path parameter. A parameter with a capital initial is a header.
    #[track_caller]
    fn ask(&mut self, route: &str, value: &str, parameters: &[(&str, &str)], status: u16) {
        let item = &self.api["paths"][route];
        let method = method_of(item);
        let (headers, query): (Vec<_>, Vec<_>) =
            parameters.iter().partition(|(name, _)| name.starts_with(char::is_uppercase));
        let path = route.replace("{name}", value).replace("{digest}", value);
        let target = format!("{path}?{}", client::query(&query));
        let reply = client::send(&self.address, &method.to_uppercase(), &target, &headers).unwrap();
        assert_eq!(reply.status, status, "{target}: {}", reply.text());
        self.seen.insert(format!("{route} {status}"));
        if status < 400 {
            self.seen.extend(parameters.iter().map(|(name, _)| format!("{route} {name}")));
        } else {
            self.seen.insert(text(&reply.json(), "code").into());
        }

        let listed =
            item[method]["responses"].get(status.to_string()).expect("an undescribed status");
        let at = format!("/paths/{}/{method}/responses/{status}", route.replace('/', "~1"));
        self.check(&listed["$ref"].as_str().map_or(at, |at| at[1..].to_owned()), &reply);
    }

    #[track_caller]
    fn check(&mut self, at: &str, reply: &Response) {
        let described = self.api.pointer(at).unwrap();
        let mut headers = described["headers"].as_object().into_iter().flatten();
        assert!(headers.all(|(name, _)| reply.header(&name.to_lowercase()).is_some()));
        let Some(media_type) = reply.header("content-type").and_then(|it| it.split(';').next())
        else {
            return assert!(described.get("content").is_none());
        };
        assert!(described["content"].get(media_type).is_some(), "{at}: {media_type}");
        if media_type.ends_with("json") {
            let at = format!("urn:api#{at}/content/{}/schema", media_type.replace('/', "~1"));
            let schema = self.compiler.compile(&at, &mut self.schemas).unwrap();
            if let Err(error) = self.schemas.validate(&reply.json(), schema) {
                panic!("{error:#}\n{}", reply.text());
            }
        }
    }

    fn described(&self) -> BTreeSet<String> {
        let codes = items(&self.api["components"]["schemas"]["Code"]["enum"]);
        let mut all: BTreeSet<_> =
            codes.iter().map(|code| code.as_str().unwrap().to_owned()).collect();
        for (route, item) in self.api["paths"].as_object().unwrap() {
            let statuses = item[method_of(item)]["responses"].as_object().unwrap().keys();
            let parameters = (items(&item["parameters"]).iter())
                .map(|it| it["$ref"].as_str().map_or(it, |at| self.api.pointer(&at[1..]).unwrap()))
                .filter(|parameter| parameter["in"] != "path")
                .map(|parameter| text(parameter, "name"));
            let words =
                statuses.map(String::as_str).filter(|it| *it != "default").chain(parameters);
            all.extend(words.map(|word| format!("{route} {word}")));
        }
        all
    }
}

fn method_of(item: &Value) -> &'static str {
    if item.get("post").is_some() { "post" } else { "get" }
}

#[test]
fn the_routes_and_their_methods_are_those_described() {
    let sources: String =
        files(&project("src/http")).iter().map(|it| fs::read_to_string(it).unwrap()).collect();
    let routes: BTreeSet<_> =
        sources.split(".route(").skip(1).map(|call| call.split('"').nth(1).unwrap()).collect();
    let api = description();
    let paths = api["paths"].as_object().unwrap();
    assert_eq!(routes, paths.keys().map(String::as_str).collect());
    assert_eq!(api["info"]["version"], env!("CARGO_PKG_VERSION"));

    let home = Home::new("");
    let sidecar = home.serve("--probe-listen 127.0.0.1:0");
    for (route, item) in paths {
        let (target, described) = (route.replace(['{', '}'], ""), method_of(item));
        for method in ["get", "head", "post", "put", "delete", "patch"] {
            let reply =
                client::send(&sidecar.address, &method.to_uppercase(), &target, &[]).unwrap();
            assert_eq!(
                reply.status != 405,
                method.replace("head", "get") == described,
                "{method} {route}"
            );
        }
        let probed = client::get(sidecar.probe_address.as_ref().unwrap(), &target);
        assert_eq!(probed.status == 200, item[described]["tags"] == json!(["probes"]), "{route}");
    }
}

#[test]
fn every_described_status_parameter_and_code_occurs_and_every_answer_fits_its_schema() {
    let ((home, registry), key) = (Home::with_registry(Auth::None), Key::ecdsa());
    let (module, url) = (plugin("v1"), registry.oci("signed/a:latest"));
    let release = |module: &[u8]| {
        registry.push("signed/a:latest", module);
        key.sign(&registry, "signed/a:latest", SignatureFormat::Legacy);
    };
    release(&module);
    home.write("key.pub", key.pem());
    home.write("secrets/pull/.dockerconfigjson", r#"{"auths": {"a.example": {"auth": "YTpi"}}}"#);
    let plugins = [auth(&url, ""), format!("name: gone, url: '{}'", registry.oci("gone:v1"))];
    let rules =
        format!("signatures: [{{match: '{}/signed/*', keys: [key.pub]}}]\n", registry.host());
    declare(&home, &plugins, &(rules + &relay::relaying_to(1)));
    let limits = "--max-module-size 3000 --max-cache-size 2100 --silence-timeout 1h";
    let sidecar = home.serve(&format!("-c larder.yaml --secrets-dir secrets {limits}"));
    await_state(&sidecar, "auth", "ready", Some(&module));
    await_state(&sidecar, "gone", "failed", None);
    let mut client = Client::new(&sidecar);

    registry.push_image("empty:v1", &[]);
    registry.tamper("/down/", |_, _, _| Response::new(503, "").with("retry-after", "60"));
    let (pin, etag) = (sha256(&module), format!("\"{}\"", digest(&module)));
    let refused = [
        (400, "http://".into(), None),
        (403, "file:///a.wasm".into(), None),
        (403, registry.push("open:v1", &module), Some(("secret", "missing"))),
        (404, registry.oci("gone:v1"), None),
        (404, registry.oci("gone:v1"), Some(("policy", "Never"))),
        (422, url.clone(), Some(("sha256", &*sha256("other")))),
        (422, registry.oci("empty:v1"), None),
        (422, registry.push("invalid:v1", b"\0asm\x01\0\0\0\xff"), None),
        (422, registry.push("unfit:v1", &wat("(module)")), None),
        (422, registry.push("signed/b:v1", &module), None),
        (422, registry.push("large:v1", &padded("large", 3000)), None),
        (503, registry.oci("down:v1"), None),
        (507, registry.push("full:v1", &padded("full", 1700)), None),
    ];
    let all = [
        ("url", &*url),
        ("policy", "Always"),
        ("sha256", &pin),
        ("secret", "pull"),
        ("version", "1"),
    ];
    for route in ["/v1/lookup", "/v1/module"] {
        client.ask(route, "", &all, 200);
        for (status, url, more) in &refused {
            client.ask(route, "", &[&[("url", url.as_str())], more.as_slice()].concat(), *status);
        }
    }
    for (route, query) in [("/v1/module", &all[..]), ("/v1/modules/{digest}", &[])] {
        for (headers, status) in [
            (&[][..], 200),
            (&[("Range", "bytes=0-3"), ("If-Range", &*etag)], 206),
            (&[("If-None-Match", &etag)], 304),
            (&[("Range", "bytes=9999-")], 416),
        ] {
            client.ask(route, &digest(&module), &[query, headers].concat(), status);
        }
    }
    client.ask("/v1/modules/{digest}", "sha256:0", &[], 400);
    client.ask("/v1/modules/{digest}", &digest("other"), &[], 404);

    let [one, refresh, rollback, promote, history] =
        ["", "/refresh", "/rollback", "/promote", "/history"]
            .map(|it| format!("/v1/plugins/{{name}}{it}"));
    client.ask(&rollback, "auth", &[], 409);
    client.ask(&promote, "auth", &[], 409);
    client.ask(&rollback, "auth", &[("to", "12")], 400);
    client.ask(&rollback, "auth", &[("to", &pin)], 200);
    client.ask(&refresh, "auth", &[("force", "very")], 400);
    release(&plugin("v2"));
    client.ask(&refresh, "auth", &[("force", "true")], 200);
    for route in [&one, &refresh, &rollback, &history, &promote] {
        client.ask(route, "auth", &[], 200);
        client.ask(route, "unknown", &[], 404);
    }
    for route in ["/v1/modules", "/v1/plugins", "/v1/status", "/", "/healthz", "/metrics"] {
        client.ask(route, "", &[], 200);
    }
    client.ask("/readyz", "", &[], 503);
    let (gate, late) = (registry.hold_downloads(), plugin("late"));
    registry.push("gone:v1", &late);
    let refreshes = |count| {
        client::send_concurrently(&sidecar.address, "POST", "/v1/plugins/gone/refresh", count)
    };
    refreshes(1);
    registry.await_request("/gone/blobs/");
    let waiting = refreshes(65);
    assert_eq!(eventually("a refresh is refused", || waiting.try_recv().ok()).status, 503);
    client.ask(&refresh, "gone", &[], 503);
    gate.open();
    // At most 64 refreshes may wait, and the one that was sent first may still be among them.
    assert!(waiting.iter().filter(|answer| answer.status == 200).count() >= 63);
    client.ask(&refresh, "gone", &[], 200);
    await_state(&sidecar, "gone", "ready", Some(&late));
    client.ask("/readyz", "", &[], 200);

    fs::remove_dir_all(home.cache().join("v1/tmp")).unwrap();
    fs::write(home.cache().join("v1/tmp"), "a file in the folder's place").unwrap();
    for route in ["/v1/lookup", "/v1/module"] {
        client.ask(route, "", &[("url", &registry.push("new:v1", &plugin("new")))], 500);
    }

    assert_eq!(client.seen, client.described());
}
