//! `larder envoy-config` prints the configuration with which Envoy gets plugins from the sidecar.

use std::{net::SocketAddr, path, process::ExitCode};

use larder_envoy::{ConfigSource, ProxyOptions, XdsAddress, render_bootstrap, render_snippet};
use url::Host;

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

    /// Print a whole configuration that Envoy runs as it is
    #[arg(long)]
    bootstrap: bool,

    /// Where that Envoy takes traffic
    #[arg(
        long,
        value_name = "ADDRESS:PORT",
        requires = "bootstrap",
        default_value = "127.0.0.1:10000"
    )]
    proxy_listen: SocketAddr,

    /// What it forwards to [default: it answers requests itself, with 200]
    #[arg(long, value_name = "HOST:PORT", requires = "bootstrap", value_parser = parse_upstream)]
    upstream: Option<(Host, u16)>,

    /// Where its admin interface listens [default: it has none]
    #[arg(long, value_name = "ADDRESS:PORT", requires = "bootstrap")]
    admin: Option<SocketAddr>,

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
    let plugins = &config.dynamic.plugins;
    let yaml = if args.bootstrap {
        let (listen, upstream, admin) = (args.proxy_listen, args.upstream.clone(), args.admin);
        render_bootstrap(plugins, &source, &ProxyOptions { listen, upstream, admin })
    } else {
        render_snippet(plugins, &source)
    };
    args.output
        .print_result(&serde_saphyr::from_str::<serde_json::Value>(&yaml)?, yaml.trim_end())?;
    Ok(ExitCode::SUCCESS)
}

fn parse_upstream(text: &str) -> Result<(Host, u16), &'static str> {
    let parse = || {
        let (host, port) = text.trim().rsplit_once(':')?;
        Some((Host::parse(host).ok()?, port.parse().ok().filter(|port| *port > 0)?))
    };
    parse().ok_or("give a host and a port with no scheme, such as app.internal:8080 or [::1]:8080")
}
