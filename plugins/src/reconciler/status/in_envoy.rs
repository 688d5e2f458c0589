//! The parts of a status that compare what Envoy does with what is published.

use super::PublishResult;
use crate::{
    machine::Machine,
    model::{
        Loaded, Phase, Progress, Proxy, ProxyRuns, ProxyStatus, State, Status, Version, tag_of,
    },
    options::Options,
    text::short_digest,
};

pub(super) fn proxy_status(
    proxy: &Proxy,
    machine: &Machine,
    published: &PublishResult,
) -> ProxyStatus {
    let (publication, label) = (&published.publication, proxy.loaded.label());
    let mut versions = machine.saved_state().versions.iter();
    let version: Option<&Version> = label.and_then(|it| versions.find(|v| it.id.matches(&v.id())));
    ProxyStatus {
        node: proxy.node.id.clone(),
        envoy_version: proxy.node.version_text(),
        runs: match proxy.loaded {
            Loaded::Nothing => ProxyRuns::Nothing,
            Loaded::StandIn if machine.saved_state().scope.is_disabled => ProxyRuns::Disabled,
            Loaded::StandIn => ProxyRuns::StandIn,
            Loaded::Version(label) if publication.runs(&label) => ProxyRuns::Published,
            Loaded::Version(label)
                if !proxy.takes_routing && publication.without_canary().runs(&label) =>
            {
                ProxyRuns::Baseline
            }
            Loaded::Version(label) if publication.must_not_replace(&label) => ProxyRuns::Kept,
            Loaded::Version(_) => ProxyRuns::Outdated,
        },
        reports: machine.saved_state().relayed.is_none().then_some(proxy.sends_reports),
        sha256: label.map(|label| label.module.hex()),
        url: version.map(|version| version.url.clone()),
        tag: version.and_then(|version| tag_of(&version.url)),
        verdict: version.and_then(|version| version.verdict),
    }
}

/// `awaits_ack` is false where Envoy may read a file, which it does not acknowledge.
pub(super) fn progress(machine: &Machine, status: &Status, awaits_ack: bool) -> Progress {
    let is_taken = |proxy: &ProxyStatus| match status.disabled {
        true => proxy.runs == ProxyRuns::Disabled,
        false => proxy.runs == ProxyRuns::Published,
    };
    let is_in_envoy =
        status.proxies.iter().all(is_taken) && !(awaits_ack && status.proxies.is_empty());
    let is_ready =
        status.state == State::Ready && status.has_tried_all && machine.canary().is_none();
    let is_kept_out =
        machine.held_back().is_ok() || machine.failure().is_some_and(|it| it.is_refusal());
    if is_in_envoy && (is_ready || status.disabled) {
        Progress::Complete
    } else if status.has_tried_all && is_kept_out && !status.disabled {
        Progress::Stopped
    } else {
        Progress::UnderWay
    }
}

/// Says where what Envoy does differs from what the state suggests.
pub(super) fn notice(
    machine: &Machine,
    published: &PublishResult,
    proxies: &[ProxyStatus],
    options: &Options,
) -> Option<String> {
    let (saved_state, routing) = (machine.saved_state(), &published.publication.routing);
    let disabled = (saved_state.scope.is_disabled).then(|| {
        "turned off by `enabled: false`, so every request passes without it".to_owned()
            + if options.has_gate { ", but not in a proxy that pulls it from the gate" } else { "" }
    });
    let removal = machine.is_removed().then(|| match published.has_file {
        true => "no longer declared, but served until you delete its file in envoy.dir".into(),
        false => "no longer declared, but served while an Envoy is subscribed".to_owned(),
    });
    let crash = saved_state.published().filter(|version| version.record.has_crashed).map(|_| {
        let obstacle = machine.obstacle_to_rollback().unwrap_or_default();
        format!("this version has crashed in Envoy, and stays because {obstacle}")
    });
    let is_ignored =
        !routing.rules.is_empty() && machine.proxies().iter().any(|it| !it.takes_routing);
    let scope = is_ignored.then(|| {
        "an Envoy does not take its `match`, and gives it every request; paste the output of \
         `larder envoy-config` again"
            .to_owned()
    });
    let is_canary =
        saved_state.rollout.as_ref().is_some_and(|it| matches!(it.phase, Phase::Canary { .. }));
    let canary = if machine.is_split_broken() {
        Some(
            "its canary gets no requests and waits; put the filter larder.random before the plugins",
        )
    } else {
        (is_canary && machine.canary().is_none())
            .then_some("its canary is suspended, because one of the two versions cannot run now")
    };
    let notices = [
        disabled,
        removal,
        usage(machine, published, proxies, options.serves_grpc && !options.has_gate),
        crash,
        scope,
        canary.map(Into::into),
    ];
    notices.into_iter().flatten().reduce(|first, second| first + "; " + &second)
}

fn usage(
    machine: &Machine,
    published: &PublishResult,
    proxies: &[ProxyStatus],
    serves_grpc: bool,
) -> Option<String> {
    let remedy = match machine.state() {
        State::Ready => "; `larder promote` replaces it",
        _ => "",
    };
    if let Some(kept) = &published.kept_in_file {
        let module = kept.module.hex();
        Some(format!(
            "its file still names {}, which a new Envoy may be unable to load{remedy}",
            short_digest(&module)
        ))
    } else if proxies.iter().any(|proxy| proxy.runs == ProxyRuns::Kept) {
        Some(format!(
            "an Envoy keeps the version that it runs, which a new Envoy would not get, and takes no \
             edit of `match`{remedy}"
        ))
    } else if published.was_directory_deleted && proxies.is_empty() {
        Some("envoy.dir was deleted and restored; an Envoy from before then sees no more updates until it restarts".into())
    } else if !proxies.is_empty() || published.has_file && !serves_grpc {
        None
    } else if published.has_file {
        Some("no Envoy is subscribed to this name; one may be reading its file".into())
    } else {
        serves_grpc.then(|| "not in use: no Envoy is subscribed to this name".into())
    }
}
