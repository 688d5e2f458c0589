//! Runs kubelet's credential provider plugins, which get short-lived passwords from a cloud.

mod config;

use std::{
    collections::HashMap,
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::{process::Command, sync::Semaphore, time::Instant};

use self::config::{GoDuration, ProviderConfig};
use crate::{
    Error,
    docker::{Keyring, Login, RegistryPattern},
    error::Problem,
    program,
};

/// One credential provider plugin. Clones share its cached responses.
#[derive(Clone)]
pub struct Provider(Arc<Plugin>);

struct Plugin {
    program: PathBuf,
    config: ProviderConfig,
    /// Keyed by image, by registry, or by `""` for a response that covers everything.
    responses: Mutex<HashMap<String, CachedResponse>>,
    /// Held while the plugin runs, since its response may serve the pulls that are waiting too.
    run_permit: Semaphore,
}

#[derive(Clone)]
struct CachedResponse {
    keyring: Result<Keyring, Problem>,
    expires: Instant,
}

impl Provider {
    /// The plugins of a `CredentialProviderConfig`, whose programs are in `bin_dir`. As for
    /// kubelet, `config` is one file or a directory of them. This blocks.
    pub fn load_all(config: &Path, bin_dir: &Path) -> Result<Vec<Self>, Error> {
        let load = |config: ProviderConfig| {
            let program = Path::new(".").join(bin_dir).join(&config.name);
            match program.metadata() {
                Ok(_) => Ok(Self(Arc::new(Plugin {
                    program,
                    config,
                    responses: Mutex::default(),
                    run_permit: Semaphore::new(1),
                }))),
                Err(cause) => Err(Error::Read { path: bin_dir.join(&config.name), cause }),
            }
        };
        config::load(config)?.into_iter().map(load).collect()
    }

    /// Whether the plugin's `matchImages` cover the repository.
    pub fn covers(&self, registry: &str, repository: &str) -> bool {
        self.0
            .config
            .match_images
            .iter()
            .any(|pattern| RegistryPattern::parse(pattern).covers(registry, repository))
    }

    /// Returns the logins for the repository, and when they expire. The plugin runs only if no
    /// cached response covers the repository.
    pub async fn logins(
        &self,
        registry: &str,
        repository: &str,
        timeout: Duration,
    ) -> Result<(Vec<Login>, Instant), Error> {
        let cached =
            self.0.cached_or_run(registry, &format!("{registry}/{repository}"), timeout).await;
        let keyring = cached.keyring.map_err(|problem| Error::program(self, problem))?;
        Ok((keyring.logins(registry, repository), cached.expires))
    }

    /// Reports that none of the [`logins`](Self::logins) for the repository worked, or that there
    /// were none. The plugin's response is then cached for at most another minute.
    pub fn report_rejected_logins(&self, registry: &str, repository: &str) {
        let mut responses = self.0.responses.lock();
        for key in [&format!("{registry}/{repository}"), registry, ""] {
            if let Some(cached) = responses.get_mut(key) {
                cached.expires = cached.expires.min(Instant::now() + REJECTED_RESPONSE_LIFETIME);
            }
        }
    }
}

impl Plugin {
    async fn cached_or_run(
        &self,
        registry: &str,
        image: &str,
        timeout: Duration,
    ) -> CachedResponse {
        let lookup = || {
            let mut responses = self.responses.lock();
            responses.retain(|_, cached| cached.expires > Instant::now());
            [image, registry, ""].iter().find_map(|key| responses.get(*key)).cloned()
        };
        if let Some(cached) = lookup() {
            return cached;
        }
        // The wait is short, so that a run that hangs on another image cannot block this pull.
        let _permit = tokio::time::timeout(MAX_PERMIT_WAIT, self.run_permit.acquire()).await;
        if let Some(cached) = lookup() {
            return cached;
        }
        let (key_type, cached) = self.run(image, timeout).await.unwrap_or_else(|problem| {
            (
                CacheKeyType::Image,
                CachedResponse {
                    keyring: Err(problem),
                    expires: Instant::now() + FAILURE_LIFETIME,
                },
            )
        });
        let key = match key_type {
            CacheKeyType::Image => image,
            CacheKeyType::Registry => registry,
            CacheKeyType::Global => "",
        };
        let mut responses = self.responses.lock();
        if responses.len() < MAX_CACHED_RESPONSES {
            responses.insert(key.to_owned(), cached.clone());
        }
        cached
    }

    async fn run(
        &self,
        image: &str,
        timeout: Duration,
    ) -> Result<(CacheKeyType, CachedResponse), Problem> {
        let ProviderConfig { api_version, args, env, default_cache_duration, .. } = &self.config;
        let request =
            json!({"apiVersion": api_version, "kind": "CredentialProviderRequest", "image": image});
        let mut command = Command::new(&self.program);
        command.args(args.iter().flatten());
        command.envs(
            env.iter()
                .flatten()
                .map(|variable| (&variable.name, variable.value.as_deref().unwrap_or_default())),
        );
        let response: Response =
            program::run(&mut command, &format!("{request}\n"), timeout).await?.json()?;
        if response.kind != "CredentialProviderResponse" || response.api_version != *api_version {
            return Err(format!(
                "did not answer with a CredentialProviderResponse of {api_version}"
            )
            .into());
        }
        let expires = Instant::now() + response.cache_duration.unwrap_or(*default_cache_duration).0;
        let keyring = Keyring::from_auths(&response.auth.unwrap_or_default());
        Ok((response.cache_key_type, CachedResponse { keyring: Ok(keyring), expires }))
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the provider {}", self.0.config.name.escape_debug())
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Response {
    kind: String,
    api_version: String,
    cache_key_type: CacheKeyType,
    cache_duration: Option<GoDuration>,
    auth: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
enum CacheKeyType {
    Image,
    Registry,
    Global,
}

const MAX_PERMIT_WAIT: Duration = Duration::from_millis(1500);
const FAILURE_LIFETIME: Duration = Duration::from_millis(500);
const REJECTED_RESPONSE_LIFETIME: Duration = Duration::from_secs(60);
const MAX_CACHED_RESPONSES: usize = 1024;
