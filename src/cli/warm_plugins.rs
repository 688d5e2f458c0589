//! `warm` with no URL: one attempt at each declared plugin.

use std::{io, process::ExitCode};

use larder_fetcher::Fetcher;
use serde::Serialize;

use super::{
    output::{Output, complain, exit_code},
    warm::{Args, pin},
};
use crate::plugins::{Busy, Plugins, Status, Wishes};

/// `None` if a sidecar is running these plugins.
pub(super) async fn run(
    plugins: &Plugins,
    wishes: &Wishes,
    fetcher: &Fetcher,
    args: &Args,
) -> anyhow::Result<Option<ExitCode>> {
    match plugins.apply(wishes).await {
        Err(error) if error.is::<Busy>() => {
            complain("note: a sidecar is running these plugins, so this only fills the cache");
            return Ok(None);
        }
        applied => applied?,
    }
    plugins.until_all_are_tried().await;
    let declared = plugins.statuses().0.into_iter().filter(|status| status.is_declared);
    conclude(fetcher, args, &declared.collect::<Vec<_>>()).await.map(Some)
}

/// Fails as `/readyz` would, so that an init container holds a pod back only when it must.
async fn conclude(fetcher: &Fetcher, args: &Args, plugins: &[Status]) -> anyhow::Result<ExitCode> {
    for module in plugins.iter().filter(|_| args.pin).filter_map(|plugin| plugin.sha256.as_ref()) {
        pin(fetcher, fetcher.module(module.parse()?).await?).await?;
    }
    plugins.iter().try_for_each(|plugin| report_plugin(args.output, plugin))?;
    Ok(exit_code(!plugins.iter().any(Status::blocks_traffic)))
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
