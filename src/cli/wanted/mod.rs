//! Which modules a command is about: URLs, those that files name, or the declared plugins.

mod files;
mod outline;
mod resources;

use std::{
    collections::{HashMap, hash_map::Entry},
    path::{Path, PathBuf},
};

use larder_fetcher::{Code, Policy, Request, Source};

use super::terms::Terms;
use crate::{
    config::{Config, Invalid},
    wire::Problem,
};

#[derive(clap::Args)]
pub(super) struct Wanted {
    /// oci://, https://, http:// or file:// URLs; no scheme means oci:// [default: the declared plugins]
    #[arg(value_name = "URL")]
    urls: Vec<String>,

    /// A list of URLs, Kubernetes manifests, a directory of manifests, or - for stdin
    #[arg(short, long = "file", alias = "filename", value_name = "FILE")]
    files: Vec<PathBuf>,

    #[command(flatten)]
    terms: Terms,
}

pub(super) type Requests = Vec<Result<Request, Problem>>;

impl Wanted {
    pub(super) fn means_declared(&self) -> bool {
        self.urls.is_empty() && self.files.is_empty()
    }

    /// This blocks.
    pub(super) fn requests(&self, config: &Config) -> Result<Requests, Invalid> {
        if self.means_declared() {
            return self.declared(config);
        }
        if self.terms.sha256.is_some() && (self.urls.len() > 1 || !self.files.is_empty()) {
            return Err(Invalid("--sha256 pins one module, so give one URL".into()));
        }
        // It would be asked of Docker Hub.
        let is_file =
            |url: &&String| url.contains('.') && !url.contains(':') && Path::new(url).is_file();
        if let Some(path) = self.urls.iter().filter(is_file).find(|url| !url.ends_with(".wasm")) {
            return Err(Invalid(format!("{path:?} is a file; give it with -f")));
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
        let on_terms = |request: Result<Request, Problem>| Ok(self.terms.over(request?));
        let named = self.urls.iter().map(|url| on_terms(parse(url)));
        Ok(named.chain(each_once(found.into_iter().map(on_terms))).collect())
    }

    fn declared(&self, config: &Config) -> Result<Requests, Invalid> {
        if config.wishes.plugins.is_empty() {
            return Err(Invalid("give a URL, -f FILE, or a --config that declares plugins".into()));
        }
        if self.terms != Terms::default() {
            return Err(Invalid(
                "--policy, --sha256 and --secret need a URL; declared plugins have their own"
                    .into(),
            ));
        }
        Ok(config.wishes.plugins.iter().map(|plugin| Ok(plugin.wanted.request.clone())).collect())
    }
}

fn parse(url: &str) -> Result<Request, Problem> {
    url.parse().map(Request::new).map_err(|error| Problem::from(error).about(Source::redact(url)))
}

/// Of two policies for one module, it takes the one that asks the source more.
pub(super) fn each_once(requests: impl IntoIterator<Item = Result<Request, Problem>>) -> Requests {
    let eagerness = |request: &Request| {
        let policy = request.effective_policy();
        (policy == Policy::Always, policy != Policy::Never)
    };
    let (mut once, mut places) = (Requests::new(), HashMap::new());
    for request in requests {
        let Ok(new) = &request else {
            once.push(request);
            continue;
        };
        match places.entry((new.source.name().key(), new.pin, new.secret.clone())) {
            Entry::Vacant(place) => {
                place.insert(once.len());
                once.push(request);
            }
            Entry::Occupied(place) => {
                let known = &mut once[*place.get()];
                if known.as_ref().is_ok_and(|known| eagerness(known) < eagerness(new)) {
                    *known = request;
                }
            }
        }
    }
    once
}
