//! `larder status`, `history`, `refresh`, `rollback` and `promote` call the running sidecar's API.

use std::{io, process::ExitCode, time::Duration};

use axum::http::Method;
use futures_util::future::OptionFuture;
use larder_cache::DigestPrefix;
use larder_controller::ResourceStatus;
use larder_fetcher::Outcome;
use larder_plugins::{CanaryStatus, Counts, Release, State, Status, text::short_digest};
use serde_json::Value;

use crate::{
    cli::{
        client::call_api,
        output::{Output, exit_code, print_to_stderr},
        wait::wait_for_envoy,
    },
    config::{Address, ListenFlag},
    format::{due_time, relative_time},
    http::api_types::Overview,
};

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    pub(in crate::cli) listen: ListenFlag,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub(in crate::cli) struct NamedPluginArgs {
    /// The plugin's name
    name: String,
    #[command(flatten)]
    pub(in crate::cli) args: Args,
}

/// With `wait`, the exit status says whether Envoy came to run every wanted version in that time.
pub(in crate::cli) async fn status(
    address: Address,
    Args { output, .. }: Args,
    wait: Option<Duration>,
) -> anyhow::Result<ExitCode> {
    let waited = OptionFuture::from(wait.map(|limit| wait_for_envoy(&address, limit))).await;
    let overview: Overview = match call_api(&address, Method::GET, "/v1/status").await? {
        Ok(overview) => overview,
        Err(problem) => return print_problem(output, &problem),
    };
    let plugins: Vec<_> = overview.all_plugins().collect();
    print_table(output, &plugins)?;
    if plugins.is_empty() && overview.controller.is_none() {
        output.print_summary("no plugin is declared or relayed")?;
    }
    let resources = overview.controller.as_ref().map_or(&[][..], |it| &it.resources);
    print_resources(output, resources)?;
    if let Some(controller) = overview.describe_controller() {
        output.print_summary(controller)?;
    }
    for problem in overview.controller.iter().flat_map(|it| &it.problems) {
        output.print_notice(problem)?;
    }
    if let Some(upstream) = overview.describe_upstream() {
        output.print_summary(upstream)?;
    }
    if let Some(gate) = &overview.gate {
        output.print_summary(gate)?;
    }
    if let Some(undeclared) = overview.describe_undeclared() {
        output.print_notice(undeclared)?;
    }
    if !overview.restart_needed.is_empty() {
        output.print_notice(format_args!(
            "these changes need a restart: {}",
            overview.restart_needed.join(", ")
        ))?;
    }
    if let Some(error) = &overview.config_error {
        output.print_notice(format_args!("the configuration was not reloaded: {error}"))?;
    }
    if let Some(Err(problem)) = &waited {
        print_to_stderr(format_args!("error: {problem}"));
    }
    let has_no_failure = plugins.iter().all(|it| it.state != State::Failed);
    let are_plugins_well = waited.map_or(has_no_failure, |waited| waited.is_ok());
    Ok(exit_code(are_plugins_well && resources.iter().all(|it| it.state != State::Failed)))
}

/// Exits with 1 unless the source has answered, and the plugin is ready afterwards.
pub(in crate::cli) async fn refresh(
    address: Address,
    plugin: NamedPluginArgs,
    force: bool,
) -> anyhow::Result<ExitCode> {
    let action = if force { "refresh?force=true" } else { "refresh" };
    let is_current = |status: &Status| {
        status.state == State::Ready && status.outcome.as_deref() != Some(Outcome::Stale.as_str())
    };
    post_action(&address, &plugin, action, is_current).await
}

pub(in crate::cli) async fn roll_back(
    address: Address,
    plugin: NamedPluginArgs,
    to: Option<DigestPrefix>,
) -> anyhow::Result<ExitCode> {
    let action = to.map_or("rollback".into(), |digits| format!("rollback?to={}", digits.hex()));
    post_action(&address, &plugin, &action, |status| status.sha256.is_some()).await
}

/// Exits with 1 if Envoy rejects the release.
pub(in crate::cli) async fn promote(
    address: Address,
    plugin: NamedPluginArgs,
) -> anyhow::Result<ExitCode> {
    post_action(&address, &plugin, "promote", |status| status.state == State::Ready).await
}

pub(in crate::cli) async fn history(
    address: Address,
    plugin: NamedPluginArgs,
) -> anyhow::Result<ExitCode> {
    let output = plugin.args.output;
    let releases: Vec<Release> =
        match call_api(&address, Method::GET, &plugin.route("history")).await? {
            Ok(releases) => releases,
            Err(problem) => return print_problem(output, &problem),
        };
    let tags = releases.iter().filter_map(|release| release.tag.as_ref());
    let width = tags.map(String::len).fold("TAG".len(), usize::max);
    let row = |[module, settings, tag, state, published, ended, verdict, reason]: [&str; 8]| {
        let start = format!("{module:12}  {settings:12}  {tag:width$}  {state:11}");
        format!("{start}  {published:9}  {ended:9}  {verdict:12}  {reason}").trim_end().to_owned()
    };
    output.print_summary(row([
        "SHA256",
        "SETTINGS",
        "TAG",
        "STATE",
        "PUBLISHED",
        "ENDED",
        "VERDICT",
        "REASON",
    ]))?;
    for release in &releases {
        let text = row([
            release.sha256.as_deref().map_or("-", short_digest),
            release.config_hash.as_deref().map_or("-", short_digest),
            release.tag.as_deref().unwrap_or("-"),
            release.state.in_words(),
            &relative_time(release.published_at.as_deref()),
            &relative_time(release.ended_at.as_deref()),
            &release.verdict.map_or("-".into(), |verdict| verdict.to_string()),
            release.reason.as_deref().unwrap_or_default(),
        ]);
        output.print_result(release, text)?;
    }
    Ok(ExitCode::SUCCESS)
}

impl NamedPluginArgs {
    fn route(&self, action: &str) -> String {
        let name: String =
            url::form_urlencoded::byte_serialize(self.name.trim().as_bytes()).collect();
        format!("/v1/plugins/{}/{action}", name.replace('+', "%20"))
    }
}

async fn post_action(
    address: &Address,
    plugin: &NamedPluginArgs,
    action: &str,
    is_success: fn(&Status) -> bool,
) -> anyhow::Result<ExitCode> {
    match call_api(address, Method::POST, &plugin.route(action)).await? {
        Ok(status) => {
            print_table(plugin.args.output, &[&status])?;
            Ok(exit_code(is_success(&status)))
        }
        Err(problem) => print_problem(plugin.args.output, &problem),
    }
}

/// Prints a row for each plugin. Further lines of its reason, and its details, go below the row.
fn print_table(output: Output, plugins: &[&Status]) -> io::Result<()> {
    let width = plugins.iter().map(|plugin| plugin.name.len()).fold("NAME".len(), usize::max);
    let row = |[name, state, digest, last, next, reason]: [&str; 6]| {
        format!("{name:width$}  {state:8}  {digest:12}  {last:10}  {next:12}  {reason}")
            .trim_end()
            .to_owned()
    };
    if !plugins.is_empty() {
        output.print_summary(row([
            "NAME",
            "STATE",
            "SHA256",
            "LAST CHECK",
            "NEXT ATTEMPT",
            "REASON",
        ]))?;
    }
    for plugin in plugins {
        let text = row([
            &plugin.name,
            &plugin.state.to_string(),
            plugin.sha256.as_deref().map_or("-", short_digest),
            &relative_time(plugin.last_check.as_deref()),
            &due_time(plugin.next_attempt.as_deref()),
            &plugin.remarks().collect::<Vec<_>>().join("\n"),
        ]);
        let lines =
            [vec![text], plugin.details(), plugin.canary().map(count_rows).unwrap_or_default()]
                .concat();
        output.print_result(plugin, lines.join("\n").replace('\n', "\n    "))?;
    }
    Ok(())
}

fn print_resources(output: Output, resources: &[ResourceStatus]) -> io::Result<()> {
    let width = resources.iter().map(|it| it.resource.len()).fold("RESOURCE".len(), usize::max);
    let row = |[name, state, digest, message]: [&str; 4]| {
        format!("{name:width$}  {state:8}  {digest:12}  {message}").trim_end().to_owned()
    };
    if !resources.is_empty() {
        output.print_summary(row(["RESOURCE", "STATE", "SHA256", "FINDING"]))?;
    }
    resources.iter().try_for_each(|it| {
        let (digest, message) =
            (it.sha256.as_deref().map_or("-", short_digest), it.message.as_deref());
        output.print_result(
            it,
            row([&it.resource, &it.state.to_string(), digest, message.unwrap_or_default()]),
        )
    })
}

/// The counts of a canary and of its baseline, as a small table.
fn count_rows(canary: &CanaryStatus) -> Vec<String> {
    let row = |title: &str, cells: [String; 6]| {
        format!("{title:8}{}", cells.map(|cell| format!("{cell:>10}")).concat())
    };
    let counts = |counts: &Counts| counts.columns().map(|(_, count)| count.to_string());
    vec![
        row("sampled", canary.counts.columns().map(|(name, _)| name.into())),
        row("canary", counts(&canary.counts)),
        row("baseline", counts(&canary.baseline_counts)),
    ]
}

fn print_problem(output: Output, problem: &Value) -> anyhow::Result<ExitCode> {
    if output.json {
        output.print_result(problem, "")?;
    } else {
        print_to_stderr(format_args!("error: {}", problem["detail"].as_str().unwrap_or_default()));
    }
    Ok(ExitCode::FAILURE)
}
