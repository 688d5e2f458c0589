//! A module that `larder check` is to check, and where its settings come from.

use std::{fmt, sync::Arc};

use larder_controller::resource::ResourceSettings;
use larder_fetcher::{ControlPlane, Request};
use larder_plugins::PluginSpec;
use serde::Serialize;

use crate::cli::module_args::Resource;

pub(super) struct Candidate {
    /// The path or URL by which the module is shown.
    pub(super) name: String,
    pub(super) request: Request,
    pub(super) origin: Origin,
}

/// Where a candidate's settings come from. Flags override them.
pub(super) enum Origin {
    FlagsAlone,
    Declared { plugin: Arc<PluginSpec>, is_fallback: bool },
    Resource(Resource, Box<ResourceSettings>),
}

impl Candidate {
    pub(super) fn new(request: Request, origin: Origin) -> Self {
        Self { name: request.url(), request, origin }
    }

    /// The control plane that will load the module, if it is not larder.
    pub(super) fn plane(&self) -> Option<ControlPlane> {
        match &self.origin {
            Origin::Resource(resource, _) => Some(resource.entry.plane),
            _ => None,
        }
    }

    pub(super) fn is_fallback(&self) -> bool {
        matches!(self.origin, Origin::Declared { is_fallback: true, .. })
    }

    /// Returns `None` if the module belongs to no plugin.
    pub(super) fn label(&self) -> Option<Label<'_>> {
        let (plugin, resource) = match &self.origin {
            Origin::FlagsAlone => return None,
            Origin::Declared { plugin, .. } => (plugin.name.as_str(), None),
            Origin::Resource(resource, _) => (&*resource.plugin_name, Some(&*resource.location)),
        };
        Some(Label { plugin, fallback: self.is_fallback(), resource })
    }
}

/// Names a candidate's plugin in the output.
#[derive(Serialize)]
pub(super) struct Label<'a> {
    plugin: &'a str,
    fallback: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    resource: Option<&'a str>,
}

impl fmt::Display for Label<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.resource.or(self.fallback.then_some("fallback")) {
            Some(remark) => write!(f, "{} ({remark})", self.plugin),
            None => f.write_str(self.plugin),
        }
    }
}
