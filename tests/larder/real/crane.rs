use larder_testkit::{archive::tar, wasm::plugin};

use super::*;

#[test]
#[ignore = "needs Distribution and crane: run scripts/test"]
fn docker_and_oci_images_and_an_index() {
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
