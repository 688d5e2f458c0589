//! Who may pull from the gate, and what no client can reach through it.

use larder_testkit::{PASSWORD, USER, basic, certs::Identity, secrets::mount};

use super::*;

#[test]
fn a_gate_without_a_login_or_anonymous_is_refused() {
    let home = Home::new("");
    for (section, words) in [
        ("listen: ':7880'", "set loginSecret, or `anonymous: true`"),
        ("listen: ':7880', anonymous: false, loginSecret: ''", "set loginSecret"),
        ("listen: ':7880', anonymous: true, loginSecret: login", "not both"),
        ("listen: ':7880', loginSecret: login", "credentials.secretsDir"),
        ("listen: ':7880', anonymous: true, certFile: tls.crt", "both certFile and keyFile"),
        ("anonymous: true", "needs `listen`"),
    ] {
        declare(&home, &[], &format!("gate: {{{section}}}"));
        home.run("validate -c larder.yaml").exits(2).stderr_contains(&["gate: ", words]);
    }
    for (plugin, words) in [
        ("name: a._b", "as a repository"),
        ("name: a, rollout: {steps: [{percent: 5, for: 1m}]}", "envoy.xdsListen"),
    ] {
        declare(&home, &[format!("{plugin}, url: registry.example/a")], OPEN_GATE);
        home.run("validate -c larder.yaml").exits(2).stderr_contains(&[words]);
    }
    declare(&home, &[], "gate: {}");
    home.run("validate -c larder.yaml").exits(0);
}

#[test]
fn the_login_is_needed_everywhere_and_follows_its_secret() {
    let (home, registry) = Home::with_registry(Auth::None);
    let gate =
        "gate: {listen: '127.0.0.1:0', loginSecret: login}\ncredentials: {secretsDir: secrets}";
    declare(&home, &[auth(&registry.push("auth:v1", &plugin("one")), "")], gate);
    fs::create_dir(home.path("secrets")).unwrap();
    let sidecar = home.serve("-c larder.yaml --log-level trace");
    let status_with = |password: &str| {
        let pulled =
            pull(sidecar.gate(), "auth", "current", &[("authorization", &basic(password))]);
        pulled.map_or_else(|response| response.status, |_| 200)
    };
    let await_statuses = |expected: [u16; 3]| {
        eventually("the login changes", || {
            ([PASSWORD, "second-one", ""].map(status_with) == expected).then_some(())
        })
    };
    let set = |password: &str, more: &[(&'static str, String)]| {
        let keys =
            [("username", format!("\u{feff}{USER}\n")), ("password", format!("{password}\r\n"))];
        mount(&home.path("secrets/login"), &[&keys[..], more].concat());
    };
    await_statuses([503; 3]);
    assert!(sidecar.get("/readyz").status == 503 && has_metric(&sidecar, "larder_gate_up 0"));

    set(PASSWORD, &[]);
    await_statuses([200, 401, 401]);
    assert_eq!(sidecar.get("/readyz").status, 200);
    let blob = format!("/v2/auth/blobs/{}", digest(plugin("one")));
    for path in [
        "/v2/",
        "/v2/auth/tags/list",
        "/v2/other/manifests/current",
        &blob,
        "/modules/auth.wasm",
        "/",
    ] {
        let response = client::get(sidecar.gate(), path);
        assert!(error_of(&response).starts_with("401 UNAUTHORIZED"), "{path}");
        assert_eq!(
            response.header("www-authenticate"),
            Some(r#"Basic realm="https://larder.invalid/""#)
        );
    }

    set("second-one", &[("previousPassword", PASSWORD.into())]);
    await_statuses([200, 200, 401]);
    set("second-one", &[("previousPassword", String::new())]);
    await_statuses([401, 200, 401]);
    set("", &[]);
    await_statuses([503; 3]);
    let log = sidecar.process.log();
    assert!([PASSWORD, "second-one", &basic(PASSWORD)].iter().all(|it| !log.contains(it)), "{log}");
}

#[test]
fn the_certificate_follows_its_files_or_its_secret_and_outlasts_a_broken_one() {
    for source in ["certFile: secrets/tls/tls.crt, keyFile: secrets/tls/tls.key", "tlsSecret: tls"]
    {
        let (home, [first, second]) = (Home::new(""), [(); 2].map(|()| Identity::authority()));
        let install = |server: Identity| {
            let keys = [("tls.crt", server.pem()), ("tls.key", server.key.serialize_pem())];
            mount(&home.path("secrets/tls"), &keys);
        };
        install(first.for_loopback());
        let gate = format!("gate: {{listen: '127.0.0.1:0', anonymous: true, {source}}}");
        declare(&home, &[], &format!("{gate}\ncredentials: {{secretsDir: secrets}}"));
        let mut sidecar = home.serve("-c larder.yaml");
        let port = sidecar.gate().rsplit(':').next().unwrap().parse().unwrap();
        let trusts = |authority: &Identity| {
            client::send_over_tls(port, authority, "GET /v2/ HTTP/1.0\r\n\r\n")
                .is_ok_and(|it| it.status == 200)
        };
        assert!(trusts(&first) && !trusts(&second));
        assert!(sidecar.get("/metrics").text().contains(r#"{registry="gate",kind="server"}"#));

        install(second.for_loopback());
        eventually("the new certificate is used", || trusts(&second).then_some(()));
        mount(&home.path("secrets/tls"), &[("tls.crt", "junk".into()), ("tls.key", "junk".into())]);
        sidecar.process.await_line("last good value");
        assert!(trusts(&second));
    }
}

#[test]
fn no_request_reaches_the_local_api_another_module_or_the_source() {
    let (home, registry, sidecar) = serving(&plugin("one"), "imagePullPolicy: Always");
    let other = registry.push("other:v1", &plugin("other"));
    assert_eq!(sidecar.lookup(&other, &[])["outcome"], "pulled");
    registry.take_requests();

    let (own, cached) = (digest(plugin("one")), digest(plugin("other")));
    for path in [
        "/".into(),
        "/metrics".into(),
        "/v1/plugins/auth".into(),
        "/v2/_catalog".into(),
        "/v2/../v1/status".into(),
        "/v2/auth/manifests/stable".into(),
        "/v2/other/manifests/current".into(),
        "/modules/../other.wasm".into(),
        format!("/v1/modules/{own}"),
        format!("/v1/module?url={other}"),
        format!("/v2/auth/blobs/{cached}"),
        format!("/v2/auth/manifests/{own}"),
    ] {
        assert!(error_of(&client::get(sidecar.gate(), &path)).starts_with("404 "), "{path}");
    }
    for (method, path) in
        [("POST", "/v1/plugins/auth/refresh"), ("PUT", "/v2/auth/manifests/current")]
    {
        assert_eq!(client::send(sidecar.gate(), method, path, &[]).unwrap().status, 405);
    }
    assert_eq!((current(&sidecar), registry.count("")), (Some(plugin("one")), 0));
    assert!(has_metric(&sidecar, r#"larder_gate_requests_total{result="blob"} 1"#));

    declare(&home, &[], OPEN_GATE);
    eventually("a removed plugin is not served", || current(&sidecar).is_none().then_some(()));
}
