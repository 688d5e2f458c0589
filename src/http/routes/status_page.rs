//! The status page. It has no script, loads nothing, and escapes all text.

use std::{convert::Infallible, sync::Arc};

use axum::{
    extract::State,
    http::header,
    response::{Html, IntoResponse},
};
use larder_cache::Listings;
use larder_fetcher::Fetcher;
use larder_plugins::{
    Status,
    text::{short_digest, timestamp},
};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{module_list::start_listing, run_blocking};
use crate::{
    format::{ago, count, due_time, relative_time, size},
    http::{
        AppState,
        api_types::{ListedSource, Overview, Problem},
    },
};

pub(super) async fn status_page(
    State(state): State<Arc<AppState>>,
) -> Result<impl IntoResponse, Problem> {
    const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'";
    let (listings, permit) = start_listing(&state.fetcher).await?;
    let markup = run_blocking(move || {
        let _permit = permit;
        Ok::<_, Infallible>(render(&state, listings))
    })
    .await?;
    let headers = [(header::CONTENT_SECURITY_POLICY, POLICY), (header::CACHE_CONTROL, "no-store")];
    Ok((headers, Html(markup.into_string())))
}

/// This blocks.
fn render(state: &AppState, listings: Listings) -> Markup {
    let overview = state.overview();
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                @if overview.plugins.iter().any(|plugin| plugin.canary().is_some()) {
                    meta http-equiv="refresh" content="5";
                }
                title { "larder" }
                style { (PreEscaped(include_str!("status_page.css"))) }
            }
            body {
                h1 { "larder" }
                p.faint {
                    @if overview.ready { "Ready" } @else { "Not ready" }
                    " · version " (crate::VERSION) " · as of " (timestamp(std::time::SystemTime::now()))
                }
                (notices(&overview))
                (plugins(&overview.all_plugins().collect::<Vec<_>>()))
                (resources(&overview))
                (cache(&state.fetcher, listings))
                (secrets(state))
            }
        }
    }
}

fn notices(overview: &Overview) -> Markup {
    html! {
        @if let Some(error) = &overview.config_error {
            div.notice { "The configuration was not reloaded:" div.text { (error) } }
        }
        @if !overview.restart_needed.is_empty() {
            div.notice { "These changes need a restart: " (overview.restart_needed.join(", ")) }
        }
        @if let Some((upstream, description)) = overview.upstream.as_ref().zip(overview.describe_upstream()) {
            div.text.notice[upstream.error.is_some()] { "It is " (description) }
        }
        @if let Some(gate) = &overview.gate {
            div.text.notice[gate.error.is_some()] { (gate) }
        }
        @if let Some(undeclared) = overview.describe_undeclared() {
            div.text.notice { (undeclared) }
        }
    }
}

fn plugins(plugins: &[&Status]) -> Markup {
    let digest = |hex: &Option<String>| html! { code title=[hex] { (hex.as_deref().map_or("-", short_digest)) } };
    html! {
        h2 { "Plugins" }
        @if plugins.is_empty() {
            p.faint { "None is declared or relayed." }
        } @else {
            table #plugins {
                tr {
                    @for title in ["Name", "State", "Published", "Previous", "Envoy accepted", "Last check", "Next attempt", "Source and reason"] {
                        th { (title) }
                    }
                }
                @for plugin in plugins {
                    tr {
                        td.tight[!plugin.relayed].text[plugin.relayed] { (plugin.name) @if plugin.relayed { div.faint { "relayed" } } }
                        td { span class={ "state " (plugin.state) } { (plugin.state) } }
                        td { (digest(&plugin.sha256)) }
                        td { (digest(&plugin.previous)) }
                        td { (digest(&plugin.accepted)) }
                        td.tight { (relative_time(plugin.last_check.as_deref())) }
                        td.tight { (due_time(plugin.next_attempt.as_deref())) }
                        td {
                            @if plugin.published_url.as_ref() != Some(&plugin.url) { div.text.faint { (plugin.url) } }
                            @for detail in plugin.details() { div.text.faint { (detail) } }
                            @for remark in plugin.remarks() { div.text { (remark) } }
                        }
                    }
                }
            }
            @for plugin in plugins { (canary(plugin)) }
            h2 { "History" }
            @for plugin in plugins {
                h3 { (plugin.name) }
                table {
                    @for entry in &plugin.history {
                        tr { td.tight.faint { (entry.at) } td.text { (entry.what) } }
                    }
                }
            }
        }
    }
}

fn resources(overview: &Overview) -> Markup {
    let Some(controller) = &overview.controller else { return html! {} };
    html! {
        h2 { "Resources" }
        p.faint { (overview.describe_controller().unwrap_or_default()) }
        @for problem in &controller.problems { div.text.notice { (problem) } }
        table #resources {
            tr { @for title in ["Resource", "State", "Module", "Source and finding"] { th { (title) } } }
            @for it in &controller.resources {
                tr {
                    td.text { (it.resource) @if it.follows { div.faint { "through the gate" } } }
                    td { span class={ "state " (it.state) } { (it.state) } }
                    td { code title=[&it.sha256] { (it.sha256.as_deref().map_or("-", short_digest)) } }
                    td {
                        @if let Some(url) = &it.url { div.text.faint { (url) } }
                        @if let Some(message) = &it.message { div.text { (message) } }
                    }
                }
            }
        }
    }
}

fn canary(plugin: &Status) -> Markup {
    let Some((rollout, canary)) = plugin.rollout.as_ref().zip(plugin.canary()) else {
        return html! {};
    };
    let versions = [
        ("Canary", plugin.sha256.as_deref().unwrap_or_default(), canary.percent, &canary.counts),
        ("Baseline", &rollout.baseline, 100 - canary.percent, &canary.baseline_counts),
    ];
    html! {
        h2 { "Canary of " (plugin.name) }
        p.faint {
            "Step " (canary.step) " of " (canary.steps) ". The counts are of the requests that were sampled in this step."
        }
        table.counts {
            tr {
                th {}
                @for (role, module, ..) in versions { th { (role) " " code title=(module) { (short_digest(module)) } } }
            }
            tr {
                th { "share of traffic" }
                @for (.., percent, _) in versions { td { meter value=(percent) max="100" {} " " (percent) "%" } }
            }
            @for (index, (name, _)) in canary.counts.columns().into_iter().enumerate() {
                tr {
                    th { (name) }
                    @for (.., counts) in versions {
                        @let count = counts.columns()[index].1;
                        td {
                            (count)
                            @if index > 0 && count > 0 {
                                span.faint { (format!(" ({:.1}%)", 100.0 * count as f64 / counts.requests as f64)) }
                            }
                        }
                    }
                }
            }
        }
    }
}

fn cache(fetcher: &Fetcher, listings: Listings) -> Markup {
    const MAX_MODULES: usize = 200;
    let limit = fetcher.store().limits().max_cache_size;
    let (modules, used) = (listings.usage().modules as usize, listings.usage().bytes);
    html! {
        h2 { "Cache" }
        p { meter value=(used) max=(limit) {} " " (count(modules, "module")) ", " (size(used)) " of " (size(limit)) }
        table #cache {
            tr { @for title in ["Module", "Size", "Last used", "Kept for", "URLs"] { th { (title) } } }
            @for listing in listings.take(MAX_MODULES) {
                tr {
                    td { code title=(listing.module.digest) { (short_digest(&listing.module.digest.hex())) } }
                    td.tight { (size(listing.module.size)) }
                    td.tight { (ago(listing.last_used)) }
                    td.tight { @if listing.held { "a plugin" } @else if listing.pinned { "a pin" } }
                    td {
                        @for source in listing.entries.iter().map(|entry| ListedSource::new(fetcher, entry)) {
                            div.text { (source.url) }
                            @if let Some(trust) = source.describe_trust() { div.text.faint { (trust) } }
                        }
                    }
                }
            }
        }
        @if modules > MAX_MODULES {
            p.faint { "These are the " (MAX_MODULES) " most recently used. " code { "larder list" } " shows all." }
        }
    }
}

fn secrets(state: &AppState) -> Markup {
    let secrets = &state.secrets;
    let mut names: std::collections::BTreeSet<_> =
        state.plugins.named_secrets().into_iter().collect();
    names.extend(secrets.defaults().into_iter().map(|(name, _)| name));
    let health = |name: &str| match secrets.follow(name).value() {
        None => "missing".to_owned(),
        Some(secret) => match (secret.keyring(), secret.tls_problem()) {
            (Err(problem), _) | (Ok(None), Some(problem)) => problem,
            (Ok(Some(_)), _) => "holds logins".to_owned(),
            (Ok(None), None) => "holds TLS material".to_owned(),
        },
    };
    html! {
        h2 { "Secrets" }
        @match secrets.is_watch_up() {
            Some(true) => p { "The watch on the API server is up." },
            Some(false) => div.notice {
                "The watch on the API server is down:" div.text { (secrets.watch_problems().join("\n")) }
            },
            None if names.is_empty() => p.faint { "None is mounted or watched." },
            None => {},
        }
        table #secrets {
            @for name in &names { tr { td.tight { (name) } td.text { (health(name)) } } }
            @for expiry in state.fetcher.expiries() {
                tr { td.tight { (expiry.registry) } td.text { "its " (expiry.kind) " certificate expires at " (timestamp(expiry.at)) } }
            }
        }
    }
}
