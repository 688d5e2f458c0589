//! Works out which modules `larder check` is to check, and with which plugin's settings.

use std::path::{self, Path};

use anyhow::Context;
use larder_envoy::EnvoyDelivery;
use larder_fetcher::{Error, Request, Source};
use larder_plugins::{ModuleSpec, PluginSpec, TrialMode};
use larder_preflight::Plugin;
use serde::Serialize;
use url::Url;

use super::Args;
use crate::{cli::output::print_to_stderr, config::Config, error::UsageError};

/// A module to check, with the settings for its trial.
pub(super) struct Candidate {
    /// The path or URL by which the module is shown.
    pub(super) name: String,
    pub(super) request: Request,
    pub(super) plugin: Plugin,
    pub(super) declared: Option<Declared>,
}

/// The declared plugin that a candidate's settings come from.
#[derive(Serialize)]
pub(super) struct Declared {
    plugin: String,
    fallback: bool,
    /// Whether a failed trial keeps the sidecar from running the plugin.
    #[serde(skip)]
    pub(super) enforces_trial: bool,
}

impl std::fmt::Display for Declared {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.plugin, if self.fallback { " (fallback)" } else { "" })
    }
}

pub(super) fn select(args: &Args, config: &Config) -> anyhow::Result<Vec<Candidate>> {
    let all: Vec<&PluginSpec> = config.dynamic.plugins.iter().map(AsRef::as_ref).collect();
    let selected = match args.plugin.as_deref() {
        Some(name) => vec![find_plugin(name.trim(), &all)?],
        None => all,
    };
    let mut candidates: Vec<_> = selected.iter().flat_map(|plugin| candidates_of(plugin)).collect();
    if let Some(text) = &args.module {
        let (name, source) = parse(text.trim())?;
        candidates.retain(|candidate| candidate.request.source.name().key() == source.name().key());
        if candidates.is_empty() {
            candidates.push(undeclared(source, &name, &selected, args));
        }
        candidates.iter_mut().for_each(|candidate| candidate.name.clone_from(&name));
    } else if candidates.is_empty() {
        let problem = "name a module, or give --config a file that declares plugins";
        return Err(UsageError(problem.into()).into());
    } else if args.pull_args.sha256.is_some() && candidates.len() > 1 {
        return Err(UsageError("--sha256 is for one module, so name its URL".into()).into());
    }
    let flags = args.settings.read()?;
    for candidate in &mut candidates {
        candidate.request = args.pull_args.apply_to(candidate.request.clone());
        flags.apply_to(&mut candidate.plugin);
    }
    Ok(candidates)
}

fn find_plugin<'a>(name: &str, all: &[&'a PluginSpec]) -> Result<&'a PluginSpec, UsageError> {
    // The configuration allows no two names that differ only in letter case.
    let found = all.iter().find(|plugin| plugin.name.eq_ignore_ascii_case(name));
    found.copied().ok_or_else(|| match all {
        [] => UsageError("--plugin needs --config, with a file that declares plugins".into()),
        _ => UsageError(format!("no plugin is named {name:?}; the file declares {}", names(all))),
    })
}

fn candidates_of(plugin: &PluginSpec) -> impl Iterator<Item = Candidate> {
    let fallback = plugin.fallback.iter().map(|module| candidate(plugin, module, true));
    [candidate(plugin, &plugin.wanted, false)].into_iter().chain(fallback)
}

fn candidate(plugin: &PluginSpec, module: &ModuleSpec, fallback: bool) -> Candidate {
    Candidate {
        name: module.request.source.to_string(),
        request: module.request.clone(),
        plugin: module.settings.for_trial(&plugin.name, &EnvoyDelivery::default()),
        declared: Some(Declared {
            plugin: plugin.name.clone(),
            fallback,
            enforces_trial: plugin.trial == TrialMode::Enforce,
        }),
    }
}

/// Makes the candidate for a module that no `selected` plugin declares. It gets a plugin's settings
/// only with `--plugin`, since the file may have been passed for its credentials alone.
fn undeclared(source: Source, name: &str, selected: &[&PluginSpec], args: &Args) -> Candidate {
    if let (Some(_), [plugin]) = (&args.plugin, selected) {
        let mut candidate = candidate(plugin, &plugin.wanted, false);
        // The declared `sha256` belongs to the module that this one replaces.
        (candidate.request.source, candidate.request.pin) = (source, None);
        return candidate;
    }
    if !selected.is_empty() {
        print_to_stderr(format_args!(
            "note: no declared plugin has the URL {name}, so it gets none of their settings; to \
             check it in the place of one, add --plugin NAME ({})",
            names(selected)
        ));
    }
    let (request, plugin) = (Request::new(source), Plugin::default());
    Candidate { name: name.to_owned(), request, plugin, declared: None }
}

fn names(plugins: &[&PluginSpec]) -> String {
    const MAX_LISTED: usize = 10;
    let names = plugins.iter().take(MAX_LISTED).map(|plugin| plugin.name.as_str());
    names.chain((plugins.len() > MAX_LISTED).then_some("…")).collect::<Vec<_>>().join(", ")
}

/// Parses a path or a URL into the name to show and the source to fetch.
fn parse(text: &str) -> anyhow::Result<(String, Source)> {
    let url = if is_path(text) {
        Url::from_file_path(path::absolute(text)?).ok().context("that is no path")?.into()
    } else {
        text.to_owned()
    };
    let source: Source = url.parse().map_err(|error: Error| UsageError(error.to_string()))?;
    let name = if is_path(text) { text.escape_debug().to_string() } else { source.to_string() };
    Ok((name, source))
}

/// Text without a scheme may be a path or an OCI reference, so this goes by its form and by whether
/// the file exists.
fn is_path(text: &str) -> bool {
    let has_suffix = |suffix| text.to_ascii_lowercase().ends_with(suffix);
    !text.contains("://")
        && (text.starts_with(['.', '/', '~'])
            || [".wasm", ".gz", ".tar", ".tgz"].into_iter().any(has_suffix)
            || Path::new(text).exists())
}
