//! Seed directories, which are read-only caches that modules are copied from.

use larder_fetcher::{Outcome::*, Plan};
use larder_testkit::{
    damage, digest,
    server::Response,
    sha256,
    signing::{Key, SignatureFormat},
    wasm::plugin,
};

use crate::*;

impl TestEnv {
    /// Moves the cache to a seed directory, and restarts with an empty cache. A missing directory
    /// comes first in `seed_dirs`. Returns the seed directory.
    fn move_cache_to_seed(&mut self) -> PathBuf {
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
    let (mut env, key) = (TestEnv::new(), Key::ecdsa());
    env.trust(&[&key]);
    let urls = ["v1", "latest"].map(|tag| {
        let url = env.registry.push(&format!("team/auth:{tag}"), &plugin(tag));
        key.sign(&env.registry, &format!("team/auth:{tag}"), SignatureFormat::Legacy);
        url
    });
    env.assert_pulled(&urls[0], &plugin("v1")).await;
    env.assert_pulled(&urls[1], &plugin("latest")).await;
    let seed = env.move_cache_to_seed();
    let stamps = || {
        files(&seed).iter().map(|it| it.metadata().unwrap().modified().unwrap()).collect::<Vec<_>>()
    };
    let before = stamps();

    let plan = env.fetcher.plan(&Request::new(urls[0].parse().unwrap())).await.unwrap();
    assert!(matches!(plan, Plan::Hit(_)) && env.cache_contents().is_empty());
    env.registry.tamper("/", |_, _, _| Response::new(503, "").with("retry-after", "60"));
    let answer = env.assert_outcome(&urls[0], defaults, Hit, &plugin("v1")).await;
    assert!(answer.module.path.starts_with(env.dir.path().join("cache")));
    env.assert_outcome(&urls[1], defaults, Stale, &plugin("latest")).await;
    assert_eq!(stamps(), before);

    env.options.seed_dirs.clear();
    env.restart();
    assert_eq!(
        env.assert_outcome(&urls[0], never, Hit, &plugin("v1")).await.signature_check,
        answer.signature_check
    );
}

#[tokio::test]
async fn a_seed_never_reverts_a_tag_to_an_older_module() {
    let mut env = TestEnv::new();
    let url = env.registry.push("auth:v1", &plugin("old"));
    let old = env.assert_pulled(&url, &plugin("old")).await.manifest.unwrap();
    env.move_cache_to_seed();
    env.registry.push("auth:v1", &plugin("new"));
    let new = env.assert_outcome(&url, always, Pulled, &plugin("new")).await;
    let cache = env.dir.path().join("cache/v1");
    fs::remove_file(cache.join(format!("modules/{}.wasm", sha256(plugin("old"))))).unwrap();
    env.assert_outcome(&url, pinned(old, Policy::Never), Hit, &plugin("old")).await;
    damage(&new.module.path);
    env.assert_pulled(&url, &plugin("new")).await;
}

#[tokio::test]
async fn a_seeded_module_that_fails_a_check_is_skipped() {
    type Breakage = fn(&mut TestEnv, PathBuf);
    let breakages: [(Breakage, _); 4] = [
        (|_, module| damage(module), Code::NotCached),
        (
            |env, _| env.fetcher.deny(&[digest(plugin("seeded")).parse().unwrap()]),
            Code::UntrustedModule,
        ),
        (|env, _| env.trust(&[&Key::ecdsa()]), Code::UntrustedModule),
        (
            |env, _| {
                let check = |path: &std::path::Path| {
                    Ok((fs::read(path)? == plugin("seeded")).then(String::new))
                };
                env.options.admission = Some(std::sync::Arc::new(check));
                env.restart();
            },
            Code::IncompatibleModule,
        ),
    ];
    for (spoil, code) in breakages {
        let mut env = TestEnv::new();
        let url = env.registry.push("team/auth:v1", &plugin("seeded"));
        env.assert_pulled(&url, &plugin("seeded")).await;
        let module =
            env.move_cache_to_seed().join(format!("v1/modules/{}.wasm", sha256(plugin("seeded"))));
        spoil(&mut env, module);
        env.assert_fails(&url, never, code, &[]).await;
        env.registry.push("team/auth:v1", &plugin("fresh"));
        if env.rules.is_empty() {
            env.assert_pulled(&url, &plugin("fresh")).await;
        }
    }
}

#[tokio::test]
async fn the_signatures_of_the_cache_and_of_a_seed_count_together() {
    let (mut env, old, new) = (TestEnv::new(), Key::ecdsa(), Key::ecdsa());
    let url = env.registry.push("team/auth:v1", &plugin("one"));
    old.sign(&env.registry, "team/auth:v1", SignatureFormat::Legacy);
    env.trust(&[&old]);
    env.assert_pulled(&url, &plugin("one")).await;
    let seeds = vec![env.move_cache_to_seed()];

    env.options.seed_dirs.clear();
    let tag = env.registry.digest_of("team/auth:v1").replace(':', "-");
    env.registry.push_image(&format!("team/auth:{tag}.sig"), &[]);
    new.sign(&env.registry, "team/auth:v1", SignatureFormat::Legacy);
    env.trust(&[&new]);
    let module = env.assert_pulled(&url, &plugin("one")).await.module;
    env.options.seed_dirs = seeds;
    for key in [&old, &new, &new] {
        env.trust(&[key]);
        env.assert_outcome(&url, never, Hit, &plugin("one")).await;
        fs::remove_file(&module.path).unwrap();
    }
}
