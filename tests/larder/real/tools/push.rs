//! Pushes to Distribution, under each kind of protection.

use larder_testkit::wasm::padded;

use super::*;

#[test]
#[ignore = "needs Distribution: run scripts/test"]
fn a_push_uses_the_login_and_the_tls_settings_of_a_pull_and_gives_one_digest() {
    use Protection::*;
    let (module, mut digests) = (padded("one", 3 << 20), Vec::new());
    for protection in [None, Password, TokensOverTls, PasswordAndCertificate] {
        let (home, registry) = logged_in(protection);
        let url = format!("oci://{}/team/auth:v1", registry.host);
        let push = || home.run(&format!("push -c larder.yaml plugin.wasm {url}"));
        home.write("plugin.wasm", &module);
        if protection == PasswordAndCertificate {
            push().exits(1).stderr_contains(&["client certificate"]);
            let [certificate, key] = ["tls.crt", "tls.key"].map(|name| registry.file(name));
            let config = fs::read_to_string(home.path("larder.yaml")).unwrap();
            home.write(
                "larder.yaml",
                format!("{config}    certFile: {certificate:?}\n    keyFile: {key:?}"),
            );
        }
        digests.extend([push().exits(0).stdout, push().exits(0).stdout]);
        assert_eq!(assert_pulls(&home, &url, &module)["manifestDigest"], digests[0].trim());
        assert_eq!(registry.requests("PUT /v2/team/auth/blobs/"), 2);

        home.write("plugin.yaml", format!("kind: WasmPlugin\nspec: {{url: '{url}'}}"));
        home.run("check -c larder.yaml -f plugin.yaml").exits(0);
        if protection != None {
            fs::remove_file(home.path(".docker/config.json")).unwrap();
            push().exits(1).stderr_contains(&["access_denied", "allowed to push"]);
        }
    }
    assert!(digests.iter().all(|digest| *digest == digests[0]), "{digests:?}");
}

#[test]
#[ignore = "needs Distribution: run scripts/test"]
fn semver_follows_what_is_pushed() {
    let (home, registry) = logged_in(Protection::TokensOverTls);
    let url = format!("oci://{}/team/auth", registry.host);
    for tag in ["1.9.0", "v1.10.0", "2.0.0"] {
        home.write("plugin.wasm", padded(tag, 1));
        home.run(&format!("push -c larder.yaml plugin.wasm {url}:{tag}")).exits(0);
    }
    let config = fs::read_to_string(home.path("larder.yaml")).unwrap();
    home.write(
        "larder.yaml",
        format!("{config}plugins: [{{name: auth, url: '{url}', semver: ^1}}]"),
    );
    assert_eq!(home.run("warm -c larder.yaml --json").exits(0).column("tag"), ["v1.10.0"]);
}
