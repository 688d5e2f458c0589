//! Finds the modules that the Kubernetes resources of Istio, Envoy Gateway and Higress name.

use larder_controller::resource::{Entry, Kind};
use larder_fetcher::Code;
use serde_json::Value;

use super::{ModuleRequest, Requests, parse_url};
use crate::{cli::output::print_to_stderr, http::api_types::Problem};

/// One plugin of a Kubernetes resource.
pub(in crate::cli) struct Resource {
    pub(in crate::cli) entry: Entry,
    /// The resource's file, kind and name, for messages.
    pub(in crate::cli) location: String,
    /// The resource's name. For Envoy Gateway, a slash and the entry's name or index follow.
    pub(in crate::cli) plugin_name: String,
}

impl Resource {
    /// Whether `name` is that of the plugin, or of its resource.
    pub(in crate::cli) fn is_named(&self, name: &str) -> bool {
        let of_resource = self.plugin_name.split('/').next().unwrap_or_default();
        self.plugin_name.eq_ignore_ascii_case(name) || of_resource.eq_ignore_ascii_case(name)
    }
}

pub(super) fn add_requests(document: &Value, file: &str, requests: &mut Requests) {
    if let Some(items) = document.as_array().or(document["items"].as_array()) {
        let is_url = |item: &&str| document.is_array() && item.contains('/');
        for item in items {
            requests.extend(item.as_str().filter(is_url).map(parse_url));
            add_requests(item, file, requests);
        }
        return;
    }
    let text = |field: &str| document[field].as_str().unwrap_or_default().trim();
    let group = text("apiVersion").split('/').next().unwrap_or_default().to_ascii_lowercase();
    let spec = &document["spec"];
    let name = document["metadata"]["name"].as_str().unwrap_or("with no name").escape_debug();
    let location = || format!("{file}: {} {name}", text("kind").escape_debug());
    let invalid = |detail| Problem::new(Code::InvalidRequest, detail).with_url(location());
    let Some(kind) = Kind::find(text("kind"), &group) else {
        // A resource with a misspelt kind or group gets a note, so that no one assumes it was checked.
        let is_only_for_plugins = |kind: &Kind| *kind != Kind::EnvoyExtensionPolicy;
        let has_known_group =
            Kind::ALL.into_iter().filter(is_only_for_plugins).any(|it| it.group() == group);
        if Kind::find(text("kind"), "").is_some() || has_known_group || spec["wasm"].is_array() {
            print_to_stderr(format_args!(
                "note: {}: skipped, since no such kind is known in the group {group:?}",
                location()
            ));
        }
        return;
    };
    let entries = match kind.entries(spec) {
        Ok(entries) => entries,
        Err(detail) => return requests.push(Err(invalid(detail))),
    };
    for entry in entries {
        let plugin_name =
            entry.name.as_ref().map_or(name.to_string(), |entry| format!("{name}/{entry}"));
        match entry.request() {
            Ok(request) if request.source.is_file() => {
                print_to_stderr(format_args!(
                    "note: {}: {} is the proxy's own file",
                    location(),
                    request.source
                ));
            }
            Ok(request) => requests.push(Ok(ModuleRequest {
                request,
                resource: Some(Resource { entry, location: location(), plugin_name }),
            })),
            Err(detail) => requests.push(Err(invalid(detail))),
        }
    }
}
