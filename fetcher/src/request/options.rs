//! The settings of a fetcher, and the events that it reports.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use ipnet::IpNet;
use larder_credentials::{DockerConfig, Provider, Secrets};
use url::Url;

use super::{Mirror, Outcome, Pattern, Source};
use crate::error::Code;

/// How a [`Fetcher`](crate::Fetcher) behaves.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// Every policy acts as `Never`.
    pub offline: bool,
    /// `Always` gives the cached copy while its source is failing. On by default.
    pub stale_if_error: bool,
    /// Where logins are kept. It is read for each pull, so changes need no restart.
    pub docker_config: DockerConfig,
    /// Secrets with logins and TLS material. The caller keeps [`Secrets::run`] going.
    pub secrets: Secrets,
    /// Plugins to ask for a login, after the Secrets and the docker config.
    pub providers: Vec<Provider>,
    /// The only sources that may be named. Empty allows all.
    pub allow_sources: Vec<Pattern>,
    /// Settings by lower-case `host[:port]`. They also apply to `https://` URLs.
    pub registries: BTreeMap<String, RegistryOptions>,
    /// Networks that are never connected to.
    pub deny_networks: Vec<IpNet>,
    /// How long a connection may take to open. The default is 5 s.
    pub connect_timeout: Duration,
    /// How long a server may stay silent, and a helper or plugin may run. The default is 15 s.
    pub silence_timeout: Duration,
    /// Is told of the steps of every pull.
    pub observer: Option<Observer>,
    /// Checks every module before it is returned, and a new one before it replaces the cached one.
    pub admission: Option<Admission>,
    /// Read-only caches, from which a module is copied if the store lacks it.
    pub seed_dirs: Vec<PathBuf>,
    /// Whether requests come from someone who must not act as this process. The fetcher then reads
    /// no file, connects to an internal address only for a host in `registries`, sends no client
    /// certificate and no login but that of [`Request::secret_contents`](super::Request), and runs
    /// few pulls at once.
    pub untrusted_urls: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            offline: false,
            stale_if_error: true,
            docker_config: DockerConfig::default(),
            secrets: Secrets::default(),
            providers: Vec::new(),
            allow_sources: Vec::new(),
            registries: BTreeMap::new(),
            deny_networks: Vec::new(),
            connect_timeout: Duration::from_secs(5),
            silence_timeout: Duration::from_secs(15),
            observer: None,
            admission: None,
            seed_dirs: Vec::new(),
            untrusted_urls: false,
        }
    }
}

impl Options {
    /// Finds the entry for the host of `url`, with its key. The key may leave out a default port.
    pub(crate) fn registry(&self, url: &Url) -> Option<(&String, &RegistryOptions)> {
        let (host, port) = (url.host_str()?, url.port_or_known_default()?);
        let entry = |key: &str| self.registries.get_key_value(key);
        let bare = || {
            entry(host).or_else(|| entry("docker.io").filter(|_| host == "registry-1.docker.io"))
        };
        entry(&format!("{host}:{port}")).or_else(|| bare().filter(|_| url.port().is_none()))
    }
}

/// How to reach one registry.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct RegistryOptions {
    /// Use HTTP instead of HTTPS.
    pub plain_http: bool,
    /// PEM certificates to trust besides the system's roots.
    pub ca_file: Option<PathBuf>,
    /// A PEM client certificate, with any intermediates.
    pub cert_file: Option<PathBuf>,
    /// The PEM private key of `cert_file`.
    pub key_file: Option<PathBuf>,
    /// The name of a Secret to use in place of the three files.
    pub tls_secret: Option<String>,
    /// Accept any certificate from the registry and its token service.
    pub insecure_skip_verify: bool,
    /// The only Secret whose logins are used, unless a request names another.
    pub pull_secret: Option<String>,
    /// Registries to ask first, in this order. Each has its own options.
    pub mirrors: Vec<Mirror>,
    /// Never ask the registry itself.
    pub mirrors_only: bool,
}

/// Takes the path of a valid module, and returns why it does not fit the program that will load it,
/// or `None` if it fits. The check may block, and its result is remembered by the module's digest.
pub type Admission = Arc<dyn Fn(&Path) -> io::Result<Option<String>> + Send + Sync>;

/// A callback for the events of pulls. It runs on the async runtime, so it must not block.
pub type Observer = Arc<dyn Fn(&Source, Event) + Send + Sync>;

/// A step of a pull. Callers that share a pull cause one series of events, and a hit causes none.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Event {
    /// A download began, or began again from its start.
    #[non_exhaustive]
    Downloading {
        /// The size in bytes, if the source gave one.
        size: Option<u64>,
    },
    /// More of the download arrived.
    #[non_exhaustive]
    Received {
        /// The number of new bytes.
        bytes: u64,
    },
    /// A mirror failed, and the next server is asked.
    #[non_exhaustive]
    MirrorFailed,
    /// The source was asked, and the pull is over.
    #[non_exhaustive]
    Finished {
        /// The pull's outcome, or the code of its error.
        result: Result<Outcome, Code>,
        /// How long the pull took.
        elapsed: Duration,
    },
}
