//! Works out which modules `larder check` is to check, and with which plugin's settings.

use std::{
    path::{self, Path},
    sync::Arc,
};

use anyhow::Context;
use larder_fetcher::{Code, Error, Request, Source};
use larder_plugins::PluginSpec;
use url::Url;

use super::{
    Args,
    candidate::{Candidate, Origin},
};
use crate::{
    cli::{
        module_args::{ModuleRequest, read_files},
        output::print_to_stderr,
    },
    config::Config,
    error::UsageError,
    http::api_types::Problem,
};

/// A problem stands for a file or a resource that could not be understood.
pub(super) type Selection = Vec<Result<Candidate, Problem>>;

/// This blocks.
pub(super) fn select(args: &Args, config: &Config) -> anyhow::Result<Selection> {
    let mut selection = match args.files.is_empty() {
        true => from_config(args, config)?.into_iter().map(Ok).collect(),
        false => from_files(args)?,
    };
    if args.module.is_none() && args.pull_args.sha256.is_some() && selection.len() > 1 {
        return Err(UsageError("--sha256 is for one module, so name its URL".into()).into());
    }
    for candidate in selection.iter_mut().flatten() {
        candidate.request = args.pull_args.apply_to(candidate.request.clone());
    }
    Ok(selection)
}

/// The module of `--against`. It is pulled with the policy and the Secret of the one that it is
/// compared with. This blocks.
pub(super) fn older_module(
    args: &Args,
    selection: &Selection,
) -> anyhow::Result<Option<Candidate>> {
    let Some(text) = &args.against else { return Ok(None) };
    let mut compared = selection
        .iter()
        .flatten()
        .filter(|candidate| args.module.is_some() || !candidate.is_fallback());
    let (newer, None) = (compared.next(), compared.next()) else {
        let problem = "--against is for one plugin, so name it with --plugin";
        return Err(UsageError(problem.into()).into());
    };
    let (name, source) = parse(text.trim())?;
    let mut request = Request::new(source);
    if let Some(newer) = newer {
        (request.policy, request.secret) = (newer.request.policy, newer.request.secret.clone());
    }
    Ok(Some(Candidate { name, request, origin: Origin::FlagsAlone }))
}

fn from_config(args: &Args, config: &Config) -> anyhow::Result<Vec<Candidate>> {
    let all: Vec<_> = config.dynamic.plugins.iter().collect();
    let selected = match args.plugin.as_deref() {
        Some(name) => vec![find_plugin(name.trim(), &all)?],
        None => all,
    };
    let mut candidates: Vec<_> = selected.iter().flat_map(|plugin| candidates_of(plugin)).collect();
    if let Some(text) = &args.module {
        let (name, source) = parse(text.trim())?;
        candidates.retain(|Candidate { request, .. }| {
            request.semver.is_none() && request.source.name().key() == source.name().key()
        });
        if candidates.is_empty() {
            candidates.push(undeclared(source, &name, &selected, args));
        }
        candidates.iter_mut().for_each(|candidate| candidate.name.clone_from(&name));
    } else if candidates.is_empty() {
        let problem = "name a module, or give -f or --config a file that declares plugins";
        return Err(UsageError(problem.into()).into());
    }
    Ok(candidates)
}

fn find_plugin<'a>(
    name: &str,
    all: &[&'a Arc<PluginSpec>],
) -> Result<&'a Arc<PluginSpec>, UsageError> {
    // The configuration allows no two names that differ only in letter case.
    let found = all.iter().find(|plugin| plugin.name.eq_ignore_ascii_case(name));
    found.copied().ok_or_else(|| match all {
        [] => UsageError("--plugin needs --config or -f, with a file that declares plugins".into()),
        _ => no_such_plugin(name, all.iter().map(|plugin| &*plugin.name)),
    })
}

fn candidates_of(plugin: &Arc<PluginSpec>) -> impl Iterator<Item = Candidate> {
    let fallback = plugin.fallback.iter().map(|_| declared(plugin, true));
    [declared(plugin, false)].into_iter().chain(fallback)
}

fn declared(plugin: &Arc<PluginSpec>, is_fallback: bool) -> Candidate {
    let request = plugin.module_spec(is_fallback).request.clone();
    Candidate::new(request, Origin::Declared { plugin: plugin.clone(), is_fallback })
}

/// Makes the candidate for a module that no `selected` plugin declares. It gets a plugin's settings
/// only with `--plugin`, since the file may have been passed for its credentials alone.
fn undeclared(source: Source, name: &str, selected: &[&Arc<PluginSpec>], args: &Args) -> Candidate {
    if let (Some(_), [plugin]) = (&args.plugin, selected) {
        let mut candidate = declared(plugin, false);
        replace_module(&mut candidate, name, source);
        return candidate;
    }
    if !selected.is_empty() {
        print_to_stderr(format_args!(
            "note: no declared plugin has the URL {name}, so it gets none of their settings; to \
             check it in the place of one, add --plugin NAME ({})",
            list(selected.iter().map(|plugin| &*plugin.name))
        ));
    }
    Candidate::new(Request::new(source), Origin::FlagsAlone)
}

fn from_files(args: &Args) -> anyhow::Result<Selection> {
    if let (Some(text), None) = (&args.module, &args.plugin) {
        let problem = format!(
            "give -f before each file, or add --plugin NAME to check {:?} in that plugin's place",
            Source::redact(text)
        );
        return Err(UsageError(problem).into());
    }
    let mut modules = read_files(&args.files)?;
    if let Some(name) = args.plugin.as_deref().map(str::trim) {
        let resources = || modules.iter().flatten().filter_map(|module| module.resource.as_ref());
        if modules.iter().all(Result::is_ok) && !resources().any(|it| it.is_named(name)) {
            return Err(no_such_plugin(name, resources().map(|it| &*it.plugin_name)).into());
        }
        // The problems stay, since one of them may hide a plugin of this name.
        modules.retain(|module| match module {
            Ok(module) => module.resource.as_ref().is_some_and(|it| it.is_named(name)),
            Err(_) => true,
        });
    }
    let mut selection: Selection =
        modules.into_iter().filter_map(|it| it.and_then(from_resource).transpose()).collect();
    if selection.is_empty() {
        anyhow::bail!("nothing was checked, since every plugin is disabled");
    }
    if let Some(text) = &args.module {
        let (name, source) = parse(text.trim())?;
        for candidate in selection.iter_mut().flatten() {
            replace_module(candidate, &name, source.clone());
        }
    }
    Ok(selection)
}

/// Returns `None` for a plugin that its resource turns off.
fn from_resource(module: ModuleRequest) -> Result<Option<Candidate>, Problem> {
    let Some(resource) = module.resource else {
        return Ok(Some(Candidate::new(module.request, Origin::FlagsAlone)));
    };
    let location = &resource.location;
    let invalid = |detail| Problem::new(Code::InvalidRequest, detail).with_url(location);
    let Some(settings) = resource.entry.settings().map_err(invalid)? else {
        print_to_stderr(format_args!("note: {location}: skipped, since it is disabled"));
        return Ok(None);
    };
    Ok(Some(Candidate::new(module.request, Origin::Resource(resource, Box::new(settings)))))
}

fn replace_module(candidate: &mut Candidate, name: &str, source: Source) {
    candidate.name = name.to_owned();
    if candidate.request.source.name().key() != source.name().key() {
        // The plugin's `sha256` belongs to the module that is replaced.
        (candidate.request.source, candidate.request.pin) = (source, None);
    }
    candidate.request.semver = None;
}

fn no_such_plugin<'a>(name: &str, all: impl Iterator<Item = &'a str>) -> UsageError {
    UsageError(format!("no plugin is named {name:?}; the file declares {}", list(all)))
}

fn list<'a>(mut names: impl Iterator<Item = &'a str>) -> String {
    const MAX_LISTED: usize = 10;
    let mut listed: Vec<_> = names.by_ref().take(MAX_LISTED).collect();
    listed.extend(names.next().map(|_| "…"));
    if listed.is_empty() { "none".into() } else { listed.join(", ") }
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
pub(super) fn is_path(text: &str) -> bool {
    let has_suffix = |suffix| text.to_ascii_lowercase().ends_with(suffix);
    !text.contains("://")
        && (text.starts_with(['.', '/', '~'])
            || [".wasm", ".gz", ".tar", ".tgz"].into_iter().any(has_suffix)
            || Path::new(text).exists())
}
