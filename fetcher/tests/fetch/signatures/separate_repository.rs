//! Signatures in another repository than their images, as with `COSIGN_REPOSITORY`.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use larder_fetcher::{Event, Export, Layout, Outcome::*};
use larder_testkit::{
    basic, digest,
    secrets::pull_keys,
    server::Response,
    signing::{Key, SIGNATURE_FORMATS, SignatureFormat},
    wasm::plugin,
};

use crate::*;

/// Two registries: the one in `env` has the images, and `signatures` has their signatures.
struct TwoRegistries {
    env: TestEnv,
    signatures: Registry,
    key: Key,
}

const REPOSITORY: &str = "all/signatures";

impl TwoRegistries {
    fn new(auth: Auth) -> Self {
        let (mut env, signatures, key) = (TestEnv::new(), Registry::start(auth), Key::ecdsa());
        env.options.registries.entry(signatures.host()).or_default().plain_http = true;
        env.trust(&[&key]);
        env.rules[0].repository = Some(signatures.oci(REPOSITORY).parse().unwrap());
        env.restart();
        Self { env, signatures, key }
    }

    /// Pushes `plugin(tag)`, and puts its signature into `registry`. Returns its URL.
    fn push_release(&self, tag: &str, registry: &Registry, format: SignatureFormat) -> String {
        let name = format!("team/auth:{tag}");
        let url = self.env.registry.push(&name, &plugin(tag));
        self.key.sign_into(registry, REPOSITORY, format, &self.env.registry.digest_of(&name));
        url
    }
}

#[tokio::test]
async fn each_signature_format_is_found_and_cached_though_allow_sources_omits_the_repository() {
    let mut both = TwoRegistries::new(Auth::AnonymousBearer);
    both.env.options.allow_sources = vec![both.env.registry.oci("team/*").parse().unwrap()];
    for format in SIGNATURE_FORMATS {
        let tag = format!("{format:?}");
        let url = both.push_release(&tag, &both.signatures, format);
        both.env.restart();
        assert_eq!(
            both.env.assert_pulled(&url, &plugin(&tag)).await.signature_check.signers.len(),
            1
        );
        assert_eq!(both.env.take_request_count(), 2, "the manifest and the module");
        both.env.restart();
        both.signatures.take_requests();
        both.env.assert_outcome(&url, always, Revalidated, &plugin(&tag)).await;
        assert_eq!(both.signatures.count(""), 0);
        both.env.take_request_count();
    }
    let module = both.signatures.push(&format!("{REPOSITORY}:v1"), &plugin("planted"));
    both.env.assert_fails(&module, defaults, Code::ForbiddenSource, &["allowSources"]).await;
}

#[tokio::test]
async fn the_key_and_the_digest_decide_wherever_a_signature_is() {
    let TwoRegistries { env, signatures, key } = TwoRegistries::new(Auth::None);
    let url = env.registry.push("team/auth:v1", &plugin("v1"));
    let image = env.registry.digest_of("team/auth:v1");
    let advice = format!("`COSIGN_REPOSITORY={}/{REPOSITORY} cosign sign`", signatures.host());
    env.assert_untrusted(&url, &["there is no signature", &advice]).await;
    Key::ecdsa().sign_into(&signatures, REPOSITORY, SignatureFormat::Legacy, &image);
    env.assert_untrusted(&url, &["another key"]).await;
    key.attach_signature_for(
        &signatures,
        &format!("{REPOSITORY}@{image}"),
        SignatureFormat::Legacy,
        &digest("other"),
    );
    env.assert_untrusted(&url, &["copied from another image"]).await;
    key.sign(&env.registry, "team/auth:v1", SignatureFormat::BundleByApi);
    env.assert_pulled(&url, &plugin("v1")).await;
}

#[tokio::test]
async fn each_rule_has_its_repository_and_a_new_one_is_searched_for_what_is_cached() {
    let (mut both, reviewer) = (TwoRegistries::new(Auth::None), Key::ecdsa());
    let url = both.push_release("v1", &both.signatures, SignatureFormat::Legacy);
    let env = &mut both.env;
    let image = env.assert_pulled(&url, &plugin("v1")).await.manifest.unwrap();
    let mut rule = env.rule("reviewer.pub", &[&reviewer]);
    rule.repository = Some(env.registry.oci("reviews").parse().unwrap());
    env.rules.push(rule);
    env.restart();
    env.assert_untrusted(&url, &["another key"]).await;

    reviewer.sign_into(&env.registry, "reviews", SignatureFormat::BundleByTag, &image.to_string());
    let request = Request::new(url.parse().unwrap());
    assert_eq!(env.fetcher.fetch_signatures(&request, &[image]).await.unwrap().signers.len(), 2);
    env.assert_outcome(&url, never, Hit, &plugin("v1")).await;
}

#[tokio::test]
async fn the_signature_registry_gets_its_own_login_and_never_that_of_the_image() {
    let mut both = TwoRegistries::new(Auth::Basic);
    both.signatures.set_password("other");
    let url = both.push_release("v1", &both.signatures, SignatureFormat::Legacy);
    let (images, host) = (both.env.registry.host(), both.signatures.host());
    both.env.mount(&[("images", pull_keys(&images, PASSWORD))]);
    let words = ["the signature repository", &format!("no login for {host}")];
    both.env.assert_fails(&url, with_secret("images"), Code::AccessDenied, &words).await;

    both.env.write("config.json", docker_config(&host, "other"));
    both.env.assert_outcome(&url, with_secret("images"), Pulled, &plugin("v1")).await;

    both.env.write("config.json", "{}");
    both.env.options.registries.get_mut(&host).unwrap().pull_secret = Some("own".into());
    both.env.mount(&[("own", pull_keys(&host, "other"))]);
    let url = both.push_release("v2", &both.signatures, SignatureFormat::BundleByApi);
    both.env.assert_outcome(&url, with_secret("images"), Pulled, &plugin("v2")).await;
    let requests = both.signatures.take_requests();
    assert!(requests.iter().all(|it| it.header("authorization") != Some(&basic(PASSWORD))));
}

#[tokio::test]
async fn the_signature_registrys_mirror_is_asked_first_and_skipped_if_it_lags() {
    let (mut both, mirror) = (TwoRegistries::new(Auth::None), Registry::start(Auth::None));
    let registries = &mut both.env.options.registries;
    registries.entry(mirror.host()).or_default().plain_http = true;
    registries.get_mut(&both.signatures.host()).unwrap().mirrors =
        vec![mirror.host().parse().unwrap()];
    both.env.restart();
    both.env
        .assert_pulled(
            &both.push_release("v1", &mirror, SignatureFormat::BundleByTag),
            &plugin("v1"),
        )
        .await;
    assert_eq!(both.signatures.count(""), 0);
    both.env
        .assert_pulled(
            &both.push_release("v2", &both.signatures, SignatureFormat::Legacy),
            &plugin("v2"),
        )
        .await;
}

#[tokio::test]
async fn an_outage_of_the_signature_registry_is_not_blamed_on_the_image_or_its_mirror() {
    let (mut both, mirror) = (TwoRegistries::new(Auth::None), Registry::start(Auth::None));
    let url = both.push_release("v1", &both.signatures, SignatureFormat::Legacy);
    both.env.assert_pulled(&url, &plugin("v1")).await;

    let failed_mirrors = Arc::new(AtomicUsize::new(0));
    let counter = failed_mirrors.clone();
    both.env.options.observer = Some(Arc::new(move |_, event| {
        counter.fetch_add(matches!(event, Event::MirrorFailed { .. }).into(), Ordering::SeqCst);
    }));
    both.env.options.registries.entry(mirror.host()).or_default().plain_http = true;
    both.env.configure_registry(|entry| entry.mirrors = vec![mirror.host().parse().unwrap()]);
    for (name, registry) in ["team/auth:v1", "team/auth:v2"]
        .into_iter()
        .flat_map(|name| [(name, &mirror), (name, &both.env.registry)])
    {
        registry.push(name, &plugin("next"));
    }
    both.signatures.tamper("/", |_, _, _| Response::new(503, "").with("retry-after", "60"));
    let uncached = both.env.registry.oci("team/auth:v2");
    both.env
        .assert_fails(&uncached, defaults, Code::Unavailable, &["the signature repository"])
        .await;
    both.env.assert_outcome(&url, always, Stale, &plugin("v1")).await;
    assert_eq!(failed_mirrors.load(Ordering::SeqCst), 0);
}

#[tokio::test]
async fn a_404_caused_by_a_missing_login_is_not_taken_for_a_missing_signature() {
    let both = TwoRegistries::new(Auth::AnonymousBearer);
    let url = both.push_release("v1", &both.signatures, SignatureFormat::Legacy);
    both.signatures.tamper(REPOSITORY, |_, _, answer| match answer.status {
        401 => answer,
        _ => Response::new(404, ""),
    });
    both.env.write("config.json", "{");
    both.env.assert_fails(&url, defaults, Code::NotFound, &["config.json is not JSON"]).await;
}

#[tokio::test]
async fn an_export_includes_the_signatures_and_its_import_asks_no_repository() {
    for format in SIGNATURE_FORMATS {
        let mut both = TwoRegistries::new(Auth::None);
        let url = both.push_release("v1", &both.signatures, format);
        let (env, archive) = (&both.env, both.env.write("export.tar", ""));
        let file = fs::File::create(&archive).unwrap();
        let mut export = Export::new(env.fetcher.clone(), file, env.dir.path().into()).unwrap();
        let exported = export.add(&Request::new(url.parse().unwrap())).await.unwrap();
        assert_eq!((exported.signatures, exported.gaps), (1, Vec::new()));
        export.finish().await.unwrap();

        fs::remove_dir_all(env.dir.path().join("cache")).unwrap();
        both.env.restart();
        both.signatures.take_requests();
        let image = Layout::open(&archive).unwrap().images(None).unwrap().remove(0).unwrap();
        both.env.fetcher.import(&image, None).await.unwrap();
        let answer = both.env.assert_outcome(&url, defaults, Hit, &plugin("v1")).await;
        assert_eq!((answer.signature_check.signers.len(), both.signatures.count("")), (1, 0));
    }
}
