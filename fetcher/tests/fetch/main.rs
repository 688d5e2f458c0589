//! Tests the fetcher against registries and web servers that run inside the test process.

mod cache;
mod concurrency;
mod credentials;
mod formats;
mod network;
mod signatures;

use std::{fs, path::PathBuf, time::Duration};

use larder_cache::{Limits, Store};
use larder_credentials::DockerConfig;
use larder_fetcher::{
    Answer, Code, Error, Fetcher, Options, Outcome, Policy, RegistryOptions, Request, SignatureRule,
};
use larder_testkit::{
    PASSWORD, docker_config, files,
    registry::{Auth, Registry},
    secrets::{Keys, mount},
};
use tempfile::TempDir;

/// A fetcher with an empty cache, logged in to a registry of its own.
struct TestEnv {
    registry: Registry,
    fetcher: Fetcher,
    options: Options,
    rules: Vec<SignatureRule>,
    dir: TempDir,
}

const MAX_MODULE_SIZE: usize = 4 << 20;

impl TestEnv {
    fn new() -> Self {
        Self::with(Registry::start(Auth::None), |_| {})
    }

    fn with(registry: Registry, adjust: impl FnOnce(&mut Options)) -> Self {
        let dir = TempDir::new().unwrap();
        let mut options = Options::default();
        options.registries.entry(registry.host()).or_default().plain_http =
            registry.url("").starts_with("http:");
        options.docker_config = DockerConfig::file(dir.path().join("config.json"));
        adjust(&mut options);
        let env =
            Self { registry, fetcher: fetcher(&dir, &options), options, rules: Vec::new(), dir };
        env.write("config.json", docker_config(&env.registry.host(), PASSWORD));
        env
    }

    /// Replaces the fetcher with a new one that has the current `options` and `rules`. Only what is
    /// on disk survives, as after a restart of the process.
    fn restart(&mut self) {
        self.fetcher = fetcher(&self.dir, &self.options);
        self.fetcher.require(&self.rules).unwrap();
    }

    /// Changes the options for the test's registry, and restarts the fetcher.
    fn configure_registry(&mut self, adjust: impl FnOnce(&mut RegistryOptions)) {
        adjust(self.options.registries.entry(self.registry.host()).or_default());
        self.restart();
    }

    /// Writes Secrets as a kubelet mounts them, starts watching them, and restarts the fetcher.
    fn mount(&mut self, secrets: &[(&str, Keys)]) {
        let mut sources = larder_credentials::Sources::default();
        sources.dir = Some(self.dir.path().join("secrets"));
        secrets
            .iter()
            .for_each(|(name, keys)| mount(&self.dir.path().join("secrets").join(name), keys));
        self.options.secrets = larder_credentials::Secrets::new(sources);
        tokio::spawn(self.options.secrets.run());
        self.restart();
    }

    /// Updates a mounted Secret, and waits until that is noticed.
    async fn update_secret(&self, name: &str, keys: Keys) {
        let mut subscription = self.options.secrets.follow(name);
        mount(&self.dir.path().join("secrets").join(name), &keys);
        subscription.changed().await;
    }

    /// Writes a file in the test's directory, and returns its path.
    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.dir.path().join(name), contents).unwrap();
        self.dir.path().join(name)
    }

    async fn fetch(&self, url: &str, adjust: impl FnOnce(&mut Request)) -> Result<Answer, Error> {
        let mut request = Request::new(url.parse()?);
        adjust(&mut request);
        self.fetcher.fetch(&request).await
    }

    /// Fetches, and checks the outcome and the bytes on disk.
    async fn assert_outcome(
        &self,
        url: &str,
        adjust: impl FnOnce(&mut Request),
        outcome: Outcome,
        bytes: &[u8],
    ) -> Answer {
        let answer = self.fetch(url, adjust).await.unwrap_or_else(|error| panic!("{url}: {error}"));
        assert_eq!(answer.outcome, outcome, "{url}");
        assert!(fs::read(&answer.module.path).unwrap() == bytes, "{url}: other bytes");
        answer
    }

    /// Fetches with the default policy, and checks that `bytes` were pulled from the source.
    async fn assert_pulled(&self, url: &str, bytes: &[u8]) -> Answer {
        self.assert_outcome(url, |_| {}, Outcome::Pulled, bytes).await
    }

    /// Fetches, and checks that this fails with `code`, that the message contains all `words`, and
    /// that the cache is unchanged. Returns the message.
    async fn assert_fails(
        &self,
        url: &str,
        adjust: impl FnOnce(&mut Request),
        code: Code,
        words: &[&str],
    ) -> String {
        let before = self.cache_contents();
        let error = self.fetch(url, adjust).await.expect_err(url);
        assert_eq!(error.code(), code, "{url}: {error}");
        assert!(
            words.iter().all(|word| error.to_string().contains(word)),
            "{url}: {error}\nlacks one of {words:?}"
        );
        assert!(self.cache_contents() == before, "{url} changed the cache");
        error.to_string()
    }

    fn cache_contents(&self) -> Vec<(PathBuf, Vec<u8>)> {
        let paths = files(&self.dir.path().join("cache"));
        paths.into_iter().map(|path| (path.clone(), fs::read(path).unwrap())).collect()
    }

    /// How many requests the registry got since the last call.
    fn take_request_count(&self) -> usize {
        self.registry.take_requests().len()
    }
}

fn fetcher(dir: &TempDir, options: &Options) -> Fetcher {
    let mut limits = Limits::default();
    limits.max_module_size = MAX_MODULE_SIZE as u64;
    Fetcher::new(Store::open(dir.path().join("cache"), limits).unwrap(), options.clone())
}

fn request(url: &str) -> Request {
    Request::new(url.parse().unwrap())
}

/// Waits up to a minute for `is_met`, without blocking the async runtime.
async fn wait_until(what: &str, is_met: impl Fn() -> bool) {
    let wait = async {
        while !is_met() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.expect(what);
}

/// Leaves a request as it is. This and the next functions are passed as `adjust`.
fn defaults(_: &mut Request) {}

fn always(request: &mut Request) {
    request.policy = Some(Policy::Always);
}

fn never(request: &mut Request) {
    request.policy = Some(Policy::Never);
}

/// Names a pull secret, and sets the policy `Always` so that the secret is used.
fn with_secret(secret: &str) -> impl FnOnce(&mut Request) {
    move |request| (request.secret, request.policy) = (Some(secret.into()), Some(Policy::Always))
}

/// Sets the digest that the module or its image must have, and the pull policy.
fn pinned(digest: impl ToString, policy: Policy) -> impl FnOnce(&mut Request) {
    move |request| {
        (request.pin, request.policy) = (Some(digest.to_string().parse().unwrap()), Some(policy))
    }
}

/// What a proxy that wants a login sends in place of the real response.
const LOGIN_PAGE: &str = "\n<!DOCTYPE html>\n<html><body><form>Sign in</form></body></html>";
