use larder_fetcher::{Outcome::*, SignatureRule};
use larder_testkit::{
    digest,
    registry::WASM,
    server::Response,
    signing::{BUNDLE, Key, SIGNATURE_FORMATS, SignatureFormat, bundle},
    wasm::plugin,
};
use serde_json::json;

use crate::*;

impl Lab {
    /// A rule for the registry's `team/*`, whose file holds these keys.
    pub(crate) fn rule(&self, file: &str, keys: &[&Key]) -> SignatureRule {
        let pattern = format!("{}/team/*", self.registry.host());
        let mut rule = SignatureRule::new(pattern.parse().unwrap());
        rule.keys = vec![self.write(file, keys.iter().map(|key| key.pem()).collect::<String>())];
        rule
    }

    pub(crate) fn trust(&mut self, keys: &[&Key]) {
        self.rules = vec![self.rule("cosign.pub", keys)];
        self.restart();
    }

    pub(crate) async fn distrusts(&self, url: &str, words: &[&str]) {
        self.refuses(url, plain, Code::UntrustedModule, words).await;
    }
}

#[tokio::test]
async fn each_kind_of_key_in_each_layout_and_the_evidence_outlasts_the_registry() {
    let schemes = "p256-sha256 p384-sha384 p521-sha256 p521-sha512 ed25519 \
        rsa-sha256 rsa-sha384 rsa-sha512 pss-sha256 pss-sha384 pss-sha512";
    let keys: Vec<_> = schemes.split(' ').map(Key::new).collect();
    let mut lab = Lab::with(Registry::start(Auth::Bearer), |_| {});
    lab.trust(&keys.iter().collect::<Vec<_>>());
    let mut pulled = Vec::new();
    for (key, format) in keys.iter().flat_map(|key| SIGNATURE_FORMATS.map(|format| (key, format))) {
        let name = format!("team/auth:v{}", pulled.len());
        let url = lab.registry.push(&name, &plugin(&name));
        key.sign(&lab.registry, &name, format);
        let signers = lab.pulls(&url, &plugin(&name)).await.signature_check.signers;
        assert!(
            matches!(&signers[..], [key] if key.starts_with("key cosign.pub (")),
            "{signers:?}"
        );
        pulled.push((url, name, signers));
    }
    lab.restart();
    lab.requests();
    for (url, name, signers) in &pulled {
        assert_eq!(
            lab.expect(url, plain, Hit, &plugin(name)).await.signature_check.signers,
            *signers
        );
    }
    assert_eq!(lab.requests(), 0);
    for (url, name, _) in &pulled[..2] {
        lab.requests();
        lab.expect(url, always, Revalidated, &plugin(name)).await;
    }
    assert_eq!(lab.requests(), 1);

    for scheme in ["p521-sha256", "p521-sha512", "rsa-sha512"] {
        let name = format!("team/auth:{scheme}");
        let url = lab.registry.push(&name, &plugin(&name));
        Key::new(scheme).sign(&lab.registry, &name, SignatureFormat::Legacy);
        lab.distrusts(&url, &["signed with another key"]).await;
    }
}

#[tokio::test]
async fn each_refusal_has_its_reason_and_comes_before_any_download() {
    let (mut lab, ours, theirs) = (Lab::new(), Key::ecdsa(), Key::ecdsa());
    lab.trust(&[&ours]);
    let mut count = 0..;
    let mut refuses = async |words: &str, sign: &dyn Fn(&Registry, &str)| {
        let name = format!("team/auth:v{}", count.next().unwrap());
        let url = lab.registry.push(&name, &plugin(&name));
        sign(&lab.registry, &name);
        lab.distrusts(&url, &[words]).await;
        assert_eq!(lab.registry.count(&digest(plugin(&name))), 0);
    };
    refuses("there is no signature on sha256:", &|_, _| {}).await;
    for format in SIGNATURE_FORMATS {
        refuses("signed with another key", &|registry, name| theirs.sign(registry, name, format))
            .await;
        let copied = format!("copied from another image: it names {}", digest("other"));
        refuses(&copied, &|registry, name| {
            ours.attach_signature_for(registry, name, format, &digest("other"))
        })
        .await;
        refuses("copied from", &|registry, name| {
            ours.attach_signature_for(registry, name, format, &digest(plugin(name)))
        })
        .await;
    }
    refuses("an attestation (https://scan.example/v1)", &|registry, name| {
        let envelope = ours.envelope(&registry.digest_of(name), "https://scan.example/v1");
        registry.attach(
            name,
            SignatureFormat::BundleByApi,
            &bundle(json!({"publicKey": {}}), envelope),
        );
    })
    .await;
    for (words, kind) in [
        ("a Notation signature", "application/vnd.cncf.notary.signature"),
        ("a Sigstore bundle that cannot be read", BUNDLE),
        ("there is no signature", "application/spdx+json"),
    ] {
        for format in [SignatureFormat::BundleByTag, SignatureFormat::BundleByApi] {
            refuses(words, &|registry, name| registry.add_referrer(name, format, kind, b"{}"))
                .await;
        }
    }
}

#[tokio::test]
async fn a_good_signature_counts_among_bad_ones_on_the_index_or_on_the_manifest() {
    let (mut lab, ours, theirs) = (Lab::new(), Key::ecdsa(), Key::ecdsa());
    lab.trust(&[&ours]);
    for (format, signed) in
        SIGNATURE_FORMATS.into_iter().flat_map(|format| ["index", "image"].map(|it| (format, it)))
    {
        let (repository, registry) =
            (format!("team/{format:?}-{signed}").to_lowercase(), &lab.registry);
        let module = plugin(&repository);
        let image =
            registry.push_image(&format!("{repository}:image"), &[registry.blob(WASM, &module)]);
        registry.push_index(&format!("{repository}:index"), &[image]);
        let name = format!("{repository}:{signed}");
        [&theirs, &ours, &theirs].iter().for_each(|key| key.sign(registry, &name, format));
        registry.add_referrer(&name, format, BUNDLE, b"\xff broken");
        let answer = lab.pulls(&registry.oci(&format!("{repository}:index")), &module).await;

        // As with an empty cache, the index does not vouch for a URL that passes it by.
        let inner = registry.oci(&format!("{repository}@{}", answer.manifest.unwrap()));
        assert_eq!(lab.fetch(&inner, never).await.is_ok(), signed == "image");
    }
}

#[tokio::test]
async fn a_registry_that_fails_to_show_signatures_is_unavailable() {
    let (mut lab, key) = (Lab::new(), Key::ecdsa());
    lab.trust(&[&key]);
    let busy = || Response::new(503, "").with("retry-after", "60");
    for (format, part, failure) in [
        (SignatureFormat::Legacy, ".sig", busy()),
        (SignatureFormat::Legacy, ".sig", Response::new(200, LOGIN_PAGE)),
        (SignatureFormat::Legacy, "/blobs/", busy()),
        (SignatureFormat::BundleByApi, "/referrers/", busy()),
        (SignatureFormat::BundleByTag, "/manifests/sha256:", busy()),
    ] {
        let name = format!("team/auth:v{}", fastrand::u64(..));
        let url = lab.registry.push(&name, &plugin(&name));
        key.sign(&lab.registry, &name, format);
        lab.registry.tamper(part, move |_, _, _| failure.clone());
        lab.refuses(&url, plain, Code::Unavailable, &["looking for signatures"]).await;
    }
    let url = lab.registry.push("team/auth:bundle", &plugin("bundle"));
    key.sign(&lab.registry, "team/auth:bundle", SignatureFormat::BundleByTag);
    lab.registry.tamper(".sig", |_, _, _| Response::new(403, ""));
    lab.pulls(&url, &plugin("bundle")).await;
    // Registries without the referrers API say so in many ways.
    for status in [400, 401, 403, 405, 503] {
        let name = format!("team/auth:v{status}");
        let url = lab.registry.push(&name, &plugin(&name));
        key.sign(&lab.registry, &name, SignatureFormat::BundleByTag);
        lab.registry.tamper("/referrers/", move |_, _, _| {
            Response::new(status, "").with("retry-after", "60")
        });
        lab.pulls(&url, &plugin(&name)).await;
    }
}

#[tokio::test]
async fn referrers_are_followed_across_pages_and_only_likely_ones_are_read() {
    let (mut lab, key) = (Lab::new(), Key::ecdsa());
    lab.trust(&[&key]);
    let url = lab.registry.push("team/auth:v1", &plugin("one"));
    key.sign(&lab.registry, "team/auth:v1", SignatureFormat::BundleByApi);
    lab.registry.tamper("/referrers/", |_, request, last| {
        let report =
            |n: u32| json!({"digest": digest(n.to_string()), "artifactType": "text/plain"});
        match request.parameter("page") {
            Some("2") => last,
            _ => Response::new(
                200,
                json!({"manifests": (0..500).map(report).collect::<Vec<_>>()}).to_string(),
            )
            .with("link", "<https://elsewhere.invalid/v2/x?page=2>; rel=\"next\""),
        }
    });
    lab.pulls(&url, &plugin("one")).await;
    assert_eq!(lab.requests(), 7);
}

/// A signed image whose referrers have empty pages, until `last` answers for page `pages`.
fn paged(pages: usize, last: impl Fn(Response) -> Response + Send + 'static) -> (Lab, String) {
    let (mut lab, key) = (Lab::new(), Key::ecdsa());
    lab.trust(&[&key]);
    let url = lab.registry.push("team/auth:v1", &plugin("one"));
    key.sign(&lab.registry, "team/auth:v1", SignatureFormat::BundleByApi);
    lab.registry.tamper("/referrers/", move |_, request, listing| {
        match request.parameter("page").map_or(1, |page| page.parse().unwrap()) {
            page if page == pages => last(listing),
            page => Response::new(200, r#"{"manifests": []}"#)
                .with("link", &format!("<?page=1>; rel=first, <?page={}>; rel=next", page + 1)),
        }
    });
    (lab, url)
}

#[tokio::test]
async fn a_signature_on_the_last_page_is_found_and_one_page_more_is_an_error() {
    let (lab, url) = paged(1000, |listing| listing);
    lab.pulls(&url, &plugin("one")).await;
    let (lab, url) = paged(1001, |listing| listing);
    lab.refuses(&url, plain, Code::TooLarge, &["referrers", "limit of 1000 pages"]).await;
    // What lies beyond the limit does not matter once a signature will do.
    let (lab, url) = paged(2, |listing| listing.with("link", "<?page=3>; rel=next"));
    lab.pulls(&url, &plugin("one")).await;
}

#[tokio::test]
async fn a_list_of_referrers_that_breaks_off_is_not_taken_for_a_missing_signature() {
    let linking = |link| Response::new(200, "{}").with("link", link);
    for (page, answer, code, words) in [
        (3, Response::new(403, ""), Code::AccessDenied, "page 3 of the referrers"),
        (3, Response::new(404, ""), Code::NotFound, "page 3 of the referrers"),
        (3, Response::new(200, LOGIN_PAGE), Code::Unavailable, "login page"),
        (3, linking("<?page=2>; rel=next"), Code::Unavailable, "an earlier page"),
        (1, linking("</v2/team/auth/more>; rel=next"), Code::Unavailable, "has no query"),
        (1, Response::new(200, vec![b' '; 5 << 20]), Code::TooLarge, "page 1 of the referrers"),
    ] {
        let (lab, url) = paged(page, move |_| answer.clone());
        lab.refuses(&url, plain, code, &[words]).await;
    }
}

#[tokio::test]
async fn hundreds_of_reports_do_not_crowd_out_the_signature() {
    let (mut lab, key) = (Lab::new(), Key::ecdsa());
    lab.trust(&[&key]);
    let url = lab.registry.push("team/auth:v1", &plugin("one"));
    key.sign(&lab.registry, "team/auth:v1", SignatureFormat::BundleByTag);
    for day in 0..200 {
        lab.registry.add_referrer(
            "team/auth:v1",
            SignatureFormat::BundleByTag,
            "application/sarif+json",
            &[day],
        );
    }
    lab.pulls(&url, &plugin("one")).await;
}

#[tokio::test]
async fn a_mirror_serves_signatures_and_one_without_them_is_passed_over() {
    let (mut lab, key, mirror) = (Lab::new(), Key::ecdsa(), Registry::start(Auth::None));
    lab.options.registries.entry(mirror.host()).or_default().plain_http = true;
    lab.configure(|entry| entry.mirrors = vec![mirror.host().parse().unwrap()]);
    lab.trust(&[&key]);
    mirror.push("team/auth:v1", &plugin("one"));
    key.sign(&mirror, "team/auth:v1", SignatureFormat::BundleByApi);
    lab.pulls(&lab.registry.oci("team/auth:v1"), &plugin("one")).await;
    assert_eq!(lab.requests(), 0);

    let (url, second) = (lab.registry.push("team/auth:v1", &plugin("one")), Key::ecdsa());
    second.sign(&lab.registry, "team/auth:v1", SignatureFormat::Legacy);
    lab.trust(&[&key, &second]);
    let image = [mirror.digest_of("team/auth:v1").parse().unwrap()];
    let sought = lab.fetcher.fetch_signatures(&Request::new(url.parse().unwrap()), &image).await;
    assert_eq!(sought.unwrap().signers.len(), 2);

    mirror.push("team/auth:v2", &plugin("planted"));
    let url = lab.registry.push("team/auth:v2", &plugin("two"));
    key.sign(&lab.registry, "team/auth:v2", SignatureFormat::Legacy);
    lab.pulls(&url, &plugin("two")).await;
}

#[tokio::test]
async fn a_new_rule_covers_the_cache_and_looks_for_the_signatures_of_what_is_there() {
    let (mut lab, key) = (Lab::new(), Key::ecdsa());
    let url = lab.registry.push("team/auth:v1", &plugin("one"));
    let module = lab.pulls(&url, &plugin("one")).await.module.digest;
    lab.fetcher.module(module).await.unwrap();
    lab.fetcher.require(&[lab.rule("cosign.pub", &[&key])]).unwrap();

    lab.distrusts(&url, &["there is no signature"]).await;
    for policy in [Policy::Never, Policy::IfNotPresent, Policy::Always] {
        lab.refuses(&url, pinned(module, policy), Code::UntrustedModule, &[]).await;
    }
    assert_eq!(lab.fetcher.module(module).await.unwrap_err().code(), Code::UntrustedModule);
    lab.registry.tamper("/", |_, _, _| Response::new(503, "").with("retry-after", "60"));
    lab.refuses(&url, always, Code::Unavailable, &[]).await;

    lab.registry.stop_tampering();
    key.sign(&lab.registry, "team/auth:v1", SignatureFormat::Legacy);
    lab.registry.push("team/auth:v1", &plugin("two"));
    key.sign(&lab.registry, "team/auth:v1", SignatureFormat::Legacy);
    lab.trust(&[&key]);
    lab.expect(&url, plain, Revalidated, &plugin("one")).await;
    lab.fetcher.module(module).await.unwrap();

    lab.registry.push("team/auth:v1", &plugin("unsigned"));
    lab.refuses(&url, always, Code::UntrustedModule, &["no signature"]).await;
    lab.expect(&url, plain, Hit, &plugin("one")).await;
}

#[tokio::test]
async fn a_key_file_is_followed_and_a_useless_one_vouches_for_nothing() {
    let (mut lab, old, new) = (Lab::new(), Key::ecdsa(), Key::ed25519());
    lab.trust(&[&old]);
    let url = lab.registry.push("team/auth:v1", &plugin("one"));
    [&old, &new]
        .iter()
        .for_each(|key| key.sign(&lab.registry, "team/auth:v1", SignatureFormat::BundleByTag));
    let first = lab.pulls(&url, &plugin("one")).await;
    let rewrite = |contents: String| {
        let edition = lab.fetcher.signature_generation();
        lab.write("cosign.pub", contents);
        larder_testkit::eventually("a reload", || {
            (lab.fetcher.signature_generation() > edition).then_some(())
        });
    };

    rewrite(format!("\u{feff}  {}", new.pem().replace('\n', " \r\n  ")));
    assert_ne!(
        lab.expect(&url, never, Hit, &plugin("one")).await.signature_check,
        first.signature_check
    );
    lab.fetcher.module(first.module.digest).await.unwrap();
    for (contents, words) in [(Key::ecdsa().pem(), "another key"), (String::new(), "holds no PEM")]
    {
        rewrite(contents);
        lab.refuses(&url, never, Code::UntrustedModule, &[words]).await;
        assert!(lab.fetcher.module(first.module.digest).await.is_err());
    }
    rewrite(old.pem());
    lab.expect(&url, never, Hit, &plugin("one")).await;

    let mut rule = lab.rule("private.key", &[]);
    rule.keys = vec![lab.write("private.key", "-----BEGIN ENCRYPTED SIGSTORE PRIVATE KEY-----")];
    assert!(lab.fetcher.require(&[rule]).unwrap_err().to_string().contains("a private key"));
    lab.expect(&url, never, Hit, &plugin("one")).await;
}

#[tokio::test]
async fn every_matching_rule_must_hold_unless_it_only_warns() {
    let (mut lab, builder, reviewer) = (Lab::new(), Key::ecdsa(), Key::ecdsa());
    lab.rules = vec![lab.rule("builder.pub", &[&builder]), lab.rule("reviewer.pub", &[&reviewer])];
    lab.restart();
    let url = lab.registry.push("team/auth:v1", &plugin("one"));
    builder.sign(&lab.registry, "team/auth:v1", SignatureFormat::Legacy);
    lab.distrusts(&url, &["another key"]).await;
    lab.pulls(&lab.registry.push("other/auth:v1", &plugin("free")), &plugin("free")).await;

    lab.rules[1].only_warns = true;
    lab.restart();
    let signature_check = lab.pulls(&url, &plugin("one")).await.signature_check;
    assert_eq!(
        (signature_check.signers.len(), signature_check.warning.unwrap().code()),
        (1, Code::UntrustedModule)
    );
    lab.requests();
    assert!(lab.expect(&url, plain, Hit, &plugin("one")).await.signature_check.warning.is_some());
    assert_eq!(lab.requests(), 0);
    reviewer.sign(&lab.registry, "team/auth:v1", SignatureFormat::Legacy);
    let signature_check =
        lab.expect(&url, always, Revalidated, &plugin("one")).await.signature_check;
    assert_eq!((signature_check.signers.len(), signature_check.warning), (2, None));
}

#[test]
fn no_other_spelling_escapes_a_rule() {
    let (lab, key) = (Lab::new(), Key::ecdsa());
    let is_covered = |pattern: &str, url: &str| {
        let mut rule = lab.rule("cosign.pub", &[&key]);
        rule.pattern = pattern.parse().unwrap();
        lab.fetcher.require(&[rule]).unwrap();
        lab.fetcher.verify_signatures(&url.parse().unwrap(), &[]).is_err()
    };
    let blob = format!("https://registry.example/v2/team/auth/blobs/{}", digest(""));
    for url in [
        "registry.example/team/auth",
        "OCI://Registry.Example.:443/team/auth:v1",
        "registry.example:0443/team/auth",
        "registry.example:80/team/auth",
        "https://user:secret@registry.example/team/auth?query",
        "http://registry.example:443/%74eam/AUTH",
        "https://registry.example//team;x/./auth/",
        "https://registry.example/team%2Fauth",
        "https://registry.example/team%5Cauth",
        "https://registry.example/other/..%2Fteam/auth",
        &blob,
    ] {
        for pattern in ["registry.example/team/*", "oci://Registry.Example:443/Team/auth", "*"] {
            assert!(is_covered(pattern, url), "{pattern} {url}");
        }
    }
    for url in [
        "auth",
        "index.docker.io/library/auth",
        "registry-1.docker.io:443/library/auth",
        "registry.hub.docker.com/library/auth",
    ] {
        assert!(
            ["docker.io/library/*", "docker.io/auth"].iter().all(|it| is_covered(it, url)),
            "{url}"
        );
    }
    assert!(is_covered("team/*", "team/auth") && is_covered("/opt/*", "file:////opt//a.wasm"));
    for url in ["registry.example/teams/auth", "registry.example:5000/team/auth", "file:///team/a"]
    {
        assert!(!is_covered("registry.example/team/*", url), "{url}");
    }
}

#[tokio::test]
async fn a_source_that_cannot_carry_signatures_is_refused_with_no_request() {
    let (mut lab, key) = (Lab::new(), Key::ecdsa());
    let file = format!("file://{}", lab.write("plugin.wasm", plugin("one")).display());
    lab.pulls(&file, &plugin("one")).await;
    lab.trust(&[&key]);
    lab.rules[0].pattern = "*".parse().unwrap();
    lab.restart();
    for url in [file, lab.registry.url("/team/plugin.wasm")] {
        lab.distrusts(&url, &["cannot carry signatures"]).await;
    }
    assert_eq!(lab.requests(), 0);
}
