//! Tests how the configuration file, the environment and flags are read.

use larder_testkit::{PASSWORD, docker_config, eventually, server::Response, sha256, wasm::plugin};

use crate::*;

/// The limit that `list` reports.
fn max_cache_size(command: &mut Command) -> String {
    let ran = CommandOutput::from(command.output().unwrap()).exits(0);
    ran.stdout.trim().rsplit_once(" of ").unwrap().1.to_owned()
}

#[test]
fn a_flag_overrides_the_environment_which_overrides_the_file() {
    let home = Home::new("");
    home.write("larder.yaml", "maxCacheSize: 1Mi");
    let list = |flags: &str, variable: &str| {
        max_cache_size(home.larder(&format!("list {flags}")).env("LARDER_MAX_CACHE_SIZE", variable))
    };
    assert_eq!(list("", ""), "1.0 GiB");
    assert_eq!(list("--config larder.yaml", ""), "1.0 MiB");
    assert_eq!(list("--config larder.yaml", "2Mi"), "2.0 MiB");
    assert_eq!(list("--config larder.yaml --max-cache-size 3Mi", "2Mi"), "3.0 MiB");
    let mut before_the_command = home.larder("--max-cache-size 3Mi list");
    assert_eq!(max_cache_size(before_the_command.env("LARDER_MAX_CACHE_SIZE", "2Mi")), "3.0 MiB");
}

#[test]
fn empty_values_a_bom_crlf_and_json_are_accepted() {
    let home = Home::new("");
    for (file, expected) in [
        ("", "1.0 GiB"),
        ("# nothing yet\n", "1.0 GiB"),
        (
            "---\nmaxCacheSize:\nexpiry: null\ncredentials:\nregistries:\ndenyNetworks:\ncacheDir:\n",
            "1.0 GiB",
        ),
        (
            "\u{feff}maxCacheSize: 2mib  \r\nlogFormat: JSON\r\noffline: False\r\nhost: none\r\n\r\n",
            "2.0 MiB",
        ),
        (
            "maxCacheSize: ''\nlogLevel: ' '\nlisten: ''\nhost: ''\ntrialLimits: {memory: ''}\n\
             registries: {r.example: {plainHttp: ''}}\n",
            "1.0 GiB",
        ),
        ("maxCacheSize: 2097152\nregistries:\n  Registry.Example:5000:\n", "2.0 MiB"),
        ("{\n\t\"maxCacheSize\": 2097152,\n\t\"registries\": {\"[::1]:5000\": {}}\n}", "2.0 MiB"),
        (include_str!("../../examples/larder.yaml"), "512.0 MiB"),
    ] {
        home.write("larder.yaml", file);
        assert_eq!(
            max_cache_size(&mut home.larder("list --cache-dir c --config larder.yaml")),
            expected,
            "{file}"
        );
    }
}

#[test]
fn a_configuration_error_says_where_it_is_and_how_to_fix_it() {
    let home = Home::new("");
    for (file, words) in [
        (
            "offline: true\nmaxCacheSzie: 1Gi",
            &["larder.yaml", "line 2", "`maxCacheSzie`", "`maxCacheSize`"][..],
        ),
        ("cachedir: a", &["line 1", "`cacheDir`"]),
        ("registries:\n  r.example:\n    plainHTTP: true", &["line 3", "`plainHttp`"]),
        ("\n\nmaxCacheSize: lots", &["line 3", "lots", "512Mi"]),
        ("expiry: 30", &["line 1", "30s"]),
        ("listen: 0.0.0.0:7870", &["loopback", "probeListen"]),
        ("offline: true\noffline: false", &["line 2", "offline"]),
        ("registries: {'https://r.example': {}}", &["https://r.example", "no scheme"]),
        ("registries: {r.example: {}, R.example: {}}", &["twice"]),
        ("registries: {docker.io: {}, registry-1.docker.io: {}}", &["twice"]),
        ("registries: {r.example: {caFile: gone.crt}}", &["r.example", "gone.crt"]),
        ("registries: {r.example: {certFile: a}}", &["keyFile"]),
        ("registries: {r.example: {caFile: a, tlsSecret: b}}", &["tlsSecret"]),
        ("registries: {r.example: {pullSecret: a}}", &["secretsDir"]),
        ("registries: {r.example: {mirrorsOnly: 'true'}}", &["no mirror"]),
        ("registries: {r.example: {mirrors: ['https://m.example']}}", &["no scheme"]),
        ("credentials: {kubernetes: {secrets: [a/b]}}", &["Kubernetes name"]),
        ("credentials: {kubernetes: {namspace: a}}", &["`namespace`"]),
        ("credentials: {providerConfig: a}", &["providerBinDir"]),
        ("allowSources: [r.example/a:v1]", &["no tag"]),
        ("denyNetworks: 10.0.0.0/8", &["a list"]),
        ("offline:true", &["line 1", "space follows the colon"]),
        ("denyDigests: [0123456789a]", &["line 1", "12 to 64 hex digits"]),
        ("plugins:\n- name: a\n  url: a\n  pluginConfig:\n    id: 007", &["line 5: ", "quote it"]),
        ("plugins:\n- vmConfig: {env: [{name: A, value: !secret }]}", &["line 2: ", "quote"]),
        (&"#".repeat(5 << 20), &["4 MiB"]),
        (&"é".repeat(3 << 20), &["4 MiB"]),
    ] {
        home.write("larder.yaml", file);
        home.run("warm --offline a --config larder.yaml").exits(2).stderr_contains(words);
    }
    home.run("list --config gone.yaml").exits(2).stderr_contains(&["gone.yaml"]);
}

#[test]
fn an_unknown_key_gets_a_hint_only_if_a_known_key_is_similar_or_equivalent() {
    let home = Home::new("");
    for (fields, hint) in [
        ("config: {}", "`config`; use `pluginConfig`"),
        ("fallback: {configuration: a}", "`configuration`; use `pluginConfig`"),
        ("rootID: a", "`rootID`; use `pluginName`"),
        ("root_id: a", "`root_id`; use `pluginName`"),
        ("failure_policy: a", "`failure_policy`; use `failStrategy`"),
        ("pullPolicy: a", "`pullPolicy`; use `imagePullPolicy`"),
        ("vmID: a", "`vmID`; use `id` under `vmConfig`"),
        ("vm_config: {}", "`vm_config`; the nearest known key is `vmConfig`"),
        ("vmConfig: {vm_id: a}", "`vm_id`; use `id`"),
        ("vmConfig: {runtime: a}", "`runtime`; larder has no equivalent"),
        ("phase: AUTHN", "no equivalent: plugins run in the order of Envoy's filters"),
        ("pluginConifg: a", "the nearest known key is `pluginConfig`"),
        ("colour: a", "line 1: unknown key `colour`"),
        ("pluginConfig: &a {tier: 1}, fallback: *a", "line 1: unknown key `tier`"),
    ] {
        home.write("larder.yaml", format!("plugins: [{{name: a, url: a, {fields}}}]"));
        let ran = home.run("list -c larder.yaml").exits(2);
        assert!(ran.stderr.trim_end().ends_with(hint), "{ran:?}");
    }
}

#[test]
fn a_mistake_in_the_controllers_section_is_named() {
    let home = Home::new("");
    for (section, words) in [
        ("namespaces: [Team]", r#"controller.namespaces: "Team""#),
        ("namespaces: ['a/b']", "controller.namespaces"),
        ("namespace: team", "the nearest known key is `namespaces`"),
        ("webhook: {listen: ':7843'}", "set tlsSecret, or certFile and keyFile"),
        ("webhook: {certFile: a, keyFile: b}", "needs `listen`"),
        ("webhook: {listen: ':7843', certFile: a}", "both certFile and keyFile"),
    ] {
        home.write("larder.yaml", format!("controller: {{{section}}}"));
        home.run("validate -c larder.yaml").exits(2).stderr_contains(&[words]);
    }
    for section in ["", "{namespaces: , webhook: }", "{namespaces: [' team ', '*'], webhook: {}}"] {
        home.write("larder.yaml", format!("controller: {section}"));
        home.run("validate -c larder.yaml").exits(0);
    }
}

#[test]
fn text_settings_keep_their_spelling() {
    let home = Home::new("");
    let url = format!("file://{}", home.write("plugin.wasm", plugin("a")).display());
    let spellings = ["007", "1.10", "1e3", "0x1F", "1_000", "+1", ".inf", "12345e6789", "True"];
    let env = spellings.map(|it| format!("{{name: {it}, value: {it}}}")).join(", ");
    let fields = format!("name: 007, url: '{url}', trial: off, vmConfig: {{env: [{env}]}}");
    home.write("larder.yaml", format!("envoy: {{dir: 1.10}}\nplugins: [{{{fields}}}]"));
    home.run("warm -c larder.yaml").exits(0);
    let file: Value =
        serde_json::from_slice(&fs::read(home.path("1.10/007.json")).unwrap()).unwrap();
    let vm = &file["resources"][0]["typed_config"]["config"]["vm_config"];
    for spelling in spellings {
        assert_eq!(vm["environment_variables"]["key_values"][spelling], spelling);
    }
}

#[test]
fn a_thousand_plugins_may_share_an_anchor() {
    let home = Home::new("");
    let settings: String = (0..150).map(|n| format!("key{n}: {n}, ")).collect();
    let mut file = format!("plugins:\n- &a {{name: p, url: a, pluginConfig: {{{settings}}}}}\n");
    file.extend((1..1000).map(|n| format!("- {{<<: *a, name: p{n}}}\n")));
    home.write("larder.yaml", file);
    assert_eq!(home.run("warm --dry-run --json -c larder.yaml").exits(0).objects().len(), 1000);
}

#[test]
fn a_reload_takes_many_aliases_and_names_only_what_needs_a_restart() {
    let home = Home::new("");
    home.write("larder.yaml", "expiry: 1h\noffline: true");
    let sidecar = home.serve("-c larder.yaml");
    let denied = format!("denyDigests: [&a 12345678e999{}]", ", *a".repeat(200));
    home.replace("larder.yaml", format!("expiry: 2h\noffline: true\nhost:\n{denied}"));
    let status = eventually("the file is reloaded", || {
        Some(sidecar.get("/v1/status").json()).filter(|it| it["restartNeeded"][0].is_string())
    });
    assert_eq!(status["restartNeeded"], serde_json::json!(["expiry"]));
}

#[test]
fn the_digits_that_status_prints_deny_a_module_even_if_they_look_like_a_number() {
    let home = Home::new("");
    let is_number_like = |module: &Vec<u8>| {
        let hex = sha256(module);
        hex.starts_with('0') && hex[..12].parse::<f64>().is_ok()
    };
    let module =
        (0..).map(|n| [plugin("a"), custom_section(n)].concat()).find(is_number_like).unwrap();
    let warm = format!("warm file://{}", home.write("a.wasm", &module).display());
    let digits = &sha256(&module)[..12];
    home.write("larder.yaml", format!("denyDigests: [{digits}]"));
    for flags in ["-c larder.yaml", &format!("--deny-digests 000000000000,sha256:{digits}")] {
        home.run(&format!("{warm} {flags}")).exits(1).stderr_contains(&["untrusted_module"]);
    }
    home.run(&format!("{warm} --deny-digests 000000000000")).exits(0);
    home.run(&format!("{warm} --sha256 {digits}")).exits(2).stderr_contains(&["64 hex digits"]);
}

/// A nameless custom section, which changes a module's digest and nothing else.
fn custom_section(content: u32) -> Vec<u8> {
    [&[0, 5, 0][..], &content.to_le_bytes()].concat()
}

#[test]
#[cfg(target_os = "linux")]
fn commands_find_the_sidecar_of_a_broken_file_and_no_other() {
    let home = Home::new("");
    let url = format!("file://{}", home.write("plugin.wasm", plugin("a")).display());
    let file = |name: &str| {
        format!("listen: unix:api.sock\ncacheDir: c\nplugins: [{{name: {name}, url: '{url}'}}]\n")
    };
    let _sidecars = ["one", "two"].map(|name| {
        home.write(&format!("{name}/larder.yaml"), file(name));
        home.serve(&format!("-c {name}/larder.yaml --listen unix:{name}/api.sock"))
    });
    // This sidecar reads the first one's file, but with flags that override it.
    let _moved = home.serve("-c one/larder.yaml --cache-dir moved");
    for broken in [
        file("one") + "  - {name: [",
        file("one") + "listen: unix:../two/api.sock",
        file("one").replace("listen", "lisen"),
        file("one").replace("unix:api.sock", "unix"),
        "<<<<<<< HEAD\n\t- \"".into(),
    ] {
        home.replace("one/larder.yaml", &broken);
        let mut status = home.larder("status --json -c ../one/larder.yaml");
        let ran = CommandOutput::from(status.current_dir(home.path("two")).output().unwrap());
        assert_eq!(ran.column("name"), ["one"], "{broken}: {ran:?}");
        home.run("rollback two -c one/larder.yaml")
            .exits(1)
            .stderr_contains(&["no plugin of that name"]);

        home.write("one/other.yaml", &broken);
        home.run("rollback one -c one/other.yaml").exits(2).stderr_contains(&["line ", "--listen"]);
    }
    fs::remove_file(home.path("one/larder.yaml")).unwrap();
    assert_eq!(home.run("status --json -c one/larder.yaml").column("name"), ["one"]);
}

#[test]
fn paths_in_the_file_are_relative_to_it() {
    let (home, registry) = (Home::new(""), Registry::start(Auth::Basic));
    home.write("logins.json", docker_config(&registry.host(), PASSWORD));
    let config = format!(
        "cacheDir: c\ncredentials: {{dockerConfig: ~/logins.json}}\nregistries: {{'{}': {{plainHttp: true}}}}",
        registry.host()
    );
    home.write("etc/larder.yaml", config);
    let ran = home
        .run(&format!(
            "--config etc/larder.yaml warm --json {}",
            registry.push("a:v1", &plugin("a"))
        ))
        .exits(0);
    let path = PathBuf::from(text(&ran.objects()[0], "path"));
    assert!(
        path.is_absolute() && path.starts_with(home.path("etc/c").canonicalize().unwrap()),
        "{path:?}"
    );
}

#[test]
fn logins_are_found_where_docker_and_podman_keep_them() {
    for (variable, value, file) in [
        ("UNUSED", "", ".docker/config.json"),
        ("UNUSED", "", ".config/containers/auth.json"),
        ("DOCKER_CONFIG", "d", "d/config.json"),
        ("XDG_RUNTIME_DIR", "run", "run/containers/auth.json"),
        ("REGISTRY_AUTH_FILE", "auth.json", "auth.json"),
    ] {
        let (home, registry) = Home::with_registry(Auth::Basic);
        let mut warm = home.larder(&format!("warm {}", registry.push("a:v1", &plugin("a"))));
        warm.env(variable, home.path(value));
        CommandOutput::from(warm.output().unwrap()).exits(1).stderr_contains(&["access_denied"]);
        home.write(file, docker_config(&registry.host(), PASSWORD));
        CommandOutput::from(warm.output().unwrap()).exits(0);
    }
}

#[test]
fn the_systems_roots_are_trusted() {
    let (home, authority) = (Home::new(""), larder_testkit::certs::Identity::authority());
    let registry = Registry::start_with(Auth::None, Some(&authority.for_loopback()));
    let warm = |roots: String| {
        let mut warm = home.larder(&format!("warm {}", registry.push("a:v1", &plugin("a"))));
        CommandOutput::from(
            warm.env("SSL_CERT_FILE", home.write("roots.pem", roots)).output().unwrap(),
        )
    };
    warm(String::new()).exits(1).stderr_contains(&["issuer is not trusted"]);
    warm(authority.pem()).exits(0);

    // The system's roots are still trusted beside a `caFile` that does not cover the server.
    home.write("other.crt", larder_testkit::certs::Identity::authority().pem());
    home.write(
        "larder.yaml",
        format!("registries: {{'{}': {{caFile: other.crt}}}}", registry.host()),
    );
    let mut warm =
        home.larder(&format!("warm --config larder.yaml --policy Always {}", registry.oci("a:v1")));
    CommandOutput::from(
        warm.arg("--stale-if-error=false")
            .env("SSL_CERT_FILE", home.path("roots.pem"))
            .output()
            .unwrap(),
    )
    .exits(0);
}

#[test]
fn a_proxy_is_used_for_all_but_loopback() {
    let (home, registry) = Home::with_registry(Auth::None);
    let proxy = larder_testkit::server::Server::start(|_| Response::new(200, plugin("proxied")));
    let mut warm = home.larder(&format!(
        "warm http://plugins.invalid/a.wasm {}",
        registry.push("a:v1", &plugin("a"))
    ));
    CommandOutput::from(warm.env("HTTP_PROXY", proxy.url("")).output().unwrap()).exits(0);
    assert_eq!(
        proxy.take_requests().iter().map(|seen| &seen.path).collect::<Vec<_>>(),
        ["http://plugins.invalid/a.wasm"]
    );
}
