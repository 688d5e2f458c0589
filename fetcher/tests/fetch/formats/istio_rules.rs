//! Fetching for Istio, which accepts fewer kinds of image than the fetcher does.

use larder_fetcher::{ControlPlane::Istio, Plan, Source};
use larder_testkit::{
    archive::{gzip, tar, zstd},
    digest,
    registry::{TAR, TAR_GZIP, WASM, on_platform},
    server::{Response, Server},
    wasm::plugin,
};
use serde_json::{Value, json};

use crate::*;

const RAW: &str = "application/vnd.module.wasm.content.layer.v1+wasm";
const DOCKER_LAYER: &str = "application/vnd.docker.image.rootfs.diff.tar.gzip";

impl TestEnv {
    async fn fetch_for_istio(
        &self,
        url: &str,
        adjust: impl FnOnce(&mut Request),
    ) -> Result<Answer, Error> {
        let mut request = Request::new(url.parse().unwrap());
        adjust(&mut request);
        Ok(self.fetcher.fetch_for(Istio, &request).await?.1)
    }

    /// Checks that a fetch for Istio gives `module`, or fails with `refusal` in its message. The
    /// result must be the same when the module is pulled, when it is cached, and when its cache
    /// record does not say how it was packaged.
    async fn assert_istio_result(&self, url: &str, module: &[u8], refusal: Option<&str>) {
        let source: Source = url.parse().unwrap();
        for round in ["pulled", "cached", "older record", "record amended"] {
            if round == "older record" {
                self.forget_packaging(&source);
            }
            self.take_request_count();
            match (self.fetch_for_istio(url, defaults).await, refusal) {
                (Ok(answer), None) => {
                    assert_eq!(
                        (answer.module.digest.to_string(), answer.failure),
                        (digest(module), None)
                    );
                }
                (Err(error), Some(words)) => {
                    assert_eq!(error.code(), Code::IncompatibleModule, "{error}");
                    let message = error.to_string();
                    assert!(
                        ["Istio would refuse", words, "publish"]
                            .iter()
                            .all(|it| message.contains(it)),
                        "{message}"
                    );
                }
                (other, _) => panic!("{round}: {other:?}, not {refusal:?}"),
            }
            if ["cached", "record amended"].contains(&round) {
                let plan = self.fetcher.plan_for(Istio, &Request::new(source.clone())).await;
                assert_eq!(matches!(plan, Ok(Plan::Hit(_))), refusal.is_none(), "{plan:?}");
                assert_eq!(self.take_request_count(), 0, "{round}: {refusal:?}");
            }
        }
    }

    /// Removes the `packaging` field from the cache's records. Larder's first release did not write
    /// that field.
    fn forget_packaging(&self, source: &Source) {
        let root = self.dir.path().join("cache/v1");
        assert!(self.fetcher.store().entry(source.name()).is_some());
        for path in ["records", "aliases"].map(|dir| files(&root.join(dir))).concat() {
            let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
            record.as_object_mut().unwrap().remove("packaging");
            fs::remove_file(&path).unwrap();
            fs::write(path, record.to_string()).unwrap();
        }
    }

    /// Pushes an image of `plugin(label)`, and returns its entry for an index.
    fn platform_image(&self, label: &str, platform: &str) -> Value {
        let layer = gzip(&tar(&[("plugin.wasm", &plugin(label))]));
        let image = self.registry.push_image("auth:part", &[self.registry.blob(TAR_GZIP, &layer)]);
        on_platform(image, platform)
    }
}

#[tokio::test]
async fn istio_accepts_only_a_gzipped_tar_layer_or_a_two_layer_wasm_artifact() {
    let (module, other) = (&plugin("v1")[..], &plugin("other")[..]);
    let archive = |files: &[(&str, &[u8])]| (TAR_GZIP, gzip(&tar(files)));
    let good = tar(&[("plugin.wasm", module)]);
    let config = || ("application/json", b"{}".to_vec());
    for (layers, is_docker, refusal) in [
        (vec![archive(&[("./plugin.wasm", module)])], false, None),
        (
            vec![archive(&[("bin/sh", b"")]), archive(&[("a", b""), ("d/plugin.wasm", module)])],
            false,
            None,
        ),
        (vec![(DOCKER_LAYER, gzip(&good))], true, None),
        (vec![config(), (RAW, module.into())], false, None),
        (vec![(RAW, module.into()), config()], false, None),
        (vec![(RAW, module.into())], false, Some("exactly two layers")),
        (vec![(WASM, module.into())], false, Some("[application/wasm]")),
        (vec![config(), (WASM, module.into())], false, Some("application/wasm]")),
        (vec![config(), (RAW, module.into())], true, Some("an OCI image")),
        (vec![config(), (RAW, gzip(module))], false, Some("not the bare module")),
        (vec![(TAR, good.clone())], false, Some("v1.tar]")),
        (vec![(DOCKER_LAYER, gzip(&good))], false, Some(TAR_GZIP)),
        (vec![(TAR_GZIP, gzip(&good))], true, Some(DOCKER_LAYER)),
        (vec![(TAR_GZIP, zstd(&good))], false, Some("gzip")),
        (vec![(TAR_GZIP, good.clone())], false, Some("gzip")),
        (vec![(TAR_GZIP, gzip(module))], false, Some("has none")),
        (vec![archive(&[("auth.wasm", module)])], false, Some("has none")),
        (
            vec![archive(&[("plugin.wasm", module)]), archive(&[("README", b"")])],
            false,
            Some("has none"),
        ),
        (
            vec![archive(&[("a.wasm", module), ("plugin.wasm -> a.wasm", b"")])],
            false,
            Some("a link"),
        ),
        (
            vec![archive(&[("old/plugin.wasm", other), ("plugin.wasm", module)])],
            false,
            Some("/old/plugin.wasm"),
        ),
    ] {
        let env = TestEnv::new();
        let layers: Vec<_> =
            layers.iter().map(|(kind, bytes)| env.registry.blob(kind, bytes)).collect();
        let kind = is_docker.then_some("application/vnd.docker.distribution.manifest.v2+json");
        env.registry.push_manifest(
            "auth:v1",
            &json!({"schemaVersion": 2, "mediaType": kind, "layers": layers}),
        );
        env.assert_istio_result(&env.registry.oci("auth:v1"), module, refusal).await;
    }
}

#[tokio::test]
async fn for_istio_an_http_download_must_be_the_module_or_an_archives_first_entry() {
    let module = &plugin("v1")[..];
    for (body, refusal) in [
        (module.into(), None),
        (gzip(module), None),
        (gzip(&tar(&[("auth.wasm", module), ("README", b"")])), None),
        (zstd(module), Some("but gzip")),
        (gzip(&tar(&[("./", b""), ("./plugin.wasm", module)])), Some("first entry, /,")),
    ] {
        let web = Server::start(move |_| Response::new(200, body.clone()));
        TestEnv::new().assert_istio_result(&web.url("/auth"), module, refusal).await;
    }
}

#[tokio::test]
async fn istio_gets_linux_amd64_from_an_index_while_other_callers_still_get_wasm() {
    let env = TestEnv::new();
    let (wasm, linux) =
        (env.platform_image("wasm", "wasip1/wasm"), env.platform_image("linux", "linux/amd64"));
    let mut broken = env.registry.push_image("auth:part", &[env.registry.blob(WASM, b"junk")]);
    broken = on_platform(broken, "wasip1/wasm");
    let mut anywhere = linux.clone();
    anywhere["platform"].take();
    let pin = || pinned(linux["digest"].as_str().unwrap(), Policy::IfNotPresent);
    for (name, entries) in [
        ("auth:broken", [broken, linux.clone()]),
        ("auth:both", [wasm.clone(), linux.clone()]),
        ("auth:anywhere", [wasm.clone(), anywhere]),
    ] {
        env.registry.push_index(name, &entries);
        let url = env.registry.oci(name);
        for answer in
            [env.fetch_for_istio(&url, pin()).await, env.fetch_for_istio(&url, defaults).await]
        {
            assert_eq!(
                answer.unwrap().module.digest.to_string(),
                digest(plugin("linux")),
                "{name}"
            );
        }
    }
    let both = env.registry.oci("auth:both");
    env.assert_outcome(&both, never, Outcome::Hit, &plugin("wasm")).await;
    assert_eq!(
        env.fetch_for_istio(&both, never).await.unwrap().module.digest.to_string(),
        digest(plugin("linux"))
    );

    env.registry.push_index("auth:wasm", &[wasm]);
    let error = env.fetch_for_istio(&env.registry.oci("auth:wasm"), defaults).await.unwrap_err();
    assert!(
        error.to_string().contains("linux/amd64 from an index, and this one has [wasip1/wasm]"),
        "{error}"
    );
}

#[tokio::test]
async fn for_istio_a_pin_must_be_the_digest_of_the_images_manifest() {
    let env = TestEnv::new();
    let image = env.platform_image("v1", "linux/amd64");
    let index = env.registry.push_index("auth:v1", std::slice::from_ref(&image));
    let [image, index] = [&image, &index].map(|it| it["digest"].as_str().unwrap());
    let (v1, by_index) = (env.registry.oci("auth:v1"), env.registry.oci(&format!("auth@{index}")));
    let v2 = env.registry.push_for_istio("auth:v2", &plugin("v2"));
    let refused = async |url: &str, pin: Option<&str>, remedy: &str| {
        let pin = pin.map(|pin| pin.parse().unwrap());
        let error = env.fetch_for_istio(url, |request| request.pin = pin).await.unwrap_err();
        assert_eq!(error.code(), Code::ChecksumMismatch, "{error}");
        assert!(error.to_string().contains(&remedy["sha256:".len()..]), "{error}");
    };
    for wrong in [&digest("other"), index, &digest(plugin("v1"))] {
        refused(&v1, Some(wrong), image).await;
    }
    refused(&by_index, None, image).await;
    for url in [&v1, &by_index] {
        env.fetch_for_istio(url, pinned(image, Policy::IfNotPresent)).await.unwrap();
    }
    // The URL has a new tag but the old pin. That fails, though the pinned image is cached.
    refused(&v2, Some(image), &env.registry.digest_of("auth:v2")).await;
}

#[tokio::test]
async fn a_module_whose_packaging_cannot_be_checked_is_served_with_the_reason() {
    let env = TestEnv::new();
    let url = env.registry.push_for_istio("auth:v1", &plugin("v1"));
    env.assert_pulled(&url, &plugin("v1")).await;
    env.forget_packaging(&url.parse().unwrap());
    env.take_request_count();
    let reason = env.fetch_for_istio(&url, never).await.unwrap().failure.unwrap();
    assert!(reason.to_string().contains("checking that Istio can unpack it"), "{reason}");
    assert_eq!(env.take_request_count(), 0);
}
