//! `larder push` checks a local module, and publishes it if it passes.

use std::{path::PathBuf, process::ExitCode};

use larder_cache::Digest;
use larder_fetcher::{Fetcher, Request, Source};
use serde::Serialize;

use super::{checker::Checker, outcome::Outcome, plugin_args::PluginArgs, print, selection};
use crate::{
    app::build,
    cli::output::{Output, print_to_stderr},
    config::Config,
    error::UsageError,
    http::api_types::Problem,
};

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// The module, or an archive that holds it
    file: String,

    /// Where to publish it, such as oci://registry.example/team/auth:v1
    url: String,

    /// Run the tests in this file [default: those of --plugin]
    #[arg(long, value_name = "FILE")]
    tests: Option<PathBuf>,

    /// Check it with the settings and tests of this plugin of --config [default: the one that follows URL]
    #[arg(long, value_name = "NAME")]
    plugin: Option<String>,

    /// Push nothing if the module does worse than this one, the release before it
    #[arg(long, value_name = "URL|PATH")]
    against: Option<String>,

    #[command(flatten)]
    settings: PluginArgs,

    /// Push nothing if the verdict is inconclusive, either
    #[arg(long)]
    strict: bool,

    /// Run the trial even if its verdict is stored, and store none
    #[arg(long)]
    fresh: bool,

    /// Use only the credentials of this Secret
    #[arg(long, value_name = "NAME")]
    secret: Option<String>,

    #[command(flatten)]
    output: Output,
}

/// Reads what it needs from disk, and returns the work for the runtime.
pub(in crate::cli) fn prepare(
    args: Args,
    config: &Config,
) -> anyhow::Result<impl Future<Output = anyhow::Result<ExitCode>> + use<>> {
    let Args { file, url, tests, plugin, against, settings, strict, fresh, secret, output } = args;
    if !selection::is_path(file.trim()) {
        let problem = format!(
            "{:?} is no file; the module comes first, and then the URL",
            Source::redact(&file)
        );
        return Err(UsageError(problem).into());
    }
    let mut target = Request::new(parse_target(&url)?);
    target.secret = secret.filter(|name| !name.is_empty());

    let plugin =
        plugin.map_or_else(|| plugin_following(&target.source, config), |name| Ok(Some(name)))?;
    let check = super::Args {
        module: Some(file),
        plugin,
        tests,
        against,
        settings,
        fresh,
        ..Default::default()
    };
    let mut selection = selection::select(&check, config)?;
    let checker = Checker::new(&check, config, true, selection::older_module(&check, &selection)?)?;
    let candidate = selection.swap_remove(0).map_err(|problem| UsageError(problem.detail))?;
    // What is uploaded is the checked copy, so a build that rewrites the file changes nothing.
    let options = build::fetcher_options(config)?;
    let secrets = options.secrets.clone();
    let fetcher = Fetcher::new(checker.scratch_store(), options);
    fetcher.check_tls_files().map_err(|error| UsageError(error.to_string()))?;
    Ok(async move {
        tokio::spawn(secrets.run());
        push_if_passed(&fetcher, &checker.check(candidate).await, &target, strict, output).await
    })
}

async fn push_if_passed(
    fetcher: &Fetcher,
    outcome: &Outcome,
    target: &Request,
    is_strict: bool,
    output: Output,
) -> anyhow::Result<ExitCode> {
    let Outcome::Checked(checked) = outcome else {
        print::outcome(output, outcome, false)?;
        return Ok(ExitCode::FAILURE);
    };
    // Scripts read the digest from stdout, so the report goes to stderr.
    if !output.json {
        print_to_stderr(checked);
    }
    let url = target.source.to_string();
    let line = |manifest_digest| Line { url: &url, manifest_digest, check: print::json(checked) };
    let Some(module) = checked.findings.module.as_ref().filter(|_| outcome.is_success(is_strict))
    else {
        print_to_stderr(format_args!(
            "error: nothing was pushed, since the verdict is {}",
            checked.verdict()
        ));
        if output.json {
            output.print_result(&line(None), "")?;
        }
        return Ok(ExitCode::FAILURE);
    };
    match fetcher.push(module, target).await {
        Ok(image) => {
            print_to_stderr(format_args!("pushed     {url}"));
            output.print_result(&line(Some(image.digest)), image.digest)?;
            Ok(ExitCode::SUCCESS)
        }
        Err(error) => {
            output.print_problem(&Problem::from(error).with_url(url))?;
            Ok(ExitCode::FAILURE)
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Line<'a, Check> {
    url: &'a str,
    /// `None` if nothing was pushed.
    manifest_digest: Option<Digest>,
    check: Check,
}

/// The declared plugin that would get this release, whose settings and tests then apply.
fn plugin_following(target: &Source, config: &Config) -> Result<Option<String>, UsageError> {
    let url = target.to_string();
    let follows = |request: &Request| match (&request.semver, request.source.tag_in(&url)) {
        (Some(range), Some(tag)) => range.contains(tag),
        _ => request.semver.is_none() && request.source == *target,
    };
    let plugins = config.dynamic.plugins.iter().filter(|plugin| follows(&plugin.wanted.request));
    match &plugins.map(|plugin| plugin.name.clone()).collect::<Vec<_>>()[..] {
        names @ [_, _, ..] => Err(UsageError(format!(
            "several plugins follow {url}; choose one with --plugin: {}",
            names.join(", ")
        ))),
        names => Ok(names.first().cloned()),
    }
}

fn parse_target(url: &str) -> Result<Source, UsageError> {
    let source: Source = url.parse().map_err(|error| UsageError(format!("{error}")))?;
    // Without this, `larder push plugin.wasm auth:v1` would publish on Docker Hub by surprise.
    let is_hub_by_default = source.to_string().starts_with("oci://docker.io/")
        && !url.to_ascii_lowercase().contains("docker.io");
    if source.tag_in(&source.to_string()).is_none() || is_hub_by_default {
        let form = "a push needs a registry, a repository and no digest, as in oci://registry.example/team/auth:v1";
        return Err(UsageError(form.into()));
    }
    Ok(source)
}
