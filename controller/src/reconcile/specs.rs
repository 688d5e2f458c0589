//! Turns a resource's plugin into what the pipeline of `larder-plugins` takes.

use std::sync::Arc;

use larder_credentials::{LoginHash, Secret, api_server::ApiError};
use larder_fetcher::{Policy, Request, Source};
use larder_plugins::{FilterKind, ModuleSpec, PluginSpec, TrialMode};
use larder_preflight::PluginTests;

use super::Finding;
use crate::{
    cluster::{Input, InputKind, Inputs},
    options::Options,
    resource::{Kind, Plugin, Record, RecordedRelease, Resource, Tag},
};

/// The objects that one plugin names. Both are from its own namespace.
#[derive(Clone, Default)]
pub(crate) struct PluginInputs {
    secret: Option<Arc<Input>>,
    tests: Option<Arc<Input>>,
}

impl PluginInputs {
    /// With `is_fresh`, the API server is asked even for objects that are known.
    pub(crate) async fn read(
        inputs: &Inputs,
        resource: &Resource,
        plugin: &Plugin,
        is_fresh: bool,
    ) -> Result<Self, ApiError> {
        let get = async |kind, name: Option<&String>| match name {
            Some(name) => inputs
                .get((kind, resource.namespace.clone(), name.clone()), is_fresh)
                .await
                .map(Some),
            None => Ok(None),
        };
        Ok(Self {
            secret: get(InputKind::Secret, plugin.secret.as_ref()).await?,
            tests: get(InputKind::ConfigMap, plugin.tests_name()).await?,
        })
    }

    /// Checks the module that the mesh pulls by itself. The mesh runs it whatever the verdict, so
    /// nothing is held back.
    pub(crate) fn spec_for_own_url(
        &self,
        name: &str,
        kind: Kind,
        plugin: &Plugin,
    ) -> Result<PluginSpec, Finding> {
        let request = plugin.request.clone().map_err(Finding::invalid)?;
        let mut spec = self.spec(name, request, plugin, self.logins()?);
        (spec.wanted.plane, spec.trial, spec.keep_versions) =
            (Some(kind.plane()), TrialMode::Warn, 1);
        Ok(spec)
    }

    /// Follows the tag, as a declared plugin does.
    pub(crate) fn spec_for_tag(
        &self,
        name: &str,
        plugin: &Plugin,
        tag: &Tag,
        options: &Options,
    ) -> Result<PluginSpec, Finding> {
        plugin.request.as_ref().map_err(Finding::invalid)?;
        let mut spec = self.spec(name, tag.request(), plugin, self.logins()?);
        (spec.refresh_interval, spec.tests) = (tag.refresh_interval, self.tests()?);
        if !spec.tests.is_empty()
            && (options.preflight.is_none() || plugin.settings.slot.kind == FilterKind::Network)
        {
            return Err(Finding::invalid(
                "tests need an HTTP plugin, and a controller that runs trials",
            ));
        }
        Ok(spec)
    }

    /// Pulls a release that has passed before, with no trial. The signature rules, `denyDigests` and
    /// the interface check still apply. A cached release needs no Secret.
    pub(crate) fn spec_for_release(
        &self,
        name: &str,
        plugin: &Plugin,
        release: &RecordedRelease,
    ) -> Result<PluginSpec, Finding> {
        // Only the annotation with the source has a URL's password and query.
        let tag = plugin.following.as_ref().and_then(|it| it.tag.as_ref().ok());
        let same =
            tag.map(|tag| tag.source.clone()).filter(|source| source.to_string() == release.url);
        let source =
            same.map_or_else(|| release.url.parse::<Source>(), Ok).map_err(Finding::invalid)?;
        let mut request = Request::new(source);
        (request.pin, request.policy) = (Some(release.module), Some(Policy::IfNotPresent));
        let spec = self.spec(name, request, plugin, self.logins().unwrap_or_default());
        Ok(PluginSpec { trial: TrialMode::Off, ..spec })
    }

    /// The logins with which the mesh will come to the gate: those in the plugin's own Secret for
    /// the host in its URL. Returns `None` if the plugin names no Secret.
    pub(crate) fn gate_logins(
        &self,
        resource: &Resource,
        plugin: &Plugin,
    ) -> Option<Arc<[LoginHash]>> {
        let (secret, gate_name) = (self.secret.as_ref()?.logins().ok(), resource.gate_name());
        let keyring = secret.as_ref().and_then(|secret| secret.keyring().ok().flatten());
        // Any other host's login must not open the gate, since many teams may share it.
        let request = plugin.request.as_ref().ok().filter(|_| plugin.pulls_from_gate(&gate_name));
        let logins = keyring
            .zip(request)
            .map(|(keyring, request)| keyring.logins(request.source.host(), &gate_name));
        let hashes = logins
            .iter()
            .flatten()
            .filter_map(|it| LoginHash::of_credential(it.credential().ok()?));
        Some(hashes.collect())
    }

    fn spec(
        &self,
        name: &str,
        mut request: Request,
        plugin: &Plugin,
        logins: Option<Arc<Secret>>,
    ) -> PluginSpec {
        (request.secret, request.secret_contents) =
            (logins.as_ref().and(plugin.secret.clone()), logins);
        let wanted = ModuleSpec { request, settings: plugin.settings.clone(), plane: None };
        PluginSpec {
            keep_versions: Record::MAX_RELEASES + 1,
            ..PluginSpec::new(name.into(), wanted)
        }
    }

    fn logins(&self) -> Result<Option<Arc<Secret>>, Finding> {
        self.secret.as_ref().map(|secret| secret.logins()).transpose().map_err(Finding::unchecked)
    }

    fn tests(&self) -> Result<PluginTests, Finding> {
        self.tests
            .as_ref()
            .map_or(Ok(PluginTests::default()), |it| it.tests())
            .map_err(Finding::unchecked)
    }
}
