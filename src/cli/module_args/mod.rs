//! Works out which modules `warm` and `export` act on: the URLs given, those that `-f` files name,
//! or else the declared plugins. `check` reads its `-f` files here too.

mod document;
mod fetchers;
mod files;
mod resources;

use std::{
    collections::{HashMap, hash_map::Entry},
    path::{Path, PathBuf},
};

use larder_fetcher::{ControlPlane, Error, Fetcher, Policy, Request, Source};

pub(super) use self::{fetchers::Fetchers, files::read_files, resources::Resource};
use super::pull_args::PullArgs;
use crate::{config::Config, error::UsageError, http::api_types::Problem};

#[derive(clap::Args)]
pub(super) struct ModuleArgs {
    /// oci://, https://, http:// or file:// URLs; no scheme means oci:// [default: the declared plugins]
    #[arg(value_name = "URL")]
    urls: Vec<String>,

    /// A list of URLs, Kubernetes manifests, a directory of manifests, or - for stdin
    // kubectl calls this flag `--filename`.
    #[arg(short, long = "file", alias = "filename", value_name = "FILE")]
    files: Vec<PathBuf>,

    #[command(flatten)]
    pull_args: PullArgs,
}

pub(super) type Requests = Vec<Result<ModuleRequest, Problem>>;

/// A module that the command acts on.
pub(super) struct ModuleRequest {
    pub(super) request: Request,
    /// The Kubernetes resource that names the module, if one does.
    pub(super) resource: Option<Resource>,
}

impl From<Request> for ModuleRequest {
    fn from(request: Request) -> Self {
        Self { request, resource: None }
    }
}

impl ModuleRequest {
    pub(super) fn plane(&self) -> Option<ControlPlane> {
        self.resource.as_ref().map(|resource| resource.entry.plane)
    }

    fn is_for_higress(&self) -> bool {
        self.plane() == Some(ControlPlane::Higress)
    }

    /// Replaces a `semver` range by its highest tag.
    pub(super) async fn resolve(&mut self, fetcher: &Fetcher) -> Result<(), Problem> {
        let resolved =
            fetcher.resolve(&self.request).await.map_err(|error| self.problem(&error))?;
        self.request = resolved.into_owned();
        Ok(())
    }

    /// Turns `error` into a problem that names the URL and the resource to correct.
    pub(super) fn problem(&self, error: &Error) -> Problem {
        let location = self.resource.as_ref().map(|resource| format!("{}: ", resource.location));
        let detail = format_args!("{}{error}", location.as_deref().unwrap_or_default());
        Problem::new(error.code(), detail).with_url(self.request.url())
    }
}

impl ModuleArgs {
    pub(super) fn uses_declared_plugins(&self) -> bool {
        self.urls.is_empty() && self.files.is_empty()
    }

    /// This blocks.
    pub(super) fn requests(&self, config: &Config) -> Result<Requests, UsageError> {
        if self.uses_declared_plugins() {
            return self.declared(config);
        }
        if self.pull_args.sha256.is_some() && (self.urls.len() > 1 || !self.files.is_empty()) {
            return Err(UsageError("--sha256 pins one module, so give one URL".into()));
        }
        // A manifest's path given without `-f` would be taken for an image on Docker Hub.
        let is_file =
            |url: &&String| url.contains('.') && !url.contains(':') && Path::new(url).is_file();
        if let Some(path) = self.urls.iter().filter(is_file).find(|url| !url.ends_with(".wasm")) {
            return Err(UsageError(format!("{path:?} is a file; give it with -f")));
        }
        let found = read_files(&self.files)?;
        let with_flags = |module: Result<ModuleRequest, Problem>| {
            module.map(|module| ModuleRequest {
                request: self.pull_args.apply_to(module.request),
                ..module
            })
        };
        let named = self.urls.iter().map(|url| with_flags(parse_url(url)));
        Ok(named.chain(deduplicate(found.into_iter().map(with_flags))).collect())
    }

    fn declared(&self, config: &Config) -> Result<Requests, UsageError> {
        if config.dynamic.plugins.is_empty() {
            return Err(UsageError(
                "give a URL, -f FILE, or a --config that declares plugins".into(),
            ));
        }
        if self.pull_args != PullArgs::default() {
            return Err(UsageError(
                "--policy, --sha256 and --secret need a URL; declared plugins have their own"
                    .into(),
            ));
        }
        Ok(config
            .dynamic
            .plugins
            .iter()
            .map(|plugin| Ok(plugin.wanted.request.clone().into()))
            .collect())
    }
}

fn parse_url(url: &str) -> Result<ModuleRequest, Problem> {
    let source: Source =
        url.parse().map_err(|error: Error| Problem::from(error).with_url(Source::redact(url)))?;
    Ok(Request::new(source).into())
}

/// Merges requests for the same module. The policy that contacts the source more wins, and a
/// resource that names the module is kept. Higress's resources are not merged with others, since
/// its proxy accepts other modules.
pub(super) fn deduplicate(
    modules: impl IntoIterator<Item = Result<ModuleRequest, Problem>>,
) -> Requests {
    let rank = |request: &Request| {
        let policy = request.effective_policy();
        (policy == Policy::Always, policy != Policy::Never)
    };
    let (mut unique, mut indexes) = (Requests::new(), HashMap::new());
    for module in modules {
        let Ok(new) = module else {
            unique.push(module);
            continue;
        };
        let Request { source, semver, pin, secret, .. } = &new.request;
        match indexes.entry((
            source.name().key(),
            semver.clone(),
            *pin,
            secret.clone(),
            new.is_for_higress(),
        )) {
            Entry::Vacant(index) => {
                index.insert(unique.len());
                unique.push(Ok(new));
            }
            Entry::Occupied(index) => {
                let Ok(known) = &mut unique[*index.get()] else { continue };
                known.resource = known.resource.take().or(new.resource);
                if rank(&known.request) < rank(&new.request) {
                    known.request = new.request;
                }
            }
        }
    }
    unique
}
