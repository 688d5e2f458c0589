//! Decides whether the API server should take a resource.
//!
//! Only a plugin that surely cannot work is refused. When in doubt, the resource is admitted with a
//! warning, because the edit may be the one that ends an outage.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use kube::core::DynamicObject;
use larder_fetcher::Policy;
use larder_plugins::{PluginSpec, TrialMode, propagate_panic};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout, timeout_at};

use crate::{
    reconcile::{Context, Finding, PluginInputs, Reason},
    resource::{Kind, Plugin, Resource},
};

/// An `AdmissionReview`, as the API server sends it.
#[derive(Deserialize)]
pub struct Review {
    request: ReviewRequest,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ReviewRequest {
    uid: String,
    kind: ReviewedKind,
    #[serde(default)]
    namespace: String,
    object: Option<DynamicObject>,
    old_object: Option<DynamicObject>,
}

#[derive(Deserialize)]
struct ReviewedKind {
    group: String,
    kind: String,
}

/// The answer to a [`Review`].
pub struct ReviewOutcome {
    uid: String,
    refusals: Vec<String>,
    warnings: Vec<String>,
}

impl ReviewOutcome {
    /// The values of [`Self::result`].
    pub const RESULTS: [&str; 3] = ["admitted", "warned", "refused"];

    /// One word for a metric.
    pub fn result(&self) -> &'static str {
        let [admitted, warned, refused] = Self::RESULTS;
        match (&self.refusals[..], &self.warnings[..]) {
            ([], []) => admitted,
            ([], _) => warned,
            _ => refused,
        }
    }

    /// The `AdmissionReview` to send back.
    pub fn to_json(&self) -> Value {
        let mut response = json!({"uid": self.uid, "allowed": self.refusals.is_empty(), "warnings": self.warnings});
        if !self.refusals.is_empty() {
            response["status"] =
                json!({"code": 403, "reason": "Forbidden", "message": self.refusals.join("\n")});
        }
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
    }
}

pub(crate) async fn review(context: &Context, review: Review, deadline: Instant) -> ReviewOutcome {
    let ReviewRequest { uid, kind, namespace, object, old_object } = review.request;
    let mut outcome = ReviewOutcome { uid, refusals: Vec::new(), warnings: Vec::new() };
    let kind = Kind::find(&kind.kind, &kind.group).filter(|_| context.cluster.watches(&namespace));
    // A delete has no object. One that waits for its finalizers must let them be removed.
    let object = object.filter(|object| object.metadata.deletion_timestamp.is_none());
    let Some((kind, object)) = kind.zip(object) else { return outcome };
    let parse = |mut object: DynamicObject| {
        object.metadata.namespace = Some(namespace.clone());
        Resource::parse(kind, "", object)
    };
    let (resource, old) = (parse(object), old_object.map(parse));

    let checks = resource
        .plugins
        .iter()
        .map(|plugin| timeout_at(deadline, check_plugin(context, &resource, plugin, old.as_ref())));
    for (plugin, findings) in resource.plugins.iter().zip(join_all(checks).await) {
        let too_slow = |_| {
            vec![Finding::unchecked(
                "the pull and the trial take too long; an Event will have the result",
            )]
        };
        for finding in findings.unwrap_or_else(too_slow) {
            let text = finding.text(plugin.entry.as_deref());
            match finding {
                Finding { is_definite: true, .. } => outcome.refusals.push(text),
                Finding { reason: Reason::PluginReady, .. } => {}
                _ => outcome.warnings.push(format!("larder: {text}")),
            }
        }
    }
    outcome
}

/// Checks only what the edit changes, so that a tag which has gone bad since blocks nothing.
async fn check_plugin(
    context: &Context,
    resource: &Resource,
    plugin: &Plugin,
    old: Option<&Resource>,
) -> Vec<Finding> {
    let earlier = old.map_or(&[][..], |old| &old.plugins);
    if let Some(mistake) = mistake_of(plugin) {
        let is_new = earlier.iter().all(|old| mistake_of(old) != Some(mistake));
        return Vec::from_iter(is_new.then(|| Finding::invalid(mistake)));
    }
    let same = earlier.iter().find(|old| is_same_plugin(old, plugin));
    if same.is_some_and(|old| plugin.following.is_none() || old.request == plugin.request) {
        return Vec::new();
    }
    let inputs = match PluginInputs::read(&context.inputs, resource, plugin, true).await {
        Ok(inputs) => inputs,
        Err(error) => return vec![Finding::unchecked(error.message())],
    };
    if same.is_some() {
        // Another pull policy or Secret may keep the mesh from getting new releases.
        let findings = gate_findings(context, resource, plugin, &inputs).into_iter();
        return findings.map(|finding| Finding { is_definite: false, ..finding }).collect();
    }
    let name = format!("review.{:032x}", fastrand::u128(..));
    let (specs, mut findings) = match &plugin.following {
        None => (vec![inputs.spec_for_own_url(&name, resource.kind, plugin)], Vec::new()),
        Some(_) => {
            let old = earlier.iter().find(|old| old.following.is_some());
            (
                specs_for_following(context, &name, plugin, old, &inputs),
                gate_findings(context, resource, plugin, &inputs),
            )
        }
    };
    for (index, spec) in specs.into_iter().enumerate() {
        findings.push(match spec {
            Ok(spec) => {
                run_check(context, resource, PluginSpec { name: format!("{name}.{index}"), ..spec })
                    .await
            }
            Err(finding) => finding,
        });
    }
    findings
}

fn mistake_of(plugin: &Plugin) -> Option<&String> {
    let of_tag = plugin.following.as_ref().and_then(|following| following.tag.as_ref().err());
    plugin.request.as_ref().err().or(plugin.mistake.as_ref()).or(of_tag)
}

/// The pull policy makes no difference to what runs now.
fn is_same_plugin(old: &Plugin, new: &Plugin) -> bool {
    let module = |plugin: &Plugin| plugin.request.clone().ok().map(|it| (it.source, it.pin));
    (module(old), &old.settings, source_of(old)) == (module(new), &new.settings, source_of(new))
}

fn source_of(plugin: &Plugin) -> Option<impl PartialEq> {
    let tag = plugin.following.as_ref()?.tag.as_ref().ok()?;
    Some((&tag.source, &tag.semver))
}

/// The mesh runs the served release with new settings at once, so that release is tried with them.
/// The tag is tried if it is new.
fn specs_for_following(
    context: &Context,
    name: &str,
    plugin: &Plugin,
    old: Option<&Plugin>,
    inputs: &PluginInputs,
) -> Vec<Result<PluginSpec, Finding>> {
    let Some(following) = &plugin.following else { return Vec::new() };
    let served = following.record.served();
    let has_new_source = old.is_some_and(|old| source_of(old) != source_of(plugin));
    let for_served = served.filter(|_| old.is_none_or(|old| old.settings != plugin.settings));
    let for_served = for_served.map(|release| inputs.spec_for_release(name, plugin, release));
    let for_tag = following.tag.as_ref().ok().filter(|_| served.is_none() || has_new_source);
    let for_tag = for_tag.map(|tag| inputs.spec_for_tag(name, plugin, tag, &context.options));
    for_served.into_iter().chain(for_tag).collect()
}

fn gate_findings(
    context: &Context,
    resource: &Resource,
    plugin: &Plugin,
    inputs: &PluginInputs,
) -> Vec<Finding> {
    let gate_name = resource.gate_name();
    let obstacle = plugin.obstacle_to_following(&gate_name).map(|obstacle| {
        // A team may let the gate fill before it changes the URL. But a wrong name there is a typo.
        let is_meant_for_gate =
            plugin.request.as_ref().is_ok_and(|it| it.url().ends_with(":current"));
        let is_typo = is_meant_for_gate && !plugin.pulls_from_gate(&gate_name);
        Finding { is_definite: is_typo, ..Finding::invalid(obstacle) }
    });
    let logins = inputs.gate_logins(resource, plugin);
    let login = plugin.missing_gate_login(logins.as_deref(), context.options.gate_needs_login);
    let login = login.map(|problem| Finding::new(Reason::PluginRefused, problem));
    context.refusal_to_follow(resource).or(obstacle).or(login).into_iter().collect()
}

/// Runs the pipeline once, on a plugin that exists only for this.
async fn run_check(context: &Context, resource: &Resource, mut spec: PluginSpec) -> Finding {
    let tenant = match context.tenants.of(resource).await {
        Ok(tenant) => tenant,
        Err(problem) => return Finding::unchecked(problem),
    };
    // The cache may remember what the tag was before a fix, or before it was deleted.
    (spec.wanted.request.policy, spec.trial) = (Some(Policy::Always), TrialMode::Enforce);
    let has_range = spec.wanted.request.semver.is_some();
    let permit = tenant.reviews.clone().acquire_owned().await;
    // The task outlasts a review that times out, so that the work is not lost.
    let check = tokio::spawn(async move {
        let (_permit, name) = (permit, spec.name.clone());
        tenant.plugins.declare(Arc::new(spec)).await;
        let status = timeout(CHECK_TIMEOUT, tenant.plugins.status_once_tried(&name)).await;
        tenant.plugins.forget(&name);
        status.ok().flatten()
    });
    match propagate_panic(check.await).flatten() {
        // A lower tag of the range can run.
        Some(status) if has_range && status.sha256.is_some() => {
            Finding { is_definite: false, ..Finding::of_status(&status) }
        }
        Some(status) => Finding::of_status(&status),
        None => Finding::unchecked("the check did not end"),
    }
}

const CHECK_TIMEOUT: Duration = Duration::from_secs(60);
