//! Pulls images that crane has pushed.

use larder_testkit::{
    archive::{gzip, tar},
    eventually,
    wasm::plugin,
};

use super::*;

#[test]
#[ignore = "needs Distribution and crane: run scripts/test"]
fn docker_and_oci_images_and_an_index_are_pulled() {
    let (home, registry) = logged_in(Protection::Password);
    let layers = [
        ("old.tar", &tar(&[("plugin.wasm", &plugin("old"))])[..]),
        ("new.tar", &tar(&[("./plugin.wasm", &plugin("new"))])),
        ("docs.tar", &tar(&[("README.md", b"# Hello")])),
    ];
    let at = |tag: &str| format!("{}/team/auth:{tag}", registry.host);
    let crane = |arguments: String| registry.client(&format!("crane {arguments}"), &layers);

    crane(format!("append -f old.tar -f new.tar -f docs.tar -t {}", at("docker")));
    assert_pulls(&home, &at("docker"), &plugin("new"));

    for (tag, layer, platform) in
        [("linux", "old.tar", "linux/amd64"), ("wasm", "new.tar", "wasip1/wasm")]
    {
        crane(format!("append --oci-empty-base -f {layer} -t {}", at(tag)));
        crane(format!("mutate --set-platform {platform} {}", at(tag)));
    }
    crane(format!("index append -m {} -m {} -t {}", at("linux"), at("wasm"), at("index")));
    let answer = assert_pulls(&home, &at("index"), &plugin("new"));
    assert_eq!(answer["indexDigest"], crane(format!("digest {}", at("index"))));
    assert_eq!(answer["manifestDigest"], crane(format!("digest {}", at("wasm"))));
}

/// crane reads images with the library that Istio, Envoy Gateway and Higress use.
#[test]
#[ignore = "needs Distribution and crane: run scripts/test"]
fn a_resource_gets_the_image_that_crane_takes_and_a_tag_is_checked_by_head() {
    let (home, registry) = logged_in(Protection::Password);
    let at = |tag: &str| format!("{}/team/auth:{tag}", registry.host);
    for (tag, platform) in [("wasm", "wasip1/wasm"), ("linux", "linux/amd64")] {
        let layer = gzip(&tar(&[("plugin.wasm", &plugin(tag))]));
        registry
            .client(&format!("crane append -f layer.tgz -t {}", at(tag)), &[("layer.tgz", &layer)]);
        registry.client(&format!("crane mutate --set-platform {platform} {}", at(tag)), &[]);
    }
    let crane = |arguments: String| registry.client(&format!("crane {arguments}"), &[]);
    crane(format!("index append -m {} -m {} -t {}", at("wasm"), at("linux"), at("latest")));
    home.write("plugin.yaml", format!("kind: WasmPlugin\nspec:\n  url: {}\n", at("latest")));

    let warm = || home.run("warm --json --config larder.yaml -f plugin.yaml").exits(0);
    let taken = crane(format!("digest --platform linux/amd64 {}", at("latest")));
    assert_eq!(warm().column("manifestDigest"), [&*taken]);

    let count =
        |method: &str| registry.requests(&format!("{method} /v2/team/auth/manifests/latest"));
    let (gets, heads) = (count("GET"), count("HEAD"));
    assert_eq!(warm().column("manifestDigest"), [taken]);
    // The first HEAD gets the authentication challenge.
    eventually("two HEADs in the log", || (count("HEAD") == heads + 2).then_some(()));
    assert_eq!(count("GET"), gets);
}
