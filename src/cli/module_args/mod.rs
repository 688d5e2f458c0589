//! Which modules a command is about: URLs, those that files name, or the declared plugins.

mod fetchers;
mod files;
mod resources;
mod strings_only;

use std::{
    collections::{HashMap, hash_map::Entry},
    path::{Path, PathBuf},
};

use larder_fetcher::{Code, ControlPlane, Error, Policy, Request, Source};

pub(super) use self::fetchers::Fetchers;
use super::pull_args::PullArgs;
use crate::{config::Config, error::UsageError, http::api_types::Problem};

#[derive(clap::Args)]
pub(super) struct ModuleArgs {
    /// oci://, https://, http:// or file:// URLs; no scheme means oci:// [default: the declared plugins]
    #[arg(value_name = "URL")]
    urls: Vec<String>,

    /// A list of URLs, Kubernetes manifests, a directory of manifests, or - for stdin
    #[arg(short, long = "file", alias = "filename", value_name = "FILE")]
    files: Vec<PathBuf>,

    #[command(flatten)]
    terms: PullArgs,
}

pub(super) type Requests = Vec<Result<ModuleRequest, Problem>>;

/// A module that a command is about.
pub(super) struct ModuleRequest {
    pub(super) request: Request,
    /// The Kubernetes resource that names it, if one does.
    pub(super) resource: Option<Resource>,
}

pub(super) struct Resource {
    /// The system that will load the module.
    pub(super) plane: ControlPlane,
    /// The file, the kind and the name, for messages.
    place: String,
}

impl From<Request> for ModuleRequest {
    fn from(request: Request) -> Self {
        Self { request, resource: None }
    }
}

impl ModuleRequest {
    pub(super) fn plane(&self) -> Option<ControlPlane> {
        self.resource.as_ref().map(|resource| resource.plane)
    }

    fn is_for_higress(&self) -> bool {
        self.plane() == Some(ControlPlane::Higress)
    }

    /// Names the URL, and the resource to correct.
    pub(super) fn problem(&self, error: &Error) -> Problem {
        let place = self.resource.as_ref().map(|resource| format!("{}: ", resource.place));
        let detail = format_args!("{}{error}", place.as_deref().unwrap_or_default());
        Problem::new(error.code(), detail).about(&self.request.source)
    }
}

impl ModuleArgs {
    pub(super) fn means_declared(&self) -> bool {
        self.urls.is_empty() && self.files.is_empty()
    }

    /// This blocks.
    pub(super) fn requests(&self, config: &Config) -> Result<Requests, UsageError> {
        if self.means_declared() {
            return self.declared(config);
        }
        if self.terms.sha256.is_some() && (self.urls.len() > 1 || !self.files.is_empty()) {
            return Err(UsageError("--sha256 pins one module, so give one URL".into()));
        }
        // It would be asked of Docker Hub.
        let is_file =
            |url: &&String| url.contains('.') && !url.contains(':') && Path::new(url).is_file();
        if let Some(path) = self.urls.iter().filter(is_file).find(|url| !url.ends_with(".wasm")) {
            return Err(UsageError(format!("{path:?} is a file; give it with -f")));
        }
        let mut found = Requests::new();
        for path in &self.files {
            found.extend(files::read(path)?);
        }
        if found.is_empty() && !self.files.is_empty() {
            let paths = self.files.iter().map(|path| files::name(path)).collect::<Vec<_>>();
            let detail = "no module is named there: no URL, and no WasmPlugin, TrafficExtension or \
                EnvoyExtensionPolicy that has one";
            found.push(Err(Problem::new(Code::NoModule, detail).about(paths.join(", "))));
        }
        let on_terms = |module: Result<ModuleRequest, Problem>| {
            module
                .map(|module| ModuleRequest { request: self.terms.over(module.request), ..module })
        };
        let named = self.urls.iter().map(|url| on_terms(parse(url)));
        Ok(named.chain(each_once(found.into_iter().map(on_terms))).collect())
    }

    fn declared(&self, config: &Config) -> Result<Requests, UsageError> {
        if config.dynamic.plugins.is_empty() {
            return Err(UsageError(
                "give a URL, -f FILE, or a --config that declares plugins".into(),
            ));
        }
        if self.terms != PullArgs::default() {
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

fn parse(url: &str) -> Result<ModuleRequest, Problem> {
    let source: Source =
        url.parse().map_err(|error: Error| Problem::from(error).about(Source::redact(url)))?;
    Ok(Request::new(source).into())
}

/// Of two policies for one module, it takes the one that asks the source more, and of a URL and a
/// resource, the resource. Higress's resources stay apart, since its proxy takes other modules.
pub(super) fn each_once(
    modules: impl IntoIterator<Item = Result<ModuleRequest, Problem>>,
) -> Requests {
    let eagerness = |request: &Request| {
        let policy = request.effective_policy();
        (policy == Policy::Always, policy != Policy::Never)
    };
    let (mut once, mut places) = (Requests::new(), HashMap::new());
    for module in modules {
        let Ok(new) = module else {
            once.push(module);
            continue;
        };
        let Request { source, pin, secret, .. } = &new.request;
        match places.entry((source.name().key(), *pin, secret.clone(), new.is_for_higress())) {
            Entry::Vacant(place) => {
                place.insert(once.len());
                once.push(Ok(new));
            }
            Entry::Occupied(place) => {
                let Ok(known) = &mut once[*place.get()] else { continue };
                known.resource = known.resource.take().or(new.resource);
                if eagerness(&known.request) < eagerness(&new.request) {
                    known.request = new.request;
                }
            }
        }
    }
    once
}
