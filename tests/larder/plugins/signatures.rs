//! Tests signature rules on declared plugins.

use larder_testkit::signing::{Key, SignatureFormat};

use super::*;

const RULE: &str = "signatures: [{match: '*', keys: [cosign.pub]}]";

#[test]
fn a_new_rule_keeps_a_signed_plugin_and_removing_its_key_withdraws_it_everywhere() {
    let ((home, registry), old, new) =
        (Home::with_registry(Auth::None), Key::ecdsa(), Key::ecdsa());
    let url = registry.push("auth:v1", &plugin("one"));
    old.sign(&registry, "auth:v1", SignatureFormat::BundleByTag);
    let plugins = [auth(&url, "")];
    declare(&home, &plugins, "");
    let sidecar = home.serve(CONFIG);
    await_state(&sidecar, "auth", "ready", Some(&plugin("one")));
    registry.push("auth:v1", &plugin("two"));
    new.sign(&registry, "auth:v1", SignatureFormat::Legacy);
    let href = text(&post(&sidecar, "refresh"), "href").to_owned();

    declare(&home, &plugins, RULE);
    eventually("a complaint", || {
        sidecar.get("/v1/status").json()["configError"].as_str().map(drop)
    });
    home.replace("cosign.pub", old.pem() + &new.pem());
    let signer = eventually("a signer", || {
        sidecar.get("/v1/plugins/auth").json()["signedBy"][0].as_str().map(String::from)
    });
    assert_eq!(sidecar.process.log().matches(r#""published""#).count(), 2);
    let status = format!("status --listen {}", sidecar.address);
    for command in ["list", &status, &format!("check {url}"), &format!("warm {url}")] {
        assert!(
            home.run(&format!("{command} {CONFIG}")).exits(0).stdout.contains(&signer),
            "{command}"
        );
    }
    for route in ["/", "/v1/modules", &format!("/v1/lookup?url={url}")] {
        assert!(sidecar.get(route).text().contains(&signer), "{route}");
    }

    drop(registry);
    home.replace("cosign.pub", old.pem());
    await_state(&sidecar, "auth", "degraded", Some(&plugin("one")));
    assert_eq!((published(&home), sidecar.get(&href).status), (plugin("one"), 422));
    assert!(home.run(&format!("list {CONFIG}")).stdout.contains("signed with another key"));

    drop(sidecar);
    await_state(&home.serve(CONFIG), "auth", "degraded", Some(&plugin("one")));
    home.write("cosign.pub", Key::ecdsa().pem());
    let _sidecar = home.serve(CONFIG);
    assert!(filter(&home, "auth")["rules"].is_object());
}

#[test]
fn a_restart_with_a_new_rule_and_then_a_rotation_keep_the_plugin_that_runs() {
    let ((home, registry), old, new) =
        (Home::with_registry(Auth::None), Key::ecdsa(), Key::ecdsa());
    let plugins = [auth(&registry.push("auth:v1", &plugin("one")), "")];
    registry.push("auth:kept", &plugin("one"));
    old.sign(&registry, "auth:kept", SignatureFormat::BundleByTag);
    declare(&home, &plugins, "");
    await_state(&home.serve(CONFIG), "auth", "ready", Some(&plugin("one")));
    registry.push("auth:v1", &plugin("unsigned"));
    home.write("cosign.pub", old.pem());
    declare(&home, &plugins, RULE);
    let sidecar = home.serve(CONFIG);
    await_state(&sidecar, "auth", "ready", Some(&plugin("one")));

    let await_signers = |count| {
        eventually("its signers", || {
            let status = sidecar.get("/v1/plugins/auth").json();
            (status["signedBy"].as_array()?.len() == count && status["state"] == "ready")
                .then_some(())
        })
    };
    new.sign(&registry, "auth:kept", SignatureFormat::BundleByTag);
    home.write("cosign.pub", old.pem() + &new.pem());
    await_signers(2);
    drop(registry);
    home.replace("cosign.pub", new.pem());
    await_signers(1);
    assert_eq!(sidecar.process.log().matches(r#""published""#).count(), 1);
}

#[test]
fn a_rule_that_warns_degrades_only_what_it_would_refuse() {
    let ((home, registry), key) = (Home::with_registry(Auth::None), Key::ecdsa());
    let [signed, unsigned] =
        ["signed", "unsigned"].map(|name| registry.push(&format!("{name}:v1"), &plugin(name)));
    key.sign(&registry, "signed:v1", SignatureFormat::Legacy);
    home.run(&format!("warm {signed} {unsigned}")).exits(0);
    home.write("cosign.pub", key.pem());
    let plugins = [auth(&unsigned, ""), format!("name: signed, url: '{signed}'")];
    declare(&home, &plugins, &RULE.replace("keys", "mode: ' Warn', keys"));
    let sidecar = home.serve(CONFIG);
    await_state(&sidecar, "signed", "ready", Some(&plugin("signed")));
    let status = await_state(&sidecar, "auth", "degraded", Some(&plugin("unsigned")));
    assert!(text(&status, "error").contains("only warns: there is no signature"));
    assert_eq!(sidecar.lookup(&unsigned, &[])["warning"], status["error"]);

    declare(&home, &plugins, RULE);
    assert_eq!(await_state(&sidecar, "auth", "failed", None)["code"], "untrusted_module");
}

#[test]
fn an_invalid_rule_is_a_configuration_error() {
    let home = Home::new("");
    home.write("cosign.pub", Key::ecdsa().pem());
    for (rule, words) in [
        ("match: '*'", "it needs `keys` or `keyless`"),
        ("keys: [cosign.pub]", "match"),
        ("match: r.example/team/, keys: [cosign.pub]", "`match` is one pattern"),
        ("match: 'r.example/a:v1', keys: [cosign.pub]", "no tag"),
        ("match: '*', keys: [cosign.pub], mode: audit", "mode is enforce or warn"),
        ("match: '*', keys: [cosign.pub, absent.pub]", "absent.pub cannot be used"),
        ("match: '*', keys: [larder.yaml]", "holds no PEM"),
        ("match: '*', keyless: [{issuer: a, subject: b}]", "needs a `trustRoot`"),
        ("match: '*', keyless: [{issuer: a, subject: ''}], trustRoot: x", "and a subject"),
        (
            "match: '*', keyless: [{issuer: a, subject: b}], trustRoot: cosign.pub",
            "no Sigstore trusted root",
        ),
    ] {
        home.write("larder.yaml", format!("signatures: [{{{rule}}}]"));
        home.run("warm -c larder.yaml --offline r.example/a").exits(2).stderr_contains(&[words]);
    }
}
