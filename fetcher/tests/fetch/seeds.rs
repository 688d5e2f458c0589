use larder_fetcher::{Outcome::*, Plan};
use larder_testkit::{
    damage, digest,
    server::Response,
    sha256,
    signing::{Key, SignatureFormat},
    wasm::plugin,
};

use crate::*;

impl Lab {
    /// Makes a seed of the cache, behind one that does not exist.
    fn sow(&mut self) -> PathBuf {
        let [cache, absent, seed] =
            ["cache", "absent", "seed"].map(|name| self.dir.path().join(name));
        fs::rename(cache, &seed).unwrap();
        self.options.seed_dirs = vec![absent, seed.clone()];
        self.restart();
        seed
    }
}

#[tokio::test]
async fn a_seeded_module_is_copied_with_its_signature_and_the_policy_still_holds() {
    let (mut lab, key) = (Lab::new(), Key::ecdsa());
    lab.trust(&[&key]);
    let urls = ["v1", "latest"].map(|tag| {
        let url = lab.registry.push(&format!("team/auth:{tag}"), &plugin(tag));
        key.sign(&lab.registry, &format!("team/auth:{tag}"), SignatureFormat::Legacy);
        url
    });
    lab.pulls(&urls[0], &plugin("v1")).await;
    lab.pulls(&urls[1], &plugin("latest")).await;
    let seed = lab.sow();
    let stamps = || {
        files(&seed).iter().map(|it| it.metadata().unwrap().modified().unwrap()).collect::<Vec<_>>()
    };
    let before = stamps();

    let plan = lab.fetcher.plan(&Request::new(urls[0].parse().unwrap())).await.unwrap();
    assert!(matches!(plan, Plan::Hit(_)) && lab.contents().is_empty());
    lab.registry.tamper("/", |_, _, _| Response::new(503, "").with("retry-after", "60"));
    let answer = lab.expect(&urls[0], plain, Hit, &plugin("v1")).await;
    assert!(answer.module.path.starts_with(lab.dir.path().join("cache")));
    lab.expect(&urls[1], plain, Stale, &plugin("latest")).await;
    assert_eq!(stamps(), before);

    lab.options.seed_dirs.clear();
    lab.restart();
    assert_eq!(
        lab.expect(&urls[0], never, Hit, &plugin("v1")).await.signature_check,
        answer.signature_check
    );
}

#[tokio::test]
async fn a_seed_never_sets_a_tag_back() {
    let mut lab = Lab::new();
    let url = lab.registry.push("auth:v1", &plugin("old"));
    let old = lab.pulls(&url, &plugin("old")).await.manifest.unwrap();
    lab.sow();
    lab.registry.push("auth:v1", &plugin("new"));
    let new = lab.expect(&url, always, Pulled, &plugin("new")).await;
    let cache = lab.dir.path().join("cache/v1");
    fs::remove_file(cache.join(format!("modules/{}.wasm", sha256(plugin("old"))))).unwrap();
    lab.expect(&url, pinned(old, Policy::Never), Hit, &plugin("old")).await;
    damage(&new.module.path);
    lab.pulls(&url, &plugin("new")).await;
}

#[tokio::test]
async fn a_seeded_module_that_fails_a_check_is_passed_over() {
    type Spoil = fn(&mut Lab, PathBuf);
    let spoilers: [(Spoil, _); 4] = [
        (|_, module| damage(module), Code::NotCached),
        (
            |lab, _| lab.fetcher.deny(&[digest(plugin("seeded")).parse().unwrap()]),
            Code::UntrustedModule,
        ),
        (|lab, _| lab.trust(&[&Key::ecdsa()]), Code::UntrustedModule),
        (
            |lab, _| {
                let check = |path: &std::path::Path| {
                    Ok((fs::read(path)? == plugin("seeded")).then(String::new))
                };
                lab.options.admission = Some(std::sync::Arc::new(check));
                lab.restart();
            },
            Code::IncompatibleModule,
        ),
    ];
    for (spoil, code) in spoilers {
        let mut lab = Lab::new();
        let url = lab.registry.push("team/auth:v1", &plugin("seeded"));
        lab.pulls(&url, &plugin("seeded")).await;
        let module = lab.sow().join(format!("v1/modules/{}.wasm", sha256(plugin("seeded"))));
        spoil(&mut lab, module);
        lab.refuses(&url, never, code, &[]).await;
        lab.registry.push("team/auth:v1", &plugin("fresh"));
        if lab.rules.is_empty() {
            lab.pulls(&url, &plugin("fresh")).await;
        }
    }
}

#[tokio::test]
async fn the_signatures_of_the_cache_and_of_a_seed_count_together() {
    let (mut lab, old, new) = (Lab::new(), Key::ecdsa(), Key::ecdsa());
    let url = lab.registry.push("team/auth:v1", &plugin("one"));
    old.sign(&lab.registry, "team/auth:v1", SignatureFormat::Legacy);
    lab.trust(&[&old]);
    lab.pulls(&url, &plugin("one")).await;
    let seeds = vec![lab.sow()];

    lab.options.seed_dirs.clear();
    let tag = lab.registry.digest_of("team/auth:v1").replace(':', "-");
    lab.registry.push_image(&format!("team/auth:{tag}.sig"), &[]);
    new.sign(&lab.registry, "team/auth:v1", SignatureFormat::Legacy);
    lab.trust(&[&new]);
    let module = lab.pulls(&url, &plugin("one")).await.module;
    lab.options.seed_dirs = seeds;
    for key in [&old, &new, &new] {
        lab.trust(&[key]);
        lab.expect(&url, never, Hit, &plugin("one")).await;
        fs::remove_file(&module.path).unwrap();
    }
}
