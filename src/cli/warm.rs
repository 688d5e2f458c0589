use std::{io, process::ExitCode, sync::Arc};

use futures_util::{StreamExt, stream::FuturesOrdered};
use larder_cache::Digest;
use larder_fetcher::{Answer, Error, Fetcher, Plan, Policy, Request, Source};
use serde::Serialize;
use tokio::sync::Semaphore;

use super::{
    output::{Output, complain, exit_code, size},
    progress::Progress,
};
use crate::{
    config::{Config, Invalid},
    wire::{Lookup, Problem},
};

#[derive(clap::Args)]
pub(super) struct Args {
    /// oci://, https://, http:// or file:// URLs; no scheme means oci://
    #[arg(value_name = "URL", required = true)]
    urls: Vec<String>,

    /// Always, IfNotPresent or Never [default: Always for latest and files, else IfNotPresent]
    #[arg(long)]
    policy: Option<Policy>,

    /// The digest that the index, the manifest or the module must have
    #[arg(long, value_name = "HEX")]
    sha256: Option<Digest>,

    /// Use only the credentials of this Secret
    #[arg(long, value_name = "NAME")]
    secret: Option<String>,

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
    if args.sha256.is_some() && args.urls.len() > 1 {
        return Err(Invalid("--sha256 pins one module, so give one URL".into()).into());
    }
    let progress = Arc::new(Progress::default());
    let bars = progress.clone();
    let (fetcher, secrets) =
        config.fetcher(Arc::new(move |source, event| bars.observe(source, event)))?;
    Ok(async move {
        if !args.dry_run {
            tokio::spawn(secrets.run());
        }
        // Results keep the order of the arguments, and a slow one holds up no other pull.
        let turns = Semaphore::new(PARALLEL);
        let warm_in_turn = async |url| {
            let _turn = turns.acquire().await;
            warm(&fetcher, &args, url).await
        };
        let mut results: FuturesOrdered<_> =
            args.urls.iter().map(|url| warm_in_turn(url.as_str())).collect();
        let mut succeeded = true;
        while let Some(result) = results.next().await {
            succeeded &= result.is_ok();
            progress.above(|| match &result {
                Ok((source, Done::Fetched(answer))) => report(args.output, source, answer),
                Ok((source, Done::Planned(plan))) => report_plan(args.output, source, plan),
                Err(problem) => args.output.problem(problem),
            })?;
        }
        Ok(exit_code(succeeded))
    })
}

async fn warm(fetcher: &Fetcher, args: &Args, url: &str) -> Result<(Source, Done), Problem> {
    let source: Source =
        url.parse().map_err(|error| Problem::from(error).about(Source::redact(url)))?;
    let mut request = Request::new(source);
    (request.policy, request.pin) = (args.policy, args.sha256);
    request.secret = args.secret.clone().filter(|name| !name.is_empty());
    let done = async {
        if args.dry_run {
            return Ok(Done::Planned(fetcher.plan(&request).await?));
        }
        let answer = fetcher.fetch(&request).await?;
        if args.pin {
            let (store, module) = (fetcher.store().clone(), answer.module.clone());
            tokio::task::spawn_blocking(move || store.pin(&module)).await??;
        }
        Ok(Done::Fetched(answer))
    };
    let done = done.await.map_err(|error: Error| Problem::from(error).about(&request.source))?;
    Ok((request.source, done))
}

fn report(output: Output, source: &Source, answer: &Answer) -> io::Result<()> {
    if let Some(failure) = &answer.failure {
        complain(format_args!("warning: {source}: keeping the cached copy: {failure}"));
    }
    let Answer { outcome, module, .. } = answer;
    let text =
        format_args!("{outcome} {source} ({})\n  {}", size(module.size), module.path.display());
    output.result(&Lookup::new(source, answer), text)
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
