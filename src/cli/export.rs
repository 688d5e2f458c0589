//! `larder export`: all of the modules in one file, or else no file.

use std::{
    ffi::OsStr,
    fs::Permissions,
    os::unix::fs::PermissionsExt,
    path::{self, Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use anyhow::Context;
use larder_fetcher::{Export, Exported, Request};
use serde::Serialize;
use tempfile::NamedTempFile;

use super::{
    output::{Output, complain},
    progress::Progress,
    wanted::{Requests, Wanted, each_once},
};
use crate::{
    config::{Config, Invalid},
    plugins::StateDir,
    wire::{Lookup, Problem},
    words::{count, short, size},
};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The tar file to write
    #[arg(short = 'o', long = "output", value_name = "FILE.tar")]
    file: PathBuf,

    #[command(flatten)]
    wanted: Wanted,

    #[command(flatten)]
    output: Output,
}

/// Reads what it needs from disk, and returns the work for the runtime.
pub(super) fn prepare(
    args: Args,
    config: &Config,
) -> anyhow::Result<impl Future<Output = anyhow::Result<ExitCode>> + use<>> {
    let is_compressed = args
        .file
        .extension()
        .is_some_and(|it| ["gz", "tgz", "zst", "zip"].map(OsStr::new).contains(&it));
    if is_compressed
        || args.file == Path::new("-")
        || args.file.metadata().is_ok_and(|it| !it.is_file())
    {
        return Err(Invalid("--output names a plain tar file, such as plugins.tar".into()).into());
    }
    let mut requests = args.wanted.requests(config)?;
    if args.wanted.means_declared() {
        requests = as_they_run(config)?;
    }

    let progress = Arc::new(Progress::default());
    let bars = progress.clone();
    let (fetcher, secrets) =
        config.fetcher(Arc::new(move |source, event| bars.observe(source, event)))?;
    let dir = path::absolute(&args.file)?.parent().map(Path::to_owned).unwrap_or_default();
    let draft = tempfile::Builder::new()
        .prefix(".larder-export-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(&dir)
        .with_context(|| format!("cannot write to {}", dir.display()))?;
    let export = Export::new(fetcher, draft.reopen()?, dir)?;
    Ok(async move {
        tokio::spawn(secrets.run());
        write(&args, export, each_once(requests), draft, &progress).await
    })
}

/// The declared plugins and their fallbacks. A tag may name a release that the sidecar has turned down.
fn as_they_run(config: &Config) -> anyhow::Result<Requests> {
    let (plugins, degraded) =
        (&config.wishes.plugins, StateDir::degraded_versions(&config.state_dir)?);
    let wanted = plugins.iter().map(|plugin| {
        let (name, mut request) = (&plugin.name, plugin.wanted.request.clone());
        match degraded.get(name) {
            Some((url, digest)) if *url == request.source.to_string() && request.pin.is_none() => {
                complain(format_args!(
                    "note: {name} is degraded, so this exports what it runs: {digest}"
                ));
                request.pin = Some(*digest);
            }
            Some((url, _)) => {
                complain(format_args!(
                    "warning: {name} is degraded: this exports the declared version, not the one from {url} that it runs"
                ));
            }
            None => {}
        }
        request
    });
    let fallbacks = plugins.iter().filter_map(|plugin| Some(plugin.fallback.clone()?.request));
    Ok(wanted.chain(fallbacks).map(Ok).collect())
}

async fn write(
    args: &Args,
    mut export: Export,
    requests: Requests,
    draft: NamedTempFile,
    progress: &Progress,
) -> anyhow::Result<ExitCode> {
    let (mut done, mut has_failed) = (Vec::new(), false);
    for request in requests {
        let mut add = async |request: Request| match export.add(&request).await {
            Ok(exported) => Ok((request.source, exported)),
            Err(error) => Err(Problem::from(error).about(request.source)),
        };
        match async { add(request?).await }.await {
            Ok(result) => done.push(result),
            Err(problem) => {
                has_failed = true;
                progress.above(|| args.output.problem(&problem))?;
            }
        }
    }
    let name = args.file.display();
    if has_failed {
        progress.above(|| complain(format_args!("error: {name} was not written")));
        return Ok(ExitCode::FAILURE);
    }
    let (tags, path) = (export.finish().await?, args.file.clone());
    let persist = move || draft.persist(path).map_err(|failed| failed.error)?.metadata();
    let written = tokio::task::spawn_blocking(persist).await?;
    let written = written.with_context(|| format!("cannot write {name}"))?;

    for ((source, exported), tag) in done.iter().zip(&tags) {
        #[derive(Serialize)]
        struct Line<'a> {
            #[serde(flatten)]
            lookup: Lookup,
            tag: &'a str,
            signatures: usize,
            gaps: Vec<String>,
        }
        let Exported { answer, signatures, gaps, .. } = exported;
        let lookup = Lookup::new(source, answer);
        let gaps: Vec<_> = gaps.iter().map(ToString::to_string).collect();
        for warning in lookup.warning.iter().chain(&gaps) {
            progress.above(|| complain(format_args!("warning: {source}: {warning}")));
        }
        let text = format!(
            "exported {source} ({}, {}, {}) with the tag {tag}",
            short(&answer.module.digest.hex()),
            size(answer.module.size),
            count(*signatures, "signature")
        );
        progress.above(|| {
            args.output.result(&Line { lookup, tag, signatures: *signatures, gaps }, text)
        })?;
    }
    args.output.summary(format_args!("wrote {name} ({})", size(written.len())))?;
    Ok(ExitCode::SUCCESS)
}
