//! Asking by HEAD whether a tag has moved.

use std::time::{Duration, SystemTime};

use larder_fetcher::{Outcome::*, Source};
use larder_testkit::{
    digest,
    registry::WASM,
    server::{Delivery, Gate, Response},
    signing::{Key, SignatureFormat},
    wasm::{padded, plugin},
};

use crate::*;

impl TestEnv {
    /// How many manifests were asked for with GET since the last call.
    fn take_manifest_get_count(&self) -> usize {
        let requests = self.registry.take_requests();
        requests.iter().filter(|it| it.method == "GET" && it.path.contains("/manifests/")).count()
    }

    /// Pushes `module` as `auth:latest`, inside an index if `is_index`. Returns its URL.
    fn push_release(&self, module: &[u8], is_index: bool) -> String {
        let image = self.registry.push_image("auth:latest", &[self.registry.blob(WASM, module)]);
        if is_index {
            self.registry.push_index("auth:latest", &[image]);
        }
        self.registry.oci("auth:latest")
    }

    fn tamper_with_head(&self, change: impl Fn(Response) -> Response + Send + 'static) {
        self.registry.tamper("/manifests/", move |_, request, reply| {
            if request.method == "HEAD" { change(reply) } else { reply }
        });
    }

    /// Makes the last GET of the URL two hours old, and restarts.
    fn age_record(&mut self, url: &str) {
        let (store, source) = (self.fetcher.store(), url.parse::<Source>().unwrap());
        let entry = store.entry(source.name()).unwrap();
        let mut provenance = store.provenance(source.name(), &entry).unwrap();
        provenance.manifest_read_at = Some(SystemTime::now() - Duration::from_secs(7200));
        let module = store.module(&entry.module).unwrap().unwrap();
        store.link(&module, source.name(), provenance).unwrap();
        self.restart();
    }
}

#[tokio::test]
async fn a_tag_that_has_not_moved_costs_no_get_even_after_a_restart() {
    for is_index in [false, true] {
        let mut env = TestEnv::with(Registry::start(Auth::Bearer), |_| {});
        for label in ["v1", "v2"] {
            let url = env.push_release(&plugin(label), is_index);
            env.assert_pulled(&url, &plugin(label)).await;
            env.take_request_count();
            for _ in 0..2 {
                env.assert_outcome(&url, defaults, Revalidated, &plugin(label)).await;
                env.restart();
            }
            assert_eq!(env.take_manifest_get_count(), 0);
        }
    }
}

#[tokio::test]
async fn the_retries_of_a_refused_release_cost_no_get() {
    for is_index in [false, true] {
        let env = TestEnv::new();
        let url = env.push_release(&plugin("v1"), is_index);
        env.assert_pulled(&url, &plugin("v1")).await;
        env.push_release(&plugin("v2")[..100], is_index);
        let by_digest =
            env.registry.oci(&format!("auth@{}", env.registry.digest_of("auth:latest")));
        for round in 0..3 {
            env.assert_fails(&url, defaults, Code::InvalidModule, &[]).await;
            env.assert_fails(&by_digest, defaults, Code::InvalidModule, &[]).await;
            assert_eq!(env.take_manifest_get_count() > 0, round == 0);
        }
        env.push_release(&plugin("v3"), is_index);
        env.assert_pulled(&url, &plugin("v3")).await;
    }
}

#[tokio::test]
async fn the_retries_of_a_release_that_lacks_its_signature_cost_no_get_until_it_is_signed() {
    for format in
        [SignatureFormat::Legacy, SignatureFormat::BundleByApi, SignatureFormat::BundleByTag]
    {
        let (mut env, key) = (TestEnv::new(), Key::ecdsa());
        env.trust(&[&key]);
        let url = env.registry.push("team/auth:latest", &plugin("v1"));
        Key::ecdsa().sign(&env.registry, "team/auth:latest", format);
        for round in 0..3 {
            env.assert_fails(&url, defaults, Code::UntrustedModule, &[]).await;
            assert_eq!(env.take_manifest_get_count() > 0, round == 0);
        }
        key.sign(&env.registry, "team/auth:latest", format);
        env.assert_pulled(&url, &plugin("v1")).await;
    }
}

#[tokio::test]
async fn a_new_release_is_found_even_if_head_fails() {
    let faults: [fn(Response) -> Response; 11] = [
        |_| Response::new(400, ""),
        |_| Response::new(401, ""),
        |_| Response::new(403, ""),
        |_| Response::new(404, ""),
        |_| Response::new(405, ""),
        |_| Response::new(501, "").with("retry-after", "600"),
        |reply| Response::new(200, reply.body),
        |reply| reply.with("docker-content-digest", "sha256:junk"),
        |reply| reply.with("docker-content-digest", &digest("wrong")),
        |reply| reply.delivered(Delivery::Nothing),
        |reply| reply.delivered(Delivery::HeldAfter(0, Gate::default())),
    ];
    for fault in faults {
        // With stale copies on, a slow test machine could get `Stale` in place of `Revalidated`.
        let env =
            TestEnv::with(Registry::start(Auth::Bearer), |options| options.stale_if_error = false);
        let url = env.push_release(&plugin("v1"), false);
        env.assert_pulled(&url, &plugin("v1")).await;
        env.tamper_with_head(fault);
        env.assert_outcome(&url, defaults, Revalidated, &plugin("v1")).await;
        env.push_release(&plugin("v2"), false);
        env.assert_pulled(&url, &plugin("v2")).await;
    }
}

#[tokio::test]
async fn a_head_that_keeps_naming_an_old_digest_is_detected_and_causes_no_downgrade() {
    let mut env = TestEnv::new();
    let url = env.push_release(&plugin("v1"), false);
    env.assert_pulled(&url, &plugin("v1")).await;
    let old = env.registry.digest_of("auth:latest");
    env.tamper_with_head(move |reply| reply.with("docker-content-digest", &old));

    // A manifest of another length reveals the wrong digest at once.
    let longer = padded("v2", 5000);
    env.push_release(&longer, false);
    env.assert_pulled(&url, &longer).await;
    env.push_release(&plugin("v1"), false);
    env.assert_pulled(&url, &plugin("v1")).await;

    // If the length is the same, only the hourly GET reveals the wrong digest.
    env.push_release(&plugin("v3"), false);
    env.age_record(&url);
    env.assert_pulled(&url, &plugin("v3")).await;
    env.assert_outcome(&url, defaults, Revalidated, &plugin("v3")).await;
}

#[tokio::test]
async fn the_hourly_get_is_recorded_for_later_processes() {
    let mut env = TestEnv::new();
    let url = env.push_release(&plugin("v1"), false);
    env.assert_pulled(&url, &plugin("v1")).await;
    env.age_record(&url);
    env.take_request_count();
    for gets in [1, 0] {
        env.assert_outcome(&url, defaults, Revalidated, &plugin("v1")).await;
        assert_eq!(env.take_manifest_get_count(), gets);
        env.restart();
    }
}
