//! Builds the Containerfile's final stage, with the binary under test in place of the first
//! stage's.

use larder_testkit::{certs::Identity, files, process::run, sha256, wasm::plugin};
use serde_json::json;

use super::*;

#[test]
#[ignore = "needs buildah and bubblewrap: run scripts/test"]
fn the_image_is_not_root_has_roots_and_no_shell_and_pulls_and_tries_a_plugin() {
    let home = Home::new("");
    let script = project("scripts/image-root");
    run(Command::new(script).arg(env!("CARGO_BIN_EXE_larder")).arg(home.path("stage/image")));
    home.write("policy.json", r#"{"default": [{"type": "insecureAcceptAnything"}]}"#);
    let recipe = read("Containerfile");
    home.write("context/Containerfile", &recipe[recipe.rfind("\nFROM ").unwrap()..]);
    let buildah = |arguments: &str| {
        let mut buildah = home.command("buildah");
        buildah.args(["--storage-driver", "vfs", "--root"]).arg(home.path("root"));
        buildah.arg("--runroot").arg(home.path("run"));
        run(buildah.args(arguments.split_whitespace())).trim().to_owned()
    };
    let policy = "--signature-policy policy.json --pull-never";
    buildah(&format!(
        "build {policy} --isolation chroot --build-context build=stage --build-arg LARDER_COMMIT=abc -t larder context"
    ));

    let config = &yaml(&buildah("inspect --type image larder"))["OCIv1"]["config"];
    assert_eq!((text(config, "User"), &config["Cmd"]), ("65532:65532", &json!(["serve"])));
    assert_eq!(config["Labels"]["org.opencontainers.image.revision"], "abc");
    let root = PathBuf::from(buildah(&format!(
        "mount {}",
        buildah(&format!("from {policy} localhost/larder"))
    )));
    let programs = files(&root).into_iter().filter(|file| file.parent().unwrap().ends_with("bin"));
    assert_eq!(programs.collect::<Vec<_>>(), [root.join("usr/local/bin/larder")]);
    let roots = root.join("etc/ssl/certs/ca-certificates.crt");
    let public = fs::read_to_string(&roots).unwrap();
    assert!(public.matches("BEGIN CERTIFICATE").count() > 50);

    let authority = Identity::authority();
    let registry = Registry::start_with(Auth::None, Some(&authority.issue("localhost", |_| {})));
    let url = registry.push("a:v1", &plugin("a")).replace("127.0.0.1", "localhost");
    // A container engine adds this file too.
    fs::write(root.join("etc/hosts"), "127.0.0.1 localhost\n").unwrap();
    let larder = |arguments: &[&str]| {
        let mut bwrap = home.command("bwrap");
        bwrap.args(["--unshare-user", "--unshare-pid", "--uid", "65532", "--clearenv", "--bind"]);
        bwrap.arg(&root).args(["/", "--proc", "/proc", "--dev", "/dev"]);
        for variable in config["Env"].as_array().unwrap() {
            bwrap.arg("--setenv").args(variable.as_str().unwrap().splitn(2, '='));
        }
        CommandOutput::from(
            bwrap.arg(config["Entrypoint"][0].as_str().unwrap()).args(arguments).output().unwrap(),
        )
    };
    larder(&["warm", &url]).exits(1).stderr_contains(&["certificate"]);
    fs::write(roots, public + &authority.pem()).unwrap();
    let path = format!("/var/cache/larder/v1/modules/{}.wasm", sha256(plugin("a")));
    assert_eq!(larder(&["warm", "--json", &url]).exits(0).column("path"), [path]);
    larder(&["check", "--strict", &url]).exits(0);
}
