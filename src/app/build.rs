//! Builds the store and the fetcher that the settings describe.

use std::path::PathBuf;

use larder_cache::Store;
use larder_credentials::{Provider, Secrets};
use larder_fetcher::{Fetcher, Observer, Options};

use super::{Config, Invalid};

impl Config {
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
}
