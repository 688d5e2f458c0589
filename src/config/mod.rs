//! Resolves the configuration. A flag overrides its `LARDER_*` variable, which overrides the file.

mod discovery;
mod file;
mod flags;
mod loader;
mod paths;
mod scalar;
mod sections;
mod tests_files;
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
    sections::{
        certificate::CertificateSource,
        controller::{ControllerConfig, WebhookConfig},
        gate::GateConfig,
    },
    tests_files::read_tests,
    values::{Address, NonZeroDuration},
    yaml::{YamlLimits, parse_untrusted},
};
use self::{
    paths::resolve_path,
    scalar::{Scalar, flag_or_file, set_if_some, value_of, values_of},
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
    /// This is `None` under `host: none`, which turns preflight off.
    pub(crate) preflight: Option<PreflightOptions>,
    pub(crate) listen: Address,
    /// The address that `listen` would be without `--listen` and `LARDER_LISTEN`.
    listen_in_file: Address,
    pub(crate) probe_listen: Option<Address>,
    pub(crate) shutdown_timeout: Duration,
    pub(crate) log_level: Option<LevelFilter>,
    pub(crate) log_format: logging::Format,
    pub(crate) envoy: EnvoyConfig,
    pub(crate) gate: Option<GateConfig>,
    pub(crate) controller: Option<ControllerConfig>,
    /// The settings that a reload can change: plugins, denied digests and signature rules.
    pub(crate) dynamic: DynamicConfig,
    pub(crate) loader: Loader,
}

impl Config {
    /// Reads the configuration file, if there is one, and merges it with the flags. This blocks.
    pub(crate) fn load(flags: &Flags, serve: ServeFlags) -> Result<Self, UsageError> {
        let mut config = Self::resolve(Loader::open(flags, serve)?)?;
        if config.is_serving() && config.loader.is_reloadable() {
            // A sidecar whose address comes from a flag does not announce it, since another sidecar
            // may use the same file.
            let announced = Some(&config.listen).filter(|listen| **listen == config.listen_in_file);
            config.loader.prepare_for_reloads(announced)?;
        }
        Ok(config)
    }

    fn resolve(loader: Loader) -> Result<Self, UsageError> {
        let (flags, serve) = (&loader.flags, loader.serve.clone());
        loader.tests_files.clear();
        let file = flags.config.as_deref().map(|path| file::parse(path, &loader.text));
        let mut file: ConfigFile = file.transpose()?.unwrap_or_default();
        let base_dir = flags.base_dir();
        let credentials = file.credentials.take().unwrap_or_default().resolve(flags, base_dir)?;
        let preflight = preflight::options(flags, &mut file);
        let mut options = fetcher_options(flags, &mut file);
        options.seed_dirs = flags.seed_dirs.clone().unwrap_or_else(|| {
            let dirs = file.seed_dirs.take().into_iter().flatten();
            dirs.filter_map(|dir| resolve_path(base_dir, Some(dir))).collect()
        });
        options.admission = preflight.as_ref().map(PreflightOptions::admission);
        options.registries = credentials::registries(
            file.registries.unwrap_or_default(),
            flags,
            base_dir,
            &credentials.secrets,
        )?;

        let mut limits = Limits::default();
        set_if_some(
            &mut limits.max_cache_size,
            flag_or_file(flags.max_cache_size, file.max_cache_size).map(|size| size.0),
        );
        set_if_some(
            &mut limits.max_module_size,
            flag_or_file(flags.max_module_size, file.max_module_size).map(|size| size.0),
        );
        set_if_some(
            &mut limits.expiry,
            flag_or_file(flags.expiry, file.expiry).map(|expiry| expiry.0),
        );

        let cache_dir = (flags.cache_dir.clone())
            .or_else(|| resolve_path(base_dir, file.cache_dir))
            .or_else(|| Some(dirs::cache_dir()?.join("larder")))
            .ok_or_else(|| UsageError("this user has no cache directory; set cacheDir".into()))?;
        let envoy = file.envoy.unwrap_or_default().resolve(flags, base_dir)?;
        let gate = file.gate.unwrap_or_default().resolve(base_dir, &credentials.secrets)?;
        let controller =
            file.controller.map(|it| it.resolve(base_dir, &credentials.secrets)).transpose()?;
        let dynamic = DynamicConfig {
            plugins: plugins::specs(
                file.plugins.unwrap_or_default(),
                base_dir,
                &loader.tests_files,
                &envoy,
                gate.is_some(),
            )?,
            denied: flags
                .deny_digests
                .clone()
                .unwrap_or_else(|| values_of(file.deny_digests))
                .into(),
            rules: signatures::rules(file.signatures.unwrap_or_default(), base_dir)?.into(),
        };
        if preflight.is_none() && dynamic.plugins.iter().any(|plugin| !plugin.tests.is_empty()) {
            return Err(UsageError(
                "plugins: tests run in the trial, which `host: none` turns off".into(),
            ));
        }
        let listen_in_file = listen_address(file.listen, base_dir).unwrap_or(DEFAULT_LISTEN);
        Ok(Self {
            state_dir: (flags.state_dir.clone())
                .or_else(|| resolve_path(base_dir, file.state_dir))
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
                .or(value_of(file.probe_listen).map(|address| address.relative_to(base_dir))),
            shutdown_timeout: flag_or_file(serve.shutdown_timeout, file.shutdown_timeout)
                .map_or(Duration::from_secs(10), |duration| duration.0),
            log_level: flag_or_file(flags.log_level, file.log_level).map(|level| level.0),
            log_format: flag_or_file(flags.log_format, file.log_format).unwrap_or_default(),
            envoy,
            gate,
            controller,
            dynamic,
            loader,
        })
    }

    /// Finds what only `serve` cannot start with.
    pub(crate) fn check_for_serving(&self) -> Result<(), UsageError> {
        if self.envoy.upstream.is_some() && self.envoy.xds_listen.is_none() {
            let problem = "envoy.upstream needs envoy.xdsListen, for Envoy to connect to";
            return Err(UsageError(problem.into()));
        }
        Ok(())
    }

    pub(crate) fn is_serving(&self) -> bool {
        self.loader.serve.is_serving
    }
}

impl Flags {
    /// Returns the directory that paths in the configuration file are relative to.
    fn base_dir(&self) -> &Path {
        self.config.as_deref().and_then(Path::parent).unwrap_or(Path::new(""))
    }
}

impl ListenFlag {
    /// Finds the API address of the running sidecar. A sidecar keeps running after a bad edit of
    /// its file, and may then need a rollback, so this works with a broken file where it can. It
    /// never guesses, since another sidecar may be on the default address.
    pub(crate) fn sidecar_address(&self, flags: &Flags) -> Result<Address, UsageError> {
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
        let in_file = text.as_ref().ok().and_then(|text| yaml::parse::<OnlyListen>(text).ok());
        let in_file = in_file.and_then(|file| listen_address(file.listen, flags.base_dir()));
        // The file comes first, since any local process could have taken the discovery socket.
        if let Some(address) = in_file.or_else(|| discovery::find(path)) {
            return Ok(address);
        }
        // The default applies only to a valid file, since a mistake may have hidden its `listen`
        // key.
        match text.and_then(|text| file::parse::<ConfigFile>(path, &text)) {
            Ok(_) => Ok(DEFAULT_LISTEN),
            Err(problem) => Err(UsageError(format!(
                "{problem}; no sidecar was found that follows this file, so give its address as --listen"
            ))),
        }
    }
}

fn listen_address(in_file: Scalar<LocalAddress>, base_dir: &Path) -> Option<Address> {
    value_of(in_file).map(|local| local.0.relative_to(base_dir))
}

fn fetcher_options(flags: &Flags, file: &mut ConfigFile) -> Options {
    let mut options = Options::default();
    set_if_some(
        &mut options.offline,
        flag_or_file(flags.offline, file.offline.take()).map(|boolean| boolean.0),
    );
    set_if_some(
        &mut options.stale_if_error,
        flag_or_file(flags.stale_if_error, file.stale_if_error.take()).map(|boolean| boolean.0),
    );
    set_if_some(
        &mut options.connect_timeout,
        flag_or_file(flags.connect_timeout, file.connect_timeout.take()).map(|duration| duration.0),
    );
    set_if_some(
        &mut options.silence_timeout,
        flag_or_file(flags.silence_timeout, file.silence_timeout.take()).map(|duration| duration.0),
    );
    options.allow_sources =
        flags.allow_sources.clone().unwrap_or_else(|| values_of(file.allow_sources.take()));
    let networks =
        flags.deny_networks.clone().unwrap_or_else(|| values_of(file.deny_networks.take()));
    options.deny_networks = networks.into_iter().map(|network| network.0).collect();
    options
}

const DEFAULT_LISTEN: Address =
    Address::Tcp(SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 7870));
