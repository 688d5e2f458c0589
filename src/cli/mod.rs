//! Defines the command line, and runs its commands. Results go to stdout, and progress and logs to
//! stderr.

mod arguments;
mod client;
mod commands;
mod module_args;
mod output;
mod progress;
mod pull_args;
mod runtime;
mod wait;

use std::{ffi::OsString, io::Write, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use larder_cache::DigestPrefix;

pub(crate) use self::output::print_to_stderr;
use self::{
    commands::{
        check, drain, envoy_config, export, import, list, maintenance, plugins, remove, validate,
        warm,
    },
    output::Output,
    runtime::{block_on, block_on_for_tenants, unless_interrupted},
};
use crate::{
    app::{build, serve},
    config::{Config, Flags, NonZeroDuration, ServeFlags},
    logging,
};

/// Pulls Wasm plugins from registries, validates and caches them, and serves them to a proxy
#[derive(Parser)]
#[command(
    name = "larder",
    version = crate::VERSION,
    after_help = "\
Examples:
  larder check plugin.wasm
  larder warm oci://registry.example/team/auth:v1
  larder serve --config larder.yaml
  curl 'localhost:7870/v1/lookup?url=oci://registry.example/team/auth:v1'

Exit status: 0 done, 1 something failed, 2 wrong usage or configuration."
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    /// Run the sidecar
    #[command(after_help = "\
Examples:
  larder serve
  larder serve --listen unix:/run/larder.sock --probe-listen 0.0.0.0:7871")]
    Serve(ServeFlags),

    /// Pull modules into the cache, in parallel
    ///
    /// With no URL it gets the declared plugins, tries them out, and writes Envoy's files.
    #[command(after_help = "\
Examples:
  larder warm registry.example/team/auth:v1 https://plugins.example/limit.wasm
  larder warm --config larder.yaml
  helm template gateway ./chart | larder warm -f -
  larder warm --pin --sha256 <hex> oci://registry.example/team/auth:v1
  larder warm --plain-http localhost:5000 --json localhost:5000/auth:v1
  larder warm \"file://$PWD/plugin.wasm\"")]
    Warm(warm::Args),

    /// Find out whether a module will run in the proxy
    ///
    /// Validates it, checks its interface, tries it out on ordinary traffic, and runs its tests.
    /// Exits with 1 if it fails.
    #[command(after_help = "\
Examples:
  larder check target/wasm32-wasip1/release/plugin.wasm
  larder check --strict --plugin-config '{\"limit\": 10}' plugin.wasm
  larder check --tests tests.yaml --junit report.xml plugin.wasm
  larder check --json oci://registry.example/team/auth:v1
  larder check --config larder.yaml
  larder check --config larder.yaml --plugin auth next.wasm
  helm template gateway ./chart | larder check -f -")]
    Check(Box<check::Args>),

    /// Check a module, and publish it in a registry
    ///
    /// The image has a shape that Istio, Envoy Gateway and larder all take. Prints the digest of its
    /// manifest, which is the same for the same module. Exits with 1, and pushes nothing, if the
    /// check fails.
    #[command(after_help = "\
Examples:
  larder push plugin.wasm oci://registry.example/team/auth:v1
  larder push --tests tests.yaml plugin.wasm oci://registry.example/team/auth:v1
  larder push --config larder.yaml --plugin auth plugin.wasm oci://registry.example/team/auth:v1")]
    Push(Box<check::push::Args>),

    /// Find the mistakes in a configuration file and its tests files
    ///
    /// It makes no request, reads no Secret and writes nothing. Exits with 2 at the first mistake.
    #[command(after_help = "Examples:\n  larder validate --config larder.yaml")]
    Validate(validate::Args),

    /// Show the declared and the relayed plugins of the running sidecar
    ///
    /// Exits with 1 if any has failed.
    #[command(
        after_help = "Examples:\n  larder status\n  larder status --wait=5m\n  larder status --json --listen unix:/run/larder.sock"
    )]
    Status {
        #[command(flatten)]
        args: plugins::Args,
        /// Wait until Envoy runs every wanted version in full, and exit with 1 if it does not
        /// come to that [default: 15m]
        #[arg(long, value_name = "TIME", num_args = 0..=1, require_equals = true, default_missing_value = "15m")]
        wait: Option<NonZeroDuration>,
    },

    /// Have the sidecar ask a plugin's source now
    ///
    /// Exits with 1 unless the plugin is then ready.
    #[command(after_help = "Examples:\n  larder refresh auth\n  larder refresh --force auth")]
    Refresh {
        #[command(flatten)]
        plugin: plugins::NamedPluginArgs,
        /// Also run the trial again, undo rollbacks, and offer Envoy again what it has rejected
        #[arg(long)]
        force: bool,
    },

    /// Show a plugin's saved versions, and the releases that were refused
    #[command(after_help = "Examples:\n  larder history auth\n  larder history auth --json")]
    History(plugins::NamedPluginArgs),

    /// Have the sidecar go back to an earlier version of a plugin
    ///
    /// Each time it goes one version further back. What was rolled back stays out until
    /// `promote`, `rollback --to` or `refresh --force`. A new release runs as usual.
    #[command(
        after_help = "Examples:\n  larder rollback auth\n  larder rollback auth --to 27e277314f9a"
    )]
    Rollback {
        #[command(flatten)]
        plugin: plugins::NamedPluginArgs,
        /// The saved version with this digest, from the column SHA256 or SETTINGS of `history`
        #[arg(long, value_name = "DIGEST")]
        to: Option<DigestPrefix>,
    },

    /// Have the sidecar run the release that is held back, or finish its canary now
    ///
    /// It overrides a trial, a rollback and a rejection by Envoy. It never overrides a pin, a
    /// signature rule, denyDigests or the interface check.
    #[command(after_help = "Examples:\n  larder promote auth")]
    Promote(plugins::NamedPluginArgs),

    /// Print the configuration that makes Envoy use the declared plugins
    #[command(
        after_help = "Examples:\n  larder envoy-config --config larder.yaml\n  larder envoy-config --config larder.yaml --bootstrap --upstream 127.0.0.1:8080\n  larder envoy-config --config larder.yaml --delta --json"
    )]
    EnvoyConfig(envoy_config::Args),

    /// Have Envoy ask its clients to close their connections, before it is stopped
    ///
    /// For a preStop hook. Envoy goes on serving, and never keeps a connection alive again.
    #[command(after_help = "Examples:\n  larder drain\n  larder drain --admin 127.0.0.1:15000")]
    Drain(drain::Args),

    /// Write modules and their signatures to an OCI image layout, to cross an air gap
    ///
    /// With no URL it takes the declared plugins and their fallbacks. If one fails, it writes nothing.
    #[command(after_help = "\
Examples:
  larder export -o plugins.tar oci://registry.example/team/auth:v1
  larder export -o plugins.tar --config larder.yaml
  larder export -o plugins.tar -f manifests/")]
    Export(export::Args),

    /// Fill the cache from an OCI image layout, with the checks of a pull
    #[command(after_help = "\
Examples:
  larder import --pin plugins.tar
  larder import --name oci://registry.example/team/auth:v1 layout/")]
    Import(import::Args),

    /// Show what the cache holds
    #[command(after_help = "Examples:\n  larder list\n  larder list --json | jq -r .path")]
    List(Output),

    /// Remove URLs or modules, even pinned ones and those in use
    #[command(after_help = "\
Examples:
  larder remove oci://registry.example/team/auth:v1
  larder remove 3f9a1c07be52")]
    Remove(remove::Args),

    /// Let modules be evicted again, after `warm --pin`
    #[command(after_help = "Examples:\n  larder unpin oci://registry.example/team/auth:v1")]
    Unpin(remove::Args),

    /// Apply the size limit and the expiry now, and clear leftovers
    ///
    /// Modules that are pinned, held for a plugin, or were used in the last minute, always stay.
    #[command(
        after_help = "Examples:\n  larder prune\n  larder prune --unused-for 7d\n  larder prune --all"
    )]
    Prune(maintenance::PruneArgs),

    /// Hash every module, and drop damaged ones so that they are pulled again
    #[command(after_help = "Examples:\n  larder verify\n  larder verify --json")]
    Verify(Output),

    /// Print shell completions
    #[command(after_help = "\
Examples:
  source <(larder completions bash)
  larder completions fish > ~/.config/fish/completions/larder.fish")]
    Completions {
        /// The shell to write them for
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

impl Cli {
    pub(crate) fn from_args(
        args: impl IntoIterator<Item = impl Into<OsString> + Clone>,
    ) -> Result<Self, clap::Error> {
        Self::from_arg_matches(&arguments::parse(Self::command(), args)?)
    }

    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let is_serving = matches!(self.command, Command::Serve(_));
        let configure = |serve: Option<ServeFlags>| {
            let config = Config::load(&self.flags, serve.unwrap_or_default())?;
            logging::init(config.log_level, config.log_format, is_serving);
            anyhow::Ok(config)
        };
        let store = || anyhow::Ok(build::store(&configure(None)?)?);
        let address = |args: &plugins::Args| args.listen.sidecar_address(&self.flags);
        match self.command {
            Command::Serve(flags) => {
                let config = configure(Some(flags))?;
                let run = if config.controller.is_some() { block_on_for_tenants } else { block_on };
                run(serve::prepare(config)?)
            }
            Command::Warm(args) => unless_interrupted(warm::prepare(args, &configure(None)?)?),
            Command::Check(args) => unless_interrupted(check::prepare(*args, &configure(None)?)?),
            Command::Push(args) => {
                unless_interrupted(check::push::prepare(*args, &configure(None)?)?)
            }
            Command::Validate(args) => validate::run(&args, configure(None)),
            Command::Status { args, wait } => {
                block_on(plugins::status(address(&args)?, args, wait.map(|it| it.0)))
            }
            Command::Refresh { plugin, force } => {
                block_on(plugins::refresh(address(&plugin.args)?, plugin, force))
            }
            Command::History(plugin) => block_on(plugins::history(address(&plugin.args)?, plugin)),
            Command::Rollback { plugin, to } => {
                block_on(plugins::roll_back(address(&plugin.args)?, plugin, to))
            }
            Command::Promote(plugin) => block_on(plugins::promote(address(&plugin.args)?, plugin)),
            Command::EnvoyConfig(args) => envoy_config::run(&configure(None)?, &args),
            Command::Drain(args) => block_on(drain::run(args)),
            Command::Export(args) => unless_interrupted(export::prepare(args, &configure(None)?)?),
            Command::Import(args) => unless_interrupted(import::prepare(args, &configure(None)?)?),
            Command::List(output) => list::run(&build::local_fetcher(&configure(None)?)?, output),
            Command::Remove(args) => remove::remove(&store()?, &args),
            Command::Unpin(args) => remove::unpin(&store()?, &args),
            Command::Prune(args) => maintenance::prune(&store()?, &args),
            Command::Verify(output) => maintenance::verify(&store()?, output),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "larder", &mut script);
                std::io::stdout().write_all(&script)?;
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}
