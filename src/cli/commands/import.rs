//! `larder import` fills the cache from an OCI image layout.

use std::{path::PathBuf, process::ExitCode};

use larder_cache::Digest;
use larder_fetcher::{Answer, Error, Fetcher, Image, Layout, Outcome, Source};

use super::warm::pin;
use crate::{
    app::build,
    cli::output::{Output, exit_code},
    config::Config,
    error::UsageError,
    http::api_types::Problem,
};

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// An OCI image layout: a tar file or a directory
    #[arg(value_name = "FILE|DIR")]
    layout: PathBuf,

    /// The URL of its image, or the repository of its tags, if the layout does not say
    #[arg(long, value_name = "URL")]
    name: Option<String>,

    /// The digest that the index, the manifest or the module must have
    #[arg(long, value_name = "HEX")]
    sha256: Option<Digest>,

    /// Keep the modules from eviction and expiry
    #[arg(long)]
    pin: bool,

    #[command(flatten)]
    output: Output,
}

/// Reads what it needs from disk, and returns the work for the runtime.
pub(in crate::cli) fn prepare(
    args: Args,
    config: &Config,
) -> anyhow::Result<impl Future<Output = anyhow::Result<ExitCode>> + use<>> {
    let fetcher = build::local_fetcher(config)?;
    let images = match Layout::open(&args.layout) {
        Ok(layout) => layout
            .images(args.name.as_deref())
            .map_err(|error| UsageError(format!("--name: {error}")))?,
        Err(error) => vec![Err(error)],
    };
    if args.sha256.is_some() && images.len() > 1 {
        return Err(UsageError("--sha256 pins one module, so pick it with --name".into()).into());
    }
    Ok(async move {
        let mut succeeded = true;
        for image in images {
            match import(&fetcher, &args, image).await {
                Ok((source, answer)) => {
                    let is_new = answer.outcome == Outcome::Pulled;
                    args.output.print_answer(
                        if is_new { "imported" } else { "unchanged" },
                        &source,
                        &answer,
                    )?;
                }
                Err(problem) => {
                    succeeded = false;
                    args.output.print_problem(&problem)?;
                }
            }
        }
        Ok(exit_code(succeeded))
    })
}

async fn import(
    fetcher: &Fetcher,
    args: &Args,
    image: Result<Image, Error>,
) -> Result<(Source, Answer), Problem> {
    let layout = args.layout.to_string_lossy();
    let image = image.map_err(|error| Problem::from(error).with_url(layout.escape_debug()))?;
    let failed = |error| Problem::from(error).with_url(image.source());
    let answer = fetcher.import(&image, args.sha256).await.map_err(failed)?;
    if args.pin {
        pin(fetcher, answer.module.clone()).await.map_err(failed)?;
    }
    Ok((image.source().clone(), answer))
}
