//! `larder export` writes modules to an OCI image layout. If any module fails, no file is written.

use std::{
    collections::HashSet,
    ffi::OsStr,
    fs::Permissions,
    os::unix::fs::PermissionsExt,
    path::{self, Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use anyhow::Context;
use larder_fetcher::{Code, Error, Export, Exported, Fetcher, Request, Source};
use larder_plugins::{running_versions, text::short_digest};
use serde::Serialize;
use tempfile::NamedTempFile;

use crate::{
    cli::{
        module_args::{Fetchers, ModuleArgs, ModuleRequest, Requests, deduplicate},
        output::{Output, print_to_stderr},
        progress::Progress,
    },
    config::Config,
    error::UsageError,
    format::{count, size},
    http::api_types::{Lookup, Problem},
};

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// The tar file to write
    #[arg(short = 'o', long = "output", value_name = "FILE.tar")]
    file: PathBuf,

    #[command(flatten)]
    modules: ModuleArgs,

    #[command(flatten)]
    output: Output,
}

/// Reads what it needs from disk, and returns the work for the runtime.
pub(in crate::cli) fn prepare(
    args: Args,
    config: &Config,
) -> anyhow::Result<impl Future<Output = anyhow::Result<ExitCode>> + use<>> {
    let is_compressed = args
        .file
        .extension()
        .is_some_and(|extension| ["gz", "tgz", "zst", "zip"].map(OsStr::new).contains(&extension));
    if is_compressed
        || args.file == Path::new("-")
        || args.file.metadata().is_ok_and(|metadata| !metadata.is_file())
    {
        return Err(
            UsageError("--output names a plain tar file, such as plugins.tar".into()).into()
        );
    }
    let mut requests = args.modules.requests(config)?;
    if args.modules.uses_declared_plugins() {
        requests = requests_as_running(config)?;
    }

    let progress = Arc::new(Progress::default());
    let bars = progress.clone();
    let (fetchers, secrets) = Fetchers::new(
        config,
        &requests,
        Arc::new(move |source, event| bars.on_fetch_event(source, event)),
    )?;
    let dir = path::absolute(&args.file)?.parent().map(Path::to_owned).unwrap_or_default();
    let temp_file = tempfile::Builder::new()
        .prefix(".larder-export-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(&dir)
        .with_context(|| format!("cannot write to {}", dir.display()))?;
    let export = Export::new(fetchers.default.clone(), temp_file.reopen()?, dir)?;
    Ok(async move {
        tokio::spawn(secrets.run());
        write(&args, export, &fetchers, deduplicate(requests), temp_file, &progress).await
    })
}

/// Returns requests for the declared plugins as they run, and for their fallbacks. A degraded
/// plugin is requested by digest, since its tag may name a release that the sidecar has refused.
/// Under `semver`, the running tag is requested for the same reason.
fn requests_as_running(config: &Config) -> anyhow::Result<Requests> {
    let (plugins, versions) = (&config.dynamic.plugins, running_versions(&config.state_dir)?);
    let running = plugins.iter().map(|plugin| {
        let (name, mut request) = (&plugin.name, plugin.wanted.request.clone());
        let running_tag = versions.get(name).and_then(|it| request.source.tag_in(&it.url));
        let in_range = running_tag.filter(|tag| request.semver.as_ref().is_some_and(|it| it.contains(tag)));
        request = in_range.and_then(|tag| request.for_tag(tag)).unwrap_or(request);
        match versions.get(name).filter(|it| it.is_degraded).map(|it| (&it.url, &it.digest)) {
            Some((url, digest)) if *url == request.source.to_string() && request.pin.is_none() => {
                print_to_stderr(format_args!(
                    "note: {name} is degraded, so this exports what it runs: {digest}"
                ));
                request.pin = Some(*digest);
            }
            // The sidecar that imports the file would have no older version to keep running.
            Some((url, digest)) => {
                let detail = format!(
                    "{name} is degraded: it runs {digest} from {url}, and its declared version does not run; \
                     declare one that runs, or give the URLs to export"
                );
                return Err(Problem::new(Code::InvalidRequest, detail).with_url(&request.source));
            }
            None => {}
        }
        Ok(request.into())
    });
    let fallbacks = plugins.iter().filter_map(|plugin| Some(plugin.fallback.clone()?.request));
    Ok(running.chain(fallbacks.map(|request| Ok(request.into()))).collect())
}

async fn write(
    args: &Args,
    mut export: Export,
    fetchers: &Fetchers,
    requests: Requests,
    temp_file: NamedTempFile,
    progress: &Progress,
) -> anyhow::Result<ExitCode> {
    let (mut done, mut has_failed) = (Vec::new(), false);
    let mut added = HashSet::new();
    for module in requests {
        let result = async {
            let mut module = module?;
            let fetcher = fetchers.for_module(&module);
            module.resolve(fetcher).await?;
            add(&mut export, fetcher, &module, &mut added)
                .await
                .map_err(|error| module.problem(&error))
        };
        match result.await {
            Ok(images) => done.extend(images),
            Err(problem) => {
                has_failed = true;
                progress.suspend(|| args.output.print_problem(&problem))?;
            }
        }
    }
    let name = args.file.display();
    if has_failed {
        progress.suspend(|| print_to_stderr(format_args!("error: {name} was not written")));
        return Ok(ExitCode::FAILURE);
    }
    let (tags, path) = (export.finish().await?, args.file.clone());
    let persist = move || temp_file.persist(path).map_err(|failed| failed.error)?.metadata();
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
            progress.suspend(|| print_to_stderr(format_args!("warning: {source}: {warning}")));
        }
        let text = format!(
            "exported {source} ({}, {}, {}) with the tag {tag}",
            short_digest(&answer.module.digest.hex()),
            size(answer.module.size),
            count(*signatures, "signature")
        );
        progress.suspend(|| {
            args.output.print_result(&Line { lookup, tag, signatures: *signatures, gaps }, text)
        })?;
    }
    args.output.print_summary(format_args!("wrote {name} ({})", size(written.len())))?;
    Ok(ExitCode::SUCCESS)
}

/// Adds a module's images to the export, except those already `added` for another resource.
async fn add(
    export: &mut Export,
    fetcher: &Fetcher,
    module: &ModuleRequest,
    added: &mut HashSet<Request>,
) -> Result<Vec<(Source, Exported)>, Error> {
    let mut requests = vec![module.request.clone()];
    if let Some(plane) = module.plane() {
        let (loaded, _) = fetcher.fetch_for(plane, &module.request).await?;
        // The control plane would load another entry of the index than an import picks, so that
        // entry is also exported, by its digest.
        if loaded != module.request {
            requests[0].pin = None;
            requests.push(loaded);
        }
    }
    let mut images = Vec::new();
    for request in requests.into_iter().filter(|request| added.insert(request.clone())) {
        let exported = export.add_through(fetcher, &request).await?;
        images.push((request.source, exported));
    }
    Ok(images)
}
