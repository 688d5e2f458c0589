//! The settings in force. A flag beats `LARDER_*`, which beats the file.

mod discovery;
mod file;
mod flags;
mod loader;
mod paths;
mod scalar;
mod sections;
mod values;
mod yaml;

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use larder_cache::Limits;
use larder_fetcher::Options;
use larder_plugins::{DynamicConfig, PreflightOptions};
use tracing::level_filters::LevelFilter;

pub(crate) use self::{
    flags::{Flags, ListenFlag, ServeFlags},
    loader::Loader,
    sections::plugins::PullPolicy,
    values::{Address, Span},
    yaml::YamlLimits,
};
use self::{
    paths::anchored,
    scalar::{Scalar, either, given, set, values},
    sections::{
        ConfigFile,
        credentials::{self, Credentials},
        envoy::EnvoyConfig,
        plugins, preflight, signatures,
    },
    values::LocalAddress,
};
use crate::{error::UsageError, logging};

pub(crate) struct Config {
    pub(crate) cache_dir: PathBuf,
    pub(crate) state_dir: PathBuf,
    pub(crate) limits: Limits,
    /// The fetcher's options, without the credentials, which have to be read from disk.
    pub(crate) fetcher_options: Options,
    pub(crate) credentials: Credentials,
    /// `None` under `host: none`.
    pub(crate) preflight: Option<PreflightOptions>,
    pub(crate) listen: Address,
    /// What `listen` would be without its flag and its variable.
    listen_in_file: Address,
    pub(crate) probe_listen: Option<Address>,
    pub(crate) shutdown_timeout: Duration,
    pub(crate) log_level: Option<LevelFilter>,
    pub(crate) log_format: logging::Format,
    pub(crate) envoy: EnvoyConfig,
    pub(crate) dynamic: DynamicConfig,
    pub(crate) loader: Loader,
}

impl Config {
    pub(crate) fn load(flags: &Flags, serve: ServeFlags) -> Result<Self, UsageError> {
        let mut config = Self::of(Loader::open(flags, serve)?)?;
        if config.is_serving() && config.loader.can_be_followed() {
            // A sidecar that a flag has moved stays silent, since another may follow the same file.
            let announced = Some(&config.listen).filter(|listen| **listen == config.listen_in_file);
            config.loader.prepare_to_follow(announced)?;
        }
        Ok(config)
    }

    fn of(loader: Loader) -> Result<Self, UsageError> {
        let (flags, serve) = (&loader.flags, loader.serve.clone());
        let file = flags.config.as_deref().map(|path| file::parse(path, &loader.text));
        let mut file: ConfigFile = file.transpose()?.unwrap_or_default();
        let base = flags.base();
        let credentials = file.credentials.take().unwrap_or_default().resolve(flags, base)?;
        let preflight = preflight::options(flags, &mut file);
        let mut options = fetcher_options(flags, &mut file);
        options.seed_dirs = flags.seed_dirs.clone().unwrap_or_else(|| {
            let dirs = file.seed_dirs.take().into_iter().flatten();
            dirs.filter_map(|dir| anchored(base, Some(dir))).collect()
        });
        options.admission = preflight.as_ref().map(PreflightOptions::admission);
        options.registries = credentials::registries(
            file.registries.unwrap_or_default(),
            flags,
            base,
            &credentials.secrets,
        )?;

        let mut limits = Limits::default();
        set(
            &mut limits.max_cache_size,
            either(flags.max_cache_size, file.max_cache_size).map(|size| size.0),
        );
        set(
            &mut limits.max_module_size,
            either(flags.max_module_size, file.max_module_size).map(|size| size.0),
        );
        set(&mut limits.expiry, either(flags.expiry, file.expiry).map(|expiry| expiry.0));

        let cache_dir = (flags.cache_dir.clone())
            .or_else(|| anchored(base, file.cache_dir))
            .or_else(|| Some(dirs::cache_dir()?.join("larder")))
            .ok_or_else(|| UsageError("this user has no cache directory; set cacheDir".into()))?;
        let dynamic = DynamicConfig {
            plugins: plugins::declarations(file.plugins.unwrap_or_default())?,
            denied: flags.deny_digests.clone().unwrap_or_else(|| values(file.deny_digests)).into(),
            rules: signatures::rules(file.signatures.unwrap_or_default(), base)?.into(),
        };
        let listen_in_file = listen_address(file.listen, base).unwrap_or(DEFAULT_LISTEN);
        Ok(Self {
            state_dir: (flags.state_dir.clone())
                .or_else(|| anchored(base, file.state_dir))
                .unwrap_or_else(|| cache_dir.join("state")),
            cache_dir,
            limits,
            fetcher_options: options,
            credentials,
            preflight,
            listen: serve.api.listen.map_or_else(|| listen_in_file.clone(), |local| local.0),
            listen_in_file,
            probe_listen: serve
                .probe_listen
                .or(given(file.probe_listen).map(|address| address.anchored(base))),
            shutdown_timeout: either(serve.shutdown_timeout, file.shutdown_timeout)
                .map_or(Duration::from_secs(10), |span| span.0),
            log_level: either(flags.log_level, file.log_level).map(|level| level.0),
            log_format: either(flags.log_format, file.log_format).unwrap_or_default(),
            envoy: file.envoy.unwrap_or_default().resolve(flags, base)?,
            dynamic,
            loader,
        })
    }

    pub(crate) fn is_serving(&self) -> bool {
        self.loader.serve.is_serving
    }
}

impl Flags {
    /// What paths in the file are relative to.
    fn base(&self) -> &Path {
        self.config.as_deref().and_then(Path::parent).unwrap_or(Path::new(""))
    }
}

impl ListenFlag {
    /// A sidecar runs on after a bad edit, and may then need a rollback. So this asks as little of
    /// the file as it can, but never guesses: another sidecar may be on the default address.
    pub(crate) fn of_running_sidecar(&self, flags: &Flags) -> Result<Address, UsageError> {
        #[derive(Default, serde::Deserialize)]
        struct OnlyListen {
            listen: Scalar<LocalAddress>,
        }
        let path = match (&self.listen, &flags.config) {
            (Some(LocalAddress(address)), _) => return Ok(address.clone()),
            (None, None) => return Ok(DEFAULT_LISTEN),
            (None, Some(path)) => path,
        };
        let text = file::read(path);
        let stated = text.as_ref().ok().and_then(|text| yaml::parse::<OnlyListen>(text).ok());
        let stated = stated.and_then(|file| listen_address(file.listen, flags.base()));
        // The file comes first, since any local process could have taken the discovery socket.
        if let Some(address) = stated.or_else(|| discovery::find(path)) {
            return Ok(address);
        }
        // A file with any mistake may have lost its `listen`.
        match text.and_then(|text| file::parse::<ConfigFile>(path, &text)) {
            Ok(_) => Ok(DEFAULT_LISTEN),
            Err(problem) => Err(UsageError(format!(
                "{problem}; no sidecar was found that follows this file, so give its address as --listen"
            ))),
        }
    }
}

fn listen_address(in_file: Scalar<LocalAddress>, base: &Path) -> Option<Address> {
    given(in_file).map(|local| local.0.anchored(base))
}

fn fetcher_options(flags: &Flags, file: &mut ConfigFile) -> Options {
    let mut options = Options::default();
    set(&mut options.offline, either(flags.offline, file.offline.take()).map(|switch| switch.0));
    set(
        &mut options.stale_if_error,
        either(flags.stale_if_error, file.stale_if_error.take()).map(|switch| switch.0),
    );
    set(
        &mut options.connect_timeout,
        either(flags.connect_timeout, file.connect_timeout.take()).map(|span| span.0),
    );
    set(
        &mut options.silence_timeout,
        either(flags.silence_timeout, file.silence_timeout.take()).map(|span| span.0),
    );
    options.allow_sources =
        flags.allow_sources.clone().unwrap_or_else(|| values(file.allow_sources.take()));
    let networks = flags.deny_networks.clone().unwrap_or_else(|| values(file.deny_networks.take()));
    options.deny_networks = networks.into_iter().map(|network| network.0).collect();
    options
}

const DEFAULT_LISTEN: Address =
    Address::Tcp(SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 7870));
