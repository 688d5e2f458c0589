//! Keeps one plugin of a resource declared in its tenant, and finds what has come of that.

mod leader;

use std::sync::Arc;

use kube::runtime::reflector::ObjectRef;
use larder_cache::Digest;
use larder_plugins::{PluginSpec, Status, text::short_digest};

use super::{
    Context, Finding, GateRoute, PluginInputs,
    finding::Reason,
    follow::{Follower, Wanted},
    second_pull::SecondPull,
    switchover::{self, TargetAnnotation},
};
use crate::{
    resource::{Following, HOLD, PROMOTE, Plugin, RecordedRelease, Resource, Tag},
    tenant::Tenant,
};

#[derive(Clone)]
pub(crate) struct TrackedPlugin {
    /// The plugin's name in its tenant.
    pub(crate) name: String,
    pub(crate) tenant: Arc<Tenant>,
    /// It is `None` while the first attempt is under way.
    pub(crate) finding: Option<Finding>,
    pub(crate) route: Option<GateRoute>,
    spec: Option<Arc<PluginSpec>>,
    /// Keeping these spares reading them again.
    inputs: PluginInputs,
    follower: Follower,
    /// The id of the last Event about the plugin, and the generation of the resource at that time.
    reported: Option<(Digest, i64)>,
    /// The resource version that was last annotated. The watch has yet to show the result.
    annotated_version: Option<String>,
    target_annotation: TargetAnnotation,
    second_pull: SecondPull,
}

impl TrackedPlugin {
    /// A resource that is created again, or loses its Secret, gets another name, and so starts with
    /// no saved version.
    pub(super) fn name_for(resource: &Resource, index: usize) -> String {
        let Plugin { secret, following, entry, .. } = &resource.plugins[index];
        let place = if following.is_some() { "gate".into() } else { format!("{index} {entry:?}") };
        let id = Digest::of(format!("{} {place} {}", resource.uid, secret.is_some()));
        let start: String = resource.name.chars().take(100).collect();
        format!("{}.{start}.{}", resource.namespace, short_digest(&id.hex()))
    }

    pub(super) fn new(name: String, tenant: Arc<Tenant>, owner: &ObjectRef<Resource>) -> Self {
        tenant.delivery.owners.lock().insert(name.clone(), owner.clone());
        Self {
            name,
            tenant,
            finding: None,
            route: None,
            spec: None,
            inputs: PluginInputs::default(),
            follower: Follower::default(),
            reported: None,
            annotated_version: None,
            target_annotation: TargetAnnotation::default(),
            second_pull: SecondPull::default(),
        }
    }

    pub(super) fn forget(&self) {
        self.tenant.delivery.owners.lock().remove(&self.name);
        self.tenant.plugins.forget(&self.name);
    }

    pub(crate) fn status(&self) -> Option<Status> {
        self.spec.as_ref().and_then(|_| self.tenant.plugins.status(&self.name))
    }

    /// Tells the tenant what is wanted, and takes note of what has come of that so far.
    pub(super) async fn declare(
        &mut self,
        context: &Context,
        resource: &Resource,
        plugin: &Plugin,
        inputs: PluginInputs,
    ) {
        self.inputs = inputs;
        let earlier_route = self.route.take();
        let (spec, obstacle) = match &plugin.following {
            None => split(self.inputs.spec_for_own_url(&self.name, resource.kind, plugin)),
            Some(following) => match context.refusal_to_follow(resource) {
                Some(refusal) => (None, Some(refusal)),
                None => self.follow(context, resource, plugin, following),
            },
        };
        let spec = spec.map(Arc::new);
        if spec != self.spec {
            match &spec {
                Some(spec) => self.tenant.plugins.declare(spec.clone()).await,
                None => self.tenant.plugins.forget(&self.name),
            }
            self.spec = spec;
        }
        if let Some((route, following)) = self.route.as_mut().zip(plugin.following.as_ref()) {
            // The copy outlasts the switchover, so that a pull which has begun can end.
            let earlier = earlier_route.filter(|it| it.declared_for == route.declared_for);
            route.copy = earlier.and_then(|it| it.copy);
            if let (None, Some(_), Some(module)) =
                (route.copy, following.record.switchover, route.declared_for)
            {
                route.copy = switchover::add_copy(&self.tenant.store, module).await;
            }
        }
        let mistake = plugin.mistake.as_ref().map(Finding::invalid);
        self.finding = mistake.or(obstacle).or_else(|| self.judge(context, resource, plugin));
    }

    /// Returns the spec for a plugin that follows a tag, and what keeps it from following.
    fn follow(
        &mut self,
        context: &Context,
        resource: &Resource,
        plugin: &Plugin,
        following: &Following,
    ) -> (Option<PluginSpec>, Option<Finding>) {
        let Following { tag, record } = following;
        let for_tag = match (&plugin.mistake, tag) {
            (Some(problem), _) | (None, Err(problem)) => Err(Finding::invalid(problem)),
            (None, Ok(tag)) => self.inputs.spec_for_tag(&self.name, plugin, tag, &context.options),
        };
        if self.spec.as_ref().is_some_and(|spec| spec.wanted.settings != plugin.settings) {
            self.follower.start_over();
        }
        self.follower.note_rules(context.tenants.rules_version());
        let tag = tag.as_ref().ok().filter(|_| for_tag.is_ok());
        self.follower.advance(record, tag, self.status().as_ref(), context.election.is_leader());
        self.route = Some(GateRoute {
            logins: self.inputs.gate_logins(resource, plugin),
            declared_for: record.served().map(|release| release.module),
            copy: None,
        });
        match &self.follower.wanted {
            Wanted::Nothing | Wanted::Tag => split(for_tag),
            Wanted::Release(release) => {
                let (spec, problem) =
                    split(self.inputs.spec_for_release(&self.name, plugin, release));
                (spec, for_tag.err().or(problem))
            }
        }
    }

    fn judge(&self, context: &Context, resource: &Resource, plugin: &Plugin) -> Option<Finding> {
        let status = self.status().filter(|status| status.has_tried_all)?;
        let finding = Finding::of_status(&status);
        let Some(following) = &plugin.following else { return Some(finding) };
        let (gate_name, served) = (resource.gate_name(), following.record.served());
        let is_served = served.is_some_and(|it| status.sha256 == Some(it.module.hex()));
        Some(match (served, &self.follower.wanted) {
            (Some(served), Wanted::Tag) if status.error.is_some() && is_served => {
                finding.while_serving(&served.module.hex(), status.held.as_deref())
            }
            _ if status.error.is_some() && finding.reason != Reason::PluginReady => finding,
            _ if !is_served => return None,
            // The leader is only on its way to the tag.
            (_, Wanted::Release(_))
                if context.election.is_leader()
                    && following.tag.as_ref().is_ok_and(|tag| tag.stay_on.is_none()) =>
            {
                return None;
            }
            _ => match self.obstacle_at_gate(context, plugin, &gate_name) {
                Some(obstacle) => Finding::new(Reason::PluginRefused, obstacle),
                None => {
                    let note = following.tag.as_ref().map(|tag| note_on_choice(tag, served));
                    let note = note.unwrap_or_default();
                    let message = format!("the gate serves it as {gate_name}:current{note}");
                    Finding::new(Reason::PluginReady, message)
                }
            },
        })
    }

    fn obstacle_at_gate(
        &self,
        context: &Context,
        plugin: &Plugin,
        gate_name: &str,
    ) -> Option<String> {
        let logins = self.route.as_ref().and_then(|route| route.logins.as_deref());
        plugin
            .obstacle_to_following(gate_name)
            .or_else(|| plugin.missing_gate_login(logins, context.options.gate_needs_login))
    }
}

/// Says if an annotation, and not the checks, has chosen the served release.
fn note_on_choice(tag: &Tag, served: Option<&RecordedRelease>) -> String {
    if tag.stay_on.is_some() {
        format!(", and {HOLD} keeps it there")
    } else if tag.promote.zip(served).is_some_and(|(it, served)| it.matches(&served.module)) {
        format!(", and {PROMOTE} lets it run whatever its trial shows")
    } else {
        String::new()
    }
}

fn split(result: Result<PluginSpec, Finding>) -> (Option<PluginSpec>, Option<Finding>) {
    result.map_or_else(|finding| (None, Some(finding)), |spec| (Some(spec), None))
}
