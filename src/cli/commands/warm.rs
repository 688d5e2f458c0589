//! `larder warm` pulls modules into the cache.

use std::{io, process::ExitCode, sync::Arc};

use futures_util::{StreamExt, stream::FuturesOrdered};
use larder_cache::Module;
use larder_fetcher::{Answer, Error, Fetcher, Plan};
use serde::Serialize;

use super::warm_plugins::DeclaredPlugins;
use crate::{
    cli::{
        module_args::{Fetchers, ModuleArgs, ModuleRequest},
        output::{Output, exit_code},
        progress::Progress,
    },
    config::Config,
    http::api_types::Problem,
};

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    modules: ModuleArgs,

    /// Keep the modules from eviction and expiry
    #[arg(long)]
    pub(super) pin: bool,

    /// With no URL: exit with 0 though a release was refused, if an older one or a fallback runs
    #[arg(long)]
    pub(super) allow_degraded: bool,

    /// Say what would happen, with no request and no write
    #[arg(long)]
    dry_run: bool,

    #[command(flatten)]
    pub(super) output: Output,
}

enum WarmResult {
    Fetched(Answer),
    Planned(Plan),
}

/// Reads what it needs from disk, and returns the work for the runtime.
pub(in crate::cli) fn prepare(
    args: Args,
    config: &Config,
) -> anyhow::Result<impl Future<Output = anyhow::Result<ExitCode>> + use<>> {
    let requests = args.modules.requests(config)?;
    let progress = Arc::new(Progress::default());
    let bars = progress.clone();
    let (fetchers, secrets) = Fetchers::new(
        config,
        &requests,
        Arc::new(move |source, event| bars.on_fetch_event(source, event)),
    )?;
    let fetcher = fetchers.default.clone();
    let plugins = (args.modules.uses_declared_plugins() && !args.dry_run)
        .then(|| DeclaredPlugins::new(config, fetcher.clone(), secrets.clone()))
        .transpose()?;
    Ok(async move {
        if !args.dry_run {
            tokio::spawn(secrets.run());
        }
        if let Some(plugins) = plugins
            && let Some(status) = plugins.warm(&fetcher, &args).await?
        {
            return Ok(status);
        }
        // Results keep the order of the arguments, and the fetcher queues the pulls by host.
        let warm_one = async |module: Result<ModuleRequest, Problem>| {
            let mut module = module?;
            if !args.dry_run {
                module.resolve(fetchers.for_module(&module)).await?;
            }
            // The future is boxed, so that its memory is freed while its result waits for earlier
            // ones.
            match Box::pin(warm(fetchers.for_module(&module), &args, &module)).await {
                Ok(done) => Ok((module.request, done)),
                Err(error) => Err(module.problem(&error)),
            }
        };
        let mut results: FuturesOrdered<_> = requests.into_iter().map(warm_one).collect();
        let mut succeeded = true;
        while let Some(result) = results.next().await {
            succeeded &= result.is_ok();
            progress.suspend(|| match &result {
                Ok((request, WarmResult::Fetched(answer))) => {
                    args.output.print_answer(answer.outcome.as_str(), &request.source, answer)
                }
                Ok((request, WarmResult::Planned(plan))) => {
                    print_plan(args.output, &request.url(), plan)
                }
                Err(problem) => args.output.print_problem(problem),
            })?;
        }
        Ok(exit_code(succeeded))
    })
}

pub(super) async fn pin(fetcher: &Fetcher, module: Module) -> Result<(), Error> {
    let store = fetcher.store().clone();
    Ok(tokio::task::spawn_blocking(move || store.pin(&module)).await??)
}

async fn warm(fetcher: &Fetcher, args: &Args, module: &ModuleRequest) -> Result<WarmResult, Error> {
    let request = &module.request;
    let answer = match (args.dry_run, module.plane()) {
        (true, None) => return fetcher.plan(request).await.map(WarmResult::Planned),
        (true, Some(plane)) => {
            return fetcher.plan_for(plane, request).await.map(WarmResult::Planned);
        }
        (false, None) => fetcher.fetch(request).await?,
        (false, Some(plane)) => fetcher.fetch_for(plane, request).await?.1,
    };
    if args.pin {
        pin(fetcher, answer.module.clone()).await?;
    }
    Ok(WarmResult::Fetched(answer))
}

fn print_plan(output: Output, url: &str, plan: &Plan) -> io::Result<()> {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Line {
        url: String,
        dry_run: bool,
        action: &'static str,
        sha256: Option<String>,
    }
    let (action, label, sha256) = match plan {
        Plan::Hit(answer) => ("none", "already cached:", Some(answer.module.digest.hex())),
        Plan::Revalidate => ("revalidate", "would revalidate", None),
        _ => ("pull", "would pull", None),
    };
    output.print_result(
        &Line { url: url.into(), dry_run: true, action, sha256 },
        format_args!("{label} {url}"),
    )
}
