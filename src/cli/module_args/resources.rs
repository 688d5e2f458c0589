//! Finds the modules that the Kubernetes resources of Istio, Envoy Gateway and Higress name.

use larder_fetcher::{
    Code,
    ControlPlane::{self, EnvoyGateway, Higress, Istio},
    Request, Source,
};
use serde_json::Value;

use super::{
    ModuleRequest, Requests,
    fields::field,
    parse_url,
    settings::{self, ResourceSettings},
};
use crate::{cli::output::print_to_stderr, config::PullPolicy, http::api_types::Problem};

/// One plugin of a Kubernetes resource.
pub(in crate::cli) struct Resource {
    /// The control plane that will load the module.
    pub(in crate::cli) plane: ControlPlane,
    /// The resource's file, kind and name, for messages.
    pub(in crate::cli) location: String,
    /// The resource's name. For Envoy Gateway, a slash and the entry's name or index follow.
    pub(in crate::cli) plugin_name: String,
    /// The part of the resource that describes the plugin.
    wasm: Value,
}

impl Resource {
    /// Returns `None` if the resource turns the plugin off.
    pub(in crate::cli) fn settings(&self) -> Result<Option<ResourceSettings>, String> {
        settings::read(self.plane, &self.wasm)
    }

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
    let (plane, plugins) = match (text("kind").to_ascii_lowercase().as_str(), group.as_str()) {
        ("wasmplugin", ISTIO_GROUP | "") => (Istio, vec![spec]),
        ("wasmplugin", HIGRESS_GROUP) => (Higress, vec![spec]),
        ("trafficextension", ISTIO_GROUP | "") if spec["wasm"].is_null() => return,
        ("trafficextension", ISTIO_GROUP | "") => (Istio, vec![&spec["wasm"]]),
        ("envoyextensionpolicy", "gateway.envoyproxy.io" | "") => match &spec["wasm"] {
            Value::Null => return,
            Value::Array(all) => (EnvoyGateway, all.iter().collect()),
            _ => return requests.push(Err(invalid("spec.wasm is not a list".to_owned()))),
        },
        // A resource with a misspelt kind or group gets a note, so that no one assumes it was
        // checked.
        (kind, group)
            if KINDS.contains(&kind)
                || [ISTIO_GROUP, HIGRESS_GROUP].contains(&group)
                || spec["wasm"].is_array() =>
        {
            return print_to_stderr(format_args!(
                "note: {}: skipped, since no such kind is known in the group {group:?}",
                location()
            ));
        }
        _ => return,
    };
    for (index, wasm) in plugins.into_iter().enumerate() {
        let (request, plugin_name) = if plane == EnvoyGateway {
            let entry = wasm["name"].as_str().map_or_else(|| index.to_string(), Into::into);
            (gateway_request(&wasm["code"]), format!("{name}/{}", entry.escape_debug()))
        } else {
            (istio_request(wasm), name.to_string())
        };
        match request {
            Ok(request) if request.source.is_file() => {
                print_to_stderr(format_args!(
                    "note: {}: {} is the proxy's own file",
                    location(),
                    request.source
                ));
            }
            Ok(request) => requests.push(Ok(ModuleRequest {
                request,
                resource: Some(Resource {
                    plane,
                    location: location(),
                    plugin_name,
                    wasm: wasm.clone(),
                }),
            })),
            Err(detail) => requests.push(Err(invalid(detail))),
        }
    }
}

/// Reads Istio's fields, which Higress's resource shares.
fn istio_request(wasm: &Value) -> Result<Request, String> {
    request(wasm, field(wasm, "imagePullPolicy")?, field(wasm, "imagePullSecret")?)
}

fn gateway_request(code: &Value) -> Result<Request, String> {
    let kind: Option<String> = field(code, "type")?;
    let is_web = kind.map_or(code["image"].is_null(), |kind| kind.eq_ignore_ascii_case("http"));
    let object = &code[if is_web { "http" } else { "image" }];
    let request =
        request(object, field(code, "pullPolicy")?, field(&object["pullSecretRef"], "name")?)?;
    if request.source.is_file() {
        return Err(
            "Envoy Gateway would refuse it: it loads no file:// URL; publish the module".into()
        );
    }
    Ok(request)
}

fn request(
    object: &Value,
    policy: Option<PullPolicy>,
    secret: Option<String>,
) -> Result<Request, String> {
    let mut request = Request::new(field::<Source>(object, "url")?.ok_or("it has no url")?);
    (request.policy, request.secret) = (policy.and_then(|policy| policy.0), secret);
    request.pin = field(object, "sha256")?;
    // Istio, Envoy Gateway and Higress all compare `sha256` as text.
    if let Some(hex) = request.pin.map(|pin| pin.hex())
        && field::<String>(object, "sha256")?.as_ref() != Some(&hex)
    {
        return Err(format!(
            "sha256 would be refused, since it must be in lower case and have no prefix; write {hex}"
        ));
    }
    Ok(request)
}

const ISTIO_GROUP: &str = "extensions.istio.io";
const HIGRESS_GROUP: &str = "extensions.higress.io";
const KINDS: [&str; 3] = ["wasmplugin", "trafficextension", "envoyextensionpolicy"];
