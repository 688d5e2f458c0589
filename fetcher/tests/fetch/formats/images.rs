//! Finding the module in the layers of an image, or in an index of images.

use larder_testkit::{
    archive::{gzip, tar, zstd},
    registry::{TAR, WASM, descriptor, on_platform, titled},
    wasm::{padded, plugin, section, wat},
};
use serde_json::{Value, json};

use crate::*;

type Files<'a> = &'a [(&'a str, &'a [u8])];
type Packer<'a> = &'a dyn Fn(&[u8]) -> Vec<u8>;

const CHART: &str = "application/vnd.cncf.helm.chart.content.v1.tar+gzip";

impl TestEnv {
    /// Pushes layers, lowest first, under a name of their own.
    pub(crate) fn image(&self, layers: &[Value]) -> String {
        let name = format!("r{}:v1", &larder_testkit::sha256(json!(layers).to_string())[..12]);
        self.registry.push_image(&name, layers);
        self.registry.oci(&name)
    }

    fn image_of_tars(&self, layers: &[Files]) -> String {
        self.image(
            &layers
                .iter()
                .map(|files| self.registry.blob(TAR, &gzip(&tar(files))))
                .collect::<Vec<_>>(),
        )
    }
}

#[tokio::test]
async fn raw_layers_are_found_among_others_with_one_download() {
    let env = TestEnv::new();
    let other = |name| titled(descriptor("text/plain", b"never asked for"), name);
    for (media_type, title) in [
        (WASM, ""),
        ("application/vnd.module.wasm.content.layer.v1+wasm", "filter"),
        ("application/vnd.wasm.content.layer.v1+wasm", "a.wasm"),
        (TAR, "build/auth.wasm"),
    ] {
        let layer = titled(env.registry.blob(media_type, &plugin(media_type)), title);
        env.assert_pulled(
            &env.image(&[other("runtime-config.json"), layer, other("README.md")]),
            &plugin(media_type),
        )
        .await;
        assert_eq!(env.take_request_count(), 2);
    }
}

#[tokio::test]
async fn a_layers_format_is_detected_from_its_bytes_and_not_its_media_type() {
    let env = TestEnv::new();
    let in_tar = |module: &[u8]| tar(&[("plugin.wasm", module)]);
    let packings: [Packer; 9] = [
        &|module| module.to_vec(),
        &gzip,
        &zstd,
        &in_tar,
        &|module| gzip(&in_tar(module)),
        &|module| zstd(&in_tar(module)),
        &|module| gzip(&gzip(&in_tar(module))),
        &|module| in_tar(module).chunks(600).flat_map(gzip).collect(),
        &|module| [gzip(&in_tar(module)), vec![0; 9000]].concat(),
    ];
    for (index, pack) in packings.iter().enumerate() {
        for media_type in [TAR, WASM, "application/octet-stream"] {
            let module = plugin(&format!("{index}{media_type}"));
            env.assert_pulled(
                &env.image(&[env.registry.blob(media_type, &pack(&module))]),
                &module,
            )
            .await;
        }
    }
    let component = wat("(component (core module))");
    env.assert_pulled(&env.registry.push("component:v1", &component), &component).await;
}

#[tokio::test]
async fn the_module_is_chosen_from_the_final_file_system() {
    let env = TestEnv::new();
    let (right, wrong, junk) = (&plugin("right")[..], &plugin("wrong")[..], &b"junk"[..]);
    let long = format!("{}plugin.wasm", "folder/".repeat(40));
    let cases: &[&[Files]] = &[
        &[&[("./", b""), ("./plugin.wasm", right)]],
        &[&[("../../plugin.wasm", right)]],
        &[&[(&long, right), ("other.wasm", wrong)]],
        &[&[
            ("a.wasm", junk),
            ("b.wasm", wrong),
            ("x/plugin.wasm", wrong),
            ("/plugin.wasm", right),
        ]],
        &[&[("._auth.wasm", junk), ("auth.wasm", right), ("latest.wasm -> auth.wasm", b"")]],
        &[&[("plugin.wasm", wrong), ("plugin.wasm", right)]],
        &[&[("plugin.wasm", right)], &[("README", junk)], &[]],
        &[&[("plugin.wasm", wrong)], &[("plugin.wasm", right)]],
        &[&[("auth.wasm", wrong)], &[("./auth.wasm", right)]],
        &[&[("plugin.wasm", right)], &[("examples/plugin.wasm", wrong)]],
        &[&[("plugin.wasm", wrong), ("auth.wasm", right)], &[(".wh.plugin.wasm", b"")]],
        &[&[("old/deep/plugin.wasm", wrong), ("older/a.wasm", right)], &[(".wh.old", b"")]],
        &[&[("d/plugin.wasm", wrong)], &[("d/a.wasm", right), ("d/.wh..wh..opq", b"")]],
        &[&[("plugin.wasm", wrong)], &[(".wh..wh..opq", b""), ("a.wasm", right)]],
        &[&[("d/plugin.wasm", wrong), ("a.wasm", right)], &[("d", junk)]],
        &[&[("plugin.wasm", wrong)], &[(".wh.plugin.wasm", b"")], &[("plugin.wasm", right)]],
        &[&[("plugin.wasm", wrong)], &[("plugin.wasm/a.wasm", right)]],
        &[&[("d.wasm/a.wasm", right)], &[("d.wasm/", b"")]],
        &[&[("d.wasm/b.wasm", wrong)], &[("d.wasm", wrong)], &[("d.wasm/a.wasm", right)]],
        &[&[("lib/v2.wasm", right)], &[("plugin.wasm -> lib/v2.wasm", b"")]],
        &[&[("a.wasm", right), ("plugin.wasm => a.wasm", b"")]],
    ];
    for layers in cases {
        env.assert_pulled(&env.image_of_tars(layers), right).await;
    }
}

#[tokio::test]
async fn lower_layers_are_not_downloaded_once_the_choice_is_made() {
    let env = TestEnv::new();
    env.assert_pulled(
        &env.image_of_tars(&[&[("bin/sh", b"")], &[("plugin.wasm", &plugin("v1"))]]),
        &plugin("v1"),
    )
    .await;
    assert_eq!(env.registry.count("/blobs/"), 1);
}

#[tokio::test]
async fn an_image_without_one_clear_module_says_what_it_holds() {
    let env = TestEnv::new();
    let module = &plugin("v1")[..];
    let raw = |name| titled(env.registry.blob(WASM, &plugin(name)), name);
    let names: Vec<_> = (0..30).map(|index| format!("file{index}")).collect();
    let many: Vec<_> = names.iter().map(|name| (name.as_str(), &b""[..])).collect();
    for (url, words) in [
        (
            env.image_of_tars(&[&[("bin/sh", b"")], &[("etc/\x1b[2J\n", b"")]]),
            &["bin/sh", r"etc/\u{1b}[2J\n"][..],
        ),
        (env.image_of_tars(&[&many]), &["file19 and 10 more"]),
        (
            env.image_of_tars(&[&[("a.wasm", module)], &[("b.wasm", module)]]),
            &["several", "a.wasm", "b.wasm"],
        ),
        (
            env.image_of_tars(&[&[("a/plugin.wasm", module), ("b/plugin.wasm", module)]]),
            &["a/plugin", "b/plugin"],
        ),
        (
            env.image_of_tars(&[&[("plugin.wasm", module)], &[(".wh.plugin.wasm", b"")]]),
            &["no files"],
        ),
        (
            env.image_of_tars(&[&[("a.wasm", module), ("plugin.wasm -> /etc/passwd", b"")]]),
            &["link to etc/passwd"],
        ),
        (env.image(&[raw("a.wasm"), raw("b.wasm")]), &["several", "a.wasm, b.wasm"]),
        (env.image(&[titled(env.registry.blob(TAR, b"{}"), "sbom.json")]), &["sbom.json (JSON)"]),
        (env.image(&[]), &["no layers", "application/vnd.oci.empty.v1+json"]),
        (
            env.image(&[env.registry.blob(CHART, &gzip(&tar(&[("auth/Chart.yaml", b"")])))]),
            &["auth/Chart.yaml", "application/vnd.oci.empty.v1+json", CHART],
        ),
    ] {
        env.assert_fails(&url, defaults, Code::NoModule, words).await;
    }
}

#[tokio::test]
async fn a_broken_module_is_refused_and_never_replaced_by_one_in_a_lower_layer() {
    let env = TestEnv::new();
    let module = padded("v1", 5000);
    let archive = tar(&[("plugin.wasm", &module)]);
    let layer = |bytes: &[u8]| env.image(&[env.registry.blob(TAR, bytes)]);
    for (url, word) in [
        (
            env.image_of_tars(&[&[("plugin.wasm", &module)], &[("plugin.wasm", &module[..900])]]),
            "truncated",
        ),
        (env.image_of_tars(&[&[("plugin.wasm", LOGIN_PAGE.as_bytes())]]), "HTML"),
        (env.registry.push("page:v1", LOGIN_PAGE.as_bytes()), "HTML"),
        (env.registry.push("empty:v1", b""), "empty"),
        (env.registry.push("types:v1", &wat("(module (func i32.add))")), "type mismatch"),
        (layer(&gzip(&archive)[..3000]), "unpacking"),
        // What is left of the module would be valid on its own.
        (layer(&archive[..512 + plugin("v1").len()]), "unpacking"),
    ] {
        env.assert_fails(&url, defaults, Code::InvalidModule, &[word]).await;
    }
}

#[tokio::test]
async fn decompression_bombs_are_refused_as_too_large() {
    let env = TestEnv::new();
    let huge = [plugin("v1"), section(0, &vec![0; MAX_MODULE_SIZE])].concat();
    let filler = vec![0; 10 * MAX_MODULE_SIZE];
    let endless_name = "a/".repeat(1 << 20);
    for bomb in [
        gzip(&huge),
        gzip(&[&plugin("v1")[..8], &filler].concat()),
        zstd(&filler),
        zstd(&tar(&[("plugin.wasm", &huge)])),
        zstd(&tar(&[("plugin.wasm", &plugin("v1")), ("filler", &filler)])),
        zstd(&[tar(&[("plugin.wasm", &plugin("v1"))]), filler.clone()].concat()),
        zstd(&tar(&[(&endless_name, b"")])),
    ] {
        env.assert_fails(
            &env.image(&[env.registry.blob(WASM, &bomb)]),
            defaults,
            Code::TooLarge,
            &[],
        )
        .await;
    }
    env.take_request_count();
    env.assert_fails(
        &env.registry.push("huge:v1", &huge),
        defaults,
        Code::TooLarge,
        &["maxModuleSize"],
    )
    .await;
    assert_eq!(env.registry.count("/blobs/"), 0);
}

#[tokio::test]
async fn an_index_leads_to_wasm_or_else_to_any_image() {
    let env = TestEnv::new();
    let entry = |os: &str, architecture: &str| {
        let mut entry =
            env.registry.push_image("multi:part", &[env.registry.blob(WASM, &plugin(os))]);
        entry["platform"] = json!({"os": os, "architecture": architecture});
        entry
    };
    let (attestation, linux, wasm) =
        (entry("unknown", "unknown"), entry("linux", "s390x"), entry("wasip1", "wasm"));
    let index = |tag: &str, entries: &[&Value]| {
        let entries: Vec<Value> = entries.iter().copied().cloned().collect();
        (
            env.registry.push_index(&format!("multi:{tag}"), &entries),
            env.registry.oci(&format!("multi:{tag}")),
        )
    };
    env.assert_pulled(&index("a", &[&attestation, &linux, &wasm]).1, &plugin("wasip1")).await;
    let (mut nested, url) = index("b", &[&attestation, &linux]);
    env.assert_pulled(&url, &plugin("linux")).await;
    env.take_request_count();
    env.assert_outcome(&url, always, Outcome::Revalidated, &plugin("linux")).await;
    assert_eq!(env.take_request_count(), 1);
    env.assert_fails(&index("c", &[&attestation]).1, defaults, Code::NoModule, &["attestation"])
        .await;

    for _ in 0..3 {
        nested = index("deep", &[&nested]).0;
    }
    env.assert_pulled(&env.registry.oci("multi:deep"), &plugin("linux")).await;
    env.assert_fails(&index("deeper", &[&nested]).1, defaults, Code::TooLarge, &["nest"]).await;
}

#[tokio::test]
async fn an_index_gives_wasip1_and_then_linux_amd64_whatever_its_order() {
    let env = TestEnv::new();
    let best_first = ["wasip1/wasm", "wasi/wasm", "linux/amd64", "wasip2/wasm", "linux/arm64"];
    let entries = best_first.map(|platform| {
        let image =
            env.registry.push_image("multi:part", &[env.registry.blob(WASM, &plugin(platform))]);
        on_platform(image, platform)
    });
    for (best, platform) in best_first.iter().enumerate() {
        let worst_first: Vec<_> = entries[best..].iter().rev().cloned().collect();
        env.registry.push_index(&format!("multi:v{best}"), &worst_first);
        env.assert_pulled(&env.registry.oci(&format!("multi:v{best}")), &plugin(platform)).await;
    }
}
