//! Pulls images that buildah has built and pushed.

use larder_testkit::wasm::plugin;

use super::*;

#[test]
#[ignore = "needs Distribution and buildah: run scripts/test"]
fn images_with_gzip_zstd_and_whiteouts_are_pulled() {
    let (home, registry) = logged_in(Protection::Password);
    let files = [
        ("old.wasm", &plugin("old")[..]),
        ("new.wasm", &plugin("new")),
        ("policy.json", br#"{"default": [{"type": "insecureAcceptAnything"}]}"#),
    ];
    let storage = format!(
        "--storage-driver vfs --root {} --runroot {}",
        home.path("root").display(),
        home.path("run").display()
    );
    let buildah =
        |arguments: &str| registry.client(&format!("buildah {storage} {arguments}"), &files);
    let policy = "--signature-policy policy.json";
    let push = |image: &str, repository: &str, flags: &str| {
        let url = format!("{}/{repository}:v1", registry.host);
        buildah(&format!("push {policy} --tls-verify=false {flags} {image} docker://{url}"));
        url
    };

    buildah(&format!("from {policy} --name first scratch"));
    buildah("copy first old.wasm /plugin.wasm");
    buildah(&format!("commit {policy} first base"));
    for (repository, flags) in [("oci", "--compression-format gzip"), ("docker", "--format v2s2")] {
        assert_pulls(&home, &push("base", repository, flags), &plugin("old"));
    }

    buildah(&format!("from {policy} --pull-never --name second localhost/base"));
    fs::remove_file(format!("{}/plugin.wasm", buildah("mount second"))).unwrap();
    buildah("copy second new.wasm /opt/auth.wasm");
    buildah(&format!("commit {policy} second layered"));
    assert_pulls(&home, &push("layered", "layered", ""), &plugin("new"));

    // An image of its own, since buildah would reuse a gzip layer that it has pushed.
    buildah("copy first new.wasm /plugin.wasm");
    buildah(&format!("commit {policy} first other"));
    assert_pulls(&home, &push("other", "zstd", "--compression-format zstd"), &plugin("new"));
    let manifests = larder_testkit::files(&home.cache().join("v1/records"));
    assert!(fs::read_to_string(&manifests[0]).unwrap().contains("tar+zstd"));
}
