//! `larder warm` with no URL makes one attempt at each declared plugin.

use std::{io, process::ExitCode};

use futures_util::FutureExt;
use larder_credentials::Secrets;
use larder_envoy::EnvoyDelivery;
use larder_fetcher::Fetcher;
use larder_plugins::{DynamicConfig, Plugins, StateDirBusy, Status, Supervisor};
use serde::Serialize;

use super::warm::{Args, pin};
use crate::{
    app::build,
    cli::output::{Output, exit_code, print_to_stderr},
    config::Config,
};

pub(super) struct DeclaredPlugins {
    plugins: Plugins,
    dynamic: DynamicConfig,
    supervisor: Supervisor,
}

impl DeclaredPlugins {
    pub(super) fn new(config: &Config, fetcher: Fetcher, secrets: Secrets) -> io::Result<Self> {
        let supervisor = Supervisor::default();
        let plugins = build::plugins(
            config,
            fetcher,
            secrets,
            EnvoyDelivery::default(),
            build::runner(config)?,
            supervisor.clone(),
        );
        Ok(Self { plugins, dynamic: config.dynamic.clone(), supervisor })
    }

    /// Returns `None` if a sidecar is already running these plugins.
    pub(super) async fn warm(
        &self,
        fetcher: &Fetcher,
        args: &Args,
    ) -> anyhow::Result<Option<ExitCode>> {
        let Self { plugins, dynamic, supervisor } = self;
        match plugins.apply(dynamic).await {
            Err(error) if error.is::<StateDirBusy>() => {
                print_to_stderr(
                    "note: a sidecar is running these plugins, so this only fills the cache",
                );
                return Ok(None);
            }
            applied => applied?,
        }
        supervisor.unless_panicked(plugins.until_all_are_tried().map(Ok)).await?;
        let declared = plugins.statuses().0.into_iter().filter(|status| status.is_declared);
        pin_and_report(fetcher, args, &declared.collect::<Vec<_>>()).await.map(Some)
    }
}

/// An outage does not fail the command while the plugin has something to run, so that an init
/// container does not keep a pod from starting.
async fn pin_and_report(
    fetcher: &Fetcher,
    args: &Args,
    plugins: &[Status],
) -> anyhow::Result<ExitCode> {
    for module in plugins.iter().filter(|_| args.pin).filter_map(|plugin| plugin.sha256.as_ref()) {
        pin(fetcher, fetcher.module(module.parse()?).await?).await?;
    }
    let has_failed =
        |plugin: &Status| plugin.blocks_traffic() || plugin.is_refused && !args.allow_degraded;
    plugins.iter().try_for_each(|plugin| print_plugin(args.output, plugin, has_failed(plugin)))?;
    Ok(exit_code(!plugins.iter().any(has_failed)))
}

/// The JSON has the fields of a lookup and, with `detail`, those of a problem, so that it reads
/// like the other output of `warm`.
fn print_plugin(output: Output, plugin: &Status, has_failed: bool) -> io::Result<()> {
    #[derive(Serialize)]
    struct Line<'a> {
        #[serde(flatten)]
        status: &'a Status,
        #[serde(skip_serializing_if = "Option::is_none")]
        detail: Option<&'a str>,
    }
    let Status { name, state, url, .. } = plugin;
    if let Some(reason) = plugin.reason().filter(|_| !output.json) {
        let level = if has_failed { "error" } else { "warning" };
        let code = plugin.code.as_ref().map(|code| format!("{code}: ")).unwrap_or_default();
        print_to_stderr(format_args!("{level}: {name}: {code}{reason}"));
    }
    let text = format_args!(
        "{state} {name}: {url}\n  {}",
        plugin.path.as_deref().unwrap_or("the stand-in")
    );
    output.print_result(&Line { status: plugin, detail: plugin.error.as_deref() }, text)
}
