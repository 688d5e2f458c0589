//! Gets the modules to check. What has to be pulled goes to a scratch cache, so that a check never
//! changes what a sidecar hands out.

use std::sync::Once;

use anyhow::Context;
use larder_cache::{Module, Store};
use larder_credentials::Secrets;
use larder_fetcher::{Code, ControlPlane, Error, Fetcher, Plan, Policy, Request, SignatureCheck};
use tempfile::TempDir;

use crate::{app::build, config::Config};

pub(super) struct CheckFetcher {
    /// Whether there are signature rules, and they apply to this check.
    pub(super) checks_signatures: bool,
    /// The fetcher for the real cache, which is only read. It is `None` if the user names a file.
    cached: Option<Fetcher>,
    pub(super) scratch: Fetcher,
    is_offline: bool,
    pub(super) secrets: Secrets,
    watch_secrets: Once,
    _dir: TempDir,
}

impl CheckFetcher {
    /// `is_for_a_file` is true if the command line names a local file.
    pub(super) fn new(config: &Config, is_for_a_file: bool) -> anyhow::Result<Self> {
        let mut options = build::fetcher_options(config)?;
        let secrets = options.secrets.clone();
        options.admission = None;
        let cached = if is_for_a_file {
            // These settings restrict what a sidecar hands out, and users can read their own files
            // anyway.
            (options.offline, options.allow_sources) = (false, Vec::new());
            None
        } else {
            let mut options = options.clone();
            options.seed_dirs.clear();
            Some(build::with_rules(config, Fetcher::new(build::store(config)?, options))?)
        };
        // A container may have no other directory to write to.
        let dir = TempDir::with_prefix("larder-check-")
            .or_else(|error| {
                TempDir::with_prefix_in("check-", &config.cache_dir).map_err(|_| error)
            })
            .context("cannot create a scratch directory; set TMPDIR")?;
        let mut limits = config.limits;
        limits.max_cache_size = u64::MAX;
        let scratch = Fetcher::new(Store::open(&dir, limits)?, options);
        scratch.deny(&config.dynamic.denied);
        // Signature rules do not apply to a file, which is checked before it is pushed and signed.
        let checks_signatures = cached.is_some() && !config.dynamic.rules.is_empty();
        let scratch = if checks_signatures { build::with_rules(config, scratch)? } else { scratch };
        Ok(Self {
            checks_signatures,
            cached,
            scratch,
            is_offline: config.fetcher_options.offline,
            secrets,
            watch_secrets: Once::new(),
            _dir: dir,
        })
    }

    /// With a `plane`, this returns the module that it would load, or else its refusal.
    pub(super) async fn fetch(
        &self,
        request: &Request,
        mut plane: Option<ControlPlane>,
    ) -> Result<(Module, SignatureCheck), Error> {
        let (mut request, mut miss) = (request.clone(), None);
        if let Some(cached) = &self.cached {
            match self.plan(cached, &request, plane).await {
                Ok(Plan::Hit(answer)) => {
                    return Ok((
                        cached.module(answer.module.digest).await?,
                        answer.signature_check,
                    ));
                }
                // One of the `seedDirs` may still have the module.
                Err(error) if error.code() == Code::NotCached => miss = Some(error),
                other => drop(other?),
            }
            self.watch_secrets();
        } else {
            // A file is checked before it is packaged, so no control plane's rules apply yet.
            (request.policy, request.secret, plane) = (None, None, None);
        }
        let answer = match plane {
            Some(plane) => self.scratch.fetch_for(plane, &request).await.map(|(_, answer)| answer),
            None => self.scratch.fetch(&request).await,
        };
        let answer = answer
            .map_err(|error| miss.filter(|miss| miss.code() == error.code()).unwrap_or(error))?;
        Ok((answer.module, answer.signature_check))
    }

    /// Returns the request for the highest tag within the range of `request`.
    pub(super) async fn resolve(&self, request: &Request) -> Result<Request, Error> {
        self.watch_secrets();
        let fetcher = self.cached.as_ref().unwrap_or(&self.scratch);
        Ok(fetcher.resolve(request).await?.into_owned())
    }

    /// The first call starts the watch, so a check that needs no Secret never asks the API server.
    pub(super) fn watch_secrets(&self) {
        self.watch_secrets.call_once(|| drop(tokio::spawn(self.secrets.run())));
    }

    async fn plan(
        &self,
        cached: &Fetcher,
        request: &Request,
        plane: Option<ControlPlane>,
    ) -> Result<Plan, Error> {
        let may_ask = !self.is_offline && request.effective_policy() != Policy::Never;
        match plane {
            None => cached.plan(request).await,
            // The cache finds a `sha256` wherever the tag points now, but a control plane follows
            // the tag.
            Some(_) if request.pin.is_some() && may_ask => Ok(Plan::Revalidate),
            Some(plane) => cached.plan_for(plane, request).await,
        }
    }
}
