//! Tests how a list of tests is read.

use super::*;

fn parse(yaml: &str) -> Result<PluginTests, String> {
    let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
    serde_saphyr::from_str_with_options(yaml, options).map_err(|error| error.to_string())
}

#[test]
fn every_key_survives_the_way_to_the_child() {
    let tests = parse(
        r#"
- name: " all "
  request: {method: post, path: /a, headers: {Host: a, X-N: 7}, body: [a, 1.5], trailers: {t: true}}
  calls: [{cluster: authz, status: 200, headers: {x: y}, body: ok}, {error: timeout}]
  upstream: {status: 503, headers: {}, body: 42, trailers: }
  properties: {source.port: 80, connection: {mtls: true}, request.id: null, xds.route_name: "1"}
  expect:
    forwarded: true
    body: null
    requestBody: {contains: 1}
    requestHeaders: {a: null, b: 1.0, c: {matches: "^v[0-9]"}, d: "null"}
- {name: 404, request: , calls: , expect: {status: 404}}
"#,
    )
    .unwrap();
    assert_eq!(tests.names().collect::<Vec<_>>(), ["all", "404"]);
    let json = serde_json::to_string(&tests).unwrap();
    for part in [
        r#""headers":{":authority":"a","x-n":"7"},"body":["a","1.5"],"trailers":{"t":"true"}"#,
        r#"{"connection":{"mtls":true},"request.id":null,"source.port":80,"xds.route_name":"1"}"#,
        r#""body":null"#,
        r#"{"a":null,"b":"1.0","c":{"matches":"^v[0-9]"},"d":"null"}"#,
    ] {
        assert!(json.contains(part), "{part} is not in {json}");
    }
    assert_eq!(serde_json::from_str::<PluginTests>(&json).unwrap(), tests);
    assert_eq!(parse(&json).unwrap(), tests);
}

#[test]
fn json_may_have_numbers_for_text() {
    let json = r#"[{"name": "a", "expect": {"body": 1, "responseHeaders": {"a": true}}}]"#;
    assert_eq!(serde_json::from_str::<PluginTests>(json).unwrap(), parse(json).unwrap());
}

#[test]
fn an_empty_section_is_an_empty_list() {
    assert!(["[]", "null", "~"].iter().all(|yaml| parse(yaml).unwrap().is_empty()));
}

#[test]
fn a_mistake_is_refused_with_the_name_of_its_test() {
    let ok = "expect: {status: 200}";
    for (keys, words) in [
        ("request: {path: /}".to_owned(), "expects nothing"),
        ("expect: {responseHeaders: {}}".into(), "expects nothing"),
        ("expect: {body: {contains: ''}}".into(), "expects nothing"),
        ("expects: {status: 200}".into(), "expects"),
        ("expect: {staus: 200}".into(), "staus"),
        ("expect: {status: 20}".into(), "between 200 and 599"),
        ("expect: {body: {contain: a}}".into(), "contain"),
        ("expect: {body: {contains: a, matches: b}}".into(), "an expected value is"),
        ("expect: {body: {matches: '('}}".into(), "unclosed group"),
        ("expect: {body: {matches: '(a{999}){999}'}}".into(), "size limit"),
        ("expect: {responseHeaders: {v: 1.10}}".into(), "quote this value"),
        ("expect: {responseHeaders: {a: b, A: c}}".into(), "twice"),
        ("expect: {forwarded: false, requestBody: a}".into(), "cannot go with"),
        (format!("request: {{headers: {{v: 0x10}}}}, {ok}"), "quote this value"),
        (format!("request: {{headers: {{a b: c}}}}, {ok}"), "not the name of a header"),
        (format!(r#"request: {{headers: {{a: "b\nc"}}}}, {ok}"#), "line break"),
        (format!("request: {{path: api}}, {ok}"), "starts with /"),
        (format!("request: {{body: {{a: 1}}}}, {ok}"), "put JSON in quotes"),
        (format!("calls: [{{error: timeout, status: 200}}], {ok}"), "has no status"),
        (format!("calls: [{}], {ok}", "{},".repeat(33)), "32 calls"),
        (format!("upstream: {{body: {}}}, {ok}", "a".repeat(1 << 20)), "1 MiB"),
    ] {
        let error = parse(&format!("- {{name: a, {ok}}}\n- {{name: b, {keys}}}")).unwrap_err();
        assert!(error.contains("test \"b\": ") && error.contains(words), "{words}: {error}");
    }
    let many: String = (0..201).map(|number| format!("- {{name: t{number}, {ok}}}\n")).collect();
    for (yaml, words) in [
        (format!("- {{{ok}}}"), "test 1: it has no name"),
        (format!("- {{name: a, {ok}}}\n- {{name: a, {ok}}}"), "the same name"),
        ("tests: []".into(), "a list of tests"),
        (many, "at most 200 tests"),
    ] {
        let error = parse(&yaml).unwrap_err();
        assert!(error.contains(words), "{words}: {error}");
    }
}
