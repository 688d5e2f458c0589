//! Uses the crates without the sidecar: pulls from a password-protected
//! registry into a cache, and then reads that cache on its own.

use larder_cache::{Limits, Store};
use larder_credentials::DockerConfig;
use larder_fetcher::{Code, Fetcher, Options, Outcome, Request};
use larder_testkit::{
    PASSWORD, docker_config,
    registry::{Auth, Registry},
    wasm,
};

fn main() -> anyhow::Result<()> {
    // These stand in for your registry and your `docker login`.
    let registry = Registry::start(Auth::Bearer);
    let url = registry.push("team/auth:v1", &wasm::plugin("v1"));
    let dir = tempfile::tempdir()?;
    let logins = dir.path().join("config.json");
    std::fs::write(&logins, docker_config(&registry.host(), PASSWORD))?;

    let mut limits = Limits::default();
    limits.max_cache_size = 64 << 20;
    let store = Store::open(dir.path().join("cache"), limits)?;

    let mut options = Options::default();
    options.docker_config = DockerConfig::file(logins);
    options.registries.entry(registry.host()).or_default().plain_http = true;
    let fetcher = Fetcher::new(store.clone(), options);

    tokio::runtime::Runtime::new()?.block_on(pull(&fetcher, &url))?;

    for listing in store.list()? {
        println!("cached: {} ({} bytes)", listing.module.digest, listing.module.size);
    }
    Ok(())
}

async fn pull(fetcher: &Fetcher, url: &str) -> anyhow::Result<()> {
    let mut request = Request::new(url.parse()?);
    for expected in [Outcome::Pulled, Outcome::Hit] {
        let answer = fetcher.fetch(&request).await?;
        println!("{}: {}", answer.outcome, answer.module.path.display());
        assert_eq!(answer.outcome, expected);
    }

    request.pin = Some("0".repeat(64).parse()?);
    let refusal = fetcher.fetch(&request).await.expect_err("the pin is wrong");
    println!("with a wrong pin: {}: {refusal}", refusal.code());
    assert_eq!(refusal.code(), Code::ChecksumMismatch);
    Ok(())
}
