//! The settings in force. A flag beats `LARDER_*`, which beats the file.

mod credentials;
mod file;
mod flags;
mod origin;
mod plugins;
mod preflight;
mod signatures;
mod upstream;
mod values;

use std::{
    fmt,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    time::Duration,
};

use larder_cache::{Limits, Store};
use larder_credentials::{DockerConfig, Provider, Secrets};
use larder_fetcher::{Fetcher, Observer, Options};
use tracing::level_filters::LevelFilter;

use self::{
    credentials::Credentials,
    file::{Settings, Text, values},
    plugins::Envoy,
    preflight::Preflight,
    values::LocalAddress,
};
pub(crate) use self::{
    flags::{Flags, ListenFlag, ServeFlags},
    origin::Origin,
    plugins::PullPolicy,
    upstream::Upstream,
    values::{Address, Span},
};
use crate::{logging, plugins::Wishes};

pub(crate) struct Config {
    pub(crate) cache_dir: PathBuf,
    pub(crate) state_dir: PathBuf,
    pub(crate) limits: Limits,
    options: Options,
    credentials: Credentials,
    /// `None` under `host: none`.
    pub(crate) preflight: Option<Preflight>,
    pub(crate) listen: Address,
    pub(crate) probe_listen: Option<Address>,
    pub(crate) shutdown_timeout: Duration,
    pub(crate) log_level: Option<LevelFilter>,
    pub(crate) log_format: logging::Format,
    pub(crate) envoy: Envoy,
    pub(crate) wishes: Wishes,
    pub(crate) origin: Origin,
}

/// Wrong usage or configuration, which exits with status 2.
#[derive(Debug)]
pub(crate) struct Invalid(pub(crate) String);

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Invalid {}

impl Config {
    pub(crate) fn load(flags: &Flags, serve: ServeFlags) -> Result<Self, Invalid> {
        let mut origin = Origin { flags: flags.clone(), serve, text: String::new() };
        origin.text = origin.read()?;
        Self::of(origin)
    }

    fn of(origin: Origin) -> Result<Self, Invalid> {
        let (flags, serve) = (&origin.flags, origin.serve.clone());
        let file = flags.config.as_deref().map(|path| file::parse(path, &origin.text));
        let mut file: Settings = file.transpose()?.unwrap_or_default();
        let base = flags.base();
        let credentials = file.credentials.take().unwrap_or_default().resolve(flags, base)?;
        let preflight = Preflight::resolve(flags, &mut file);
        let mut options = fetcher_options(flags, &mut file);
        options.seed_dirs = flags.seed_dirs.clone().unwrap_or_else(|| {
            let dirs = file.seed_dirs.take().into_iter().flatten();
            dirs.filter_map(|dir| anchored(base, Some(dir))).collect()
        });
        options.admission = preflight.as_ref().map(Preflight::admission);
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
            .ok_or_else(|| Invalid("this user has no cache directory; set cacheDir".into()))?;
        let wishes = Wishes {
            plugins: plugins::declarations(file.plugins.unwrap_or_default())?,
            denied: flags.deny_digests.clone().unwrap_or_else(|| values(file.deny_digests)).into(),
            rules: signatures::rules(file.signatures.unwrap_or_default(), base)?.into(),
        };
        Ok(Self {
            state_dir: (flags.state_dir.clone())
                .or_else(|| anchored(base, file.state_dir))
                .unwrap_or_else(|| cache_dir.join("state")),
            cache_dir,
            limits,
            options,
            credentials,
            preflight,
            listen: serve.api.or(file.listen, base),
            probe_listen: serve
                .probe_listen
                .or(file.probe_listen.map(|Text(address)| address.anchored(base))),
            shutdown_timeout: either(serve.shutdown_timeout, file.shutdown_timeout)
                .map_or(Duration::from_secs(10), |span| span.0),
            log_level: either(flags.log_level, file.log_level).map(|level| level.0),
            log_format: either(flags.log_format, file.log_format).unwrap_or_default(),
            envoy: file.envoy.unwrap_or_default().resolve(flags, base)?,
            wishes,
            origin,
        })
    }

    pub(crate) fn store(&self) -> Result<Store, larder_cache::Error> {
        Store::open(&self.cache_dir, self.limits)
    }

    pub(crate) fn trials_dir(&self) -> PathBuf {
        self.cache_dir.join("trials")
    }

    /// Reads the files that the configuration names, so that a wrong path shows now and
    /// not at some later pull. The caller runs the controller of the Secrets.
    pub(crate) fn fetcher(&self, observer: Observer) -> anyhow::Result<(Fetcher, Secrets)> {
        let mut options = self.options()?;
        options.observer = Some(observer);
        let secrets = options.secrets.clone();
        for dir in options.seed_dirs.iter().filter(|dir| !dir.join("v1").is_dir()) {
            tracing::warn!(
                dir = &*dir.to_string_lossy(),
                "this entry of seedDirs holds no cache; `warm` and `import` fill one with --cache-dir"
            );
        }
        let fetcher = self.under_rules(Fetcher::new(self.store()?, options))?;
        fetcher.check_tls_files().map_err(|error| Invalid(error.to_string()))?;
        Ok((fetcher, secrets))
    }

    /// For commands that ask no source, and so need no credentials.
    pub(crate) fn local_fetcher(&self) -> anyhow::Result<Fetcher> {
        Ok(self.under_rules(Fetcher::new(self.store()?, self.options.clone()))?)
    }

    pub(crate) fn under_rules(&self, fetcher: Fetcher) -> Result<Fetcher, Invalid> {
        fetcher.deny(&self.wishes.denied);
        fetcher.require(&self.wishes.rules).map_err(|error| Invalid(error.to_string()))?;
        Ok(fetcher)
    }

    pub(crate) fn options(&self) -> Result<Options, Invalid> {
        let mut options = self.options.clone();
        options.secrets = Secrets::new(self.credentials.secrets.clone());
        options.docker_config = self.docker_config().clone();
        if let Some((config, bin_dir)) = &self.credentials.providers {
            let providers = Provider::load_all(config, bin_dir);
            options.providers = providers
                .map_err(|error| Invalid(format!("credentials.providerConfig: {error}")))?;
        }
        Ok(options)
    }

    /// The Secrets that entries of `registries` name.
    pub(crate) fn registry_secrets(&self) -> Vec<String> {
        let entries = self.options.registries.values();
        entries
            .flat_map(|entry| [entry.pull_secret.clone(), entry.tls_secret.clone()])
            .flatten()
            .collect()
    }

    pub(crate) fn docker_config(&self) -> &DockerConfig {
        &self.credentials.docker_config
    }
}

impl Flags {
    /// What paths in the file are relative to.
    fn base(&self) -> &Path {
        self.config.as_deref().and_then(Path::parent).unwrap_or(Path::new(""))
    }
}

impl ListenFlag {
    /// Reads no other key, since a sidecar runs on after a bad edit, and may then need a rollback.
    pub(crate) fn of_running_sidecar(&self, flags: &Flags) -> Result<Address, Invalid> {
        #[derive(Default, serde::Deserialize)]
        struct OnlyListen {
            listen: Option<Text<LocalAddress>>,
        }
        let file = match flags.config.as_deref().filter(|_| self.listen.is_none()) {
            Some(path) => file::parse(path, &file::read(path)?)?,
            None => OnlyListen::default(),
        };
        Ok(self.clone().or(file.listen, flags.base()))
    }

    fn or(self, file: Option<Text<LocalAddress>>, base: &Path) -> Address {
        (self.listen.map(|local| local.0))
            .or(file.map(|Text(local)| local.0.anchored(base)))
            .unwrap_or(Address::Tcp((Ipv4Addr::LOCALHOST, 7870).into()))
    }
}

fn fetcher_options(flags: &Flags, file: &mut Settings) -> Options {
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

fn either<T>(flag: Option<T>, file: Option<Text<T>>) -> Option<T> {
    flag.or(file.map(|Text(value)| value))
}

fn set<T>(setting: &mut T, value: Option<T>) {
    if let Some(value) = value {
        *setting = value;
    }
}

/// A path in the file is relative to the file, and no shell has expanded its `~`.
fn anchored(base: &Path, path: Option<PathBuf>) -> Option<PathBuf> {
    let path = path.filter(|path| !path.as_os_str().is_empty())?;
    let in_home = path.strip_prefix("~").ok().and_then(|rest| Some(dirs::home_dir()?.join(rest)));
    Some(in_home.unwrap_or_else(|| base.join(path)))
}
