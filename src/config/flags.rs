//! Settings given as flags or as `LARDER_*` variables.

use std::path::PathBuf;

use clap::Args;
use larder_cache::DigestPrefix;
use larder_fetcher::Pattern;
use larder_preflight::{EnvoyVersion, ImportName};

use super::values::{
    Address, Boolean, Expiry, HostSetting, LocalAddress, LogLevel, Network, NonZeroDuration,
    RegistryHost, Size, TrialMemory,
};
use crate::logging;

#[derive(Args, Clone)]
#[command(next_help_heading = "Settings")]
pub(crate) struct Flags {
    /// Configuration file, in YAML or JSON
    #[arg(long, short, global = true, env = "LARDER_CONFIG", value_name = "FILE")]
    pub(super) config: Option<PathBuf>,

    /// Where modules are kept [default: ~/.cache/larder]
    #[arg(long, global = true, env = "LARDER_CACHE_DIR", value_name = "DIR")]
    pub(super) cache_dir: Option<PathBuf>,

    /// Read-only caches to take a module from, if the cache lacks it
    #[arg(
        long,
        global = true,
        env = "LARDER_SEED_DIRS",
        value_name = "DIR",
        value_delimiter = ','
    )]
    pub(super) seed_dirs: Option<Vec<PathBuf>>,

    /// Where declared plugins' last good versions are kept [default: <cacheDir>/state]
    #[arg(long, global = true, env = "LARDER_STATE_DIR", value_name = "DIR")]
    pub(super) state_dir: Option<PathBuf>,

    /// Write each declared plugin to a file here, for Envoy's path_config_source
    #[arg(long, global = true, env = "LARDER_ENVOY_DIR", value_name = "DIR")]
    pub(super) envoy_dir: Option<PathBuf>,

    /// Loopback address or unix:PATH on which Envoy gets the declared plugins over gRPC
    #[arg(long, global = true, env = "LARDER_XDS_LISTEN", value_name = "ADDRESS")]
    pub(super) xds_listen: Option<LocalAddress>,

    /// Evict modules past this size [default: 1GiB]
    #[arg(long, global = true, env = "LARDER_MAX_CACHE_SIZE", value_name = "SIZE")]
    pub(super) max_cache_size: Option<Size>,

    /// Refuse larger modules [default: 256MiB]
    #[arg(long, global = true, env = "LARDER_MAX_MODULE_SIZE", value_name = "SIZE")]
    pub(super) max_module_size: Option<Size>,

    /// Drop modules unused for this long [default: never]
    #[arg(long, global = true, env = "LARDER_EXPIRY", value_name = "DURATION")]
    pub(super) expiry: Option<Expiry>,

    /// Never ask a source
    #[arg(long, global = true, env = "LARDER_OFFLINE", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(super) offline: Option<Boolean>,

    /// Under Always, give the cached copy while its source fails [default: true]
    #[arg(long, global = true, env = "LARDER_STALE_IF_ERROR", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(super) stale_if_error: Option<Boolean>,

    /// File of registry logins [default: where docker and podman keep theirs]
    #[arg(long, global = true, env = "LARDER_DOCKER_CONFIG", value_name = "FILE")]
    pub(super) docker_config: Option<PathBuf>,

    /// Directory whose subdirectories are mounted Secrets
    #[arg(long, global = true, env = "LARDER_SECRETS_DIR", value_name = "DIR")]
    pub(super) secrets_dir: Option<PathBuf>,

    /// A kubelet CredentialProviderConfig, or a directory of them
    #[arg(long, global = true, env = "LARDER_PROVIDER_CONFIG", value_name = "FILE")]
    pub(super) provider_config: Option<PathBuf>,

    /// Directory of the provider plugins
    #[arg(long, global = true, env = "LARDER_PROVIDER_BIN_DIR", value_name = "DIR")]
    pub(super) provider_bin_dir: Option<PathBuf>,

    /// The only sources that may be named, such as registry.example/team/* [default: all]
    #[arg(
        long,
        global = true,
        env = "LARDER_ALLOW_SOURCES",
        value_name = "PATTERN",
        value_delimiter = ','
    )]
    pub(super) allow_sources: Option<Vec<Pattern>>,

    /// Registries to reach without TLS
    #[arg(
        long,
        global = true,
        env = "LARDER_PLAIN_HTTP",
        value_name = "HOST[:PORT]",
        value_delimiter = ','
    )]
    pub(super) plain_http: Vec<RegistryHost>,

    /// Networks never to connect to
    #[arg(
        long,
        global = true,
        env = "LARDER_DENY_NETWORKS",
        value_name = "CIDR",
        value_delimiter = ','
    )]
    pub(super) deny_networks: Option<Vec<Network>>,

    /// Digests of indexes, manifests or modules that are never handed out; 12 digits will do
    #[arg(long, global = true, env = "LARDER_DENY_DIGESTS", value_name = "DIGEST")]
    #[arg(value_delimiter = ',')]
    pub(super) deny_digests: Option<Vec<DigestPrefix>>,

    /// What a module must fit: envoy, proxy-wasm or none [default: envoy]
    #[arg(long, global = true, env = "LARDER_HOST", value_name = "KIND")]
    pub(super) host: Option<HostSetting>,

    /// The Envoy that a module must fit, such as 1.36 [default: the oldest connected, else the newest]
    #[arg(long, global = true, env = "LARDER_ENVOY_VERSION", value_name = "VERSION")]
    pub(super) envoy_version: Option<EnvoyVersion>,

    /// What a patched proxy offers besides, such as env.proxy_redis_call
    #[arg(long, global = true, env = "LARDER_EXTRA_IMPORTS", value_name = "MODULE.NAME")]
    #[arg(value_delimiter = ',')]
    pub(super) extra_imports: Option<Vec<ImportName>>,

    /// The memory that a trial may use [default: 512MiB]
    #[arg(long, global = true, env = "LARDER_TRIAL_MEMORY", value_name = "SIZE")]
    pub(super) trial_memory: Option<TrialMemory>,

    /// The processor time that a trial may use [default: 30s]
    #[arg(long, global = true, env = "LARDER_TRIAL_TIMEOUT", value_name = "DURATION")]
    pub(super) trial_timeout: Option<NonZeroDuration>,

    /// How long a connection may take to open [default: 5s]
    #[arg(long, global = true, env = "LARDER_CONNECT_TIMEOUT", value_name = "DURATION")]
    pub(super) connect_timeout: Option<NonZeroDuration>,

    /// How long a source may stay silent [default: 15s]
    #[arg(long, global = true, env = "LARDER_SILENCE_TIMEOUT", value_name = "DURATION")]
    pub(super) silence_timeout: Option<NonZeroDuration>,

    /// off, error, warn, info, debug or trace [default: info for serve, else warn]
    #[arg(long, global = true, env = "LARDER_LOG_LEVEL", value_name = "LEVEL")]
    pub(super) log_level: Option<LogLevel>,

    /// text or json [default: text]
    #[arg(long, global = true, env = "LARDER_LOG_FORMAT", value_name = "FORMAT")]
    pub(super) log_format: Option<logging::Format>,
}

#[derive(Args, Clone, Default)]
pub(crate) struct ServeFlags {
    /// This is true for `serve`. Other commands use `ServeFlags::default()`, where it is false.
    #[arg(skip = true)]
    pub(super) is_serving: bool,

    #[command(flatten)]
    pub(super) api: ListenFlag,

    /// A second address, for probes and metrics only
    #[arg(long, env = "LARDER_PROBE_LISTEN", value_name = "ADDRESS")]
    pub(super) probe_listen: Option<Address>,

    /// How long work in flight may take after SIGTERM [default: 10s]
    #[arg(long, env = "LARDER_SHUTDOWN_TIMEOUT", value_name = "DURATION")]
    pub(super) shutdown_timeout: Option<NonZeroDuration>,
}

#[derive(Args, Clone, Default)]
pub(crate) struct ListenFlag {
    /// Loopback address or unix:PATH of the API [default: 127.0.0.1:7870]
    #[arg(long, env = "LARDER_LISTEN", value_name = "ADDRESS")]
    pub(super) listen: Option<LocalAddress>,
}
