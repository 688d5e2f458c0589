//! `status`, `refresh` and `rollback`, which talk to the running sidecar.

use std::{io, process::ExitCode};

use axum::http::Method;
use serde_json::Value;

use super::{
    client::ask,
    output::{Output, complain, exit_code},
};
use crate::{
    config::{Address, ListenFlag},
    plugins::{Overview, State, Status},
    words::{relative, short, signed_by},
};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    pub(super) listen: ListenFlag,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub(super) struct OnePlugin {
    /// The plugin's name
    name: String,
    #[command(flatten)]
    pub(super) args: Args,
}

pub(super) async fn status(
    address: Address,
    Args { output, .. }: Args,
) -> anyhow::Result<ExitCode> {
    let overview: Overview = match ask(&address, Method::GET, "/v1/status").await? {
        Ok(overview) => overview,
        Err(problem) => return refused(output, &problem),
    };
    table(output, &overview.plugins)?;
    if overview.plugins.is_empty() {
        output.summary("no plugin is declared or relayed")?;
    }
    if let Some(upstream) = &overview.upstream {
        output.summary(upstream)?;
    }
    if let Some(removed) = overview.removed_in_words() {
        output.summary(format_args!("no longer declared, but still served: {removed}"))?;
    }
    if !overview.restart_needed.is_empty() {
        output.notice(format_args!(
            "these changes need a restart: {}",
            overview.restart_needed.join(", ")
        ))?;
    }
    if let Some(error) = &overview.config_error {
        output.notice(format_args!("the configuration was not reloaded: {error}"))?;
    }
    Ok(exit_code(overview.plugins.iter().all(|plugin| plugin.state != State::Failed)))
}

/// Fails unless the wanted module runs afterwards.
pub(super) async fn refresh(
    address: Address,
    plugin: OnePlugin,
    force: bool,
) -> anyhow::Result<ExitCode> {
    let action = if force { "refresh?force=true" } else { "refresh" };
    act(&address, &plugin, action, |status| status.state == State::Ready).await
}

pub(super) async fn roll_back(address: Address, plugin: OnePlugin) -> anyhow::Result<ExitCode> {
    act(&address, &plugin, "rollback", |status| status.state != State::Failed).await
}

async fn act(
    address: &Address,
    OnePlugin { name, args }: &OnePlugin,
    action: &str,
    has_worked: fn(&Status) -> bool,
) -> anyhow::Result<ExitCode> {
    let name: String = url::form_urlencoded::byte_serialize(name.trim().as_bytes()).collect();
    let name = name.replace('+', "%20");
    match ask(address, Method::POST, &format!("/v1/plugins/{name}/{action}")).await? {
        Ok(status) => {
            table(args.output, std::slice::from_ref(&status))?;
            Ok(exit_code(has_worked(&status)))
        }
        Err(problem) => refused(args.output, &problem),
    }
}

/// A long reason goes on below its row.
fn table(output: Output, plugins: &[Status]) -> io::Result<()> {
    let width = plugins.iter().map(|plugin| plugin.name.len()).fold("NAME".len(), usize::max);
    let row = |[name, state, digest, last, next, reason]: [&str; 6]| {
        let row = format!("{name:width$}  {state:8}  {digest:12}  {last:10}  {next:12}  {reason}");
        row.trim_end().replace('\n', "\n    ")
    };
    if !plugins.is_empty() {
        output.summary(row(["NAME", "STATE", "SHA256", "LAST CHECK", "NEXT ATTEMPT", "REASON"]))?;
    }
    for plugin in plugins {
        let text = row([
            &plugin.name,
            &plugin.state.to_string(),
            plugin.sha256.as_deref().map_or("-", short),
            &relative(plugin.last_check.as_deref()),
            &relative(plugin.next_attempt.as_deref()),
            plugin.reason().unwrap_or_default(),
        ]);
        let lagging = plugin.accepted.as_deref().filter(|_| plugin.accepted != plugin.sha256);
        let lagging = lagging.map(|module| {
            format!("Envoy has not taken this yet, and last accepted {}", short(module))
        });
        let remarks = signed_by(&plugin.signed_by).into_iter().chain(lagging);
        output.result(plugin, remarks.fold(text, |text, remark| text + "\n    " + &remark))?;
    }
    Ok(())
}

fn refused(output: Output, problem: &Value) -> anyhow::Result<ExitCode> {
    if output.json {
        output.result(problem, "")?;
    } else {
        complain(format_args!("error: {}", problem["detail"].as_str().unwrap_or_default()));
    }
    Ok(ExitCode::FAILURE)
}
