//! Which modules a command line asks to check, and with whose settings.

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

/// A module with the settings for its trial.
pub(super) struct Subject {
    /// How the module is shown.
    pub(super) name: String,
    pub(super) request: Request,
    pub(super) plugin: Plugin,
    pub(super) declared: Option<Declared>,
}

/// The declaration that a subject's settings come from.
#[derive(Serialize)]
pub(super) struct Declared {
    plugin: String,
    fallback: bool,
    /// Whether a failed trial keeps the sidecar from running it.
    #[serde(skip)]
    pub(super) enforces_trial: bool,
}

impl std::fmt::Display for Declared {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.plugin, if self.fallback { " (fallback)" } else { "" })
    }
}

pub(super) fn select(args: &Args, config: &Config) -> anyhow::Result<Vec<Subject>> {
    let all: Vec<&PluginSpec> = config.dynamic.plugins.iter().map(AsRef::as_ref).collect();
    let chosen = match args.plugin.as_deref() {
        Some(name) => vec![named(name.trim(), &all)?],
        None => all,
    };
    let mut subjects: Vec<_> = chosen.iter().flat_map(|plugin| subjects_of(plugin)).collect();
    if let Some(text) = &args.module {
        let (name, source) = parse(text.trim())?;
        subjects.retain(|subject| subject.request.source.name().key() == source.name().key());
        if subjects.is_empty() {
            subjects.push(undeclared(source, &name, &chosen, args));
        }
        subjects.iter_mut().for_each(|subject| subject.name.clone_from(&name));
    } else if subjects.is_empty() {
        let problem = "name a module, or give --config a file that declares plugins";
        return Err(UsageError(problem.into()).into());
    } else if args.terms.sha256.is_some() && subjects.len() > 1 {
        return Err(UsageError("--sha256 is for one module, so name its URL".into()).into());
    }
    let flags = args.settings.read()?;
    for subject in &mut subjects {
        subject.request = args.terms.over(subject.request.clone());
        flags.apply_to(&mut subject.plugin);
    }
    Ok(subjects)
}

fn named<'a>(name: &str, all: &[&'a PluginSpec]) -> Result<&'a PluginSpec, UsageError> {
    // No two names differ only in letter case.
    let found = all.iter().find(|plugin| plugin.name.eq_ignore_ascii_case(name));
    found.copied().ok_or_else(|| match all {
        [] => UsageError("--plugin needs --config, with a file that declares plugins".into()),
        _ => UsageError(format!("no plugin is named {name:?}; the file declares {}", names(all))),
    })
}

fn subjects_of(plugin: &PluginSpec) -> impl Iterator<Item = Subject> {
    let fallback = plugin.fallback.iter().map(|choice| subject(plugin, choice, true));
    [subject(plugin, &plugin.wanted, false)].into_iter().chain(fallback)
}

fn subject(plugin: &PluginSpec, choice: &ModuleSpec, fallback: bool) -> Subject {
    Subject {
        name: choice.request.source.to_string(),
        request: choice.request.clone(),
        plugin: choice.settings.for_trial(&plugin.name, &EnvoyDelivery::default()),
        declared: Some(Declared {
            plugin: plugin.name.clone(),
            fallback,
            enforces_trial: plugin.trial == TrialMode::Enforce,
        }),
    }
}

/// For a module that none of the `chosen` plugins declares. Only `--plugin` gives it their
/// settings, since the file may have been passed for its credentials alone.
fn undeclared(source: Source, name: &str, chosen: &[&PluginSpec], args: &Args) -> Subject {
    if let (Some(_), [plugin]) = (&args.plugin, chosen) {
        let mut subject = subject(plugin, &plugin.wanted, false);
        // The pin belongs to the module that this one replaces.
        (subject.request.source, subject.request.pin) = (source, None);
        return subject;
    }
    if !chosen.is_empty() {
        print_to_stderr(format_args!(
            "note: no declared plugin has the URL {name}, so it gets none of their settings; to \
             check it in the place of one, add --plugin NAME ({})",
            names(chosen)
        ));
    }
    let (request, plugin) = (Request::new(source), Plugin::default());
    Subject { name: name.to_owned(), request, plugin, declared: None }
}

fn names(plugins: &[&PluginSpec]) -> String {
    const MAX_LISTED: usize = 10;
    let names = plugins.iter().take(MAX_LISTED).map(|plugin| plugin.name.as_str());
    names.chain((plugins.len() > MAX_LISTED).then_some("…")).collect::<Vec<_>>().join(", ")
}

/// Gives the name to show, too.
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

/// Without a scheme it may also be a registry's reference.
fn is_path(text: &str) -> bool {
    let has_suffix = |suffix| text.to_ascii_lowercase().ends_with(suffix);
    !text.contains("://")
        && (text.starts_with(['.', '/', '~'])
            || [".wasm", ".gz", ".tar", ".tgz"].into_iter().any(has_suffix)
            || Path::new(text).exists())
}
