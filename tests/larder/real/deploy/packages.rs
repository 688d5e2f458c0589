//! The program as `scripts/install-packages` has installed it.

use larder_testkit::{process::run, real::Envoy, wasm::plugin};

use super::*;
use crate::plugins::{auth, declare};

#[test]
#[ignore = "needs installations, Distribution, oras and Envoy: run scripts/test"]
fn what_is_installed_from_the_packages_or_from_git_names_its_commit_and_serves_a_plugin() {
    let commit = run(Command::new("git").args(["rev-parse", "HEAD"]).current_dir(project("")));
    for source in ["packages", "git"] {
        let (home, registry) = logged_in(Protection::Password);
        let program = format!("{}/{source}/bin/larder", std::env::var("INSTALLATIONS").unwrap());
        let larder = |arguments: &str| {
            let mut command = home.command(&program);
            command.env("LARDER_PLAIN_HTTP", &registry.host).args(arguments.split(' '));
            command
        };
        let version = format!("larder {} ({})\n", env!("CARGO_PKG_VERSION"), &commit[..12]);
        assert_eq!(run(&mut larder("--version")), version, "{source}");

        let url = format!("{}/team/auth:v1", registry.host);
        let push = format!("oras push --plain-http {url} a.wasm");
        registry.client(&push, &[("a.wasm", &plugin(source))]);
        declare(&home, &[auth(&url, "")], "envoy: {xdsListen: 'unix:xds.sock'}");
        let sidecar = Sidecar::start(&mut larder("serve -c larder.yaml"));
        let pasted = yaml(&run(&mut larder("envoy-config -c larder.yaml")));
        assert_eq!(Envoy::start(&Envoy::around(&pasted)).get("/").header("x-plugin"), Some(source));
        assert_eq!(sidecar.get("/v1/plugins/auth").json()["verdict"], "pass");
        assert_eq!(sidecar.get(&format!("/v1/module?url={url}")).body, plugin(source));
    }
}

#[test]
#[ignore = "needs installations: run scripts/test"]
fn each_package_has_its_licence_and_front_page() {
    let packages = format!("{}/target/package", std::env::var("INSTALLATIONS").unwrap());
    for name in [
        "wasm-larder",
        "larder-cache",
        "larder-controller",
        "larder-credentials",
        "larder-envoy",
        "larder-fetcher",
        "larder-plugins",
        "larder-preflight",
    ] {
        let name = format!("{name}-{}", env!("CARGO_PKG_VERSION"));
        let file = |path: &str| {
            run(Command::new("tar")
                .arg("-xzOf")
                .args([format!("{packages}/{name}.crate"), format!("{name}/{path}")]))
        };
        assert_eq!(file("LICENSE"), read("LICENSE"));
        assert!(
            file("README.md").contains("```")
                && file("Cargo.toml").contains("readme = \"README.md\"")
        );
    }
}
