use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use ipnet::IpNet;
use larder_credentials::DockerConfig;

use crate::{Code, Outcome, Source};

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
    /// Settings by lower-case `host[:port]`. They also apply to `https://` URLs.
    pub registries: BTreeMap<String, RegistryOptions>,
    /// Networks that are never connected to.
    pub deny_networks: Vec<IpNet>,
    /// How long a connection may take to open. The default is 5 s.
    pub connect_timeout: Duration,
    /// How long a server may stay silent. The default is 15 s.
    pub silence_timeout: Duration,
    /// Hears of every pull.
    pub observer: Option<Observer>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            offline: false,
            stale_if_error: true,
            docker_config: DockerConfig::default(),
            registries: BTreeMap::new(),
            deny_networks: Vec::new(),
            connect_timeout: Duration::from_secs(5),
            silence_timeout: Duration::from_secs(15),
            observer: None,
        }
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
}

/// Runs on the async runtime, so it must not block.
pub type Observer = Arc<dyn Fn(&Source, Event) + Send + Sync>;

/// A step of a pull. Callers that share a pull cause one series of events, and a hit causes none.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Event {
    /// A download began, or began again from its start.
    #[non_exhaustive]
    Downloading {
        /// Its size, if the source gave one.
        size: Option<u64>,
    },
    /// More of the download arrived.
    #[non_exhaustive]
    Received {
        /// How much more.
        bytes: u64,
    },
    /// The source was asked, and the pull is over.
    #[non_exhaustive]
    Finished {
        /// How it ended.
        result: Result<Outcome, Code>,
        /// How long it took.
        elapsed: Duration,
    },
}
