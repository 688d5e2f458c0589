//! What the leader writes about a plugin: its record in the resource's annotations, and its Events.

use std::time::SystemTime;

use larder_cache::Digest;
use larder_credentials::api_server::ApiError;
use larder_plugins::{Status, text::short_digest};
use serde_json::{Value, json};

use super::TrackedPlugin;
use crate::{
    reconcile::{Context, Finding, Retry, finding::Reason, switchover},
    resource::{Following, Kind, Plugin, RecordedRelease, Resource, SECOND_PULL},
};

impl TrackedPlugin {
    /// Writes the record and the Events, if this replica is the leader.
    pub(in crate::reconcile) async fn write(
        &mut self,
        context: &Context,
        resource: &Resource,
        plugin: &Plugin,
    ) -> Result<(), Retry> {
        if !context.election.is_leader() {
            (self.reported, self.target_annotation) = Default::default();
            return Ok(());
        }
        if self.annotated_version.as_ref() == Some(&resource.resource_version) {
            return Ok(());
        }
        if let Some((following, status)) = plugin.following.as_ref().zip(self.status())
            && self.record(context, resource, plugin, following, &status).await?
        {
            // What is found was found under the old record.
            return Ok(());
        }
        self.report(context, resource, plugin).await
    }

    /// Returns whether the record is about to change.
    async fn record(
        &mut self,
        context: &Context,
        resource: &Resource,
        plugin: &Plugin,
        following: &Following,
        status: &Status,
    ) -> Result<bool, Retry> {
        let (record, served) = (&following.record, following.record.served().map(|it| it.module));
        let held_back = status.held.as_ref().and_then(|held| held.parse().ok());
        let promoted = following.tag.as_ref().ok().and_then(|tag| tag.promote);
        if held_back.zip(promoted).is_some_and(|(held, promoted)| promoted.matches(&held))
            && self.tenant.plugins.promote(&self.name).await.is_ok()
        {
            return Ok(true);
        }
        let release = self.follower.release_to_record(record, status, plugin.secret.is_some());
        if !context.may_make_the_mesh_pull() {
            return Ok(release.is_some());
        }
        let offer = self.tenant.plugins.gate_entry(&self.name).unwrap_or_default().offer;
        if let Some(release) = release.filter(|it| !switchover::delays(record, it.module, &offer)) {
            let annotations = record.annotations_for(&release, resource.kind);
            if self.annotate(context, resource, annotations).await?
                && served != Some(release.module)
            {
                self.announce(context, resource, plugin, &release, served).await?;
            }
            return Ok(true);
        }
        if resource.kind == Kind::EnvoyExtensionPolicy {
            self.target_annotation.update(&context.cluster, resource, record).await?;
            if let Some(annotations) = self.target_annotation.next_step(record) {
                self.annotate(context, resource, annotations).await?;
            }
        } else {
            let can_serve = served.is_some_and(|module| offer.find(module).is_some())
                && self.obstacle_at_gate(context, plugin, &resource.gate_name()).is_none();
            if self.second_pull.is_due(record.second_pull_at, can_serve, SystemTime::now()) {
                self.annotate(context, resource, json!({SECOND_PULL: null})).await?;
            }
        }
        Ok(false)
    }

    /// Returns false if the resource has changed meanwhile. The watch is then about to show that.
    async fn annotate(
        &mut self,
        context: &Context,
        resource: &Resource,
        annotations: Value,
    ) -> Result<bool, Retry> {
        match context.cluster.annotate(resource, annotations).await {
            Err(ApiError::Conflict | ApiError::NotFound) => return Ok(false),
            other => other?,
        }
        self.annotated_version = Some(resource.resource_version.clone());
        Ok(true)
    }

    async fn announce(
        &self,
        context: &Context,
        resource: &Resource,
        plugin: &Plugin,
        release: &RecordedRelease,
        previous: Option<Digest>,
    ) -> Result<(), Retry> {
        let (sha256, previous, url) =
            (release.module.hex(), previous.map(|it| it.hex()), &release.url);
        tracing::info!(resource = resource.gate_name(), sha256, previous, url, "promoted");
        let message = format!("the gate now serves {} from {url}", short_digest(&sha256));
        let event =
            Finding::new(Reason::ReleasePromoted, message).to_event(plugin.entry.as_deref());
        let id = Digest::of(format!("{} {}", self.name, resource.resource_version));
        context.cluster.create_event(resource, id, &event).await?;
        Ok(())
    }

    /// Creates an Event if the finding is news.
    async fn report(
        &mut self,
        context: &Context,
        resource: &Resource,
        plugin: &Plugin,
    ) -> Result<(), Retry> {
        let Some(finding) = &self.finding else { return Ok(()) };
        // The words for one outage differ from one attempt to the next.
        let words = if finding.is_outage { "" } else { &finding.message };
        let id = Digest::of(format!(
            "{} {} {:?} {words}",
            self.name, resource.generation, finding.reason
        ));
        let has_verdict =
            self.reported.is_some_and(|(_, generation)| generation == resource.generation);
        if self.reported.is_some_and(|(last, _)| last == id) || finding.is_outage && has_verdict {
            return Ok(());
        }
        let event = finding.to_event(plugin.entry.as_deref());
        // If this replica has seen the change itself, an Event of that name is about an earlier one.
        if !context.cluster.create_event(resource, id, &event).await? && self.reported.is_some() {
            let again = Digest::of(format!("{id} {}", fastrand::u64(..)));
            context.cluster.create_event(resource, again, &event).await?;
        }
        self.reported = Some((id, resource.generation));
        Ok(())
    }
}
