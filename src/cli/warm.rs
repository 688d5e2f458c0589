use std::{io, process::ExitCode, sync::Arc};

use futures_util::{StreamExt, stream::FuturesOrdered};
use larder_cache::Module;
use larder_fetcher::{Answer, Error, Fetcher, Plan, Request, Source};
use serde::Serialize;
use tokio::sync::Semaphore;

use super::{
    output::{Output, complain, exit_code},
    progress::Progress,
    wanted::Wanted,
};
use crate::{
    config::Config,
    plugins::{Busy, Plugins, Status},
    wire::Problem,
};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    wanted: Wanted,

    /// Keep the modules from eviction and expiry
    #[arg(long)]
    pin: bool,

    /// Say what would happen, with no request and no write
    #[arg(long)]
    dry_run: bool,

    #[command(flatten)]
    output: Output,
}

enum Done {
    Fetched(Answer),
    Planned(Plan),
}

/// Reads what it needs from disk, and returns the work for the runtime.
pub(super) fn prepare(
    args: Args,
    config: &Config,
) -> anyhow::Result<impl Future<Output = anyhow::Result<ExitCode>> + use<>> {
    let requests = args.wanted.requests(config)?;
    let progress = Arc::new(Progress::default());
    let bars = progress.clone();
    let (fetcher, secrets) =
        config.fetcher(Arc::new(move |source, event| bars.observe(source, event)))?;
    let plugins = (args.wanted.means_declared() && !args.dry_run)
        .then(|| Plugins::new(config, fetcher.clone(), secrets.clone()))
        .transpose()?;
    let wishes = config.wishes.clone();
    Ok(async move {
        if !args.dry_run {
            tokio::spawn(secrets.run());
        }
        if let Some(plugins) = plugins {
            match plugins.apply(&wishes).await {
                Err(error) if error.is::<Busy>() => {
                    complain(
                        "note: a sidecar is running these plugins, so this only fills the cache",
                    );
                }
                applied => {
                    applied?;
                    plugins.until_all_are_tried().await;
                    let declared =
                        plugins.statuses().0.into_iter().filter(|status| status.is_declared);
                    return conclude(&fetcher, &args, &declared.collect::<Vec<_>>()).await;
                }
            }
        }
        // Results keep the order of the arguments, and a slow one holds up no other pull.
        let turns = Semaphore::new(PARALLEL);
        let warm_in_turn = async |request: Result<Request, Problem>| {
            let _turn = turns.acquire().await;
            warm(&fetcher, &args, request?).await
        };
        let mut results: FuturesOrdered<_> = requests.into_iter().map(warm_in_turn).collect();
        let mut succeeded = true;
        while let Some(result) = results.next().await {
            succeeded &= result.is_ok();
            progress.above(|| match &result {
                Ok((source, Done::Fetched(answer))) => {
                    args.output.answer(answer.outcome.as_str(), source, answer)
                }
                Ok((source, Done::Planned(plan))) => report_plan(args.output, source, plan),
                Err(problem) => args.output.problem(problem),
            })?;
        }
        Ok(exit_code(succeeded))
    })
}

/// Fails as `/readyz` would, so that an init container holds a pod back only when it must.
async fn conclude(fetcher: &Fetcher, args: &Args, plugins: &[Status]) -> anyhow::Result<ExitCode> {
    for module in plugins.iter().filter(|_| args.pin).filter_map(|plugin| plugin.sha256.as_ref()) {
        pin(fetcher, fetcher.module(module.parse()?).await?).await?;
    }
    plugins.iter().try_for_each(|plugin| report_plugin(args.output, plugin))?;
    Ok(exit_code(!plugins.iter().any(Status::blocks_traffic)))
}

pub(super) async fn pin(fetcher: &Fetcher, module: Module) -> Result<(), Error> {
    let store = fetcher.store().clone();
    Ok(tokio::task::spawn_blocking(move || store.pin(&module)).await??)
}

async fn warm(fetcher: &Fetcher, args: &Args, request: Request) -> Result<(Source, Done), Problem> {
    let done = async {
        if args.dry_run {
            return Ok(Done::Planned(fetcher.plan(&request).await?));
        }
        let answer = fetcher.fetch(&request).await?;
        if args.pin {
            pin(fetcher, answer.module.clone()).await?;
        }
        Ok(Done::Fetched(answer))
    };
    let done = done.await.map_err(|error: Error| Problem::from(error).about(&request.source))?;
    Ok((request.source, done))
}

/// A status has the fields of a lookup's answer, and with `detail` those of a problem.
fn report_plugin(output: Output, plugin: &Status) -> io::Result<()> {
    #[derive(Serialize)]
    struct Line<'a> {
        #[serde(flatten)]
        status: &'a Status,
        #[serde(skip_serializing_if = "Option::is_none")]
        detail: Option<&'a str>,
    }
    let Status { name, state, url, .. } = plugin;
    if let Some(reason) = plugin.reason().filter(|_| !output.json) {
        let level = if plugin.blocks_traffic() { "error" } else { "warning" };
        let code = plugin.code.as_ref().map(|code| format!("{code}: ")).unwrap_or_default();
        complain(format_args!("{level}: {name}: {code}{reason}"));
    }
    let text = format_args!(
        "{state} {name}: {url}\n  {}",
        plugin.path.as_deref().unwrap_or("the stand-in")
    );
    output.result(&Line { status: plugin, detail: plugin.error.as_deref() }, text)
}

fn report_plan(output: Output, source: &Source, plan: &Plan) -> io::Result<()> {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Line {
        url: String,
        dry_run: bool,
        action: &'static str,
        sha256: Option<String>,
    }
    let (action, words, sha256) = match plan {
        Plan::Hit(answer) => ("none", "already cached:", Some(answer.module.digest.hex())),
        Plan::Revalidate => ("revalidate", "would revalidate", None),
        _ => ("pull", "would pull", None),
    };
    output.result(
        &Line { url: source.to_string(), dry_run: true, action, sha256 },
        format_args!("{words} {source}"),
    )
}

/// Pulls spend most of their time waiting. The fetcher bounds downloads further.
const PARALLEL: usize = 32;
