use larder_testkit::{PASSWORD, docker_config, server::Response, wasm::plugin};

use crate::*;

/// The limit that `list` reports.
fn max_cache_size(command: &mut Command) -> String {
    let ran = Ran::from(command.output().unwrap()).exits(0);
    ran.stdout.trim().rsplit_once(" of ").unwrap().1.to_owned()
}

#[test]
fn a_flag_beats_the_environment_which_beats_the_file() {
    let home = Home::new("");
    home.write("larder.yaml", "maxCacheSize: 1Mi");
    let list = |flags: &str, variable: &str| {
        max_cache_size(home.larder(&format!("list {flags}")).env("LARDER_MAX_CACHE_SIZE", variable))
    };
    assert_eq!(list("", ""), "1.0 GiB");
    assert_eq!(list("--config larder.yaml", ""), "1.0 MiB");
    assert_eq!(list("--config larder.yaml", "2Mi"), "2.0 MiB");
    assert_eq!(list("--config larder.yaml --max-cache-size 3Mi", "2Mi"), "3.0 MiB");
}

#[test]
fn files_as_people_save_them() {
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
fn a_mistake_names_its_place_and_the_way_out() {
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
        (&"#".repeat(5 << 20), &["4 MiB"]),
    ] {
        home.write("larder.yaml", file);
        home.run("warm --offline a --config larder.yaml").exits(2).complains(words);
    }
    home.run("list --config gone.yaml").exits(2).complains(&["gone.yaml"]);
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
        Ran::from(warm.output().unwrap()).exits(1).complains(&["access_denied"]);
        home.write(file, docker_config(&registry.host(), PASSWORD));
        Ran::from(warm.output().unwrap()).exits(0);
    }
}

#[test]
fn the_systems_roots_are_trusted() {
    let (home, authority) = (Home::new(""), larder_testkit::certs::Identity::authority());
    let registry = Registry::start_with(Auth::None, Some(&authority.for_loopback()));
    let warm = |roots: String| {
        let mut warm = home.larder(&format!("warm {}", registry.push("a:v1", &plugin("a"))));
        Ran::from(warm.env("SSL_CERT_FILE", home.write("roots.pem", roots)).output().unwrap())
    };
    warm(String::new()).exits(1).complains(&["issuer is not trusted"]);
    warm(authority.pem()).exits(0);

    // They still count beside a `caFile` that does not cover the server.
    home.write("other.crt", larder_testkit::certs::Identity::authority().pem());
    home.write(
        "larder.yaml",
        format!("registries: {{'{}': {{caFile: other.crt}}}}", registry.host()),
    );
    let mut warm =
        home.larder(&format!("warm --config larder.yaml --policy Always {}", registry.oci("a:v1")));
    Ran::from(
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
    Ran::from(warm.env("HTTP_PROXY", proxy.url("")).output().unwrap()).exits(0);
    assert_eq!(
        proxy.take_requests().iter().map(|seen| &seen.path).collect::<Vec<_>>(),
        ["http://plugins.invalid/a.wasm"]
    );
}
