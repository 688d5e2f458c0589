//! Gets the module to check. What has to be pulled goes to a scratch cache, so that a check never
//! changes what a sidecar hands out.

use std::path::{self, Path};

use anyhow::Context;
use larder_cache::{Module, Store};
use larder_credentials::Secrets;
use larder_fetcher::{Approval, Code, Error, Fetcher, Plan, Request, Source};
use tempfile::TempDir;
use url::Url;

use super::Args;
use crate::config::{Config, Invalid};

pub(super) struct Subject {
    pub(super) name: String,
    pub(super) is_under_rules: bool,
    request: Request,
    /// Over the real cache, which is only read. A file is never taken from there.
    cached: Option<Fetcher>,
    scratch: Fetcher,
    secrets: Secrets,
    _dir: TempDir,
}

impl Subject {
    pub(super) fn new(args: &Args, config: &Config) -> anyhow::Result<Self> {
        let text = args.module.trim();
        let url = if is_path(text) {
            Url::from_file_path(path::absolute(text)?).ok().context("that is no path")?.into()
        } else {
            text.to_owned()
        };
        let source: Source = url.parse().map_err(|error: Error| Invalid(error.to_string()))?;
        let name = if is_path(text) { text.escape_debug().to_string() } else { source.to_string() };

        let mut options = config.options()?;
        let secrets = options.secrets.clone();
        options.admission = None;
        let mut request = args.terms.over(Request::new(source));
        let cached = if request.source.is_file() {
            // These guard what is handed out, and the user can read their own file anyway.
            (options.offline, options.allow_sources) = (false, Vec::new());
            request.policy = None;
            None
        } else {
            let mut options = options.clone();
            options.seed_dirs.clear();
            Some(config.under_rules(Fetcher::new(config.store()?, options))?)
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
        scratch.deny(&config.wishes.denied);
        // A file is checked before it is pushed and signed.
        let is_under_rules = cached.is_some() && !config.wishes.rules.is_empty();
        let scratch = if is_under_rules { config.under_rules(scratch)? } else { scratch };
        Ok(Self { name, is_under_rules, request, cached, scratch, secrets, _dir: dir })
    }

    pub(super) async fn fetch(&self) -> Result<(Module, Approval), Error> {
        let mut miss = None;
        if let Some(cached) = &self.cached {
            match cached.plan(&self.request).await {
                Ok(Plan::Hit(answer)) => {
                    return Ok((cached.module(answer.module.digest).await?, answer.approval));
                }
                // A seed may still have it.
                Err(error) if error.code() == Code::NotCached => miss = Some(error),
                other => drop(other?),
            }
            tokio::spawn(self.secrets.run());
        }
        let answer = self.scratch.fetch(&self.request).await;
        let answer =
            answer.map_err(|error| miss.filter(|it| it.code() == error.code()).unwrap_or(error))?;
        Ok((answer.module, answer.approval))
    }
}

/// Without a scheme it may also be a registry's reference.
fn is_path(text: &str) -> bool {
    let has_suffix = |suffix| text.to_ascii_lowercase().ends_with(suffix);
    !text.contains("://")
        && (text.starts_with(['.', '/', '~'])
            || [".wasm", ".gz", ".tar", ".tgz"].into_iter().any(has_suffix)
            || Path::new(text).exists())
}
