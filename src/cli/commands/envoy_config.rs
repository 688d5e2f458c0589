//! `larder envoy-config` prints the configuration with which Envoy gets plugins from the sidecar.

use std::{path, process::ExitCode};

use larder_envoy::{ConfigSource, XdsAddress, render_snippet};

use crate::{
    cli::output::Output,
    config::{Address, Config},
    error::UsageError,
};

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// Use the files in envoy.dir, though envoy.xdsListen is set too
    #[arg(long)]
    files: bool,

    /// Use delta xDS instead of state-of-the-world
    #[arg(long, conflicts_with = "files")]
    delta: bool,

    #[command(flatten)]
    output: Output,
}

pub(in crate::cli) fn run(config: &Config, args: &Args) -> anyhow::Result<ExitCode> {
    let is_relay = config.envoy.upstream.is_some() && !args.files;
    let source = match (config.envoy.xds_listen.clone().filter(|_| !args.files), &config.envoy.dir)
    {
        _ if config.dynamic.plugins.is_empty() && !is_relay => {
            return Err(UsageError(
                "no plugin is declared; give a --config that has `plugins` or `envoy.upstream`"
                    .into(),
            )
            .into());
        }
        (Some(Address::Unix(socket)), _) => ConfigSource::Grpc {
            address: XdsAddress::Unix(path::absolute(socket)?),
            delta: args.delta,
            is_relay,
        },
        (Some(Address::Tcp(address)), _) => {
            ConfigSource::Grpc { address: XdsAddress::Tcp(address), delta: args.delta, is_relay }
        }
        (None, Some(dir)) if !args.delta => ConfigSource::Files(path::absolute(dir)?),
        (None, _) => {
            let key = if args.files { "envoy.dir" } else { "envoy.xdsListen" };
            return Err(
                UsageError(format!("nothing delivers the plugins that way; set {key}")).into()
            );
        }
    };
    let yaml = render_snippet(&config.dynamic.plugins, &source);
    args.output
        .print_result(&serde_saphyr::from_str::<serde_json::Value>(&yaml)?, yaml.trim_end())?;
    Ok(ExitCode::SUCCESS)
}
