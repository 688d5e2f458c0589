//! Compares what the chart renders with what the program prints and accepts.

use larder_testkit::real::{CONNECTION_MANAGER_KEYS, TOP_LEVEL_KEYS};

use super::*;

pub(super) fn template(home: &Home, values: &str) -> CommandOutput {
    home.write("values.yaml", values);
    let arguments = ["template", "larder", CHART, "-n", "team", "-f", "values.yaml"];
    home.command("helm").args(arguments).output().unwrap().into()
}

/// Writes out `larder.yaml`, and returns Envoy's configuration.
fn render(home: &Home, values: &str) -> Value {
    let objects: Vec<Value> =
        template(home, values).exits(0).stdout.split("\n---\n").map(yaml).collect();
    let file = |name| objects.iter().find_map(|object| object["data"][name].as_str()).unwrap();
    home.write("larder.yaml", file("larder.yaml"));
    yaml(file("envoy.yaml"))
}

#[test]
#[ignore = "needs Helm: run scripts/test"]
fn the_charts_envoy_configuration_is_what_envoy_config_prints() {
    let home = Home::new("");
    let plugins = "plugins: [{name: a, url: a}, {name: '2', url: b, failStrategy: FAIL_OPEN, trial: off}, \
        {name: c, url: c, type: NETWORK, failStrategy: FAIL_RELOAD}, {name: d, url: d, type: NETWORK, failStrategy: FAIL_OPEN}]";
    for (mode, xds) in [
        ("sidecar", "127.0.0.1:7872"),
        ("sidecar", "[::1]:80"),
        ("sidecar", "unix:/run/x:1"),
        ("init", "127.0.0.1:1"),
    ] {
        let values = format!("mode: {mode}\nconfig: {{{plugins}, envoy: {{xdsListen: '{xds}'}}}}");
        let bootstrap = render(&home, &values);
        let resources = &bootstrap["static_resources"];
        let printed = home.run("envoy-config --json -c larder.yaml").exits(0).objects().remove(0);
        let (http, network) =
            items(&resources["listeners"][0]["filter_chains"][0]["filters"]).split_last().unwrap();
        assert_eq!(network, items(&printed["filters"]));
        for key in CONNECTION_MANAGER_KEYS {
            assert_eq!(http["typed_config"][key], printed[key], "{key}");
        }
        for key in TOP_LEVEL_KEYS.into_iter().filter(|key| *key != "node") {
            assert_eq!(bootstrap[key], printed[key], "{key}");
        }
        let (_router, http) = items(&http["typed_config"]["http_filters"]).split_last().unwrap();
        assert_eq!(http, items(&printed["http_filters"]));
        assert_eq!(&items(&resources["clusters"])[1..], items(&printed["clusters"]));
    }
}

#[test]
#[ignore = "needs Helm: run scripts/test"]
fn an_empty_section_turns_its_feature_off() {
    let rendered = |values| template(&Home::new(""), values).exits(0).stdout;
    assert_eq!(
        rendered("secrets:\r\nnodeCache:\r\nmonitoring:\r\ngate:\r\ncontroller:\r\nfiles:\r\n"),
        rendered("monitoring: {annotations: false}")
    );
}

#[test]
#[ignore = "needs Helm: run scripts/test"]
fn a_plugins_settings_stay_text() {
    let home = Home::new("");
    let settings = json!({"a": "{{ fail \"x\" }}\n---\nkind: Secret", "b": [1073741824, 0.5, "NO", "007", null], "y": "$(HOME)"});
    let values =
        json!({"config": {"plugins": [{"name": "a", "url": "a", "pluginConfig": settings}]}});
    render(&home, &values.to_string());
    let config = yaml(&fs::read_to_string(home.path("larder.yaml")).unwrap());
    assert_eq!(config["plugins"][0]["pluginConfig"], settings);
}

#[test]
#[ignore = "needs Helm: run scripts/test"]
fn mistakes_are_refused_before_they_reach_a_pod() {
    let home = Home::new("");
    for (values, words) in [
        ("replica: 3", "replica"),
        ("config: {maxCacheSzie: 1Gi}", "maxCacheSzie"),
        ("config: {maxCacheSize: much}", "maxCacheSize"),
        ("config: {listen: '0.0.0.0:7870'}", "listen"),
        ("config: {denyDigests: [abc]}", "denyDigests"),
        ("config: {plugins: [{name: a}]}", "url"),
        ("config: {plugins: [{name: a, url: a, failStrategy: open}]}", "FAIL_OPEN"),
        ("config: {plugins: [{name: a, url: a}, {name: A, url: b}]}", "used twice"),
        ("config: {plugins: [{name: a, url: a, imagePullSecret: pull}]}", "secrets.mounted"),
        ("config: {registries: {a.example: {tlsSecret: tls}}}", "secrets.mounted"),
        ("config: {signatures: [{match: '*', keys: [cosign.pub]}]}", "under files"),
        ("config: {signatures: [{match: '*'}]}", "keys"),
        ("config: {registries: {a.example: {keyFile: tls.key}}}", "tls.key"),
        ("config: {credentials: {dockerConfig: config.json}}", "config.json"),
        ("config: {envoy: {upstream: {url: 'https://a.example', caFile: ca.crt}}}", "ca.crt"),
        ("envoy: {port: 7871}", "must all differ"),
        ("probePort: 7872", "must all differ"),
        ("config: {envoy: {upstream: {url: 'https://a.example'}}}", "envoy.bootstrap"),
        ("config: {credentials: {kubernetes: {}}}", "kubernetes"),
        ("secrets: {watched: ['']}", "watched"),
        ("{secrets: {watched: [pull]}, serviceAccount: {create: false}}", "serviceAccount.name"),
        ("files: {larder.yaml: ''}", "larder.yaml"),
        ("mode: init", "config.plugins"),
        ("config: {gate: {anonymous: true}}", "gate"),
        ("gate: {enabled: true}", "set gate.loginSecret"),
        ("gate: {enabled: true, anonymous: true, loginSecret: login}", "not both"),
        ("gate: {enabled: true, loginSecret: ../login}", "loginSecret"),
        ("gate: {enabled: true, anonymous: true, port: 7871}", "must all differ"),
        ("gate: {enabled: true, anonymous: true, service: {name: larder}}", "Envoy's Service"),
        (
            "{gate: {enabled: true, anonymous: true}, config: {plugins: [{name: a., url: a}]}}",
            "as a repository",
        ),
        (
            "{gate: {enabled: true, anonymous: true, serviceAccount: {create: false}}, secrets: {watched: [a]}}",
            "gate.serviceAccount.name",
        ),
    ] {
        template(&home, values).exits(1).stderr_contains(&[words]);
    }
}

#[test]
#[ignore = "needs Helm: run scripts/test"]
fn mistakes_in_the_controllers_values_are_refused() {
    let home = Home::new("");
    template(&home, "controller: {enabled: true}").exits(1).stderr_contains(&["gate.enabled"]);
    for (gate, controller, words) in [
        ("", "namespaces: ['*', team]", "list no other"),
        ("", "namespaces: [Team]", "namespaces"),
        ("serviceAccount: {create: false}", "", "no other pod uses"),
        ("serviceAccount: {create: false, name: larder}", "", "no other pod uses"),
        ("", "webhook: {port: 7880}", "must all differ"),
        ("", "webhook: {token: short}", "token"),
        ("", "webhook: {token: 0123456789ABCDEF}", "token"),
        ("", "webhook: {tlsSecret: tls}", "needs controller.webhook.caBundle"),
        ("", "webhook: {tlsSecret: tls, caBundle: LS0tLS1CRUdJTg==}", "BEGIN CERTIFICATE"),
        ("", "webhook: {caBundle: -----BEGIN CERTIFICATE-----}", "needs controller.webhook.tls"),
        ("", "webhook: {tlsSecret: larder-webhook, annotations: {a: b}}", "another name"),
    ] {
        let values = format!(
            "gate: {{enabled: true, anonymous: true, {gate}}}\ncontroller: {{enabled: true, {controller}}}"
        );
        template(&home, &values).exits(1).stderr_contains(&[words]);
    }
}

/// The program names only the nearest known key, so its sections are read from the source.
#[test]
fn the_schema_has_every_key_of_the_configuration_that_the_chart_does_not_set() {
    fn keys(schema: &Value, found: &mut Vec<String>) {
        for (key, inner) in schema["properties"].as_object().into_iter().flatten() {
            found.push(key.to_lowercase());
            [inner, &inner["items"], &inner["additionalProperties"]]
                .iter()
                .for_each(|it| keys(it, found));
        }
    }
    let set_by_the_chart = [
        "cachedir statedir probelisten secretsdir kubernetes namespace secrets dir",
        "controller namespaces leasename webhook listen certfile keyfile tokenfile tlssecret",
        "gate listen loginsecret anonymous tlssecret certfile keyfile",
    ];
    let mut in_schema: Vec<_> =
        set_by_the_chart.iter().flat_map(|keys| keys.split(' ')).map(String::from).collect();
    keys(
        &yaml(&read("deploy/helm/larder/values.schema.json"))["properties"]["config"],
        &mut in_schema,
    );

    let mut in_source = Vec::new();
    for file in larder_testkit::files(&project("src/config")) {
        for section in fs::read_to_string(file).unwrap().split("deny_unknown_fields)]").skip(1) {
            let mut renamed = None;
            for line in
                section.lines().take_while(|line| *line != "}").filter(|line| !line.contains("//"))
            {
                if let Some((field, _)) = line.split_once(": ") {
                    let name = renamed.take().or(field.split(' ').next_back()).unwrap();
                    in_source.push(name.trim_start_matches("r#").replace('_', ""));
                } else {
                    renamed = line.split("rename = \"").nth(1).and_then(|it| it.split('"').next());
                }
            }
        }
    }
    in_schema.sort();
    in_source.sort();
    assert_eq!(in_schema, in_source);
}
