//! Signatures that are kept apart from their images, as `COSIGN_REPOSITORY` has it.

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

/// The lab's registry has the images, and a second one has their signatures.
struct Split {
    lab: Lab,
    signatures: Registry,
    key: Key,
}

const REPOSITORY: &str = "all/signatures";

impl Split {
    fn new(auth: Auth) -> Self {
        let (mut lab, signatures, key) = (Lab::new(), Registry::start(auth), Key::ecdsa());
        lab.options.registries.entry(signatures.host()).or_default().plain_http = true;
        lab.trust(&[&key]);
        lab.rules[0].repository = Some(signatures.oci(REPOSITORY).parse().unwrap());
        lab.restart();
        Self { lab, signatures, key }
    }

    /// Pushes `plugin(tag)`, and puts its signature into `registry`. Returns its URL.
    fn release(&self, tag: &str, registry: &Registry, format: SignatureFormat) -> String {
        let name = format!("team/auth:{tag}");
        let url = self.lab.registry.push(&name, &plugin(tag));
        self.key.sign_into(registry, REPOSITORY, format, &self.lab.registry.digest_of(&name));
        url
    }
}

#[tokio::test]
async fn each_layout_is_found_there_and_kept_though_allow_sources_does_not_list_it() {
    let mut split = Split::new(Auth::AnonymousBearer);
    split.lab.options.allow_sources = vec![split.lab.registry.oci("team/*").parse().unwrap()];
    for format in SIGNATURE_FORMATS {
        let tag = format!("{format:?}");
        let url = split.release(&tag, &split.signatures, format);
        split.lab.restart();
        assert_eq!(split.lab.pulls(&url, &plugin(&tag)).await.signature_check.signers.len(), 1);
        assert_eq!(split.lab.requests(), 2, "the manifest and the module");
        split.lab.restart();
        split.signatures.take_requests();
        split.lab.expect(&url, always, Revalidated, &plugin(&tag)).await;
        assert_eq!(split.signatures.count(""), 0);
        split.lab.requests();
    }
    let module = split.signatures.push(&format!("{REPOSITORY}:v1"), &plugin("planted"));
    split.lab.refuses(&module, plain, Code::ForbiddenSource, &["allowSources"]).await;
}

#[tokio::test]
async fn the_key_and_the_digest_decide_wherever_a_signature_is() {
    let Split { lab, signatures, key } = Split::new(Auth::None);
    let url = lab.registry.push("team/auth:v1", &plugin("v1"));
    let image = lab.registry.digest_of("team/auth:v1");
    let advice = format!("`COSIGN_REPOSITORY={}/{REPOSITORY} cosign sign`", signatures.host());
    lab.distrusts(&url, &["there is no signature", &advice]).await;
    Key::ecdsa().sign_into(&signatures, REPOSITORY, SignatureFormat::Legacy, &image);
    lab.distrusts(&url, &["another key"]).await;
    key.attach_signature_for(
        &signatures,
        &format!("{REPOSITORY}@{image}"),
        SignatureFormat::Legacy,
        &digest("other"),
    );
    lab.distrusts(&url, &["copied from another image"]).await;
    key.sign(&lab.registry, "team/auth:v1", SignatureFormat::BundleByApi);
    lab.pulls(&url, &plugin("v1")).await;
}

#[tokio::test]
async fn each_rule_has_its_repository_and_a_new_one_is_searched_for_what_is_cached() {
    let (mut split, reviewer) = (Split::new(Auth::None), Key::ecdsa());
    let url = split.release("v1", &split.signatures, SignatureFormat::Legacy);
    let lab = &mut split.lab;
    let image = lab.pulls(&url, &plugin("v1")).await.manifest.unwrap();
    let mut rule = lab.rule("reviewer.pub", &[&reviewer]);
    rule.repository = Some(lab.registry.oci("reviews").parse().unwrap());
    lab.rules.push(rule);
    lab.restart();
    lab.distrusts(&url, &["another key"]).await;

    reviewer.sign_into(&lab.registry, "reviews", SignatureFormat::BundleByTag, &image.to_string());
    let request = Request::new(url.parse().unwrap());
    assert_eq!(lab.fetcher.fetch_signatures(&request, &[image]).await.unwrap().signers.len(), 2);
    lab.expect(&url, never, Hit, &plugin("v1")).await;
}

#[tokio::test]
async fn its_registry_gets_its_own_login_and_never_that_of_the_image() {
    let mut split = Split::new(Auth::Basic);
    split.signatures.set_password("other");
    let url = split.release("v1", &split.signatures, SignatureFormat::Legacy);
    let (images, host) = (split.lab.registry.host(), split.signatures.host());
    split.lab.mount(&[("images", pull_keys(&images, PASSWORD))]);
    let words = ["the signature repository", &format!("no login for {host}")];
    split.lab.refuses(&url, using("images"), Code::AccessDenied, &words).await;

    split.lab.write("config.json", docker_config(&host, "other"));
    split.lab.expect(&url, using("images"), Pulled, &plugin("v1")).await;

    split.lab.write("config.json", "{}");
    split.lab.options.registries.get_mut(&host).unwrap().pull_secret = Some("own".into());
    split.lab.mount(&[("own", pull_keys(&host, "other"))]);
    let url = split.release("v2", &split.signatures, SignatureFormat::BundleByApi);
    split.lab.expect(&url, using("images"), Pulled, &plugin("v2")).await;
    let requests = split.signatures.take_requests();
    assert!(requests.iter().all(|it| it.header("authorization") != Some(&basic(PASSWORD))));
}

#[tokio::test]
async fn its_mirror_is_asked_first_and_passed_over_if_it_lags() {
    let (mut split, mirror) = (Split::new(Auth::None), Registry::start(Auth::None));
    let registries = &mut split.lab.options.registries;
    registries.entry(mirror.host()).or_default().plain_http = true;
    registries.get_mut(&split.signatures.host()).unwrap().mirrors =
        vec![mirror.host().parse().unwrap()];
    split.lab.restart();
    split
        .lab
        .pulls(&split.release("v1", &mirror, SignatureFormat::BundleByTag), &plugin("v1"))
        .await;
    assert_eq!(split.signatures.count(""), 0);
    split
        .lab
        .pulls(&split.release("v2", &split.signatures, SignatureFormat::Legacy), &plugin("v2"))
        .await;
}

#[tokio::test]
async fn its_outage_is_no_verdict_on_the_image_and_no_fault_of_the_images_mirror() {
    let (mut split, mirror) = (Split::new(Auth::None), Registry::start(Auth::None));
    let url = split.release("v1", &split.signatures, SignatureFormat::Legacy);
    split.lab.pulls(&url, &plugin("v1")).await;

    let failed_mirrors = Arc::new(AtomicUsize::new(0));
    let counter = failed_mirrors.clone();
    split.lab.options.observer = Some(Arc::new(move |_, event| {
        counter.fetch_add(matches!(event, Event::MirrorFailed { .. }).into(), Ordering::SeqCst);
    }));
    split.lab.options.registries.entry(mirror.host()).or_default().plain_http = true;
    split.lab.configure(|entry| entry.mirrors = vec![mirror.host().parse().unwrap()]);
    for (name, registry) in ["team/auth:v1", "team/auth:v2"]
        .into_iter()
        .flat_map(|name| [(name, &mirror), (name, &split.lab.registry)])
    {
        registry.push(name, &plugin("next"));
    }
    split.signatures.tamper("/", |_, _, _| Response::new(503, "").with("retry-after", "60"));
    let uncached = split.lab.registry.oci("team/auth:v2");
    split.lab.refuses(&uncached, plain, Code::Unavailable, &["the signature repository"]).await;
    split.lab.expect(&url, always, Stale, &plugin("v1")).await;
    assert_eq!(failed_mirrors.load(Ordering::SeqCst), 0);
}

#[tokio::test]
async fn a_404_for_want_of_a_login_is_not_taken_for_a_missing_signature() {
    let split = Split::new(Auth::AnonymousBearer);
    let url = split.release("v1", &split.signatures, SignatureFormat::Legacy);
    split.signatures.tamper(REPOSITORY, |_, _, answer| match answer.status {
        401 => answer,
        _ => Response::new(404, ""),
    });
    split.lab.write("config.json", "{");
    split.lab.refuses(&url, plain, Code::NotFound, &["config.json is not JSON"]).await;
}

#[tokio::test]
async fn an_export_is_whole_and_its_import_asks_no_repository() {
    for format in SIGNATURE_FORMATS {
        let mut split = Split::new(Auth::None);
        let url = split.release("v1", &split.signatures, format);
        let (lab, archive) = (&split.lab, split.lab.write("export.tar", ""));
        let file = fs::File::create(&archive).unwrap();
        let mut export = Export::new(lab.fetcher.clone(), file, lab.dir.path().into()).unwrap();
        let exported = export.add(&Request::new(url.parse().unwrap())).await.unwrap();
        assert_eq!((exported.signatures, exported.gaps), (1, Vec::new()));
        export.finish().await.unwrap();

        fs::remove_dir_all(lab.dir.path().join("cache")).unwrap();
        split.lab.restart();
        split.signatures.take_requests();
        let image = Layout::open(&archive).unwrap().images(None).unwrap().remove(0).unwrap();
        split.lab.fetcher.import(&image, None).await.unwrap();
        let answer = split.lab.expect(&url, plain, Hit, &plugin("v1")).await;
        assert_eq!((answer.signature_check.signers.len(), split.signatures.count("")), (1, 0));
    }
}
