use std::{path, process::ExitCode};

use super::output::Output;
use crate::{
    config::{Address, Config, Invalid},
    envoy::snippet::{Delivery, render},
};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Use the files in envoy.dir, though envoy.xdsListen is set too
    #[arg(long)]
    files: bool,

    /// Use delta xDS instead of state-of-the-world
    #[arg(long, conflicts_with = "files")]
    delta: bool,

    #[command(flatten)]
    output: Output,
}

pub(super) fn run(config: &Config, args: &Args) -> anyhow::Result<ExitCode> {
    let is_relay = config.envoy.upstream.is_some() && !args.files;
    let delivery =
        match (config.envoy.xds_listen.clone().filter(|_| !args.files), &config.envoy.dir) {
            _ if config.wishes.plugins.is_empty() && !is_relay => {
                return Err(Invalid(
                    "no plugin is declared; give a --config that has `plugins` or `envoy.upstream`"
                        .into(),
                )
                .into());
            }
            (Some(Address::Unix(socket)), _) => Delivery::Grpc {
                address: Address::Unix(path::absolute(socket)?),
                delta: args.delta,
                is_relay,
            },
            (Some(address), _) => Delivery::Grpc { address, delta: args.delta, is_relay },
            (None, Some(dir)) if !args.delta => Delivery::Files(path::absolute(dir)?),
            (None, _) => {
                let key = if args.files { "envoy.dir" } else { "envoy.xdsListen" };
                return Err(
                    Invalid(format!("nothing delivers the plugins that way; set {key}")).into()
                );
            }
        };
    let yaml = render(&config.wishes.plugins, &delivery);
    args.output.result(&serde_saphyr::from_str::<serde_json::Value>(&yaml)?, yaml.trim_end())?;
    Ok(ExitCode::SUCCESS)
}
