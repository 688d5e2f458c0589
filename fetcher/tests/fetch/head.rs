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

impl Lab {
    /// How many manifests were asked for with GET since the last call.
    fn manifest_gets(&self) -> usize {
        let requests = self.registry.take_requests();
        requests.iter().filter(|it| it.method == "GET" && it.path.contains("/manifests/")).count()
    }

    fn release(&self, module: &[u8], is_index: bool) -> String {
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
        let mut lab = Lab::with(Registry::start(Auth::Bearer), |_| {});
        for label in ["v1", "v2"] {
            let url = lab.release(&plugin(label), is_index);
            lab.pulls(&url, &plugin(label)).await;
            lab.requests();
            for _ in 0..2 {
                lab.expect(&url, plain, Revalidated, &plugin(label)).await;
                lab.restart();
            }
            assert_eq!(lab.manifest_gets(), 0);
        }
    }
}

#[tokio::test]
async fn the_retries_of_a_refused_release_cost_no_get() {
    for is_index in [false, true] {
        let lab = Lab::new();
        let url = lab.release(&plugin("v1"), is_index);
        lab.pulls(&url, &plugin("v1")).await;
        lab.release(&plugin("v2")[..100], is_index);
        let by_digest =
            lab.registry.oci(&format!("auth@{}", lab.registry.digest_of("auth:latest")));
        for round in 0..3 {
            lab.refuses(&url, plain, Code::InvalidModule, &[]).await;
            lab.refuses(&by_digest, plain, Code::InvalidModule, &[]).await;
            assert_eq!(lab.manifest_gets() > 0, round == 0);
        }
        lab.release(&plugin("v3"), is_index);
        lab.pulls(&url, &plugin("v3")).await;
    }
}

#[tokio::test]
async fn the_retries_of_a_release_that_lacks_its_signature_cost_no_get_until_it_is_signed() {
    for format in
        [SignatureFormat::Legacy, SignatureFormat::BundleByApi, SignatureFormat::BundleByTag]
    {
        let (mut lab, key) = (Lab::new(), Key::ecdsa());
        lab.trust(&[&key]);
        let url = lab.registry.push("team/auth:latest", &plugin("v1"));
        Key::ecdsa().sign(&lab.registry, "team/auth:latest", format);
        for round in 0..3 {
            lab.refuses(&url, plain, Code::UntrustedModule, &[]).await;
            assert_eq!(lab.manifest_gets() > 0, round == 0);
        }
        key.sign(&lab.registry, "team/auth:latest", format);
        lab.pulls(&url, &plugin("v1")).await;
    }
}

#[tokio::test]
async fn a_head_that_is_of_no_use_holds_no_release_back() {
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
        // No stale copy is given for a slow machine.
        let lab =
            Lab::with(Registry::start(Auth::Bearer), |options| options.stale_if_error = false);
        let url = lab.release(&plugin("v1"), false);
        lab.pulls(&url, &plugin("v1")).await;
        lab.tamper_with_head(fault);
        lab.expect(&url, plain, Revalidated, &plugin("v1")).await;
        lab.release(&plugin("v2"), false);
        lab.pulls(&url, &plugin("v2")).await;
    }
}

#[tokio::test]
async fn a_head_that_keeps_naming_an_old_digest_is_found_out_and_never_leads_back() {
    let mut lab = Lab::new();
    let url = lab.release(&plugin("v1"), false);
    lab.pulls(&url, &plugin("v1")).await;
    let old = lab.registry.digest_of("auth:latest");
    lab.tamper_with_head(move |reply| reply.with("docker-content-digest", &old));

    // By the manifest's length at once.
    let longer = padded("v2", 5000);
    lab.release(&longer, false);
    lab.pulls(&url, &longer).await;
    lab.release(&plugin("v1"), false);
    lab.pulls(&url, &plugin("v1")).await;

    // Otherwise by the hourly GET.
    lab.release(&plugin("v3"), false);
    lab.age_record(&url);
    lab.pulls(&url, &plugin("v3")).await;
    lab.expect(&url, plain, Revalidated, &plugin("v3")).await;
}

#[tokio::test]
async fn the_hourly_get_is_recorded_for_later_processes() {
    let mut lab = Lab::new();
    let url = lab.release(&plugin("v1"), false);
    lab.pulls(&url, &plugin("v1")).await;
    lab.age_record(&url);
    lab.requests();
    for gets in [1, 0] {
        lab.expect(&url, plain, Revalidated, &plugin("v1")).await;
        assert_eq!(lab.manifest_gets(), gets);
        lab.restart();
    }
}
